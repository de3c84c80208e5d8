"""Timestamps and ids for new records. Code that makes decisions takes the time as an argument instead."""

import os
import re
import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000


TASK_ID = re.compile(r"t-[\w-]{1,100}", re.ASCII)

_AT_ONCE = 256
_WIDTH = len("xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx ")
_FIXED = {8: b"-", 13: b"-", 14: b"4", 18: b"-", 23: b"-", 36: b" "}
_VARIANT_AT = 19
_DIGITS = b"0123456789abcdef" * 16
_VARIANTS = b"89ab" * 64

_unused: list[str] = []
os.register_at_fork(after_in_child=_unused.clear)


def new_id(letter: str) -> str:
    while True:
        try:
            return f"{letter}-{_unused.pop()}"
        except IndexError:
            _unused.extend(_uuids())


def _uuids() -> list[str]:
    """Random version-4 UUIDs, made in bulk because `uuid.uuid4` would be a fifth of the cost of storing a task."""
    noise = os.urandom(_WIDTH * _AT_ONCE)
    text = bytearray(noise.translate(_DIGITS))
    text[_VARIANT_AT::_WIDTH] = noise[_VARIANT_AT::_WIDTH].translate(_VARIANTS)
    for at, character in _FIXED.items():
        text[at::_WIDTH] = character * _AT_ONCE
    return text.decode().split()
