"""What keeps tasks from firing just now, or their reports from arriving."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from ...store import outbox, overview, run_requests, tasks
from ...store.holds import Hold
from ..lifecycle import waits
from ..lifecycle.waits import describe, holds_in_force
from ..requests.run_request import RunRequest
from ..schedules.times import format_duration
from ..state import State

if TYPE_CHECKING:
    from .checks import Checked

_LATE_REPORT_MS = 60_000
_SLOW_ANSWER_MS = 60_000
_PROBE_MS = 10_000


class Obstacle(Struct, frozen=True):
    """One that comes from outside says when it was last `checked_at`, or when a turn will `try_at` again."""

    text: str
    checked_at: int | None = None
    try_at: int | None = None


def find(state: State, servers: Mapping[str, "Checked"]) -> list[Obstacle]:
    now = state.clock()
    found = [Obstacle(text) for text in (waits.nobody_fires(state), *waits.stopped_leaders(state)) if text]
    for name, checked in servers.items():
        if checked.problem:
            found.append(Obstacle(f"The agent {name} cannot run. {checked.problem}", checked.at))
        # A server may still list its models while its model hangs.
        elif (waited := now - (overview.longest_unanswered(state.store, name) or now)) > _SLOW_ANSWER_MS:
            long = format_duration(waited - waited % 1000)
            found.append(Obstacle(f"A turn has had no answer from the agent {name} in {long}. It may hang.", now))
    for hold in holds_in_force(state):
        if hold.announced or hold.reason == "pool":
            found.append(Obstacle(describe(hold)))
        elif _is_news(hold, servers.get(hold.agent), now):
            found.append(Obstacle(describe(hold), try_at=max(hold.until, now)))
    _, failed, oldest = outbox.totals(state.store)
    if oldest and now - oldest > _LATE_REPORT_MS:
        found.append(Obstacle("Reports are waiting to be delivered. `tickwork doctor` checks each channel."))
    if failed:
        found.append(
            Obstacle(f"Reports that could not be delivered: {failed:,}. `tickwork doctor` checks each channel.")
        )
    return found


def only_approvals_left(request: RunRequest) -> str | None:
    """Names an approval, if nothing that the request still wants can go on before the owner decides."""
    store = request.state.store
    # This reads one session, and so spares reading them all while the work goes on.
    if not (cause := request.stalled()):
        return None
    heads = run_requests.open_heads(store, request.name)
    waits = {None if running else tasks.get(store, head).wait_kind for head, running in heads}
    return cause if waits == {"approval"} else None


def _is_news(hold: Hold, checked: "Checked | None", now: int) -> bool:
    """A hold on an outage is only as fresh as its last probe, and with no task waiting there is none."""
    if checked and (checked.problem or (hold.reason == "unreachable" and checked.at > hold.since)):
        return False
    return now < hold.until + _PROBE_MS
