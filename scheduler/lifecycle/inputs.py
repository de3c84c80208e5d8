"""What a follower is handed: its parents' replies or errors, whole and unaltered, or not at all."""

from contextlib import suppress

import msgspec

from ...common import limits
from ...common.records import ASK_RUN
from ...common.templates import as_text
from ...common.text import CUT_MARK
from ...store import chains, groups, threads
from ...store.database import Store
from ...store.rows import Row
from ...store.runs import Branch
from ...workers.protocol import Input
from ...workers.secrets import KEEP_OUT

_OVERHEAD_BYTES = 64


class UnusableInput(Exception):
    """The slot cannot run on what it was handed. The message is for the owner."""


def of(store: Store, row: Row) -> tuple[Input, ...]:
    if row.item_of:
        return (Input(None, as_text(groups.item_value(store, row.seq))),)
    if not (after := row.options.after):
        return ()
    if (size := chains.said_bytes(store, after, row.slot, _OVERHEAD_BYTES)) > limits.INPUT_BYTES:
        raise UnusableInput(
            f"The tasks before it hand on {size:,} bytes, and the limit is {limits.INPUT_BYTES:,}. "
            "Have them write to files, and reply with the paths."
        )
    said = chains.said(store, after, row.slot)
    revisions = revised(store, row)
    for each in said:
        if not each.failed and each.id in revisions and (text := revisions[each.id].text):
            each.text, each.gathered, each.redacted = text, False, revisions[each.id].redacted
        whose = f"an item of {each.label}" if each.gathered else each.label
        if each.redacted:
            raise UnusableInput(
                f"A secret was redacted from the reply of {whose}, so it cannot be handed on. {KEEP_OUT}"
            )
        if not each.failed and any(map(_was_cut, _replies(each))):
            raise UnusableInput(
                f"The reply of {whose} was cut at {limits.REPLY_CHARS:,} characters, so it cannot be handed on. "
                "Have that task write to a file, and reply with the path."
            )
    return tuple(Input(each.label, each.text, bool(each.failed)) for each in said)


def branches(store: Store, row: Row) -> list[Branch]:
    """Those that its parents' latest slots left."""
    found = {branch.name: branch for parent in row.options.after or () for branch in chains.branches(store, parent)}
    found |= {each.branch.name: each.branch for each in revised(store, row).values() if each.branch}
    return list(found.values())


def revised(store: Store, row: Row) -> dict[str, threads.Revised]:
    """By the parent's id. A follower with --ask run takes a parent's work as the owner's replies have revised it."""
    if ASK_RUN not in (row.options.ask or ()):
        return {}
    parents = chains.parents(store, row.options.after or ())
    return {parent.id: threads.revised(store, parent.seq) for parent in parents.values()}


def _replies(said: chains.Said) -> list[str]:
    if said.gathered:
        # A task that has lost --each keeps its last items, but has a reply of its own.
        with suppress(msgspec.DecodeError):
            return [reply or "" for reply in msgspec.json.decode(said.text, type=list[str | None])]
    return [said.text]


def _was_cut(reply: str) -> bool:
    """Redaction may have shortened it since."""
    return reply.endswith(CUT_MARK) and len(reply) > limits.REPLY_CHARS // 2
