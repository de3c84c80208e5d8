"""Which rights a caller may give to a task, and what it may read. No interface can widen a caller's rights."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...common import limits
from ...common.errors import BadInput, Forbidden
from ...common.records import DEFAULT_GRANTS, Options, Task, Trigger, is_sandboxed
from ...common.text import clean
from ...store.database import as_json
from ...store.rows import Row
from ...workers.secrets import REDACTED, Secrets, is_own
from ..settings.blocks import Settings
from ..state import State
from ..validation.spelling import quote

_FILE_GRANTS = {"read", "write", "sandbox"}
_NAME_AND_TIME = frozenset(("name", "schedule", "when", "tz", "exceptHolidays"))


class Caller(Struct, frozen=True, kw_only=True):
    """Who is calling. `workdir` and `grants` are the defaults for the tasks that it creates.

    A caller that is not the `owner` is limited by `api.allow`, or by the task `parent` if it acts in that task's turn,
    and may use no directory but its `workdir`. With no `workdir`, a task works in its session's empty directory.

    A `signed_in` caller has proved to be the owner in person, on the page or in Telegram.
    """

    origin: str
    trigger: Trigger = "user"
    owner: bool = False
    signed_in: bool = False
    workdir: str | None = None
    grants: tuple[str, ...] = DEFAULT_GRANTS
    parent: Row | None = None

    @property
    def in_person(self) -> bool:
        """Whether the owner is making this call, and not a webhook that acts with the owner's rights."""
        return self.signed_in or (self.owner and self.trigger == "user")


def owner(origin: str) -> Caller:
    try:
        return Caller(origin=origin, owner=True, workdir=str(Path.cwd()))
    except FileNotFoundError:
        return Caller(origin=origin, owner=True)


def in_turn(parent: Row) -> Caller:
    options = parent.options
    return Caller(origin="agent", trigger="agent", workdir=options.workdir, grants=options.grants, parent=parent)


class Rights(Struct, array_like=True, omit_defaults=True):
    """What a task may do. `files` is the directory that its model can reach, if any."""

    agent: str
    grants: tuple[str, ...]
    commands: bool
    files: str | None
    fallback: str | None = None
    sources: bool = False
    """The task has --attach or --watch, which can read outside its directory."""

    def line(self) -> str:
        return as_json(self)


def rights_of(agent: str, options: Options) -> Rights:
    grants = options.grants
    commands = bool(options.run_if or options.if_changed or options.check or options.setup or options.env)
    files = options.workdir if _FILE_GRANTS & set(grants) else None
    return Rights(
        agent, tuple(sorted(grants)), commands, files, options.fallback, bool(options.attach or options.watch)
    )


def grants_open_to(caller: Caller, settings: Settings) -> tuple[str, ...]:
    return caller.grants if caller.parent else settings.api.allow.grants


def agents_open_to(caller: Caller, settings: Settings) -> tuple[str, ...]:
    if caller.owner:
        return tuple(settings.agents)
    if caller.parent:
        return tuple(filter(None, (caller.parent.agent, caller.parent.options.fallback)))
    return agents_open_to_api(settings)


def agents_open_to_api(settings: Settings) -> tuple[str, ...]:
    if settings.api.allow.agents is not None:
        return settings.api.allow.agents
    return tuple(name for name in settings.agents if _is_open(settings, name))


def require(caller: Caller, settings: Settings, rights: Rights, refusal: str, *, files: bool = True) -> None:
    """Refuse rights that the caller may not give. With `files` false, the directory is not checked."""
    if caller.owner:
        return
    source = "the task that is running" if caller.parent else "api.allow"
    for field, agent in (("agent", rights.agent), ("fallback", rights.fallback)):
        if agent and agent not in agents_open_to(caller, settings):
            raise Forbidden(f"{refusal}: {source} does not give the agent {agent}.", field)
    if extra := set(rights.grants) - set(grants_open_to(caller, settings)):
        raise Forbidden(f"{refusal}: {source} does not give the grant {min(extra)}.", "allow")
    if rights.commands:
        raise Forbidden(f"{refusal}: only the owner may set a command (if, ifChanged, check, setup) or env.")
    if rights.sources:
        raise Forbidden(f"{refusal}: only the owner may set attach or watch.")
    if files and rights.files:
        require_directory(caller, rights.files, refusal)


def _could_give(caller: Caller, settings: Settings, rights: Rights) -> bool:
    try:
        require(caller, settings, rights, "")
    except Forbidden:
        return False
    return True


def require_may_run(caller: Caller, settings: Settings, row: Row, verb: str) -> None:
    """Running a task adds no instruction from the caller, so it needs no right to the task's directory."""
    if not (caller.owner or caller.signed_in):
        require(caller, settings, rights_of(row.agent, row.options), _refusal(row, verb), files=False)


def require_may_instruct(caller: Caller, settings: Settings, row: Row, noted: list[str], verb: str) -> None:
    """Refuse a message or reply that would steer a task with more rights. `noted` has its session's rights."""
    if cause := _why_not_instruct(caller, settings, row, noted):
        raise Forbidden(f"{_refusal(row, verb)}: {cause}", "userMessage")


def _why_not_instruct(caller: Caller, settings: Settings, row: Row, noted: list[str]) -> str | None:
    options = row.options
    own = rights_of(row.agent, options)
    if not caller.signed_in:
        within = all(_could_give(caller, settings, each) for each in (own, *_read(noted)))
        return None if within else "it, or another task of its session, has more rights than api.allow gives."
    # Guards always run outside the sandbox. `Rights.commands` does not tell them from commands that run inside it.
    if options.run_if or options.if_changed or _is_unconfined(caller, settings, own):
        return "it can run commands outside a sandbox. Use a terminal."
    if any(_is_unconfined(caller, settings, each) for each in _read(noted)):
        return "a task of its session can run commands outside a sandbox. Use a terminal."
    return None


def _is_unconfined(caller: Caller, settings: Settings, rights: Rights) -> bool:
    """Whether these rights can run commands outside a sandbox, beyond what `api.allow` gives to any caller."""
    loose = "shell" in rights.grants or (rights.commands and not is_sandboxed(rights.grants))
    return (loose or not settings.kind_of(rights.agent).confined) and not _could_give(caller, settings, rights)


def open_fields(caller: Caller, settings: Settings, row: Row, noted: list[str]) -> frozenset[str] | None:
    """The fields that a signed-in caller may edit. None means all, since it could have created the task itself."""
    if all(_could_give(caller, settings, each) for each in (rights_of(row.agent, row.options), *_read(noted))):
        return None
    return _NAME_AND_TIME if _why_not_instruct(caller, settings, row, noted) else _NAME_AND_TIME | {"userMessage"}


def for_edit(caller: Caller, settings: Settings, row: Row, noted: list[str], fields: Collection[str]) -> Caller:
    """Refuse an edit of these fields, or return the caller whose rights limit the edited task."""
    refusal = _refusal(row, "edited")
    if caller.owner:
        return caller
    if not caller.signed_in or (allowed := open_fields(caller, settings, row, noted)) is None:
        for each in (rights_of(row.agent, row.options), *_read(noted)):
            require(caller, settings, each, refusal)
        return caller
    if "userMessage" in fields:
        require_may_instruct(caller, settings, row, noted, "given another message")
    if closed := set(fields) - allowed:
        raise Forbidden(f"{refusal}: it has more rights than api.allow gives. Use a terminal.", min(closed))
    # None of those fields gives a right, so the task keeps those that the owner gave it.
    return replace(caller, owner=True)


def require_asks_kept(caller: Caller, before: Options, after: Options, refusal: str) -> None:
    if not caller.owner and (dropped := set(before.ask or ()) - set(after.ask or ())):
        raise Forbidden(f"{refusal}: only the owner, in a terminal, may end the approval of {min(dropped)}.", "ask")


def _refusal(row: Row, verb: str) -> str:
    return f"{row.id} cannot be {verb} from here"


def require_no_more_than(own: Row, other: Row, settings: Settings, refusal: str) -> None:
    """Refuse to let a turn of the task `own` act on the task `other`, if `other` has any right that `own` lacks."""
    ours, theirs = rights_of(own.agent, own.options), rights_of(other.agent, other.options)
    agents = filter(None, (theirs.agent, theirs.fallback))
    if (
        not all(name in (own.agent, ours.fallback) or _is_open(settings, name) for name in agents)
        or not set(theirs.grants) <= set(ours.grants)
        or theirs.commands > ours.commands
        or theirs.sources > ours.sources
        or theirs.files not in (None, ours.files)
    ):
        raise Forbidden(f"{refusal}: it has more rights than this task. Tell the owner in your reply instead.")


def _is_open(settings: Settings, agent: str) -> bool:
    """Whether any caller may use the agent by default. PROVIDER:MODEL is not: it can name any model, at any price."""
    return agent in tuple(settings.agents) and settings.kinds[agent].open_to_callers


def require_directory(caller: Caller, workdir: str, refusal: str) -> None:
    if not caller.owner and workdir != caller.workdir:
        raise Forbidden(f"{refusal}: only the owner may give the working directory {workdir}.", "workdir")


def require_session(caller: Caller, settings: Settings, session_id: str, noted: list[str]) -> None:
    """A session's history steers its later turns, so joining it needs every right that its tasks have had."""
    for rights in _read(noted):
        require(caller, settings, rights, f"The session {session_id} has tasks with more rights")


def _read(noted: list[str]) -> list[Rights]:
    return [msgspec.json.decode(line, type=Rights) for line in noted]


_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


def check_env(given: Mapping[str, str], kept: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables to store. A masked value stands for the `kept` one. Errors never quote a value."""
    env = {name: kept.get(name, value) if value == REDACTED else value for name, value in given.items()}
    for name, value in env.items():
        if REDACTED in value and value != kept.get(name):
            fix = "Give the real value, or move the variable to secrets.env."
            raise BadInput(f"{quote(name)} has {REDACTED} in place of a secret that this task lacks. {fix}", "env")
        if not re.fullmatch(_NAME, name):
            shown = quote(name.partition("=")[0])
            raise BadInput(f"{shown} is not the name of a variable. Use letters, digits and _, as in API_URL.", "env")
        if name.startswith("TICKWORK_") or is_own(name):
            raise BadInput(f"{quote(name)} is one of Tickwork's own variables. Choose another name.", "env")
        if "\0" in value or clean(value) != value:
            raise BadInput(f"The value of {quote(name)} has a NUL character, or bytes that are not text.", "env")
    if sum(len(f"{name}={value}".encode()) for name, value in env.items()) > limits.CONTEXT_BYTES:
        raise BadInput(f"The variables are larger than {limits.CONTEXT_BYTES:,} bytes. Put them in a file.", "env")
    return dict(sorted(env.items())) or None


def shown_to(state: State, caller: Caller, task: Task) -> Task:
    """Mask `env`. The owner's Python code sees all, the owner elsewhere sees no secrets, and others see only names."""
    if not task.env or (caller.owner and caller.origin == "python"):
        return task
    return replace(task, env=without_secrets(state, task.env) if caller.owner else dict.fromkeys(task.env, REDACTED))


def without_secrets(state: State, env: Mapping[str, str]) -> dict[str, str]:
    """A value with a secret in it is masked whole, so that `check_env` can put it back."""
    from ...common.secret_values import can_be_hidden, in_task_variable

    known = _secrets(state.directory)
    return {
        name: REDACTED if any(map(can_be_hidden, in_task_variable(name, value))) or known.found_in(value) else value
        for name, value in env.items()
    }


_secrets = lru_cache(maxsize=1)(Secrets)
