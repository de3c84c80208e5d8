"""Tasks to and from files: `tickwork apply`, `export`, `import` and `backup`."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import click

from ...common import limits
from ...common.text import cut, visible
from ...scheduler.files import applying, task_file
from ...scheduler.files.applying import Applied
from ...scheduler.files.atomic_import import AtomicImport, from_atomic_agent
from ...scheduler.files.crontab_import import CrontabImport, from_crontab
from ...scheduler.service import back_up
from ...scheduler.settings import config
from ..wording import excerpt
from .terminal import Invocation, hint, printable

_VALUE_CHARS = 300
# The word for each action after a real run, and in a dry run.
_ACTIONS = {
    "create": ("created", "to create"),
    "update": ("updated", "to update"),
    "cancel": ("cancelled", "to cancel"),
    "keep": ("unchanged", "unchanged"),
}
_NOTES = {
    "paused": "is paused. Add paused = false, or use `tickwork task resume`",
    "blocked": "is blocked. `tickwork task resume` revives it",
    "failed": "has failed. `tickwork task resume` tries it again",
    "completed": "has completed, and does not run again",
    "cancelled": "was cancelled, and does not run again",
}
_ADVICE = {
    "tasks": "copy the block to {config}; the keys are the same",
    "telegram": "run `tickwork telegram pair`",
    "webhooks": "copy the block to {config}, and point each sender at `tickwork serve`",
}


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--prune", is_flag=True, help="Cancel the tasks that this file made and no longer lists.")
@click.pass_obj
def apply(invocation: Invocation, file: Path, dry_run: bool, prune: bool) -> None:
    """Make tasks match a TOML file, all of it or none.

    \b
    A file:
      [[task]]
      name = "standup"
      message = "Summarize yesterday's commits"
      cron = "0 9 * * 1-5"

    \b
    Examples:
      tickwork apply tasks.toml --dry-run
      tickwork apply tasks.toml --prune
    """
    changes = applying.apply(invocation.scheduler, file, dry_run=dry_run, prune=prune)
    counts = Counter[str](change.action for change in changes)
    summary = ", ".join(f"{counts[action]:,} {words[dry_run]}" for action, words in _ACTIONS.items())
    lines = [line for change in changes for line in _change_lines(change)]
    click.echo(printable("\n".join([*lines, f"{summary}." + " Dry run: nothing was changed." * dry_run])))
    if not dry_run and (counts["create"] or counts["update"]):
        invocation.warn_if_nothing_fires()


def _change_lines(change: Applied) -> Iterator[str]:
    label, status = excerpt(change.label, 80), change.status
    if change.action == "create":
        yield f"+ {label} ({change.when}{', paused' * bool(change.turned)})"
    elif change.action == "cancel":
        yield f"- {label}"
    elif change.action == "unlisted":
        fix = "--prune cancels it" if change.made_by_file else "No file made it, so use `tickwork task cancel`"
        yield f"? {label} is no longer in the file, and stays {status}. {fix}."
    else:
        if change.action == "update":
            yield f"~ {label}" + (f" ({change.turned})" if change.turned else "")
            yield from (f"    {word}: {_shown(old)} -> {_shown(new)}" for word, old, new in change.differences)
        if status and status in _NOTES and not change.turned and not (status == "paused" and change.listed_paused):
            yield f"= {label} {_NOTES[status]}."


def _shown(value: object) -> str:
    return "(unset)" if value is None else cut(json.dumps(value, ensure_ascii=False, default=str), _VALUE_CHARS)


@click.command()
@click.pass_obj
def export(invocation: Invocation) -> None:
    """Print live tasks with a name or schedule as a task file.

    \b
    Example:
      tickwork export > tasks.toml
    """
    tables = task_file.export(invocation.scheduler)
    data = visible("\n".join(tables)).encode()
    click.echo(data, nl=False)
    if (left_out := task_file.count_live(invocation.scheduler) - len(tables)) > 0:
        hint(f"Left out: {left_out:,} that came from a webhook, or have neither a name nor a schedule.")
    if task_file.has_masks(tables):
        hint("Secrets in env are masked. `apply` keeps them here; on another machine, fill them in first.")
    if len(tables) > limits.TASK_FILE_TASKS or len(data) > limits.TASK_FILE_BYTES:
        hint("This is more than `tickwork apply` takes at once. Split it, or use `tickwork backup`.")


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
      crontab -e && tickwork import crontab jobs.cron --activate
    """
    path = Path(str(getattr(file, "name", "-"))).absolute()
    done = from_crontab(ctx.obj.scheduler, file, path, system=system, dry_run=dry_run, activate=activate)
    jobs = ((f"Line {line}", job.name, job.when, excerpt(job.message, 60)) for line, job in done.new)
    lines = [": ".join(filter(None, job)) for job in jobs]
    lines += [f"Note: line {line}: {note}" for line, note in sorted(done.notes)]
    lines += [f"Not taken: line {line}: {cause}" for line, cause in done.refused]
    new = f"{len(done.new):,}, {'active' if activate else 'paused'}" if done.new else "0"
    lines.append(_summary(done, new, dry_run))
    click.echo("\n".join(map(printable, lines)))
    if done.new and not activate:
        hint("Take these jobs out of cron, then import the same file with --activate, or use `tickwork task resume`.")
    if done.refused:
        hint("A line that was not taken must stay in cron, if it is to go on running.")
    if activate and not dry_run and (done.new or done.activated):
        ctx.obj.warn_if_nothing_fires()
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
    done = from_atomic_agent(ctx.obj.scheduler, directory, dry_run=dry_run, activate=activate)
    for task_id, cause in done.refused:
        click.echo(printable(f"Not taken: {excerpt(task_id, 110)}: {cause}"))
    new = f"{done.live + done.ended:,}: {done.live:,} {'active' if activate else 'paused'}, {done.ended:,} ended"
    click.echo(_summary(done, new, dry_run))
    if done.refused:
        hint("Mend each cause and import again, or create those tasks anew.")
    if done.live and not activate:
        hint("Once Atomic Agent is stopped, import again with --activate, or use `tickwork task resume ID`.")
    if activate and not dry_run and (done.live or done.activated):
        ctx.obj.warn_if_nothing_fires()
    if done.blocks is None:
        hint(f"{directory / config.FILE} cannot be read. Settings are not imported; see docs/import.md.")
    elif done.blocks:
        hint(f"Settings are not imported. For those in {directory / config.FILE}:")
        for block in done.blocks:
            hint(f"  {block}: {_ADVICE[block].format(config=ctx.obj.state_dir / config.FILE)}.")
    ctx.exit(1 if done.refused else 0)


def _summary(done: AtomicImport | CrontabImport, new: str, dry_run: bool) -> str:
    activated = f" ({done.activated:,} {'to activate' if dry_run else 'activated'})" if done.activated else ""
    rest = f"Already here: {done.known:,}{activated}. Not taken: {len(done.refused):,}."
    return f"{'Would import' if dry_run else 'Imported'} {new}. {rest}"


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@click.pass_obj
def backup(invocation: Invocation, file: Path, force: bool) -> None:
    """Copy the database to FILE, even while the scheduler runs.

    \b
    Examples:
      tickwork backup tickwork-$(date +%F).sqlite
      tickwork backup latest.sqlite --force
    """
    back_up(directory := invocation.state_dir, file, force=force)
    click.echo(printable(f"Wrote {click.format_filename(file)} ({file.stat().st_size:,} bytes)"))
    hint(f"Settings and keys are not in it. They are config.json and secrets.env in {directory}.")
