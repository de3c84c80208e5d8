"""The one HTTP server: the checks that every request passes, the routes behind them, and its socket and thread."""

import asyncio
import errno
import logging
import resource
import socket
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from ..common import limits
from ..common.errors import BadInput, NotFound, TickworkError
from ..common.records import Record
from ..scheduler.validation.spelling import quote
from .http import routes
from .http.exchange import ApiCall, HttpContext, HttpError, Operation, failure, only_reads, require_key
from .http.routes import DELIVER
from .web.routes import WebSite

ErrorPage = Callable[[web.Request, TickworkError | HttpError], Awaitable[web.Response]]
_KEPT_DESCRIPTORS = 256
_FIXES = {
    errno.EADDRINUSE: "Stop the program that has the port, or choose another --port.",
    errno.EACCES: "Choose a --port from 1024 up.",
}


def _gate(context: HttpContext, loopback_name: str | None, error_page: ErrorPage) -> Middleware:
    """The checks before every route. `loopback_name` is the `--host` of a loopback bind, and otherwise None."""

    async def refuse(request: web.Request, error: TickworkError | HttpError) -> web.Response:
        in_browser = "text/html" in request.headers.get("Accept", "") and not request.path.startswith("/api/")
        return await error_page(request, error) if in_browser else failure(error)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        only_reads.set(request.method in ("GET", "HEAD"))
        try:
            # A webhook with a secret authenticates itself, so it may arrive under a tunnel's or a proxy's host name.
            if not _has_own_secret(context, request):
                if loopback_name:
                    _check_host(request, loopback_name)
                if request.path.startswith("/api/") or (request.path == "/metrics" and not loopback_name):
                    require_key(context, request)
            _check_route(request)
            await _receive(request)
            return await handler(request)
        except (TickworkError, HttpError) as error:
            return await refuse(request, error)
        except web.HTTPException:
            raise
        except Exception as error:
            # The exception's own text may quote the request.
            where = "".join(traceback.format_tb(error.__traceback__))
            context.daemon.log.write("error", "request_failed", error=type(error).__name__, traceback=where)
            fault = HttpError(500, "internal_error", "This is a fault in Tickwork. Its log says where.")
            return await refuse(request, fault)

    return middleware


async def _refuse_odd_expect(
    handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], request: web.BaseRequest
) -> web.StreamResponse:
    """Refuse a bad Expect header. aiohttp handles it before any middleware, with a 500 if it is not UTF-8."""
    if request.headers.get("Expect", "").lower() in ("", "100-continue"):
        return await handler(request)
    return failure(BadInput("The Expect header can only be 100-continue. Leave it out."))


def _has_own_secret(context: HttpContext, request: web.Request) -> bool:
    name = request.match_info.get("name") if request.match_info.route.name == "deliver" else None
    webhook = context.daemon.scheduler.settings.webhooks.get(name) if name else None
    return bool(webhook and webhook.secret)


def _check_host(request: web.Request, loopback_name: str) -> None:
    """Prevent DNS rebinding, in which a website points its own name at 127.0.0.1 to read this server's responses."""
    host = request.headers.get("Host", "localhost")
    with suppress(ValueError):
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name in ("localhost", loopback_name.lower()) or ip_address(name).is_loopback:
            return
    message = f"The Host {quote(host)} is not this machine. Use localhost, or have your proxy send that as the Host."
    raise HttpError(403, "foreign_host", message)


def _check_route(request: web.Request) -> None:
    miss = request.match_info.http_exception
    if isinstance(miss, web.HTTPMethodNotAllowed):
        allowed = ", ".join(sorted(miss.allowed_methods))
        message = f"{quote(request.path)} takes {allowed}, not {request.method}."
        raise HttpError(405, "method_not_allowed", message, {"Allow": allowed})
    if miss:
        raise NotFound(f"There is nothing at {quote(request.path)}. /openapi.json lists the routes.")


async def _receive(request: web.Request) -> None:
    """Read the body within the limits. aiohttp caches it for the handler, and counts its size after decompression."""
    too_large = HttpError(413, "too_large", f"The body is larger than {limits.BODY_BYTES:,} bytes. Send less.")
    if (request.content_length or 0) > limits.BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(limits.SLOW_CLIENT_S):
            await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise HttpError(408, "too_slow", f"The body did not arrive within {limits.SLOW_CLIENT_S} s.") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise BadInput("The body is cut short, or does not match its Content-Encoding or Transfer-Encoding.") from None


class Health(Record):
    status: str


async def health(call: ApiCall) -> Health:
    """Whether the scheduler can do its work. If it cannot, the answer is 503 with the cause."""
    if trouble := call.context.daemon.trouble():
        raise HttpError(503, "unhealthy", trouble)
    return Health("ok")


async def metrics(call: ApiCall) -> web.Response:
    """The metrics, in Prometheus's text format. On a loopback bind they need no key."""
    body = await call.context.call(call.context.daemon.metrics.render)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def openapi(call: ApiCall) -> object:
    """This document."""
    from .http.openapi import document

    return await call.context.call(document, OPERATIONS)


OPERATIONS: tuple[Operation, ...] = (
    *routes.TASK_OPERATIONS,
    DELIVER,
    Operation("GET", "/openapi.json", openapi, dict, query=None),
    Operation("GET", "/health", health, Health, query=None),
    Operation("GET", "/metrics", metrics, str, query=None),
)


def _make_app(context: HttpContext, loopback_name: str | None) -> web.Application:
    site = WebSite(context)
    app = web.Application(middlewares=[_gate(context, loopback_name, site.refuse)], client_max_size=limits.BODY_BYTES)
    for each in OPERATIONS:
        app.add_routes([web.route(each.method, each.path, partial(each.handle, context), name=each.handler.__name__)])
    app.add_routes(site.routes())
    return app


@contextmanager
def listening(context: HttpContext, host: str, port: int) -> Iterator[str]:
    """Serve on another thread, and yield the URL at which this machine reaches the server."""
    with _bind(host, port) as sock, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        address, port = sock.getsockname()[:2]
        app = _make_app(context, host if ip_address(address).is_loopback else None)
        loop, stack = runner.get_loop(), AsyncExitStack()
        loop.run_until_complete(stack.enter_async_context(_serving(app, sock)))
        thread = threading.Thread(target=loop.run_forever, name="http")
        thread.start()
        try:
            address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
            yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        finally:
            context.stopping = True
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(stack.aclose())
            context.close()


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        sock = socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        fix = _FIXES.get(getattr(error, "errno", 0), "Give --host an address of this machine.")
        raise BadInput(f"Cannot listen on {quote(host)}, port {port}: {cause}. {fix}") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Accepted sockets inherit this option, so the kernel drops a client that stops reading its response.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.SLOW_CLIENT_S * 1000)
    return sock


@asynccontextmanager
async def _serving(app: web.Application, sock: socket.socket) -> AsyncIterator[None]:
    # aiohttp would log each malformed request with its bytes, which may hold a key.
    silent = logging.Logger("http")
    silent.disabled = True
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=silent,
        handler_cancellation=True,
        keepalive_timeout=limits.SLOW_CLIENT_S,
        lingering_time=5,
        shutdown_timeout=2,
    )
    await runner.setup()
    assert runner.server
    connect = runner.server
    connect.request_handler = partial(_refuse_odd_expect, connect.request_handler)
    # A waiting request has two descriptors, and clients must leave enough of them for the store and the workers.
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = min(max((descriptors - _KEPT_DESCRIPTORS) // 2, 16), limits.CONNECTIONS)

    def protocol() -> asyncio.BaseProtocol:
        return connect() if len(connect.connections) < most else _TurnAway()

    server = await asyncio.get_running_loop().create_server(protocol, sock=sock)
    try:
        yield
    finally:
        server.close()
        await runner.cleanup()


class _TurnAway(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()
