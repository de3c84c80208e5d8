"""Print one task: a few lines, its reply and its chain on a terminal, and otherwise JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import click

from ...common.records import Task
from ...common.text import dollars, last_words
from ...scheduler import Part, Scheduler
from ...scheduler.diagnostics import overview
from ...scheduler.diagnostics.overview import LatestSlot
from ...scheduler.schedules import schedules
from ...scheduler.schedules.times import format_duration, format_local
from ..wording import excerpt, tally
from .output import error_lines, flat, hint, on_terminal, print_json, printable, short_id, wrapped

_MESSAGE_CHARS = 200
_ERROR_LINES = 8
_TITLE_WIDTH = 10
_MARKS = {"completed": "✓", "failed": "✗", "blocked": "✗", "running": "▶", "skipped": "–", "cancelled": "–"}
_DETAIL_CHARS = 100
_DEEPEST = 12


def is_for_people(as_json: bool) -> bool:
    return not as_json and on_terminal()


def print_task(scheduler: Scheduler, task: Task, as_json: bool) -> None:
    if not is_for_people(as_json):
        print_json(task)
        return
    latest = overview.latest_slot(scheduler, task)
    click.echo("  ".join([*([click.style(flat(task.name), bold=True)] if task.name else []), task.status, task.id]))
    for title, text in (*_plan(scheduler, task), *_outcome(task, latest)):
        click.echo(wrapped(text, f"{title:<{_TITLE_WIDTH}}"))
    if task.result and not task.last_error:
        click.echo(f"\n{printable(task.result.rstrip())}")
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


def _plan(scheduler: Scheduler, task: Task) -> Iterator[tuple[str, str]]:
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


def _outcome(task: Task, latest: LatestSlot | None) -> Iterator[tuple[str, str]]:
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


def _about_run(latest: LatestSlot) -> str:
    run = latest.run
    words = [f"{latest.outcome}, {format_local(run.started_at)}"]
    if run.attempt and run.finished_at is not None:
        words.append(f"took {format_duration(run.finished_at - run.started_at)}")
    if run.attempt > 1:
        words.append(f"attempt {run.attempt}")
    return ", ".join([*words, *filter(None, [run.model or run.agent])])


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
