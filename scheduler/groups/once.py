"""The slots of an --each that does each key once: one with --once-per, or a watch.

A slot makes items for the new keys, and gathers the items that have ended. An item that has to wait stays open, and a
later slot gathers it.
"""

import math
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.records import Wait
from ...common.templates import Template, as_key, as_text, look_up
from ...store import groups, item_keys, pruning, queue, run_requests, tasks
from ...store.database import Store, as_json
from ...store.rows import Row
from ...store.tasks import Source
from ...workers.protocol import Failure, Listing
from ..lifecycle import inputs, placeholders, policies, transitions, waits
from ..lifecycle.inputs import UnusableInput
from ..lifecycle.policies import Effects
from ..schedules.schedules import next_slot
from . import items

COMEBACKS = 3
NOTHING_NEW = "Nothing is new."
STILL_WAITING = "Its items are waiting, and a later slot will have their replies."


def fan_out(writer: Effects, row: Row, listing: Listing | None) -> bool:
    """Like `items.fan_out`. The keys come from a watch's `listing`, or else from the parent's reply."""
    store, now = writer.store, writer.now
    try:
        if listing or not groups.has_items(store, row):
            added = _take_in(writer, row, listing or _from_parent(store, row))
            if listing and listing.problem and not added and not item_keys.any_ended(store, row.seq):
                raise UnusableInput(listing.problem)
    except UnusableInput as error:
        writer.fail_unstarted(row, "failed", Failure("tool", str(error)))
        return False
    run_requests.pass_on(store, [(row, seq) for seq in item_keys.ungathered(store, row.seq)], now)
    writer.save(_waiting(replace(row, digest=listing and listing.digest), Wait("task", row.id), now))
    return True


def _from_parent(store: Store, row: Row) -> Listing:
    values = items.split(inputs.of(store, row)[0].text, most=math.inf)
    template = Template(row.options.once_per or "", "item")
    items.require_fields([*template.names, *items.placeholders_of(row)], values)
    entries: dict[str, str] = {}
    for value in values:
        found = placeholders.of_item(template.names, value)
        parts = [as_text(found[name]) for name in template.names]
        # An item that lacks the key's fields is keyed by its whole value, so that such items stay distinct.
        entries.setdefault(as_key(template.fill(parts)[0] if any(parts) else as_text(value)), as_json(value))
    return Listing(len(entries), entries)


def _take_in(writer: Effects, row: Row, listing: Listing) -> bool:
    """Make items for the new keys, and requeue failed or stopped items. False if there was nothing to do."""
    store = writer.store
    if listing.size:
        item_keys.note_listed(store, row.seq, listing.entries, listing.gone, writer.now)
        item_keys.forget_unlisted(store, row, writer.now)
    moved = []
    if row.options.watches_files:  # A file may have been renamed or changed since its item was made.
        moved = item_keys.update_values(store, row, listing.entries)
        item_keys.follow_changes(store, row)
    owed = [*item_keys.undone(store, row, COMEBACKS), *item_keys.stopped(store, row.seq)]
    _update(writer, row, moved, owed)
    new = item_keys.new(store, row.seq, limits.ITEMS - len(item_keys.live(store, row.seq)))
    if drafts := items.drafts(store, row, {key: msgspec.json.decode(value) for key, value in new.items()}):
        keys, drafts = list(new)[: len(drafts)], [replace(draft, folder=listing.folder) for draft in drafts]
        # A key that was forgotten may still have its old item.
        if old := item_keys.members_with(store, row, keys) + item_keys.beyond_kept(store, row.seq):
            groups.retire(store, row, old)
            pruning.remove_retired_items(store, row.seq)
        item_keys.take(store, row.seq, keys)
        last = tasks.last_seq(store)
        writer.insert(Source(row.slot, "item", row.trigger, groups.of_items(row), item_of=row.seq), drafts)
        if item_keys.listed_slot(store, row.seq) is not None:
            item_keys.cap(store, row.seq, after=last)
    item_keys.set_listed_slot(store, row.seq, row.slot)
    return bool(drafts or owed)


def watched_file(store: Store, each: Row, item: Row) -> str | None:
    """The path of an item's file, if the item is known by that file's content."""
    if each.options.once_per or not each.options.watches_files:
        return None
    return as_text(look_up(groups.item_value(store, item.seq), ["path"]))


def restart(writer: Effects, row: Row) -> None:
    """After a resume or an edit, update the live items and requeue the undone ones, even those that were given up."""
    undone = item_keys.undone(writer.store, row, math.inf)
    _update(writer, row, item_keys.live(writer.store, row.seq), [*undone, *item_keys.stopped(writer.store, row.seq)])


def _update(writer: Effects, row: Row, changed: Sequence[int], owed: Sequence[int]) -> None:
    """Give these items the task's present definition, and queue those that are `owed`."""
    store, now, going_on = writer.store, writer.now, set(owed)
    for part in tasks.parts(sorted({*changed, *owed})):
        rows = tasks.get_many(store, part)
        drafts = [items.drafts(store, row, {"": groups.item_value(store, item.seq)})[0] for item in rows]
        item_keys.reopen(store, [item.seq for item in rows if item.completed_at and item.seq in going_on], now)
        for item in items.edited(writer, rows, drafts):
            capped = item.capped or item.completed_at is not None
            writer.save(replace(items.going_on(item, now), capped=capped) if item.seq in going_on else item)


def await_items(writer: Effects, row: Row) -> None:
    """Wait for the items that can make progress, or gather the slot.

    Items that wait for the owner never hold a slot open. Items of a held agent do so only until the next slot is due.
    """
    store, now = writer.store, writer.now
    live, deadline = tasks.get_many(store, item_keys.newest_of_each_wait(store, row.seq)), None
    if row.recurring and not row.last_slot:
        schedule = policies.repeating(tasks.get(store, row.chain_root) if row.chain_root else row)
        deadline = next_slot(*schedule, max(row.slot, now))
        live = [item for item in live if item.wait_kind not in ("task", *waits.ENDED_BY_OWNER)]
        if live and next_slot(*schedule, row.slot) <= now:
            holds = queue.holds(store)
            live = [item for item in live if not waits.blocker(item, holds)]
    if live:
        writer.save(_waiting(row, Wait("task", live[-1].id, deadline), now))
        return
    # If the wait ended because the next slot is due, that slot must not count as an overlap.
    busy_until = min(now, (row.wait_until or now + 1) - 1)
    if not item_keys.any_ended(store, row.seq):
        cause = STILL_WAITING if item_keys.live(store, row.seq) else NOTHING_NEW
        writer.conclude(row, policies.skip(row, cause, busy_until))
        return
    used, run = groups.items_used(store, row.seq), writer.number_run()
    item_keys.gather(store, row.seq, run)
    items.gather(writer, row, run, used, busy_until)


def _waiting(row: Row, until: Wait, now: int) -> Row:
    """Make the task wait. A paused watch that was run by hand keeps its place, so that it finishes that slot."""
    if row.status == "pending":
        return transitions.wait(row, until)
    return transitions.suspend(transitions.wake(row, now), until)
