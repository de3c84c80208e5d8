import json
import time

import pytest

from support.model_server import tool_call
from tickwork.common.records import Options
from tickwork.interfaces.cli.task_definition import FLAGS
from tickwork.scheduler.requests import run_request

REMIND = ("create", "--agent", "remind", "--message", "hi")
LATER = (*REMIND, "--name", "later", "--in", "1h")


def lines(*tasks):
    return "".join(json.dumps(task) + "\n" for task in tasks).encode()


def test_due_task_is_waited_for_and_printed_with_its_id_first(cli):
    task = cli.task(*REMIND)
    assert list(task.items())[1:3] == [("name", None), ("status", "completed")]
    assert (next(iter(task)), task["result"]) == ("id", "hi")


@pytest.mark.parametrize(
    ("flags", "tasks"), [(["--detach"], {}), ([], {"runOnCreate": False}), ([], {"enabled": False})]
)
def test_task_is_only_stored_when_a_flag_or_a_setting_says_so(cli, configure, flags, tasks):
    configure(tasks=tasks)
    assert cli.task(*REMIND, *flags)["status"] == "pending"


def test_task_for_later_says_when_it_fires_and_that_nobody_will_fire_it(cli):
    done = cli("task", *LATER)
    assert (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(json.loads(done.stdout)["scheduledFor"] // 1000)) in done.stderr
    )
    assert "No scheduler is running" in done.stderr


@pytest.mark.parametrize(("schedule", "status"), [("--in", "blocked"), ("--every", "pending")])
def test_bad_run_prints_the_task_and_exits_1_with_one_line(cli, schedule, status):
    cli.task("create", "--agent", "shell", "--message", "echo 'a\nb' >&2; exit 3", "--name", "bad", schedule, "1h")
    done = cli("task", "run", "bad", code=1)
    assert json.loads(done.stdout)["status"] == status
    assert done.stderr.endswith("[tool]: The command exited with code 3: a b\n")


def test_run_says_when_no_turn_took_place(cli):
    cli.task(*LATER, "--if", "false")
    assert "The turn was skipped" in cli("task", "run", "later").stderr
    assert "had already ended" in cli("task", "run", "later").stderr


def test_task_that_the_breaker_has_slowed_says_so(cli, configure):
    configure(agents={"paid": {"command": ["false"]}})
    cli.task("create", "--agent", "paid", "--message", "go", "--max-attempts", "1", "--name", "bad", "--every", "1m")
    waits = [json.loads(cli("task", "run", "bad", code=1).stdout)["waiting"] for _ in range(3)]
    assert waits[:2] == [None, None] and "at most hourly" in waits[2]


def test_hold_prints_the_result_so_far_and_exits_1_with_the_cause(cli, model, monkeypatch):
    monkeypatch.setattr(run_request, "HOLD_PATIENCE_MS", 0)
    model.stop()
    created = cli("task", "create", "--message", "hi", code=1)
    drained = cli("task", "run", "--all-pending", code=1)
    assert json.loads(created.stdout)["status"] == "pending"
    assert json.loads(drained.stdout)["completed"] == 0
    assert model.url in created.stderr and model.url in drained.stderr


def test_every_option_has_a_flag():
    assert set(Options.__struct_encode_fields__) <= {flag.field for flag in FLAGS}


def test_options_are_set_by_create_and_unset_by_edit(cli, configure, model, tmp_path):
    configure(agents={"default": {"url": model.url, "inputUsdPerMtok": 1}})
    plain = cli.task("create", "--message", "hi", "--in", "1h")
    options = {
        "context": ('{"a": 1}', {"a": 1}),
        "workdir": (tmp_path, str(tmp_path)),
        "allow": ("read, write", ["read", "write"]),
        "max-steps": (2, 2),
        "max-attempts": (7, 7),
        "timeout": ("90", 90_000),
        "max-cost-usd": (0.5, 0.5),
        "max-tokens": (9, 9),
        "if": ("true", "true"),
        "if-changed": ("date", "date"),
        "check": ("cat", "cat"),
        "catch-up": (4, 4),
        "max-late": ("1h", 3_600_000),
    }
    flags = [f"--{name}={typed}" for name, (typed, _) in options.items()]
    task = cli.task("create", "--message", "hi", "--in", "1h", "--fresh", "--no-repeat", *flags)
    field = {flag.name[2:]: flag.field for flag in FLAGS}
    assert [task[field[name]] for name in options] == [stored for _, stored in options.values()]
    edited = cli.task("edit", task["id"], "--allow", "shell", "--allow", "fetch")
    assert (edited["allow"], edited["fresh"], edited["noRepeat"]) == (["shell", "fetch"], True, True)
    assert cli.task("edit", task["id"], "--allow", "none")["allow"] == []
    unset = cli.task("edit", task["id"], "--unset", ",".join(options), "--unset", "fresh,no-repeat")
    assert all(unset[name] == plain[name] for name in Options.__struct_encode_fields__)


def test_edit_changes_a_cron_tasks_zone_or_expression_and_keeps_the_other(cli):
    cli.task(*REMIND, "--name", "n", "--cron", "0 9 * * *", "--tz", "Europe/Berlin")
    moved = cli.task("edit", "n", "--tz", "Asia/Tokyo")
    assert (moved["schedule"]["expression"], moved["scheduledFor"] % 86_400_000) == ("0 9 * * *", 0)
    assert cli.task("edit", "n", "--cron", "0 8 * * *")["schedule"]["tz"] == "Asia/Tokyo"


def test_file_is_loaded_with_flags_as_defaults_and_drained_as_a_group(cli, tmp_path):
    outsider = cli.task(*REMIND, "--detach")
    file = lines({"userMessage": "one"}, {"userMessage": "exit 2", "agent": "shell", "key": "b"})
    load = ("create", "--from", "-", "--group", "g", "--agent", "remind")
    assert cli.task(*load, stdin=b"\xef\xbb\xbf\r\n" + file) == {"created": 2, "group": "g"}
    assert cli.task(*load, stdin=file)["created"] == 0
    counts = cli.task("run", "--all-pending", "--group", "g", "--metrics-file", tmp_path / "m.prom", code=1)
    assert (counts["drained"], counts["completed"], counts["blocked"]) == (2, 1, 1)
    assert 'tickwork_runs_total{outcome="completed"} 1' in (tmp_path / "m.prom").read_text()
    results = [json.loads(line) for line in cli("task", "results", "--group", "g").stdout.splitlines()]
    assert [(each["key"], each["status"]) for each in results] == [("1", "completed"), ("b", "blocked")]
    assert len(cli.task("list", "--group", "g", "--json")) == 2
    assert cli.task("resume", "--group", "g") == {"resumed": 1, "group": "g"}
    assert cli.task("cancel", "--group", "g") == {"cancelled": 1, "group": "g"}
    assert cli.task("prune", "--older-than", "0") == {"pruned": 2}
    assert [task["id"] for task in cli.task("list", "--json")] == [outsider["id"]]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b'[\n{"userMessage": "a"}\n]', "JSON array"),
        (b'\n{\n  "userMessage": "a"\n}', "several lines"),
        (b'{"userMessage": "a"},\n{"userMessage": "b"}', "comma"),
        (b'{"userMessage": "a"}\r{"userMessage": "b"}\r', "carriage return"),
        (b'{"userMessage": "a"}\n\n{"userMessage": "b", "maxSteps": 0}', "Error: Line 3: maxSteps"),
    ],
)
def test_file_that_cannot_be_read_names_the_cause_and_stores_nothing(cli, file, cause):
    assert cause in cli("task", "create", "--from", "-", "--agent", "remind", stdin=file, code=1).stderr
    assert cli.task("list", "--json") == []


def test_tick_takes_its_limit_and_a_drain_takes_later_tasks_only_when_asked(cli):
    cli.task(*LATER)
    for _ in range(2):
        cli.task(*REMIND, "--detach")
    assert cli.task("tick", "--limit", 1)["completed"] == 1
    done = cli("task", "run", "--all-pending")
    assert (json.loads(done.stdout)["completed"], "1 for later" in done.stderr) == (1, True)
    assert cli.task("run", "--all-pending", "--include-future")["completed"] == 1


def test_task_is_found_by_name_or_prefix_and_listed_by_status(cli):
    task = cli.task(*LATER)
    assert cli.task("pause", "later")["status"] == "paused"
    assert cli.task("list", "--status", "failed,pending", "--json") == []
    assert cli.task("resume", task["id"][:10])["status"] == "pending"
    assert cli.task("cancel", task["id"])["status"] == cli.task("show", "later")["status"] == "cancelled"


def test_transcript_is_shown_for_a_run_and_a_session_until_that_is_deleted(cli, model):
    model.script = [tool_call("tasks_list"), "none\nat all"]
    task = cli.task("create", "--message", "count", "--session", "talk")
    (run,) = cli.task("runs", task["id"], "--steps", "--json")
    assert [step["role"] for step in run["steps"]] == ["user", "assistant", "tool", "assistant"]
    for shown in (cli("task", "runs", task["id"], "--steps"), cli("session", "show", "talk")):
        assert "call:      tasks_list {}\n" in shown.stdout
        assert "assistant: none\n             at all\n" in shown.stdout
    assert cli("task", "runs").stdout.endswith("none at all\n")
    assert json.loads(cli("session", "show", "talk", "--json").stdout)["history"] == [run["steps"]]
    assert "\ntalk " in cli("session", "list").stdout
    cli("session", "delete", "talk")
    assert json.loads(cli("session", "list", "--json").stdout) == []


def test_empty_id_names_no_session(cli):
    cli.task(*REMIND, "--session", "talk", "--detach")
    assert "no session" in cli("session", "delete", "", code=1).stderr


def test_preview_takes_the_first_milliseconds_but_no_seconds_or_year(cli):
    flags = ("preview", "--count", 1, "--json", "--from")
    assert cli.task(*flags, 0, "--cron", "@daily", "--tz", "Europe/Berlin")["slots"] == [82_800_000]
    assert cli.task(*flags, 5, "--every", "1s")["slots"] == [1005]
    for start, said in ((1_798_880_000, "looks like seconds"), (2027, "looks like a year")):
        assert said in cli("task", *flags, start, "--every", "1s", code=1).stderr


def test_preview_gives_slots_after_any_instant(cli):
    flags = ("preview", "--cron", "0 9 * * 1-5", "--tz", "Europe/Berlin", "--from", "2020-01-03 09:00", "--count", 1)
    assert cli.task(*flags, "--json")["slots"] == [1_578_297_600_000]
    assert cli("task", *flags).stdout.endswith("(Europe/Berlin)\n  Mon 2020-01-06 09:00 CET\n")
    assert "9999" not in cli("task", "preview", "--every", "3000d", "--count", 1000).stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((*REMIND, "--every", "0"), "longer than zero"),
        ((*REMIND, "--at", "1798880000"), "--at 1798880000 looks like seconds"),
        ((*REMIND, "--every", "0.1"), "--every: "),
        ((*REMIND, "--max-steps", "0"), "--max-steps must be at least 1"),
        ((*REMIND, "--max-tokens", "9" * 400), "--max-tokens must be"),
        ((*REMIND, "--max-cost-usd", "nan"), "--max-cost-usd must be"),
        ((*REMIND, "--timeout", "0"), "--timeout must be"),
        ((*REMIND, "--max-late", "soon"), "--max-late 'soon' is not a duration"),
        ((*REMIND, "--context", "[]"), "--context must be an object"),
        ((*REMIND, "--name", "\udcff"), "--name has bytes"),
        ((*REMIND, "--tz", "UTC"), "--tz is the zone of a schedule"),
        ((*REMIND, "--group", "g"), "Add --from"),
        ((*REMIND, "--from", "-"), "no placeholder"),
        ((*REMIND, "--state-dir", ""), "--state-dir is empty"),
        ((*REMIND, "--detatch"), "--detach"),
        (("create", "--from", "."), "A file has {{path}}"),
        (("create", "--from", "absent"), "No such file"),
        (("creat",), "`tickwork task create`"),
        (("edit", "later"), "Say what to change"),
        (("edit", "later", "--unset", "message"), "--unset cannot take"),
        (("edit", "later", "--if", "true", "--unset", "if"), "both set and unset"),
        (("run",), "either a task's ID"),
        (("run", "later", "--include-future"), "go with --all-pending"),
        (("cancel", "later", "--group", "g"), "either a task's ID"),
        (("show", "nobody"), "no task 'nobody'"),
        (("preview", "--every", "1h", "--from", "x"), "--from 'x'"),
        (("preview", "--every", "1h", "--count", "9" * 30), "--count must be"),
    ],
)
def test_bad_input_exits_1_in_two_lines_and_changes_nothing(cli, arguments, said):
    cli.task(*LATER)
    before = cli.task("list", "--json")
    done = cli("task", *arguments, code=1)
    assert said in done.stderr
    assert (done.stdout, len(done.stderr.splitlines()) <= 2) == ("", True)
    assert cli.task("list", "--json") == before
