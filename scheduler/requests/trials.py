"""Try a change on a sample of a group's rows, or on a task's latest runs, and compare the replies."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from math import sqrt
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ...common import limits
from ...common.errors import BadInput, Forbidden, StoreError
from ...common.locks import Lock
from ...common.records import Category, Cron, Message, Name, Record
from ...common.templates import ABSENT, OUTSIDE_TAG, as_text
from ...store import accounts, groups, runs, sessions, tasks, trials, usage
from ...store.database import Store
from ...store.rows import CASE, TRIAL, Row
from ...store.run_requests import Scope
from ...store.tasks import Draft, Source
from ...store.trials import Past
from ...workers.protocol import Input
from ...workers.turn.replay import Replay
from ..groups.trials import wind_up
from ..lifecycle import deadlines, inputs, placeholders, policies
from ..schedules.schedules import slots_between
from ..state import State
from ..validation import tables
from ..validation.spelling import quote
from ..writer import writing
from . import abilities, costs, creation, lookup, redoing
from .admission import Admission
from .rights import Caller
from .run_request import RunRequest, select_due

_MONTH_MS = 30 * limits.DAY_MS
_RECENT_RUNS = 100
_MODELS_FAULT: tuple[Category, ...] = ("check", "gave_up", "grammar", "steps", "model", "timeout")
"""A case that fails for any other cause, such as a bad key, says nothing of the candidate."""


class Plan(Record):
    """What to try. Each of `agents` is a candidate. With none, the tasks' own agent is the only candidate."""

    sample: Annotated[int, Meta(ge=1, le=1000)]
    agents: Annotated[list[Name], Meta(max_length=10)]
    message: Message | None
    schema: dict[str, Any] | None
    expect: Name | None


class Case(Record):
    """`key` is the row's key or the run's id. `input` is the row's values in the message, or else the whole message.

    `agreed` is null if the case is untried, or has no `expected` reply.
    """

    key: str
    input: str
    status: Literal["completed", "failed", "untried"]
    reply: str | None
    expected: str | None
    agreed: bool | None
    error: str | None
    cost_usd: float | None


class Candidate(Record):
    """`agreed` is out of `compared`, and `interval` is the 95% interval of that share. `fitted` is out of `tried`.

    `likely_cost_usd` is for the whole group, or for 30 days of a recurring task.
    """

    agent: str
    tried: int
    fitted: int | None
    compared: int
    agreed: int
    interval: tuple[float, float] | None
    cost_usd: float | None
    likely_cost_usd: float | None
    cases: list[Case]


class Trial(Record):
    """`runs` is how many runs each likely cost covers. `stopped` names the limit or hold that cut the trial short."""

    candidates: list[Candidate]
    runs: float
    stopped: str | None


class _Subject(Struct):
    """A row or a past run, on which each candidate is tried once."""

    key: str
    row: Row
    past: Past | None
    expected: str | None = None


class _Request(RunRequest):
    def still_queued(self) -> str:
        return "The other cases were not tried."


class Running(Struct):
    """A trial whose cases are stored. `cases` has a list of seqs for each candidate, in the order of `subjects`."""

    state: State
    plan: Plan
    request: RunRequest
    subjects: list[_Subject]
    cases: list[list[int]]
    runs: float

    def warning(self) -> str | None:
        """Say so if --expect names no field of the schema, since the replies are then unlikely to agree."""
        schema, column = self.plan.schema or self.subjects[0].row.options.schema or {}, self.plan.expect
        if column and (fields := schema.get("properties")) and not tables.matching(column, fields):
            return f"The schema has no field {quote(column)}, so each whole reply is compared with that column."
        return None

    def report(self, stopped: str | None = None) -> Trial:
        return Trial(
            [self._candidate(tasks.get_many(self.state.store, each)) for each in self.cases], self.runs, stopped
        )

    def _candidate(self, rows: list[Row]) -> Candidate:
        cases = [self._case(subject, row) for subject, row in zip(self.subjects, rows, strict=True)]
        tried = [case for case in cases if case.status != "untried"]
        verdicts = [case.agreed for case in tried if case.agreed is not None]
        cost = _total(tried)
        return Candidate(
            agent=", ".join(dict.fromkeys(row.agent for row in rows)),
            tried=len(tried),
            fitted=None if rows[0].options.schema is None else sum(case.status == "completed" for case in tried),
            compared=len(verdicts),
            agreed=sum(verdicts),
            interval=wilson(sum(verdicts), len(verdicts)) if verdicts else None,
            cost_usd=_total(cases),
            likely_cost_usd=cost and float(f"{cost / len(tried) * self.runs * self._price_share(rows[0]):.3g}"),
            cases=cases,
        )

    def _price_share(self, case: Row) -> float:
        """The share of the trial's price that the real task would pay. It is below 1 if --by gets the batch price."""
        agent = self.state.settings.agents[case.agent]
        if not (self.subjects[0].row.options.by and deadlines.takes_batches(agent)):
            return 1
        draft = costs.as_draft(self.state.store, case, self.state.clock())
        full, batched = (costs.estimate(agent, draft, None, batched=each).cost_usd for each in (False, True))
        return batched / full if batched and full else 1

    def _case(self, subject: _Subject, row: Row) -> Case:
        store, reply, expected = self.state.store, row.result, subject.expected
        cost = runs.latest_yield(store, row.seq).cost_usd
        given = " · ".join(row.message[start:end] for start, end in row.outside) or row.message
        case = Case(subject.key, given, "completed", reply, expected, None, None, cost)
        if reply is None:
            failed = row.status in ("failed", "blocked") and row.last_error_category in _MODELS_FAULT
            case.status = "failed" if failed else "untried"
            unstarted = "It was cancelled." if row.status == "cancelled" else "The trial stopped before it."
            case.error = row.last_error or runs.latest_error(store, row.seq) or unstarted
        if expected is not None and case.status != "untried":
            case.agreed = reply is not None and agrees(reply, expected, self.plan.expect)
        return case


def _total(cases: Sequence[Case]) -> float | None:
    known = [case.cost_usd for case in cases if case.cost_usd is not None]
    return round(sum(known), 10) if known else None


def agrees(reply: str, expected: str, column: str | None) -> bool:
    answers = [reply]
    if column and isinstance(fields := placeholders.with_fields(reply), dict):
        answers += [as_text(fields[name]) for name in tables.matching(column, fields)]
    return any(each.strip() == expected.strip() or _as_json(each) == _as_json(expected) for each in answers)


def _as_json(text: str) -> object:
    """Parse text for comparing. Text that is not JSON is a string. Numbers are wrapped, since `True == 1`."""

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    try:
        return json.loads(text, parse_int=number, parse_float=number)
    except (ValueError, ArithmeticError, RecursionError):
        return text.strip()


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The Wilson score interval, which holds for small samples and for shares near 0 or 1."""
    z = 1.96
    middle, spread = hits + z * z / 2, z * sqrt(hits * (count - hits) / count + z * z / 4)
    return abs(round((middle - spread) / (count + z * z), 3)), round((middle + spread) / (count + z * z), 3)


@contextmanager
def running(state: State, caller: Caller, ref: str | None, group: str | None, plan: Plan) -> Iterator[Running]:
    """Store the cases for as long as the block lasts. If this process dies, the next leader removes them."""
    if not (caller.owner and caller.in_person):
        raise Forbidden("Only the owner can run a trial.")
    if not state.settings.tasks.enabled:
        raise BadInput("tasks.enabled is off, so nothing can be tried.")
    if (ref is None) == (group is None):
        raise BadInput("Give either a task or a group.")
    store = state.store
    if ref is not None and (row := tasks.get(store, lookup.task(state, caller, ref))).options.each:
        group = row.id
    subjects, count = _latest_runs(state, row, plan) if group is None else _sample(state, group, plan)
    for subject in subjects:
        subject.expected = _expected(store, subject, plan.expect)
    agents: Sequence[str | None] = list(dict.fromkeys(plan.agents)) or [None]
    drafts = list(_drafts(state, caller, subjects, agents, plan, of_group=group is not None))
    with Lock.new(state.directory) as lock:
        scope = Scope(group_id=(group_id := TRIAL + lock.name))
        try:
            seqs = _insert(state, caller, group_id, drafts)
            request = _Request(state, scope, partial(select_due, state, caller, lambda _: None, scope))
            yield Running(state, plan, request, subjects, [seqs[n :: len(agents)] for n in range(len(agents))], count)
        finally:
            with suppress(StoreError):
                for _ in range(2):  # The first pass cancels the live cases, and the second removes them.
                    with writing(store, state.clock) as writer:
                        wind_up(writer, group_id)
            state.wake_leaders()


def _sample(state: State, group: str, plan: Plan) -> tuple[list[_Subject], float]:
    """Return a random sample of the group's rows, and the number of rows that it was drawn from."""
    store, subjects = state.store, []
    members = trials.triable(store, lookup.group(state, group))
    for member in groups.inputs(store, sorted(random.sample(members, min(plan.sample, len(members))))):
        past = trials.past_runs(store, member.seq, 1, completed_first=True)
        subjects.append(_Subject(member.key, tasks.get(store, member.seq), past[0] if past else None))
    if not subjects:
        raise BadInput(
            f"The group {quote(group)} has no row to try: it has none yet, or all were cancelled or skipped."
        )
    return subjects, len(members)


def _latest_runs(state: State, row: Row, plan: Plan) -> tuple[list[_Subject], float]:
    """Return the task's latest runs, and the turns that it is likely to take in a month (1 for a one-shot)."""
    store, now = state.store, state.clock()
    subjects = [_Subject(past.id, row, past) for past in trials.past_runs(store, row.seq, plan.sample)]
    turns = 1.0
    if row.recurring:
        root = tasks.get(store, row.chain_root or row.seq)
        recent = usage.recent(store, row.seq, _RECENT_RUNS, None if row.chain_root else ("guard", "overlap"))
        slots, _ = slots_between(*policies.repeating(root), now + 1, now + _MONTH_MS, 0)
        turns = slots * (recent.turns / (recent.turns + recent.skips) if recent.turns else 1)
    return subjects or [_Subject(row.id, row, None)], turns


def _expected(store: Store, subject: _Subject, column: str | None) -> str | None:
    """The cell in `column`, or with no column the stored reply. None if the cell is empty."""
    if not column:
        return subject.past.reply if subject.past else None
    row = subject.row
    cells = placeholders.with_fields(groups.item_value(store, row.seq)) if row.item_of else groups.cells(store, row.seq)
    if not isinstance(cells, dict):
        raise BadInput(f"--expect names a column, and {row.id} was not made from a row.", "expect")
    if (cell := tables.value(column, cells)) is ABSENT and not row.item_of:
        raise tables.missing(column, cells)
    return as_text(cell).strip() or None


def _drafts(
    state: State,
    caller: Caller,
    subjects: list[_Subject],
    agents: Sequence[str | None],
    plan: Plan,
    *,
    of_group: bool,
) -> Iterator[tuple[Draft, Row, bytes]]:
    """Yield each case with its source and its replay. Candidates alternate, so a limit cuts all of them equally."""
    store, settings = state.store, state.settings
    # A task with no directory must not gain the caller's.
    admission = Admission(state, replace(caller, workdir=None), state.clock())
    for subject in subjects:
        row = subject.row
        message, outside = row.message, row.outside
        if plan.message:
            message, spans = redoing.message_for(store, row, plan.message) if of_group else (plan.message, [])
            outside = tuple(spans)
        for agent in agents:
            new = creation.derived(store, row, "trial", message)
            new.agent = name = agent or row.agent
            for each in (row.agent, name):
                if each in settings.agents and not settings.kinds[each].paced:
                    raise BadInput(f"Only a model can be tried, and the agent {each} is not one.", "agent")
            new.schema = new.schema if plan.schema is None else plan.schema
            if subject.past:
                new.run_if = new.if_changed = None  # The guards' past output is replayed.
            draft = admission.draft(new, kept=row.options, outside=outside)
            yield draft, row, msgspec.msgpack.encode(_replay(state, subject, name))


def _replay(state: State, subject: _Subject, agent: str) -> Replay:
    store, row, past = state.store, subject.row, subject.past
    schedule = row.schedule
    chars = 0 if row.options.fresh else state.settings.agents[agent].history_chars
    replay = Replay(
        session_id=sessions.id_of_task(store, row.item_of or row.seq),
        slot=past.slot if past else state.clock(),
        trigger=row.trigger,
        scheduled=schedule is not None,
        tz=schedule.tz if isinstance(schedule, Cron) else None,
        terse=not (row.options.grants or schedule or row.chain_root) and groups.is_table_row(store, row),
        values=placeholders.values(store, row),
        folder=groups.listed_folder(store, row.seq),
        history=sessions.history_before(store, row, chars, past.seq if past else runs.next_seq(store)),
        inputs=inputs.of(store, row) if row.item_of else (),
    )
    if not past:
        if row.options.after:
            raise BadInput(f"{row.id} takes its input from another task, and has no run yet whose input can be used.")
        return replay
    given = runs.given(store, row.seq, past.id)
    replay.started_at, replay.last_success_at = past.started_at, past.last_success_at
    replay.steps = sessions.steps_of_turn(store, past.turn) if past.turn else ()
    if given.inputs_json:
        replay.inputs = msgspec.json.decode(given.inputs_json, type=tuple[Input, ...])
    options = given.options or row.options
    if replay.steps and options.attach == row.options.attach:
        replay.attached = replay.steps[0].attachments
    if options.run_if or options.if_changed:
        asked = replay.steps[0].content if replay.steps else past.message or ""
        replay.guard_output = _guard_output(asked, row.message, replay.inputs)
    return replay


def _guard_output(asked: str, message: str, handed: Sequence[Input]) -> str:
    """Recover the guards' output from the prompt `asked`. If they printed any, it is the last block of outside data."""
    _, found, last = asked.rpartition(f"\n\n<{OUTSIDE_TAG}>")
    text, closed, rest = last.partition(f"</{OUTSIDE_TAG}>")
    is_input = any(text.endswith(f":\n{each.text}") for each in handed if each.text)
    return text if found and closed and not (rest or is_input or message.endswith(f"\n\n{text}")) else ""


def _insert(state: State, caller: Caller, group_id: str, made: list[tuple[Draft, Row, bytes]]) -> list[int]:
    store = state.store
    with writing(store, state.clock) as writer:
        capped = {draft.agent for draft, row, _ in made if abilities.is_capped(store, row)}
        costs.require_known(state.settings, capped)
        drafts = [replace(draft, key=str(number)) for number, (draft, _, _) in enumerate(made)]
        writer.insert(Source(writer.now, caller.origin, "user", group_id, item_of=CASE), drafts, all_new=True)
        seqs = groups.members(store, group_id)
        cases = zip(seqs, made, strict=True)
        trials.add(
            store,
            [(seq, accounts.payer(store, row), accounts.shared(store, row), body) for seq, (_, row, body) in cases],
        )
    return seqs
