"""What `task create --from` does and prints."""

from collections.abc import Callable
from shlex import quote
from typing import IO, Any

import click

from ...common.text import dollars
from ...scheduler import Scheduler
from ...scheduler.lifecycle import waits
from ...scheduler.requests.costs import REPLY_TOKENS
from .output import hint, print_json
from .task_flags import Command

_OPTIONS: dict[str, dict[str, Any]] = {
    "--group": {"metavar": "NAME", "help": "The group that the tasks of --from join."},
    "--key": {"metavar": "COLUMN", "help": "The column that names each row. Default: its position."},
    "--encoding": {"metavar": "NAME", "help": "A table's encoding, such as cp1252. Default: UTF-8."},
    "--max-total-usd": {"metavar": "USD", "type": float, "help": "A cap on what the whole group may spend."},
    "--dry-run": {"is_flag": True, "default": None, "help": "Only print the count, first message and likely cost."},
}


def file_flags(command: Command) -> Command:
    for name, settings in reversed(_OPTIONS.items()):
        option: Callable[[Command], Command] = click.option(name, **settings)
        command = option(command)
    return command


def given_file_flags(values: dict[str, Any], *, with_file: bool) -> dict[str, Any]:
    """Those that were given, by their names in Python."""
    given = {}
    for flag in _OPTIONS:
        if (value := values[name := flag.removeprefix("--").replace("-", "_")]) is not None:
            if not with_file:
                raise click.UsageError(f"{flag} is for the tasks of a file. Add --from FILE.")
            given[name] = value
    return given


def load(scheduler: Scheduler, file: IO[bytes], fields: dict[str, Any], dry_run: bool = False, **how: Any) -> None:
    how |= {"message": fields.get("userMessage"), "defaults": fields}
    if dry_run:
        _preview(scheduler, file, how)
        return
    loaded = scheduler.load(file, **how)
    print_json(loaded)
    group = quote(loaded.group)
    if not loaded.created:
        hint("Nothing was added: the file is empty, or the group has all of its keys already.")
    elif fields.get("paused"):
        hint(f"Stored and paused. Release them with: tickwork task resume --group {group}")
    elif waits.nobody_fires(scheduler.state):
        hint(f"Stored. Run those that are due with: tickwork task run --all-pending --group {group}")


def _preview(scheduler: Scheduler, file: IO[bytes], how: dict[str, Any]) -> None:
    preview = scheduler.dry_run(file, **how)
    print_json(preview)
    hint(f"Nothing was stored. This would add {preview.count:,} task{'s' * (preview.count != 1)}.")
    if preview.likely_cost_usd is None:
        hint("The cost is not known: an agent is a program, or its model has no price in the settings.")
    elif preview.likely_cost_usd:
        hint(
            f"Likely cost: {dollars(preview.likely_cost_usd)}, for one call each and a reply of up to {REPLY_TOKENS} "
            "tokens. Tool calls and reasoning cost more; --max-total-usd sets a cap."
        )
