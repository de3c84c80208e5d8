import pytest

from support.model_server import tool_call

LATER = {"userMessage": "true", "schedule": {"kind": "every", "everyMs": 3_600_000}}


@pytest.mark.parametrize(
    "fields",
    [
        {"agent": "shell"},
        {"agent": "cat"},
        {"allow": ["write"]},
        {"allow": ["read", "shell"]},
        {"if": "true"},
        {"ifChanged": "true"},
        {"check": "true"},
        {"workdir": "/"},
        {"attach": ["notes.txt"]},
    ],
    ids=str,
)
def test_neither_create_nor_edit_gives_more_than_api_allow(api, fields):
    api("POST", "/api/tasks", LATER | {"sessionId": "greedy"} | fields).error(403)
    assert api.tasks("greedy") == []
    task = api.create("modest", agent="default", **LATER)
    api("PATCH", f"/api/tasks/{task['id']}", fields).error(403)
    assert api.task(task["id"]) == task


def test_listed_program_is_open_but_takes_no_grants(api):
    assert api.reaches(api.create("program", agent="listed")["id"], "completed")["result"] == "stretch"
    body = LATER | {"sessionId": "program", "agent": "listed", "allow": ["read"]}
    assert api("POST", "/api/tasks", body).error(400)["param"] == "allow"


@pytest.mark.parametrize("rights", [{"agent": "shell"}, {"allow": ["write"]}, {"check": "true"}], ids=str)
def test_task_with_more_rights_can_be_listed_paused_and_cancelled_but_not_steered(api, owner, rights):
    task = owner.create(LATER | rights)
    path = f"/api/tasks/{task.id}"
    assert [each["id"] for each in api.tasks(task.session_id)] == [task.id]
    api("PATCH", path, {"userMessage": "false"}).error(403)
    api("POST", f"{path}/run").error(403)
    api("POST", "/api/tasks", {"sessionId": task.session_id, "userMessage": "hi", "agent": "remind"}).error(403)
    assert api("POST", f"{path}/pause").json()["task"]["status"] == "paused"
    api("POST", f"{path}/resume").error(403)
    assert api("DELETE", path).json()["status"] == "cancelled"
    assert (owner.get(task.id).user_message, owner.runs(task.id).items) == ("true", [])


@pytest.mark.parametrize("interface", ["tasks", "webhook"])
def test_task_works_in_an_empty_directory_and_not_where_serve_started(api, interface):
    api.model.script = lambda request: (
        request.last if request.messages[-1]["role"] == "tool" else tool_call("files_list")
    )
    if interface == "tasks":
        task = api.reaches(api.create("empty", agent="default")["id"], "completed")
    else:
        task = api.reaches(api("POST", "/api/webhooks/model", {}).json(202)["taskId"], "completed")
    assert task["allow"] == (["read", "tasks"] if interface == "tasks" else ["read"])
    assert task["result"] == "(no files)"


def test_webhook_has_the_grants_of_its_settings_and_its_session_is_then_closed_to_callers(api):
    accepted = api("POST", "/api/webhooks/writer", {}).json(202)
    assert api.reaches(accepted["taskId"], "completed")["allow"] == ["read", "write"]
    api("POST", "/api/tasks", {"sessionId": accepted["sessionId"], "userMessage": "hi"}).error(403)
