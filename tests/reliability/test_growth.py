"""Nothing grows unattended."""

import os

import pytest

from support.faults import reminder
from support.servers import eventually
from tickwork.common import limits, locks
from tickwork.common.disk import session_directory
from tickwork.common.errors import TickworkError
from tickwork.common.stamps import now_ms
from tickwork.scheduler import NewTask, Scheduler, webhooks
from tickwork.scheduler.leader import housekeeping
from tickwork.scheduler.settings.blocks import Webhook
from tickwork.store import accounts

HOOK = Webhook(user_message_template="touch {{body.name}}", agent="shell")


def deliver(scheduler):
    return scheduler.view(webhooks.deliver(scheduler.state, "hook", HOOK, {"name": "left-behind"}, {}))


def test_serve_forgets_old_deliveries_with_their_files_and_keeps_what_a_person_made(deployment, scheduler):
    long_ago = now_ms() - (limits.CAUSED_DAYS_KEPT + 1) * limits.DAY_MS
    with Scheduler(deployment.state_dir, clock=lambda: long_ago) as past:
        old, own, paused = deliver(past), past.create(reminder()), past.pause(deliver(past).id)
        past.cancel(own.id)
        past.cancel(old.id)
    recent = scheduler.cancel(deliver(scheduler).id)
    directories = [session_directory(deployment.state_dir, task.session_id) for task in (old, recent)]
    for directory in directories:
        (directory / "inner").mkdir(parents=True)

    with deployment.serving():
        eventually(lambda: not directories[0].exists())
    assert {task.id for task in scheduler.list().items} == {own.id, paused.id, recent.id}
    assert directories[1].exists()


def test_prune_leaves_no_row_and_no_directory_of_a_task_but_spares_a_chosen_directory(deployment, scheduler):
    deliver(scheduler)
    scheduler.create(NewTask(user_message="touch mine", agent="shell"))
    scheduler.drain()
    assert len(list(deployment.state_dir.glob("work/*/left-behind"))) == 1
    assert scheduler.prune(0) == 2
    assert list(deployment.state_dir.glob("work/*")) == []
    assert (deployment.home / "mine").exists()
    store = scheduler.state.store
    tables = store.column("SELECT name FROM sqlite_master WHERE type = 'table'")
    totals = {"counts", "spend", "arrivals", "output_size"}
    assert {table for table in tables if store.value(f"SELECT count(*) FROM {table}")} <= totals


def test_old_totals_of_spending_and_the_files_of_dead_callers_are_removed(scheduler):
    state = scheduler.state
    with state.store.transaction():
        for day in ("2001-01-01", "2999-01-01"):
            accounts.add_spend(state.store, day, [(1, "default", accounts.Charge(1, 1, 0.5))])
    with locks.Lock.new(state.directory) as living:
        (state.directory / "run" / ("0" * 16)).touch()
        for path in state.directory.glob("run/*"):
            os.utime(path, (0, 0))
        housekeeping.tidy(state)
        assert [path.name for path in state.directory.glob("run/*")] == [living.name]
    assert [accounts.on_day(state.store, day)[0] for day in ("2001-01-01", "2999-01-01")] == [0, 0.5]


def test_deliveries_are_refused_while_too_many_wait(scheduler, monkeypatch):
    monkeypatch.setattr(limits, "DELIVERIES_WAITING", 3)
    waiting = [deliver(scheduler) for _ in range(3)]
    with pytest.raises(TickworkError, match="3 deliveries are waiting"):
        deliver(scheduler)
    assert scheduler.create(reminder()).status == "pending"
    scheduler.cancel(waiting[0].id)
    assert deliver(scheduler).status == "pending"
