"""Look for whatever would keep tasks from running or reports from arriving. No check runs a turn or sends a report."""

import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from ...common import limits
from ...common.errors import TickworkError
from ...common.records import Task
from ...common.stamps import now_ms
from ...common.text import one_line
from ...store import outbox, overview, tasks, views
from ...store.database import Store
from ...workers import secrets
from .. import webhooks
from ..reports import channels
from ..reports.messages import quiet_hours_end
from ..requests import lookup
from ..schedules.times import format_duration, format_local
from ..settings import config
from ..settings.blocks import Settings, built_in_agents
from ..setup.systemd import NO_LINGERING
from ..state import State
from . import checks, obstacles, status
from .checks import Finding, http_get

OVERDUE_AFTER_MS = 300_000
BLOCKED_ONE_SHOTS_MS = 7 * limits.DAY_MS
LEAST_FREE_BYTES = 100 * limits.MIB
_NAMED = 5


class Unit(Struct):
    """The installed systemd unit. `lingering` is None where logind cannot say."""

    path: str
    lingering: bool | None


def examine(directory: Path, unit: Unit | None, clock: Callable[[], int] = now_ms) -> list[Finding]:
    """Run every check. One that fails does not stop those that can run without it."""
    settings = None
    try:
        settings = config.load(directory)
        found = [Finding("settings", "ok", "They load.")]
    except TickworkError as error:
        found = [Finding("settings", "problem", str(error), "Correct it. Agents and channels were not checked.")]
    unit_path = unit.path if unit else None
    try:
        with closing(Store(directory)) as store:
            found += _stored(State(directory, settings or Settings(), store, clock), unit_path, loaded=bool(settings))
    except TickworkError as error:
        fix = "Tasks were not checked. To restore a backup, see docs/troubleshooting.md."
        found.append(Finding("database", "problem", str(error), fix))
        found += _agents(directory, settings, {}, unit_path) if settings else []
    found += _guarded("leader", _leader(directory, settings or Settings()))
    found += _guarded("secrets", _secrets(directory))
    found += _guarded("disk", _disk(directory))
    if unit and unit.lingering is False:
        found.append(Finding("service", "problem", NO_LINGERING, "Run `loginctl enable-linger`."))
    elif unit:
        found.append(Finding("service", "ok", f"It is installed{', and lingering is on' * bool(unit.lingering)}."))
    return found


def _guarded(check: str, findings: Iterable[Finding]) -> list[Finding]:
    try:
        return list(findings)
    except OSError as error:
        cause = f"{error.filename} cannot be read: {error.strerror}."
        return [Finding(check, "problem", cause, "Check --state-dir, and that you own the directory.")]


def _stored(state: State, unit_path: str | None, *, loaded: bool) -> list[Finding]:
    if damage := overview.damage(state.store):
        raise TickworkError(f"{state.store.path} is damaged: {one_line(damage[0], 200)}")
    found = [Finding("database", "ok", f"{state.store.path} is whole.")]
    if loaded:
        since = state.clock() - BLOCKED_ONE_SHOTS_MS
        needs = overview.needs(state.store, since)
        workdirs: dict[str, list[str]] = defaultdict(list)
        for agent, fallback, workdir, _ in needs:
            for name in (agent, *state.settings.fallbacks(agent, fallback)):
                workdirs[name] += [workdir] if workdir else []
        if state.settings.workers.ray_address:
            workdirs.clear()
            cause = "Keys, programs and working directories are those of the cluster's nodes, and were not checked."
            found.append(Finding("agents", "advice", cause, "Try each agent with `tickwork task create`."))
        else:
            found += _agents(state.directory, state.settings, workdirs, unit_path)
            found.append(checks.confinement(needed=overview.needs_sandbox(state.store, since)))
        found += _channels(state, {channel for *_, channel in needs if channel})
        found += [Finding("webhooks", "problem", cause) for cause in webhooks.problems(state)]
        for folder in sorted({f for each in workdirs.values() for f in each if not Path(f).is_dir()})[:_NAMED]:
            fix = "Create it, or use `tickwork task edit ID --workdir DIR`."
            found.append(Finding("tasks", "problem", f"A task works in {folder}, which does not exist.", fix))
    # `_leader` and `_channels` report the other kinds of obstacle, in more detail.
    for each in obstacles.find(state):
        if each.kind == "hold":
            fix = "Mend the cause, or wait. Its tasks go on by themselves."
            found.append(Finding("holds", "problem", each.text, fix))
        elif each.kind == "cap":
            found.append(Finding("holds", "problem", each.text))
        elif each.kind == "stalled":
            found.append(Finding("leader", "problem", each.text))
    return found + (list(_tasks(state)) or [Finding("tasks", "ok", "None is overdue or blocked.")])


def _agents(directory: Path, settings: Settings, workdirs: dict[str, list[str]], path: str | None) -> list[Finding]:
    def check(name: str) -> Finding:
        if name not in settings.agents:
            fix = f"Add agents.{name} to config.json, or use `tickwork task edit ID --agent NAME`."
            return Finding(f"agent {name}", "problem", "Tasks use it, but the settings do not have it.", fix)
        return checks.AgentCheck(directory, name, settings.agents[name], workdirs.get(name), path).run()

    # `claude` and `codex` are always defined, so check them only if a task uses them or their settings differ.
    unused = {name for name, each in built_in_agents().items() if each.kind().coding and each == settings.agents[name]}
    names = [name for name in settings.agents | workdirs if not settings.kind_of(name).built_in]
    names = [name for name in names if name in workdirs or name not in unused]
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(check, names))


def _channels(state: State, used: set[str]) -> Iterator[Finding]:
    paired = ["telegram"] if state.settings.telegram.owner_user_id is not None else []
    failures = outbox.recent_failures(state.store)
    for name in sorted({*paired, *state.settings.channels, *used}):
        title, fix = f"channel {name}", f"Mend the cause, and try `tickwork notify test {name}`."
        cause = channels.check(state, name)
        until = None if channels.is_telegram(state.settings, name) else quiet_hours_end(state.settings, state.clock())
        quiet = f" Its reports wait until the quiet hours end, at {format_local(until)}." if until else ""
        yield Finding(title, "problem", cause, fix) if cause else Finding(title, "ok", f"It is set up.{quiet}")
        if name == channels.TELEGRAM and not cause:
            yield from _listening(state, title)
        for _, error, count in [failure for failure in failures if failure[0] == name][:_NAMED]:
            cause = f"Delivery failed for {count:,} report{'s' * (count > 1)}: {one_line(error, 400)}"
            yield Finding(title, "problem", cause, f"{fix} This clears when a message arrives.")


def _listening(state: State, title: str) -> Iterator[Finding]:
    """Report the polling error that `serve` stored. Telegram allows a bot only one reader, so this cannot poll."""
    bot = channels.bot_to_poll(state, channels.secrets_of(state))
    if bot and (cause := outbox.bot_trouble(state.store, bot.key)):
        fix = "Reports still go out. To do without buttons and replies, set telegram.listen to false."
        yield Finding(title, "problem", f"serve cannot read the bot's messages. {cause}", fix)


def _tasks(state: State) -> Iterator[Finding]:
    store, now = state.store, state.clock()

    def overdue(task: Task, seq: int) -> Finding:
        row = tasks.get(store, seq)
        late = f"is {format_duration(now - max(row.slot, row.due_at or 0))} overdue."
        return Finding("tasks", "problem", f"{_label(task)} {late}", lookup.view(state, seq).waiting)

    def blocked(task: Task, _: int) -> Finding:
        fix = f"Mend the cause, then run `tickwork task resume {task.id}`."
        return Finding("tasks", "problem", f"{_label(task)} is blocked: {one_line(task.last_error or '', 200)}", fix)

    def failing(task: Task, _: int) -> Finding:
        cause = f"The last run of {_label(task)} failed: {one_line(task.last_error or '', 200)}"
        return Finding("tasks", "advice", cause, f"See `tickwork task runs {task.id}`.")

    for seqs, describe, word, listing in (
        (overview.overdue(store, now - OVERDUE_AFTER_MS), overdue, "overdue", "pending"),
        (overview.blocked(store, now - BLOCKED_ONE_SHOTS_MS), blocked, "blocked", "blocked"),
        (overview.failing(store), failing, "failing", "pending"),
    ):
        named = [describe(task, seq) for seq in seqs[:_NAMED] for task in views.tasks(store, [seq])]
        yield from named
        if named and seqs[_NAMED:]:
            fix = f"See `tickwork task list --status {listing}`."
            yield Finding("tasks", named[0].level, f"{len(seqs) - _NAMED:,} more are {word}.", fix)


def _label(task: Task) -> str:
    return f"{one_line(task.name, 60)} ({task.id})" if task.name else task.id


def _leader(directory: Path, settings: Settings) -> Iterator[Finding]:
    """Check `serve` through its lock and `/health`. This works even if the database is broken."""
    leader = status.leading(directory)
    if not (settings.tasks.enabled and settings.tasks.scheduler_enabled):
        key = f"tasks.{'schedulerEnabled' if settings.tasks.enabled else 'enabled'}"
        yield Finding("leader", "problem", f"{key} is off, so no task fires by itself.", f"Set {key} to true.")
    if not leader or not leader.serve:
        fix = "Start one with `tickwork serve`, or `tickwork service install` to keep it on."
        yield Finding("leader", "problem", "No scheduler is running, so no task fires by itself.", fix)
        return
    code, text = http_get(f"{leader.url}/health", direct=True) if leader.url else (None, "it is still starting")
    if code == 200:
        yield Finding("leader", "ok", f"serve is healthy at {leader.url}.")
    else:
        said = f"answers {code} to /health" if code else "does not answer"
        fix = "Its log says more: journalctl --user -u tickwork -e." + ("" if code else " Then restart it.")
        yield Finding("leader", "problem", f"serve {said}: {one_line(text, 400)}", fix)


def _secrets(directory: Path) -> Iterator[Finding]:
    path = directory / secrets.FILE_NAME
    if path.exists() and (mode := path.stat().st_mode & 0o777) & 0o077:
        fix = f"Run `chmod 600 {shlex.quote(str(path))}`."
        yield Finding("secrets", "problem", f"{path} has mode {mode:o}, which opens it to other users.", fix)
    elif path.exists():
        yield Finding("secrets", "ok", f"Only you can read {path.name}.")


def _disk(directory: Path) -> Iterator[Finding]:
    free = shutil.disk_usage(directory).free
    if free < LEAST_FREE_BYTES:
        fix = "Free some space. `tickwork task prune` removes ended tasks."
        yield Finding("disk", "problem", f"Only {free // limits.MIB} MiB is free under {directory}.", fix)
    else:
        yield Finding("disk", "ok", f"{free / 2**30:,.1f} GiB is free.")
