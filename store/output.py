"""What each run's commands printed: its start and its end, within a bound on the size of all."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ..common import limits
from ..common.records import Step
from .database import Store


class StoredOutput(NamedTuple):
    """`start` is how many characters the run had printed before it."""

    start: int
    source: str
    text: str


def add(store: Store, task: int, run: int, pieces: Sequence[tuple[int, str, str]]) -> None:
    step = store.value("SELECT coalesce(max(seq), 0) FROM steps WHERE task = ? AND run = ?", [task, run])
    start, _, text = pieces[-1]
    middle = limits.output_middle(start + len(text))
    store.all(
        "DELETE FROM output WHERE task = ? AND run = ? AND start >= ? AND start < ?",
        [task, run, middle.start, middle.stop],
    )
    store.each(
        "INSERT INTO output (task, run, step, start, source, text) VALUES (?, ?, ?, ?, ?, ?)",
        [(task, run, step, *piece) for piece in pieces],
    )
    while store.value("SELECT bytes FROM output_size") > limits.OUTPUT_KEPT_BYTES:
        if not store.all("DELETE FROM output WHERE seq = (SELECT min(seq) FROM output) RETURNING seq"):
            break


def forget(store: Store, task: int, run: int) -> None:
    store.all("DELETE FROM output WHERE task = ? AND run = ?", [task, run])


def with_steps(
    store: Store, task: int, run: int, after_step: int, offset: int
) -> list[tuple[int, Step] | StoredOutput]:
    """A run's steps after one, each with its number, and its output from an offset, in the order of their arrival."""
    rows = store.all(
        """SELECT seq, -1, NULL, body FROM steps WHERE task = ?1 AND run = ?2 AND seq > ?3 UNION ALL
        SELECT step, start, source, text FROM output WHERE task = ?1 AND run = ?2 AND start >= ?4 ORDER BY 1, 2""",
        [task, run, after_step, offset],
    )
    return [
        StoredOutput(start, source, text) if source else (step, msgspec.json.decode(text, type=Step))
        for step, start, source, text in rows
    ]


def shows_reply(store: Store, task: int, run: int) -> bool:
    """Whether the run's steps or output have what its agent said."""
    query = """SELECT EXISTS (SELECT 1 FROM steps WHERE task = ?1 AND run = ?2)
        OR EXISTS (SELECT 1 FROM output WHERE task = ?1 AND run = ?2 AND source = 'command')"""
    return bool(store.value(query, [task, run]))
