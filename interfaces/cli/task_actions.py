"""`task run`, `tick`, `reply`, `pause`, `resume`, `cancel` and `prune`, and how a wait ends."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from shlex import quote
from typing import Any

import click
from msgspec.structs import asdict

from ...common.errors import TickworkError, Waiting
from ...common.records import ENDED, Drain, Task
from ...common.text import dollars, last_words
from ...scheduler import Scheduler
from ...scheduler.diagnostics import overview
from ...scheduler.schedules.times import format_duration
from ...scheduler.service import Standing
from ..wording import plural, tally
from . import task_display, terminal
from .task_display import is_for_people, print_planned, print_task
from .terminal import Invocation, error_lines, flat, hint, id_cell, print_json

_CAUSE_CHARS = 500
_CAUSE_LINES = 4


@click.command()
@terminal.optional_task_id
@click.option("--again", is_flag=True, help="Run a copy of an ended task, or redo what an edit changed in a group.")
@click.option("--all-pending", is_flag=True, help="Run all that is due, retries included.")
@terminal.in_session
@terminal.in_group
@click.option("--include-future", is_flag=True, help="Run each task for later once, too.")
@click.option("--metrics-file", type=click.Path(dir_okay=False, readable=False), help="Write Prometheus metrics here.")
@terminal.as_json
@click.pass_obj
def run(invocation: Invocation, /, ref: str | None, again: bool, all_pending: bool, as_json: bool, **what: Any) -> None:
    """Run a task now, or all that are due, and wait.

    Ctrl-C stops the waiting and cancels nothing.

    \b
    Examples:
      tickwork task run standup
      tickwork task run --again t-5f0c
      tickwork task run --group reviews --again
      tickwork task run --all-pending
      tickwork task run --all-pending --group reviews --metrics-file drain.prom
    """
    if (ref is not None) == (all_pending or what["group"] is not None):
        raise click.UsageError("Give either a task's ID, or --all-pending or --group NAME.")
    if ref is not None and any(value not in (None, False) for value in what.values()):
        raise click.UsageError("--session, --include-future and --metrics-file go with --all-pending, not with an ID.")
    if again and ref is None and what["group"] is None:
        raise click.UsageError("--again goes with a task's ID, or with --group NAME.")
    scheduler = invocation.scheduler
    if ref is not None:
        _run_one(scheduler, scheduler.get(ref), again, as_json)
        return
    terminal.session_id(scheduler, what["session"])

    def drain() -> Drain:
        with progress_bar() as progress:
            return scheduler.drain(**what, again=again, progress=progress)

    _await_counts(scheduler, drain, what["group"], as_json)


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**12), metavar="N", help="The most tasks to take.")
@click.pass_obj
def tick(invocation: Invocation, limit: int | None) -> None:
    """Give each task that is due now one attempt.

    \b
    Examples:
      tickwork task tick
      tickwork task tick --limit 10
    """
    _await_counts(invocation.scheduler, lambda: invocation.scheduler.tick(limit=limit))


def _run_one(scheduler: Scheduler, task: Task, again: bool, as_json: bool) -> None:
    if task.status in ENDED and again:
        scheduler.require_same_settings(task.agent)
        task = scheduler.copy(task.id)
    elif task.status in ENDED:
        revive = ", and `tickwork task resume` revives it" * (task.status in ("failed", "blocked"))
        hint(f"The task had already ended, so nothing was run. --again runs a copy{revive}.")
    await_outcome(scheduler, scheduler.run, task.id, as_json)


def await_outcome(scheduler: Scheduler, wait: Callable[[str], Task], task_id: str, as_json: bool = False) -> None:
    """Wait, print the task, and raise if it failed. It is printed even if the wait fails: a script needs its id."""
    # On a terminal, the printed task includes the error and the chain. With JSON, those go to standard error.
    shown = is_for_people(as_json)
    try:
        task = wait(task_id)
    except (TickworkError, OSError, KeyboardInterrupt) as error:
        print_task(scheduler, task := scheduler.get(task_id), as_json)
        if shown and isinstance(error, Waiting) and task.waiting:
            raise Waiting(str(error).removeprefix(f"{task.waiting}\n")) from None
        raise
    print_task(scheduler, task, as_json)
    if task.status in ("failed", "blocked") or (task.recurring and task.last_error and task.status != "cancelled"):
        ending = {"failed": "The task failed", "blocked": "The task is blocked"}.get(task.status, "The run failed")
        if shown:
            raise TickworkError(f"{ending}. `tickwork task logs {id_cell(task.id)}` shows the run.")
        category = f" [{task.last_error_category}]" if task.last_error_category else ""
        cause = error_lines(task.last_error or "", None, _CAUSE_LINES)
        raise TickworkError(f"{ending}{category}: {' '.join(cause.split())}")
    if task.status == "cancelled" and overview.was_denied(scheduler, task.id):
        raise TickworkError("The task did not run." + ("" if shown else f" {task.last_error}"))
    parts = scheduler.chain(task.id)
    for line in [] if shown else task_display.draw_chain(parts, task.id):
        hint(line)
    if part := overview.failed_follower(scheduler, parts, task):
        cause = last_words(part.detail or "", _CAUSE_CHARS)
        raise TickworkError(f"A part of the chain failed: {part.name or part.id}. {cause}".rstrip())
    if not shown:
        _hint_outcome(scheduler, task)


def _hint_outcome(scheduler: Scheduler, task: Task) -> None:
    if task.status in ("cancelled", "paused"):
        hint(f"The task is {task.status}.")
    for last in scheduler.runs(task.id, limit=1).items:
        for warning in last.warnings:
            hint(f"Warning: {warning}")
        # A slot that only went by is also recorded as skipped, but has no worker. Mention only a guard's skip.
        if last.outcome == "skipped" and (last.worker_pid or task.status == "completed"):
            hint(f"The turn was skipped. {last.error}")


def _await_counts(
    scheduler: Scheduler, wait: Callable[[], Drain], group: str | None = None, as_json: bool = False
) -> None:
    def show(counts: Drain) -> None:
        if not is_for_people(as_json):
            print_json(counts)
            return
        outcomes = tally({word: count for word, count in asdict(counts).items() if word != "drained"})
        click.echo(f"This run: {outcomes}." if outcomes else "No task was run.")
        if group is not None:
            click.echo(_about_group(scheduler, group))
            click.echo(flat(f"Results: tickwork task results --group {quote(group)} -o results.xlsx"))

    began = scheduler.now()
    try:
        counts = wait()
    except Waiting as error:
        show(error.counts)
        raise
    show(counts)
    causes = "`tickwork task runs` shows the causes."
    if counts.failed or counts.blocked:
        raise TickworkError(f"{counts.failed:,} failed and {counts.blocked:,} blocked. {causes}")
    if counts.cancelled and (denied := min(overview.denied_since(scheduler, began), counts.cancelled)):
        raise TickworkError(f"{denied:,} denied, and so not run. {causes}")


def _about_group(scheduler: Scheduler, name: str) -> str:
    group = scheduler.group(name)
    cap = f", of at most {dollars(group.max_total_usd)}" if group.max_total_usd else ""
    cost = f" Cost: {dollars(group.cost_usd or 0)}{cap}." if group.cost_usd or cap else ""
    return f"Group {flat(name)}: {tally(group.counts) or 'no tasks'}.{cost}"


def print_group_change(scheduler: Scheduler, name: str, verb: str, count: int, as_json: bool, **more: object) -> None:
    """Say how many of a group's tasks changed. In JSON, `verb` is the name of that count."""
    if is_for_people(as_json):
        if count or verb != "edited":  # An edit of the cap alone changes no task.
            click.echo(f"{verb.capitalize()} {plural(count, 'task')}.")
        click.echo(_about_group(scheduler, name))
    else:
        print_json({verb: count, "group": name, **more})


@contextmanager
def progress_bar() -> Iterator[Callable[[Standing], None] | None]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    figures = progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
    # Redraw from the callback and not from a thread, since this process may go on to start workers.
    with progress.Progress(
        progress.BarColumn(bar_width=16),
        figures,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    ) as bar:
        line = bar.add_task("", total=None)

        def show(standing: Standing) -> None:
            bar.update(line, completed=standing.done, total=standing.total)
            bar.update(line, description=_describe_progress(standing, bar.tasks[0].speed), refresh=True)

        yield show


def _describe_progress(standing: Standing, per_second: float | None) -> str:
    parts = [f"{standing.done:,}/{standing.total:,}"]
    if per_second:
        parts.append(f"{per_second:,.1f}/s" if per_second >= 1 else f"{per_second * 60:,.1f}/min")
    if standing.cost_usd:
        parts.append(dollars(standing.cost_usd))
    if per_second:
        parts.append(f"{format_duration(1000 * round((standing.total - standing.done) / per_second))} left")
    return " · ".join(parts) + (f"\nPace: {flat(standing.limiting)}" if standing.limiting else "")


@click.command()
@terminal.task_id
@click.argument("text")
@click.option("--detach", is_flag=True, help="Only store the reply; do not wait for the answer.")
@terminal.as_json
@click.pass_obj
def reply(invocation: Invocation, ref: str, text: str, detach: bool, as_json: bool) -> None:
    """Continue a task's conversation, with its agent, rights and limits.

    \b
    Examples:
      tickwork task reply digest "Tell me more about the second one"
    """
    scheduler = invocation.scheduler
    task = scheduler.reply(ref, terminal.readable(text, "The reply"))
    if detach or not scheduler.runs_on_create():
        print_planned(scheduler, task, as_json)
    else:
        await_outcome(scheduler, scheduler.wait, task.id, as_json)


@click.command()
@terminal.optional_task_id
@terminal.in_group
@terminal.as_json
@click.pass_obj
def pause(invocation: Invocation, ref: str | None, group: str | None, as_json: bool) -> None:
    """Keep a task from firing. A running turn finishes.

    \b
    Examples:
      tickwork task pause standup
      tickwork task pause --group reviews
    """
    name = terminal.id_or_group(ref, group)
    if group is None:
        print_task(invocation.scheduler, invocation.scheduler.pause(name), as_json)
    else:
        print_group_change(invocation.scheduler, group, "paused", invocation.scheduler.pause_group(group), as_json)


@click.command()
@terminal.optional_task_id
@terminal.in_group
@terminal.as_json
@click.pass_obj
def resume(invocation: Invocation, ref: str | None, group: str | None, as_json: bool) -> None:
    """Revive a paused, failed or blocked task, with fresh attempts.

    \b
    Examples:
      tickwork task resume standup
      tickwork task resume --group reviews
    """
    name = terminal.id_or_group(ref, group)
    if group is None:
        print_planned(invocation.scheduler, invocation.scheduler.resume(name), as_json)
    else:
        count = invocation.scheduler.resume_group(group)
        print_group_change(invocation.scheduler, group, "resumed", count, as_json)
        if count and is_for_people(as_json) and invocation.scheduler.why_nothing_fires():
            hint(f"Run those that are due with: tickwork task run --group {quote(group)}")


@click.command()
@terminal.optional_task_id
@terminal.in_group
@terminal.as_json
@click.pass_obj
def cancel(invocation: Invocation, ref: str | None, group: str | None, as_json: bool) -> None:
    """End a task and its followers for good, and stop its running turn.

    \b
    Examples:
      tickwork task cancel standup
      tickwork task cancel --group reviews
    """
    name = terminal.id_or_group(ref, group)
    if group is None:
        print_task(invocation.scheduler, invocation.scheduler.cancel(name), as_json)
    else:
        print_group_change(invocation.scheduler, group, "cancelled", invocation.scheduler.cancel_group(group), as_json)


@click.command()
@click.option("--older-than", required=True, metavar="DURATION", help="How long ago a task must have ended.")
@click.pass_obj
def prune(invocation: Invocation, older_than: str) -> None:
    """Remove ended tasks with their runs.

    \b
    Example:
      tickwork task prune --older-than 30d
    """
    age = terminal.duration(older_than, "--older-than")
    count = invocation.scheduler.prune(age)
    if terminal.on_terminal():
        click.echo(f"Removed {plural(count, 'task')}.")
    else:
        print_json({"pruned": count})
