"""What the commands on a group say to a person at a terminal."""

import json

import pytest

from tickwork.interfaces.cli import history, task_display, terminal

ROWS = b"id,text\na,Good\nb,Bad\n"
LOAD = ("task", "create", "--from", "-", "--group", "g", "--agent", "remind", "--message", "Rate {{text}}")


@pytest.fixture
def screen(cli, monkeypatch):
    """The command, whose standard output is taken for a terminal."""
    for module in (terminal, task_display, history):
        monkeypatch.setattr(module, "on_terminal", lambda: True)
    return cli


def test_each_command_says_what_it_did_and_how_the_group_stands(screen):
    screen(*LOAD, stdin=ROWS)
    assert screen("task", "pause", "--group", "g").stdout == "Paused 2 tasks.\nGroup g: 2 paused.\n"
    assert screen("task", "resume", "--group", "g").stdout == "Resumed 2 tasks.\nGroup g: 2 pending.\n"
    assert screen("task", "run", "--group", "g").stdout.splitlines() == [
        "This run: 2 completed.",
        "Group g: 2 completed.",
        "Results: tickwork task results --group g -o results.xlsx",
    ]
    assert screen("task", "cancel", "--group", "g").stdout == "Cancelled 0 tasks.\nGroup g: 2 completed.\n"
    assert screen("task", "tick").stdout == "No task was run.\n"
    assert screen("task", "prune", "--older-than", "1d").stdout == "Removed 0 tasks.\n"


@pytest.mark.parametrize("command", ["pause", "resume", "cancel", "run"])
def test_json_is_still_there_for_the_asking(screen, command):
    screen(*LOAD, "--paused", stdin=ROWS)
    assert isinstance(json.loads(screen("task", command, "--group", "g", "--json").stdout), dict)


def test_a_load_an_edit_and_the_results_are_put_in_words(screen):
    assert screen(*LOAD, "--dry-run", stdin=ROWS).stdout == "First message: Rate Good\n"
    assert screen(*LOAD, stdin=ROWS).stdout == "Added 2 tasks to the group g.\n"
    assert screen("task", "edit", "--group", "g", "--fresh").stdout == "Edited 2 tasks.\nGroup g: 2 pending.\n"
    assert screen("task", "edit", "--group", "g", "--max-total-usd", "1").stdout.startswith("Group g: 2 pending.")
    screen("task", "run", "--group", "g")
    assert screen("task", "results", "--group", "g").stdout.splitlines()[1].split() == [
        "1",
        "completed",
        "Rate",
        "Good",
    ]


def test_a_file_with_only_a_header_is_called_that_at_once(screen):
    said = screen(*LOAD, stdin=b"id,text\n")
    assert not said.stdout and "a header and no rows" in said.stderr and "Nothing was added" in said.stderr
