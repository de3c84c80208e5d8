"""Bedrock through the real AWS SDK, which brings its own connections and its own retries."""

import json
import os
import struct
import time
import zlib
from unittest import mock

import pytest

from support.dialects import Say
from support.model_server import ModelServer, drop, gzipped, hang, raw, status
from support.offline import offline
from support.outside import package
from support.worker_process import WorkerProcess
from tickwork.workers.specs import Agent

MODEL = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
BAD_TOKEN = "The security token included in the request is invalid."
ENV = {
    "AWS_ACCESS_KEY_ID": "dummy-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-key-of-no-account",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def checked(data):
    return data + struct.pack(">I", zlib.crc32(data))


def event(kind, payload):
    """One message of AWS's binary event stream: lengths, text headers and a payload, with two checksums."""
    fields = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = headers + json.dumps(payload).encode()
    return checked(checked(struct.pack(">II", len(body) + 16, len(headers))) + body)


def streamed(delta, stop_reason="end_turn", start=None):
    block = {"contentBlockIndex": 0}
    return [
        event("messageStart", {"role": "assistant"}),
        event("contentBlockStart", block | {"start": start}) if start else b"",
        event("contentBlockDelta", block | {"delta": delta}),
        event("contentBlockStop", block),
        event("messageStop", {"stopReason": stop_reason}),
        event("metadata", {"usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}}),
    ]


def answer(events):
    return status(200, b"".join(events), {"Content-Type": "application/vnd.amazon.eventstream"})


BEGUN = streamed({"text": "half a sent"})[:3]
BROKEN_OFF = raw(b"HTTP/1.1 200 OK\r\nContent-Length: 10000\r\n\r\n" + b"".join(BEGUN))


def unstreamed(text):
    """The library asks for this form when the call has an output limit."""
    message = {"role": "assistant", "content": [{"text": text}]}
    usage = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}
    return status(200, {"output": {"message": message}, "stopReason": "end_turn", "usage": usage})


def error(code, kind, message):
    return status(code, {"message": message}, {"x-amzn-ErrorType": kind})


def agents_at(server):
    url = server.url.removesuffix("/v1")
    return {
        "model": Agent(provider="bedrock", url=url, model=MODEL),
        "mantle": Agent(provider="bedrock-mantle", url=url, model="openai.gpt-5.4"),
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    package("boto3")
    home = tmp_path_factory.mktemp("home")
    with offline(), ModelServer() as server, WorkerProcess(home, ENV | {"HOME": str(home)}) as worker:
        worker.configure(**agents_at(server))
        yield server, worker


@pytest.fixture
def server(site):
    site[0].requests.clear()
    return site[0]


@pytest.fixture
def ask(site, server):
    def ask(*script, agent="model", **more):
        server.script = script
        return site[1].run(agent, "hello", **more)

    return ask


def test_tool_is_run_and_the_reply_is_priced(ask, server):
    call = streamed({"toolUse": {"input": "{}"}}, "tool_use", {"toolUse": {"toolUseId": "call1", "name": "files_list"}})
    outcome = ask(answer(call), answer(streamed({"text": "hi"})))
    assert (outcome.reply, outcome.usage.output_tokens) == ("hi", 20)
    assert outcome.usage.cost_usd > 0
    assert "(no files)" in str(server.requests[1].messages[-1])


@pytest.mark.parametrize(
    ("refusal", "category", "hold"),
    [
        (error(429, "ThrottlingException", "Too many requests, please wait."), "transport", "busy"),
        (error(503, "ServiceUnavailableException", "Bedrock is unavailable."), "transport", "busy"),
        (error(500, "InternalServerException", "Oops"), "transport", None),
        (error(403, "UnrecognizedClientException", BAD_TOKEN), "auth", "refused"),
        (error(403, "AccessDeniedException", "You may not use this model."), "auth", None),
        (answer(streamed({"text": "half a sent"}, "max_tokens")), "model", None),
        (drop(), "transport", None),
    ],
)
def test_refusal_is_classified_and_the_sdk_does_not_try_again(ask, server, refusal, category, hold):
    failure = ask(refusal).failure
    assert (failure.category, failure.hold, len(server.requests)) == (category, hold, 1), failure.message


@pytest.mark.parametrize("entry", [drop(), BROKEN_OFF, answer(BEGUN), status(200, b"garbage " * 10)])
def test_call_with_no_whole_answer_is_counted_and_can_be_tried_again(ask, entry):
    outcome = ask(entry)
    assert outcome.failure.category in ("transport", "model"), outcome.failure.message
    assert outcome.usage.input_tokens > 100


def test_mantle_signs_its_calls_and_shows_the_rate_headers(ask, server):
    quota = {"x-ratelimit-limit-requests": "60", "x-ratelimit-remaining-requests": "59"}
    outcome = ask(gzipped(Say("hi"), quota), agent="mantle")
    assert outcome.reply == "hi" and outcome.called[0].quotas
    assert server.requests[0].headers["Authorization"].startswith("AWS4-HMAC-SHA256")


def test_garbled_answer_of_mantle_is_counted_and_can_be_tried_again(ask):
    outcome = ask(status(200, b"garbage"), agent="mantle")
    assert outcome.failure.category == "model" and outcome.usage.input_tokens > 100


def test_call_that_hangs_meets_the_time_limit_and_is_counted(ask):
    ask(answer(streamed({"text": "warm"})))
    outcome = ask(hang(), go={"timeout_ms": 1500})
    assert outcome.failure.category == "timeout" and outcome.usage.input_tokens > 100


@pytest.mark.parametrize("agent", ["model", "mantle"])
@pytest.mark.parametrize("file", ["secrets.env", ".aws/credentials"])
def test_missing_sign_in_is_a_hold_and_each_new_one_applies_at_once(tmp_path, agent, file):
    package("boto3")
    (tmp_path / ".aws").mkdir()
    env = {name: value for name, value in ENV.items() if "KEY" not in name} | {"HOME": str(tmp_path)}
    with offline(), ModelServer([error(403, "UnrecognizedClientException", BAD_TOKEN)]) as server:
        with mock.patch.dict(os.environ, clear=True):
            worker = WorkerProcess(tmp_path, env)
        with worker:
            worker.configure(**agents_at(server))
            failure = worker.run(agent, "hello").failure
            assert (failure.category, failure.hold, server.requests) == ("auth", "refused", []), failure.message
            for key in ("dummy-first", "dummy-second"):
                section = "" if file == "secrets.env" else "[default]\n"
                (tmp_path / file).write_text(f"{section}AWS_ACCESS_KEY_ID={key}\nAWS_SECRET_ACCESS_KEY=dummy-key\n")
                worker.run(agent, "hello")
                assert key in server.requests[-1].headers["Authorization"]


def test_missing_region_is_named_and_aws_region_gives_it(tmp_path):
    package("boto3")
    env = ENV | {"HOME": str(tmp_path), "AWS_DEFAULT_REGION": "", "AWS_REGION": ""}
    with offline(), ModelServer([answer(streamed({"text": "hi"}))]) as server, WorkerProcess(tmp_path, env) as worker:
        worker.configure(**agents_at(server))
        assert "Set AWS_REGION" in worker.run("model", "hello").failure.message
        (tmp_path / "secrets.env").write_text("AWS_REGION=eu-west-3\n")
        assert worker.run("model", "hello").reply == "hi"
    assert "/eu-west-3/" in server.requests[0].headers["Authorization"]


def test_agent_with_no_url_is_paced_and_held_to_the_budget(deployment):
    package("boto3")
    throttled = error(429, "ThrottlingException", "Too many requests, please wait.")
    with offline(), ModelServer() as server:
        deployment.env |= ENV | {"AWS_ENDPOINT_URL": server.url.removesuffix("/v1")}
        agent = {"provider": "bedrock", "model": MODEL}
        deployment.configure({"agents": {"default": agent}, "budget": {"dailyUsd": 0.0001}})
        times = []

        def script(request):
            times.append(time.monotonic())
            return throttled if len(times) < 4 else unstreamed("hi")

        server.script = script
        assert deployment.task("create", "--message", "One.", "--max-attempts", "1")["result"] == "hi"
        assert times[-1] - times[0] > 0.5 and server.requests[-1]["inferenceConfig"]["maxTokens"]
        assert "budget.dailyUsd" in deployment.run("task", "create", "--message", "Two.", code=1).stderr
        assert len(times) == 4
