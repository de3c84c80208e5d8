"""What was spent, summed by day, by agent and by task."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from peewee import SQL, Case, fn

from ..common.records import NO_REPLY
from .accounts import PRUNED, TOTAL
from .database import Store, as_json, each_of
from .groups import sql_group_name, sql_is_named_group
from .models import Branches, Spend, Tasks
from .runs import Reason
from .tasks import RECURRING_TASKS, RECURS

_LABEL_CHARS = 80
_LABEL = fn.coalesce(Tasks.name, fn.substr(Tasks.message, 1, _LABEL_CHARS))
_GROUPED = SQL(sql_is_named_group("group_id")) & Tasks.anchor.is_null()
_NAME = SQL(sql_group_name("group_id"))
# The id, label and group of a task's line in the report. The one-shots of a group share a line, which has no id.
_LINE = (
    Case(None, [(_GROUPED, None)], Tasks.id),
    Case(None, [(_GROUPED, _NAME)], _LABEL),
    Case(None, [(_GROUPED, _NAME)]),
)
_AMOUNTS = Spend.cost_usd, Spend.input_tokens, Spend.output_tokens, Spend.unpriced_tokens, Spend.nominal_usd
_SUMS = [fn.sum(column) for column in _AMOUNTS[:-1]]


class Recurring(Struct):
    """A task that `follows` others in a chain has the schedule and the anchor of the chain's root."""

    seq: int
    id: str
    label: str
    agent: str
    schedule_json: str
    anchor: int
    follows: bool


class Recent(Struct):
    """A task's latest runs: the slots that reached their agent, the slots that were skipped, and what they used."""

    turns: int
    skips: int
    cost_usd: float
    unpriced_tokens: int


def by_day(store: Store, first_day: str) -> dict[str, tuple[float, int, int, int, float]]:
    query = Spend.select(Spend.day, *_SUMS, fn.sum(Spend.saved_usd)).where(Spend.task == TOTAL, Spend.day >= first_day)
    return {row[0]: row[1:] for row in store.all(query.group_by(Spend.day))}


def by_agent(store: Store, first_day: str, task: int = TOTAL) -> dict[str, tuple[float, int, int, int]]:
    """The spend of one task, or of all, by agent. The most expensive agent comes first."""
    if task and store.value("SELECT payer != seq FROM tasks WHERE seq = ?", [task]):
        return _of_caused(store, first_day, task)
    used = Spend.input_tokens + Spend.output_tokens + Spend.cost_usd > 0
    query = Spend.select(Spend.agent, *_SUMS).where(Spend.task == task, Spend.day >= first_day, used)
    return {row[0]: row[1:] for row in store.all(query.group_by(Spend.agent).order_by(SQL("2 DESC")))}


def _of_caused(store: Store, first_day: str, task: int) -> dict[str, tuple[float, int, int, int]]:
    """A follow-up's or a reply's spend is kept under its payer, so its own part is read from its runs."""
    rows = store.all(
        """SELECT agent, total(cost_usd), sum(input_tokens), sum(output_tokens),
            sum(iif(cost_usd IS NULL, input_tokens + output_tokens, 0)) FROM runs
        WHERE task = ? AND input_tokens NOT NULL AND date(started_at / 1000, 'unixepoch', 'localtime') >= ?
        GROUP BY agent""",
        [task, first_day],
    )
    return {row[0]: row[1:] for row in rows}


def by_task(store: Store, first_day: str) -> list[tuple[Any, ...]]:
    """The report's lines: id, label, group, number of tasks, sums and nominal cost. Pruned tasks are included."""
    sums = [fn.sum(column) for column in _AMOUNTS]
    kept = Spend.select(*_LINE, fn.count(Spend.task.distinct()), *sums).join(Tasks, on=Tasks.seq == Spend.task)
    line = [fn.json_extract(Spend.pruned, f"$[{number}]") for number in range(len(_LINE))]
    pruned = Spend.select(*line, fn.sum(Spend.pruned_tasks), *sums).where(Spend.task == PRUNED)
    lines: dict[tuple[Any, ...], list[Any]] = {}
    for query in (kept, pruned):
        for row in store.all(query.where(Spend.day >= first_day).group_by(SQL("1, 3"))):
            lines.setdefault(row[:3], []).append(row[3:])
    return [(*line, *map(sum, zip(*parts, strict=True))) for line, parts in lines.items()]


def branches(store: Store, since: int) -> list[tuple[Any, ...]]:
    """For each branch that has not ended before `since`: its line's id, label and group, and its fate."""
    author = Tasks.alias()
    payer = author.select(fn.coalesce(author.payer, author.seq)).where(author.seq == Branches.task)
    query = Branches.select(*_LINE, Branches.state).join(Tasks, on=Tasks.seq == payer)
    query = query.where(fn.coalesce(Branches.ended_at, since) >= since)
    return store.all(query.group_by(SQL("1, 3, 4"), Branches.name, Branches.commit_id))


def keep_of_pruned(store: Store, seqs: Sequence[int]) -> None:
    """Keep the spend of tasks that are about to be deleted. A one-shot with no name and no group loses its own line."""
    lasts = Tasks.name.is_null(False) | _GROUPED | SQL(RECURS)
    query = Spend.select(Spend.task, Spend.day, Spend.agent, fn.json_array(*_LINE), *_AMOUNTS)
    query = query.join(Tasks, on=Tasks.seq == Spend.task).where(Spend.task.in_(each_of(seqs)), lasts)
    rows = store.all(query.order_by(Spend.task, Spend.day))
    # Count each task on its last day only, since any report that includes the task includes that day.
    last = {row[0]: row for row in rows}
    store.each(
        """INSERT INTO spend (
            task, day, agent, pruned, cost_usd, input_tokens, output_tokens, unpriced_tokens, nominal_usd, pruned_tasks)
        VALUES (?, ?, ?, ?, ?5, ?6, ?7, ?8, ?9, ?10)
        ON CONFLICT DO UPDATE SET cost_usd = cost_usd + ?5, input_tokens = input_tokens + ?6,
            output_tokens = output_tokens + ?7, unpriced_tokens = unpriced_tokens + ?8, nominal_usd = nominal_usd + ?9,
            pruned_tasks = pruned_tasks + ?10""",
        [(PRUNED, *row[1:], last[row[0]] is row) for row in rows],
    )


def nominal(store: Store, first_day: str) -> float:
    """What the calls on a subscription would have cost."""
    query = Spend.select(fn.total(Spend.nominal_usd)).where(Spend.task == TOTAL, Spend.day >= first_day)
    return float(store.value(query))


def recurring(store: Store, paid_since: str | None = None) -> list[Recurring]:
    """The recurring tasks that will fire. With `paid_since`, only those that have cost money since that day."""
    rows = store.all(
        f"""SELECT t.seq, t.id, coalesce(t.name, substr(t.message, 1, {_LABEL_CHARS})), t.agent, root.schedule,
            root.anchor, root.seq != t.seq
        FROM (SELECT seq FROM {RECURRING_TASKS}) found
        CROSS JOIN tasks t ON t.seq = found.seq CROSS JOIN tasks root ON root.seq = coalesce(t.chain_root, t.seq)
        WHERE (?1 IS NULL OR EXISTS (
            SELECT 1 FROM spend WHERE task = coalesce(t.payer, t.seq) AND day >= ?1 AND cost_usd > 0))
        AND t.status = 'pending' AND root.status = 'pending' AND root.anchor IS NOT NULL ORDER BY t.seq""",
        [paid_since],
    )
    return [Recurring(*row) for row in rows]


def recent(store: Store, task: int, runs: int, skip_reasons: Sequence[Reason] | None) -> Recent:
    """Sum up a task's latest runs. A slot that failed before it used anything says nothing of cost, so it is left out.

    Without `skip_reasons`, slots that were skipped for any cause are counted.
    """
    (sums,) = store.all(
        """SELECT count(DISTINCT slot) FILTER (WHERE outcome = 'completed' OR input_tokens IS NOT NULL),
            total(count) FILTER (
                WHERE outcome = 'skipped' AND (?1 IS NULL OR reason IN (SELECT value FROM json_each(?1)))),
            total(cost_usd), total(input_tokens + output_tokens) FILTER (WHERE cost_usd IS NULL)
        FROM (SELECT outcome, slot, count, reason, input_tokens, output_tokens, cost_usd FROM runs
            WHERE task = ?2 AND +outcome != 'running' ORDER BY seq DESC LIMIT ?3)""",
        [skip_reasons and as_json(skip_reasons), task, runs],
    )
    return Recent(int(sums[0]), int(sums[1]), sums[2], int(sums[3]))


class Quiet(Struct):
    """Of a task's latest runs: how many were paid for and completed, how many of those had no news, and their cost."""

    paid: int
    quiet: int
    cost_usd: float


def quiet(store: Store, task: int, runs: int, *, guarded: bool) -> Quiet:
    """Count the paid runs that had no news. A run with a branch or a warning has news, whatever it replied.

    For a `guarded` task, only runs whose message the guard added to count. That excludes runs from before it had a
    guard.
    """
    (sums,) = store.all(
        """SELECT count(*), count(*) FILTER (WHERE quiet), total(cost_usd) FILTER (WHERE quiet)
        FROM (SELECT outcome, cost_usd, branch IS NULL AND warnings IS NULL AND reply IN ('', ?) AS quiet FROM runs
            WHERE task = ? AND (NOT ? OR message NOT NULL) ORDER BY seq DESC LIMIT ?)
        WHERE outcome = 'completed' AND cost_usd > 0""",
        [NO_REPLY, task, guarded, runs],
    )
    return Quiet(*sums)
