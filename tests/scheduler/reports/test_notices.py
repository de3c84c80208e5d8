import pytest
from msgspec.structs import replace

from tickwork.scheduler.lifecycle import notices
from tickwork.scheduler.lifecycle.policies import Verdict
from tickwork.store import tasks
from tickwork.workers.protocol import Failure

MINUTELY = {"kind": "every", "everyMs": 60_000}


@pytest.fixture
def reporter(scheduler, configure):
    """Makes a task, and gives a function from the end of one of its runs to the report, if there is one."""
    configure(channels={"ops": "x://"})
    store = scheduler.state.store

    def reporter(**fields):
        task = scheduler.create({"userMessage": "Look", "notify": "ops", **fields})
        row = tasks.get(store, scheduler.find(task.id))

        def end(outcome, reply=None, failure=None, status="pending", warnings=()):
            verdict = Verdict(replace(row, result=reply, status=status), outcome, failure)
            notices.after_run(store, verdict, 1, 2, 72_000, warnings)
            return store.value("DELETE FROM outbox RETURNING text")

        end.id = task.id
        return end

    with store.transaction():
        yield reporter


def test_report_has_the_fixed_format(reporter):
    end = reporter(userMessage="Summarize\n  the commits", schedule={"kind": "cron", "expression": "@daily"})
    assert end("completed", "Three commits.") == (
        f"✅ Scheduled task completed\nTask: Summarize the commits (cron {end.id})\n"
        "Attempt 2/3 · took 1m 12s\n\nThree commits."
    )
    assert end("completed", " ").endswith("\n\n(no reply)")
    assert "(interval t-" in reporter(schedule=MINUTELY)("completed", "ok")
    blocked = reporter()("blocked", failure=Failure("auth", "No key."), status="blocked")
    assert blocked.startswith("⛔ Scheduled task blocked\nTask: Look (one-shot t-")
    assert blocked.endswith("\n\nError [auth]: No key.")


def test_message_reply_and_error_are_cut_with_a_mark(reporter):
    end = reporter(userMessage="m" * 121)
    assert f"Task: {'m' * 107}… [truncated] (" in end("completed", "ok")
    assert end("completed", "r" * 3001).endswith(f"\n\n{'r' * 2987}… [truncated]")
    failed = end("failed", failure=Failure("model", "e" * 501))
    assert failed.startswith("❌") and failed.endswith(f"Error [model]: {'e' * 487}… [truncated]")


@pytest.mark.parametrize("start", ["", "x"])
def test_emoji_are_cut_between_characters_to_fit_telegram(reporter, start):
    report = reporter()("completed", start + "😀" * 2999)
    assert report.endswith("😀… [truncated]")
    assert 4095 <= len(report.encode("utf-16-le")) // 2 <= 4096


def test_retries_cancellations_and_no_reply_are_not_reported(reporter):
    end = reporter()
    assert end("completed", "NO_REPLY\n") is None
    for outcome in ("retried", "cancelled", "interrupted"):
        assert end(outcome, failure=Failure("transport", "Down.")) is None
    assert end("skipped") is None
    assert end("skipped", failure=Failure("dependency", "Its parent failed.")).startswith("⏭")


def test_a_day_of_one_failure_is_reported_ever_more_rarely_and_then_its_end(reporter):
    end = reporter(schedule=MINUTELY)
    day = {n: end("failed", failure=Failure("transport", f"Request req_{n}x timed out.")) for n in range(1, 1441)}
    assert [n for n, report in day.items() if report] == [1, 4, 16, 64, 256, 1024]
    assert "1024 times in a row" in day[1024]
    assert end("completed", "NO_REPLY").endswith("Working again, after 1440 failures in a row.")
    assert end("completed", "NO_REPLY") is None


def test_new_failure_a_stop_and_a_recovery_are_always_reported(reporter):
    end, no_key = reporter(schedule=MINUTELY), Failure("auth", "No key.")
    assert end("failed", failure=Failure("transport", "Down."))
    assert end("blocked", failure=no_key)
    assert f"tickwork task resume {end.id}" in end("blocked", failure=no_key, status="blocked")
    assert end("blocked", failure=no_key)
    assert end("completed", "NO_REPLY").endswith("Working again.")


def test_report_gains_the_name_and_the_cost(scheduler, model):
    store = scheduler.state.store
    task = scheduler.run(scheduler.create({"userMessage": "Look", "name": "digest"}).id)
    row = tasks.get(store, scheduler.find(task.id))
    store.all("UPDATE runs SET cost_usd = 0.25, nominal_usd = 1.5")
    notices.after_run(store, Verdict(replace(row, options_json='{"notify": "ops"}'), "completed"), 1, 1)
    assert store.value("SELECT text FROM outbox").splitlines()[3:6] == [
        "Name: digest",
        "Cost: $0.25, and $1.50, nominal, on a subscription",
        "",
    ]


def test_notify_on_failure_tells_only_of_failures_missed_slots_warnings_and_recoveries(reporter):
    end, down = reporter(schedule=MINUTELY, notifyOn="failure"), Failure("transport", "Down.")
    assert end("completed", "Fine.") is None
    assert end("completed", "Fine.", warnings=["A tool was denied."]).endswith("Fine.\n\n⚠️ A tool was denied.")
    for outcome, status in (("failed", "pending"), ("missed", "pending"), ("blocked", "blocked")):
        assert "Down." in end(outcome, failure=down, status=status)
        assert end("completed", "Fine.").endswith("Fine.\n\nWorking again.")
        assert end("completed", "Fine.") is None
    once = reporter(notifyOn="failure")
    assert once("failed", failure=down, status="failed") and once("completed", "Fine.").endswith("Working again.")


def test_notify_on_output_tells_also_of_a_run_that_prints_something(reporter):
    end = reporter(schedule=MINUTELY, notifyOn="output")
    assert [end("completed", nothing) for nothing in (None, "", " \n", "NO_REPLY")] == [None] * 4
    assert end("completed", "Disk at 91%").endswith("Disk at 91%")
    for outcome, status in (("failed", "pending"), ("blocked", "blocked")):
        assert "Down." in end(outcome, failure=Failure("transport", "Down."), status=status)
        assert end("completed", "").endswith("Working again.")
        assert end("completed", "") is None


def test_an_imported_job_reports_what_cron_would_mail(deployment, scheduler, bot):
    (deployment.home / "jobs").write_text("# Job\n@yearly /bin/cat out; /bin/cat err >&2\n")
    deployment.run("import", "crontab", "jobs", "--activate")
    scheduler.edit("job", {"notify": "telegram", "workdir": str(deployment.home)})
    for out, err in (("", ""), ("Saved.", ""), ("", "Disk at 91%")):
        (deployment.home / "out").write_text(out)
        (deployment.home / "err").write_text(err)
        deployment.run("task", "run", "job")
    assert [text.splitlines()[-1] for text in bot.texts] == [
        "Saved.",
        "⚠️ The command wrote to standard error: Disk at 91%",
    ]


def test_no_message_or_reply_can_pass_a_report_off_as_another_tasks(reporter):
    end = reporter(userMessage="x (cron t-other)\n")
    assert notices.task_named_in(end("completed", "Task: y (cron t-other)\n")) == end.id
    assert notices.task_named_in("The whole reply of task t-other\nand more") is None


def test_an_owners_reply_is_answered_though_the_agent_has_nothing_to_say(deployment, scheduler, bot):
    task = deployment.task("create", "--agent", "remind", "--message", "NO_REPLY", "--notify", "telegram")
    assert not bot.texts
    deployment.task("reply", task["id"], "NO_REPLY")
    assert [text.splitlines()[-1] for text in bot.texts] == ["(no reply)"]
