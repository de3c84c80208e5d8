"""Who may see the pages, and which requests may change something.

A browser sends a host's cookies to every port of that host. So the pages live under a secret path, the root, and the
cookie is sent only there. A server on another port does not know the root, and gets nothing.
"""

import hmac
import os
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from aiohttp import web

from ...common.errors import Forbidden
from ...scheduler.settings import access
from ...scheduler.webhooks import same
from ..http.exchange import HttpContext

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


def _user_of(request: web.Request) -> int | None:
    """The uid of the connecting process, or None if it is remote. A relay run by root, as under WSL, counts as us."""
    if not (transport := request.transport):
        return None
    (host, theirs, *_), (_, ours, *_) = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
    owners = set()
    for table in _TABLES:
        with suppress(FileNotFoundError):
            for _, local, remote, _, _, _, _, uid, *_ in map(str.split, table.read_text().splitlines()[1:]):
                if local.endswith(f":{theirs:04X}") and remote.endswith(f":{ours:04X}"):
                    owners.add(int(uid))
    if not owners and not ip_address(host).is_loopback:
        return None
    users = owners - {0} or {os.getuid()}
    return None if len(users) > 1 else users.pop()


class SignIn:
    def __init__(self, context: HttpContext) -> None:
        self._directory, self._now = context.scheduler.directory, context.scheduler.now
        self._key = context.key
        self._visits = access.visits(self._directory, context.key)

    def signed_in(self, request: web.Request) -> bool:
        path = access.page_path(self._directory)
        at_root = path is not None and same(root_of(request), f"/{path}")
        return at_root and self._visits.valid(_secret(request), self._now())

    def sign_in(self, request: web.Request, response: web.Response) -> str | None:
        """Exchange the link's one-time pass for a cookie, and return the root. None if the pass is not valid."""
        now, given = self._now(), request.query.get("pass", "")
        links = (access.links(self._directory, user) for user in (None, _user_of(request)))
        if not any(each.spend(given, now) for each in links):
            return None
        secret = self._visits.issue(now)
        root = f"/{access.make_page_path(self._directory)}"
        response.set_cookie(
            _cookie(root),
            secret,
            path=root,
            max_age=access.VISIT_MS // 1000,
            httponly=True,
            # Strict would withhold the cookie after a link from another site, and no GET changes a task.
            samesite="Lax",
            secure=request.secure or request.headers.get("X-Forwarded-Proto") == "https",
        )
        return root

    def sign_out(self, request: web.Request, response: web.Response) -> None:
        self._visits.spend(_secret(request), self._now())
        response.del_cookie(_cookie(root := root_of(request)), path=root)

    def form_token(self, request: web.Request) -> str:
        """The CSRF token. It outlasts a sign-in, so that a form which was open when one lapsed can still be sent."""
        return hmac.new(self._key.encode(errors="replace"), f"form {root_of(request)}".encode(), "sha256").hexdigest()

    def require_own_form(self, request: web.Request, token: str) -> None:
        """SameSite is not enough: a page on another port of this host is the same site."""
        if not (from_this_origin(request) and same(token, self.form_token(request))):
            raise Forbidden("Nothing was changed: the form came from another site, or is too old. Reload the page.")


def from_this_origin(request: web.Request) -> bool:
    return request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"


def root_of(request: web.Request) -> str:
    return "/".join(request.path.split("/")[:2])


def _secret(request: web.Request) -> str:
    return request.cookies.get(_cookie(root_of(request)), "")


def _cookie(root: str) -> str:
    """The cookie's name. It is secret, or a server on another port could shadow it with a cookie of that name."""
    return f"tickwork_{root[-8:]}"
