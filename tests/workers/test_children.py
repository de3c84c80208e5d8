import asyncio
import os
import sys
import tracemalloc

import psutil
import pytest

from support.worker_process import is_alive
from tickwork.common.text import CUT_MARK
from tickwork.workers.turn import children

ESCAPE = (
    f'{sys.executable} -Sc \'import os, time; os.setsid(); open("pid", "w").write(str(os.getpid())); time.sleep(300)\''
)
UNTIL_STARTED = "until [ -s pid ]; do sleep 0.01; done"
LEFTOVERS = [
    "sleep 300 & echo $! > pid",
    "trap '' TERM; env -i sleep 300 >/dev/null 2>&1 & echo $! > pid",
    f"({ESCAPE} >/dev/null 2>&1 &)",
]


def start(script, cwd, **more):
    return children.run(["sh", "-c", script], cwd=cwd, env=os.environ, **{"limit": 100, **more})


def test_child_gets_its_input_and_gives_its_output_and_code(tmp_path):
    ended = asyncio.run(start(r"wc -c; printf 'bad\377\0' >&2; exit 3", tmp_path, stdin=b"x" * 1_000_000))
    assert (ended.code, ended.stdout.strip(), ended.stderr, ended.timed_out) == (3, "1000000", "bad\ufffd\ufffd", False)


def test_child_may_ignore_its_input(tmp_path):
    assert asyncio.run(start("echo ok", tmp_path, stdin=b"x" * 1_000_000)).stdout == "ok\n"


def test_a_gigabyte_of_output_takes_no_memory(tmp_path):
    tracemalloc.start()
    try:
        ended = asyncio.run(start("echo first; head -c 1000000000 /dev/zero; seq 100000 >&2", tmp_path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5_000_000
    assert len(ended.stdout) == len(ended.stderr) == 100
    assert ended.stdout.startswith("first") and ended.stdout.endswith(CUT_MARK)
    assert ended.stderr.endswith("100000\n")


@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_what_a_child_leaves_behind_is_dead_when_it_ends(tmp_path, leftover):
    ended = asyncio.run(start(f"{leftover}\n{UNTIL_STARTED}; echo done", tmp_path))
    assert (ended.code, ended.stdout) == (0, "done\n")
    assert not is_alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("leftover", [*LEFTOVERS, f"env -i {ESCAPE} &"])
def test_descendants_are_dead_after_a_cancel_however_often_it_is_repeated(tmp_path, leftover):
    async def cancel():
        task = asyncio.create_task(start(f"{leftover}\n{UNTIL_STARTED}; touch ready; sleep 300", tmp_path))
        while not (tmp_path / "ready").exists():
            await asyncio.sleep(0.01)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
        assert not is_alive(int((tmp_path / "pid").read_text()))

    asyncio.run(cancel())


def test_time_limit_ends_a_child_that_never_stops_printing(tmp_path):
    ended = asyncio.run(start("yes", tmp_path, timeout_s=0.05))
    assert ended.timed_out and ended.code < 0


def test_child_has_its_own_group_in_our_session_and_none_of_our_files(tmp_path):
    with (tmp_path / "ours").open("w") as ours:
        os.set_inheritable(ours.fileno(), True)
        code = "import os, psutil; print(os.getpgid(0) == os.getpid(), os.getsid(0), psutil.Process().open_files())"
        ended = asyncio.run(children.run([sys.executable, "-c", code], cwd=tmp_path, env={}, limit=100))
    assert ended.stdout == f"True {os.getsid(0)} []\n"


def test_no_descriptor_leaks_even_if_the_program_is_missing(tmp_path):
    async def both():
        before = psutil.Process().num_fds()
        await start("sleep 300 &", tmp_path, stdin=b"x" * 1_000_000)
        with pytest.raises(FileNotFoundError):
            await children.run(["./absent"], cwd=tmp_path, env={}, stdin=b"x" * 1_000_000, limit=1)
        assert psutil.Process().num_fds() <= before

    asyncio.run(both())


def test_modules_of_one_package_can_be_asked_for_at_once(tmp_path, monkeypatch):
    (package := tmp_path / "tangled").mkdir()
    (package / "__init__.py").write_text("import time\ntime.sleep(0.2)\nfrom .models import Model\n")
    (package / "models.py").write_text("import tangled\nModel = 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    async def both():
        return await asyncio.gather(children.imported("tangled"), children.imported("tangled.models"))

    assert [module.Model for module in asyncio.run(both())] == [1, 1]
