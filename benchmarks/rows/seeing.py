"""The inbox and the list of tasks, with a million tasks that have run and that nobody has seen."""

from collections.abc import Callable
from functools import partial

from tickwork import Every, NewTask, Scheduler
from tickwork.scheduler.diagnostics import inbox, listing

from .. import stores
from ..checks import require
from ..rig import Rig, flush_disk, timed_ms
from ..table import Table

_BOUND_MS = 100
_STANDING = "standup"
_WHOLE = "A search of every task"


def seeing(rig: Rig) -> Table:
    count = rig.size(1_000_000)
    table = Table(f"The inbox and a search with {count:,} unseen replies, in ms")
    for column, grouped in (("One group", True), ("Separate tasks", False)):
        with rig.directory() as directory, Scheduler(directory) as scheduler:
            _fill(scheduler, count, grouped=grouped)
            for line, probe in _probes(scheduler, count).items():
                for _ in range(rig.runs):
                    table.add(line, {column: timed_ms(probe)})
        slowest = max(table.median(line, column) for line in table.samples if not line.startswith(_WHOLE))
        table.at_most(f"{column}: the slowest of the page's", slowest, _BOUND_MS)
    return table


def _fill(scheduler: Scheduler, count: int, *, grouped: bool) -> None:
    daily = Every(stores.DAY_S * 1000)
    scheduler.create(NewTask(user_message="Plan the day", name=_STANDING, agent="remind", schedule=daily))
    scheduler.create_many(NewTask(user_message=f"Rate review {n} of the shop", agent="remind") for n in range(count))
    if not grouped:
        # Creating them one at a time would take an hour of syncs.
        with scheduler.state.store.transaction():
            scheduler.state.store.all("UPDATE tasks SET group_id = NULL, key = NULL")
    require(scheduler.drain().completed == count, "each task runs")
    flush_disk()


def _probes(scheduler: Scheduler, count: int) -> dict[str, Callable[[], None]]:
    def read() -> None:
        require(bool(inbox.read(scheduler).entries), "the replies are in the inbox")

    def browse(text: str, sort: str = "newest", *, thorough: bool = False) -> None:
        found = listing.browse(scheduler, text=text, sort=sort, thorough=thorough)
        require(bool(found.items), "a task is found")

    return {
        "The inbox": read,
        "The list": partial(browse, ""),
        "The list by next run": partial(browse, "", "next"),
        "A search for the oldest task, a standing job": partial(browse, "plan day"),
        "A search for one of the newest": partial(browse, f"review {count - 1}"),
        "A search that all match, by name": partial(browse, "shop", "name"),
        f"{_WHOLE}, which one matches": partial(browse, f"{count - 1} review", thorough=True),
        f"{_WHOLE}, which all match": partial(browse, "shop", thorough=True),
    }
