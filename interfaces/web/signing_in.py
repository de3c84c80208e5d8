"""Who may see the pages, and which requests may change something.

A browser sends a host's cookies to every port of that host. So the pages live under a secret path, the root, and the
cookie is sent only there. A server on another port does not know the root, and gets nothing.
"""

import hmac

from aiohttp import web

from ...common.errors import Forbidden
from ...scheduler.settings import access
from ...scheduler.webhooks import same
from ..http.context import Context
from .local_users import user_of


class Gate:
    def __init__(self, context: Context) -> None:
        self._state = context.scheduler.state
        self._key = context.key
        self._visits = access.visits(self._state.directory, context.key)

    def signed_in(self, request: web.Request) -> bool:
        path = access.page_path(self._state.directory)
        at_root = path is not None and same(root_of(request), f"/{path}")
        return at_root and self._visits.valid(_secret(request), self._state.clock())

    def sign_in(self, request: web.Request, response: web.Response) -> str | None:
        """Trade the link's pass for a cookie, and give the root."""
        now, given = self._state.clock(), request.query.get("pass", "")
        links = (access.links(self._state.directory, user) for user in (None, user_of(request)))
        if not any(each.spend(given, now) for each in links):
            return None
        secret = self._visits.issue(now)
        root = f"/{access.make_page_path(self._state.directory)}"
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
        self._visits.spend(_secret(request), self._state.clock())
        response.del_cookie(_cookie(root := root_of(request)), path=root)

    def form_token(self, request: web.Request) -> str:
        """It outlasts a sign-in, so that a form which was open when one lapsed can still be sent."""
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
    """Another port could set a cookie with a name that it knows, which would hide ours."""
    return f"tickwork_{root[-8:]}"
