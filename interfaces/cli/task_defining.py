"""`task create` and `task edit`."""

import sys
from typing import IO, Any

import click

from ...common.errors import BadInput
from ...common.records import ENDED, At, Cron, Task
from ...common.stamps import now_ms
from ...scheduler import Scheduler
from ...scheduler.requests.admission import DEFAULT_AGENT
from ...scheduler.settings import agreement
from . import parameters, task_loading, task_message
from .completion import complete_sessions
from .invocation import Invocation
from .output import print_json
from .parameters import naming
from .task_flags import FLAG_OF_FIELD, FLAGS, given_fields, given_schedule, task_flags
from .task_printing import print_planned

_MESSAGE = "usermessage"
_CAP = "maxTotalUsd"
_FLAG_OF_FIELD = FLAG_OF_FIELD | {_CAP: "--max-total-usd", "encoding": "--encoding"}
_UNSET = {"schedule": "schedule", "max-total-usd": _CAP} | {
    flag.name.removeprefix("--"): flag.field for flag in FLAGS[1:]
}


@click.command()
@click.argument("text", metavar="[MESSAGE]", required=False)
@task_flags
@task_message.from_file
@click.option("--session", metavar="ID", shell_complete=complete_sessions, help="The conversation to join or start.")
@click.option("--detach", is_flag=True, help="Only store the task; do not wait for it.")
@click.option("--paused", is_flag=True, help="Store it paused, until `task resume`.")
@click.option("--from", "file", type=click.File("rb"), metavar="FILE", help="CSV, TSV or JSON Lines; - is stdin.")
@task_loading.file_flags
@parameters.as_json
@click.pass_obj
def create(
    invocation: Invocation,
    /,
    text: str | None,
    message_file: IO[bytes] | None,
    session: str | None,
    detach: bool,
    paused: bool,
    file: IO[bytes] | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Create a task, or a file of them.

    A task with no schedule runs now, and the command waits for it. --from only stores: a task for each row, with its
    values in --message, or without --message a task from each line of JSON. The other flags are then defaults.

    \b
    Examples:
      tickwork task create "What changed in this repository today?"
      tickwork task create --agent remind --in 20m "Tea is ready"
      tickwork task create --when "weekdays at 9" --message-file standup.md
      tickwork task create --from reviews.csv --message "Rate this: {{text}}" --dry-run
      tickwork task create --from prompts.jsonl --group batch --max-tokens 5000
    """
    if file is sys.stdin.buffer and (text == "-" or message_file is file):
        raise click.UsageError("Standard input can give the message or the rows, not both.")
    flags[_MESSAGE] = task_message.given(flags[_MESSAGE], text, message_file)
    how = task_loading.given_file_flags(flags, with_file=file is not None)
    with naming(_FLAG_OF_FIELD):
        fields = given_fields(flags)
        if file is None and "userMessage" not in fields:
            raise click.UsageError("Give a message, in quotes or with --message-file FILE; or give --from FILE.")
        if paused:
            fields["paused"] = True
        schedule = given_schedule(flags)
        if schedule:
            fields["schedule"] = schedule
        scheduler = invocation.scheduler
        if session is not None:
            fields["sessionId"] = parameters.session_id(scheduler.state, session)
        if file is not None:
            task_loading.load(scheduler, file, fields, **how)
            return
        state, settings = scheduler.state, scheduler.state.settings.tasks
        due = schedule is None or (isinstance(schedule, At) and schedule.at <= now_ms())
        if waits := due and not detach and not paused and settings.run_on_create and settings.enabled:
            agreement.require(state.directory, state.settings, lambda: [fields.get("agent", DEFAULT_AGENT)])
        task = scheduler.create(fields, start=not detach)
    # A follower is waited for only if its parents have ended already.
    if waits and not (task.after and (task.recurring or task.status in ENDED or _has_live_parent(scheduler, task))):
        from .task_running import await_outcome

        await_outcome(scheduler, scheduler.wait, task.id, as_json)
    else:
        print_planned(scheduler, task, as_json)


@click.command()
@parameters.optional_task_id
@parameters.in_group
@task_flags
@task_message.from_file
@click.option("--max-total-usd", type=float, metavar="USD", help="With --group, a cap on what it may spend.")
@click.option("--unset", multiple=True, metavar="FLAGS", help="Put these back to their defaults: notify,if,schedule.")
@parameters.as_json
@click.pass_obj
def edit(
    invocation: Invocation,
    /,
    ref: str | None,
    group: str | None,
    max_total_usd: float | None,
    unset: tuple[str, ...],
    message_file: IO[bytes] | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Change a task, or a group. What is not named stays as it is.

    \b
    Examples:
      tickwork task edit standup --when "weekdays at 9:30"
      tickwork task edit standup --tz America/New_York
      tickwork task edit standup --max-steps 10 --unset notify,check
      tickwork task edit --group batch --max-total-usd 20
    """
    name = parameters.id_or_group(ref, group)
    flags[_MESSAGE] = task_message.given(flags[_MESSAGE], None, message_file)
    scheduler = invocation.scheduler
    if group is not None:
        with naming(_FLAG_OF_FIELD):
            edited = scheduler.edit_group(group, _changes(flags, max_total_usd, unset))
        now = scheduler.group(group)
        print_json({"edited": edited, "group": group, "maxTotalUsd": now.max_total_usd, "costUsd": now.cost_usd})
        return
    task = scheduler.get(name)
    if isinstance(task.schedule, Cron) and flags["when"] is not None:
        flags["tz"] = flags["tz"] or task.schedule.tz
    elif isinstance(task.schedule, Cron) and all(flags[name] is None for name in ("at", "delay", "every")):
        if flags["cron"] is None and flags["tz"] is not None:
            flags["cron"] = task.schedule.expression
        elif flags["cron"] is not None and flags["tz"] is None:
            flags["tz"] = task.schedule.tz
    with naming(_FLAG_OF_FIELD):
        if _CAP in (changes := _changes(flags, max_total_usd, unset)):
            raise click.UsageError("--max-total-usd is a group's cap. Give --group NAME, or use --max-cost-usd.")
        if changes.get("env"):
            changes["env"] = (task.env or {}) | changes["env"]
        print_planned(scheduler, scheduler.edit(task.id, changes), as_json)


def _changes(flags: dict[str, Any], max_total_usd: float | None, unset: tuple[str, ...]) -> dict[str, Any]:
    changes = given_fields(flags)
    if schedule := given_schedule(flags):
        changes["schedule"] = schedule
    if max_total_usd is not None:
        changes[_CAP] = max_total_usd
    changes |= _defaults(parameters.split_commas(unset), changes)
    if not changes:
        raise click.UsageError("Say what to change, such as --message TEXT or --cron EXPR.")
    return changes


def _defaults(words: list[str], changes: dict[str, Any]) -> dict[str, object]:
    names = [word.removeprefix("--") for word in words]
    for name in names:
        if name not in _UNSET:
            raise BadInput(f"--unset cannot take {name!r}. It takes: {', '.join(_UNSET)}.")
        if _UNSET[name] in changes:
            raise BadInput(f"{name} is both set and unset. Keep one.")
    return dict.fromkeys(_UNSET[name] for name in names)


def _has_live_parent(scheduler: Scheduler, task: Task) -> bool:
    over = ("completed", "skipped", "failed", "blocked")
    return any(part.state not in over for part in scheduler.chain(task.id) if part.id in (task.after or ()))
