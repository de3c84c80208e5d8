"""What a follower is handed: its parents' replies or errors, whole and unaltered, or not at all."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.templates import as_text, look_up
from ...common.text import CUT_MARK
from ...store import chains, groups, tasks, threads
from ...store.database import Store, as_json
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
    _require_size(chains.said_bytes(store, after, row.slot, _OVERHEAD_BYTES))
    said = chains.said(store, after, row.slot)
    if row.options.on == "any":
        said = [part for each in said for part in _with_items(store, each, row.slot)]
        _require_size(sum(len(each.text.encode()) for each in said))
    revisions = revised(store, row)
    for each in said:
        if not each.failed and (revision := revisions.get(each.id)) and revision.text:
            if each.gathered and revision.by_branch:
                _revise_items(store, each, revision)
            else:
                each.text, each.gathered, each.redacted = revision.text, False, revision.redacted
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


def _revise_items(store: Store, said: chains.Said, revision: threads.Revised) -> None:
    """A reply to an item's branch replaces only that item's entry in the array of an --each."""
    items = groups.replies_and_branches(store, tasks.seq_of(store, said.id) or 0)
    entries = [revision.by_branch.get(branch or "", (reply, False)) for reply, branch in items]
    # The array that comes before a list of errors has no nulls.
    keeps_nulls = len(_replies(said)) == len(entries)
    said.text = as_json([reply for reply, _ in entries if keeps_nulls or reply is not None])
    said.redacted |= any(redacted for _, redacted in entries)


def _require_size(size: int) -> None:
    if size > limits.INPUT_BYTES:
        raise UnusableInput(
            f"The tasks before it hand on {size:,} bytes, and the limit is {limits.INPUT_BYTES:,}. "
            "Have them write to files, and reply with the paths."
        )


def _with_items(store: Store, said: chains.Said, slot: int) -> list[chains.Said]:
    """For an --each with failed items, hand on the replies of the other items, followed by every error."""
    each = tasks.find(store, said.id) if said.failed and said.gathered else None
    if not (each and groups.failed_by_items(store, each, slot)):
        return [said]
    _require_size(groups.reply_bytes(store, each.seq))
    good = [reply for reply in groups.replies(store, each.seq) if reply is not None]
    replies = replace(said, failed=False, text=as_json(good), redacted=groups.any_item_redacted(store, each.seq))
    errors = [about_item(store, each, item) for item in groups.failed_items(store, each.seq)[1:]]
    return [replies] * bool(good) + [replace(said, text="\n".join([said.text, *errors]))]


def about_item(store: Store, each: Row, item: groups.FailedMember) -> str:
    """Name a failed item and its error. A file is named by its file name, since its key is only a hash."""
    value = each.options.watches_files and groups.item_value(store, tasks.seq_of(store, item.id) or 0)
    return f"Item {as_text(look_up(value, ['name'])) or item.key} ({item.id}): {item.error or 'It was cancelled.'}"


def branches(store: Store, row: Row) -> list[Branch]:
    """The branches that the latest slots of the task's parents left."""
    found = {branch.name: branch for parent in row.options.after or () for branch in chains.branches(store, parent)}
    found |= {each.branch.name: each.branch for each in revised(store, row).values() if each.branch}
    return list(found.values())


def revised(store: Store, row: Row) -> dict[str, threads.Revised]:
    """Each parent's work as the owner's replies have revised it, by the parent's id.

    Only for a follower with --ask run.
    """
    if not row.options.asks_to_start:
        return {}
    parents = chains.parents(store, row.options.after or ())
    return {parent.id: threads.revised(store, parent.seq) for parent in parents.values()}


def _replies(said: chains.Said) -> list[str]:
    if said.gathered:
        # A task whose --each was edited away keeps its last items, but its reply is plain text.
        with suppress(msgspec.DecodeError):
            return [reply or "" for reply in msgspec.json.decode(said.text, type=list[str | None])]
    return [said.text]


def _was_cut(reply: str) -> bool:
    """Whether a reply was cut at the length limit. Redaction may have shortened it since."""
    return reply.endswith(CUT_MARK) and len(reply) > limits.REPLY_CHARS // 2
