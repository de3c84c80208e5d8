"""The checks before a turn: `--if`, `--if-changed`, and that a `--schema` can refuse a reply."""

import hashlib
import json
import sys
from collections.abc import Callable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from ...common import limits
from ...common.errors import BadInput
from ...common.records import COMMANDS
from ...common.text import CUT_MARK
from ..protocol import Snapshot
from ..secrets import KEEP_OUT
from . import children
from .attempt import Attempt, Failed, exit_failure, failed, paragraphs
from .children import Exit, sh

COMPARE_S = 5
_NO_DIFF = "This differs from the output at the last successful run, but the difference cannot be shown."


def fill_placeholders(attempt: Attempt) -> None:
    """Fill the placeholders in the guards and the setup. Each becomes a variable, as in a shell task's message."""
    if not (values := attempt.go.values):
        return
    from ...common import shell_quoting
    from ...common.templates import Template

    options, filled = attempt.turn.options, {}
    for field in COMMANDS:
        if command := getattr(options, field):
            template = Template(command, *values)
            shell_quoting.require_safe(template.words)
            filled[field] = template.fill([attempt.by_reference(values.get(name, "")) for name in template.names])[0]
    attempt.turn = replace(attempt.turn, options=replace(options, **filled))


async def allow(attempt: Attempt) -> bool:
    """Whether the turn has anything to do. Leaves the guards' output and digest on the attempt."""
    options = attempt.turn.options
    if options.schema:
        await _require_rules(options.schema)
    if options.run_if:
        ended = await _run(attempt, "--if", options.run_if)
        if ended.code == 1:
            return False
        if ended.code:
            raise _broken("--if", ended)
        _require_usable(attempt, "--if", ended.stdout)
        _show(attempt, ended.stdout)
    return await _has_changed(attempt, options.if_changed) if options.if_changed else True


async def _require_rules(schema: dict[str, Any]) -> None:
    """An earlier version may have stored a schema that is now refused."""
    schemas = await children.imported(f"{__package__}.schemas")
    try:
        schemas.require_rules(schema)
    except BadInput as error:
        fix = "`tickwork task edit --schema FILE` replaces it."
        raise failed("check", f"{error} {fix}", "guard") from None


def _most_chars(attempt: Attempt) -> int:
    """The most output of a guard that the agent is given. It is lower for a model, whose input costs money."""
    return limits.REPLY_CHARS if attempt.kind.tools else limits.INPUT_BYTES


async def _run(attempt: Attempt, flag: str, command: str, tap: Callable[[bytes], object] | None = None) -> Exit:
    """Run a guard. One character beyond the limit is kept, to show whether the limit was passed."""
    stdin, limit = attempt.input_text(), _most_chars(attempt) + 1
    return await attempt.run(sh(command), source=flag, stdin=stdin, limit=limit, tap=tap, raw_stdout=True)


def _require_usable(attempt: Attempt, flag: str, output: str) -> None:
    """Fail the turn unless the agent can be given the guard's output unaltered."""
    if len(output) > (most := _most_chars(attempt)):
        cause = f"The {flag} command printed more than {most:,} characters, which is the most that this agent is given."
        raise failed("tool", f"{cause} Have it print less, or write to a file and print the path.", "guard")
    # Any agent but `shell` and `remind` may send its message to a provider.
    if not (attempt.kind.runs_message or attempt.kind.echoes) and attempt.secrets.found_in(output):
        raise failed("tool", f"The {flag} command printed a secret, which no agent is given. {KEEP_OUT}", "guard")


async def _has_changed(attempt: Attempt, command: str) -> bool:
    digest, before = hashlib.sha256(), attempt.go.snapshot
    ended = await _run(attempt, "--if-changed", command, digest.update)
    if ended.code:
        raise _broken("--if-changed", ended)
    attempt.digest = digest.hexdigest()
    changed = attempt.digest != attempt.turn.digest
    if attempt.kind.echoes:
        return changed
    snapshot = attempt.surroundings.storable(ended.stdout, limits.SNAPSHOT_CHARS)
    if changed or before is None:
        attempt.surroundings.send(Snapshot(attempt.go.run, attempt.digest, snapshot))
    if changed:
        _require_usable(attempt, "--if-changed", ended.stdout)
        _show(attempt, ended.stdout)
        if before is not None:
            comparable = snapshot == ended.stdout and not before.endswith(CUT_MARK)
            _show(attempt, await _describe_changes(before, snapshot) if comparable else _NO_DIFF)
    return changed


async def _describe_changes(before: str, now: str) -> str:
    """A diff can take quadratic time, so it runs in a child process, which can be killed."""
    ended = await children.call(__name__, [before, now], timeout_s=COMPARE_S, limit=limits.SNAPSHOT_CHARS + 1)
    if ended.code or not 0 < len(ended.stdout) <= limits.SNAPSHOT_CHARS:
        return _NO_DIFF
    return f"What changed since the last successful run, as a unified diff:\n{ended.stdout}"


def main() -> None:
    """The child process of `_describe_changes`."""
    from difflib import unified_diff

    before, now = (text.splitlines() for text in json.load(sys.stdin))
    # The first two lines would name files.
    sys.stdout.write("\n".join(islice(unified_diff(before, now, lineterm=""), 2, None)))


def _broken(flag: str, ended: Exit) -> Failed:
    return exit_failure(f"The {flag} command", ended, source="guard")


def _show(attempt: Attempt, output: str) -> None:
    attempt.guard_output = paragraphs(attempt.guard_output, output.rstrip())
