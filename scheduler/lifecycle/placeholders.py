"""The placeholders in a task's commands and its --attach, which a row, an item or a delivery fills in.

The commands are stored as they were written, and the values beside the task. A worker puts the two together.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

import msgspec

from ...common.errors import BadInput
from ...common.records import COMMANDS, Options
from ...common.templates import ABSENT, Template, as_text, look_up
from ...common.text import clean
from ...store import groups
from ...store.database import Store
from ...store.rows import Row

# As in `docker inspect -f '{{.State}}'` or awk's `{{print $1}}`.
_ANOTHER_LANGUAGE = re.compile(r"(^|\s)[.$]")


def _commands(options: Options) -> Iterator[tuple[str, str]]:
    """The commands and --attach paths that may have a placeholder, each with the JSON name of its option."""
    for field, name in COMMANDS.items():
        if "{{" in (command := getattr(options, field) or ""):
            yield name, command
    yield from (("attach", path) for path in options.attach or () if "{{" in path)


@lru_cache(maxsize=64)
def columns_in(command: str) -> tuple[str, ...]:
    """The columns that a command refers to. Empty if its braces belong to another program's syntax."""
    names = Template(command).names
    return () if any(map(_ANOTHER_LANGUAGE.search, names)) else tuple(names)


def columns(options: Options) -> list[str]:
    return [name for _, command in _commands(options) for name in columns_in(command)]


def under(options: Options, *roots: str) -> list[str]:
    """The placeholders under these roots, such as `item.url`.

    Refuses one that the shell would not expand, or would run.
    """
    names = []
    for field, command in _commands(options):
        template = Template(command, *roots)
        if field != "attach":
            from ...common import shell_quoting

            shell_quoting.require_safe(template.words, field)
        names += template.names
    return names


def check_row(options: Options, cells: Mapping[str, object]) -> None:
    from ..validation import tables

    for field, command in _commands(options):
        for name in columns_in(command):
            try:
                tables.text(name, cells)
            except BadInput as error:
                raise BadInput(str(error), field) from None
    if values := _of_row(options, cells):
        under(options, *values)


def _of_row(options: Options, cells: Mapping[str, object]) -> dict[str, str]:
    from ..validation import tables

    names = [name for _, command in _commands(options) for name in Template(command).names]
    return {name: tables.text(name, cells) for name in names if tables.value(name, cells) is not ABSENT}


def of_item(names: list[str], item: object) -> dict[str, object]:
    """The value of `item`, `item.url` and so on. A field that it lacks is `ABSENT`."""
    fields = with_fields(item) if any("." in name for name in names) else item
    return {name: look_up(fields, name.split(".")[1:]) if "." in name else item for name in names}


def with_fields(value: object) -> object:
    """Decode a string that is JSON, such as a reply that fits a schema, so that its fields can be used."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def values(store: Store, row: Row) -> dict[str, str]:
    """Each placeholder's value.

    A task that was not made from a row, an item or a delivery has none: its braces are text.
    """
    if "{{" not in row.options_json:
        return {}
    if row.item_of:
        found = of_item(under(row.options, "item"), groups.item_value(store, row.seq))
        return {name: clean(as_text(value)) for name, value in found.items()}
    return _of_row(row.options, groups.cells(store, row.seq) or {})
