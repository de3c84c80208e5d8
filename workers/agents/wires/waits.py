"""How long a server asks to be left alone, in each of the forms that servers use."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

from ....common import limits
from ....common.stamps import now_ms
from ... import rate_headers

LONGEST_MS = 8 * limits.DAY_MS

_UNIT_S = {"ms": 0.001, "millisecond": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_PART = r"(\d{1,10}(?:\.\d+)?) ?(ms|millisecond|s|m|h|d)(?:s|ec(?:ond)?s?|in(?:ute)?s?|ours?|ays?)?(?![a-z])"
# Gemini's `"retryDelay": "37s"`, and sentences such as "Please try again in 7m12.5s" or "retry after 6 seconds".
_IN_BODY = re.compile(rf"(?:retrydelay\W+|(?:try again|retry) (?:in|after) )((?:{_PART} ?)+)")


def announced_ms(status: int, headers: Mapping[str, str], body: str) -> int | None:
    seconds = next((each for each in _announced_s(status, headers, body) if each > 0), None)
    return None if seconds is None else math.ceil(min(seconds * 1000, LONGEST_MS))


def _announced_s(status: int, headers: Mapping[str, str], body: str) -> Iterator[float]:
    """The most exact form comes first."""
    with suppress(ValueError):
        yield float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        yield float(headers.get("retry-after", ""))
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        yield date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    for found in _IN_BODY.finditer(body[:10_000].lower()):
        yield sum(float(amount) * _UNIT_S[unit] for amount, unit in re.findall(_PART, found[1]))
    if status == 429:
        used_up = [quota for quota in rate_headers.read(headers, "", now_ms()) if quota.remaining == 0]
        yield max((quota.reset_ms or 0 for quota in used_up), default=0) / 1000
