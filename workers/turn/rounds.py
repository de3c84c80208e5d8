"""An agent's rounds at `--schema` and `--check`. A failed round is committed as a step, so no crash repeats it."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from ...common import limits
from ...common.records import Options, Step
from ...common.templates import marked
from ...common.text import exit_note, one_line
from ..protocol import Failure
from ..specs import Agent
from .attempt import Attempt, Failed, exit_failure, failed, last_words, paragraphs
from .children import Exit, imported, in_thread, sh

DEFAULT_ROUNDS = 2
STALLED_ROUNDS = 3
_NOT_FOUND = 127
_NAMES_CHARS = 300

Reply = Callable[[Step | None], Awaitable[str]]
"""Asks the agent once. From the second round on, it first commits the objection to the last reply."""


def steps_taken(steps: Sequence[Step], options: Options) -> int:
    """The answers that count against --max-steps: with --rounds, those of the present round."""
    start = max((index for index, step in enumerate(steps) if options.rounds and step.objection), default=0)
    return sum(step.role == "assistant" for step in steps[start:])


def with_check(go: Callable[[Attempt, Agent, str], Awaitable[str]]) -> Callable[[Attempt, Agent], Awaitable[str]]:
    """Make a runner from a function that asks a program once. A program keeps steps only if it has --rounds."""

    async def run(attempt: Attempt, agent: Agent) -> str:
        steps = list(attempt.go.steps)

        async def add(step: Step) -> None:
            step.content = attempt.surroundings.storable(step.content, limits.REPLY_CHARS)
            new = [step] if steps else [Step("user", attempt.turn.message), step]
            steps.extend(new)
            attempt.unsent_steps += new
            await attempt.commit()

        async def reply(objection: Step | None) -> str:
            if not attempt.turn.options.rounds:
                return await go(attempt, agent, objection.content if objection else "")
            if objection:
                await add(objection)
            if not steps or steps[-1].role != "assistant":
                await add(Step("assistant", await go(attempt, agent, steps[-1].content if steps else "")))
            return steps[-1].content

        return await checked(attempt, reply)

    return run


async def checked(attempt: Attempt, reply: Reply) -> str:
    """Ask the agent, round after round, until its reply fits the schema and passes the check."""
    # A coding agent stores the message again when it begins a conversation. Other later messages are objections.
    earlier = [step.extra or {} for step in attempt.go.steps[1:] if step.role == "user"]
    trees = [extra.get("tree") for extra in earlier if "conversation" not in extra]
    options, objection = attempt.turn.options, None
    while True:
        try:
            return await _passed(attempt, await _fitted(attempt, await reply(objection)), len(trees) + 1)
        except _Objection as error:
            trees.append(await in_thread(attempt.checkout.fingerprint) if attempt.checkout else None)
            cause = f"{error.verdict(len(trees))}{error.detail}"
            if attempt.checkout and _has_stalled(trees):
                stalled = f"It was stopped, as {STALLED_ROUNDS} rounds in a row left the files in a state seen before."
                raise failed("check", f"{stalled} {cause}") from None
            if len(trees) >= (options.rounds or DEFAULT_ROUNDS):
                raise failed("check", cause) from None
            objection = Step(
                "user", error.for_agent, objection=error.by, extra={"tree": trees[-1]} if trees[-1] else None
            )
            if options.rounds:
                attempt.restart_clock()


def _has_stalled(trees: Sequence[str | None]) -> bool:
    """Whether none of the last rounds gave a new tree. A round that makes the first change is new, so never counts."""
    from ..worktrees.checkout import UNCHANGED

    return len(trees) >= STALLED_ROUNDS and set(trees[-STALLED_ROUNDS:]) <= {UNCHANGED, *trees[:-STALLED_ROUNDS]}


@dataclass
class _Objection(Exception):
    by: Literal["schema", "check"]
    for_agent: str
    detail: str

    def verdict(self, rounds: int) -> str:
        """The start of the owner's error message, which `detail` completes."""
        if self.by == "check":
            return "The reply failed its check" + {1: "", 2: " twice"}.get(rounds, f" {rounds} times")
        tried = {1: "", 2: ", even after a second go"}.get(rounds, f", even after {rounds} goes")
        return f"The reply does not fit the schema{tried}"


async def _fitted(attempt: Attempt, answer: str) -> str:
    if (schema := attempt.turn.options.schema) is None:
        return answer
    await imported(f"{__package__}.schemas")
    from . import schemas

    try:
        return schemas.fitted(answer, schema)
    except schemas.Misfit as error:
        raise _Objection(
            "schema",
            f"Your reply does not fit its JSON Schema. {error}\n"
            f"Reply again, with only JSON that fits this schema: {schemas.as_text(schema)}",
            f". {error}",
        ) from None
    except schemas.Uncheckable as error:
        raise failed("check", str(error), "guard") from None


async def _passed(attempt: Attempt, answer: str, number: int) -> str:
    if not (command := attempt.turn.options.check):
        return answer
    ended, hidden = await _check(attempt, command, answer)
    if ended.code == 0:
        return answer
    if ended.code < 0:
        raise exit_failure("The --check command", ended, source="guard")
    why = paragraphs(ended.stdout.strip(), ended.stderr.strip()) or "It printed nothing."
    said = last_words(paragraphs(ended.stdout_end.strip(), ended.stderr.strip())) or why
    detail = f" {exit_note(ended.code)}: {said}"
    # The task may be to write the check's script, so it gets a second round, unless it is the first of a group.
    if ended.code == _NOT_FOUND and (attempt.go.first_of_group or number > 1):
        cause = f"The shell cannot find the --check command{detail}"
        raise Failed(Failure("check", cause, source="guard", stops_group=attempt.go.first_of_group))
    if names := one_line(", ".join(name for name in hidden if "cache" not in name), _NAMES_CHARS, "…"):
        why = (
            f"(Git ignores these files, so they are not on the branch, and the check did not see them: {names})\n{why}"
        )
    if attempt.kind.tools:
        why = f"{marked(why)}\nThe check is this command: {attempt.secrets.redact(command)}"
    raise _Objection(
        "check", f"Your reply failed its check {exit_note(ended.code)}. Correct it. The check said:\n{why}", detail
    )


async def _check(attempt: Attempt, command: str, answer: str) -> tuple[Exit, list[str]]:
    """How the check ended, and the ignored files that it was not shown."""

    def run() -> Awaitable[Exit]:
        limit = limits.TOOL_OUTPUT_CHARS // 2
        return attempt.run(
            sh(command), source="--check", stdin=answer, limit=limit, sandbox=attempt.sandbox, both_ends=True
        )

    if not (checkout := attempt.checkout):
        return await run(), []
    from ..worktrees import ignored, weakening

    agents_own, stack = await in_thread(checkout.changed), ExitStack()
    try:
        hidden, altered = await in_thread(stack.enter_context, ignored.set_aside(checkout))
        ended = await run()
    finally:
        await in_thread(stack.close)
        await in_thread(lambda: checkout.disown(checkout.changed() - agents_own))
    if ended.code == 0:
        attempt.warn(*await in_thread(lambda: list(weakening.warnings(checkout, command, agents_own))))
        if altered:
            attempt.warn(f"The check saw changes to files of --setup that are not on the branch: {', '.join(altered)}")
    return ended, hidden
