"""Translate a phrase such as "weekdays at 9" into the value of --at, --in, --every or --cron."""

import re
from datetime import time
from functools import lru_cache
from itertools import pairwise

from ...common.errors import BadInput
from ...common.limits import DAY_MS, NAME_CHARS
from ..validation.spelling import quote
from . import english, times
from .cron import spell
from .english import CLOCK, DAYPART, MONTH, MONTHS, WEEKDAY, WEEKDAYS, Unclear

_UNIT = r"(?:(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|h(?:ou)?rs?|days?|w(?:ee)?ks?|ms|[smhdw])(?![a-z])"
_DURATION = rf"\d+(?:\.\d+)? ?{_UNIT}(?:(?:,? and |,? )?\d+ ?{_UNIT})*"

_HOUR, _DAY = 3600, 86_400
_AND = r"(?:,? and |, ?| ?/ ?)"
_TO = r"(?: ?- ?| (?:to|through|thru|until|till) )"
_EVERY = r"(?:every|each|once an?|once per|once every)"
_ON = r"(?:only )?(?:(?:on|every|each|on every|on each|on all) )?(?:the )?"
_DAYS = rf"(?:{WEEKDAY}s?{_TO}{WEEKDAY}s?|{WEEKDAY}s?|(?:week|work|week |working |business )days?|weekend(?:s| days?)?)"
_DAY_LIST = rf"{_DAYS}(?:(?:{_AND}| )(?:on |every )?{_DAYS})*"
_MONTH_SPAN = rf"{MONTH}(?:{_TO}{MONTH})?"
_NTH = r"(?:\d\d?(?:st|nd|rd|th)|last)"
_NTH_LIST = rf"{_NTH}(?:{_AND}(?:on )?(?:the )?{_NTH})*"
_PAST = r"(?::\d\d|\d\d?(?: min(?:ute)?s?)? (?:past|after)|half past|(?:a )?quarter past|minute \d\d?)"
_PERIODS = "hour|day|week|month|quarter|year"

# Each clause may come once, in any order. The first pattern that fits is taken, and its group is the clause's value.
_CLAUSES = (
    ("date", rf"{_ON}({MONTH} (?:the )?\d\d?(?:st|nd|rd|th)?(?![:.]| ?[ap]m)|\d\d?(?:st|nd|rd|th)? (?:of )?{MONTH})"),
    ("nth weekday", rf"{_ON}({_NTH_LIST} {WEEKDAY})s?"),
    ("day of the month", rf"{_ON}({_NTH_LIST})(?: days?)?(?= of | at | every | each | in |,|$)"),
    ("day of the month", r"(?:on )?days? (\d\d?(?:(?:,? and |, ?)\d\d?)*)(?![:.]| ?[ap]m)"),
    ("period", rf"(?:(?:of |in )?{_EVERY}(?: single| 1)?|of the|of) ({_PERIODS})(?! and \d+ ?{_UNIT})"),
    ("period", r"(?:once )?(hourly|daily|everyday|weekly|monthly|quarterly|yearly|annually)"),
    ("count", r"(twice|\d\d? times) (?:a day|per day|daily)"),
    ("interval", rf"{_EVERY} ((?:{_DURATION})|minute|second|other (?:minute|hour|day|week)|fortnight)|(fortnightly)"),
    ("exception", rf"(?:except|excluding|but not|but(?= {WEEKDAY})|not) (?:on |for )?(?:the )?({_DAY_LIST})"),
    ("weekday", rf"(?:from (?={WEEKDAY}{_TO})|during (?:the )?)?{_ON}({_DAY_LIST})"),
    (
        "month",
        rf"(?:only )?(?:in|during|from(?= {MONTH}{_TO})|of|(?:of )?{_EVERY}) ({_MONTH_SPAN}(?:{_AND}{_MONTH_SPAN})*)",
    ),
    ("part of the day", rf"(?:every |each |in the |at )?({DAYPART})(?:s|ly)?"),
    ("minute", rf"(?:at )?({_PAST}(?:{_AND}{_PAST})*)(?: the hour)?|(on the hour)"),
    ("span of hours", rf"between ({CLOCK} and {CLOCK})|(?:from |between )?({CLOCK}{_TO}{CLOCK})"),
    ("time", rf"(?:at |(?=noon|midnight|\d\d?[:h]\d\d|[\d.]+ ?[ap]m))({CLOCK}(?:(?:,? and |, )(?:at )?{CLOCK})*)"),
    ("", r"(only)"),
)
_ADVERBS = {"daily": "day", "everyday": "day", "annually": "year"}
_ALONE = {"week": "0 0 * * sun", "month": "0 0 1 * *", "quarter": "0 0 1 1,4,7,10 *", "year": "0 0 1 1 *"}
_NO_SUCH = "cannot be stored as one schedule"

_Clauses = dict[str, str]

_CRON = r"@[a-z]+|cron\(.*\)|[\d*][\d*,/-]* [\d*][\d*,/-]*(?: \S+){3,}"
_RECURS = (
    rf"\b(?:every|each|everyday|(?:hour|dai|night|week|fortnight|month|quarter|year|annual)ly"
    r"|twice|times a|once (?:an?|per)"
    rf"|(?:week|work|working |business )days?|weekends|weeknights|{english.DAYPART}s|[a-z]+days"
    rf"|of (?:the )?month"
    rf"|{WEEKDAY}(?: ?[-,/] ?| (?:and |to |through |thru )?){WEEKDAY})\b"
    rf"|^(?!.*\b{english.MONTH}\b).*\d(?:st|nd|rd|th)(?: and |, (?:the )?\d+(?:st|nd|rd|th))"
)
_DELAY = rf"(?:in|after) ({_DURATION})(?: from now| time)?|({_DURATION}) from now"
_AMOUNTS = (
    (r"\b(?:half an? |a half[ -]|half[ -])hour\b", "30 minutes"),
    (r"\b(?:a )?quarter(?: of an |[ -])hour\b", "15 minutes"),
    (r"\ban hour and a half\b", "90 minutes"),
    (r"(?<=\d) and a half\b", ".5"),
    (r"\b(in|after) an? (?=sec|min|hour|hr|day|week|month|year)", r"\1 1 "),
    (r"^an? (?=\w+ from now)", "1 "),
    (r"^(\d+ (?:day|week|month|year)s?) from now", r"in \1"),
)


def translate(text: str, tz: str | None, now: int) -> tuple[str, str, str | None]:
    """Return which argument of `from_words` the phrase means, its value, and the zone. The phrase's zone wins."""
    if len(text) > NAME_CHARS:
        raise BadInput(f"The phrase has {len(text):,} characters; the most is {NAME_CHARS}.")
    if re.fullmatch(_CRON, " ".join(text.lower().split())):
        return "cron", text, tz
    typed = re.sub(r"^(?:run |once (?!an? |per |every |daily))", "", english.tidy(text))
    for pattern, plain in _AMOUNTS:
        typed = re.sub(pattern, plain, typed)
    try:
        if re.match(rf"once on {WEEKDAY}\b", english.tidy(text)) and re.search(_RECURS, typed):
            raise Unclear("says once, and names several days. Leave out 'once', or create a task for each day")
        if re.search(r"\d ?M\b", text):
            raise Unclear("has M, which could mean minutes or months")
        if re.fullmatch(_DURATION, typed):
            raise Unclear(f"could mean once or again and again. Write 'in {typed}' or 'every {typed}'")
        if delay := re.fullmatch(_DELAY, typed):
            return "delay", delay[1] or delay[2], tz
        if not re.search(_RECURS, typed):
            return "at", text if typed == english.tidy(text) else typed, tz
        typed, named, abbreviation = english.split_zone(typed)
        if abbreviation:
            _confirm(abbreviation, named or tz, now)
        return *_recurrence(typed), named or tz
    except Unclear as error:
        raise BadInput(english.sentence(text, error)) from None
    except ValueError as error:
        raise BadInput(f"{quote(text)} is not on the clock: {error}.") from None


def _confirm(abbreviation: str, tz: str | None, now: int) -> None:
    """Refuse an abbreviation such as `cet`, unless the zone uses it in some season."""
    in_use = [str(times.local_time(now + days * DAY_MS, tz).tzname()).lower() for days in (0, 120, 240)]
    if abbreviation not in in_use:
        raise english.wrong_abbreviation(abbreviation, in_use[0])


@lru_cache(maxsize=4096)
def _recurrence(typed: str) -> tuple[str, str]:
    """Read a recurring phrase as `every` and a duration, or as `cron` and an expression."""
    said = _clauses(typed)
    word = said.pop("period", "")
    period = _ADVERBS.get(word, word.removesuffix("ly"))
    if not said and word in ("hour", "week"):
        return "every", f"1 {word}"
    if not said and period in _ALONE:
        return "cron", _ALONE[period]
    if period == "hour":
        if "interval" in said:
            raise Unclear("gives two intervals")
        said["interval"], period = "1 hour", ""
    elif list(said) == ["interval"] and not period:
        return "every", _duration(said["interval"])
    days = _days(said, period)
    return "cron", f"{_times(said, every_day=days == '* * *')} {days}"


def _clauses(typed: str) -> _Clauses:
    said: _Clauses = {}
    # "Every 3rd day" is an interval, and "every 15th day of the month" a date.
    rest = re.sub(
        r"\b(?:every|each) ([2-9]|\d\d(?!.* of ))(?:st|nd|rd|th) (minute|hour|day|week)\b", r"every \1 \2s", typed
    )
    rest = rest.replace("weeknight", "weekday night")
    while rest:
        for name, pattern in _CLAUSES:
            if match := re.match(rf"(?:{pattern})(?:,? |,|$)", rest, re.ASCII):
                value = next(filter(None, match.groups()))
                if name == "period" and name in said and value == "hour":
                    name, value = "interval", "1 hour"
                if name in said:
                    raise Unclear(f"gives a second {name}, at {quote(rest)}. A task has one schedule")
                said[name], rest = value, rest[match.end() :]
                break
        else:
            if re.match(rf"every (?:other|\d+) (?:months?|years?|{WEEKDAY})", rest):
                raise Unclear(f"{_NO_SUCH}. Name the days, as in '1st and 3rd monday of the month' or 'quarterly'")
            raise english.unread(rest)
    said.pop("", None)
    return said


def _duration(typed: str) -> str:
    typed = re.sub("fortnight(?:ly)?", "2 weeks", typed.replace("other", "2"))
    return typed if typed[0].isdigit() else f"1 {typed}"


def _days(said: _Clauses, period: str) -> str:
    """The day, month and weekday fields of the cron expression."""
    kinds = [kind for kind in ("date", "nth weekday", "day of the month", "weekday") if kind in said]
    kind = kinds[0] if kinds else ""
    if kinds[1:] or ("exception" in said and kind not in ("", "weekday")) or (kind == "date" and "month" in said):
        raise Unclear(f"{_NO_SUCH}: it picks its days in two ways")
    fitting: dict[str, tuple[str, ...]] = {
        "": ("", "day"),
        "weekday": ("", "week", "day") if len(_weekdays(said.get("weekday", ""))) > 1 else ("", "week"),
        "date": ("", "year"),
        "nth weekday": ("month", "year") if "month" in said else ("month",),
        "day of the month": ("", "month", "quarter", "year") if "month" in said else ("", "month", "quarter"),
    }
    # "Every 2nd monday" is fortnightly to some. With a month, or with two weeks named, it is not.
    if "month" in said or not re.fullmatch(r"[2-9]\w+ \w+", said.get("nth weekday", "")):
        fitting["nth weekday"] += ("",)
    if period not in fitting[kind]:
        if not kind:
            raise Unclear(f"does not say on which day of the {period}")
        raise Unclear(f"does not make clear how {quote(said[kind])} repeats. Write it like '2nd monday of each month'")
    if "exception" in said and not (kind or period or {"interval", "part of the day", "count"} & set(said)):
        raise Unclear("does not say how often. Add 'every day', or an interval")
    if "month" in said and not (kind or period or "interval" in said):
        raise Unclear("does not say on which day of the month")
    day, month, weekday = "*", "*", "*"
    if "month" in said:
        month = spell(each + 1 for each in _named(said["month"], MONTH, MONTHS))
    if kind == "date":
        day, month = str(int(re.findall(r"\d+", said[kind])[0])), str(min(_named(said[kind], MONTH, MONTHS)) + 1)
    elif kind == "day of the month":
        day = ",".join(each.replace("last", "l").lstrip("0") or "0" for each in re.findall(r"\d+|last", said[kind]))
        if period == "quarter":
            month = _quarter_months(day, month)
    elif kind == "nth weekday":
        number = (english.index(said[kind].split()[-1], WEEKDAYS) + 1) % 7
        weekday = ",".join(f"{number}#{nth}".replace("#last", "l") for nth in re.findall(r"\d+|last", said[kind]))
    elif kind or "exception" in said:
        chosen = _weekdays(said.get("weekday", "mon-sun")) - _weekdays(said.get("exception", ""))
        if not chosen:
            raise Unclear("leaves no day")
        weekday = "*" if len(chosen) == 7 else spell((each + 1) % 7 for each in chosen)
    return f"{day} {month} {weekday}"


def _quarter_months(day: str, month: str) -> str:
    if month != "*" or day not in ("1", "l"):
        raise Unclear("does not make clear in which months. Name them, as in '15th of every jan, apr, jul and oct'")
    return "3,6,9,12" if day == "l" else "1,4,7,10"


def _weekdays(typed: str) -> set[int]:
    typed = re.sub(r"(?:week|work|working|business) ?days?", "mon-fri", typed.replace("weekend", "sat-sun"))
    return _named(typed, WEEKDAY, WEEKDAYS)


def _named(typed: str, pattern: str, names: tuple[str, ...]) -> set[int]:
    """The indexes of a list of names and ranges. A range may wrap, as fri-mon does."""
    found = set()
    for first, last in re.findall(rf"\b({pattern})[a-z]*(?:{_TO}({pattern})[a-z]*)?", typed):
        low, high = english.index(first, names), english.index(last or first, names)
        found |= {(low + step) % len(names) for step in range((high - low) % len(names) + 1)}
    return found


def _times(said: _Clauses, *, every_day: bool) -> str:
    """The second, minute and hour fields of the cron expression. Seconds are left out if they are 0."""
    if "interval" in said:
        for kind in ("time", "part of the day", "count"):
            if kind in said:
                raise Unclear(f"{_NO_SUCH}: an interval has no {kind}. Name the days, or give hours with 'between'")
        return _steps(said, every_day=every_day)
    for kind in ("minute", "span of hours"):
        if kind in said:
            raise Unclear(f"has {quote(said[kind])}, but does not say how often. Add an interval, as in 'every hour'")
    if "time" not in said and ("part of the day" in said or "count" in said):
        raise Unclear("does not say at what time. Add one, as in 'at 9'")
    seconds = _seconds(said.get("time", "00:00"), said.get("part of the day"))
    if "count" in said and int(said["count"].replace("twice", "2").split()[0]) != len(set(seconds)):
        raise Unclear(f"says {said['count']} a day, but gives another number of times")
    if said.get("part of the day") == "night" and min(seconds) < 12 * _HOUR and not every_day:
        raise Unclear("could mean the night before each day or the night after. Leave out 'night'")
    if not (fields := _clock_fields(seconds, star=False)):
        raise Unclear(f"{_NO_SUCH}: its times have different minutes. Create a task for each")
    return fields


def _seconds(typed: str, daypart: str | None = None) -> list[int]:
    """The times of a list or a span, as seconds of the day.

    An hour with no am or pm is refused if it probably means the other half of the day, as the 6 of `9 to 6` does.
    """
    written = re.findall(CLOCK, typed)
    seconds = [_second_of_day(english.clock(each, daypart)) for each in written]
    for (before, early), (after, late) in pairwise(zip(written, seconds, strict=True)):
        if not daypart and (late - early - 1) % _DAY >= _DAY // 2:
            for hour in (after, before) if after.endswith("m") else (after,):
                if re.fullmatch(r"(?:[1-9]|1[0-2])(?:[:.]\d\d)?", hour):
                    raise Unclear(f"needs am or pm after {hour}, or the 24-hour clock")
    return seconds


def _second_of_day(clock: time) -> int:
    if clock.microsecond:
        raise Unclear(f"{_NO_SUCH}: it has a fraction of a second")
    return clock.hour * _HOUR + clock.minute * 60 + clock.second


def _steps(said: _Clauses, *, every_day: bool) -> str:
    step, fraction = divmod(times.parse_duration(_duration(said["interval"])), 1000)
    uneven = Unclear(f"{_NO_SUCH}: steps of {said['interval']} do not fall on the same minutes each hour and day")
    if fraction or not 0 < step < _DAY:
        raise Unclear(f"{_NO_SUCH}: an interval of {said['interval']} cannot be tied to days or hours")
    start, end = 0, _DAY - 1
    if span := said.get("span of hours"):
        start, end = _seconds(re.sub(r"\b24(?::00)?$", "midnight", span))
        end += _DAY if end <= start else 0
        if end - start == _DAY and (start or _DAY % step):
            raise uneven
        if end > _DAY and not every_day:
            raise Unclear(f"{_NO_SUCH}: its hours run into the next day")
        end = end if every_day else min(end, _DAY - 1)
    elif _DAY % step:
        raise uneven
    past = [0]
    if minutes := said.get("minute"):
        plain = minutes.replace("half", "30").replace("quarter", "15").replace("on the hour", "0")
        past = [_second_of_day(time(0, int(each))) for each in re.findall(r"\d+", plain)]
        if step % _HOUR or start % _HOUR:
            raise uneven
    # Cron cannot say "every 15 minutes from 09:00, and at 17:00 too". Such a span stops short of its end.
    for stop in (end + 1, end):
        seconds = [(at + extra) % _DAY for at in range(start, stop, step) for extra in past if at + extra < stop]
        if seconds and (fields := _clock_fields(seconds, star=True)):
            return fields
    raise uneven


def _clock_fields(seconds: list[int], *, star: bool) -> str | None:
    """Cron's fields for exactly these times, or None. With `star`, they fire in both passes of a repeated hour."""
    hours, minutes, rest = ({at // unit % size for at in seconds} for unit, size in ((_HOUR, 24), (60, 60), (1, 60)))
    if len(hours) * len(minutes) * len(rest) != len(set(seconds)):
        return None
    fields = [spell(values, size * star) for values, size in ((rest, 60), (minutes, 60), (hours, 24))]
    return " ".join(fields[1:] if rest == {0} else fields)
