"""`task land` and `task discard`."""

import click

from . import terminal
from .terminal import Invocation, flat, hint


@click.command()
@click.argument("ref", metavar="REF")
@terminal.as_json
@click.pass_obj
def land(invocation: Invocation, ref: str, as_json: bool) -> None:
    """Check a branch against its base, and add it as one commit.

    REF is a branch, or a task that has exactly one. After a conflict or a failed check nothing lands, and the task's
    agent mends the branch. Nothing is pushed.

    \b
    Examples:
      tickwork task land fix
      tickwork task land tickwork/backlog-103
    """
    scheduler = invocation.scheduler
    task = scheduler.land(ref)
    for warning in scheduler.runs(task.id, limit=1).items[0].warnings:
        hint(f"Warning: {warning}")
    if as_json:
        terminal.print_json(task)
    else:
        click.echo(flat(task.result or ""))


@click.command()
@click.argument("ref", metavar="REF")
@click.option("--reason", metavar="TEXT", help="Why. The task's next slots are told.")
@terminal.as_json
@click.pass_obj
def discard(invocation: Invocation, ref: str, reason: str | None, as_json: bool) -> None:
    """Delete a branch, and print its commit.

    REF is a branch, or a task that has exactly one.

    \b
    Example:
      tickwork task discard fix --reason "That test is meant to be slow."
    """
    gone = invocation.scheduler.discard(ref, reason)
    if as_json:
        terminal.print_json(gone)
    else:
        click.echo(f"Discarded {gone.branch}. To restore it: git branch {gone.branch} {gone.commit}")
