"""The one place that reads JSON from outside, and says in plain words why a value does not fit.

`what` names the document in an error.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import IO, Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, structs

from ...common import functions, limits
from ...common.errors import BadInput
from ...common.limits import NESTING
from ...common.records import NewTask
from ...common.text import clean
from .spelling import nearest, quote

TOO_DEEP = f"nests more than {NESTING} levels deep. Flatten it."
_NOUNS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    tuple: "a list",
    dict: "an object",
    NoneType: "null",
}
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}


T = TypeVar("T")

_SURROGATE_ESCAPE = r"\\u[dD][89a-fA-F]"


def decode(data: bytes | str, type: type[T], what: str = "") -> T:
    """`parse_json`, then `convert`."""
    if _brackets(data) <= NESTING:
        try:
            value: T = _decoder(type)(data)  # type: ignore[arg-type]
            return value
        except (msgspec.MsgspecError, ValueError):
            pass  # The two steps below accept a little more, and say what is wrong with the rest.
    return convert(parse_json(data, what), type, what)


def encode(value: object) -> bytes:
    """Encode Python values as JSON, so they get the same checks as other input. An agent function becomes its name."""
    if isinstance(value, NewTask) and isinstance(cast(object, value.schedule), date | timedelta | str):
        raise BadInput("schedule takes At(datetime), Every(timedelta) or Cron(text). Give words as when.", "schedule")
    if isinstance(value, NewTask) and callable(agent := cast(object, value.agent)):
        value = msgspec.structs.replace(value, agent=functions.name_of(agent))
    elif isinstance(value, Mapping) and callable(value.get("agent")):
        value = {**value, "agent": functions.name_of(value["agent"])}
    try:
        return msgspec.json.encode(value, enc_hook=_as_builtin)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value, enc_hook=_as_builtin)).encode()
    except (TypeError, RecursionError, OverflowError) as error:
        raise BadInput(f"A task holds only what JSON can: {error}.") from None


def _as_builtin(value: object) -> object:
    """Encode a path as its text, and a Pydantic class as its JSON Schema."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if not isinstance(value, os.PathLike):
        raise TypeError(f"it has an object of the type {type(value).__name__}")
    return os.fsdecode(value)


def parse_json(data: bytes | str, what: str) -> object:
    """A byte order mark is dropped, and half of a surrogate pair becomes U+FFFD."""
    subject = what or "The input"
    text = clean(as_text(data, subject)).removeprefix("\ufeff")
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        raise BadInput(f"{subject} is not valid JSON: {_syntax_cause(error)}.") from None
    except ValueError:
        raise BadInput(f"{subject} has NaN, Infinity or a number too large to hold. Use a plain number.") from None
    except RecursionError:
        raise BadInput(f"{subject} {TOO_DEEP}") from None
    if _brackets(text) > NESTING and _nests_too_deep(value):
        raise BadInput(f"{subject} {TOO_DEEP}")
    if re.search(_SURROGATE_ESCAPE, text):
        return json.loads(clean(json.dumps(value, ensure_ascii=False)))
    return value


def convert(value: object, type: type[T], what: str = "", *, name: str = "") -> T:
    """Check parsed JSON against a type. An error names the field, and never quotes a string, which may be a secret.

    `name` is what an error calls the value itself.
    """
    try:
        return msgspec.convert(value, type)
    except (msgspec.ValidationError, UnicodeError):
        path, message = _explain(value, type, name)
        raise BadInput(f"{what}: {message}" if what else message, path or None) from None


@cache
def _decoder(type: Any) -> Callable[[bytes | str], Any]:
    return msgspec.json.Decoder(type).decode


def _brackets(data: bytes | str) -> int:
    return data.count("{") + data.count("[") if isinstance(data, str) else data.count(b"{") + data.count(b"[")


def as_text(data: bytes | str, subject: str) -> str:
    if isinstance(data, str):
        return data
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data[:2]:
        raise BadInput(f"{subject} is saved as UTF-16. Save it as UTF-8.")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        where = f" on line {line}" if line > 1 else ""
        raise BadInput(f"{subject} has a byte{where} that is not UTF-8. Save it as UTF-8.") from None


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(number)
    return value


def _syntax_cause(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    ahead = error.doc[error.pos : error.pos + 2]
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
    if ahead.startswith(("//", "/*", "#")):
        cause = "comments are not allowed"
    elif ahead.startswith(("'", "“", "”", "‘", "„")):
        cause = 'strings take straight double quotes (")'
    elif ahead.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        cause = "remove the trailing comma before the bracket"
    elif ahead == "``":
        cause = "remove the Markdown fence around it"
    elif not ahead:
        cause = "it ends too early"
    # For one line of a file, the caller knows the line's number and this function does not.
    line = f"line {error.lineno}, " if "\n" in error.doc.rstrip() else ""
    column = error.colno if line else min(error.pos, len(error.doc.rstrip())) + 1
    return f"{cause} ({line}column {column})"


def _nests_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def read_limited(source: Path | IO[bytes], most: int, what: str, fix: str) -> bytes:
    """Read a whole file of at most `most` bytes. `fix` is the advice in the error for a larger one."""
    try:
        with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
            data = file.read(most + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"{what} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > most:
        raise BadInput(f"{what} is larger than {most:,} bytes. {fix}")
    return data


def read(path: Path) -> object:
    """Read a JSON Schema file. It may exceed the limit on schemas, since whitespace does not count toward that."""
    data = read_limited(path, limits.BODY_BYTES, f"The schema {path}", f"Shorten it to {limits.SCHEMA_BYTES:,}.")
    if not isinstance(schema := parse_json(data, str(path)), dict):
        raise BadInput(f'The schema {path} must be a JSON object, such as {{"type": "array"}}.')
    return schema


def _explain(value: Any, kind: Any, path: str = "") -> tuple[str, str]:
    """The path of the first field at fault, and a sentence about it."""
    options = alternatives(kind)
    records = [option for option in options if is_struct(option)]
    if records and isinstance(value, dict):
        return _explain_record(value, records, path)
    for child, child_kind, child_path in _children(value, options, path):
        if not _fits(child, child_kind):
            return _explain(child, child_kind, child_path)
    return path, f"{path or 'The value'} {_requirement(value, options)}."


def alternatives(kind: Any) -> list[Any]:
    """The members of a union, without null."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return [member for member in members if member is not NoneType]


def is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct)


def fields(record: Any) -> dict[str, Any]:
    """The type of each field, by its JSON name."""
    return {field.encode_name: field.type for field in structs.fields(record)}


def base(kind: Any) -> Any:
    """The class of the JSON values that a type takes."""
    if get_origin(kind) is Annotated:
        return base(get_args(kind)[0])
    if get_origin(kind) is Literal:
        return type(get_args(kind)[0])
    return dict if is_struct(kind) else get_origin(kind) or kind


def _fits(value: object, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def _join(path: str, key: object) -> str:
    name = str(key)
    name = name if name.isprintable() and 0 < len(name) <= 80 else quote(name)
    return f"{path}.{name}" if path else name


def _explain_record(value: dict[str, Any], records: list[Any], path: str) -> tuple[str, str]:
    record, tag_field = records[0], records[0].__struct_config__.tag_field
    if tag_field and (tag_field in value or len(records) > 1):
        tags = [each.__struct_config__.tag for each in records]
        if value.get(tag_field) not in tags:
            return _join(path, tag_field), f"{_join(path, tag_field)} must be one of {', '.join(tags)}."
        record = records[tags.index(value[tag_field])]
    known = fields(record)
    for key, child in value.items():
        at = _join(path, key)
        if key in known:
            if not _fits(child, known[key]):
                return _explain(child, known[key], at)
        elif key != tag_field and record.__struct_config__.forbid_unknown_fields:
            guess = nearest(str(key), known, 0.5)
            fix = f"The nearest is {_join(path, guess)}." if guess else f"The fields are: {', '.join(known)}."
            return at, f"{at} is an unknown field. {fix}"
    for field in structs.fields(record):
        if field.required and field.encode_name not in value:
            return _join(path, field.encode_name), f"{_join(path, field.encode_name)} is required."
    return path, f"{path or 'The value'} has fields that do not go together."


def _children(value: Any, options: list[Any], path: str) -> Iterator[tuple[Any, Any, str]]:
    for option in options:
        container = get_args(option)[0] if get_origin(option) is Annotated else option
        if not get_args(container):
            continue
        if base(option) is dict and isinstance(value, dict):
            yield from ((child, get_args(container)[1], _join(path, key)) for key, child in value.items())
        elif base(option) in (list, tuple) and isinstance(value, list | tuple):
            yield from ((child, get_args(container)[0], f"{path}[{index}]") for index, child in enumerate(value))


def _requirement(value: Any, options: list[Any]) -> str:
    for option in options:
        if get_origin(option) is Literal:
            return f"must be one of {', '.join(map(str, get_args(option)))}"
        if get_origin(option) is Annotated and _fits(value, get_args(option)[0]):
            return _bounds(value, next(each for each in get_args(option) if isinstance(each, Meta)))
    wanted = " or ".join(dict.fromkeys(_NOUNS.get(base(option), "another value") for option in options))
    given = "a number" if type(value) is int else _NOUNS.get(type(value), "this")
    if isinstance(value, bool) or (isinstance(value, float) and "number" in wanted):
        given = str(value).lower()
    return f"must be {wanted}, not {given}"


def _bounds(value: Any, meta: Meta) -> str:
    if isinstance(value, int | float):
        bounds = [(words, getattr(meta, name)) for name, words in _BOUNDS.items()]
        limits = " and ".join(f"{words} {bound:,}".removesuffix(".0") for words, bound in bounds if bound is not None)
        return f"must be {limits}" + (f", not {value}" if abs(value) < 10**30 else "")
    unit = "characters" if isinstance(value, str) else "items"
    if meta.max_length is not None and len(value) > meta.max_length:
        return f"has {len(value):,} {unit}, and the most is {meta.max_length:,}"
    if meta.min_length is not None and len(value) < meta.min_length:
        return f"needs at least {meta.min_length:,} {unit}" if value else "must not be empty"
    return f"must match {meta.pattern}"
