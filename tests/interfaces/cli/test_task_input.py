"""The ways to give a message, to name a session, and to run a task again."""

import re

import pytest

from tickwork.interfaces.cli.task_definition import FLAGS

REMIND = ("create", "--agent", "remind", "--detach")
TEXT = "Grüße\n\n  伸ばす"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_message_comes_from_a_file_or_standard_input_however_it_was_saved(cli, tmp_path, encoding):
    data = f"{TEXT}\n".replace("\n", "\r\n").encode(encoding)
    (path := tmp_path / "message.md").write_bytes(data)
    for way in (["--message-file", path], ["--message-file", "-"], ["-"]):
        assert cli.task(*REMIND, *way, stdin=data)["userMessage"] == TEXT
    assert cli.task("edit", cli.task(*REMIND, "old")["id"], "--message-file", path)["userMessage"] == TEXT


@pytest.mark.parametrize(
    ("arguments", "stdin", "said"),
    [
        (["-"], "Grüße".encode("cp1252"), "not UTF-8"),
        (["-"], b"PK\x03\x04\0\0", "not UTF-8"),
        (["-"], b"\n", "empty"),
        (["-"], b"x" * 10**6, "too large"),
        (["one", "--message", "two"], b"", "twice"),
        (["-", "--from", "-"], b"a\nb", "not both"),
        (["--message-file", "-", "--from", "-"], b"a\nb", "not both"),
    ],
    ids=range(7),
)
def test_bad_message_is_refused_and_stores_nothing(cli, arguments, stdin, said):
    assert said in cli("task", *REMIND, *arguments, stdin=stdin, code=1).stderr
    assert cli.task("list", "--json") == []


def test_session_that_is_a_tasks_name_or_an_id_cut_short_is_refused_with_the_whole_id(cli):
    made = cli.task(*REMIND, "x", "--name", "briefing", "--every", "1h")["sessionId"]
    for session in ("notes-2027", "user10"):
        cli.task(*REMIND, "x", "--session", session)
    for typed, meant in (("briefing", made), (made[:10], made), ("notes", "notes-2027")):
        for command in ((*REMIND, "x"), ("list",), ("run", "--all-pending")):
            assert meant in cli("task", *command, "--session", typed, code=1).stderr
    for session in (made, "user1", "s"):
        assert cli.task(*REMIND, "x", "--session", session)["sessionId"] == session


def test_again_runs_a_copy_with_the_same_options_and_leaves_the_task(cli, deployment):
    first = cli.task("create", "echo x >> log", "--agent", "shell", "--name", "once", "--timeout", "1m")
    assert "--again" in cli("task", "run", "once").stderr
    copy = cli.task("run", "once", "--again")
    assert (copy["status"], copy["timeoutMs"], copy["name"]) == ("completed", 60_000, None)
    assert copy["sessionId"] != first["sessionId"]
    assert (deployment.home / "log").read_text() == "x\nx\n"
    assert cli.task("show", "once") == first


def test_copy_keeps_a_named_session_and_never_runs_a_rows_value(cli, deployment):
    flags = ("--agent", "shell", "--session", "talk", "--group", "g")
    cli.task("create", "echo {{text}}", "--from", "-", *flags, stdin=b"text\n$(touch ran)\n")
    cli.task("run", "--group", "g")
    copy = cli.task("run", cli.task("list", "--json")[0]["id"], "--again")
    assert (copy["result"], copy["sessionId"], copy["group"]) == ("$(touch ran)", "talk", None)
    assert not (deployment.home / "ran").exists()


def test_edit_adds_a_variable_and_keeps_the_zone_for_a_phrase(cli):
    task = cli.task("create", "true", "--agent", "shell", "--cron", "0 9 * * *", "--tz", "Asia/Tokyo", "--env", "A=1")
    edited = cli.task("edit", task["id"], "--env", "B=2", "--when", "weekdays at 8")
    assert (edited["env"], edited["schedule"]["tz"]) == ({"A": "1", "B": "2"}, "Asia/Tokyo")


@pytest.mark.parametrize("command", ["create", "edit"])
def test_help_has_each_option_once_in_sections_with_the_common_ones_first(cli, command):
    sections = cli("task", command, "--help").stdout.partition("Common options:")[2]
    assert "[MESSAGE]" not in sections and "[ID]" not in sections
    flags = re.findall(r"^  (--[a-z-]+)", sections, re.MULTILINE)
    assert flags[:3] == ["--message", "--message-file", "--when"]
    assert len(flags) == len(set(flags)) and {flag.name for flag in FLAGS} <= set(flags)
    assert not any(f"  {flag.name} " in sections.partition("Other options:")[2] for flag in FLAGS)
