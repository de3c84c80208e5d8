"""The log: one line for each event, on standard error."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, cast

import msgspec

from ..common.text import clean, visible

Level = Literal["info", "warning", "error"]
Entry = tuple[Level, str, Mapping[str, object]]
"""An event's level, name and fields. A field that is None is left out."""

_LEVELS = logging.getLevelNamesMapping()
_WAITING_LINES = 50_000


class Log(logging.Logger):
    """A logger with no parent, so a host program's own logging neither changes it nor is changed by it."""

    def __init__(self, *, verbose: bool, json: bool = False) -> None:
        super().__init__("tickwork", logging.INFO if verbose else logging.ERROR)
        self.verbose = verbose
        self.lines = _Lines()
        self.lines.json = json
        self.addHandler(handler := _Stderr())
        handler.setFormatter(self.lines)
        self.close = handler.close

    def write(self, level: Level, event: str, **fields: object) -> None:
        self.write_all([(level, event, fields)], level)

    def write_all(self, entries: Sequence[Entry], level: Level = "info") -> None:
        """Log many events as one record, since a record for each of a tick's thousand turns would cost too much."""
        if entries and (number := _LEVELS[level.upper()]) >= self.level:
            self.handle(logging.makeLogRecord({"name": self.name, "levelno": number, "msg": entries}))


class _Lines(logging.Formatter):
    json = False

    def format(self, record: logging.LogRecord) -> str:
        line = _as_json if self.json else _as_text
        stamp = self.formatTime(record, f"%Y-%m-%dT%H:%M:%S.{int(record.msecs):03}%z")
        return "".join([line(stamp, *entry) for entry in cast(Sequence[Entry], record.msg)])


class _Stderr(logging.Handler):
    """Writes on a thread, so that a stalled reader cannot block the tick.

    If the buffer fills, the oldest lines are lost.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque(maxlen=_WAITING_LINES)
        self._wake = threading.Event()
        self._closing = False
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines += self.format(record).splitlines(keepends=True)
        if not self._writer.ident:
            self._writer.start()
        self._wake.set()

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self._wake.set()
            if self._writer.is_alive():
                self._writer.join(2)
        super().close()

    def _write(self) -> None:
        while self._lines or not self._closing:
            if not self._closing:
                self._wake.wait()
                time.sleep(0.005)  # One write then takes the lines of several ticks.
                self._wake.clear()
            data = "".join([self._lines.popleft() for _ in range(len(self._lines))]).encode()
            with suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


def _as_json(stamp: str, level: Level, event: str, fields: Mapping[str, object]) -> str:
    given = {name: clean(v) if isinstance(v, str) else v for name, v in fields.items() if v is not None}
    return _encoded({"time": stamp, "level": level, "event": event, **given}) + "\n"


def _as_text(stamp: str, level: Level, event: str, fields: Mapping[str, object]) -> str:
    line = f"{stamp} {level} {event}"
    for name, value in fields.items():
        # Text is quoted where it could pass for another field or another line.
        if isinstance(value, str) and (not value.isprintable() or " " in value or '"' in value or "=" in value):
            line += f" {name}={_encoded(clean(value))}"
        elif value is not None:
            line += f" {name}={value}" if value != "" else f' {name}=""'
    return line + "\n"


def _encoded(value: object) -> str:
    return visible(msgspec.json.encode(value).decode())
