"""Quote what someone typed, and find what they probably meant."""

import re
from collections.abc import Iterable

_QUOTED_CHARS = 80


def quote(text: str) -> str:
    return repr(text) if len(text) <= _QUOTED_CHARS else f"{text[:_QUOTED_CHARS]!r}…"


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice most like `word`, whatever its case and separators. `cutoff` is the least likeness, from 0 to 1."""
    from difflib import get_close_matches

    by_letters = {letters(choice): choice for choice in choices}
    matches = get_close_matches(letters(word[:_QUOTED_CHARS]), by_letters, n=1, cutoff=cutoff)
    return by_letters[matches[0]] if matches else None


def letters(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))


def flag_word(field: str) -> str:
    """What flags and task files call an option: `max-late` for `maxLateMs`."""
    return re.sub("(?=[A-Z])", "-", field.removesuffix("Ms")).lower()
