"""Lay a chain out as a version history is drawn: a row for each part, and a lane for each line that is still open."""

from collections.abc import Sequence
from itertools import count

from msgspec import Struct

from ...scheduler.requests.chains import Part


class Row(Struct):
    """Lines come in from the lanes `joined`, and those of `passing` go on to later rows."""

    part: Part
    lane: int
    joined: list[int]
    passing: list[int]
    has_children: bool


def lay_out(parts: Sequence[Part]) -> list[Row]:
    """The parts come with parents first."""
    last_child = {parent: part.id for part in parts for parent in part.after}
    lanes: dict[str, int] = {}
    rows = []
    for part in parts:
        joined = [lanes[parent] for parent in part.after]
        lanes = {parent: lane for parent, lane in lanes.items() if last_child[parent] != part.id}
        passing = list(lanes.values())
        lane = next(each for each in count() if each not in passing)
        if part.id in last_child:
            lanes[part.id] = lane
        rows.append(Row(part, lane, joined, passing, part.id in last_child))
    return rows
