"""Fill in a message's `{{placeholders}}`, and say which parts of the message came from outside."""

import re
from collections.abc import Callable, Sequence

import msgspec

from .limits import NAME_CHARS
from .text import clean

Spans = list[tuple[int, int]]
"""The start and end of each inserted value."""
ABSENT = object()
OUTSIDE_TAG = "outside-data"
_FORGED_TAG = re.compile(rf"<(?=[\s/]*{OUTSIDE_TAG})", re.IGNORECASE)


class Template:
    """With a root such as `body`, only `{{body}}` and `{{body.a.b}}` are placeholders. With none, any name is."""

    def __init__(self, text: str, *roots: str) -> None:
        name = rf"(?:{'|'.join(map(re.escape, roots))})(?:\.[^.{{}}]++)*+" if roots else r"[^{}]++"
        pieces = re.split(rf"\{{\{{\s*+({name})\s*+\}}\}}", clean(text))
        self.words = pieces[::2]
        self.names = [name.rstrip() for name in pieces[1::2]]

    def length(self, values: Sequence[str]) -> int:
        """The length of what `fill` would return, so that a caller can refuse a huge message without building it."""
        return sum(map(len, values)) + sum(map(len, self.words))

    def fill(self, values: Sequence[str]) -> tuple[str, Spans]:
        """The message with one of `values` in place of each of `names`, and where each value is in it."""
        pieces, spans, start = [self.words[0]], [], len(self.words[0])
        for value, after in zip(values, self.words[1:], strict=True):
            if value:
                spans.append((start, start + len(value)))
            pieces += value, after
            start += len(value) + len(after)
        return "".join(pieces), spans


def words_around(message: str, spans: Sequence[tuple[int, int]]) -> list[str]:
    """The text between a message's inserted values, which is the `words` of its template."""
    edges = [0, *(edge for span in spans for edge in span), len(message)]
    return [message[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def replace_spans(message: str, spans: Sequence[tuple[int, int]], replace: Callable[[str], str]) -> str:
    """The message, with each piece of outside text passed through `replace`."""
    parts = []
    position = 0
    for start, end in sorted(spans):
        start = max(start, position)
        if start < end:
            parts += [message[position:start], replace(message[start:end])]
            position = end
    return "".join(parts) + message[position:]


def marked(text: str) -> str:
    """Wrap untrusted text in the tag that tells a model it is data. A forged tag inside the text is escaped."""
    return f"<{OUTSIDE_TAG}>{_FORGED_TAG.sub('&lt;', text)}</{OUTSIDE_TAG}>"


def look_up(value: object, keys: Sequence[str]) -> object:
    """What is at this path of a JSON value, or `ABSENT`."""
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key, ABSENT)
        elif isinstance(value, list) and re.fullmatch("[0-9]{1,9}", key) and int(key) < len(value):
            value = value[int(key)]
        else:
            return ABSENT
    return value


def as_text(value: object) -> str:
    if value is None or value is ABSENT:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def as_key(text: str) -> str:
    """The text as an item's key. If it is empty or too long, the key is its start and its hash."""
    from hashlib import sha256

    if 0 < len(text := clean(text)) <= NAME_CHARS:
        return text
    return f"{text[: NAME_CHARS // 2]}…{sha256(text.encode()).hexdigest()[:32]}"
