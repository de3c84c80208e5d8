"""Imported tasks arrive paused, so that nothing fires in two places. A later import with --activate resumes them."""

from ...store import atomic_agent
from ...store.rows import Row
from ..requests import actions, rights
from ..state import State
from ..writer import Writer

ORIGIN = "import"


def paused_by_import(state: State, rows: list[Row]) -> set[int]:
    """A task that has run here and is paused was paused by its owner, and not by an earlier import."""
    return atomic_agent.never_run(state.store, [row.seq for row in rows if row.status == "paused"])


def resume(state: State, writer: Writer, seqs: set[int]) -> None:
    owner = rights.owner("cli")
    writer.change(list(seqs), lambda row: actions.resume(state, owner, row, writer) if row.status == "paused" else row)
