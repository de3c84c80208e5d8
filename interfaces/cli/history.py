"""What was said and done: `task runs`, `results`, `logs` and `diff`, and `tickwork session`."""

import os
import sys
from itertools import islice

import click
import msgspec

from ...common.records import OUTCOMES, Run, Step
from ...common.text import dollars, last_words
from ...scheduler import Scheduler
from ...scheduler.diagnostics import logs
from ...scheduler.schedules.times import format_duration, format_local
from ..wording import excerpt, plural
from . import terminal
from .terminal import (
    Invocation,
    complete_sessions,
    hint,
    id_cell,
    on_terminal,
    print_json,
    print_json_lines,
    print_json_list,
    print_steps,
    print_table,
    printable,
    text_cell,
    time_cell,
    with_category,
)

_CAUSE_CHARS = 200
_RESULTS_SHOWN = 100
_NAME_CHARS = 14
_TITLES = {"command": "The command:", "python": "The function printed:", "reply": "The reply:"}
_session_id = click.argument("ref", metavar="ID", shell_complete=complete_sessions)


@click.command()
@terminal.optional_task_id
@click.option("--outcome", multiple=True, metavar="A,B", help=f"Only these of: {', '.join(OUTCOMES)}.")
@terminal.limit
@click.option("--steps", is_flag=True, help="Show what was said in each run, with its tool calls.")
@terminal.as_json
@click.pass_obj
def runs(
    invocation: Invocation, ref: str | None, outcome: tuple[str, ...], limit: int, steps: bool, as_json: bool
) -> None:
    """List the runs of one task or of all, newest first.

    \b
    Examples:
      tickwork task runs
      tickwork task runs --outcome failed,blocked,missed
      tickwork task runs standup --steps --limit 1
    """
    scheduler = invocation.scheduler
    with terminal.naming({"limit": "--limit", "outcome": "--outcome"}):
        page = scheduler.stream_runs(ref, limit=limit, outcome=terminal.split_commas(outcome))
    if as_json and steps:
        print_json_list(msgspec.to_builtins(run) | {"steps": scheduler.steps(run)} for run in page.items)
    elif as_json:
        print_json_list(page.items)
    elif steps:
        for run in page.items:
            click.echo(f"{format_local(run.started_at)}  {run.task_id}  attempt {run.attempt}: {_outcome(run)}")
            print_steps(scheduler.steps(run))
            for warning in run.warnings:
                click.echo(printable(f"  warning:   {warning}"))
            click.echo(printable(f"  error:     {with_category(run.error, run.error_category)}\n") if run.error else "")
    else:
        rows = [row for part in page.parts for row in _run_rows(scheduler, part)]
        if rows or not on_terminal():
            print_table(["TASK", "NAME", "STARTED", "OUTCOME", "TRY", "TOOK", "COST", "REPLY OR ERROR"], rows)
        else:
            hint("No run matches." if outcome else "There are no runs.")
    if page.next_cursor:
        hint(f"These are the newest {limit:,}. --limit shows more.")


def _run_rows(scheduler: Scheduler, part: list[Run]) -> list[list[str]]:
    names = scheduler.names({run.task_id for run in part})
    return [_run_row(run, names.get(run.task_id)) for run in part]


def _run_row(run: Run, name: str | None) -> list[str]:
    """A row of `task runs`. To leave room for the reply, a terminal shows the name or the id, and omits attempt 1."""
    brief = on_terminal()
    task = [excerpt(name or id_cell(run.task_id), _NAME_CHARS), "-"] if brief else [run.task_id, name or "-"]
    attempt = "-" if brief and run.attempt <= 1 else str(run.attempt)
    took = "-" if run.finished_at is None else format_duration(run.finished_at - run.started_at)
    cost = dollars(run.cost_usd) if run.cost_usd else f"({dollars(run.nominal_usd)})" if run.nominal_usd else "-"
    category = None if brief else run.error_category
    said = with_category(last_words(run.error, _CAUSE_CHARS), category) if run.error else text_cell(run.reply or "")
    return [*task, time_cell(run.started_at), _outcome(run), attempt, took, cost, said]


def _outcome(run: Run) -> str:
    if run.warnings:
        return f"{run.outcome} {'⚠' if on_terminal() else '(warning)'}"
    return run.outcome if run.count == 1 else f"{run.outcome} x{run.count}"


@click.command()
@click.option("--group", required=True, metavar="NAME", help="The group that `task create --from` printed.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the input's columns and the outcomes, for a spreadsheet.")
@click.option(
    "-o", "--output", type=click.Path(), metavar="FILE", help="Write those as .csv, .xlsx, .jsonl or .parquet."
)
@click.pass_obj
def results(invocation: Invocation, group: str, as_csv: bool, output: str | None) -> None:
    """Print or write a group's replies, in the order of its file.

    \b
    Examples:
      tickwork task results --group reviews > replies.jsonl
      tickwork task results --group reviews -o replies.xlsx
    """
    if output is not None:
        if as_csv and not output.lower().endswith(".csv"):
            raise click.UsageError("With -o, the file's name says its form. Leave out --csv.")
        count = invocation.scheduler.write_results(group, output)
        hint(f"Wrote {plural(count, 'row')} to {output}.")
    elif as_csv:
        # CSV cannot escape control characters, so they are made visible only on a terminal.
        shown = printable if on_terminal() else str
        for line in invocation.scheduler.results_csv(group):
            click.echo(shown(line).encode(), nl=False)
    elif on_terminal():
        first = islice(invocation.scheduler.results(group), _RESULTS_SHOWN)
        rows = [(each.key, each.status, text_cell(each.last_error or each.result or "-")) for each in first]
        print_table(("KEY", "STATUS", "RESULT"), rows)
        more = f"These are the first {_RESULTS_SHOWN}. " * (len(rows) == _RESULTS_SHOWN)
        hint(f"{more}For every result in full, add -o FILE or --csv, or pipe this for JSON Lines.")
    else:
        print_json_lines(invocation.scheduler.results(group))


@click.command()
@terminal.task_id
@click.option("-f", "--follow", is_flag=True, help="Keep printing, through retries, until the slot has its outcome.")
@click.pass_obj
def show_logs(invocation: Invocation, ref: str, follow: bool) -> None:
    """Print the steps or the output of each attempt at the latest slot.

    \b
    Examples:
      tickwork task logs backup
      tickwork task logs backup -f
    """
    scheduler, printer = invocation.scheduler, _Printer()
    if follow:
        for log in logs.follow(scheduler, ref, hint):
            printer.show(log)
    elif run := logs.latest(scheduler, ref):
        for log in logs.earlier_attempts(scheduler, run):
            printer.show(log)
        printer.show(log := logs.read(scheduler, run))
        if log.run.outcome == "running":
            printer.say("It is still running. -f follows it.")
    for item in (unfinished := logs.unfinished_items(scheduler, ref)):
        hint(f"An item is {item.status}: tickwork task logs {item.id}")
    if len(unfinished) == logs.MOST_ITEMS:
        hint(f"`tickwork task list --group {ref} --status failed,blocked` lists all that failed.")
    if not printer.run_id and not unfinished:
        hint(f"The task has not run. `tickwork task show {ref}` says where it stands.")


class _Printer:
    """Prints logs: steps and output to standard output, and titles and outcomes to standard error."""

    def __init__(self) -> None:
        self.run_id: str | None = None
        self._source: str | None = None
        self._in_line = False

    def show(self, log: logs.RunLog) -> None:
        run = log.run
        if run.id != self.run_id:
            self.run_id, self._source = run.id, None
            if run.attempt:
                self.say(f"Attempt {run.attempt}, started {format_local(run.started_at)}")
        for entry in log.entries:
            if isinstance(entry, logs.Printed):
                self._print(entry)
                continue
            self._end_line()
            if isinstance(entry, Step):
                self._source = "steps"
                print_steps([entry])
            else:
                click.echo(entry.sentence)
        if run.outcome != "running":
            for warning in run.warnings:
                self.say(f"Warning: {warning}")
            self.say(_ending(run))

    def say(self, text: str) -> None:
        self._end_line()
        hint(text)

    def _print(self, entry: logs.Printed) -> None:
        """Print output, with a title if its source has changed. An agent's own output needs none at the start."""
        if entry.source != self._source and (self._source or entry.source not in _TITLES):
            self.say(_TITLES.get(entry.source, f"The {entry.source} command:"))
        self._source, self._in_line = entry.source, not entry.text.endswith("\n")
        click.echo(printable(entry.text), nl=False)

    def _end_line(self) -> None:
        if self._in_line:
            click.echo()
            self._in_line = False


def _ending(run: Run) -> str:
    took = f" after {format_duration(run.finished_at - run.started_at)}" if run.attempt and run.finished_at else ""
    if not run.error:
        return f"{run.outcome.capitalize()}{took}."
    # The rest of the error quotes the output, which has just been printed.
    first, *rest = run.error.split("\n")
    return f"{run.outcome.capitalize()}{took}: {f'{first} … {rest[-1]}' if rest else first}"


@click.command()
@terminal.task_id
@click.pass_obj
def diff(invocation: Invocation, ref: str) -> None:
    """Print the change on a branch, or on the latest one of a task.

    \b
    Example:
      tickwork task diff fix
    """
    if not (patch := invocation.scheduler.diff(ref)):
        hint("The branch has nothing that its base lacks.")
    elif sys.stdout.isatty():
        click.echo(printable(os.fsencode(patch).decode(errors="replace")))
    else:
        click.echo(os.fsencode(patch))


@click.group()
def session() -> None:
    """See and delete conversations.

    The tasks of a session run one at a time, in order, and see its earlier turns.

    \b
    Examples:
      tickwork session list
      tickwork session show research
    """


@session.command("list")
@terminal.limit
@terminal.as_json
@click.pass_obj
def list_sessions(invocation: Invocation, limit: int, as_json: bool) -> None:
    """List sessions, newest first.

    \b
    Example:
      tickwork session list --limit 10
    """
    with terminal.naming({"limit": "--limit"}):
        found = invocation.scheduler.sessions(limit=limit)
    if as_json:
        print_json(found)
    else:
        rows = [[each.id, time_cell(each.created_at), str(each.turns), str(each.live_tasks)] for each in found]
        print_table(["ID", "CREATED", "TURNS", "LIVE TASKS"], rows)


@session.command("show")
@_session_id
@terminal.as_json
@click.pass_obj
def show_session(invocation: Invocation, ref: str, as_json: bool) -> None:
    """Show the turns that a session remembers, oldest first.

    \b
    Example:
      tickwork session show research
    """
    found, turns = invocation.scheduler.stream_session(ref)
    if as_json:
        print_json_list(turns, lambda history: msgspec.to_builtins(found) | {"history": history})
        return
    click.echo(f"Session {found.id}, created {time_cell(found.created_at)}. Live tasks: {found.live_tasks:,}.")
    for number, steps in enumerate(turns, 1):
        click.echo(f"\nTurn {number}")
        print_steps(steps)


@session.command()
@_session_id
@click.pass_obj
def delete(invocation: Invocation, ref: str) -> None:
    """Forget what was said in a session.

    \b
    Example:
      tickwork session delete research
    """
    deleted = invocation.scheduler.delete_session(ref)
    print_json(deleted)
    if deleted.live_tasks:
        hint("Its recurring tasks start it afresh. Its waiting one-shots will be blocked; `task resume` revives one.")
