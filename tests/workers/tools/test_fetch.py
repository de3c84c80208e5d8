import gzip
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tickwork.workers.specs import FetchSettings
from tickwork.workers.tools import fetch
from tickwork.workers.tools.fetch import may_connect

PUBLIC = "93.184.215.14"
NAMES = {"site.test": ["127.0.0.1"], "other.test": ["127.0.0.1"], "mixed.test": ["10.0.0.1", PUBLIC]}
HTML = "<title>Café</title><script>x<y</script><p>One\n <b>two</b> &amp; <a href=/next>more</a><pre>  kept</pre>"
PAGES = {
    "/page": ({"Content-Type": "text/html; charset=latin-1"}, HTML.encode("latin-1")),
    "/image": ({"Content-Type": "image/png"}, b"\x89PNG"),
    "/bomb": ({"Content-Type": "text/plain", "Content-Encoding": "gzip"}, gzip.compress(b"a" * 2**20) * 64),
    "/loop": ({"Location": "/loop"}, b""),
}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path == "/hang":
            self.rfile.read(1)
            return
        headers, body = PAGES.get(self.path) or ({"Location": unquote(self.path.removeprefix("/to/"))}, b"")
        self.send_response(302 if "Location" in headers else 200)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def site(bench, monkeypatch):
    """A loopback server, with a fake resolver and with sockets that can connect to nothing else."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Site)
    server.paths, server.tried, server.url = [], [], f"http://site.test:{server.server_port}"
    connect = socket.socket.connect

    def resolve(host, port, *_, **__):
        try:
            found = NAMES.get(host) or [socket.inet_ntoa(socket.inet_aton(host))]
        except OSError:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in found]

    def connect_only_to_the_server(self, address):
        if address != server.server_address:
            server.tried.append(address[0])
            raise ConnectionRefusedError
        connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", connect_only_to_the_server)
    bench.setup.fetch = FetchSettings(allow_private=("Site.test",))
    threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "address",
    [
        "0.0.0.0",
        "10.1.2.3",
        "100.64.0.1",
        "127.0.0.2",
        "169.254.1.1",
        "172.16.0.1",
        "192.0.0.100",
        "192.168.1.1",
        "198.18.0.1",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "::10.0.0.1",
        "::ffff:10.0.0.1",
        "::ffff:0:10.0.0.1",
        "64:ff9b::a00:1",
        "64:ff9b:1::1",
        "2002:a00:1::",
        "2001::1",
        "fc00::1",
        "fe80::1%lo",
        "fec0::1",
        "ff0e::1",
        "2130706433",
        "0x7f.1",
    ],
)
def test_address_that_is_not_global_is_refused(address):
    assert not may_connect("host", address, ())


@pytest.mark.parametrize("address", [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2606:2800::1"])
def test_global_address_is_allowed(address):
    assert may_connect("host", address, ())


@pytest.mark.parametrize(
    ("entry", "opens"),
    [("10.0.0.5", True), ("10.0.0.1/24", True), ("NAS.lan", True), ("10.0.1.0/24", False), ("lan", False)],
)
def test_settings_list_a_name_an_address_or_a_network(entry, opens):
    assert may_connect("nas.lan.", "10.0.0.5", (entry,)) is opens


@pytest.mark.parametrize(
    "host",
    ["other.test", "127.0.0.1", "[::ffff:127.0.0.1]", "0x7f.1", "2130706433", "0177.0.0.1", "site.test@other.test"],
)
def test_private_host_gets_nothing_directly_or_by_a_redirect(bench, site, host):
    url = f"http://{host}:{site.server_port}/page"
    assert bench("fetch", url=url).startswith("Error")
    assert bench("fetch", url=f"{site.url}/to/{url.replace('/', '%2F')}").startswith("Error")
    assert len(site.paths) == 1
    assert site.tried == []


def test_loopback_is_closed_by_default_and_the_answer_names_the_setting(bench, site):
    bench.setup.fetch = FetchSettings()
    assert "fetch.allowPrivate" in bench("fetch", url=f"{site.url}/page")
    assert site.paths == []


def test_only_the_public_addresses_of_a_name_are_tried(bench, site):
    assert "could not be fetched" in bench("fetch", url="http://mixed.test/")
    assert set(site.tried) == {PUBLIC}


def test_page_comes_back_as_text_after_a_redirect(bench, site):
    assert bench("fetch", url=f"{site.url}/to/%2Fpage").split("\n") == [
        f"HTTP 200, text/html, from {site.url}/page",
        "Café",
        f"One two & more ({site.url}/next)",
        "  kept",
    ]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/loop", "more than 5 times"), ("/image", "binary"), ("/to/file:%2F%2F%2Fnothing", "not a web address")],
)
def test_what_cannot_be_fetched_is_explained(bench, site, path, cause):
    assert cause in bench("fetch", url=site.url + path)


def test_body_is_bounded_after_decompression(bench, site):
    assert bench("fetch", url=f"{site.url}/bomb").endswith(".]")
    answer = bench("fetch", url=f"{site.url}/bomb", offset=fetch.BODY_BYTES - 3)
    assert answer.split("\n")[1:] == ["aaa", "[Only the first 2 MiB were fetched.]"]


def test_silent_server_is_given_up(bench, site, monkeypatch):
    monkeypatch.setattr(fetch, "TOTAL_S", 0.05)
    assert "did not finish" in bench("fetch", url=f"{site.url}/hang")
