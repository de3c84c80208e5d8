"""Read the rate limits and the waits that providers announce in their responses."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from ....common.limits import DAY_MS
from ...providers import Quota, Unit

_Fields = dict[str, str]

_UNITS: dict[str | None, Unit] = {
    None: "requests",
    "req": "requests",
    "requests": "requests",
    "tokens": "tokens",
    "input-tokens": "input-tokens",
    "output-tokens": "output-tokens",
}
_WINDOWS_MS = {"second": 1000, "10-second": 10_000, "minute": 60_000, "hour": 3_600_000, "1h": 3_600_000, "day": DAY_MS}
_DURATIONS_MS = {"ms": 1, "millisecond": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": DAY_MS}
_FIELD, _UNIT = "(?P<field>limit|remaining|reset|renewalperiod)", f"(?P<unit>{'|'.join(filter(None, _UNITS))})"
_USUAL = re.compile(f"(?:x-)?ratelimit-{_FIELD}(?:-{_UNIT})?(?:-(?P<window>{'|'.join(_WINDOWS_MS)}))?")
_ANTHROPIC = re.compile(f"anthropic-ratelimit-{_UNIT}-{_FIELD}")
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]+)?"
_DURATION = re.compile(rf"({_NUMBER}) ?(ms|millisecond|s|m|h|d)(?:s|ec(?:ond)?s?|in(?:ute)?s?|ours?|ays?)?(?![a-z])")
# Gemini's `"retryDelay": "37s"`, and sentences such as "Please try again in 7m12.5s" or "retry after 6 seconds".
_WAIT_IN_BODY = re.compile(rf"(?:retrydelay\W+|(?:try again|retry) (?:in|after) )((?:{_DURATION.pattern} ?)+)")
_PARAMETER = re.compile(r'(\w+)="?([^;,"\s]*)')
_MOST_QUOTAS = 8
_LONGEST_WAIT_MS = 8 * DAY_MS


def read_quotas(headers: Mapping[str, str], host: str, now: int) -> tuple[Quota, ...]:
    """The rate limits that a response's headers announce. `now` is in epoch milliseconds."""
    named = {name.lower(): value.strip() for name, value in headers.items() if "ratelimit" in name.lower()}
    if not named:
        return ()
    found: dict[tuple[Unit, int | None], _Fields] = {}
    for name, value in named.items():
        if match := _USUAL.fullmatch(name):
            window_ms = _WINDOWS_MS.get(match["window"])
            if host == "api.groq.com" and match["unit"] == "requests":
                window_ms = window_ms or DAY_MS
            found.setdefault((_UNITS[match["unit"]], window_ms), {})[match["field"]] = value
        elif match := _ANTHROPIC.fullmatch(name):
            found.setdefault((_UNITS[match["unit"]], 60_000), {})[match["field"]] = value
    if ("input-tokens", 60_000) in found:
        # Anthropic's plain `tokens` then repeats whichever limit is nearest, so it changes its meaning between calls.
        found.pop(("tokens", 60_000), None)
    policies = _policies(named.get("ratelimit-policy", ""), named.get("ratelimit", ""))
    quotas = [_quota(unit, window_ms, fields, now) for (unit, window_ms), fields in found.items()]
    quotas += [_quota("requests", None, fields, now) for fields in policies]
    return tuple(filter(None, quotas))[:_MOST_QUOTAS]


def wait_ms(status: int, headers: Mapping[str, str], body: str, now: int) -> int | None:
    """How long a refusal asks us to wait, if it says."""
    wait = next((each for each in _stated_waits_ms(status, headers, body, now) if each > 0), None)
    return None if wait is None else math.ceil(min(wait, _LONGEST_WAIT_MS))


def _stated_waits_ms(status: int, headers: Mapping[str, str], body: str, now: int) -> Iterator[float]:
    """Each wait that the response states, the most exact first."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        yield float(headers.get("retry-after-ms", ""))
    with suppress(ValueError):
        yield float(headers.get("retry-after", "")) * 1000
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        yield date.replace(tzinfo=date.tzinfo or UTC).timestamp() * 1000 - now
    yield from (_duration_ms(found[1]) for found in _WAIT_IN_BODY.finditer(body[:10_000].lower()))
    if status == 429:
        yield max((quota.reset_ms or 0 for quota in read_quotas(headers, "", now) if quota.remaining == 0), default=0)


def _duration_ms(text: str) -> float:
    return sum(float(count) * _DURATIONS_MS[unit] for count, unit in _DURATION.findall(text))


def _policies(policy: str, state: str) -> list[_Fields]:
    """Join the IETF's RateLimit-Policy and RateLimit headers by policy name. Early drafts use a number as the name."""
    states, policies = _items(state), []
    for name, stated in _items(policy).items():
        if stated.get("qu", "requests") == "requests":
            left = states.get(name, {})
            limit = {"limit": stated.get("q", name), "renewalperiod": stated.get("w", "")}
            policies.append(limit | {"remaining": left.get("r", ""), "reset": left.get("t", "")})
    return policies


def _items(header: str) -> dict[str, _Fields]:
    items = (item.partition(";") for item in header.split(",") if item)
    return {name.strip(' "'): dict(_PARAMETER.findall(parameters)) for name, _, parameters in items}


def _quota(unit: Unit, window_ms: int | None, fields: _Fields, now: int) -> Quota | None:
    # Early IETF drafts list their policies after the limit: `100, 100;w=60`.
    limit = int(_number(fields.get("limit", "").partition(",")[0]) or 0)
    if not limit:
        return None
    remaining, period_s = _number(fields.get("remaining", "")), _number(fields.get("renewalperiod", ""))
    reset_ms = _reset_ms(fields.get("reset", ""), now)
    return Quota(
        unit,
        limit,
        None if remaining is None else min(limit, int(remaining)),
        None if reset_ms is None else round(min(max(0, reset_ms), 31 * DAY_MS)),
        round((period_s or 0) * 1000) or window_ms,
    )


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(_NUMBER, text) else None


def _reset_ms(text: str, now: int) -> float | None:
    if (number := _number(text)) is not None:
        # Epoch milliseconds, epoch seconds, or seconds from now.
        return number - now if number > 1e12 else number * 1000 - now if number > 1e9 else number * 1000
    if text and not _DURATION.sub("", text):
        return _duration_ms(text)
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo:
            return moment.timestamp() * 1000 - now
    return None
