"""One suite for both wires: our own client, and each provider's real SDK against a scripted server."""

import json
import os
import re
import signal
import time
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from zoneinfo import ZoneInfo

import psutil
import pytest
from msgspec.structs import replace

from support.dialects import ANSWERED_BY, SIGNATURE, Say, call, call_ids, refuse
from support.model_server import ModelServer, drop, events, gzipped, hang, reply, status, stream
from support.worker_process import WorkerProcess
from tickwork.common.records import Step, ToolCall, Usage
from tickwork.workers import providers
from tickwork.workers.agents.wires import wire
from tickwork.workers.protocol import Answer
from tickwork.workers.secrets import Secrets
from tickwork.workers.specs import Agent
from tickwork.workers.turn.attempt import Failed

KEY = "sk-the-model-key-0123456789"
STRAY = "sk-meant-for-another-server"
ENV = {"MODEL_KEY": KEY, "GATEWAY": "gw-0123456789", "ANTHROPIC_AUTH_TOKEN": STRAY, "OPENAI_API_KEY": STRAY}
MODELS = {
    None: "scripted",
    "anthropic": "claude-sonnet-5-6",
    "openai": "gpt-6-luna",
    "gemini": "gemini-3.8-flash",
    "openrouter": "anthropic/claude-sonnet-4.6",
    "groq": "openai/gpt-oss-20b",
    "mistral": "mistral-small-latest",
    "deepseek": "deepseek-flash",
    "xai": "grok-4.3",
}
MAIN = (None, "anthropic", "openai", "gemini")
SCHEMA = {"type": "object", "properties": {"stars": {"type": "integer", "maximum": 5}}, "required": ["stars"]}

every_wire = pytest.mark.parametrize("provider", MODELS)
main_wires = pytest.mark.parametrize("provider", MAIN)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with WorkerProcess(tmp_path_factory.mktemp("state"), ENV) as process:
        yield process


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def agent_at(server, provider, **more):
    return Agent(
        **{"provider": provider, "url": server.url, "model": MODELS[provider], "api_key_env": "MODEL_KEY"} | more
    )


@pytest.fixture
def ask(worker, server, provider):
    def ask(*script, agent=None, **more):
        server.script = script
        server.requests.clear()
        worker.configure(model=agent_at(server, provider, **agent or {}))
        return worker.run("model", "hello", **more)

    return ask


def test_each_offered_provider_is_in_this_suite():
    assert set(providers.OFFERED) < set(MODELS)


def test_worker_loads_no_library_until_a_turn_needs_it(server, tmp_path):
    def loaded():
        return {name for name in ("pydantic_core", "rpds") for each in process.memory_maps() if name in each.path}

    with WorkerProcess(tmp_path, ENV) as worker:
        process, server.script = psutil.Process(worker.process.pid), [Say("hi")]
        worker.configure(own=agent_at(server, None), hosted=agent_at(server, "openai"))
        assert (worker.run("own", "hello").reply, loaded()) == ("hi", set())
        assert worker.run("hosted", "hello").reply == "hi" and "pydantic_core" in loaded()


@every_wire
def test_reply_comes_with_its_model_and_usage_and_only_the_agents_key_is_sent(ask, server, provider):
    outcome = ask(Say("hi", thought="let me see"))
    finished = outcome.finished
    assert (outcome.reply, finished.model, finished.warnings, finished.message) == ("hi", ANSWERED_BY, (), None)
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (100, 10)
    assert bool(outcome.usage.cost_usd) == bool(provider)
    (request,) = server.requests
    assert KEY in str(request.headers) and STRAY not in str(request.headers)
    assert "hello" in str(request) and "Local time now" in str(request)


@pytest.mark.parametrize(
    ("provider", "path"),
    [
        ("openai", "/v1/responses"),
        ("anthropic", "/v1/messages"),
        ("gemini", "/v1beta/models/gemini-3.8-flash:generateContent"),
        ("groq", "/openai/v1/chat/completions"),
    ],
)
def test_provider_is_spoken_to_in_its_own_api(ask, server, path):
    ask(Say("hi"))
    assert server.requests[0].path.partition("?")[0] == path


@pytest.mark.parametrize(
    ("provider", "typed", "asked"),
    [
        ("azure", "/", "/openai/v1/chat/completions"),
        ("azure", "/openai/deployments/m/chat/completions?api-version=2025-01-01", "/openai/v1/chat/completions"),
        ("azure-responses", "", "/openai/v1/responses"),
        ("snowflake", "", "/api/v2/cortex/v1/chat/completions"),
        ("cloudflare", "/client/v4/accounts/7", "/client/v4/accounts/7/ai/v1/chat/completions"),
        ("cloudflare", "/client/v4/accounts/7/ai/v1", "/client/v4/accounts/7/ai/v1/chat/completions"),
    ],
)
def test_accounts_address_is_taken_as_its_console_shows_it(worker, server, provider, typed, asked):
    server.script = [Say("hi")]
    url = server.url.removesuffix("/v1") + typed
    worker.configure(model=Agent(provider=provider, url=url, model="m", api_key_env="MODEL_KEY"))
    assert (worker.run("model", "hello").reply, server.requests[0].path) == ("hi", asked)


def test_url_at_a_providers_host_is_that_provider_with_its_usual_key(server, tmp_path):
    server.script = [Say("hi")]
    env = {"http_proxy": server.url.removesuffix("/v1"), "no_proxy": "", "OPENAI_API_KEY": KEY}
    with WorkerProcess(tmp_path, env) as worker:
        worker.configure(model=Agent(url="http://api.openai.com/v1", model="gpt-6-luna"))
        assert worker.run("model", "hello").reply == "hi"
    (request,) = server.requests
    assert (request.path, request["store"]) == ("http://api.openai.com/v1/responses", False)
    assert request.headers["Authorization"] == f"Bearer {KEY}"


@every_wire
def test_tools_are_offered_and_run(ask, server, tmp_path):
    (tmp_path / "a.txt").write_text("the first file")
    both = Say("Looking.", calls=(("files_list", {}), ("files_read", {"path": "a.txt"})))
    outcome = ask(both, Say("done"), workdir=str(tmp_path))
    assert (outcome.reply, outcome.finished.warnings) == ("done", ())
    assert "files_read" in str(server.requests[0]["tools"]) and "the first file" in str(server.requests[1])
    calls, results = call_ids(server.requests[1])
    assert len(calls) == 2 and calls == results


@main_wires
def test_turn_resumes_after_a_kill_with_its_reasoning_and_repeats_no_tool(worker, server, provider, tmp_path):
    server.script = [call("shell", {"command": "echo sent >> mail"}, thought="I should send it"), hang(), Say("done")]
    options = {"allow": ("shell",), "workdir": str(tmp_path)}
    with WorkerProcess(tmp_path / "state", ENV) as doomed:
        doomed.configure(model=agent_at(server, provider))
        run, steps = doomed.start("model", "send", **options), []
        for _ in range(2):
            steps += doomed.receive().steps
            doomed.send(Answer(run))
        server.wait_for(2)
        os.kill(doomed.process.pid, signal.SIGKILL)
    worker.configure(model=agent_at(server, provider))
    assert worker.run("model", "send", go={"steps": tuple(steps)}, **options).reply == "done"
    assert (tmp_path / "mail").read_text() == "sent\n"
    lost, resumed = (re.sub("now: [^(]*", "", str(request)) for request in server.requests[1:])
    assert lost == resumed and (SIGNATURE if provider else "I should send it") in resumed


@every_wire
def test_session_moves_here_from_any_other_provider(worker, ask, server, provider):
    history = [(Step("user", "old"), Step("assistant", tool_calls=(ToolCall("", "tasks.list", "{oops"),)))]
    for earlier in set(MAIN) - {provider}:
        server.requests.clear()
        server.script = [call("files_list", thought="private", call_id="functions.files_list:0" * 3), Say("done")]
        worker.configure(model=agent_at(server, earlier))
        outcome = worker.run("model", "earlier")
        history.append(outcome.committed + outcome.finished.steps)
    assert ask(Say("moved"), go={"history": tuple(history)}).reply == "moved"
    (request,) = server.requests
    calls, results = call_ids(request)
    assert calls == results and len(set(calls)) == len(history)
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in calls)
    assert not any(text in str(request) for text in (SIGNATURE, "private", "tasks.list", "oops"))


@every_wire
def test_reply_is_bare_json_that_fits_the_schema_after_one_more_go(ask, server):
    outcome = ask(Say('{"stars": 9}'), Say('```json\n{"stars": 4}\n```'), schema=SCHEMA)
    assert outcome.reply == '{"stars": 4}'
    assert "9 is greater than the maximum of 5" in str(server.requests[1])
    assert [step.role for step in outcome.committed] == ["user", "assistant", "user"]
    assert ask(Say("four"), schema=SCHEMA).failure.category == "check" and len(server.requests) == 2


@pytest.mark.parametrize(
    ("provider", "field"),
    [(None, "response_format"), ("anthropic", "output_config"), ("openai", "text"), ("gemini", "generationConfig")],
)
@pytest.mark.parametrize("failing", [refuse(400, "Unsupported keyword: $defs"), Say()], ids=["refused", "empty"])
def test_servers_own_structured_output_is_used_until_it_fails_on_that_schema(ask, server, field, failing):
    def enforced(*script, schema=SCHEMA):
        outcome = ask(*script, Say('{"stars": 4}'), schema=schema, allow=())
        assert (outcome.reply, outcome.finished.warnings) == ('{"stars": 4}', ())
        assert "stars" in str(server.requests[-1])
        return ["stars" in str(request.get(field)) for request in server.requests]

    assert ask(refuse(400, "Not the schema's fault"), schema=SCHEMA, allow=()).failure.category == "tool"
    assert enforced(failing) == [True, False]
    assert enforced() == [False]
    assert enforced(schema=SCHEMA | {"title": "another"}) == [True]


@pytest.mark.parametrize("provider", MAIN[1:])
@pytest.mark.parametrize("schema", [{"type": "array"}, {"type": "object"}, {}])
def test_schema_that_a_provider_would_distort_is_only_checked_here(ask, server, schema):
    ask(Say("[]"), schema=schema)
    assert not re.search("'json_schema|application/json|task_failed", str(server.requests[0]))


@main_wires
def test_model_that_is_bound_to_a_schema_can_still_give_up(ask, server, provider):
    answer = call("task_failed", {"reason": "No review."}) if provider else Say('{"TASK_FAILED": "No review."}')
    failure = ask(answer, schema=SCHEMA, allow=()).failure
    assert failure.category == "gave_up" and failure.message.endswith(": No review.")
    assert "task_failed" in str(server.requests[0].get("tools") or server.requests[0]["response_format"]).lower()


RETRY_INFO = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}]
USED_UP = {"X-RateLimit-Limit": "50", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "7200"}


def quota(period):
    violation = {"quotaId": f"GenerateRequests{period}PerProjectPerModel-FreeTier"}
    return [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]}, *RETRY_INFO]


REFUSALS = {
    "bad key": (refuse(401, f"Wrong: {KEY}"), "auth", "refused", None),
    "bad key as 400": (refuse(400, "API key not valid. Please pass a valid API key."), "auth", "refused", None),
    "spend cap": (refuse(400, "You have reached your specified API usage limits."), "auth", "quota", None),
    "no credit": (refuse(429, "Quota exceeded", type="insufficient_quota"), "auth", "quota", None),
    "no balance": (refuse(429, "Top up", {"Retry-After": "1"}, type="credit_balance_exhausted"), "auth", "quota", None),
    "payment": (refuse(402, "Payment required"), "auth", "quota", None),
    "payment, later": (refuse(402, "Too much in flight", {"Retry-After": "2"}), "transport", "busy", 2000),
    "spend cap, header": (refuse(429, "Spend limit hit", {"Retry-After": "7200"}), "auth", "quota", 7_200_000),
    "not in the plan": (refuse(429, "Exceeded, limit: 0", details=quota("PerDay")), "auth", "quota", None),
    "minute's quota": (refuse(429, "Exceeded", details=quota("PerMinute")), "transport", "busy", 37_000),
    "flex is full": (refuse(498, "Flex tier capacity exceeded"), "transport", "busy", None),
    "forbidden": (refuse(403, "Not for you"), "auth", None, None),
    "rate": (refuse(429, "Slow down"), "transport", "busy", None),
    "rate, header": (refuse(429, "Slow down", {"Retry-After": "120"}), "transport", "busy", 120_000),
    "rate, ms": (refuse(429, "Slow down", {"retry-after-ms": "250"}), "transport", "busy", 250),
    "rate, body": (refuse(429, "You exceeded your quota", details=RETRY_INFO), "transport", "busy", 37_000),
    "rate, words": (refuse(429, "Please try again in 7m12.5s."), "transport", "busy", 432_500),
    "rate, quota": (refuse(429, "Slow down", USED_UP), "transport", "busy", 7_200_000),
    "gateway": (status(502, b"<html>Bad gateway</html>"), "transport", "busy", None),
    "unavailable": (refuse(503, "Back soon"), "transport", "busy", None),
    "overloaded": (refuse(529, "Overloaded"), "transport", "busy", None),
    "server's fault": (refuse(500, "Oops"), "transport", None, None),
    "dropped": (drop(), "transport", None, None),
    "bad sample": (refuse(400, "Failed to call a function", type="tool_use_failed"), "model", None, None),
    "no such model": (refuse(404, "No such model"), "tool", None, None),
    "garbage": (status(200, b"garbage"), "model", None, None),
    "flood": (stream(10**8), "model", None, None),
    "cut off": (Say("half a sent", ending="cut"), "model", None, None),
    "bad ending": (Say("half a sent", ending="broken"), "model", None, None),
    "empty": (Say(), "model", None, None),
    "white space": (Say(" \n"), "model", None, None),
}


@every_wire
@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_is_classified_alike_and_no_sdk_tries_again(ask, server, case):
    answer, *expected = REFUSALS[case]
    failure = ask(answer).failure
    assert [failure.category, failure.hold, failure.retry_after_ms] == expected, failure.message
    assert len(server.requests) == 1 and KEY not in failure.message


def end_of_hold(ask, refusal, zone):
    failure = ask(refusal).failure
    assert failure.hold == "quota" and "raise its limit" in failure.message
    # The wait counts from the refusal, a moment ago.
    return (datetime.now(UTC) + timedelta(milliseconds=failure.retry_after_ms)).astimezone(ZoneInfo(zone))


@pytest.mark.parametrize("provider", [None, "gemini"])
def test_spent_daily_quota_is_held_until_midnight_pacific_time(ask):
    end = end_of_hold(ask, refuse(429, "Exceeded", details=quota("PerDay")), "America/Los_Angeles")
    assert f"{end:%H:%M}" == "00:00" and end - datetime.now(UTC) < timedelta(hours=25)


@pytest.mark.parametrize("provider", [None, "anthropic"])
def test_spend_limit_is_held_until_the_day_that_it_names_or_the_next_month(ask):
    own = refuse(400, "You have reached your specified API usage limits. You will regain access on 2099-03-01.")
    assert f"{end_of_hold(ask, own, 'UTC'):%F %H:%M}" == "2099-03-01 00:00"
    end = end_of_hold(ask, refuse(429, "No more", details={"error_code": "enforced_spend_limit_reached"}), "UTC")
    assert f"{end:%d %H:%M}" == "01 00:00" and end - datetime.now(UTC) < timedelta(days=32)


def test_spent_quota_that_only_the_library_knows_by_its_code_is_held(worker, server):
    server.script = [refuse(429, "Please recharge", code="1113")]
    worker.configure(model=Agent(provider="zai", url=server.url, model="glm-5", api_key_env="MODEL_KEY"))
    assert worker.run("model", "hello").failure.hold == "quota"


@every_wire
def test_unreachable_server_holds_the_turn_at_no_cost(ask, server):
    server.stop()
    outcome = ask(Say("hi"))
    assert (outcome.failure.hold, outcome.usage) == ("unreachable", None)
    assert "nothing listens there" in outcome.failure.message


@every_wire
def test_answer_that_is_compressed_or_has_a_header_in_latin_1_is_read(ask):
    assert ask(gzipped(Say("grüße"), {"X-Region": "Zürich"})).reply == "grüße"


@every_wire
def test_key_follows_no_redirect(ask):
    with ModelServer() as elsewhere:
        failure = ask(status(307, b"", {"Location": f"{elsewhere.url}/chat/completions"})).failure
    assert elsewhere.requests == [] and failure.category == "tool" and elsewhere.url in failure.message


@main_wires
def test_call_that_hangs_meets_the_time_limit_and_is_counted(ask):
    ask(Say("warm"))
    outcome = ask(hang(), go={"timeout_ms": 1500})
    assert outcome.failure.category == "timeout" and outcome.usage.input_tokens > 100


@pytest.mark.parametrize("provider", [*MAIN, "groq"])
@pytest.mark.parametrize(
    "refusal",
    [
        refuse(400, "prompt is too long"),
        refuse(429, "Request too large on tokens per min: Limit 30000"),
        refuse(413, "Request too large on tokens per minute: Limit 6000, Requested 6294", {"Retry-After": "3"}),
    ],
)
def test_request_that_is_too_large_is_shrunk_with_a_warning(ask, server, refusal):
    history = tuple((Step("user", f"question {n}"), Step("assistant", "x" * 1000)) for n in range(4))
    outcome = ask(refusal, Say("fits"), go={"history": history})
    assert outcome.reply == "fits" and "Earlier turns" in outcome.finished.warnings[0]
    assert ["question 0" in str(request) for request in server.requests] == [True, False]


@main_wires
def test_params_system_prompt_and_headers_reach_the_server(ask, server, provider):
    agent = {
        "model": {"anthropic": "claude-haiku-4-5", "openai": "gpt-4.1"}.get(provider, "gemini-2.5-flash"),
        "params": {"temperature": 0.25, "max_tokens": 4321},
        "system_prompt": "Write in Dutch.",
        "headers": {"X-Gateway": "Token ${GATEWAY}"},
    }
    assert ask(Say("ok"), agent=agent).reply == "ok"
    (request,) = server.requests
    assert request.headers["X-Gateway"] == "Token gw-0123456789"
    assert "0.25" in str(request) and "4321" in str(request) and "Write in Dutch." in str(request)


@every_wire
def test_header_replaces_the_one_that_the_key_would_make(ask, server):
    ask(Say("ok"), agent={"headers": {"Authorization": "Token ${GATEWAY}"}})
    assert server.requests[0].headers.get_all("Authorization") == ["Token gw-0123456789"]


@main_wires
def test_header_that_a_server_quotes_is_redacted(ask):
    headers = {"X-Gateway": "Token ${GATEWAY}", "X-Pass": "written-in-the-settings-42"}
    failure = ask(refuse(400, "Not gw-0123456789, written-in-the-settings-42"), agent={"headers": headers}).failure
    assert "Not [redacted], [redacted]" in failure.message


@pytest.mark.parametrize("provider", [None, "anthropic", "openai"])
def test_param_that_the_library_does_not_know_goes_into_the_body(ask, server):
    ask(Say("ok"), agent={"params": {"metadata": {"user_id": "me"}}})
    assert server.requests[0]["metadata"] == {"user_id": "me"}


@pytest.mark.parametrize("provider", MAIN[1:])
def test_cached_tokens_cost_less_at_listed_and_at_stated_prices(ask):
    for prices in ({}, {"input_usd_per_mtok": 1000, "output_usd_per_mtok": 0}):
        plain, cached = (ask(Say("ok", cached=count), agent=prices).usage for count in (0, 90))
        assert cached.input_tokens == 100 and 0 < cached.cost_usd < plain.cost_usd
    assert plain == Usage(100, 10, pytest.approx(0.1))


@every_wire
def test_output_limit_goes_under_a_name_that_the_provider_obeys(ask, server, provider):
    names = {"openai": "max_output_tokens", "gemini": "generationConfig", "xai": "max_completion_tokens"}
    outcome = ask(Say("A long answer.", output=500), agent={"max_output_tokens": 64})
    assert server.requests[0].keys() & {names.get(provider, "max_tokens"), provider == "groq" and names["xai"]}
    assert "cut off" in outcome.failure.message
    assert outcome.usage.output_tokens == server.ledger[0].output == 64


@pytest.mark.parametrize("provider", [None, "openai"])
def test_error_that_the_output_limit_was_reached_is_a_cut_answer_that_was_paid_for(ask):
    error = refuse(400, "Could not finish the message because max_tokens or model output limit was reached.")
    outcome = ask(error, agent={"max_output_tokens": 64})
    assert "cut off" in outcome.failure.message and outcome.usage.output_tokens == 64


@pytest.mark.parametrize("provider", [None, "openai"])
@pytest.mark.parametrize(("served", "dearer"), [("priority", True), ("default", False), (None, True)])
def test_tier_that_served_the_call_decides_its_price_and_else_the_one_asked_for(ask, served, dearer):
    standard = ask(Say("ok"), agent={"model": "gpt-5.5"}).usage.cost_usd
    asking = {"model": "gpt-5.5", "params": {"service_tier": "priority"}}
    assert (ask(Say("ok", tier=served), agent=asking).usage.cost_usd > standard) == dearer


@every_wire
@pytest.mark.parametrize("beside", [{}, {"error": {"message": "It went wrong"}}], ids=["alone", "with an error"])
@pytest.mark.parametrize("names", [("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")])
def test_usage_in_a_200_that_is_no_completion_is_counted(ask, names, beside):
    answer = status(200, {"usage": dict(zip(names, (3000, 2000), strict=True)), **beside})
    outcome = ask(answer, agent={"input_usd_per_mtok": 1000, "output_usd_per_mtok": 1000})
    assert outcome.failure and outcome.usage == Usage(3000, 2000, pytest.approx(5))


@pytest.mark.parametrize("provider", ["anthropic"])
def test_conversation_is_cached_only_where_a_later_call_could_read_it(ask, server):
    ask(call("files_list"), Say("done"))
    first, second = server.requests
    assert first["system"] == second["system"] and "cache_control" in second
    shared, own = first["system"]
    assert "cache_control" in shared and "Local time" in own["text"] and "Local time" not in shared["text"]
    ask(Say("done"), allow=())
    assert "cache_control" not in server.requests[0]


@pytest.mark.parametrize("provider", ["anthropic"])
def test_stream_that_fails_or_stops_midway_is_no_reply(ask):
    usage = {"input_tokens": 100, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    begun = (
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "half a sent"}},
    )
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    assert ask(events(*begun, overloaded)).failure.hold == "busy"
    assert ask(events(*begun)).failure.category in ("model", "transport")


@pytest.mark.parametrize("provider", ["openai"])
def test_final_answer_alone_counts(ask, server):
    said = {"commentary": "I will look at the page."}
    assert ask(Say("TASK_FAILED: It is gone.\nI tried twice.", **said)).failure.category == "gave_up"
    assert ask(Say("NO_REPLY", **said)).reply == "NO_REPLY"
    assert ask(Say("four", **said), Say('{"stars": 4}', **said), schema=SCHEMA).reply == '{"stars": 4}'
    assert [item["phase"] for item in server.requests[1]["input"] if "phase" in item] == ["final_answer"]
    assert ask(call("files_list", **said), Say(**said)).failure.category == "model"
    assert said["commentary"] in str(server.requests[1])


@pytest.mark.parametrize("provider", [None])
def test_final_channel_alone_counts_where_a_server_passes_the_channels_on(ask):
    channels = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant<|channel|>final<|message|>"
    assert ask(Say(f"{channels}NO_REPLY<|return|>")).reply == "NO_REPLY"


@pytest.mark.parametrize("provider", [None])
def test_empty_text_is_no_answer(ask):
    assert ask(reply("")).failure.category == "model"


class Binding:
    """A Claude model that refuses a thinking block whose system prompt has changed, unless it may drop the block."""

    def __init__(self):
        self.bound = {}

    def __call__(self, request):
        prefix = json.dumps(request.get("system") or request.messages[0])
        stale = [thought for thought, to in self.bound.items() if to != prefix and thought in str(request.messages)]
        if stale and "drop_block" not in str(request.get("thinking")):
            return refuse(400, "Invalid `signature`. The block is bound to a different conversation.")
        self.bound[thought := f"thought {len(self.bound)}."] = prefix
        return Say("done", thought=thought) if len(self.bound) % 2 == 0 else call("files_list", thought=thought)


@pytest.mark.parametrize("provider", [None, "anthropic"])
def test_thinking_that_is_bound_to_an_earlier_turns_prompt_costs_no_request(worker, server, provider):
    server.script = Binding()
    worker.configure(model=agent_at(server, provider, model="claude-sonnet-5-6"))
    first = worker.run("model", "one")
    history = (first.committed + first.finished.steps,)
    assert worker.run("model", "two", go={"history": history, "slot": 0}).reply == "done"
    assert len(server.requests) == 4 and not any("thinking" in request for request in server.requests)


@pytest.mark.parametrize("provider", ["anthropic"])
@pytest.mark.parametrize("ago_s", [120, 7200])
def test_thinking_from_before_a_wait_costs_no_request(worker, server, provider, ago_s):
    server.script = binding = Binding()
    worker.configure(model=agent_at(server, provider))
    asked, calling, result = worker.run("model", "one").committed
    calling = replace(calling, extra=calling.extra | {"clock": time.time() - ago_s})
    binding.bound["thought 0."] = "the prompt with the clock as it was then"
    worker.run("model", "one", go={"steps": (asked, calling, result)})
    earlier = f"{datetime.fromtimestamp(calling.extra['clock'], ZoneInfo('Europe/Berlin')):now: %A %F %H:%M}"
    resumed = server.requests[2]
    assert (earlier in str(resumed), "drop_block" in str(resumed)) == (ago_s == 120, ago_s == 7200)


@pytest.mark.parametrize("provider", ["anthropic"])
@pytest.mark.parametrize(("limit", "streamed"), [(64_000, True), (4000, False)])
def test_answer_that_may_take_over_ten_minutes_is_streamed(ask, server, limit, streamed):
    outcome = ask(Say("long", cached=40), agent={"max_output_tokens": limit})
    assert (outcome.reply, outcome.usage.input_tokens, outcome.usage.output_tokens) == ("long", 100, 10)
    assert [(each["max_tokens"], bool(each.get("stream"))) for each in server.requests] == [(limit, streamed)]


@pytest.mark.parametrize("provider", [None, "xai", "openrouter", "groq"])
@pytest.mark.parametrize(("completion", "total"), [(10, 5110), (10, 110), (5010, 5110)])
def test_reasoning_is_counted_once_whether_or_not_the_completions_count_has_it(ask, completion, total):
    usage = {"prompt_tokens": 100, "completion_tokens": completion, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": 5000}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}
    body = {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "provider": "p", "choices": [choice]}
    outcome = ask(status(200, body | {"usage": usage}), agent={"input_usd_per_mtok": 0, "output_usd_per_mtok": 1000})
    assert outcome.usage == Usage(100, 5010, pytest.approx(5.01))


@pytest.mark.parametrize("provider", ["openrouter"])
def test_cost_that_the_provider_reports_is_the_cost(ask):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "ok"}}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110, "cost": 0.25}
    body = {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "provider": "p", "choices": [choice]}
    assert ask(status(200, body | {"usage": usage})).usage == Usage(100, 10, 0.25)


@pytest.mark.parametrize("provider", ["deepseek"])
def test_deepseek_gets_its_reasoning_back(ask, server):
    ask(call("files_list", thought="let me look"), Say("done"))
    assert server.requests[1].messages[-2]["reasoning_content"] == "let me look"


@main_wires
def test_secret_in_a_call_is_written_as_it_is_but_never_stored(worker, ask, tmp_path):
    options = {"allow": ("write",), "workdir": str(tmp_path)}
    writes = tuple(("files_write", {"path": name, "content": f"key={KEY}"}) for name in "ab")
    outcome = ask(Say(f"Saving {KEY}", calls=writes, thought=f"It is {KEY}"), Say(f"Saved {KEY}"), **options)
    assert (tmp_path / "b").read_text() == f"key={KEY}"
    assert outcome.reply == "Saved [redacted]" and KEY not in str(outcome)
    (tmp_path / "b").unlink()
    resumed = ask(Say("done"), go={"steps": outcome.committed[:2]}, **options)
    assert not (tmp_path / "b").exists() and "Make the call again" in resumed.committed[-1].content


def test_hugging_face_needs_no_extra_and_gets_the_agents_headers(worker, server):
    agent = Agent(
        provider="huggingface", url=server.url, model="a/b", api_key_env="MODEL_KEY", headers={"X-Bill": "us"}
    )
    worker.configure(model=agent)
    assert (worker.run("model", "hello").reply, server.requests[0].headers["X-Bill"]) == ("ok", "us")


@pytest.mark.skipif(bool(find_spec("cohere")), reason="The extra is installed.")
def test_provider_whose_sdk_is_missing_names_its_extra(worker):
    worker.configure(model=Agent(provider="cohere", model="command-a", api_key_env="MODEL_KEY"))
    assert "pip install 'pydantic-ai-slim[cohere]'" in worker.run("model", "hello").failure.message


@pytest.mark.parametrize(
    "name", sorted(name for name, each in providers.PROVIDERS.items() if not each.extra and name not in MODELS)
)
def test_every_other_provider_that_needs_no_extra_replies(worker, server, name):
    server.script = [Say("hi")]
    worker.configure(
        model=Agent(provider=name, url=server.url, model="some/model", api_key_env="MODEL_KEY", input_usd_per_mtok=0)
    )
    assert worker.run("model", "hello").reply == "hi"


def test_only_a_server_that_is_not_listening_is_to_be_started():
    offline, closed = (
        wire.unreachable("It", "No route", refused=refused).outcome.failure.message for refused in (False, True)
    )
    assert ("Check the network" in offline, "Start it" in offline, "Start it" in closed) == (True, False, True)


def test_missing_key_is_told_with_the_path_of_its_file(tmp_path):
    with pytest.raises(Failed, match=f"KEY is not set. Export it, or put it in {tmp_path}/secrets.env"):
        wire.credentials_of(Agent(api_key_env="KEY"), Secrets(tmp_path, environ={}))
