"""`task try`."""

from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import IO, Any

import click

from ...common.errors import TickworkError
from ...common.text import dollars
from ...scheduler import Candidate, Trial
from ...scheduler.service import SAMPLE
from ...scheduler.validation import documents
from ..wording import excerpt
from . import terminal
from .task_actions import progress_bar
from .task_definition import given_message, message_file
from .task_display import is_for_people
from .terminal import Invocation, flat, text_cell

_FLAG_OF_FIELD = {name: f"--{name}" for name in ("sample", "agent", "message", "schema", "expect")} | {
    "agents": "--agent"
}
_MOST_SHOWN = 20


@click.command("try")
@terminal.optional_task_id
@terminal.in_group
@click.option("--sample", type=int, default=SAMPLE, show_default=True, metavar="N", help="How many rows or runs.")
@click.option(
    "--agent",
    "agents",
    multiple=True,
    metavar="NAME",
    shell_complete=terminal.complete_agents,
    help="A model to try. Repeat it to compare several.",
)
@click.option("--message", "usermessage", metavar="TEXT", help="Another message. For a group, it is a template.")
@message_file
@click.option(
    "--schema",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    metavar="FILE",
    help="Another JSON Schema.",
)
@click.option("--expect", metavar="COLUMN", help="The column with the right answers. Default: the stored results.")
@terminal.as_json
@click.pass_obj
def try_change(invocation: Invocation, /, ref: str | None, group: str | None, as_json: bool, **flags: Any) -> None:
    """Try another model, message or schema on some rows or past runs.

    It changes nothing but spend. Tool calls that a past run made are answered from the record, the read tools run, and
    any other call leaves that case untried.

    \b
    Examples:
      tickwork task try --group reviews --sample 50 --agent mini --agent haiku --expect label
      tickwork task try morning --sample 5 --message-file shorter.md
    """
    name, scheduler = terminal.id_or_group(ref, group), invocation.scheduler
    with terminal.naming(_FLAG_OF_FIELD), progress_bar() as progress:
        message = given_message(flags, None)
        trial = scheduler.trial(
            ref,
            group=group,
            sample=flags["sample"],
            agents=flags["agents"],
            message=message and terminal.readable(message, "--message"),
            schema=None if flags["schema"] is None else documents.read(flags["schema"]),
            expect=flags["expect"],
            progress=progress,
        )
    if is_for_people(as_json):
        task = None if ref is None else scheduler.get(ref)
        of_rows = not task or task.each
        target = f"--group {quote(name)}" if of_rows else quote(name)
        period = f"all {trial.runs:,.0f} rows" if of_rows else "a month" if task and task.recurring else "one run"
        fallback = (task or scheduler.list(group=name, limit=1).items[0]).fallback
        _print_differences(trial, "KEY" if of_rows else "RUN", flags["expect"])
        for candidate in trial.candidates:
            click.echo("\n  ".join(map(flat, _summary(candidate, flags["expect"], period))))
            changes = " ".join(_changes(flags, candidate, message, fallback))
            if changes and candidate.tried and (of_rows or not task or task.status not in ("completed", "cancelled")):
                click.echo(terminal.printable(f"  Adopt it: tickwork task edit {target} {changes}"))
    else:
        terminal.print_json(trial)
    if trial.stopped:
        raise TickworkError(f"The trial stopped early. {trial.stopped}")
    if idle := next((each for each in trial.candidates if not each.tried), None):
        raise TickworkError(f"No case could be tried with {idle.agent}. {idle.cases[0].error}")


def _print_differences(trial: Trial, key: str, column: str | None) -> None:
    """Print the cases on which a candidate disagrees or fails. A lone candidate with no reference has all printed."""
    rows = []
    for cases in zip(*(each.cases for each in trial.candidates), strict=True):
        first, replies = cases[0], {(each.reply or "").strip() for each in cases if each.status != "untried"}
        is_news = first.expected is None and (len(replies) > 1 or (replies and not cases[1:]))
        if is_news or any(each.agreed is False or each.status == "failed" for each in cases):
            said = [f"{each.status}: {each.error}" if each.reply is None else each.reply for each in cases]
            name, given = (terminal.short_id(first.key), "") if key == "RUN" else (first.key, first.input)
            rows.append([name, *(text_cell(text) or "-" for text in (given, first.expected or "", *said))])
    if rows:
        header = [key, "INPUT", flat(column or "stored").upper(), *(flat(each.agent) for each in trial.candidates)]
        terminal.print_table(header, rows[:_MOST_SHOWN])
        click.echo(f"And {len(rows) - _MOST_SHOWN:,} more, which --json gives.\n" if rows[_MOST_SHOWN:] else "")


def _summary(candidate: Candidate, column: str | None, period: str) -> Iterator[str]:
    untried = [case for case in candidate.cases if case.status == "untried"]
    fitted = "" if candidate.fitted is None else f", {candidate.fitted:,} fit the schema"
    yield f"{candidate.agent}: {candidate.tried:,} tried{fitted}."
    if interval := candidate.interval:
        share, (low, high) = candidate.agreed / candidate.compared, interval
        agree = f"{candidate.agreed:,} of {candidate.compared:,} agree with {column or 'the stored results'}"
        yield f"{agree}: {share:.0%} (95% interval: {low:.0%} to {high:.0%})."
    elif candidate.tried:
        yield "No result is stored to compare with. --expect names a column of right answers."
    if untried:
        yield f"{len(untried):,} untried. The first: {excerpt(untried[0].error or '', 200)}"
    if candidate.cost_usd and candidate.likely_cost_usd:
        yield f"Cost: {dollars(candidate.cost_usd)}. Likely cost of {period}: {dollars(candidate.likely_cost_usd)}."
    elif candidate.tried and candidate.cost_usd is None:
        yield "Its model has no known price."


def _changes(flags: dict[str, Any], candidate: Candidate, message: str | None, fallback: str | None) -> Iterator[str]:
    """The flags of the edit that adopts a candidate. An agent cannot be its own `fallback`."""
    file: IO[bytes] | None = flags["message_file"]
    if flags["agents"]:
        yield f"--agent {quote(candidate.agent)}" + (" --unset fallback" if candidate.agent == fallback else "")
    if file and getattr(file, "name", "<stdin>") != "<stdin>":
        yield f"--message-file {quote(file.name)}"
    elif message:
        yield f"--message {quote(message)}"
    if flags["schema"]:
        yield f"--schema {quote(str(flags['schema']))}"
