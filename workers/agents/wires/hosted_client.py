"""The library's model objects, on our own connections, which show the status, headers and body that SDKs hide."""

import asyncio
import gc
import os
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import infer_provider_class
from yarl import URL

from ...providers import Provider
from . import network
from .network import Received
from .wire import Credentials


@dataclass
class HttpCall:
    """One call at the level of HTTP: the owner's headers to send, and the response. Errors name the model as `who`."""

    who: str
    own_headers: Mapping[str, str]
    received: Received = Received(0, {}, "")  # noqa: RUF009 (a tuple)


current_call: ContextVar[HttpCall] = ContextVar("exchange")
_AWS_READ_S = 3600
_importing = threading.Lock()


def forget() -> None:
    """Make the next call sign in afresh. An SDK reads its files of credentials only once."""
    _making.cache_clear()


async def model(provider: Provider, name: str, url: str | None, credentials: Credentials) -> Model:
    """Made in a thread, since the first one imports an SDK. Turns share it."""
    try:
        return await asyncio.shield(_making(provider, name, url, credentials.key, credentials.sign_in))
    except Exception:
        forget()
        raise


@lru_cache(maxsize=64)
def _making(
    provider: Provider, name: str, url: str | None, key: str | None, sign_in: tuple[tuple[str, str | None], ...]
) -> asyncio.Future[Model]:
    # A cloud's SDK looks in the process's environment, which lacks what `secrets.env` holds.
    for variable, value in sign_in:
        if value:
            os.environ[variable] = value
        else:
            os.environ.pop(variable, None)
    return asyncio.get_running_loop().run_in_executor(None, _make, provider, name, url, key)


def _make(provider: Provider, name: str, url: str | None, key: str | None) -> Model:
    with _importing:
        client = provider.http and _http_client(provider.http)
        given = {provider.key_argument: key, provider.url_argument: url, "http_client": client}
        arguments = {name: value for name, value in given.items() if value}
        made = infer_model(f"{provider.library_name}:{name}", partial(_provider, arguments))
        _freeze_once(provider)
        return made


@cache
def _freeze_once(provider: Provider) -> None:
    """An SDK is so many objects that each full collection would stall every call for a tenth of a second.

    What is frozen is never collected, so the models that later sign-ins make are left out.
    """
    gc.freeze()


def _provider(arguments: dict[str, Any], name: str) -> Any:
    if name != "bedrock":
        return infer_provider_class(name)(**arguments)
    # The AWS SDK takes no client of ours. By itself it would give up a long call, and pay for it again unseen.
    arguments = arguments | {"aws_connect_timeout": network.CONNECT_S, "aws_read_timeout": _AWS_READ_S}
    # Unlike AWS's other tools, it would not read AWS_REGION.
    arguments["region_name"] = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION")
    made = infer_provider_class(name)(**arguments)
    made.client.meta.events.unregister("needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime")
    return made


@cache
def _http_client(package: str) -> Any:
    """httpx and httpx2 have the same interface, and each SDK insists on one of them.

    Their own transport looks at every open connection for each request, which is slow with hundreds in flight.
    """
    http = import_module(package)

    class Transport(http.AsyncBaseTransport):  # type: ignore[name-defined,misc]
        async def handle_async_request(self, request: Any) -> Any:
            status, headers, body = await _send(request)
            kept = [(name, value) for name, value in headers.items() if value.isascii() and _describes_content(name)]
            return http.Response(status, headers=kept, content=body.encode())

    return http.AsyncClient(transport=Transport(), timeout=None)


async def _send(request: Any) -> Received:
    seen = current_call.get()
    # Given to an SDK, a header may be sent beside the SDK's own of that name, and not in its place.
    request.headers.update(seen.own_headers)
    request.headers.pop("accept-encoding", None)  # The client that decodes the answer says what it can take.
    # A password in the address is in a header by now.
    url = URL(str(request.url), encoded=True).with_user(None)
    seen.received = await network.request(seen.who, request.method, url, request.headers, await request.aread())
    if 300 <= seen.received.status < 400:
        raise ConnectionError("A redirect would take the key elsewhere.")  # Some SDKs would follow it.
    return seen.received


def _describes_content(header: str) -> bool:
    """False for the headers about the bytes as they were sent, which have been decoded since."""
    return header.lower() not in ("content-encoding", "content-length", "transfer-encoding")
