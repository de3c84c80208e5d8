"""Turn what a caller names (a task, a session, a group, a chain, a page) into what the store holds."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from graphlib import TopologicalSorter
from typing import Generic, TypeVar

from msgspec import Struct

from ...common.errors import BadInput, NotFound
from ...common.records import ENDED, OUTCOMES, STATUSES, Record, Run, Status, Task
from ...common.text import clean
from ...store import chains, groups, outbox, overview, run_requests, runs, search, sessions, tasks, views
from ...store.database import Store
from ...store.pruning import GENERATED_SESSION
from ...store.queue import Hold
from ...store.rows import Row
from ..chains import parents
from ..lifecycle import policies, waits
from ..lifecycle.waits import WAITS, Blocker
from ..schedules import holidays, schedules
from ..state import State
from ..validation.spelling import quote
from . import rights
from .rights import Caller

T = TypeVar("T")
_HOLIDAYS_IN_A_ROW = 100
_MOST_POSTPONED = 500


class Page(Struct, Generic[T]):
    """Newest first. Pass `next_cursor` as `cursor` for the page after; it is None on the last."""

    items: list[T]
    next_cursor: str | None


class Stream(Struct, Generic[T]):
    """A page that is read lazily from the store, in parts of bounded size. It can be iterated once."""

    parts: Iterator[list[T]]
    next_cursor: str | None

    @property
    def items(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self.parts)

    def whole(self) -> Page[T]:
        return Page(list(self.items), self.next_cursor)


def task_page(state: State, seqs: Sequence[int], limit: int) -> Page[Task]:
    """A page of these tasks, without their results."""
    return _task_stream(state, seqs, limit, with_result=False).whole()


def _task_stream(state: State, seqs: Sequence[int], limit: int, *, with_result: bool) -> Stream[Task]:
    parts = (_listed(state, part, with_result) for part in views.in_parts(state.store, seqs[:limit]))
    return Stream(parts, _next_cursor(seqs, limit))


def _next_cursor(seqs: Sequence[int], limit: int) -> str | None:
    """The query asked for `limit` + 1 rows, so an extra seq means that another page follows."""
    return str(seqs[limit - 1]) if seqs[limit:] else None


def _listed(state: State, seqs: Sequence[int], with_result: bool) -> list[Task]:
    """The tasks as a list shows them, with `waiting_for` filled in."""
    found = shown(state.store, seqs, with_result=with_result)
    pending = {task.id: task for task in found if task.status == "pending"}
    if pending and ((in_force := waits.holds_in_force(state)) or tasks.any_waits(state.store)):
        for row in tasks.get_many(state.store, seqs):
            if row.id in pending and (blocker := _blocker(state, row, in_force)):
                pending[row.id].waiting_for = blocker.waiting_for
    return found


def shown(store: Store, seqs: Sequence[int], *, with_result: bool = False) -> list[Task]:
    """The tasks as users see them. A recurring task's `scheduled_for` is moved past any holidays."""
    found = views.tasks(store, seqs, with_result=with_result)
    for task in found:
        if task.recurring and holiday_of(task) and (row := tasks.find(store, task.id)):
            task.scheduled_for = _past_holidays(task, row)
    return found


def holiday_of(task: Task) -> str | None:
    """The name of the holiday on which the task's next slot falls, if any. A retry runs even on a holiday."""
    if not (task.except_holidays and task.schedule and task.scheduled_for and task.status in ("pending", "running")):
        return None
    return holidays.name_of(task.except_holidays, task.schedule, task.scheduled_for)


def _past_holidays(task: Task, row: Row) -> int | None:
    if not row.has_recurring_schedule or (row.phase != "scheduled" and not row.manual):
        return task.scheduled_for
    schedule, anchor = policies.repeating(row)
    for _ in range(_HOLIDAYS_IN_A_ROW):
        if not holiday_of(task):
            break
        task.scheduled_for = schedules.next_slot(
            schedule, anchor, holidays.end_of_day(schedule, task.scheduled_for or 0)
        )
    return task.scheduled_for


def upcoming(store: Store, after: int, until: int, limit: int) -> list[Task]:
    """The scheduled tasks that will next run in (after, until], soonest first."""
    found = shown(store, overview.upcoming(store, after, until, limit))
    if any(task.except_holidays for task in found):
        # Holidays may have postponed these tasks behind others, so read further.
        found = shown(store, overview.upcoming(store, after, until, limit + _MOST_POSTPONED))
    running = [
        task for task in found if (task.scheduled_for or 0) <= until and (task.recurring or not holiday_of(task))
    ]
    return sorted(running, key=lambda task: task.scheduled_for or 0)[:limit]


def view(state: State, seq: int, *, with_result: bool = True) -> Task:
    """One task in full, with the sentence on why it waits and the delivery of its last report."""
    found = shown(state.store, [seq], with_result=with_result)
    if not found:
        raise NotFound("The task has been pruned.", "id")
    (task,) = found
    if task.status in ("pending", "running"):
        row = tasks.get(state.store, seq)
        blocker = _blocker(state, row, waits.holds_in_force(state)) if task.status == "pending" else None
        task.waiting_for = blocker.waiting_for if blocker else None
        task.waiting = waits.why_waiting(state, row, blocker)
        if row.phase == "scheduled" and (holiday := holiday_of(task)):
            task.waiting = f"Its slot will be skipped: {holiday} is a public holiday in {task.except_holidays}."
    elif task.status == "blocked" and parents.is_left_behind(state.store, row := tasks.get(state.store, seq)):
        task.waiting = _until_parent_is_mended(state.store, row)
    task.delivery = outbox.latest(state.store, seq)
    return task


def _until_parent_is_mended(store: Store, row: Row) -> str:
    """Tell the owner what to resume: the failed task or group that is furthest up the chain."""
    while not groups.is_named_group(parent := parents.rule(store, row, None).by.awaits):
        if not (above := tasks.find(store, parent)):
            return "It cannot go on after the task that it follows. Change that with `tickwork task edit --after`."
        if not parents.is_left_behind(store, row := above):
            return f"Resume {tasks.label(store, row.seq)}, and this goes on after it: `tickwork task resume {row.id}`"
    return f"Resume the group, and this goes on after it: `tickwork task resume --group {groups.group_name(parent)}`"


def _blocker(state: State, row: Row, in_force: list[Hold]) -> Blocker | None:
    """What holds the task up. None for a task that is not due yet."""
    return None if row.phase == "scheduled" and not row.is_due(state.clock()) else waits.blocker(row, in_force)


def is_branch(state: State, ref: str) -> bool:
    """Whether `ref` names a branch rather than a task. If both have that name, the task wins."""
    return ref.startswith("tickwork/") and not views.named(state.store, clean(ref))


def id_of(state: State, ref: str) -> str:
    """Resolve a whole id or a name among all tasks. A name means its live task, or else its newest one."""
    store, ref = state.store, clean(ref)
    seqs = views.find(store, ref, exact=True) or views.named(store, ref, live=True) or views.named(store, ref)[:1]
    if not (ids := [task.id for task in views.tasks(store, seqs)]):
        raise NotFound(f"There is no task {quote(ref)}.", "id")
    if ids[1:]:
        raise BadInput(f"{quote(ref)} names several tasks. Give one id: {', '.join(ids)}.", "id")
    return ids[0]


def task(state: State, caller: Caller, ref: str) -> int:
    """Resolve an id, a prefix of one or a name to a seq. A shared name means its only live task."""
    store, parent = state.store, caller.parent
    found = views.find(store, clean(ref), exact=not caller.owner)
    if parent:
        found = [
            s for s in found if tasks.get(store, s).session == parent.session or tasks.made_by(store, s, parent.seq)
        ]
    if not found:
        fix = " `tickwork task list` shows them." if caller.origin == "cli" else ""
        raise NotFound(f"There is no task {quote(ref)}.{fix}", "id")
    if found[1:] and len(live := views.named(store, clean(ref), live=True)) == 1:
        return live[0]
    if found[1:]:
        matches = ", ".join(f"{task.id} ({task.status})" for task in views.tasks(store, found[:5]))
        raise BadInput(f"{quote(ref)} matches several tasks. Give one id:\n{matches}{', …' * len(found[5:])}", "id")
    return found[0]


def page(
    state: State,
    caller: Caller,
    status: Iterable[str],
    among: run_requests.Scope,
    limit: int,
    cursor: str | None,
    *,
    with_result: bool = False,
) -> Stream[Task]:
    reached_by = (caller.parent.seq, caller.parent.session) if caller.parent else None
    wanted = search.Query(
        statuses=statuses(status),
        session=among.session,
        group_id=among.group_id,
        reached_by=reached_by,
        limit=one_more(limit),
    )
    seqs = search.newest(state.store, wanted, read_cursor(cursor))
    found = _task_stream(state, seqs, limit, with_result=with_result)
    parts = ([rights.shown_to(state, caller, task) for task in part] for part in found.parts)
    return Stream(parts, found.next_cursor)


def run_page(
    state: State, task: int | None, limit: int, cursor: str | None, outcome: Iterable[str] = ()
) -> Stream[Run]:
    outcomes = _each_one_of(OUTCOMES, outcome, "outcome", "an outcome. The outcomes")
    seqs = views.newest_runs(state.store, task, one_more(limit), read_cursor(cursor), outcomes)
    return Stream(views.runs(state.store, seqs[:limit]), _next_cursor(seqs, limit))


def is_generated(session_id: str) -> bool:
    return fnmatchcase(session_id, GENERATED_SESSION)


def require_no_near_miss(state: State, session_id: str) -> None:
    """Refuse a new session id that is probably a typing mistake: a task's name or id, or a prefix of a session id."""
    store, typed = state.store, clean(session_id)
    if not typed or sessions.seq_of(store, typed):
        return
    if found := views.find(store, typed, exact=True) or views.named(store, typed):
        meant = sessions.id_of_task(store, found[0])
        raise BadInput(f"{quote(typed)} is a task, not a session. That task's session is {meant}.", "sessionId")
    for _, meant in sessions.find(store, typed):
        # `user1` beside `user10` is no mistake, and nor is `s` beside the generated ids, which start with `s-`.
        if len(typed) > len("s-") if is_generated(meant) else not meant[len(typed)].isalnum():
            fix = "Give the whole id, or another name for a new session."
            raise BadInput(f"{quote(typed)} is only the start of the session {meant}. {fix}", "sessionId")


def session(state: State, ref: str) -> int:
    found = sessions.find(state.store, clean(ref))
    if not found:
        raise NotFound(f"There is no session {quote(ref)}. `tickwork session list` shows them.", "session")
    if found[1:]:
        raise BadInput(f"{quote(ref)} matches several sessions: {', '.join(name for _, name in found)}", "session")
    return found[0][0]


def group(state: State, name: str) -> str:
    """The id of the group with this name."""
    if not (found := _find_group(state, name)):
        raise NotFound(f"There is no group {quote(name)}. `task create --from` prints a group's name.", "group")
    return found


def each_task(state: State, name: str) -> Row | None:
    """The --each task that a group's name stands for, unless tasks were loaded under that name."""
    store, name = state.store, clean(name)
    if tasks.group_in_use(store, groups.named_group(name)):
        return None
    found = [row for row in tasks.get_many(store, views.find(store, name, exact=False)) if row.options.each]
    live = [row for row in found if not row.completed_at]
    return (live or found)[-1] if found else None


def _find_group(state: State, name: str) -> str | None:
    if tasks.group_in_use(state.store, loaded := groups.named_group(clean(name))):
        return loaded
    return groups.of_items(each) if (each := each_task(state, name)) else None


def members(state: State, name: str, *statuses: Status) -> Sequence[int]:
    return groups.members(state.store, group(state, name), statuses or STATUSES)


def scope(state: State, session: str | None, group: str | None) -> run_requests.Scope:
    seq = None if session is None else sessions.seq_of(state.store, clean(session)) or 0
    return run_requests.Scope(
        seq, None if group is None else _find_group(state, group) or groups.named_group(clean(group))
    )


def statuses(words: Iterable[str]) -> list[Status]:
    return _each_one_of(STATUSES, words, "status", "a status. The statuses")


def _each_one_of(choices: Sequence[T], words: Iterable[str], param: str, what: str) -> list[T]:
    known = {str(choice): choice for choice in choices}
    words = [words] if isinstance(words, str) else list(words)
    for word in words:
        if word.strip().lower() not in known:
            raise BadInput(f"{quote(word)} is not {what} are: {', '.join(known)}.", param)
    return [known[word.strip().lower()] for word in words]


def one_more(limit: int) -> int:
    if limit < 1:
        raise BadInput(f"The limit must be at least 1, not {limit}.", "limit")
    return min(limit, views.NEWEST) + 1


def read_cursor(cursor: str | None) -> int:
    if not cursor:
        return views.NEWEST
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise BadInput(f"{quote(cursor)} is not a cursor. Pass the nextCursor of the page before.", "cursor")
    return int(cursor)


MOST_PARTS = 200
FAILED = ("failed", "blocked")
_WORDS = {"success": "completed", "failure": "failed", "left_behind": "skipped", "nothing": "skipped"}


class Part(Record):
    """A task in a chain, or a group with an id such as `group:NAME`. `depth` is its longest path from the start.

    In a recurring chain, `state` is that of the latest slot. `items` counts an --each's items, or a group's tasks.
    """

    id: str
    name: str | None
    depth: int
    after: list[str]
    on: str
    state: str
    detail: str | None
    items: dict[Status, int] | None


def chain(state: State, seq: int) -> Sequence[Part]:
    """The parts of the task's chain, parents first. A very large chain is cut to the parts nearest to the task."""
    store = state.store
    row = tasks.get(store, seq)
    start = tasks.get(store, row.item_of) if row.item_of else row
    parents_of = _graph(store, start)
    if len(parents_of) < 2:
        return []
    parts: dict[str, Part] = {}
    for node in TopologicalSorter(parents_of).static_order():
        after = parents_of[node]
        part = Part(
            node, None, max((parts[each].depth + 1 for each in after), default=0), after, "success", "", None, None
        )
        parts[node] = _fill_group(store, part) if groups.is_named_group(node) else _fill_task(state, part)
    return list(parts.values())


def _graph(store: Store, start: Row) -> dict[str, list[str]]:
    """Map each part to its parents. A group is one part, but a member with followers of its own is shown apart."""
    own = not groups.is_named_group(start.group_id) or chains.has_children(store, start.id)
    todo, parents_of = [start.id if own else start.group_id or ""], dict[str, list[str]]()
    while todo and len(parents_of) < MOST_PARTS:
        if (node := todo.pop(0)) not in parents_of:
            parents_of[node] = _parents(store, node)
            todo += [*parents_of[node], *chains.child_parts(store, node, MOST_PARTS)]
    return {node: [each for each in after if each in parents_of] for node, after in parents_of.items()}


def _parents(store: Store, node: str) -> list[str]:
    if groups.is_named_group(node):
        return chains.parents_of_group(store, node)
    return chains.parents_of(store, chains.seqs_of(store, [node]))


def _fill_group(store: Store, part: Part) -> Part:
    part.items = counts = groups.counts(store, part.id)
    worst = next((status for status in ("pending", "paused", *FAILED, "completed") if status in counts), "cancelled")
    part.state = worst if counts else "pruned"
    return part


def _fill_task(state: State, part: Part) -> Part:
    store = state.store
    if not (row := tasks.find(store, part.id)):
        part.state = "pruned"
        return part
    task = view(state, row.seq, with_result=False)
    part.name, part.on = task.name, task.on or "success"
    part.items = _item_counts(store, row) if task.each else None
    part.state, part.detail = task.status, task.last_error if task.status in FAILED else task.waiting or task.last_error
    if task.status == "pending":
        part.state = _pending(row)
        if row.recurring and (ending := _latest_ending(store, row)):
            part.state, part.detail = _WORDS[ending], chains.slot_cause(store, row.seq)
        elif part.items and any(status not in ENDED for status in part.items) and row.wait_kind == "task":
            part.state = "running"
    elif task.status == "completed" and row.result is None:
        part.state, part.detail = "skipped", runs.latest_error(store, row.seq)
    return part


def _item_counts(store: Store, row: Row) -> dict[Status, int] | None:
    """Count the items of the latest slot. None if the stored items are left over from an earlier slot."""
    if row.chain_root and groups.items_slot(store, row.seq) != chains.latest_slot(store, row.seq)[0]:
        return None
    return groups.counts_with_running(store, groups.of_items(row)) or None


def _pending(row: Row) -> str:
    if row.wait_kind:
        return WAITS[row.wait_kind].label
    return "retrying" if row.phase == "retrying" else "scheduled" if row.phase == "scheduled" else "queued"


def _latest_ending(store: Store, row: Row) -> chains.Ending | None:
    """How the task's latest slot ended. None once the chain's root has begun another slot."""
    root = tasks.get(store, row.chain_root) if row.chain_root else row
    if root.begun or root.phase == "ready" or runs.is_running(store, root):
        return None
    return chains.latest_slot(store, row.seq)[1]


def chain_members(store: Store, row: Row) -> list[int]:
    """The task, all of its descendants, and all of the ancestors of any of them."""
    seqs = {row.seq, *(child.seq for child in chains.below(store, [row.id]))}
    level, seen = seqs.copy(), set[str]()
    while above := set(chains.parents_of(store, level)) - seen:
        seen |= above
        level = set(chains.seqs_of(store, above)) | set(
            chains.live_members(store, filter(groups.is_named_group, above))
        )
        seqs |= level
    return sorted(seqs)
