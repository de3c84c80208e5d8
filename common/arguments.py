"""The arguments of tools: the schema that a model sees, their parser, and the arguments of the `tasks.*` tools."""

from collections.abc import Container
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from . import limits
from .errors import BadInput
from .records import Record, Status
from .text import clean, cut


class Malformed(BadInput):
    """The arguments are not valid JSON, or do not fit the tool."""


class Arguments(Record, omit_defaults=True):
    may_be_empty: ClassVar[tuple[str, ...]] = ()
    """The arguments for which an empty string is a real value. For the others it means "not given"."""


A = TypeVar("A", bound=Arguments)


def about(description: str, **bounds: Any) -> msgspec.Meta:
    return msgspec.Meta(description=description, **bounds)


def present(text: str, may_be_empty: Container[str]) -> dict[str, Any]:
    """The JSON object in `text`, without the nulls and empty strings that models put in for "not given"."""
    try:
        given = msgspec.json.decode(clean(text).strip() or "{}", type=dict[str, Any] | None)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Malformed(f"The arguments must be one JSON object: {error}.") from None
    return {
        name: value
        for name, value in (given or {}).items()
        if value is not None and (value != "" or name in may_be_empty)
    }


def decode(text: str, shape: type[A]) -> A:
    try:
        return msgspec.convert(present(text, shape.may_be_empty), shape, strict=False)
    except msgspec.ValidationError as error:
        names = ", ".join(
            f"{name} ({' | '.join(field['enum'])})" if "enum" in field else name
            for name, field in schema(shape)["properties"].items()
        )
        raise Malformed(f"The arguments do not fit: {cut(str(error), 300)}. This tool takes {names}.") from None


@cache
def schema(shape: type[Arguments]) -> dict[str, Any]:
    """A JSON Schema with no unions, on which providers differ, and no bounds, which llama.cpp's grammar unrolls."""
    (full,) = msgspec.json.schema_components([shape])[1].values()
    flat = {"type": "object", "properties": {name: _flat(field) for name, field in full["properties"].items()}}
    return flat | ({"required": full["required"]} if full.get("required") else {})


def _flat(field: dict[str, Any]) -> dict[str, Any]:
    choices = [choice for choice in field.get("anyOf", ()) if choice.get("type") != "null"]
    merged = {"type": "string"} | (choices[0] if len(choices) == 1 else {}) | field
    return {key: merged[key] for key in ("type", "enum", "description") if key in merged}


Zone = Annotated[str | None, about("IANA time zone. Default: this task's.")]
TaskId = Annotated[str, about("The task's id.", max_length=limits.NAME_CHARS)]


class ScheduleArguments(Arguments):
    user_message: Annotated[
        str, about("What to do when the task fires, without the timing.", max_length=limits.MESSAGE_CHARS)
    ]
    at: Annotated[str | int | None, about("Once, at this ISO 8601 time.")] = None
    in_seconds: Annotated[int | None, about("Once, this many seconds from now.")] = None
    every_seconds: Annotated[int | None, about("Repeat at this interval.")] = None
    cron: Annotated[str | None, about("Repeat on this cron expression, such as 0 9 * * 1-5.")] = None
    tz: Zone = None
    name: Annotated[str | None, about("A short label.")] = None
    new_session: Annotated[bool, about("Run it without this conversation's history.")] = False
    notify: Annotated[str | None, about("The channel that gets its result.")] = None


class CronArguments(Arguments):
    expression: Annotated[str, about("A cron expression, such as 0 9 * * 1-5.")]
    tz: Zone = None
    count: Annotated[int, about("How many times to show. Default 5, at most 100.", ge=1, le=100)] = 5


class ListArguments(Arguments):
    session_id: Annotated[str | None, about("Only the tasks of this session.")] = None
    status: Status | None = None
    limit: Annotated[int, about("Default 20, at most 500.", ge=1, le=500)] = 20


class ShowArguments(Arguments):
    task_id: TaskId


class CancelArguments(Arguments):
    task_id: TaskId


TASK_TOOLS: dict[str, tuple[type[Arguments], str]] = {
    "tasks.schedule": (
        ScheduleArguments,
        "Create a task that gives you a message later. Set one of at, inSeconds, everySeconds and cron.",
    ),
    "tasks.cron": (CronArguments, "Preview when a cron expression would fire. Creates nothing."),
    "tasks.list": (ListArguments, "List the tasks of this session and those that you created."),
    "tasks.show": (ShowArguments, "Show a task with its status and last result."),
    "tasks.cancel": (CancelArguments, "Cancel a task, so that it never fires again."),
}
