"""The batch APIs of Anthropic and OpenAI, and their ordinary calls, scripted on loopback.

    with BatchApi() as api:
        api.finishes = 0.7  # Each batch answers 70% of its calls, and then runs until it is cancelled.
        ...  # point an agent at api.url; api.ledger has what was billed

Each call is answered by `script`, with the entries of `dialects`, whether it comes in a batch or alone. Batches and
files are built from the SDKs' own types.
"""

import io
import itertools
import json
import re
import threading
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from email.parser import BytesHeaderParser
from typing import NamedTuple
from urllib.parse import parse_qsl

from .dialects import Say
from .model_server import ModelServer, Request, _Handler, status

MODELS = {"anthropic": "claude-haiku-4-5", "openai": "gpt-6-luna"}
PRICES = {"anthropic": (1, 5), "openai": (0.1, 0.5)}
"""The standard dollars for a million tokens of input and of output, for those models."""
_FILES = ("image", "document", "input_image", "input_file")
_OPENAI_ENDS = {"answered": "completed", "rejected": "failed", "expired": "expired", "cancelled": "cancelled"}


def with_times(python, **times):
    """The `tickwork` command, with other values for the times that allow for a real provider's minutes."""
    from tickwork.scheduler.lifecycle import deadlines

    assert set(times) <= set(vars(deadlines))
    setting = f"from tickwork.scheduler.lifecycle import deadlines; vars(deadlines).update({times})"
    return [python, "-P", "-c", f"{setting}; from tickwork.interfaces.cli.main import main; main()"]


class Billed(NamedTuple):
    """`call` is the text of the last message, which is the user's or a tool's result."""

    call: str
    input: int
    output: int
    batched: bool
    usd: float


def last_text(request):
    """The text of the last message of a request in either API."""
    part = (request.get("messages") or request["input"])[-1]
    while not isinstance(part, str):
        if isinstance(part, list):
            part = [each for each in part if each.get("type") not in _FILES][-1]
        else:
            part = part.get("text") or part.get("output") or part["content"]
    return part


def echo(request):
    return Say(f"re: {last_text(request)}")


@dataclass
class Batch:
    id: str
    provider: str
    size: int
    waiting: list
    """The name and the request of each call that has not run."""
    foreign: bool = False
    created_at: float = 0
    headers: dict = field(default_factory=dict)
    metadata: dict | None = None
    files: dict = field(default_factory=dict)
    results: list = field(default_factory=list)
    """The name, the status and the body of each call that has run."""
    cancelled_at: float | None = None
    end: str | None = None
    error: dict | None = None


class File(NamedTuple):
    name: str
    purpose: str
    content: bytes
    created_at: float


class BatchApi(ModelServer):
    """The attributes below apply to the batches that are created after they are set."""

    finishes = 1.0
    """The share of its calls that a batch answers at once. It then runs until `finish`, `expire` or a cancel."""
    the_rest = None
    """`expired` or `answered`: a batch ends at once in that way. The latter has no line for its other calls."""
    rejects = False
    """Anthropic refuses the request. OpenAI creates the batch, which then fails."""
    queued_tokens = None
    """The most input that may wait in batches, at 100 tokens a call."""
    cancel_s = 0
    """How long a cancel takes."""
    answers_while_cancelling = 0
    page = 100
    """The most entries in a page of a list."""
    clock_s = 0
    """How far the server's clock is ahead."""

    def __init__(self, script=echo):
        super().__init__(script)
        self.batches, self.files = {}, {}
        self.sent = Counter()
        """How often each call was accepted, in a batch or alone."""
        self.points = []
        """The points that requests have passed."""
        self.keys = set()
        self._stops = defaultdict(deque)
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()

    def start(self):
        super().start()
        self._server.RequestHandlerClass = _BatchHandler

    def agent(self, provider, **more):
        """Its settings. The key is in MODEL_KEY."""
        return {"provider": provider, "url": self.url, "model": MODELS[provider], "apiKeyEnv": "MODEL_KEY", **more}

    def at(self, point, entry):
        """Play an entry, such as `status(500)` or `drop()`, in place of the answer, when a request next gets there.

        A point is `before` or `after`, and then upload, create, list, poll, cancel, results or delete. At `before`, the
        request has no effect. There is also `during results`, when half have been sent. The connection is closed
        afterwards, so an entry may just kill the caller. Returns an event that is set once it has been played.
        """
        self._stops[point].append((entry, played := threading.Event()))
        return played

    def add_foreign(self, provider, size, *, ended=False):
        """Another program's batch on the same key. It is in no ledger."""
        with self._lock:
            batch = self._add(provider, [(f"theirs-{n}", None) for n in range(size)], foreign=True)
            if provider == "openai":
                batch.files["input"] = self._add_file("theirs.jsonl", "batch", b"{}")
            if ended:
                self._end(batch, "expired")
            return batch

    def finish(self):
        """Have our running batches answer all of their calls."""
        with self._lock:
            for batch in self.running:
                self._run(batch, len(batch.waiting))
                self._end(batch, "answered")

    def expire(self, batch):
        with self._lock:
            self._end(batch, "expired")

    @property
    def ours(self):
        return [batch for batch in list(self.batches.values()) if not batch.foreign]

    @property
    def running(self):
        return [batch for batch in self.ours if not batch.end]

    @property
    def our_files(self):
        theirs = {id for batch in list(self.batches.values()) if batch.foreign for id in batch.files.values()}
        return {id: file for id, file in list(self.files.items()) if id not in theirs}

    @property
    def usd(self):
        return sum(each.usd for each in self.ledger)

    @property
    def paid_twice(self):
        return [call for call, count in Counter(each.call for each in self.ledger).items() if count > 1]

    def now(self):
        return time.time() + self.clock_s

    def bill(self, request, input, output, *, batched):
        output = min(output, request.output_limit or output)
        prices = PRICES["anthropic" if "messages" in request else "openai"]
        usd = (input * prices[0] + output * prices[1]) / 1e6 / (2 if batched else 1)
        self.ledger.append(billed := Billed(last_text(request), input, output, batched, usd))
        return billed

    def passes(self, point, handler):
        """Whether the request goes on."""
        with self._lock:
            self.points.append(point)
            if not self._stops[point]:
                return True
            entry, played = self._stops[point].popleft()
        entry(handler)
        handler.close_connection = True
        played.set()
        return False

    def route(self, handler, body):
        """The name of the request, and what carries it out and gives the answer."""
        path, _, query = handler.path.partition("?")
        provider = "anthropic" if path.startswith("/v1/messages") else "openai"
        _, kind, id, verb = [*path.removeprefix("/v1").removeprefix("/messages").split("/"), None, None][:4]
        query, batch = dict(parse_qsl(query)), self.batches.get(id)
        name, act = {
            ("POST", "files", False, None): ("upload", lambda: self._upload(handler.headers, body)),
            ("GET", "files", False, None): ("list", lambda: self._list_files(query)),
            ("GET", "files", True, None): ("poll", lambda: status(200, self._shown_file(id))),
            ("GET", "files", True, "content"): ("results", lambda: status(200, self.files[id].content)),
            ("DELETE", "files", True, None): ("delete", lambda: self._delete(id)),
            ("POST", "batches", False, None): ("create", lambda: self._create(provider, handler.headers, body)),
            ("GET", "batches", False, None): ("list", lambda: self._list(provider, query)),
            ("GET", "batches", True, None): ("poll", lambda: status(200, self._shown(batch))),
            ("POST", "batches", True, "cancel"): ("cancel", lambda: self._cancel(batch)),
            ("GET", "batches", True, "results"): ("results", lambda: self._anthropic_results(batch)),
        }[handler.command, kind, bool(id), verb]

        def carry_out():
            with self._lock:
                self._end_cancels()
                return _error(404, f"No such id: {id}") if id and not (batch or id in self.files) else act()

        return name, carry_out

    def _upload(self, headers, body):
        parts = {}
        for part in body.split(b"--" + headers.get_boundary().encode())[1:-1]:
            head, _, content = part[2:-2].partition(b"\r\n\r\n")
            head = BytesHeaderParser().parsebytes(head)
            parts[head.get_param("name", header="content-disposition")] = head.get_filename(), content
        name, content = parts["file"]
        return status(200, self._shown_file(self._add_file(name, parts["purpose"][1].decode(), content)))

    def _add_file(self, name, purpose, content):
        self.files[id := f"file-{next(self._numbers)}"] = File(name, purpose, content, self.now())
        return id

    def _delete(self, id):
        del self.files[id]
        return status(200, {"id": id, "object": "file", "deleted": True})

    def _create(self, provider, headers, body):
        asked = json.loads(body)
        if provider == "anthropic":
            calls = [(each["custom_id"], _request("/v1/messages", each["params"])) for each in asked["requests"]]
        elif upload := self.files.get(asked["input_file_id"]):
            lines = [json.loads(line) for line in upload.content.split(b"\n") if line]
            assert all((line["method"], line["url"]) == ("POST", asked["endpoint"]) for line in lines)
            calls = [(line["custom_id"], _request(line["url"], line["body"])) for line in lines]
        else:
            return _error(400, "The input file does not exist.")
        code, error = self._objection(provider, calls)
        if error and provider == "anthropic":
            return _error(code, error["message"])
        batch = self._add(provider, calls, headers=dict(headers), metadata=asked.get("metadata"), error=error)
        batch.files["input"] = asked.get("input_file_id")
        shown = self._shown(batch)
        if error:
            self._end(batch, "rejected")
            return status(200, shown)
        self.sent.update(last_text(request) for _, request in calls)
        self._run(batch, round(len(calls) * self.finishes))
        if self.the_rest or not batch.waiting:
            self._end(batch, self.the_rest or "answered")
        return status(200, shown)

    def _objection(self, provider, calls):
        names = {name for name, _ in calls if re.fullmatch("[a-zA-Z0-9_-]{1,64}", name)}
        several_models = provider == "openai" and len({request["model"] for _, request in calls}) > 1
        if self.rejects or several_models or not 0 < len(names) == len(calls) <= 50_000:
            return 400, {"code": "invalid_request", "message": "The batch is not valid."}
        queued = 100 * (len(calls) + sum(batch.size for batch in self.running))
        if self.queued_tokens is not None and queued > self.queued_tokens:
            return 429, {"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}
        return 200, None

    def _add(self, provider, calls, **more):
        id = f"{'msgbatch' if provider == 'anthropic' else 'batch'}_{next(self._numbers)}"
        self.batches[id] = Batch(id, provider, len(calls), calls, created_at=self.now(), **more)
        return self.batches[id]

    def _run(self, batch, count):
        now, batch.waiting = batch.waiting[:count], batch.waiting[count:]
        for name, request in now:
            self.next_entry(request)(answer := _Recorder(self, request))
            batch.results.append((name, answer.code, json.loads(answer.wfile.getvalue())))

    def _cancel(self, batch):
        if batch.end or batch.cancelled_at:
            return _error(409 if batch.provider == "openai" else 400, "The batch cannot be cancelled now.")
        batch.cancelled_at = time.monotonic()
        if not batch.foreign:
            self._run(batch, self.answers_while_cancelling)
        return status(200, self._shown(batch))

    def _end_cancels(self):
        for batch in self.batches.values():
            if batch.cancelled_at and not batch.end and time.monotonic() >= batch.cancelled_at + self.cancel_s:
                self._end(batch, "cancelled")

    def _end(self, batch, how):
        batch.end = how
        batch.results.reverse()
        if batch.provider == "anthropic" or how == "rejected":
            return
        lines = {"output": [], "error": []}
        for name, code, body in batch.results:
            response = {"status_code": code, "request_id": "req", "body": body}
            lines["output" if code == 200 else "error"].append({"custom_id": name, "response": response, "error": None})
        if how != "answered":
            error = {"code": f"batch_{how}", "message": "This request was not run."}
            lines["error"] += [{"custom_id": name, "response": None, "error": error} for name, _ in batch.waiting]
        for kind in filter(lines.get, lines):
            batch.files[kind] = self._add_file(f"{batch.id}_{kind}.jsonl", "batch_output", _jsonl(lines[kind]))

    def _anthropic_results(self, batch):
        if not batch.end:
            return _error(400, "The batch has not ended.")
        results = [
            (name, {"type": "succeeded", "message": body} if code == 200 else {"type": "errored", "error": body})
            for name, code, body in batch.results
        ]
        if unrun := {"cancelled": "canceled", "expired": "expired"}.get(batch.end):
            results += [(name, {"type": unrun}) for name, _ in batch.waiting]
        return status(200, _jsonl({"custom_id": name, "result": result} for name, result in results))

    def _list(self, provider, query):
        ids = [id for id, batch in self.batches.items() if batch.provider == provider]
        return self._page(ids, query, lambda id: self._shown(self.batches[id]))

    def _list_files(self, query):
        ids = [id for id, file in self.files.items() if file.purpose == query.get("purpose", file.purpose)]
        return self._page(ids, query, self._shown_file)

    def _page(self, ids, query, shown):
        if after := query.get("after") or query.get("after_id"):
            ids = ids[: ids.index(after)]
        page = ids[::-1][: min(self.page, int(query.get("limit", 20)))]
        ends = {"first_id": page[0], "last_id": page[-1]} if page else {}
        return status(200, {"object": "list", "data": [*map(shown, page)], "has_more": len(page) < len(ids), **ends})

    def _shown_file(self, id):
        from openai.types import FileObject

        name, purpose, content, created_at = self.files[id]
        known = {"id": id, "filename": name, "purpose": purpose, "bytes": len(content), "created_at": int(created_at)}
        return _checked(FileObject, object="file", status="processed", **known)

    def _shown(self, batch):
        answered = sum(code == 200 for _, code, _ in batch.results)
        shown = self._shown_by_anthropic if batch.provider == "anthropic" else self._shown_by_openai
        return shown(batch, answered, len(batch.results) - answered)

    def _shown_by_anthropic(self, batch, answered, failed):
        from anthropic.types.beta.messages import BetaMessageBatch

        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        if batch.end:
            unrun = "canceled" if batch.end == "cancelled" else "expired"
            counts |= {"succeeded": answered, "errored": failed, unrun: len(batch.waiting)}
        else:
            counts["processing"] = batch.size
        return _checked(
            BetaMessageBatch,
            id=batch.id,
            type="message_batch",
            created_at=batch.created_at,
            expires_at=batch.created_at + 86400,
            processing_status="ended" if batch.end else "canceling" if batch.cancelled_at else "in_progress",
            request_counts=counts,
            results_url=batch.end and f"{self.url}/messages/batches/{batch.id}/results",
        )

    def _shown_by_openai(self, batch, answered, failed):
        from openai import types

        return _checked(
            types.Batch,
            id=batch.id,
            object="batch",
            endpoint="/v1/responses",
            completion_window="24h",
            created_at=int(batch.created_at),
            completed_at=int(self.now()) if batch.end == "answered" else None,
            status=_OPENAI_ENDS.get(batch.end) or ("cancelling" if batch.cancelled_at else "in_progress"),
            metadata=batch.metadata,
            errors=batch.end and batch.error and {"object": "list", "data": [batch.error]},
            request_counts={"total": batch.size, "completed": answered, "failed": failed},
            **{f"{kind}_file_id": id for kind, id in batch.files.items()},
        )


def _checked(sdk_type, **fields):
    return sdk_type.model_validate(fields).model_dump(mode="json")


def _request(path, body):
    request = Request(body)
    request.path = path
    return request


def _error(code, message):
    kind = {404: "not_found_error", 429: "rate_limit_error"}.get(code, "invalid_request_error")
    return status(code, {"type": "error", "error": {"type": kind, "message": message}})


def _jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


class _Recorder:
    """Stands for a connection, and keeps what an entry answers."""

    def __init__(self, api=None, request=None):
        self._api, self.asked, self.wfile, self.code = api, request, io.BytesIO(), None

    def begin(self, code, length, headers=None):
        self.code = code

    def bill(self, input, output, tier):
        return self._api.bill(self.asked, input, output, batched=True)


class _BatchHandler(_Handler):
    def do_POST(self):
        api = self.server.owner
        api.keys.add(self.headers["Authorization"] or self.headers["X-Api-Key"])
        if not re.match("/v1/(files|batches|messages/batches)", self.path):
            return super().do_POST() if self.command == "POST" else super().do_GET()
        length = int(self.headers["Content-Length"] or 0)
        if len(body := self.rfile.read(length)) < length:
            return None
        name, carry_out = api.route(self, body)
        if not api.passes(f"before {name}", self):
            return None
        carry_out()(answer := _Recorder())
        if not api.passes(f"after {name}", self):
            return None
        data = answer.wfile.getbuffer()
        self.begin(answer.code, len(data))
        self.wfile.write(data[: len(data) // 2])
        if name == "results":
            self.wfile.flush()
            if not api.passes("during results", self):
                return None
        return self.wfile.write(data[len(data) // 2 :])

    do_GET = do_DELETE = do_POST

    def bill(self, input, output, tier):
        api = self.server.owner
        with api._lock:
            api.sent[last_text(self.asked)] += 1
            return api.bill(self.asked, input, output, batched=False)

    def date_time_string(self, timestamp=None):
        return super().date_time_string(self.server.owner.now())
