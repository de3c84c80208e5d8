"""Agents that call no model: a configured command, a Python function, `shell` and `remind`."""

import asyncio
import os
from collections import defaultdict
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...common import functions, limits, shell_quoting
from ...common.templates import replace_spans, words_around
from ..specs import Agent
from ..turn import protection
from ..turn.attempt import Attempt, Failed, exit_failure, failed, paragraphs
from ..turn.children import Exit, module_argv, sh
from ..turn.rounds import with_check
from . import python
from .python import Exchange, Function, FunctionCall, FunctionResult, Target, Turn

# JSON may write one character as a six-character escape.
_RESULT_CHARS = 7 * limits.REPLY_CHARS

_async_functions: dict[Target, Function | None] = {}
_inspecting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


@with_check
async def command(attempt: Attempt, agent: Agent, objection: str) -> str:
    argv = agent.command or ()
    ended = await attempt.run(argv, stdin=paragraphs(attempt.message(objection), attempt.input_text()))
    return _reply(attempt, argv[0], agent, ended)


@with_check
async def shell(attempt: Attempt, agent: Agent, objection: str) -> str:
    """Only the owner's own words are run as code. A placeholder's value goes in a variable, and inputs on stdin."""
    # An older release may have stored the task, and took commands that this one refuses.
    shell_quoting.require_safe(words_around(attempt.turn.message, attempt.turn.outside))
    script = replace_spans(attempt.turn.message, attempt.turn.outside, attempt.by_reference)
    # As in a crontab, only a SHELL that the task sets itself chooses the shell.
    argv = (chosen, "-c", script) if (chosen := attempt.env.get("SHELL")) else sh(script)
    ended = await attempt.run(argv, stdin=paragraphs(attempt.input_text(), attempt.guard_output, objection))
    return _reply(attempt, "The command", agent, ended)


@with_check
async def remind(attempt: Attempt, agent: Agent, objection: str) -> str:
    return attempt.message()


def _reply(attempt: Attempt, what: str, agent: Agent, ended: Exit) -> str:
    if ended.code:
        raise exit_failure(what, ended, agent.retry_on)
    # cron mails standard error too. It stays out of the reply, which a follower may read as data.
    if attempt.turn.options.notify and attempt.turn.options.notify_on == "output" and (said := ended.stderr.strip()):
        attempt.warn(f"{what} wrote to standard error: {said}")
    return ended.stdout.rstrip("\r\n")


@with_check
async def function(attempt: Attempt, agent: Agent, objection: str) -> str:
    """An async function runs on the worker's loop, and a plain one in a child, which can be killed."""
    name, turn = agent.python or "", _public_turn(attempt, objection)
    # Not the session's own directory: a model with `write` could leave a module there.
    home = functions.home_of(name, state_dir := attempt.setup.state_dir, attempt.turn.options.workdir)
    functions.note_module(name, state_dir, home)
    target = python.locate(name, home)
    if target.file and home != state_dir and protection.is_planted(state_dir, Path(target.file)):
        raise failed("transport", f"{target.file} has appeared during a confined turn, so it was not run.", "tickwork")
    if functions.target_of(attempt.turn.agent):
        if "@" in name and not target.home:
            module, home = name.partition(":")[0], name.partition("@")[2]
            raise failed("tool", f"The module {module} is no longer in {home}. Give the task its function again.")
        target = replace(target, given_as_function=True)
    if not (call := await _async_function(attempt, target)):
        return (await _in_child(attempt, FunctionCall(target, turn))).reply
    os.environ.update(attempt.secrets.from_file())  # Provider libraries read their keys from the environment.
    try:
        return python.as_reply(await call(turn))
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        raise Failed(python.as_failure(error)) from None


def _public_turn(attempt: Attempt, objection: str) -> Turn:
    go = attempt.go
    return Turn(
        message=attempt.message(objection),
        context=attempt.turn.options.context or {},
        task_id=attempt.turn.task_id,
        session_id=attempt.session_id,
        run_id=go.run_id,
        slot=go.slot,
        attempt=go.attempt,
        workdir=attempt.workdir(),
        history=tuple(
            Exchange(steps[0].content, steps[-1].content if steps[-1].role == "assistant" else "")
            for steps in go.history
            if steps
        ),
        inputs=tuple(each.text for each in go.inputs),
    )


async def _async_function(attempt: Attempt, target: Target) -> Function | None:
    """None for a plain function. A child finds out which it is, so that the worker imports only async ones."""
    if target not in _async_functions:
        async with _inspecting[target.name.partition(":")[0]]:
            if target not in _async_functions:
                function = None
                if (await _in_child(attempt, FunctionCall(target, None))).is_async:
                    os.environ.update(attempt.secrets.from_file())  # A module may read a key as it is imported.
                    function = await asyncio.to_thread(_load, target)
                for old in [old for old in _async_functions if (old.name, old.home) == (target.name, target.home)]:
                    del _async_functions[old]
                _async_functions[target] = function
    return _async_functions[target]


def _load(target: Target) -> Function:
    try:
        return python.load(target)
    except BaseException as error:
        raise Failed(python.as_failure(error)) from None


async def _in_child(attempt: Attempt, request: FunctionCall) -> FunctionResult:
    stdin = msgspec.json.encode(request, enc_hook=str).decode()
    argv = module_argv(python.__name__)
    ended = await attempt.run(argv, source="python", stdin=stdin, limit=_RESULT_CHARS, private_stdout=True)
    try:
        result = msgspec.json.decode(ended.stdout, type=FunctionResult)
    except msgspec.DecodeError:
        error = exit_failure(f"The process of {request.target.name}", ended)
        error.failure.category = "crash"
        if not ended.stdout:
            error.failure.source = "tickwork"
        raise error from None
    if result.failure:
        raise Failed(result.failure)
    return result
