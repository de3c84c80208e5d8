"""Fill in a template."""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from ...common import text
from ...common.text import dollars, visible
from ...scheduler.diagnostics import overview
from ...scheduler.schedules import schedules, times
from . import wording
from .fields import LABELS, Fields

if TYPE_CHECKING:
    from jinja2 import Environment

# Outside text is escaped by now, so only a template can have written these tags.
_FORM_FIELD = re.compile(r"(<input\b[^>]*>|<textarea\b[^<]*</textarea>)")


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
        "arguments": wording.arguments,
        "clock": wording.clock,
        "cost": wording.cost,
        "counted": wording.counted,
        "day": wording.day,
        "dollars": dollars,
        "duration": times.format_duration,
        "excerpt": wording.excerpt,
        "in_words": schedules.describe,
        "last_words": text.last_words,
        "local": times.format_local,
        "markdown": markdown.as_html,
        "number": "{:,}".format,
        "opening": wording.opening,
        "relative": wording.relative,
        "task_time": wording.task_time,
        "task_title": wording.title,
        "without_output": text.without_output,
    }
    environment.globals |= {
        "hours": wording.hours,
        "query": _query,
        "zip": zip,
        "LABELS": LABELS,
        "SPEND_DAYS": overview.SPEND_DAYS,
    }
    return environment


def _query(given: Fields, **changes: object) -> str:
    """The query of an address, without what is empty."""
    return "?" + urlencode({name: value for name, value in {**given, **changes}.items() if value})


def render(template: str, **context: Any) -> str:
    """Controls are made visible, except in a form's fields, whose text is sent back and stored."""
    parts = _FORM_FIELD.split(_environment().get_template(f"{template}.html").render(context))
    parts[::2] = map(visible, parts[::2])
    return "".join(parts)
