"""What a channel is given and when: a report with no secret or hidden character, and Markdown as entities."""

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
from ..lifecycle.report_text import UTF16_UNITS, fit, units
from ..schedules import zones
from ..settings.blocks import Settings
from ..state import State


class Undelivered(TickworkError):
    """The message holds no token and no channel's URL. `wait_ms` is how long the service asked to be left alone."""

    def __init__(self, message: str, *, status: int | None = None, wait_ms: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.permanent = status is not None and 400 <= status < 500 and status not in (408, 429)
        self.wait_ms = wait_ms


# Telegram ignores any more.
_MOST_ENTITIES = 100
_JSON = re.compile(r'\s*(\{|\[\s*[{"])')


class Styled(NamedTuple):
    text: str
    entities: list[dict[str, Any]]


def style(head: str, markdown: str, ending: str) -> Styled | None:
    """Only `markdown` is read as such. None if it is better sent as it was written."""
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
    """Its numbers and its letters."""
    return Counter(re.findall(r"\d+|[^\W\d_]", text))


class OutgoingMessage(Struct):
    """A channel uses as much of it as it can. `text` alone says everything."""

    text: str
    styled: Styled | None = None
    silent: bool = False
    approval: str | None = None
    """The approval that its buttons decide."""
    answers: int | None = None
    uncut: str | None = None
    """The body, if it had to be cut only now."""


class OutgoingFile(Struct):
    name: str
    content: str
    caption: str
    silent: bool
    answers: int | None


def message(state: State, secrets: Secrets, report: Report, *, with_styles: bool) -> OutgoingMessage:
    extras = report.extras
    start, stop = extras.body or (0, len(report.text))
    head, whole, ending = (
        _safe(secrets, part) for part in (report.text[:start], report.text[start:stop], report.text[stop:])
    )
    if count := report.dropped:
        ending += f"\n\nOther reports that had to be dropped: {count:,}. `tickwork task runs` has their results."
    body, styled = fit(whole, head, ending), None
    if with_styles and _is_markdown(state, report):
        # Whatever goes wrong in the converter, the plain text can still go.
        with suppress(Exception):
            styled = style(head, body, ending)
    # Markdown can spell a control character, or split a secret, in ways that show only once it is converted.
    if styled and _safe(secrets, styled.text) != styled.text:
        styled = None
    return OutgoingMessage(
        fit(head + body + ending),
        styled,
        silent=_is_quiet(state),
        approval=extras.approval if state.settings.telegram.listen else None,
        answers=extras.answers,
        uncut=whole if body != whole and (extras.agent or extras.approval) else None,
    )


def file(state: State, secrets: Secrets, report: Report) -> OutgoingFile:
    name = "arguments.json" if report.extras.approval else "reply.md" if _is_markdown(state, report) else "reply.txt"
    content = _safe(secrets, outbox.file_of(state.store, report.seq) or "")
    return OutgoingFile(name, content, notices.caption(report.extras), _is_quiet(state), report.message_id)


def _safe(secrets: Secrets, text: str) -> str:
    return visible(secrets.redact(text))


def _is_markdown(state: State, report: Report) -> bool:
    """Only models and coding agents (the metered kinds) write Markdown. A command's `*` and `#` are plain text."""
    return state.settings.kind_of(report.extras.agent or "").cost == "metered"


def _is_quiet(state: State) -> bool:
    return quiet_hours_end(state.settings, state.clock()) is not None


TIME_TO_DECIDE_MS = 3_600_000


def quiet_hours_end(settings: Settings, now: int) -> int | None:
    """When the present quiet hours end, or None outside them.

    They start and end when the local clock first shows the time, or jumps over it.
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
    """An approval cannot, if that would leave the owner too little time to decide."""
    return report.extras.expires_at is None or report.extras.expires_at >= until + TIME_TO_DECIDE_MS


Message = OutgoingMessage
