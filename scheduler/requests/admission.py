"""Check a new task against all limits and the caller's rights, and fill in its defaults. Nothing here writes."""

import os
import re
from collections.abc import Container, Sequence, Set
from functools import lru_cache
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ...common import functions, limits, shell_quoting
from ...common.errors import BadInput, Forbidden, NotFound
from ...common.records import (
    ASK_RUN,
    GRANTS,
    WORKTREE_GRANTS,
    At,
    Cron,
    Every,
    NewTask,
    Options,
    Schedule,
    Task,
    is_sandboxed,
)
from ...common.stamps import new_id
from ...common.templates import Template, words_around
from ...common.text import clean
from ...store import groups, sessions, tasks
from ...store.database import as_json
from ...store.rows import read_options
from ...store.tasks import Draft
from ...workers.protocol import fits_frame
from ...workers.secrets import Secrets
from ...workers.specs import Agent
from ..lifecycle import placeholders
from ..schedules import holidays, schedules, times
from ..state import State
from ..validation.spelling import quote
from . import abilities, costs, lookup, rights, watches
from .rights import Caller

DEFAULT_AGENT = "default"
MAX_STEPS = 25
DEFAULT_DEPENDS_ON = {"allow": "worktree", "maxSteps": "agent", "base": "workdir", "each": "watch"}
"""Each default, and the option that it depends on. An edit of that option recomputes the default."""
_REFUSAL = "This task is not allowed"
_REMEMBERED = 1000

_FIELDS = Options.__struct_fields__
_options_of = attrgetter(*_FIELDS)
_limits_of = attrgetter("max_cost_usd", "max_tokens", "max_steps")


class Admission:
    """Checks the tasks of one request. The rows of a file mostly share their options, so each set is checked once.

    `listed` holds the names and ids in `after` that the request resolves itself, such as the tasks of a task file.
    """

    def __init__(self, state: State, caller: Caller, now: int, listed: Set[str] = frozenset()) -> None:
        self._listed = listed
        self._state = state
        self._settings = state.settings
        self._caller = caller
        self._now = now
        self._checked: dict[object, tuple[str, str, str | None]] = {}

    def draft(
        self, new: NewTask, *, kept: Options | None = None, outside: Sequence[tuple[int, int]] = (), row: bool = False
    ) -> Draft:
        """Check the task, and return it in the form in which it is stored.

        `kept` holds options that are stored already, as in an edit. Those that are unchanged are not checked again.
        `outside` marks the parts of the message that are outside data. `row` says that the task is a row of a table.
        """
        if new.user_message.isspace():
            raise BadInput("The message is blank. Say what the agent should do.", "userMessage")
        if new.session_id:
            self._check_session(new.session_id)
        agent, values = new.agent or DEFAULT_AGENT, _options_of(new)
        hashable = values if new.context is new.schema is new.env is None else as_json(values)
        alike = (agent, hashable, row, kept and (kept.workdir, kept.notify, kept.after))
        if not (checked := self._checked.get(alike)):
            options = Options(**dict(zip(_FIELDS, values, strict=True)))
            given = msgspec.to_builtins(options)
            self._complete(agent, options, kept or Options(), row=row)
            filled = DEFAULT_DEPENDS_ON.keys() & msgspec.to_builtins(options).keys() - given.keys()
            if len(self._checked) == _REMEMBERED:
                self._checked.clear()
            checked = self._checked[alike] = (
                as_json(options),
                rights.rights_of(agent, options).line(),
                " ".join(sorted(filled)) or None,
            )
        schedule_json = slot = anchor = None
        if schedule := self._schedule(new):
            if new.after:
                raise BadInput(TWO_WAYS, "after")
            schedule_json = as_json(schedule)
            if isinstance(schedule, At):
                slot = schedule.at
            else:
                slot, anchor = schedules.next_slot(schedule, self._now, self._now), self._now
        elif new.except_holidays and (new.after or not _had_slots(kept)):
            cause = "Holidays skip the slots of a schedule, and this task has none."
            raise BadInput(f"{cause} Give it one; in a chain, set them on the first task.", "exceptHolidays")
        if new.by and not (kept and new.by == kept.by):
            check_deadline(new.by, schedule, max(slot or 0, self._now))
        key = None if new.key is None else clean(str(new.key))
        name = new.name and clean(new.name)
        message = clean(new.user_message)
        if new.watch:
            watches.require_fields(message, new)
        if (outside or new.each or new.watch) and self._settings.kinds[agent].runs_message:
            words = Template(message, "item").words if new.each or new.watch else words_around(message, outside)
            shell_quoting.require_safe(words)
        options_json, may, defaulted = checked
        if new.worktree and not new.base:
            self._require_branch(read_options(options_json), schedule)
        draft = Draft(
            new_id("t"), key, new.session_id, name, agent, message, options_json, may, schedule_json, slot, anchor
        )
        draft.paused, draft.outside_json = new.paused, as_json(outside) if outside else None
        draft.defaulted = defaulted
        return draft

    def _require_branch(self, options: Options, schedule: Schedule | None) -> None:
        """Refuse a recurring task whose default base is a detached HEAD, since that commit would never move."""
        if re.fullmatch("[0-9a-f]{40,}", options.base or ""):
            parents = (tasks.find(self._state.store, parent) for parent in options.after or ())
            if (schedule and not isinstance(schedule, At)) or any(row and row.recurring for row in parents):
                cause = f"{options.workdir} is on no branch, so this task's base would never move."
                raise BadInput(f"{cause} Name one with --base, or switch to one.", "base")

    def _schedule(self, new: NewTask) -> Schedule | None:
        if new.when and new.schedule:
            raise BadInput("A task has one schedule, but when and schedule were given. Keep one.", "when")
        given = schedules.from_words(when=new.when, now=self._now) if new.when else new.schedule
        if new.watch and not given:
            given = Every(max(watches.default_interval(new), self._shortest_interval()))
        return schedules.check(given, self._now, self._shortest_interval()) if given else None

    def _shortest_interval(self) -> int:
        tasks = self._settings.tasks
        return max(tasks.min_interval_ms, tasks.agent_min_interval_ms if self._caller.parent else 0)

    def _check_session(self, session_id: str) -> None:
        if not session_id.isprintable():
            raise BadInput(f"The session id {quote(session_id)} has a character that cannot be printed.", "sessionId")
        # A running turn can name only its own session, so it needs no check.
        if not self._caller.owner and not self._caller.parent:
            noted = sessions.rights_in(self._state.store, session_id)
            rights.require_session(self._caller, self._settings, session_id, noted)

    def _complete(self, agent: str, options: Options, kept: Options, *, row: bool) -> None:
        """Check the options, and fill in their defaults in place."""
        settings, caller = self._settings, self._caller
        if agent not in settings.agents:
            raise BadInput(settings.no_such_agent(agent, rights.agents_open_to(caller, settings)), "agent")
        options.max_attempts = options.max_attempts or settings.tasks.max_attempts
        kind = settings.kinds[agent]
        if options.allow is None and options.worktree and kind.tools:
            options.allow = WORKTREE_GRANTS
        elif options.allow is None and row and kind.paced:
            options.allow = ()  # The tools' descriptions would cost many times more than the row.
        options.allow = self._grants(agent, options.allow)
        if options.ask is not None:
            options.ask = self._rejoined(options.ask) or None
            abilities.require_asks(settings, agent, options)
            self._require_known(tuple(each for each in options.ask or () if each != ASK_RUN), "ask")
        watches.check(options)
        if options.after is not None or options.each or options.on:
            options.after = _resolve_parents(self._state, caller, options, self._listed or kept.after or ())
        if not options.workdir:
            options.workdir = caller.workdir and clean(caller.workdir)
        elif options.workdir != kept.workdir:
            options.workdir = self._directory(options.workdir)
        rights.require(caller, settings, rights.rights_of(agent, options), _REFUSAL)
        if options.watches_files and options.watch != kept.watch and not settings.workers.ray_address:
            watches.require_folder(options)
        if options.fallback:
            self._check_fallback(agent, options)
        options.max_steps = options.max_steps or (None if kind.coding else MAX_STEPS)
        if options.notify and options.notify != kept.notify:
            check_channel(self._state, options.notify)
        if options.context and len(as_json(options.context).encode()) > limits.CONTEXT_BYTES:
            raise BadInput(f"The context is larger than {limits.CONTEXT_BYTES:,} bytes. Put it in a file.", "context")
        if any(
            "\0" in (command or "")
            for command in (options.run_if, options.if_changed, options.check, options.setup, options.base)
        ):
            raise BadInput("A command cannot hold a NUL character.")
        options.attach = tuple(map(clean, options.attach or ())) or None
        if options.attach and not kind.tools:
            cause = f"Only a model or a coding agent takes attachments, and {agent} is neither."
            raise BadInput(f"{cause} Put the path in the message instead.", "attach")
        options.env = rights.check_env(options.env or {}, kept.env or {})
        if options.except_holidays and options.except_holidays != kept.except_holidays:
            options.except_holidays = holidays.resolve(options.except_holidays)
        if not (isinstance(kept, Task) and (agent, _limits_of(options)) == (kept.agent, _limits_of(kept))):
            abilities.require_limits(settings, agent, options, self._lacks_price)
        if options.schema is not None and as_json(options.schema) != as_json(kept.schema):
            _check_schema(options.schema)
        _check_workplace(self._state, agent, options)

    def _check_fallback(self, agent: str, options: Options) -> None:
        """Call this before the default step limit is filled in, or a coding agent would be refused for it."""
        settings, name = self._settings, options.fallback or ""
        if fault := settings.fault_in_fallbacks(agent, name):
            raise BadInput(fault, "fallback")
        try:
            abilities.require_all(settings, name, options, self._lacks_price)
        except BadInput as error:
            raise BadInput(f"{name} cannot be this task's fallback. {error}", "fallback") from None

    def _lacks_price(self, agent: Agent) -> bool:
        """The price list is too heavy to load in `serve`, so there the check is left to the start of the run."""
        caller = self._caller
        if caller.in_person and not caller.signed_in:
            return not costs.is_priced(agent)
        return agent.unpriced

    def _grants(self, agent: str, asked: tuple[str, ...] | None) -> tuple[str, ...]:
        settings, caller = self._settings, self._caller
        kind = settings.kinds[agent]
        if asked and not kind.confined:
            raise BadInput(f"The agent {agent} is a program, and grants cannot bind one. Leave out --allow.", "allow")
        if asked is None:
            if not kind.tools:
                return ()
            return tuple(g for g in caller.grants if caller.owner or g in rights.grants_open_to(caller, settings))
        self._require_known(asked := self._rejoined(asked), "allow")
        return asked

    def _rejoined(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """Drop repeated grants, and rejoin any MCP server name that a flag or task file split at a space or comma."""
        grants = list(given)
        servers = sorted((f"mcp:{name}" for name in self._settings.mcp_servers), key=len, reverse=True)
        for server in servers:
            pieces = server.replace(",", " ").split()
            if not {*GRANTS, ASK_RUN, *servers}.issuperset(pieces):
                for start in range(len(grants)):
                    if grants[start : start + len(pieces)] == pieces:
                        grants[start : start + len(pieces)] = [server]
        return tuple(dict.fromkeys(grants))

    def _require_known(self, grants: tuple[str, ...], field: str) -> None:
        known = [*GRANTS, *(f"mcp:{name}" for name in self._settings.mcp_servers)]
        for grant in grants:
            if grant not in known:
                also = " --ask also takes run." * (field == "ask")
                raise BadInput(f"{quote(grant)} is not a grant. The grants are: {', '.join(known)}.{also}", field)
            server = grant.removeprefix("mcp:")
            if server != grant and (problem := self._settings.mcp_servers[server].problem(server)):
                raise BadInput(problem, field)

    def _directory(self, given: str) -> str:
        rights.require_directory(self._caller, given, _REFUSAL)
        path = Path(self._caller.workdir or "/", os.path.expanduser(clean(given)))  # noqa: PTH111 (keeps `~nobody`)
        if self._settings.workers.ray_address:
            return str(path)  # Only the Ray node knows whether it exists.
        if not os.path.isdir(path):  # noqa: PTH112 (never raises)
            raise BadInput(f"The working directory {path} does not exist. Create it, or choose another.", "workdir")
        return str(path.resolve())


def _had_slots(kept: Options | None) -> bool:
    return isinstance(kept, Task) and bool(kept.schedule or kept.except_holidays)


# The rows of a file usually share one deadline.
_deadline = lru_cache(maxsize=1)(times.deadline)


def check_deadline(by: str, schedule: Schedule | None, start: int) -> None:
    tz = schedule.tz if isinstance(schedule, Cron) else None
    if (due := _deadline(by, start, tz)) <= start:
        cause = f"The deadline {times.format_local(due, tz)} is not after the start, {times.format_local(start, tz)}."
        raise BadInput(f"{cause} Give a later time, or a duration such as 6h.", "by")
    if schedule and not isinstance(schedule, At) and times.deadline(by, due + limits.DAY_MS, tz) <= due:
        cause = f"{quote(by)} is one date, and a recurring task needs a deadline for each slot."
        raise BadInput(f"{cause} Give a time such as 08:00, or a duration such as 6h.", "by")


def _check_schema(schema: dict[str, Any]) -> None:
    from ...workers.turn import schemas

    schemas.check(schema)
    if not fits_frame(schema):
        raise BadInput("The schema has a whole number that is too large. Write it like 1e30.", "schema")


def check_channel(state: State, name: str) -> None:
    settings = state.settings
    if name in settings.channels:
        if not find_spec("apprise"):
            raise BadInput(f"The channel {name} needs Apprise. Install Tickwork with its `notify` extra.", "notify")
    elif name != "telegram":
        known = ", ".join(["telegram", *settings.channels])
        raise BadInput(f"There is no channel named {quote(name)}. The channels are: {known}.", "notify")
    elif not Secrets(state.directory).get("TELEGRAM_BOT_TOKEN"):
        raise BadInput("Telegram is not set up: TELEGRAM_BOT_TOKEN is missing. Run `tickwork telegram pair`.", "notify")
    elif settings.telegram.owner_user_id is None:
        raise BadInput("Telegram is not set up: it has no owner. Run `tickwork telegram pair`.", "notify")


TWO_WAYS = "--after takes the place of a schedule. Leave one out; in an edit, with --unset schedule or --unset after."


def _resolve_parents(state: State, caller: Caller, options: Options, settled: Container[str]) -> tuple[str, ...] | None:
    """Return `after` with ids in place of names. References in `settled` are left as they are."""
    after = tuple(dict.fromkeys(ref if ref in settled else _parent(state, caller, ref) for ref in options.after or ()))
    if not after and (options.on or (options.each and not options.watch)):
        flag = "each" if options.each and not options.watch else "on"
        raise BadInput(f"--{flag} is for a task that comes after another. Add --after, or leave it out.", flag)
    if options.each:
        _check_each(options, after)
    return after or None


def _parent(state: State, caller: Caller, ref: str) -> str:
    if groups.is_named_group(ref) and (each := lookup.each_task(state, groups.group_name(ref))):
        ref = each.id  # An --each task ends when its items do, and hands on their replies.
    if groups.is_named_group(ref):
        if caller.parent:
            raise Forbidden("A task that a turn makes cannot come after a group.", "after")
        try:
            group_id = lookup.group(state, groups.group_name(ref))
        except NotFound as error:
            raise BadInput(str(error), "after") from None
        if groups.has_recurring(state.store, group_id):
            raise BadInput(f"{ref} has recurring tasks, so it never ends. Name the tasks to come after.", "after")
        return group_id
    try:
        # Every caller except a running turn can list all tasks, so looking up a name reveals nothing.
        parent = tasks.get(state.store, lookup.task(state, replace(caller, owner=not caller.parent), ref))
    except NotFound:
        raise BadInput(f"There is no task {quote(ref)} to come after. Create that one first.", "after") from None
    if parent.status == "cancelled":
        raise BadInput(f"{quote(ref)} is cancelled, so nothing after it would run.", "after")
    if parent.item_of:
        raise BadInput(f"{quote(ref)} is an item. Come after {tasks.label(state.store, parent.item_of)}.", "after")
    return parent.id


def _check_each(options: Options, after: tuple[str, ...]) -> None:
    if after[1:] or any(map(groups.is_named_group, after)):
        raise BadInput("--each takes its items from the reply of one task. Give one --after, and no group.", "each")
    if options.on not in (None, "success"):
        raise BadInput(f"--each needs a reply to take its items from, so it cannot run --on {options.on}.", "on")
    if options.if_changed:
        raise BadInput("Items have no earlier run to compare with. Put --if-changed on the task before.", "ifChanged")
    placeholders.under(options, "item")


def _check_workplace(state: State, agent: str, options: Options) -> None:
    """Check the worktree, the sandbox and the agent's program, and fill in the default base."""
    grants = options.grants
    if not options.worktree and (options.base or options.setup):
        field = "base" if options.base else "setup"
        raise BadInput(f"--{field} is for a task with a checkout of its own. Add --worktree.", field)
    if "net" in grants and not {"sandbox", "shell"} & set(grants):
        raise BadInput("The grant net is for commands in the sandbox. Add sandbox, or use fetch.", "allow")
    if state.settings.workers.ray_address:
        if options.worktree:
            raise BadInput("--worktree cannot be used on a Ray pool: the repository is on one machine.", "worktree")
        return  # Only the Ray nodes know what is installed on them.
    abilities.require_installed(state.settings, agent)
    if target := state.settings.agents[agent].python:
        functions.note_module(target, state.directory, functions.home_of(target, state.directory, options.workdir))
    if options.worktree:
        options.base = _base(options)
    if is_sandboxed(grants):
        from ...workers.turn import sandbox

        sandbox.bubblewrap()
        if options.workdir and not options.worktree:
            sandbox.check_workdir(Path(options.workdir), state.directory)


def _base(options: Options) -> str:
    from ...workers.worktrees.repository import Repository

    if not options.workdir:
        raise BadInput("--worktree needs a git repository. Choose one with --workdir.", "worktree")
    repository = Repository(Path(options.workdir))
    repository.require_prefix()
    repository.commit(base := options.base or repository.current())
    return base
