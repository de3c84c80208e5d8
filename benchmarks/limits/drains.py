"""`python -m benchmarks.limits.drains SYSTEM DIRECTORY SECONDS`: one system drains rows in every scenario at once.

There are rows for SECONDS at the limit. It prints the figures of each scenario as JSON.
"""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checks import require, wait_until
from ..table import Figures
from ..tickwork_system import Tickwork
from .provider import SCENARIOS, Provider, Scenario
from .server import serving

PEERS_PYTHON = Path(sys.prefix, "drainers", "bin", "python")
_DRAINERS = Path(__file__).parents[1] / "peers" / "drainers.py"
_PATIENCE = 2
# Drains start one by one, so that none has to find its limit while seven others are importing their libraries.
_starting = threading.Lock()
_SETTLE_S = 2
# A minute of these rows spends about half of what the default budget leaves to backlog.
_PRICED = {"150/s, 3 s a call, 1,000 tokens a row": replace(SCENARIOS["150/s, 3 s a call"], input_tokens=(500, 1500))}

Drain = tuple[subprocess.Popen[bytes], Callable[[], int]]
"""The process, and how many rows it has finished once it has ended."""


@contextmanager
def _tickwork(wire: str, directory: Path, address: str, prompts: list[str], *, priced: bool = False) -> Iterator[Drain]:
    agent = {"url": f"http://{address}/v1", "model": "bench"}
    if wire == "anthropic":
        agent |= {"provider": wire, "url": f"http://{address}"}
    if priced:
        agent |= {"inputUsdPerMtok": 1, "outputUsdPerMtok": 5}
    rows = directory / "rows.csv"
    rows.write_text("\n".join(["text", *prompts]))
    with closing(Tickwork(directory, serve=False, settings={"agents": {"default": agent}})) as system:
        system.run("task", "create", "--from", rows, "--message", "{{text}}")
        system.start()
        yield system.leader, system.results


@contextmanager
def peer(name: str, directory: Path, address: str, prompts: list[str]) -> Iterator[Drain]:
    rows, finished, log = directory / "rows.txt", directory / "finished", directory / "log"
    rows.write_text("\n".join(prompts))

    def count() -> int:
        require(finished.exists(), f"{name} ends well. Its log ends: {log.read_text()[-800:]}")
        return int(finished.read_text())

    command: list[str | Path] = [PEERS_PYTHON, _DRAINERS, name, f"http://{address}/v1", rows, finished]
    env = {"HOME": str(directory), "OPENAI_API_KEY": os.environ["OPENAI_API_KEY"]}
    with log.open("wb") as out, subprocess.Popen(command, cwd=directory, env=env, stdout=out, stderr=out) as process:
        try:
            yield process, count
        finally:
            process.kill()


_SYSTEMS = {
    "tickwork": partial(_tickwork, "openai"),
    "tickwork-priced": partial(_tickwork, "openai", priced=True),
    "tickwork-anthropic": partial(_tickwork, "anthropic"),
    **{name: partial(peer, name) for name in ("curator", "deluge", "sdk")},
}


def _trial(system: str, directory: Path, seconds: float, scenario: Scenario) -> Figures:
    """A drain that is stopped for taking too long is scored on its pace until then, as if no row would fail."""
    directory.mkdir()
    sizes, provider = random.Random(0), Provider(scenario)
    prompts = [
        f"row {n:06}" + " the" * (sizes.randint(*scenario.input_tokens) - 2) for n in range(scenario.rows(seconds))
    ]
    with serving(provider) as address, ExitStack() as running:
        with _starting:
            process, finished = running.enter_context(_SYSTEMS[system](directory, address, prompts))
            wait_until(lambda: provider.first or process.poll() is not None, f"{system} makes a call", every_s=0.25)
            time.sleep(_SETTLE_S)
        try:
            process.wait(seconds * _PATIENCE - _SETTLE_S)
        except subprocess.TimeoutExpired:
            used, done, stopped = provider.share_of_limit(time.monotonic()), 1.0, 1
        else:
            used, done, stopped = provider.share_of_limit(), finished() / len(prompts), 0
        return {"used": used, "finished": done, "refused": provider.share_refused(), "stopped": stopped}


if __name__ == "__main__":
    name, root, length = sys.argv[1:]
    scenarios = _PRICED if name == "tickwork-priced" else SCENARIOS
    with ThreadPoolExecutor(len(scenarios)) as threads:
        trials = {
            label: threads.submit(_trial, name, Path(root, str(n)), float(length), scenario)
            for n, (label, scenario) in enumerate(scenarios.items())
        }
    print(json.dumps({label: trial.result() for label, trial in trials.items()}))
