"""Pruning works in small parts, any of which may be its last, and gives the space back."""

from contextlib import closing
from itertools import pairwise
from pathlib import Path

import apsw
import pytest

from support.faults import fill_with_replies
from tickwork.common.errors import StoreError
from tickwork.common.limits import MIB
from tickwork.scheduler.leader import housekeeping
from tickwork.store import database

REPLY = "word " * 4000


@pytest.fixture
def store(scheduler, monkeypatch):
    monkeypatch.setattr(database, "_PART_BYTES", MIB // 4)
    return scheduler.state.store


def stored_bytes(store):
    return (store.value("PRAGMA page_count") - store.value("PRAGMA freelist_count")) * database.PAGE_BYTES


@pytest.mark.parametrize("tasks, turns", [(100, 0), (10, 10), (1, 100)])
def test_no_part_is_large_and_the_file_shrinks_under_an_open_connection(scheduler, store, monkeypatch, tasks, turns):
    fill_with_replies(scheduler, tasks, REPLY, turns=turns)
    sizes = [stored_bytes(store)]
    monkeypatch.setattr(store, "make_way", lambda: sizes.append(stored_bytes(store)))
    assert scheduler.prune(0) == tasks
    sizes.append(stored_bytes(store))
    assert sizes[0] > 3 * MIB
    assert max(before - after for before, after in pairwise(sizes)) < MIB // 2
    assert store.path.stat().st_size < MIB // 2
    assert Path(f"{store.path}-wal").stat().st_size == 0
    assert [store.value(f"SELECT count(*) FROM {table}") for table in ("runs", "steps", "transcripts")] == [0, 0, 0]


def test_very_large_prune_gives_space_back_as_it_goes(scheduler, store, monkeypatch):
    fill_with_replies(scheduler, 100, REPLY)
    monkeypatch.setattr(housekeeping, "_MOST_UNUSED_PAGES", 100)
    unused = []
    monkeypatch.setattr(store, "make_way", lambda: unused.append(database.unused_pages(store)))
    assert scheduler.prune(0) == 100
    assert 0 < max(unused) < 200
    assert store.column("PRAGMA integrity_check") == ["ok"]


def test_history_is_measured_without_being_read(scheduler, store):
    fill_with_replies(scheduler, 1, REPLY * 10, turns=50)
    before = apsw.status(apsw.SQLITE_STATUS_MEMORY_USED, True)[0]
    store.cache_little()
    assert scheduler.prune(0) == 1
    assert apsw.status(apsw.SQLITE_STATUS_MEMORY_USED)[1] - before < 2 * MIB


def test_session_that_stays_never_remembers_half_a_turn(scheduler, store, monkeypatch):
    fill_with_replies(scheduler, 1, REPLY, turns=40, session_id="mine")
    seen = []
    monkeypatch.setattr(store, "make_way", lambda: seen.append(scheduler.session("mine")[1]))
    assert scheduler.prune(0) == 1
    assert len(seen) > 3
    assert {(len(turns), len(steps)) for turns in seen for steps in turns} == {(41, 2)}


def test_task_that_is_resumed_meanwhile_stays_with_the_steps_that_it_goes_on_from(scheduler, store, monkeypatch):
    fill_with_replies(scheduler, 1, REPLY, turns=40)
    turn = store.value("SELECT min(turn) FROM steps")
    store.all("UPDATE tasks SET status = 'failed', last_error_category = 'auth', turn = ?", [turn])
    (task,) = scheduler.list().items
    monkeypatch.setattr(store, "make_way", lambda: scheduler.resume(task.id))
    assert scheduler.prune(0) == 0
    assert store.value("SELECT count(*) FROM steps WHERE turn = ?", [turn]) == 2
    assert len(scheduler.runs(task.id).items) == 41


def test_reader_that_never_finishes_stops_pruning_before_the_log_grows(scheduler, store, monkeypatch):
    fill_with_replies(scheduler, 300, REPLY)
    store.all("PRAGMA wal_checkpoint(TRUNCATE)")
    monkeypatch.setattr(database, "_READER_PATIENCE_S", 0)
    with closing(apsw.Connection(str(store.path))) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM tasks").fetchall()
        with pytest.raises(StoreError, match="keeps reading"):
            scheduler.prune(0)
        assert Path(f"{store.path}-wal").stat().st_size < MIB
    assert scheduler.prune(0) > 0
    assert scheduler.list().items == []
