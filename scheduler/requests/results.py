"""Build a group's results table, with each input beside its outcome, and write it as CSV, JSONL, Excel or Parquet."""

import io
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import msgspec

from ...common.errors import BadInput
from ...common.templates import as_text
from ...store import groups, tasks, trials, views
from ...store.database import Store
from ...store.rows import read_options
from ..validation import cells, sources
from ..validation.cells import Shown
from ..validation.spelling import quote
from ..validation.tables import Note

Rows = Iterator[list[Any]]

_RESULT = "result"
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\u200b\ufeff]*+[-+=@＝＋－＠]")
_NUMBER = re.compile(r"[-+]([$€£¥₹]?\.?[0-9]+([.,\xa0\u202f][0-9]+)*([eE][-+]?[0-9]+)?([ \xa0]?[%$€£])?)?")
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode

_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARS = 1_048_576, 16_384, 32_767
_EXCEL_TIMES = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}
_ROWS_AT_ONCE = 2_000
_MIXABLE = ({int, float}, {date, datetime})


def table(store: Store, seqs: Sequence[int]) -> tuple[list[str], Rows]:
    """Return the header and the rows. A first pass over the members finds the columns."""
    given: dict[str, None] = {}
    answers: dict[str | None, None] = {}
    own = {"status": None, "error": None, "costUsd": None}
    for part in groups.in_parts(store, seqs):
        with_schema = {}
        for task in groups.inputs(store, part):
            given.update(dict.fromkeys(_cells(task)))
            answers.update(dict.fromkeys((properties := _properties(task.options_json)) or [None]))
            if properties:
                with_schema[task.key] = task
            if task.branch:
                own["branch"] = None
        for outcome in views.results(store, [task.seq for task in with_schema.values()]):
            if outcome.result and None in _answer(store, with_schema[outcome.key], outcome.result):
                answers[None] = None

    def rows() -> Rows:
        for part in groups.in_parts(store, seqs):
            outcomes = {outcome.key: outcome for outcome in views.results(store, part)}
            for task in groups.inputs(store, part):
                row, outcome = cells.joined(_cells(task), task.originals_json), outcomes[task.key]
                answer = _answer(store, task, outcome.result)
                last = [outcome.last_error, _cost(task.cost_usd), task.branch][: len(own) - 1]
                yield [*map(row.get, given), outcome.status, *map(answer.get, answers), *last]

    return _header(given, answers, list(own)), rows()


def _header(given: Collection[str], answers: Collection[str | None], own: list[str]) -> list[str]:
    """Rename columns whose names clash, since a program that reads the file would keep only one of them."""
    reserved = [*own, _RESULT] if None in answers else own
    results = [_RESULT if name is None else f"{_RESULT}.{name}" if name in reserved else name for name in answers]
    taken = {*results, *own}
    inputs = []
    for name in given:
        renamed = name
        while renamed in taken or (renamed != name and renamed in given):
            renamed = f"input.{renamed}"
        inputs.append(renamed)
    return [*inputs, own[0], *results, *own[1:]]


def _cells(task: groups.Member) -> dict[str, Any]:
    if not task.cells_json:
        return {"key": task.key, "userMessage": task.message}
    row = msgspec.json.decode(task.cells_json)
    return row if isinstance(row, dict) else {"item": row}


def _cost(usd: float | None) -> Shown | None:
    return None if usd is None else cells.shown(round(float(usd), 10), text=f"{usd:.10f}".rstrip("0").rstrip("."))


@lru_cache(maxsize=256)
def _properties(options_json: str) -> tuple[str, ...]:
    with suppress(msgspec.DecodeError):
        return tuple((read_options(options_json).schema or {}).get("properties", ()))
    return ()


def _answer(store: Store, task: groups.Member, reply: str | None) -> dict[str | None, Any]:
    """The reply's fields by name, or the whole reply under the key None.

    A reply from before an edit of the schema stays whole, unless the new schema has a column for each of its fields.
    """
    if reply and (properties := _properties(task.options_json)):
        with suppress(msgspec.DecodeError):
            fields = _decode_object(reply)
            if not fields.keys() - properties or not _schema_was_edited(store, task.seq):
                return dict(fields.items())
    return {None: reply}


def _schema_was_edited(store: Store, seq: int) -> bool:
    row = tasks.get(store, seq)
    _, _, options = trials.made_with(store, row) or (None, None, None)
    return options is not None and options.schema != row.options.schema


def _value(cell: object) -> Any:
    return cell.value if isinstance(cell, Shown) else cell


def write(store: Store, seqs: Sequence[int], path: Path, note: Note) -> None:
    """Write the table in the format of the path's suffix. The file is replaced atomically."""
    if not (form := _FORMS.get(path.suffix.lower())):
        raise BadInput(f"The name {path} does not say which form to write. End it in one of {', '.join(_FORMS)}.")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".tickwork-{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            if target.is_file():
                draft.chmod(target.stat().st_mode)
            form(*table(store, seqs), file, note)
        draft.replace(target)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def as_csv(header: list[str], rows: Rows, note: Note) -> Iterator[str]:
    """The header and then each row, as a line of CSV with its line end."""
    import csv

    buffer, marked = io.StringIO(), 0
    plain, quoting = csv.writer(buffer), csv.writer(buffer, quoting=csv.QUOTE_ALL)
    for row in chain([header], rows):
        texts = list(map(as_text, row))
        for at, text in enumerate(texts):
            if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
                texts[at], marked = f"'{text}", marked + 1
        # Some spreadsheets also split at `;` and tabs, and what follows could then start a formula. Quoting stops that.
        (quoting if any(";" in text or "\t" in text for text in texts) else plain).writerow(texts)
        yield buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()
    if marked:
        note(
            f"Cells that got an apostrophe in front, so that no spreadsheet runs them as formulas: {marked:,}. "
            "-o with .xlsx, .jsonl or .parquet changes none."
        )


def _write_csv(header: list[str], rows: Rows, file: IO[bytes], note: Note) -> None:
    file.writelines(map(str.encode, as_csv(header, rows, note)))


def _write_jsonl(header: list[str], rows: Rows, file: IO[bytes], _: Note) -> None:
    for row in rows:
        file.write(msgspec.json.encode(dict(zip(header, map(_value, row), strict=True))) + b"\n")


def _write_xlsx(header: list[str], rows: Rows, file: IO[bytes], _: Note) -> None:
    from tempfile import TemporaryDirectory

    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError
    from xlsxwriter.worksheet import Worksheet

    class Exact(Worksheet):  # type: ignore[misc]
        """XlsxWriter drops a number's 17th digit, and writes a carriage return in a way that pandas does not read."""

        def _xml_number_element(self, number: float, attributes: Sequence[tuple[str, object]] = ()) -> None:
            self._xml_start_tag("c", attributes)
            self.fh.write(f"<v>{number}</v></c>")

        def _escape_data(self, data: object) -> str:
            return re.sub("(?<!_x005F)_x000D_", "&#13;", super()._escape_data(str(data)))

    with TemporaryDirectory() as scratch:
        book = Workbook(file, {"constant_memory": True, "tmpdir": scratch})
        sheet = book.add_worksheet("Results", Exact)
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(header) - 1, 20)  # A date that does not fit is shown as ####.
        style = cache(lambda code: code and book.add_format({"num_format": code}))
        try:
            for number, row in enumerate(chain([header], rows)):
                if number == _EXCEL_ROWS or len(row) > _EXCEL_COLUMNS:
                    raise _not_for_excel(f"The results have over {_EXCEL_ROWS:,} rows or {_EXCEL_COLUMNS:,} columns")
                for column, cell in enumerate(row):
                    if _fits_excel(value := _value(cell)):
                        code = getattr(cell, "number_format", None) or _EXCEL_TIMES.get(type(value))
                        sheet.write(number, column, value, style(code))
                    elif len(text := as_text(cell)) > _EXCEL_CHARS:
                        where = f"{quote(header[column])} in row {number + 1}"
                        raise _not_for_excel(f"{where} has over {_EXCEL_CHARS:,} characters")
                    elif text:
                        sheet.write_string(number, column, text)
        finally:
            try:
                book.close()
            except FileCreateError as error:
                raise error.args[0] from None


def _fits_excel(value: object) -> bool:
    """Whether Excel can hold the value exactly as a number, a date or a time."""
    if isinstance(value, datetime | time) and (value.tzinfo or value.microsecond % 1000):
        return False
    if isinstance(value, date):
        return value.year > 1900
    if isinstance(value, int | Decimal):
        return -(2**53) < value < 2**53 and Decimal(str(float(value))) == value
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, time | timedelta)


def _not_for_excel(cause: str) -> BadInput:
    return BadInput(f"{cause}, which a workbook cannot hold. Write .parquet, .jsonl or .csv instead.")


def _write_parquet(header: list[str], rows: Rows, file: IO[bytes], note: Note) -> None:
    """A column's type is known only after its last row, so the rows are spooled to a file first."""
    sources.require_parquet()
    import pickle
    from tempfile import TemporaryFile

    import pyarrow
    from pyarrow.parquet import ParquetWriter

    def spooled() -> Iterator[list[tuple[Any, ...]]]:
        spool.seek(0)
        return (pickle.load(spool) for _ in range(parts))

    classes, parts = [set[type]() for _ in header], 0
    with TemporaryFile() as spool:
        while columns := list(zip(*islice(rows, _ROWS_AT_ONCE), strict=True)):
            for found, column in zip(classes, columns, strict=True):
                found.update(type(_value(cell)) for cell in column if cell is not None)
            pickle.dump(columns, spool)
            parts += 1
        types = [pyarrow.null() if len(found) < 2 or found in _MIXABLE else None for found in classes]
        # The second round checks the early rows against a type that later ones widened.
        for columns in chain.from_iterable(spooled() for _ in range(2)):
            typed = map(_typed, columns, classes)
            types = [kind and _widened(kind, values) for kind, values in zip(types, typed, strict=True)]
        stored = [pyarrow.string() if kind in (None, pyarrow.null()) else kind for kind in types]
        with ParquetWriter(file, schema := pyarrow.schema(zip(header, stored, strict=True))) as writer:
            for columns in spooled():
                values = [
                    _typed(column, found) if kind else [cell if cell is None else as_text(cell) for cell in column]
                    for kind, column, found in zip(types, columns, classes, strict=True)
                ]
                writer.write_batch(pyarrow.record_batch(values, schema))
    if mixed := [quote(name) for name, kind in zip(header, types, strict=True) if kind is None]:
        note(f"Columns that were written as text, since no one type holds all of their values: {', '.join(mixed)}.")


def _typed(column: Sequence[object], classes: set[type]) -> list[object]:
    """The column's values. In a column that has datetimes, a date becomes its midnight, as Excel stores it."""
    values = list(map(_value, column))
    if datetime in classes:
        return [datetime.combine(each, time()) if type(each) is date else each for each in values]
    return values


def _widened(kind: Any, values: list[object]) -> Any:
    """The Arrow type that holds both the type `kind` and these values, or None if there is none."""
    import pyarrow
    from pyarrow.parquet import write_table

    with suppress(pyarrow.ArrowException, OverflowError):
        schemas = [pyarrow.schema({"": each}) for each in (kind, pyarrow.array(values).type)]
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        write_table(schema.empty_table(), io.BytesIO())  # Parquet cannot hold every type, such as an empty object.
        return pyarrow.array(values, schema.types[0]).type
    return None


_FORMS = {".csv": _write_csv, ".xlsx": _write_xlsx, ".jsonl": _write_jsonl, ".parquet": _write_parquet}
