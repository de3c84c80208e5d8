"""What the leader and a worker say to each other. A frame is a length, then a MessagePack list of messages."""

from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from ..common.records import Category, Options, Step, Trigger, Usage
from .providers import Quota
from .specs import Agent, FetchSettings, McpServer, SandboxSettings, with_implied

WORKER_MARK = "TICKWORK_WORKER"
"""In the environment of a worker and of all that it starts, so that a later leader can tell them from strangers."""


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
    """Where in the message text from outside stands, as start and end."""


class Input(Struct, array_like=True, gc=False):
    """What a task before this one left: its reply, or its error if it `failed`. An item has no `source`."""

    source: str | None
    text: str
    failed: bool = False


class Question(Struct, array_like=True, gc=False):
    """A call that needs the owner's approval. `arguments` is JSON, of just what the tool would be given."""

    tool: str
    arguments: str


class Decision(Struct, array_like=True, gc=False):
    """An `open` question has no answer yet, and a `used` approval is one whose call has begun."""

    question: Question
    state: Literal["open", "approved", "used", "denied"]
    reason: str = ""


class Batch(Message):
    """A session's next turns. It replaces the worker's copy, and starts nothing."""

    session: int
    session_id: str
    turns: list[TurnSpec]


class Drop(Message):
    """Forget the rest of a session's batch."""

    session: int


class BatchAnswer(Struct, array_like=True, gc=False):
    """What a provider's batch gave for the call of a suspended run. `redacted` says that it held a secret."""

    run: int
    body: bytes
    redacted: bool
    usage: Usage | None
    """None if the provider did not say what the call used."""
    saved_usd: float
    output_limit: int | None = None


class Errand(Struct, array_like=True):
    """Work on a provider's batch: send its `calls`, or look for it if it has no `provider_id`, or else poll it."""

    agent: Agent
    label: str
    provider_id: str | None = None
    cancel: bool = False
    collected: bool = False
    """Only its files are left to delete."""
    calls: list[tuple[int, int | None, bytes]] = []
    """Each is a run, an output limit and a request."""
    since: int = 0
    size: int = 0
    known: list[str] = []
    """The ids of our other batches."""


class Check(Struct, gc=False):
    """The options of a task with a check, the values of their placeholders, and the reply that the check reads."""

    options: Options
    values: dict[str, str]
    reply: str


class Landing(Struct, gc=False):
    """Land the branch, if it is still at `commit` and passes the checks. Its repair merges the base into it instead."""

    branch: str
    commit: str
    checks: list[Check]
    is_repair: bool = False


class EarlierBranch(Struct, gc=False):
    """One that is not `discarded` may have been merged or deleted with plain git."""

    name: str
    commit: str | None
    discarded: bool
    reason: str | None


class Go(Message):
    """Start the first turn left in a session's batch: its run is committed."""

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
    """On the first call that those steps leave unanswered, if the owner was asked about it."""
    inputs: tuple[Input, ...] = ()
    parent_branch: str | None = None
    """The branch that a task before this one left. Those of several are on a line each."""
    branch_words: tuple[str | None, ...] = (None,)
    """What a new branch is named for. None stands for the slot's day."""
    used_branches: tuple[str, ...] = ()
    """Names that the task's latest branches had. A new one takes none of them, even if that branch is gone."""
    item_of: str | None = None
    """The id of the --each task of an item that has a checkout."""
    branch: str | None = None
    """The branch that a reply goes on with, or a follower, whose parent left it at `parent_commit`."""
    parent_commit: str | None = None
    landing: Landing | None = None
    earlier: list[EarlierBranch] = []
    """The task's other branches, of which its agent is told."""
    first_of_group: bool = False
    """It has a check, and no member of its group has completed yet."""
    conversation: str | None = None
    """The coding agent's conversation that a reply resumes."""
    snapshot: str | None = None
    """What `ifChanged` printed at the last success."""
    answer: BatchAnswer | None = None
    """To the turn's next model call."""
    defer: bool = False
    """Leave any other call to a provider's batch."""
    errand: Errand | None = None
    """Do this, and no turn."""
    values: dict[str, str] | None = None
    """Of the placeholders in the task's guards, its setup and its attachments."""
    folder: str | None = None
    """The folder whose listing gave those values."""
    key: str | None = None
    """Of an item with a checkout, if its task has --once-per or is a watch."""
    terse: bool = False
    """It is a table's row with no tools and no schedule, so its model is told as little as possible."""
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
    """Commit these steps. With none, it says that the next tool call begins. The turn waits for the answer."""

    run: int
    steps: list[Step]
    warnings: tuple[str, ...] = ()
    """All of this attempt's so far."""


class Piece(Struct, array_like=True, gc=False):
    """`start` is how many characters the run had printed before it. `source` says which command printed it."""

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
    """Keep a file for as long as this run. With no `data`, do so only if it is stored already."""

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
    """Why a turn has no reply. `hold` is set where the turn could not go on through no fault of its own:
    the server takes no connection, is too busy or refuses the key; or the account's quota or the day's budget is spent.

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
    """May this turn make a model call? It waits for the `Permit`, and that wait is no part of its time limit.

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
    """The server takes no output limit that is this high or higher."""
    batch: bool = False
    """The call is to go in a provider's batch, and `price` is the one for that."""
    attached_bytes: int = 0


class Deferred(Struct, array_like=True, gc=False):
    """A call that a turn leaves to a provider's batch. Only workers read the `request`."""

    permit_request: PermitRequest
    request: bytes


BatchEnd = Literal["ended", "unsent", "busy", "denied", "rejected", "lost"]
"""Why a batch gives no more answers. `denied` is for the key. A `lost` one is gone, and may have been billed."""


class BatchNews(Message):
    """What an errand has found. It waits for the answer. Calls are known by their runs."""

    run: int
    provider_id: str | None = None
    answers: list[BatchAnswer] = []
    refused: list[int] = []
    """No batch will answer these."""
    left_out: list[int] = []
    """These cannot share a batch with the others."""
    end: BatchEnd | None = None
    cause: str = ""


class Permit(Message):
    """Make the call, with this `output_limit`. With a `failure`, end the turn with that instead."""

    run: int
    most: Usage | None = None
    """What is set aside for the call, if it has a limit to keep."""
    output_limit: int | None = None
    left_usd: float | None = None
    """For a coding program, what is left of the task's --max-cost-usd."""
    failure: Failure | None = None
    crowded: bool = False
    """The server may be at its limit, so a connection that it closes at once counts as a refusal."""


class Queued(Message):
    """The turn's call has waited this much longer in the server's own queue, which is no part of its time limit."""

    run: int
    ms: int


class Called(Message):
    """How a permitted call went. A `lost` one got no whole answer, so its `usage` is what was set aside."""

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
    """What a source lists now: `size` entries, each a key and its value as JSON.

    If it says which keys are `gone`, it has only what differs from the listing whose digest the turn was given.
    """

    size: int
    entries: dict[str, str]
    gone: list[str] | None = None
    digest: str | None = None
    problem: str | None = None
    """Why something was left out."""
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
    """All of this attempt's, those already sent in `Stepped` too."""
    model: str | None = None
    """The model that gave this attempt's last answer, by the server's name for it."""
    message: str | None = None
    """What the agent was given, where that is not just the task's message."""
    branch: tuple[str, str, str] | None = None
    """The name, diffstat and commit of the branch that has the slot's work so far."""
    skip_cause: str | None = None
    """Why the slot was skipped, if the owner should hear of it."""
    redacted: bool = False
    """A secret was taken out of the reply."""
    deferred: Deferred | None = None
    """The call for which the turn was suspended, if it asks no question."""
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
    """JSON's whole numbers can be of any size, and MessagePack's have 64 bits."""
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
