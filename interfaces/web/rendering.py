"""Render the Jinja templates, and define their filters for times, amounts and names."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from ...common import text
from ...common.limits import DAY_MS
from ...common.records import Run, Task
from ...common.text import dollars, visible
from ...scheduler.diagnostics import dashboard, overview
from ...scheduler.diagnostics.dashboard import Spent, Summary
from ...scheduler.diagnostics.inbox import MOST_EARLIER
from ...scheduler.diagnostics.usage import DaySpend
from ...scheduler.schedules import schedules, times
from ..wording import cost_with_unpriced, excerpt, plural, what_runs_did

if TYPE_CHECKING:
    from jinja2 import Environment

Fields = Mapping[str, str]

REFRESH_MS = 3000
_ON = {"success": "", "failure": ", on failure", "any": ", on any outcome"}
# Matches form fields in rendered HTML. Untrusted text is escaped by then, so only a template can write these tags.
_FORM_FIELD = re.compile(r"(<input\b[^>]*>|<textarea\b[^<]*</textarea>)")


class View(Struct):
    """A template and its context. With no `refresh_ms`, the browser does not refresh the page."""

    template: str
    context: dict[str, Any]
    refresh_ms: int | None = REFRESH_MS


def clock(ms: int, now: int) -> str:
    """A time in its shortest unambiguous form, such as `Tomorrow 09:00`."""
    moment, today = times.local_time(ms), times.local_time(now).date()
    near = {-1: "Yesterday", 0: "Today", 1: "Tomorrow"}.get((moment.date() - today).days)
    year = "" if abs(ms - now) < 180 * DAY_MS else f" {moment.year}"
    return f"{near or f'{moment:%a} {moment.day} {moment:%b}{year}'} {moment:%H:%M}"


def relative(ms: int, now: int) -> str:
    gap = abs(ms - now)
    if gap < 1000:
        return "now" if ms > now else "just now"
    span = times.format_duration(gap - gap % 60_000 if gap >= 60_000 else gap)
    return f"in {span}" if ms > now else f"{span} ago"


def hours(start: int, end: int) -> list[tuple[int, str]]:
    """Every third hour of the local clock, for an axis."""
    quarter = 900_000
    moments = ((ms, times.local_time(ms)) for ms in range(start - start % quarter + quarter, end, quarter))
    return [(ms, f"{at:%H:%M}" if at.hour else f"{at:%a}") for ms, at in moments if not (at.minute or at.hour % 3)]


def day(iso: str) -> str:
    date = datetime.fromisoformat(iso)
    return f"{date:%a} {date.day} {date:%b}"


def cost(spent: Spent | DaySpend | Run) -> str:
    """The cost in words, or an empty string if no model was used."""
    if isinstance(spent, Run):
        unpriced = spent.cost_usd is None and bool(spent.input_tokens or spent.output_tokens)
    else:
        unpriced = spent.unpriced_tokens > 0
    if unpriced:
        return cost_with_unpriced(spent.cost_usd)
    return dollars(spent.cost_usd or 0) if spent.cost_usd or spent.input_tokens or spent.output_tokens else ""


def opening(reply: str, limit: int) -> str:
    """The start of a long reply, cut between lines where it has them."""
    return reply if len(reply) <= limit else reply[:limit].rpartition("\n")[0] or reply[:limit]


def task_time(summary: Summary) -> str:
    task = summary.task
    if task.group and not (task.schedule or task.after):
        return f"{'Item' if task.origin == 'item' else 'Row'} {task.key} of {task.group}"
    if not task.after:
        return schedules.describe(task.schedule, task.except_holidays)
    parents = excerpt(", ".join(name or "another task" for name in summary.parents), 80)
    return f"{'For each item from' if task.each else 'After'} {parents}{_ON[task.on or 'success']}"


def arguments(given: object) -> list[tuple[str, str]]:
    """A tool call's arguments, in full, as names and values. Text that is not a JSON object is one unnamed value."""
    if isinstance(given, str):
        try:
            given = msgspec.json.decode(given, type=dict)
        except (msgspec.DecodeError, RecursionError):
            return [("", str(given))]
    assert isinstance(given, dict)
    return [
        (name, value if isinstance(value, str) and value else msgspec.json.encode(value).decode())
        for name, value in given.items()
    ]


def title(task: Task) -> str:
    return excerpt(task.name or task.user_message, 80) or task.id


@cache
def _environment() -> "Environment":
    import jinja2

    from . import markdown

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "arguments": arguments,
        "clock": clock,
        "cost": cost,
        "counted": overview.counted,
        "day": day,
        "dollars": dollars,
        "duration": times.format_duration,
        "excerpt": excerpt,
        "in_words": schedules.describe,
        "holiday": dashboard.holiday_of,
        "last_lines": text.last_lines,
        "last_words": text.last_words,
        "local": times.format_local,
        "markdown": markdown.as_html,
        "number": "{:,}".format,
        "opening": opening,
        "plural": plural,
        "relative": relative,
        "task_time": task_time,
        "task_title": title,
        "uncoloured": text.uncoloured,
        "what_runs_did": what_runs_did,
        "with_links": markdown.with_links,
        "without_output": text.without_output,
    }
    environment.globals |= {
        "hours": hours,
        "query": _query,
        "zip": zip,
        "MOST_EARLIER": MOST_EARLIER,
        "SPEND_DAYS": dashboard.SPEND_DAYS,
    }
    return environment


def _query(given: Fields, **changes: object) -> str:
    """A query string from `given` and `changes`, without the empty values."""
    return "?" + urlencode({name: value for name, value in {**given, **changes}.items() if value})


def render(template: str, **context: Any) -> str:
    """Render a template and escape control characters, except in form fields, whose text is sent back and stored."""
    parts = _FORM_FIELD.split(_environment().get_template(f"{template}.html").render(context))
    parts[::2] = map(visible, parts[::2])
    return "".join(parts)
