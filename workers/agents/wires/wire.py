"""What the tool loop gives to a wire, and what it gets back."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from ....common.records import Step, ToolCall
from ...protocol import Failure
from ...secrets import Secrets
from ...specs import HEADER_VARIABLE, Agent

GIVE_UP_TOOL = "task_failed"
"""Offered where a provider's structured output leaves the model no way to write `TASK_FAILED:`."""
_CUT_ENDINGS = {"length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}


class Request(NamedTuple):
    """The system prompt is `instructions`, which many turns share, and then `situation`, which is this turn's own."""

    instructions: str
    situation: str
    steps: Sequence[Step]
    tools: Sequence[dict[str, Any]]
    schema: dict[str, Any] | None = None
    """For the server's own structured output. The instructions state it as well."""
    reformatting: bool = False
    """The work is done, and only the form of the reply is left to correct."""

    def size(self) -> int:
        return len(msgspec.json.encode(self))


class Credentials(NamedTuple):
    key: str | None
    headers: dict[str, str]
    sign_in: tuple[tuple[str, str | None], ...] = ()
    """The name of each variable that a cloud's SDK reads, and its value if it is set."""


class Counts(NamedTuple):
    """What the server says that a call used, or None where it does not say.

    `input` includes the cache's reads and writes, `cache_write` includes `cache_write_1h`, and `output` includes
    reasoning.
    """

    input: int | None = None
    output: int | None = None
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    cost_usd: float | None = None
    tier: str | None = None
    """One of `providers.TIERS`, or None for the standard price."""

    @property
    def known(self) -> bool:
        return bool(self.input or self.output or self.cost_usd)


class Completion(NamedTuple):
    """An answer as the model gave it. The loop judges whether it is whole."""

    text: str
    calls: tuple[ToolCall, ...]
    ending: str | None
    """The server's word for why the model stopped."""
    model: str | None
    echo: Any = None
    """What the same model wants back with this step, such as its reasoning. Only this wire reads it."""
    blank: bool = False
    """It has no content at all, as opposed to an empty reply."""

    @property
    def cut(self) -> bool:
        """The output limit or the model's context ended it."""
        return (self.ending or "").lower() in _CUT_ENDINGS


Remedy = Literal["shrink", "drop_tools", "drop_schema", "drop_limit", "resend"]


class Refusal(NamedTuple):
    """`remedy` is the change after which the request may pass. With `resend`, the wire has made it itself."""

    failure: Failure
    remedy: Remedy | None = None
    status: int = 0


class Response(NamedTuple):
    outcome: Completion | Refusal
    headers: Mapping[str, str] = {}
    """Those of the HTTP response, if there was one. Look names up in lower case."""
    counts: Counts | None = None
    """None if the call cost nothing."""
    received_bytes: int = 0


class Wire(Protocol):
    who: str
    """How an error names the model."""
    author: str
    """Names the model on the steps that it writes. Only their call ids and `echo` are sent back to it."""

    async def prepare(self, credentials: Credentials) -> None:
        """Do any slow set-up before a permit is asked for, or the calls permitted meanwhile would go in a burst."""

    async def send(self, request: Request, credentials: Credentials, output_limit: int | None) -> Response:
        """Make at most one paid call."""


def credentials_of(agent: Agent, secrets: Secrets) -> Credentials:
    """They are read for each call, so that a new key applies at once."""

    def value_of(name: str) -> str:
        value = secrets.get(name)
        if not value or not (value.isascii() and value.isprintable()):
            from ...turn.attempt import failed  # It loads asyncio, which the look-up of prices does not need.

            fault = "holds a character that no key has" if value else "is not set"
            raise failed(
                "auth", f"{name} {fault}. Put the key in secrets.env in the state directory with `tickwork init`."
            )
        return value

    headers = {
        name.lower(): HEADER_VARIABLE.sub(lambda found: value_of(found[1]), value).strip()
        for name, value in agent.headers.items()
    }
    variable = agent.key_variable
    sign_in = tuple((name, secrets.get(name)) for name in agent.sign_in_names)
    return Credentials(value_of(variable) if variable else None, headers, sign_in)
