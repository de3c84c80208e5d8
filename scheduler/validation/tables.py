"""Read the rows of a table as spreadsheets save it: CSV, TSV, or JSON Lines with an object on each line."""

import codecs
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, NamedTuple
from unicodedata import normalize

from ...common import limits
from ...common.errors import BadInput
from ...common.templates import ABSENT, as_text, look_up
from ...common.text import clean
from . import documents
from .cells import Cells
from .spelling import quote

_MOST_LISTED = 50

_TOO_LARGE = f"The file has over {limits.FILE_LINES:,} lines or {limits.FILE_BYTES:,} bytes. Split it."
EXPANDS = f"It expands to over {limits.FILE_LINES:,} rows or {limits.EXPANDED_BYTES:,} bytes. Split it."

Note = Callable[[str], None]
_Records = Iterator[tuple[int, list[str]]]

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ONE_COLUMN = "\x1f"
"""A separator that never occurs in text, for a file with one column."""
_HEAD_LINES = 100
_JSON = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')
_NUMERIC = re.compile(r"[-+$€£]?\d|$")
_LABEL = re.compile(r"(?i)(?!(?:n/?a|nan|null|none|unknown|\W*)$)[-+$€£]?+\D")
# What Qualtrics and SurveyMonkey write in the last row of their headers.
_SURVEY_MARK = re.compile(r"""\{["']ImportId["']|Open-Ended Response$""")
_UNDECODED = re.compile("[\udc80-\udcff]")
_USUAL_ENCODINGS = "cp1252 for Excel in Western Europe or the Americas (cp1250 in Central Europe, cp1251 for Cyrillic)"
# The mark of UTF-32 starts with that of UTF-16, so it comes first.
_BYTE_ORDER_MARKS = {
    "utf-8": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class _Header(NamedTuple):
    """A row that may be the header. `start` counts the lines above it."""

    start: int
    separator: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def matching(name: str, columns: Iterable[str]) -> list[str]:
    """The columns of exactly this name, or else those that differ only in letter case, spaces, `_` and `-`."""
    alike = [column for column in columns if _folded(column) == _folded(name)]
    return [column for column in alike if column == name] or alike


def text(name: str, cells: Mapping[str, object]) -> str:
    """What a placeholder inserts."""
    if (found := value(name, cells)) is ABSENT:
        raise missing(name, cells)
    return clean(as_text(found))


def value(name: str, cells: Mapping[str, object]) -> object:
    """In JSON Lines, `a.b` reaches inside the column `a`."""
    if (found := _cell(name, cells)) is ABSENT and "." in name:
        column, *path = name.split(".")
        return look_up(_cell(column, cells), path)
    return found


def _cell(name: str, cells: Mapping[str, object]) -> object:
    if name in cells:
        return cells[name]
    if len(found := matching(name, cells)) > 1:
        raise ambiguous(name, found)
    return cells[found[0]] if found else ABSENT


def missing(name: str, columns: Iterable[str]) -> BadInput:
    shown = [quote(column) for column in islice(columns, _MOST_LISTED + 1)]
    listed = ", ".join(shown[:_MOST_LISTED]) + ", …" * len(shown[_MOST_LISTED:])
    return BadInput(f"There is no column {quote(name)}. The columns are: {listed or 'none'}.")


def ambiguous(name: str, found: Iterable[str]) -> BadInput:
    return BadInput(f"{quote(name)} could mean the columns {' and '.join(map(quote, found))}. Rename all but one.")


@lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return " ".join(normalize("NFC", name).casefold().replace("_", " ").replace("-", " ").split())


def read_json_lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """The lines of a JSON Lines file that are not blank, each with its number."""
    begun = False
    for number, line in enumerate(iter(partial(file.readline, limits.BODY_BYTES + 2), b""), 1):
        if not begun and (first := line.removeprefix(b"\xef\xbb\xbf").strip()):
            begun = True
            _check_layout(first)
        if len(line) > limits.BODY_BYTES and len(line.rstrip(b"\r\n")) > limits.BODY_BYTES:
            raise BadInput(f"Line {number} is longer than {limits.BODY_BYTES:,} bytes. Put one task on each line.")
        if number > limits.FILE_LINES:
            raise BadInput(_TOO_LARGE)
        if line[:1] == b"{" or line.removeprefix(b"\xef\xbb\xbf").strip():
            yield number, line


def check_size(file: IO[bytes], *, by_lines: bool) -> None:
    """Refuse too large a file up front, in a hundredth of the time that reading it takes."""
    start = file.tell()
    if (size := file.seek(0, os.SEEK_END) - start) > limits.FILE_BYTES:
        raise BadInput(_TOO_LARGE)
    file.seek(start)
    if by_lines and sum(file.read(limits.MIB).count(b"\n") for _ in range(0, size, limits.MIB)) > limits.FILE_LINES:
        raise BadInput(_TOO_LARGE)
    file.seek(start)


def _check_layout(first_line: bytes) -> None:
    """Name the usual ways in which a file of good JSON is not JSON Lines."""
    if first_line.startswith(b"["):
        raise BadInput("The file is a JSON array. Put one task on each line: jq -c '.[]' FILE")
    if first_line.startswith(b"{") and first_line.endswith((b"{", b",")) and len(first_line) <= limits.BODY_BYTES:
        cause = (
            "has a comma after its first task" if first_line.endswith(b"},") else "spreads a task over several lines"
        )
        raise BadInput(f"The file {cause}. Put each task whole on one line, with nothing between them.")
    if b"}\r{" in first_line:
        raise BadInput("The file's lines end in a carriage return alone. Save it with LF or CRLF line ends.")
    if b"{" not in first_line and b"\0" not in first_line and len(first_line) <= limits.BODY_BYTES:
        raise BadInput(
            "The file is not JSON Lines. If it is CSV or TSV, say how a row becomes a message: "
            '--message "Rate this: {{COLUMN}}"'
        )


def read(
    file: IO[bytes], wanted: Sequence[str], note: Note, encoding: str | None = None
) -> Iterator[tuple[int, Cells]]:
    """Yield each non-empty row with its first line's number. The header is the row that has the `wanted` names.

    `note` is told of lines that were left out or look wrong.
    """
    lines = _lines(file, _stated_encoding(file) or encoding or "utf-8")
    head = _head(lines)
    if not (first := next((line for line in head if line.strip()), None)):
        return
    lines = chain(head, lines)
    # JSON under a comment or a Markdown fence is read as JSON, so that the error names that line.
    first = next((line for line in head if line.strip() and not line.startswith(("#", "//", "```"))), first)
    if _JSON.match(first):
        yield from _objects(first, lines)
        return
    readings = {separator: list(_first_rows(head, separator)) for separator in (*_SEPARATORS, _ONE_COLUMN)}
    header = _header(readings, wanted)
    yield from _rows(_records(islice(lines, header.start, None), header), header, readings[header.separator], note)


def of_sheet(rows: Iterable[list[str]], wanted: Sequence[str], note: Note) -> Iterator[tuple[int, Cells]]:
    """`read`, for rows that are split already."""
    records = ((number, cells) for number, cells in enumerate(rows, 1) if any(map(str.strip, cells)))
    head = [_Header(number - 1, _ONE_COLUMN, cells) for number, cells in islice(records, _HEAD_LINES)]
    if not head:
        raise BadInput("The sheet is empty.")
    header = _header({_ONE_COLUMN: head}, wanted)
    first = [(row.start + 1, row.cells) for row in head if row.start >= header.start]
    return _rows(chain(first, records), header, head, note)


@contextmanager
def seekable(file: IO[bytes], scratch: Path) -> Iterator[IO[bytes]]:
    """The file itself if it is seekable. A pipe is copied to a temporary file in `scratch`."""
    if isinstance(file, io.TextIOBase):
        raise BadInput('The file is open as text. Open it as bytes: open(path, "rb").', "file")
    if file.seekable():
        yield file
        return
    from tempfile import TemporaryFile

    with TemporaryFile(dir=scratch) as copy:
        while copy.tell() <= limits.FILE_BYTES and (block := file.read(limits.MIB)):
            copy.write(block)
        copy.seek(0)
        yield copy


def _stated_encoding(file: IO[bytes]) -> str | None:
    """The encoding that the file's byte order mark names, if it has one."""
    start = file.read(4)
    file.seek(-len(start), io.SEEK_CUR)
    return next((name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks)), None)


def _lines(file: IO[bytes], encoding: str) -> Iterator[str]:
    try:
        text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    except LookupError:
        raise BadInput(f"{quote(encoding)} is not an encoding. Try utf-8, utf-16 or cp1252.", "encoding") from None
    number = 0
    try:
        for number, line in enumerate(iter(partial(text.readline, limits.BODY_BYTES + 1), ""), 1):
            if len(line) > limits.BODY_BYTES:
                raise BadInput(f"Line {number} is longer than {limits.BODY_BYTES:,} characters. Shorten it.")
            if number > limits.FILE_LINES:
                raise BadInput(_TOO_LARGE)
            if number == 1 and "\0" in line:
                raise _not_text("Line 1", encoding, "utf-16-le or utf-16-be, since it has NUL bytes")
            if not line.isascii() and _UNDECODED.search(line):
                raise _not_text(f"Line {number}", encoding)
            yield clean(line.removeprefix("\ufeff") if number == 1 else line)
    except UnicodeError:
        raise _not_text(f"The file, after line {number}," if number else "The file", encoding) from None
    finally:
        with suppress(ValueError):  # The file may have been closed first.
            text.detach()


def _not_text(where: str, encoding: str, to_try: str = _USUAL_ENCODINGS) -> BadInput:
    fix = f"Save the file as CSV UTF-8, or name its encoding: try --encoding {to_try}."
    return BadInput(f"{where} is not {encoding} text. {fix}", "encoding")


def _head(lines: Iterator[str]) -> list[str]:
    """Read the first lines, in which the header is looked for. Leading blank lines do not count toward the limit."""
    head = []
    for line in lines:
        head.append(line if line.strip() else "\n")
        if line.strip():
            break
    return head + list(islice(lines, _HEAD_LINES))


def _objects(first: str, lines: Iterable[str]) -> Iterator[tuple[int, Cells]]:
    _check_layout(first.strip().encode())
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, documents.decode(line, Cells, f"Line {number}")


def _header(rows: Mapping[str, list[_Header]], wanted: Sequence[str]) -> _Header:
    """Find the header. `rows` maps each possible separator to the file's first rows, as split by it."""
    found = sorted(
        (row for row in chain(*rows.values()) if all(matching(name, _names(row)) for name in wanted)),
        key=lambda row: (row.start, -len(row.cells), row.separator != _ONE_COLUMN),
    )
    if not found:
        names = _names(_likeliest(rows.values()))
        raise missing(next(name for name in wanted if not matching(name, names)), names)
    header = found[0]
    if header.width == 1:
        # A title may be the same word as a column, and then the header is the next row.
        below = next((row.start for row in rows[header.separator] if row.start > header.start), None)
        header = next((row for row in found if row.start == below and row.width > 1), header)
    for name in wanted:
        if len(matches := matching(name, _names(header))) > 1:
            raise ambiguous(name, matches)
    return header


def _first_rows(head: list[str], separator: str) -> Iterator[_Header]:
    import csv

    csv.field_size_limit(max(csv.field_size_limit(), limits.BODY_BYTES))
    reader, start = csv.reader(head, delimiter=separator, skipinitialspace=True), 0
    with suppress(csv.Error):  # Reading the file itself names the line.
        for cells in reader:
            if (row := _Header(start, separator, cells)).width:
                yield row
            start = reader.line_num


def _likeliest(readings: Iterable[list[_Header]]) -> _Header:
    """Guess the header, to list its columns in an error: by the separator that gives most rows the same width."""

    def judged(rows: list[_Header]) -> tuple[tuple[int, int], _Header]:
        ((length, count),) = Counter(len(row.cells) for row in reversed(rows)).most_common(1)
        alike = [row for row in rows if len(row.cells) == length]
        return (count * (length > 1), length), next((row for row in alike if row.width > 1), alike[0])

    guesses = [judged(rows) for rows in readings if rows]
    return max(guesses, key=lambda pair: pair[0])[1] if guesses else _Header(0, _ONE_COLUMN, [])


def _names(header: _Header) -> list[str]:
    return [cell.strip() for cell in header.cells]


def _rows(records: _Records, header: _Header, head: list[_Header], note: Note) -> Iterator[tuple[int, Cells]]:
    """As in a spreadsheet, a row may stop short or have empty cells to spare. A value is never split or dropped."""
    if any(re.search(r"\w", "".join(row.cells)) for row in head if row.start < header.start):
        note(f"The header is on line {header.start + 1}. What is above it was left out.")
    sample = [row for row in head if row.start > header.start]
    if labels := _label_rows(header, sample):
        where = f"Line {labels[0]} looks" if len(labels) == 1 else f"Lines {labels[0]} and {labels[1]} look"
        note(f"{where} like labels of the columns. Each row counts as a task, so remove any that is not one.")
    titles, given = _names(header), len(header.cells)
    # If every row is wider than the header, the table has unnamed columns, and no value lacks its quotes.
    width = max(given, min(len(row.cells) for row in sample) if sample[1:] else 0)
    names = distinct(titles + [""] * (width - given))
    named = max(position for position, title in enumerate(titles, 1) if title)
    remarks, first_lines, number = Counter[str](), dict[str, int](), 0

    def remark(what: str) -> None:
        remarks[what] += 1
        first_lines.setdefault(what, number)

    for number, cells in islice(records, 1, None):
        row = dict(zip_longest(names[:named], cells[:named], fillvalue=""))
        if len(cells) > named:
            # A space after an extra separator suggests a sentence with a comma that lacks its quotes.
            suspects = cells[1:] if len(cells) > width else cells[given:]
            if any(map(str.strip, cells[width:])) or any(re.match(r" +\S", cell) for cell in suspects):
                raise _too_wide(number, len(cells), given, header.separator)
            row |= {name: cell for name, cell in zip(names[named:], cells[named:], strict=False) if cell.strip()}
        if not named <= len(cells) <= width or (len(cells) > given and any(map(str.strip, cells[given:]))):
            remark("with more or fewer cells than the header")
        if named > 1 and cells[:named] == titles[:named]:
            remark("that repeat the header")
        yield number, row
    if not number:
        note("The file has a header and no rows.")
    for what, count in remarks.items():
        note(f"Rows {what}: {count:,}. The first is on line {first_lines[what]}. Each counts as a task.")


def _records(lines: Iterator[str], header: _Header) -> _Records:
    """Yield the header and each non-empty row below it, with the number of its first line."""
    import csv

    top, separator, number = next(lines), header.separator, header.start + 1
    # A space after each separator of the header is layout. Anywhere else it belongs to the value.
    spaced = 0 < top.count(separator) == top.count(separator + " ")
    blank = " " if separator == "\t" else " \t"
    quoted = re.compile(rf'((?:^|[{separator}]){" *" * spaced}"(?:[^"]|"")*+"?)(?:[{blank}]+(?![^{separator}\r\n]))?')

    def trimmed() -> Iterator[str]:
        """Drop blanks after a closing quote. A line that continues a row starts inside quotes."""
        for at, line in enumerate(chain([top], lines), header.start + 1):
            opening = '"' * (at > number)
            yield quoted.sub(r"\1", opening + line)[len(opening) :] if '" ' in line or '"\t' in line else line

    reader = csv.reader(trimmed(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            # A table that was copied from a chat may still be in its Markdown fence.
            if any(map(str.strip, cells)) and not (header.start and cells == ["```"]):
                yield number, cells
            number = header.start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell of over {csv.field_size_limit():,} characters, or a quote that is never closed"
        else:
            cause = "a cell that starts with a quote and does not end with one"
        raise BadInput(f'Line {number} has {cause}. Inside quotes, a quote is written twice: "a ""b"" c"') from None


def _label_rows(header: _Header, rows: list[_Header]) -> list[int]:
    """The lines of the one or two rows under the header that hold questions, ids or units, as surveys export them.

    Such a row has a survey tool's own mark, or has words and no number in the columns where the others have numbers.
    """
    for count in (2, 1):
        top, rest = rows[:count], rows[count:]
        columns = zip_longest(*(row.cells for row in rest), fillvalue="")
        numeric = {at for at, cells in enumerate(columns) if any(cells) and all(map(_NUMERIC.match, cells))}
        marked = any(_SURVEY_MARK.match(cell) for row in top[count - 1 :] for cell in row.cells)
        above = [[cell for at, cell in enumerate(row.cells) if at in numeric and cell] for row in top]
        if marked or (rest and all(cells and all(map(_LABEL.match, cells)) for cells in above)):
            return [row.start + 1 for row in top if row.cells != header.cells]
    return []


def distinct(names: list[str]) -> list[str]:
    """Make the column names unique, by adding its position to each empty or repeated one."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        while not name or name in taken:
            name = f"{name} (column {position})".strip()
        taken[name] = None
    return list(taken)


def _too_wide(number: int, cells: int, names: int, separator: str) -> BadInput:
    separators = _SEPARATORS.get(separator, "separators")
    return BadInput(
        f"Line {number} has {cells} cells and the header has {names}, split at {separators}. "
        "Put quotes around a value that has one, or give the header a name for each column."
    )
