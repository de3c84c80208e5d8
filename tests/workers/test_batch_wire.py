"""The providers' batch APIs, through their real SDKs against a scripted server."""

import asyncio
import json
import tracemalloc

import msgspec
import pytest

from support.batch_api import MODELS, BatchApi, last_text
from support.dialects import Say, call, refuse
from support.model_server import drop, hang, status
from tickwork.common import limits
from tickwork.common.records import Step
from tickwork.common.stamps import now_ms
from tickwork.workers.agents import prices
from tickwork.workers.agents.wires import batches, hosted, network
from tickwork.workers.agents.wires.batches import BatchError, BatchWire
from tickwork.workers.agents.wires.wire import Counts, Credentials, Request
from tickwork.workers.specs import Agent

KEYS = Credentials("sk-the-model-key-0123456789", {})
SCHEMA = {"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}
TOOL = {"function": {"name": "files_list", "description": "Lists.", "parameters": {"type": "object", "properties": {}}}}

only_openai = pytest.mark.parametrize("provider", ["openai"])
only_anthropic = pytest.mark.parametrize("provider", ["anthropic"])


@pytest.fixture(scope="module")
def run():
    """A worker has one loop, and keeps its connections and models for that loop."""

    async def close():
        await network._session().close()

    with asyncio.Runner() as runner:
        yield runner.run
        runner.run(close())
    network._session.cache_clear()
    hosted._making.cache_clear()


@pytest.fixture(params=MODELS)
def provider(request):
    return request.param


@pytest.fixture
def api():
    with BatchApi() as api:
        yield api


def request(text, **more):
    return Request("Be brief.", "It is noon.", [Step("user", text)], more.pop("tools", []), **more)


class Client:
    """A `BatchWire` whose methods block, and need no credentials."""

    def __init__(self, run, api, provider, keys=KEYS, **settings):
        self.run, self.keys, self.began = run, keys, now_ms()
        self.agent = msgspec.convert(api.agent(provider, **settings), Agent)
        self.wire = BatchWire(self.agent)

    def __getattr__(self, name):
        return lambda *arguments: self.run(getattr(self.wire, name)(self.keys, *arguments))

    def send(self, requests, label="ours", limit=None):
        """`requests` may be a count."""
        requests = [request(f"row {n}") for n in range(requests)] if isinstance(requests, int) else requests
        encoded = [self.run(self.wire.encode(each, self.keys, limit)) for each in requests]
        (kind,) = {each.kind for each in encoded}
        return self.create(label, kind, [(number, each.body) for number, each in enumerate(encoded)])

    def look(self, count, known=()):
        return self.find("ours", self.began, count, known)

    def results(self, id):
        async def collect():
            return {each.call: each async for each in self.wire.results(self.keys, id)}

        return self.run(collect())

    def both_ways(self, asked, limit=None):
        """The result of a call in a batch, its decoded form, and the response to the same call made alone."""
        (result,) = self.results(self.send([asked], limit=limit).id).values()
        decoded = self.run(self.wire.decode(result.body, asked, self.keys, limit))
        return result, decoded, self.run(self.wire.send(asked, self.keys, limit))


@pytest.fixture
def client(run, api, provider):
    return Client(run, api, provider)


def error_of(act, *arguments):
    with pytest.raises(BatchError) as raised:
        act(*arguments)
    return raised.value


@pytest.mark.parametrize(
    ("entry", "asked"),
    [
        (Say("one\u2028two\x85three", thought="let me see", cached=40), request("a\u2028b")),
        (call("files_list", call_id="c1", thought="look first"), request("hello", tools=[TOOL])),
        (Say('{"stars": 4}'), request("hello", schema=SCHEMA)),
        (Say("half", output=9000), request("hello")),
        (Say("odd", ending="broken"), request("hello")),
    ],
    ids=["text", "tool", "schema", "cut", "broken"],
)
def test_call_in_a_batch_is_sent_and_answered_as_an_ordinary_one_at_the_batch_tier(client, api, entry, asked):
    api.script = [entry]
    result, decoded, ordinary = client.both_ways(asked, limit=2000)
    assert decoded.outcome._replace(echo=None) == ordinary.outcome._replace(echo=None)
    assert json.loads(decoded.outcome.echo) == json.loads(ordinary.outcome.echo)
    assert result.counts == decoded.counts == ordinary.counts._replace(tier="batch")
    in_batch, alone = ({name: value for name, value in each.items() if name != "stream"} for each in api.requests)
    assert in_batch == alone


@pytest.mark.parametrize(
    ("code", "kind", "said", "remedy", "hold"),
    [
        (400, "invalid_request_error", "prompt is too long", "shrink", None),
        (400, "invalid_request_error", "max_tokens is too large", "drop_limit", None),
        (400, "invalid_request_error", "cannot compile that", "drop_schema", None),
        (401, "authentication_error", "Invalid key", None, "refused"),
        (529, "overloaded_error", "Overloaded", None, "busy"),
        (500, "api_error", "Internal error", None, None),
    ],
)
def test_call_that_a_batch_refuses_is_free_and_classified_as_an_ordinary_one(
    client, api, code, kind, said, remedy, hold
):
    api.script = [refuse(code, said, type=kind)]
    result, decoded, ordinary = client.both_ways(request("hello", schema=SCHEMA), limit=2000)
    assert (result.counts, decoded.counts, decoded.outcome) == (None, None, ordinary.outcome)
    assert (decoded.outcome.remedy, decoded.outcome.failure.hold) == (remedy, hold)


def test_owners_headers_and_sampling_reach_a_batch_and_no_secret_is_in_what_is_stored(run, api, provider):
    keys = KEYS._replace(headers={"x-gateway": "gw-0123456789"})
    params = {"temperature": 0.25, "timeout": 5, "service_tier": "flex", "speed": "fast", "extra_headers": {"X-A": "b"}}
    model = {"anthropic": "claude-haiku-4-5", "openai": "gpt-4.1-mini"}[provider]
    client = Client(run, api, provider, keys, params=params, model=model)
    assert "0123456789" not in str(run(client.wire.encode(request("hello"), keys, None)))
    assert client.results(client.send(1).id)
    (asked,), headers = api.requests, {name.lower(): value for name, value in api.ours[0].headers.items()}
    assert asked["temperature"] == 0.25 and not {"service_tier", "speed"} & set(asked)
    assert (headers["x-gateway"], headers["x-a"]) == ("gw-0123456789", "b")
    assert headers.get("anthropic-version") == {"anthropic": "2023-06-01", "openai": None}[provider]
    assert api.keys == {f"Bearer {keys.key}"}


def test_call_that_a_batch_cannot_take_is_not_encoded(run, api, provider):
    client = Client(run, api, provider, params={"stream": True})
    assert run(client.wire.encode(request("hello"), KEYS, None)) is None


@pytest.mark.parametrize("end", ["expired", "answered", "cancelled"])
def test_batch_that_ends_early_gives_just_the_results_that_were_billed_and_leaves_no_file(client, api, end):
    api.finishes, api.the_rest = 0.7, None if end == "cancelled" else end
    id = client.send(10).id
    if end == "cancelled":
        assert not client.poll(id).ended
        client.cancel(id)
    assert client.poll(id)[1:] == (True, False, 7, None)
    assert {f"row {number}" for number in client.results(id)} == {each.call for each in api.ledger}
    client.delete(id)
    client.delete(id)
    assert (len(api.ledger), api.files) == (7, {})


def test_cancel_may_be_repeated_while_it_takes_effect_and_afterwards(client, api):
    api.finishes, api.cancel_s = 0, 3600
    id = client.send(2).id
    api.at("before cancel", status(500))
    assert error_of(client.cancel, id).failure.category == "transport"
    assert client.cancel(id).cancelling and client.cancel(id).cancelling
    api.cancel_s = 0
    assert client.cancel(id).ended


@pytest.mark.parametrize(("code", "hold"), [(400, None), (401, "refused"), (404, None), (429, "busy")])
def test_refused_creation_is_in_no_doubt_is_not_retried_and_leaves_no_file(client, api, code, hold):
    api.at("before create", status(code, "Not now"))
    error = error_of(client.send, 2)
    assert (error.in_doubt, error.failure.hold, api.files, api.batches) == (False, hold, {}, {})
    assert "Not now" in error.failure.message and api.points.count("before create") == 1


def test_provider_that_is_down_leaves_no_doubt(client, api):
    api.stop()
    error = error_of(client.send, 2)
    assert (error.in_doubt, error.failure.hold) == (False, "unreachable")


@pytest.mark.parametrize(
    "entry", [drop(), status(500), status(504), status(408), status(200, b"<html>"), status(200, {}), hang()]
)
def test_creation_with_no_clear_answer_is_in_doubt_and_its_batch_is_found(client, api, entry, monkeypatch):
    client.send(1, "earlier")
    with monkeypatch.context() as patch:
        if entry.__qualname__.startswith("hang"):
            patch.setattr(batches, "_UPLOAD_S", 1)
        api.at("after create", entry)
        assert error_of(client.send, 2).in_doubt
    assert client.look(2).id == api.ours[1].id and len(api.ours) == 2


@pytest.mark.parametrize("clock_s", [0, -3600, 3600])
def test_batch_is_found_behind_pages_of_other_programs_batches_whatever_the_clocks(client, api, provider, clock_s):
    api.page, api.clock_s = 2, clock_s
    id = client.send(3).id
    for size, ended in [(3, True), (3, False), (4, False), (3, True), (1, True)]:
        api.add_foreign(provider, size, ended=ended)
    assert client.find("ours", client.began, 3, ()).id == id


def test_search_stops_at_batches_from_before_the_creation(client, api, provider):
    api.page = 2
    for _ in range(10):
        api.add_foreign(provider, 3).created_at -= 600
    api.files.clear()
    assert client.look(3) is None
    assert api.points.count("before list") <= 3


@only_anthropic
def test_running_batch_of_the_same_size_is_in_doubt_until_it_ends(client, api):
    api.finishes = 0
    other = client.send(3, "another_store").id
    assert error_of(client.look, 3).in_doubt
    assert client.look(3, [other]) is client.look(2) is None
    api.finish()
    assert client.look(3) is None


@only_openai
@pytest.mark.parametrize("points", [["after upload"], ["before create"], ["before create", "before delete"]])
def test_upload_with_no_batch_is_deleted_by_the_search_and_no_other_file_is(client, api, points):
    api.page = 1
    for point in points:
        api.at(point, drop() if len(points) == 1 else status(429))
    assert error_of(client.send, 2).in_doubt and api.our_files
    theirs = [api.add_foreign("openai", 2).files["input"] for _ in range(2)]
    assert (client.look(2), list(api.files)) == (None, theirs)


@only_openai
@pytest.mark.parametrize(("setting", "value", "hold"), [("rejects", True, None), ("queued_tokens", 100, "busy")])
def test_batch_that_fails_validation_ends_with_the_cause_and_no_results(client, api, setting, value, hold):
    setattr(api, setting, value)
    progress = client.poll(client.send(2).id)
    assert (progress.ended, progress.rejection.hold, client.results(progress.id)) == (True, hold, {})
    assert api.ours[0].error["message"] in progress.rejection.message


@pytest.mark.parametrize(
    ("point", "entry"),
    [
        ("during results", drop()),
        ("before results", status(500)),
        ("before results", status(200, b"<html>")),
        ("before results", status(302, headers={"Location": "/elsewhere"})),
    ],
)
def test_results_that_do_not_all_arrive_are_an_error_and_can_be_asked_for_again(client, api, point, entry):
    id = client.send(4).id
    api.at(point, entry)
    assert not error_of(client.results, id).gone
    assert len(client.results(id)) == 4


def test_batch_that_the_provider_no_longer_has_is_gone(client, api):
    id = client.send(1).id
    api.batches.clear()
    assert all(error_of(act, id).gone for act in (client.poll, client.cancel, client.results))


def test_results_larger_than_any_answer_are_read_without_holding_them(client, api, run):
    api.script = lambda asked: Say(last_text(asked) + "x" * 250_000)
    id = client.send(100).id
    # The server shares this process, so it is not traced until it has the whole answer ready.
    api.passes = lambda point, _: point != "during results" or not tracemalloc.start()

    async def total():
        return sum([len(each.body) async for each in client.wire.results(KEYS, id)])

    try:
        size = run(total())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > limits.MODEL_ANSWER_BYTES and 0 < peak < size / 3


@pytest.mark.parametrize(
    "settings",
    [
        {"provider": "anthropic", "model": "claude-haiku-4-5"},
        {"provider": "openai", "model": "gpt-6-luna"},
        {"provider": "anthropic", "model": "claude-sonnet-4-0"},  # The list has no batch price for it.
        {"provider": "openai", "model": "home-made", "input_usd_per_mtok": 3, "output_usd_per_mtok": 7},
    ],
)
def test_batch_tier_costs_and_sets_aside_half(settings):
    agent = Agent(**settings)
    rates, counts = prices.of_agent(agent, prices.published(*prices.listing(agent))), Counts(1000, 70, 500, 200)
    standard, batch = (prices.rate_for(rates, 1000, tier).cost(counts) for tier in (None, "batch"))
    assert batch == pytest.approx(standard / 2) and batch > 0
    assert prices.dearest(rates, 1000, "batch").of(9, 9) == pytest.approx(
        prices.dearest(rates, 1000, None).of(9, 9) / 2
    )
