"""A scripted OpenAI-compatible server on loopback.

    with ModelServer([tool_call("files_list"), reply("done")]) as server:
        ...  # point an agent at server.url; server.requests has what it sent

A script is a list, whose last entry repeats, or a function from the `Request` to an entry. An entry is a string (a
reply) or what one of the builders returns. Each connection has a thread, so a function may block.
"""

import gzip
import io
import itertools
import json
import socket
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qsl

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
_call_numbers = itertools.count(1)


class Charge(NamedTuple):
    """The tokens that the server billed for one call, and the tier that served it."""

    input: int
    output: int
    tier: str | None = None


class Request(dict):
    """The JSON body, with the HTTP `path` and `headers` beside it."""

    path = ""
    headers = None

    @property
    def messages(self):
        return self["messages"]

    @property
    def system(self):
        return self.messages[0]["content"]

    @property
    def last(self):
        """The text of the last message: the user's, or a tool's result."""
        return self.messages[-1]["content"]

    @property
    def output_limit(self):
        """Under whichever name an API has for it."""
        limits = [self.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")]
        return next(filter(None, [*limits, self.get("generationConfig", {}).get("maxOutputTokens")]), None)

    @property
    def tool_names(self):
        return [tool["function"]["name"] for tool in self.get("tools", ())]


def status(code, body=None, headers=None):
    """Any answer. `body` is bytes, a JSON value, or a string to send as the message of an error."""
    if body is None or isinstance(body, str):
        body = {"error": {"message": body or f"scripted {code}"}}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()

    def send(handler):
        handler.begin(code, len(data), headers)
        handler.wfile.write(data)

    return send


def reply(text="ok", *, usage=USAGE, finish_reason="stop", tier=None, **fields):
    """`fields` are added to the message. `usage=None` leaves usage out."""
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text, **fields}}
    optional = {name: value for name, value in (("usage", usage), ("service_tier", tier)) if value}
    return status(200, {"object": "chat.completion", "choices": [choice], **optional})


def metered(text="ok", *, input=100, output=10, tier=None, call=None):
    """A reply, or a `call` (a name and its arguments), that goes into the ledger. A lower output limit cuts it."""

    def send(handler):
        charge = handler.bill(input, output, tier)
        billed = {"usage": {"prompt_tokens": input, "completion_tokens": charge.output}, "tier": tier}
        if charge.output < output:
            return reply(text[: len(text) // 2], finish_reason="length", **billed)(handler)
        return (tool_calls(call, **billed) if call else reply(text, **billed))(handler)

    return send


def tool_calls(*calls, **more):
    """Each call is a name and its arguments: a dict, or text to send as it is."""

    def send(handler):
        listed = [
            {
                "id": f"call_{next(_call_numbers)}",
                "type": "function",
                "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
            }
            for name, given in calls
        ]
        reply(None, finish_reason="tool_calls", tool_calls=listed, **more)(handler)

    return send


def tool_call(name, arguments=None, **more):
    return tool_calls((name, {} if arguments is None else arguments), **more)


def hang(until=None, then=None):
    """Send nothing until the event `until` is set, and `then` after it; or nothing until the server stops."""

    def send(handler):
        while not handler.server.stopping.is_set():
            if (until or handler.server.stopping).wait(0.02) and until:
                return handler.play(then or "ok")
        return drop()(handler)

    return send


def drop():
    """Reset the connection with no answer."""

    def send(handler):
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        handler.close_connection = True

    return send


def raw(data):
    """Send these bytes in place of HTTP, and close."""

    def send(handler):
        handler.wfile.write(data)
        handler.close_connection = True

    return send


def gzipped(entry, headers=None):
    """The same answer, compressed, with these headers as well."""

    def send(handler):
        with mock.patch.multiple(handler, wfile=io.BytesIO(), begin=mock.DEFAULT):
            handler.play(entry)
            body = handler.wfile.getvalue()
        status(200, gzip.compress(body), {"Content-Encoding": "gzip", **(headers or {})})(handler)

    return send


def events(*values, headers=None):
    """A 200 with server-sent events. Each is a JSON value, or text to send as it is."""
    lines = []
    for value in values:
        if isinstance(value, dict) and "type" in value:
            lines.append(f"event: {value['type']}\n")
        lines.append(f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n")
    return status(200, "".join(lines).encode(), {"Content-Type": "text/event-stream", **(headers or {})})


def stream(size, *, chunk=1 << 20, pause_s=0):
    """A 200 with `size` bytes of spaces: a flood, or with a small chunk and a pause, a trickle."""

    def send(handler):
        handler.close_connection = True
        handler.begin(200, size)
        for sent in range(0, size, chunk):
            handler.wfile.write(b" " * min(chunk, size - sent))
            handler.wfile.flush()
            if handler.server.stopping.wait(pause_s):
                break

    return send


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(OSError):
            if not self.server.stopping.is_set():
                super().handle()
        self.server.connections.discard(self.connection)

    def finish(self):
        with suppress(OSError):
            super().finish()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_form = self.headers["Content-Type"] == "application/x-www-form-urlencoded" and not body.startswith(b"{")
        request = Request(parse_qsl(body.decode()) if is_form else json.loads(body))
        request.path, request.headers = self.path, self.headers
        self.asked = request
        self.play(self.server.owner.next_entry(request))

    def do_GET(self):
        self.play(status(200, body) if (body := self.server.owner.get(self.path)) else status(404))

    def play(self, entry):
        (reply(entry) if isinstance(entry, str) else entry)(self)

    def bill(self, input, output, tier):
        """Enter this call in the ledger, with no more output than its request allows."""
        charge = Charge(input, min(output, self.asked.output_limit or output), tier)
        self.server.owner.ledger.append(charge)
        return charge

    def begin(self, code, length, headers=None):
        self.send_response(code)
        for name, value in {"Content-Type": "application/json", "Content-Length": length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self):
        # The inherited one also looks up the host's name, which can take seconds.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def shutdown_request(self, request):
        request.close()


def _list_models(path):
    return path.endswith("/models") and {"object": "list", "data": [{"id": "scripted", "object": "model"}]}


class ModelServer:
    def __init__(self, script=("ok",), get=_list_models, tls=None):
        """`get` gives the body for a GET of a path, or nothing for a 404. `tls` is a server's SSL context."""
        self._tls = tls
        self.get = get
        self.script = script
        self.requests = []
        self.ledger = []
        self.port = 0
        self._arrived = threading.Condition()
        self._server = None
        self._placeholder = None

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._placeholder.close()

    def start(self):
        """Listen, on the same port as before if there was one."""
        if self._placeholder:
            self._placeholder.close()
        server = self._server = _Server(("127.0.0.1", self.port), _Handler)
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        server.owner, server.stopping, server.connections = self, threading.Event(), set()
        self.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        """Cut every connection and refuse new ones. The port stays reserved, so nobody else can come to own it."""
        if not (server := self._server):
            return
        self._server = None
        server.stopping.set()
        server.shutdown()
        server.server_close()
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind(("127.0.0.1", self.port))
        for connection in list(server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def wait_for(self, count, timeout_s=60):
        """Wait until this many requests have come, and return the last of them."""
        with self._arrived:
            assert self._arrived.wait_for(lambda: len(self.requests) >= count, timeout_s), f"{len(self.requests)} came"
        return self.requests[count - 1]

    def next_entry(self, request):
        with self._arrived:
            number = len(self.requests)
            self.requests.append(request)
            self._arrived.notify_all()
        return self.script(request) if callable(self.script) else self.script[min(number, len(self.script) - 1)]
