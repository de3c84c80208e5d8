"""Give each model call its permit once its limiter allows. It stores nothing, so it works outside the transaction."""

from collections import defaultdict
from collections.abc import Sequence

from ...store.queue import Hold
from ...workers.pool.pool import Died, Event
from ...workers.protocol import Called, Failure, Finished, Permit
from ..pacing.limiter import PacedEndpoint, PacedTurn, Pause
from ..pacing.status import LimiterStatus
from ..pacing.window import opening_size
from ..settings.blocks import Settings
from .unit_of_work import UnitOfWork

_GAP_MS_PER_TURN = 0.02
_LONGEST_GAP_MS = 8


class Pacer:
    """`pauses` has the agents that the next tick must hold."""

    def __init__(self) -> None:
        self.endpoints: dict[str, PacedEndpoint] = {}
        """By agent. Agents with the same address, key and model share an endpoint."""
        self.pauses: list[tuple[str, Pause]] = []
        self._shared: dict[object, PacedEndpoint] = {}
        self._retired: set[PacedEndpoint] = set()
        self._turns: dict[int, tuple[PacedEndpoint, PacedTurn]] = {}
        self._implied: list[str] = []
        """The agents named PROVIDER:MODEL that tasks have used so far."""

    def configure(self, settings: Settings) -> None:
        """A limiter keeps what it has learnt, unless its stated limits change.

        If its agents differ, the lowest limit applies.
        """
        self._settings = settings
        sharing: dict[object, list[str]] = defaultdict(list)
        for name in dict.fromkeys([*settings.agents, *self._implied]):
            if (agent := settings.agents[name]).kind().paced:
                server = agent.address.rstrip("/") if agent.address else agent.provider
                sharing[server, agent.key_variable, agent.model].append(name)
        before, self._shared, self.endpoints = self._shared, {}, {}
        for key, names in sharing.items():
            agents = [settings.agents[name] for name in names]
            requests = min(filter(None, (agent.requests_per_minute for agent in agents)), default=None)
            tokens = min(filter(None, (agent.tokens_per_minute for agent in agents)), default=None)
            terms = (requests, tokens), min(filter(None, map(opening_size, agents)), default=None)
            kept = before.get(key)
            self._shared[key] = kept if kept and (kept.stated, kept.opening) == terms else PacedEndpoint(*terms)
            self.endpoints |= dict.fromkeys(names, self._shared[key])
        self._retired |= set(before.values()).difference(self._shared.values())

    def endpoint(self, agent: str) -> PacedEndpoint | None:
        if agent not in self.endpoints and self._settings.kind_of(agent).paced:
            self._implied.append(agent)
            self.configure(self._settings)
        return self.endpoints.get(agent)

    def receive(self, events: Sequence[Event], now: int) -> None:
        if not self._turns:
            return
        for event in events:
            if type(event) is Called and event.run in self._turns:
                endpoint, turn = self._turns[event.run]
                if pause := endpoint.called(turn, event, now):
                    self.pauses += [(agent, pause) for agent in {turn.agent, *self._agents_of(endpoint)}]
            elif type(event) is Finished:
                self._end(event.run, now)
            elif type(event) is Died:
                for run in [run for run, (_, turn) in self._turns.items() if turn.worker == event.worker]:
                    self._end(run, now)

    def permit(self, work: UnitOfWork) -> None:
        """Add the permits that are due to the tick's messages, and set its wake-up. Call this after the commit."""
        self.pauses = []
        for active in work.events.started:
            if endpoint := self.endpoints.get(active.row.agent):
                row, run = active.row, active.run
                timeout_ms = row.options.timeout_ms or work.settings.tasks.timeout_ms
                turn = PacedTurn(run.seq, row.seq, row.agent, run.worker, row.backlog, timeout_ms)
                self._turns[turn.run] = endpoint, turn
                endpoint.begin(turn)
        for active, request, permit in work.funded:
            if request.run in self._turns:
                endpoint, turn = self._turns[request.run]
                endpoint.enqueue(turn, request, permit)
            else:
                work.messages[active.run.worker].append(permit)
        for hold in work.holds.all.values():
            if hold.busy and hold.until > work.now:
                self._dismiss(work, hold)
        for endpoint in self._in_use():
            full = endpoint.room(work.now, backlog=True) <= 0
            for turn, permit in endpoint.permits(work.now):
                work.messages[turn.worker].append(permit)
            for wait in endpoint.window.waits(work.now) if endpoint.window else ():
                if wait.run in self._turns:
                    work.messages[self._turns[wait.run][1].worker].append(wait)
            if full and endpoint.room(work.now, backlog=True) > 0:
                work.wake_by(work.now)
            elif (at := endpoint.next_at(work.now)) is not None:
                work.wake_by(at)

    @property
    def least_gap_ms(self) -> float:
        """The shortest time between ticks.

        While a provider sets the pace, events can wait a little and share a tick.
        """
        waiting = self._turns and any(endpoint.has_waiting for endpoint in self._shared.values())
        return min(len(self._turns) * _GAP_MS_PER_TURN, _LONGEST_GAP_MS) if waiting else 0

    def statuses(self, now: int) -> list[LimiterStatus]:
        """The status of each limiter that is in use."""
        found = ((each, each.status(now)) for each in self._shared.values())
        return [
            LimiterStatus(self._agents_of(each), *status)
            for each, status in found
            if status.in_flight or status.calls_per_second or status.limiting
        ]

    def _in_use(self) -> list[PacedEndpoint]:
        """The current endpoints, plus replaced ones that still have turns from before the settings changed."""
        if self._retired:
            self._retired &= {endpoint for endpoint, _ in self._turns.values()}
        return [*self._shared.values(), *self._retired]

    def _agents_of(self, endpoint: PacedEndpoint) -> list[str]:
        return [agent for agent, each in self.endpoints.items() if each is endpoint]

    def _dismiss(self, work: UnitOfWork, hold: Hold) -> None:
        """Send back the turns that wait for a held agent, so that they free their workers. It costs them no attempt."""
        failure = Failure("transport", hold.message, hold="busy", source="request")
        for _, turn in self._turns.values():
            if turn.request and turn.agent == hold.agent:
                turn.request = None
                work.messages[turn.worker].append(Permit(turn.run, failure=failure))

    def _end(self, run: int, now: int) -> None:
        if run in self._turns:
            endpoint, turn = self._turns.pop(run)
            endpoint.end(turn, now)
