"""What keeps tasks from firing just now, or their reports from arriving.

This is the one list of what is wrong. `status`, `doctor`, `inbox`, the pages and Telegram all show it.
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
    """With a `leader` obstacle nothing fires, and with a `stalled` one a process is stopped.

    One outside Tickwork says when it was last `checked_at`, or when a turn will `try_at` again.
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
    """For a banner, which leaves out a hold on an outage that may be over, or that a server's check already tells."""
    now = scheduler.now()
    return [
        each
        for each in find(scheduler.state, servers)
        if not (each.hold and each.try_at) or _is_fresh(each.hold, servers.get(each.hold.agent), now)
    ]


def _is_fresh(hold: Hold, checked: "Checked | None", now: int) -> bool:
    """A hold on an outage is only as fresh as its last probe, and nothing probes while no task waits."""
    if checked and (checked.problem or (hold.reason == "unreachable" and checked.at > hold.since)):
        return False
    return now < hold.until + _PROBE_MS


def only_approvals_left(request: RunRequest) -> str | None:
    """Names an approval, if all the work that is left of the request waits for the owner's decision."""
    store = request.state.store
    # This reads one session, and so spares reading them all while the work goes on.
    if not (cause := request.stalled()):
        return None
    heads = run_requests.open_heads(store, request.name)
    kinds = {None if running else tasks.get(store, head).wait_kind for head, running in heads}
    return cause if kinds == {"approval"} else None
