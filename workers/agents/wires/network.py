"""How both wires reach a server: one HTTP request, with a bounded answer."""

import socket
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from ....common import limits
from ...specs import on_loopback
from . import wire
from .wire import Response

CONNECT_S = 15
_KEEP_ALIVE_S = 2
"""Shorter than any common server keeps an idle connection, since a POST on one that it has closed costs an attempt."""
_AT_ONCE_S = 2
_CLOSED = (aiohttp.ServerDisconnectedError, OSError)

_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
_SOCKET_OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in _PROBES.items() if hasattr(socket, name)),
]
"""While a model thinks, TCP probes keep a router from forgetting the connection, and show when it is dead."""


class Received(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: str


@dataclass(eq=False)
class NoAnswer(Exception):
    response: Response


async def request(who: str, method: str, url: URL, headers: Mapping[str, str], body: bytes | None) -> Received:
    """Raises `NoAnswer`, which names the model as `who`."""
    async with opened(who, method, url, headers, body) as response:
        return await whole(who, response)


async def whole(who: str, response: aiohttp.ClientResponse) -> Received:
    received = bytearray()
    while chunk := await response.content.readany():
        received += chunk
        if len(received) > limits.MODEL_ANSWER_BYTES:
            response.close()
            oversize = wire.garbled(who, f"sent over {limits.MODEL_ANSWER_BYTES // limits.MIB} MiB.")
            raise NoAnswer(oversize._replace(headers=response.headers))
    return Received(response.status, response.headers, received.decode("utf-8-sig", "replace"))


@asynccontextmanager
async def opened(
    who: str, method: str, url: URL, headers: Mapping[str, str], body: bytes | None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """The response, with its body yet to be read. No redirect is followed, as it would take the key along."""
    began, response = time.monotonic(), None
    try:
        async with _session().request(
            method, url, data=body, headers=headers, proxy=_proxy_for(url.origin()), allow_redirects=False
        ) as response:
            yield response
    except aiohttp.ClientHttpProxyError as error:
        raise NoAnswer(wire.unreachable(who, f"the proxy answered {error.status}")) from None
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        reason = getattr(error, "os_error", "no connection in time")
        refused = isinstance(reason, ConnectionRefusedError)
        raise NoAnswer(wire.unreachable(who, str(reason) or "no connection", refused=refused)) from None
    except (aiohttp.ClientError, OSError) as error:
        cause = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
        at_once = not response and isinstance(error, _CLOSED) and time.monotonic() - began < _AT_ONCE_S
        broke_off = wire.closed_at_once if at_once else wire.broke_off
        raise NoAnswer(broke_off(who, cause or type(error).__name__)) from None


@cache
def _proxy_for(server: URL) -> str | None:
    """aiohttp's `trust_env` is not used: it would also send ~/.netrc, and send loopback calls to the proxy."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(server.scheme) or proxies.get("all")
    if not proxy or on_loopback(str(server)) or urllib.request.proxy_bypass(f"{server.host}:{server.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in _SOCKET_OPTIONS:
        made.setsockopt(*option)
    return made


@cache
def _session() -> aiohttp.ClientSession:
    """The turn's own time limit bounds the wait for an answer, and the leader bounds the number of calls."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, socket_factory=_socket),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
