"""Codex's log of a conversation. Its events name no model, and count tokens only when a turn has ended well."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..wires.wire import Counts
from .program import Progress


class CodexLog:
    def __init__(self, home: Path, conversation: str) -> None:
        self.totals: Counts | None = None
        self._home = home
        self._conversation = conversation
        self._offsets: dict[Path, int] = {}
        self._asked_for_tool = False

    def read_on(self, progress: Progress) -> None:
        """Take in what has been written since the last time."""
        for line in self._new_lines():
            with suppress(ValueError, TypeError):
                self._read(json.loads(line), progress)

    def _new_lines(self) -> Iterator[bytes]:
        for path in list(self._offsets or self._home.glob(f"sessions/*/*/*/rollout-*{self._conversation}.jsonl")):
            with suppress(FileNotFoundError), path.open("rb") as lines:
                lines.seek(self._offsets.setdefault(path, 0))
                for line in lines:
                    if not line.endswith(b"\n"):
                        break  # It is still being written.
                    self._offsets[path] += len(line)
                    yield line

    def _read(self, entry: Any, progress: Progress) -> None:
        match entry:
            case {"type": "turn_context", "payload": {"model": str(model)}}:
                progress.model = model
            case {"type": "response_item", "payload": {"type": str(kind)}} if kind.endswith("_call"):
                self._asked_for_tool = progress.in_tool = True
            case {"type": "response_item", "payload": {"type": str(kind)}} if kind.endswith("_call_output"):
                progress.in_tool = False
            case {"type": "token_usage_record", "payload": {"usage": dict(usage)}}:
                progress.calls.append(call := tokens(usage))
                progress.goes_on, self._asked_for_tool = self._asked_for_tool, False
                # Its own totals come only after the call's tools have run, and it may be killed before that.
                self.totals = _sum(self.totals or Counts(), call)
            case {"payload": {"type": "token_count", "info": {"total_token_usage": dict(usage)}}}:
                self.totals = tokens(usage)


def tokens(usage: dict[str, Any]) -> Counts:
    whole, cached, output = (int(usage.get(f"{name}_tokens", 0)) for name in ("input", "cached_input", "output"))
    return Counts(whole, output, cached)


def _sum(a: Counts, b: Counts) -> Counts:
    return Counts((a.input or 0) + (b.input or 0), (a.output or 0) + (b.output or 0), a.cache_read + b.cache_read)
