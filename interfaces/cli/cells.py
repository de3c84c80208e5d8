"""Ids, times, text and steps as people read them."""

from collections.abc import Iterable

import click

from ...common.records import Step
from ...common.stamps import now_ms
from ...common.text import without_output
from ...scheduler.schedules import times
from .output import on_terminal, one_line, printable

_SHORT_ID = 10
_TEXT_CHARS = 100


def short_id(whole: str) -> str:
    return whole[:_SHORT_ID]


def id_cell(task_id: str) -> str:
    """Commands take the start of an id, so a terminal's width goes to the other columns."""
    return short_id(task_id) if on_terminal() else task_id


def time_cell(ms: int) -> str:
    """A terminal has less room, so there a time of this year is short, as in `Jan 4 09:00`."""
    moment, now = times.local_time(ms), times.local_time(now_ms())
    if on_terminal() and moment.year == now.year:
        return f"{moment:%H:%M:%S}" if moment.date() == now.date() else f"{moment:%b} {moment.day} {moment:%H:%M}"
    return times.format_plain(ms)


def error_lines(error: str, category: str | None, most: int) -> str:
    """Of a long error, the start of the first line and then the last lines, where a program gives the cause."""
    first, *rest = error.strip().split("\n")
    kept = (
        [first, *rest] if len(rest) < most else [f"{one_line(without_output(first), _TEXT_CHARS)} …", *rest[1 - most :]]
    )
    return with_category("\n".join(kept), category)


def with_category(error: str, category: str | None) -> str:
    return f"[{category}] {error}" if category else error


def wrapped(text: str, title: str) -> str:
    """Each line is indented past the title, so that none can pass for one of ours. A terminal's are folded to fit."""
    lines = printable(text.strip("\n").rstrip()).expandtabs().split("\n")
    if on_terminal():
        from shutil import get_terminal_size
        from textwrap import wrap

        width = max(get_terminal_size().columns - len(title), 20)
        lines = [part for line in lines for part in wrap(line, width, break_on_hyphens=False) or [""]]
    return title + f"\n{' ' * len(title)}".join(lines)


def text_cell(text: str) -> str:
    return one_line(text, _TEXT_CHARS)


def print_steps(steps: Iterable[Step]) -> None:
    """Later lines are indented, so that a reply cannot pass for another step."""
    for step in steps:
        said = [(step.role, step.content)] if step.content or not step.tool_calls else []
        for label, text in [*said, *(("call", f"{call.name} {call.arguments}") for call in step.tool_calls)]:
            click.echo(f"  {label + ':':<11}" + printable(text.rstrip()).replace("\n", "\n" + " " * 13))
