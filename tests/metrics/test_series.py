import pytest
from prometheus_client.parser import text_string_to_metric_families

from tickwork.metrics.series import Metrics
from tickwork.metrics.snapshot import NamedTask, Reading


@pytest.fixture
def state():
    return Reading()


@pytest.fixture
def metrics(state):
    outcomes = ["completed", "retried", "missed"]
    return Metrics(agents=["default"], outcomes=outcomes, categories=["transport"], snapshot=lambda: state)


def parse(text):
    """Keys are the name without its prefix, then the label values in the order of their names."""
    return {
        (sample.name.removeprefix("tickwork_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(metrics):
    return parse(metrics.render().decode())


def test_counters_exist_at_zero_and_no_event_adds_a_series(metrics):
    before = scrape(metrics)
    assert before["tick_errors_total",] == before["runs_total", "retried"] == 0
    assert before["turn_errors_total", "transport"] == before["cost_usd_total", "default"] == 0

    for n in range(50):
        metrics.ran(f"agent {n}", f"outcome {n}", f"category {n}", 1.0)
        metrics.used(f"agent {n}", 1, 1, None)
        metrics.worker_lost(f"reason {n}")

    after = scrape(metrics)
    assert after.keys() == before.keys()
    assert after["agent_runs_total", "other", "other"] == after["turn_errors_total", "other"] == 50
    assert after["worker_restarts_total", "other"] == after["tokens_total", "other", "input"] == 50


def test_a_run_counts_by_outcome_agent_and_category(metrics):
    metrics.ran("default", "retried", "transport", 2.0)
    metrics.ran("default", "completed", None, 0.5)
    metrics.ran("default", "missed", None, None, count=7)
    metrics.used("default", 100, 20, 0.25)

    seen = scrape(metrics)
    assert [seen["runs_total", outcome] for outcome in ("retried", "completed", "missed")] == [1, 1, 7]
    assert seen["agent_runs_total", "default", "retried"] == seen["turn_errors_total", "transport"] == 1
    assert (seen["turn_duration_seconds_count", "default"], seen["turn_duration_seconds_sum", "default"]) == (2, 2.5)
    assert (seen["tokens_total", "default", "input"], seen["tokens_total", "default", "output"]) == (100, 20)
    assert seen["cost_usd_total", "default"] == 0.25


def test_a_tick_moves_the_time_of_the_last_tick(metrics):
    before = scrape(metrics)
    metrics.ticked(0.002)
    metrics.tick_failed()

    after = scrape(metrics)
    assert after["last_tick_timestamp_seconds",] > before["last_tick_timestamp_seconds",]
    assert (after["tick_duration_seconds_bucket", "0.001"], after["tick_duration_seconds_bucket", "0.0025"]) == (0, 1)
    assert after["tick_errors_total",] == 1


def test_a_clock_that_steps_back_or_a_negative_token_count_lowers_nothing(metrics):
    metrics.started(-3.0)
    metrics.ran("default", "completed", None, -1.0)
    metrics.used("default", -1, -1, -0.5)

    assert min(scrape(metrics).values()) == 0


def test_a_reload_adds_agents_and_keeps_the_counts(metrics):
    metrics.ran("default", "completed", None, 1.0)
    metrics.know_agents(["default", "new"])

    seen = scrape(metrics)
    assert (seen["agent_runs_total", "default", "completed"], seen["agent_runs_total", "new", "completed"]) == (1, 0)


def test_each_scrape_shows_the_present(metrics, state):
    state.tasks, state.holds, state.outbox_failed = {"pending": 3}, [("default", "auth")], 2
    seen = scrape(metrics)
    assert (seen["tasks", "pending"], seen["held", "auth", "default"], seen["outbox_reports", "failed"]) == (3, 1, 2)

    state.holds = []
    seen = scrape(metrics)
    assert ("held", "auth", "default") not in seen
    assert seen["holds",] == 0


def test_the_workers_cpu_time_does_not_fall_when_one_leaves(metrics, state):
    totals = []
    for state.worker_cpu_seconds in (10.0, 4.0, 5.0):
        totals.append(scrape(metrics)["worker_cpu_seconds_total",])

    assert totals == [10, 10, 11]


def test_a_task_name_stays_text_and_only_200_are_shown(metrics, state):
    name = 'a"} 1\nup{job="\\ é'
    state.named = [NamedTask(name, 1_500, None), *(NamedTask(f"task {n}", None, 2_000) for n in range(300))]

    named = {key: value for key, value in scrape(metrics).items() if key[0].startswith("task_")}
    assert named["task_last_success_timestamp_seconds", name] == 1.5
    assert named["task_next_slot_timestamp_seconds", "task 0"] == 2
    assert len(named) == 200


def test_the_textfile_holds_the_series_and_none_that_the_node_exporter_has(metrics, tmp_path):
    metrics.ran("default", "completed", None, 1.0)
    metrics.write_textfile(tmp_path / "tickwork.prom")

    [file] = tmp_path.iterdir()
    assert parse(file.read_text())["runs_total", "completed"] == 1
    assert all(line.startswith(("#", "tickwork_")) for line in file.read_text().splitlines())
