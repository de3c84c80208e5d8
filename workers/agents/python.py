"""A Python agent's side: the types that its author uses, and the code that finds and calls its function."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ...common import functions, limits
from ...common.text import clean, cut
from ..protocol import Failure

__all__ = ["Exchange", "RetryableError", "Turn"]


@dataclass(frozen=True)
class Exchange:
    """An earlier turn of the session."""

    message: str
    reply: str


@dataclass(frozen=True)
class Turn:
    message: str
    """The task's message, with what `--if` and `--if-changed` add and any objection of `--check` after it."""
    context: dict[str, Any]
    task_id: str
    session_id: str
    run_id: str
    slot: int
    """The instant that this run is for, in epoch milliseconds. Every attempt at it has the same one."""
    attempt: int
    workdir: Path
    """A plain function runs in it. An async one shares its process, so it must build paths from this."""
    history: tuple[Exchange, ...]
    """The session's latest turns, oldest first."""
    inputs: tuple[str, ...] = ()
    """The reply or error of each task that this one comes after, in the order of `after`; or the item of an --each."""


class RetryableError(Exception):
    """Raise this to have the turn tried again. `after` holds all of the agent's tasks for that long."""

    def __init__(self, message: str, *, after: timedelta | None = None) -> None:
        super().__init__(message)
        self.after = after


Function = Callable[[Turn], Any]


class Target(Struct, frozen=True):
    """`home` is the directory that holds the module, unless it is installed. `version` changes with its `file`."""

    name: str
    home: str | None = None
    file: str = ""
    version: int = 0
    given_as_function: bool = False


class FunctionCall(Struct):
    """What a worker sends to a child. Without a turn, it only asks whether the function is async."""

    target: Target
    turn: Turn | None
    path: list[str] = msgspec.field(default_factory=functions.installed_path)
    """The child's `sys.path`, which must not have the directories of other agents."""


class FunctionResult(Struct):
    reply: str = ""
    failure: Failure | None = None
    is_async: bool = False


def locate(name: str, home: str | None) -> Target:
    name = name.partition("@")[0]
    file = functions.file_of(name.partition(":")[0], Path(home)) if home else None
    return Target(name, home, str(file), file.stat().st_mtime_ns) if file else Target(name)


def load(target: Target) -> Function:
    token = functions.importing.set(target.name.partition(":")[0] if target.given_as_function else None)
    try:
        return _load(target)
    finally:
        functions.importing.reset(token)


def _load(target: Target) -> Function:
    module, _, attribute = target.name.partition(":")
    if not module or not attribute:
        raise ValueError(f"{target.name!r} names no function. Write it as module:function.")
    if not target.home:
        try:
            return _attribute(module, attribute)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                error.msg += ". Put it in the task's working directory or the state directory, or install it"
            raise
    # Import the module afresh: its file may have changed, or another directory may have one of the same name.
    package = module.partition(".")[0]
    for loaded in [name for name in list(sys.modules) if name.partition(".")[0] == package]:
        del sys.modules[loaded]
    importlib.invalidate_caches()
    if target.home not in (installed := functions.installed_path()):
        # After what is installed, so that no file that a turn has written there can take the place of a library.
        others = [entry for entry in sys.path if entry in functions.homes - {target.home}]
        functions.homes.add(target.home)
        sys.path[:] = [*installed, target.home, *others]
    _import_file(package, Path(target.home, package, "__init__.py") if "." in module else Path(target.file))
    return _attribute(module, attribute)


def _import_file(name: str, file: Path) -> None:
    """Import exactly this source file. Python would prefer a package or a compiled file that a turn put beside it."""
    spec = spec_from_file_location(name, file)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    if file.exists() or file.name != "__init__.py":  # A package need not have one.
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))


def _attribute(module: str, attribute: str) -> Function:
    function: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    if not callable(function):
        raise TypeError(f"{module}:{attribute} is not a function.")
    return function  # type: ignore[no-any-return]


def as_reply(value: object) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
    return cut(clean(str(text)), limits.REPLY_CHARS)


def as_failure(error: BaseException) -> Failure:
    message = "".join(traceback.format_exception_only(error)).strip().removeprefix(f"{type(error).__module__}.")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != Path(__file__).parent and "importlib" not in frame.filename
    ]
    if frames:
        message += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    message = cut(clean(message), limits.TOOL_OUTPUT_CHARS)
    if isinstance(error, RetryableError) and error.after:
        return Failure("transport", message, retry_after_ms=max(0, int(error.after.total_seconds() * 1000)))
    retryable = isinstance(error, RetryableError | ConnectionError | TimeoutError)
    return Failure("transport" if retryable else "tool", message)


def main() -> None:
    """Read a request from standard input and write the result to standard output, which `print` cannot reach."""
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=FunctionCall, dec_hook=lambda kind, value: kind(value))
    sys.path[:] = request.path
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        # So that prints reach the logs at once.
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        # Tells the worker that the user's code may have run, should this process end without a result.
        os.write(output.fileno(), b"\n")
        try:
            function = load(request.target)
            if request.turn:
                result = FunctionResult(as_reply(_complete(function(request.turn))))
            else:
                result = FunctionResult(is_async=inspect.iscoroutinefunction(function))
        except BaseException as error:
            traceback.print_exc()
            result = FunctionResult(failure=as_failure(error))
        output.write(msgspec.json.encode(result))


def _complete(value: object) -> object:
    """Await the result if it is a coroutine, as when a plain decorator wraps an async function."""
    if not inspect.iscoroutine(value):
        return value
    import asyncio

    return asyncio.run(value)
