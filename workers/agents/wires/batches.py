"""The batch APIs of Anthropic and OpenAI. Import it in a thread.

pydantic-ai encodes each call and decodes each result. The SDKs do the rest, since the library can neither label nor
list batches, and reads all of a batch's results into memory.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, cast

import msgspec
from pydantic_ai.models import Model
from pydantic_ai.models.batch import BatchRequest, BatchResult
from pydantic_ai.settings import ModelSettings
from yarl import URL

from ....common import limits
from ....common.stamps import now_ms
from ...protocol import Failure
from ...providers import BATCH_TIER
from . import network, wire
from .hosted import HostedWire
from .network import NoAnswer, Received
from .wire import Counts, Credentials, Refusal, Request, Response, as_object

_ANSWER_S = 120
"""How long the provider may take over a small request, or stay silent during a download."""
_UPLOAD_S = 900
_PAGE = 100
_CLOCK_SLACK_MS = 60_000
_VERSION = "anthropic-version"
_RESPONSES = "/v1/responses"
_NOT_FOR_BATCHES = ("timeout", "extra_headers", "service_tier", "speed")
"""Suffixes of the settings that a batch drops. A batch has one set of headers, and is a tier of its own."""


class Encoded(NamedTuple):
    """One encoded call, without the API key. All calls in a batch must have the same `kind`."""

    body: bytes
    kind: str


class Progress(NamedTuple):
    """Anthropic counts nothing as `answered` until the end. With a `rejection`, the batch ended and ran no call."""

    id: str
    ended: bool
    cancelling: bool
    answered: int
    rejection: Failure | None = None


class Result(NamedTuple):
    """`body` is for `decode`. `counts` is what was billed, or None if the call was refused."""

    call: int
    body: bytes
    counts: Counts | None


@dataclass(eq=False)
class BatchError(Exception):
    failure: Failure
    in_doubt: bool = False
    """The batch may exist all the same."""
    status: int = 0

    @property
    def gone(self) -> bool:
        """The provider has no such batch or results, so asking again will not help."""
        return self.status == 404


class _Kind(msgspec.Struct):
    model: str
    betas: list[str] = []
    version: str | None = None


class BatchWire(HostedWire):
    """A `label` names one batch among all that use the key. It has up to 40 letters and digits.

    No request is retried. All but `create` are safe to repeat.
    """

    async def encode(self, request: Request, credentials: Credentials, output_limit: int | None) -> Encoded | None:
        """None if a batch cannot take the call. An ordinary call will then either pass, or say what is wrong."""
        self._begin_call(credentials.headers)
        try:
            model, call, version = await self._batch_request(request, credentials, output_limit)
            encoded = await model.batch_encode(call)
        except Exception:
            return None
        kind = _Kind(model.model_name, json.loads(encoded.group).get("betas", []), version)
        return Encoded(encoded.body.encode(), msgspec.json.encode(kind).decode())

    async def decode(self, body: bytes, request: Request, credentials: Credentials, limit: int | None) -> Response:
        """What `send` would have given. `limit` is the output limit with which the call was encoded."""
        line = json.loads(body)
        result, answer = _read(line)
        received = Received(200, {}, json.dumps(answer)) if answer else Received(0, {}, "")
        native = False
        try:
            model, call, _ = await self._batch_request(request, credentials, limit)
            native = call.model_request_parameters.output_mode == "native"
            response = self._answered(model.batch_decode(result, call), received, schema_sent=native)
        except Exception as error:
            response = self._failed(error, received, limit, schema_sent=native)
        return response._replace(counts=response.counts and response.counts._replace(tier=BATCH_TIER))

    async def _batch_request(
        self, request: Request, credentials: Credentials, output_limit: int | None
    ) -> tuple[Model, BatchRequest, str | None]:
        model = await self._model(credentials)
        messages, settings, parameters = self._converted(model, request, credentials, output_limit)
        if version := settings.get("extra_headers", {}).get(_VERSION):
            model = _at_version(model, version)
        kept = cast(ModelSettings, _for_batch(dict(settings)))
        call = BatchRequest(custom_id="", messages=messages, model_settings=kept, model_request_parameters=parameters)
        return model, call, version

    async def create(
        self, credentials: Credentials, label: str, kind: str, calls: Sequence[tuple[int, bytes]]
    ) -> Progress:
        """After an error that is `in_doubt`, use `find` before sending these calls again."""
        named = [(f"{label}-{number}", body) for number, body in calls]
        api = None
        try:
            async with self._api(credentials, _UPLOAD_S) as api:
                return await api.create(label, msgspec.json.decode(kind, type=_Kind), named)
        except BatchError as error:
            # Only a 4xx says that a request had no effect. A gateway may give up on one that the provider then takes.
            refused = error.failure.hold == "unreachable" or (300 <= error.status < 500 and error.status != 408)
            if api and api.upload and refused:
                with suppress(BatchError):
                    async with self._api(credentials) as again:
                        await again.delete_files(api.upload)
                        api.upload = None
            # If the upload is left over, the caller must use `find`, which deletes it.
            error.in_doubt = api is not None and (not refused or api.upload is not None)
            raise

    async def find(
        self, credentials: Credentials, label: str, since: int, count: int, known: Collection[str]
    ) -> Progress | None:
        """The batch of `count` calls that may have been created after `since`. `known` are the ids of our others.

        While Anthropic runs a batch that could be ours or another program's, this raises an error that is `in_doubt`.
        """
        async with self._api(credentials, _UPLOAD_S) as api:
            return await api.find(label, since, count, known)

    async def poll(self, credentials: Credentials, id: str) -> Progress:
        async with self._api(credentials) as api:
            return api.progress(await api.batches.retrieve(id))

    async def cancel(self, credentials: Credentials, id: str) -> Progress:
        try:
            async with self._api(credentials) as api:
                return api.progress(await api.batches.cancel(id))
        except BatchError:
            # Providers refuse to cancel a batch twice, or one that has just ended.
            progress = await self.poll(credentials, id)
            if progress.ended or progress.cancelling:
                return progress
            raise

    async def results(self, credentials: Credentials, id: str) -> AsyncIterator[Result]:
        """The results of an ended batch, in any order. A call with no result was not run, and cost nothing."""
        async with self._api(credentials) as api:
            batch = await api.batches.retrieve(id)
        progress, answered = api.progress(batch), 0
        try:
            for path in api.result_paths(batch):
                async with aclosing(api.lines(path)) as lines:
                    async for text in lines:
                        line = wire.parse(text.decode(errors="replace"))
                        result, answer = _read(line)
                        number = result.custom_id.rpartition("-")[2]
                        if result.body and number.isdecimal():
                            answered += result.status == "succeeded"
                            yield Result(int(number), text, _billed(answer) if answer else None)
        except (NoAnswer, TimeoutError) as error:
            raise self._error(error, Received(0, {}, "")) from None
        # A call that was answered but is taken for not run would be paid for twice.
        if answered < progress.answered or not progress.ended:
            raise BatchError(Failure("transport", f"{self.who} sent only {answered} of the results of batch {id}."))

    async def delete(self, credentials: Credentials, id: str) -> None:
        """Delete the files of a batch that has ended. Its results cannot be read after that."""
        async with self._api(credentials) as api:
            await api.delete(id)

    @asynccontextmanager
    async def _api(self, credentials: Credentials, seconds: int = _ANSWER_S) -> AsyncIterator["_Anthropic | _OpenAI"]:
        """Bounds the time of the block, and turns whatever goes wrong in it into a `BatchError`."""
        headers = {**self._agent.params.get("extra_headers", {}), **credentials.headers}
        seen = self._begin_call(headers)
        try:
            client = cast(Any, await self._model(credentials)).client.with_options(max_retries=0)
            kind = _Anthropic if self._provider.library_name == "anthropic" else _OpenAI
            async with asyncio.timeout(seconds):
                yield kind(self.who, client, headers, seen)
        except BatchError:
            raise
        except Exception as error:
            raise self._error(error, seen.received) from None

    def _error(self, error: Exception, received: Received) -> BatchError:
        if isinstance(error, TimeoutError):
            error = NoAnswer(wire.broke_off(self.who, "its batch API gave no answer in time"))
        refusal = self._failed(error, received, None, schema_sent=False).outcome
        assert isinstance(refusal, Refusal)
        return BatchError(refusal.failure, status=refusal.status)


@dataclass
class _Api:
    """One provider's batch API, for the length of one operation."""

    who: str
    client: Any
    headers: dict[str, str]
    seen: Any
    """Its `received` is the latest response."""
    upload: str | None = None
    """The file that `create` has uploaded."""

    async def delete_files(self, *ids: str) -> None:
        from openai import NotFoundError

        for id in ids:
            with suppress(NotFoundError):
                await self.client.files.delete(id)

    async def listed(self, listing: Any, since: int) -> AsyncIterator[Any]:
        """What the provider made after `since`, by its clock or ours. Its lists have the newest first."""
        page = await listing
        with suppress(ValueError):
            theirs = parsedate_to_datetime(self.seen.received.headers.get("date", "")).timestamp()
            since += min(0, round(theirs * 1000) - now_ms())
        async for each in page:
            seconds = each.created_at if isinstance(each.created_at, int) else each.created_at.timestamp()
            if seconds * 1000 < since - _CLOCK_SLACK_MS:
                return
            yield each

    async def lines(self, path: str) -> AsyncGenerator[bytes]:
        """Download a file a line at a time. The SDKs' transport would hold all of it, and takes only a few MiB."""
        given = {**self.client.auth_headers, **self.client.default_headers, **self.headers}
        headers = {name.lower(): value for name, value in given.items() if isinstance(value, str)}
        url = URL(f"{str(self.client.base_url).rstrip('/')}/{path}", encoded=True)
        if url.user:
            del headers["authorization"]  # As in the SDKs, a password in the address takes the key's place.
        async with (
            asyncio.timeout(_ANSWER_S) as silence,
            network.opened(self.who, "GET", url, headers, None) as response,
        ):
            if response.status != 200:
                status, said, body = await network.whole(self.who, response)
                raise NoAnswer(Response(wire.read(self.who, status, said, wire.error_in(wire.parse(body)), body)))
            silence.reschedule(None)
            rest = b""
            while chunk := await asyncio.wait_for(response.content.readany(), _ANSWER_S):
                *whole, rest = (rest + chunk).split(b"\n")
                for line in whole:
                    yield line
                if len(rest) > limits.MODEL_ANSWER_BYTES:
                    raise NoAnswer(wire.garbled(self.who, "sent a result that is too long."))
            yield rest


class _Anthropic(_Api):
    @property
    def batches(self) -> Any:
        return self.client.beta.messages.batches

    async def create(self, label: str, kind: _Kind, calls: Sequence[tuple[str, bytes]]) -> Progress:
        requests = [{"custom_id": name, "params": json.loads(body)} for name, body in calls]
        headers = {_VERSION: kind.version, "anthropic-beta": ",".join(kind.betas)}
        sent = {name: value for name, value in headers.items() if value}
        return self.progress(await self.batches.create(requests=requests, extra_headers=sent))

    async def find(self, label: str, since: int, count: int, known: Collection[str]) -> Progress | None:
        """Anthropic's batches have no label. The ids of their calls do, but can be read only once the batch ends."""
        running = None
        async for batch in self.listed(self.batches.list(limit=_PAGE), since):
            tally = batch.request_counts
            size = tally.processing + tally.succeeded + tally.errored + tally.canceled + tally.expired
            if size != count or batch.id in known or batch.archived_at:
                continue
            if batch.processing_status != "ended":
                running = batch.id
                continue
            async with aclosing(self.lines(*self.result_paths(batch))) as lines:
                if json.loads(await anext(lines))["custom_id"].rpartition("-")[0] == label:
                    return self.progress(batch)
        if running:
            message = f"{self.who} runs batch {running}, which may be ours. That will show once it has ended."
            raise BatchError(Failure("transport", message), in_doubt=True)
        return None

    def progress(self, batch: Any) -> Progress:
        status = batch.processing_status
        return Progress(batch.id, status == "ended", status == "canceling", batch.request_counts.succeeded)

    def result_paths(self, batch: Any) -> list[str]:
        """The batch's own `results_url` would lead past a gateway, and take the key to an address not chosen."""
        return [f"v1/messages/batches/{batch.id}/results"]

    async def delete(self, id: str) -> None:
        """The calls went inline, so there are no files."""


class _OpenAI(_Api):
    @property
    def batches(self) -> Any:
        return self.client.batches

    async def create(self, label: str, kind: _Kind, calls: Sequence[tuple[str, bytes]]) -> Progress:
        lines = b"\n".join(
            msgspec.json.encode({"custom_id": name, "method": "POST", "url": _RESPONSES, "body": msgspec.Raw(body)})
            for name, body in calls
        )
        self.upload = (await self.client.files.create(file=(_file_name(label), lines), purpose="batch")).id
        batch = await self.batches.create(
            input_file_id=self.upload, endpoint=_RESPONSES, completion_window="24h", metadata={"tickwork": label}
        )
        return self.progress(batch)

    async def find(self, label: str, since: int, count: int, known: Collection[str]) -> Progress | None:
        if found := await self._labelled(label, since):
            return found
        files = self.listed(self.client.files.list(purpose="batch", order="desc", limit=_PAGE), since)
        await self.delete_files(*[file.id async for file in files if file.filename == _file_name(label)])
        # A request that was on its way may have made the batch meanwhile. With its file gone, none can from now on.
        return await self._labelled(label, since)

    async def _labelled(self, label: str, since: int) -> Progress | None:
        async for batch in self.listed(self.batches.list(limit=_PAGE), since):
            if (batch.metadata or {}).get("tickwork") == label:
                return self.progress(batch)
        return None

    def progress(self, batch: Any) -> Progress:
        if not batch.id:
            raise ValueError("the batch has no id")  # This SDK fills in None for whatever an answer lacks.
        ended = batch.status in ("completed", "failed", "expired", "cancelled")
        answered = batch.request_counts.completed if batch.request_counts else 0
        rejection = self._rejection(batch) if batch.status == "failed" else None
        return Progress(batch.id, ended, batch.status == "cancelling", answered, rejection)

    def _rejection(self, batch: Any) -> Failure:
        """OpenAI checks a batch only after it has created it."""
        errors = [error.model_dump() for error in (batch.errors and batch.errors.data) or ()]
        status = 429 if wire.first(errors).get("code") == "token_limit_exceeded" else 400
        return wire.read(self.who, status, {}, wire.first(errors), "").failure

    def result_paths(self, batch: Any) -> list[str]:
        return [f"files/{file}/content" for file in (batch.output_file_id, batch.error_file_id) if file]

    async def delete(self, id: str) -> None:
        batch = await self.batches.retrieve(id)
        await self.delete_files(*filter(None, (batch.input_file_id, batch.output_file_id, batch.error_file_id)))


def _file_name(label: str) -> str:
    return f"tickwork-{label}.jsonl"


def _for_batch(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if not name.endswith(_NOT_FOR_BATCHES)}
    return kept | {"extra_body": _for_batch(kept["extra_body"])} if "extra_body" in kept else kept


def _at_version(model: Any, version: str) -> Model:
    """The library encodes for its client's version of Anthropic's API, and takes no header with a call."""
    client = model.client.with_options(default_headers={_VERSION: version})
    return cast(Model, type(model)(model.model_name, provider=type(model.provider)(anthropic_client=client)))


def _read(line: dict[str, Any]) -> tuple[BatchResult, dict[str, Any]]:
    """A line of either provider's results, as the library wants it, and the model's answer in it, if there is one."""
    name, result, response = str(line.get("custom_id")), as_object(line.get("result")), as_object(line.get("response"))
    error = as_object(line.get("error"))
    if result.get("type") == "succeeded":
        return BatchResult(custom_id=name, status="succeeded", body=json.dumps(result)), as_object(
            result.get("message")
        )
    if response.get("status_code") == 200:
        answer = as_object(response.get("body"))
        return BatchResult(custom_id=name, status="succeeded", body=json.dumps(answer)), answer
    if result.get("type") == "errored" or response:
        return BatchResult(custom_id=name, status="errored", body=json.dumps(result or response)), {}
    if error and error.get("code") not in ("batch_expired", "batch_cancelled"):
        return BatchResult(custom_id=name, status="errored", body=json.dumps({"status_code": 500, "body": error})), {}
    return BatchResult(custom_id=name, status="canceled"), {}


def _billed(answer: dict[str, Any]) -> Counts:
    written = as_object(as_object(answer.get("usage")).get("cache_creation"))
    for_an_hour = written.get("ephemeral_1h_input_tokens") or 0
    return wire.counts(answer, {}, None)._replace(cache_write_1h=for_an_hour, tier=BATCH_TIER)
