"""Send the leader what a run's commands print, as they print it. The middle of a flood is dropped."""

import asyncio
import codecs
from collections.abc import Callable

from ...common import limits
from ...common.text import clean
from ..protocol import Output, Piece
from ..secrets import Secrets

# The delay before the first send. A quick command ends sooner, so its output shares the commit of its outcome.
_FIRST_S = 0.05
_EVERY_S = 0.2
_FLOODED_EVERY_S = 0.7
_Decoder = codecs.getincrementaldecoder("utf-8")


class RunOutput:
    """More is sent only once the leader has stored the last, so nothing piles up behind a leader that cannot write."""

    def __init__(self, run: int, send: Callable[[Output], None]) -> None:
        self._run = run
        self._send = send
        self._unsent: list[Piece] = []
        self._written = 0
        self._sent = 0
        self._unconfirmed = 0
        self._delay_s = _FIRST_S
        self._timer: asyncio.TimerHandle | None = None

    def write(self, source: str, text: str) -> None:
        pieces = self._unsent
        while text:
            filled = self._written % limits.OUTPUT_PIECE_CHARS
            room = limits.OUTPUT_PIECE_CHARS - filled
            if not (filled and pieces and pieces[-1].source == source):
                pieces.append(Piece(self._written, source, ""))
            pieces[-1].text += text[:room]
            self._written += len(text[:room])
            text = text[room:]
        middle = limits.output_middle(self._written)
        self._unsent = [piece for piece in pieces if piece.start not in middle]
        self._schedule_flush()

    def confirmed(self) -> None:
        self._unconfirmed -= 1
        self._schedule_flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._unsent:
            self._send(Output(self._run, self._unsent))
            self._delay_s = _FLOODED_EVERY_S if self._written - self._sent > limits.OUTPUT_END_CHARS else _EVERY_S
            self._unsent, self._sent = [], self._written
            self._unconfirmed += 1

    def finish(self, reply: str | None) -> None:
        """Output that only repeats the reply is not stored a second time."""
        whole = "".join(piece.text for piece in self._unsent if piece.source == "command")
        if len(whole) == self._written and whole.rstrip("\r\n") == reply:
            self._unsent = []
        self.flush()

    def _schedule_flush(self) -> None:
        if self._unsent and not self._timer and not self._unconfirmed:
            self._timer = asyncio.get_running_loop().call_later(self._delay_s, self.flush)


class Stream:
    """One pipe of a command. It passes on text that is fit to store, however the reads cut a character or a secret."""

    def __init__(self, secrets: Secrets, write: Callable[[str], None]) -> None:
        self.ending = ""
        self._secrets = secrets
        self._write = write
        self._decoder = _Decoder(errors="replace")
        self._held = ""

    def feed(self, data: bytes, *, last: bool = False) -> None:
        text = self._held + clean(self._decoder.decode(data, last))
        if text:
            text, self._held = self._secrets.redact_stream(text, last=last)
            self.ending = (self.ending + text)[-limits.ERROR_CHARS :]
            self._write(text)

    def close(self) -> None:
        self.feed(b"", last=True)
