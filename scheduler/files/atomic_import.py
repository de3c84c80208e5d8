"""Import the tasks of an Atomic Agent state directory. Tasks that were imported before are skipped."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...common import limits
from ...common.errors import BadInput, Conflict, TickworkError
from ...common.records import CATEGORIES, At, Category, Count, Cron, Every, Message, Name, NewTask, Options, Trigger
from ...common.stamps import TASK_ID
from ...common.text import clean, cut
from ...store import keys
from ...store.database import as_json
from ...store.rows import Row, is_caused
from ...store.schema import APPLICATION_ID
from ...store.tasks import Draft
from ..lifecycle import transitions
from ..requests import reconciler, rights
from ..requests.admission import Admission
from ..requests.reconciler import Change
from ..requests.rights import Caller
from ..service import Scheduler
from ..settings import config
from ..state import State
from ..validation import documents
from ..writer import Writer

_Instant = Annotated[int, Meta(ge=0, le=10**14)]
_KINDS: dict[str, type[At | Every | Cron]] = {"at": At, "interval": Every, "cron": Cron}
_FILE_NAME = "tasks.sqlite"
_NEEDED = ("id", "user_message", "status", "created_at")
_WAL_HEADER_BYTES = 32
_TRIES = 10
_PART = 2000
_BLOCKS = ("tasks", "telegram", "webhooks")
_SCOPE = "import:atomic-agent"
_OWNER = Caller(origin="import", owner=True)


class _Foreign(Struct, kw_only=True, gc=False):
    """A row of Atomic Agent's tasks. Its early versions lack some of these columns, and later ones have more."""

    id: str
    user_message: Message
    status: Literal["pending", "running", "completed", "failed", "blocked", "cancelled"]
    created_at: _Instant
    session_id: Name | None = None
    max_steps: Count | None = None
    max_attempts: Count | None = None
    attempts: Annotated[int, Meta(ge=0)] = 0
    origin: Name = "cli"
    trigger_source: Trigger = "user"
    last_error: str | None = None
    last_error_cat: str | None = None
    updated_at: _Instant | None = None
    started_at: _Instant | None = None
    completed_at: _Instant | None = None
    schedule_kind: Literal["at", "interval", "cron"] | None = None
    schedule_value: str | None = None
    scheduled_for: _Instant | None = None
    last_scheduled_at: _Instant | None = None
    notify: Name | None = None

    @property
    def live(self) -> bool:
        return self.status in ("pending", "running")


class AtomicImport(Struct):
    """The outcome of an import. `refused` has each refused row's id and the cause.

    `blocks` names the blocks of Atomic Agent's config.json that Tickwork also reads, or is None if it is unreadable.
    """

    live: int = 0
    ended: int = 0
    known: int = 0
    activated: int = 0
    refused: list[tuple[str, str]] = []
    blocks: list[str] | None = None


def from_atomic_agent(
    scheduler: Scheduler, directory: Path, *, dry_run: bool = False, activate: bool = False
) -> AtomicImport:
    importer = _Importer(scheduler.state, activate)
    with suppress(BadInput):
        document = config.read_document(directory / config.FILE)
        importer.done.blocks = [block for block in _BLOCKS if document.get(block)]
    with _reading(directory) as parts:
        for part in parts:
            importer.take(part, dry_run)
    return importer.done


class _Importer:
    def __init__(self, state: State, activate: bool) -> None:
        self._state, self._now, self._activate = state, state.clock(), activate
        self._seen: set[str] = set()
        self.done = AtomicImport()
        # Only a task that a person typed gets the current directory, and a webhook's task may only read.
        self._typed = Admission(state, rights.owner("cli"), self._now)
        self._remote = Admission(state, Caller(origin="http", owner=True), self._now)
        self._hooked = Admission(state, Caller(origin="http", owner=True, grants=("read",)), self._now)

    def take(self, part: list[dict[str, Any]], dry_run: bool) -> None:
        """Import one part in one transaction. After an interruption, running the import again adds the rest."""
        store, done, olds, drafts = self._state.store, self.done, dict[str, _Foreign](), list[Draft]()
        find = partial(keys.keyed_tasks, store, _SCOPE, ids=[str(columns["id"]) for columns in part])
        known = {task.row.id for task in find()}
        live = {columns["id"] for columns in part if self._activate and columns["status"] in ("pending", "running")}
        for columns in (columns for columns in part if columns["id"] not in known):
            try:
                old, draft = self._read(columns)
            except TickworkError as error:
                done.refused.append((str(columns["id"]), str(error)))
                continue
            olds[old.id] = old
            drafts.append(draft)

        def plan() -> list[Change]:
            stored = {task.row.id: task for task in find()}
            waking = [task for task in stored.values() if task.row.id in live and task.paused_by_import]
            new = [Change(draft=draft) for draft in drafts if draft.id not in stored]
            return new + [Change(task=task, status="resumed") for task in waking]

        def add_past(changes: list[Change]) -> None:
            fresh = [task.row for task in keys.keyed_tasks(store, _SCOPE, ids=[c.draft.id for c in changes if c.draft])]
            with Writer(store, self._now) as writer:
                for row in fresh:
                    writer.save(self._with_past(row, olds[row.id]))
            added = [olds[row.id] for row in fresh]
            past = [(o.created_at, o.updated_at or o.created_at, o.origin, o.trigger_source, o.id) for o in added]
            keys.set_past(store, past)

        store.make_way()
        changes = reconciler.reconcile(self._state, _OWNER, _SCOPE, plan, dry_run=dry_run, finish=add_past)
        done.known += len(known)
        done.activated += sum(change.status == "resumed" for change in changes)
        done.live += sum(old.live for old in olds.values())
        done.ended += sum(not old.live for old in olds.values())

    def _read(self, columns: dict[str, Any]) -> tuple[_Foreign, Draft]:
        old = documents.convert({name: value for name, value in columns.items() if value not in (None, "")}, _Foreign)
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
        if old.id in self._seen:
            raise BadInput("An earlier row has this id too.")
        self._seen.add(old.id)
        draft.id = old.id
        if isinstance(schedule, At):
            draft.schedule_json, draft.slot = as_json(schedule), old.scheduled_for or schedule.at
        elif schedule:
            draft.slot = old.scheduled_for or self._now
            draft.anchor = draft.slot - schedule.every_ms if isinstance(schedule, Every) else old.created_at
        return old, draft

    def _with_past(self, fresh: Row, old: _Foreign) -> Row:
        """Give a newly inserted task the status, attempts and error that it had in Atomic Agent."""
        category: Category = old.last_error_cat if old.last_error_cat in CATEGORIES else "tool"
        row = replace(fresh, capped=is_caused(old.trigger_source), attempts=old.attempts, started_at=old.started_at)
        row = replace(row, last_scheduled_at=old.last_scheduled_at)
        if not row.schedule_json:
            row = replace(row, slot=(created_at := min(old.created_at, self._now)), position=created_at)
        if old.last_error and old.status != "completed":
            row = replace(row, last_error=cut(clean(old.last_error), limits.ERROR_CHARS), last_error_category=category)
        if old.status == "pending" or old.status == "running":
            return row if self._activate else transitions.pause(row, running=False)
        ended_at = old.completed_at or old.updated_at or old.created_at
        if old.status == "completed":
            row = replace(row, last_success_at=ended_at)
        return transitions.end(row, old.status, ended_at)


def _schedule(old: _Foreign) -> At | Every | Cron | None:
    if not old.schedule_kind:
        return None
    value = documents.decode(old.schedule_value or "", dict[str, Any], "schedule_value")
    kind = _KINDS[old.schedule_kind]
    known = {name: value[name] for name in kind.__struct_encode_fields__ if name in value}
    schedule: At | Every | Cron = documents.convert(known, kind, "schedule_value")
    if isinstance(schedule, At):
        documents.convert(schedule.at, _Instant, "schedule_value")
    return schedule


# Reading Atomic Agent's store without touching it


@contextmanager
def _reading(directory: Path) -> Iterator[Iterator[list[dict[str, Any]]]]:
    """Yield the rows in parts, oldest first. A copy is read, since even reading a WAL database creates files."""
    path = directory / _FILE_NAME
    with TemporaryDirectory(prefix="tickwork-import-") as folder:
        copy = Path(folder, _FILE_NAME)
        try:
            _copy(path.resolve(), copy)
        except OSError as error:
            raise BadInput(f"{path} cannot be read: {error.strerror}. Name Atomic Agent's state directory.") from None
        try:
            with closing(sqlite3.connect(copy)) as db:
                db.text_factory = lambda data: data.decode(errors="replace")
                _check(db, path)
                cursor = db.execute("SELECT * FROM tasks ORDER BY created_at, rowid")
                names = [column[0] for column in cursor.description]
                parts = iter(lambda: cursor.fetchmany(_PART), [])
                yield ([dict(zip(names, values, strict=True)) for values in part] for part in parts)
        except sqlite3.Error as error:
            raise BadInput(f"{path} cannot be read: {error}.") from None


def _copy(path: Path, copy: Path) -> None:
    """Copy the database and its WAL. Retry if a checkpoint ran or the WAL restarted, as they may then not match."""
    log, copied_log = Path(f"{path}-wal"), Path(f"{copy}-wal")

    def stamp() -> tuple[int, int, bytes]:
        status = path.stat()
        try:
            with log.open("rb") as file:
                return status.st_mtime_ns, status.st_size, file.read(_WAL_HEADER_BYTES)
        except FileNotFoundError:
            return status.st_mtime_ns, status.st_size, b""

    for _ in range(_TRIES):
        before = stamp()
        shutil.copyfile(path, copy)
        try:
            shutil.copyfile(log, copied_log)
        except FileNotFoundError:
            copied_log.unlink(missing_ok=True)
        if stamp() == before:
            return
    raise Conflict(f"{path} keeps changing while it is read. Stop Atomic Agent, and import again.")


def _check(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID:
        raise BadInput(f"{path} is Tickwork's own database. Name Atomic Agent's state directory.")
    columns = {name for (name,) in db.execute("SELECT name FROM pragma_table_info('tasks')")}
    if missing := [name for name in _NEEDED if name not in columns]:
        lacking = f"column tasks.{missing[0]}" if columns else "table of tasks"
        raise BadInput(f"{path} has no {lacking}, so it is not Atomic Agent's task store.")
    if db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        raise BadInput(f"{path} is damaged, so nothing was imported. Import from a backup of it.")
