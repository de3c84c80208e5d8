"""The Python API for asyncio. Each method calls the `Scheduler` method of the same name on another thread."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from contextvars import copy_context
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ..common import cancellation
from ..common.cancellation import Cancellation
from ..scheduler.service import Scheduler
from . import python

P = ParamSpec("P")
T = TypeVar("T")

_CALLS_AT_ONCE = 4
_WAITS_AT_ONCE = 128
_ITEMS_AT_ONCE = 200


class Threads:
    """Two thread pools, one for quick calls and one for long waits, so that a wait never delays a quick call."""

    def __init__(self) -> None:
        self.calls = ThreadPoolExecutor(_CALLS_AT_ONCE, "tickwork-call")
        self._waits = ThreadPoolExecutor(_WAITS_AT_ONCE, "tickwork-wait")
        self._waiting: set[Cancellation] = set()

    async def call(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.calls.submit(copy_context().run, work))

    async def wait(self, scheduler: Scheduler, work: Callable[[], T]) -> T:
        """Run blocking `work`. Cancelling this coroutine ends its wait, and requeues the turns that it was running."""
        own = Cancellation()

        def block() -> T:
            if own.cancelled:
                raise CancelledError
            cancellation.current.set(own)
            with closing(scheduler):
                return work()

        self._waiting.add(own)
        try:
            # `submit` blocks until a new thread has started, which is slow among many busy ones, so keep it off the
            # loop.
            waiting = await self.call(partial(self._waits.submit, copy_context().run, block))
            return await asyncio.wrap_future(waiting)
        finally:
            own.cancel()
            self._waiting.discard(own)

    def close(self) -> None:
        """Ends every wait, and blocks until the threads have ended."""
        for each in list(self._waiting):
            each.cancel()
        self.calls.shutdown()
        self._waits.shutdown(cancel_futures=True)


def _call(
    method: Callable[Concatenate[Scheduler, P], T], *, waits: bool = False
) -> Callable[Concatenate["AsyncScheduler", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncScheduler", /, *args: P.args, **kwargs: P.kwargs) -> T:
        scheduler = await self._scheduler()
        work = partial(method, scheduler, *args, **kwargs)
        return await (self._threads.wait(scheduler, work) if waits else self._threads.call(work))

    return call


def _iterate(
    method: Callable[Concatenate[Scheduler, P], Iterator[T]],
) -> Callable[Concatenate["AsyncScheduler", P], AsyncIterator[T]]:
    @wraps(method)
    async def iterate(self: "AsyncScheduler", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items = await _call(method)(self, *args, **kwargs)
        while part := await self._threads.call(lambda: list(islice(items, _ITEMS_AT_ONCE))):
            for item in part:
                yield item

    return iterate


class AsyncScheduler:
    """`Scheduler`, with calls to await. Cancelling ends a wait. Any other call that has begun runs to its end."""

    def __init__(self, state_dir: str | Path | None = None) -> None:
        self._threads = Threads()
        # Opening may have to migrate a large database.
        self._opened: Future[Scheduler] = self._threads.calls.submit(python.Scheduler, state_dir)

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.close)

    async def __aenter__(self) -> Self:
        try:
            await self._scheduler()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Self]:
        """Fire schedules for as long as the block lasts. If it is cancelled, running turns are queued again at once."""
        scheduler, stack = await self._scheduler(), ExitStack()
        # Use one thread, so that the exit runs after the entry even if the entry was cancelled.
        thread = ThreadPoolExecutor(1, "tickwork-serving")
        hurry, context = Cancellation(), copy_context()
        context.run(cancellation.current.set, hurry)
        try:
            await asyncio.wrap_future(thread.submit(context.run, stack.enter_context, scheduler.serving()))
            yield self
        except (asyncio.CancelledError, KeyboardInterrupt):
            hurry.cancel()
            raise
        finally:
            ending = thread.submit(stack.close)
            thread.shutdown(wait=False)
            try:
                await asyncio.shield(asyncio.wrap_future(ending))
            finally:
                hurry.cancel()

    async def _scheduler(self) -> Scheduler:
        if not self._opened.done():
            await asyncio.shield(asyncio.wrap_future(self._opened))
        return self._opened.result()

    create = _call(Scheduler.create)
    ensure = _call(Scheduler.ensure)
    create_many = _call(Scheduler.create_many)
    load = _call(Scheduler.load)
    dry_run = _call(Scheduler.dry_run)
    dry_run_watch = _call(Scheduler.dry_run_watch)
    get = _call(Scheduler.get)
    list = _call(Scheduler.list)
    runs = _call(Scheduler.runs)
    steps = _call(Scheduler.steps)
    chain = _call(Scheduler.chain)
    reply = _call(Scheduler.reply)
    approvals = _call(Scheduler.approvals)
    approval = _call(Scheduler.approval)
    approve = _call(Scheduler.approve)
    deny = _call(Scheduler.deny)
    diff = _call(Scheduler.diff)
    discard = _call(Scheduler.discard)
    results = _iterate(Scheduler.results)
    results_csv = _iterate(Scheduler.results_csv)
    write_results = _call(Scheduler.write_results)
    group = _call(Scheduler.group)
    edit = _call(Scheduler.edit)
    cancel = _call(Scheduler.cancel)
    pause = _call(Scheduler.pause)
    resume = _call(Scheduler.resume)
    edit_group = _call(Scheduler.edit_group)
    pause_group = _call(Scheduler.pause_group)
    cancel_group = _call(Scheduler.cancel_group)
    resume_group = _call(Scheduler.resume_group)
    start = _call(Scheduler.start)
    prune = _call(Scheduler.prune)
    sessions = _call(Scheduler.sessions)
    session = _call(Scheduler.session)
    delete_session = _call(Scheduler.delete_session)
    run = _call(Scheduler.run, waits=True)
    land = _call(Scheduler.land, waits=True)
    wait = _call(Scheduler.wait, waits=True)
    drain = _call(Scheduler.drain, waits=True)
    trial = _call(Scheduler.trial, waits=True)
    tick = _call(Scheduler.tick, waits=True)
