"""Agents that call no model: a configured command, `shell` and `remind`."""

from ..specs import Agent
from ..turn.attempt import Attempt, exit_failure, failed, paragraphs
from ..turn.children import Exit, sh
from ..turn.guards import with_check
from .prompt import replace_spans

# Linux starts no program that has a variable of 128 KiB or more.
VALUE_BYTES = 128_000


@with_check
async def command(attempt: Attempt, agent: Agent, objection: str) -> str:
    argv = agent.command or ()
    return _reply(
        argv[0], agent, await attempt.run(argv, stdin=paragraphs(attempt.message(objection), attempt.input_text()))
    )


@with_check
async def shell(attempt: Attempt, agent: Agent, objection: str) -> str:
    """Only the owner's own words are run. A webhook's values go in variables, all else on standard input."""
    values: dict[str, str] = {}

    def by_reference(value: str) -> str:
        if (size := len(value.encode())) > VALUE_BYTES:
            cause = f"A placeholder's value has {size:,} bytes, and the limit in a shell task is {VALUE_BYTES:,}."
            raise failed(
                "tool", f"{cause} Take the placeholder out, and read the item from standard input.", "tickwork"
            )
        name = f"TICKWORK_VALUE_{len(values) + 1}"
        values[name] = value
        return f"${{{name}}}"

    script = replace_spans(attempt.turn, by_reference)
    # As in a crontab, only a SHELL that the task sets itself chooses the shell.
    argv = (chosen, "-c", script) if (chosen := attempt.env.get("SHELL")) else sh(script)
    ended = await attempt.run(
        argv, stdin=paragraphs(attempt.input_text(), attempt.guard_output, objection), variables=values
    )
    return _reply("The command", agent, ended)


@with_check
async def remind(attempt: Attempt, agent: Agent, objection: str) -> str:
    return attempt.message()


def _reply(what: str, agent: Agent, ended: Exit) -> str:
    if ended.code:
        raise exit_failure(what, ended, agent.retry_on)
    return ended.stdout.rstrip("\r\n")
