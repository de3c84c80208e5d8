"""The file tools: list, read, search, write and edit under the working directory."""

import asyncio
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, BinaryIO

from ...common import limits
from ...common.arguments import Arguments, about
from ...common.text import CUT_MARK, cut
from ..secrets import REDACTED, Secrets
from ..turn import media
from .tool import PAGE_CHARS, Refused, ToolContext, ToolResult, built_in, run_script, threaded
from .workspace import Workspace, left_out, open_file, parent_of

FOLDER_ENTRIES = 100_000
SEARCH_S = 10
EDIT_BYTES = 8 * limits.MIB
_MATCH_CHARS = 300
# Lone high surrogates, which neither a decoded file nor a tool's arguments can hold.
_MASKS = range(0xD800, 0xDC00)
_MARKER = re.compile(rf"{re.escape(REDACTED)}|[\ud800-\udbff]")


class ListFolder(Arguments):
    path: Annotated[str, about("Default: the working directory.")] = "."
    offset: Annotated[int, about("The entry to start at.", ge=0)] = 1


class ReadFile(Arguments):
    path: str
    offset: Annotated[int, about("The line to start at. -50 gives the last 50.")] = 1
    limit: Annotated[int, about("The most lines to give.", ge=1)] = 2000
    column: Annotated[int, about("The character of the first line to start at.", ge=0)] = 1


class Search(Arguments):
    pattern: Annotated[str, about("A regular expression. Case is ignored unless it has capitals.", max_length=1000)]
    path: Annotated[str, about("A folder or file. Default: the working directory.")] = "."
    glob: Annotated[str, about("Only files like this, such as *.py.", max_length=200)] = "*"


def _list(context: ToolContext, arguments: ListFolder) -> str:
    space = Workspace(context)
    inside = space.locate(arguments.path)
    with space.folder(inside) as folder, os.scandir(folder) as scan:
        found = list(islice(scan, FOLDER_ENTRIES + 1))
        if len(found) > FOLDER_ENTRIES:
            raise Refused(f"{arguments.path} has over {FOLDER_ENTRIES:,} entries. Use files_search with a glob.")
        entries = sorted((entry for entry in found if not entry.name.startswith(".")), key=lambda entry: entry.name)
        lines: list[str] = []
        room, hidden = PAGE_CHARS, len(found) - len(entries)
        for number, entry in enumerate(entries, 1):
            if number < arguments.offset:
                continue
            if room < 0:
                lines.append(f"[{len(entries)} entries in all. Go on with offset {number}.]")
                break
            if space.is_closed(space.root / inside / entry.name):
                hidden += 1
                continue
            lines.append(_describe(entry))
            room -= len(lines[-1]) + 1
    return ("\n".join(lines) or "(no files)") + left_out(hidden)


def _describe(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return f"{entry.name} (link)"
    if entry.is_dir():
        return f"{entry.name}/"
    try:
        return f"{entry.name} ({entry.stat().st_size} bytes)"
    except OSError:
        return entry.name


async def _read(context: ToolContext, arguments: ReadFile) -> str | ToolResult:
    if isinstance(found := await asyncio.to_thread(_page_or_media, context, arguments), str):
        return found
    file = await media.checked(Path(arguments.path).name, found, context.secrets)
    return ToolResult(f"{arguments.path} is attached.", file=file)


def _page_or_media(context: ToolContext, arguments: ReadFile) -> str | bytes:
    with parent_of(context, arguments.path) as (folder, inside), open_file(folder, inside, "rb") as file:
        if os.fstat(file.fileno()).st_size > limits.FILE_BYTES:
            raise Refused(f"{arguments.path} is over {limits.FILE_BYTES // limits.MIB} MiB, too large to read.")
        if media.is_media(start := file.read(8 * limits.KIB)):
            file.seek(0)
            return media.read(arguments.path, file)
        if b"\0" in start:
            raise Refused(f"{arguments.path} is binary or UTF-16. Only UTF-8 text, images and PDFs can be read.")
        first = max(1, arguments.offset if arguments.offset >= 0 else _count_lines(file) + 1 + arguments.offset)
        _seek_line(file, first)
        window = file.read(limits.MIB)
        if not window:
            return f"(the file has only {_count_lines(file)} lines)" if first > 1 else "(the file is empty)"
    # Redact before slicing, or a secret could be read in two halves.
    text = context.secrets.redact(window.decode("utf-8-sig", "replace")).replace("\r\n", "\n")
    return _page(text + CUT_MARK * (len(window) == limits.MIB), first, max(1, arguments.column), arguments.limit)


def _page(text: str, first: int, column: int, limit: int) -> str:
    line, newline, rest = text.partition("\n")
    if len(line) - column + 1 >= PAGE_CHARS:
        end = column - 1 + PAGE_CHARS
        return f"{line[column - 1 : end]}\n[The line is longer. Go on with offset {first} and column {end + 1}.]"
    text = line[column - 1 :] + newline + rest
    whole = text.removesuffix("\n") if len(text) <= PAGE_CHARS else text[:PAGE_CHARS].rpartition("\n")[0]
    lines = whole.split("\n")[:limit]
    page = "\n".join(lines)
    return text if len(page) + 1 >= len(text) else f"{page}\n[There is more. Go on with offset {first + len(lines)}.]"


def _count_lines(file: BinaryIO) -> int:
    file.seek(0)
    count, last = 0, b"\n"
    for last in iter(partial(file.read, 64 * limits.KIB), b""):
        count += last.count(b"\n")
    return count + (not last.endswith(b"\n"))


def _seek_line(file: BinaryIO, number: int) -> None:
    file.seek(0)
    left = number - 1
    while left and (block := file.read(64 * limits.KIB)):
        if (count := block.count(b"\n")) >= left:
            file.seek(-len(block.split(b"\n", left)[-1]), os.SEEK_CUR)
            return
        left -= count


def _search_request(context: ToolContext, arguments: Search) -> bytes:
    space = Workspace(context)
    start = space.root / space.locate(arguments.path)
    start.stat()
    request = {"root": str(space.root), "start": str(start), "closed": space.closed}
    return json.dumps(request | {"pattern": arguments.pattern, "glob": arguments.glob}).encode()


async def _search(context: ToolContext, arguments: Search) -> str:
    request = await asyncio.to_thread(_search_request, context, arguments)
    ended = await run_script("search_script.py", stdin=request, limit=2 * limits.MIB, timeout_s=SEARCH_S)
    lines = [cut(line, _MATCH_CHARS) for line in context.secrets.redact(ended.stdout).split("\n") if line]
    if ended.timed_out:
        lines.insert(0, f"[The search was stopped after {SEARCH_S} s. Use a simpler pattern or a narrower path.]")
    elif ended.code:
        raise Refused(f"The search failed: {ended.stderr.strip()[-500:]}")
    return "\n".join(lines) or "(no matches)"


READ_TOOLS = (
    built_in("read", "files.list", "List a folder.", ListFolder, threaded(_list)),
    built_in("read", "files.read", "Read a text file, an image or a PDF.", ReadFile, _read),
    built_in(
        "read",
        "files.search",
        "Find the lines that match, as path:line:text. Skips hidden and key files.",
        Search,
        _search,
    ),
)


class MaskedFile:
    """A file for editing. `text` has one mask character in place of each secret, so no edit can match part of one."""

    def __init__(self, data: bytes, secrets: Secrets) -> None:
        text = data.decode(errors="surrogateescape")
        found = secrets.found_in(text)
        if len(found) > len(_MASKS):
            raise Refused("The file holds too many secrets to be changed safely. Go on without it.")
        self._secrets = dict(zip(_MASKS, found, strict=False))
        self.text = self.mask(text)

    def mask(self, text: str) -> str:
        for code, secret in self._secrets.items():
            text = text.replace(secret, chr(code))
        return text

    def unmask(self, text: str) -> bytes:
        return text.translate(self._secrets).encode(errors="surrogateescape")

    def pattern(self, old: str) -> re.Pattern[str]:
        """Matches `old`, in which `[redacted]` stands for any secret or for itself."""
        return re.compile(f"(?:{_MARKER.pattern})".join(map(re.escape, self.mask(old).split(REDACTED))))


def carry_over(before: str, after: str) -> str:
    """`after`, with each `[redacted]` turned back into the mask that it stood for in `before`.

    Each secret is identified by the text before it on its line. If that is ambiguous, this raises `Refused`.
    """
    if REDACTED not in after:
        return after
    known = list(_labelled(before))
    if all(marker == REDACTED for _, marker in known):
        return after
    if len(known) == after.count(REDACTED) == 1:
        return after.replace(REDACTED, known[0][1])
    choices = defaultdict(set)
    for label, marker in known:
        choices[label].add(marker)
    restored = [choices[label] if marker == REDACTED else {marker} for label, marker in _labelled(after)]
    if any(len(markers) != 1 for markers in restored):
        raise Refused(
            f"{REDACTED} stands for secrets in this file, and it is not clear which one belongs where. Nothing was "
            f"changed. Use files_edit on a smaller piece, with at most one {REDACTED} in it."
        )
    rest = iter(restored)
    return _MARKER.sub(lambda _: min(next(rest)), after)


def _labelled(text: str) -> Iterator[tuple[str, str]]:
    """Each marker with its label: the text before it, back to the start of its line or to the previous marker."""
    start = 0
    for found in _MARKER.finditer(text):
        yield text[start : found.start()].rpartition("\n")[2].strip("\ufeff \t"), found[0]
        start = found.end()


class WriteFile(Arguments):
    may_be_empty = ("content",)

    path: str
    content: str


class EditFile(Arguments):
    may_be_empty = ("new",)

    path: str
    old: Annotated[str, about("The exact text to replace. It must occur once, unless all is true.")]
    new: str
    all: Annotated[bool, about("Replace every occurrence.")] = False


def _write(context: ToolContext, arguments: WriteFile) -> str:
    with parent_of(context, arguments.path, write=True, create=True) as (folder, inside):
        data = arguments.content.encode()
        if REDACTED in arguments.content:
            with suppress(FileNotFoundError):
                file = MaskedFile(_load(folder, inside), context.secrets)
                data = file.unmask(carry_over(file.text, arguments.content))
        _replace(folder, inside, data)
    return f"Wrote {len(arguments.content)} characters to {inside}.{_about_marker(data)}"


def _append(context: ToolContext, arguments: WriteFile) -> str:
    with (
        parent_of(context, arguments.path, write=True, create=True) as (folder, inside),
        open_file(folder, inside, "ab") as file,
    ):
        if os.fstat(file.fileno()).st_nlink > 1:
            raise Refused(f"{inside} has a hard link, which may be outside the working directory. Use files_edit.")
        file.write(arguments.content.encode())
        file.flush()
        os.fsync(file.fileno())
        os.fsync(folder)
    return f"Appended {len(arguments.content)} characters to {inside}.{_about_marker(arguments.content.encode())}"


def _about_marker(written: bytes) -> str:
    note = f" {REDACTED} was written as that word: a secret cannot be copied."
    return note if REDACTED.encode() in written else ""


def _load(folder: int, inside: Path) -> bytes:
    with open_file(folder, inside, "rb") as file:
        data = file.read(EDIT_BYTES + 1)
    _check_size(inside, len(data))
    return data


def _check_size(inside: Path, size: int) -> None:
    if size > EDIT_BYTES:
        raise Refused(f"{inside} is or would be over {EDIT_BYTES // limits.MIB} MiB, too large to edit.")


def _edit(context: ToolContext, arguments: EditFile) -> str:
    with parent_of(context, arguments.path, write=True) as (folder, inside):
        data = _load(folder, inside)
        file, old, new = MaskedFile(data, context.secrets), arguments.old, arguments.new
        if b"\r\n" in data and ("\n" not in old or not file.pattern(old).search(file.text)):
            # The model was shown plain newlines.
            old, new = (text.replace("\r\n", "\n").replace("\n", "\r\n") for text in (old, new))
        pattern = file.pattern(old)
        count = pattern.subn("", file.text)[1]
        _check_size(inside, len(data) + count * (len(new.encode()) - len(old.encode())))
        if count == 0:
            raise Refused(f"The old text is not in {inside}. Read the file and copy the text exactly.")
        if count > 1 and not arguments.all:
            raise Refused(f"The old text occurs {count} times in {inside}. Give more of it, or set all to true.")
        _replace(folder, inside, file.unmask(pattern.sub(lambda found: carry_over(found[0], new), file.text)))
    return f"Replaced {count} occurrence{'s' * (count > 1)} in {inside}."


def _replace(folder: int, inside: Path, data: bytes) -> None:
    """Replace the file atomically, and sync it before the step is committed as done."""
    mode = None
    # Opening it for writing honours a read-only file, which a rename would not.
    with suppress(FileNotFoundError), open_file(folder, inside, "r+b") as existing:
        mode = os.fstat(existing.fileno()).st_mode & 0o777
    draft = Path(f".tickwork-{os.urandom(8).hex()}")
    try:
        with open_file(folder, draft, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, inside.name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
    os.fsync(folder)


WRITE_TOOLS = (
    built_in("write", "files.write", "Create or replace a file.", WriteFile, threaded(_write), changes=True),
    built_in("write", "files.append", "Add text to a file's end.", WriteFile, threaded(_append), changes=True),
    built_in("write", "files.edit", "Replace text in a file.", EditFile, threaded(_edit), changes=True),
)
