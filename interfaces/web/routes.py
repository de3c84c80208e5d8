"""The web page's routes. Each form answers with a redirect, or with a page that says what was wrong."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from importlib.resources import files
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from aiohttp import web

from ...common.errors import BadInput, Conflict, TickworkError
from ...common.records import Task
from ...scheduler import Scheduler
from ...scheduler.diagnostics import dashboard, inbox
from ...scheduler.schedules.times import local_time
from ...scheduler.service import key_of
from ..http.exchange import HttpContext, HttpError, failure, send
from . import form, pages
from .form import in_form_words, typed
from .rendering import Fields, View, render
from .sign_in import SignIn, from_this_origin, root_of

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    # The URL contains the secret root, which must not reach other sites.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATIC = {
    **dict.fromkeys(("page.css", "parts.css", "runs.css"), "text/css"),
    **dict.fromkeys(("page.js", "live.js", "patch.js", "cards.js"), "text/javascript"),
    "icon.svg": "image/svg+xml",
}
DOUBLE_CLICK_S = 0.7
Button = Callable[[Scheduler, Fields], str]
"""Performs a button's action, and returns the path of the page to show next."""
Handler = Callable[[web.Request, Fields], Awaitable[web.Response]]
Page = Callable[[Scheduler, Fields], View]
_ROOT = "/{root:p[0-9a-f]{24}}"
_PAGES: dict[str, Page] = {
    "/": pages.front_page,
    "/tasks": pages.list_page,
    "/group": pages.group_page,
    "/timeline": pages.timeline_page,
    "/spend": pages.spend_page,
    "/new": form.blank_form,
    "/tasks/{id}": pages.task_page,
    "/tasks/{id}/edit": form.blank_form,
    "/tasks/{id}/branch": pages.branch_page,
    "/tasks/{id}/runs/{run}": pages.run_page,
}
_FRAGMENTS: dict[str, Page] = {"/preview": form.preview, "/tasks/{id}/runs/{run}/output": pages.more_output}
_CSV_ROWS = 100


def _html(text: str, status: int) -> web.Response:
    body = text.encode(errors="replace")
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8", headers=_HEADERS)


def _redirect(path: str) -> web.Response:
    return web.Response(status=303, headers=_HEADERS | {"Location": path})


async def _static(name: str, _request: web.Request) -> web.Response:
    text = files(__package__).joinpath("static", name).read_text(encoding="utf-8")
    return web.Response(text=text, content_type=_STATIC[name], headers=_HEADERS | {"Cache-Control": "max-age=60"})


class RepeatedPresses:
    """Makes buttons idempotent: a form that is resent, by a double click or after a lost response, acts only once.

    An identical form is a repeat if it has the same `nonce`, or if it comes at once: without JavaScript, a double
    click's second half may land on the next page, which has a new nonce. Only the latest press is remembered.
    """

    def __init__(self) -> None:
        self._form: object = None
        self._nonce: str | None = None
        self._acting: asyncio.Task[str] | None = None
        self._ended_at = math.inf

    async def once(self, path: str, given: Fields, act: Callable[[], Coroutine[Any, Any, str]]) -> str:
        form, nonce = (path, {**given, "nonce": None}), given.get("nonce")
        is_same = (nonce and nonce == self._nonce) or time.monotonic() < self._ended_at + DOUBLE_CLICK_S
        if not (self._acting and form == self._form and is_same):
            self._form, self._nonce, self._ended_at = form, nonce, math.inf
            self._acting = asyncio.create_task(act())
            self._acting.add_done_callback(self._end)
        # A browser aborts the first request when it sends the second, which must not cancel the action.
        return await asyncio.shield(self._acting)

    def _end(self, acting: asyncio.Task[str]) -> None:
        refused = acting.cancelled() or acting.exception()
        if acting is self._acting:
            self._acting, self._ended_at = None if refused else acting, time.monotonic()


def _on_task(action: Callable[[Scheduler, str], object], scheduler: Scheduler, given: Fields) -> str:
    action(scheduler, given["id"])
    return f"/tasks/{given['id']}"


def _on_group(action: Callable[[Scheduler, str], object], scheduler: Scheduler, given: Fields) -> str:
    action(scheduler, name := given.get("group", ""))
    return f"/group?{urlencode({'group': name})}"


def _reply(scheduler: Scheduler, given: Fields) -> str:
    if not (text := typed(given.get("userMessage", ""))).strip():
        raise BadInput("The reply is empty. Write what the agent should do next.")
    key = key_of(given["id"], text, given.get("nonce"))
    return f"/tasks/{scheduler.reply(given['id'], text, key=key, branch=given.get('branch')).id}"


def _reviewed_branch(given: Fields) -> dict[str, str]:
    """The branch and commit that the page showed. A missing commit is "", which matches no tip and is refused."""
    return {name: given.get(name, "") for name in ("branch", "commit")}


def _land(scheduler: Scheduler, given: Fields) -> str:
    return f"/tasks/{scheduler.start(scheduler.start_landing(given['id'], **_reviewed_branch(given)).id).id}"


def _discard(scheduler: Scheduler, given: Fields) -> str:
    scheduler.discard(given["id"], given.get("reason"), **_reviewed_branch(given))
    return f"/tasks/{given['id']}"


def _decide(scheduler: Scheduler, given: Fields, *, approve: bool) -> str:
    ref, reason = given["approval"], given.get("reason", "").strip() or None
    decided = scheduler.approve(ref) if approve else scheduler.deny(ref, reason)
    # Avoid the inbox, where a double click's second half would hit the next approval's button.
    return f"/tasks/{decided.task_id}"


def _run_now(scheduler: Scheduler, ref: str) -> None:
    if cause := dashboard.why_not_now(scheduler, task := scheduler.get(ref)):
        raise Conflict(f"It cannot run now. {cause}")
    if task.status in ("failed", "blocked"):
        scheduler.resume(ref)
    scheduler.start(ref)


def _resume(scheduler: Scheduler, ref: str) -> None:
    _require_revived(scheduler.resume(ref))


def _resume_group(scheduler: Scheduler, name: str) -> None:
    before = scheduler.group(name).counts
    scheduler.resume_group(name)
    if scheduler.group(name).counts == before:
        for task in scheduler.list(group=name, status=["blocked"], limit=1).items:
            _require_revived(scheduler.get(task.id))


def _require_revived(task: Task) -> None:
    if task.status == "blocked" and task.waiting:
        raise Conflict(f"What it comes after has failed, so it stays blocked. {task.waiting}")


def _run_copy(scheduler: Scheduler, given: Fields) -> str:
    return f"/tasks/{scheduler.start(scheduler.copy(given['id']).id).id}"


def _press_button(button: Button, scheduler: Scheduler, given: Fields) -> str:
    """Perform the action. If the button was on an inbox entry, also mark that entry as seen."""
    place = button(scheduler, given)
    if given.get("mark"):
        inbox.mark_seen(scheduler, given["mark"])
    return place


_BUTTONS: dict[str, Button] = {
    "/seen": lambda _scheduler, _given: "/",
    "/approvals/{approval}/approve": partial(_decide, approve=True),
    "/approvals/{approval}/deny": partial(_decide, approve=False),
    "/tasks/{id}/reply": _reply,
    "/tasks/{id}/land": _land,
    "/tasks/{id}/discard": _discard,
    "/tasks/{id}/run": partial(_on_task, _run_now),
    "/tasks/{id}/again": _run_copy,
    "/tasks/{id}/pause": partial(_on_task, Scheduler.pause),
    "/tasks/{id}/resume": partial(_on_task, _resume),
    "/tasks/{id}/cancel": partial(_on_task, Scheduler.cancel),
    "/group/pause": partial(_on_group, Scheduler.pause_group),
    "/group/resume": partial(_on_group, _resume_group),
    "/group/cancel": partial(_on_group, Scheduler.cancel_group),
}


class WebSite:
    def __init__(self, context: HttpContext) -> None:
        self._context = context
        self._sign_ins = SignIn(context)
        self._repeats = RepeatedPresses()
        # The scheduler's warnings about the task that was saved last, keyed by the URL that shows them.
        self._notes: dict[str, list[str]] = {}

    def routes(self) -> list[web.RouteDef]:
        gets: dict[str, Handler] = {
            "": partial(self._show, pages.front_page),
            **{path: partial(self._show, page) for path, page in _PAGES.items()},
            **{path: partial(self._fragment, page) for path, page in _FRAGMENTS.items()},
            "/notices": partial(self._show, pages.notices),
            "/group.csv": self._download,
        }
        posts: dict[str, Handler] = {
            **{path: partial(self._press, button) for path, button in _BUTTONS.items()},
            "/new": self._save,
            "/tasks/{id}/edit": self._save,
            "/sign-out": self._sign_out,
        }
        return [
            *(web.get(_ROOT + path, partial(self._guard, handler)) for path, handler in gets.items()),
            *(web.post(_ROOT + path, partial(self._guard, handler)) for path, handler in posts.items()),
            *(web.get(path, self._without_root) for path in _PAGES),
            *(web.get(f"/static/{name}", partial(_static, name)) for name in _STATIC),
            # A HEAD from a link checker must not use up the link.
            web.get("/sign-in", self._sign_in, allow_head=False),
        ]

    async def refuse(
        self, request: web.Request, error: TickworkError | HttpError, typed: Fields | None = None
    ) -> web.Response:
        """Show an error as a page, with what the user `typed` so that it is not lost."""
        status = failure(error).status
        lost = status in (404, 405) and request.match_info.http_exception
        message = "There is no page at this address." if lost else in_form_words(str(error))
        if not self._sign_ins.signed_in(request):
            return await self._signed_out(status, cause=message, lost_at="/" if lost else None)
        task_id = None if status == 404 else request.match_info.get("id")
        view = View("error", {"message": message, "task_id": task_id, "typed": typed or {}}, refresh_ms=None)
        return await self._context.call(self._render, request, view, status)

    @property
    def _scheduler(self) -> Scheduler:
        return self._context.daemon.scheduler.acting_for("page")

    async def _guard(self, handler: Handler, request: web.Request) -> web.Response:
        posted = request.method == "POST"
        sent = dict(parse_qsl((await request.read()).decode(errors="replace"), keep_blank_values=True))
        typed = sent if posted and from_this_origin(request) else {}
        if not self._sign_ins.signed_in(request):
            return await self._signed_out(typed=typed, lost_at=None if posted else "/")
        # Take the task's id only from the path, never from a field.
        fields = sent if posted else request.query
        given = {name: text for name, text in fields.items() if name not in ("id", "token")}
        try:
            if posted:
                self._sign_ins.require_own_form(request, sent.get("token", ""))
            return await handler(request, given | request.match_info)
        except TickworkError as error:
            return await self.refuse(request, error, typed)

    async def _show(self, page: Page, request: web.Request, given: Fields, status: int = 200) -> web.Response:
        return await self._context.call(lambda: self._render(request, page(self._scheduler, given), status))

    async def _fragment(self, page: Page, request: web.Request, given: Fields) -> web.Response:
        def fill() -> str:
            view = page(self._scheduler, given)
            return render(view.template, now=self._scheduler.now(), root=root_of(request), **view.context)

        return _html(await self._context.call(fill), 200)

    async def _download(self, _request: web.Request, given: Fields) -> web.Response:
        lines = await self._context.call(self._scheduler.results_csv, name := given.get("group", ""))
        pieces = iter(lambda: "".join(islice(lines, _CSV_ROWS)).encode(), b"")
        headers = _HEADERS | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}.csv"}
        return web.Response(body=send(self._context, pieces), content_type="text/csv", charset="utf-8", headers=headers)

    async def _save(self, request: web.Request, given: Fields) -> web.Response:
        if "preview" in given:
            return await self._show(form.form_page, request, given)
        notes: list[str] = []
        try:
            task = await self._context.call(form.save, self._scheduler.noting(notes.append), given)
        except TickworkError as error:
            return await self._show(partial(form.form_page, error=error), request, given, failure(error).status)
        path = f"{root_of(request)}/tasks/{task.id}{'?saved' if notes else ''}"
        self._notes = {path: [in_form_words(note) for note in notes]}
        return _redirect(path)

    async def _press(self, button: Button, request: web.Request, given: Fields) -> web.Response:
        act = partial(self._context.call, _press_button, button, self._scheduler, given)
        return _redirect(root_of(request) + await self._repeats.once(request.path, given, act))

    async def _sign_in(self, request: web.Request) -> web.Response:
        response = _redirect("/")
        if root := await self._context.call(self._sign_ins.sign_in, request, response):
            response.headers["Location"] = f"{root}/"
            return response
        return await self._signed_out(cause="This link has been used, or has lapsed.", lost_at="/")

    async def _sign_out(self, request: web.Request, _given: Fields) -> web.Response:
        response = _redirect("/")
        await self._context.call(self._sign_ins.sign_out, request, response)
        return response

    async def _without_root(self, request: web.Request) -> web.Response:
        return await self._signed_out(lost_at=request.path)

    async def _signed_out(
        self, status: int = 401, *, cause: str | None = None, typed: Fields | None = None, lost_at: str | None
    ) -> web.Response:
        """If the browser has stored the secret root, the page's script redirects it to `lost_at` under that root."""
        text = await self._context.call(render, "signed_out", cause=cause, typed=typed, lost_at=lost_at)
        return _html(text, status)

    def _render(self, request: web.Request, view: View, status: int) -> web.Response:
        now, root = self._scheduler.now(), root_of(request)
        frame = {
            "now": now,
            "zone": f"{local_time(now):%Z}",
            "root": root,
            "path": request.path.removeprefix(root) or "/",
            "form_token": self._sign_ins.form_token(request),
            "nonce": os.urandom(8).hex(),
            "notes": self._notes.get(request.path_qs, []),
            "obstacles": self._context.daemon.obstacles(),
            "refresh_ms": view.refresh_ms,
            "kind_of": self._scheduler.settings.kind_of,
        }
        return _html(render(view.template, **frame, **view.context), status)
