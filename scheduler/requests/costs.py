"""Estimate what tasks will cost, and check that a cap on their cost can be enforced."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import ceil, inf
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ...common.errors import BadInput
from ...common.limits import DAY_MS
from ...common.records import ENDED, Record
from ...common.templates import words_around
from ...common.text import dollars
from ...store import accounts, groups, tasks
from ...store.database import Store, as_json
from ...store.groups import Measured
from ...store.rows import Row, read_options, read_schedule
from ...store.tasks import Draft
from ...workers.providers import BATCH_TIER, BYTES_PER_TOKEN
from ...workers.specs import Agent, no_price
from ..accounts.ledger import BACKLOG_SHARE, GROUP_CAP, Today
from ..lifecycle import deadlines
from ..schedules.times import format_local, local_day
from ..settings.blocks import Settings
from ..state import State
from ..validation import documents

if TYPE_CHECKING:
    from ...workers.agents.prices import Rates

REPLY_TOKENS = 300
# The tokens that a call carries besides the message. A test compares these with real requests.
_INSTRUCTION_TOKENS = 250
_TERSE_TOKENS = 60
_TOOL_TOKENS = {"read": 450, "tasks": 550, "write": 250, "shell": 100, "fetch": 100}
# An attachment is not read until its task runs, so each is counted as one image or page.
_FILE_TOKENS = 2000


class Preview(Record):
    """The tasks that a load would add. With no `measured_rows`, each counts as one call with a reply of `REPLY_TOKENS`.

    `likely_cost_usd` is null if the cost of any task's agent is unknown. `days` comes from `days_for`.
    """

    count: int = 0
    first_message: str | None = None
    likely_cost_usd: float | None = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    measured_rows: int = 0
    days: int | None = 1


class _Cap(Record):
    max_total_usd: Annotated[float, Meta(gt=0, le=1e6)] | None


class Estimate(NamedTuple):
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


def estimate(agent: Agent, draft: Draft, measured: Measured | None, *, batched: bool = False) -> Estimate:
    """Estimate one turn: the `measured` average, adjusted for the message's length, or else a single call."""
    from ...workers.agents.prices import rate_for
    from ...workers.agents.wires.wire import Counts

    def price(sent: int, received: int, batched: bool) -> float:
        return rate_for(rates, sent, BATCH_TIER if batched else None).cost(Counts(input=sent, output=received))

    kind = agent.kind()
    if kind.cost != "metered" or (kind.coding and not measured):  # A coding turn makes any number of calls.
        return Estimate(0, 0, 0.0 if kind.cost == "free" else None)
    rates = () if kind.coding else _rates(agent)
    sent, received = _tokens(agent, draft, measured)
    if not measured:
        return Estimate(sent, received, price(sent, received, batched) if rates else None)
    was_batched = measured.by_deadline and deadlines.takes_batches(agent)
    # Scale the real bill by the ratio of list prices, so that any saving from a prompt cache carries over.
    if measured.cost_usd and rates and (listed := price(round(measured.input_tokens), received, was_batched)):
        return Estimate(sent, received, measured.cost_usd * price(sent, received, batched) / listed)
    return Estimate(sent, received, measured.cost_usd)


def _measured(store: Store, group_id: str, draft: Draft) -> Measured | None:
    """Average usage of the group's completed rows, or else of other rows whose messages start with the same words."""
    if own := groups.measured(store, draft.agent, group_id):
        return own
    opening = words_around(draft.message, msgspec.json.decode(draft.outside_json or "[]"))[0]
    return groups.measured(store, draft.agent, None, opening) if opening.strip() else None


def preview(state: State, drafts: Iterable[Draft], group_id: str) -> Preview:
    found, cost, known, now = Preview(), 0.0, True, state.clock()
    samples: dict[str, Measured | None] = {}
    backlog = 0.0
    for draft in drafts:
        found.count += 1
        found.first_message = found.first_message or draft.message
        if draft.agent not in samples:
            samples[draft.agent] = _measured(state.store, group_id, draft)
        agent, times = state.settings.agents[draft.agent], _times(draft, now)
        batched = bool(times and deadlines.takes_batches(agent) and deadlines.leaves_time(*times))
        likely = estimate(agent, draft, samples[draft.agent], batched=batched)
        found.input_tokens += likely.input_tokens
        found.output_tokens += likely.output_tokens
        cost += likely.cost_usd or 0
        backlog += 0 if draft.schedule_json else likely.cost_usd or 0
        known &= likely.cost_usd is not None
    found.likely_cost_usd = float(f"{cost:.3g}") if known else None
    found.measured_rows = sum(each.tasks for each in samples.values() if each)
    found.days = days_for(state, backlog)
    return found


def days_for(state: State, cost_usd: float) -> int | None:
    """How many days, counting today, the daily budget needs to pay for a backlog. None if the budget is zero."""
    budget = state.settings.budget
    beyond_today = cost_usd - max(Today(state.store, budget, state.clock()).usd_left(backlog=True), 0)
    if beyond_today <= 0:
        return 1
    return 1 + ceil(beyond_today / (budget.daily_usd * BACKLOG_SHARE)) if budget.daily_usd else None


class _Due(Struct):
    """The totals of one agent's tasks with --by. `deadline` and `start` are those of the task with the least time."""

    deadline: int
    start: int
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


def as_draft(store: Store, row: Row, now: int) -> Draft:
    """A stored task, with the fields that an estimate reads."""
    slot = row.scheduled_for if (row.scheduled_for or 0) > now else None
    draft = Draft(row.id, None, None, None, row.agent, row.message, row.options_json, "", row.schedule_json, slot, None)
    # Of the cells, an estimate asks only whether there are any.
    draft.outside_json, draft.cells_json = row.outside_json, "{}" if groups.is_table_row(store, row) else None
    return draft


def about_stored_deadlines(state: State, seqs: Sequence[int], group_id: str | None = None) -> list[str]:
    """`about_deadlines`, for tasks that have just been created or edited."""
    store, now = state.store, state.clock()
    rows = (row for part in groups.in_parts(store, seqs) for row in tasks.get_many(store, part))
    drafts = (as_draft(store, row, now) for row in rows if row.status not in ENDED and row.options.by)
    return list(about_deadlines(state, drafts, now, group_id))


def about_deadlines(
    state: State, drafts: Iterable[Draft], now: int, group_id: str | None = None, new_cap: float | None = None
) -> Iterator[str]:
    """Warnings about tasks with --by that will get no batch, be late or cost too much.

    `new_cap` is a cap on the group that is not stored yet.
    """
    settings, cap_left = state.settings, inf
    if group_id and (cap := new_cap or accounts.cap_of(state.store, group_id)):
        cap_left = cap - accounts.spent(state.store, accounts.Account("group", group_id))
    by_agent: dict[str, _Due] = {}
    samples: dict[str, Measured | None] = {}
    for draft in drafts:
        if times := _times(draft, now):
            due = by_agent.setdefault(draft.agent, _Due(*times))
            if times[0] - times[1] < due.deadline - due.start:
                due.deadline, due.start = times
            if draft.agent not in samples:
                samples[draft.agent] = _measured(state.store, group_id, draft) if group_id else None
            sent, received = _tokens(settings.agents[draft.agent], draft, samples[draft.agent])
            due.calls += 1
            due.input_tokens += sent
            due.output_tokens += received
    for name, due in by_agent.items():
        agent, by = settings.agents[name], format_local(due.deadline)
        tokens = due.input_tokens // due.calls, due.output_tokens // due.calls
        stated = agent.requests_per_minute, agent.tokens_per_minute and agent.tokens_per_minute / sum(tokens)
        pace = min((each / 60_000 for each in stated if each), default=None)
        at_once = settings.max_concurrent.get(name, settings.workers.most_turns)
        load = deadlines.Load(due.calls, due.start, pace, at_once)
        batched = deadlines.takes_batches(agent) and deadlines.leaves_time(due.deadline, due.start, load)
        if not deadlines.takes_batches(agent):
            yield f"The agent {name} has no batch API, so it makes ordinary calls. Anthropic and OpenAI have one."
        elif not batched:
            yield f"There is too little time for a batch before {by}, so {name} makes ordinary calls at full price."
        if due.start + load.least_ms > due.deadline:
            yield f"At the agent's stated limit the work will be late for {by}. It will still be done."
        if agent.kind().paced and (rates := _rates(agent)):
            yield from _about_money(state, due, rates, cap_left, batched=batched, backlog=due.start == now)


def _about_money(
    state: State, due: _Due, rates: "Rates", cap_left: float, *, batched: bool, backlog: bool
) -> Iterator[str]:
    from ...workers.agents.prices import rate_for
    from ...workers.agents.wires.wire import Counts

    budget = state.settings.budget
    used, each = Counts(due.input_tokens, due.output_tokens), due.input_tokens // due.calls
    full, cost = (rate_for(rates, each, tier).cost(used) for tier in (None, BATCH_TIER if batched else None))
    first_day = Today(state.store, budget, due.start).usd_left(backlog=backlog)
    a_day = budget.daily_usd * (BACKLOG_SHARE if backlog else 1)
    midnights = ceil((due.deadline - local_day(due.start)[1]) / DAY_MS)
    limits = {
        "the group's --max-total-usd": (cap_left, cap_left),
        "budget.dailyUsd": (first_day + midnights * a_day, a_day if midnights else first_day),
    }
    for limit, (in_all, at_the_end) in limits.items():
        if cost > in_all:
            cause = f"The work will cost about {dollars(cost)}, and will not fit in the {dollars(max(in_all, 0))}"
            yield f"{cause} that {limit} leaves before the deadline. The rest will wait."
            return
        if full > at_the_end:
            cause = f"If the batches do not finish in time, the work will cost about {dollars(full)} at full price"
            yield f"{cause}, and will not fit in the {dollars(max(at_the_end, 0))} that {limit} leaves."
            return


def _times(draft: Draft, now: int) -> tuple[int, int] | None:
    """The deadline and the start of the task's first slot, or None if it has no --by."""
    if not (by := read_options(draft.options_json).by):
        return None
    start = draft.slot or now
    deadline = deadlines.read(by, start, read_schedule(draft.schedule_json) if draft.schedule_json else None)
    return (deadline, start) if deadline else None


def read_cap(given: object) -> float | None:
    return documents.convert({"maxTotalUsd": given}, _Cap).max_total_usd


def require_known(settings: Settings, agents: Iterable[str]) -> None:
    """Refuse a group's cap if what any of these agents spends cannot be measured."""
    for name in sorted(agents):
        kind, agent = settings.kind_of(name), settings.agents.get(name)
        if not agent or (kind.confined and kind.cost == "free"):
            continue
        if kind.cost != "metered":
            cause = f"the agent {name} is a program, and what it spends is not seen. Use a model agent, or no cap."
            raise BadInput(f"{GROUP_CAP} cannot be kept, because {cause}", "maxTotalUsd")
        if not is_priced(agent):
            raise BadInput(no_price(name, GROUP_CAP), "maxTotalUsd")


def is_priced(agent: Agent) -> bool:
    """Whether the agent's calls are known in advance to have a price. This may load the price list.

    Claude Code reports its own cost. Codex may choose its model itself, and is then checked once the model is known.
    """
    if (kind := agent.kind()).reports_cost or (kind.coding and not agent.model):
        return True
    return agent.reports_cost or bool(_rates(agent))


def _tokens(agent: Agent, draft: Draft, measured: Measured | None) -> tuple[int, int]:
    if measured:
        longer = (len(draft.message.encode()) - measured.message_bytes) / BYTES_PER_TOKEN
        return max(round(measured.input_tokens + longer), 1), round(measured.output_tokens)
    options = read_options(draft.options_json)
    terse = draft.cells_json and not (options.grants or draft.schedule_json)
    attached = [as_json(each) for each in (options.context, options.schema) if each]
    text = "".join([draft.message, agent.system_prompt or "", *attached])
    tools = sum(_TOOL_TOKENS.get(grant, 0) for grant in options.grants)
    added = (_TERSE_TOKENS if terse else _INSTRUCTION_TOKENS) + tools + _FILE_TOKENS * len(options.attach or ())
    sent = ceil(len(text.encode()) / BYTES_PER_TOKEN) + added
    return sent, min(filter(None, (REPLY_TOKENS, agent.output_limit, options.max_tokens)))


@cache
def _published(listing: tuple[str, str]) -> "Rates":
    from ...workers.agents import prices

    return prices.published(*listing)


def _rates(agent: Agent) -> "Rates":
    """The published price list is slow to load, so it is skipped for an agent whose settings state its prices."""
    from ...workers.agents import prices

    listing = not agent.stated_prices and prices.listing(agent)
    return prices.of_agent(agent, _published(listing) if listing else ())
