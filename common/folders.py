"""List the files of a folder or a glob, leaving out hidden files and partly written ones."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from .errors import BadInput

MOST_FILES = 500_000
_WILDCARD = re.compile(r"[*?[]")
_ANY_DEPTH = "**"
# Office and Emacs mark their lock files and drafts at the start of the name, and downloaders at the end.
_HIDDEN = (".", "~$")
_PARTIAL = ("~", "#", ".part", ".partial", ".filepart", ".crdownload", ".download", ".opdownload", ".tmp", ".temp")


def is_glob(source: str) -> bool:
    return bool(_WILDCARD.search(source))


def split(source: str, workdir: str | None) -> tuple[Path, Sequence[str]]:
    """Split into the fixed folder and a pattern for each level below. A relative `source` starts at `workdir`."""
    folder, parts = Path(workdir or "/"), Path(os.path.expanduser(source)).parts  # noqa: PTH111 (keeps `~nobody`)
    # A part that looks like a glob may be a real folder with brackets in its name.
    while parts and (not is_glob(parts[0]) or os.path.isdir(folder / parts[0])):  # noqa: PTH112
        folder, parts = folder / parts[0], parts[1:]
    return Path(os.path.normpath(folder)), (*parts, "*") if not parts or parts[-1] == _ANY_DEPTH else parts


def files(source: str, workdir: str | None) -> list[os.DirEntry[str]]:
    """The matching files, unsorted and with absolute paths. Only `**` recurses.

    Unlike `glob`, this raises if a folder is missing or unreadable, so that it is not mistaken for an empty one.
    """
    folder, patterns = split(source, workdir)
    try:
        found = list(islice(_matches(str(folder), patterns), MOST_FILES + 1))
    except OSError as error:
        raise BadInput(f"The folder {error.filename or folder} cannot be listed: {error.strerror}.") from None
    if len(found) > MOST_FILES:
        raise BadInput(f"{source} has more than {MOST_FILES:,} files, which is the limit. Narrow it.")
    return found


def _matches(folder: str, patterns: Sequence[str]) -> Iterator[os.DirEntry[str]]:
    pattern, rest = patterns[0], patterns[1:]
    fits = re.compile(fnmatch.translate(pattern)).match
    if pattern == _ANY_DEPTH:
        yield from _matches(folder, rest)
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.startswith(_HIDDEN) or name.lower().endswith(_PARTIAL) or not fits(name):
                continue
            if not rest:
                if entry.is_file():
                    yield entry
            # `**` does not follow symlinks, which could form a cycle.
            elif name != "lost+found" and entry.is_dir(follow_symlinks=pattern != _ANY_DEPTH):
                yield from _matches(entry.path, patterns if pattern == _ANY_DEPTH else rest)
