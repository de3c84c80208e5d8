"""The branches that tasks have written to, and what became of each. The record outlasts runs and items."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from ..common.records import Options
from .database import Store, as_json
from .rows import Row, read_options
from .tasks import select

Fate = Literal["waiting", "landed", "discarded"]


class Written(Struct):
    """One task's work on one branch. Replies and items count as their task. `task` is None once that is pruned.

    A `waiting` branch may since have been merged or deleted with plain git.
    """

    seq: int
    name: str
    task: int | None
    run: int
    commit: str | None
    state: Fate
    reason: str | None
    placeholders_json: str
    options_json: str

    @property
    def options(self) -> Options:
        return read_options(self.options_json)

    @property
    def values(self) -> dict[str, str]:
        """The values of the placeholders in the task's --check and --setup."""
        return msgspec.json.decode(self.placeholders_json, type=dict[str, str])


def _select(store: Store, where: str, *parameters: object) -> list[Written]:
    query = """SELECT b.seq, b.name, task, run, commit_id, state, reason, placeholders, coalesce(t.options, b.options)
        FROM branches b LEFT JOIN tasks t ON t.seq = b.task"""
    return [Written(*row) for row in store.all(f"{query} WHERE {where}", parameters)]


def named(store: Store, name: str) -> list[Written]:
    """Every task's record of the branch with this name, oldest first."""
    return _select(store, "b.name = ? ORDER BY b.seq", name)


def waiting(store: Store, *, task: int | None = None, group_id: str | None = None) -> list[Written]:
    """The unreviewed branches of one task, of one group or of all tasks, oldest first."""
    if task:
        return _select(store, "+state = 'waiting' AND task = ? ORDER BY b.seq", task)
    return _select(store, "state = 'waiting' AND (?1 IS NULL OR t.group_id = ?1) ORDER BY b.seq", group_id)


def latest(store: Store, task: int, state: Fate, limit: int) -> list[Written]:
    where = "task = ? AND +state = ? ORDER BY ended_at DESC, b.seq DESC LIMIT ?"
    return _select(store, where, task, state, limit)[::-1]


def add(store: Store, name: str, task: int, run: int, commit: str, values: Mapping[str, str]) -> None:
    store.all(
        """INSERT INTO branches (name, task, run, commit_id, placeholders) VALUES (?1, ?2, ?3, ?4, ?5)
        ON CONFLICT DO UPDATE SET run = ?3""",
        [name, task, run, commit, as_json(values)],
    )
    # Update the tip for the other tasks that wrote to this branch. Another repository may have a branch of the same
    # name.
    found = [each for each in named(store, name) if each.state == "waiting"]
    workdir = next(each.options.workdir for each in found if each.task == task)
    beside = [(commit, each.seq) for each in found if each.options.workdir == workdir]
    store.each("UPDATE branches SET commit_id = ? WHERE seq = ?", beside)


def end(store: Store, seqs: Sequence[int], fate: Fate, now: int, reason: str | None = None) -> None:
    query = """UPDATE branches SET state = ?, ended_at = ?, reason = coalesce(?, reason)
        WHERE seq IN (SELECT value FROM json_each(?))"""
    store.all(query, [fate, now, reason, as_json(seqs)])


def forget_before(store: Store, ended_at: int) -> None:
    store.all("DELETE FROM branches WHERE ended_at < ?", [ended_at])


def keep_of_pruned(store: Store, tasks: Sequence[int]) -> None:
    """Call this before deleting tasks. Their checks are kept for branches that a surviving task has also written to."""
    query = """UPDATE branches SET task = NULL, options = (SELECT options FROM tasks WHERE seq = branches.task)
        WHERE task IN (SELECT value FROM json_each(?)) RETURNING 1"""
    if store.all(query, [as_json(tasks)]):
        store.all(
            """DELETE FROM branches AS b WHERE task IS NULL
            AND NOT EXISTS (SELECT 1 FROM branches WHERE name = b.name AND +task NOT NULL)"""
        )


def reply_of(store: Store, written: Written) -> str:
    return store.value("SELECT reply FROM runs WHERE seq = ? AND branch = ?", [written.run, written.name]) or ""


def left_by(store: Store, task: int, slot: int) -> str | None:
    query = "SELECT branch FROM runs WHERE task = ? AND slot = ? AND branch NOT NULL ORDER BY seq DESC LIMIT 1"
    name: str | None = store.value(query, [task, slot])
    return name


def items_on(store: Store, each: int, name: str) -> list[int]:
    """The items of an --each that have written to the branch, and are still kept."""
    query = """SELECT seq FROM tasks t WHERE item_of = ?
        AND EXISTS (SELECT 1 FROM runs WHERE task = t.seq AND branch = ?)"""
    return store.column(query, [each, name])


def live_with_checkouts(store: Store) -> list[int]:
    """The tasks with --worktree that have a slot in a queue, or have begun one."""
    return store.column("""SELECT seq FROM tasks WHERE position NOT NULL AND instr(options, '"worktree":true')""")


def running_followers(store: Store) -> list[Row]:
    """The followers that have an open run, under any leader."""
    running = "seq IN (SELECT task FROM runs WHERE outcome = 'running')"
    return select(store, f"{running} AND json_valid(options) AND EXISTS (SELECT 1 FROM links WHERE child = t.seq)")


def assign(store: Store, task: int, branch: str, plan_json: str | None = None) -> None:
    store.all("UPDATE tasks SET on_branch = ?, landing = ? WHERE seq = ?", [branch, plan_json, task])


def landings_of(store: Store, name: str, payer: int) -> list[int]:
    """The tasks that land this branch, and those that repair it after a failed landing."""
    query = "SELECT seq FROM tasks WHERE payer = ? AND on_branch = ? AND landing NOT NULL"
    return store.column(query, [payer, name])


def plan_of(store: Store, task: int) -> str | None:
    plan: str | None = store.value("SELECT landing FROM tasks WHERE seq = ?", [task])
    return plan
