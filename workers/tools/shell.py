"""Run a command in the turn's sandbox or, if it has the `shell` grant, with the user's own rights."""

import asyncio
from contextlib import closing
from typing import Annotated

from ...common import limits
from ...common.arguments import Arguments, about
from ...common.text import CUT_MARK
from ..turn import children
from ..turn.attempt import OutputStream
from .tool import PAGE_CHARS, ToolContext, ToolResult, built_in
from .workspace import Workspace


class ShellArguments(Arguments):
    command: str
    timeout_seconds: Annotated[float, about("Default 120, at most 3600.", gt=0, le=3600)] = 120


class _Ends:
    """Both ends of an output of any length, since a build or a test run gives its verdict last."""

    def __init__(self) -> None:
        self._text = ""

    def write(self, text: str) -> None:
        self._text += text
        if len(self._text) > 2 * PAGE_CHARS:
            self._text = _shortened(self._text, 2 * PAGE_CHARS)

    def within(self, limit: int) -> str:
        text = self._text.rstrip("\n")
        return text if len(text) <= limit else _shortened(text, limit)


def _shortened(text: str, limit: int) -> str:
    return f"{text[: limit // 2]}\n{CUT_MARK}\n{text[-limit // 2 :]}"


async def _run(context: ToolContext, arguments: ShellArguments) -> ToolResult:
    space = await asyncio.to_thread(Workspace, context)
    stdout, stderr = _Ends(), _Ends()
    out, err = OutputStream(context.secrets, stdout.write), OutputStream(context.secrets, stderr.write)
    with closing(out), closing(err):
        ended = await children.run(
            children.sh(arguments.command),
            cwd=space.root,
            env=context.environment() | context.task_env,
            limit=limits.ERROR_CHARS,
            timeout_s=arguments.timeout_seconds,
            tap=out.feed,
            error_tap=err.feed,
            sandbox=context.sandbox,
        )
    status = (
        f"Killed at the limit of {arguments.timeout_seconds:g} s." if ended.timed_out else f"Exit code {ended.code}."
    )
    if warning := ended.leftovers_warning():
        status += f" {warning}"
    errors = stderr.within(PAGE_CHARS // 4)
    output = stdout.within(PAGE_CHARS - len(errors))
    text = "\n".join(part for part in (status, output, errors and f"Standard error:\n{errors}") if part)
    # Exit code 1 with nothing printed is how grep and test say "none".
    worked = not ended.timed_out and (ended.code == 0 or (ended.code == 1 and not output and not errors))
    return ToolResult(text, "ok" if worked else "exit", warning=warning)


TOOL = built_in("shell", "shell", "Run a command with sh in the working directory.", ShellArguments, _run, changes=True)
