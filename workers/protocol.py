"""What the leader and a worker say to each other. A frame is a length, then a MessagePack list of messages."""

from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from ..common.records import Category, Options, Step, Trigger, Usage
from .providers import Quota
from .specs import Agent, FetchSettings, McpServer, SandboxSettings, with_implied

WORKER_MARK = "TICKWORK_WORKER"
"""The variable that a worker and all its descendants carry, so that a later leader can find them."""


class Message(Struct, tag=True, array_like=True, omit_defaults=True, gc=False):
    pass


class Setup(Message):
    """The first message, sent again when the settings change. `tz` is the leader's zone."""

    state_dir: str
    tz: str
    beat_ms: int
    agents: dict[str, Agent]
    mcp_servers: dict[str, McpServer]
    fetch: FetchSettings
    task_tools: bool
    secret_names: tuple[str, ...]
    expected: tuple[str, ...] = ()
    """Agents that have turns waiting. A new worker loads what they need before it says that it is ready."""
    sandbox: SandboxSettings = msgspec.field(default_factory=SandboxSettings)

    def __post_init__(self) -> None:
        self.agents = with_implied(self.agents)


class TurnSpec(Struct, array_like=True, omit_defaults=True, gc=False):
    """A task as a worker sees it. Without `options.workdir` it works in an empty directory of its session."""

    task_id: str
    agent: str
    message: str
    options: Options
    trigger: Trigger
    scheduled: bool = False
    tz: str | None = None
    last_success_at: int | None = None
    digest: str | None = None
    outside: tuple[tuple[int, int], ...] = ()
    """The start and end of each span of the message that holds outside text."""


class Input(Struct, array_like=True, gc=False):
    """A parent task's reply, or its error if it `failed`. For an item's own value, `source` is None."""

    source: str | None
    text: str
    failed: bool = False


class Question(Struct, array_like=True, gc=False):
    """A tool call that needs the owner's approval. `arguments` is the JSON that the tool would receive."""

    tool: str
    arguments: str


class Decision(Struct, array_like=True, gc=False):
    """The state of an approval. `open` is unanswered, and `used` means that the approved call has begun."""

    question: Question
    state: Literal["open", "approved", "used", "denied"]
    reason: str = ""


class Batch(Message):
    """A session's next turns, which replace any that the worker holds. Each turn starts only on a `Go`."""

    session: int
    session_id: str
    turns: list[TurnSpec]


class Drop(Message):
    """Forget the rest of a session's batch."""

    session: int


class BatchAnswer(Struct, array_like=True, gc=False):
    """A provider batch's answer to the call of a suspended run. `redacted` says that it held a secret."""

    run: int
    body: bytes
    redacted: bool
    usage: Usage | None
    """None if the provider did not say what the call used."""
    saved_usd: float
    output_limit: int | None = None


class Errand(Struct, array_like=True):
    """A job on a provider batch: send its `calls`, find it if it has no `provider_id`, or else poll it."""

    agent: Agent
    label: str
    provider_id: str | None = None
    cancel: bool = False
    collected: bool = False
    """The answers are stored, and only the batch's files are left to delete."""
    calls: list[tuple[int, int | None, bytes]] = []
    """The run, the output limit and the packed request of each call."""
    since: int = 0
    size: int = 0
    known: list[str] = []
    """The ids of our other batches."""


class Check(Struct, gc=False):
    """A `--check` to run at a landing: its task's options, its placeholders' values and the reply that it reads."""

    options: Options
    values: dict[str, str]
    reply: str


class Landing(Struct, gc=False):
    """Land the branch if it is still at `commit` and passes the checks. A repair only merges the base into it."""

    branch: str
    commit: str
    checks: list[Check]
    is_repair: bool = False


class EarlierBranch(Struct, gc=False):
    """A branch from an earlier slot. Even if not `discarded`, it may have been merged or deleted with plain git."""

    name: str
    commit: str | None
    discarded: bool
    reason: str | None


class Go(Message):
    """Start the next turn of a session's batch. The leader has already committed its run."""

    session: int
    run: int
    run_id: str
    slot: int
    attempt: int
    timeout_ms: int
    history: tuple[tuple[Step, ...], ...] = ()
    """The session's latest turns, oldest first."""
    steps: tuple[Step, ...] = ()
    """What earlier attempts at this slot committed."""
    spent: Usage | None = None
    """What those attempts used."""
    decision: Decision | None = None
    """The owner's decision on the first tool call that `steps` leave unanswered, if one was asked for."""
    inputs: tuple[Input, ...] = ()
    parent_branch: str | None = None
    """The branches that the parent tasks left, one on each line."""
    branch_words: tuple[str | None, ...] = (None,)
    """The words of a new branch's name. None stands for the slot's date."""
    used_branches: tuple[str, ...] = ()
    """The names of the task's latest branches. A new branch reuses none, even if the old branch is gone."""
    item_of: str | None = None
    """For an item with a checkout, the id of its --each task."""
    branch: str | None = None
    """The branch that a reply or a follower continues. A follower's parent left it at `parent_commit`."""
    parent_commit: str | None = None
    landing: Landing | None = None
    earlier: list[EarlierBranch] = []
    """The task's other branches, which are described to its agent."""
    first_of_group: bool = False
    """The task has a check, and no member of its group has completed yet."""
    conversation: str | None = None
    """The coding agent's conversation that a reply resumes."""
    snapshot: str | None = None
    """What `ifChanged` printed at the last success."""
    answer: BatchAnswer | None = None
    """A provider batch's answer to the turn's next model call."""
    defer: bool = False
    """Suspend the turn at any other model call, so that a provider batch can make the call."""
    errand: Errand | None = None
    """If set, the worker runs this instead of a turn."""
    values: dict[str, str] | None = None
    """The values of the placeholders in the task's guards, setup and attachments."""
    folder: str | None = None
    """The folder whose listing gave those values."""
    key: str | None = None
    """The key of an item with a checkout, if its task has --once-per or is a watch."""
    terse: bool = False
    """The task is a table's row with no tools and no schedule, so its model gets the shortest prompt."""
    replay: bytes | None = None
    """For a case of a trial, its `Replay` as MessagePack."""
    watched_file: str | None = None
    """The file that a watch's item is about to read. The turn sends its `FileKey`."""


class Stop(Message):
    """End a turn and its processes now."""

    run: int


class Answer(Message):
    """The reply to `Stepped`, `TaskToolCall` or `BatchNews`, sent once the leader has committed it."""

    run: int
    text: str = ""


class Content(Message):
    """The reply to `Keep` or `Fetch`."""

    run: int
    stored: bool = False
    data: bytes | None = None


class OutputStored(Message):
    """The reply to `Output`."""

    run: int


class Ready(Message):
    pid: int


class Beat(Message):
    """Sent by a worker as it starts, and every `beat_ms` while it has turns in flight."""


class Stepped(Message):
    """Commit these steps, while the turn waits for the `Answer`. With no steps, it marks the start of a tool call."""

    run: int
    steps: list[Step]
    warnings: tuple[str, ...] = ()
    """All of this attempt's warnings so far."""


class Piece(Struct, array_like=True, gc=False):
    """A piece of output. `start` is its offset in all of the run's output, and `source` names the command."""

    start: int
    source: str
    text: str


class Output(Message):
    """Store what the run's commands have printed. The turn does not wait for that."""

    run: int
    pieces: list[Piece]


class Snapshot(Message):
    """Keep what `ifChanged` printed, for the next slot to compare with."""

    run: int
    digest: str
    text: str


class FileKey(Message):
    """The key of the content that `Go.watched_file` has as the turn starts."""

    run: int
    key: str


class Keep(Message):
    """Keep a file for as long as this run is kept. With no `data`, that works only if the file is already stored."""

    run: int
    digest: str
    data: bytes | None = None


class Fetch(Message):
    """Send a stored file."""

    run: int
    digest: str


class TaskToolCall(Message):
    """Run one of the `tasks.*` tools, such as `tasks.schedule`. `arguments` is the model's JSON text."""

    run: int
    tool: str
    arguments: str


Source = Literal["agent", "guard", "tool", "request", "tickwork"]


class Failure(Struct, gc=False):
    """Why a turn has no reply.

    `hold` is set if the turn is not at fault: the server is unreachable, is busy or refuses the key, or the account's
    quota or the day's budget is spent.

    `source` says what failed. Only the agent's own failures say anything about the agent's health.
    """

    category: Category
    message: str
    retry_after_ms: int | None = None
    hold: Literal["unreachable", "busy", "refused", "quota", "budget"] | None = None
    source: Source = "agent"
    stops_group: bool = False
    """The other members of the task's group would fail in the same way."""


class Price(NamedTuple):
    """Dollars for a million tokens of input and of output, and for each call."""

    input: float = 0.0
    output: float = 0.0
    per_call: float = 0.0

    def of(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6 + self.per_call


class PermitRequest(Message):
    """Ask to make a model call. The wait for the `Permit` does not count against the turn's time limit.

    `tokens` is an estimate of the call's input, and `max_output` is the agent's own output limit.
    """

    run: int
    tokens: int
    max_output: int | None = None
    billing: Literal["priced", "free", "subscription", "unknown"] = "unknown"
    """A model whose price is `unknown` may still bill."""
    price: Price | None = None
    """The highest listed price that may apply to the call."""
    after_tool: bool = False
    thinking: int = 0
    """The agent's budget of thinking tokens, which count as output."""
    cut_at: int = 0
    """The output limit that cut the last answer to this request."""
    refused_limit: int | None = None
    """The server refuses an output limit of this value or higher."""
    batch: bool = False
    """The call is for a provider batch, and `price` is the batch price."""
    attached_bytes: int = 0


class Deferred(Struct, array_like=True, gc=False):
    """A call that a turn leaves to a provider's batch. Only workers read the `request`."""

    permit_request: PermitRequest
    request: bytes


BatchEnd = Literal["ended", "unsent", "busy", "denied", "rejected", "lost"]
"""Why a batch gives no more answers. `denied` means a refused key. A `lost` batch is gone, and may have been billed."""


class BatchNews(Message):
    """An errand's report, after which it waits for the `Answer`. Each call is identified by its run."""

    run: int
    provider_id: str | None = None
    answers: list[BatchAnswer] = []
    refused: list[int] = []
    """The calls that no batch will answer."""
    left_out: list[int] = []
    """The calls that cannot share a batch with the others."""
    end: BatchEnd | None = None
    cause: str = ""


class Permit(Message):
    """Make the call, with this `output_limit`. With a `failure`, end the turn with that instead."""

    run: int
    most: Usage | None = None
    """The reservation for the call, if a spending limit applies to it."""
    output_limit: int | None = None
    left_usd: float | None = None
    """For a coding program, what is left of the task's --max-cost-usd."""
    failure: Failure | None = None
    crowded: bool = False
    """The server may be at its limit, so a connection that it closes at once counts as a refusal."""


class Queued(Message):
    """The turn's call has waited `ms` more in the server's own queue. That does not count against its time limit."""

    run: int
    ms: int


class Called(Message):
    """The outcome of a permitted call. A `lost` call got no complete answer, so its `usage` is its reservation."""

    run: int
    usage: Usage | None = None
    quotas: tuple[Quota, ...] = ()
    lost: bool = False
    busy: Failure | None = None
    """The server was too busy, with this `status`. The turn asks again."""
    status: int = 0
    nominal_usd: float | None = None
    """What the call would have cost, had it not been on a subscription."""
    within_plan: bool = False
    """A coding program has ended, and its subscription covered its last calls."""


class Listing(Struct, array_like=True):
    """The current content of a watch's source: `size` entries, each a key and its value as JSON.

    If `gone` is not None, `entries` has only what differs from the listing whose digest the turn was given.
    """

    size: int
    entries: dict[str, str]
    gone: list[str] | None = None
    digest: str | None = None
    problem: str | None = None
    """Why an entry was left out."""
    folder: str | None = None


class Finished(Message):
    """A turn is over and its processes are dead. `steps` are those not yet sent in `Stepped`."""

    run: int
    started_at: int
    finished_at: int
    end: Literal["replied", "skipped", "failed", "stopped", "suspended"]
    reply: str | None = None
    failure: Failure | None = None
    steps: tuple[Step, ...] = ()
    digest: str | None = None
    """A hash of what `ifChanged` printed."""
    question: Question | None = None
    """What a suspended turn asks the owner."""
    warnings: tuple[str, ...] = ()
    """All of this attempt's warnings, including those already sent in `Stepped`."""
    model: str | None = None
    """The model that gave this attempt's last answer, by the server's name for it."""
    message: str | None = None
    """What the agent was given, where that is not just the task's message."""
    branch: tuple[str, str, str] | None = None
    """The name, diffstat and commit of the branch that has the slot's work so far."""
    skip_cause: str | None = None
    """Why the slot was skipped, if the owner should be told."""
    redacted: bool = False
    """A secret was taken out of the reply."""
    deferred: Deferred | None = None
    """The model call for which the turn was suspended, if not for a `question`."""
    listing: Listing | None = None
    """What the poll of a watch has found."""


Down = Setup | Batch | Drop | Go | Stop | Answer | Content | Permit | Queued | OutputStored
FromTurn = (
    Stepped | Output | Snapshot | FileKey | Keep | Fetch | TaskToolCall | PermitRequest | Called | BatchNews | Finished
)
Up = Ready | Beat | FromTurn

M = TypeVar("M")
_encode = msgspec.msgpack.Encoder().encode


def frame(messages: Sequence[Message]) -> bytes:
    body = _encode(messages)
    return len(body).to_bytes(4) + body


def fits_frame(value: object) -> bool:
    """Whether MessagePack can encode the value. Its integers have 64 bits, while JSON's have no limit."""
    try:
        _encode(value)
    except OverflowError:
        return False
    return True


class Reader(Generic[M]):
    """Turns a stream of bytes, cut anywhere, back into messages."""

    def __init__(self, messages: type[list[M]]) -> None:
        self._decode = msgspec.msgpack.Decoder(messages).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[M]:
        buffer = self._buffer
        buffer += data
        messages: list[M] = []
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            messages += self._decode(buffer[4:end])
            del buffer[:end]
        return messages
