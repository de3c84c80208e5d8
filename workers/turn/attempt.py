"""One attempt at a turn: what its agent and guards are given, what they print, and what they have used so far."""

import asyncio
import codecs
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime, timezone, tzinfo
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec

from ...common import limits
from ...common.disk import session_directory
from ...common.records import Category, Step
from ...common.text import clean, cut, how_it_ended, one_line, only_signs_off, uncoloured
from ..protocol import (
    Answer,
    BatchNews,
    Content,
    Deferred,
    Failure,
    Fetch,
    Go,
    Keep,
    Output,
    Permit,
    PermitRequest,
    Piece,
    Question,
    Setup,
    Source,
    Stepped,
    TaskToolCall,
    TurnSpec,
    Up,
)
from ..secrets import REDACTED, Secrets
from ..specs import Kind, implied
from . import children
from .replay import Replay
from .sandbox import Sandbox

if TYPE_CHECKING:
    from ..worktrees.checkout import Checkout

# The delay before the first send. A quick command ends sooner, so its output shares the commit of its outcome.
_FIRST_S = 0.05
_EVERY_S = 0.2
_FLOODED_EVERY_S = 0.7
_MIDDLE = "\n[… the middle is left out …]\n"
_Decoder = codecs.getincrementaldecoder("utf-8")


class RunOutput:
    """Sends a run's output to the leader. Each part waits until the last is stored, so that nothing piles up."""

    def __init__(self, run: int, send: Callable[[Output], None]) -> None:
        self._run = run
        self._send = send
        self._unsent: list[Piece] = []
        self._written = 0
        self._sent = 0
        self._unconfirmed = 0
        self._delay_s = _FIRST_S
        self._timer: asyncio.TimerHandle | None = None

    def write(self, source: str, text: str) -> None:
        pieces = self._unsent
        while text:
            filled = self._written % limits.OUTPUT_PIECE_CHARS
            room = limits.OUTPUT_PIECE_CHARS - filled
            if not (filled and pieces and pieces[-1].source == source):
                pieces.append(Piece(self._written, source, ""))
            pieces[-1].text += text[:room]
            self._written += len(text[:room])
            text = text[room:]
        middle = limits.output_middle(self._written)
        self._unsent = [piece for piece in pieces if piece.start not in middle]
        self._schedule_flush()

    def confirmed(self) -> None:
        self._unconfirmed -= 1
        self._schedule_flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._unsent:
            self._send(Output(self._run, self._unsent))
            self._delay_s = _FLOODED_EVERY_S if self._written - self._sent > limits.OUTPUT_END_CHARS else _EVERY_S
            self._unsent, self._sent = [], self._written
            self._unconfirmed += 1

    def finish(self, reply: str | None) -> None:
        """Output that only repeats the reply is not stored a second time."""
        whole = "".join(piece.text for piece in self._unsent if piece.source == "command")
        if len(whole) == self._written and whole.rstrip("\r\n") == reply:
            self._unsent = []
        self.flush()

    def _schedule_flush(self) -> None:
        if self._unsent and not self._timer and not self._unconfirmed:
            self._timer = asyncio.get_running_loop().call_later(self._delay_s, self.flush)


class OutputStream:
    """Decodes, cleans and redacts one pipe of a command, even where a read splits a character or a secret."""

    def __init__(self, secrets: Secrets, write: Callable[[str], None] | None = None, kept_chars: int = 0) -> None:
        self.ending = ""
        self.ends = ""
        """The text, with its middle left out if it has more than `kept_chars`."""
        self._kept_chars = kept_chars
        self._secrets = secrets
        self._write = write
        self._decoder = _Decoder(errors="replace")
        self._held = ""

    def feed(self, data: bytes, *, last: bool = False) -> None:
        text = self._held + clean(self._decoder.decode(data, last))
        if text:
            text, self._held = self._secrets.redact_stream(text, last=last)
            self.ending = (self.ending + text)[-limits.ERROR_CHARS :]
            if self._kept_chars:
                self.ends = without_middle(self.ends + text, self._kept_chars)
            if self._write:
                self._write(text)

    def close(self) -> None:
        self.feed(b"", last=True)


EX_TEMPFAIL = 75
# Linux starts no program that has a variable of 128 KiB or more.
VALUE_BYTES = 128_000


class Failed(Exception):
    """Ends a turn with this failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def failed(category: Category, message: str, source: Source = "agent") -> Failed:
    return Failed(Failure(category, message, source=source))


class Suspended(BaseException):
    """Raise this before a call begins, to give up the worker until the owner or a provider's batch has answered.

    Like a cancellation it is no `Exception`, so that code which handles a tool's errors lets it through.
    """

    def __init__(self, until: Question | Deferred) -> None:
        super().__init__()
        self.until = until


class Skipped(Exception):
    """Skips the slot. The message is the cause, which the owner is told."""


class Surroundings(NamedTuple):
    """What the turns of one worker share. A turn keeps the settings that it started with."""

    setup: Setup
    secrets: Secrets
    send: Callable[[Up], None]

    def storable(self, text: str, limit: int, *, refresh: bool = True) -> str:
        return cut(self.secrets.redact(clean(text), refresh=refresh), limit)


class Attempt:
    def __init__(self, surroundings: Surroundings, session_id: str, turn: TurnSpec, go: Go) -> None:
        self.replay = msgspec.msgpack.decode(go.replay, type=Replay) if go.replay else None
        if self.replay:
            session_id, (turn, go) = self.replay.session_id, self.replay.apply(turn, go)
        self.env = settable(turn.options.env)
        self.setup = surroundings.setup
        self.secrets = surroundings.secrets.for_turn(self.env)
        if named := implied(turn.agent):
            self.secrets = self.secrets.with_key(named.key_variable)
        self.surroundings = surroundings._replace(secrets=self.secrets)
        self.session_id = session_id
        self.turn = turn
        self.go = go
        self.guard_output = self.replay.guard_output if self.replay else ""
        self.briefing: list[str] = []
        """The lines that tell a model or a coding agent about its checkout."""
        self.restart_clock: Callable[[], None] = lambda: None
        """Give the turn its whole time limit again."""
        self.digest: str | None = None
        self.given_message: str | None = None
        self.model: str | None = None
        self.warnings: tuple[str, ...] = ()
        self.unsent_steps: list[Step] = []
        self.output = RunOutput(go.run, surroundings.send)
        self.cut_off_words = ""
        """The end of the output of the command that was running when the turn was cancelled."""
        self.sandbox: Sandbox | None = None
        self.read_only: tuple[Path, ...] = ()
        """The paths in the working directory that a confined turn must not change."""
        self.checkout: Checkout | None = None
        self.branch: tuple[str, str, str] | None = None
        self._variable_of: dict[str, str] = {}
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._waited_s = 0.0
        self._permit_requested_at: float | None = None

    @property
    def kind(self) -> Kind:
        return self.setup.agents[self.turn.agent].kind(self.turn.agent)

    def warn(self, *sentences: str) -> None:
        """Add warnings to the run, which the owner sees beside its outcome."""
        for sentence in sentences:
            line = one_line(self.secrets.redact(clean(sentence)), limits.WARNING_CHARS)
            if line not in self.warnings and len(self.warnings) < limits.WARNINGS_PER_RUN:
                self.warnings += (line,)

    async def commit(self) -> None:
        """Have the leader store the steps and warnings so far."""
        stepped = Stepped(self.go.run, self.unsent_steps, self.warnings)
        self.unsent_steps = []
        self.output.flush()
        await self._request(stepped)

    async def call_leader(self, tool: str, arguments: str) -> str:
        answer: Answer = await self._request(TaskToolCall(self.go.run, clean(tool), clean(arguments)))
        return answer.text

    async def exchange(self, message: Keep | Fetch) -> Content:
        content: Content = await self._request(message)
        return content

    async def tell(self, news: BatchNews) -> None:
        await self._request(news)

    async def permit(self, request: PermitRequest) -> Permit:
        """Wait until a model call may be made."""
        self._permit_requested_at = time.monotonic()
        try:
            permit: Permit = await self._request(request)
        finally:
            self._waited_s, self._permit_requested_at = self.waited_s(), None
        if permit.failure:
            raise Failed(permit.failure)
        return permit

    def waited_s(self) -> float:
        """How long the turn has waited for permits."""
        return self._waited_s + (time.monotonic() - self._permit_requested_at if self._permit_requested_at else 0)

    def _request(self, message: Up) -> asyncio.Future[Any]:
        self._waiting.append(asyncio.get_running_loop().create_future())
        self.surroundings.send(message)
        return self._waiting[-1]

    def answered(self, answer: Answer | Content | Permit) -> None:
        if self._waiting and not (waiting := self._waiting.popleft()).done():
            waiting.set_result(answer)

    def message(self, objection: str = "") -> str:
        """The task's message, with what the guards added."""
        return paragraphs(self.turn.message, self.guard_output, objection)

    def was_redacted(self, reply: str) -> bool:
        """Whether any attempt redacted a secret from the reply. The mark alone proves nothing, as text may quote it."""
        earlier = any(REDACTED in s.content for s in self.go.steps) or (self.go.answer and self.go.answer.redacted)
        return REDACTED in reply and bool(self.secrets.redacted or earlier)

    def input_text(self) -> str:
        """The replies of the task's parents as a command's standard input, each with a line break after it."""
        return "".join(f"{each.text}\n" for each in self.go.inputs if each.text)

    def context_json(self) -> str:
        context = self.turn.options.context
        return msgspec.json.encode(context).decode() if context else ""

    def by_reference(self, value: str) -> str:
        """A shell variable that stands for the value in a command. `variables` then includes it."""
        if (size := len(value.encode())) > VALUE_BYTES:
            cause = f"A placeholder's value has {size:,} bytes, and the limit in a command is {VALUE_BYTES:,}."
            raise failed("tool", f"{cause} Insert a smaller part, or read an item from standard input.", "tickwork")
        name = self._variable_of.setdefault(value, f"TICKWORK_VALUE_{len(self._variable_of) + 1}")
        return f"${{{name}}}"

    def variables(self) -> dict[str, str]:
        return {
            **{name: value for value, name in self._variable_of.items()},
            "TICKWORK_TASK_ID": self.turn.task_id,
            "TICKWORK_SESSION_ID": self.session_id,
            "TICKWORK_RUN_ID": self.go.run_id,
            "TICKWORK_ATTEMPT": str(self.go.attempt),
            "TICKWORK_SLOT": str(self.go.slot),
            "TICKWORK_CONTEXT": self.context_json(),
            **({"TICKWORK_BRANCH": self.go.parent_branch} if self.go.parent_branch else {}),
            **({"TZ": tz_variable(self.turn.tz)} if self.turn.tz else {}),
        }

    def workdir(self, *, create: bool = True) -> Path:
        if self.checkout:
            return self.checkout.workdir
        if chosen := self.turn.options.workdir:
            if not (path := Path(chosen)).is_dir():
                raise failed(
                    "tool",
                    f"The working directory {chosen} does not exist on {socket.gethostname()}. "
                    "Create it, or choose another with `tickwork task edit --workdir`.",
                    "tickwork",
                )
            return path
        path = session_directory(self.setup.state_dir, self.session_id)
        if create:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    async def run(
        self,
        argv: Sequence[str],
        *,
        source: str = "command",
        stdin: str = "",
        limit: int = limits.REPLY_CHARS,
        tap: Callable[[bytes], object] | None = None,
        sandbox: Sandbox | None = None,
        private_stdout: bool = False,
        raw_stdout: bool = False,
        both_ends: bool = False,
    ) -> children.Exit:
        """Run one of the owner's programs in the working directory. What it prints is logged under `source`.

        With `raw_stdout`, standard output is returned unredacted. With `private_stdout`, it is not logged. With
        `both_ends`, a stream that passes the limit loses its middle instead of one end.
        """
        workdir = self.workdir()
        env = self.secrets.environment(tool=False) | self.variables() | self.env
        env["PWD"] = str(workdir)
        write = partial(self.output.write, source)
        out, err = (OutputStream(self.secrets, write, limit if both_ends else 0) for _ in range(2))

        def read(data: bytes) -> None:
            if tap:
                tap(data)
            if not private_stdout:
                out.feed(data)

        try:
            with closing(out), closing(err):
                ended = await children.run(
                    argv,
                    cwd=workdir,
                    env=env,
                    stdin=stdin.encode(),
                    limit=limit,
                    tap=read,
                    error_tap=err.feed,
                    sandbox=sandbox,
                )
        except asyncio.CancelledError:
            self.cut_off_words = last_words(err.ending.strip() or out.ending)
            raise
        except (FileNotFoundError, PermissionError) as error:
            whose = "task" if "PATH" in self.env else "scheduler"
            raise failed(
                "tool",
                f"{argv[0]} cannot be run on {socket.gethostname()}: {error.strerror}. "
                f"Give its full path, or add it to the {whose}'s PATH ({env.get('PATH', '')}).",
            ) from None
        if warning := ended.leftovers_warning():
            self.warn(warning)
        if both_ends:
            return ended._replace(stdout=out.ends, stderr=err.ends, stdout_end=out.ending)
        # Redact before anyone cuts the text, since half of a key would not be recognised.
        stdout = ended.stdout if raw_stdout else self.secrets.redact(ended.stdout)
        return ended._replace(stdout=stdout, stderr=self.secrets.redact(ended.stderr), stdout_end=out.ending)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def without_middle(text: str, limit: int) -> str:
    """Keep both ends of a long output, since a build or a test run gives its verdict last."""
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}{_MIDDLE}{text[-half:]}"


def last_words(printed: str) -> str:
    """As much of the end of a program's output as fits in an error, since the cause usually comes last."""
    said, room = uncoloured(printed).strip(), limits.ERROR_CHARS - 500
    return f"…{said[-room:]}" if len(said) > room else said


def exit_failure(what: str, ended: children.Exit, retry_on: Sequence[int] = (), source: Source = "agent") -> Failed:
    # Under `make`, standard error may have only make's last line, while the tests report on standard output.
    output = ended.stdout_end.strip() if only_signs_off(ended.stderr) else ""
    said = last_words(paragraphs(output, ended.stderr.strip()))
    cause = f": {said}" if said else "."
    retryable = ended.code == EX_TEMPFAIL or ended.code in retry_on
    category: Category = "crash" if ended.code < 0 else "transport" if retryable else "tool"
    return failed(category, f"{what} {how_it_ended(ended.code)}{cause}", source)


def zone(name: str) -> tzinfo:
    if name.startswith(("UTC+", "UTC-")):
        return datetime.strptime(name, "UTC%z").tzinfo or UTC
    return ZoneInfo(name)


def tz_variable(name: str) -> str:
    """The zone as a child's TZ, in which an offset has the opposite sign."""
    offset = zone(name).utcoffset(None)
    return name if offset is None else str(timezone(-offset))


def settable(env: Mapping[str, str] | None) -> dict[str, str]:
    """A task's `env` without TICKWORK_ variables, since some of those are used to find a turn's processes."""
    return {name: value for name, value in (env or {}).items() if not name.startswith("TICKWORK_")}
