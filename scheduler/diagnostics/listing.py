"""The owner's list of tasks: searched, sorted, with each group as one row, and paged both ways."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

import msgspec
from msgspec import Struct

from ...common.errors import BadInput
from ...common.limits import NAME_CHARS
from ...common.records import Status, Task
from ...common.text import clean
from ...store import groups, overview, search, views
from ...store.groups import named_group
from ...store.search import Place, Sort
from ..requests import lookup
from ..service import Scheduler
from ..state import State
from ..validation.spelling import quote

SORTS = search.SORTS
READ_WHOLE = 50_000
"""In a store of up to this many tasks, every search reads them all, as if it were `thorough`."""
PARTIAL = (
    f"Only some tasks were read: the newest {search.POOL:,} of each status, in groups and out of them, "
    f"{search.POOL:,} recurring ones, and any whose name or id starts with the search."
)


class Folded(Struct):
    """A group as one row of the list. `counts` has its tasks by status, with running ones counted as `pending`."""

    name: str
    counts: dict[Status, int]

    @property
    def total(self) -> int:
        return sum(self.counts.values())


class TaskListing(Struct):
    """One page. A cursor needs the same search, sort and filters. `partial` is a notice if not all tasks were read."""

    items: list[Task | Folded]
    previous_cursor: str | None
    next_cursor: str | None
    partial: str | None


def browse(
    scheduler: Scheduler,
    *,
    text: str = "",
    sort: str = "newest",
    status: Iterable[str] = (),
    group: str | None = None,
    session: str | None = None,
    fold: bool = True,
    limit: int = 50,
    cursor: str | None = None,
    thorough: bool = False,
) -> TaskListing:
    """List tasks, without their results.

    A task matches if each word of `text` is in its name, message, group or key, or is the start of its id. Exact
    matches of the name come first, and members of groups last.

    With `fold`, a group is one row unless `group` or `session` is given, and the status `failed` includes recurring
    tasks whose last run failed. With `thorough`, every task is read, however large the store is.
    """
    if len(text) > NAME_CHARS:
        raise BadInput(f"The search has {len(text):,} characters. Give at most {NAME_CHARS}.", "search")
    state = scheduler.state
    if sort not in SORTS:
        raise BadInput(f"{quote(sort)} is not an order. The orders are: {', '.join(SORTS)}.", "sort")
    scope = lookup.scope(state, session, group)
    backwards, start = _read_cursor(cursor, sort)
    statuses = lookup.statuses(status)
    query = search.Query(
        words=clean(text).split(),
        sort=sort,
        statuses=statuses,
        failing=fold and "failed" in statuses,
        postponed=_postponed(state) if sort == "next" else {},
        group_id=scope.group_id,
        session=scope.session,
        fold=fold and group is None and session is None,
        start=start,
        backwards=backwards,
        limit=lookup.one_more(limit),
        pool=None if thorough or sum(views.counts(state.store).values()) <= READ_WHOLE else search.POOL,
    )
    found, partial = search.find(state.store, query)
    places, more = found[:limit][:: -1 if backwards else 1], len(found) > limit
    has_previous, has_next = (more, True) if backwards else (start is not None, more)
    first, last = (places[0], places[-1]) if places else (start, start)
    return TaskListing(
        _items(state, places),
        _cursor(sort, True, first) if has_previous else None,
        _cursor(sort, False, last) if has_next else None,
        PARTIAL if partial else None,
    )


def _postponed(state: State) -> dict[int, int]:
    seqs = overview.with_holidays(state.store)
    return {seq: task.scheduled_for for seq in seqs for task in lookup.shown(state.store, [seq]) if task.scheduled_for}


def _items(state: State, places: list[Place]) -> list[Task | Folded]:
    items: list[Task | Folded] = []
    for are_groups, alike in groupby(places, lambda place: bool(place.group)):
        if are_groups:
            items += [Folded(p.group, groups.counts(state.store, named_group(p.group))) for p in alike]
        else:
            seqs = [-place.minus_seq for place in alike]
            items += lookup.task_page(state, seqs, len(seqs)).items
    return items


def _cursor(sort: Sort, backwards: bool, start: Place | None) -> str:
    return msgspec.json.encode((sort, backwards, start)).hex()


def _read_cursor(cursor: str | None, sort: Sort) -> tuple[bool, Place | None]:
    if not cursor:
        return False, None
    with suppress(ValueError, msgspec.DecodeError):
        of_sort, backwards, start = msgspec.json.decode(bytes.fromhex(cursor), type=tuple[Sort, bool, Place])
        numbers = [each for each in start if isinstance(each, int)]
        fits = of_sort == sort and isinstance(start.value, str) == (sort == "name")
        if fits and max(map(abs, numbers)) <= views.NEWEST:
            return backwards, start
    raise BadInput(f"{quote(cursor)} is not a cursor of this list. Start again from its first page.", "cursor")
