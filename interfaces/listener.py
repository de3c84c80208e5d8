"""The one HTTP server behind the API, the webhooks and the web page: its routes, its socket and its thread."""

import asyncio
import errno
import logging
import resource
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from ipaddress import ip_address

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from ..common import limits
from ..common.errors import BadInput
from ..common.records import Record
from ..scheduler.validation.spelling import quote
from .http import routes
from .http.exchange import ApiCall, HttpContext, HttpError, Operation
from .http.gate import gate, refuse_odd_expect
from .http.routes import DELIVER
from .web.routes import WebSite

_KEPT_DESCRIPTORS = 256
_FIXES = {
    errno.EADDRINUSE: "Stop the program that has the port, or choose another --port.",
    errno.EACCES: "Choose a --port from 1024 up.",
}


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
    app = web.Application(middlewares=[gate(context, loopback_name, site.refuse)], client_max_size=limits.BODY_BYTES)
    for each in OPERATIONS:
        app.add_routes([web.route(each.method, each.path, partial(each.handle, context), name=each.handler.__name__)])
    app.add_routes(site.routes())
    return app


@contextmanager
def listening(context: HttpContext, host: str, port: int) -> Iterator[str]:
    """Answer requests on another thread, and give the URL at which this machine can make them."""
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
        # Connections inherit this, so the system drops a client that stops taking its answer.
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
    connect.request_handler = partial(refuse_odd_expect, connect.request_handler)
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
