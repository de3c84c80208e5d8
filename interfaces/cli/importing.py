"""`tickwork import`."""

from pathlib import Path
from typing import IO

import click

from ...scheduler.files.atomic_import import Imported, from_atomic_agent
from ...scheduler.files.crontab_import import from_crontab
from ...scheduler.lifecycle import waits
from ...scheduler.schedules.schedules import short
from ...scheduler.settings import config
from ...store.inserts import Draft
from ...store.rows import read_schedule
from .output import hint, one_line, printable

_ADVICE = {
    "tasks": "copy the block to {config}; the keys are the same",
    "telegram": "run `tickwork telegram pair`",
    "webhooks": "copy the block to {config}, and point each sender at `tickwork serve`",
}


@click.group("import")
def import_from() -> None:
    """Copy tasks from another scheduler.

    \b
    Examples:
      crontab -l | tickwork import crontab - --dry-run
      tickwork import atomic-agent ~/.atomic-agent --dry-run
    """


@import_from.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Say what would be imported, and change nothing.")
@click.option("--activate", is_flag=True, help="Let the tasks fire here. Take them out of cron first.")
@click.option("--system/--no-system", default=None, help="Whether each job names a user, as in /etc/crontab.")
@click.pass_context
def crontab(ctx: click.Context, file: IO[bytes], dry_run: bool, activate: bool, system: bool | None) -> None:
    """Copy the jobs of a crontab, as shell tasks.

    FILE is only read; - is standard input. The tasks arrive paused, so that nothing fires in two places. Importing
    again adds what is new, and with --activate also updates changed jobs and pauses removed ones. Exits 1
    if a line could not be taken.

    \b
    Examples:
      crontab -l > jobs.cron && tickwork import crontab jobs.cron
      crontab -r && tickwork import crontab jobs.cron --activate
    """
    state, path = ctx.obj.scheduler.state, Path(str(getattr(file, "name", "-"))).absolute()
    done = from_crontab(state, file, path, system=system, dry_run=dry_run, activate=activate)
    lines = [f"Line {line}: {_brief(draft)}" for line, draft in done.new]
    lines += [f"Note: line {line}: {note}" for line, note in sorted(done.notes)]
    lines += [f"Not taken: line {line}: {cause}" for line, cause in done.refused]
    lines.append(
        f"{'Would import' if dry_run else 'Imported'} {len(done.new):,}, {'active' if activate else 'paused'}. "
        + _rest(done.known, done.activated, len(done.refused), dry_run)
    )
    click.echo("\n".join(map(printable, lines)))
    if done.new and not activate:
        hint("Take these jobs out of cron, then import the same file with --activate, or use `tickwork task resume`.")
    if activate and not dry_run and (done.new or done.activated) and (warning := waits.nobody_fires(state)):
        hint(warning)
    ctx.exit(1 if done.refused else 0)


@import_from.command("atomic-agent")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option("--dry-run", is_flag=True, help="Say what would be imported, and change nothing.")
@click.option("--activate", is_flag=True, help="Let live tasks fire here. Stop Atomic Agent first.")
@click.pass_context
def atomic_agent(ctx: click.Context, directory: Path, dry_run: bool, activate: bool) -> None:
    """Copy the tasks of Atomic Agent's state directory.

    DIR is only read. Live tasks arrive paused, so that nothing fires in two places. Importing again adds only what
    is new. Exits 1 if a row could not be taken.

    \b
    Examples:
      tickwork import atomic-agent ~/.atomic-agent
      tickwork import atomic-agent ~/.atomic-agent --activate
    """
    state = ctx.obj.scheduler.state
    done = from_atomic_agent(state, directory, dry_run=dry_run, activate=activate)
    for task_id, cause in done.refused:
        click.echo(printable(f"Not taken: {one_line(task_id, 110)}: {cause}"))
    click.echo(_summary(done, dry_run, activate))
    if done.refused:
        hint("Mend each cause and import again, or create those tasks anew.")
    if done.live and not activate:
        hint("Once Atomic Agent is stopped, import again with --activate, or use `tickwork task resume ID`.")
    if activate and not dry_run and (done.live or done.activated) and (warning := waits.nobody_fires(state)):
        hint(warning)
    if done.blocks is None:
        hint(f"{directory / config.FILE} cannot be read. Settings are not imported; see docs/import.md.")
    elif done.blocks:
        hint(f"Settings are not imported. For those in {directory / config.FILE}:")
        for block in done.blocks:
            hint(f"  {block}: {_ADVICE[block].format(config=state.directory / config.FILE)}.")
    ctx.exit(1 if done.refused else 0)


def _brief(draft: Draft) -> str:
    when = short(read_schedule(draft.schedule_json or ""))
    return ": ".join(filter(None, [draft.name, when, one_line(draft.message, 60)]))


def _summary(done: Imported, dry_run: bool, activate: bool) -> str:
    return (
        f"{'Would import' if dry_run else 'Imported'} {done.live + done.ended:,}: "
        f"{done.live:,} {'active' if activate else 'paused'}, {done.ended:,} ended. "
        + _rest(done.known, done.activated, len(done.refused), dry_run)
    )


def _rest(known: int, activated: int, refused: int, dry_run: bool) -> str:
    woken = f" ({activated:,} {'to activate' if dry_run else 'activated'})" if activated else ""
    return f"Already here: {known:,}{woken}. Not taken: {refused:,}."
