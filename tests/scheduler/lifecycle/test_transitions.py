"""What each event makes of each phase. Every row on the way is stored, so the schema has agreed to it."""

from typing import get_args

import pytest

from support.simulated import HOUR, START, at
from tickwork.common.records import Wait
from tickwork.scheduler.lifecycle import transitions as to
from tickwork.scheduler.writer import writing
from tickwork.store import queue, tasks
from tickwork.store.rows import Phase

WAIT = Wait("approval", "a")
EVENTS = {
    "schedule": lambda row: to.schedule(row, START + HOUR, START),
    "retry": lambda row: to.retry(row, START + 1),
    "interrupt": to.interrupt,
    "park": lambda row: to.park(row, WAIT),
    "suspend": lambda row: to.suspend(row, WAIT),
    "wake": lambda row: to.wake(row, START),
    "run_now": lambda row: to.run_now(row, START),
    "pause": lambda row: to.pause(row, running=False),
    "resume": lambda row: to.resume(row, START),
    "cancel": lambda row: to.cancel(row, START, running=False),
    "end": lambda row: to.end(row, "completed", START),
}
WAY_TO = {
    "idle": ["pause"],
    "scheduled": [],
    "ready": ["run_now"],
    "waiting": ["park"],
    "retrying": ["retry"],
    "interrupted": ["interrupt"],
    "resuming": ["suspend", "wake"],
    "suspended": ["suspend"],
}
# `=` keeps the phase, and `-` is refused.
TABLE = """
           idle       scheduled    ready        waiting    retrying     interrupted  resuming     suspended
schedule   =          =            scheduled    scheduled  scheduled    scheduled    scheduled    scheduled
retry      -          retrying     retrying     -          =            retrying     retrying     -
interrupt  -          interrupted  interrupted  -          interrupted  =            interrupted  -
park       -          waiting      waiting      -          suspended    suspended    suspended    -
suspend    -          suspended    suspended    -          suspended    suspended    suspended    -
wake       =          =            =            scheduled  =            =            =            resuming
run_now    ready      ready        =            =          resuming     resuming     =            =
pause      =          idle         idle         idle       idle         idle         idle         idle
resume     scheduled  =            =            =          =            =            =            =
cancel     =          idle         idle         idle       idle         idle         idle         idle
end        =          idle         idle         idle       idle         idle         idle         idle
"""
PHASES, *ROWS = (line.split() for line in TABLE.strip().splitlines())


def test_table_has_each_phase_and_event():
    assert set(PHASES) == set(get_args(Phase))
    assert [event for event, *_ in ROWS] == list(EVENTS)


@pytest.mark.parametrize(("event", "expected"), [(event, cells) for event, *cells in ROWS])
def test_event_takes_each_phase_where_the_table_says(rig, event, expected):
    def happen(seq, name):
        with writing(rig.store, rig.clock) as writer:
            writer.change([seq], EVENTS[name])
        row = tasks.get(rig.store, seq)
        ready = rig.store.value("SELECT ready_at NOT NULL FROM sessions WHERE seq = ?", [row.session])
        assert (queue.head(rig.store, row.session) == row) == (row.phase not in ("idle", "waiting"))
        assert ready == (row.phase not in ("idle", "waiting", "suspended"))
        return row.phase

    found = []
    for phase in PHASES:
        seq = rig.scheduler.find(rig.create(schedule=at(START + HOUR)))
        for name in WAY_TO[phase]:
            happen(seq, name)
        assert tasks.get(rig.store, seq).phase == phase
        try:
            found.append("=" if (after := happen(seq, event)) == phase else after)
        except ValueError:
            found.append("-")
    assert found == expected
