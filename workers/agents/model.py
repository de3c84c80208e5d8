"""The built-in tool loop: get each answer from the model, run its calls, and commit each step before the next."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.arguments import Malformed
from ...common.errors import BadInput
from ...common.records import DEFAULT_GRANTS, Attachment, Step, ToolCall
from ...common.text import clean, one_line
from ..providers import lack
from ..secrets import Secrets
from ..specs import Agent
from ..tools.tool import ERROR_LABEL, ToolContext, ToolResult
from ..tools.toolbox import Toolbox
from ..turn import media, rounds
from ..turn.attempt import Attempt, Failed, Suspended, failed
from ..turn.children import imported
from . import batching, prompt, spending
from .attachments import Attachments
from .spending import Meter
from .wires import wire
from .wires.wire import GIVE_UP_TOOL, Completion, Refusal, Request, Response, Wire, credentials_of

_SHORTEST_RESULT = 500
_RESENDS = 2
_NOT_SHOWN = f"{ERROR_LABEL}this file is too large for you, or of a kind that you cannot take. Go on without it."
# How long providers cache a prompt.
_CACHED_S = 300

_unenforceable: deque[int] = deque(maxlen=256)
"""Hashes of each model and schema for which the model answered only after the server stopped enforcing the schema."""


class Chat:
    def __init__(self, attempt: Attempt, agent: Agent, wire: Wire, meter: Meter, toolbox: Toolbox) -> None:
        self._attempt = attempt
        self._agent = agent
        self._wire = wire
        self._meter = meter
        self._is_tool = toolbox.knows
        self._tools = toolbox.definitions
        schema = attempt.turn.options.schema
        self._schema_key = hash((wire.who, wire.author, msgspec.json.encode(schema)))
        self._schema = None if self._schema_key in _unenforceable else schema
        # Keep the prompt's clock unchanged while the provider's cache lasts, even in a retry.
        clocks = [step.extra.get("clock", 0) for step in attempt.go.steps if step.role == "assistant" and step.extra]
        self._clock = clocks[-1] if clocks and 0 <= time.time() - clocks[-1] < _CACHED_S else time.time()
        # A batch's answer was written to the prompt of an earlier attempt.
        self._altered = bool(attempt.go.answer) or any(clock != self._clock for clock in clocks)
        self._situation = prompt.situation(attempt, self._clock)
        self._history = prompt.fit_history(attempt.go.history, agent.history_chars)
        self._result_chars = limits.TOOL_OUTPUT_CHARS
        self._resends = 0
        self.files = Attachments(attempt)
        self._unpacked: dict[Attachment, list[Attachment]] = {}
        """What stands in for each PDF that the model has refused."""
        self._withheld: set[Attachment] = set()
        """The files that a tool gave, and that the model has refused."""

    async def answer(self, steps: Sequence[Step]) -> Step:
        """Get the model's next step. Its tool calls are not redacted, since they are yet to be run."""
        cut_at = 0
        while True:
            response = await self._call(request := self._request(steps), cut_at)
            if limit := self._meter.cut_at(response):
                cut_at = limit
            elif isinstance(outcome := response.outcome, Completion):
                if step := self._step(outcome, steps):
                    return step
            elif not (self._adapt(outcome, steps) or await self._adapt_files(outcome, request)):
                raise Failed(outcome.failure)

    async def _call(self, request: Request, cut_at: int) -> Response:
        """Every call to a model passes through here."""
        if collected := await batching.call(self._attempt, self._agent, self._meter, request, cut_at):
            return collected
        keys = credentials_of(self._agent, self._attempt.secrets)
        await self._wire.prepare(keys)
        async with self.files.loaded(request.attachments) as contents:
            output_limit = await self._meter.allow_call(request, cut_at)
            try:
                response = await self._wire.send(request._replace(contents=contents), keys, output_limit)
            except asyncio.CancelledError:
                self._meter.record(None)
                raise
        if self._meter.permit.crowded:
            response = wire.as_busy(response)
        self._meter.record(response)
        return response

    def _request(self, steps: Sequence[Step]) -> Request:
        return Request(
            prompt.instructions(self._attempt, self._agent, tools=bool(self._tools)),
            self._situation,
            prompt.sendable((*self._history, *map(self._as_taken, steps)), self._wire.author, self._result_chars),
            self._tools,
            self._schema,
            reformatting=steps[-1].objection == "schema",
            altered=self._altered,
            terse_form=prompt.terse_form(self._attempt.turn.options) if self._attempt.go.terse else "",
        )

    def _adapt(self, refusal: Refusal, steps: Sequence[Step]) -> bool:
        """Change the request so that it may pass. Each change can be made only so often."""
        if refusal.failure.hold == "busy":
            return True  # The leader says when to try again, or that the turn must give up its worker.
        if refusal.remedy == "drop_limit":
            return True  # The meter has noted the refusal, so the next permit has a lower limit or none.
        self._altered = True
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

    async def _adapt_files(self, refusal: Refusal, request: Request) -> bool:
        """Retry with other or fewer files. Servers word this refusal in many ways, so any unexplained one counts."""
        failure, attached = refusal.failure, request.attachments
        if failure.category != "tool" or not attached:
            return False
        read = [each for step in request.steps if step.role == "tool" for each in step.attachments]
        if refusal.remedy != "shrink" and (pdfs := [each for each in attached if each.media_type == media.PDF]):
            self._unpacked |= {each: await self.files.without_pdf(each) for each in pdfs}
        elif read:
            self._withheld.update(read)
            self._attempt.warn(f"The model could not be shown {read[-1].name}, which it had read. {failure.message}")
        else:
            names = one_line(", ".join(dict.fromkeys(each.name for each in attached)), 200)
            failure.message = f"The call with {names} attached failed. {failure.message}"
            return False
        self._schema = None if self._schema_key in _unenforceable else self._attempt.turn.options.schema
        return True

    def _as_taken(self, step: Step) -> Step:
        if not step.attachments:
            return step
        attached = tuple(part for each in step.attachments for part in self._unpacked.get(each, [each]))
        if step.role == "tool" and self._withheld.intersection(attached):
            return replace(step, content=_NOT_SHOWN, attachments=())
        return replace(step, attachments=attached)

    def _shrink(self, steps: Sequence[Step]) -> bool:
        if self._history:
            self._history = prompt.fit_history(self._attempt.go.history, prompt.history_size(self._history) // 2)
            self._attempt.warn(
                "Earlier turns of the session were left out, because the request was too large for the model. "
                "Lower the agent's historyChars, or give the task --fresh."
            )
            return True
        if any(self._as_taken(step).attachments for step in steps if step.role == "tool"):
            return False  # A file that a tool gave is the likelier cause.
        longest = max((len(step.content) for step in steps if step.role == "tool"), default=0)
        self._result_chars = min(longest, self._result_chars) // 2
        if self._result_chars < _SHORTEST_RESULT:
            return False
        self._attempt.warn("The model saw only the start of a tool's result, because the request was too large for it.")
        return True

    def _step(self, completion: Completion, steps: Sequence[Step]) -> Step | None:
        """Turn a completion into a step. Returns None if the model must be asked again."""
        attempt, who = self._attempt, self._wire.who
        attempt.model = completion.model or self._agent.model
        try:
            completion = prompt.usable(completion, lambda name: name == GIVE_UP_TOOL or self._is_tool(name))
        except prompt.Unusable as error:
            raise failed("model", f"{who} {error}") from None
        if completion.text or completion.calls:
            if self._schema != attempt.turn.options.schema and self._schema_key not in _unenforceable:
                _unenforceable.append(self._schema_key)
        elif completion.enforced and self._schema is not None:
            self._schema, self._altered = None, True
            attempt.go.defer = False  # The attempt that resumes after a batch would not know of this change.
            return None
        elif steps[-1].role != "tool":  # Once its tools have done the work, a model may have nothing to add.
            raise failed("model", f"{who} sent an answer with no content.")
        for call in completion.calls:
            if call.name == GIVE_UP_TOOL:
                raise prompt.gave_up(clean(str(wire.parse(call.arguments).get("reason") or "")))
        extra = {"model": self._wire.author, "echo": completion.echo, "clock": self._clock}
        text = attempt.surroundings.storable(completion.text, limits.REPLY_CHARS)
        return Step("assistant", text, completion.calls, extra=extra if completion.calls or completion.echo else None)


_MALFORMED_IN_A_ROW = 3
_ARGUMENTS_LOST = (
    "this call was not run. The run was interrupted, and the call's arguments held a secret, which is never "
    "stored. Make the call again."
)
_SECRET_IN_QUESTION = (
    "this call was not run. It needs the owner's approval, and its arguments hold a secret, which cannot be "
    "stored or shown. Make the call without the secret."
)
_DO_NOT_INSIST = "Do not try to do the same in another way. Go on without it, or say what you could not do."


def wire_module(agent: Agent) -> str:
    """The module whose `WIRE` class the agent needs. Each is heavy, so it is imported only when needed."""
    provider = agent.known_provider
    return f"{__package__}.wires.{'hosted' if provider and provider.library_name else 'compatible'}"


async def converse(attempt: Attempt, agent: Agent) -> str:
    if agent.known_provider and (cause := lack(agent.known_provider, agent.url)):
        raise failed("tool", cause, "tickwork")
    wire: Wire = (await imported(wire_module(agent))).WIRE(agent)
    meter = spending.Meter(attempt, agent)
    await meter.look_up()
    options = attempt.turn.options
    grants = DEFAULT_GRANTS if options.allow is None else options.grants
    # Most turns call no tool, so the session's directory is made only when it is needed.
    context = ToolContext.of(attempt, attempt.workdir(create=any(grant.startswith("mcp:") for grant in grants)))
    async with Toolbox(context, grants, attempt.call_leader, options.ask or (), attempt.replay) as toolbox:
        chat = Chat(attempt, agent, wire, meter, toolbox)
        return await _Loop(attempt, chat, toolbox, () if attempt.go.steps else await chat.files.of_task()).run()


class _Loop:
    def __init__(self, attempt: Attempt, chat: Chat, toolbox: Toolbox, attached: tuple[Attachment, ...]) -> None:
        self._attempt = attempt
        self._chat = chat
        self._toolbox = toolbox
        self._steps = list(attempt.go.steps)
        self._malformed = 0
        self._decision = attempt.go.decision
        asked = prompt.message_for_model(attempt)
        if self._steps:
            attempt.digest = (self._steps[0].extra or {}).get("digest")
            if self._steps[0].content != asked or attempt.go.inputs:
                attempt.given_message = self._steps[0].content
        else:
            # The digest is stored with the message, because a resumed turn does not run its guards again.
            extra = {"digest": attempt.digest} if attempt.digest else None
            self._add(Step("user", asked, extra=extra, attachments=attached))
            if attempt.guard_output:
                attempt.given_message = asked

    async def run(self) -> str:
        attempt, steps = self._attempt, self._steps
        reply = await rounds.checked(attempt, self._reply)
        self._warn_of_last_calls()
        if len(steps) == len(attempt.unsent_steps) and steps[0].content == attempt.turn.message:
            attempt.unsent_steps.clear()  # The leader has the message and gets the reply, so no step adds anything.
        return reply

    async def _reply(self, objection: Step | None) -> str:
        attempt, steps = self._attempt, self._steps
        if objection:
            await self._commit(objection)
        elif calls := prompt.unanswered(steps):
            if self._may_have_begun(calls[0]) and self._toolbox.changes(calls[0].name):
                self._decision = None
                attempt.warn(f"A call of {calls[0].name} was interrupted, and may or may not have taken effect.")
                await self._commit(Step("tool", prompt.OUTCOME_UNKNOWN, tool_call_id=calls[0].id))
            await self._run_calls()
        while steps[-1].role != "assistant":
            limit = attempt.turn.options.max_steps
            if limit and rounds.steps_taken(steps, attempt.turn.options) >= limit:
                raise failed("steps", f"The model took {limit} steps with no reply. See --max-steps.")
            answer = await self._chat.answer(steps)
            self._add(answer)
            if answer.tool_calls or attempt.turn.options.check:
                await attempt.commit()
                await self._run_calls()
        return prompt.final_reply(steps, attempt.turn.options)

    def _may_have_begun(self, call: ToolCall) -> bool:
        """Whether an earlier attempt may have started the call. An approval is marked as used before that."""
        return self._decision.state == "used" if self._decision else not self._toolbox.asks(call.name)

    def _warn_of_last_calls(self) -> None:
        """If one of the last tool calls failed, the model replied without mending that, so warn the owner."""
        names: dict[str | None, str] = {}
        failures: list[Step] = []
        for step in self._steps:
            if step.tool_calls:
                names, failures = {call.id: call.name for call in step.tool_calls}, []
            elif step.outcome in ("error", "exit"):
                failures.append(step)
        if failures:
            cause = one_line(failures[-1].content.removeprefix(ERROR_LABEL), 200)
            self._attempt.warn(f"The last call of {names.get(failures[-1].tool_call_id)} failed: {cause}")

    async def _run_calls(self) -> None:
        calls = prompt.unanswered(self._steps)
        if not calls:
            return
        self._attempt.workdir()
        faults = [await self._run(call) for call in calls]
        # Count malformed answers, not calls, so that the model sees each error before the next one counts.
        self._malformed = self._malformed + 1 if all(faults) else 0
        if self._malformed >= _MALFORMED_IN_A_ROW:
            raise failed(
                "grammar", f"The model's tool calls were malformed {self._malformed} times in a row: {faults[-1]}"
            )

    async def _run(self, call: ToolCall) -> Malformed | None:
        fault, attached = None, list[Attachment]()
        try:
            result = await self._result(call)
            attached += result.stored
            if file := result.file:
                earlier = sum(each.size for step in self._steps for each in step.attachments)
                media.require_room(file.name, earlier + len(file.data))
                attached.append(await self._chat.files.keep(file))
        except Malformed as error:
            fault, result = error, ToolResult.error(f"{error} Correct the arguments and call it again.")
        except BadInput as error:
            result = ToolResult.error(error)
        if warning := result.denial or result.warning:
            self._attempt.warn(warning)
        text = self._attempt.surroundings.storable(result.text, limits.TOOL_OUTPUT_CHARS)
        await self._commit(
            Step("tool", text, tool_call_id=call.id, outcome=result.outcome, attachments=tuple(attached))
        )
        return fault

    async def _result(self, call: ToolCall) -> ToolResult:
        asking = next(step for step in reversed(self._steps) if step.tool_calls)
        if call.id in (asking.extra or {}).get("redacted", ()):
            return ToolResult.error(_ARGUMENTS_LOST)
        decision, self._decision = self._decision, None
        if decision and decision.state == "denied":
            denial = f"A call of {decision.question.tool} was not run. {decision.reason}"
            return ToolResult.error(f"this call was not run. {decision.reason}\n{_DO_NOT_INSIST}", denial)
        if self._toolbox.asks(call.name):
            question = self._toolbox.question(call.name, call.arguments)
            if self._attempt.secrets.redact(call.arguments) != call.arguments:
                return ToolResult.error(_SECRET_IN_QUESTION)
            if not decision or (decision.state, decision.question) != ("approved", question):
                raise Suspended(question)
        if decision:
            await self._attempt.commit()  # The approval is now used, even if this attempt is cut off.
        return await self._toolbox.call(call.name, call.arguments)

    def _add(self, step: Step) -> None:
        self._steps.append(step)
        self._attempt.unsent_steps.append(_redacted(step, self._attempt.secrets))

    async def _commit(self, step: Step) -> None:
        self._add(step)
        await self._attempt.commit()


def _redacted(step: Step, secrets: Secrets) -> Step:
    """The step without secrets. It lists the calls that redaction changed, so that no later attempt runs them."""
    if step.role != "assistant" or not step.extra:
        return step
    extra = {name: step.extra[name] for name in ("model", "clock")}
    # Reasoning is signed, so it is kept whole or not at all.
    if (echo := step.extra["echo"]) and secrets.redact(str(echo)) == str(echo):
        extra["echo"] = echo
    calls = tuple(
        ToolCall(call.id, secrets.redact(call.name), secrets.redact(call.arguments)) for call in step.tool_calls
    )
    if altered := [call.id for call, written in zip(calls, step.tool_calls, strict=True) if call != written]:
        extra["redacted"] = altered
    return Step("assistant", step.content, calls, extra=extra)
