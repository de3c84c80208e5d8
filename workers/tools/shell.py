"""Run a command in the turn's sandbox or, if it has the `shell` grant, with the user's own rights."""

import asyncio
from contextlib import closing
from typing import Annotated

from ...common import limits
from ...common.arguments import Arguments, about
from ..turn import children
from ..turn.attempt import OutputStream, without_middle
from .tool import PAGE_CHARS, ToolContext, ToolResult, built_in
from .workspace import Workspace


class ShellArguments(Arguments):
    command: str
    timeout_seconds: Annotated[float, about("Default 120, at most 3600.", gt=0, le=3600)] = 120


async def _run(context: ToolContext, arguments: ShellArguments) -> ToolResult:
    space = await asyncio.to_thread(Workspace, context)
    out, err = (OutputStream(context.secrets, kept_chars=2 * PAGE_CHARS) for _ in range(2))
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
    errors = without_middle(err.ends.rstrip("\n"), PAGE_CHARS // 4)
    output = without_middle(out.ends.rstrip("\n"), PAGE_CHARS - len(errors))
    text = "\n".join(part for part in (status, output, errors and f"Standard error:\n{errors}") if part)
    # Exit code 1 with nothing printed is how grep and test say "none".
    worked = not ended.timed_out and (ended.code == 0 or (ended.code == 1 and not output and not errors))
    return ToolResult(text, "ok" if worked else "exit", warning=warning)


TOOL = built_in("shell", "shell", "Run a command with sh in the working directory.", ShellArguments, _run, changes=True)
