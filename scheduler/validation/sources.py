"""Open whatever rows are loaded from: a file of text, a workbook, Parquet, a folder or a glob, or Python's dicts."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from ...common import folders, limits
from ...common.errors import BadInput
from ...common.text import clean
from . import cells, tables
from .cells import Cells, Originals

Source = str | os.PathLike[str] | IO[bytes] | Iterable[Mapping[str, Any]]
Rows = Iterator[tuple[int, Cells, Originals]]
"""Each row with its line or row number, for errors."""

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET = (b"PAR1", b"PARE")
_GZIP = b"\x1f\x8b"
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet")
_PARQUET_ROWS_AT_ONCE = 256


class Table(NamedTuple):
    """`rows` takes the wanted columns. `text` is the open file, if it is text. `folder` is set for a listing."""

    noun: str
    rows: Callable[[Sequence[str]], Rows]
    text: IO[bytes] | None = None
    folder: str | None = None


def is_dicts(source: Source) -> bool:
    return not isinstance(source, str | os.PathLike) and not hasattr(source, "read")


@contextmanager
def opened(source: Source, scratch: Path, note: tables.Note, encoding: str | None) -> Iterator[Table]:
    """Open a source. A file's format is told from its first bytes. A relative path starts at the current directory."""
    if is_dicts(source):
        yield Table("Row", lambda _: _of_dicts(cast(Iterable[object], source)))
        return
    with ExitStack() as stack:
        name, sheet = "The file", None
        if isinstance(source, str | os.PathLike):
            name = os.path.expanduser(source)  # noqa: PTH111 (keeps `~nobody`)
            name, sheet = _without_sheet(name)
            if os.path.isdir(name) or (folders.is_glob(name) and not os.path.exists(name)):  # noqa: PTH110, PTH112
                yield Table(
                    "File", lambda _: _of_dicts(_listing(name)), folder=str(folders.split(name, str(Path.cwd()))[0])
                )
                return
            try:
                source = stack.enter_context(Path(name).open("rb"))
            except (OSError, ValueError) as error:
                raise BadInput(f"{name} cannot be read: {getattr(error, 'strerror', error)}.") from None
        file = stack.enter_context(tables.seekable(cast(IO[bytes], source), scratch))
        start = file.read(4)
        file.seek(-len(start), os.SEEK_CUR)
        tables.check_size(file, by_lines=start not in _WORKBOOKS + _PARQUET)
        if start.startswith(_GZIP):
            raise BadInput(f"{name} is compressed. Pipe it in: gunzip -c FILE | tickwork task create --from - …")
        if name.lower().endswith(_NOT_TEXT) and start not in _WORKBOOKS + _PARQUET:
            raise BadInput(f"{name} is damaged, or is not what its name says. If it holds CSV, rename it.")
        if sheet is not None and start not in _WORKBOOKS:
            raise BadInput(f"{name} is no workbook, so it has no sheets. Leave out #{sheet}.")
        if start in _WORKBOOKS + _PARQUET:
            read = (
                partial(_of_parquet, file) if start in _PARQUET else partial(_of_workbook, file, sheet, scratch, note)
            )
            yield Table("Row", lambda wanted: stack.enter_context(closing(_named(name, read(wanted)))))
        else:
            yield Table("Line", lambda wanted: ((*row, {}) for row in tables.read(file, wanted, note, encoding)), file)


def _without_sheet(name: str) -> tuple[str, str | None]:
    """Split `FILE#SHEET`. Both names may contain `#`, so split where the left side is an existing file."""
    for at in range(len(name)) if not os.path.exists(name) else ():  # noqa: PTH110 (never raises)
        if name[at] == "#" and os.path.isfile(name[:at]):  # noqa: PTH113
            return name[:at], name[at + 1 :]
    return name, None


def _listing(source: str) -> list[dict[str, str]]:
    if not (found := sorted(folders.files(source, str(Path.cwd())), key=lambda entry: entry.path)):
        raise BadInput(f"{source} has no files. Hidden ones are left out, and only ** goes into subfolders.")
    return [{"path": clean(entry.path), "name": clean(entry.name)} for entry in found]


def _of_dicts(rows: Iterable[object]) -> Rows:
    for number, row in enumerate(rows, 1):
        try:
            yield number, *cells.checked(row)
        except BadInput as error:
            raise BadInput(f"Row {number}: {error}") from None


def _named(name: str, rows: Rows) -> Generator[tuple[int, Cells, Originals]]:
    """Put the file's name in errors, and bound the rows' size, since a small compressed file can expand hugely."""
    size = 0
    try:
        for row in rows:
            size += sum(len(str(cell)) for cell in row[1].values())
            if size > limits.EXPANDED_BYTES or row[0] > limits.FILE_LINES:
                raise BadInput(tables.EXPANDS)
            yield row
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None


def _of_workbook(file: IO[bytes], sheet: str | None, scratch: Path, note: tables.Note, wanted: Sequence[str]) -> Rows:
    import pickle
    import shutil
    from subprocess import DEVNULL, PIPE, Popen
    from tempfile import TemporaryFile

    # Copy it, since not every file object has a descriptor to pass to the child.
    with TemporaryFile(dir=scratch) as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        argv = [sys.executable, "-P", "-c", f"from {__package__}.workbooks import main; main()"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with Popen(argv, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, pass_fds=[copy.fileno()], env=env) as child:
            assert child.stdin and child.stdout
            with child.stdin:
                pickle.dump((copy.fileno(), sheet, wanted, limits.WORKBOOK_MEMORY_BYTES), child.stdin)
            with suppress(EOFError, pickle.UnpicklingError):
                while True:
                    if isinstance(sent := pickle.load(child.stdout), BadInput):
                        raise sent
                    if isinstance(sent, str):
                        note(sent)
                    else:
                        yield sent
    if child.returncode:
        most = limits.WORKBOOK_MEMORY_BYTES // limits.MIB
        raise BadInput(f"It is damaged, or needs over {most:,} MiB of memory. Save it again, or as CSV.")


def require_parquet() -> None:
    if not find_spec("pyarrow"):
        raise BadInput("Parquet needs pyarrow. Install Tickwork with its `parquet` extra.")


def _of_parquet(file: IO[bytes], wanted: Sequence[str]) -> Rows:
    require_parquet()
    import pyarrow
    from pyarrow.parquet import ParquetFile

    def rows() -> Iterator[Cells]:
        try:
            table = ParquetFile(file)
            about, names = table.metadata, tables.distinct(table.schema_arrow.names)
            size = sum(about.row_group(index).total_byte_size for index in range(about.num_row_groups))
            if size > limits.EXPANDED_BYTES or about.num_rows > limits.FILE_LINES:
                raise BadInput(tables.EXPANDS)
            for batch in table.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False):
                yield from (
                    dict(zip(names, row, strict=True)) for row in zip(*map(_values, batch.columns), strict=True)
                )
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise BadInput(f"It is damaged or encrypted ({str(error).strip()[:200]}). Write it again.") from None

    return _of_dicts(rows())


def _values(column: Any) -> list[object]:
    """Times that are finer than Python's, or beyond its years, become text."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return list(column.cast("string").to_pylist())
