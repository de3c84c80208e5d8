"""The flags that define a task. `create` and `edit` share them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec import Struct

from ...common.errors import BadInput
from ...common.records import Schedule
from ...common.stamps import now_ms
from ...scheduler.schedules import schedules
from ...scheduler.validation import documents
from .completion import complete_agents
from .parameters import duration, readable, split_commas

Command = TypeVar("Command", bound=Callable[..., None])


class Flag(Struct, frozen=True):
    """`field` is the JSON name, and `metavar` also says how the value is read. A flag with none is a switch."""

    name: str
    field: str
    metavar: str | None
    help: str


FLAGS = (
    Flag("--message", "userMessage", "TEXT", "What the agent is asked."),
    Flag("--after", "after", "REF", "Run after this task, or group:NAME, in place of a schedule. Repeatable."),
    Flag("--on", "on", "OUTCOME", "With --after: success (the default), failure or any."),
    Flag("--each", "each", None, "With --after: run once for each item of the reply, as {{item}}."),
    Flag("--name", "name", "NAME", "A name that commands take in place of the id."),
    Flag("--agent", "agent", "NAME", "default, remind, shell, claude, codex, or one from the settings."),
    Flag("--context", "context", "JSON", "An object that the agent sees at each run."),
    Flag("--notify", "notify", "CHANNEL", "Report each run to telegram, or to a channel from the settings."),
    Flag("--notify-on", "notifyOn", "WHEN", "always, or failure: only failures, missed slots, warnings, recoveries."),
    Flag("--workdir", "workdir", "DIR", "Where the turn works. Default: the current directory."),
    Flag("--env", "env", "NAME=VALUE", "A variable for the task's commands. Repeatable."),
    Flag(
        "--allow",
        "allow",
        "GRANTS",
        "Of read, tasks, write, sandbox, net, shell, fetch, mcp:NAME; or none. Default: read,tasks.",
    ),
    Flag("--ask", "ask", "GRANTS", "Have the owner approve each call of these grants' tools; run: each slot."),
    Flag(
        "--worktree", "worktree", None, "Work in a checkout, and leave a branch. Grants read,write,sandbox by default."
    ),
    Flag("--base", "base", "BRANCH", "Where each checkout starts. Default: the current branch."),
    Flag("--setup", "setup", "CMD", "Run CMD in each new checkout, to install dependencies."),
    Flag("--fresh", "fresh", None, "Start each run without the session's history."),
    Flag("--max-steps", "maxSteps", "N", "The most model steps in a turn. Default: 25; for a coding agent, none."),
    Flag("--max-attempts", "maxAttempts", "N", "Attempts for each slot. Default: 3."),
    Flag("--timeout", "timeoutMs", "DURATION", "The time limit of one attempt. Default: 10m; for a coding agent, 1h."),
    Flag("--max-cost-usd", "maxCostUsd", "USD", "End a run that has cost this much."),
    Flag("--max-tokens", "maxTokens", "N", "End a run that has used this many tokens."),
    Flag("--if", "if", "CMD", "Run CMD first. Exit 0 adds its output to the message; exit 1 skips the turn."),
    Flag("--if-changed", "ifChanged", "CMD", "Skip the turn if CMD prints what it did at the last success."),
    Flag("--check", "check", "CMD", "CMD gets the reply on standard input, and must exit 0."),
    Flag("--schema", "schema", "FILE", "The reply must be JSON that fits this JSON Schema."),
    Flag("--catch-up", "catchUp", "N", "After downtime, run the latest N slots. Default: 1."),
    Flag("--max-late", "maxLateMs", "DURATION", "Miss a slot instead of running it later than this."),
    Flag("--except-holidays", "exceptHolidays", "PLACE", "Skip slots on its public holidays: US, GB-ENG, DE-BE."),
    Flag("--no-repeat", "noRepeat", None, "Fail a turn that a crash cut off, instead of running it again."),
)
SCHEDULE_FLAGS = (
    Flag("--when", "when", "PHRASE", 'In plain words: "weekdays at 9", "every 2 hours", "next monday 14:00".'),
    Flag("--at", "at", "TIME", 'Run once, at a time such as 2027-07-01T09:00 or "tomorrow 9am".'),
    Flag("--in", "delay", "DURATION", "Run once, after a duration such as 20m."),
    Flag("--every", "every", "DURATION", "Run at an interval, such as 1h30m or 3600."),
    Flag("--cron", "cron", "EXPR", 'Run on a cron expression, such as "0 9 * * 1-5".'),
    Flag("--tz", "tz", "ZONE", "The IANA zone of --when, --cron or --at. Default: this machine's."),
)
FLAG_OF_FIELD = {flag.field: flag.name for flag in (*FLAGS, *SCHEDULE_FLAGS)} | {
    "in": "--in",
    "everyMs": "--every",
    "expression": "--cron",
    "sessionId": "--session",
}
_NO_GRANTS = "none"
_SETTINGS: dict[str | None, dict[str, Any]] = {
    None: {"is_flag": True, "default": None},
    "N": {"type": int},
    "USD": {"type": float},
    "DIR": {"type": click.Path(file_okay=False, readable=False)},
    "FILE": {"type": click.Path(readable=False, path_type=Path)},
    "GRANTS": {"multiple": True},
    "REF": {"multiple": True},
    "NAME=VALUE": {"multiple": True},
}


def task_flags(command: Command) -> Command:
    for flag in reversed((FLAGS[0], *SCHEDULE_FLAGS, *FLAGS[1:])):
        option = click.option(
            flag.name,
            _variable(flag),
            metavar=flag.metavar,
            help=flag.help,
            shell_complete=complete_agents if flag.field == "agent" else None,
            **_SETTINGS.get(flag.metavar, {}),
        )
        command = option(command)
    return command


def given_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, apart from the schedule, as the fields of a task."""
    given = ((flag, values[_variable(flag)]) for flag in FLAGS)
    return {flag.field: _read(flag, value) for flag, value in given if value not in (None, ())}


def given_schedule(values: Mapping[str, Any]) -> Schedule | None:
    schedule = schedules.from_words(**{flag.field: values[_variable(flag)] for flag in SCHEDULE_FLAGS}, now=now_ms())
    if schedule is None and values["tz"] is not None:
        raise BadInput("--tz is the zone of a schedule, and there is none. Add --when, --cron or --at.")
    return schedule


def _variable(flag: Flag) -> str:
    return flag.field.lower()


def _read(flag: Flag, value: Any) -> object:
    if flag.metavar == "DURATION":
        if not (ms := duration(value, flag.name)):
            raise BadInput(f"{flag.name} must be longer than zero.")
        return ms
    if flag.metavar == "JSON":
        return documents.parse_json(readable(value, flag.name), flag.name)
    if flag.metavar == "FILE":
        return documents.read(value)
    if flag.metavar == "USD" and not abs(value) < float("inf"):
        raise BadInput(f"{flag.name} must be an amount such as 0.50, not {value}.")
    if flag.metavar == "REF":
        return [readable(each, flag.name) for each in value]
    if flag.metavar == "NAME=VALUE":
        if not all("=" in each for each in value):
            raise BadInput(f"{flag.name} takes NAME=VALUE, as in {flag.name} LANG=C. One has no = sign.")
        return dict(readable(each, flag.name).split("=", 1) for each in value)
    if flag.metavar == "GRANTS":
        if not (grants := split_commas(value)) and flag.field == "ask":
            raise BadInput("--ask is empty, so nothing would be asked. Give grants, such as shell, or run.")
        return [] if grants == [_NO_GRANTS] else grants
    return readable(value, flag.name) if isinstance(value, str) else value
