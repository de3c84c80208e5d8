"""What each grant, limit and ending means for the real programs."""

import json
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest

from support.coding_apis import calls_paid_for
from support.model_server import ModelServer, hang
from support.repositories import write
from support.servers import eventually

BOTH = pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
CLAUDE = pytest.mark.parametrize("agent", ["claude"], indirect=True)
CALL_USD = 0.006


@BOTH
def test_with_the_default_grants_it_reads_and_changes_nothing(site):
    api, file = site.api, site.repo.path / "answer.txt"
    claude = site.agent == "claude"
    read = (
        api.call("Read", {"file_path": str(file)})
        if claude
        else api.bridged("tickwork", "files_read", {"path": str(file)})
    )
    site.in_steps(read, api.run("touch made"), api.write(site.repo.path / "made", "x"), api.say("Done."))
    before = site.repo.snapshot()
    task = site.create(message="/clear is no command here")
    assert "41" in site.results()[0]
    assert site.repo.snapshot() == before
    assert site.runs(task)[0]["warnings"] or not claude


@CLAUDE
def test_read_opens_no_hidden_or_key_file(site):
    names = (".env", "deploy.pem", "../state/secrets.env")
    write(site.repo.path, dict.fromkeys(names[:2], "TOKEN=DUMMY"))
    reads = [site.api.call("Read", {"file_path": str(site.repo.path / name)}) for name in names]
    site.in_steps(*reads, site.api.call("Grep", {"pattern": "TOKEN", "output_mode": "content"}), site.api.say("Done."))
    site.create()
    assert len(site.results()) == 4
    assert not any("TOKEN=" in result for result in site.results())


@BOTH
def test_write_edits_a_file(site):
    site.in_steps(site.api.write(site.repo.path / "made", "x\n"), site.api.say("Done."))
    site.create("--allow", "read,write")
    assert (site.repo.path / "made").read_text() == "x\n"


@BOTH
@pytest.mark.parametrize("grants", ["sandbox,net", "shell"])
def test_commands_with_a_network_get_neither_the_sign_in_nor_its_address(site, grants):
    with ModelServer() as server:
        site.in_steps(site.api.run(f"bash -c ': > /dev/tcp/127.0.0.1/{server.port}' && env"), site.api.say("Done."))
        site.create("--allow", grants)
    (seen,) = site.results()
    assert "TICKWORK_TASK_ID=" in seen
    assert not any(word in seen for word in ("dummy-key", "ANTHROPIC", "SCRIPTED_KEY", "BRIDGE"))


@BOTH
def test_fetch_tasks_and_mcp_servers_are_those_of_a_model(site):
    api = site.api
    script = Path(__file__).parents[2] / "workers/tools/scripted_mcp_server.py"
    site.configure(mcpServers={"notes": {"command": sys.executable, "args": [str(script)]}})
    site.in_steps(
        api.bridged("tickwork", "fetch", {"url": f"{site.server.url}/models"}),
        api.bridged("tickwork", "tasks_schedule", {"userMessage": "Later.", "inSeconds": 3600, "name": "later"}),
        api.bridged("notes", "say_it", {"count": 1, "label": "hello"}),
        api.say("Done."),
    )
    site.create("--allow", "fetch,tasks,mcp:notes")
    private, _, echoed = site.results()
    assert "allowPrivate" in private
    assert "hello" in echoed
    assert site.deployment.task("show", "later")["agent"] == site.agent


@BOTH
def test_each_slot_is_a_new_conversation_that_is_shown_the_sessions_turns(site):
    site.in_steps(site.api.run("true"), site.api.say("The word is heron."))
    site.create("--session", "s", "--allow", "sandbox", message="Choose a word.")
    site.create("--session", "s", "--allow", "sandbox", message="Say it again.")
    assert site.api.results(site.server.requests[2]) == []
    assert "The word is heron." in json.dumps(site.server.requests[2])


@BOTH
def test_a_timeout_resumes_the_conversation_and_counts_each_call_once(site):
    api = site.api
    site.configure(tasks={"backoffInitialMs": 10})
    site.server.script = [api.run("echo 1 >> log"), hang(), api.say("Done.")]
    task = site.create("--worktree", "--timeout", "15s")
    first, second = site.runs(task)
    assert (first["errorCategory"], second["outcome"]) == ("timeout", "completed")
    assert first["branch"] == second["branch"]
    assert len(site.results()) == 1
    assert calls_paid_for(site, [first, second]) == [2, 1]


@BOTH
@pytest.mark.parametrize("during", ["call", "tool"])
def test_a_cancel_counts_the_call_that_it_cuts_off_and_no_other(site, during):
    api = site.api
    site.server.script = [api.run("true"), hang() if during == "call" else api.run("touch begun; sleep 100")]
    with site.deployment.serving():
        task = site.create("--allow", "sandbox", "--in", "1s")
        site.server.wait_for(2)
        eventually(lambda: during == "call" or (site.repo.path / "begun").exists())
        time.sleep(1)  # Codex tells of a call only in its log, which is read now and then.
        site.deployment.task("cancel", task["id"])
        eventually(lambda: site.runs(task)[0]["outcome"] == "cancelled")
    assert calls_paid_for(site, site.runs(task)) == [2]


@BOTH
def test_a_conversation_that_the_program_has_lost_starts_again(site):
    site.server.script = [site.api.say("Done.")]
    records = site.home / (".claude/projects" if site.agent == "claude" else ".codex")
    keep = "! -name config.toml"
    task = site.create("--check", f"test -e seen || {{ touch seen; find {records} -type f {keep} -delete; false; }}")
    assert "Fix the answer." in json.dumps(site.server.requests[-1])
    (run,) = site.runs(task)
    assert "started again" in run["warnings"][0]
    assert run["outputTokens"] == 200


@BOTH
@pytest.mark.parametrize(
    ("refusal", "category"),
    [
        ((401, "authentication_error", "Bad key"), "auth"),
        ((400, "invalid_request_error", "No such thing"), "tool"),
    ],
)
def test_an_error_has_its_true_class(site, refusal, category):
    site.server.script = [site.api.error(*refusal)]
    assert site.create("--max-attempts", "1", code=1)["lastErrorCategory"] == category


@BOTH
def test_an_overloaded_server_costs_no_attempt(site):
    site.configure(tasks={"backoffInitialMs": 10})
    site.server.script = [site.api.error(529, "overloaded_error", "Overloaded"), site.api.say("Done.")]
    assert site.create("--max-attempts", "1")["result"] == "Done."


@BOTH
def test_giving_up_is_a_failure_that_keeps_its_branch(site):
    site.in_steps(site.api.run("touch begun"), site.api.say("TASK_FAILED: too hard"))
    task = site.create("--worktree", code=1)
    assert "TASK_FAILED:" in json.dumps(site.server.requests[0])
    assert task["lastErrorCategory"] == "gave_up"
    assert "begun" in site.repo.files(site.runs(task)[0]["branch"])
    assert site.left_behind() == []


@BOTH
def test_a_reply_must_fit_its_schema(site):
    write(site.home, {"schema.json": '{"type": "object", "required": ["n"]}'})
    site.server.script = [site.api.say("One."), site.api.say('{"n": 1}')]
    assert json.loads(site.create("--schema", site.home / "schema.json")["result"]) == {"n": 1}


@CLAUDE
@pytest.mark.parametrize(
    ("limit", "category"),
    [(("--max-cost-usd", "0.015"), "budget"), (("--max-tokens", "3000"), "budget"), (("--max-steps", "3"), "steps")],
)
def test_a_run_limit_stops_claude(site, limit, category):
    site.server.script = lambda request: site.api.run("sleep 0.5")
    assert site.create("--allow", "sandbox", *limit, code=1)["lastErrorCategory"] == category
    assert len(site.server.requests) == 3


@BOTH
def test_spend_on_a_key_counts_against_the_day(site):
    site.configure(budget={"dailyUsd": CALL_USD})
    site.server.script = [site.api.say("Done.")]
    site.create()
    stopped = site.deployment.run("task", "create", "--agent", site.agent, "--message", "More.", code=1)
    assert "budget.dailyUsd" in stopped.stderr
    assert len(site.server.requests) == 1


@BOTH
def test_the_days_budget_stops_a_turn_midway_and_it_goes_on_with_each_call_counted_once(site):
    site.configure(budget={"dailyUsd": 1.5 * CALL_USD})
    site.server.script = lambda request: site.api.run("sleep 2")
    flags = ("--agent", site.agent, "--allow", "sandbox", "--workdir", site.repo.path, "--message", "Go on.")
    assert "budget.dailyUsd" in site.deployment.run("task", "create", "--name", "job", *flags, code=1).stderr
    assert len(site.server.requests) == 2

    site.configure(budget={"dailyUsd": 10 * CALL_USD})
    site.server.script = [site.api.say("Done.")]
    task = site.deployment.task("run", "job")
    assert (task["result"], len(site.server.requests)) == ("Done.", 3)
    assert [run["outputTokens"] for run in site.runs(task)] == [200, 100]


@BOTH
def test_every_call_of_turns_that_meet_the_budget_together_is_counted(site):
    site.configure(budget={"dailyUsd": 3.3 * CALL_USD})
    site.server.script = lambda request: time.sleep(1.5) or site.api.run("true")
    with site.deployment.serving():
        tasks = [site.create("--in", "1s", "--allow", "sandbox") for _ in range(3)]
        eventually(lambda: all(site.show(task)["waitingFor"] == "budget" for task in tasks))
    counted = sum(calls_paid_for(site, [run for task in tasks for run in site.runs(task)]))
    assert counted >= len(site.server.requests)


@BOTH
def test_it_makes_no_call_while_the_money_is_set_aside_for_another(site):
    api, answer = site.api, threading.Event()
    site.configure(budget={"dailyUsd": 2.5 * CALL_USD})
    refusal = api.error(400, "invalid_request_error", "No")
    site.server.script = [api.say("Ready.")]
    site.create()

    def script(request):
        if "The other task." in json.dumps(request):
            return hang(answer, refusal)
        return api.say("Done.") if api.results(request) else api.run("sleep 1")

    site.server.script = script
    with site.deployment.serving():
        site.create("--in", "1s", message="The other task.")
        site.server.wait_for(2)
        task = site.create("--in", "1s", "--allow", "sandbox")
        site.server.wait_for(3)
        time.sleep(8)
        assert len(site.server.requests) == 3
        answer.set()
        eventually(lambda: site.show(task)["status"] == "completed")
    assert len(site.runs(task)) == 1


@CLAUDE
def test_a_subscription_is_outside_the_daily_budget_and_a_stored_key_is_used_only_if_named(site):
    site.subscribe()
    site.configure(budget={"dailyUsd": CALL_USD / 10})
    with (site.state / "secrets.env").open("a") as file:
        file.write("ANTHROPIC_API_KEY=dummy-stored-key\n")
    site.server.script = [site.api.say("Done.")]
    runs = [site.runs(site.create())[0] for _ in range(2)]
    assert all(run["costUsd"] == 0 and run["nominalUsd"] > CALL_USD / 10 for run in runs)
    assert "x-api-key" not in site.server.requests[-1].headers
    site.configure(agents={"claude": {"cli": "claude", "apiKeyEnv": "ANTHROPIC_API_KEY"}})
    assert site.runs(site.create())[0]["costUsd"] == pytest.approx(CALL_USD)
    assert site.server.requests[-1].headers["x-api-key"] == "dummy-stored-key"


@BOTH
def test_init_tries_a_real_edit_and_doctor_checks_the_sign_in(site):
    site.server.script = [site.api.say("Done, honestly.")]
    assert "Nothing was saved" in site.deployment.run("init", "--cli", site.agent, code=1).stderr
    site.in_steps(site.api.run("echo hello > hello.txt"), site.api.say("Done."))
    site.deployment.run("init", "--cli", site.agent, "--no-service")
    assert json.loads((site.state / "config.json").read_text())["agents"]["default"] == {"cli": site.agent}

    def findings():
        done = site.deployment.run("doctor", "--json", code=None)
        return {finding["check"]: finding for finding in json.loads(done.stdout)["findings"]}

    assert findings()["agent default"]["level"] == findings()["sandbox"]["level"] == "ok"
    del site.deployment.env["ANTHROPIC_API_KEY"]
    shutil.rmtree(site.home / ".codex")
    assert "login" in findings()["agent default"]["fix"]
