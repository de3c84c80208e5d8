"""A trial is a group that lasts only as long as its caller, who holds the lock that the group is named for."""

from collections.abc import Callable

from ...common.locks import Liveness
from ...store import groups, queue, runs, tasks, trials
from ...store.rows import TRIAL
from ..lifecycle import transitions
from ..lifecycle.policies import Effects


def wind_up(writer: Effects, group_id: str) -> None:
    """Delete the cases that have ended, and cancel the rest, which a later call deletes."""
    store = writer.store
    writer.number_run()  # Fix the numbering first, so that new runs do not reuse the numbers of deleted ones.
    trials.remove_ended(store, group_id)
    live = tasks.get_many(store, groups.members(store, group_id, ["pending", "paused"]))
    # Flag their sessions as changed, even if the leader that is running one is the one writing this.
    queue.refresh(store, [row.session for row in live], writer.now, by=None)
    for row in live:
        writer.save(transitions.cancel(row, writer.now, running=runs.is_running(store, row)))


def wind_up_abandoned(writer: Effects, liveness: Callable[[str], Liveness]) -> bool:
    """Wind up the trials whose caller has died. True if any trial exists, since the leader must then keep checking."""
    for group_id in (found := trials.stored(writer.store)):
        if liveness(group_id.removeprefix(TRIAL)) == "dead":
            wind_up(writer, group_id)
    return bool(found)
