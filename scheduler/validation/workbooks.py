"""Read a sheet of an .xlsx, .xls or .ods workbook, in a child process that `sources` starts.

calamine holds a whole sheet in memory, and aborts the process if memory runs out. It gives values but no number
formats, so those are read separately.
"""

import os
import pickle
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, reduce
from itertools import islice
from posixpath import join, normpath
from typing import IO
from xml.etree.ElementTree import fromstring, iterparse
from zipfile import ZipFile

import python_calamine as calamine
import xlrd

from ...common import limits
from ...common.errors import BadInput
from . import cells, tables
from .spelling import quote

Looks = Iterator[tuple[int, dict[int, str]]]
"""Each row's index, in order, with the number format or displayed text of some of its columns."""

_MANIFEST = "META-INF/manifest.xml"
_TABLE, _OFFICE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office"))


def main() -> None:
    """Standard input has the file's descriptor and what is wanted. Standard output gets notes and rows, or an error."""
    descriptor, sheet, wanted, memory = pickle.load(sys.stdin.buffer)
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be set already.
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def send(what: object) -> None:
        pickle.dump(what, sys.stdout.buffer)

    try:
        for number, row in _read(os.fdopen(descriptor, "rb"), sheet, wanted, send):
            send((number, *cells.split(row)))
    except BadInput as error:
        send(error)
    except calamine.PasswordError:
        send(BadInput("It is encrypted. Save a copy with no password."))
    except Exception as error:  # Each library has errors of its own for a damaged file.
        cause = str(error)[:200] or type(error).__name__
        send(BadInput(f"It is damaged, too large or no workbook ({cause}). Save it again, or as CSV."))


def _read(
    file: IO[bytes], name: str | None, wanted: Sequence[str], note: tables.Note
) -> Iterator[tuple[int, cells.Cells]]:
    if file.read(2) != b"PK":
        file.seek(0)
        # An encrypted .xlsx is wrapped in the container that .xls uses.
        if "EncryptedPackage".encode("utf-16-le") in (data := file.read()):
            raise calamine.PasswordError
        old = xlrd.open_workbook(
            file_contents=data, logfile=sys.stderr, formatting_info=True, on_demand=True, ragged_rows=True
        )
        sheet = _choose(file, name, wanted, note)
        return tables.of_sheet(_rows(sheet, formats=_xls_formats(old, sheet.name)), wanted, note)
    archive = ZipFile(file)
    _check_archive(archive)
    sheet = _choose(file, name, wanted, note)
    if "content.xml" in archive.namelist():
        return tables.of_sheet(_rows(sheet, texts=_ods_texts(archive, sheet.name)), wanted, note)
    return tables.of_sheet(_rows(sheet, formats=_xlsx_formats(archive, sheet.name)), wanted, note)


def _check_archive(archive: ZipFile) -> None:
    if sum(part.file_size for part in archive.infolist()) > limits.EXPANDED_BYTES:
        raise BadInput(tables.EXPANDS)
    # This also catches a part that is larger than its header says.
    if damaged := archive.testzip():
        raise ValueError(f"{damaged} fails its checksum")
    if _MANIFEST in archive.namelist() and b":encryption-data" in archive.read(_MANIFEST):
        raise calamine.PasswordError


def _choose(file: IO[bytes], name: str | None, wanted: Sequence[str], note: tables.Note) -> calamine.CalamineSheet:
    """The sheet that was named, or else the only visible one that has the `wanted` columns."""
    file.seek(0)
    book = calamine.load_workbook(file)
    if name is not None:
        if len(found := tables.matching(name, book.sheet_names)) != 1:
            raise BadInput(f"It has no sheet {quote(name)}. The sheets are: {', '.join(map(quote, book.sheet_names))}.")
        return book.get_sheet_by_name(found[0], load_merged_cells=False)
    fitting, misfits = [], {}
    for each in book.sheets_metadata:
        if (each.typ, each.visible) != (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible):
            continue
        if (sheet := book.get_sheet_by_name(each.name, load_merged_cells=False)).height:
            try:
                next(tables.of_sheet(_rows(sheet), wanted, lambda _: None), None)
                fitting.append(sheet)
            except BadInput as error:
                misfits[each.name] = error
    if fitting[1:]:
        names = [quote(sheet.name) for sheet in fitting]
        raise BadInput(f"The sheets {', '.join(names)} all fit. Add one to the file's name: #{fitting[0].name}")
    if not fitting:
        causes = (f"Sheet {quote(name)}: {error}" for name, error in islice(misfits.items(), 5))
        raise BadInput(" ".join(causes) or "Its visible sheets are empty.")
    if misfits:
        note(f"Only the sheet {quote(fitting[0].name)} has those columns, so the others were left out.")
    return fitting[0]


def _rows(
    sheet: calamine.CalamineSheet, formats: Looks | None = None, texts: Looks | None = None
) -> Iterator[list[str]]:
    """Yield every row, from the sheet's first. Empty columns on the left are left out."""
    if not sheet.start:
        return
    looks = formats or texts or iter(())
    at, by_column = -1, dict[int, str]()
    for index, values in enumerate(sheet.iter_rows(preserve_errors=True, empty_as_none=True)):
        while at < index:
            at, by_column = next(looks, (sys.maxsize, {}))
        row = []
        for column, value in enumerate(values, sheet.start[1]):
            if isinstance(value, str | calamine.CellError):
                row.append((value or cells.shown(None)) if isinstance(value, str) else value.value)
                continue
            look = by_column.get(column) if at == index and type(value) in (int, float) else None
            exact = int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
            row.append(cells.shown(exact, text=look) if texts else cells.shown(exact, look))
        yield row


def _xls_formats(book: xlrd.Book, name: str) -> Looks:
    codes = [book.format_map[style.format_key].format_str for style in book.xf_list]
    sheet = book.sheet_by_name(name)
    for index in range(sheet.nrows):
        row = enumerate(codes[cell.xf_index] for cell in sheet.row(index))
        yield index, {column: code for column, code in row if code and code.lower() != "general"}


def _xlsx_formats(archive: ZipFile, name: str) -> Looks:
    if "xl/styles.xml" not in archive.namelist():
        return
    styles, book, relations = (
        fromstring(archive.read(f"xl/{part}")) for part in ("styles.xml", "workbook.xml", "_rels/workbook.xml.rels")
    )
    known = xlrd.formatting.std_format_strings | {
        int(each.get("numFmtId", 0)): each.get("formatCode") for each in styles.iterfind("{*}numFmts/*")
    }
    codes = enumerate(known.get(int(style.get("numFmtId", 0))) for style in styles.iterfind("{*}cellXfs/*"))
    if not (by_style := {str(style): code for style, code in codes if code and code.lower() != "general"}):
        return
    sheet = next(each for each in book.iterfind("{*}sheets/*") if each.get("name") == name)
    relation = next(value for key, value in sheet.items() if key.endswith("}id"))
    target = next(each.attrib["Target"] for each in relations if each.get("Id") == relation)
    index = -1
    for _, row in iterparse(archive.open(normpath(join("xl", target)).lstrip("/"))):
        if not row.tag.endswith("}row"):
            continue
        # A row or a cell that does not say where it is comes after the one before.
        index, column, found = int(row.get("r", index + 2)) - 1, -1, {}
        for cell in row:
            column = _column(place.rstrip("0123456789")) if (place := cell.get("r")) else column + 1
            if code := by_style.get(cell.get("s", "0")):
                found[column] = code
        yield index, found
        row.clear()


@cache
def _column(letters: str) -> int:
    """A is 0, and AA is 26."""
    return reduce(lambda number, letter: number * 26 + int(letter, 36) - 9, letters, 0) - 1


def _ods_texts(archive: ZipFile, name: str) -> Looks:
    """An .ods file stores each cell's displayed text, so no number format has to be applied."""
    index, inside = 0, False
    for event, element in iterparse(archive.open("content.xml"), ("start", "end")):
        if element.tag == f"{_TABLE}table":
            inside = element.get(f"{_TABLE}name") == name
        elif element.tag == f"{_TABLE}table-row" and event == "end":
            column, found = 0, dict[int, str]()
            for cell in element if inside else ():
                span = range(column, column := column + int(cell.get(f"{_TABLE}number-columns-repeated", 1)))
                if cell.get(f"{_OFFICE}value") and (text := cell.find("{*}p")) is not None:
                    found |= dict.fromkeys(span, "".join(text.itertext()).strip())
            rows = range(index, index := index + inside * int(element.get(f"{_TABLE}number-rows-repeated", 1)))
            yield from ((each, found) for each in rows if found)
            element.clear()
