"""The poll of a watch. A child process makes the listing, so a huge folder or a hostile feed holds up no other turn."""

import asyncio
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from ...common import folders, limits
from ...common.disk import listings_directory
from ...common.errors import BadInput
from ...common.records import Options
from ..protocol import FileKey, Listing
from ..specs import FetchSettings
from ..tools import fetch
from ..tools.tool import Refused
from ..turn import children
from ..turn.attempt import Attempt, Failed, failed, last_words
from . import listing

_PARSE_S = 30
_PASSING = (408, 425, 429)


async def poll(attempt: Attempt) -> Listing:
    options, turn = attempt.turn.options, attempt.turn
    source = options.watch or ""
    cache = listings_directory(attempt.setup.state_dir) / turn.task_id
    request = listing.Request(source, options.workdir, options.once_per, str(cache), turn.digest)
    if not options.watches_files:
        request.feed = await _download(source, attempt.setup.fetch)
    ended = await children.run(
        children.module_argv(listing.__name__),
        cwd=Path("/"),
        env=attempt.secrets.environment(tool=False) | {"PYTHONUTF8": "1"},
        stdin=msgspec.msgpack.encode(request),
        limit=limits.FILE_BYTES,
        timeout_s=_PARSE_S if request.feed else None,
    )
    if ended.code:
        raise failed("tool", last_words(ended.stderr) or f"{source} took too long to read.", "tickwork")
    found = msgspec.json.decode(ended.stdout, type=Listing)
    if request.feed:
        found.entries = {key: attempt.secrets.redact(value) for key, value in found.entries.items()}
    return found


async def report_key(attempt: Attempt, path: Path) -> None:
    """Tell the leader which content an item starts on, since its file may have changed after the poll."""
    with suppress(OSError):
        if key := await children.in_thread(_key_of, path):
            attempt.surroundings.send(FileKey(attempt.go.run, key))


def _key_of(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return listing.content_key(file)


def look(options: Options, settings: FetchSettings) -> list[listing.Entry]:
    """What the source has now, for a dry run."""
    source = options.watch or ""
    if options.watches_files:
        paths = sorted(file.path for file in folders.files(source, options.workdir))
        return [listing.file_entry(path) for path in paths]
    try:
        return list(dict(listing.feed_entries(asyncio.run(_download(source, settings)))).values())
    except Failed as error:
        raise BadInput(str(error), "watch") from None


async def _download(url: str, settings: FetchSettings) -> listing.Feed:
    """The feed's own host may be private, since the owner named it. A host that it redirects to must be public."""
    try:
        page = await fetch.download(url, (*settings.allow_private, urlsplit(url).hostname or ""))
    except Refused as error:
        raise failed("transport", f"The feed {url} cannot be read. {error}", "tickwork") from None
    if page.status != 200:
        passing = page.status >= 500 or page.status in _PASSING
        raise failed("transport" if passing else "tool", f"The feed {url} answered HTTP {page.status}.", "tickwork")
    if page.cut:
        raise failed("tool", f"The feed {url} is larger than the limit of {fetch.BODY_BYTES:,} bytes.", "tickwork")
    return listing.Feed(page.url, page.charset, page.body)
