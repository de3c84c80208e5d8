"""`--again`: rerun a group's members whose results are from another message, agent, schema, context or attachment."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import file_digest
from pathlib import Path

from msgspec.structs import replace

from ...common.errors import BadInput
from ...common.records import ENDED, Drain, Status
from ...common.templates import Spans, Template, as_text
from ...common.text import clean
from ...store import groups, item_keys, sessions, tasks, trials
from ...store.database import Store
from ...store.rows import Row
from ..groups import items
from ..lifecycle import placeholders, transitions
from ..settings import config
from ..state import State
from ..writer import Writer, writing
from . import actions, loading, lookup, rights
from .rights import Caller

_REDONE: tuple[Status, ...] = ("completed", "failed", "blocked")


def message_for(store: Store, row: Row, template: str) -> tuple[str, Spans]:
    """The message that a row or an item gets from this template."""
    if row.item_of:
        parsed = Template(template, "item")
        found = placeholders.of_item(parsed.names, groups.item_value(store, row.seq))
        return parsed.fill([clean(as_text(found[name])) for name in parsed.names])
    if cells := groups.cells(store, row.seq):
        loading.require_placeholder(Template(template), row.options)
    return loading.fill(Template(template), cells or {})


def redo(state: State, caller: Caller, name: str | None) -> list[int]:
    """Make the outdated members pending, and return their seqs. Each keeps its result until it has a new one."""
    if name is None:
        raise BadInput("again redoes the rows of a group. Name one.", "again")
    store, redone = state.store, list[int]()
    each = lookup.each_task(state, name)
    if each and each.status in ("paused", "cancelled"):
        raise BadInput(f"{each.id} is {each.status}, so its items cannot run again.")
    # Once the members are pending, a running `serve` starts them, even if this command is then refused.
    group_id = lookup.group(state, name)
    config.require_agreement(state.directory, state.settings, lambda: groups.first_of_each_agent(store, group_id))
    for part in groups.in_parts(store, groups.members(store, group_id, _REDONE)):
        # A watch makes a new item for a changed file, so its old items are not redone for that.
        refiled = set() if each and each.options.watch else _with_changed_files(store, part)
        with writing(store, state.clock) as writer:
            outdated = [
                row for row in _with_results(writer, part, each) if row.seq in refiled or _was_edited(store, row)
            ]
            item_keys.reopen(store, [row.seq for row in outdated], writer.now)
            for row in outdated:
                rights.require_may_run(caller, state.settings, row, "run")
                writer.save(transitions.redo(row, writer.now))
                writer.chains.resume(row.seq)
        redone += [row.seq for row in outdated]
        state.wake_leaders()
        store.make_way()
    if each and redone and not each.recurring:
        actions.apply(state, caller, [each.seq], _gather_again)
    return redone


def in_words(count: int) -> str:
    outdated = "from another message, agent, schema, context or attachment"
    return f"Redoing {count:,} result{'s' * (count != 1)} {outdated}." if count else f"No result is {outdated}."


def tally(store: Store, redone: Sequence[int]) -> Drain:
    """Count how the redone items ended. The drain counts nothing for the items of a recurring --each."""
    statuses = (row.status for part in groups.in_parts(store, redone) for row in tasks.get_many(store, part))
    ended = Counter[str](status for status in statuses if status in ENDED)
    return Drain(drained=ended.total(), **ended)


def _with_results(writer: Writer, seqs: Sequence[int], each: Row | None) -> list[Row]:
    store = writer.store
    rows = [row for row in tasks.get_many(store, seqs) if row.status in _REDONE and row.result is not None]
    if not each:
        return [row for row in rows if not row.recurring]
    there = set(item_keys.without_replaced(store, each, [row.seq for row in rows]))
    rows = [row for row in rows if row.seq in there]
    # An edit changes only the --each task. Its items are brought up to date here.
    drafts = [items.drafts(store, each, {"": groups.item_value(store, row.seq)})[0] for row in rows]
    return list(items.edited(writer, rows, drafts))


def _was_edited(store: Store, row: Row) -> bool:
    if not (made := trials.made_with(store, row)):
        return False
    agent, message, options = made
    now, then = row.options, options or row.options  # Format 2 kept no earlier options.
    same = row.agent, row.message, now.schema, now.context, now.attach
    return same != (agent, message, then.schema, then.context, then.attach)


def _with_changed_files(store: Store, seqs: Sequence[int]) -> set[int]:
    """The members whose attachments have changed since their result. An unreadable file counts as unchanged."""
    changed, digest_of = set(), cache(_digest)
    for row in tasks.get_many(store, seqs):
        past = trials.past_runs(store, row.seq, 1, completed_first=True) if row.options.attach else ()
        if not (past and past[0].turn):
            continue
        values, first = placeholders.values(store, row), sessions.steps_of_turn(store, past[0].turn)[0]
        for path, attached in zip(row.options.attach or (), first.attachments, strict=False):
            if values and (template := Template(path, *values)).names:
                path = template.fill([values.get(name, "") for name in template.names])[0]
            if digest_of(row.options.workdir or "/", path) not in (None, attached.digest):
                changed.add(row.seq)
    return changed


def _digest(workdir: str, path: str) -> str | None:
    with suppress(OSError, ValueError, RuntimeError):
        if (whole := Path(workdir, Path(path).expanduser())).is_file():
            with whole.open("rb") as file:
                return file_digest(file, "sha256").hexdigest()
    return None


def _gather_again(_state: State, _caller: Caller, each: Row, writer: Writer) -> Row:
    """Have the --each task gather its items' replies again. It keeps its slot, and so keeps those items."""
    writer.chains.resume(each.seq)
    return replace(transitions.resume(each, writer.now), turn=None) if each.status in _REDONE else each
