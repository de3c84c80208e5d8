"""Watches on real folders and a real web server."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.command import Command
from tickwork import BadInput
from tickwork.workers.agents import listing

RSS = """<?xml version="1.0"?><rss version="2.0"><channel><title>News</title>{}</channel></rss>"""
ATOM = """<feed xmlns="http://www.w3.org/2005/Atom"><entry><id>7</id><title type="html">Fish &amp;amp; chips</title>
<link href="/7"/><updated>2027-01-04T09:00:00+01:00</updated><content>Hot</content></entry></feed>"""
ENTRY = """<item><guid isPermaLink="false">7</guid><title>Fish &amp; chips</title><link>http://news.example/7</link>
<description>Hot</description><pubDate>Mon, 04 Jan 2027 08:00:00 GMT</pubDate></item>"""
FIELDS = "7", "Fish & chips", "http://news.example/7", "Hot", "2027-01-04T08:00:00Z"
JSON = json.dumps({"items": [dict(zip(("id", "title", "url", "content_text", "date_published"), FIELDS, strict=True))]})


def rss(*ids):
    return RSS.format("".join(f"<item><guid>{each}</guid><title>Story {each}</title></item>" for each in ids))


def entries(body, encoding="utf-8", charset=None):
    return dict(listing.feed_entries(listing.Feed("http://news.example/feed", charset, body.encode(encoding))))


@pytest.mark.parametrize("body", [RSS.format(ENTRY), RSS.format(ENTRY.replace("&amp;", "&")), ATOM, JSON])
def test_each_kind_of_feed_gives_the_same_fields(body):
    assert entries(body) == {"7": dict(zip(("id", "title", "link", "summary", "published"), FIELDS, strict=True))}


def test_entry_with_no_id_is_known_by_its_link_or_else_its_text():
    body = RSS.format("<item><link>http://a.example/</link></item><item><title>Café</title></item><item/>")
    assert list(entries(body, "latin-1", "iso-8859-1"))[:2] == ["http://a.example/", "Café "]


@pytest.mark.parametrize("body", ["", "<html>Sign in</html>", rss(1, 2)[:-40], JSON[:-9], "{}", __file__])
def test_what_is_not_a_whole_feed_is_refused_by_name(body):
    with pytest.raises(BadInput, match=r"news\.example/feed"):
        entries(body)


class Folder:
    """Polls in this process, on a clock that the test moves."""

    def __init__(self, path, monkeypatch):
        self.path, self.cache, self.since, self.read = path / "in", path / "cache", None, []
        self.path.mkdir()
        self.ahead, self.while_waiting = 60, lambda: None
        time, digest = listing.time, listing.hashlib.file_digest
        clock = SimpleNamespace(time=lambda: time.time() + self.ahead, monotonic=time.monotonic, sleep=self._sleep)
        monkeypatch.setattr(listing, "time", clock)
        monkeypatch.setattr(listing.hashlib, "file_digest", lambda f, how: self.read.append(f.name) or digest(f, how))

    def _sleep(self, seconds):
        if seconds:
            self.while_waiting()

    def poll(self, once_per=None):
        """Gives the name under each key that the leader is told of."""
        self.last = listing.changes(listing.Request(str(self.path), None, once_per, str(self.cache), self.since))
        self.since = self.last.digest
        return {key: json.loads(value)["name"] for key, value in self.last.entries.items()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    return Folder(tmp_path, monkeypatch)


def test_file_is_known_by_its_content_and_read_once(folder):
    for name in "ab":
        (folder.path / name).write_text("same")
    ((key, name),) = folder.poll().items()
    assert (name, folder.poll(), len(folder.read)) == ("a", {}, 2)
    (folder.path / "new").write_text("new")
    assert (list(folder.poll().values()), len(folder.read)) == (["new"], 3)
    (folder.path / "b").unlink()
    (folder.path / "a").rename(folder.path / "c")
    assert folder.poll() == {key: "c"}
    before = (folder.path / "c").stat()
    (folder.path / "c").write_text("SAME")
    os.utime(folder.path / "c", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert key not in (changed := folder.poll())
    assert (list(changed.values()), folder.last.gone) == (["c"], [key])


def test_file_counts_once_it_has_stood_unchanged(folder):
    def copy_more():
        with (folder.path / "copy").open("a") as file:
            file.write("more")
        os.utime(folder.path / "copy", (0, 0))

    for name in ("fresh", "moved"):
        (folder.path / name).write_text(name)
    os.utime(folder.path / "moved", (0, 0))
    copy_more()
    folder.ahead, folder.while_waiting = 1, copy_more
    assert list(folder.poll().values()) == ["moved"]
    folder.ahead = 11
    assert list(folder.poll().values()) == ["copy", "fresh"]


@pytest.mark.parametrize("mishap", ["uncommitted", "lost", "damaged"])
def test_leader_gets_the_whole_listing_unless_it_has_the_last(folder, mishap):
    (folder.path / "a").write_text("a")
    folder.poll()
    committed = folder.since
    (folder.path / "b").write_text("b")
    assert list(folder.poll().values()) == ["b"]
    if mishap == "uncommitted":
        folder.since = committed
    else:
        folder.cache.unlink() if mishap == "lost" else folder.cache.write_text("{")
    (folder.path / "c").write_text("c")
    assert (list(folder.poll().values()), folder.last.gone) == (["a", "b", "c"], None)


def test_once_per_gives_a_watch_other_keys(folder):
    (folder.path / "a").write_text("a")
    assert folder.poll("file {{item.name}}") == {"file a": "a"}


def test_file_that_cannot_be_read_is_named_and_stops_no_other(folder, monkeypatch):
    def refuse_a(path, *arguments):
        if path.name == "a":
            raise PermissionError(13, "Permission denied")
        return opened(path, *arguments)

    for name in "ab":
        (folder.path / name).write_text(name)
    opened = Path.open
    monkeypatch.setattr(Path, "open", lambda path, *given, **_: refuse_a(path, *given))
    assert list(folder.poll().values()) == ["b"]
    assert folder.last.problem.endswith("/a cannot be read: Permission denied.")


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status)
            self.send_header("Location", server.url)
            self.end_headers()
            self.wfile.write(server.body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.url = 200, f"http://127.0.0.1:{server.server_port}/feed"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cli(scheduler):
    return Command(scheduler.state.directory)


def test_feed_that_breaks_empties_and_comes_back_has_each_entry_done_once(cli, scheduler, site):
    site.body = rss(1, 2)
    create = "create", "--name", "news", "--agent", "remind", "--max-attempts", 1, "--watch", site.url, "{{item.title}}"
    preview = cli.task(*create, "--dry-run")
    assert (preview["count"], preview["firstMessage"], scheduler.list().items) == (2, "Story 1", [])
    cli.task(*create)
    assert json.loads(cli.task("run", "news")["result"]) == ["Story 1", "Story 2"]
    for site.status, site.body, cause in [
        (503, "", "answered HTTP 503"),
        (302, "", "redirects more than 5 times"),
        (200, rss(3)[:-20], "cut off or broken"),
        (200, rss("x" * 2**21), "larger than the limit"),
    ]:
        error = cli.task("run", "news", code=1)["lastError"]
        assert cause in error and site.url in error
    for site.body in (rss(), rss(3, 2, 1)):
        cli.task("run", "news")
    assert [each.result for each in scheduler.results("news")] == ["Story 1", "Story 2", "Story 3"]
