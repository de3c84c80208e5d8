"""What every kind of pool promises. A subclass gives the fixtures `cluster` and `python_path`."""

import itertools
import os
import signal
import time
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from support.servers import PATIENCE_SECONDS
from support.worker_process import SLOT, is_alive
from tickwork.common.records import Options
from tickwork.workers.pool import pool
from tickwork.workers.pool.pool import CannotBoot, Died, Pool, Sizes
from tickwork.workers.protocol import Batch, Finished, Go, Setup, Stop, TurnSpec
from tickwork.workers.specs import Agent, FetchSettings


class Assigned(NamedTuple):
    run: int
    worker: str
    pid: int
    child: int | None = None


class Driver:
    """Does to a real pool what the tick does."""

    def __init__(self, directory, cluster):
        self.events = []
        self._directory = directory
        self._numbers = itertools.count(1)
        agents = {"remind": Agent(), "shell": Agent()}
        # With so rare a beat, no worker counts as lagging on a busy machine.
        self._setup = Setup(str(directory), "UTC", 600_000, agents, {}, FetchSettings(), True, ())
        self._sizes = Sizes(count=2, memory_bytes=1 << 40, stale_s=600, idle_s=600, cluster=cluster)
        self.pool = Pool(self._setup, self._sizes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pool.close()
        self.until(lambda: self.pool.gone)

    def resize(self, *, beat_ms=600_000, **sizes):
        """The pool reviews its workers once a beat."""
        self._setup = replace(self._setup, beat_ms=beat_ms)
        self._sizes = replace(self._sizes, **sizes)
        self.pool.configure(self._setup, self._sizes)

    def until(self, probe):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            self.events += self.pool.receive()
            if found := probe():
                return found
            assert time.monotonic() < deadline, (self.pool.problem, self.events[-3:])
            self.pool.wait(0.01, None)

    def start(self, session, message="hello", *, agent="remind", isolated=False, urgent=False):
        def has_room():
            if isolated:
                self.pool.want_isolated()
            return self.pool.room(isolated=isolated) != 0

        self.until(has_room)
        run = next(self._numbers)
        worker, pid = self.pool.assign(session, urgent=urgent, isolated=isolated)
        batch = Batch(session, f"s-{session}", [TurnSpec("t-1", agent, message, Options(), "user")])
        self.pool.send({worker: [batch, Go(session, run, f"r-{run}", SLOT, 1, 600_000)]})
        return Assigned(run, worker, pid)

    def run(self, session, *message, **how):
        turn = self.start(session, *message, **how)
        assert self.finished(turn).end == "replied"
        return turn

    def hang(self, session, background="sleep 600", **how):
        """A turn that is under way, with a process in the background."""
        note = self._directory / f"pid-{next(self._numbers)}"
        turn = self.start(session, f"({background} & echo $! > {note}); sleep 600", agent="shell", **how)
        return turn._replace(child=int(self.until(lambda: note.exists() and note.read_text())))

    def stop(self, turn):
        self.pool.send({turn.worker: [Stop(turn.run)]})
        return self.finished(turn)

    def finished(self, turn):
        return self.until(lambda: next((e for e in self.events if type(e) is Finished and e.run == turn.run), None))

    def died(self, turn):
        """By then, nothing of the worker may be alive."""
        died = self.until(lambda: next((e for e in self.events if type(e) is Died and e.worker == turn.worker), None))
        assert not is_alive(turn.pid)
        assert not (turn.child and is_alive(turn.child))
        return died

    def workers(self):
        return self.pool.usage()[0]

    def grow(self):
        """Session 1 keeps the first worker busy, and a second worker is ready."""
        busy = self.hang(1)
        self.until(lambda: self.run(100 + next(self._numbers), urgent=True).worker != busy.worker)
        return busy


class PoolSuite:
    @pytest.fixture
    def driver(self, tmp_path, cluster):
        with Driver(tmp_path, cluster) as driver:
            yield driver

    def test_pool_grows_only_when_busy_and_up_to_its_count_then_retires_all_but_one(self, driver):
        assert len({driver.run(session).worker for session in range(10, 15)}) == 1
        assert driver.workers() == 1
        busy = [driver.grow(), *(driver.hang(session) for session in range(3, 7))]
        assert len({each.worker for each in busy}) == driver.workers() == 2
        driver.resize(beat_ms=20, idle_s=0)
        assert [driver.stop(each).end for each in busy] == ["stopped"] * 5
        (retired,) = driver.until(lambda: [event for event in driver.events if type(event) is Died])
        assert retired.reason == "stopped"
        assert driver.run(7).worker in {each.worker for each in busy} - {retired.worker}
        assert driver.workers() == 1

    def test_session_stays_on_its_worker_until_newer_sessions_push_its_pin_out(self, driver, monkeypatch):
        monkeypatch.setattr(pool, "PINS_KEPT", 3)
        busy = driver.grow()
        pinned = driver.hang(3)
        assert pinned.worker != busy.worker
        driver.stop(busy)
        for newer in range(10, 20):
            assert driver.run(newer).worker == busy.worker
            assert driver.run(3).worker == pinned.worker
        for newer in range(20, 23):
            driver.run(newer)
        assert driver.run(3).worker == busy.worker

    def test_isolated_turn_gets_a_worker_to_itself(self, driver):
        driver.resize(count=1)
        shared, isolated = driver.hang(1), driver.hang(2, isolated=True)
        driver.pool.want_isolated()
        assert driver.pool.room(isolated=True) == 0
        assert driver.run(3).worker == shared.worker != isolated.worker
        os.kill(isolated.pid, signal.SIGKILL)
        assert driver.died(isolated).reason == "exited"
        assert is_alive(shared.child)

    def test_asking_for_room_starts_nothing_and_wanting_a_worker_twice_starts_one(self, driver):
        driver.run(1)
        assert [driver.pool.room(isolated=True) for _ in range(3)] == [0, 0, 0]
        assert driver.workers() == 1
        driver.pool.want_isolated()
        driver.pool.want_isolated()
        assert driver.until(lambda: driver.pool.room(isolated=True)) == 1
        assert driver.workers() == 2

    def test_dead_worker_is_reported_once_its_processes_are_dead_and_is_replaced(self, driver):
        turn = driver.hang(1)
        os.kill(turn.pid, signal.SIGKILL)
        died = driver.died(turn)
        assert (died.reason, died.was_ready) == ("exited", True)
        assert "(signal 9)" in died.message
        assert driver.run(1).worker != turn.worker

    def test_silent_worker_is_killed(self, driver):
        turn = driver.hang(1)
        os.kill(turn.pid, signal.SIGSTOP)
        driver.resize(beat_ms=20, stale_s=0.05)
        assert driver.died(turn).reason == "silent"

    def test_worker_that_does_not_stop_a_turn_is_killed(self, driver, monkeypatch):
        monkeypatch.setattr(pool, "STUCK_AFTER_S", 0)
        turn = driver.hang(1)
        os.kill(turn.pid, signal.SIGSTOP)
        driver.resize(beat_ms=20)
        driver.pool.send({turn.worker: [Stop(turn.run)]})
        assert driver.died(turn).reason == "stuck"

    def test_session_moves_off_a_worker_that_has_stopped_beating(self, driver):
        turn = driver.grow()
        os.kill(turn.pid, signal.SIGSTOP)
        driver.resize(beat_ms=20)
        driver.until(lambda: driver.pool.assign(1, urgent=True, isolated=False)[0] != turn.worker)
        assert is_alive(turn.child)

    def test_oversize_worker_is_killed(self, driver):
        turn = driver.hang(1)
        driver.resize(beat_ms=20, memory_bytes=1 << 20)
        died = driver.died(turn)
        assert died.reason == "memory"
        assert "workers.memoryMb (1)" in died.message

    def test_workers_that_cannot_boot_are_not_restarted_in_silence(self, driver, python_path):
        def complaint():
            try:
                return driver.until(lambda: "a worker on" in (driver.pool.problem or "") and driver.pool.problem)
            except CannotBoot as error:
                return str(error)

        breaker = python_path / "sitecustomize.py"
        breaker.write_text("import os, sys\nif '--multiprocessing-fork' in sys.orig_argv: os._exit(3)")
        try:
            assert "exit code 3" in complaint()
        finally:
            breaker.unlink()
        assert not any(event.was_ready for event in driver.events)

    def test_frames_larger_than_the_pipe_pass_in_both_directions_at_once(self, driver):
        driver.resize(count=1)
        worker = driver.run(1).worker
        texts = [f"{run} {'é' * 15_000}" for run in range(100)]
        for first in (1000, 2000, 3000):
            batch = Batch(1, "s-1", [TurnSpec("t-1", "remind", text, Options(), "user") for text in texts])
            driver.pool.send({worker: [batch, *(Go(1, first + n, "r-1", SLOT, 1, 600_000) for n in range(100))]})
        driver.finished(Assigned(3099, worker, 0))
        assert [event.reply for event in driver.events[1:]] == texts * 3

    def test_closing_kills_every_turn_and_starts_nothing_more(self, driver):
        turn = driver.hang(1)
        driver.pool.close()
        assert driver.died(turn).reason == "stopped"
        assert driver.pool.gone
        assert driver.pool.room(isolated=False) == driver.pool.room(isolated=True) == 0
