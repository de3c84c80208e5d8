"""Sessions, and what was said in them: each turn's steps, what its commands printed, and the memory of turns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from peewee import SQL

from ..common import limits
from ..common.records import KEPT, Session, Step
from ..common.text import cut
from . import database
from .database import Store, as_json
from .models import Sessions, Transcripts
from .queue import FOREVER
from .rows import Row

_read_step = msgspec.json.Decoder(Step).decode
_PAGE = 32
_KEPT = f"FROM transcripts WHERE session = ?1 AND kept ORDER BY seq DESC LIMIT {limits.REPLIES_KEPT}"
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
    """The stored answer to the `tasks.*` call that follows a turn's last step, if that call has been made."""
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


def add_turns(store: Store, turns: Sequence[tuple[int, str | None, str, str, bool]]) -> None:
    """Each entry has a session, the id of any stored steps, the message, the reply and whether it is a `task reply`."""
    store.each(
        "INSERT INTO transcripts (session, turn, message, reply, kept) VALUES (?, ?, ?, ?, ?)",
        [(*start, cut(reply, limits.TOOL_OUTPUT_CHARS), kept) for *start, reply, kept in turns],
    )


def history(
    store: Store, session: int, chars: int, *, keep: bool = False, before: int = FOREVER
) -> tuple[tuple[Step, ...], ...]:
    """The latest whole turns that fit in `chars`, oldest first. The very latest is given even if it does not fit.

    With `keep`, the owner's replies are given however old they are, and their first steps are marked as `KEPT`.
    """
    turns: dict[int, tuple[Step, ...]] = {}
    query = f"SELECT * FROM (SELECT seq, message, reply {_KEPT}) WHERE seq < ?2"
    kept = store.all(query, [session, before]) if keep and chars else []
    while chars > 0:
        page = store.all(
            "SELECT seq, turn, message, reply FROM transcripts WHERE session = ? AND seq < ?"
            f" ORDER BY seq DESC LIMIT {_PAGE}",
            [session, before],
        )
        for seq, turn, message, reply in page:
            steps = remembered_steps(store, turn, message, reply)
            chars -= sum(map(_size, steps))
            if chars < 0 and turns:
                break
            turns[seq] = steps
        if len(page) < _PAGE:
            break
        before = page[-1][0]
    for seq, message, reply in kept:
        first, *rest = turns.get(seq) or (Step("user", message), Step("assistant", reply))
        turns[seq] = replace(first, extra=KEPT), *rest
    return tuple(turns[seq] for seq in sorted(turns))


def history_before(store: Store, row: Row, chars: int, run: int) -> tuple[tuple[Step, ...], ...]:
    """The `history` that this run was given.

    Remembered turns do not name their runs, so the first turn since that run is found by its reply.
    """
    session = row.session
    since = """FROM tasks t CROSS JOIN runs r ON r.task = t.seq
        WHERE t.session = ?1 AND r.seq >= ?2 AND +outcome = 'completed'"""
    if not (first := store.all(f"SELECT reply {since} ORDER BY r.seq LIMIT 1", [session, run])):
        return history(store, session, chars, keep=row.recurring)
    ((reply,),) = first
    before = store.value(
        f"""SELECT seq FROM transcripts WHERE session = ?1 AND reply = ?4 ORDER BY seq DESC
        LIMIT 1 OFFSET (SELECT count(*) - 1 {since} AND reply IS ?3)""",
        [session, run, reply, cut(reply or "", limits.TOOL_OUTPUT_CHARS)],
    )
    return history(store, session, chars, keep=row.recurring, before=before or 0)


def remembered_steps(store: Store, turn: str | None, message: str, reply: str) -> tuple[Step, ...]:
    """A finished turn's steps, or its message and reply if the steps are missing or damaged."""
    with suppress(msgspec.DecodeError):
        if turn and (steps := steps_of_turn(store, turn)):
            return steps
    return Step("user", message), Step("assistant", reply)


def _size(step: Step) -> int:
    # Each message has a fixed overhead, or a thousand one-word turns would count for almost nothing.
    return 16 + len(step.content) + sum(len(call.arguments) for call in step.tool_calls)


def trim_turns(store: Store, sessions: Sequence[int]) -> None:
    store.each(
        f"""DELETE FROM transcripts WHERE session = ?1 AND seq <= (
            SELECT seq FROM transcripts WHERE session = ?1 ORDER BY seq DESC LIMIT 1 OFFSET ?2)
        AND (NOT kept OR seq NOT IN (SELECT seq {_KEPT}))""",
        [(session, limits.TURNS_KEPT) for session in sessions],
    )


def last_snapshot(store: Store, row: Row) -> str | None:
    text: str | None = store.value("SELECT text FROM snapshots WHERE task = ? AND digest = ?", [row.seq, row.digest])
    return text


def add_snapshot(store: Store, row: Row, digest: str, text: str) -> None:
    """Store the output of --if-changed.

    The snapshot of the last success is kept too, since this slot may still fail.
    """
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
    """A run's numbered steps after `after_step`, and its output from `offset`, in the order in which they arrived."""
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


_VISIBLE = "created_at IS NOT NULL AND NOT deleted"
_OF_ITEM = "(SELECT item_of FROM tasks WHERE session = s.seq LIMIT 1)"
_SELECT = """SELECT id, created_at, (SELECT count(*) FROM transcripts WHERE session = s.seq),
    (SELECT count(*) FROM tasks WHERE session = s.seq AND +status IN ('pending', 'paused')) FROM sessions s"""


def ensure(store: Store, wanted: Mapping[str, set[str]], now: int) -> dict[str, int]:
    """Make or revive the named sessions, and note the rights that their new tasks have."""
    seqs: dict[str, int] = {}
    updates = []
    for seq, name, noted, visible in store.all(
        f"SELECT seq, id, rights, {_VISIBLE} FROM sessions WHERE id IN (SELECT value FROM json_each(?))",
        [as_json(list(wanted))],
    ):
        seqs[name] = seq
        rights = set(noted.split("\n"))
        if not visible or not wanted[name] <= rights:
            updates.append((now, "\n".join(rights | wanted[name]), seq))
    store.each(
        "UPDATE sessions SET created_at = coalesce(created_at, ?), deleted = 0, rights = ? WHERE seq = ?", updates
    )
    new = {name: "\n".join(rights) for name, rights in wanted.items() if name not in seqs}
    return seqs | add(store, new, now)


def add(store: Store, rights: Mapping[str, str], created_at: int | None) -> dict[str, int]:
    """Without `created_at`, users do not see a session until its first run."""
    seqs = {name: seq for seq, name in enumerate(rights, store.value("SELECT coalesce(max(seq), 0) + 1 FROM sessions"))}
    store.each(
        "INSERT OR FAIL INTO sessions (seq, id, created_at, rights) VALUES (?, ?, ?, ?)",
        [(seq, name, created_at, rights[name]) for name, seq in seqs.items()],
    )
    return seqs


def note_rights(store: Store, seq: int, rights: str) -> None:
    query = "UPDATE sessions SET rights = rights || char(10) || ?2 WHERE seq = ?1 AND NOT instr(rights, ?2)"
    store.all(query, [seq, rights])


def rights_in(store: Store, session_id: str) -> list[str]:
    noted = store.value("SELECT rights FROM sessions WHERE id = ?", [session_id])
    return noted.split("\n") if noted else []


def seq_of(store: Store, session_id: str) -> int | None:
    seq: int | None = store.value("SELECT seq FROM sessions WHERE id = ?", [session_id])
    return seq


def id_of(store: Store, seq: int) -> str:
    return str(store.value("SELECT id FROM sessions WHERE seq = ?", [seq]))


def id_of_task(store: Store, task: int) -> str:
    return str(store.value("SELECT id FROM sessions WHERE seq = (SELECT session FROM tasks WHERE seq = ?)", [task]))


def revive(store: Store, seq: int) -> None:
    store.all(Sessions.update(deleted=0).where(Sessions.seq == seq, Sessions.deleted))


def delete(store: Store, seq: int) -> None:
    """Mark the session as deleted, and drop its memory. The row stays, since tasks refer to it."""
    store.all(Sessions.update(deleted=1).where(Sessions.seq == seq))
    store.all(Transcripts.delete().where(Transcripts.session == seq))


def find(store: Store, ref: str) -> list[tuple[int, str]]:
    """The session with this id, or else a few whose ids start with it."""
    visible = Sessions.select(Sessions.seq, Sessions.id).where(SQL(_VISIBLE))
    found = store.all(visible.where(Sessions.id == ref))
    if found or not ref:
        return found
    return store.all(visible.where(Sessions.id > ref, Sessions.id < f"{ref}\U0010ffff").limit(6))


def get(store: Store, seq: int) -> Session:
    return Session(*store.all(f"{_SELECT} WHERE seq = ?", [seq])[0])


def turns(store: Store, seq: int) -> Iterator[tuple[Step, ...]]:
    """Every turn that the session remembers, oldest first, read lazily."""
    remembered = Transcripts.select(Transcripts.seq).where(Transcripts.session == seq).order_by(Transcripts.seq)
    texts = remembered.select(Transcripts.turn, Transcripts.message, Transcripts.reply)
    for part in database.by_size(store, "transcripts", database.size_of("message", "reply"), store.column(remembered)):
        for turn, message, reply in store.all(texts.where(Transcripts.seq.between(part[0], part[-1]))):
            yield remembered_steps(store, turn, message, reply)


def latest(store: Store, limit: int) -> list[Session]:
    query = f"{_SELECT} WHERE {_VISIBLE} AND {_OF_ITEM} IS NULL ORDER BY seq DESC LIMIT ?"
    return [Session(*row) for row in store.all(query, [limit])]
