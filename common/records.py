"""The public records. Each struct defines its validation, its JSON shape and its schema."""

from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast, get_args

from msgspec import Meta, Struct, field

from . import limits

Status = Literal["pending", "running", "paused", "completed", "failed", "blocked", "cancelled"]
Outcome = Literal[
    "running", "completed", "retried", "failed", "blocked", "cancelled", "interrupted", "skipped", "missed"
]
Category = Literal[
    "transport",
    "model",
    "timeout",
    "crash",
    "grammar",
    "auth",
    "steps",
    "budget",
    "check",
    "session",
    "tool",
    "gave_up",
    "dependency",
]
Trigger = Literal["user", "scheduler", "webhook", "agent"]
WaitKind = Literal["task", "approval", "budget", "batch"]
WaitingFor = Literal[WaitKind, "agent"]

STATUSES: tuple[Status, ...] = get_args(Status)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
CATEGORIES: tuple[Category, ...] = get_args(Category)
ENDED: tuple[Status, ...] = ("completed", "failed", "blocked", "cancelled")
RETRYABLE: tuple[Category, ...] = ("transport", "model", "timeout", "crash")

GRANTS = ("read", "tasks", "write", "sandbox", "net", "shell", "fetch")
COMMANDS = {"run_if": "if", "if_changed": "ifChanged", "check": "check", "setup": "setup"}
"""The options that are shell commands, with their JSON names."""
ASK_RUN = "run"
"""The entry of `ask` that requires an approval before each slot. Every other entry is a grant."""
DEFAULT_GRANTS = ("read", "tasks")
WORKTREE_GRANTS = ("read", "write", "sandbox")
NO_REPLY = "NO_REPLY"
TASK_FAILED = "TASK_FAILED"
POLL_AGENT = "(poll)"
"""The pseudo-agent of a watch's poll, so that a hold on the task's own agent does not stop the polling."""
FILE_FIELDS = ("path", "name")
FEED_FIELDS = ("id", "title", "link", "summary", "published")

Message = Annotated[str, Meta(min_length=1, max_length=limits.MESSAGE_CHARS)]
Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]
Command = Annotated[str, Meta(min_length=1, max_length=limits.COMMAND_CHARS)]
Count = Annotated[int, Meta(ge=1, le=1000)]
Duration = Annotated[int, Meta(ge=1, le=limits.AHEAD_MS)]


def is_sandboxed(grants: tuple[str, ...] | None) -> bool:
    """Whether commands run in the sandbox. With both `sandbox` and `shell`, the wider grant, `shell`, wins."""
    return "sandbox" in (grants or ()) and "shell" not in (grants or ())


class Record(Struct, rename="camel", forbid_unknown_fields=True):
    pass


class At(Record, tag_field="kind", tag="at"):
    at: int

    if TYPE_CHECKING:

        def __init__(self, at: int | datetime) -> None: ...

    def __post_init__(self) -> None:
        if isinstance(given := cast(object, self.at), datetime):
            self.at = round(given.timestamp() * 1000)


class Every(Record, tag_field="kind", tag="every"):
    every_ms: int

    if TYPE_CHECKING:

        def __init__(self, every_ms: int | timedelta) -> None: ...

    def __post_init__(self) -> None:
        if isinstance(given := cast(object, self.every_ms), timedelta):
            self.every_ms = given // timedelta(milliseconds=1)


class Interval(Record, tag_field="kind", tag="interval"):
    """Another spelling of `every`, for input."""

    every_ms: int


class Cron(Record, tag_field="kind", tag="cron"):
    expression: str
    tz: str | None = None

    if TYPE_CHECKING:

        def __init__(self, expression: str, tz: str | tzinfo | None = None) -> None: ...

    def __post_init__(self) -> None:
        if isinstance(given := cast(object, self.tz), tzinfo):
            self.tz = str(given)


Schedule = At | Every | Cron


class Options(Record, kw_only=True, omit_defaults=True):
    """How a task runs. On input, null means the default; a stored task has its defaults filled in."""

    context: dict[str, Any] | None = None
    max_attempts: Count | None = None
    max_steps: Count | None = None
    timeout_ms: Duration | None = None
    notify: Name | None = None
    notify_on: Literal["always", "output", "failure"] | None = None
    workdir: Command | None = None
    allow: tuple[Name, ...] | None = None
    ask: tuple[Name, ...] | None = None
    catch_up: Count | None = None
    max_late_ms: Duration | None = None
    no_repeat: bool = False
    fresh: bool = False
    max_cost_usd: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    run_if: Command | None = field(default=None, name="if")
    if_changed: Command | None = None
    check: Command | None = None
    schema: dict[str, Any] | None = None
    worktree: bool = False
    base: Name | None = None
    setup: Command | None = None
    env: dict[str, str] | None = None
    except_holidays: Name | None = None
    after: Annotated[tuple[Command, ...], Meta(max_length=limits.PARENTS)] | None = None
    on: Literal["success", "failure", "any"] | None = None
    each: bool = False
    fallback: Name | None = None
    by: Name | None = None
    once_per: Command | None = None
    watch: Command | None = None
    attach: Annotated[tuple[Command, ...], Meta(max_length=limits.ATTACHMENTS)] | None = None
    rounds: Count | None = None

    @property
    def keeps_keys(self) -> bool:
        """Whether the task is an --each that does each key only once, over all of its slots."""
        return bool(self.once_per or self.watch)

    @property
    def watches_files(self) -> bool:
        return bool(self.watch and "://" not in self.watch)

    @property
    def asks_to_start(self) -> bool:
        """Whether each slot needs an approval. With `keeps_keys` most slots are empty, so each item asks instead."""
        return ASK_RUN in (self.ask or ()) and not self.keeps_keys

    @property
    def grants(self) -> tuple[str, ...]:
        """The grants of `allow`, and those of `ask`, which the task may use after an approval."""
        if not self.ask:
            return self.allow or ()
        asked = (grant for grant in self.ask if grant != ASK_RUN)
        return tuple(dict.fromkeys((*(self.allow or ()), *asked)))


if TYPE_CHECKING:

    class AgentName:
        """For type checkers: the field accepts a function, and reads back as that function's name."""

        def __get__(self, task: object, owner: object) -> str | None: ...
        def __set__(self, task: object, agent: str | Callable[..., object] | None) -> None: ...

else:
    AgentName = Name | None


class NewTask(Options, kw_only=True):
    user_message: Message
    session_id: Name | None = None
    schedule: At | Every | Interval | Cron | None = None
    when: Name | None = None
    name: Name | None = None
    agent: AgentName = None  # type: ignore[assignment]
    key: Name | Annotated[int, Meta(ge=0, le=2**53)] | None = None
    paused: bool = False


class Delivery(Record):
    """The state of a task's latest report."""

    channel: str
    state: Literal["pending", "sent", "failed"]
    attempts: int
    error: str | None
    updated_at: int


# Without `kw_only`, so that these fields come before the options in JSON.
class Task(Options, omit_defaults=False):
    id: str
    name: str | None
    status: Status
    session_id: str | None
    user_message: str
    agent: str
    schedule: Schedule | None
    scheduled_for: int | None
    recurring: bool
    attempts: int
    result: str | None
    last_error: str | None
    last_error_category: Category | None
    origin: str
    trigger_source: Trigger
    created_at: int
    updated_at: int
    started_at: int | None
    completed_at: int | None
    last_scheduled_at: int | None
    last_success_at: int | None
    group: str | None
    key: str | None
    waiting_for: WaitingFor | None = None
    waiting: str | None = None
    delivery: Delivery | None = None


class Run(Record):
    id: str
    task_id: str
    session_id: str | None
    slot: int
    attempt: int
    outcome: Outcome
    count: int
    worker_pid: int | None
    started_at: int
    finished_at: int | None
    reply: str | None
    error: str | None
    error_category: Category | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    agent: str | None
    model: str | None
    nominal_usd: float | None
    branch: str | None
    diffstat: str | None
    warnings: list[str]


class Approval(Record):
    """A question to the owner. `tool` is `run` for a whole slot, and `arguments` then say what the slot would do."""

    id: str
    task_id: str
    tool: str
    arguments: dict[str, Any]
    created_at: int
    expires_at: int
    state: Literal["pending", "approved", "denied", "expired", "withdrawn"]
    reason: str | None


class Usage(Record):
    """What model calls used. `cost_usd` is null where the model has no known price."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None


class Wait(Struct, frozen=True, gc=False):
    """What a task waits for. It continues when this `kind` and `key` are woken, or at the `deadline`, if any."""

    kind: WaitKind
    key: str
    deadline: int | None = None


class ToolCall(Record):
    id: str
    name: str
    arguments: str


ToolOutcome = Literal["ok", "error", "denied", "exit"]
"""`error`: the tool could not do its work. `exit`: a command ran, and failed or was killed."""


class Attachment(Struct, rename="camel", frozen=True):
    """A file that an agent was given. `digest` is its SHA-256, and `tokens` estimates what a model counts for it."""

    name: str
    media_type: str
    digest: str
    size: int
    tokens: int


class Step(Record, omit_defaults=True):
    """One message of a turn. `extra` holds what a provider wants sent back with it, such as a reasoning signature.

    A tool's result has an `outcome`. `objection` marks a message in which `--schema` or `--check` rejects a reply.
    """

    role: Literal["user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    extra: dict[str, Any] | None = None
    outcome: ToolOutcome | None = None
    objection: Literal["schema", "check"] | None = None
    attachments: tuple[Attachment, ...] = ()

    def __post_init__(self) -> None:
        """Steps in a format-2 store have no `outcome` or `objection`, so derive those from what such steps do have."""
        if self.role == "tool" and not self.outcome:
            exited = self.content.startswith(("Exit code ", "Killed at ")) and not self.content.startswith(
                "Exit code 0."
            )
            self.outcome = "error" if self.content.startswith("Error:") else "exit" if exited else "ok"
        elif self.extra and self.extra.get("objection"):
            self.objection = "check"


KEPT = {"kept": True}
"""The `extra` that marks an owner's reply, which stays in a recurring task's history after older turns leave."""


class Session(Record):
    id: str
    created_at: int
    turns: int
    live_tasks: int


class Drain(Record):
    drained: int = 0
    completed: int = 0
    failed: int = 0
    blocked: int = 0
    cancelled: int = 0
    retried: int = 0
