"""A cron expression in words."""

from cron_descriptor import ExpressionDescriptor, Options

from .cron import LAST, Pattern, columns, parse

_LISTED_TIMES = 6


def in_words(expression: str) -> str:
    pattern = parse(expression)
    second, minute, hour, day, month, weekday = columns(expression)
    # cron-descriptor knows fewer spellings than `parse`, and misreads how the two day fields combine and a step that
    # starts again (`*/45`). So it is given plain numbers, and one day field at a time.
    second = "" if second == "0" else _even(second, pattern.seconds, 60)
    minute, hour = _even(minute, pattern.minutes, 60), _even(hour, pattern.hours, 24)
    weekdays = ",".join(filter(None, [_numbers(pattern.weekdays), *pattern.nth_weekdays]))
    clock = _times(pattern) or _words(f"{second} {minute} {hour} * * *")
    by_date = "" if day == "*" else _days(f"{_numbers(pattern.days)} * *")
    by_weekday = "" if weekday == "*" else _days(f"* * {weekdays}")
    by_month = "" if month == "*" else _days(f"* {_numbers(pattern.months)} *")
    if pattern.either_day:
        by_weekday = " and also on " + by_weekday.removeprefix(", ").removeprefix("only ").removeprefix("on ")
    return clock + by_date + by_weekday + by_month


def _even(field: str, values: tuple[int, ...], cycle: int) -> str:
    return _numbers(values) if field.startswith("*/") and len(values) > 1 and cycle % values[1] else field


def _times(pattern: Pattern) -> str | None:
    if len(pattern.ranks()) > _LISTED_TIMES:
        return None
    seconds = map(pattern.second_of_day, pattern.ranks())
    width = 5 if pattern.seconds == (0,) else 8
    *others, last = (f"{each // 3600:02}:{each // 60 % 60:02}:{each % 60:02}"[:width] for each in seconds)
    return f"At {', '.join(others)} and {last}" if others else f"At {last}"


def _days(fields: str) -> str:
    return _words(f"0 0 {fields}").removeprefix("At 00:00")


def _numbers(values: tuple[int, ...]) -> str:
    if len(values) > 2 and values[-1] - values[0] == len(values) - 1:
        return f"{values[0]}-{values[-1]}"
    return ",".join("L" if value == LAST else str(value) for value in values)


def _words(expression: str) -> str:
    options = Options()
    options.use_24hour_time_format = True
    options.locale_code = "en_US"
    return str(ExpressionDescriptor(expression.strip(), options).get_description())
