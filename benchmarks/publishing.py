"""Write results into the docs."""

import re
from collections.abc import Mapping
from pathlib import Path

from . import chart
from .rows.throughput import RATE
from .table import Table

_DOCS = Path(__file__).parents[1] / "docs"


def publish(machine: str, tables: Mapping[str, Table]) -> None:
    """Each table goes between `<!-- NAME -->` and `<!-- /NAME -->`. Those that were not run stay as they are."""
    page = _DOCS / "performance.md"
    texts = {"machine": machine} | {name: table.markdown(met=False) for name, table in tables.items()}

    def fill(block: re.Match[str]) -> str:
        name = block[1]
        return f"<!-- {name} -->\n\n{texts[name]}\n\n<!-- /{name} -->" if name in texts else block[0]

    page.write_text(re.sub(r"<!-- ([\w-]+) -->.*?<!-- /\1 -->", fill, page.read_text(), flags=re.DOTALL))
    if drain := tables.get("drain"):
        rates = {side: drain.median(side, RATE) for side in drain.samples}
        (_DOCS / "performance.svg").write_text(chart.bars(f"{drain.title}: tasks a second", rates))
