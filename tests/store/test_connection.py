"""What a host program does with the files of its state directory cannot harm the store."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import apsw
import pytest

from tickwork import Scheduler
from tickwork.store.database import Store

HOST = """
import os, shutil, sqlite3, subprocess, sys
from tickwork import Scheduler
home, tickwork = sys.argv[1:]
def connect():
    db = sqlite3.connect(f"{{home}}/tasks.sqlite")
    db.execute("SELECT count(*) FROM tasks").fetchall()
    return db
Scheduler(home).close()
early = connect() if {early} else None
scheduler = Scheduler(home)
scheduler.create({{"userMessage": "first", "agent": "remind"}})
{act}
subprocess.run([tickwork, "--state-dir", home, "task", "list"], check=True, capture_output=True)
for _ in range(5):
    scheduler.create({{"userMessage": "later", "agent": "remind"}})
os.kill(os.getpid(), 9)
"""
COUNT_UP = """
import sys, pathlib
from tickwork.store.database import Store
store = Store(pathlib.Path(sys.argv[1]))
for _ in range(int(sys.argv[2])):
    with store.transaction():
        store.all("UPDATE numbers SET n = n + 1")
    store.checkpoint()
"""


@pytest.fixture
def numbers(tmp_path):
    """A store with a table of many pages, in which all numbers are equal."""
    with closing(Store(tmp_path / "state", patience_s=10)) as store:
        with store.transaction():
            store.all("CREATE TABLE numbers (n, filling)")
            store.each("INSERT INTO numbers VALUES (0, zeroblob(2000))", [()] * 40)
        yield store


def drop_posix_locks(store):
    for suffix in ("", "-shm"):
        os.close(os.open(f"{store.path}{suffix}", os.O_RDONLY))


def count_up(store, times):
    return subprocess.Popen([sys.executable, "-c", COUNT_UP, store.path.parent, str(times)])


@pytest.mark.parametrize(
    "act",
    [
        "shutil.copytree(home, home + '.copy')",
        "shutil.make_archive(home, 'tar', home)",
        "connect().close()",
        "early.close()",
        "if os.fork(): os.wait(); os.kill(os.getpid(), 9)",
    ],
)
def test_acknowledged_tasks_survive_a_kill_after_the_host_has_touched_the_files(deployment, act):
    program = HOST.format(act=act, early="early" in act)
    host = subprocess.run([sys.executable, "-c", program, deployment.state_dir, deployment.executable])
    assert host.returncode == -signal.SIGKILL
    with Scheduler(deployment.state_dir) as scheduler:
        assert len(scheduler.list().items) == 6


def test_sqlite3_connection_that_outlives_the_store_leaves_the_log_of_a_killed_process(numbers):
    with closing(sqlite3.connect(numbers.path)) as foreign:
        foreign.execute("SELECT count(*) FROM numbers").fetchall()
        numbers.close()
        killed = COUNT_UP.replace("store.checkpoint()", "__import__('os')._exit(0)")
        subprocess.run([sys.executable, "-c", killed, numbers.path.parent, "1"], check=True)
    assert numbers.column("SELECT DISTINCT n FROM numbers") == [1]


def test_copy_in_the_middle_of_a_transaction_lets_no_other_writer_in(numbers):
    write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
    with numbers.transaction():
        drop_posix_locks(numbers)
        other = subprocess.run([sys.executable, "-c", write, numbers.path], capture_output=True, text=True)
        with closing(sqlite3.connect(numbers.path, timeout=0)) as ours, pytest.raises(sqlite3.OperationalError):
            ours.execute("BEGIN IMMEDIATE")
    assert "database is locked" in other.stderr


def test_copy_in_the_middle_of_a_read_leaves_it_its_snapshot(numbers):
    numbers.checkpoint()
    numbers.close()
    with numbers.cursor("SELECT n FROM numbers", ()) as rows:
        seen = [next(rows)]
        drop_posix_locks(numbers)
        assert count_up(numbers, 2).wait() == 0
        assert set(seen + list(rows)) == {(0,)}


def test_no_update_is_lost_while_a_thread_keeps_copying_and_another_process_writes(numbers):
    done, ours = threading.Event(), 0

    def copy():
        while not done.wait(0.0002):
            drop_posix_locks(numbers)

    (copier := threading.Thread(target=copy)).start()
    try:
        with count_up(numbers, 150) as other:
            while other.poll() is None:
                with numbers.transaction():
                    numbers.all("UPDATE numbers SET n = n + 1")
                ours += 1
                numbers.checkpoint(truncate=ours % 3 == 0)
                assert numbers.value("SELECT count(DISTINCT n) FROM numbers") == 1
                done.wait(0.002)
    finally:
        done.set()
        copier.join()
    assert other.returncode == 0
    assert numbers.column("SELECT DISTINCT n FROM numbers") == [ours + 150]
    assert numbers.value("PRAGMA integrity_check") == "ok"


def test_forked_child_does_not_keep_the_write_lock_of_a_parent_that_was_killed(numbers):
    program = """
import os, pathlib, sys
from tickwork.store.database import Store
with Store(pathlib.Path(sys.argv[1])).transaction():
    if not os.fork():
        print(flush=True)
        sys.stdin.read()
    os.kill(os.getpid(), 9)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, numbers.path.parent], **pipes) as parent:
        parent.stdout.readline()
        parent.wait()
        with numbers.transaction():
            numbers.all("DELETE FROM numbers")
    assert numbers.value("SELECT count(*) FROM numbers") == 0


def test_last_connection_to_close_leaves_one_whole_file(numbers, tmp_path):
    numbers.close()
    assert [path.name for path in numbers.path.parent.glob("tasks*")] == ["tasks.sqlite"]
    with closing(apsw.Connection(str(shutil.copy(numbers.path, tmp_path)))) as copy:
        assert copy.execute("SELECT count(*) FROM numbers").get == 40
