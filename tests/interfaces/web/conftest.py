import html
import re
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import pytest

from tickwork.interfaces.http.exchange import HttpContext
from tickwork.interfaces.listener import listening
from tickwork.scheduler.daemon import Daemon
from tickwork.scheduler.settings import access


class Answer(NamedTuple):
    status: int
    headers: object
    html: str

    @property
    def text(self):
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.html)).split())

    def fields(self):
        """What a browser would send for the page's inputs and text area, as they stand."""
        inputs = re.findall(r'<input (?:type="hidden" )?name="(.*?)" value="(.*?)"', self.html, re.S)
        inputs += re.findall(r'name="(starts)" value="(\w+)" checked', self.html)
        inputs += re.findall(r'<select name="(\w+)"[^>]*>(?:(?!</select>).)*?value="([^"]*)" selected', self.html, re.S)
        inputs += re.findall(r'<textarea name="(\w+)"[^>]*>\n(.*?)</textarea>', self.html, re.S)
        return {name: re.sub("\r?\n", "\r\n", html.unescape(value)) for name, value in inputs}


class Visitor:
    """A browser with no script, which follows no redirect. Once it has signed in, its paths are under the root."""

    def __init__(self, url):
        self.url = url
        self.cookie = self.root = ""

    def request(self, method, path, body=None, headers={}):  # noqa: B006
        connection = HTTPConnection(urlsplit(self.url).netloc)
        try:
            whole = path if path.startswith(("/sign-in", "/static", "/api")) else self.root + path
            connection.request(method, whole, body, {"Cookie": self.cookie, **headers})
            answer = connection.getresponse()
            if cookie := answer.headers["Set-Cookie"]:
                self.cookie = cookie.partition(";")[0]
                self.root = re.search("Path=([^;]*)", cookie)[1]
            return Answer(answer.status, answer.headers, answer.read().decode())
        finally:
            connection.close()

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, headers={}, **fields):  # noqa: B006
        return self.request("POST", path, urlencode({"token": self.get("/new").fields()["token"], **fields}), headers)


@pytest.fixture
def visit():
    return Visitor


@pytest.fixture
def site(scheduler, model):
    """The pages' address. Nothing leads, so a task runs only when the test runs it."""
    with listening(HttpContext(Daemon(scheduler), "the-key"), "127.0.0.1", 0) as url:
        yield url


@pytest.fixture
def link(scheduler):
    def link(age_ms=0):
        state = scheduler.state
        return f"/sign-in?pass={access.links(state.directory).issue(state.clock() - age_ms)}"

    return link


@pytest.fixture
def visitor(site, link):
    visitor = Visitor(site)
    visitor.get(link())
    return visitor
