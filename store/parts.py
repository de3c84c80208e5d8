"""Do a long job in parts, so that neither memory nor the write-ahead log grows with it, and give space back after.

Parts are cut by their size in bytes, since one row may be ten thousand times as large as the next.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from pathlib import Path

from ..common.errors import StoreError
from ..common.limits import MIB
from .database import Store, as_json

_MOST_ROWS = 2000


def size_of(*columns: str) -> str:
    """As SQL. `octet_length` reads only a row's header, however long the text is."""
    return " + ".join(f"coalesce(octet_length({column}), 0)" for column in columns)


TASK_SIZE = size_of("message", "options", "outside", "last_error", "result")


def fitting(sizes: Iterable[int], most_bytes: int) -> int:
    """How many of the first sizes fit together. One that is too large goes alone."""
    return len(list(takewhile(lambda total: total <= most_bytes, accumulate(sizes)))) or 1


def by_size(
    store: Store, table: str, size: str, seqs: Sequence[int], most_bytes: Callable[[], int] = lambda: MIB
) -> Iterator[Sequence[int]]:
    """Each part is measured when it is asked for, as rows may grow meanwhile. No query stays open between parts."""
    query = f"SELECT coalesce({size}, 0) FROM json_each(?) j LEFT JOIN {table} ON {table}.seq = j.value"
    start = 0
    while part := seqs[start : start + _MOST_ROWS]:
        if len(part) > 1:
            with store.cursor(query, [as_json(part)]) as rows:
                part = part[: fitting((row[0] for row in rows), most_bytes())]
        start += len(part)
        yield part


PAGE_BYTES = 4096
_PART_BYTES = 32 * MIB
_VACUUM_PAGES = 2000
_VACUUM_STEP_PAGES = 50
_VACUUM_S = 0.1
_READER_PATIENCE_S = 30


def part_bytes(store: Store) -> int:
    """How much one transaction may change. Even a deletion needs room, as each page it changes goes to the log."""
    from shutil import disk_usage

    room = disk_usage(store.path.parent).free
    with suppress(FileNotFoundError):
        room += Path(f"{store.path}-wal").stat().st_size
    return min(_PART_BYTES, room // 4)


def checkpoint(store: Store) -> None:
    """Move the log into the file, so that the next part writes over it. A reader holds that up."""
    deadline = time.monotonic() + _READER_PATIENCE_S
    while True:
        if store.checkpoint() * PAGE_BYTES <= part_bytes(store):
            return
        if time.monotonic() > deadline:
            raise StoreError(
                f"Another program, such as a backup, keeps reading {store.path}, so its log would grow without end. "
                "Prune again when that has finished."
            )
        store.make_way()


def unused_pages(store: Store) -> int:
    """Those that `give_back` can remove."""
    return int(store.value("PRAGMA freelist_count")) if store.value("PRAGMA auto_vacuum") else 0


def give_back(store: Store) -> None:
    """Shorten the file by its unused pages, and empty the log."""
    # The pages are counted once, so that this ends even while a leader frees more.
    unused = unused_pages(store)
    while unused > 0:
        with store.transaction():
            unused -= _vacuum(store, min(unused, _VACUUM_PAGES, part_bytes(store) // PAGE_BYTES or 1))
        checkpoint(store)
        if unused:
            store.make_way()
    store.checkpoint(truncate=True)


def _vacuum(store: Store, pages: int) -> int:
    """Gives how many of the pages there was time for. Each costs a search of the unused ones."""
    done, deadline = 0, time.monotonic() + _VACUUM_S
    while done < pages and time.monotonic() < deadline:
        step = min(_VACUUM_STEP_PAGES, pages - done)
        store.all(f"PRAGMA incremental_vacuum({step})")
        done += step
    return done
