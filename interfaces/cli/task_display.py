"""`task list` and `task show`, and how any command prints a task: as a few lines on a terminal, or else as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import click

from ...common.errors import BadInput
from ...common.records import ENDED, STATUSES, Cron, Schedule, Status, Task
from ...common.text import dollars, last_words
from ...scheduler import Part, Scheduler
from ...scheduler.diagnostics import listing, overview
from ...scheduler.diagnostics.listing import Folded
from ...scheduler.diagnostics.overview import LatestSlot
from ...scheduler.schedules import schedules, zones
from ...scheduler.schedules.times import format_duration, format_local
from ..wording import excerpt, plural, tally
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
    print_table,
    printable,
    short_id,
    text_cell,
    time_cell,
    wrapped,
)

_ORDERS = "newest, oldest, name, next (by next run) or last (by last run)."
_GROUP_STATUSES: tuple[Status, ...] = ("pending", "paused", "failed", "blocked", "completed", "cancelled")
"""Most urgent first: a group's row shows the first status that it has, and a terminal may cut off the last."""
_MESSAGE_CHARS = 200
_ERROR_LINES = 8
_ITEMS = 20
_TITLE_WIDTH = 10
_MARKS = {"completed": "✓", "failed": "✗", "blocked": "✗", "running": "▶", "skipped": "–", "cancelled": "–"}
_DETAIL_CHARS = 100
_DEEPEST = 12


@click.command("list")
@click.option("--search", default="", metavar="WORDS", help="Each must be in the name, message, group, key or id.")
@click.option("--sort", type=click.Choice(listing.SORTS), default="newest", metavar="ORDER", help=_ORDERS)
@click.option("--status", multiple=True, metavar="A,B", help=f"Only these of: {', '.join(STATUSES)}.")
@terminal.in_session
@terminal.in_group
@terminal.limit
@terminal.as_json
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
    terminal.session_id(scheduler, among["session"])
    among["status"] = terminal.split_commas(among["status"])
    with terminal.naming({"status": "--status", "limit": "--limit", "search": "--search"}):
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
    rows = [_row(scheduler, item, names) if isinstance(item, Task) else _group_row(scheduler, item) for item in items]
    print_table(["ID", "STATUS", "SCHEDULE", "NEXT", "NOTIFY", "TASK"], rows)
    if on_terminal() and any(isinstance(item, Folded) for item in items):
        hint("--group NAME lists the tasks of a group.")


def _group_row(scheduler: Scheduler, group: Folded) -> list[str]:
    """A group's row of the list. The NEXT cell is that of its oldest pending task."""
    counts = {status: group.counts[status] for status in _GROUP_STATUSES if status in group.counts}
    pending = listing.browse(scheduler, group=group.name, status=["pending"], sort="oldest", limit=1).items
    upcoming = next((_upcoming(task) for task in pending if isinstance(task, Task)), "-")
    label = f"{group.name}: {tally(counts)}" if len(group.counts) > 1 else group.name
    return ["group", next(iter(counts)), plural(group.total, "task"), upcoming, "-", label]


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
    """Drop a cron schedule's zone if it is this machine's, to save width on a terminal."""
    with suppress(BadInput):  # This machine's zone may have no name.
        if isinstance(schedule, Cron) and schedule.tz == zones.resolve(None):
            return Cron(schedule.expression)
    return schedule


def _row(scheduler: Scheduler, task: Task, names: Mapping[str, str | None]) -> list[str]:
    label = text_cell(task.name or (on_terminal() and overview.input_of(scheduler, task)) or task.user_message)
    status = task.status + " ✗" * bool(
        task.recurring and task.last_error and task.status not in ENDED and on_terminal()
    )
    return [id_cell(task.id), status, _schedule(task, names), _upcoming(task), task.notify or "-", label]


@click.command()
@terminal.task_id
@terminal.as_json
@click.pass_obj
def show(invocation: Invocation, ref: str, as_json: bool) -> None:
    """Print a task, with its last reply or error. In a pipe, it is JSON.

    \b
    Examples:
      tickwork task show standup
      tickwork task show t-5f0c --json
    """
    print_task(invocation.scheduler, invocation.scheduler.get(ref), as_json)


def is_for_people(as_json: bool) -> bool:
    return not as_json and on_terminal()


def print_task(scheduler: Scheduler, task: Task, as_json: bool) -> None:
    if name_clash := overview.name_clash(scheduler, task):
        hint(name_clash)
    if not is_for_people(as_json):
        print_json(task)
        return
    latest = overview.latest_slot(scheduler, task)
    click.echo("  ".join([*([click.style(flat(task.name), bold=True)] if task.name else []), task.status, task.id]))
    for title, text in (*_plan_lines(scheduler, task), *_outcome_lines(task, latest), *_links(scheduler, task)):
        click.echo(wrapped(text, f"{title:<{_TITLE_WIDTH}}"))
    if items := latest and overview.items_of(scheduler, task, latest.run, _ITEMS):
        click.echo("\n" + printable("\n".join(item_lines(items, task.name or short_id(task.id)))))
    elif task.result and not task.last_error:
        is_earlier = latest and latest.run.outcome != "completed"
        click.echo("\nThe result of an earlier run:" if is_earlier else "")
        click.echo(printable(task.result.rstrip()))
    if parts := scheduler.chain(task.id):
        click.echo("\n" + "\n".join(draw_chain(parts, task.id)))


def print_planned(scheduler: Scheduler, task: Task, as_json: bool = False) -> None:
    """Print the task, when it fires next, and a warning if no scheduler will fire it."""
    print_task(scheduler, task, as_json)
    if task.status != "pending":
        return
    for_people = is_for_people(as_json)
    if not for_people and (coming := _next_slot(scheduler, task)):
        hint(f"{schedules.describe(task.schedule, task.except_holidays)}. " * task.recurring + f"Next run: {coming}.")
    if (cause := scheduler.why_nothing_fires()) and not (for_people and cause == task.waiting):
        hint(cause)


def _next_slot(scheduler: Scheduler, task: Task) -> str | None:
    ahead = (task.scheduled_for or 0) - scheduler.now()
    if task.status != "pending" or not task.scheduled_for or ahead <= 0:
        return None
    return f"{format_local(task.scheduled_for)}, in {format_duration(max(round(ahead, -3), 1000))}"


def _plan_lines(scheduler: Scheduler, task: Task) -> Iterator[tuple[str, str]]:
    yield "Message", excerpt(task.user_message, _MESSAGE_CHARS)
    if task.group:
        yield "Group", f"{task.group}, key {task.key}"
    if task.recurring and task.schedule:
        yield "Schedule", schedules.describe(task.schedule, task.except_holidays)
    if coming := _next_slot(scheduler, task):
        yield "Next run", coming
    elif task.schedule and not task.recurring and not task.started_at:
        yield "Schedule", schedules.describe(task.schedule, task.except_holidays)
    if task.waiting:
        yield "Waiting", task.waiting


def _outcome_lines(task: Task, latest: LatestSlot | None) -> Iterator[tuple[str, str]]:
    if latest:
        yield "Last run", _about_run(latest)
        cause = latest.run.error
        if cause and cause != task.last_error and latest.run.outcome in ("skipped", "missed", "interrupted"):
            yield "", cause
        if latest.left.cost_usd:
            yield "Cost", dollars(latest.left.cost_usd)
        if latest.left.nominal_usd:
            yield "Cost", f"{dollars(latest.left.nominal_usd)} nominal, on a subscription"
        if latest.left.branch:
            yield "Branch", f"{latest.left.branch}\n{latest.left.diffstat or ''}"
        for warning in latest.warnings:
            yield "Warning", warning
    if task.last_error:
        yield "Error", error_lines(task.last_error, task.last_error_category, _ERROR_LINES)
    if (delivery := task.delivery) and delivery.error and delivery.state != "sent":
        yield "Report", f"{delivery.state}, to {delivery.channel}: {delivery.error}"


def _links(scheduler: Scheduler, task: Task) -> Iterator[tuple[str, str]]:
    def named(*tasks: Task) -> str:
        return "\n".join(f"{short_id(each.id)}  {excerpt(each.name or each.user_message, 50)}" for each in tasks)

    found = overview.relatives(scheduler, task)
    if found.cause:
        yield "Reply to" if found.is_reply else "Made by", named(found.cause)
    if found.replies:
        yield "Replies", named(*found.replies)
    if found.follow_ups:
        yield "Made", named(*found.follow_ups)
    if found.branches[1:] and (unreviewed := overview.unreviewed_branches(scheduler, task)):
        yield "To review", "\n".join(unreviewed)


def _about_run(latest: LatestSlot) -> str:
    run = latest.run
    words = [f"{latest.outcome}, {format_local(run.started_at)}"]
    if run.attempt and run.finished_at is not None:
        words.append(f"took {format_duration(run.finished_at - run.started_at)}")
    if run.attempt > 1:
        words.append(f"attempt {run.attempt}")
    return ", ".join(filter(None, [*words, latest.answered_by]))


def draw_chain(parts: Sequence[Part], task_id: str) -> list[str]:
    """Indented lines, each part under its deepest parent. An arrow marks `task_id`."""
    by_id = {part.id: part for part in parts}
    below: dict[str | None, list[Part]] = defaultdict(list)
    for part in parts:
        below[max(part.after, key=lambda parent: by_id[parent].depth, default=None)].append(part)
    rows = [
        (f"{branch}{_MARKS.get(part.state, '·')} {_part_label(part)}", part) for branch, part in _walk(below, None, "")
    ]
    width = max((len(head) for head, _ in rows), default=0)
    return [f"{head:{width}}  {_about_part(part, by_id)}{'  ←' * (part.id == task_id)}" for head, part in rows]


def _walk(below: dict[str | None, list[Part]], parent: str | None, indent: str) -> Iterator[tuple[str, Part]]:
    for part in below[parent]:
        last = part is below[parent][-1]
        yield indent + ("" if parent is None else "└─ " if last else "├─ "), part
        deeper = "" if parent is None or (last and part.depth > _DEEPEST) else "   " if last else "│  "
        yield from _walk(below, part.id, indent + deeper)


def _part_label(part: Part) -> str:
    if part.name:
        return flat(excerpt(part.name, 40))
    return flat(part.id) if part.id.startswith("group:") else short_id(part.id)


def _about_part(part: Part, by_id: dict[str, Part]) -> str:
    words = [part.state]
    if part.items:
        words.append(tally(part.items))
    if part.on != "success":
        words.append(f"on {part.on}")
    if part.after[1:]:
        parents = ", ".join(_part_label(by_id[parent]) for parent in part.after[:5])
        words.append(f"after {parents}{' …' * bool(part.after[5:])}")
    if part.detail and part.state in ("failed", "blocked", "skipped"):
        words.append(flat(last_words(part.detail, _DETAIL_CHARS)))
    return " · ".join(words)
