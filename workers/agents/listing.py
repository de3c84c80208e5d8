"""The process that lists what a watch's source has now, and tells how that differs from the leader's last listing.

A cache avoids reading a file twice, and resending entries that the leader has. Losing the cache costs only time.
"""

import gc
import hashlib
import io
import os
import re
import resource
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from html import unescape
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import msgspec
from msgspec import Struct

from ...common import disk, folders
from ...common.errors import BadInput
from ...common.records import FEED_FIELDS
from ...common.stamps import new_id
from ...common.templates import Template, as_key, as_text, look_up
from ...common.text import clean
from ..protocol import Listing

Entry = dict[str, str]
Version = tuple[int, int, float, float]
"""A file's inode, size, mtime and ctime. A program can set the mtime, but not the ctime."""

SETTLED_S = 10
"""A file counts once it has stood unchanged for this long."""
_READING_S = 240
"""The files that a poll has no time to read are left for the next."""
_WRITTEN_AT, _CHANGED_AT = 2, 3
_KEY_CHARS = 32
_FEED_BYTES = 2**30
_WHOLE_XML = re.compile(rb"</(\w+:)?(rss|feed|RDF)\s*>")


class Feed(Struct):
    url: str
    charset: str | None
    body: bytes


class Request(Struct):
    """`since` is the digest of the listing that the leader took in last."""

    source: str
    workdir: str | None
    once_per: str | None
    cache: str
    since: str | None
    feed: Feed | None = None


class _Cache(Struct):
    """`listed` has a checksum of each key's entry, and `contents` the key of each version of a file."""

    digest: str = ""
    listed: dict[str, int] = {}
    contents: list[tuple[Version, str]] = []


def changes(request: Request) -> Listing:
    folder = None if request.feed else clean(str(folders.split(request.source, request.workdir)[0]))
    versions = {} if request.feed else _versions(request.source, request.workdir)
    # Most polls find each file as it was, and need not even read the cache.
    if versions and _signature(request, versions) == request.since:
        return Listing(len(versions), {}, [], request.since, folder=folder)
    cache = _Cache()
    with suppress(OSError, msgspec.DecodeError):
        cache = msgspec.json.decode(Path(request.cache).read_bytes(), type=_Cache)
    files = _Files(dict(cache.contents))
    found = feed_entries(request.feed) if request.feed else files.entries(versions)
    template, encode = request.once_per and Template(request.once_per, "item"), msgspec.json.Encoder().encode
    entries: dict[str, bytes] = {}
    for key, entry in found:
        if template and any(parts := [as_text(look_up(entry, name.split(".")[1:])) for name in template.names]):
            key = as_key(template.fill(parts)[0])
        if key not in entries:
            entries[key] = encode(entry)
    listed = {key: zlib.crc32(entry) for key, entry in entries.items()}
    if not listed:
        return Listing(0, {}, [], request.since, files.problem, folder)
    digest, known = cache.digest if listed == cache.listed else new_id("l"), cache.listed
    if versions and len(files.contents) == len(versions):
        digest = _signature(request, versions)
    if (digest, files.contents) != (cache.digest, cache.contents):
        Path(request.cache).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.replace(Path(request.cache), encode(_Cache(digest, listed, files.contents)).decode())
    gone = [key for key in known if key not in listed]
    if is_whole := cache.digest != request.since:
        known = {}
    differing = {key: entries[key].decode() for key, checksum in listed.items() if known.get(key) != checksum}
    return Listing(len(listed), differing, None if is_whole else gone, digest, files.problem, folder)


def file_entry(path: str) -> Entry:
    return {"path": (path := clean(path)), "name": path.rpartition("/")[2]}


def content_key(file: io.BufferedReader) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:_KEY_CHARS]


def _versions(source: str, workdir: str | None) -> dict[str, Version]:
    """The version of each file, by path."""
    versions = {}
    for file in folders.files(source, workdir):
        try:
            versions[file.path] = _version(os.stat(file.path))  # noqa: PTH116 (a Path would double the time)
        except FileNotFoundError:
            continue
    return versions


def _signature(request: Request, versions: dict[str, Version]) -> str:
    paths = os.fsencode("\0".join([request.once_per or "", *versions]))
    return hashlib.sha256(msgspec.msgpack.encode([paths, *versions.values()])).hexdigest()


def _version(stat: os.stat_result) -> Version:
    return stat.st_ino, stat.st_size, stat.st_mtime, stat.st_ctime


class _Files:
    """Identifies files by their content, and reads only the versions that are not `known`."""

    def __init__(self, known: dict[Version, str]) -> None:
        self._known = known
        self._began = time.monotonic()
        self.contents: list[tuple[Version, str]] = []
        self.problem: str | None = None

    def entries(self, versions: dict[str, Version]) -> Iterator[tuple[str, Entry]]:
        unread = []
        for path in sorted(versions):
            if key := self._known.get(version := versions[path]):
                self.contents.append((version, key))
                yield key, file_entry(path)
            elif not 0 <= time.time() - version[_WRITTEN_AT] < SETTLED_S:
                unread.append(path)
        # A file that was moved here has an old mtime, but so may one that is still being copied. Only waiting tells.
        newest = max((versions[path][_CHANGED_AT] for path in unread), default=0)
        time.sleep(min(max(newest + SETTLED_S - time.time(), 0), SETTLED_S))
        for path in unread:
            if time.monotonic() - self._began < _READING_S and (key := self._read(path, versions[path])):
                self.contents.append((versions[path], key))
                yield key, file_entry(path)

    def _read(self, path: str, version: Version) -> str | None:
        """None if the file has changed or gone meanwhile."""
        try:
            with Path(path).open("rb") as file:
                key = content_key(file)
                return key if _version(os.fstat(file.fileno())) == version else None
        except FileNotFoundError:
            return None
        except OSError as error:
            self.problem = clean(f"The file {path} cannot be read: {error.strerror}.")
            return None


def feed_entries(feed: Feed) -> Iterator[tuple[str, Entry]]:
    is_json = feed.body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    for fields in _json_feed(feed) if is_json else _xml_feed(feed):
        entry = {name: clean(as_text(value)).strip() for name, value in zip(FEED_FIELDS, fields, strict=True)}
        entry["id"] = entry["id"] or entry["link"]
        yield as_key(entry["id"] or f"{entry['title']} {entry['summary']}"), entry


def _json_feed(feed: Feed) -> Iterator[tuple[object, ...]]:
    try:
        document = msgspec.json.decode(feed.body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
        entries = msgspec.convert(document.get("items"), list[dict[str, Any]])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadInput(f"{feed.url} is JSON, but no JSON feed with a list of items: {error}.") from None
    for entry in entries:
        get = entry.get
        summary = get("summary") or get("content_text") or get("content_html")
        published = get("date_published") or get("date_modified")
        yield get("id"), get("title"), get("url") or get("external_url"), summary, published


def _xml_feed(feed: Feed) -> Iterator[tuple[object, ...]]:
    import feedparser

    charset = f"; charset={feed.charset}" if feed.charset else ""
    # Given bytes, feedparser would open the file that they name. Given the address, it would put that before each id.
    parsed = feedparser.parse(io.BytesIO(feed.body), response_headers={"content-type": f"application/xml{charset}"})
    if not parsed.get("version"):
        raise BadInput(f"{feed.url} is not an RSS, Atom or JSON feed.")
    # Many feeds have a stray & or a wrong charset. One that is cut off would give half of an entry.
    if parsed.bozo and not _WHOLE_XML.search(feed.body.replace(b"\0", b"")):
        raise BadInput(f"The feed {feed.url} is cut off or broken: {parsed.bozo_exception}.")
    for entry in parsed.entries:
        title = entry.get("title", "")
        if "html" in entry.get("title_detail", {}).get("type", ""):
            title = unescape(title)
        link = entry.get("link") or next((each.get("href") for each in entry.get("enclosures", ())), None)
        with suppress(ValueError):
            link = link and urljoin(feed.url, link)
        when = entry.get("published_parsed") or dict.get(entry, "updated_parsed")
        yield entry.get("id"), title, link, entry.get("summary"), when and time.strftime("%Y-%m-%dT%H:%M:%SZ", when)


def main() -> None:
    gc.disable()
    request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Request)
    if request.feed:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (_FEED_BYTES, _FEED_BYTES))
    try:
        sys.stdout.buffer.write(msgspec.json.encode(changes(request)))
    except (BadInput, OSError, MemoryError) as error:
        sys.exit(str(error) if isinstance(error, BadInput) else f"{request.source} cannot be listed: {error!r}")
