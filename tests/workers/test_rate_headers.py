import json
import urllib.error
import urllib.request

import msgspec
import pytest

from benchmarks.limits.provider import Provider, Scenario
from benchmarks.limits.server import serving
from tickwork.common.stamps import now_ms
from tickwork.workers.agents.wires.rate_limits import read_quotas
from tickwork.workers.providers import Quota

NOW, MINUTE, DAY = 1_800_000_000_000, 60_000, 86_400_000


def trio(name, limit, remaining, reset):
    return {name.format("limit"): limit, name.format("remaining"): remaining, name.format("reset"): reset}


PROVIDERS = {
    "api.openai.com": (
        trio("x-ratelimit-{}-requests", "5000", "4999", "12ms") | trio("x-ratelimit-{}-tokens", "900", "0", "1m0.5s"),
        [Quota("requests", 5000, 4999, 12), Quota("tokens", 900, 0, 60_500)],
    ),
    "mine.openai.azure.com": (
        trio("x-ratelimit-{}-requests", "50", "45", "2") | {"x-ratelimit-renewalperiod-requests": "10"},
        [Quota("requests", 50, 45, 2000, 10_000)],
    ),
    "api.groq.com": (
        trio("x-ratelimit-{}-requests", "1000", "998", "2m52.8s") | {"x-ratelimit-limit-tokens": "8000"},
        [Quota("requests", 1000, 998, 172_800, DAY), Quota("tokens", 8000)],
    ),
    "api.anthropic.com": (
        trio("anthropic-ratelimit-input-tokens-{}", "30000", "29000", "2027-01-15T08:00:02Z")
        | {"anthropic-ratelimit-tokens-limit": "38000", "anthropic-ratelimit-output-tokens-limit": "8000"},
        [Quota("input-tokens", 30_000, 29_000, 2000, MINUTE), Quota("output-tokens", 8000, None, None, MINUTE)],
    ),
    "api.mistral.ai": (
        {
            "x-ratelimit-limit-req-minute": "720",
            "x-ratelimit-remaining-req-minute": "717",
            "x-ratelimit-tokens-query-cost": "52",
        },
        [Quota("requests", 720, 717, None, MINUTE)],
    ),
    "openrouter.ai": (trio("X-RateLimit-{}", "20", "0", str(NOW + 7000)), [Quota("requests", 20, 0, 7000)]),
    "ietf.example": (
        {"RateLimit-Policy": '"a";q=100;w=60, "b";q=9;qu="content-bytes";w=1', "RateLimit": '"a";r=50;t=30'},
        [Quota("requests", 100, 50, 30_000, MINUTE)],
    ),
    "early-ietf.example": (trio("RateLimit-{}", "100, 100;w=60", "98", "3"), [Quota("requests", 100, 98, 3000)]),
}


@pytest.mark.parametrize("host", PROVIDERS)
def test_each_providers_limits_are_read_and_can_travel(host):
    headers, expected = PROVIDERS[host]
    sent = msgspec.msgpack.encode(read_quotas(headers, host, NOW))
    assert msgspec.msgpack.decode(sent, type=list[Quota]) == expected


@pytest.mark.parametrize("junk", ["", "-1", "nan", "inf", "1e999", "9" * 400, "soon", "٣", "2027-13-45T00:00:00Z"])
def test_what_cannot_be_read_is_left_out(junk):
    assert read_quotas(trio("x-ratelimit-{}-tokens", junk, "5", "1s") | {"RateLimit-Policy": junk}, "host", NOW) == ()
    assert read_quotas(trio("x-ratelimit-{}-tokens", "10", junk, junk), "host", NOW) == (Quota("tokens", 10),)


@pytest.mark.parametrize("path", ["chat/completions", "messages"])
def test_a_real_answer_and_a_real_refusal_carry_the_limit(path):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hello"}]}).encode()
    post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with (
        serving(Provider(Scenario(1 / 60, window_s=60, announces=True, latency_s=0))) as address,
        post(f"http://{address}/v1/{path}", body) as answer,
        pytest.raises(urllib.error.HTTPError) as refusal,
    ):
        post(f"http://{address}/v1/{path}", body)
    assert refusal.value.code == 429
    for headers in (answer.headers, refusal.value.headers):
        quota = read_quotas(dict(headers), "127.0.0.1", now_ms())[0]
        assert (quota.unit, quota.limit, quota.remaining) == ("requests", 1, 0) and 0 < quota.reset_ms <= 61_000
