"""`approvals`, `approve` and `deny`."""

import click
import msgspec

from ...common.records import Approval
from ...scheduler import Scheduler
from ...scheduler.lifecycle import waits
from ...scheduler.schedules.times import format_local
from . import parameters
from .invocation import Invocation
from .output import hint, on_terminal, print_json, printable

approval_id = click.argument("ref", metavar="ID")


@click.command()
@parameters.as_json
@click.pass_obj
def approvals(invocation: Invocation, as_json: bool) -> None:
    """List what waits for your approval, with its exact arguments.

    \b
    Examples:
      tickwork approvals
      tickwork approvals --json
    """
    scheduler = invocation.scheduler
    waiting = scheduler.approvals()
    if as_json:
        print_json(waiting)
    elif waiting:
        click.echo("\n\n".join(_describe(scheduler, approval) for approval in waiting))
    else:
        hint("Nothing waits for an approval.")


@click.command()
@approval_id
@click.pass_obj
def approve(invocation: Invocation, ref: str) -> None:
    """Allow a tool call or a slot that waits for you.

    \b
    Examples:
      tickwork approve a-1f0c
    """
    _print_decided(invocation.scheduler, invocation.scheduler.approve(ref))


@click.command()
@approval_id
@click.option("--reason", metavar="TEXT", help="What the model is told, or what the skipped slot records.")
@click.pass_obj
def deny(invocation: Invocation, ref: str, reason: str | None) -> None:
    """Refuse a tool call or a slot that waits for you.

    \b
    Examples:
      tickwork deny a-1f0c --reason "Keep last week's logs"
    """
    _print_decided(
        invocation.scheduler, invocation.scheduler.deny(ref, reason and parameters.readable(reason, "--reason"))
    )


def _describe(scheduler: Scheduler, approval: Approval) -> str:
    task = scheduler.get(approval.task_id)
    what = "start a run" if approval.tool == "run" else f"call {approval.tool}"
    # As JSON, so that a line break in an argument cannot pass for a line of ours.
    arguments = [f"  {name}: {msgspec.json.encode(value).decode()}" for name, value in approval.arguments.items()]
    lines = [
        f"{task.name or task.id} asks to {what}, until {format_local(approval.expires_at)}",
        *arguments,
        f"  tickwork approve {approval.id}",
    ]
    return printable("\n".join(lines))


def _print_decided(scheduler: Scheduler, approval: Approval) -> None:
    if on_terminal():
        click.echo(f"{approval.state.capitalize()}: {approval.id}")
    else:
        print_json(approval)
    if waits.nobody_fires(scheduler.state) == waits.NO_SCHEDULER:
        hint(f"No scheduler is running. To go on now: tickwork task run {approval.task_id}")
