"""The web page's routes. Each form answers with a redirect, or with a page that says what was wrong."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from urllib.parse import parse_qsl

from aiohttp import web
from msgspec.structs import replace

from ...common.errors import StoreError, TickworkError
from ...scheduler import Scheduler
from ...scheduler.diagnostics import obstacles
from ...scheduler.diagnostics.checks import ServerChecks
from ..http.answers import Refusal, failure
from ..http.context import Context
from ..http.paging import send
from . import buttons, form_pages, forms, pages, responses, task_pages, wording
from .fields import Fields, in_form_words
from .rendering import render
from .repeats import Repeats
from .signing_in import Gate, from_this_origin, root_of
from .view import View

Handler = Callable[[web.Request, Fields], Awaitable[web.Response]]
Page = Callable[[Scheduler, Fields], View]

_ROOT = "/{root:p[0-9a-f]{24}}"
_PAGES: dict[str, Page] = {
    "/": pages.front_page,
    "/tasks": pages.tasks,
    "/group": pages.group,
    "/timeline": pages.timeline,
    "/spend": pages.spend,
    "/new": form_pages.blank_form,
    "/tasks/{id}": task_pages.task,
    "/tasks/{id}/edit": form_pages.blank_form,
    "/tasks/{id}/runs/{run}": task_pages.run,
}
_FRAGMENTS: dict[str, Page] = {"/preview": form_pages.preview, "/tasks/{id}/runs/{run}/output": task_pages.more_output}
_CSV_ROWS = 100


class Site:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._gate = Gate(context)
        self._servers = ServerChecks(context.server.state)
        self._repeats = Repeats()

    def routes(self) -> list[web.RouteDef]:
        gets: dict[str, Handler] = {
            "": partial(self._show, pages.front_page),
            **{path: partial(self._show, page) for path, page in _PAGES.items()},
            **{path: partial(self._fragment, page) for path, page in _FRAGMENTS.items()},
            "/group.csv": self._download,
        }
        posts: dict[str, Handler] = {
            **{path: partial(self._press, button) for path, button in buttons.BUTTONS.items()},
            "/new": self._save,
            "/tasks/{id}/edit": self._save,
            "/sign-out": self._sign_out,
        }
        return [
            *(web.get(_ROOT + path, partial(self._guard, handler)) for path, handler in gets.items()),
            *(web.post(_ROOT + path, partial(self._guard, handler)) for path, handler in posts.items()),
            *(web.get(path, self._without_root) for path in _PAGES),
            *(web.get(f"/static/{name}", partial(responses.static, name)) for name in responses.STATIC),
            # A HEAD from a link checker must not use up the link.
            web.get("/sign-in", self._sign_in, allow_head=False),
        ]

    async def refuse(
        self, request: web.Request, error: TickworkError | Refusal, typed: Fields | None = None
    ) -> web.Response:
        """An error as a page. It shows again what was `typed`."""
        status = failure(error).status
        lost = status in (404, 405) and request.match_info.http_exception
        message = "There is no page at this address." if lost else in_form_words(str(error))
        if not self._gate.signed_in(request):
            return await self._signed_out(status, cause=message, lost_at="/" if lost else None)
        task_id = None if status == 404 else request.match_info.get("id")
        view = View("error", {"message": message, "task_id": task_id, "typed": typed or {}}, refresh_ms=None)
        return await self._context.call(self._render, request, view, status)

    @property
    def _scheduler(self) -> Scheduler:
        with_key = self._context.scheduler
        return Scheduler.on(with_key.state, replace(with_key.caller, signed_in=True))

    async def _guard(self, handler: Handler, request: web.Request) -> web.Response:
        posted = request.method == "POST"
        sent = dict(parse_qsl((await request.read()).decode(errors="replace"), keep_blank_values=True))
        typed = sent if posted and from_this_origin(request) else {}
        if not self._gate.signed_in(request):
            return await self._signed_out(typed=typed, lost_at=None if posted else "/")
        # Only the path names a task.
        given = {
            name: text for name, text in (sent if posted else request.query).items() if name not in ("id", "token")
        }
        try:
            if posted:
                self._gate.require_own_form(request, sent.get("token", ""))
            return await handler(request, given | request.match_info)
        except TickworkError as error:
            return await self.refuse(request, error, typed)

    async def _show(self, page: Page, request: web.Request, given: Fields, status: int = 200) -> web.Response:
        return await self._context.call(lambda: self._render(request, page(self._scheduler, given), status))

    async def _fragment(self, page: Page, request: web.Request, given: Fields) -> web.Response:
        def fill() -> str:
            view = page(self._scheduler, given)
            return render(view.template, now=self._scheduler.state.clock(), root=root_of(request), **view.context)

        return responses.html(await self._context.call(fill), 200)

    async def _download(self, _request: web.Request, given: Fields) -> web.Response:
        lines = await self._context.call(self._scheduler.results_csv, name := given.get("group", ""))
        pieces = iter(lambda: "".join(islice(lines, _CSV_ROWS)).encode(), b"")
        return responses.csv_download(name, send(self._context, pieces))

    async def _save(self, request: web.Request, given: Fields) -> web.Response:
        if "preview" in given:
            return await self._show(form_pages.form, request, given)
        try:
            task = await self._context.call(forms.save, self._scheduler, given)
        except TickworkError as error:
            return await self._show(partial(form_pages.form, error=error), request, given, failure(error).status)
        return responses.redirect(f"{root_of(request)}/tasks/{task.id}")

    async def _press(self, button: buttons.Button, request: web.Request, given: Fields) -> web.Response:
        act = partial(self._context.call, buttons.press, button, self._scheduler, given)
        return responses.redirect(root_of(request) + await self._repeats.once((request.path, given), act))

    async def _sign_in(self, request: web.Request) -> web.Response:
        response = responses.redirect("/")
        if root := await self._context.call(self._gate.sign_in, request, response):
            response.headers["Location"] = f"{root}/"
            return response
        return await self._signed_out(cause="This link has been used, or has lapsed.", lost_at="/")

    async def _sign_out(self, request: web.Request, _given: Fields) -> web.Response:
        response = responses.redirect("/")
        await self._context.call(self._gate.sign_out, request, response)
        return response

    async def _without_root(self, request: web.Request) -> web.Response:
        return await self._signed_out(lost_at=request.path)

    async def _signed_out(
        self, status: int = 401, *, cause: str | None = None, typed: Fields | None = None, lost_at: str | None
    ) -> web.Response:
        """A browser that knows the root goes on to the page `lost_at`."""
        text = await self._context.call(render, "signed_out", cause=cause, typed=typed, lost_at=lost_at)
        return responses.html(text, status)

    def _render(self, request: web.Request, view: View, status: int) -> web.Response:
        server, root = self._context.server, root_of(request)
        in_the_way = [obstacles.Obstacle(trouble)] if (trouble := server.trouble()) else []
        # The page that reports a broken store must not need the store.
        with suppress(StoreError):
            in_the_way += obstacles.find(server.state, self._servers.latest())
        frame = {
            "now": server.state.clock(),
            "zone": wording.zone(server.state.clock()),
            "root": root,
            "path": request.path.removeprefix(root) or "/",
            "form_token": self._gate.form_token(request),
            "obstacles": dict.fromkeys(in_the_way),
            "refresh_ms": view.refresh_ms,
            "kind_of": server.state.settings.kind_of,
        }
        return responses.html(render(view.template, **frame, **view.context), status)
