"""The commands that look after an installation, as a person runs them."""

import json
from contextlib import closing

import pytest

from support.atomic_agent import AtomicAgent
from tickwork.scheduler.schedules.times import local_day
from tickwork.store import accounts

FILE = '[[task]]\nname = "standup"\nmessage = "sum up\\u001b[2J\\u009b"\nevery = "1h"\n'


def test_healthy_install_passes_doctor_and_shows_its_leader(deployment, model):
    assert "No scheduler is running" in deployment.run("doctor", code=1).stdout
    with deployment.serving() as (process, url):
        assert json.loads(deployment.run("doctor", "--json").stdout)["ok"]
        seen = json.loads(deployment.run("status", "--json").stdout)
        assert seen["leader"] == {"pid": process.pid, "serve": True, "url": url}
        deployment.run("backup", "copy.sqlite")
    assert (deployment.home / "copy.sqlite").read_bytes().startswith(b"SQLite")


def test_apply_shows_the_difference_and_export_gives_the_file_back(cli, deployment):
    file = deployment.home / "tasks.toml"
    file.write_text(FILE)
    assert cli("apply", file).stdout.startswith("+ standup (every 1h)\n1 created")
    file.write_text(FILE.replace("1h", "2h"))
    assert '~ standup\n    every: "1h" -> "2h"\n' in cli("apply", file, "--dry-run").stdout
    exported = cli("export").stdout
    assert FILE in exported
    assert "standup" in cli("status").stdout


def test_usage_never_prints_unpriced_or_unknown_as_free(cli, scheduler):
    for name in ("cheap", "local"):
        scheduler.create({"name": name, "userMessage": "x", "schedule": {"kind": "every", "everyMs": 3_600_000}})
    store, today = scheduler.state.store, local_day(scheduler.state.clock())[0]
    with store.transaction():
        accounts.add_spend(
            store,
            today,
            [(1, "default", accounts.Charge(10, 1, 0.0004)), (2, "default", accounts.Charge(1000, 1, None))],
        )
    lines = cli("usage").stdout.splitlines()
    assert "$0.0004, plus 1,001 unpriced tokens" in lines[2]
    assert [line.split("  ")[-1].strip() for line in lines if line.startswith("t-")] == [
        "$0.0004",
        "unpriced",
        *["unknown: no turn yet"] * 2,
    ]


def test_import_lists_what_it_left_and_what_to_do_with_the_settings(cli, deployment):
    with closing(AtomicAgent(deployment.home / "atomic")) as old:
        old.add()
        left = old.add(notify="telegram")
        (old.directory / "config.json").write_text('{"webhooks": {"ci": {"secret": "hush"}}, "llm": {}}')
        done = cli("import", "atomic-agent", "atomic", code=1)
    assert f"Not taken: {left}: Telegram is not set up" in done.stdout
    assert "Imported 1: 1 paused" in done.stdout
    assert "webhooks: copy the block" in done.stderr
    assert "hush" not in done.stderr


def test_backup_needs_a_database_but_no_working_settings(cli, deployment):
    assert "nothing to back up" in cli("backup", "copy", code=1).stderr
    cli("status")
    (deployment.state_dir / "config.json").write_text("{")
    assert cli("backup", "copy").stdout.startswith("Wrote copy")


@pytest.mark.parametrize("damage", ["options = '{'", "options = '[1]'", "schedule = '{'"])
@pytest.mark.parametrize("workdir", ["", 'workdir = "."\n'])
def test_apply_mends_a_task_that_cannot_be_read(cli, scheduler, deployment, damage, workdir):
    file = deployment.home / "tasks.toml"
    file.write_text(FILE + workdir)
    cli("apply", file)
    whole = cli("export").stdout
    scheduler.state.store.all(f"UPDATE tasks SET {damage}")
    assert "cannot be read" in cli("export", code=1).stderr
    assert "1 updated" in cli("apply", file).stdout
    assert cli("export").stdout == whole


def test_export_of_a_stored_cron_that_is_now_refused_can_be_applied(cli, scheduler, deployment):
    task = scheduler.create({"userMessage": "x", "schedule": {"kind": "cron", "expression": "0 0 9 * * 2-6"}})
    with scheduler.state.store.transaction():
        scheduler.state.store.all("UPDATE tasks SET schedule = replace(schedule, '9 *', '9 ?')")
    (file := deployment.home / "tasks.toml").write_text(cli("export").stdout)
    cli("apply", file)
    assert [(each.schedule, each.scheduled_for) for each in scheduler.list().items] == [
        (task.schedule, task.scheduled_for)
    ]
