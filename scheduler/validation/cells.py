"""A cell has a text, which goes into the message, and a value, which goes into the results: `15%` and 0.15."""

import math
import re
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import Any

import msgspec

from ...common.errors import BadInput
from ...common.templates import as_text
from . import documents

Cells = dict[str, Any]
Originals = dict[str, tuple[str, Any, str | None]]
"""For each cell that is stored in JSON as text: the name of its real type, its value, and any number format."""

# A datetime is a date too, so it comes first.
_TYPES = {kind.__name__: kind for kind in (bool, int, float, Decimal, datetime, date, time, timedelta, bytes)}
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|[Ee][-+]0+|.')
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


class Shown(str):
    """The text of a cell whose value is not text."""

    value: object
    number_format: str | None


def shown(value: object, number_format: str | None = None, text: str | None = None) -> Shown:
    """The value as a spreadsheet shows it, except that dates and times are in ISO form, which is unambiguous."""
    if text is not None:
        pass
    elif isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        text = (number_format and math.isfinite(value) and _formatted(value, number_format)) or f"{value:.15G}"
    elif isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        text = f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    else:
        text = "" if value is None else str(value)
    cell = Shown(text)
    cell.value, cell.number_format = value, number_format
    return cell


def split(row: Mapping[str, object]) -> tuple[Cells, Originals]:
    """Split a row of Python values into JSON cells, and the originals of the values that JSON cannot hold."""
    cells, originals = dict(row), Originals()
    for name, cell in row.items():
        if type(cell) is str:
            continue
        if type(cell).__module__ == "numpy":
            cells[name] = cell = cell.tolist()  # type: ignore[attr-defined]
        if isinstance(cell, float | date) and cell != cell:  # Pandas marks a gap with NaN or NaT.
            cells[name] = None
        elif isinstance(cell, Decimal | date | time | timedelta) or (isinstance(cell, float) and math.isinf(cell)):
            cell = shown(cell)
        elif isinstance(cell, bytes):
            cell = shown(cell, text=msgspec.to_builtins(cell))
        if not isinstance(cell, Shown):
            continue
        value = cell.value
        if isinstance(value, int | float | None) and not cell.number_format and as_text(value) == cell:
            cells[name] = value
        else:
            kind = next((word for word, each in _TYPES.items() if isinstance(value, each)), "bytes")
            cells[name] = cell[:]
            originals[name] = kind, _storable(value), cell.number_format
    return cells, originals


def _storable(value: object) -> object:
    """msgspec writes no subclass, such as pandas' Timestamp, and JSON has no infinity."""
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    return str(value) if isinstance(value, date | float) else value


def checked(row: object) -> tuple[Cells, Originals]:
    """`split` a row that a caller gave, refusing anything that is not a dict of JSON-like values."""
    if not isinstance(row, Mapping):
        raise BadInput(f'It is a {type(row).__name__}, and no dict. For a DataFrame, give df.to_dict("records").')
    cells, originals = split({str(name): cell for name, cell in row.items()})
    return documents.decode(documents.encode(cells), Cells), originals


def joined(cells: Cells, originals_json: str | None) -> Cells:
    """Undo `split`."""
    for name, (kind, value, number_format) in msgspec.json.decode(originals_json or "{}").items():
        cells[name] = shown(msgspec.convert(value, _TYPES[kind], strict=False), number_format, cells[name])
    return cells


def _formatted(number: float, code: str) -> str | None:
    """Apply an Excel format such as `0.0%`, `00000` or `"$"#,##0.00;("$"#,##0.00)`. None if it is unsupported."""
    sections = _sections(code)
    at = 1 if number < 0 and sections[1:] else 2 if number == 0 and sections[2:] else 0
    if not (tokens := list(sections[at])):
        return None
    point = tokens.index(".") if "." in tokens else len(tokens)
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    whole, fraction = [index for index in places if index < point], [index for index in places if index > point]
    commas = [index for index, token in enumerate(tokens) if token == "," and places and index > places[0]]
    # A comma after the last digit divides by a thousand.
    thousands = sum(index > places[-1] for index in commas)
    amount = Decimal(f"{abs(number):.15G}").scaleb(2 * tokens.count("%") - 3 * thousands)
    words = [_literal(token) for token in tokens]
    for index, token in enumerate(tokens):
        if token[:2].upper() in ("E+", "E-"):
            power = Context(len(fraction) + 1, ROUND_HALF_UP).plus(amount).adjusted() if amount else 0
            amount, words[index] = amount.scaleb(-power), f"{token[0]}{power:+0{len(token) - 1}}"
    amount = amount.quantize(Decimal(1).scaleb(-len(fraction)), context=_ROUNDING)
    left, _, right = f"{amount:f}".partition(".")
    left = left.lstrip("0").zfill(sum(tokens[index] == "0" for index in whole))
    right = right.rstrip("0").ljust(sum(tokens[index] == "0" for index in fraction), "0")
    if len(commas) > thousands:
        left = re.sub(r"\B(?=(\d{3})+$)", ",", left)
    for index in commas:
        words[index] = ""
    for index in fraction:
        words[index], right = right[:1], right[1:]
    for index in reversed(whole):
        words[index], left = left[-1:], left[:-1]
    if places:  # The first place takes the digits that are left over.
        first = min(places[0], point)
        words[first] = left + words[first]
    return "-" * (number < 0 and at == 0 and amount != 0) + "".join(words).strip()


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """A format's tokens for positive, negative and zero values. A fraction or a condition gives an empty list."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code[:255]):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    unknown = re.compile(r"[/@]|[A-Za-z]$|\[[<>=hms]")
    return [[] if any(map(unknown.match, tokens)) else tokens for tokens in sections]


def _literal(token: str) -> str:
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    # The rest in brackets are colours. `_` and `*` are padding.
    return "" if token[0] in "[_*" else token[1:] if token[0] == "\\" else token.strip('"')
