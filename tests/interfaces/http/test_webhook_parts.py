import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tickwork.common.text import CUT_MARK, clean
from tickwork.scheduler.webhooks import DeliveryRate, objection, render

BODY = {"a": {"b": "text", "n": 1.5, "yes": True, "none": None}, "list": [{"é": 1}, "second"], "two words": "ok"}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{body.a.b}} {{ body.a.n }} {{body.a.yes}}", "text 1.5 true"),
        ("[{{body.a.none}}{{body.missing.deeper}}{{body.a.b.upper}}{{body.list.2}}{{body.list.-1}}]", "[]"),
        ("{{body.list}}", '[{"é":1},"second"]'),
        ("{{body.list.1}} {{body.two words}}", "second ok"),
        ("{{bodyguard}} {{env.HOME}} {body.a} {{{body.a.b}}}", "{{bodyguard}} {{env.HOME}} {body.a} {text}"),
    ],
)
def test_placeholders(template, message):
    assert render(template, BODY)[0] == message


def test_headers_are_marked_as_outside_text_in_their_order_among_the_body():
    message, spans = render("{{header.A}}-{{body.a.b}}-{{header.B}}{{header.A}}", BODY, headers={"a": "1", "b": "2"})
    assert (message, [message[slice(*span)] for span in spans]) == ("1-text-21", ["1", "text", "2", "1"])


def test_longest_value_is_cut_first_and_the_template_never():
    message, _ = render("{{body.long}} by {{body.who}}. Summarize.", {"long": "x" * 20_000, "who": "them"})
    assert len(message) == 16_000
    assert message.endswith(f"x{CUT_MARK} by them. Summarize.")


def test_large_value_under_many_placeholders_is_cut_before_the_message_is_built():
    body = {"text": "x" * 1_000_000}
    tracemalloc.start()
    try:
        message, spans = render("{{body}}" * 2000, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(message), len(spans)) == (16_000, 2000)
    assert peak < 10_000_000


VALUES = st.lists(st.sampled_from(["{{body.0}}", "}}", "\0", "\ud800", "😀", "x" * 40, " "]), max_size=8).map("".join)
WORDS = st.text("ab \n\0é", max_size=10)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(WORDS, st.lists(st.tuples(VALUES, WORDS), max_size=5), st.integers(0, 300))
def test_spans_mark_exactly_the_inserted_text_however_it_is_cut(first, pairs, spare):
    template = first + "".join(f"{{{{body.{index}}}}}{words}" for index, (_, words) in enumerate(pairs))
    whole = clean(first + "".join(value + words for value, words in pairs))
    limit = len(template) + spare
    message, spans = render(template, [value for value, _ in pairs], limit)

    assert len(message) <= limit
    assert (message == whole) == (len(whole) <= limit)
    unmarked = "".join(char for at, char in enumerate(message) if not any(start <= at < end for start, end in spans))
    assert unmarked == clean(first + "".join(words for _, words in pairs))
    for (start, end), value in zip(spans, [clean(value) for value, _ in pairs if value], strict=True):
        kept, mark, _ = message[start:end].partition("…")
        assert value.startswith(kept) if mark else kept == value


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.sampled_from(["{{", "}}", "{", "body", ".", "a", "list", "0", "9" * 20, " ", "²"])).map("".join))
def test_any_template_renders_and_whole_body_is_json(template):
    message, spans = render(template + "\n{{body}}", BODY)
    assert json.loads(message[slice(*spans[-1])]) == BODY


def test_githubs_published_signature_holds_for_its_body_only():
    headers = {"x-hub-signature-256": "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"}
    assert objection("It's a Secret to Everybody", headers, b"Hello, World!", 0) is None
    assert objection("It's a Secret to Everybody", headers, b"Hello, World?", 0)


def test_standard_webhooks_published_signature_holds_for_five_minutes_either_way():
    sent, body, secret = 1614265330, b'{"test": 2432232314}', "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
    headers = {
        "webhook-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
        "webhook-timestamp": str(sent),
        "webhook-signature": "v1,b2xk v1a,\udcff v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
    }
    believed = [not objection(secret, headers, body, (sent + late) * 1000) for late in (-301, -300, 300, 301)]
    assert believed == [False, True, True, False]
    assert objection(secret, headers, body + b" ", sent * 1000)
    for name in headers:
        assert objection(secret, headers | {name: "\udcff"}, body, sent * 1000)


def test_rate_says_when_there_is_room_again_and_counts_no_refusal():
    rate = DeliveryRate()
    assert [rate.take("a", 2, now) for now in (0, 10, 20, 59.5, 60, 61, 70)] == [0, 0, 40, 1, 0, 9, 0]
    assert rate.take("b", 2, 70) == 0
