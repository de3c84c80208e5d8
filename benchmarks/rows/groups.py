"""Each step of the work on a spreadsheet or a folder, from the command and from Python, at two sizes."""

import time
from collections.abc import Callable
from pathlib import Path

from tickwork import NewTask
from tickwork.workers.agents.listing import SETTLED_S

from .. import stores
from ..checks import require
from ..model import model, seen
from ..rig import Rig, timed_ms
from ..table import Table
from ..tickwork_system import Tickwork

Step = tuple[list[str | Path], Callable[[], object]]
"""The arguments of `tickwork task`, and the Python call that does the same."""

_SAMPLE = 50
_INTERFACES = ("Command", "Python")


def groups(rig: Rig) -> Table:
    table = Table("Each step of the work on a group, with a model that answers at once, in ms")
    small, large = rig.size(1000), rig.size(10_000)
    for _ in range(rig.runs):
        for count in (small, large):
            for interface in _INTERFACES:
                for step, took in _work_through(rig, count, interface).items():
                    table.add(step, {f"{interface}, {count:,}": took})
    for step in table.samples:
        growth = max(
            table.median(step, f"{each}, {large:,}") / table.median(step, f"{each}, {small:,}") for each in _INTERFACES
        )
        table.at_most(f"{step}: time a row, large to small", growth * small / large, 2)
    return table


def _work_through(rig: Rig, count: int, interface: str) -> dict[str, float]:
    settings = {"budget": {"dailyCausedTurns": count}}
    with model() as address, stores.holding(rig, 0, address, concurrency=256, settings=settings) as system:
        took = {
            name: timed_ms(call if interface == "Python" else lambda given=given: system.run("task", *given))
            for name, (given, call) in _steps(system, count).items()
        }
        # The rows, the trial, the rows again, and the files.
        require(len(seen(address)) == 3 * count + min(count, _SAMPLE), "each step makes its calls, and no others")
        return took


def _steps(system: Tickwork, count: int) -> dict[str, Step]:
    scheduler = system.scheduler
    rows, results, folder = (system.directory / name for name in ("rows.csv", "results.xlsx", "files"))
    rows.write_text("text,label\n" + "".join(f"task {n},task {n}\n" for n in range(count)))
    _fill(folder, count)
    first, second = "Repeat {{text}}", "Say {{text}}"
    create: list[str | Path] = ["create", "--from", rows, "--group", "rows", "--agent", "model", first]
    defaults = {"agent": "model"}
    watch = NewTask(
        name="files", user_message="Repeat.", agent="model", watch=str(folder), attach=("{{item.path}}",), allow=()
    )
    scheduler.create(watch, start=False)
    return {
        "`--dry-run`": ([*create, "--dry-run"], lambda: scheduler.dry_run(rows, message=first, defaults=defaults)),
        "`create --from`": (create, lambda: scheduler.load(rows, message=first, group="rows", defaults=defaults)),
        "`run --group`": (["run", "--group", "rows"], lambda: scheduler.drain(group="rows")),
        f"`try`, {_SAMPLE} rows": (
            ["try", "--group", "rows", "--sample", str(_SAMPLE), "--message", second, "--expect", "label"],
            lambda: scheduler.trial(group="rows", sample=_SAMPLE, message=second, expect="label"),
        ),
        "`edit --message`": (
            ["edit", "--group", "rows", "--message", second],
            lambda: scheduler.edit_group("rows", {"userMessage": second}),
        ),
        "`run --again`": (["run", "--group", "rows", "--again"], lambda: scheduler.drain(group="rows", again=True)),
        "`results -o`": (
            ["results", "--group", "rows", "-o", results],
            lambda: scheduler.write_results("rows", results),
        ),
        "`--watch` with `--attach`": (["run", "files"], lambda: scheduler.run("files")),
    }


def _fill(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.txt").write_text(f"task {number}")
    time.sleep(SETTLED_S)
