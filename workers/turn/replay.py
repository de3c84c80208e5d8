"""Replay a past run's input and tool results in a trial's case, which must change nothing."""

from collections import defaultdict

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...common.records import Attachment, Step, ToolCall, Trigger
from ..protocol import Go, Input, TurnSpec


class Replay(Struct, kw_only=True):
    """The fields are as in `Go` and `TurnSpec`. `steps` are the past run's, and `started_at` is None if none ran."""

    session_id: str
    slot: int
    trigger: Trigger
    scheduled: bool
    tz: str | None
    terse: bool
    values: dict[str, str]
    folder: str | None
    history: tuple[tuple[Step, ...], ...]
    inputs: tuple[Input, ...]
    started_at: int | None = None
    last_success_at: int | None = None
    guard_output: str = ""
    attached: tuple[Attachment, ...] = ()
    steps: tuple[Step, ...] = ()

    def apply(self, turn: TurnSpec, go: Go) -> tuple[TurnSpec, Go]:
        go = replace(go, slot=self.slot, terse=self.terse, values=self.values, folder=self.folder)
        turn = replace(turn, trigger=self.trigger, scheduled=self.scheduled, tz=self.tz)
        go.history, go.inputs, turn.last_success_at = self.history, self.inputs, self.last_success_at
        return turn, go

    def results(self) -> dict[tuple[str, bytes], list[Step]]:
        """What the past run's tool calls gave, in order, by the `key_of` each call."""
        calls: dict[str | None, ToolCall] = {}
        found = defaultdict(list)
        for step in self.steps:
            calls |= {call.id: call for call in step.tool_calls}
            if call := calls.get(step.tool_call_id):
                found[key_of(call.name, call.arguments)].append(step)
        return dict(found)


def key_of(name: str, arguments: str) -> tuple[str, bytes]:
    """A key for a tool call that ignores spacing, the order of arguments and null ones."""
    try:
        given = msgspec.json.decode(arguments or "{}", type=dict[str, object])
        plain = msgspec.json.encode({key: each for key, each in given.items() if each is not None}, order="sorted")
    except (msgspec.DecodeError, RecursionError):
        plain = arguments.encode()
    return name.replace(".", "_"), plain
