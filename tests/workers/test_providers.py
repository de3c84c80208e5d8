"""What differs between model servers, and how they fail."""

import sys
import threading
import time
from email.utils import formatdate
from pathlib import Path

import jsonschema
import psutil
import pytest

from support.model_server import ModelServer, drop, events, gzipped, hang, raw, reply, status, stream, tool_call
from support.worker_process import WorkerProcess
from tickwork.common.records import Step, ToolCall, Usage
from tickwork.workers.agents import prices
from tickwork.workers.agents.wires.wire import Counts
from tickwork.workers.specs import Agent

KEY = "sk-the-model-key"
LIST = '{"name": "files_list", "arguments": {"path": "."}}'
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


@pytest.fixture(scope="module")
def proxy():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def worker(tmp_path_factory, proxy):
    env = {"MODEL_KEY": KEY, "http_proxy": proxy.url.removesuffix("/v1"), "no_proxy": ""}
    with WorkerProcess(tmp_path_factory.mktemp("state"), env) as process:
        yield process


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def ask(worker, server):
    def ask(*script, agent=None, **more):
        server.script = script
        worker.configure(model=Agent(**{"url": server.url, "api_key_env": "MODEL_KEY", **(agent or {})}))
        return worker.run("model", "hello", **more)

    return ask


def error(number, **fields):
    return status(number, {"error": fields})


@pytest.mark.parametrize(
    ("answer", "category", "cause"),
    [
        (status(403, "Not allowed"), "auth", "Not allowed"),
        (status(408), "transport", "408"),
        (status(404, {"error": "model 'x' not found"}), "tool", "model 'x' not found"),
        (status(400, [{"error": {"message": "In a list"}}]), "tool", "400: In a list"),
        (status(200, {"choices": [{"message": {"content": "ha"}, "error": {"message": "Cut"}}]}), "transport", "Cut"),
        (status(200, b"\xff\xfe garbage"), "model", "garbage"),
        (status(200, b"[" * 100_000), "model", "not a chat completion"),
        (status(200, {"choices": []}), "model", "not a chat completion"),
        (reply(None), "model", "no content"),
        (reply("", reasoning_content="hmm"), "model", "no content"),
        (reply(7), "model", "not text"),
        (reply(None, refusal="I will not"), "model", "I will not"),
        (reply("half a sent", finish_reason="length"), "model", "cut off"),
        (reply(None, tool_calls=[{"function": {}}]), "model", "no name"),
        (reply(None, tool_calls=[{"function": {"name": "x"}}] * 129), "model", "at most 128"),
        (reply("<think>never ends"), "model", "no content"),
        (reply('<tool_call>{"name": "files_list", '), "model", "cannot be read"),
        (reply("[TOOL_CALLS]files_list[ARGS]{}"), "model", "chat template"),
        (events({"choices": [{"delta": {"content": "half"}}]}), "transport", "broke off"),
        (events({"choices": [{"delta": {"content": "half"}}]}, {"error": "Lost"}, "[DONE]"), "transport", "Lost"),
        (drop(), "transport", "broke off"),
        (raw(b"not http\r\n\r\n"), "transport", "broke off"),
        (raw(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{"), "transport", "broke off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failure_gets_its_category_and_keeps_its_cause(ask, server, answer, category, cause):
    failure = ask(answer).failure
    assert (failure.category, failure.hold, len(server.requests)) == (category, None, 1)
    assert cause in failure.message


@pytest.mark.parametrize(
    ("answer", "category", "hold", "cause"),
    [
        (status(401, f"Incorrect API key provided: {KEY}"), "auth", "refused", "provided: [redacted]"),
        (status(400, "Your credit balance is too low"), "auth", "quota", "Add credit"),
        (status(402, "Payment required"), "auth", "quota", "Add credit"),
        (error(200, code=402, message="No money"), "auth", "quota", "No money"),
        (status(402, "Too much in flight", {"Retry-After": "1"}), "transport", "busy", "in flight"),
        (error(200, code=429, message="Up", metadata={"raw": "is busy"}), "transport", "busy", "Up (is busy)"),
        (status(504, b"<html>Timed out</html>"), "transport", "busy", "Timed out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failure_that_is_not_the_tasks_fault_is_a_hold(ask, answer, category, hold, cause):
    failure = ask(answer).failure
    assert (failure.category, failure.hold) == (category, hold) and cause in failure.message


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (reply("\nNO_REPLY\n"), "NO_REPLY"),
        (reply([{"type": "thinking", "text": "hm"}, {"type": "text", "text": "parts"}]), "parts"),
        (reply("<think>hm</think>\n\nafter"), "after"),
        (reply("thoughts</think>answer"), "answer"),
        (reply("It ends with `</think>`."), "It ends with `</think>`."),
        (reply('{"tag": "</think>"}'), '{"tag": "</think>"}'),
        (reply("no reason given", finish_reason=None), "no reason given"),
        (reply('{"name": "Ada", "arguments": {}}'), '{"name": "Ada", "arguments": {}}'),
        (reply(f"It had <tool_call>{LIST}</tool_call> in it."), f"It had <tool_call>{LIST}</tool_call> in it."),
        (reply("kept", reasoning="hm", tool_calls=None), "kept"),
        (reply("a\ud800\0"), "a\ufffd\ufffd"),
    ],
)
def test_reply_is_read_in_each_shape(ask, answer, text):
    assert ask(answer).reply == text


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        f"```json\n[{LIST}]\n```",
        f"<tool_call>\n{LIST}\n</tool_call>",
        f"Let me look.\n<tool_call>{LIST}",
        '{"type": "function", "name": "files_list", "parameters": {}}',
    ],
)
def test_call_that_is_written_as_text_is_run(ask, server, tmp_path, text):
    (tmp_path / "found.txt").touch()
    assert ask(text, "done", workdir=str(tmp_path)).reply == "done"
    assert "found.txt" in server.requests[1].last


def test_gateway_that_streams_unasked_is_read(ask, server, tmp_path):
    def chunk(ending=None, **delta):
        return {"model": "streamed", "choices": [{"delta": delta, "finish_reason": ending}]}

    (tmp_path / "a.txt").write_text("the file")
    calling = events(
        chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "files_read", "arguments": '{"path":'}}]),
        chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": '"a.txt"}'}}]),
    )
    replying = events(chunk(content="in "), chunk("stop", content="pieces"), {"choices": [], "usage": USAGE}, "[DONE]")
    outcome = ask(calling, replying, workdir=str(tmp_path))
    assert (outcome.reply, outcome.finished.model, outcome.called[-1].usage) == (
        "in pieces",
        "streamed",
        Usage(100, 10),
    )
    assert server.requests[0]["stream"] is False and "the file" in server.requests[1].last


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("provider", [None, "openai"])
def test_connection_of_a_long_call_is_kept_alive(worker, server, provider):
    release = threading.Event()
    server.script = [hang(release)]
    worker.configure(model=Agent(provider=provider, url=server.url, model="m", api_key_env="MODEL_KEY"))
    worker.start("model", "hello")
    server.wait_for(1)
    # The kernel's table names each socket's running timer, and 02 is that of keep-alive probes.
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    timers = [row[5][:2] for row in rows if row[2].endswith(f":{server.port:04X}") and row[3] == "01"]
    release.set()
    worker.finish()
    assert timers == ["02"]


def test_server_that_wants_reasoning_on_every_earlier_answer_gets_it(ask, server):
    refusal = status(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")
    history = ((Step("user", "earlier"), Step("assistant", "by another model")),)
    assert ask(refusal, "ok", go={"history": history}).reply == "ok"
    assert [request.messages[2].get("reasoning_content") for request in server.requests] == [None, ""]
    assert ask(refusal).failure.category == "tool"


def test_request_is_fitted_to_the_context_that_ollama_names(ask, server):
    def ollama(handler):
        choice = {"finish_reason": "stop", "message": {"content": f"saw {len(handler.asked.last)}"}}
        status(200, {"system_fingerprint": "fp_ollama", "choices": [choice], "usage": USAGE})(handler)

    def ask_after(size):
        call = ToolCall("c", "files_list", "{}")
        steps = (Step("user", "go"), Step("assistant", tool_calls=(call,)), Step("tool", "x" * size, tool_call_id="c"))
        return ask(ollama, agent={"model": "Small"}, allow=(), go={"steps": steps})

    server.get = lambda path: path == "/api/ps" and {"models": [{"name": "small:latest", "context_length": 4096}]}
    long, short = ask_after(30_000), ask_after(600)
    assert (long.reply, len(long.finished.warnings)) == ("saw 7500", 1)
    assert (short.reply, short.finished.warnings) == ("saw 600", ())


def test_schema_does_not_keep_the_model_from_its_tools(ask, server):
    schema = {"$defs": {"n": {"type": "integer"}}, "type": "array", "items": {"$ref": "#/$defs/n"}}
    assert ask(tool_call("files_list"), "one file", "[1]", schema=schema).reply == "[1]"
    sent = [("tools" in request, "response_format" in request) for request in server.requests]
    assert sent == [(True, False), (True, False), (False, True)]
    validator = jsonschema.Draft202012Validator(server.requests[2]["response_format"]["json_schema"]["schema"])
    assert [validator.is_valid(each) for each in ([1], ["1"], {"TASK_FAILED": "why"})] == [True, False, True]


def test_null_content_after_a_tool_is_an_empty_reply(ask):
    assert ask(tool_call("files_list"), reply(None)).reply == ""


def test_calls_without_ids_or_with_object_arguments_are_run(ask, server):
    calls = [{"function": {"name": "files_list", "arguments": given}} for given in ({"path": "."}, "", None)]
    outcome = ask(reply("", tool_calls=calls), "done")
    ids = [call.id for call in outcome.committed[1].tool_calls]
    assert len(set(ids)) == 3
    assert [m["tool_call_id"] for m in server.requests[1].messages[-3:]] == ids
    assert not any(step.content.startswith("Error") for step in outcome.committed)


def test_reasoning_goes_back_to_the_model_that_made_it_and_to_no_other(ask, server):
    details = [{"type": "reasoning.encrypted", "data": "opaque", "index": 2**70}]
    call = {"id": "c", "function": {"name": "files_list"}, "extra_content": {"signature": "s"}}
    outcome = ask(reply(None, tool_calls=[call], reasoning_details=details, reasoning_content="hm"), "done")
    sent = server.requests[1].messages[-2]
    assert (sent["reasoning_details"], sent["reasoning_content"]) == (details, "hm")
    assert sent["tool_calls"][0]["extra_content"] == {"signature": "s"}
    ask("done", agent={"model": "other"}, go={"steps": outcome.committed})
    assert "reasoning_details" not in server.requests[2].messages[-2]


@pytest.mark.parametrize(
    "refusal",
    [
        status(400, "registry.ollama.ai/library/gemma:2b does not support tools"),
        status(500, "tools param requires --jinja flag"),
        status(500, "Unsupported param: tools"),
        status(404, "No endpoints found that support tool use."),
        status(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
    ],
)
def test_server_that_rejects_tools_still_replies_with_a_warning(ask, server, refusal):
    outcome = ask(refusal, "plain")
    assert outcome.reply == "plain" and "refused tools" in outcome.finished.warnings[0]
    assert "tools" not in server.requests[1]
    assert "no tools" in server.requests[1].system


def test_output_limit_takes_the_name_that_the_server_wants(ask, server):
    refusal = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    )
    assert ask(status(400, refusal), "ok", agent={"max_output_tokens": 77}).reply == "ok"
    limits = [(request.get("max_tokens"), request.get("max_completion_tokens")) for request in server.requests]
    assert limits == [(77, None), (None, 77)]


def test_retry_after_is_read_as_seconds_or_a_date(ask):
    def wait(header):
        return ask(status(429, "Slow down", {"Retry-After": header})).failure.retry_after_ms

    assert [wait(header) for header in ("120", "0.5", "soon", "-1", "nan")] == [120_000, 500, None, None, None]
    assert 3_000_000 < wait(formatdate(time.time() + 3600, usegmt=True)) <= 3_600_000
    assert wait("inf") == 8 * 86_400_000


def test_unreachable_model_is_named_and_works_once_it_is_back(ask, server):
    server.stop()
    failure = ask("ok").failure
    assert (failure.category, failure.hold) == ("transport", "unreachable")
    assert server.url in failure.message and "tickwork init" in failure.message
    server.start()
    assert ask("back").reply == "back"


@pytest.mark.parametrize("answer", [hang(), stream(10_000, chunk=1, pause_s=0.01)])
def test_server_that_hangs_or_trickles_meets_the_time_limit(ask, answer):
    assert ask(answer, go={"timeout_ms": 150}).failure.category == "timeout"


def test_a_gigabyte_of_answer_is_refused_without_being_held(ask, worker):
    ask("warm")
    before = psutil.Process(worker.process.pid).memory_info().rss
    failure = ask(stream(10**9)).failure
    assert failure.category == "model" and "8 MiB" in failure.message
    assert psutil.Process(worker.process.pid).memory_info().rss < before + 100_000_000


def test_key_goes_to_the_server_and_follows_no_redirect(ask, server):
    with ModelServer() as elsewhere:
        failure = ask(status(307, b"", {"Location": f"{elsewhere.url}/chat/completions"})).failure
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert elsewhere.requests == []
    assert elsewhere.url in failure.message


def test_missing_key_is_named(ask, server):
    failure = ask("ok", agent={"api_key_env": "UNSET_KEY"}).failure
    assert (failure.category, server.requests) == ("auth", [])
    assert "UNSET_KEY" in failure.message


def test_calls_are_not_capped_by_the_client(worker, server):
    release = threading.Event()
    server.script = [hang(release)]
    worker.configure(model=Agent(url=server.url))
    for _ in range(120):
        worker.start("model", "hello")
    server.wait_for(120)
    release.set()
    assert [worker.finish().reply for _ in range(120)] == ["ok"] * 120


@pytest.mark.parametrize(
    ("usage", "recorded"),
    [
        ({**USAGE, "total_tokens": 150}, Usage(100, 50, None)),
        ({**USAGE, "cost": 0.25}, Usage(100, 10, 0.25)),
        (
            {**USAGE, "cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}},
            Usage(100, 10, 5.25),
        ),
        ({**USAGE, "cost": float("nan"), "prompt_tokens_details": 3}, Usage(100, 10, None)),
    ],
)
def test_usage_is_recorded_even_for_a_failed_call(ask, usage, recorded):
    assert ask(reply("cut", usage=usage, finish_reason="length")).usage == recorded


@pytest.mark.parametrize("count", [None, 0, -5, "many", 10**30, float("inf"), True])
def test_senseless_counts_are_replaced_by_an_estimate(ask, count):
    usage = ask(reply("ok", usage={"prompt_tokens": count, "completion_tokens": count})).usage
    assert 100 < usage.input_tokens < 10_000 and 0 < usage.output_tokens < 100


def test_hosted_model_goes_through_the_proxy_and_is_priced_with_its_cached_tokens(ask, proxy):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    proxy.script = [reply("ok", usage=usage)]
    outcome = ask(agent={"url": "http://gateway.invalid/v1/", "model": "gpt-4o-2024-08-06"}, max_cost_usd=1)
    assert [request.path for request in proxy.requests] == ["http://gateway.invalid/v1/chat/completions"]
    assert outcome.usage.cost_usd == pytest.approx((600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6)


@pytest.mark.parametrize("tokens", [1000, 200_000, 200_001])
@pytest.mark.parametrize(
    ("url", "model"),
    [
        ("https://api.anthropic.com/v1", "claude-sonnet-4-5"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "gemini-2.5-pro"),
        ("https://openrouter.ai/api/v1", "openai/gpt-4o-mini"),
    ],
)
def test_rates_give_the_same_cost_as_the_price_package(url, model, tokens):
    import genai_prices

    usage = genai_prices.Usage(input_tokens=tokens, cache_read_tokens=500, cache_write_tokens=200, output_tokens=70)
    expected = float(genai_prices.calc_price(usage, model, provider_api_url=url).total_price)
    assert prices.rate_for(prices.published(url, model), tokens).cost(Counts(tokens, 70, 500, 200)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("model", ["gpt-4o", "openai/gpt-4o", "models/gemini-2.5-pro"])
def test_known_model_on_loopback_is_priced_only_behind_a_key(ask, model):
    assert ask("ok", agent={"model": model}).usage.cost_usd > 0
    assert ask("ok", agent={"model": model, "api_key_env": None}).usage.cost_usd is None


@pytest.mark.parametrize(("header", "cost"), [("0.25", 0.25), ("1e-05", 0.00001), ("0.0", None), ("None", None)])
def test_cost_that_litellm_reports_is_the_cost(ask, header, cost):
    assert ask(gzipped(reply(), {"x-litellm-response-cost": header})).usage.cost_usd == cost


def test_gateway_with_no_key_variable_is_still_priced(ask, server):
    def cost(**agent):
        return ask("ok", agent={"model": "gpt-4o", "api_key_env": None, **agent}).usage.cost_usd

    assert cost(provider="litellm") and cost(url=server.url.replace("//", "//me:the-password@"))
    assert cost(provider="vllm") is None


@pytest.mark.parametrize(
    ("agent", "priced"),
    [
        (Agent(provider="together", model="deepseek-ai/DeepSeek-R1"), False),
        (Agent(provider="nebius", model="openai/gpt-oss-120b"), False),
        (Agent(provider="azure", url="https://mine.openai.azure.com", model="DeepSeek-R1"), False),
        (Agent(url="https://host.invalid/v1", model="mistralai/Mistral-Small-24B-Instruct-2501"), False),
        (Agent(provider="together", model="openai/gpt-oss-120b"), True),
        (Agent(provider="cloudflare", url="https://gateway.invalid", model="@cf/openai/gpt-oss-120b"), True),
        (Agent(provider="vercel", model="anthropic/claude-sonnet-4.5"), True),
        (Agent(url="https://gateway.invalid/v1", model="deepseek-chat"), True),
    ],
)
def test_open_model_has_its_hosts_price_or_none(agent, priced):
    assert bool(prices.published(agent.listed_at, agent.model)) == priced


def test_provider_that_is_spoken_to_in_anothers_api_charges_its_own_price():
    model = "openai/gpt-oss-120b"
    own, other = (
        Agent(provider=each, url="https://api.groq.com/openai/v1", model=model) for each in ("groq", "openai")
    )
    assert prices.published(other.listed_at, model) == prices.published(own.listed_at, model) != ()


def test_unknown_model_has_no_price():
    assert prices.published("https://gateway.invalid/v1", "home-made") == ()


def test_malformed_call_in_history_does_not_spoil_later_turns(ask, server):
    earlier = (Step("user", "go"), Step("assistant", tool_calls=(ToolCall("c", "files_list", "[1]"),)))
    ask("ok", go={"history": (earlier,)})
    assert server.requests[0].messages[2]["tool_calls"][0]["function"]["arguments"] == "{}"
