"""A large workbook, loaded and written back."""

import subprocess
import time
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path

import psutil
from xlsxwriter import Workbook

from .. import machine, stores
from ..checks import require
from ..rig import Rig
from ..table import Figures, Table
from ..tickwork_system import Tickwork

_CPU, _MEMORY = "CPU, µs a row", "Peak PSS, MiB"


def workbook(rig: Rig) -> Table:
    small, large = rig.size(20_000), rig.size(200_000)
    table = Table("A workbook of six columns, through the command and all that it starts")
    load = ("task", "create", "--group", "g", "--agent", "remind", "--message", "Rate {{text}}", "--from")
    steps = {"`--from` .xlsx": (load, "rows.xlsx")} | {
        f"`-o` {form}": (("task", "results", "--group", "g", "-o"), f"out{form}")
        for form in (".xlsx", ".csv", ".jsonl")
    }
    for count in (small, large) * rig.runs:
        with stores.holding(rig, 0) as system:
            _write(system.directory / "rows.xlsx", count)
            for step, (command, name) in steps.items():
                table.add(f"{step}, {count:,} rows", _measure(system, count, *command, system.directory / name))
            require((system.directory / "out.jsonl").read_bytes().count(b"\n") == count, "each row comes back")
    for step in steps:
        few, many = (f"{step}, {count:,} rows" for count in (small, large))
        table.at_most(f"{step}: CPU a row, large to small", table.median(many, _CPU) / table.median(few, _CPU), 1.5)
        table.at_most(f"{step}: MiB", table.median(many, _MEMORY), 500)
    return table


def _write(path: Path, count: int) -> None:
    with Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        sheet, percent = book.add_worksheet(), book.add_format({"num_format": "0%"})
        sheet.write_row(0, 0, ["id", "text", "day", "price", "paid", "discount"])
        for n in range(1, count + 1):
            text = f"Order {n} came on time and works well, though the box was damaged and the manual was missing."
            sheet.write_row(n, 0, [n, text, date(2020, 1, 1) + timedelta(n % 2000), n / 100, n % 2 == 0])
            sheet.write(n, 5, n % 100 / 100, percent)


def _measure(system: Tickwork, count: int, *arguments: str | Path) -> Figures:
    before, peak = psutil.Process().cpu_times(), 0.0
    with subprocess.Popen(system.command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as command:
        process = psutil.Process(command.pid)
        while command.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, machine.pss_mib([process, *process.children()]))
            time.sleep(0.05)
    require(command.returncode == 0, f"`task {arguments[1]}` succeeds")
    after = psutil.Process().cpu_times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return {_CPU: cpu_s / count * 1e6, _MEMORY: peak}
