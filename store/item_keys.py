"""The keys that a --once-per task or a watch remembers, and its items, which stay in its group over all slots.

A key holds its `value` until an item is made for it. After that the key is no longer new, and the item records its
progress. An item is open until a slot has `gathered` its outcome.
"""

from collections.abc import Mapping, Sequence

from ..common import limits
from . import groups, tasks
from .database import Store, as_json
from .queue import FOREVER
from .rows import Row

_THESE = "IN (SELECT value FROM json_each(?2))"
_OPEN = "item_of = ?1 AND gathered IS NULL AND +group_id NOT NULL"
_LISTED = "EXISTS (SELECT 1 FROM item_keys WHERE task = ?1 AND key = t.key AND unlisted_at IS NULL)"
# An item that found its slot's --max-cost-usd spent has not run.
_FAILURES = """SELECT count(*) FROM runs WHERE task = t.seq AND outcome IN ('failed', 'blocked') AND attempt > 0
    AND (error_category != 'budget' OR input_tokens NOT NULL)"""


def listed_slot(store: Store, task: int) -> int | None:
    slot: int | None = store.value("SELECT listed_slot FROM tasks WHERE seq = ?", [task])
    return slot


def set_listed_slot(store: Store, task: int, slot: int | None) -> None:
    store.all("UPDATE tasks SET listed_slot = ? WHERE seq = ?", [slot, task])


def note_listed(store: Store, task: int, entries: Mapping[str, str], gone: Sequence[str] | None, now: int) -> None:
    """Record a listing. `entries` has each key's value as JSON. If `gone` is None, every other key is now unlisted."""
    store.all(
        """INSERT INTO item_keys (task, key, value) SELECT ?1, key, value FROM json_each(?2) WHERE TRUE
        ON CONFLICT DO UPDATE SET unlisted_at = NULL, value = iif(value NOT NULL, excluded.value, NULL)
        WHERE unlisted_at NOT NULL OR value != excluded.value""",
        [task, as_json(entries)],
    )
    store.all(
        f"""UPDATE item_keys SET unlisted_at = ?3
        WHERE task = ?1 AND key {"NOT" * (gone is None)} {_THESE} AND +unlisted_at IS NULL""",
        [task, as_json(list(entries) if gone is None else gone), now],
    )


def forget_unlisted(store: Store, each: Row, now: int) -> None:
    store.all(
        """DELETE FROM item_keys AS k WHERE task = ? AND unlisted_at <= ?
        AND NOT EXISTS (SELECT 1 FROM tasks WHERE group_id = ? AND key = k.key AND +gathered IS NULL)""",
        [each.seq, now - limits.KEYS_DAYS_KEPT * limits.DAY_MS, groups.of_items(each)],
    )


def new(store: Store, task: int, limit: int) -> dict[str, str]:
    """The first keys that have no item yet, with their values."""
    waiting = "item_keys INDEXED BY item_keys_new WHERE task = ? AND value NOT NULL"
    return dict(store.all(f"SELECT key, value FROM {waiting} ORDER BY seq LIMIT ?", [task, max(limit, 0)]))


def take(store: Store, task: int, keys: Sequence[str]) -> None:
    store.all(f"UPDATE item_keys SET value = NULL WHERE task = ?1 AND key {_THESE}", [task, as_json(keys)])


def members_with(store: Store, each: Row, keys: Sequence[str]) -> list[int]:
    query = f"SELECT seq FROM tasks WHERE group_id = ?1 AND key {_THESE}"
    return store.column(query, [groups.of_items(each), as_json(keys)])


def update_values(store: Store, each: Row, entries: Mapping[str, str]) -> list[int]:
    """Give unfinished items their newly listed values. Returns the items that changed."""
    return store.column(
        """UPDATE inputs SET cells = listed.value FROM (
            SELECT t.seq, j.value FROM json_each(?) j CROSS JOIN tasks t ON t.group_id = ? AND t.key = j.key
            WHERE +t.status != 'completed') listed
        WHERE task = listed.seq AND cells != listed.value RETURNING task""",
        [as_json(entries), groups.of_items(each)],
    )


def follow_changes(store: Store, each: Row) -> None:
    """Give each unstarted item whose file has changed the key of the new content, which is what it will read."""
    group_id = groups.of_items(each)
    waiting = "item_keys k INDEXED BY item_keys_new WHERE task = ? AND value NOT NULL"
    has_item = "SELECT 1 FROM tasks WHERE group_id = ? AND key = k.key"
    new_at = dict(store.all(f"SELECT value, key FROM {waiting} AND NOT EXISTS ({has_item})", [each.seq, group_id]))
    unbegun = f"""SELECT t.seq, t.key, i.cells FROM (SELECT seq, key FROM tasks
        WHERE {_OPEN} AND completed_at IS NULL AND turn IS NULL) t CROSS JOIN inputs i ON i.task = t.seq
        WHERE NOT {_LISTED} AND NOT EXISTS (SELECT 1 FROM runs WHERE task = t.seq AND +outcome = 'running')"""
    for item, old_key, value in store.all(unbegun, [each.seq]) if new_at else ():
        if key := new_at.pop(value, None):
            _rekey(store, each.seq, item, old_key, key)


def follow_content(store: Store, item: Row, key: str, now: int) -> None:
    """Give a starting item the key of the content that it has found in its file, unless that key is already taken.

    The file may have changed since the poll, and the next poll must not take what this item reads for new.
    """
    taken = """SELECT 1 FROM item_keys WHERE task = ?1 AND key = ?2 AND value IS NULL
        UNION ALL SELECT 1 FROM tasks WHERE group_id = ?3 AND key = ?2"""
    old_key = tasks.key_of(store, item.seq)
    if item.item_of and old_key and not store.all(taken, [item.item_of, key, item.group_id]):
        query = "INSERT OR IGNORE INTO item_keys (task, key, unlisted_at) VALUES (?, ?, ?)"
        store.all(query, [item.item_of, key, now])
        _rekey(store, item.item_of, item.seq, old_key, key)


def _rekey(store: Store, task: int, item: int, old_key: str, key: str) -> None:
    """Nothing has read the old key's content, so it counts as new if it is listed again."""
    store.all("UPDATE tasks SET key = ? WHERE seq = ?", [key, item])
    store.all("DELETE FROM item_keys WHERE task = ? AND key = ?", [task, old_key])
    take(store, task, [key])


def without_replaced(store: Store, each: Row, items: Sequence[int]) -> list[int]:
    """Filter out items whose file has been replaced by a newer one, since they would process the new file again."""
    if not (items and each.options.watches_files):
        return list(items)
    unlisted = store.all(
        f"SELECT t.seq, cells FROM tasks t CROSS JOIN inputs ON task = t.seq WHERE t.seq {_THESE} AND NOT {_LISTED}",
        [each.seq, as_json(items)],
    )
    newest = f"""SELECT cells, max(seq) FROM (
        SELECT cells, t.seq FROM tasks t CROSS JOIN inputs ON task = t.seq WHERE t.group_id = ?3
        UNION ALL SELECT value, {FOREVER} FROM item_keys INDEXED BY item_keys_new WHERE task = ?1 AND value NOT NULL)
        WHERE cells {_THESE} GROUP BY cells"""
    values = as_json([value for _, value in unlisted])
    newest_at = dict(store.all(newest, [each.seq, values, groups.of_items(each)]) if unlisted else ())
    replaced = {item for item, value in unlisted if newest_at[value] > item}
    return [item for item in items if item not in replaced]


def ungathered(store: Store, task: int) -> list[int]:
    return store.column(f"SELECT seq FROM tasks WHERE {_OPEN}", [task])


def live(store: Store, task: int) -> list[int]:
    return store.column(f"SELECT seq FROM tasks WHERE {_OPEN} AND completed_at IS NULL", [task])


def newest_of_each_wait(store: Store, task: int) -> list[int]:
    """One live item for each combination of wait and daily cap, as a sample of what may block the items."""
    query = f"SELECT max(seq) FROM tasks WHERE {_OPEN} AND completed_at IS NULL GROUP BY +wait_kind, capped"
    return store.column(query, [task])


def stopped(store: Store, task: int) -> list[int]:
    """The items that are paused, or wait for a later slot."""
    return store.column(f"SELECT seq FROM tasks WHERE {_OPEN} AND (+status = 'paused' OR +wait_kind = 'task')", [task])


def undone(store: Store, each: Row, most_failures: float) -> list[int]:
    """The items that ended neither completed nor denied, and have failed at most `most_failures` times."""
    items = store.column(
        f"""SELECT t.seq FROM group_counts c CROSS JOIN tasks t INDEXED BY tasks_status
        ON t.status = c.status AND t.seq BETWEEN c.oldest AND c.newest AND +t.group_id = c.group_id
        WHERE c.group_id = ? AND c.n AND c.status IN ('failed', 'blocked', 'cancelled')
        AND NOT {groups.DENIED} AND ({_FAILURES}) <= ?""",
        [groups.of_items(each), most_failures],
    )
    return without_replaced(store, each, items)


def reopen(store: Store, items: Sequence[int], now: int) -> None:
    """Let a later slot gather these items again. Their --by deadlines count from now."""
    store.all(f"UPDATE tasks SET gathered = NULL, by_since = ?1 WHERE seq {_THESE}", [now, as_json(items)])


def cap(store: Store, task: int, after: int) -> None:
    """Make the items numbered above `after` count against the daily limit on caused turns."""
    store.all(f"UPDATE tasks SET capped = TRUE WHERE {_OPEN} AND seq > ?2", [task, after])


def any_ended(store: Store, task: int) -> bool:
    return bool(store.all(f"SELECT 1 FROM tasks WHERE {_OPEN} AND completed_at NOT NULL LIMIT 1", [task]))


def gather(store: Store, task: int, run: int) -> None:
    store.all(f"UPDATE tasks SET gathered = ?2 WHERE {_OPEN} AND completed_at NOT NULL", [task, run])


def beyond_kept(store: Store, task: int) -> list[int]:
    return store.column(
        "SELECT seq FROM tasks WHERE item_of = ? AND gathered NOT NULL ORDER BY gathered DESC LIMIT -1 OFFSET ?",
        [task, limits.ITEMS_KEPT],
    )
