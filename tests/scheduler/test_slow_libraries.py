"""A library that is slow to load is never loaded under the write lock, which every other task would wait for."""

import subprocess
import sys

import pytest

WATCH = """
import sys, threading, time
from tickwork import Scheduler
from tickwork.store.database import writing_threads

def watch(event, arguments):
    if event == "import" and arguments[0] in ("holidays", "jsonschema"):
        print(arguments[0], "locked" if threading.get_ident() in writing_threads else "free", flush=True)

sys.addaudithook(watch)
scheduler = Scheduler()
"""
TASK = {"agent": "remind", "userMessage": "{}", "name": "t", "when": "daily at 9"}


def loads(deployment, program):
    done = subprocess.run([sys.executable, "-c", WATCH + program], env=deployment.env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return set(done.stdout.splitlines())


@pytest.mark.parametrize(
    ("changes", "library"),
    [
        ({"exceptHolidays": "US"}, "holidays"),
        ({"schema": {"type": "object"}}, "jsonschema"),
    ],
)
def test_edit_loads_what_it_needs_first(deployment, scheduler, changes, library):
    scheduler.create(TASK)
    assert loads(deployment, f"scheduler.edit('t', {changes})") == {f"{library} free"}


def test_edit_loads_nothing_under_the_lock_for_the_options_that_stay(deployment, scheduler):
    scheduler.create(TASK | {"exceptHolidays": "US", "schema": {"type": "object"}})
    assert loads(deployment, "scheduler.edit('t', {'name': 'renamed'})") == {"holidays free"}  # To show its next slot.


def test_plain_task_loads_none_of_the_modules_for_tables_and_trials(deployment):
    program = f"scheduler.create({TASK}); scheduler.list(); print(*sys.modules, sep='\\n')"
    unused = ["requests.loading", "requests.results", "requests.trials", "requests.redoing", "validation.sources"]
    assert not loads(deployment, program) & {f"tickwork.scheduler.{name}" for name in unused}


def test_leader_loads_holidays_ahead_of_the_slot(deployment, scheduler):
    scheduler.create(TASK | {"when": "in 50 seconds", "exceptHolidays": "US"})
    program = """
with scheduler.serving():
    deadline = time.monotonic() + 20
    while "holidays.countries.united_states" not in sys.modules and time.monotonic() < deadline:
        time.sleep(0.01)
"""
    assert loads(deployment, program) == {"holidays free"}
