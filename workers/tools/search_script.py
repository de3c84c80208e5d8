"""The process behind `files_search`: a JSON request in, matching lines out. It uses only the standard library."""

import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

if __package__:
    from . import credentials
else:
    sys.path.append(str(Path(__file__).parent))
    import credentials  # type: ignore[import-not-found, no-redef]

MATCHES = 100
LINE_CHARS = 1024 * 1024
SHOWN_CHARS = 4000


def is_open(folder: str, closed: tuple[str, ...]) -> bool:
    return not f"{folder}/".casefold().startswith(closed) and not credentials.is_state_directory(folder)


def files(start: str, closed: tuple[str, ...]) -> Iterator[tuple[str, int | None]]:
    """Each visible file, with the descriptor of its folder."""
    if not stat.S_ISDIR(os.lstat(start).st_mode):
        yield start, None
        return
    for parent, folders, names, descriptor in os.fwalk(start):
        prefix = parent.rstrip("/") + "/"
        folders[:] = sorted(name for name in folders if name[0] != "." and is_open(prefix + name, closed))
        yield from ((prefix + name, descriptor) for name in sorted(names) if name[0] != ".")


def lines(path: str, folder: int | None) -> Iterator[tuple[int, str]]:
    name = path if folder is None else path.rpartition("/")[2]
    try:
        if not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            return
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        with os.fdopen(descriptor, encoding="utf-8-sig", errors="replace", newline="\n") as file:
            if b"\0" in os.pread(descriptor, 8192, 0):
                return
            number = 1
            for line in iter(partial(file.readline, LINE_CHARS), ""):
                yield number, line.rstrip("\r\n")
                number += line.endswith("\n")
    except OSError:
        return


def main() -> None:
    request = json.load(sys.stdin)
    source = request["pattern"]
    try:
        pattern = re.compile(source, 0 if re.search(r"(?<!\\)[A-Z]", source) else re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"the pattern is not a regular expression ({error}). Put \\ before special characters.")
    glob = "*/" + request["glob"].replace("**/", "").removeprefix("./")
    found = 0
    for path, folder in files(request["start"], tuple(request["closed"])):
        shown = os.path.relpath(path, request["root"])
        if not fnmatch(f"/{shown}", glob) or credentials.is_key_file(path):
            continue
        for number, line in lines(path, folder):
            if pattern.search(line):
                if (found := found + 1) > MATCHES:
                    print(f"[Only the first {MATCHES} matches are shown. Narrow the pattern or the path.]")
                    return
                print(f"{shown}:{number}:{line[:SHOWN_CHARS]}", flush=True)


if __name__ == "__main__":
    main()
