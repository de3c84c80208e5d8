"""Read times as people write them: numbers, days, months, times of day, zones, and one whole moment."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache

from ...common.errors import BadInput
from ..validation.spelling import quote
from . import zones

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
WEEKDAY = rf"(?:{'|'.join(WEEKDAYS)}|mon|tues?|weds?|thu|thurs?|fri|sat|sun)"
MONTH = rf"(?:{'|'.join(MONTHS)}|sept|{'|'.join(name[:3] for name in MONTHS)})"
CLOCK = r"(?:noon|midnight|\d{4}|\d\d?(?:[:.h]\d\d(?::\d\d(?:[.,]\d+)?)?)?(?: ?[ap]m)?)"
DAYPART = r"(?:morning|afternoon|evening|night)"

_CARDINALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_NUMBERS = (
    {word: number for number, word in enumerate(_CARDINALS.split())}
    | {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80, "ninety": 90}
    | {word: number for number, word in enumerate(_ORDINALS.split(), 1)}
    | {"fifteenth": 15, "twentieth": 20}
)
_NUMBER = rf"\b(?:({'|'.join(word for word in _NUMBERS if word.endswith('ty'))})[ -])?({'|'.join(_NUMBERS)})\b"
_SPELLINGS = (
    (r"[\u2010-\u2015\u2212]", "-"),
    (r"(?<=[\d ])([ap])\.m\b\.?", r"\1m"),
    (r" ?o['\u2019]?clock\b|[.!]$|(?<=[a-z]{3})\.(?= |,)", ""),
    *(
        (rf"(?<=[ (])(?:(?:us )?{name}(?: time)?|{name[0]}t)\b(?!/| [a-z]+ time)", zone.lower())
        for name, zone in zones.US.items()
    ),
    (r" ?& ?", " and "),
    (r" ?@ ?(?=\d)", " at "),
    (r"\b(?:12(?::00)? ?)?(?:noon|midday)\b", "noon"),
    (r"\b12(?::00)? ?midnight\b", "midnight"),
    (r"\bhalf past (\d\d?)(?![\d:.])", r"\1.30"),
    (r"\b(?:a )?quarter past (\d\d?)(?![\d:.])", r"\1.15"),
)
_CLOCK_PARTS = r"(\d\d?)(?:([:.h]?)(\d\d)(?::(\d\d)(?:[.,](\d+))?)?)? ?([ap]m)?"
_DAYPART_HOURS = {
    "morning": range(12),
    "afternoon": range(12, 19),
    "evening": range(16, 24),
    "night": (*range(18, 24), *range(6)),
}
# People mean the afternoon by "at 3" or "at 4:30" as often as the night. Nobody reads "at 9" as the evening.
_UNCLEAR_HOURS = range(1, 6)
_ZONE = (
    r"(?:,? in |,? ?\(|,? |^|(?<=\d))"
    r"(?P<zone>[a-z_]{2,}/[a-z][\w/+-]*|(?:utc|gmt)(?: ?[+-]\d[\d:]*)?|(?<=[\d ])z|\+\d\d[\d:]*|(?<=:\d\d)\+\d)"
    r"(?: time)?(?:\)|(?!\w))"
)
_CITY = r",? (?:in (?P<in>[a-z]+(?: [a-z]+)?)(?: time)?|\(?(?P<time>[a-z]+(?: [a-z]+)?) time\)?)$"
_ABBREVIATION = r"(?:(?<=\d)|(?<=[\d ][ap]m)|(?<=noon)|(?<=midnight)) \(?([a-z]{1,4}t|ms[kd]|wib|wita)\b\)?"
_NO_ABBREVIATIONS = ("at", "next", "sat", "oct", "sept", "last", "past", "but", "not", "night")

YEARS = range(1970, 3000)

_FIX = "Write it like 2027-07-01 09:00 or tomorrow 9am."
_LONGEST = 100
_COMPACT = r"(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)?"
# A number alone is an hour only after "at". A dot needs "at", am or pm too, since dates have dots.
_TIME = rf"(?:\bat |(?<![\w:./+-])(?=noon|midnight|\d\d?[:h]\d\d|[\d.]+ ?[ap]m))({CLOCK})(?![\w:./])"
_OFFSET = r"(.*?(\d\d?)(?::\d\d[\d:.,]*(?: ?[ap]m)?| ?[ap]m))( ?)(z|([+-]\d\d?)(?::?\d\d)?)"
_YEAR_FIRST = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_NEARBY = {"today": 0, "this": 0, "tomorrow": 1, "day after tomorrow": 2}


class Unclear(ValueError):
    """What is wrong with a text. The message continues a sentence that starts with the quoted text."""


def unread(part: str) -> Unclear:
    return Unclear(f"has {quote(part.strip(' ,'))}, which was not understood")


def sentence(text: str, error: Unclear) -> str:
    said = "was not understood" if str(error) == str(unread(text.lower())) else str(error)
    return f"{quote(text)} {said}{'' if said.endswith('?') else '.'}"


@lru_cache(maxsize=4096)
def tidy(text: str) -> str:
    """Normalize a phrase: lower case, digits for number words, and one spelling for dashes, am, pm and noon."""
    typed = re.sub(_NUMBER, _digits, " ".join(text.lower().split()))
    for pattern, plain in _SPELLINGS:
        typed = re.sub(pattern, plain, typed)
    return typed.strip()


def _digits(match: re.Match[str]) -> str:
    tens, word = match.groups()
    if word == "second" and not re.match(
        rf",? (?:and |of |(?:minute|hour|day|week)\b|{WEEKDAY})", match.string[match.end() :]
    ):
        return match[0]
    number = _NUMBERS[word]
    if tens and not 0 < number < 10:
        return match[0]
    suffix = {"first": "st", "second": "nd", "third": "rd"}.get(word, "th" if word.endswith("th") else "")
    return f"{_NUMBERS.get(tens, 0) + number}{suffix}"


def index(word: str, names: tuple[str, ...]) -> int:
    """The position of a weekday or a month among `names`, from 0."""
    return [name[:3] for name in names].index(word[:3])


def clock(typed: str, daypart: str | None = None) -> time:
    """Parse a match of `CLOCK`. Without am, pm or a part of the day, it is read on the 24-hour clock."""
    parts = re.fullmatch(_CLOCK_PARTS, {"noon": "12pm", "midnight": "12am"}.get(typed, typed))
    assert parts
    digits, mark, minute, second, fraction, half = parts.groups("")
    hour = int(digits)
    if half and not 1 <= hour <= 12:
        raise Unclear("mixes the 24-hour clock with am or pm")
    if half:
        hour = hour % 12 + (12 if half == "pm" else 0)
    if daypart:
        hours = [hour] if half or hour > 12 or digits[0] == "0" else [hour % 12, hour % 12 + 12]
        if not (fitting := [each for each in hours if each in _DAYPART_HOURS[daypart]]):
            raise Unclear(f"has {quote(typed)}, which is not in the {daypart}")
        hour = fitting[0]
    elif not half and len(digits) == 1 and mark != "h" and hour in _UNCLEAR_HOURS:
        raise Unclear(f"has {quote(typed)}, which could be {hour:02}:{minute or '00'} or {hour + 12}:{minute or '00'}")
    return time(hour, int(minute or 0), int(second or 0), int(fraction.ljust(3, "0")[:3]) * 1000)


def split_zone(typed: str) -> tuple[str, str | None, str | None]:
    """Return the text without its zone, the zone's name, and any abbreviation such as `cet`."""
    name = abbreviation = None
    for match in re.finditer(_ZONE, typed):
        if re.fullmatch(rf"{WEEKDAY}s?(?:/{WEEKDAY}s?)+", match["zone"]):
            continue
        try:
            typed, name = without(match), zones.resolve(match["zone"])
        except BadInput as error:
            raise Unclear(f"names a zone, but {str(error).rstrip('.')}") from None
        break
    if not name and (place := re.search(_CITY, typed)):
        words = (place["in"] or place["time"]).removesuffix(" time").split()
        # In "9 am berlin time", only the last word names the city.
        for start in range(1 if place["in"] else len(words)):
            if name := zones.of_city("_".join(words[start:])):
                typed = " ".join([without(place), *words[:start]])
                break
    for match in re.finditer(_ABBREVIATION, typed):
        if match[1] not in _NO_ABBREVIATIONS:
            typed, abbreviation = without(match), match[1]
            break
    return typed, name, abbreviation


def wrong_abbreviation(abbreviation: str, in_use: str) -> Unclear:
    """Zone abbreviations are not unique, so one is accepted only if it matches the zone in use."""
    instead = zones.guess(abbreviation) or "Europe/Berlin"
    return Unclear(f"has {abbreviation.upper()}, but the zone in use has {in_use.upper()}. Name one, such as {instead}")


def without(match: re.Match[str]) -> str:
    return f"{match.string[: match.start()].rstrip(' ,')} {match.string[match.end() :].lstrip(' ,')}".strip()


def read_moment(text: str, tz: str | None, now: int) -> int:
    """Epoch milliseconds. A date alone means its midnight, and a time alone the next time that the clock shows it."""
    try:
        if len(text.strip()) > _LONGEST:
            raise Unclear("is not a time")
        typed = tidy(text)
        if not typed or not typed.isascii():
            raise Unclear("is not a time")
        return _read(typed, tz, now)
    except Unclear as error:
        raise BadInput(f"{sentence(text, error)} {_FIX}", "at") from None
    except (ValueError, OverflowError) as error:
        raise BadInput(f"{quote(text)} is not on the calendar: {error}.", "at") from None


def _read(typed: str, tz: str | None, now: int) -> int:
    typed, named, abbreviation = split_zone(_spaced(typed))
    zone = zones.zone_or_local(named or tz)
    present = zones.moment(now // 1000, zone)
    typed, daypart = typed.replace("tonight", "today night"), None
    if found := re.search(rf"\b(?:in the |at )?({DAYPART})\b", typed):
        typed, daypart = without(found), found[1]
        typed = re.sub(r"^(\d\d?)(?=$| today| tomorrow)", r"at \1", typed)
    if not (found := re.search(_TIME, typed)):
        day = _day(typed, present.date(), passed=True) if typed else None
        if daypart or named or abbreviation or not day:
            raise Unclear("is not a time: it has no hour")
        return _instant(day, present.time() if typed.startswith("in ") else time(), zone, None)
    of_day, typed = clock(found[1], daypart), without(found)
    passed = _instant(present.date(), of_day, zone, None) <= now
    if not typed:
        return _instant(present.date() + timedelta(days=passed), of_day, zone, abbreviation)
    day = _day(typed, present.date(), passed=passed)
    if daypart == "night" and of_day.hour < 12 and day == present.date():
        day += timedelta(days=passed)
    elif found[1] == "midnight" or (daypart == "night" and of_day.hour < 12):
        raise Unclear(f"could mean the night before {day} or the night after. Give the date and a time such as 00:00")
    return _instant(day, of_day, zone, abbreviation)


def _spaced(typed: str) -> str:
    """Rewrite ISO 8601 forms with spaces between the date, the time and the offset."""
    if compact := re.match(_COMPACT, typed):
        typed = "{}-{}-{}t{}:{}:{}".format(*compact.groups("00")) + typed[compact.end() :]
    typed = re.sub(r"(?<=\d)t(\d\d?)(:\d\d)?(?!\d)", lambda match: f" {match[1]}{match[2] or ':00'}", typed)
    # After a date that starts with its year, 4:30 is on the 24-hour clock.
    typed = re.sub(rf"^{_YEAR_FIRST} (?=\d:\d\d(?![\d:.,]* ?[ap]m))", r"\g<0>0", typed)
    if not (found := re.fullmatch(_OFFSET, typed)):
        return typed
    start, hour, space, offset, hours = found.groups("")
    # "1 July 9:00-10:00" and "9:00-5:00" are spans of time, and only ISO 8601 means an offset by such a minus.
    like_span = hours.startswith("-") and not space and (len(hours) == 2 or -int(hours) > int(hour))
    if like_span and not re.match(r"\d{4}-\d\d-\d\d \d\d:", typed) and not offset[-4:].isdigit():
        return typed
    return f"{start} utc{offset.removeprefix('z')}"


def _day(typed: str, today: date, *, passed: bool) -> date:
    """Parse the date part. `passed` says that the given time of day has already passed today."""
    typed = re.sub(r"^(?:on )?(?:the )?", "", typed)
    if typed in _NEARBY:
        return today + timedelta(days=_NEARBY[typed])
    if ahead := re.fullmatch(r"in (\d{1,4}|a) (day|week|month|year)s?", typed):
        return _ahead(today, int(ahead[1].replace("a", "1")), ahead[2])
    if named := re.fullmatch(rf"(?:(this|next) week,? (?:on )?|(this|next|coming|this coming) )?({WEEKDAY})", typed):
        return _weekday(today, index(named[3], WEEKDAYS), named[2], named[1], passed)
    if named := re.fullmatch(rf"({WEEKDAY}) (this|next) week", typed):
        return _weekday(today, index(named[1], WEEKDAYS), None, named[2], passed)
    weekday = re.match(rf"({WEEKDAY}),? ", typed)
    typed = typed[weekday.end() :] if weekday else typed
    numbers = re.fullmatch(_YEAR_FIRST, typed)
    day = date(*map(int, numbers.groups())) if numbers else _written_date(typed, today)
    if day.year not in YEARS:
        raise Unclear(f"is outside the years {YEARS[0]} to {YEARS[-1]}")
    if weekday and index(weekday[1], WEEKDAYS) != day.weekday():
        raise Unclear(f"names the wrong weekday: {day} is a {WEEKDAYS[day.weekday()].title()}")
    return day


def _ahead(today: date, count: int, unit: str) -> date:
    if unit in ("day", "week"):
        return today + timedelta(days=count * (7 if unit == "week" else 1))
    year, month = divmod(today.year * 12 + today.month - 1 + count * (12 if unit == "year" else 1), 12)
    return date(year, month + 1, today.day)


def _weekday(today: date, weekday: int, which: str | None, week: str | None, passed: bool) -> date:
    days = weekday - today.weekday()
    if week:
        return today + timedelta(days=days + (7 if week == "next" else 0))
    if which == "next" and days > 0:
        raise Unclear(f"could mean {today + timedelta(days=days)} or {today + timedelta(days=days + 7)}")
    not_today = which in ("next", "coming", "this coming") or (passed and not which)
    return today + timedelta(days=days % 7 or (7 if not_today else 0))


def _written_date(typed: str, today: date) -> date:
    """A day, a month and perhaps a year, in any order that has only one reading."""
    words = re.findall(r"[a-z]+|\d+| -|[^ ,./-]", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|\b(?:the|of)\b", " ", typed))
    if not all(re.fullmatch(rf"{MONTH}|\d+", word) for word in words):
        rest = re.sub(rf"^(?:(?:{MONTH}|{WEEKDAY}|[\d/.-]+|next|this|today|tomorrow),? )+", "", typed)
        raise Unclear(f"is not a time: {quote(rest)} was not understood")
    numbers = [word for word in words if word.isdigit()]
    has_year = any(len(number) == 4 for number in numbers)
    if len(words) != 2 + has_year or len(numbers) == len(words) == 2:
        if len(numbers) > 1 and not has_year:
            raise Unclear("is ambiguous: it needs a year of four digits, and a colon in its time")
        raise Unclear("is not a time: a date needs one day and one month")
    year_first = words == numbers and len(words[0]) == 4
    year = words.pop(words.index(max(numbers, key=len))) if has_year else None
    first, second = words
    readings: set[date] = set()
    for day, month in [(second, first)] if year_first else [(first, second), (second, first)]:
        if day.isdigit() and len(day) <= 2:
            number = int(month) if month.isdigit() else index(month, MONTHS) + 1
            readings.update(_dates(int(day), number, year, today))
    if len(readings) > 1:
        raise Unclear(f"is ambiguous: it could be {min(readings)} or {max(readings)}")
    if not readings:
        raise ValueError("there is no such date")
    return readings.pop()


def _dates(day: int, month: int, year: str | None, today: date) -> list[date]:
    """A list of the date, or an empty one. With no year, take the next occurrence, which may be 8 years away."""
    for each in [int(year)] if year else range(today.year, today.year + 9):
        with suppress(ValueError):
            if (found := date(each, month, day)) >= today or year:
                return [found]
    return []


def _instant(day: date, clock: time, tz: tzinfo | None, abbreviation: str | None) -> int:
    wall = datetime.combine(day, clock)
    second = zones.first_instant(wall, tz)
    if abbreviation:
        # The abbreviation also picks between the two passes of a repeated hour.
        passes = (int(wall.replace(tzinfo=tz, fold=1).timestamp()), second)
        named = {str(zones.moment(each, tz).tzname()).lower(): each for each in passes}
        if abbreviation not in named:
            raise wrong_abbreviation(abbreviation, max(named))
        second = named[abbreviation]
    return second * 1000 + clock.microsecond // 1000
