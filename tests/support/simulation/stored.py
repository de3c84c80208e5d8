"""All that the simulation reads with SQL. It has a connection of its own, so it sees only what is committed."""

from collections import namedtuple

import apsw

_COLUMNS = {
    "id": "id",
    "number": "seq",
    "session": "session",
    "status": "status",
    "next": "scheduled_for",
    "kind": "iif(item_of, 'item', iif(schedule IS NULL, 'unscheduled', 'scheduled'))",
    "attempts": "attempts",
    "reply": "result",
    "slot": "slot",
    "place": "position",
    "due_at": "due_at",
    "wait": "wait_kind",
    "wait_key": "wait_key",
    "item_of": "item_of",
    "on_branch": "on_branch",
    "last_ran": "last_scheduled_at",
    "tripped": "tripped_at",
    "started_at": "started_at",
}
StoredTask = namedtuple("StoredTask", _COLUMNS)


class Stored:
    def __init__(self, path):
        self._db = apsw.Connection(str(path))
        self._version = None
        self.tasks = {}
        """By id, as of the last `refresh`."""
        self.requests = {}
        """By the name of each run request: its sessions, each with the place and the task up to which it is wanted."""

    def close(self):
        self._db.close()

    def refresh(self):
        if (version := self._value("PRAGMA data_version")) != self._version:
            self._version, self.requests = version, {}
            rows = self._all(f"SELECT {', '.join(_COLUMNS.values())} FROM tasks ORDER BY seq")
            self.tasks = {row[0]: StoredTask._make(row) for row in rows}
            for name, session, *bound in self._all("SELECT request, session, position, task FROM run_requests"):
                self.requests.setdefault(name, {})[session] = tuple(bound)

    def status_totals(self):
        return {row[:2]: row[2] for row in self._all("SELECT status, kind, n FROM counts WHERE n")}

    def heads(self):
        """How each session that no leader has taken describes its head, and then what the head's own row says."""
        return self._all(
            """SELECT s.agent, s.backlog, s.capped, s.isolation, s.requester, s.ready_at, t.id, t.backlog, t.due_at
            FROM sessions s LEFT JOIN tasks t ON t.seq = (
                SELECT seq FROM tasks WHERE session = s.seq AND position NOT NULL ORDER BY position, seq LIMIT 1)
            WHERE s.owner IS NULL AND (t.id NOT NULL OR s.agent NOT NULL OR s.ready_at NOT NULL)"""
        )

    def run(self, number):
        """Its id and outcome."""
        return self._db.execute("SELECT id, outcome FROM runs WHERE seq = ?", [number]).fetchone()

    def open_runs(self):
        return {run_id for (run_id,) in self._all("SELECT id FROM runs WHERE outcome = 'running'")}

    def steps(self, run):
        return self._value("SELECT count(*) FROM steps WHERE run = ?", [run])

    def passed(self):
        """How many slots of each task are on record as missed or skipped."""
        query = "SELECT task, sum(count) FROM runs WHERE outcome IN ('missed', 'skipped') GROUP BY task"
        return dict(self._all(query))

    def next_run(self):
        return self._value("SELECT coalesce(max(seq), 0) + 1 FROM runs")

    def ended_with_no_turn(self, first_run):
        return self._all(
            """SELECT t.id, r.slot, outcome, error_category FROM runs r JOIN tasks t ON t.seq = r.task
            WHERE r.seq >= ? AND r.attempt = 0 AND outcome NOT IN ('missed', 'skipped') ORDER BY r.seq""",
            [first_run],
        )

    def inbox(self):
        return self._all("SELECT t.id, kind, arrived FROM inbox i LEFT JOIN tasks t ON t.seq = i.task")

    def holds(self):
        return self._all("SELECT agent, reason, until FROM holds")

    def holds_of(self, agent):
        return self._all("SELECT reason, since, until, announced FROM holds WHERE agent = ?", [agent])

    def reserved(self):
        """The input tokens, output tokens and dollars that are set aside for each run's call."""
        return {
            run: rest for run, *rest in self._all("SELECT run, input_tokens, output_tokens, cost_usd FROM reservations")
        }

    def batches(self):
        """Their labels."""
        return {label for (label,) in self._all("SELECT label FROM batches")}

    def last_step(self, task_id):
        """The text of the step that the task would go on from."""
        query = "SELECT max(s.seq), body ->> 'content' FROM tasks t JOIN steps s USING (turn) WHERE t.id = ?"
        return self._all(query, [task_id])[0][1]

    def spent(self):
        return self._value("SELECT total(cost_usd) FROM spend WHERE task = 0")

    def reports(self, after):
        """The number and text of each that is about an outcome."""
        return self._all("SELECT seq, text FROM outbox WHERE seq > ? AND key IS NULL", [after])

    def _all(self, query, parameters=()):
        return self._db.execute(query, parameters).fetchall()

    def _value(self, query, parameters=()):
        return self._all(query, parameters)[0][0]
