"""Recognise another scheduler's cron dialect, and refuse it with our way to say the same.

Only new input comes here. A stored expression keeps the meaning that it had.
"""

import re
from functools import lru_cache
from typing import NoReturn

from ...common.errors import BadInput
from ..validation.spelling import quote
from .cron import parse
from .english import WEEKDAY

_FROM_SUNDAY = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_SYSTEMD = (
    rf"(?:(?P<weekday>{WEEKDAY}(?:(?:,|\.\.|-){WEEKDAY})*)(?: |$))?"
    r"(?:(?:(?P<year>[\d*]+)-)?(?P<month>[\d*,./]+)-(?P<day>[\d*,./]+)(?: |$))?"
    r"(?:(?P<hour>[\d*,./]+):(?P<minute>[\d*,./]+)(?::(?P<second>[\d*,./]+))?)?(?: (?P<zone>utc|\w+/[\w/+-]+))?"
)
_PERIODS = ("hourly", "daily", "weekly", "monthly", "yearly", "annually")


@lru_cache(maxsize=1024)
def refuse_foreign(expression: str) -> None:
    """`expression` is tidy."""
    fields = expression.split()
    try:
        if wrapped := re.fullmatch(r"cron\((.*)\)", expression):
            _aws(wrapped[1].split())
        elif interval := re.fullmatch(r"rate\((.+)\)|@every (.+)", expression):
            raise _Foreign(f"is an interval. Write --every {quote(interval[1] or interval[2])}")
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
            raise _Foreign(
                "has ? outside the day fields, where schedulers read it in different ways. Write a value or *"
            )
        elif expression and len(fields) < 5:
            _systemd(expression.removeprefix("oncalendar="))
    except _Foreign as error:
        raise BadInput(f"{quote(expression)} {error}.", "cron") from None


def acceptable(stored: str) -> str:
    """A stored expression as it may be given again. In one that is now refused, `?` has always meant `*`."""
    try:
        refuse_foreign(stored)
    except BadInput:
        return stored.replace("?", "*")
    return stored


class _Foreign(Exception):
    pass


def _instead(cause: str, fields: list[str], more: str = "", *, year: str = "*") -> NoReturn:
    if not (ours := _ours(fields)):
        raise _Foreign(f"{cause}, and no expression of Tickwork's means the same")
    every_year = "" if year in ("*", "?") else ", which fires in every year"
    raise _Foreign(f"{cause}. Write {quote(ours)}{more}{every_year}")


def _ours(fields: list[str]) -> str | None:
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
    """Both write `?`, and they number the weekdays differently. Names are safe, and Quartz has no day 0."""
    quartz = _from_one(fields[5])
    if quartz != fields[5] and not re.search(r"(?<![\d/#])0", fields[5]):
        spring = _ours(fields)
        more = f", or {quote(spring)} if Monday is 1, as in Spring" if spring else ""
        _instead("looks like Quartz, which counts Sunday as 1", [*fields[:5], quartz], more)


def _from_one(weekdays: str) -> str:
    """Rewrite a field in which Sunday is 1."""

    def ours(match: re.Match[str]) -> str:
        day = int(match[1]) - 1
        return f"{day}l" if match[2] else _FROM_SUNDAY[day]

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
        # There a day must match both its date and its weekday.
        fields = [] if "*" not in (days[0], days[2]) else [re.sub(r"\b0(?=\d)", "", each) for each in clock + days]
        _instead(cause, fields, f" with --tz {said['zone']}" if said["zone"] else "", year=said["year"] or "*")
