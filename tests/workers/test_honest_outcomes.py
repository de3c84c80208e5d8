"""What a turn reports beside its reply, so that no run passes for a success that it was not."""

import pytest

from support.dialects import call
from support.model_server import ModelServer, drop, tool_call, tool_calls
from support.worker_process import WorkerProcess
from tickwork.workers.agents import prompt
from tickwork.workers.specs import Agent
from tickwork.workers.turn.attempt import Failed

MISSING = ("files_read", {"path": "missing.txt"})
REPORT = "Three disks are nearly full.\n" + "".join(
    f"- /dev/sd{letter}1 has {'very ' * 12}little\n" for letter in "abc"
)
REPORT = REPORT.strip()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with WorkerProcess(tmp_path_factory.mktemp("state")) as process:
        yield process


@pytest.fixture
def ask(worker, tmp_path):
    with ModelServer() as server:

        def ask(*script, **more):
            server.script = script
            server.requests.clear()
            worker.configure(model=Agent(url=server.url, model="asked-for"))
            return worker.run("model", "go", workdir=str(tmp_path), **more)

        yield ask


@pytest.mark.parametrize(
    "reply",
    [
        "TASK_FAILED: The page is gone.",
        "**TASK_FAILED:** The page is gone.",
        "**TASK\\_FAILED**: The page is gone.",
        "## TASK_FAILED\nThe page is gone.",
        "I tried twice.\n\nTASK_FAILED: The page is gone.",
        '{\n "TASK_FAILED": "The page is gone."\n}',
    ],
)
def test_giving_up_is_seen_in_any_dress(reply):
    with pytest.raises(Failed, match=r"task: The page is gone\.$"):
        prompt.read_markers(reply)


def test_giving_up_is_seen_between_paragraphs_unless_it_is_quoted():
    reply = "I tried twice.\n\n**TASK_FAILED:** The page is gone.\n\nTry another address."
    with pytest.raises(Failed, match=r"task: The page is gone\."):
        prompt.read_markers(reply)
    assert prompt.read_markers(quoted := f"The log says:\n```\n{reply}\n```\nThat is all.") == quoted


@pytest.mark.parametrize(
    ("reply", "delivered"),
    [
        *((quiet, "NO_REPLY") for quiet in ("**NO_REPLY**", "`NO_REPLY`.", '"NO\\_REPLY"', "```\nNO_REPLY\n```")),
        ("The disk is 95% full. NO_REPLY", "The disk is 95% full."),
        ("Nothing new.\n\n**NO_REPLY**", "Nothing new."),
        ("NO_REPLY - nothing new.", "nothing new."),
        *((same, same) for same in ("", "NO_REPLY@example.com wrote", "The log has TASK_FAILED: twice.")),
    ],
)
def test_quiet_marker_is_never_delivered_and_words_beside_it_are(reply, delivered):
    assert prompt.read_markers(reply) == delivered


def test_model_that_gives_up_fails_unchecked_and_keeps_its_steps(ask, tmp_path):
    outcome = ask("TASK_FAILED: no access", check="touch checked")
    assert (outcome.failure.category, outcome.finished.model) == ("gave_up", "asked-for")
    assert outcome.committed[-1].content == "TASK_FAILED: no access" and not (tmp_path / "checked").exists()


def test_quiet_marker_is_a_value_like_any_other_under_a_schema(ask):
    assert ask('["URGENT", "NO_REPLY"]', schema={"type": "array"}).reply == '["URGENT", "NO_REPLY"]'


@pytest.mark.parametrize(
    ("beside", "reply", "joined"),
    [
        (REPORT, "See above.", True),
        (REPORT, "I have saved the report.", True),
        (REPORT, "Done", True),
        ("Two disks are full: sda and sdb.", "See the report above", True),
        ("Two disks are full.", "", True),
        ("Let me look at the disks, and then at their logs.", "All is well.", False),
        ("Let me look at the disks, and then at their logs.", "It is above 90%.", False),
        (REPORT, REPORT.replace("very ", "", 9), False),
        (REPORT, "NO_REPLY", False),
        (REPORT, "urgent", False),
        (REPORT, "sda\nsdb", False),
        (REPORT, '["sda", "sdb"]', False),
    ],
)
def test_report_beside_the_last_call_is_delivered_with_a_reply_that_only_signs_off(ask, beside, reply, joined):
    outcome = ask(call("files_list", text=beside), tool_call("files_list"), reply)
    assert outcome.reply == (f"{beside}\n\n{reply}".strip() if joined else reply)


def test_giving_up_beside_the_last_call_is_seen(ask):
    assert ask(call("files_list", text="TASK_FAILED: The page is gone."), "See above.").failure.category == "gave_up"


def test_report_outlasts_a_failed_check_of_the_work_and_a_crash_and_the_check_sees_it(ask, tmp_path):
    options = {"check": "cat > seen; test -e mended", "allow": ("read", "shell")}
    first = ask(REPORT, tool_call("shell", {"command": "touch mended"}), drop(), **options)
    outcome = ask("Oops, fixed.", go={"steps": first.committed}, **options)
    assert outcome.reply == (tmp_path / "seen").read_text() == f"{REPORT}\n\nOops, fixed."


@pytest.mark.parametrize("between", [[], [tool_call("files_list")]])
def test_reply_that_the_check_rejected_and_the_model_rewrote_is_not_delivered(ask, between):
    outcome = ask(REPORT, *between, "Three disks are full.", check="test $(wc -l) = 0", allow=("read", "shell"))
    assert outcome.reply == "Three disks are full."


def test_markers_in_a_programs_output_are_its_own_words(worker):
    assert worker.run("shell", "echo 'TASK_FAILED: 3 jobs'").reply == "TASK_FAILED: 3 jobs"
    assert worker.run("shell", "echo ' NO_REPLY '").reply == worker.run("remind", "NO_REPLY\n").reply == "NO_REPLY"


@pytest.mark.parametrize(
    ("calls", "warned"),
    [
        ([tool_call(*MISSING)], "The last call of files_read failed"),
        ([tool_calls(MISSING, ("files_list", {}))], "The last call of files_read failed"),
        ([tool_call("files_read", "{oops")], "The last call of files_read failed"),
        ([tool_call("shell", {"command": "echo no route >&2; exit 1"})], "no route"),
        ([tool_call("fetch", {"url": "x"}), tool_call("files_list")], "denied fetch, which needs --allow fetch"),
        ([tool_call(*MISSING), tool_call("files_list")], None),
        ([tool_call("shell", {"command": "echo fine | grep ERROR"})], None),
        ([tool_call("files_read", {"path": "log"})], None),
    ],
)
def test_denied_tool_or_last_failed_call_is_a_warning(ask, tmp_path, calls, warned):
    (tmp_path / "log").write_text("Error: this is only what the file says")
    outcome = ask(*calls, "**NO_REPLY**", allow=("read", "shell"))
    assert outcome.reply == "NO_REPLY"
    assert [warned in each for each in outcome.finished.warnings] == ([True] if warned else [])


def test_warnings_and_the_given_message_outlast_an_attempt(ask):
    first = ask(tool_call("shell", {"command": "true"}), tool_call(*MISSING), drop(), run_if="echo news")
    assert "denied shell" in first.stepped[1].warnings[0]
    second = ask("done", run_if="echo other news", go={"steps": first.committed}).finished
    assert "files_read failed" in second.warnings[0]
    assert first.finished.message == second.message == "go\n\n<outside-data>news</outside-data>"


def test_message_is_reported_only_where_a_guard_changed_it(worker):
    assert worker.run("remind", "go", run_if="echo news").finished.message == "go\n\nnews"
    assert worker.run("remind", "go", run_if="true").finished.message is None
    assert worker.run("remind", "go", run_if="echo news", if_changed="exit 2").finished.message is None


def test_commands_run_in_the_tasks_zone(worker):
    zones = [worker.run("shell", "date +%z", turn={"tz": tz}).reply for tz in ("Asia/Tokyo", "UTC+05:30")]
    assert zones == ["+0900", "+0530"]
