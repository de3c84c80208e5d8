import asyncio
import random

from tickwork.common import limits
from tickwork.workers.secrets import Secrets
from tickwork.workers.turn.attempt import OutputStream, RunOutput

# One begins another, and one ends as all of them begin.
KEYS = {"OPENAI_API_KEY": "sk-4f9Zq81LmX", "GROQ_API_KEY": "sk-4f9Zq81LmX-and-7Tb2", "XAI_API_KEY": "sk-é77Qw01Zp3-sk"}


def test_stream_is_redacted_as_the_whole_text_is_wherever_it_is_cut(tmp_path):
    secrets, dice = Secrets(tmp_path, environ=KEYS), random.Random(0)
    for _ in range(300):
        text = "".join(dice.choices([*KEYS.values(), "s", "sk-", " ", "\n", "é€"], k=12)) + "."
        data, shown = text.encode(), []
        stream = OutputStream(secrets, shown.append)
        while data:
            stream.feed(data[: (size := dice.randint(1, 30))])
            data = data[size:]
        stream.close()
        assert "".join(shown) == secrets.redact(text)


def test_nothing_piles_up_behind_a_leader_that_does_not_answer():
    async def flood():
        output = RunOutput(1, (sent := asyncio.Queue()).put_nowait)
        output.write("command", "first")
        await sent.get()
        for _ in range(20):
            output.write("command", "x" * 100_000)
            await asyncio.sleep(0.02)
        assert sent.empty()
        output.confirmed()
        return sum(len(piece.text) for piece in (await sent.get()).pieces)

    assert asyncio.run(flood()) <= limits.OUTPUT_START_CHARS + limits.OUTPUT_END_CHARS + limits.OUTPUT_PIECE_CHARS


def test_quick_output_that_is_only_the_reply_is_not_sent_as_well():
    async def sent_with(reply):
        output = RunOutput(1, (sent := []).append)
        output.write("command", "42\n")
        output.finish(reply)
        return len(sent)

    assert [asyncio.run(sent_with(reply)) for reply in ("42", "", None)] == [0, 1, 1]
