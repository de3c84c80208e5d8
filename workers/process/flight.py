"""Take a turn from its `Go` to its one `Finished`: guards, agent, time limit and stop."""

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module

from ...common import limits
from ...common.errors import TickworkError
from ...common.records import NO_REPLY, is_sandboxed
from ...common.stamps import now_ms
from .. import agents
from ..kinds import REMIND
from ..protocol import Failure, Finished, Go, Setup, TurnSpec
from ..turn import guards
from ..turn.attempt import Attempt, Failed, Skipped, Surroundings, Suspended, failed
from ..turn.awaiting import first_error, imported

_CANCEL_AGAIN_S = 3
_CANCELS = 5
_BLOCKED_S = 0.1
_SHORTEST_EXTENSION_S = 0.01
_CATCH_UP_S = 3
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)


def preload(setup: Setup) -> None:
    """Import the HTTP clients that the expected turns need. If that fails, those turns will say why."""
    for name in setup.expected:
        if (agent := setup.agents.get(name)) and agent.is_model:
            with suppress(Exception):
                from ..agents import model  # noqa: F401
                from ..agents.model import wire_module

                import_module(wire_module(agent))


def finish_at_once(surroundings: Surroundings, turn: TurnSpec, go: Go) -> Finished | None:
    """The outcome of a turn that has nothing to wait for: a reminder with no guard."""
    agent = surroundings.setup.agents.get(turn.agent)
    options = turn.options
    guarded = options.run_if or options.if_changed or options.check or options.worktree or options.schema is not None
    if not agent or agent.kind(turn.agent) is not REMIND or guarded:
        return None
    now = now_ms()
    return Finished(go.run, now, now, "replied", _reply(surroundings, turn.message))


def _reply(surroundings: Surroundings, text: str) -> str:
    """The leader knows the marker only when it stands exactly alone."""
    return NO_REPLY if text.strip() == NO_REPLY else surroundings.storable(text, limits.REPLY_CHARS)


def without_turn(go: Go) -> Finished:
    now = now_ms()
    failure = Failure("crash", "The worker was not sent the turn to start.", source="tickwork")
    return Finished(go.run, now, now, "failed", failure=failure)


class Flight:
    """A turn in progress. `give_up` ends the whole worker, which is the only way to end a turn that ignores cancels."""

    def __init__(self, attempt: Attempt, on_end: Callable[[int], None], give_up: Callable[[], None]) -> None:
        self.attempt = attempt
        self._on_end = on_end
        self._give_up = give_up
        self._started_at = now_ms()
        self._cancels = 0
        self._timed_out = False
        self._extended_s = 0.0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(attempt.go.timeout_ms / 1000, self._reach_limit)
        self._task = self._loop.create_task(_execute(attempt))
        self._task.add_done_callback(self._finish)

    def stop(self) -> None:
        if not self._cancels:
            self._cancel()

    def _reach_limit(self) -> None:
        if (owed := self.attempt.waited_s() - self._extended_s) > 0:
            # Waiting for a permit uses none of the time limit.
            self._extended_s += (more := max(owed, _SHORTEST_EXTENSION_S))
            self._timer = self._loop.call_later(more, self._reach_limit)
        # If an agent was blocking the loop, this turn's work may have ended in time with nobody to see it.
        elif self._loop.time() - self._timer.when() > _BLOCKED_S:
            self._timer = self._loop.call_later(_CATCH_UP_S, self._time_out)
        else:
            self._time_out()

    def _time_out(self) -> None:
        self._timed_out = True
        self._cancel()

    def _cancel(self) -> None:
        if not self._task.cancel():
            return
        if self._cancels == _CANCELS:
            self._give_up()
        self._cancels += 1
        self._timer.cancel()
        self._timer = self._loop.call_later(_CANCEL_AGAIN_S, self._cancel)

    def _finish(self, task: asyncio.Task[str | None]) -> None:
        self._timer.cancel()
        attempt = self.attempt
        storable = attempt.surroundings.storable
        finished = Finished(attempt.go.run, self._started_at, max(self._started_at, now_ms()), "failed")
        finished.digest, finished.warnings, finished.branch = attempt.digest, attempt.warnings, attempt.branch
        finished.model = attempt.model and storable(attempt.model, limits.NAME_CHARS)
        finished.message = attempt.given_message and storable(attempt.given_message, limits.REPLY_CHARS)
        # A message that got no answer is not worth resuming from: the next attempt asks its guards afresh.
        if attempt.unsent_steps and attempt.unsent_steps[-1].role != "user":
            finished.steps = tuple(attempt.unsent_steps)
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if self._cancels and self._timed_out:
            limit = attempt.go.timeout_ms / 1000
            said = f" Its last words: {attempt.cut_off_words}" if attempt.cut_off_words else ""
            finished.failure = Failure(
                "timeout", f"The turn passed its time limit of {limit:g} s. See --timeout.{said}"
            )
        elif self._cancels:
            finished.end = "stopped"
        elif isinstance(error, Suspended):
            finished.end, finished.question = "suspended", error.question
        elif isinstance(error, Skipped):
            finished.end, finished.skip_cause = "skipped", storable(str(error), limits.ERROR_CHARS)
        elif error:
            finished.failure = _failure(error)
            finished.failure.message = storable(finished.failure.message, limits.ERROR_CHARS)
        elif (reply := task.result()) is None:
            finished.end = "skipped"
        else:
            finished.end, finished.reply = "replied", _reply(attempt.surroundings, reply)
        attempt.output.finish(finished.reply)
        attempt.surroundings.send(finished)
        self._on_end(attempt.go.run)


def _failure(error: BaseException) -> Failure:
    error = first_error(error)
    if isinstance(error, Failed):
        return error.failure
    if isinstance(error, TickworkError):
        return Failure("tool", str(error), source="tickwork")
    passing = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES)
    return Failure("crash" if passing else "tool", f"{type(error).__name__}: {error}", source="tickwork")


async def _execute(attempt: Attempt) -> str | None:
    """The reply, or None if a guard says that there is nothing to do."""
    name = attempt.turn.agent
    agent = attempt.setup.agents.get(name)
    if not agent:
        raise failed(
            "tool", f"There is no agent named {name!r} here. Add it to config.json, or edit the task.", "tickwork"
        )
    kind = agent.kind(name)
    for server, spec in attempt.setup.mcp_servers.items():
        if spec.disabled and f"mcp:{server}" in attempt.turn.options.grants:
            attempt.warn(f"The MCP server {server} is disabled in the settings, so its tools were not offered.")
    resumed = kind.resumes and attempt.go.steps
    if not resumed and not await guards.allow(attempt, show_changes=kind is not REMIND):
        return None
    if attempt.guard_output:
        attempt.given_message = attempt.message()
    module, _, function = kind.runner.partition(":")
    work = partial(getattr(await imported(f"{agents.__name__}.{module}"), function), attempt, agent)
    if attempt.turn.options.worktree or is_sandboxed(attempt.turn.options.grants):
        work = partial((await imported(f"{guards.__package__}.workplace")).run, attempt, work)
    reply: str = await work()
    return reply
