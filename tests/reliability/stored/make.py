"""Writes the kept database of the present format: `PYTHONPATH=tests .venv/bin/python tests/reliability/stored/make.py`.

Real turns fill it, and a leader is killed in the middle of one. The files of released formats are never made again.
"""

import io
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from signal import SIGKILL, SIGSTOP
from tempfile import TemporaryDirectory
from unittest.mock import patch

import apsw

from support.batch_api import BatchApi
from support.bot_api import BotApi, flood
from support.deployment import Deployment
from support.model_server import ModelServer, hang, status, tool_call
from support.servers import eventually
from tickwork.common.limits import DAY_MS
from tickwork.scheduler import At, Cron, Every, NewTask, Scheduler, Waiting
from tickwork.scheduler.requests import loading
from tickwork.scheduler.requests.rights import Caller
from tickwork.store import branches, outbox

# With no working directory, so that no path of this machine is stored.
OWNER = Caller(origin="python", owner=True)


def task(name, message="Stretch, 伸ばす 🙂", agent="remind", **fields):
    return NewTask(name=name, user_message=message, agent=agent, **fields)


def start(deployment, *arguments):
    return subprocess.Popen([deployment.executable, "task", *arguments], env=deployment.env | {"MODEL_KEY": "dummy"})


def fill(deployment, scheduler, model, bot, api):
    create = scheduler.create
    model.script = [tool_call("tasks_list"), "Nothing is planned."]
    scheduler.run(
        create(task("answered", "What is planned?", "default", session_id="chat", notify="telegram", max_cost_usd=1)).id
    )
    scheduler.run(create(task("failing", "exit 3", "shell", schedule=Every(DAY_MS), notify="telegram")).id)
    scheduler.edit("failing", {"userMessage": "exit 4"})
    scheduler.run(create(task("blocked", "exit 3", "shell")).id)
    scheduler.run(create(task("failed", "exit 75", "shell", max_attempts=1)).id)
    scheduler.cancel(create(task("cancelled")).id)
    scheduler.pause(create(task("paused", context={"floor": 3})).id)
    row = {"agent": "remind", "name": "cancelled"}
    scheduler.load(io.BytesIO(b"limb\narm\n"), message="Stretch {{limb}}", group="rows", defaults=row, max_total_usd=1)
    scheduler.cancel_group("rows")
    create(task("later", key="once", schedule=At(scheduler.state.clock() + 365 * DAY_MS)))
    create(task("hourly", schedule=Cron("0 * * * *", "Europe/Berlin")))

    model.script = [status(429, "Slow down", {"Retry-After": "3600"})]
    create(task("held", agent="busy"))
    scheduler.tick()

    create(task("feeds", "seq 2", "shell", schedule=Every(DAY_MS), if_changed="echo news"))
    create(task("each", "Stretch {{item}}", after=("feeds",), each=True))
    create(task("once", "Stretch {{item}}", after=("feeds",), each=True, once_per="{{item}}"))
    create(task("told", after=("feeds",)))
    create(task("asking", after=("each",), ask=("run",)))
    with suppress(Waiting):
        scheduler.run("feeds")

    # A real branch would put a path of this machine into the file.
    with scheduler.state.store.transaction():
        branches.add(scheduler.state.store, "tickwork/answered", scheduler.find("answered"), 1, "0" * 40, {})
    outbox.note_update(scheduler.state.store, "123456", 7, scheduler.state.clock())
    bot.refuse = lambda _: flood(600)
    steps = iter([tool_call("shell", {"command": "touch sent"}), hang()])
    model.script, asked = lambda _: next(steps), len(model.requests)
    create(task("unreported", session_id="chat", notify="telegram"))
    create(task("cut off", "Send the mail.", "default", session_id="chat", allow=("shell",)))
    create(task("batched", "Rate this.", "batched", by="1h", allow=()))
    api.finishes = 0
    leaders = [start(deployment, "run", "cut off"), start(deployment, "run", "batched")]
    model.wait_for(asked + 2)
    model.script = [hang()]
    leaders.append(start(deployment, "try", "answered"))
    model.wait_for(asked + 3)
    eventually(lambda: scheduler.get("unreported").delivery.attempts and "after poll" in api.points)
    # All stand still first, so that none takes over the work of another.
    for signal in (SIGSTOP, SIGKILL):
        for leader in leaders:
            leader.send_signal(signal)
    for leader in leaders:
        leader.wait()

    with patch.object(loading, "PART_TASKS", 2), patch.object(loading, "_insert_staged"):
        scheduler.create_many([task(f"loaded {number}") for number in range(5)], group="load")


def main():
    with TemporaryDirectory() as home, ModelServer() as model, BotApi() as bot, BatchApi() as api:
        deployment = Deployment(Path(sys.executable).with_name("tickwork"), Path(home))
        bot.set_up(deployment.state_dir)
        agents = {name: {"url": model.url, "model": name, "inputUsdPerMtok": 1} for name in ("default", "busy")}
        agents["batched"] = api.agent("openai")
        deployment.configure({"agents": agents, "telegram": bot.settings})
        with Scheduler(deployment.state_dir, caller=OWNER) as scheduler:
            fill(deployment, scheduler, model, bot, api)
            store = scheduler.state.store
            path = Path(__file__).with_name(f"format-{store.value('PRAGMA user_version')}.sqlite")
            path.unlink(missing_ok=True)
            with closing(apsw.Connection(str(store.path))) as db:
                # Whoever opens the file puts a server of their own in this place.
                db.execute("UPDATE batches SET agent_json = replace(agent_json, ?, 'http://batch.invalid')", [api.url])
                db.execute("VACUUM INTO ?", [str(path)])
    print(path)


if __name__ == "__main__":
    main()
