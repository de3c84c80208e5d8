import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import UUID

import apsw
import pytest

from tickwork.common.errors import StoreError
from tickwork.common.stamps import new_id
from tickwork.store import schema
from tickwork.store.database import Store


def execute(path, script):
    with closing(apsw.Connection(str(path))) as db:
        db.execute(script).fetchall()


def test_new_store_is_private_and_syncs_each_commit(tmp_path):
    store = Store(tmp_path / "state")
    assert stat.S_IMODE(store.path.parent.stat().st_mode) == 0o700
    assert stat.S_IMODE(store.path.stat().st_mode) == 0o600
    assert [store.value(f"PRAGMA {name}") for name in ("journal_mode", "synchronous", "fullfsync")] == ["wal", 2, 1]


def test_callers_that_open_a_new_store_at_once_all_succeed(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        counts = threads.map(lambda _: Store(tmp_path / "state").value("SELECT count(*) FROM tasks"), range(8))
        assert list(counts) == [0] * 8


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_another_programs_database_is_refused_untouched(tmp_path, journal):
    path = tmp_path / "tasks.sqlite"
    execute(path, f"PRAGMA journal_mode = {journal}; CREATE TABLE tasks (id); INSERT INTO tasks VALUES (1)")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="belongs to another program"):
        Store(tmp_path)
    assert path.read_bytes() == before


def test_newer_format_is_refused_untouched(tmp_path):
    path = Store(tmp_path).path
    execute(path, "PRAGMA user_version = 999")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"newer Tickwork \(format 999"):
        Store(tmp_path)
    assert path.read_bytes() == before


def test_file_that_is_no_database_is_refused_untouched(tmp_path):
    path = tmp_path / "tasks.sqlite"
    path.write_text("buy milk\n" * 500)
    with pytest.raises(StoreError, match="is not a database"):
        Store(tmp_path)
    assert path.read_text() == "buy milk\n" * 500


def test_later_migration_runs_once_and_keeps_the_tasks(scheduler, tmp_path):
    task = scheduler.create({"userMessage": "hello", "agent": "remind"})
    migrations = shutil.copytree(schema.MIGRATIONS, tmp_path / "migrations")
    (migrations / "9999_more.sql").write_text("ALTER TABLE tasks ADD COLUMN more TEXT DEFAULT 'added';")
    for _ in range(2):
        schema.prepare(scheduler.state.store.path, migrations)
    assert scheduler.state.store.all("SELECT id, more FROM tasks") == [(task.id, "added")]


def test_database_refuses_a_second_running_run_in_a_session(tmp_path):
    store = Store(tmp_path)
    insert = "INSERT INTO runs (id, task, session, slot, attempt, started_at) VALUES ('r', ?, 1, 0, 1, 0)"
    store.all(insert, [1])
    with pytest.raises(StoreError, match="UNIQUE"):
        store.all(insert, [2])


def test_generated_ids_are_distinct_version_4_uuids():
    ids = {new_id("t") for _ in range(500)}
    assert len(ids) == 500
    assert all(re.fullmatch(r"t-[0-9a-f-]{36}", each) and UUID(each[2:]).version == 4 for each in ids)


def test_sqlite_has_the_fix_for_commits_lost_at_a_checkpoint(tmp_path):
    version = Store(tmp_path).value("SELECT sqlite_version()")
    assert tuple(map(int, version.split("."))) >= (3, 51, 3)


def test_process_stops_writing_once_a_newer_one_has_migrated(scheduler):
    execute(scheduler.state.store.path, "PRAGMA user_version = 999")
    with pytest.raises(StoreError, match="newer Tickwork"):
        scheduler.create({"userMessage": "hello", "agent": "remind"})
    assert scheduler.list().items == []


@pytest.mark.parametrize(
    "change",
    [
        "status = 'completed', completed_at = 1",
        "status = 'completed', phase = 'idle', position = NULL",
        "status = 'running'",
        "phase = 'idle', position = NULL",
        "phase = 'asleep'",
        "completed_at = 1",
        "position = NULL",
        "due_at = 5",
        "phase = 'scheduled'",
        "phase = 'retrying', due_at = 5",
        "phase = 'suspended', position = 0",
        "phase = 'waiting', wait_kind = 'task', wait_key = 't-1'",
        "wait_kind = 'task', wait_key = 't-1'",
        "wait_until = 5",
        "isolation = 'some'",
        "anchor = 5",
    ],
)
def test_database_refuses_an_impossible_state(scheduler, change):
    scheduler.create({"userMessage": "hello", "agent": "remind"})
    with pytest.raises(StoreError, match="CHECK constraint failed"):
        scheduler.state.store.all(f"UPDATE tasks SET {change}")
