"""`task runs` and `task results`."""

import click
import msgspec

from ...common.records import OUTCOMES, Run
from ...common.text import dollars, last_words
from ...scheduler import Scheduler
from ...scheduler.requests import lookup
from ...scheduler.schedules.times import format_duration, format_local
from ...store import views
from . import parameters
from .cells import id_cell, print_steps, text_cell, time_cell, with_category
from .invocation import Invocation
from .output import hint, on_terminal, one_line, print_json_lines, print_json_list, print_table, printable

_CAUSE_CHARS = 200
_NAME_CHARS = 14


@click.command()
@parameters.optional_task_id
@click.option("--outcome", multiple=True, metavar="A,B", help=f"Only these of: {', '.join(OUTCOMES)}.")
@parameters.limit
@click.option("--steps", is_flag=True, help="Show what was said in each run, with its tool calls.")
@parameters.as_json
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
    with parameters.naming({"limit": "--limit", "outcome": "--outcome"}):
        task = None if ref is None else scheduler.find(ref)
        page = lookup.run_page(scheduler.state, task, limit, None, parameters.split_commas(outcome))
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
        rows = [row for part in page.parts for row in _rows(scheduler, part)]
        if rows or not on_terminal():
            print_table(["TASK", "NAME", "STARTED", "OUTCOME", "TRY", "TOOK", "COST", "REPLY OR ERROR"], rows)
        else:
            hint("No run matches." if outcome else "There are no runs.")
    if page.next_cursor:
        hint(f"These are the newest {limit:,}. --limit shows more.")


def _rows(scheduler: Scheduler, part: list[Run]) -> list[list[str]]:
    names = views.names(scheduler.state.store, {run.task_id for run in part})
    return [_row(run, names.get(run.task_id)) for run in part]


def _row(run: Run, name: str | None) -> list[str]:
    """A terminal's width goes to the reply: a name stands in for the id, and a first attempt goes without saying."""
    brief = on_terminal()
    task = [one_line(name or id_cell(run.task_id), _NAME_CHARS), "-"] if brief else [run.task_id, name or "-"]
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
@click.pass_obj
def results(invocation: Invocation, group: str, as_csv: bool) -> None:
    """Print a group's replies as JSON Lines or CSV, in the order of its file.

    \b
    Examples:
      tickwork task results --group batch > replies.jsonl
      tickwork task results --group batch --csv > replies.csv
    """
    if not as_csv:
        print_json_lines(invocation.scheduler.results(group))
        return
    # CSV has no escapes, so only a terminal gets control characters written out.
    shown = printable if on_terminal() else str
    for line in invocation.scheduler.results_csv(group):
        click.echo(shown(line).encode(), nl=False)
