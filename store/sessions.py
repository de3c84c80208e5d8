"""Sessions as users name them."""

from collections.abc import Iterator, Mapping

from peewee import SQL

from ..common.records import Session, Step
from . import parts, transcripts
from .database import Store, as_json
from .models import Sessions, Transcripts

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
    """The row stays while tasks name it."""
    store.all(Sessions.update(deleted=1).where(Sessions.seq == seq))
    store.all(Transcripts.delete().where(Transcripts.session == seq))


def find(store: Store, ref: str) -> list[tuple[int, str]]:
    """The session with this id, or else some of those whose ids start with it."""
    visible = Sessions.select(Sessions.seq, Sessions.id).where(SQL(_VISIBLE))
    found = store.all(visible.where(Sessions.id == ref))
    if found or not ref:
        return found
    return store.all(visible.where(Sessions.id > ref, Sessions.id < f"{ref}\U0010ffff").limit(6))


def get(store: Store, seq: int) -> Session:
    return Session(*store.all(f"{_SELECT} WHERE seq = ?", [seq])[0])


def turns(store: Store, seq: int) -> Iterator[tuple[Step, ...]]:
    """All that the session remembers, oldest first, read as it is used."""
    remembered = Transcripts.select(Transcripts.seq).where(Transcripts.session == seq).order_by(Transcripts.seq)
    texts = remembered.select(Transcripts.turn, Transcripts.message, Transcripts.reply)
    for part in parts.by_size(store, "transcripts", parts.size_of("message", "reply"), store.column(remembered)):
        for turn, message, reply in store.all(texts.where(Transcripts.seq.between(part[0], part[-1]))):
            yield transcripts.remembered(store, turn, message, reply)


def latest(store: Store, limit: int) -> list[Session]:
    query = f"{_SELECT} WHERE {_VISIBLE} AND {_OF_ITEM} IS NULL ORDER BY seq DESC LIMIT ?"
    return [Session(*row) for row in store.all(query, [limit])]
