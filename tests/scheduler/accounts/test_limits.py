"""Limits and prices with real workers. What was spent is what the provider's own ledger says."""

import time
from contextlib import suppress

import pytest

from support.dialects import Say
from support.model_server import USAGE, Charge, metered, reply, status, tool_call
from tickwork.scheduler import Scheduler, Waiting
from tickwork.scheduler.diagnostics import dashboard, usage
from tickwork.scheduler.requests.rights import Caller

PRICES = {"inputUsdPerMtok": 3, "outputUsdPerMtok": 15}
FIVE_CENTS = {"input": 1000, "output": 3133}
FOLLOW_UP = "tasks_schedule", {"userMessage": "again", "inSeconds": 0, "newSession": True}


@pytest.fixture
def priced(model, configure):
    configure(agents={"default": {"url": model.url, "maxConcurrent": 200, **PRICES}})
    return model


def cost(charge):
    return (3 * charge.input + 15 * charge.output) / 1e6


def billed(server):
    return sum(map(cost, server.ledger))


def assert_used_up(limit, server):
    assert limit <= billed(server) + 1e-9 < limit + max(map(cost, server.ledger))


def run(scheduler, message="work", **fields):
    return scheduler.run(scheduler.create({"userMessage": message, **fields}).id)


def drain(scheduler):
    """Until nothing more can run, follow-ups included."""
    while True:
        with suppress(Waiting):
            scheduler.drain()
        if all(task.waiting_for for task in scheduler.list(status="pending").items):
            return


def limits_sent(server):
    return [request.output_limit for request in server.requests]


def breeding(request):
    """Each turn makes two follow-ups, and then replies."""
    made = sum(message["role"] == "tool" for message in request.messages)
    name, arguments = FOLLOW_UP
    return metered(
        call=(name, arguments | {"userMessage": f"again {time.time_ns()}"}) if made < 2 else None, **FIVE_CENTS
    )


# Calls of unlike size


def test_default_budget_holds_when_long_answers_follow_short_ones(scheduler, priced):
    def answer(request):
        tokens = len(str(request)) * 3 // 4
        if request.messages[-1]["role"] == "tool":
            return metered(input=tokens, output=8000)
        return metered(input=tokens, output=8, call=("files_list", {}))

    priced.script = answer
    scheduler.create_many([{"userMessage": "row"}] * 600)
    drain(scheduler)
    assert_used_up(0.8 * 25, priced)
    assert {charge.output for charge in priced.ledger} == {8, 8000}, "no answer was cut"


def test_cap_holds_when_long_rows_follow_a_tiny_task(scheduler, priced):
    priced.script = [metered(output=5), metered(input=2000, output=12_000)]
    run(scheduler)
    scheduler.create_many([{"userMessage": "row"}] * 100, group="g", max_total_usd=2)
    drain(scheduler)
    del priced.ledger[0]
    assert_used_up(2, priced)


def test_answer_that_our_limit_cuts_is_asked_for_again_at_no_step_or_attempt(scheduler, priced):
    priced.script = [metered("the whole answer", output=50_000)]
    task = run(scheduler, maxSteps=1, maxAttempts=1)
    assert (task.status, task.result, limits_sent(priced)) == ("completed", "the whole answer", [8192, 32_768, None])
    assert scheduler.runs(task.id).items[0].cost_usd == pytest.approx(billed(priced))


def test_answer_that_the_agents_own_limit_cuts_is_not_asked_for_again(scheduler, model, configure):
    configure(agents={"default": {"url": model.url, "maxOutputTokens": 20_000, **PRICES}})
    model.script = [metered(output=50_000)]
    assert "maxOutputTokens" in run(scheduler, maxAttempts=1).last_error
    assert limits_sent(model) == [20_000]


@pytest.mark.parametrize(("most", "sent"), [(4096, [8192, 4096]), (0, [8192, 4096, None])])
def test_server_that_refuses_the_limit_gets_a_lower_one_or_none(scheduler, priced, most, sent):
    refusal = status(400, "max_tokens is too large for this model")
    priced.script = lambda request: refusal if (request.output_limit or 0) > most else metered()
    assert (run(scheduler, maxAttempts=1).status, limits_sent(priced)) == ("completed", sent)


def test_limit_leaves_room_for_the_agents_thinking_budget(scheduler, model, configure):
    configure(agents={"default": {"url": model.url, "params": {"thinking": {"budget_tokens": 20_000}}, **PRICES}})
    run(scheduler)
    assert limits_sent(model) == [28_192]


@pytest.mark.parametrize("prices", [{}, {"inputUsdPerMtok": 0}])
def test_free_model_is_sent_no_limit(scheduler, model, configure, prices):
    configure(agents={"default": {"url": model.url, **prices}})
    run(scheduler)
    assert limits_sent(model) == [None]


# A run's own limits


def hosted(configure, deployment, model, provider, name, **more):
    (secrets := deployment.state_dir / "secrets.env").touch(0o600)
    secrets.write_text("MODEL_KEY=dummy-key-of-no-account\n")
    url = model.url.removesuffix("/v1") if provider == "anthropic" else model.url
    configure(agents={"default": {"provider": provider, "url": url, "model": name, "apiKeyEnv": "MODEL_KEY", **more}})


def test_output_limit_is_what_the_tasks_money_covers(scheduler, model, configure, deployment):
    hosted(configure, deployment, model, "anthropic", "claude-opus-4-5")
    model.script = [Say("long", output=100_000)]
    assert run(scheduler, maxCostUsd=0.10).last_error_category == "budget"
    assert model.ledger == [Charge(100, 0.10 / 25e-6)]


def test_output_limit_is_what_is_left_of_the_tasks_tokens(scheduler, model):
    model.script = [metered(output=500)]
    assert (run(scheduler, maxTokens=50).last_error_category, limits_sent(model)) == ("budget", [50])


def test_token_limit_binds_a_server_that_does_not_count(scheduler, model):
    model.script = [tool_call("files_list", usage=None)]
    assert run(scheduler, maxTokens=3000).last_error_category == "budget"
    assert 1 <= len(model.requests) < 25


def test_cost_limit_fails_before_any_call_once_the_model_has_lost_its_price(scheduler, priced, configure):
    task = scheduler.create({"userMessage": "work", "maxCostUsd": 1})
    configure(agents={"default": {"url": priced.url}})
    assert "inputUsdPerMtok" in scheduler.run(task.id).last_error
    assert priced.requests == []


def test_cost_reported_for_one_model_does_not_pass_for_a_price_of_another(scheduler, model, configure):
    model.script = [reply(usage={**USAGE, "cost": 0.25})]
    gateway = {"url": model.url, "headers": {"x-team": "ours"}}
    # Such a caller's limit is checked only when the task runs.
    caller = Scheduler.on(scheduler.state, Caller(origin="webhook", trigger="webhook", owner=True))
    configure(agents={"default": gateway | {"model": "priced"}})
    run(scheduler)
    assert run(caller, maxCostUsd=1).status == "completed"
    configure(agents={"default": gateway | {"model": "other"}})
    assert "no known price" in run(caller, maxCostUsd=1).last_error


def test_resumed_task_has_its_limit_again(scheduler, priced):
    priced.script = [metered(input=40_000, call=("files_list", {}))]
    task = run(scheduler, maxCostUsd=0.1)
    scheduler.run(scheduler.resume(task.id).id)
    assert len(priced.ledger) == 2


# What is billed


def test_usage_that_comes_with_no_completion_is_charged(scheduler, priced, configure):
    configure(budget={"dailyUsd": 0.1}, tasks={"backoffMaxMs": 1})
    priced.script = [status(200, {"usage": {"prompt_tokens": 10_000, "completion_tokens": 0}})]
    scheduler.create_many([{"userMessage": "row " * 3000}] * 20)
    drain(scheduler)
    assert len(priced.requests) == 3
    assert usage.report(scheduler.state, 1).today.cost_usd == pytest.approx(0.09)


@pytest.mark.parametrize(
    ("provider", "name", "tier", "prices"),
    [
        ("openai", "gpt-5", "flex", (0.625, 5)),
        ("openai", "gpt-5", "priority", (2.5, 20)),
        ("anthropic", "claude-opus-4-8", "fast", (10, 50)),
    ],
)
def test_call_has_the_price_of_the_tier_that_served_it(
    scheduler, model, configure, deployment, provider, name, tier, prices
):
    hosted(configure, deployment, model, provider, name)
    model.script = [Say("done", output=1000, tier=tier)]
    (only,) = scheduler.runs(run(scheduler).id).items
    assert only.cost_usd == pytest.approx((100 * prices[0] + 1000 * prices[1]) / 1e6)


# What a task causes


def with_items(scheduler, **how):
    source = scheduler.create({"userMessage": "\n".join(map(str, range(40))), "agent": "remind"})
    scheduler.create_many([{"userMessage": "do {{item}}", "after": [source.id], "each": True, "name": "all"}], **how)


def test_items_stop_at_their_groups_cap_and_go_on_when_it_is_raised(scheduler, priced):
    priced.script = [metered(**FIVE_CENTS)]
    with_items(scheduler, group="g", max_total_usd=0.25)
    drain(scheduler)
    assert_used_up(0.25, priced)
    scheduler.edit_group("g", {"maxTotalUsd": 10})
    scheduler.drain()
    assert (scheduler.get("all").status, len(priced.ledger)) == ("completed", 40)


def test_follow_ups_stop_at_their_groups_cap_and_lose_no_step(scheduler, priced):
    priced.script = breeding
    scheduler.create_many([{"userMessage": "start"}], group="g", max_total_usd=0.25)
    drain(scheduler)
    assert_used_up(0.25, priced)
    waiting = scheduler.list(status="pending").items
    assert {(task.waiting_for, task.attempts) for task in waiting} == {("budget", 0)}
    priced.script = [metered(**FIVE_CENTS)]
    before = len(priced.requests)
    scheduler.edit_group("g", {"maxTotalUsd": 10})
    drain(scheduler)
    assert len(priced.requests) == before + len(waiting)
    assert any(request.messages[-1]["role"] == "tool" for request in priced.requests[before:])


def test_follow_ups_share_the_cost_limit_of_the_run_that_made_them(scheduler, priced):
    priced.script = breeding
    run(scheduler, maxCostUsd=0.4)
    drain(scheduler)
    assert_used_up(0.4, priced)


def test_follow_up_of_an_item_shares_that_items_token_limit(scheduler, priced):
    priced.script = [metered(input=6000, call=FOLLOW_UP), metered(input=6000)]
    source = scheduler.create({"userMessage": "only", "agent": "remind"})
    scheduler.create({"userMessage": "do {{item}}", "after": [source.id], "each": True, "maxTokens": 10_000})
    drain(scheduler)
    assert len(priced.ledger) == 2


def test_page_of_a_reply_shows_its_own_spend(scheduler, priced):
    priced.script = [metered(), metered(input=5000)]
    answer = scheduler.run(scheduler.reply(run(scheduler).id, "more").id)
    assert dashboard.summarize(scheduler, answer).spent.cost_usd == pytest.approx(cost(priced.ledger[1]))


@pytest.mark.parametrize(("owner", "ending"), [(True, "completed"), (False, "blocked")])
def test_only_the_owners_reply_has_a_fresh_cost_limit(scheduler, priced, owner, ending):
    priced.script = [metered(input=40_000)]
    caller = scheduler if owner else Scheduler.on(scheduler.state, Caller(origin="api", trigger="user", owner=False))
    task = scheduler.run(caller.create({"userMessage": "work", "maxCostUsd": 0.1, "allow": []}).id)
    assert scheduler.run(caller.reply(task.id, "more").id).status == ending


@pytest.mark.parametrize("derive", ["reply", "copy"])
def test_owners_reply_or_copy_stays_under_the_groups_cap(scheduler, priced, derive):
    priced.script = [metered(input=40_000)]
    scheduler.create_many([{"userMessage": "work", "name": "row"}], group="g", max_total_usd=0.1)
    drain(scheduler)
    derived = scheduler.reply("row", "more") if derive == "reply" else scheduler.copy("row")
    with pytest.raises(Waiting, match="--max-total-usd"):
        scheduler.run(derived.id)
    assert len(priced.ledger) == 1


def test_cancelling_a_group_reaches_all_that_it_caused(scheduler, priced):
    priced.script = breeding
    with_items(scheduler, group="g", max_total_usd=0.25)
    drain(scheduler)
    scheduler.reply("all", "more")
    other = scheduler.create({"userMessage": "apart"})
    assert scheduler.cancel_group("g") > 2
    assert scheduler.state.store.column("SELECT id FROM tasks WHERE completed_at IS NULL") == [other.id]


def test_usage_counts_all_that_a_task_caused_under_it(scheduler, priced):
    priced.script = [metered(call=FOLLOW_UP), metered()]
    with_items(scheduler)
    drain(scheduler)
    scheduler.run(scheduler.reply("all", "more").id)
    (line,) = usage.report(scheduler.state, 1).tasks
    assert (len(priced.ledger), line.cost_usd) == (43, pytest.approx(billed(priced)))


def test_usage_keeps_the_names_and_groups_of_pruned_tasks(scheduler, priced):
    priced.script = [metered()]
    run(scheduler, name="nightly")
    scheduler.create_many([{"userMessage": "row"}] * 3, group="g")
    drain(scheduler)
    before = usage.report(scheduler.state, 1).tasks
    assert scheduler.prune(0) == 4
    assert [(line.label, line.tasks) for line in before] == [("g", 3), ("nightly", 1)]
    assert usage.report(scheduler.state, 1).tasks == before


def test_group_that_was_pruned_leaves_its_spend_to_no_later_one(scheduler, priced):
    priced.script = [metered(input=40_000)]
    for _ in range(2):
        scheduler.create_many([{"userMessage": "row"}], group="g", max_total_usd=0.1)
        drain(scheduler)
        assert scheduler.prune(0) == 1
