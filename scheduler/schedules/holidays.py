"""Public holidays, on which a task with --except-holidays does not run. The library is loaded at its first use."""

import warnings
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache

from ...common.errors import BadInput
from ...common.records import Cron, Schedule
from ..validation.spelling import nearest, quote
from . import zones

# Most regions of these countries have several days off that the country as a whole lacks, such as Easter Monday in GB.
_BY_REGION = ("AU", "BA", "CA", "CH", "GB", "MY")


def resolve(place: str) -> str:
    """The stored spelling of a country, or of a region in it: `DE` or `DE-BE`."""
    import holidays

    country, _, region = place.strip().upper().replace("_", "-").partition("-")
    if not 2 <= len(country) <= 3 or country not in holidays.registry.EntityLoader.get_country_codes():
        countries = holidays.list_supported_countries(include_aliases=False)
        raise _unknown(place, place, list(countries), "Give an ISO 3166 code, such as US or DE-BE.")
    calendar = holidays.country_holidays(country)
    if not region and calendar.country in _BY_REGION:
        regions = ", ".join(f"{calendar.country}-{code}" for code in calendar.subdivisions)
        cause = f"{quote(place)} is ambiguous: its public holidays differ by region. Name one: {regions}."
        raise BadInput(cause, "exceptHolidays")
    if not region and not _year(calendar.country, date.today().year):
        cause = f"{quote(place)} has no known public holidays this year, so no slot would be skipped. Leave it out."
        raise BadInput(cause, "exceptHolidays")
    if not region:
        return str(calendar.country)
    if known := next((code for code in calendar.subdivisions if code.upper() == region), None):
        return f"{calendar.country}-{known}"
    regions = ", ".join(calendar.subdivisions)
    raise _unknown(
        place, region, [calendar.country], f"Its regions are: {regions}." if regions else "Leave out the region."
    )


def _unknown(place: str, word: str, countries: list[str], fix: str) -> BadInput:
    import holidays

    names: dict[str, str] = {}
    for calendar in map(holidays.country_holidays, countries):
        names |= {name: f"{calendar.country}-{code}" for name, code in calendar.subdivisions_aliases.items()}
    names |= {name: codes[1] for name, codes in holidays.registry.COUNTRIES.items() if codes[1] in countries}
    near = nearest(word, names, 0.75)
    guess = f"Did you mean {names[near]}? " if near else ""
    return BadInput(f"{quote(place)} is not a place with known holidays. {guess}{fix}", "exceptHolidays")


def name_of(place: str, schedule: Schedule, slot: int) -> str | None:
    """The holiday on which a slot falls, by its date in the schedule's zone."""
    day = _date(schedule, slot)
    return _year(place, day.year).get(day)


def end_of_day(schedule: Schedule, slot: int) -> int:
    return _midnight(schedule, _date(schedule, slot) + timedelta(days=1)) - 1


def spans_between(place: str | None, schedule: Schedule, first: int, until: int) -> Iterator[tuple[int, int]]:
    """The spans of [first, until] that are not holidays, in order."""
    if place:
        low, high = _date(schedule, first), _date(schedule, until)
        for day in (day for year in range(low.year, high.year + 1) for day in sorted(_year(place, year))):
            if low <= day <= high:
                if first < (start := _midnight(schedule, day)):
                    yield first, start - 1
                first = _midnight(schedule, day + timedelta(days=1))
    if first <= until:
        yield first, until


@lru_cache(maxsize=256)
def _year(place: str, year: int) -> dict[date, str]:
    import holidays

    country, _, region = place.partition("-")
    # The library warns of years for which it lacks the dates of some movable feasts.
    with warnings.catch_warnings(action="ignore"):
        return dict(holidays.country_holidays(country, region or None, year, language="en_US"))


def _zone(schedule: Schedule) -> tzinfo | None:
    return zones.zone_or_local(schedule.tz if isinstance(schedule, Cron) else None)


def _date(schedule: Schedule, slot: int) -> date:
    return zones.moment(slot // 1000, _zone(schedule)).date()


def _midnight(schedule: Schedule, day: date) -> int:
    return zones.first_instant(datetime.combine(day, time()), _zone(schedule)) * 1000
