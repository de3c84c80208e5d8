"""Check a schedule, find its slots, and put it in words."""

from msgspec import Struct

from ...common.errors import BadInput
from ...common.limits import AHEAD_MS
from ...common.records import At, Cron, Every, Interval, Schedule
from . import cron as cron_slots
from . import holidays, times, zones
from .times import Past, format_duration, format_local

_MOST_SLOTS = 1000
# The start of the year 9999, after which a slot cannot be written as a date.
_LAST_DATE_MS = 253_370_764_800_000


class SchedulePreview(Struct, omit_defaults=True):
    """`holidays` names the holiday of each slot that would be skipped."""

    description: str
    slots: list[int]
    holidays: dict[int, str] | None = None


def check(schedule: At | Every | Interval | Cron, now: int, min_interval_ms: int) -> Schedule:
    """Check a schedule, and return it as it is stored. `min_interval_ms` applies to cron slots too."""
    if isinstance(schedule, At):
        return At(times.check_instant(schedule.at, now))
    if isinstance(schedule, Cron):
        tidied = _cron(schedule.expression, schedule.tz, now)
        _check_gap(cron_slots.parse(tidied.expression).shortest_gap() * 1000, min_interval_ms, "cron")
        return tidied
    return _every(schedule.every_ms, min_interval_ms, "everyMs")


def from_words(
    *,
    when: str | None = None,
    at: str | None = None,
    delay: str | None = None,
    every: str | None = None,
    cron: str | None = None,
    tz: str | None = None,
    now: int,
    past: Past = "epoch",
) -> Schedule | None:
    """The schedule that these flags ask for. The minimum interval is enforced later, by `check`."""
    flags = {"--when": when, "--at": at, "--in": delay, "--every": every, "--cron": cron}
    given = [flag for flag, value in flags.items() if value is not None]
    if len(given) > 1:
        raise BadInput(f"A task has one schedule, but {' and '.join(given)} were given. Keep one.", "schedule")
    if tz is not None:
        tz = zones.resolve(tz)
    if when is not None:
        return _phrase(when, tz, now, past)
    if at is not None:
        return At(times.parse_instant(at, tz, now, past=past))
    if delay is not None:
        return At(now + times.parse_duration(delay, "in"))
    if every is not None:
        if not (ms := times.parse_duration(every, "every")):
            raise BadInput("An interval must be longer than zero. Pass one such as 5m.", "every")
        return _every(ms, 1, "every")
    return None if cron is None else _cron(cron, tz, now)


def _phrase(when: str, tz: str | None, now: int, past: Past) -> Schedule | None:
    from .phrases import translate

    try:
        flag, value, zone = translate(when, tz, now)
        return from_words(**{flag: value}, tz=zone, now=now, past=past)
    except BadInput as error:
        raise BadInput(str(error), "when") from None


def _cron(expression: str, tz: str | None, now: int) -> Cron:
    schedule = Cron(cron_slots.tidy(expression), zones.resolve(tz))
    cron_slots.refuse_foreign(schedule.expression)
    next_slot(schedule, now, now)  # refuses one that never fires
    return schedule


def _every(ms: int, min_interval_ms: int, param: str) -> Every:
    _check_gap(ms, min_interval_ms, param)
    if ms > AHEAD_MS:
        raise BadInput(f"An interval of {ms} ms is more than 10 years. Pass a shorter one.", param)
    return Every(ms)


def _check_gap(ms: int, least: int, param: str) -> None:
    if ms < least:
        raise BadInput(
            f"Slots {ms} ms apart are too close: the shortest interval is {least} ms. Pass a longer one.", param
        )


def next_slot(schedule: Every | Cron, anchor: int, after: int) -> int:
    """The first slot strictly after `after`. An interval's slots are `anchor` plus a whole number of intervals."""
    if isinstance(schedule, Cron):
        return cron_slots.next_slot(schedule.expression, schedule.tz or zones.resolve(None), after)
    return anchor + (max(after - anchor, 0) // schedule.every_ms + 1) * schedule.every_ms


def slots_between(schedule: Every | Cron, anchor: int, first: int, until: int, latest: int) -> tuple[int, list[int]]:
    """How many slots lie in [first, until], and the last `latest` of them, oldest first."""
    if isinstance(schedule, Cron):
        return cron_slots.slots_between(schedule.expression, schedule.tz or zones.resolve(None), first, until, latest)
    slots = range(next_slot(schedule, anchor, first - 1), until + 1, schedule.every_ms)
    return len(slots), list(slots[max(len(slots) - latest, 0) :])


def upcoming(schedule: Schedule, anchor: int, after: int, count: int, *, until: int | None = None) -> list[int]:
    """The first `count` slots after `after`. The list ends early, with the first slot that is past `until`."""
    if isinstance(schedule, At):
        return [schedule.at][:count] if schedule.at > after else []
    slots = []
    for _ in range(count):
        after = next_slot(schedule, anchor, after)
        slots.append(after)
        if until is not None and after > until:
            break
    return slots


def describe(schedule: Schedule | None, except_holidays: str | None = None) -> str:
    if schedule and except_holidays:
        return f"{describe(schedule)}, except on public holidays in {except_holidays}"
    if schedule is None:
        return "Once, as soon as possible"
    if isinstance(schedule, At):
        return f"Once, at {format_local(schedule.at)}"
    if isinstance(schedule, Every):
        return f"Every {format_duration(schedule.every_ms, exact=True)}"
    return f"{cron_slots.in_words(schedule.expression)} ({zones.label(schedule.tz or zones.resolve(None))})"


def short(schedule: Schedule | None) -> str:
    """The schedule for a table cell. A one-shot's time is left out, since the next column shows it."""
    if isinstance(schedule, Cron):
        return f"cron {schedule.expression}" + (f" {zones.label(schedule.tz)}" if schedule.tz else "")
    if isinstance(schedule, Every):
        return f"every {format_duration(schedule.every_ms, exact=True)}"
    return "once" if schedule else "-"


def preview(schedule: Schedule, after: int, count: int, except_holidays: str | None = None) -> SchedulePreview:
    """The first `count` slots after `after`. An interval is counted from `after`."""
    if not 1 <= count <= _MOST_SLOTS:
        raise BadInput(f"count must be at least 1 and at most {_MOST_SLOTS:,}, not {count}.", "count")
    slots = [slot for slot in upcoming(schedule, after, after, count) if slot < _LAST_DATE_MS]
    if except_holidays is None:
        return SchedulePreview(describe(schedule), slots)
    place = holidays.resolve(except_holidays)
    skipped = {slot: name for slot in slots if (name := holidays.name_of(place, schedule, slot))}
    return SchedulePreview(describe(schedule, place), slots, skipped)
