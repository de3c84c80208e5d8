"""What every request passes before its handler: the Host check, the key, and the bounds on its body."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from ...common import limits
from ...common.errors import BadInput, NotFound, TickworkError
from ...scheduler.validation.spelling import quote
from ...scheduler.webhooks import same
from .exchange import HttpContext, HttpError, failure, only_reads

ErrorPage = Callable[[web.Request, TickworkError | HttpError], Awaitable[web.Response]]


def gate(context: HttpContext, loopback_name: str | None, error_page: ErrorPage) -> Middleware:
    """`loopback_name` is the `--host` of a loopback bind, and None on any other."""

    async def refuse(request: web.Request, error: TickworkError | HttpError) -> web.Response:
        in_browser = "text/html" in request.headers.get("Accept", "") and not request.path.startswith("/api/")
        return await error_page(request, error) if in_browser else failure(error)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        only_reads.set(request.method in ("GET", "HEAD"))
        try:
            # A webhook's secret is its proof, whatever name a tunnel or a proxy gives this server.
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


async def refuse_odd_expect(
    handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], request: web.BaseRequest
) -> web.StreamResponse:
    """aiohttp answers this header before any middleware, and with a 500 if it is not UTF-8."""
    if request.headers.get("Expect", "").lower() in ("", "100-continue"):
        return await handler(request)
    return failure(BadInput("The Expect header can only be 100-continue. Leave it out."))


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


def _has_own_secret(context: HttpContext, request: web.Request) -> bool:
    name = request.match_info.get("name") if request.match_info.route.name == "deliver" else None
    webhook = context.daemon.scheduler.settings.webhooks.get(name) if name else None
    return bool(webhook and webhook.secret)


def _check_host(request: web.Request, loopback_name: str) -> None:
    """A page on the web can point its own name at 127.0.0.1, and then read what this server answers."""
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
    """aiohttp keeps the body for the handler, and counts its size after decompression."""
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
