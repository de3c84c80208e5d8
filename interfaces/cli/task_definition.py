"""`task create`, `edit` and `preview`, and the flags that define a task."""

import io
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import IO, Any, TypeVar

import click
from msgspec import Struct

from ...common.errors import BadInput
from ...common.limits import MESSAGE_CHARS
from ...common.records import ENDED, At, Cron, Schedule, Task
from ...common.stamps import now_ms
from ...common.text import dollars
from ...scheduler import Scheduler
from ...scheduler.schedules import schedules, times
from ...scheduler.service import REPLY_TOKENS, Preview
from ...scheduler.settings import config
from ...scheduler.validation import documents
from ..wording import plural
from . import terminal
from .task_display import is_for_people, print_planned
from .terminal import (
    Invocation,
    complete_agents,
    complete_sessions,
    duration,
    flat,
    hint,
    naming,
    print_json,
    readable,
    split_commas,
)

Command = TypeVar("Command", bound=Callable[..., None])
_NO_GRANTS = "none"
_SETTINGS: dict[str | None, dict[str, Any]] = {
    None: {"is_flag": True, "default": None},
    "N": {"type": int},
    "USD": {"type": float},
    "DIR": {"type": click.Path(file_okay=False, readable=False)},
    "FILE": {"type": click.Path(readable=False, path_type=Path)},
    "GRANTS": {"multiple": True},
    "REF": {"multiple": True},
    "PATH": {"multiple": True},
    "NAME=VALUE": {"multiple": True},
}
_NOT_TEXT = "The message's file is not UTF-8 or UTF-16 text. Save it as UTF-8."
message_file = click.option(
    "--message-file", type=click.File("rb"), metavar="FILE", help="Read the message from this file; - is stdin."
)
_MESSAGE = "usermessage"
_REDONE = {"userMessage", "agent", "schema", "context", "attach"}
_CAP = "maxTotalUsd"


class Flag(Struct, frozen=True):
    """`field` is the flag's JSON name. `metavar` also selects how the value is parsed, and is None for a switch."""

    name: str
    field: str
    metavar: str | None
    help: str


FLAGS = (
    Flag("--message", "userMessage", "TEXT", "What the agent is asked."),
    Flag("--after", "after", "REF", "Run after this task, or group:NAME, in place of a schedule. Repeatable."),
    Flag("--on", "on", "OUTCOME", "With --after: success (the default), failure or any."),
    Flag("--each", "each", None, "With --after: run once for each item of the reply, as {{item}}."),
    Flag("--once-per", "oncePer", "TEMPLATE", "With --each: do each key once over all slots, such as '{{item.id}}'."),
    Flag("--watch", "watch", "SOURCE", "Run once for each new file of a folder or glob, or entry of a feed's URL."),
    Flag("--name", "name", "NAME", "A name that commands take in place of the id."),
    Flag("--agent", "agent", "NAME", "remind, shell, claude, codex, PROVIDER:MODEL, or one from the settings."),
    Flag("--fallback", "fallback", "AGENT", "Who takes over during the agent's outage or usage limit."),
    Flag("--by", "by", "WHEN", "When the result is needed, such as 08:00 or 6h. Calls then go at half price."),
    Flag("--attach", "attach", "PATH", "Give the agent this image, PDF or text file. Repeatable."),
    Flag("--context", "context", "JSON", "An object that the agent sees at each run."),
    Flag("--notify", "notify", "CHANNEL", "Report each run to telegram, or to a channel from the settings."),
    Flag("--notify-on", "notifyOn", "WHEN", "always; failure: only what goes wrong; or output: that, and any output."),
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
    Flag("--rounds", "rounds", "N", "Tries to pass --check or --schema, each with its own --timeout. Default: 2."),
    Flag("--catch-up", "catchUp", "N", "After downtime, run the latest N slots. Default: 1."),
    Flag("--max-late", "maxLateMs", "DURATION", "Miss a slot instead of running it later than this."),
    Flag("--except-holidays", "exceptHolidays", "PLACE", "Skip slots on its public holidays: US, GB-ENG, DE-BE."),
    Flag("--no-repeat", "noRepeat", None, "Fail a turn that a crash cut off, instead of running it again."),
)
_SCHEDULE_FLAGS = (
    Flag("--when", "when", "PHRASE", 'In plain words: "weekdays at 9", "every 2 hours", "next monday 14:00".'),
    Flag("--at", "at", "TIME", 'Run once, at a time such as 2027-07-01T09:00 or "tomorrow 9am".'),
    Flag("--in", "delay", "DURATION", "Run once, after a duration such as 20m."),
    Flag("--every", "every", "DURATION", "Run at an interval, such as 1h30m or 3600."),
    Flag("--cron", "cron", "EXPR", 'Run on a cron expression, such as "0 9 * * 1-5".'),
    Flag("--tz", "tz", "ZONE", "The IANA zone of --when, --cron or --at. Default: this machine's."),
)
_FILE_FLAGS = (
    Flag("--group", "group", "NAME", "The group that the tasks of --from join."),
    Flag("--key", "key", "COLUMN", "The column that names each row. Default: its position."),
    Flag("--encoding", "encoding", "NAME", "A table's encoding, such as cp1252. Default: UTF-8."),
    Flag("--max-total-usd", "max_total_usd", "USD", "A cap on what the whole group may spend."),
    Flag("--dry-run", "dry_run", None, "Only print the count, first message and likely cost."),
)
_TASK_FLAGS = (FLAGS[0], *_SCHEDULE_FLAGS, *FLAGS[1:])
_FLAG_OF_FIELD = {flag.field: flag.name for flag in (*FLAGS, *_SCHEDULE_FLAGS)} | {
    "in": "--in",
    "everyMs": "--every",
    "expression": "--cron",
    "sessionId": "--session",
    "maxTotalUsd": "--max-total-usd",
    "encoding": "--encoding",
}
_UNSET = {"schedule": "schedule", "max-total-usd": _CAP} | {
    flag.name.removeprefix("--"): flag.field for flag in FLAGS[1:]
}


_SECTIONS = {
    "Common options": "message message-file when name agent notify allow",
    "When": "at in every cron tz except-holidays catch-up max-late if if-changed by",
    "After other work, or for what is new": "after on each once-per watch",
    "What the agent gets": "attach context session fresh workdir env",
    "Code and checks": "worktree base setup check schema rounds",
    "Limits and failures": "max-cost-usd max-tokens max-steps timeout max-attempts no-repeat fallback ask notify-on",
    "Rows of a file": "from group key encoding max-total-usd dry-run",
}


class _InSections(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        left = {each.opts[-1].lstrip("-"): record for each in options if (record := each.get_help_record(ctx))}
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([left.pop(name) for name in names.split() if name in left])
        with formatter.section("Other options"):
            formatter.write_dl(list(left.values()))


def _options(flags: Sequence[Flag]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for flag in reversed(flags):
            complete = complete_agents if flag.field in ("agent", "fallback") else None
            how: dict[str, Any] = {"metavar": flag.metavar, "help": flag.help, "shell_complete": complete}
            command = click.option(flag.name, _variable(flag), **how, **_SETTINGS.get(flag.metavar, {}))(command)
        return command

    return add


def _given_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, apart from the schedule, as the fields of a task."""
    given = ((flag, values[_variable(flag)]) for flag in FLAGS)
    return {flag.field: _read_flag(flag, value) for flag, value in given if value not in (None, ())}


def _given_schedule(values: Mapping[str, Any]) -> Schedule | None:
    schedule = schedules.from_words(**{flag.field: values[_variable(flag)] for flag in _SCHEDULE_FLAGS}, now=now_ms())
    if schedule is None and values["tz"] is not None:
        raise BadInput("--tz is the zone of a schedule, and there is none. Add --when, --cron or --at.")
    return schedule


def _variable(flag: Flag) -> str:
    return flag.field.lower()


def _read_flag(flag: Flag, value: Any) -> object:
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
    if flag.metavar in ("REF", "PATH"):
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


def given_message(flags: Mapping[str, Any], argument: str | None) -> str | None:
    flag, file = flags[_MESSAGE], flags["message_file"]
    if sum(each is not None for each in (flag, argument, file)) > 1:
        raise click.UsageError("The message was given twice. Put it in quotes, and give it in one way only.")
    if argument == "-":
        file = sys.stdin.buffer
    if file:
        return _read_message(file)
    return argument if flag is None else flag


def _read_message(file: IO[bytes]) -> str:
    r"""Read a message file. Line ends become `\n`, since a shell would take a carriage return for part of a word."""
    most_bytes = 8 * MESSAGE_CHARS  # CRLF takes 8 bytes in UTF-32
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise BadInput(f"The message's file is too large: a message has at most {MESSAGE_CHARS:,} characters.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().rstrip()
    except UnicodeError:
        raise BadInput(_NOT_TEXT) from None
    if "\0" in text:
        raise BadInput(_NOT_TEXT)
    if not text:
        raise BadInput("The message's file is empty. Say what the agent should do.")
    return text


@click.command(cls=_InSections)
@click.argument("text", metavar="[MESSAGE]", required=False)
@_options(_TASK_FLAGS)
@message_file
@click.option("--session", metavar="ID", shell_complete=complete_sessions, help="The conversation to join or start.")
@click.option("--detach", is_flag=True, help="Only store the task; do not wait for it.")
@click.option("--paused", is_flag=True, help="Store it paused, until `task resume`.")
@click.option(
    "--from",
    "file",
    type=click.Path(readable=False),
    metavar="FILE",
    help="A table, JSON Lines, a folder or a glob; - is stdin.",
)
@_options(_FILE_FLAGS)
@terminal.as_json
@click.pass_obj
def create(invocation: Invocation, /, text: str | None, file: str | None, as_json: bool, **flags: Any) -> None:
    """Create a task, or a file of them.

    A task with no schedule runs now, and the command waits for it. --from only stores: a task for each row, with its
    values in --message, or without --message a task from each line of JSON. The other flags are then defaults.

    \b
    Examples:
      tickwork task create "What changed in this repository today?"
      tickwork task create --agent remind --in 20m "Tea is ready"
      tickwork task create --when "weekdays at 9" --message-file standup.md
      tickwork task create --from reviews.csv --message "Rate this: {{text}}" --dry-run
      tickwork task create --from prompts.jsonl --group reviews --max-tokens 5000
      tickwork task create --from "scans/*.pdf" --attach "{{path}}" "Who sent this?"
    """
    session, detach, paused = flags["session"], flags["detach"], flags["paused"]
    if file == "-" and (text == "-" or flags["message_file"] is sys.stdin.buffer):
        raise click.UsageError("Standard input can give the message or the rows, not both.")
    flags[_MESSAGE] = given_message(flags, text)
    how = {flag.field: flags[flag.field] for flag in _FILE_FLAGS if flags[flag.field] is not None}
    previews_watch = file is None and flags["watch"] and how.pop("dry_run", False)
    if file is None and (stray := [flag.name for flag in _FILE_FLAGS if flag.field in how]):
        raise click.UsageError(f"{stray[0]} is for the tasks of a file. Add --from FILE.")
    with naming(_FLAG_OF_FIELD):
        fields = _given_fields(flags)
        if file is None and "userMessage" not in fields:
            raise click.UsageError("Give a message, in quotes or with --message-file FILE; or give --from FILE.")
        if paused:
            fields["paused"] = True
        if schedule := _given_schedule(flags):
            fields["schedule"] = schedule
        scheduler = invocation.scheduler
        if session is not None:
            fields["sessionId"] = terminal.session_id(scheduler, session)
        if file is not None:
            _load(scheduler, sys.stdin.buffer if file == "-" else file, fields, as_json, **how)
            return
        if previews_watch:
            _print_preview(
                scheduler.dry_run_watch(fields), as_json, "The first slot would run", "item", "--max-cost-usd"
            )
            return
        due = not flags["watch"] and (schedule is None or (isinstance(schedule, At) and schedule.at <= now_ms()))
        if waits := due and not detach and not paused and scheduler.runs_on_create():
            scheduler.require_same_settings(fields.get("agent"))
        task = scheduler.create(fields, start=not detach)
    # Wait for a follower only if its parents have already ended.
    if waits and not (task.after and (task.recurring or task.status in ENDED or _has_live_parent(scheduler, task))):
        from .task_actions import await_outcome

        await_outcome(scheduler, scheduler.wait, task.id, as_json)
    else:
        print_planned(scheduler, task, as_json)


def _load(
    scheduler: Scheduler,
    file: IO[bytes] | str,
    fields: dict[str, Any],
    as_json: bool,
    dry_run: bool = False,
    **how: Any,
) -> None:
    how |= {"message": fields.get("userMessage"), "defaults": fields}
    if dry_run:
        _print_preview(scheduler.dry_run(file, **how), as_json, "This would add", "task", "--max-total-usd")
        return
    loaded = scheduler.load(file, **how)
    group = quote(loaded.group)
    if not is_for_people(as_json):
        print_json(loaded)
    elif loaded.created:
        click.echo(flat(f"Added {plural(loaded.created, 'task')} to the group {group}."))
    if not loaded.created:
        hint("Nothing was added: the file has no rows, or the group has all of its keys already.")
    elif fields.get("paused"):
        hint(f"Stored and paused. Release them with: tickwork task resume --group {group}")
    elif scheduler.why_nothing_fires():
        hint(f"Stored. Run those that are due with: tickwork task run --group {group}")


def _print_preview(preview: Preview, as_json: bool, would: str, noun: str, cap: str) -> None:
    if not is_for_people(as_json):
        print_json(preview)
    elif preview.first_message:
        click.echo(terminal.wrapped(preview.first_message, "First message: "))
    hint(f"Nothing was stored. {would} {plural(preview.count, noun)}.")
    if preview.likely_cost_usd is None:
        hint("The cost is not known: an agent is a program, or its model has no price in the settings.")
    elif preview.likely_cost_usd and preview.measured_rows:
        hint(f"Likely cost: {dollars(preview.likely_cost_usd)}, going by the {preview.measured_rows:,} that have run.")
    elif preview.likely_cost_usd:
        hint(
            f"Likely cost: {dollars(preview.likely_cost_usd)}, for one call each and a reply of up to {REPLY_TOKENS} "
            f"tokens. Tool calls and reasoning cost more; {cap} sets a cap."
        )
    if preview.days != 1:
        span = f"take {preview.days:,} days" if preview.days else "wait"
        hint(f"That is more than budget.dailyUsd leaves for a group today, so it will {span} unless you raise that.")


@click.command(cls=_InSections)
@terminal.optional_task_id
@terminal.in_group
@_options(_TASK_FLAGS)
@message_file
@click.option("--max-total-usd", type=float, metavar="USD", help="With --group, a cap on what it may spend.")
@click.option("--unset", multiple=True, metavar="FLAGS", help="Put these back to their defaults: notify,if,schedule.")
@terminal.as_json
@click.pass_obj
def edit(invocation: Invocation, /, ref: str | None, group: str | None, as_json: bool, **flags: Any) -> None:
    """Change a task, or a group. What is not named stays as it is.

    \b
    Examples:
      tickwork task edit standup --when "weekdays at 9:30"
      tickwork task edit standup --tz America/New_York
      tickwork task edit standup --max-steps 10 --unset notify,check
      tickwork task edit --group reviews --max-total-usd 20
    """
    name = terminal.id_or_group(ref, group)
    flags[_MESSAGE] = given_message(flags, None)
    with naming(_FLAG_OF_FIELD):
        scheduler, changes = invocation.scheduler, _changes(flags)
        if group is not None:
            from .task_actions import print_group_change

            edited, now = scheduler.edit_group(group, changes), scheduler.group(group)
            money = {"maxTotalUsd": now.max_total_usd, "costUsd": now.cost_usd}
            print_group_change(scheduler, group, "edited", edited, as_json, **money)
            if "completed" in now.counts and changes.keys() & _REDONE and is_for_people(as_json):
                hint(f"Completed rows keep their results until: tickwork task run --group {quote(group)} --again")
        elif _CAP in changes:
            raise click.UsageError("--max-total-usd is a group's cap. Give --group NAME, or use --max-cost-usd.")
        else:
            print_planned(scheduler, scheduler.edit(name, changes), as_json)


def _changes(flags: dict[str, Any]) -> dict[str, Any]:
    changes = _given_fields(flags) | _new_time(flags)
    if flags["max_total_usd"] is not None:
        changes[_CAP] = flags["max_total_usd"]
    changes |= _defaults(terminal.split_commas(flags["unset"]), changes)
    if not changes:
        raise click.UsageError("Say what to change, such as --message TEXT or --cron EXPR.")
    return changes


def _new_time(flags: dict[str, Any]) -> dict[str, object]:
    """The change of schedule. --when and --cron get no default zone here, so that each task keeps its own."""
    given = {flag.field: value for flag in _SCHEDULE_FLAGS if (value := flags[_variable(flag)]) is not None}
    if given.keys() <= {"when", "tz"}:
        return given
    schedule = _given_schedule(flags)
    return {"schedule": Cron(schedule.expression, flags["tz"]) if isinstance(schedule, Cron) else schedule}


def _defaults(words: list[str], changes: dict[str, Any]) -> dict[str, object]:
    names = [word.removeprefix("--") for word in words]
    for name in names:
        if name not in _UNSET:
            raise BadInput(f"--unset cannot take {name!r}. It takes: {', '.join(_UNSET)}.")
        if _UNSET[name] in changes or (name == "schedule" and changes.keys() & {"when", "tz"}):
            raise BadInput(f"{name} is both set and unset. Keep one.")
    return dict.fromkeys(_UNSET[name] for name in names)


def _has_live_parent(scheduler: Scheduler, task: Task) -> bool:
    over = ("completed", "skipped", "failed", "blocked")
    return any(part.state not in over for part in scheduler.chain(task.id) if part.id in (task.after or ()))


@click.command()
@click.option("--when", metavar="PHRASE", help='A schedule in plain words, such as "weekdays at 9".')
@click.option("--cron", metavar="EXPR", help="A cron expression.")
@click.option("--every", metavar="DURATION", help="An interval.")
@click.option("--tz", metavar="ZONE", help="An IANA zone. Default: this machine's.")
@click.option("--except-holidays", metavar="PLACE", help="Mark the slots on its public holidays: US, DE-BE.")
@click.option("--from", "start", default="now", metavar="TIME", help="Show slots after this time. Default: now.")
@click.option("--count", type=int, default=5, show_default=True, metavar="N", help="How many slots.")
@terminal.as_json
@click.pass_obj
def preview(invocation: Invocation, /, start: str, count: int, as_json: bool, **words: Any) -> None:
    """Put a schedule in words and show its next slots. Creates nothing.

    \b
    Examples:
      tickwork task preview --when "last friday of each month at 17:00"
      tickwork task preview --cron "0 9 * * 1-5" --tz Europe/Berlin
      tickwork task preview --every 90m --from 2027-03-28T00:00 --count 3
    """
    now, except_holidays = now_ms(), words.pop("except_holidays")
    with naming(_FLAG_OF_FIELD | {"at": "--from", "count": "--count"}):
        schedule = schedules.from_words(**words, now=now)
        if schedule is None:
            raise click.UsageError("Give --when PHRASE, --cron EXPR or --every DURATION.")
        schedule = schedules.check(schedule, now, config.load(invocation.state_dir).tasks.min_interval_ms)
        tz = getattr(schedule, "tz", words["tz"])
        ahead = schedules.preview(schedule, times.parse_instant(start, tz, now, past="any"), count, except_holidays)
    if as_json:
        print_json(ahead)
    else:
        click.echo(ahead.description)
        for slot in ahead.slots:
            holiday = (ahead.holidays or {}).get(slot)
            click.echo(f"  {times.format_local(slot, tz)}" + (f"  skipped: {holiday}" if holiday else ""))
