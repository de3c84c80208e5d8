"""Get the model's next answer over either wire, adapting the request where the server asks for that."""

import asyncio
import time
from collections.abc import Sequence

from ...common import limits
from ...common.records import Step
from ...common.text import clean
from ..specs import Agent
from ..tools.toolbox import Toolbox
from ..turn.attempt import Attempt, Failed, failed
from . import history, prompt
from .spending import Meter
from .wires import answers
from .wires.wire import GIVE_UP_TOOL, Completion, Refusal, Request, Response, Wire, credentials_of

_SHORTEST_RESULT = 500
_RESENDS = 2


class Chat:
    def __init__(self, attempt: Attempt, agent: Agent, wire: Wire, meter: Meter, toolbox: Toolbox) -> None:
        self._attempt = attempt
        self._agent = agent
        self._wire = wire
        self._meter = meter
        self._is_tool = toolbox.knows
        self._tools = toolbox.definitions
        self._schema = attempt.turn.options.schema
        # Fixed for the attempt, or each call would miss the provider's cache.
        self._situation = prompt.situation(attempt, time.time())
        self._history = history.fit(attempt.go.history, agent.history_chars)
        self._result_chars = limits.TOOL_OUTPUT_CHARS
        self._resends = 0

    async def answer(self, steps: Sequence[Step]) -> Step:
        """The step as the model wrote it. Its calls are not redacted, since they are yet to be run."""
        cut_at = 0
        while True:
            response = await self._call(self._request(steps), cut_at)
            if limit := self._meter.cut_at(response):
                cut_at = limit
            elif isinstance(outcome := response.outcome, Completion):
                return self._step(outcome, steps)
            elif not self._adapt(outcome, steps):
                raise Failed(outcome.failure)

    async def _call(self, request: Request, cut_at: int) -> Response:
        """Every call to a model passes through here."""
        keys = credentials_of(self._agent, self._attempt.secrets)
        await self._wire.prepare(keys)
        output_limit = await self._meter.allow_call(request, cut_at)
        try:
            response = await self._wire.send(request, keys, output_limit)
        except asyncio.CancelledError:
            self._meter.record(None)
            raise
        self._meter.record(response)
        return response

    def _request(self, steps: Sequence[Step]) -> Request:
        return Request(
            prompt.instructions(self._attempt, self._agent, tools=bool(self._tools)),
            self._situation,
            history.sendable((*self._history, *steps), self._wire.author, self._result_chars),
            self._tools,
            self._schema,
            reformatting=steps[-1].objection == "schema",
        )

    def _adapt(self, refusal: Refusal, steps: Sequence[Step]) -> bool:
        """Change the request so that it may pass. Each change can be made only so often."""
        if refusal.failure.hold == "busy":
            return True  # The leader says when to try again, or that the turn must give up its worker.
        if refusal.remedy == "drop_limit":
            return True  # The meter has noted it, so the next permit has a lower limit or none.
        if refusal.remedy == "shrink":
            return self._shrink(steps)
        if refusal.remedy == "drop_tools" and self._tools:
            self._tools = []
            self._attempt.warn(
                "The server refused tools, so the model worked without them. "
                "Choose a model that takes tools, or give the task --allow none."
            )
            return True
        if refusal.remedy == "drop_schema" and self._schema is not None:
            self._schema = None  # The prompt still states it, and the reply is still checked.
            return True
        self._resends += 1
        return refusal.remedy == "resend" and self._resends <= _RESENDS

    def _shrink(self, steps: Sequence[Step]) -> bool:
        if self._history:
            self._history = history.fit(self._attempt.go.history, history.size(self._history) // 2)
            self._attempt.warn(
                "Earlier turns of the session were left out, because the request was too large for the model. "
                "Lower the agent's historyChars, or give the task --fresh."
            )
            return True
        longest = max((len(step.content) for step in steps if step.role == "tool"), default=0)
        self._result_chars = min(longest, self._result_chars) // 2
        if self._result_chars < _SHORTEST_RESULT:
            return False
        self._attempt.warn("The model saw only the start of a tool's result, because the request was too large for it.")
        return True

    def _step(self, completion: Completion, steps: Sequence[Step]) -> Step:
        attempt, who = self._attempt, self._wire.who
        attempt.model = completion.model or self._agent.model
        try:
            completion = history.usable(completion, lambda name: name == GIVE_UP_TOOL or self._is_tool(name))
        except history.Unusable as error:
            raise failed("model", f"{who} {error}") from None
        # Once its tools have done the work, a model may have nothing to add.
        if completion.blank and steps[-1].role != "tool":
            raise failed("model", f"{who} sent an answer with no content.")
        for call in completion.calls:
            if call.name == GIVE_UP_TOOL:
                raise prompt.gave_up(clean(str(answers.parse(call.arguments).get("reason") or "")))
        extra = {"model": self._wire.author, "echo": completion.echo} if completion.calls or completion.echo else None
        text = attempt.surroundings.storable(completion.text, limits.REPLY_CHARS)
        return Step("assistant", text, completion.calls, extra=extra)
