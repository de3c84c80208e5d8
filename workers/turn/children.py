"""Run a child process or a thread for a turn, with bounded output, and leave nothing of it alive."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from ...common.limits import TOOL_OUTPUT_CHARS
from ...common.text import CUT_MARK, clean, cut
from ..reaping import CHILD_MARK, held_mark, kill_command, left_a_daemon, signal_group
from .sandbox import Sandbox

T = TypeVar("T")


async def despite_cancel(future: asyncio.Future[Any]) -> None:
    """Wait until the future is done, and only then re-raise any cancellation."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """Unlike `asyncio.to_thread`, a cancellation waits for the function, which may be using the turn's files."""
    await despite_cancel(future := asyncio.ensure_future(asyncio.to_thread(function, *arguments)))
    return future.result()


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


# A single thread, since two that import parts of one package at once can each see a half-initialized module.
_IMPORTER = ThreadPoolExecutor(1, "import")


async def imported(name: str) -> ModuleType:
    """Import a module on first use, in a thread, so that other turns go on meanwhile."""
    future = _importing(name)
    try:
        return future.result() if future.done() else await asyncio.shield(future)
    except Exception:
        _importing.cache_clear()
        raise


@cache
def _importing(name: str) -> asyncio.Future[ModuleType]:
    return asyncio.get_running_loop().run_in_executor(_IMPORTER, import_module, name)


_CHUNK = 256 * 1024


class _InputPipe:
    def __init__(self, data: bytes, ours: ExitStack, theirs: ExitStack) -> None:
        self.child_end, self._end = os.pipe()
        theirs.callback(os.close, self.child_end)
        self._open = ours.enter_context(ExitStack())
        self._open.callback(os.close, self._end)
        os.set_blocking(self._end, False)
        self._left = memoryview(data)
        self._write()
        if self._left:
            loop = asyncio.get_running_loop()
            loop.add_writer(self._end, self._write)
            self._open.callback(loop.remove_writer, self._end)

    def _write(self) -> None:
        try:
            self._left = self._left[os.write(self._end, self._left) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._left = self._left[:0]
        if not self._left:
            self._open.close()


class _OutputPipe:
    def __init__(
        self,
        limit: int,
        ours: ExitStack,
        theirs: ExitStack,
        *,
        keep_end: bool = False,
        tap: Callable[[bytes], object] | None = None,
    ) -> None:
        self._end, self.child_end = os.pipe()
        theirs.callback(os.close, self.child_end)
        ours.callback(os.close, self._end)
        os.set_blocking(self._end, False)
        self._limit = limit
        self._keep_end = keep_end
        self._tap = tap
        self._kept = bytearray()
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._end, self._read)
        ours.callback(self._loop.remove_reader, self._end)

    def _read(self) -> bool:
        try:
            data = os.read(self._end, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._closed = True
            self._loop.remove_reader(self._end)
            return False
        if self._tap:
            self._tap(data)
        # A character takes up to four bytes, and one character more shows that the text was cut.
        room = 4 * (self._limit + 1)
        if self._keep_end:
            self._kept += data
            del self._kept[:-room]
        else:
            self._kept += data[: room - len(self._kept)]
        return True

    def drain(self) -> bool:
        """Read a bounded amount, since a survivor may keep writing. True if every writer has closed the pipe."""
        for _ in range(8):
            if self._closed or not self._read():
                break
        return self._closed

    def text(self) -> str:
        text = clean(self._kept.decode(errors="replace"))
        if self._keep_end and len(text) > self._limit:
            return CUT_MARK + text[len(text) - self._limit + len(CUT_MARK) :]
        return cut(text, self._limit)


class Exit(NamedTuple):
    """`code` is the negative number of the signal, if one ended the process."""

    code: int
    stdout: str
    stderr: str
    timed_out: bool
    stdout_end: str = ""
    """The true end of standard output, if the caller has followed it. `stdout` is cut at a limit."""
    left_behind: Collection[str] = ()
    """The names of the processes that outlived the command outside a sandbox, and were killed."""

    def leftovers_warning(self) -> str | None:
        if not self.left_behind:
            return None
        return (
            f"A command left processes running, and they were killed: {', '.join(sorted(self.left_behind))}. "
            "End it with `wait`, or start a daemon through systemd."
        )


async def run(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes = b"",
    limit: int,
    timeout_s: float | None = None,
    tap: Callable[[bytes], object] | None = None,
    error_tap: Callable[[bytes], object] | None = None,
    sandbox: Sandbox | None = None,
    started: Callable[[int], object] | None = None,
) -> Exit:
    """Keep the first `limit` characters of standard output and the last `limit` of standard error.

    `tap` and `error_tap` see all of each, kept or not. Raises OSError if the program cannot start. However the call
    ends, the child's processes are dead by then. A `sandbox` has its own directory and variables, which replace
    `cwd` and `env`. `started` is given the child's process group.
    """
    mark, killed = os.urandom(8).hex(), set[str]()
    with ExitStack() as ours:
        with ExitStack() as theirs:
            feed = _InputPipe(stdin, ours, theirs)
            out = _OutputPipe(limit, ours, theirs, tap=tap)
            err = _OutputPipe(limit, ours, theirs, keep_end=True, tap=error_tap)
            # Descendants inherit this pipe even if they redirect their output, so EOF on it shows that none is left.
            lifeline = _OutputPipe(0, ours, theirs)
            inherited = [lifeline.child_end]
            if sandbox:
                private = theirs.enter_context(TemporaryFile(dir=sandbox.scratch))
                os.pwrite(private.fileno(), os.fsencode(sandbox.private_arguments()), 0)
                argv, cwd, env = sandbox.argv(argv, private.fileno()), sandbox.workdir, sandbox.variables
                inherited.append(private.fileno())
            else:
                inherited += held_mark  # A sandbox needs no mark, since it dies with the worker.
            process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**env, CHILD_MARK: mark},
                stdin=feed.child_end,
                stdout=out.child_end,
                stderr=err.child_end,
                pass_fds=inherited,
                process_group=0,
            )
        try:
            if started:
                started(process.pid)
            ended, _ = await asyncio.wait([_in_own_thread(process.wait)], timeout=timeout_s)
        finally:
            over = process.returncode is not None and all(pipe.drain() for pipe in (out, err, lifeline))
            if not over or signal_group(process.pid, 0) or left_a_daemon(process.pid, mark):
                await despite_cancel(_in_own_thread(lambda: killed.update(_kill(process, mark))))
                out.drain()
                err.drain()
    code = -signal.SIGKILL if process.returncode is None else process.returncode
    return Exit(code, out.text(), err.text(), timed_out=not ended, left_behind=killed if ended and not sandbox else ())


async def call(
    module: str,
    argument: object,
    *,
    env: Mapping[str, str] = {},
    timeout_s: float | None = None,
    limit: int = TOOL_OUTPUT_CHARS,
) -> Exit:
    """Run the `main` of one of our modules in a child, which reads `argument` as JSON from its standard input.

    For work that may have to be killed, or that needs a library too heavy to keep in the worker.
    """
    return await run(
        module_argv(module),
        cwd=Path("/"),
        env={**env, "PYTHONIOENCODING": "utf-8"},
        stdin=json.dumps(argument).encode(),
        limit=limit,
        timeout_s=timeout_s,
    )


def sh(command: str) -> tuple[str, ...]:
    return ("/bin/sh", "-c", "--", command)


def module_argv(module: str) -> list[str]:
    """The command that calls a module's `main` with this process's import path, and not the working directory's."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {module} import main; main()"
    flags = ["-P", "-Xutf8"] if sys.flags.utf8_mode else ["-P"]
    return [sys.executable, *flags, "-c", code, *(entry or str(Path.cwd()) for entry in sys.path)]


def _in_own_thread(function: Callable[[], object]) -> asyncio.Future[None]:
    """Run the function in a new thread, since asyncio's pool could be full of waits for other children."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    def work() -> None:
        try:
            function()
        finally:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set_result, None)

    threading.Thread(target=work, daemon=True).start()
    return done


def _kill(process: subprocess.Popen[bytes], mark: str) -> set[str]:
    names = kill_command(process.pid, mark)
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)
    return names
