"""What was said: each turn's steps, what its commands printed, and each session's memory of its turns."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ..common import limits
from ..common.records import Step
from ..common.text import cut
from .database import Store, as_json
from .rows import Row

_read_step = msgspec.json.Decoder(Step).decode
_PAGE = 32
_LAST_STEP = "SELECT max(seq) FROM steps WHERE turn = ?1"


def add_steps(store: Store, task: int, run: int, turn: str, steps: Sequence[Step]) -> None:
    store.each(
        "INSERT INTO steps (task, run, turn, body) VALUES (?, ?, ?, ?)",
        [(task, run, turn, as_json(step)) for step in steps],
    )


def steps_of_turn(store: Store, turn: str) -> tuple[Step, ...]:
    return tuple(map(_read_step, store.column("SELECT body FROM steps WHERE turn = ? ORDER BY seq", [turn])))


def last_step(store: Store, turn: str | None) -> int | None:
    seq: int | None = store.value(_LAST_STEP, [turn])
    return seq


def next_answer(store: Store, turn: str | None) -> str | None:
    """What the leader answered to the tool call that comes after a turn's last step, if it has made that call."""
    answer: str | None = store.value(f"SELECT answer FROM steps WHERE seq = ({_LAST_STEP})", [turn])
    return answer


def note_next_answer(store: Store, turn: str | None, answer: str | None) -> None:
    store.all(f"UPDATE steps SET answer = ?2 WHERE seq = ({_LAST_STEP})", [turn, answer])


def steps_of_run(store: Store, task: int, run_id: str) -> list[Step]:
    bodies = store.column(
        "SELECT body FROM steps WHERE task = ?1 AND run = (SELECT seq FROM runs WHERE task = ?1 AND id = ?2)"
        " ORDER BY seq",
        [task, run_id],
    )
    return [_read_step(body) for body in bodies]


def add_turns(store: Store, turns: Sequence[tuple[int, str | None, str, str]]) -> None:
    """Each is a session, the turn that holds its steps if it had any, the message and the reply."""
    store.each(
        "INSERT INTO transcripts (session, turn, message, reply) VALUES (?, ?, ?, ?)",
        [(session, turn, message, cut(reply, limits.TOOL_OUTPUT_CHARS)) for session, turn, message, reply in turns],
    )


def history(store: Store, session: int, chars: int) -> tuple[tuple[Step, ...], ...]:
    """The latest whole turns that fit in `chars`, oldest first. The very latest is given even if it does not fit."""
    turns: list[tuple[Step, ...]] = []
    before = 2**62
    while chars > 0:
        page = store.all(
            "SELECT seq, turn, message, reply FROM transcripts WHERE session = ? AND seq < ?"
            f" ORDER BY seq DESC LIMIT {_PAGE}",
            [session, before],
        )
        for _, turn, message, reply in page:
            steps = remembered(store, turn, message, reply)
            chars -= sum(map(_size, steps))
            if chars < 0 and turns:
                break
            turns.append(steps)
        if len(page) < _PAGE:
            break
        before = page[-1][0]
    return tuple(reversed(turns))


def remembered(store: Store, turn: str | None, message: str, reply: str) -> tuple[Step, ...]:
    """A finished turn's steps, or else its message and reply. A damaged one must not stop its session's later turns."""
    with suppress(msgspec.DecodeError):
        if turn and (steps := steps_of_turn(store, turn)):
            return steps
    return Step("user", message), Step("assistant", reply)


def _size(step: Step) -> int:
    # A message has a cost of its own, or a thousand one-word turns would count for nothing.
    return 16 + len(step.content) + sum(len(call.arguments) for call in step.tool_calls)


def trim(store: Store, sessions: Sequence[int]) -> None:
    store.each(
        """DELETE FROM transcripts WHERE session = ?1 AND seq <= (
            SELECT seq FROM transcripts WHERE session = ?1 ORDER BY seq DESC LIMIT 1 OFFSET ?2)""",
        [(session, limits.TURNS_KEPT) for session in sessions],
    )


def last_snapshot(store: Store, row: Row) -> str | None:
    text: str | None = store.value("SELECT text FROM snapshots WHERE task = ? AND digest = ?", [row.seq, row.digest])
    return text


def add_snapshot(store: Store, row: Row, digest: str, text: str) -> None:
    """A task keeps two: that of its last success, and this one, since its slot may yet fail."""
    store.all("DELETE FROM snapshots WHERE task = ? AND digest IS NOT ?", [row.seq, row.digest])
    store.all("INSERT OR IGNORE INTO snapshots (task, digest, text) VALUES (?, ?, ?)", [row.seq, digest, text])


class StoredOutput(NamedTuple):
    """`start` is how many characters the run had printed before it."""

    start: int
    source: str
    text: str


def add_output(store: Store, task: int, run: int, pieces: Sequence[tuple[int, str, str]]) -> None:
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


def forget_output(store: Store, task: int, run: int) -> None:
    store.all("DELETE FROM output WHERE task = ? AND run = ?", [task, run])


def steps_and_output(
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
