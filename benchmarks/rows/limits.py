"""How much of a provider's limit a drain uses, and how many of its rows it finishes."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

from ..checks import require
from ..limits.self_hosted import FAILED, SCHEDULED, SHARE, SLOWEST
from ..rig import Rig
from ..table import Figures, Table

MEAN = "Geometric mean"
_REFUSED = "Most calls refused, %"
_OURS = {"tickwork": "Tickwork", "tickwork-anthropic": "Tickwork, Anthropic's API"}
_PEERS = {"curator": "Curator", "deluge": "lm-deluge", "sdk": "OpenAI SDK, 64 at a time"}
_LAN = "192.168.77.1"
# A network with no way out, so that no library can reach a real provider or report home.
_NETWORK = f'ip link set lo up && ip address add {_LAN}/32 dev lo && exec "$@"'
_OFFLINE = ("unshare", "--map-root-user", "--net", "sh", "-c", _NETWORK, "sh")


def limits(rig: Rig) -> Table:
    return _compare(rig, _OURS | _PEERS)


def limits_tickwork(rig: Rig) -> Table:
    return _compare(rig, _OURS)


def limits_peers(rig: Rig) -> Table:
    return _compare(rig, _PEERS)


def limits_priced(rig: Rig) -> Table:
    """Each call has its worst case set aside, which must not keep calls back while the day's money lasts."""
    seconds = rig.size(65)
    table = Table(f"A drain of {seconds} s of rows at $1 and $5 a million tokens, within the default $25 a day")
    for scenario, run in drains(rig, "tickwork-priced", seconds).items():
        table.add(scenario, {"Limit used, %": run["used"] * 100, "Rows finished, %": run["finished"] * 100})
        table.at_least("Share of the limit used, %", run["used"] * run["finished"] * 100, 90)
    return table


def self_hosted(rig: Rig) -> Table:
    """To the peers one address is like another, so they have only loopback."""
    seconds = rig.size(45)
    table = Table(f"A drain of {seconds} s of rows from a server that queues: share of the best rate, %")
    ours = {"Tickwork": ("tickwork", "127.0.0.1"), "Tickwork, on the LAN": ("tickwork", _LAN)}
    sides = ours | {label: (system, "127.0.0.1") for system, label in _PEERS.items()}
    runs = {label: drains(rig, system, seconds, "self_hosted", host) for label, (system, host) in sides.items()}
    for server in runs["Tickwork"]:
        table.add(server, {label: by_server[server][SHARE] for label, by_server in runs.items()})
    for line, figure in {"Worst median of scheduled tasks": SCHEDULED, "Slowest scheduled task": SLOWEST}.items():
        table.add(line, {label: max(run[figure] for run in by_server.values()) for label, by_server in runs.items()})
    table.add(FAILED, {label: sum(run.get(FAILED, 0) for run in each.values()) for label, each in runs.items()})
    each = [run for label in ours for run in runs[label].values()]
    table.at_least("Tickwork: least share of the best, %", min(run[SHARE] for run in each), 90)
    table.at_most("Tickwork: rows failed", sum(run.get(FAILED, math.inf) for run in each), 0)
    table.at_most("Tickwork: highest median for a scheduled task, calls", max(run[SCHEDULED] for run in each), 3)
    return table


def _compare(rig: Rig, systems: dict[str, str]) -> Table:
    """Each system runs once, since a run is eight drains of over a minute."""
    seconds = rig.size(65)
    table = Table(f"Score of a drain of {seconds} s of rows: share of the limit used × share of rows finished")
    for system, label in systems.items():
        runs = drains(rig, system, seconds)
        for scenario, run in runs.items():
            print(f"  {label}, {scenario}:", *(f"{name} {share:.3f}" for name, share in run.items()), file=sys.stderr)
            table.add(scenario, {label: run["used"] * run["finished"]})
        mean = math.prod(run["used"] * run["finished"] for run in runs.values()) ** (1 / len(runs))
        table.add(MEAN, {label: mean})
        table.add(_REFUSED, {label: max(run["refused"] for run in runs.values()) * 100})
        if system in _OURS:
            each = runs.values()
            table.at_least(f"{label}: geometric mean of the scores", mean, 0.9)
            table.at_least(f"{label}: least share of a limit, %", min(run["used"] for run in each) * 100, 90)
            table.at_most(f"{label}: most calls refused, %", table.median(_REFUSED, label), 5)
            unfinished = sum(run["finished"] < 1 or bool(run["stopped"]) for run in each)
            table.at_most(f"{label}: drains with a row unfinished", unfinished, 0)
    return table


def drains(rig: Rig, system: str, seconds: int, module: str = "drains", *more: str) -> dict[str, Figures]:
    root = Path(__file__).parents[2]
    with rig.directory() as directory:
        env = {
            "PATH": f"{os.defpath}:/usr/sbin:/sbin",
            "HOME": str(directory),
            "PYTHONPATH": f"{root}:{root / 'tests'}",
            "OPENAI_API_KEY": "dummy-key",
            "ANTHROPIC_API_KEY": "dummy-key",
        }
        command = [sys.executable, "-m", f"benchmarks.limits.{module}", system, str(directory), str(seconds), *more]
        done = subprocess.run([*_OFFLINE, *command], env=env, capture_output=True, text=True)
    require(done.returncode == 0, f"{system} drains on a network of its own: {done.stderr[-1500:]}")
    return dict(json.loads(done.stdout))
