import asyncio
import functools
import inspect
import io
import re
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from itertools import takewhile

import psutil
import pytest

from support.bot_api import BotApi
from support.deployment import ROOT
from support.model_server import hang
from support.servers import eventually
from tickwork import AsyncScheduler, BadInput, Every, NewTask, NotFound, Scheduler, StoreError
from tickwork.common import locks
from tickwork.scheduler import service

TICKING = NewTask(user_message="Tick", agent="remind", schedule=Every(timedelta(seconds=1)))
GUARD = 'if __name__ == "__main__":\n    '
SHOUT = "from tickwork import NewTask, Scheduler\ndef shout(turn): return turn.message.upper()\n"
USE = "s = Scheduler(); t = s.wait(s.create(NewTask(user_message='hi', agent=shout)).id); print(t.result, t.last_error)"


def completed(scheduler, task):
    return [run for run in scheduler.runs(task.id).items if run.outcome == "completed"]


def python(deployment, files, *arguments):
    for name, text in files.items():
        (path := deployment.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    options = {"env": deployment.env, "cwd": deployment.home, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    return done.stdout + done.stderr


def test_block_fires_schedules_and_leaves_signals_and_no_process(scheduler):
    stoppers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP)
    handlers, children = list(map(signal.getsignal, stoppers)), psutil.Process().children()
    with scheduler.serving():
        task = scheduler.create(TICKING)
        eventually(lambda: completed(scheduler, task))
        assert list(map(signal.getsignal, stoppers)) == handlers
    assert not locks.leaders(scheduler.state.directory) and not scheduler.state.alive(locks.SERVE)
    assert set(psutil.Process().children()) <= set(children)


def test_button_in_telegram_approves_a_task_of_the_block(deployment, scheduler, configure):
    with BotApi() as bot:
        bot.set_up(deployment.state_dir)
        configure(telegram=bot.settings | {"listen": True})
        with Scheduler(deployment.state_dir) as program, program.serving():
            task = scheduler.create(NewTask(user_message="Tick", agent="remind", ask=("run",), notify="telegram"))
            bot.press(eventually(lambda: bot.chat)[0], "Approve")
            eventually(lambda: completed(scheduler, task))


def test_path_is_taken_as_a_directory_and_other_slips_of_type_are_named(scheduler, tmp_path):
    assert scheduler.create(NewTask(user_message="Tick", agent="remind", workdir=tmp_path)).workdir == str(tmp_path)
    with pytest.raises(BadInput, match=r"Every\(timedelta\)"):
        scheduler.create(NewTask(user_message="Tick", schedule=timedelta(hours=1)))
    with pytest.raises(BadInput, match="open as text"):
        scheduler.load(io.StringIO("text\nhi\n"), message="Rate {{text}}")


def test_end_of_the_block_lets_a_turn_finish_and_ctrl_c_queues_it_again(scheduler, model):
    may_end = threading.Event()
    model.script = [hang(may_end, "done"), hang()]
    with scheduler.serving():
        first = scheduler.create({"userMessage": "Slow"})
        model.wait_for(1)
        threading.Timer(0.3, may_end.set).start()
    assert scheduler.get(first.id).result == "done"
    with pytest.raises(KeyboardInterrupt), scheduler.serving():
        second = scheduler.create({"userMessage": "Slower"})
        model.wait_for(2)
        raise KeyboardInterrupt
    assert [run.outcome for run in scheduler.runs(second.id).items] == ["interrupted"]


def test_program_gives_way_to_serve_and_takes_over_again_with_no_slot_doubled(scheduler, deployment):
    def fires_under(pid):
        eventually(lambda: (holder := locks.holder(deployment.state_dir, locks.SERVE)) and holder.pid == pid)
        before = len(completed(scheduler, task))
        eventually(lambda: len(completed(scheduler, task)) > before)

    task = scheduler.create(TICKING)
    with scheduler.serving(), scheduler.serving():
        fires_under(psutil.Process().pid)
        with deployment.serving() as (serve, _):
            fires_under(serve.pid)
            with scheduler.serving():
                assert locks.holder(deployment.state_dir, locks.SERVE).pid == serve.pid
        fires_under(psutil.Process().pid)
    slots = [run.slot for run in completed(scheduler, task)]
    assert len(slots) == len(set(slots))


def test_program_takes_up_an_agent_that_is_added_meanwhile(scheduler, deployment):
    with scheduler.serving():
        deployment.configure({"agents": {"late": {"command": ["cat"]}}})
        task = deployment.task("create", "--agent", "late", "--message", "Hello")
        assert scheduler.wait(task["id"]).result == "Hello"


def test_scheduler_that_cannot_go_on_says_so_at_once_and_at_the_end(scheduler, capfd):
    with pytest.raises(StoreError, match="moved"), scheduler.serving():
        scheduler.state.store.path.rename(scheduler.state.directory / "elsewhere")
        scheduler.state.wake_leaders()
        eventually(lambda: "serving_stopped" in capfd.readouterr().err)


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"far/my-script.py": SHOUT + GUARD + USE}, ["far/my-script.py"]),
        ({"app/__init__.py": "", "app/main.py": SHOUT + GUARD + USE}, ["-m", "app.main"]),
        (
            {"far/app/__init__.py": SHOUT.replace("def", "async def"), "far/go.py": f"from app import *\n{USE}"},
            ["far/go.py"],
        ),
    ],
    ids=["script", "module", "imported"],
)
def test_function_is_an_agent_with_no_settings_and_any_process_can_run_it(deployment, scheduler, files, arguments):
    assert python(deployment, files, *arguments) == "HI None\n"
    (agent,) = [task.agent for task in scheduler.list().items]
    again = deployment.task("create", "--agent", agent, "--message", "again", "--workdir", "/")
    assert scheduler.wait(again["id"]).result == "AGAIN"
    assert not (deployment.state_dir / "config.json").exists()


@pytest.mark.parametrize(
    ("files", "arguments", "cause", "tasks"),
    [
        ({"a.py": SHOUT + USE}, ["a.py"], "would run the whole script again", 0),
        ({"a.py": GUARD + (SHOUT + USE).replace("\n", "\n    ")}, ["a.py"], "is defined under", 0),
        ({}, ["-c", SHOUT + USE], "not in a file that can be imported", 0),
        ({"a.py": SHOUT + USE}, ["-c", "import a"], "makes or runs tasks when it is imported", 1),
        ({"a.py": f"{SHOUT}{GUARD}pass\n{USE}"}, ["a.py"], "makes or runs tasks when it is imported", 1),
    ],
)
def test_code_that_a_worker_cannot_import_safely_is_refused(deployment, scheduler, files, arguments, cause, tasks):
    assert cause in python(deployment, files, *arguments)
    assert len(scheduler.list().items) == tasks


def test_function_that_exists_only_in_this_process_is_refused(scheduler):
    def closure(turn):
        return scheduler

    for function in (lambda turn: "", closure, functools.partial(completed, 1), scheduler.get):
        with pytest.raises(BadInput, match=r"cannot be an agent.*top level") as raised:
            scheduler.create_many([{"userMessage": "Hi"}], defaults={"agent": function})
        assert raised.value.param == "agent"


def test_function_whose_file_is_gone_fails_with_the_place(scheduler, tmp_path):
    task = scheduler.create({"userMessage": "Hi", "agent": f"python:json:dumps@{tmp_path}"})
    assert f"no longer in {tmp_path}" in scheduler.wait(task.id).last_error


def test_every_call_of_the_api_can_be_awaited():
    api = takewhile(lambda name: name != "directory", vars(service.Scheduler))  # The rest is for the interfaces.
    names = {name for name in api if not re.fullmatch("_.*|on", name)}
    assert names <= set(vars(AsyncScheduler))
    assert inspect.iscoroutinefunction(AsyncScheduler.wait)


def test_async_calls_leave_the_loop_free_and_give_the_same_answers(deployment, model):
    may_end = threading.Event()
    model.script = [hang(may_end, "done")]

    async def main():
        async with AsyncScheduler(deployment.state_dir) as scheduler, scheduler.serving():
            task = await scheduler.create({"userMessage": "Slow"})
            waits = asyncio.gather(*(scheduler.wait(task.id) for _ in range(10)))
            await asyncio.to_thread(model.wait_for, 1)
            assert (await scheduler.get(task.id)).status == "running"
            may_end.set()
            assert {each.result for each in await waits} == {"done"}
            loaded = await scheduler.create_many({"userMessage": str(n), "agent": "remind"} for n in range(450))
            await scheduler.drain(group=loaded.group)
            assert [each.result async for each in scheduler.results(loaded.group)] == list(map(str, range(450)))
            with pytest.raises(NotFound):
                await scheduler.wait("nobody")

    asyncio.run(main())


@pytest.mark.parametrize("how", ["wait", "serving"])
def test_cancelled_call_leaves_no_thread_and_queues_its_turn_again(deployment, scheduler, model, how):
    model.script = [hang()]
    task = scheduler.create({"userMessage": "Slow"})

    async def serve(awaitable):
        async with awaitable.serving():
            await asyncio.Event().wait()

    async def main():
        async with AsyncScheduler(deployment.state_dir) as awaitable:
            call = asyncio.create_task(awaitable.wait(task.id) if how == "wait" else serve(awaitable))
            await asyncio.to_thread(model.wait_for, 1)
            call.cancel()
            await asyncio.to_thread(eventually, lambda: not locks.leaders(deployment.state_dir))
            assert [run.outcome for run in (await awaitable.runs(task.id)).items] == ["interrupted"]

    asyncio.run(main())
    eventually(lambda: not [each for each in threading.enumerate() if each.name.startswith("tickwork")])


def test_wait_that_is_cancelled_at_any_moment_ends(deployment, scheduler, model):
    model.script = lambda _: hang()
    task = scheduler.create({"userMessage": "Slow"})

    async def main():
        for pause in (0, 0.001, 0.003, 0.01, 0.03, 0.1):
            async with AsyncScheduler(deployment.state_dir) as awaitable:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(awaitable.wait(task.id), pause)
            assert (scheduler.get(task.id).status, locks.leaders(deployment.state_dir)) == ("pending", [])

    asyncio.run(main())


def test_examples_of_the_manual_run_as_scripts(deployment):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert len(examples) >= 3
    for number, example in enumerate(examples):
        said = python(deployment, {f"example{number}.py": example}, f"example{number}.py")
        assert said.splitlines() == re.findall(r"  # prints: (.*)", example)
