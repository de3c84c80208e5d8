"""From a stored report to what a channel is given: with no secret, no hidden character, and Markdown as entities."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct

from ...common.text import visible
from ...store import outbox
from ...store.outbox import Report
from ...workers.secrets import Secrets
from ..lifecycle import notices
from ..lifecycle.report_text import UTF16_UNITS, fit, units
from ..state import State
from . import quiet_hours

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


class Message(Struct):
    """A channel uses as much of it as it can. `text` alone says everything."""

    text: str
    styled: Styled | None = None
    silent: bool = False
    approval: str | None = None
    """The approval that its buttons decide."""
    answers: int | None = None
    uncut: str | None = None
    """The body, if it had to be cut only now."""


class File(Struct):
    name: str
    content: str
    caption: str
    silent: bool
    answers: int | None


def message(state: State, secrets: Secrets, report: Report, *, with_styles: bool) -> Message:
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
    return Message(
        fit(head + body + ending),
        styled,
        silent=_is_quiet(state),
        approval=extras.approval if state.settings.telegram.listen else None,
        answers=extras.answers,
        uncut=whole if body != whole and (extras.agent or extras.approval) else None,
    )


def file(state: State, secrets: Secrets, report: Report) -> File:
    name = "arguments.json" if report.extras.approval else "reply.md" if _is_markdown(state, report) else "reply.txt"
    content = _safe(secrets, outbox.file_of(state.store, report.seq) or "")
    return File(name, content, notices.caption(report.extras), _is_quiet(state), report.message_id)


def _safe(secrets: Secrets, text: str) -> str:
    return visible(secrets.redact(text))


def _is_markdown(state: State, report: Report) -> bool:
    """Only models and coding agents (the metered kinds) write Markdown. A command's `*` and `#` are plain text."""
    return state.settings.kind_of(report.extras.agent or "").cost == "metered"


def _is_quiet(state: State) -> bool:
    return quiet_hours.end(state.settings, state.clock()) is not None
