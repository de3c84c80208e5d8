"""A trial is a group that lasts only as long as its caller, who holds the lock that the group is named for."""

from collections.abc import Callable

from ...common.locks import Liveness
from ...store import groups, queue, runs, tasks, trials
from ...store.rows import TRIAL
from ..lifecycle import transitions
from ..lifecycle.policies import Effects


def wind_up(writer: Effects, group_id: str) -> None:
    """Remove the cases that have ended, and cancel the rest. Those go at a later call."""
    store = writer.store
    writer.number_run()  # So that the runs which this tick opens do not get the numbers of those that it has closed.
    trials.remove_ended(store, group_id)
    live = tasks.get_many(store, groups.members(store, group_id, ["pending", "paused"]))
    # Whoever is running one must read it again, even if that is the leader that writes this.
    queue.refresh(store, [row.session for row in live], writer.now, by=None)
    for row in live:
        writer.save(transitions.cancel(row, writer.now, running=runs.is_running(store, row)))


def wind_up_abandoned(writer: Effects, liveness: Callable[[str], Liveness]) -> bool:
    """True if there is any trial, since nothing tells a leader when its caller dies."""
    for group_id in (found := trials.stored(writer.store)):
        if liveness(group_id.removeprefix(TRIAL)) == "dead":
            wind_up(writer, group_id)
    return bool(found)
