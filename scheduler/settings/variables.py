"""Find the setting that an environment variable stands for."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_args, get_origin

from ...common.errors import BadInput
from ..validation.documents import alternatives, base, convert, fields, is_struct, parse_json
from ..validation.spelling import nearest
from .blocks import Settings, built_in_agents

Keys = tuple[str, ...]

# Later ones win.
_PREFIXES = {"ATOMIC_AGENT_TASKS_": "TASKS_", "TICKWORK_": ""}
_NOT_SETTINGS = ("TICKWORK_API_KEY",)
_BLOCKS = tuple(f"{block.upper()}_" for block in Settings.__struct_fields__)
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Override(NamedTuple):
    variable: str
    keys: Keys
    value: object


def overrides(environ: Mapping[str, str], document: dict[str, Any]) -> Iterator[Override]:
    """`document` supplies the spelling of names: MY_BOT is its agent `my-bot`, and without one it is `my_bot`."""
    agents = document.get("agents")
    document = document | {"agents": built_in_agents() | (agents if isinstance(agents, dict) else {})}
    for prefix, block in _PREFIXES.items():
        for variable in sorted(name for name in environ if name.startswith(prefix) and name not in _NOT_SETTINGS):
            words, text = block + variable.removeprefix(prefix), environ[variable].strip()
            if not text or not words.startswith(_BLOCKS):
                continue
            candidates = list(_settings(Settings, document, words, ()))
            spelled = {_spell(*keys): (keys, kind) for keys, kind in reversed(candidates)}
            if words not in spelled:
                guess = (nearest(words, spelled, 0) or f"{words}NAME").removeprefix(block)
                raise BadInput(f"{variable} is not a setting. The nearest is {prefix}{guess}.", variable)
            keys, kind = spelled[words]
            yield Override(variable, keys, _value(text, kind, variable, ".".join(keys)))


def _spell(*keys: str) -> str:
    return "_".join(re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]", "_", key).upper() for key in keys)


def _settings(kind: Any, held: object, words: str, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    """The settings under `keys` that `words` could be meant for, the likeliest first."""
    held = held if isinstance(held, dict) else {}
    if is_struct(kind):
        for key, child in fields(kind).items():
            if keys or words.startswith(_spell(key)):
                yield from _settings(child, held.get(key), words, (*keys, key))
    elif get_origin(kind) is dict:
        rest, entry = words.removeprefix(_spell(*keys) + "_"), get_args(kind)[1]
        names = sorted(held, key=len, reverse=True)
        if rest and rest != words:
            ends = [match.start() for match in re.finditer("(?<=.)_", rest)] if is_struct(entry) else [len(rest)]
            # The case of a variable's name matters to the program that gets it.
            names += [rest[:end] if keys[-1] == "env" else rest[:end].lower() for end in ends or [len(rest)]]
        for name in names:
            yield from _settings(entry, held.get(name), words, (*keys, name))
    else:
        yield keys, kind


def _value(text: str, kind: Any, variable: str, key: str) -> object:
    wanted = base(alternatives(kind)[0])
    value: object = text
    if wanted is bool:
        value = _TRUTH.get(text.lower(), text)
    elif wanted in (int, float):
        try:
            value = wanted(text)
        except ValueError:
            noun = "a whole number" if wanted is int else "a number"
            raise BadInput(f"{variable} must be {noun}, in digits and with no unit.", key) from None
    elif wanted is not str:
        value = parse_json(text, variable)
    try:
        convert(value, kind)
    except BadInput as error:
        raise BadInput(f"{variable}{str(error).removeprefix('The value')}", key) from None
    return value
