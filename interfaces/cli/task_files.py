"""`tickwork apply` and `tickwork export`."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from ...common import limits
from ...common.text import cut, visible
from ...scheduler.files import applying, task_file
from ...scheduler.files.applying import ORIGIN, Change
from ...scheduler.lifecycle import waits
from ...scheduler.schedules import schedules
from ...store import views
from ...store.rows import read_options, read_schedule
from .invocation import Invocation
from .output import hint, one_line, printable

_VALUE_CHARS = 300
_NOTES = {
    "paused": "is paused. Add paused = false, or use `tickwork task resume`",
    "blocked": "is blocked. `tickwork task resume` revives it",
    "failed": "has failed. `tickwork task resume` tries it again",
    "completed": "has completed, and does not run again",
    "cancelled": "was cancelled, and does not run again",
}


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--prune", is_flag=True, help="Cancel the tasks that this file made and no longer lists.")
@click.pass_obj
def apply(invocation: Invocation, file: Path, dry_run: bool, prune: bool) -> None:
    """Make tasks match a TOML file, all of it or none.

    \b
    A file:
      [[task]]
      name = "standup"
      message = "Summarize yesterday's commits"
      cron = "0 9 * * 1-5"

    \b
    Examples:
      tickwork apply tasks.toml --dry-run
      tickwork apply tasks.toml --prune
    """
    state = invocation.scheduler.state
    changes = applying.apply(state, file, dry_run=dry_run, prune=prune)
    counts = Counter[str](change.action for change in changes if change.draft or change.action == "cancel")
    summary = ", ".join(
        f"{counts[action]:,} {planned if dry_run else done}"
        for action, planned, done in (
            ("create", "to create", "created"),
            ("update", "to update", "updated"),
            ("cancel", "to cancel", "cancelled"),
            ("keep", "unchanged", "unchanged"),
        )
    )
    lines = [line for change in changes for line in _lines(change)]
    click.echo(printable("\n".join([*lines, f"{summary}." + " Dry run: nothing was changed." * dry_run])))
    if not dry_run and (counts["create"] or counts["update"]) and (warning := waits.nobody_fires(state)):
        hint(warning)


def _lines(change: Change) -> Iterator[str]:
    task, draft = change.before, change.draft
    if draft and not task:
        unscheduled = "in a chain" if read_options(draft.options_json).after else "now"
        when = schedules.short(read_schedule(draft.schedule_json)) if draft.schedule_json else unscheduled
        yield f"+ {one_line(draft.name or draft.id, 80)} ({when}{', paused' * bool(change.status)})"
    if not task:
        return
    label, status = one_line(task.name or task.row.id, 80), task.row.status
    if change.action == "cancel":
        yield f"- {label}"
    elif change.action == "unlisted":
        fix = "--prune cancels it" if task.origin == ORIGIN else "No file made it, so use `tickwork task cancel`"
        yield f"? {label} is no longer in the file, and stays {status}. {fix}."
    elif draft:
        if change.action == "update":
            yield f"~ {label}" + (f" ({change.status})" if change.status else "")
            for word, old, new in task_file.differences(task, draft):
                yield f"    {word}: {_shown(old)} -> {_shown(new)}"
        if status in _NOTES and not change.status and not (status == "paused" and change.listed_paused):
            yield f"= {label} {_NOTES[status]}."


def _shown(value: object) -> str:
    return "(unset)" if value is None else cut(json.dumps(value, ensure_ascii=False, default=str), _VALUE_CHARS)


@click.command()
@click.pass_obj
def export(invocation: Invocation) -> None:
    """Print live tasks with a name or schedule as a task file.

    \b
    Example:
      tickwork export > tasks.toml
    """
    state = invocation.scheduler.state
    tables = task_file.export(state)
    data = visible("\n".join(tables)).encode()
    click.echo(data, nl=False)
    counts = views.counts(state.store)
    if (left_out := counts["pending"] + counts["running"] + counts["paused"] - len(tables)) > 0:
        hint(f"Left out: {left_out:,} that came from a webhook, or have neither a name nor a schedule.")
    if len(tables) > limits.TASK_FILE_TASKS or len(data) > limits.TASK_FILE_BYTES:
        hint("This is more than `tickwork apply` takes at once. Split it, or use `tickwork backup`.")
