"""Time zones: their names, their offsets and the instants at which their clocks change."""

import os
import re
import time
import warnings
from bisect import bisect_left
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from pathlib import Path

from ...common.errors import BadInput
from ..validation.spelling import nearest, quote

_OFFSET = r"(?a)(?:utc|gmt)? ?([+-])(\d\d?)(?::?([0-5]\d))?"
_AREAS = ("europe", "america", "asia", "africa", "australia")
US = {
    "eastern": "America/New_York",
    "central": "America/Chicago",
    "mountain": "America/Denver",
    "pacific": "America/Los_Angeles",
}
"""What people in North America call their zones."""
_ABBREVIATIONS = {
    "America/Los_Angeles": "pt pst pdt",
    "America/Denver": "mt mst mdt",
    "America/Chicago": "ct cst cdt",
    "America/New_York": "et est edt",
    "Europe/London": "bst",
    "Europe/Berlin": "cet cest",
    "Asia/Kolkata": "ist",
    "Asia/Tokyo": "jst",
    "Australia/Sydney": "aest aedt",
}


def resolve(name: str | None) -> str:
    """The IANA spelling of a zone, or of the machine's. An offset that IANA does not list reads `UTC+05:30`."""
    if name is None:
        link = Path("/etc/localtime")
        return _machine_zone(os.environ.get("TZ"), link.lstat().st_mtime_ns if link.exists() else 0)
    typed = " ".join(name.lower().replace("\N{MINUS SIGN}", "-").split())
    if typed == "z":
        return "UTC"
    if (seconds := _read_offset(typed)) is not None:
        return _offset_name(seconds)
    if known := _names().get(typed.replace(" ", "_")):
        return known
    meant = guess(typed)
    fix = f"Did you mean {meant}?" if meant else "Use a name such as Europe/Berlin, or an offset such as UTC+3."
    raise BadInput(f"{quote(name)} is not a time zone. {fix}", "tz")


@lru_cache(maxsize=1024)
def zone(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo

    name = resolve(name)
    seconds = _read_offset(name.lower())
    return ZoneInfo(name) if seconds is None else timezone(timedelta(seconds=seconds))


def zone_or_local(name: str | None) -> tzinfo | None:
    """The named zone, or else that of TZ. None means the system's zone, which need not have an IANA name."""
    if name is None:
        name = _named_by(os.environ.get("TZ"))
    if name is not None:
        return zone(name)
    time.tzset()
    return None


def label(name: str) -> str:
    """A zone's name for people. IANA's `Etc/GMT-3` is three hours ahead of UTC, and nobody reads it so."""
    whole_hours = re.fullmatch(r"Etc/GMT([+-]\d+)", name)
    return f"UTC{-int(whole_hours[1]):+d}" if whole_hours else name


def moment(second: int, tz: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(second, tz) if tz else datetime.fromtimestamp(second, UTC).astimezone()


def offset(second: int, tz: tzinfo | None) -> int:
    """Seconds ahead of UTC."""
    return int((moment(second, tz).utcoffset() or timedelta()).total_seconds())


def clock_change(start: int, stop: int, tz: tzinfo | None) -> int:
    """The first second after `start` with a different UTC offset. Exactly one change must lie before `stop`."""
    before = offset(start, tz)
    return start + bisect_left(range(start, stop), True, key=lambda second: offset(second, tz) != before)


def first_instant(wall: datetime, tz: tzinfo | None) -> int:
    """The epoch second at which the clock first shows the naive time `wall`, or jumps over it."""
    early, late = sorted(int(wall.replace(tzinfo=tz, fold=fold, microsecond=0).timestamp()) for fold in (0, 1))
    skipped = early != late and offset(early, tz) < offset(late, tz)
    return clock_change(early, late, tz) if skipped else early


@cache
def _names() -> dict[str, str]:
    # `zoneinfo.available_timezones` opens every zone's file, which takes longer than a quick command may.
    import tzdata

    listed = Path(tzdata.__file__).with_name("zones").read_text(encoding="ascii").split()
    return {name.lower(): name for name in listed}


def _named_by(variable: str | None) -> str | None:
    return _names().get(variable.removeprefix(":").lower()) if variable else None


@lru_cache(maxsize=1)
def _machine_zone(variable: str | None, _configured_at: int) -> str:
    """The arguments are the cache's key, so that a long-running service notices when the machine's zone changes."""
    if name := _named_by(variable):
        return name
    # tzlocal ignores a POSIX rule in TZ, and would return a zone that the clock does not follow.
    if variable is None or variable.removeprefix(":").startswith("/"):
        import tzlocal

        try:
            with warnings.catch_warnings(action="ignore"):
                tzlocal.reload_localzone()
                name = _named_by(tzlocal.get_localzone_name())
        except (LookupError, ValueError, OSError):
            name = None
    time.tzset()
    if name is None and time.daylight:
        raise BadInput("This machine's time zone has no IANA name. Give one, such as --tz Europe/Berlin.", "tz")
    return name or _offset_name(-time.timezone)


def _read_offset(typed: str) -> int | None:
    if not (match := re.fullmatch(_OFFSET, typed)):
        return None
    seconds = (int(match[2]) * 3600 + int(match[3] or 0) * 60) * (1 if match[1] == "+" else -1)
    if not -12 * 3600 <= seconds <= 14 * 3600:
        raise BadInput(f"{quote(typed.upper())} is not a time zone: offsets run from UTC-12 to UTC+14.", "tz")
    return seconds


def _offset_name(seconds: int) -> str:
    if seconds % 3600:
        return str(timezone(timedelta(seconds=seconds)))
    return f"Etc/GMT{-seconds // 3600:+d}" if seconds else "UTC"


def of_city(city: str) -> str | None:
    """The zone that is named after a city such as `new_york`, if there is one."""
    return next(filter(None, (_names().get(f"{area}/{city}") for area in _AREAS)), None)


def guess(typed: str) -> str | None:
    if name := US.get(typed.removesuffix(" time")):
        return name
    for name, abbreviations in _ABBREVIATIONS.items():
        if typed in abbreviations.split():
            return name
    cities = {name.rpartition("/")[2]: name for name in sorted(_names().values(), reverse=True)}
    city = nearest(typed.rpartition("/")[2], cities, 0.8)
    return cities[city] if city else nearest(typed, _names().values(), 0.8)
