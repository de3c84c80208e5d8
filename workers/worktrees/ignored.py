"""Hide git-ignored files from the check, so that it sees only the branch's files and those that `--setup` made."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...common import disk
from .checkout import Checkout

_COPIED_FILES = 1000
_COPIED_BYTES = 100_000_000


def note_setup(checkout: Checkout) -> None:
    """Record what `--setup` made. Files near the top are copied, since those are what a turn is likely to change."""
    stamps, room = {}, _COPIED_BYTES
    for number, file in enumerate(sorted(checkout.ignored(), key=lambda path: len(path.parts))):
        name, status = file.relative_to(checkout.top), file.lstat()
        stamps[str(name)] = status.st_mtime_ns
        if number < _COPIED_FILES and status.st_size <= room and file.is_file():
            room -= status.st_size
            (copy := checkout.folder / "setup" / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):
                shutil.copy2(file, copy, follow_symlinks=False)
    for part, path in checkout.changed():  # The turn may have git ignore these.
        if os.path.lexists(file := checkout.top / part / path):
            stamps[str(Path(part, path))] = file.lstat().st_mtime_ns
    disk.replace(checkout.folder / "setup.json", json.dumps(stamps))


@contextmanager
def set_aside(checkout: Checkout) -> Iterator[tuple[list[str], list[str]]]:
    """Hide ignored files for the block. Yields their names, and the changed `--setup` files that have no saved copy."""
    hidden, altered = list[str](), list[str]()
    try:
        if (record := checkout.folder / "setup.json").exists():
            stamps = json.loads(record.read_text())
            for file in checkout.ignored():
                name = str(file.relative_to(checkout.top))
                if file.lstat().st_mtime_ns == stamps.get(name):
                    continue
                has_copy = os.path.lexists(copy := checkout.folder / "setup" / name)
                if name in stamps and not has_copy:
                    altered.append(name)
                    continue
                hidden.append(name)
                _move(file, checkout.folder / "aside" / name)
                if has_copy:
                    shutil.copy2(copy, file, follow_symlinks=False)
        yield hidden, altered
    finally:
        put_back(checkout)


def put_back(checkout: Checkout) -> None:
    """Restore the hidden files. Also call this before a turn resumes, since a kill in the check leaves them hidden."""
    aside = checkout.folder / "aside"
    for file in list(aside.rglob("*")):
        place = checkout.top / file.relative_to(aside)
        # The check may have put a link to anywhere, or a file, in the place of a folder.
        if (file.is_symlink() or not file.is_dir()) and os.path.realpath(place.parent) == str(place.parent):
            with suppress(NotADirectoryError, IsADirectoryError, FileExistsError):
                _move(file, place)
    disk.remove(aside)


def _move(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    try:
        file.replace(to)
    except PermissionError:  # Some tools, such as Go, make their folders read-only.
        disk.open_up(file.parent)
        file.replace(to)
