"""Copy the tasks of an Atomic Agent state directory. A task that is here already is passed over."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ...common import limits
from ...common.errors import BadInput, TickworkError
from ...common.records import CATEGORIES, At, Category, Count, Cron, Every, Message, Name, NewTask, Options, Trigger
from ...common.stamps import TASK_ID
from ...common.text import clean, cut
from ...store import atomic_agent
from ...store.database import as_json
from ...store.inserts import Draft, Source
from ...store.rows import Row
from ..lifecycle import transitions
from ..requests import rights
from ..requests.admission import Admission
from ..requests.rights import Caller
from ..settings import config
from ..state import State
from ..validation import documents
from ..writer import Writer, writing
from .activation import ORIGIN, paused_by_import, resume

Instant = Annotated[int, Meta(ge=0, le=10**14)]
_KINDS: dict[str, type[At | Every | Cron]] = {"at": At, "interval": Every, "cron": Cron}


class Foreign(Struct, kw_only=True, gc=False):
    """Early versions lack some of these columns, and later ones have more."""

    id: str
    user_message: Message
    status: Literal["pending", "running", "completed", "failed", "blocked", "cancelled"]
    created_at: Instant
    session_id: Name | None = None
    max_steps: Count | None = None
    max_attempts: Count | None = None
    attempts: Annotated[int, Meta(ge=0)] = 0
    origin: Name = "cli"
    trigger_source: Trigger = "user"
    last_error: str | None = None
    last_error_cat: str | None = None
    updated_at: Instant | None = None
    started_at: Instant | None = None
    completed_at: Instant | None = None
    schedule_kind: Literal["at", "interval", "cron"] | None = None
    schedule_value: str | None = None
    scheduled_for: Instant | None = None
    last_scheduled_at: Instant | None = None
    notify: Name | None = None

    @property
    def live(self) -> bool:
        return self.status in ("pending", "running")


class Translator:
    def __init__(self, state: State, now: int) -> None:
        self._now = now
        # Only what a person typed gets the current directory, and a webhook's task keeps to reading.
        self._typed = Admission(state, rights.owner("cli"), now)
        self._remote = Admission(state, Caller(origin="http", owner=True), now)
        self._hooked = Admission(state, Caller(origin="http", owner=True, grants=("read",)), now)

    def read(self, columns: dict[str, Any]) -> tuple[Foreign, Draft]:
        old = documents.convert({name: value for name, value in columns.items() if value not in (None, "")}, Foreign)
        if not TASK_ID.fullmatch(old.id):
            raise BadInput("Its id is not `t-` and a UUID.")
        schedule = _schedule(old)
        new = NewTask(
            user_message=old.user_message,
            session_id=old.session_id,
            max_steps=old.max_steps,
            max_attempts=old.max_attempts,
            notify=old.notify,
            # An ended one-shot is history, and is kept even if its time was misread.
            schedule=None if isinstance(schedule, At) and not old.live else schedule,
        )
        typed = old.origin in ("cli", "tui") and old.trigger_source != "agent"
        admission = self._hooked if old.trigger_source == "webhook" else self._typed if typed else self._remote
        draft = admission.draft(new, kept=None if old.live else Options(notify=old.notify))
        draft.id = old.id
        if isinstance(schedule, At):
            draft.schedule_json, draft.slot = as_json(schedule), old.scheduled_for or schedule.at
        elif schedule:
            draft.slot = old.scheduled_for or self._now
            draft.anchor = draft.slot - schedule.every_ms if isinstance(schedule, Every) else old.created_at
        return old, draft

    def row(self, fresh: Row, old: Foreign, *, activate: bool) -> Row:
        """`fresh` is the task as it was just inserted."""
        category: Category = old.last_error_cat if old.last_error_cat in CATEGORIES else "tool"
        row = transitions.take_over(fresh, old.trigger_source, old.attempts, min(old.created_at, self._now))
        row = transitions.note_slot_done(transitions.note_start(row, old.started_at), old.last_scheduled_at)
        if old.last_error:
            row = transitions.fail(row, category, cut(clean(old.last_error), limits.ERROR_CHARS))
        if old.status == "pending" or old.status == "running":
            return row if activate else transitions.pause(row, running=False)
        ended_at = old.completed_at or old.updated_at or old.created_at
        if old.status == "completed":
            row = transitions.succeed(row, None, None, ended_at)
        return transitions.end(row, old.status, ended_at)


def _schedule(old: Foreign) -> At | Every | Cron | None:
    if not old.schedule_kind:
        return None
    value = documents.decode(old.schedule_value or "", dict[str, Any], "schedule_value")
    kind = _KINDS[old.schedule_kind]
    known = {name: value[name] for name in kind.__struct_encode_fields__ if name in value}
    schedule: At | Every | Cron = documents.convert(known, kind, "schedule_value")
    if isinstance(schedule, At):
        documents.convert(schedule.at, Instant, "schedule_value")
    return schedule


_PART = 2000
_BLOCKS = ("tasks", "telegram", "webhooks")


class Imported(Struct):
    """`refused` has each row's id and the cause. `blocks` are the settings there that Tickwork reads too."""

    live: int = 0
    ended: int = 0
    known: int = 0
    activated: int = 0
    refused: list[tuple[str, str]] = field(default_factory=list)
    blocks: list[str] | None = None


def from_atomic_agent(state: State, directory: Path, *, dry_run: bool = False, activate: bool = False) -> Imported:
    """Each part is one transaction. After an interruption, the same import brings the rest."""
    store, now, done = state.store, state.clock(), Imported(blocks=_blocks(directory))
    translator, seen = Translator(state, now), set[str]()
    with atomic_agent.reading(directory, _PART) as parts:
        for part in parts:
            here = atomic_agent.stored(store, [str(columns["id"]) for columns in part])
            new = _translate(translator, [each for each in part if each["id"] not in here], seen, done)
            still_live = [each["id"] for each in part if activate and each["status"] in ("pending", "running")]
            waking = paused_by_import(state, [here[task_id] for task_id in still_live if task_id in here])
            done.known += len(here)
            done.activated += len(waking)
            if not dry_run and (new or waking):
                store.make_way()
                with writing(store, state.clock) as writer:
                    _insert(writer, translator, new, activate)
                    resume(state, writer, waking)
    state.wake_leaders()
    return done


def _translate(
    translator: Translator, part: list[dict[str, Any]], seen: set[str], done: Imported
) -> list[tuple[Foreign, Draft]]:
    new = []
    for columns in part:
        try:
            old, draft = translator.read(columns)
            if old.id in seen:
                raise BadInput("An earlier row has this id too.")
        except TickworkError as error:
            done.refused.append((str(columns["id"]), str(error)))
            continue
        seen.add(old.id)
        new.append((old, draft))
        done.live += old.live
        done.ended += not old.live
    return new


def _insert(writer: Writer, translator: Translator, new: list[tuple[Foreign, Draft]], activate: bool) -> None:
    store, now = writer.store, writer.now
    # Another import may have stored some since they were looked for.
    raced = atomic_agent.stored(store, [old.id for old, _ in new])
    olds = [old for old, _ in new if old.id not in raced]
    writer.insert(Source(now, ORIGIN, "user"), [draft for _, draft in new if draft.id not in raced])
    fresh = atomic_agent.stored(store, [old.id for old in olds])
    with Writer(store, now) as past:
        for old in olds:
            past.save(translator.row(fresh[old.id], old, activate=activate))
    atomic_agent.set_past(
        store,
        [(o.created_at, o.updated_at or o.created_at, o.origin, o.trigger_source, fresh[o.id].seq) for o in olds],
    )


def _blocks(directory: Path) -> list[str] | None:
    """None if its config.json cannot be read."""
    try:
        document = config.read_document(directory / config.FILE)
    except BadInput:
        return None
    return [block for block in _BLOCKS if document.get(block)]
