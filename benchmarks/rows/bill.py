"""What short rows are billed. The bill depends on no clock, so each side runs once."""

from ..rig import Rig
from ..table import Table
from .limits import drains

_SIDES = {
    "sdk": "OpenAI SDK",
    "curator": "Curator",
    "tickwork": "Tickwork",
    "curator-batch": "Curator, `batch=True`",
    "tickwork-by": "Tickwork, `--by`",
}
_CHARS = "Characters sent for a row"


def bill(rig: Rig) -> Table:
    rows = rig.size(1000)
    table = Table(f"{rows:,} short rows with replies of 10 tokens, at $1 and $5 a million tokens and half in a batch")
    for side, label in _SIDES.items():
        table.add(label, drains(rig, side, rows, "bills")[side])
    added = table.median(_SIDES["tickwork"], _CHARS) - table.median(_SIDES["sdk"], _CHARS)
    table.at_most("Characters that Tickwork adds to a row", added, 300)
    return table
