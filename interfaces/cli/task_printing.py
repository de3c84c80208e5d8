"""Print one task: a few lines and its reply on a terminal, and otherwise JSON."""

from collections.abc import Iterator

import click

from ...common.records import Task
from ...common.text import dollars
from ...scheduler import Scheduler
from ...scheduler.diagnostics import overview
from ...scheduler.diagnostics.overview import LatestSlot
from ...scheduler.lifecycle import report_text, waits
from ...scheduler.schedules import schedules
from ...scheduler.schedules.times import format_duration, format_local
from .cells import error_lines, wrapped
from .output import flat, hint, on_terminal, one_line, print_json, printable

_MESSAGE_CHARS = 200
_ERROR_LINES = 8
_TITLE_WIDTH = 10


def is_for_people(as_json: bool) -> bool:
    return not as_json and on_terminal()


def print_task(scheduler: Scheduler, task: Task, as_json: bool) -> None:
    if not is_for_people(as_json):
        print_json(task)
        return
    latest = overview.of(scheduler, task)
    click.echo("  ".join([*([click.style(flat(task.name), bold=True)] if task.name else []), task.status, task.id]))
    for title, text in (*_plan(scheduler, task), *_outcome(task, latest)):
        click.echo(wrapped(text, f"{title:<{_TITLE_WIDTH}}"))
    if task.result and not task.last_error:
        click.echo(f"\n{printable(task.result.rstrip())}")
    if parts := scheduler.chain(task.id):
        from . import chain_drawing

        click.echo("\n" + "\n".join(chain_drawing.draw(parts, task.id)))


def print_planned(scheduler: Scheduler, task: Task, as_json: bool = False) -> None:
    """The task, when it fires next, and whether anybody is there to fire it."""
    print_task(scheduler, task, as_json)
    if task.status != "pending":
        return
    for_people = is_for_people(as_json)
    if not for_people and (coming := _next_slot(scheduler, task)):
        hint(f"{schedules.describe(task.schedule, task.except_holidays)}. " * task.recurring + f"Next run: {coming}.")
    if (cause := waits.nobody_fires(scheduler.state)) and not (for_people and cause == task.waiting):
        hint(cause)


def _next_slot(scheduler: Scheduler, task: Task) -> str | None:
    ahead = (task.scheduled_for or 0) - scheduler.state.clock()
    if task.status != "pending" or not task.scheduled_for or ahead <= 0:
        return None
    return f"{format_local(task.scheduled_for)}, in {format_duration(max(round(ahead, -3), 1000))}"


def _plan(scheduler: Scheduler, task: Task) -> Iterator[tuple[str, str]]:
    yield "Message", one_line(task.user_message, _MESSAGE_CHARS)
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
        yield "Last run", _about_run(task, latest)
        cause = latest.run.error
        if cause and cause != task.last_error and latest.run.outcome in ("skipped", "missed", "interrupted"):
            yield "", cause
        if latest.cost_usd:
            yield "Cost", dollars(latest.cost_usd)
        if latest.nominal_usd:
            yield "Cost", f"{dollars(latest.nominal_usd)} nominal, on a subscription"
        if latest.branch:
            yield "Branch", f"{latest.branch}\n{latest.diffstat or ''}"
        for warning in latest.warnings:
            yield "Warning", warning
    if task.last_error:
        yield "Error", error_lines(task.last_error, task.last_error_category, _ERROR_LINES)
    if (delivery := task.delivery) and delivery.error and delivery.state != "sent":
        yield "Report", f"{delivery.state}, to {delivery.channel}: {delivery.error}"


def _about_run(task: Task, latest: LatestSlot) -> str:
    run = latest.run
    words = [f"{report_text.outcome(run.outcome, task.status)}, {format_local(run.started_at)}"]
    if run.attempt and run.finished_at is not None:
        words.append(f"took {format_duration(run.finished_at - run.started_at)}")
    if run.attempt > 1:
        words.append(f"attempt {run.attempt}")
    return ", ".join([*words, *filter(None, [run.model or run.agent])])
