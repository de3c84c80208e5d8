"""One scenario, through each interface."""

import re
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec
import pytest

from support import api, mcp_client
from support.deployment import ROOT

HOUR_MS = 3_600_000


class Cli:
    def __init__(self, deployment):
        self.act = deployment.task

    def create(self, name, schedule):
        flags = {
            "at": ["--at", str(schedule.get("at"))],
            "every": ["--every", f"{schedule.get('everyMs')}ms"],
            "cron": ["--cron", schedule.get("expression"), "--tz", schedule.get("tz")],
        }
        return self.act("create", "--agent", "remind", "--name", name, "--message", name, *flags[schedule["kind"]])

    def pending(self):
        return self.act("list", "--status", "pending", "--json")


class Http:
    def __init__(self, client):
        self.client = client

    def create(self, name, schedule):
        return self.client.create(name, name=name, userMessage=name, schedule=schedule)

    def pending(self):
        return self.client("GET", "/api/tasks?status=pending").json()["tasks"]

    def act(self, verb, task_id):
        if verb == "cancel":
            return self.client("DELETE", f"/api/tasks/{task_id}").json()
        return self.client("POST", f"/api/tasks/{task_id}/{verb}").json()["task"]


class Mcp:
    def __init__(self, client):
        self.call = client.call

    def create(self, name, schedule):
        kind, value = {
            "at": ("once", datetime.fromtimestamp(schedule.get("at", 0) // 1000, UTC).isoformat()),
            "every": ("interval", str(schedule.get("everyMs"))),
            "cron": ("cron", schedule.get("expression")),
        }[schedule["kind"]]
        timing = {"scheduleType": kind, "scheduleValue": value, "tz": schedule.get("tz")}
        return self.call("scheduleTask", name=name, prompt=name, agent="remind", **timing)

    def pending(self):
        return self.call("listTasks", status="active")["tasks"]

    def act(self, verb, task_id):
        return self.call(f"{verb}Task", taskId=task_id)


class Python:
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def create(self, name, schedule):
        return self.act("create", {"name": name, "userMessage": name, "agent": "remind", "schedule": schedule})

    def pending(self):
        return msgspec.to_builtins(self.scheduler.list(status=["pending"]).items)

    def act(self, verb, argument):
        return msgspec.to_builtins(getattr(self.scheduler, verb)(argument))


@contextmanager
def opened(name, deployment, scheduler):
    if name == "http":
        with api.serving(deployment) as client:
            yield Http(client)
    elif name == "mcp":
        with mcp_client.over_stdio(deployment) as client:
            yield Mcp(client)
    else:
        yield Cli(deployment) if name == "cli" else Python(scheduler)


@pytest.mark.parametrize("name", ["cli", "http", "mcp", "python"])
def test_every_interface_creates_lists_pauses_resumes_runs_and_cancels(name, deployment, scheduler):
    in_an_hour = int(time.time()) * 1000 + HOUR_MS
    schedules = {
        "once": {"kind": "at", "at": in_an_hour},
        "hourly": {"kind": "every", "everyMs": HOUR_MS},
        "leap day": {"kind": "cron", "expression": "0 9 29 2 *", "tz": "Europe/Berlin"},
    }
    with opened(name, deployment, scheduler) as interface:
        once, hourly, cron = made = [interface.create(*each) for each in schedules.items()]
        assert {task["name"]: task["schedule"] for task in made} == schedules
        assert (once["scheduledFor"], hourly["scheduledFor"]) == (in_an_hour, hourly["createdAt"] + HOUR_MS)

        assert interface.act("pause", hourly["id"])["status"] == "paused"
        assert [task["id"] for task in interface.pending()] == [cron["id"], once["id"]]
        assert interface.act("resume", hourly["id"])["status"] == "pending"

        ran = interface.act("run", hourly["id"])
        assert (ran["status"], ran["result"], ran["scheduledFor"]) == ("pending", "hourly", hourly["scheduledFor"])
        assert interface.act("cancel", cron["id"])["status"] == "cancelled"
    assert [task.status for task in scheduler.list().items] == ["cancelled", "pending", "pending"]


def test_name_of_an_each_task_lists_its_items(deployment, scheduler):
    scheduler.create({"userMessage": "a\nb", "agent": "remind", "name": "source"})
    scheduler.create({"userMessage": "{{item}}!", "agent": "remind", "name": "fan", "after": ["source"], "each": True})
    scheduler.drain()
    with api.serving(deployment) as client, mcp_client.in_process(scheduler) as mcp:
        for listed in (
            deployment.task("list", "--group", "fan", "--json"),
            client("GET", "/api/tasks?group=fan").json()["tasks"],
            mcp.call("listTasks", group="fan")["tasks"],
        ):
            assert [(task["group"], task["result"]) for task in listed] == [("fan", "b!"), ("fan", "a!")]


def test_no_interface_reaches_past_the_service():
    """import-linter sees imports, but not the store and the settings that hang from `Scheduler.state`."""
    sources = {path: path.read_text() for path in (ROOT / "interfaces").rglob("*.py")}
    assert sources and not [path for path, text in sources.items() if re.search(r"(scheduler|daemon)\._?state", text)]
