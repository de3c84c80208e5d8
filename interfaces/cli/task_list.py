"""`task list` and `task show`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import click

from ...common.errors import BadInput
from ...common.records import STATUSES, Cron, Schedule, Status, Task
from ...scheduler import Scheduler
from ...scheduler.diagnostics import listing
from ...scheduler.diagnostics.listing import Folded
from ...scheduler.schedules import schedules, zones
from ..wording import tally
from . import parameters
from .output import hint, id_cell, on_terminal, print_json_list, print_table, text_cell, time_cell
from .parameters import Invocation
from .task_text import print_task

_ORDERS = "newest, oldest, name, next (by next run) or last (by last run)."
_GROUP_STATUSES: tuple[Status, ...] = ("pending", "paused", "failed", "blocked", "completed", "cancelled")
"""The most pressing first, since a group shows as the first that it has, and a terminal may cut off the last."""


@click.command("list")
@click.option("--search", default="", metavar="WORDS", help="Each must be in the name, message, group, key or id.")
@click.option("--sort", type=click.Choice(listing.SORTS), default="newest", metavar="ORDER", help=_ORDERS)
@click.option("--status", multiple=True, metavar="A,B", help=f"Only these of: {', '.join(STATUSES)}.")
@parameters.in_session
@parameters.in_group
@parameters.limit
@parameters.as_json
@click.pass_obj
def list_tasks(invocation: Invocation, /, search: str, sort: str, limit: int, as_json: bool, **among: Any) -> None:
    """List tasks, newest first. The table has one row for each group.

    \b
    Examples:
      tickwork task list
      tickwork task list --search invoice --sort next
      tickwork task list --status failed,blocked --json
    """
    scheduler = invocation.scheduler
    parameters.session_id(scheduler, among["session"])
    among["status"] = parameters.split_commas(among["status"])
    with parameters.naming({"status": "--status", "limit": "--limit", "search": "--search"}):
        if as_json and not search and sort == "newest":
            stream = scheduler.stream_tasks(**among, limit=limit)
            print_json_list(stream.items)
            more = stream.next_cursor
        else:
            page = listing.browse(
                scheduler, **among, text=search, sort=sort, fold=not as_json, limit=limit, thorough=True
            )
            if as_json:
                print_json_list(scheduler.get(item.id) for item in page.items if isinstance(item, Task))
            elif not page.items and on_terminal():
                hint("No task matches." if search or any(among.values()) else "There are no tasks.")
            else:
                _print_rows(scheduler, page.items)
            more = page.next_cursor
    if more:
        hint(f"These are the {'newest' if sort == 'newest' else 'first'} {limit:,}. --limit shows more.")


def _print_rows(scheduler: Scheduler, items: list[Task | Folded]) -> None:
    names = scheduler.names({ref for item in items if isinstance(item, Task) for ref in item.after or ()})
    rows = [_row(item, names) if isinstance(item, Task) else _group_row(scheduler, item) for item in items]
    print_table(["ID", "STATUS", "SCHEDULE", "NEXT", "NOTIFY", "TASK"], rows)
    if on_terminal() and any(isinstance(item, Folded) for item in items):
        hint("--group NAME lists the tasks of a group.")


def _group_row(scheduler: Scheduler, group: Folded) -> list[str]:
    """Its NEXT cell is that of its oldest pending task."""
    counts = {status: group.counts[status] for status in _GROUP_STATUSES if status in group.counts}
    pending = listing.browse(scheduler, group=group.name, status=["pending"], sort="oldest", limit=1).items
    upcoming = next((_upcoming(task) for task in pending if isinstance(task, Task)), "-")
    label = f"{group.name}: {tally(counts)}" if len(group.counts) > 1 else group.name
    return ["group", next(iter(counts)), f"{group.total:,} task{'s' * (group.total != 1)}", upcoming, "-", label]


def _upcoming(task: Task) -> str:
    if task.status != "pending":
        return "-"
    if task.waiting_for:
        return f"waits for {task.waiting_for}"
    return time_cell(task.scheduled_for) if task.scheduled_for else "now"


def _schedule(task: Task, names: Mapping[str, str | None]) -> str:
    if not task.after:
        return schedules.short(_without_local_zone(task.schedule) if on_terminal() else task.schedule)
    parents = [names.get(ref) or (id_cell(ref) if ref in names else ref) for ref in task.after]
    return text_cell(f"{'each of' if task.each else 'after'} {', '.join(parents)}")


def _without_local_zone(schedule: Schedule | None) -> Schedule | None:
    """A terminal has no room for a zone that goes without saying."""
    with suppress(BadInput):  # This machine's zone may have no name.
        if isinstance(schedule, Cron) and schedule.tz == zones.resolve(None):
            return Cron(schedule.expression)
    return schedule


def _row(task: Task, names: Mapping[str, str | None]) -> list[str]:
    label = text_cell(task.name or task.user_message)
    return [id_cell(task.id), task.status, _schedule(task, names), _upcoming(task), task.notify or "-", label]


@click.command()
@parameters.task_id
@parameters.as_json
@click.pass_obj
def show(invocation: Invocation, ref: str, as_json: bool) -> None:
    """Print a task, with its last reply or error. In a pipe, it is JSON.

    \b
    Examples:
      tickwork task show standup
      tickwork task show t-5f0c --json
    """
    print_task(invocation.scheduler, invocation.scheduler.get(ref), as_json)
