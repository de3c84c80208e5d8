"""The query behind every list of tasks: filtered, searched, sorted, and with each group as one row if asked.

No index serves a search, or a sort by name or time, since every load and every run would pay to keep it up. A query
either reads every task, or reads a bounded pool of them and says when that pool left some out.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from ..common.records import STATUSES, Status
from . import groups, overview
from .database import Store, as_json
from .groups import named_group, sql_group_name, sql_is_named_group
from .tasks import RECURRING_TASKS
from .views import NEWEST

Sort = Literal["newest", "oldest", "name", "next", "last"]
SORTS: tuple[Sort, ...] = get_args(Sort)
POOL = 5_000
"""How many tasks each source adds to the pool."""

_GROUP = named_group("")
_GROUP_NAME = sql_group_name("group_id")
_GROUPED = sql_is_named_group("coalesce(group_id, '')")
_UNGROUPED = "tasks INDEXED BY tasks_ungrouped WHERE group_id IS NULL AND item_of IS NULL"
_RUNNING = "seq IN (SELECT task FROM runs WHERE outcome = 'running')"
_POSTPONED = "iif(anchor, :postponed ->> ('$.' || seq), NULL)"
# Each sort is ascending: by this value of a task, or of a group, and then the newest first.
_VALUES: dict[Sort, tuple[str, str]] = {
    "newest": ("-seq", "-max(newest)"),
    "oldest": ("seq", "min(oldest)"),
    "name": ("lower(coalesce(name, substr(message, 1, 80)))", f"lower({_GROUP_NAME})"),
    "next": (f"iif(status = 'pending', coalesce({_POSTPONED}, due_at, scheduled_for, slot), {NEWEST})", str(NEWEST)),
    "last": ("-coalesce(started_at, 0)", "0"),
}


class Place(NamedTuple):
    """A row's sort key. `group` is empty for a task.

    `behind` is -1 for a row whose name equals the search, which comes first, and 1 for a group's member, which comes
    last.
    """

    behind: int
    value: int | str
    minus_seq: int
    group: str


class Query(Struct, kw_only=True):
    """Asks for the rows after `start`, or with `backwards` those before it. Without a `pool`, every task is read.

    `reached_by` is a task and its session. It keeps only that session's tasks, and those that the task made.
    With `failing`, recurring tasks whose last run failed are listed whatever their status. `postponed` has the next
    slot of each task that a holiday keeps from running at its current one.
    """

    limit: int
    words: Sequence[str] = ()
    sort: Sort = "newest"
    statuses: Sequence[Status] = ()
    group_id: str | None = None
    session: int | None = None
    reached_by: tuple[int, int] | None = None
    fold: bool = False
    start: Place | None = None
    backwards: bool = False
    pool: int | None = None
    failing: bool = False
    postponed: dict[int, int] = {}

    @property
    def is_indexed(self) -> bool:
        """Whether the indexes give exactly the page, as they do for the order of creation with no search."""
        return not self.words and self.sort in ("newest", "oldest")


def newest(store: Store, query: Query, before: int = NEWEST) -> list[int]:
    """The tasks numbered below `before`, newest first, for a list whose cursor is a task's number."""
    places, _ = find(store, replace(query, start=Place(0, -before, -before, "")))
    return [-place.minus_seq for place in places]


def find(store: Store, query: Query) -> tuple[list[Place], bool]:
    """The rows, nearest to the start first, and whether the pool left out tasks that might belong among them."""
    parameters: dict[str, object] = {"limit": query.limit, "statuses": as_json(query.statuses or STATUSES)}
    task_matches, group_matches, patterns = _matches(query.words)
    parameters |= patterns | {"group_id": query.group_id, "postponed": as_json(query.postponed)}
    parameters["text"] = " ".join(query.words) or None
    failing = f"seq IN ({overview.FAILING})" if query.failing else "FALSE"
    if _reads_all(store, query):
        source, partial = "tasks NOT INDEXED", False
    else:
        pool, partial = _pool(store, query)
        source = "(SELECT value AS pooled FROM json_each(:pool)) CROSS JOIN tasks ON seq = pooled"
        parameters["pool"] = as_json(sorted(pool))
    of_task, of_group = _VALUES[query.sort]
    wanted = "IN (SELECT value FROM json_each(:statuses))"
    rows = f"""SELECT iif(name = :text COLLATE NOCASE, -1, {_GROUPED if query.fold else 0}) AS behind,
        {of_task} AS value, -seq AS minus_seq, '' AS name FROM {source} WHERE {task_matches} AND {_scope(query)}
        AND (iif(status = 'pending' AND {_RUNNING}, 'running', status) {wanted} OR {failing})"""
    if query.fold:
        rows += f""" AND ({bool(query.words)} OR NOT {_GROUPED})
            UNION ALL SELECT iif({_GROUP_NAME} = :text COLLATE NOCASE, -1, 0), {of_group}, -max(newest), {_GROUP_NAME}
            FROM group_counts
            WHERE {_GROUPED} AND {group_matches} GROUP BY group_id HAVING max(n AND status {wanted})
            OR 'running' {wanted} AND group_id IN (SELECT group_id FROM tasks WHERE {_RUNNING})
            OR group_id IN (SELECT group_id FROM tasks WHERE {failing})"""
    beyond, order = ("<", "DESC") if query.backwards else (">", "ASC")
    where = "1"
    if query.start:
        parameters |= query.start._asdict()
        where = f"(behind, value, minus_seq, name) {beyond} (:behind, :value, :minus_seq, :group)"
    found = store.all(
        f"SELECT * FROM ({rows}) WHERE {where} ORDER BY 1 {order}, 2 {order}, 3 {order}, 4 {order} LIMIT :limit",
        parameters,
    )
    return [Place(*row) for row in found], partial


def _scope(query: Query) -> str:
    """The condition on a task's group and session. The plus sign keeps SQLite off the index of groups."""
    where = "+group_id = :group_id" if query.group_id else "item_of IS NULL"
    if query.session is not None:
        where += f" AND session = {query.session:d}"
    if query.reached_by:
        task, session = query.reached_by
        where += f""" AND (session = {session:d}
            OR parent = {task:d} AND root = (SELECT coalesce(root, seq) FROM tasks WHERE seq = {task:d}))"""
    return where


def _reads_all(store: Store, query: Query) -> bool:
    """Whether to scan the table. That is the quickest complete search, unless an index narrows it to a few tasks."""
    if not query.words or query.pool is not None or query.session is not None:
        return False
    return not (query.group_id and _fits_pool(store, query.group_id))


def _fits_pool(store: Store, group_id: str) -> bool:
    return sum(groups.counts(store, group_id).values()) <= POOL


def _matches(words: Sequence[str]) -> tuple[str, str, dict[str, str]]:
    """The conditions that a task and a group have all of the words, and their parameters."""
    of_task, of_group, parameters = ["1"], ["1"], {}
    for number, word in enumerate(words):
        operator, parameters[f"word{number}"] = _pattern(word)
        parameters[f"id{number}"] = word if word.startswith("t-") else f"t-{word}"
        has_word = operator.format(f":word{number}")
        in_group_name = "group_id " + operator.format(f"'{_GROUP}' || :word{number}")
        is_id = f" OR instr(id, :id{number}) = 1" if _may_be_id(word) else ""
        # Joining the columns into one text would be shorter to write, and much slower to search.
        of_task.append(
            f"(message {has_word} OR name {has_word} OR {in_group_name} OR key {has_word} AND {_GROUPED}{is_id})"
        )
        of_group.append(in_group_name)
    return " AND ".join(of_task), " AND ".join(of_group), parameters


def _pattern(word: str) -> tuple[str, str]:
    """An operator with a gap for the pattern, and a pattern in which no character of the word is special.

    LIKE ignores case only in ASCII, so other words use GLOB.
    """
    if word.isascii():
        return "LIKE {} ESCAPE '\\'", "%" + re.sub(r"[%_\\]", r"\\\g<0>", word) + "%"
    cases = ({case for case in (letter, letter.lower(), letter.upper()) if len(case) == 1} for letter in word)
    classes = ("^" if each == {"^"} else f"[{''.join(sorted(each))}]" for each in cases)
    return "GLOB {}", f"*{''.join(classes)}*"


def _may_be_id(word: str) -> bool:
    """An id needs its prefix or six hex digits. Fewer would match ids by chance, for words such as `bad` or `2027`."""
    return bool(re.match("t-.|[0-9a-f]{6}", word))


def _pool(store: Store, query: Query) -> tuple[set[int], bool]:
    """The tasks to choose the page from, and whether any were left out."""
    parameters = {"group_id": query.group_id, "low": 0, "high": NEWEST}
    order, most = "DESC", query.pool or NEWEST
    if query.is_indexed:
        rising = (query.sort == "oldest") != query.backwards
        order, most = "ASC" if rising else "DESC", query.limit
        if query.start:
            parameters["low" if rising else "high"] = abs(int(query.start.value))
    pool = set(store.column("SELECT task FROM runs WHERE outcome = 'running'"))
    pool.update(store.column(overview.FAILING) if query.failing else ())
    partial = False
    for source in _sources(store, query):
        found = store.column(
            f"SELECT seq FROM {source} AND seq > :low AND seq < :high ORDER BY seq {order} LIMIT {most + 1}", parameters
        )
        pool.update(found)
        partial |= not query.is_indexed and len(found) > most
    if partial:
        pool.update(_always_pooled(store, query))
    return pool, partial


def _sources(store: Store, query: Query) -> list[str]:
    """A source for each status, so that a million tasks of one status cannot crowd out another.

    `_pool` adds `running`.
    """
    statuses, own = set(query.statuses or STATUSES), _scope(query)
    conditions = {
        status: f"status = '{status}'" + f" AND NOT {_RUNNING}" * (status == "pending")
        for status in statuses - {"running"}
    }
    if query.session is not None or query.reached_by:
        # The index of sessions is nearly always the narrowest. It lacks the status, so read it only once where
        # possible.
        once = query.is_indexed and not query.statuses
        return [f"tasks WHERE {own} AND +{each}" for each in (["1"] if once else conditions.values())]
    if query.group_id:
        if _fits_pool(store, query.group_id):
            members = "tasks INDEXED BY tasks_key WHERE group_id = :group_id"
            return [f"{members} AND {each}" for each in conditions.values()]
        spans = store.all("SELECT status, oldest, newest FROM group_counts WHERE group_id = ? AND n", [query.group_id])
        return [
            f"tasks INDEXED BY tasks_status WHERE {conditions[status]} AND {own}"
            f" AND seq BETWEEN max({low}, :low) AND min({high}, :high)"
            for status, low, high in spans
            if status in conditions
        ]
    sources = [f"{_UNGROUPED} AND {each}" for each in conditions.values()]
    if query.words:
        # These need only the index. The main query then leaves out the items of an --each.
        sources += [f"tasks INDEXED BY tasks_status WHERE {each}" for each in conditions.values()]
    elif not query.fold:
        sources += [f"tasks INDEXED BY tasks_status WHERE {each} AND {own}" for each in conditions.values()]
    return sources


def _always_pooled(store: Store, query: Query) -> list[int]:
    """Tasks to find however old they are: recurring tasks, the next to run, and any by its name or its id."""
    found = store.column(f"SELECT seq FROM {RECURRING_TASKS} ORDER BY name DESC LIMIT {POOL}")
    if query.sort == "next":
        found += overview.upcoming(store, -1, NEWEST, POOL)
    if query.words:
        text = " ".join(query.words)
        starts = {"name": text, "id": text if text.startswith("t-") else f"t-{text}"}
        for column, start in starts.items():
            between = f"SELECT seq FROM tasks WHERE {column} >= ?1 AND {column} < ?1 || char(0x10ffff) LIMIT {POOL}"
            found += store.column(between, [start])
    return found
