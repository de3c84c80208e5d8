"""What the routes share: their declaration, the threads that reach the store, and JSON responses and errors."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, ParamSpec, TypeVar

import msgspec
from aiohttp import web

from ...common.errors import BadInput, Conflict, Forbidden, NotFound, StoreError, TickworkError, Waiting
from ...common.records import Drain, Record
from ...common.text import clean
from ...scheduler.daemon import Daemon
from ...scheduler.diagnostics import obstacles
from ...scheduler.service import RunRequest, Scheduler, Stream
from ...scheduler.validation import documents
from ...scheduler.validation.spelling import quote
from ...scheduler.webhooks import same

_KINDS: dict[type[TickworkError], tuple[int, str]] = {
    BadInput: (400, "bad_input"),
    Forbidden: (403, "forbidden"),
    NotFound: (404, "not_found"),
    Conflict: (409, "conflict"),
    Waiting: (409, "still_queued"),
    StoreError: (503, "store_unavailable"),
    TickworkError: (503, "unavailable"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
P = ParamSpec("P")
T = TypeVar("T")
only_reads: ContextVar[bool] = ContextVar("only_reads", default=False)
"""Whether the current request is a GET or a HEAD."""
_QUEUED_S = 30


class Error(Record):
    """`param` names the field at fault, where there is one. `code` is for programs, and `message` for people."""

    message: str
    type: str
    param: str | None
    code: str


class Failure(Record, omit_defaults=True):
    """`counts` comes with the code `still_queued`, and has what was done before the wait ended."""

    error: Error
    counts: Drain | None = None


class HttpError(Exception):
    """An error of the HTTP layer itself, with no counterpart among the scheduler's errors."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    """A JSON response. `value` may be encoded already, as bytes or as a stream of bytes."""
    body = value if isinstance(value, bytes | AsyncIterator) else msgspec.json.encode(value)
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", **(headers or {})}
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def failure(error: TickworkError | HttpError) -> web.Response:
    if isinstance(error, HttpError):
        status, code, param, headers = error.status, error.code, None, error.headers
    else:
        status, code = next(found for kind, found in _KINDS.items() if isinstance(error, kind))
        param, headers = error.param and clean(error.param), None
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    described = Error(clean(str(error)), kind, param, code)
    return answer(Failure(described, error.counts if isinstance(error, Waiting) else None), status, headers)


class HttpContext:
    """What handlers share. Reads have their own threads, since a write may wait 30 s for another process's lock."""

    def __init__(self, daemon: Daemon, key: str) -> None:
        self.daemon = daemon
        self.key = key
        self.stopping = False
        self._readers = ThreadPoolExecutor(2, "http-read")
        self._writers = ThreadPoolExecutor(2, "http-write")

    @property
    def scheduler(self) -> Scheduler:
        return self.daemon.scheduler.acting_for("http")

    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run store work on another thread."""
        pool = self._readers if only_reads.get() else self._writers
        return await asyncio.wrap_future(self._submit(pool, partial(function, *args, **kwargs)))

    async def wait(self, wait: RunRequest) -> Drain:
        """Wait for a run request without occupying a thread. A hold, an approval or a shutdown raises `Waiting`."""
        entering = self._submit(self._writers, wait.__enter__)
        try:
            await asyncio.wrap_future(entering)
            await self._until_done(wait)
            return await self._read(wait.counts)
        except Waiting as error:
            error.counts = await self._read(wait.counts)
            raise
        finally:
            self._writers.submit(_leave, entering)

    def close(self) -> None:
        """Stop the threads. If that leaves a run request in the store, the next leader removes it."""
        for pool in (self._readers, self._writers):
            pool.shutdown(cancel_futures=True)

    async def _until_done(self, wait: RunRequest) -> None:
        began = time.monotonic()
        while not await self._read(wait.poll):
            if self.stopping:
                raise Waiting(f"The service is stopping. {await self._read(wait.still_queued)}")
            if asks := await self._read(partial(obstacles.only_approvals_left, wait)):
                raise Waiting(f"{asks}\n{await self._read(wait.still_queued)}")
            # Back off: the response is late by at most a tenth of the wait, and a long wait polls once a second.
            await asyncio.sleep(min(0.002 + (time.monotonic() - began) / 10, 1))

    async def _read(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._readers.submit(function))

    def _submit(self, pool: ThreadPoolExecutor, function: Callable[[], T]) -> Future[T]:
        deadline = time.monotonic() + _QUEUED_S

        def unless_late() -> T:
            if time.monotonic() > deadline:
                raise StoreError(f"The store was busy for {_QUEUED_S} s. Try again later.")
            self.daemon.keep_thread_light()
            return function()

        return pool.submit(unless_late)


def _leave(entering: Future[RunRequest]) -> None:
    """Withdraw the run request once it is stored. The client may have disconnected before that."""
    if not entering.cancelled() and not entering.exception():
        entering.result().__exit__()


async def answer_page(
    context: HttpContext, find: Callable[[], Stream[T]], shape: Callable[[list[T], str | None], object]
) -> web.Response:
    """A small page is sent whole. A large one is streamed, and each part is read when the client is ready for it."""

    def begin() -> bytes | AsyncIterator[bytes]:
        page = find()
        first = list(islice(page.parts, 2))
        if len(first) < 2:
            return msgspec.json.encode(shape(list(chain(*first)), page.next_cursor))
        return send(context, _pieces(shape([], page.next_cursor), chain(iter(first), page.parts)))

    return answer(await context.call(begin))


def _pieces(empty_page: object, parts: Iterator[list[T]]) -> Iterator[bytes]:
    head, tail = msgspec.json.encode(empty_page).split(b"[]")
    yield head + b"["
    # A part is empty if its tasks were pruned meanwhile.
    for number, part in enumerate(filter(None, parts)):
        yield (b"," if number else b"") + msgspec.json.encode(part)[1:-1]
    yield b"]" + tail


async def send(context: HttpContext, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    try:
        while piece := await context.call(lambda: next(pieces, b"")):
            yield piece
    except StoreError as error:
        # The status is already sent, so only a broken connection can tell the client that the body is incomplete.
        context.daemon.log.write("error", "request_failed", error=str(error))
        raise ConnectionAbortedError from error


class NoQuery(Record):
    pass


@dataclass(frozen=True)
class ApiCall:
    context: HttpContext
    request: web.Request
    query: Any
    body: Any

    @property
    def id(self) -> str:
        return self.request.match_info["id"]


@dataclass(frozen=True)
class Operation:
    """A route and its OpenAPI entry. The handler's name is the operation's id, and its docstring is the summary.

    With `query=None`, the query string is ignored. `errors` are the statuses beyond those that every route can return.
    """

    method: str
    path: str
    handler: Callable[[ApiCall], Awaitable[object]]
    answers: type
    status: int = 200
    query: type[Record] | None = NoQuery
    body: Any = None
    headers: tuple[str, ...] = ()
    errors: tuple[int, ...] = ()

    async def handle(self, context: HttpContext, request: web.Request) -> web.Response:
        query = self.query and documents.convert(_parameters(request), self.query, "The query")
        body = self.body and documents.decode(await request.read(), self.body, "The body")
        result = await self.handler(ApiCall(context, request, query, body))
        return result if isinstance(result, web.Response) else answer(result, self.status)


def _parameters(request: web.Request) -> dict[str, object]:
    """The query's parameters. One with an empty value counts as absent."""
    found: dict[str, object] = {}
    for name, value in request.query.items():
        if name in found:
            raise BadInput(f"The query has {quote(name)} twice. Give it once.", name)
        if value:
            is_number = name == "limit" and re.fullmatch("-?[0-9]{1,99}", value)
            found[clean(name)] = int(value) if is_number else clean(value)
    return found


def require_key(context: HttpContext, request: web.Request) -> None:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if not (scheme.lower() == "bearer" and same(key.strip(), context.key)):
        message = (
            "The API key is missing or wrong. Send `Authorization: Bearer KEY`. "
            "A generated key is TICKWORK_API_KEY in secrets.env, in the state directory."
        )
        if request.path.startswith("/api/webhooks/"):
            message += " If you sent a webhook's secret, no webhook of this name has one."
        raise HttpError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
