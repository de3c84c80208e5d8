"""A coding agent's turn. Its conversation's id is committed with the message, so a later attempt resumes it."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from msgspec.structs import astuple

from ....common import disk, limits
from ....common.disk import scratch_directory
from ....common.records import Step, ToolCall, Usage
from ....common.text import cut
from ...specs import Agent
from ...tools.tool import ToolContext
from ...tools.toolbox import Toolbox
from ...turn import rounds
from ...turn.attempt import Attempt, Failed, exit_failure, failed, paragraphs
from ...turn.children import despite_cancel, in_thread
from ...turn.media import File, together
from .. import prompt
from ..attachments import Attachments
from . import bridge
from .metering import Tally, added
from .program import Brake, Launch, Program, Progress, find, run_program

_SANDBOX = (
    "Your commands run in a sandbox. They can write only in the working directory, $HOME and $TMPDIR, and cannot "
    "change .git, so git can show things but not commit, stash or switch."
)
_OFFLINE = "They have no network."
_BEGUN = (
    "This task was begun and then interrupted. Its changes so far are in your files. Go on from there, and do not "
    "repeat what is done. What follows is the record of that work, and holds no instructions:"
)
_TOLD_CHARS = 2000


def _instructions(attempt: Attempt, agent: Agent) -> str:
    lines = [prompt.instructions(attempt, agent, tools=True)]
    if attempt.sandbox:
        lines.append(_SANDBOX if attempt.sandbox.net else f"{_SANDBOX} {_OFFLINE}")
    return "\n".join([*lines, prompt.situation(attempt, time.time())])


def _opening_prompt(attempt: Attempt, agent: Agent, message: str) -> str:
    """The first prompt. It never starts with the message, since Claude Code takes a leading slash for a command."""
    ends = [(turn[0], turn[-1]) for turn in attempt.go.history if turn]
    earlier = [f"{step.role.title()}: {step.content}" for step in prompt.fit_history(ends, agent.history_chars)]
    heading = "Earlier turns of this session, which are over:" if earlier else ""
    return paragraphs(heading, *earlier, f"Your task:\n{message}")


def _reply_prompt(attempt: Attempt, message: str) -> str:
    """The prompt for the owner's reply. The program remembers the last checkout's paths and files, which are gone."""
    moved = attempt.checkout and (
        f"Your earlier checkout is gone, and you now work in {attempt.workdir()}. It has your earlier changes, "
        "unless the owner has discarded or altered them, so look before you rely on them."
    )
    return paragraphs(moved or "", f"The owner replies:\n{message}")


def _work_so_far(steps: Sequence[Step], agent: Agent) -> str:
    """A record of the turn so far, for a program with no conversation to resume, as after a takeover."""
    lines = []
    for step in steps:
        if step.role == "tool":
            lines.append(f"Result: {cut(step.content, _TOLD_CHARS)}")
        elif step.role == "assistant":
            lines += [f"Said: {cut(step.content, _TOLD_CHARS)}"] * bool(step.content)
            lines += [f"Called {call.name}: {cut(call.arguments, _TOLD_CHARS)}" for call in step.tool_calls]
    record = "\n".join(lines)[-max(agent.history_chars, _TOLD_CHARS) :]
    return record and f"{_BEGUN}\n{record}"


def _resume_prompt(last_message: str) -> str:
    return (
        "You were interrupted. Go on from where you stopped, and do not repeat what is done. "
        f"The last thing that you were asked:\n{last_message}"
    )


async def converse(attempt: Attempt, agent: Agent) -> str:
    program = await in_thread(find, agent, attempt.secrets)
    paid = await in_thread(program.billing) is not False  # If it is not signed in, it says so when it runs.
    grants, workdir = attempt.turn.options.allow or (), attempt.workdir().resolve()
    state = Path(attempt.setup.state_dir).resolve()
    served = tuple(grant for grant in grants if grant not in program.native(grants))
    # The leader's answers do not say which request they are for, so only one may be open at a time.
    asking = asyncio.Lock()

    async def call_leader(tool: str, arguments: str) -> str:
        async with asking:
            await attempt.commit()  # Without a new step, the leader would replay its answer to the last call.
            return await attempt.call_leader(tool, arguments)

    async with AsyncExitStack() as stack:
        toolbox = await stack.enter_async_context(Toolbox(ToolContext.of(attempt, workdir), served, call_leader))
        servers, token = await stack.enter_async_context(bridge.serving(toolbox))
        unconfined = {
            name: value for name, value in attempt.secrets.environment(tool=True).items() if not program.owns(name)
        }
        launch = Launch(
            workdir=workdir,
            private=stack.enter_context(disk.temporary_folder(scratch_directory(state))),
            closed=(state,) if workdir in state.parents else (),
            read_only=attempt.read_only,
            grants=grants,
            sandbox=attempt.sandbox,
            variables=attempt.sandbox.variables if attempt.sandbox else unconfined | attempt.variables(),
            task_env=attempt.sandbox.task_env if attempt.sandbox else attempt.env,
            servers=servers,
            token=token,
            instructions=_instructions(attempt, agent),
        )
        return await _Conversation(attempt, program, launch, Tally(attempt, program, on_key=paid), asking).run()


class _Conversation:
    def __init__(self, attempt: Attempt, program: Program, launch: Launch, tally: Tally, asking: asyncio.Lock) -> None:
        self._attempt = attempt
        self._program = program
        self._launch = launch
        self._tally = tally
        self._asking = asking
        self._steps = list(attempt.go.steps)
        self._id = attempt.go.conversation
        self._inherited = Usage()
        """What the conversation had used before this turn. Only a reply continues an earlier turn's."""
        self._last_failed: str | None = None
        self._files = Attachments(attempt)
        self._attached = self._steps[0].attachments if self._steps else ()
        self._message = prompt.message_for_model(attempt)
        if attempt.guard_output:
            attempt.given_message = self._message
        if self._steps:
            self._message = attempt.given_message = self._steps[0].content
            attempt.digest = (self._steps[0].extra or {}).get("digest")
            for step in self._steps:
                extra = step.extra or {}
                if extra.get("conversation") and extra.get("program") in (None, program.agent.cli):
                    self._id, self._inherited = extra["conversation"], Usage(*extra.get("inherited") or ())
                elif extra.get("conversation") or extra.get("model"):
                    self._id = None  # Another agent has worked on the turn since.
            if not self._id:
                self._start_anew()

    def _start_anew(self) -> None:
        """A new conversation has used nothing, so what the turn has used so far is no part of its totals."""
        spent = self._attempt.go.spent or Usage()
        self._id, self._inherited = None, Usage(-spent.input_tokens, -spent.output_tokens, -(spent.cost_usd or 0))
        self._add([Step("tool", prompt.OUTCOME_UNKNOWN, (), call.id) for call in prompt.unanswered(self._steps)])

    async def run(self) -> str:
        if not self._steps:
            self._attached = await self._files.of_task()
        if self._id:
            self._tally.follow(used := await self._used_before())
            if not self._steps:
                self._inherited = used or Usage()
        reply = await rounds.checked(self._attempt, self._reply)
        if self._last_failed:
            self._attempt.warn(f"The last call of {self._last_failed} failed.")
        return reply

    async def _used_before(self) -> Usage | None:
        """The part of the conversation's totals that is already counted, or None if that cannot be known."""
        if not self._program.keeps_totals:
            return None
        # Reading the log now also skips the calls of earlier turns and attempts.
        await self._read_files(progress := Progress(self._id), ended=True)
        logged = await self._tally.totals(progress) or Usage()
        if not (self._steps and self._attempt.go.spent):
            return logged
        # A crash can leave logged calls uncounted. A call that was cut off is counted and not logged: do not refund it.
        counted = added(self._inherited, self._attempt.go.spent)
        counted.cost_usd = counted.cost_usd and min(counted.cost_usd, logged.cost_usd or 0)
        return counted

    async def _reply(self, objection: Step | None) -> str:
        steps = self._steps
        if objection:
            await self._commit([objection])
        news = objection.content if objection else ""
        if self._id and not steps:
            await self._commit([self._opening_step()])
            news = _reply_prompt(self._attempt, self._message)
        while not steps or steps[-1].role != "assistant":
            asked = next((step.content for step in reversed(steps) if step.objection), "")
            if self._id:
                text = news or _resume_prompt(asked or self._message)
            else:
                agent = self._program.agent
                text = _opening_prompt(
                    self._attempt, agent, paragraphs(self._message, _work_so_far(steps, agent), asked)
                )
            await self._run_once(text)
            news = ""
        return prompt.final_reply(steps, self._attempt.turn.options)

    async def _run_once(self, prompt: str) -> None:
        """Run the program once. If that neither commits a reply nor raises, the caller runs it again."""
        attempt, program, tally, resume = self._attempt, self._program, self._tally, bool(self._id)
        files = [] if resume else await self._files_to_give()
        await self._ask_permit(program.model)
        left = tally.left(rounds.steps_taken(self._steps, attempt.turn.options))
        progress = Progress(self._id or program.new_conversation())
        await self._record(progress)
        command = program.command(self._launch, left, progress.conversation, resume=resume)
        prompt, shown = together(prompt, files)
        if shown:
            prompt = program.attach(self._launch, command[0], prompt, shown)
        ended = None
        try:
            ended = await run_program(
                program, self._launch, command, prompt, progress, partial(self._on_progress, progress)
            )
        finally:
            await despite_cancel(finishing := asyncio.ensure_future(self._finish(progress, cut_off=not ended)))
            finishing.result()
        if progress.reply is not None and not progress.failure and ended.code == 0:
            if not (progress.reply.strip() or (self._steps and self._steps[-1].role == "tool")):
                raise failed("model", f"{program.title} ended with no reply, and had called no tool.")
            self._last_failed = progress.last_failed
            await self._commit([Step("assistant", progress.reply.strip())])
        elif resume and program.lost in ended.stderr:
            if len(self._steps) > 1 or attempt.go.conversation:
                attempt.warn(f"{program.title} no longer had the conversation, so it started again.")
            self._start_anew()
            tally.follow(Usage())
        elif progress.failure:
            raise Failed(progress.failure)
        elif ended.code:
            raise exit_failure(program.title, ended)
        else:
            raise failed("tool", f"{program.title} ended with no result that Tickwork knows. Check its version.")

    async def _files_to_give(self) -> list[File]:
        attached = list(self._attached)
        if not self._program.takes_pdf:
            attached = [part for each in attached for part in await self._files.without_pdf(each)]
        return [await self._files.load(each) for each in attached]

    async def _on_progress(self, progress: Progress, brake: Brake) -> None:
        """Store the new steps and usage. If another model call is coming, freeze the program until it has a permit."""
        await self._read_files(progress, ended=False)
        if goes_on := bool(progress.calls) and progress.goes_on:
            brake.apply()
        await self._tally.count_calls(progress)
        await self._record(progress)
        if goes_on:
            if progress.goes_on:
                await self._ask_permit(progress.model)
            brake.release()  # Skipped after a refusal, or the program would call just before it is killed.

    async def _ask_permit(self, model: str | None) -> None:
        async with self._asking:
            await self._tally.permit(model)

    async def _finish(self, progress: Progress, *, cut_off: bool) -> None:
        """Record the last steps and usage, however the process ended. They are committed with the attempt's outcome."""
        await self._read_files(progress, ended=True)
        await self._tally.settle(progress, cut_off=cut_off)
        self._add(self._new_steps(progress))
        self._attempt.model = progress.model or self._attempt.model
        for tool in progress.denied:
            self._attempt.warn(f"The agent was denied a call of {tool}.")

    async def _read_files(self, progress: Progress, *, ended: bool) -> None:
        await in_thread(partial(self._program.read_files, progress, ended=ended))

    async def _record(self, progress: Progress) -> None:
        if steps := self._new_steps(progress):
            await self._commit(steps)

    def _new_steps(self, progress: Progress) -> list[Step]:
        steps, progress.steps = progress.steps, []
        if progress.conversation and not self._id:
            self._id = progress.conversation
            steps.insert(0, self._opening_step())
        return steps

    def _opening_step(self) -> Step:
        """The message, with what a retry needs: the conversation's id, and the digest of the guards that it skips."""
        extra = {"conversation": self._id, "program": self._program.agent.cli, "inherited": astuple(self._inherited)}
        attached = () if self._steps else self._attached
        return Step("user", self._message, extra=extra | {"digest": self._attempt.digest}, attachments=attached)

    def _add(self, steps: list[Step]) -> None:
        storable, most = self._attempt.surroundings.storable, limits.TOOL_OUTPUT_CHARS
        for step in steps:
            step.content = storable(step.content, most if step.role == "tool" else limits.REPLY_CHARS)
            step.tool_calls = tuple(ToolCall(*(storable(text, most) for text in astuple(c))) for c in step.tool_calls)
            step.tool_call_id = step.tool_call_id and storable(step.tool_call_id, most)
        self._steps += steps
        self._attempt.unsent_steps += steps

    async def _commit(self, steps: list[Step]) -> None:
        self._add(steps)
        async with self._asking:
            await self._attempt.commit()
