"""What `--by` saves, by the provider's own ledger, and whether it keeps its deadline when the provider does not."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import product

import psutil

from tests.support.batch_api import BatchApi, with_times

from .. import machine
from ..checks import require
from ..rig import Rig
from ..table import Figures, Table
from ..tickwork_system import BIN, Tickwork

_PROVIDERS = {"anthropic": "Anthropic", "openai": "OpenAI"}
_BILLED, _RECORDED, _BATCHED = "Billed, $", "Recorded, $", "In batches, %"
_TWICE, _SECONDS, _PSS = "Rows paid twice", "Seconds", "Peak PSS, MiB"
_STALLS = {"never finishes": 0, "finishes 70%": 0.7}
_DEADLINE_S = 90
# Tickwork allows ten minutes for a cancel, and gives a batch at least five. It is told that this provider is quicker.
_CANCEL_S = 5
_HURRIED = {"CANCEL_MS": 2000 * _CANCEL_S, "SHORTEST_MS": 5000}


def by(rig: Rig) -> Table:
    small, large = rig.size(2000), rig.size(20_000)
    table = Table("Rows through each provider's SDK, against a scripted API that keeps its own ledger")
    with ThreadPoolExecutor(len(_PROVIDERS) * len(_STALLS)) as threads:
        for count, when in ((small, None), (small, "6h"), (large, "6h")):
            drains = {provider: threads.submit(_drain, rig, provider, count, when) for provider in _PROVIDERS}
            for provider, drain in drains.items():
                table.add(_line(provider, count, when), drain.result())
        when = f"{_DEADLINE_S}s"
        stalled = {
            f"{_line(provider, small, when)}, {how}": threads.submit(_drain, rig, provider, small, when, share)
            for provider, (how, share) in product(_PROVIDERS, _STALLS.items())
        }
        for line, drain in stalled.items():
            table.add(line, drain.result())
    for provider, name in _PROVIDERS.items():
        ordinary, many, few = _line(provider, small, None), _line(provider, large, "6h"), _line(provider, small, "6h")
        bills = (table.median(many, _BILLED) / large) / (table.median(ordinary, _BILLED) / small)
        table.at_most(f"{name}: a row's bill to that of an ordinary call", round(bills, 6), 0.5)
        table.at_most(
            f"{name}: memory for ten times the rows", table.median(many, _PSS) / table.median(few, _PSS), 1.25
        )
    table.at_most(
        "Provider stalls: seconds to the last row", max(table.median(n, _SECONDS) for n in stalled), _DEADLINE_S
    )
    table.at_most("Rows paid twice", sum(table.median(line, _TWICE) for line in table.samples), 0)
    return table


def _line(provider: str, count: int, when: str | None) -> str:
    return f"{_PROVIDERS[provider]}, {count:,} rows, {f'`--by {when}`' if when else 'ordinary calls'}"


def _drain(rig: Rig, provider: str, count: int, when: str | None, finishes: float = 1) -> Figures:
    """`finishes` is the share of each batch that the provider answers. It never gets to the rest."""
    with (
        rig.directory() as directory,
        BatchApi() as api,
        closing(Tickwork(directory, settings={"agents": {"default": api.agent(provider)}})) as system,
    ):
        api.finishes, api.cancel_s = finishes, _CANCEL_S
        (system.state / "secrets.env").write_text("MODEL_KEY=bench-key-0123456789\n")
        (rows := directory / "rows.csv").write_text("text\n" + "".join(f"Rate review {n}\n" for n in range(count)))
        program = [BIN / "tickwork"] if finishes == 1 else with_times(BIN / "python", **_HURRIED)
        task = [*program, "--state-dir", system.state, "task"]
        began, deadline = time.monotonic(), ["--by", when] if when else []
        create = [*task, "create", "--from", rows, "--group", "rows", "--allow", "none", *deadline, "{{text}}"]
        subprocess.run(create, check=True, capture_output=True)
        leader, peak = system.spawn([*task, "run", "--group", "rows"]), 0.0
        while leader.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, machine.pss_mib(system.processes()))
            time.sleep(0.5)
        seconds = time.monotonic() - began
        replies = [each.result for each in system.scheduler.results("rows")]
        require(replies == [f"re: Rate review {n}" for n in range(count)], "each row has its own answer")
        require(api.batches or not when, "a batch is sent")
        require(not api.running and not api.files, "no batch or file is left at the provider")
        return {
            _BILLED: api.usd,
            _RECORDED: system.scheduler.group("rows").cost_usd or 0,
            _BATCHED: 100 * sum(each.batched for each in api.ledger) / count,
            _TWICE: len(api.paid_twice),
            _SECONDS: seconds,
            _PSS: peak,
        }
