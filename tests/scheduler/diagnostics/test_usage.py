import pytest

from support.simulated import DAY, HOUR, cron, every, failing
from tickwork.common.records import Usage
from tickwork.scheduler.diagnostics import status, usage
from tickwork.store.usage import recurring


def costing(cost):
    return lambda flight: flight.reply(usage=Usage(100, 10, cost))


def forecasts(rig):
    return {each.id: (each.slots, each.basis, each.cost_usd) for each in usage.forecast(rig.state)}


def test_days_without_spend_are_listed_and_pruned_tasks_still_count(rig):
    rig.create()
    rig.settle(costing(0.5))
    rig.jump(2 * DAY)
    rig.create()
    rig.settle(costing(None))
    assert rig.scheduler.prune(0) == 2
    assert [(day.day, day.cost_usd, day.unpriced_tokens) for day in usage.spend_by_day(rig.state, 3)] == [
        ("2027-01-04", 0.5, 0),
        ("2027-01-05", 0, 0),
        ("2027-01-06", 0, 110),
    ]


def test_one_shots_of_a_group_share_a_row_and_unpriced_is_not_free(rig):
    rig.scheduler.create_many([{"userMessage": f"prompt {n}"} for n in range(30)], group="drain")
    rig.settle(costing(0.125))
    local = rig.create(name="local")
    rig.settle(costing(None))
    rows = [(t.id, t.label, t.tasks, t.cost_usd, t.unpriced_tokens) for t in usage.report(rig.state, 1).tasks]
    assert rows == [(None, "drain", 30, 3.75, 0), (local, "local", 1, None, 110)]
    rig.jump(DAY)
    assert usage.report(rig.state, 1).tasks == []


def test_forecast_averages_over_guard_skips_but_not_over_downtime(rig):
    task = rig.create(schedule=every(HOUR))
    rig.live(HOUR, costing(0.4))
    rig.live(3 * HOUR, lambda flight: flight.end("skipped"))
    rig.jump(10 * HOUR)
    rig.settle(failing("tool"))
    assert rig.outcomes(task) == ["completed", "skipped", "missed", "blocked"]
    assert forecasts(rig) == {task: (720, "priced", pytest.approx(72))}


def test_forecast_gives_no_figure_where_it_has_none(rig):
    unpriced = rig.create(schedule=every(HOUR))
    rig.live(HOUR, costing(None))
    new, program, reminder, paused = (
        rig.create(schedule=cron("0 12 * * 1-5"), agent=agent) for agent in ("default", "program", "remind", "default")
    )
    rig.scheduler.pause(paused)
    assert forecasts(rig) == {
        unpriced: (720, "unpriced", None),
        new: (22, "unknown", None),
        program: (22, "unpriced", None),
        reminder: (22, "priced", 0),
    }


def test_status_gives_running_turns_backlog_spend_and_the_soonest_slots(rig):
    later = [rig.create(schedule=every(hours * HOUR), session="s") for hours in range(7, 0, -1)]
    for _ in range(3):
        rig.create(session="s")
    rig.tick()[0].step("thinking", cost=0.25)
    rig.tick()
    seen = status.look(rig.scheduler)
    assert (seen.busy_workers, seen.tasks["running"], seen.backlog, seen.today.cost_usd) == (1, 1, 2, 0.25)
    assert [slot.id for slot in seen.next_slots] == later[:1:-1]


def test_status_reads_no_more_as_the_store_grows(rig):
    def instructions():
        counted = []
        rig.store.db.connection().set_progress_handler(lambda: bool(counted.append(1)), 10)
        status.look(rig.scheduler)
        return len(counted)

    tasks = [{"userMessage": "x"}, {"userMessage": "x", "schedule": every(HOUR)}]
    rig.scheduler.create_many(tasks * 10)
    rig.settle()
    small = instructions()
    rig.scheduler.create_many(tasks * 500)
    rig.settle()
    assert instructions() < 1.5 * small


def test_forecast_counts_a_follower_at_its_roots_pace_less_the_slots_that_it_skips(rig):
    root = rig.create("root", every(HOUR))
    always, rescue = (rig.create("next", after=[root], on=on) for on in ("any", "failure"))
    rig.live(3 * HOUR, costing(0.1))
    rig.live(HOUR, lambda flight: flight.fail("tool") if flight.turn.message == "root" else costing(0.1)(flight))
    found = forecasts(rig)
    assert (found[always][2], found[rescue][2]) == (pytest.approx(72), pytest.approx(18))
    assert [task.id for task in recurring(rig.state.store)] == [root, always, rescue]
    rig.scheduler.pause(root)
    assert forecasts(rig) == {}


def test_nominal_cost_of_a_subscription_is_apart_from_every_sum(rig):
    def on_subscription(flight):
        flight.called(Usage(100, 10, 0.0), nominal_usd=1.5)
        flight.reply()

    task = rig.create(schedule=every(HOUR))
    rig.live(2 * HOUR, on_subscription)
    report = usage.report(rig.state, 1)
    assert (report.nominal_usd, report.today.cost_usd, report.forecast_usd) == (3, 0, 0)
    assert [(each.id, each.cost_usd, each.nominal_usd) for each in report.tasks] == [(task, 0, 3)]
    rig.jump(DAY)
    assert usage.report(rig.state, 1).nominal_usd == 0


def test_task_whose_paid_runs_say_nothing_is_waste_and_a_free_or_useful_one_is_not(rig):
    def act(flight):
        message = flight.turn.message
        flight.reply("News." if message == "useful" else "NO_REPLY", usage=Usage(9, 1, 0 if message == "free" else 0.1))

    quiet, *_ = (rig.create(message, every(HOUR)) for message in ("quiet", "useful", "free"))
    rig.live(9 * HOUR, act)
    assert usage.waste(rig.state) == []
    rig.live(HOUR, act)
    (waste,) = usage.waste(rig.state)
    assert (waste.id, waste.quiet_runs, waste.forecast_usd) == (quiet, 10, pytest.approx(72))
    assert "--if-changed" in waste.command
    rig.scheduler.edit(quiet, {"ifChanged": "date"})
    assert usage.waste(rig.state) == []
    rig.live(10 * HOUR, lambda flight: flight.reply("NO_REPLY", usage=Usage(9, 1, 0.1), message="It changed."))
    assert "--every" in next(each.command for each in usage.waste(rig.state) if each.id == quiet)
