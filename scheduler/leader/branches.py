"""Tell a turn with a checkout which branch it continues, and what a new one is named for."""

from ...common.templates import as_text, look_up
from ...store import branches, groups, tasks, threads
from ...store.database import Store
from ...store.rows import Row
from ...store.runs import Branch
from ...workers.protocol import Go
from ..lifecycle import inputs
from ..lifecycle.branches import earlier, plan_of
from .unit_of_work import UnitOfWork

_NAMES_REMEMBERED = 200
_ID_CHARS = 10


def plan(store: Store, row: Row, go: Go) -> None:
    each = tasks.get(store, row.item_of) if row.item_of else None
    go.item_of = each.id if each else None
    go.key = tasks.key_of(store, row.seq) if each and each.options.keeps_keys else None
    go.branch_words = _name_parts(store, _thread_start(store, row))
    go.used_branches = tuple(left.branch for left in threads.branches(store, row.seq, _NAMES_REMEMBERED))
    go.branch = threads.branch(store, row.seq)
    if row.payer and (stored := plan_of(store, row.seq)):
        go.landing = stored.landing
    if continued := _continued(store, row):
        go.branch, go.parent_commit = continued.name, continued.commit
    go.earlier = earlier(store, row, go.branch)
    go.used_branches += tuple(each.name for each in go.earlier)


def must_wait_for_sibling(work: UnitOfWork, row: Row) -> bool:
    """An approval covers one commit, so its follower never runs beside another that commits to the same branch."""
    store, options = work.store, row.options
    if not (options.asks_to_start or options.worktree):
        return False
    # The runs that this tick has opened are not stored yet.
    running = [*branches.running_followers(store), *(active.row for active in work.events.started)]
    return any(_commits_under(store, other, row) or _commits_under(store, row, other) for other in running)


def _commits_under(store: Store, author: Row, approved: Row) -> bool:
    """Whether `author` continues a branch that was shown in the other task's approval."""
    continued = approved.options.asks_to_start and _continued(store, author)
    return bool(continued and continued.name in [branch.name for branch in inputs.branches(store, approved)])


def _continued(store: Store, row: Row) -> Branch | None:
    """A --worktree follower with no --base continues its parents' branch, if they left exactly one."""
    if not (row.options.worktree and row.options.after and "base" in tasks.defaulted(store, row.seq)):
        return None
    left = inputs.branches(store, row)
    return left[0] if len(left) == 1 else None


def _thread_start(store: Store, row: Row) -> Row:
    """The first task of the row's thread that has not been pruned."""
    for seq in threads.members(store, row.seq):
        for found in tasks.get_many(store, [seq]):
            return found
    return row


def _name_parts(store: Store, row: Row) -> tuple[str | None, ...]:
    """The words that a new branch is named for. None stands for the slot's day."""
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
