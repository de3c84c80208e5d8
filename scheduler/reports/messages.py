"""Turn a report into a message: secrets redacted, controls escaped and Markdown converted. Also the quiet hours."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Any, NamedTuple

from msgspec import Struct

from ...common.errors import TickworkError
from ...common.text import visible
from ...store import outbox
from ...store.outbox import Report
from ...workers.secrets import Secrets
from ..lifecycle import notices
from ..lifecycle.notices import UTF16_UNITS, fit, units
from ..schedules import zones
from ..settings.blocks import Settings
from ..state import State

# Telegram ignores the entities after the first 100.
_MOST_ENTITIES = 100
_JSON = re.compile(r'\s*(\{|\[\s*[{"])')

_TIME_TO_DECIDE_MS = 3_600_000


class Undelivered(TickworkError):
    """A channel did not take a report. The text holds no token or URL. `wait_ms` is the service's retry delay."""

    def __init__(self, message: str, *, status: int | None = None, wait_ms: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.permanent = status is not None and 400 <= status < 500 and status not in (408, 429)
        self.wait_ms = wait_ms


class Styled(NamedTuple):
    text: str
    entities: list[dict[str, Any]]


class OutgoingMessage(Struct):
    """`text` is complete by itself. A channel uses whichever of the other fields it supports."""

    text: str
    styled: Styled | None = None
    silent: bool = False
    approval: str | None = None
    """The id of the approval to offer Approve and Deny buttons for."""
    answers: int | None = None
    """The id of the chat message that it replies to."""
    uncut: str | None = None
    """The whole body, if redaction or an added note made it too long for one message. It then follows as a file."""
    file: tuple[str, str] | None = None
    """The name and content of a file to send, with `text` as its caption."""


def style(head: str, markdown: str, ending: str) -> Styled | None:
    """Convert `markdown` to Telegram's entities, between a plain `head` and `ending`. None if text would be lost."""
    if _JSON.match(markdown):
        return None
    from telegramify_markdown import convert

    body, found = convert(markdown, latex_escape=False)
    body = body.rstrip("\n")
    text = head + body + ending
    if not body.strip() or len(found) > _MOST_ENTITIES or units(text) > UTF16_UNITS:
        return None
    # The converter drops whatever looks like HTML, as in List<String>, and takes `a || b || c` for a spoiler.
    kept = " ".join([body, *(entity.url or entity.language or "" for entity in found)])
    if _content(markdown.replace("[x] ", "")) - _content(kept) or any(entity.type == "spoiler" for entity in found):
        return None
    # Telegram refuses a link to a local path, and coding agents write many.
    usable = [entity for entity in found if entity.url is None or entity.url.startswith(("http://", "https://"))]
    entities = [
        entity.to_dict() | {"offset": units(head) + entity.offset, "length": length}
        for entity in usable
        if (length := min(entity.length, units(body) - entity.offset)) > 0
    ]
    return Styled(text, entities)


def _content(text: str) -> Counter[str]:
    """Count the numbers and letters of a text, which a conversion must keep."""
    return Counter(re.findall(r"\d+|[^\W\d_]", text))


def message(state: State, secrets: Secrets, report: Report, *, with_styles: bool) -> OutgoingMessage:
    """The report's next message: its text, or its file once the text has been sent."""
    extras, silent = report.extras, quiet_hours_end(state.settings, state.clock()) is not None
    # Only models and coding agents (the metered kinds) write Markdown. A command's `*` and `#` are plain text.
    is_markdown = state.settings.kind_of(extras.agent or "").cost == "metered"
    if report.message_id is not None:
        name = "arguments.json" if extras.approval else "reply.md" if is_markdown else "reply.txt"
        file = name, _safe(secrets, outbox.file_of(state.store, report.seq) or "")
        return OutgoingMessage(notices.caption(extras), silent=silent, answers=report.message_id, file=file)
    start, stop = extras.body or (0, len(report.text))
    head, whole, ending = (
        _safe(secrets, part) for part in (report.text[:start], report.text[start:stop], report.text[stop:])
    )
    if count := report.dropped:
        ending += f"\n\nOther reports that had to be dropped: {count:,}. `tickwork task runs` has their results."
    body, styled = fit(whole, head, ending), None
    if with_styles and is_markdown:
        # If the converter fails in any way, send the plain text.
        with suppress(Exception):
            styled = style(head, body, ending)
    # Markdown can hide a control character, or split a secret, in ways that show only after the conversion.
    if styled and _safe(secrets, styled.text) != styled.text:
        styled = None
    return OutgoingMessage(
        fit(head + body + ending),
        styled,
        silent=silent,
        approval=extras.approval if state.settings.telegram.listen else None,
        answers=extras.answers,
        uncut=whole if body != whole and (extras.agent or extras.approval) else None,
    )


def _safe(secrets: Secrets, text: str) -> str:
    return visible(secrets.redact(text))


def quiet_hours_end(settings: Settings, now: int) -> int | None:
    """When the current quiet hours end, or None outside them.

    Across a daylight-saving change, each edge is the first moment at which the local clock reaches or skips its time.
    """
    if not settings.reports.quiet_hours:
        return None
    first, last = map(time.fromisoformat, settings.reports.quiet_hours.split("-"))
    tz = zones.zone_or_local(None)
    today = zones.moment(now // 1000, tz).date()
    for day in (today - timedelta(days=1), today):
        start = zones.first_instant(datetime.combine(day, first), tz) * 1000
        stop = zones.first_instant(datetime.combine(day + timedelta(days=last < first), last), tz) * 1000
        if start <= now < stop:
            return stop
    return None


def can_wait(report: Report, until: int) -> bool:
    """Whether a report may wait until the quiet hours end. An approval that would nearly expire by then may not."""
    return report.extras.expires_at is None or report.extras.expires_at >= until + _TIME_TO_DECIDE_MS
