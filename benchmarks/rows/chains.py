"""What a link of a chain adds, how fast items run, what a poll takes, and what waiting tasks cost an idle tick."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.request import Request, urlopen

from msgspec.structs import replace

from tickwork import At, Every, NewTask
from tickwork.common.limits import ITEMS
from tickwork.workers.agents.listing import SETTLED_S

from ..checks import require, wait_until
from ..peer_systems import wal_database
from ..rig import Rig, flush_disk, in_ms, timed_ms
from ..stores import DAY_S
from ..system import Job, span_s
from ..table import Table
from ..tickwork_system import API_KEY, Tickwork

_RATE = "Items/s"


@contextmanager
def _fresh(rig: Rig, **options: Any) -> Iterator[Tickwork]:
    with rig.directory() as directory, closing(Tickwork(directory, **options)) as system:
        yield system


def link(rig: Rig) -> Table:
    count, table = rig.size(500), Table("A chain of reminders, each after the last")
    for _ in range(rig.runs):
        with _fresh(rig) as system:
            system.warm()
            create = system.scheduler.create
            first = last = create(NewTask(user_message="first", agent="remind", paused=True))
            for _ in range(count):
                last = create(NewTask(user_message="next", agent="remind", after=(last.id,)))
            flush_disk()
            first, last = system.scheduler.run(first.id), system.scheduler.get(last.id)
            require(last.result == "next", "the chain runs to its end")
            table.add(f"{count:,} links", {"Each link, ms": ((last.started_at or 0) - (first.started_at or 0)) / count})
    table.at_most(
        "Milliseconds a link: 2F + 2", table.median(f"{count:,} links", "Each link, ms"), 2 * rig.commit_ms() + 2
    )
    return table


def items(rig: Rig) -> Table:
    count = rig.size(10_000)
    table = Table(f"List {count:,} items, run each, and join their replies")
    first, later, plain = "Tickwork, first slot", "Tickwork, a later slot", "Tickwork, a plain drain of as many tasks"
    for _ in range(rig.runs):
        with _fresh(rig) as system:
            system.warm()
            create = system.scheduler.create
            create(NewTask(name="list", user_message=f"seq {count}", agent="shell", schedule=Every(DAY_S * 1000)))
            create(NewTask(name="each", user_message="{{item}}", agent="remind", after=("list",), each=True))
            create(NewTask(name="join", user_message="tr -cd , | wc -c", agent="shell", after=("each",)))
            for line in (first, later):
                table.add(line, {_RATE: count / _slot_s(system, count)})
        with _fresh(rig) as system:
            system.submit([Job(number) for number in range(count)])
            flush_disk()
            system.start()
            table.add(plain, {_RATE: count / span_s(system.wait(count))})
    peers = {"DBOS, a queued workflow for each item": False, "DBOS, a step for each item": True}
    for line, steps in peers.items():
        table.add(line, {_RATE: count / _dbos_s(rig, count, steps=steps)})
    best = max(table.median(line, _RATE) for line in peers)
    for line in (first, later):
        table.at_least(f"{line}: share of a plain drain", table.median(line, _RATE) / table.median(plain, _RATE), 0.5)
        table.at_least(f"{line}: times the faster DBOS", table.median(line, _RATE) / best, 2)
    return table


def _slot_s(system: Tickwork, count: int) -> float:
    """From the start of the listing to the end of the join, so storing the items and gathering them count too."""
    flush_disk()
    listing = system.scheduler.run("list")
    join = system.scheduler.get("join")
    require(join.result == str(count - 1), "the join gets each reply")
    return ((join.last_success_at or 0) - (listing.started_at or 0)) / 1000


def _dbos_s(rig: Rig, count: int, *, steps: bool) -> float:
    with _fresh(rig) as system:
        command = [sys.executable, "-m", "benchmarks.peers.dbos_fanout"]
        peer = system.spawn(command, url=wal_database(system.directory), count=count, steps=steps)
        wait_until(lambda: peer.poll() is not None or "took" in system.log.read_text(), "DBOS joins", 1800, every_s=0.5)
        took = re.search(r"took (\S+)", system.log.read_text())
        require(took, f"DBOS joins each reply: {system.log.read_text()[-500:]}")
        return float(took[1]) if took else 0


def watch(rig: Rig) -> Table:
    """Reminders fall due all through the polls, to show whether those hold them up."""
    count = rig.size(100_000)
    table = Table(f"A poll of {count:,} known files")
    with _fresh(rig, settings={"budget": {"dailyCausedTurns": 2 * count}}) as system:
        (folder := system.directory / "files").mkdir()

        def add(number: int) -> None:
            (path := folder / f"{number}.txt").write_text(str(number))
            os.utime(path, (0, 0))

        def poll() -> None:
            system.scheduler.run("watch")

        for number in range(count):
            add(number)
        system.warm()
        new = NewTask(name="watch", user_message="{{item.name}}", agent="remind", watch=str(folder))
        system.scheduler.create(replace(new, schedule=Every(DAY_S * 1000)))
        for _ in range(-(-count // ITEMS)):
            poll()
        for run in range(rig.runs):
            for line in ("No poll", "Nothing new", "One new file"):
                if line == "One new file":
                    add(count + run)
                    time.sleep(SETTLED_S)
                flush_disk()
                soon = [NewTask(user_message="-", agent="remind", schedule=At(in_ms(1 + n / 50))) for n in range(50)]
                group = system.scheduler.create_many(soon).group
                time.sleep(1)
                took = {} if line == "No poll" else {"Poll, ms": timed_ms(poll)}
                time.sleep(1.5)
                done = system.scheduler.list(group=group, status=["completed"], limit=50).items
                require(len(done) == len(soon), "the reminders run")
                late = max((task.started_at or 0) - (task.last_scheduled_at or 0) for task in done)
                table.add(line, took | {"Latest reminder, ms": late})
            require(system.scheduler.get("watch").result == f'["{count + run}.txt"]', "only the new file is done")
    table.at_most("Milliseconds for a poll with nothing new", table.median("Nothing new", "Poll, ms"), 1000)
    return table


def waiting(rig: Rig) -> Table:
    count, table = rig.size(100_000), Table("An idle tick, with tasks that wait for another")
    for size in (0, count):
        with _fresh(rig, settings={"tasks": {"schedulerTickMs": 10}}) as system:
            parent = system.scheduler.create(NewTask(user_message="later", agent="remind", schedule=At(in_ms(DAY_S))))
            system.scheduler.create_many(
                NewTask(user_message="-", agent="remind", after=(parent.id,)) for _ in range(size)
            )
            system.start()
            time.sleep(2)
            for _ in range(rig.runs):
                before = _ticks(system)
                time.sleep(3)
                seconds, ticks = (now - then for now, then in zip(_ticks(system), before, strict=True))
                table.add(f"{size:,} waiting", {"A tick, ms": seconds / ticks * 1000})
    ratio = table.median(f"{count:,} waiting", "A tick, ms") / table.median("0 waiting", "A tick, ms")
    table.at_most("Times the tick with none", ratio, 1.2)
    return table


def _ticks(system: Tickwork) -> list[float]:
    """Their seconds and their number."""
    with urlopen(Request(f"{system.url()}/metrics", headers={"Authorization": f"Bearer {API_KEY}"})) as answer:
        found = dict(re.findall(r"^tickwork_tick_duration_seconds_(sum|count) (\S+)", answer.read().decode(), re.M))
    return [float(found["sum"]), float(found["count"])]
