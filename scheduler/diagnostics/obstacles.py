"""What keeps tasks from firing just now, or their reports from arriving.

`status`, `doctor`, `inbox`, the web page and Telegram all take their warnings from this one list.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from ...common import locks
from ...store import outbox, overview, run_requests, tasks
from ...store.queue import Hold
from ..lifecycle import waits
from ..requests.run_request import RunRequest
from ..schedules.times import format_duration
from ..service import Scheduler
from ..state import State

if TYPE_CHECKING:
    from .checks import Checked

_LATE_REPORT_MS = 60_000
_SLOW_ANSWER_MS = 60_000
_PROBE_MS = 10_000
_CAPS_NAMED = 5


class Obstacle(Struct, frozen=True):
    """One warning. The kind `leader` means that no task fires, and `stalled` that a leader's process is suspended.

    For an agent's trouble, `checked_at` is when its server was last checked, and `try_at` when a turn next probes it.
    """

    kind: Literal["leader", "stalled", "agent", "hold", "cap", "reports"]
    text: str
    checked_at: int | None = None
    try_at: int | None = None
    hold: Hold | None = None


def find(state: State, servers: Mapping[str, "Checked"] = {}) -> Iterator[Obstacle]:
    """`servers` has the latest check of each agent's server, if the caller makes such checks."""
    now = state.clock()
    if cause := waits.nobody_fires(state) or locks.published(state.directory, locks.PAUSED):
        yield Obstacle("leader", cause)
    yield from (Obstacle("stalled", cause) for cause in waits.stopped_leaders(state))
    for name, checked in servers.items():
        if checked.problem:
            yield Obstacle("agent", f"The agent {name} cannot run. {checked.problem}", checked.at)
        # A server may still list its models while its model hangs.
        elif (waited := now - (overview.longest_unanswered(state.store, name) or now)) > _SLOW_ANSWER_MS:
            long = format_duration(waited - waited % 1000)
            yield Obstacle("agent", f"A turn has had no answer from the agent {name} in {long}. It may hang.", now)
    for hold in waits.holds_in_force(state):
        try_at = None if hold.announced or hold.reason == "pool" else max(hold.until, now)
        yield Obstacle("hold", waits.describe(hold), try_at=try_at, hold=hold)
    for row in tasks.get_many(state.store, overview.groups_at_cap(state.store, _CAPS_NAMED)):
        if blocker := waits.blocker(row, ()):
            yield Obstacle("cap", blocker.sentence)
    _, failed, oldest = outbox.totals(state.store)
    fix = "`tickwork doctor` checks each channel."
    if oldest and now - oldest > _LATE_REPORT_MS:
        yield Obstacle("reports", f"Reports are waiting to be delivered. {fix}")
    if failed:
        yield Obstacle("reports", f"Reports that could not be delivered: {failed:,}. {fix}")


def current(scheduler: Scheduler, servers: Mapping[str, "Checked"] = {}) -> list[Obstacle]:
    """The obstacles for a banner. An outage's hold is left out if it may be over, or a server check repeats it."""
    now = scheduler.now()
    return [
        each
        for each in find(scheduler.state, servers)
        if not (each.hold and each.try_at) or _is_fresh(each.hold, servers.get(each.hold.agent), now)
    ]


def _is_fresh(hold: Hold, checked: "Checked | None", now: int) -> bool:
    """Whether to show an outage's hold. Nothing probes the agent while no task waits, so an old hold proves nothing."""
    if checked and (checked.problem or (hold.reason == "unreachable" and checked.at > hold.since)):
        return False
    return now < hold.until + _PROBE_MS


def only_approvals_left(request: RunRequest) -> str | None:
    """A sentence about an approval, if all of the request's remaining work waits for the owner's decision."""
    store = request.state.store
    # `stalled` reads only one session, so the common case avoids reading them all.
    if not (cause := request.stalled()):
        return None
    heads = run_requests.open_heads(store, request.name)
    kinds = {None if running else tasks.get(store, head).wait_kind for head, running in heads}
    return cause if kinds == {"approval"} else None
