"""Input just past a limit is refused within caps on memory and time."""

import json
import resource

import psutil
import pytest

from support.api import serving
from support.faults import SOAK, one_error, wrap
from tickwork.common import limits

MEMORY_KIB = 600 * 1024
CPU_S = 60
LINE = '{"userMessage": "a", "agent": "remind"}\n'


def line(**fields):
    return json.dumps({"userMessage": "a", "agent": "remind"} | fields, separators=(",", ":"))


def nested(levels):
    return {"a": nested(levels - 1)} if levels > 1 else {}


# Each gives a line of `--from` for a size.
FIELDS = {
    "MESSAGE_CHARS": lambda size: line(userMessage="é" * size),
    "NAME_CHARS": lambda size: line(name="é" * size),
    "COMMAND_CHARS": lambda size: line(check="é" * size),
    "CRON_CHARS": lambda size: line(
        schedule={"kind": "cron", "expression": "0 9 * * " + "0," * 95 + "1".zfill(size - 198)}
    ),
    "CONTEXT_BYTES": lambda size: line(context={"a": "x" * (size - len('{"a":""}'))}),
    "NESTING": lambda size: line(context=nested(size - 1)),
    "BODY_BYTES": lambda size: line().ljust(size),
    "AHEAD_MS": lambda size: line(timeoutMs=size),
}


@pytest.fixture
def refusal(deployment, scheduler):
    """Runs a command that must fail, under the caps, and gives its message."""
    wrap(deployment, f"ulimit -v {MEMORY_KIB}; ulimit -t {CPU_S}; exec")

    def refusal(*arguments):
        message = one_error(deployment.run(*arguments, code=1))
        assert len(message) < 500
        assert scheduler.list().items == []
        return message

    return refusal


@pytest.mark.parametrize("name", FIELDS)
def test_task_is_refused_just_past_a_limit_and_taken_at_it(deployment, scheduler, refusal, name):
    limit, path = getattr(limits, name), deployment.home / "tasks.jsonl"
    path.write_text(f"{LINE}{FIELDS[name](limit + 1)}\n")
    message = refusal("task", "create", "--from", path)
    assert "Line 2" in message
    assert str(limit) in message.replace(",", "")
    path.write_text(f"{FIELDS[name](limit)}\n")
    with path.open("rb") as file:
        assert scheduler.load(file).created == 1


@pytest.mark.parametrize(
    ("name", "command", "file"),
    [
        ("FILE_BYTES", ("task", "create", "--from", "big"), "big"),
        ("TASK_FILE_BYTES", ("apply", "big"), "big"),
        ("BODY_BYTES", ("task", "list"), "state/config.json"),
    ],
)
def test_file_just_past_its_size_is_refused(deployment, refusal, name, command, file):
    with (deployment.home / file).open("w") as big:
        big.truncate(getattr(limits, name) + 1)
    assert f"{getattr(limits, name):,} bytes" in refusal(*command)


def test_file_with_one_line_too_many_is_refused(deployment, refusal):
    (deployment.home / "big").write_text(LINE * (limits.FILE_LINES + 1))
    assert f"{limits.FILE_LINES:,} lines" in refusal("task", "create", "--from", "big")


def test_task_file_with_one_task_too_many_is_refused(deployment, refusal):
    (deployment.home / "big").write_text("[[task]]\n" * (limits.TASK_FILE_TASKS + 1))
    assert f"the most is {limits.TASK_FILE_TASKS:,}" in refusal("apply", "big")


@pytest.mark.skipif(not SOAK, reason="it reads a gibibyte")
def test_endless_input_is_refused(deployment, refusal):
    assert "longer than" in refusal("task", "create", "--from", "/dev/zero")
    assert "larger than" in refusal("apply", "/dev/zero")
    for endless in (LINE.strip(), line(userMessage="x" * limits.MESSAGE_CHARS)):
        wrap(deployment, f"ulimit -v {MEMORY_KIB}; ulimit -t {CPU_S}; yes '{endless}' |")
        assert "Split it" in refusal("task", "create", "--from", "-")


def test_request_just_past_a_limit_is_refused_and_the_service_goes_on(deployment, scheduler):
    deployment.configure({"webhooks": {"hook": {"userMessageTemplate": "a", "agent": "remind"}}})
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    with serving(deployment) as api:
        server = psutil.Process(api.process.pid)
        server.rlimit(resource.RLIMIT_DATA, (MEMORY_KIB * 1024,) * 2)
        server.rlimit(resource.RLIMIT_CPU, (CPU_S,) * 2)
        for path in ("/api/tasks", "/api/webhooks/hook"):
            api("POST", path, line(sessionId="s").ljust(limits.BODY_BYTES + 1)).error(413)
            assert "levels deep" in api("POST", path, "[" * limits.BODY_BYTES).error(400)["message"]
        api("POST", "/api/webhooks/hook", "&".join(["a=1"] * (limits.FORM_FIELDS + 1)), form).error(400)
        assert scheduler.list().items == []
        api("POST", "/api/webhooks/hook", "&".join(["a=1"] * limits.FORM_FIELDS), form).json(202)
        api("POST", "/api/tasks", line(sessionId="s").ljust(limits.BODY_BYTES)).json(201)
