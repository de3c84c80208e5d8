"""Cron expressions: parse them, refuse other schedulers' dialects, find their slots in a zone, and describe them.

A "wall" time is a local clock reading, counted in seconds as if it were UTC.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from datetime import tzinfo
from functools import lru_cache
from itertools import islice, pairwise
from typing import NoReturn

from msgspec import Struct

from ...common.errors import BadInput
from ...common.limits import CRON_CHARS
from ..validation.spelling import quote
from . import zones
from .english import MONTHS, WEEKDAY, WEEKDAYS, Unclear

_ALIASES = ("@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually")
_RANGE = r"(?a)(?:\*|(\w+)(?:-(\w+))?)(?:/(\d+))?"
_NTH_WEEKDAY = r"(?a)(\w+)(#[1-5]|l)"
_LAST = -1  # `L` among the days
_ORDINALS = {"21": "21st", "22": "22nd", "23": "23rd", "31": "31st"}  # cronsim ends these in "th"

_DAY = 86_400
_NEAR = 2 * _DAY  # more than any clock change, and less than the time between two
_HORIZON_YEARS = 41  # 29 February falls on a given weekday at least every 40 years
_END_OF_TIME = 250_000_000_000  # in the year 9892, short of the last that `datetime` has
_NEVER = 2 * _END_OF_TIME

_SYSTEMD = (
    rf"(?:(?P<weekday>{WEEKDAY}(?:(?:,|\.\.|-){WEEKDAY})*)(?: |$))?"
    r"(?:(?:(?P<year>[\d*]+)-)?(?P<month>[\d*,./]+)-(?P<day>[\d*,./]+)(?: |$))?"
    r"(?:(?P<hour>[\d*,./]+):(?P<minute>[\d*,./]+)(?::(?P<second>[\d*,./]+))?)?(?: (?P<zone>utc|\w+/[\w/+-]+))?"
)
_PERIODS = ("hourly", "daily", "weekly", "monthly", "yearly", "annually")


class _Field(Struct, frozen=True):
    name: str
    values: range
    words: tuple[str, ...] = ()


_MINUTE = _Field("minute", range(60))
_HOUR = _Field("hour", range(24))
_DAY_FIELD = _Field("day of month", range(1, 32))
_MONTH = _Field("month", range(1, 13), MONTHS)
_WEEKDAY = _Field("day of week", range(7), (WEEKDAYS[6], *WEEKDAYS[:6]))


class _Pattern(Struct, frozen=True, eq=False):
    seconds: tuple[int, ...]
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    days: tuple[int, ...]
    months: tuple[int, ...]
    weekdays: tuple[int, ...]
    nth_weekdays: tuple[str, ...]  # such as "1#2" and "5L"
    either_day: bool  # a day needs to match only one of the two day fields
    follows_clock: bool  # it fires in both passes of a repeated hour, and not for a skipped one

    def ranks(self) -> range:
        """Number the times of day at which the pattern fires. There can be 86,400, so they are never listed."""
        return range(len(self.hours) * len(self.minutes) * len(self.seconds))

    def second_of_day(self, rank: int) -> int:
        rank, second = divmod(rank, len(self.seconds))
        hour, minute = divmod(rank, len(self.minutes))
        return self.hours[hour] * 3600 + self.minutes[minute] * 60 + self.seconds[second]

    def shortest_gap(self) -> int:
        """Seconds between the two closest times, if every day matched."""
        gaps, spread = [], 0
        for values, unit in ((self.seconds, 1), (self.minutes, 60), (self.hours, 3600), ((0, 1), 86_400)):
            gaps += [(later - earlier) * unit - spread for earlier, later in pairwise(values)]
            spread += (values[-1] - values[0]) * unit
        return min(gaps)


def tidy(expression: str) -> str:
    if len(expression) > CRON_CHARS:
        raise BadInput(f"The cron expression has {len(expression)} characters; the most is {CRON_CHARS}.", "cron")
    return " ".join(expression.lower().split())


def _columns(expression: str) -> list[str]:
    """The six fields, seconds first."""
    from croniter import croniter

    typed = tidy(expression)
    if typed in _ALIASES:
        return ["0", *(str(values[0]) for values in croniter.expand(typed)[0])]
    if typed.startswith("@"):
        raise ValueError(f"the names are {', '.join(_ALIASES)}")
    fields = ["*" if field == "?" else field for field in typed.split()]
    if len(fields) not in (5, 6):
        raise ValueError(
            f"it needs five fields (minute hour day month weekday), or six with seconds first, and has {len(fields)}."
            " Put it in quotes, like '0 9 * * 1-5'"
        )
    return fields if len(fields) == 6 else ["0", *fields]


@lru_cache(maxsize=16_384)
def parse(expression: str) -> _Pattern:
    try:
        second, minute, hour, day, month, weekday = _columns(expression)
        nth = {item: match for item in weekday.split(",") if (match := re.fullmatch(_NTH_WEEKDAY, item))}
        return _Pattern(
            seconds=_values(_Field("second", range(60)), *second.split(",")),
            minutes=_values(_MINUTE, *minute.split(",")),
            hours=_values(_HOUR, *hour.split(",")),
            days=_values(_DAY_FIELD, *day.split(",")),
            months=_values(_MONTH, *month.split(",")),
            weekdays=_values(_WEEKDAY, *(item for item in weekday.split(",") if item not in nth)),
            nth_weekdays=tuple(f"{_number(_WEEKDAY, m[1]) % 7}{m[2].upper()}" for m in nth.values()),
            either_day=not day.startswith("*") and not weekday.startswith("*"),
            follows_clock=minute.startswith("*") or hour.startswith("*"),
        )
    except ValueError as error:
        raise BadInput(f"{quote(expression)} is not a cron expression: {error}.", "cron") from None


def spell(values: Iterable[int], cycle: int = 0) -> str:
    """Write values as a cron field. Values that step evenly from 0 through a whole `cycle` become `*` or `*/N`."""
    ordered = sorted(values)
    step = ordered[1] - ordered[0] if ordered[1:] else 0
    if step and ordered == list(range(0, cycle, step)) and not cycle % step:
        return "*" if step == 1 else f"*/{step}"
    if ordered[2:] and ordered == list(range(ordered[0], ordered[-1] + 1)):
        return f"{ordered[0]}-{ordered[-1]}"
    return ",".join("L" if value == _LAST else str(value) for value in ordered)


def _listed(values: tuple[int, ...], size: int) -> str:
    """Write values as a cron field, with `*` only if they are all `size` values of the field."""
    return "*" if len(values) == size and _LAST not in values else spell(values)


def in_words(expression: str) -> str:
    """Describe the expression. cronsim accepts fewer spellings than `parse`, so it gets a normalized one."""
    from cronsim.explain import explain

    pattern = parse(expression)
    clock = f"{spell(pattern.seconds, 60)} {spell(pattern.minutes, 60)} {spell(pattern.hours, 24)}"
    day = "*" if set(pattern.days).issuperset(_DAY_FIELD.values) else spell(pattern.days)
    weekday = "*" if pattern.weekdays[6:] else ",".join(filter(None, [spell(pattern.weekdays), *pattern.nth_weekdays]))
    if pattern.either_day and "*" in (day, weekday):
        day = weekday = "*"
    days = explain(f"0 0 {day} {_listed(pattern.months, 12)} {weekday}").removeprefix("At 00:00")
    # cronsim describes two day fields as alternatives, so say here whether one or both must match.
    days = days.replace(" and on ", " and also on " if pattern.either_day else " if it's on ")
    days = re.sub(r"^ on(?= \w+ through)", ",", days.removesuffix(" every day"))
    days = re.sub(r"([23][123])th", lambda found: _ORDINALS[found[1]], days)
    return explain(f"{clock} * * *").removesuffix(" every day") + days


def wraps(expression: str) -> bool:
    """Whether a range of a five-field expression runs over the end of its field, as `22-2` and `sat-sun` do."""
    fields = zip((_MINUTE, _HOUR, _DAY_FIELD, _MONTH, _WEEKDAY), expression.lower().split(), strict=False)
    try:
        return any(
            _number(f, low) > _number(f, high) for f, text in fields for low, high in re.findall(r"(\w+)-(\w+)", text)
        )
    except ValueError:
        return False  # `parse` gives the cause.


@lru_cache(maxsize=4096)
def _values(field: _Field, *items: str) -> tuple[int, ...]:
    return tuple(sorted({value for item in items for value in _item_values(field, item)}))


def _item_values(field: _Field, item: str) -> list[int]:
    if field is _DAY_FIELD and item == "l":
        return [_LAST]
    if not (match := re.fullmatch(_RANGE, item)):
        raise ValueError(f"{quote(item)} in the {field.name} field is not a value, a range (1-5) or a step (*/2)")
    step = int(match[3] or 1)
    if not 1 <= step <= len(field.values):
        raise ValueError(
            f"the step {step} does not fit the {field.name} field, which has {len(field.values)} values."
            " For a fixed gap, use an interval such as --every 90m"
        )
    low = _number(field, match[1]) if match[1] else field.values[0]
    high = low if match[1] and not match[3] else max(low, field.values[-1])
    if match[2]:
        high = _number(field, match[2])
    if field is _WEEKDAY and high == 0 < low:
        high = 7
    if low > high and step > 1:
        raise ValueError(f"{quote(item)} in the {field.name} field steps through a backward range. List its values")
    # A range may run over the end of its field, as 22-2 does. Sunday's 7 wraps to 0 in the same way.
    first, size = field.values[0], len(field.values)
    return [first + (value - first) % size for value in range(low, high + 1 + (size if low > high else 0), step)]


def _number(field: _Field, word: str) -> int:
    for value, name in zip(field.values, field.words, strict=False):
        if len(word) >= 3 and name.startswith(word):
            return value
    highest = 7 if field is _WEEKDAY else field.values[-1]
    if word.isdigit() and field.values[0] <= int(word) <= highest:
        return int(word)
    names = f" or {field.words[0][:3]} to {field.words[-1][:3]}" if field.words else ""
    raise ValueError(f"the {field.name} field takes {field.values[0]} to {highest}{names}, not {quote(word)}")


def next_slot(expression: str, tz: str, after: int) -> int:
    pattern, start = parse(expression), after // 1000 + 1
    stop = min(start + _HORIZON_YEARS * 366 * _DAY, _END_OF_TIME)
    if (slot := _first_slot(pattern, zones.zone(tz), start, stop)) < stop:
        return slot * 1000
    if stop == _END_OF_TIME:
        raise BadInput(f"{quote(expression)} has no more slots before the calendar ends. Ask for fewer.", "cron")
    if _next_wall(pattern, start) >= _NEVER:
        raise BadInput(f"{quote(expression)} never fires: none of its months has such a day. Change the day.", "cron")
    raise BadInput(f"{quote(expression)} never fires: clocks in {tz} skip that time. Change the hour.", "cron")


def slots_between(expression: str, tz: str, first: int, until: int, latest: int) -> tuple[int, list[int]]:
    """Count the slots in [first, until], and list the `latest` of them.

    Each pass of the loop finds one slot, and counts the rest up to midnight or a clock change by arithmetic.
    """
    pattern, zone, at, stop = parse(expression), zones.zone(tz), -(-first // 1000), until // 1000 + 1
    days = []  # the slots of each are `midnight + pattern.second_of_day(rank)`
    while (slot := _first_slot(pattern, zone, at, stop)) < stop:
        wall = slot + zones.offset(slot, zone)
        if _next_wall(pattern, wall) == wall:
            midnight = slot - wall % _DAY
            at = min(midnight + _DAY, stop)
            if zones.offset(at, zone) != wall - slot:
                at = zones.clock_change(slot, at, zone)
            low, high = (bisect_left(pattern.ranks(), t - midnight, key=pattern.second_of_day) for t in (slot, at))
            days.append((midnight, range(low, high)))
        else:  # one slot that stands in for times which the clock skipped
            at = slot + 1
            days.append((slot - pattern.second_of_day(0), range(1)))
    backwards = (midnight + pattern.second_of_day(rank) for midnight, ranks in days[::-1] for rank in ranks[::-1])
    return sum(len(ranks) for _, ranks in days), sorted(slot * 1000 for slot in islice(backwards, latest))


def _first_slot(pattern: _Pattern, tz: tzinfo, at: int, stop: int) -> int:
    """The first slot from `at` on. If the clock changes on the way to a wall time, search again from the change."""
    while at < stop:
        offset = zones.offset(at, tz)
        wall = _next_wall(pattern, at + offset if pattern.follows_clock else _first_unseen(at, tz))
        slot = max(wall - offset, at)  # a time that the clock has just skipped fires now
        near = min(slot, at + _NEAR)
        if zones.offset(near, tz) != offset:
            at = zones.clock_change(at, near, tz)
        elif near < slot:
            at = slot - _NEAR  # clock changes that are far from both ends make no difference
        else:
            return slot
    return _NEVER


def _first_unseen(at: int, tz: tzinfo) -> int:
    """The first wall time that the clock had not shown before `at`. This skips the second pass of a repeated hour."""
    if zones.moment(at - 1, tz).fold:
        at = zones.clock_change(at - 1 - _DAY, at - 1, tz)
    return at + zones.offset(at - 1, tz)


def _next_wall(pattern: _Pattern, start: int) -> int:
    """The next matching wall time. Time and date are found separately, so that their caches hit more often."""
    times, dates = _for_croniter(pattern)
    today = start - start % _DAY
    time = _next_match(times, start - today)
    day = min(_next_match(each, today if time < _DAY else today + _DAY) for each in dates)
    return day + (time if day == today else pattern.second_of_day(0))


@lru_cache(maxsize=16_384)
def _for_croniter(pattern: _Pattern) -> tuple[str, list[str]]:
    """An expression for the times of day, and alternatives for the dates: croniter cannot mix `#` with other days."""
    day, month = _listed(pattern.days, 31), _listed(pattern.months, 12)
    weekdays = [_listed(pattern.weekdays, 7), *(f"L{nth[0]}" if "L" in nth else nth for nth in pattern.nth_weekdays)]
    dates = [f"0 0 {'*' if pattern.either_day else day} {month} {weekday}" for weekday in weekdays if weekday]
    times = f"{_listed(pattern.minutes, 60)} {_listed(pattern.hours, 24)} * * * {_listed(pattern.seconds, 60)}"
    return times, [*dates, f"0 0 {day} {month} *"] if pattern.either_day else dates


@lru_cache(maxsize=16_384)
def _next_match(expression: str, start: int) -> int:
    from croniter import CroniterBadDateError, croniter

    try:
        return int(croniter(expression, start - 1, day_or=False, max_years_between_matches=_HORIZON_YEARS).get_next())
    except CroniterBadDateError:
        return _NEVER


@lru_cache(maxsize=1024)
def refuse_foreign(expression: str) -> None:
    """Refuse another scheduler's dialect, and say how to write the same here. `expression` has been tidied.

    Only new input is checked, so a stored expression keeps the meaning that it had.
    """
    fields = expression.split()
    try:
        if wrapped := re.fullmatch(r"cron\((.*)\)", expression):
            _aws(wrapped[1].split())
        elif interval := re.fullmatch(r"rate\((.+)\)|@every (.+)", expression):
            raise Unclear(f"is an interval. Write --every {quote(interval[1] or interval[2])}")
        elif zoned := re.fullmatch(r"(?:cron_)?tz=(\S+) (.+)", expression):
            _instead("starts with a zone", zoned[2].split(), f" with --tz {zoned[1]}")
        elif len(fields) == 6 and ("?" in (fields[2], fields[4]) or re.match(r"\d{4}", fields[5])):
            _aws(fields)
        elif len(fields) == 7:
            counted = [*fields[:5], _from_one(fields[5])] if "?" in fields else fields[:6]
            _instead("has a seventh field for the year, as Quartz does", counted, year=fields[6])
        elif len(fields) == 6 and fields[3] == "?":
            _quartz_or_spring(fields)
        elif len(fields) == 5 and re.search(r"\bh\b", expression):
            lowest = ("0", "0", "1", "1", "0")
            _instead("has Jenkins' H, for a value of its choice", list(map(_unhashed, fields, lowest)))
        elif len(fields) in (5, 6) and "?" in (*fields[:-3], fields[-2]):
            raise Unclear(
                "has ? outside the day fields, where schedulers read it in different ways. Write a value or *"
            )
        elif expression and len(fields) < 5:
            _systemd(expression.removeprefix("oncalendar="))
    except Unclear as error:
        raise BadInput(f"{quote(expression)} {error}.", "cron") from None


def acceptable(stored: str) -> str:
    """Rewrite a stored expression that `refuse_foreign` refuses as input. In a stored one, `?` means `*`."""
    try:
        refuse_foreign(stored)
    except BadInput:
        return stored.replace("?", "*")
    return stored


def _instead(cause: str, fields: list[str], more: str = "", *, year: str = "*") -> NoReturn:
    if not (ours := _ours(fields)):
        raise Unclear(f"{cause}, and no expression of Tickwork's means the same")
    every_year = "" if year in ("*", "?") else ", which fires in every year"
    raise Unclear(f"{cause}. Write {quote(ours)}{more}{every_year}")


def _ours(fields: list[str]) -> str | None:
    """Join the fields into a Tickwork expression. None if it does not parse."""
    expression = " ".join(fields[1:] if len(fields) == 6 and not fields[0].strip("0") else fields).replace("?", "*")
    try:
        parse(expression)
    except BadInput:
        return None
    return expression


def _aws(fields: list[str]) -> None:
    if len(fields) != 6:
        _instead("is wrapped in cron(), as for AWS", fields)
    if "?" not in fields:
        _instead("ends in a year", fields[:5], year=fields[5])
    cause = "is in the dialect of AWS, which ends in a year and counts Sunday as 1"
    _instead(cause, [*fields[:4], _from_one(fields[4])], " (with --tz UTC, if it ran in UTC)", year=fields[5])


def _quartz_or_spring(fields: list[str]) -> None:
    """Refuse numbered weekdays, which Quartz and Spring count differently. A day 0 can only be Spring's."""
    quartz = _from_one(fields[5])
    if quartz != fields[5] and not re.search(r"(?<![\d/#])0", fields[5]):
        spring = _ours(fields)
        more = f", or {quote(spring)} if Monday is 1, as in Spring" if spring else ""
        _instead("looks like Quartz, which counts Sunday as 1", [*fields[:5], quartz], more)


def _from_one(weekdays: str) -> str:
    """Rewrite a weekday field that counts Sunday as 1."""

    def ours(match: re.Match[str]) -> str:
        day = int(match[1]) - 1
        return f"{day}l" if match[2] else _WEEKDAY.words[day][:3]

    return "sat" if weekdays == "l" else re.sub(r"(?<![\d/#])0?([1-7])(l?)(?!\d)", ours, weekdays)


def _unhashed(field: str, lowest: str) -> str:
    field = re.sub(r"\bh\((\d+)-\d+\)(?!/)", r"\1", field)
    field = re.sub(r"\bh\((\d+-\d+)\)", r"\1", field)
    return re.sub(r"\bh\b", lowest, re.sub(r"\bh/", "*/", field))


def _systemd(expression: str) -> None:
    cause = "is a calendar event of systemd"
    if expression in _PERIODS:
        _instead(cause, ["0 0 * * mon" if expression == "weekly" else f"@{expression}"])
    if (event := re.fullmatch(_SYSTEMD, expression)) and (event["hour"] or event["day"]):
        said = {name: value.replace("..", "-") for name, value in event.groupdict("").items()}
        clock = [said[name] or "0" for name in ("second", "minute", "hour")]
        days = [said[name] or "*" for name in ("day", "month", "weekday")]
        # In systemd a day must match both its date and its weekday, which cron cannot say.
        fields = [] if "*" not in (days[0], days[2]) else [re.sub(r"\b0(?=\d)", "", each) for each in clock + days]
        _instead(cause, fields, f" with --tz {said['zone']}" if said["zone"] else "", year=said["year"] or "*")
