import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.bot_api import TOKEN
from tickwork.scheduler.reports import messages


def styled_parts(message):
    units = message["text"].encode("utf-16-le")
    return [
        (each["type"], units[2 * each["offset"] : 2 * (each["offset"] + each["length"])].decode("utf-16-le"))
        for each in message.get("entities", ())
    ]


def test_models_markdown_becomes_entities_and_the_rest_of_the_report_stays_text(bot, answered, deliver):
    answered("😀 **Two** fixes, in [a.py](/src/a.py) and [docs](https://example.com):\n\n- [x] `x < y`", ["No *tool*."])
    deliver()
    (message,) = bot.chat
    assert styled_parts(message) == [("bold", "Two"), ("text_link", "docs"), ("code", "x < y")]
    assert "Task: Look at *this* 😀 (" in message["text"] and len(bot.calls) == 1
    assert message["text"].endswith("\n\n😀 Two fixes, in a.py and docs:\n\n✅ x < y\n\n⚠️ No *tool*.")


@pytest.mark.parametrize("agent, is_styled", [("default", True), ("shell", False), ("remind", False)])
def test_only_a_model_writes_markdown(bot, answered, deliver, agent, is_styled):
    answered("**a**", agent=agent)
    deliver()
    assert bot.texts[0].endswith("\n\na" if is_styled else "\n\n**a**")


def test_reply_that_conversion_would_damage_arrives_as_written(bot, answered, deliver):
    replies = [
        "It returns a **List<String>**",
        "<details>\nAll of it\n</details>\n\n**End**",
        "a || b || c",
        "2*3*4 is 24",
        '{"name": "_a_ \\"b\\""}',
        "**a** &#x202e;",
        f"{TOKEN[:12]}**{TOKEN[12:15]}**{TOKEN[15:]}",
        "- " * 1400 + "a",
        ">" * 2000,
        "**a** " * 101,
    ]
    for reply in replies:
        answered(reply)
    deliver()
    assert [text.partition("\n\n")[2] for text in bot.texts] == replies
    assert not any("entities" in call for call in bot.calls)


def test_entities_that_telegram_refuses_or_a_broken_converter_fail_no_delivery(bot, answered, deliver, monkeypatch):
    bot.refuse = lambda arguments: (400, "Bad Request: wrong URL host") if "entities" in arguments else None
    answered("[a](https://.)")
    deliver()
    monkeypatch.setattr("telegramify_markdown.convert", lambda *_, **__: 1 / 0)
    answered("**b**")
    deliver()
    assert [text.partition("\n\n")[2] for text in bot.texts] == ["[a](https://.)", "**b**"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*"*_`~>#|$[]()\\\n 😀é", "```", "word", "\n\n", "- ", "(https://e.com)"]), max_size=30)
)
def test_entities_stay_within_the_reply(pieces):
    if styled := messages.style("😀 head\n", "".join(pieces), "\nend"):
        stop = len(styled.text.encode("utf-16-le")) // 2 - len("\nend")
        assert all(8 <= each["offset"] < each["offset"] + each["length"] <= stop for each in styled.entities)
        assert len(styled_parts(styled._asdict())) == len(styled.entities)
