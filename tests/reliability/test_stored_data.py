"""A database that an earlier run of Tickwork left behind is read whole, and its work is done."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from support.batch_api import BatchApi
from support.bot_api import BotApi
from support.model_server import ModelServer
from support.servers import eventually
from tickwork.common import locks
from tickwork.common.errors import StoreError
from tickwork.common.stamps import now_ms
from tickwork.scheduler import Scheduler
from tickwork.store import schema
from tickwork.store.database import Store

KEPT = Path(__file__).with_name("stored")
SCRIPTS = sorted(schema.MIGRATIONS.glob("*.sql"))
FORMATS = range(1, len(SCRIPTS) + 1)
REMAKE = "If this format is unreleased, run: PYTHONPATH=tests .venv/bin/python tests/reliability/stored/make.py"
HOUR_MS = 3_600_000


def query(path, sql):
    with closing(apsw.Connection(str(path))) as db:
        return db.execute(sql).fetchall()


def dump(path):
    with closing(apsw.Connection(str(path))) as db:
        tables = db.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
        return [
            db.pragma("user_version"),
            *((sql, db.execute(f"SELECT * FROM {name}").fetchall()) for name, sql in tables),
        ]


def restore(deployment, number):
    kept = KEPT / f"format-{number}.sqlite"
    assert kept.exists(), f"{kept.name} is missing. {REMAKE}"
    return shutil.copy(kept, deployment.state_dir / "tasks.sqlite")


def migrations(directory, number):
    directory.mkdir()
    for script in SCRIPTS[:number]:
        shutil.copy(script, directory)
    return directory


@pytest.mark.parametrize("number", FORMATS)
def test_kept_database_has_the_schema_of_its_format_and_uses_every_table(deployment, tmp_path, number):
    kept, fresh = restore(deployment, number), tmp_path / "fresh.sqlite"
    schema.prepare(fresh, migrations(tmp_path / "migrations", number))
    objects = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert query(kept, objects) == query(fresh, objects), f"A migration has changed. {REMAKE}"
    tables = query(kept, "SELECT name FROM sqlite_master WHERE type = 'table'")
    assert [name for (name,) in tables if not query(kept, f"SELECT 1 FROM {name}")] == [], "make.py must fill these"


@pytest.mark.parametrize("number", FORMATS)
def test_kept_database_is_read_whole_and_its_pending_work_is_done(deployment, number, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "dummy")
    ((left_at,),) = query(restore(deployment, number), "SELECT max(updated_at) FROM tasks")
    shift = left_at + 2 * HOUR_MS - now_ms()
    with ModelServer(["done"]) as model, BotApi() as bot, BatchApi() as api:
        bot.set_up(deployment.state_dir)
        agents = {name: {"url": model.url} for name in ("default", "busy")} | {"batched": api.agent("openai")}
        deployment.configure({"agents": agents, "telegram": bot.settings})
        with Scheduler(deployment.state_dir, clock=lambda: now_ms() + shift) as scheduler:
            assert scheduler.state.store.value("PRAGMA journal_mode") == "wal"
            with scheduler.state.store.transaction():
                moved = "UPDATE batches SET agent_json = replace(agent_json, 'http://batch.invalid', ?)"
                scheduler.state.store.all(moved, [api.url])
            before = {task.name: scheduler.get(task.id) for task in scheduler.list().items}
            assert (before["cut off"].status, before["unreported"].delivery.state) == ("running", "pending")
            assert (before["paused"].user_message, before["paused"].context) == ("Stretch, 伸ばす 🙂", {"floor": 3})
            steps = {run.task_id: scheduler.steps(run) for run in scheduler.runs().items}
            assert [step.role for step in steps[before["answered"].id]] == ["user", "assistant", "tool", "assistant"]
            assert all(len(scheduler.session(each.id)[1]) == each.turns for each in scheduler.sessions())

            for approval in scheduler.approvals():
                assert (approval.task_id, approval.arguments["input"]) == (
                    before["asking"].id,
                    ['["Stretch 1","Stretch 2"]'],
                )
                scheduler.approve(approval.id)
            scheduler.drain()
            chain = {part.name: part.state for part in scheduler.chain("feeds")} if number > 1 else {}
            assert chain == dict.fromkeys(
                ("feeds", "each", "asking") * (number > 1) + ("once", "told") * (number > 2), "completed"
            )
            assert {task.name: task.status for task in scheduler.list().items} == {
                **{name: name for name in ("blocked", "failed", "cancelled", "paused")},
                **dict.fromkeys(("failing", "later", "hourly", *chain), "pending"),
                **dict.fromkeys(("answered", "held", "unreported", "cut off"), "completed"),
                **dict.fromkeys(("batched",) * (number > 2), "completed"),
                **{f"loaded {number}": "completed" for number in range(5)},
            }
            assert {run.outcome for run in scheduler.runs("hourly").items} == {"missed", "completed"}
            assert scheduler.state.store.column("PRAGMA integrity_check") == ["ok"]
    (resumed,) = [request for request in model.requests if request.messages[-1]["role"] == "tool"]
    assert "Nothing is planned." in [message["content"] for message in resumed.messages]
    assert [before["unreported"].id in text for text in bot.texts] == [True]


@pytest.mark.parametrize("number", FORMATS[:-1])
def test_migrated_database_equals_a_fresh_one_and_the_old_file_is_kept(deployment, tmp_path, number):
    path, notes = restore(deployment, number), []
    before = dump(path)
    Store(deployment.state_dir, note=notes.append).close()
    for sql in ("SELECT name, sql FROM sqlite_master ORDER BY name", "PRAGMA auto_vacuum", "PRAGMA user_version"):
        assert query(path, sql) == query(Store(tmp_path / "fresh").path, sql)
    kept = deployment.state_dir / f"tasks.format-{number}.sqlite"
    assert dump(kept) == before
    assert kept.stat().st_mode & 0o777 == 0o600
    assert kept.name in notes[-1]


@pytest.mark.parametrize("older", ["serve", "a command that is finishing its turn"])
def test_migration_is_refused_while_an_older_tickwork_runs(deployment, older):
    path = restore(deployment, 1)
    before = dump(path)
    ((owner,),) = query(path, "SELECT owner FROM sessions WHERE owner NOT NULL")
    with locks.Lock.take(deployment.state_dir, locks.SERVE if older == "serve" else owner):
        with pytest.raises(StoreError, match="an older Tickwork is still running"):
            Store(deployment.state_dir)
        assert dump(path) == before
    assert Store(deployment.state_dir).value("PRAGMA user_version") == FORMATS[-1]


def test_migration_that_is_killed_half_way_leaves_the_old_data_usable(deployment, tmp_path):
    path = restore(deployment, FORMATS[-1])
    before = dump(path)
    later = migrations(tmp_path / "migrations", FORMATS[-1])
    # It writes more than SQLite keeps in memory, and then counts without end.
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
    (later / "9999_endless.sql").write_text(
        f"""DROP TABLE runs; UPDATE tasks SET message = '';
        CREATE TABLE ballast AS {counting} SELECT zeroblob(1000) FROM n LIMIT 80000;
        CREATE TABLE total AS {counting} SELECT count(*) FROM n;"""
    )
    code = "import pathlib, sys; from tickwork.store.schema import prepare; prepare(*map(pathlib.Path, sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", code, path, later]) as migrating:
        try:
            eventually(lambda: path.with_name("tasks.sqlite-wal").stat().st_size > 2**20)
        finally:
            migrating.kill()
    with Scheduler(deployment.state_dir) as scheduler:
        assert scheduler.get("answered").result == "Nothing is planned."
    assert dump(path) == before

    (later / "9999_endless.sql").write_text("ALTER TABLE tasks ADD COLUMN more TEXT;")
    schema.prepare(path, later)
    assert query(path, "PRAGMA user_version") == [(FORMATS[-1] + 1,)]
