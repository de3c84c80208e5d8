"""The scheduler's own few HTTP requests: to Telegram, and to a server that it is checking."""

import os
import urllib.request
from collections.abc import Mapping
from http.client import HTTPResponse
from urllib.error import HTTPError

from ..workers.specs import on_loopback


def request(
    url: str,
    headers: Mapping[str, str],
    *,
    body: bytes | None = None,
    timeout_s: float,
    most: int,
    direct: bool = False,
) -> tuple[int, bytes]:
    """GET, or POST if there is a `body`. Returns the status and up to `most` bytes of the response.

    The headers or the URL may hold a key, so headers are dropped on a redirect, and loopback bypasses any proxy.
    """
    asked = urllib.request.Request(url, body)
    for name, value in headers.items():
        asked.add_unredirected_header(name, value)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if direct or on_loopback(url) else None))
    response: HTTPResponse | HTTPError
    try:
        response = opener.open(asked, timeout=timeout_s)
    except HTTPError as refusal:
        response = refusal
    with response:
        return response.status or 0, response.read(most)


def form(fields: Mapping[str, str], file_field: str, file_name: str, content: str) -> tuple[dict[str, str], bytes]:
    """The headers and multipart body that upload a text file. Names are not escaped, so they must be trusted."""
    boundary = os.urandom(16).hex()
    parts = [f'name="{name}"\r\n\r\n{value}' for name, value in fields.items()]
    parts.append(f'name="{file_field}"; filename="{file_name}"\r\nContent-Type: text/plain\r\n\r\n{content}')
    body = "".join(f"--{boundary}\r\nContent-Disposition: form-data; {part}\r\n" for part in parts)
    return {"Content-Type": f"multipart/form-data; boundary={boundary}"}, f"{body}--{boundary}--\r\n".encode()
