"""Chains, approvals and replies through the command, with real workers."""

import json
import re

import pytest

from support.bot_api import TOKEN, BotApi
from support.model_server import tool_call
from support.repositories import Repo


def test_three_commands_send_one_digest_for_each_slot_with_only_that_slots_items(
    deployment, scheduler, configure, model
):
    def answer(request):
        found = re.findall(r"link-\w+", request.last)
        return f"summary of {found[0]}" if request.last.startswith("Summarize") else f"digest of {' '.join(found)}"

    model.script = answer
    with BotApi() as bot:
        configure(telegram=bot.settings)
        deployment.env["TELEGRAM_BOT_TOKEN"] = TOKEN
        script = deployment.home / "new-links.sh"
        deployment.task(
            "create", "--name", "feeds", "--agent", "shell", "--cron", "0 7 * * *", "--message", "./new-links.sh"
        )
        deployment.task(
            "create",
            "--name",
            "read",
            "--after",
            "feeds",
            "--each",
            "--allow",
            "fetch",
            "--message",
            "Summarize {{item}}",
        )
        deployment.task(
            "create",
            "--name",
            "digest",
            "--after",
            "read",
            "--notify",
            "telegram",
            "--message",
            "Write one digest from these.",
        )
        for links in ("link-a link-b link-c", "link-d link-e"):
            script.write_text(f"#!/bin/sh\nprintf '%s\\n' {links}\n")
            script.chmod(0o700)
            assert "✓ digest" in deployment.run("task", "run", "feeds").stderr
        first, second = bot.texts
    assert "digest of link-a link-b link-c" in first and "digest of link-d link-e" in second and "link-a" not in second
    assert "summary of" not in str(model.requests[-1].messages[:-1]), "the first slot's input is not in the history"


def test_command_gets_replies_on_standard_input_and_an_item_is_never_run_as_code(cli, deployment):
    cli.task(
        "create", "--name", "list", "--agent", "shell", "--detach", "--message", "echo 'a b'; echo '$(touch owned)'"
    )
    cli.task(
        "create", "--name", "each", "--after", "list", "--each", "--agent", "shell", "--message", 'echo "<{{item}}>"'
    )
    cli.task("create", "--name", "count", "--after", "list", "--after", "each", "--agent", "shell", "--message", "cat")
    assert cli.task("run", "--all-pending")["completed"] == 3
    assert cli.task("show", "count")["result"] == 'a b\n$(touch owned)\n["<a b>","<$(touch owned)>"]'
    assert not (deployment.home / "owned").exists()


def test_python_function_gets_its_inputs(cli, deployment, configure):
    (deployment.home / "joining.py").write_text("def run(turn):\n    return '+'.join(turn.inputs)\n")
    configure(agents={"join": {"python": "joining:run"}})
    for name in "ab":
        cli.task("create", "--name", name, "--agent", "remind", "--message", name.upper())
    assert cli.task("create", "--agent", "join", "--after", "b", "--after", "a", "--message", "-")["result"] == "B+A"


def test_command_after_a_worktree_turn_is_told_its_branch(cli, deployment):
    repository = Repo(deployment.home / "repository", {"README": "hello"})
    worktree = ["--agent", "shell", "--worktree", "--workdir", repository.path, "--detach"]
    cli.task("create", "--name", "edit", *worktree, "--message", "echo new > file")
    cli.task("create", "--name", "push", "--after", "edit", "--agent", "shell", "--message", 'echo "$TICKWORK_BRANCH"')
    cli.task("edit", "push", "--ask", "run")
    cli("task", "run", "edit", code=1)
    (approval,) = json.loads(cli("approvals", "--json").stdout)
    cli("approve", approval["id"])
    cli.task("run", "push")
    branch = cli.task("show", "push")["result"]
    assert repository.git("show", f"{branch}:file") == "new" and approval["arguments"]["branch"] == branch


def test_empty_ask_is_refused(cli):
    assert "--ask is empty" in cli("task", "create", "hi", "--agent", "remind", "--ask", "", code=1).stderr


@pytest.mark.parametrize(
    ("what", "said"),
    [("job", "The owner denied it: Not today."), ("first", "job. The owner denied it"), ("--all-pending", "1 denied")],
)
def test_run_exits_1_for_a_denied_one_shot(cli, scheduler, what, said):
    scheduler.create({"userMessage": "hi", "agent": "remind", "name": "first"})
    scheduler.create({"userMessage": "hi", "agent": "remind", "name": "job", "ask": ["run"], "after": ["first"]})
    cli("task", "run", "job", code=1)
    scheduler.deny(scheduler.approvals()[0].id, "Not today.")
    assert said in cli("task", "run", what, code=1).stderr
    assert scheduler.get("job").status == "cancelled"


def test_run_exits_1_for_a_one_shot_whose_approval_lapsed(cli, scheduler):
    cli("task", "create", "hi", "--agent", "remind", "--name", "job", "--ask", "run", code=1)
    later = scheduler.approvals()[0].expires_at + 1
    scheduler.state.clock = lambda: later
    assert scheduler.run("job").status == "failed"
    assert "Nobody approved it" in cli("task", "run", "job", code=1).stderr


def test_run_exits_0_for_a_task_that_the_owner_cancelled(cli, scheduler):
    scheduler.cancel(scheduler.create({"userMessage": "hi", "agent": "remind", "name": "job", "ask": ["run"]}).id)
    assert "The task is cancelled." in cli("task", "run", "job").stderr


def test_run_and_drain_exit_1_if_a_part_of_the_chain_failed(cli):
    cli.task("create", "--name", "a", "--agent", "remind", "--every", "1h", "--message", "fine")
    cli.task("create", "--name", "b", "--after", "a", "--agent", "shell", "--message", "echo broken >&2; exit 3")
    cli.task("create", "--name", "c", "--after", "b", "--agent", "remind", "--message", "never")
    said = cli("task", "run", "a", code=1).stderr
    assert re.search(r"✓ a .*\n└─ ✗ b .*\n   └─ – c ", said) and "A part of the chain failed: b" in said
    assert cli.task("run", "--all-pending")["drained"] == 0
    assert cli.task("run", "--all-pending", "--include-future", code=1)["blocked"] == 1


def test_running_a_follower_whose_parent_is_not_due_says_so(cli):
    cli.task("create", "--name", "a", "--agent", "remind", "--in", "1h", "--message", "later")
    cli.task("create", "--name", "b", "--after", "a", "--agent", "remind", "--message", "after")
    assert "It waits for a to end" in cli("task", "run", "b", code=1).stderr


CHAIN = """
[tasks.digest]
agent = "shell"
after = ["read"]
message = "cat"

[tasks.read]
agent = "remind"
after = "feeds"
each = true
message = "{{item}}!"

[tasks.feeds]
agent = "shell"
cron = "0 7 * * *"
message = "seq 2"
"""


def test_task_file_holds_a_chain_in_any_order_and_its_export_applies_elsewhere(cli, deployment, tmp_path):
    (file := deployment.home / "tasks.toml").write_text(CHAIN)
    cli("apply", file)
    before = cli.task("list", "--json")
    cli("apply", file)
    assert cli.task("list", "--json") == before
    (exported := deployment.home / "exported.toml").write_text(cli("export").stdout)
    other = type(cli)(tmp_path / "other")
    other("apply", exported)
    other.task("run", "feeds")
    assert other.task("show", "digest")["result"] == '["1!","2!"]'


def test_task_file_with_a_cycle_is_refused_even_in_a_dry_run(cli, deployment):
    (file := deployment.home / "tasks.toml").write_text(CHAIN.replace('cron = "0 7 * * *"', 'after = "digest"'))
    for flags in (["--dry-run"], []):
        assert "cycle" in cli("apply", file, *flags, code=1).stderr
    assert cli.task("list", "--json") == []


def test_call_runs_only_once_it_is_approved_and_a_reply_goes_on_from_there(cli, deployment, model):
    model.script = [tool_call("shell", {"command": "echo once >> made"}), "Made it.", "Yes."]
    said = cli("task", "create", "--name", "make", "--ask", "shell", "--message", "Make it.", code=1).stderr
    (approval,) = json.loads(cli("approvals", "--json").stdout)
    assert f"tickwork approve {approval['id']}" in said and not (deployment.home / "made").exists()
    assert (approval["tool"], approval["arguments"]) == ("shell", {"command": "echo once >> made"})
    assert 'command: "echo once >> made"' in cli("approvals").stdout
    cli("approve", approval["id"])
    assert "approved already" in cli("deny", approval["id"], code=1).stderr
    assert cli.task("run", "make")["result"] == "Made it." and (deployment.home / "made").read_text() == "once\n"
    assert cli.task("reply", "make", "Are you sure?")["result"] == "Yes."
    assert [each["content"] for each in model.requests[-1].messages[-2:]] == ["Made it.", "Are you sure?"]


def test_follower_outlives_a_parent_that_the_file_has_replaced(cli, deployment):
    (file := deployment.home / "tasks.toml").write_text(CHAIN)
    cli("apply", file)
    replaced = CHAIN.replace("feeds", "sources").replace("[tasks.sources]", "[tasks.sources]\nmax-attempts = 5")
    file.write_text(replaced + '[tasks.spare]\nmessage = "-"\npaused = true\n')
    cli("apply", file, "--prune")
    cli.task("run", "sources")
    assert [cli.task("show", name)["status"] for name in ("feeds", "read")] == ["cancelled", "pending"]
    assert cli.task("show", "digest")["result"] == '["1!","2!"]'
