"""Instants and durations, from text and to text. Both are counted in milliseconds."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Literal

from ...common.errors import BadInput
from ...common.limits import AHEAD_MS, DAY_MS
from ..validation.spelling import quote
from . import english, zones

# Which times may be in the past: only epoch milliseconds, none, or any.
Past = Literal["epoch", "never", "any"]

_PAST_GRACE_MS = 60_000
_LEAST_MS = 10**11
_MOST_MS = 32_503_680_000_000
_INTEGER = r"(?a)[+-]?\d{1,30}"
_RUN_TOGETHER_DATE = r"20\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])[0-2]\d[0-5]\d(\d\d)?"

_UNITS = {
    name: size
    for size, names in (
        (1, "ms msec msecs millisecond milliseconds"),
        (1000, "s sec secs second seconds"),
        (60_000, "m min mins minute minutes"),
        (3_600_000, "h hr hrs hour hours"),
        (DAY_MS, "d day days"),
        (7 * DAY_MS, "w wk wks week weeks"),
    )
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_PART = rf"(?a)({_NUMBER}) ?([a-z]+)(?:,? and |, | )?"
_ISO_DURATION = r"p((?:\d+[wd])*)(?:t((?:[\d.]+[hms])+))?"
_LONGEST_DURATION = 100


def parse_instant(text: str, tz: str | None, now: int, *, past: Past = "epoch") -> int:
    """Read epoch milliseconds or a written time. One without an offset is read in `tz`, else in the machine's zone."""
    typed = text.strip()
    if re.fullmatch(_RUN_TOGETHER_DATE, typed):
        raise BadInput(f"{typed} looks like a date with no separators. Write it like 2027-07-01 09:00.", "at")
    if re.fullmatch(_INTEGER, typed):
        return check_instant(int(typed), now, past=past, tz=tz, written=True)
    ms = now if typed.lower() == "now" else english.read_moment(text, tz, now)
    return ms if past == "any" else _within_reach(ms, now, tz, may_be_past=False)


def check_instant(ms: int, now: int, *, past: Past = "epoch", tz: str | None = None, written: bool = False) -> int:
    """Check epoch milliseconds. If they were `written` as text, an error also offers a date in their place."""
    if ms in english.YEARS:
        whole_date = f"a whole date ({ms}-07-01 09:00) or " * written
        raise BadInput(f"{ms} looks like a year. Pass {whole_date}epoch milliseconds.", "at")
    if _LEAST_MS <= ms * 1000 < _MOST_MS:
        or_date = f" or a date ({zones.moment(ms, zones.zone_or_local(tz)):%Y-%m-%dT%H:%M})" * written
        raise BadInput(f"{ms} looks like seconds. Pass milliseconds ({ms * 1000}){or_date}.", "at")
    if not (0 if past == "any" else _LEAST_MS) <= ms < _MOST_MS:
        size = "small" if ms < _LEAST_MS else "large"
        raise BadInput(f"{ms} is too {size} for epoch milliseconds. It is now {now} ({format_local(now, tz)}).", "at")
    return ms if past == "any" else _within_reach(ms, now, tz, may_be_past=past == "epoch")


def _within_reach(ms: int, now: int, tz: str | None, *, may_be_past: bool) -> int:
    if ms > now + AHEAD_MS:
        raise BadInput(f"{format_local(ms, tz)} is more than 10 years ahead. Pass an earlier time.", "at")
    if ms < now - _PAST_GRACE_MS and not may_be_past:
        raise BadInput(
            f"{format_local(ms, tz)} is in the past: it is now {format_local(now, tz)}. Pass a later time.", "at"
        )
    return ms


def parse_duration(text: str, param: str = "duration") -> int:
    """Read seconds (`90`), amounts with units (`1h30m`, `2 days`) or ISO 8601 (`PT20M`)."""

    def refuse(cause: str) -> BadInput:
        return BadInput(f"{quote(text)} {cause}. Write seconds (3600), or units: 45s, 20m, 1h30m, 2d, 1w.", param)

    typed = " ".join(text.lower().split()).removeprefix("+")
    if len(typed) > _LONGEST_DURATION:
        raise refuse("is not a duration")
    if typed.startswith("-"):
        raise refuse("is negative")
    if re.fullmatch(rf"{_NUMBER} ?M", text.strip()):
        raise refuse("could mean minutes or months")
    if iso := re.fullmatch(_ISO_DURATION, typed):
        typed = "".join(iso.groups(""))
    elif re.fullmatch(_NUMBER, typed):
        typed += "s"
    parts = re.findall(_PART, typed)
    if not parts or re.sub(_PART, "", typed):
        raise refuse("is not a duration")
    for _, unit in parts:
        if unit.startswith(("mo", "y")):
            raise refuse("has no fixed length, since months and years vary")
        if unit not in _UNITS:
            raise refuse(f"has the unknown unit {quote(unit)}")
    if len({_UNITS[unit] for _, unit in parts}) < len(parts):
        raise refuse("gives one unit twice")
    ms = round(sum(float(amount) * _UNITS[unit] for amount, unit in parts))
    if ms > AHEAD_MS:
        raise BadInput(f"{quote(text)} is more than 10 years. Pass a shorter duration.", param)
    return ms


def deadline(by: str, start: int, tz: str | None = None) -> int:
    """The deadline that `--by` sets for a slot at `start`: a duration after it, or a time read relative to it."""
    if re.fullmatch(r"\d\d?", typed := by.strip(), re.ASCII):
        raise BadInput(f"{typed} could be a time or a duration. Write {typed.zfill(2)}:00 or {typed}h.", "by")
    with suppress(BadInput):
        return start + parse_duration(typed.removeprefix("in "))
    try:
        return parse_instant(typed, tz, start, past="any")
    except BadInput as error:
        raise BadInput(f"{error} --by also takes a duration, such as 6h.", "by") from None


def format_duration(ms: int, *, exact: bool = False) -> str:
    """Such as `1m 12s`. Unless `exact`, it shows at most two units and drops fractions of a second."""
    rest = max(int(ms), 0)
    parts: list[tuple[int, str]] = []
    for unit in ("d", "h", "m", "s", "ms"):
        amount, rest = divmod(rest, _UNITS[unit])
        if amount or parts:
            parts.append((amount, unit))
    if not exact and ms >= 1000:
        parts = parts[:-1][:2]
    return " ".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0s"


def local_time(ms: int, tz: str | None = None) -> datetime:
    """To the second, in `tz` or else in the machine's zone."""
    return zones.moment(ms // 1000, zones.zone_or_local(tz))


def format_plain(ms: int) -> str:
    """Such as `2027-01-02 09:00`, with seconds if there are any. `parse_instant` reads it back."""
    return local_time(ms).strftime("%Y-%m-%d %H:%M:%S").removesuffix(":00")


def format_local(ms: int, tz: str | None = None) -> str:
    """Such as `Sat 2027-01-02 09:00 CET`, with seconds if there are any."""
    moment = local_time(ms, tz)
    return moment.strftime("%a %Y-%m-%d %H:%M:%S %Z" if moment.second else "%a %Y-%m-%d %H:%M %Z")


def local_day(now: int) -> tuple[str, int]:
    """The date in the machine's zone, and the instant at which it ends."""
    tz = zones.zone_or_local(None)
    today = zones.moment(now // 1000, tz).date()
    return today.isoformat(), zones.first_instant(datetime.combine(today + timedelta(days=1), time()), tz) * 1000
