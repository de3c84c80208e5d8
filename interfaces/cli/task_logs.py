"""`task logs`."""

import click

from ...common.records import Run, Step
from ...scheduler.diagnostics import logs
from ...scheduler.schedules.times import format_duration, format_local
from . import parameters
from .cells import print_steps
from .invocation import Invocation
from .output import hint, printable

_TITLES = {"command": "The command:", "python": "The function printed:", "reply": "The reply:"}


@click.command()
@parameters.task_id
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
    if not printer.run_id and not unfinished:
        hint(f"The task has not run. `tickwork task show {ref}` says where it stands.")


class _Printer:
    """The steps and the output go to standard output, and what is said about them to standard error."""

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
        """An agent's own output needs a title only after something else."""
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
    # The last words in an error have just been printed.
    first, *rest = run.error.split("\n")
    return f"{run.outcome.capitalize()}{took}: {f'{first} … {rest[-1]}' if rest else first}"
