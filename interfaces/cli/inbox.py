"""What waits for the owner: `tickwork inbox`, `approvals`, `approve` and `deny`."""

from collections.abc import Iterator
from shlex import quote

import click
import msgspec

from ...common.records import Approval
from ...common.text import dollars, last_words
from ...scheduler import Scheduler
from ...scheduler.diagnostics import inbox as unseen
from ...scheduler.diagnostics import obstacles, overview
from ...scheduler.diagnostics.inbox import InboxEntry, Kind
from ...scheduler.schedules.times import format_local
from ...scheduler.service import NO_SCHEDULER, request_in_words
from ..wording import excerpt, tally, what_runs_did
from . import terminal
from .terminal import (
    Invocation,
    error_lines,
    flat,
    hint,
    id_cell,
    item_lines,
    on_terminal,
    print_json,
    print_json_list,
    printable,
    short_id,
    time_cell,
    wrapped,
)

_COLOURS: dict[Kind, str] = {"approval": "yellow", "review": "yellow", "failed": "red", "missed": "red"}
_LABEL_CHARS = 30
_ERROR_LINES = 3
_CAUSE_CHARS = 200
_REPLY_LINES = 20
_REPLY_CHARS = 1500
_approval_id = click.argument("ref", metavar="ID")


@click.command()
@click.option("--clear", is_flag=True, help="List them, then mark them as seen. Approvals stay until decided.")
@terminal.limit
@terminal.as_json
@click.pass_obj
def inbox(invocation: Invocation, clear: bool, limit: int, as_json: bool) -> None:
    """List what you have not seen: approvals, failures, branches and replies.

    \b
    Examples:
      tickwork inbox
      tickwork inbox --clear
    """
    scheduler = invocation.scheduler
    with terminal.naming({"limit": "--limit"}):
        page = unseen.read(scheduler, limit=limit)
    if as_json:
        print_json_list(page.entries)
    elif page.entries:
        click.echo("\n\n".join(map(_describe_entry, page.entries)) + "\n")
    else:
        hint("Nothing new.")
    if not as_json:
        # An empty inbox may only mean that nothing could run, so say what is in the way.
        for obstacle in obstacles.current(scheduler):
            hint(obstacle.text)
    # Past the limit, --clear marks only plain replies as seen. Anything else must be listed first.
    clears_all = clear and page.safe_mark == page.mark
    if page.more:
        counts = (f"{kind}: {overview.counted(count)}" for kind, count in page.counts.items())
        hint(f"These are the first {limit:,} ({', '.join(counts)})." + " --limit shows more." * (not clears_all))
    if clear:
        unseen.mark_seen(scheduler, page.safe_mark)
    if page.counts.keys() - {"approval", "review"} and not as_json:
        hint("Marked as seen." if clear else "`tickwork inbox --clear` marks them as seen.")


def _describe_entry(entry: InboxEntry) -> str:
    head = [
        click.style(f"{entry.kind:<8}", fg=_COLOURS.get(entry.kind), bold=True),
        click.style(flat(excerpt(entry.label, _LABEL_CHARS)), bold=True),
        "group" if entry.group else id_cell(entry.task_id),
        time_cell(entry.at),
    ]
    return "\n".join(["  ".join(head), *(wrapped(text, "  ") for text in _lines(entry) if text)])


def _lines(entry: InboxEntry) -> Iterator[str]:
    run, task = entry.run, id_cell(entry.task_id)
    if entry.count > 1:
        yield _about_count(entry)
    if entry.items:
        yield last_words(entry.text, _CAUSE_CHARS) if entry.kind == "failed" else ""
        yield from item_lines(entry.items, entry.name or task)
    elif run and run.error:
        yield error_lines(run.error, run.error_category, _ERROR_LINES)
    elif entry.kind in ("reply", "branch"):
        yield (start := "\n".join(entry.text.strip()[:_REPLY_CHARS].split("\n")[:_REPLY_LINES]))
        if start != entry.text.strip():
            yield f"… The rest: tickwork task runs {task} --steps"
    else:
        yield entry.text
    yield entry.fate or ""
    yield from (f"Warning: {warning}" for warning in entry.warnings)
    if run:
        if run.branch in entry.branches:
            yield f"Branch: {run.branch}\n{run.diffstat or ''}\ntickwork task diff {run.branch}"
        named = {run.branch, *(each.branch for each in entry.earlier)}
        yield from (f"Awaits review: {name}" for name in entry.branches if name not in named)
        if run.cost_usd and not entry.group:
            yield f"Cost: {dollars(run.cost_usd)}"
    for each in entry.earlier:
        said = [each.error and last_words(each.error, _CAUSE_CHARS), each.branch, *each.warnings]
        yield f"Before that, {time_cell(each.at)}: {' · '.join(filter(None, said))}"
    if len(entry.earlier) == unseen.MOST_EARLIER:
        yield f"The rest: tickwork task runs {task}"
    if entry.approval:
        yield f"`tickwork approvals` shows what exactly, and how to approve {short_id(entry.approval.id)}."
    elif entry.group:
        yield f"tickwork task results --group {quote(entry.group)} --csv"


def _about_count(entry: InboxEntry) -> str:
    if entry.approval:
        return f"{entry.count:,} wait. The oldest:"
    counts = tally({what_runs_did(kind): count for kind, count in entry.counts.items()})
    since = f" since {time_cell(entry.since)}" if entry.since and entry.since != entry.at else ""
    latest = "The latest" if len(entry.counts) == 1 else f"The latest that {what_runs_did(entry.kind)}"
    return f"{counts}{since}." + f" {latest}:" * bool(entry.text)


@click.command()
@terminal.as_json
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
        click.echo("\n\n".join(_describe_approval(scheduler, approval) for approval in waiting))
    else:
        hint("Nothing waits for an approval.")


@click.command()
@_approval_id
@click.pass_obj
def approve(invocation: Invocation, ref: str) -> None:
    """Allow a tool call or a slot that waits for you.

    \b
    Examples:
      tickwork approve a-1f0c
    """
    _print_decided(invocation.scheduler, invocation.scheduler.approve(ref))


@click.command()
@_approval_id
@click.option("--reason", metavar="TEXT", help="What the model is told, or what the skipped slot records.")
@click.pass_obj
def deny(invocation: Invocation, ref: str, reason: str | None) -> None:
    """Refuse a tool call or a slot that waits for you.

    \b
    Examples:
      tickwork deny a-1f0c --reason "Keep last week's logs"
    """
    reason = reason and terminal.readable(reason, "--reason")
    _print_decided(invocation.scheduler, invocation.scheduler.deny(ref, reason))


def _describe_approval(scheduler: Scheduler, approval: Approval) -> str:
    task = scheduler.get(approval.task_id)
    # Print values as JSON, so that a line break in an argument cannot forge a line of this listing.
    arguments = [f"  {name}: {msgspec.json.encode(value).decode()}" for name, value in approval.arguments.items()]
    lines = [
        f"{task.name or task.id} asks to {request_in_words(approval)}, until {format_local(approval.expires_at)}",
        *arguments,
        f"  tickwork approve {approval.id}",
    ]
    return printable("\n".join(lines))


def _print_decided(scheduler: Scheduler, approval: Approval) -> None:
    if on_terminal():
        click.echo(f"{approval.state.capitalize()}: {approval.id}")
    else:
        print_json(approval)
    if scheduler.why_nothing_fires() == NO_SCHEDULER:
        hint(f"No scheduler is running. To go on now: tickwork task run {approval.task_id}")
