"""JSON Schemas for replies. jsonschema is slow to import, so import this module only for a task that has one."""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NoReturn

import msgspec
from jsonschema import Draft7Validator, Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ...common import limits
from ...common.errors import BadInput
from ...common.text import one_line

_FENCED = re.compile(r"(`{3,}|~{3,})(?:json\w*)?(.*)\1", re.DOTALL | re.IGNORECASE)
_AFTER_FENCE = re.compile(r"(?:json\w*)?[ \t]*\r?\n(.*?)\n[ \t]*```(.*)", re.DOTALL | re.IGNORECASE)
_WRAPPED_IN = ("json_schema", "schema", "input_schema", "inputSchema", "parameters", "function", "format")
_TYPES = ("object", "array", "string", "integer", "number", "boolean")
# The keywords that constrain a value, beyond its type.
_RULES = {*Draft202012Validator.VALIDATORS, *Draft7Validator.VALIDATORS} - {"type", "format"}
_ANNOTATIONS = {"type", "title", "description", "default", "example", "format", "contentSchema"}
_EXAMPLE = '{"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}'
_ERRORS_SHOWN = 5
# With no way to retrieve, a reference to another document is an error and never a download.
_NOTHING_ELSE: Registry[Any] = Registry()


class Misfit(Exception):
    """The message says where and how the reply differs from the schema."""


class Uncheckable(Exception):
    """The schema is at fault, so another round would not help."""


def check(schema: dict[str, Any]) -> None:
    """Refuse a schema that no reply could be checked against."""
    if len(msgspec.json.encode(schema)) > limits.SCHEMA_BYTES:
        raise BadInput(f"The schema is larger than {limits.SCHEMA_BYTES:,} bytes. Shorten it.", "schema")
    if not isinstance(schema.get("$schema", ""), str):
        raise BadInput("The schema's $schema must be the address of a draft. Correct it, or leave it out.", "schema")
    require_rules(schema)
    try:
        _dialect(schema).check_schema(schema)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        _resolve(root, _NOTHING_ELSE.resolver_with_root(root))
    except SchemaError as error:
        cause = f"at {error.json_path}, {one_line(error.message, 300)}"
        raise BadInput(f"The schema is not a valid JSON Schema: {cause}. Correct it.", "schema") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise BadInput(f"The schema cannot be used: {one_line(str(error), 300)}. Correct it.", "schema") from None


def require_rules(schema: dict[str, Any]) -> None:
    """Refuse a schema that is valid but accepts any reply, because JSON Schema ignores the keys that it has."""
    if not (schema.keys() & _RULES or schema.get("type") in _TYPES or schema.keys() <= {"$schema"}):
        for name in _WRAPPED_IN:
            if isinstance(schema.get(name), dict):
                raise BadInput(f'The schema is wrapped for a provider. Give only what is under "{name}".', "schema")
        if "type" not in schema:
            raise BadInput(f"The schema has no rule, so any JSON would fit. Write it like {_EXAMPLE}.", "schema")
    _refuse_stray_fields(schema)


def _refuse_stray_fields(part: dict[str, Any]) -> None:
    """Refuse a field that stands outside `properties`, where it would be ignored."""
    for name in sorted(part.keys() - _ANNOTATIONS) if _RULES.isdisjoint(part) else ():
        if (part[name].get("type") if isinstance(part[name], dict) else part[name]) in _TYPES:
            cause = f'The schema ignores "{one_line(name, 100)}", which is outside "properties".'
            raise BadInput(f"{cause} Write it like {_EXAMPLE}.", "schema")


def _resolve(resource: Resource[Any], resolver: Any) -> None:
    contents = resource.contents if isinstance(resource.contents, dict) else {}
    _refuse_stray_fields(contents)
    for keyword in contents.keys() & {"$ref", "$dynamicRef"}:
        reference = contents[keyword]
        try:
            found = resolver.lookup(str(reference)).contents
        except (Unresolvable, TypeError):
            found = None
        if not isinstance(found, dict | bool):
            raise BadInput(
                f"The schema's {keyword} {one_line(repr(reference), 200)} is not a part of it, and none is ever "
                "fetched. Put that part under $defs.",
                "schema",
            )
    for part in resource.subresources():
        _resolve(part, resolver.in_subresource(part))


def fitted(reply: str, schema: dict[str, Any]) -> str:
    """The reply as bare JSON. Call it in the main thread."""
    text = reply.strip()
    # Take the only block of code among other words. It is never inside bare JSON, whose strings have no line breaks.
    if (block := _AFTER_FENCE.match(text.partition("```")[2])) and "```" not in block[2]:
        text = block[1].strip()
    elif fenced := _FENCED.fullmatch(text):
        text = fenced[2].strip()
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise Misfit(f"It is not JSON: {error}.") from None
    try:
        with _cpu_limit():
            errors = list(islice(_dialect(schema)(schema, registry=_NOTHING_ELSE).iter_errors(value), _ERRORS_SHOWN))
    except (RecursionError, Unresolvable, ArithmeticError, re.error) as error:
        raise Uncheckable(f"The reply cannot be checked against the schema: {error}. Correct the schema.") from None
    if errors:
        raise Misfit(" ".join(f"At {error.json_path}: {_ends(error.message)}." for error in errors))
    return text


def as_text(schema: dict[str, Any]) -> str:
    return msgspec.json.encode(schema).decode()


def _dialect(schema: dict[str, Any]) -> type[Validator]:
    return validator_for(schema, default=Draft202012Validator)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _ends(message: str) -> str:
    """Keep both ends of a long message, which quotes the whole value first and names the fault last."""
    return message if len(message) <= 300 else f"{message[:100]} … {message[-200:]}"


@contextmanager
def _cpu_limit() -> Iterator[None]:
    """A pattern can backtrack for years. A signal stops even a regular expression, which no thread's timeout can."""

    def stop(*_: object) -> NoReturn:
        raise Uncheckable(
            f"Checking the reply against the schema took over {limits.SCHEMA_CHECK_S} s. "
            "Simplify the schema's patterns and references."
        )

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, limits.SCHEMA_CHECK_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
