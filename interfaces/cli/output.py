"""Print JSON, tables and text. Results go to standard output, and all else to standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress

import click
import msgspec

from ...common.records import Step
from ...common.stamps import now_ms
from ...common.text import visible, without_output
from ...scheduler.schedules import times
from ..wording import excerpt

_GAP = "  "
_NARROWEST = 10
_BYTES_AT_ONCE = 256 * 1024
_SHORT_ID = 10
_TEXT_CHARS = 100


def printable(text: str) -> str:
    """A reply or a message must not be able to steer the terminal."""
    return visible(text.replace("\r\n", "\n"))


def flat(text: str) -> str:
    return printable(" ".join(text.split()))


def on_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def print_json(value: object) -> None:
    _print_pieces([_indented(value)])


def print_json_list(values: Iterable[object], within: Callable[[list[object]], object] = lambda found: found) -> None:
    """What `print_json(within(list(values)))` prints, a value at a time. The list must come last in `within`."""

    def pieces() -> Iterator[bytes]:
        head, _, tail = _indented(within([None])).rpartition(b"null")
        new_line, empty = head[head.rindex(b"\n") :], True
        for value in values:
            yield (head if empty else b"," + new_line) + _indented(value)[:-1].replace(b"\n", new_line)
            empty = False
        yield _indented(within([])) if empty else tail

    _print_pieces(pieces())


def print_json_lines(values: Iterable[object]) -> None:
    _print_pieces(msgspec.json.encode(value) + b"\n" for value in values)


def _indented(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _print_pieces(pieces: Iterable[bytes]) -> None:
    gathered = bytearray()
    for piece in chain(pieces, [b""]):
        gathered += piece
        if len(gathered) >= _BYTES_AT_ONCE or not piece:
            click.echo(visible(gathered.decode()).encode(), nl=False)
            gathered.clear()


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """On a terminal, a column of nothing but dashes is left out, and those after the first are cut to fit."""
    cells = [list(header), *([flat(cell) for cell in row] for row in rows)]
    if rows and on_terminal():
        used = [any(cell != "-" for cell in column) for column in zip(*rows, strict=True)]
        cells = [list(compress(row, used)) for row in cells]
    click.echo("\n".join(_GAP.join(row).rstrip() for row in (_fitted if on_terminal() else _padded)(cells)))


def _padded(cells: list[list[str]]) -> Iterable[Iterable[str]]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return (map(str.ljust, row, widths) for row in cells)


def _fitted(cells: list[list[str]]) -> Iterable[Iterable[str]]:
    from shutil import get_terminal_size

    from rich.cells import cell_len, set_cell_size

    def fit(cell: str, width: int) -> str:
        return set_cell_size(cell, width) if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"

    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    room = get_terminal_size().columns - len(_GAP) * (len(widths) - 1)
    while sum(widths) > room and max(widths[1:], default=0) > _NARROWEST:
        widths[widths.index(max(widths[1:]), 1)] -= 1
    return (map(fit, row, widths) for row in cells)


def hint(text: str) -> None:
    # A progress bar replaces `sys.stderr`, in order to print such lines above itself.
    click.echo(printable(text), file=sys.stderr, err=True)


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
    """A long error is cut to the start of its first line and its last lines, where a program gives the cause."""
    first, *rest = error.strip().split("\n")
    if len(rest) >= most:
        first, rest = f"{text_cell(without_output(first))} …", rest[1 - most :]
    return with_category("\n".join([first, *rest]), category)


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
    return excerpt(text, _TEXT_CHARS)


def print_steps(steps: Iterable[Step]) -> None:
    """Later lines are indented, so that a reply cannot pass for another step."""
    for step in steps:
        said = [(step.role, step.content)] if step.content or not step.tool_calls else []
        for label, text in [*said, *(("call", f"{call.name} {call.arguments}") for call in step.tool_calls)]:
            click.echo(f"  {label + ':':<11}" + printable(text.rstrip()).replace("\n", "\n" + " " * 13))
