"""`python -m benchmarks [NAME...]`."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from . import machine, publishing
from .rig import Rig
from .rows import (
    bill,
    caching,
    chains,
    coding,
    configurations,
    crash,
    deadlines,
    features,
    footprint,
    groups,
    growth,
    interfaces,
    limits,
    output,
    punctuality,
    seeing,
    throughput,
    workbooks,
)
from .table import Table, grid

Row = Callable[[Rig], Table]


def _by_name(*rows: Row) -> dict[str, Row]:
    return {row.__name__.replace("_", "-"): row for row in rows}


_DEFAULT = _by_name(
    *(limits.limits, limits.limits_priced, limits.self_hosted),
    *(throughput.drain, throughput.serial, throughput.turns, throughput.slow_turns, throughput.bulk),
    *(punctuality.lateness, punctuality.burst, punctuality.wake, crash.kill, footprint.idle, footprint.quick),
    *(interfaces.interfaces, interfaces.pages, features.features, coding.coding, output.output),
    *(growth.scale, seeing.seeing, growth.disturbance, growth.endurance),
    *(chains.link, chains.items, chains.watch, chains.waiting),
    *(caching.caching, bill.bill, deadlines.by, workbooks.workbook, groups.groups),
)
_ROWS = _DEFAULT | _by_name(
    limits.limits_tickwork,
    limits.limits_peers,
    configurations.peers_drain,
    configurations.peers_turns,
    configurations.peers_slow_turns,
    configurations.peers_lateness,
    configurations.peers_burst,
)


@click.command(epilog=f"Names: {', '.join(_ROWS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(_ROWS)), metavar="[NAME]...")
@click.option("--runs", default=3, type=click.IntRange(1), show_default=True, help="Runs of each side.")
@click.option("--shrink", default=1, type=click.IntRange(1), help="Divide the sizes by this, for a quick look.")
@click.option("--json", "results", default="build/benchmarks.json", type=Path, show_default=True, help="Every sample.")
@click.option("--publish", is_flag=True, help="Rewrite these tables in docs/performance.md, and draw its chart.")
def main(names: tuple[str, ...], runs: int, shrink: int, results: Path, publish: bool) -> None:
    """Run the named benchmarks, or all but the peers-* ones. Stores go under TMPDIR, which must be on a real disk.

    Exits 1 if some work was not done. A missed target is only reported.
    """
    _isolate()
    results.parent.mkdir(parents=True, exist_ok=True)
    tables: dict[str, Table] = {}
    failed = []
    with TemporaryDirectory(prefix="bench-") as root:
        rig, hardware = Rig(Path(root), runs, shrink), machine.describe(Path(root))
        described = grid(["Machine", ""], [[*pair] for pair in hardware.items()])
        print(described, end="\n\n")
        for name in names or _DEFAULT:
            started = time.monotonic()
            try:
                tables[name] = _ROWS[name](rig)
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
            print(tables[name].markdown(), end="\n\n", flush=True)
            print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
            rows = {name: asdict(table) for name, table in tables.items()}
            results.write_text(json.dumps({"machine": hardware, "rows": rows}, indent=1))
    if publish:
        publishing.publish(described, tables)
    if failed:
        raise click.ClickException(f"No figures for: {', '.join(failed)}.")


def _isolate() -> None:
    """Keep the user's own settings, tokens and proxies from every side, and let each import the peers' task."""
    for name in list(os.environ):
        if (
            name.startswith(("TICKWORK_", "ATOMIC_AGENT_", "TELEGRAM_", "CELERY_", "DBOS", "PYTHON"))
            or "PROXY" in name.upper()
        ):
            del os.environ[name]
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])


if __name__ == "__main__":
    main()
