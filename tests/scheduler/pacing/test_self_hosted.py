"""The real command and its workers, against a server that has so many places and never answers 429."""

import random
import threading
import time
from collections import Counter
from contextlib import contextmanager

from support.model_server import drop, reply


class Calls:
    """Counts the calls that a server has in hand."""

    def __init__(self):
        self.now = 0
        self._lock = threading.Lock()

    @contextmanager
    def one_more(self):
        with self._lock:
            self.now += 1
            number = self.now
        yield number
        with self._lock:
            self.now -= 1


def drain(deployment, scheduler, rows, **fields):
    """Gives the outcomes of the runs."""
    scheduler.create_many({"userMessage": f"row {number}", **fields} for number in range(rows))
    deployment.run("task", "run", "--all-pending", code=None)
    return Counter(run.outcome for run in scheduler.runs(limit=10_000).items)


def test_a_server_on_loopback_gets_as_many_calls_as_it_can_work_on(deployment, scheduler, model):
    calls, full = Calls(), threading.Event()

    def work(request):
        tokens = random.Random(request.last).randint(20, 200)
        with calls.one_more() as number:
            if number == 64:
                full.set()
            full.wait(tokens / 100)
        return reply(usage={"prompt_tokens": 10, "completion_tokens": tokens})

    model.script = work
    assert drain(deployment, scheduler, 300) == {"completed": 300}
    assert full.is_set()


def test_waiting_in_the_queue_of_a_server_fails_no_task(deployment, scheduler, model):
    place = threading.Lock()

    def work(_):
        with place:
            time.sleep(2 if len(model.requests) < 7 else 0)
        return "ok"

    model.script = work
    assert drain(deployment, scheduler, 40, timeoutMs=7000) == {"completed": 40}


def test_the_limit_of_a_server_that_closes_calls_over_it_is_found(deployment, scheduler, model):
    calls = Calls()

    def work(_):
        with calls.one_more() as number:
            if number > 2:
                return drop()
            time.sleep(0.1)
        return "ok"

    model.script = work
    outcomes = drain(deployment, scheduler, 80)
    # The first call is not known to have company, and may reach the server after others.
    assert outcomes["completed"] == 80 and outcomes.total() <= 81
    assert 80 < len(model.requests) < 110


def test_a_server_that_closes_every_call_still_costs_attempts(deployment, scheduler, model):
    model.script = [drop()]
    assert drain(deployment, scheduler, 3, maxAttempts=1) == {"failed": 3}
