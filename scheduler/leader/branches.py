"""Tell a turn with a checkout which branch it continues, and what a new one is named for."""

from ...common.templates import as_text, look_up
from ...store import groups, tasks, threads
from ...store.database import Store
from ...store.rows import Row
from ...workers.protocol import Go
from ..lifecycle import inputs
from ..lifecycle.branches import earlier, plan_of

_NAMES_REMEMBERED = 200
_ID_CHARS = 10


def plan(store: Store, row: Row, go: Go) -> None:
    each = tasks.get(store, row.item_of) if row.item_of else None
    go.item_of = each.id if each else None
    go.key = tasks.key_of(store, row.seq) if each and each.options.keeps_keys else None
    go.branch_words = _words(store, _answered(store, row))
    go.used_branches = tuple(left.branch for left in threads.branches(store, row.seq, _NAMES_REMEMBERED))
    go.branch = threads.branch(store, row.seq)
    if row.payer and (stored := plan_of(store, row.seq)):
        go.landing = stored.landing
    if row.options.after and "base" in tasks.defaulted(store, row.seq):
        match inputs.branches(store, row):
            case [only]:
                go.branch, go.parent_commit = only.name, only.commit
    go.earlier = earlier(store, row, go.branch)
    go.used_branches += tuple(each.name for each in go.earlier)


def _answered(store: Store, row: Row) -> Row:
    """The task that began the thread, or the earliest of it that has not been pruned."""
    for seq in threads.members(store, row.seq):
        for found in tasks.get_many(store, [seq]):
            return found
    return row


def _words(store: Store, row: Row) -> tuple[str | None, ...]:
    """None stands for the day."""
    name, key = tasks.name_of(store, row.seq), tasks.key_of(store, row.seq) or ""
    if row.item_of:
        each = tasks.get(store, row.item_of)
        name = name or each.id[:_ID_CHARS]
        if each.options.watch:  # Its keys are hashes or addresses.
            value = groups.item_value(store, row.seq)
            return name, as_text(look_up(value, ["name" if each.options.watches_files else "title"])) or key
        # Without --once-per, the key is only the item's position.
        return (name, key) if each.options.once_per else (name, None, key)
    if row.group_id and groups.is_named_group(row.group_id) and not name:
        return groups.group_name(row.group_id), key, *[None] * row.recurring
    return name or row.id[:_ID_CHARS], None
