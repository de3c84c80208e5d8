"""A worker's part in `--by`: leave a turn's call to a batch, resume with its answer, and run the leader's errands."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from ...common import limits
from ..protocol import BatchAnswer, BatchEnd, BatchNews, Deferred, Errand, Failure, Permit
from ..specs import Agent
from ..turn.attempt import Attempt, Failed, Suspended
from ..turn.children import imported
from .attachments import Attachments
from .spending import Meter
from .wires.wire import Completion, Credentials, Request, Response, credentials_of

if TYPE_CHECKING:
    from .wires.batches import BatchWire, Progress, Result

# The leader stores each part of a batch's results before the next is read.
_PART_ANSWERS = 250
_PART_BYTES = limits.MIB
_WIRE = f"{__package__}.wires.batches"


async def call(attempt: Attempt, agent: Agent, meter: Meter, request: Request, cut_at: int) -> Response | None:
    """The answer that a batch gave to this request, or None to make an ordinary call. It may suspend the turn."""
    go = attempt.go
    if (answer := go.answer) and answer.body:
        body, answer.body = answer.body, b""  # It answers only the first call.
        meter.permit = Permit(go.run, output_limit=answer.output_limit)
        wire: BatchWire = (await imported(_WIRE)).BatchWire(agent)
        bare = request._replace(steps=[replace(step, attachments=()) for step in request.steps])
        response = await wire.decode(body, bare, credentials_of(agent, attempt.secrets), answer.output_limit)
        if not (answer.redacted and isinstance(response.outcome, Completion) and response.outcome.calls):
            return response
        go.defer = False  # The stored answer's tool calls lost a secret to redaction, so ask again directly.
    if go.defer:
        raise Suspended(Deferred(meter.permit_request(request, cut_at, batch=True), msgspec.msgpack.encode(request)))
    return None


async def run_errand(attempt: Attempt, errand: Errand) -> None:
    """Advance one batch as far as it can go now. If this fails or is cut off, the leader repeats the errand."""
    module = await imported(_WIRE)
    try:
        await _Errand(attempt, errand, module.BatchWire(errand.agent)).run()
    except module.BatchError as error:
        # Keep polling a batch that the provider does not know until it is cancelled: the key may be another account's.
        if not (error.gone and (errand.cancel or errand.collected)):
            raise Failed(error.failure) from None
        await attempt.tell(BatchNews(attempt.go.run, end="lost"))


class _Errand:
    def __init__(self, attempt: Attempt, errand: Errand, wire: "BatchWire") -> None:
        self._attempt = attempt
        self._errand = errand
        self._wire = wire
        self._run = attempt.go.run

    @property
    def _keys(self) -> Credentials:
        return credentials_of(self._errand.agent, self._attempt.secrets)

    async def run(self) -> None:
        errand, wire = self._errand, self._wire
        if errand.collected:
            return await wire.delete(self._keys, errand.provider_id) if errand.provider_id else None
        if errand.provider_id:
            progress = await wire.poll(self._keys, errand.provider_id)
            if errand.cancel and not (progress.ended or progress.cancelling):
                progress = await wire.cancel(self._keys, progress.id)
        elif found := await (self._send() if errand.calls else self._find()):
            await self._attempt.tell(BatchNews(self._run, provider_id=(progress := found).id))
        else:
            return None
        if progress.ended:
            await self._collect(progress)
            await wire.delete(self._keys, progress.id)
        return None

    async def _send(self) -> "Progress | None":
        from .wires.batches import BatchError

        try:
            kind, calls = await self._encode()
            if calls:
                return await self._wire.create(self._keys, self._errand.label, kind, calls)
            await self._end("ended")
        except (BatchError, Failed) as error:
            if isinstance(error, BatchError) and error.in_doubt:
                raise
            await self._refused(error.failure)
        return None

    async def _encode(self) -> tuple[str, list[tuple[int, bytes]]]:
        """Encode the calls that can share a batch with the first. The others go back to the leader before sending."""
        kind, calls, news, keys = "", [], BatchNews(self._run), self._keys
        while self._errand.calls:
            run, output_limit, packed = self._errand.calls.pop()
            request, encoded = msgspec.msgpack.decode(packed, type=Request), None
            with suppress(Failed):  # The call's own task will report a missing file.
                async with Attachments(self._attempt).loaded(request.attachments) as contents:
                    encoded = await self._wire.encode(request._replace(contents=contents), keys, output_limit)
            if not encoded:
                news.refused.append(run)
            elif encoded.kind == (kind := kind or encoded.kind):
                calls.append((run, encoded.body))
            else:
                news.left_out.append(run)
            await asyncio.sleep(0)  # Other turns share the loop.
        if news.refused or news.left_out:
            await self._attempt.tell(news)
        return kind, calls[::-1]

    async def _find(self) -> "Progress | None":
        errand = self._errand
        progress = await self._wire.find(self._keys, errand.label, errand.since, errand.size, errand.known)
        if not progress:
            await self._end("unsent")
        return progress

    async def _collect(self, progress: "Progress") -> None:
        if progress.rejection:
            return await self._refused(progress.rejection)
        meter = Meter(self._attempt, self._errand.agent)
        await meter.look_up()
        news, size = BatchNews(self._run), 0
        async for result in self._wire.results(self._keys, progress.id):
            self._add(news, result, meter)
            size += len(result.body)
            if size > _PART_BYTES or len(news.answers) >= _PART_ANSWERS:
                await self._attempt.tell(news)
                news, size = BatchNews(self._run), 0
        news.end = "ended"
        return await self._attempt.tell(news)

    def _add(self, news: BatchNews, result: "Result", meter: Meter) -> None:
        if not result.counts:
            news.refused.append(result.call)
            return
        usage, standard = meter.priced(result.counts), meter.priced(result.counts._replace(tier=None))
        text = result.body.decode(errors="replace")
        clean = self._attempt.secrets.redact(text, refresh=not news.answers)
        saved = (standard.cost_usd or 0) - (usage.cost_usd or 0)
        news.answers.append(
            BatchAnswer(result.call, clean.encode(), clean != text, usage if result.counts.known else None, saved)
        )

    async def _refused(self, failure: Failure) -> None:
        if failure.hold in ("busy", "unreachable"):
            await self._end("busy")
            raise Failed(failure)  # So that `status` shows the cause until the next try.
        await self._end("denied" if failure.category == "auth" else "rejected", failure.message)

    async def _end(self, end: BatchEnd, cause: str = "") -> None:
        cause = self._attempt.surroundings.storable(cause, limits.WARNING_CHARS)
        await self._attempt.tell(BatchNews(self._run, end=end, cause=cause))
