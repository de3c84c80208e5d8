"""What the real programs are charged, and which limits they keep."""

import json
import time

import pytest

CLAUDE = pytest.mark.parametrize("agent", ["claude"], indirect=True)
CODEX = pytest.mark.parametrize("agent", ["codex"], indirect=True)
# Claude Code has a cheaper default model on a subscription than on a key.
CALL_USD = {"claude": 0.003, "codex": 0.006}


def spent_today(site):
    return json.loads(site.deployment.run("usage", "--json").stdout)["today"]["costUsd"]


@pytest.mark.parametrize("agent", ["claude", "codex"], indirect=True)
def test_cap_holds_on_a_subscription_and_on_codex(site):
    site.subscribe()
    site.server.script = [site.api.say("Done.")]
    (site.home / "rows.csv").write_text("text\n" + "row\n" * 6)
    load = (
        "--from",
        "rows.csv",
        "--group",
        "g",
        "--max-total-usd",
        str(1.2 * CALL_USD[site.agent]),
        "--agent",
        site.agent,
    )
    site.deployment.run("task", "create", *load, "--message", "{{text}}")
    assert "--max-total-usd" in site.deployment.run("task", "run", "--group", "g", code=1).stderr
    assert len(site.server.requests) == 2


@CODEX
def test_cost_limit_stops_codex(site):
    site.server.script = lambda request: site.api.run("sleep 1")
    assert site.create("--allow", "sandbox", "--max-cost-usd", "0.015", code=1)["lastErrorCategory"] == "budget"
    assert len(site.server.requests) == 3


@CODEX
def test_codex_has_the_price_of_the_tier_that_its_owner_set(site):
    site.configure(agents={"codex": {"cli": "codex", "model": "gpt-5.5"}})
    site.server.script = [site.api.say("Done.")]
    site.create()
    standard, config = spent_today(site), site.home / ".codex/config.toml"
    config.write_text(f'service_tier = "fast"\n{config.read_text()}')
    site.create()
    assert site.server.requests[-1]["service_tier"] == "priority"
    assert spent_today(site) - standard == pytest.approx(2.5 * standard)


@CLAUDE
def test_use_beyond_a_subscriptions_plan_counts_against_the_day(site):
    site.subscribe()
    site.api.use_overage(time.time() + 3 * 86_400)
    site.configure(budget={"dailyUsd": CALL_USD["claude"] / 2})
    site.server.script = [site.api.say("Done.")]
    (run,) = site.runs(site.create())
    assert (run["costUsd"], run.get("nominalUsd") or 0) == pytest.approx((CALL_USD["claude"], 0))
    assert spent_today(site) == pytest.approx(run["costUsd"])
    stopped = site.deployment.run("task", "create", "--agent", "claude", "--message", "More.", code=1)
    assert ("budget.dailyUsd" in stopped.stderr, len(site.server.requests)) == (True, 1)


@CLAUDE
def test_step_limit_beyond_the_plan_does_not_hold_the_agent(site):
    site.subscribe()
    site.api.use_overage(time.time() + 3 * 86_400)
    site.server.script = lambda request: site.api.call("Glob", {"pattern": "*"})
    task = site.create("--max-steps", "2", code=1)
    assert (task["status"], task["lastErrorCategory"]) == ("blocked", "steps")


@CODEX
def test_codex_pays_for_its_cache_writes(site):
    site.configure(agents={"codex": {"cli": "codex", "model": "claude-sonnet-4-5"}})
    site.api.usage = {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 1000}}
    site.server.script = [site.api.say("Done.")]
    site.create()
    assert spent_today(site) == pytest.approx((1000 * 3.75 + 100 * 15) / 1e6)


@CODEX
def test_codex_does_not_pay_for_a_tier_that_it_leaves_out(site):
    site.configure(agents={"codex": {"cli": "codex", "model": "gpt-4.1", "args": ["-c", "service_tier=fast"]}})
    site.server.script = [site.api.say("Done.")]
    site.create()
    assert "service_tier" not in site.server.requests[-1]
    assert spent_today(site) == pytest.approx((1000 * 2 + 100 * 8) / 1e6)
