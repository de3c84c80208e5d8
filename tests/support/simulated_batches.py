"""A provider's batch API for the rig. Errands run the worker's real code, a step at a time, against its ledger."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace, coroutine
from unittest import mock

import msgspec

from tickwork.common.records import Step, Usage
from tickwork.workers.agents import batching, prices
from tickwork.workers.agents.spending import Meter
from tickwork.workers.agents.wires.batches import BatchError, Encoded, Progress, Result
from tickwork.workers.agents.wires.wire import Counts, Request
from tickwork.workers.protocol import Deferred, Failure, Finished, PermitRequest, Price
from tickwork.workers.turn.attempt import Failed

AGENT = {"provider": "anthropic", "model": "scripted", "inputUsdPerMtok": 3, "outputUsdPerMtok": 15}
PRICE = Price(3, 15)
BATCH_PRICE = Price(1.5, 7.5)


def defer(flight, name, tokens=100, steps=(), cut_at=0):
    """The turn leaves its next call, which the provider knows by this name, to a batch."""
    asking = PermitRequest(flight.go.run, tokens, billing="priced", price=BATCH_PRICE, cut_at=cut_at, batch=True)
    request = msgspec.msgpack.encode(Request("", "", [Step("user", name)], []))
    flight.end("suspended", steps=steps, deferred=Deferred(asking, request))


@dataclass(eq=False)
class Batch:
    """`waiting` has the name and the output limit of each call that has not run, by its number."""

    id: str
    label: str
    size: int
    waiting: dict
    results: list = field(default_factory=list)
    ended: bool = False
    cancelled: bool = False
    deleted: bool = False
    rejection: Failure | None = None


@coroutine
def _pause():
    """The worker may die here."""
    yield


class Provider:
    """Like Anthropic, it shows a batch's label only once the batch has ended. `use` gives a call's tokens."""

    who = "The provider"

    def __init__(self, use=lambda name, limit: (100, 10)):
        self.batches = {}
        self.ledger = []
        """The name and the usage of each call that was billed."""
        self.errors = {}
        """By operation: what it raises next."""
        self.on_create = self.on_answer = lambda *_: None
        self._use = use

    @property
    def running(self):
        return [batch for batch in self.batches.values() if batch.label and not batch.ended]

    @property
    def usd(self):
        return sum(usage.cost_usd for _, usage in self.ledger)

    def add(self, label, calls):
        """With no label, it is another program's."""
        batch = Batch(f"batch{len(self.batches)}", label, len(calls), dict(calls))
        self.batches[batch.id] = batch
        return batch

    def answer(self, batch, count=None, *, refused=False):
        for number in list(batch.waiting)[:count]:
            name, limit = batch.waiting.pop(number)
            used = self._use(name, limit)
            batch.results.append(Result(number, name.encode(), None if refused else Counts(*used, tier="batch")))
            if not refused:
                self.ledger.append((name, usage := Usage(*used, BATCH_PRICE.of(*used))))
                self.on_answer(name, usage)

    def finish(self):
        for batch in self.running:
            self.answer(batch)
            batch.ended = True

    @contextmanager
    def installed(self):
        async def imported(_name):
            return SimpleNamespace(BatchWire=lambda _: self, BatchError=BatchError)

        async def look_up(meter):
            meter.rates = prices.of_agent(meter._agent, ())

        with (
            mock.patch.multiple(batching, imported=imported, credentials_of=lambda *_: None),
            mock.patch.object(Meter, "look_up", look_up),
        ):
            yield self

    def advance(self, errand):
        """Have a worker take one step of an errand."""
        pool, run = errand.pool, errand.go.run

        async def tell(news):
            errand.awaits_answer = True
            pool.events.append(msgspec.msgpack.decode(msgspec.msgpack.encode(news), type=type(news)))
            await _pause()

        if not errand.steps:
            secrets = SimpleNamespace(redact=lambda text, **_: text)
            surroundings = SimpleNamespace(storable=lambda text, _: text)
            attempt = SimpleNamespace(go=errand.go, tell=tell, secrets=secrets, surroundings=surroundings)
            errand.steps = batching.run_errand(attempt, errand.go.errand)
        try:
            errand.steps.send(None)
        except (StopIteration, Failed) as end:
            pool.errands.remove(errand)
            failure = getattr(end, "failure", None)
            pool.events.append(Finished(run, 0, 0, "failed" if failure else "skipped", failure=failure))

    def serve(self, pool):
        """Take each errand as far as it goes before the leader's next tick."""
        for errand in list(pool.errands):
            while errand in pool.errands and not errand.awaits_answer:
                self.advance(errand)

    # What `BatchWire` does

    async def encode(self, request, _keys, output_limit):
        name = request.steps[-1].content
        return Encoded(msgspec.json.encode([name, output_limit]), kind=name.partition("#")[2] or "usual")

    async def create(self, _keys, label, _kind, calls):
        await self._reach("create")
        self.on_create(batch := self.add(label, {number: msgspec.json.decode(body) for number, body in calls}))
        await self._reach("created")
        return self._progress(batch)

    async def find(self, _keys, label, _since, count, known):
        await self._reach("find")
        alike = [batch for batch in self.batches.values() if batch.size == count and batch.id not in known]
        if ours := [batch for batch in alike if batch.ended and batch.label == label]:
            return self._progress(ours[0])
        if not all(batch.ended for batch in alike):
            raise BatchError(Failure("transport", "A batch that may be ours is still running."), in_doubt=True)
        return None

    async def poll(self, _keys, id):
        await self._reach("poll")
        return self._progress(self.batches[id])

    async def cancel(self, _keys, id):
        await self._reach("cancel")
        self.batches[id].cancelled = True
        await self._reach("cancelled")
        return self._progress(self.batches[id])

    async def results(self, _keys, id):
        assert not self.batches[id].deleted, "Its results were deleted before they were stored."
        for result in self.batches[id].results:
            await self._reach("results")
            yield result

    async def delete(self, _keys, id):
        await self._reach("delete")
        self.batches[id].deleted = True
        await self._reach("deleted")

    async def _reach(self, point):
        await _pause()
        if error := self.errors.pop(point, None):
            raise error

    def _progress(self, batch):
        return Progress(batch.id, batch.ended, batch.cancelled, len(batch.results), batch.rejection)
