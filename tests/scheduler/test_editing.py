"""What an edit leaves alone, and who may make it."""

import io

import pytest

from support.repositories import Repo
from tickwork.common.errors import BadInput, Forbidden
from tickwork.common.records import At, Cron, Every
from tickwork.scheduler import Scheduler
from tickwork.scheduler.requests.rights import Caller

DAILY = {"userMessage": "true", "schedule": {"kind": "every", "everyMs": 86_400_000}}
HOURLY = {"schedule": {"kind": "every", "everyMs": 3_600_000}}
UNCONFINED = [{"agent": "shell"}, {"allow": ["shell"]}, {"check": "true"}, {"if": "true"}, {"ifChanged": "true"}]


@pytest.fixture
def with_key(scheduler):
    return Scheduler.on(scheduler.state, Caller(origin="http"))


@pytest.fixture
def signed_in(scheduler):
    return Scheduler.on(scheduler.state, Caller(origin="http", signed_in=True))


@pytest.mark.parametrize("rights", [{}, {"allow": ["write"]}, *UNCONFINED], ids=str)
def test_signed_in_owner_runs_resumes_renames_and_reschedules_any_task(scheduler, signed_in, with_key, rights):
    task = scheduler.create(DAILY | rights)
    with pytest.raises(Forbidden):
        with_key.edit(task.id, HOURLY)
    edited = signed_in.edit(task.id, HOURLY | {"name": "renamed"})
    assert (edited.name, edited.schedule) == ("renamed", Every(3_600_000))
    assert (edited.allow, edited.workdir, edited.check) == (task.allow, task.workdir, task.check)
    scheduler.pause(task.id)
    assert signed_in.resume(task.id).status == "pending"
    assert signed_in.start(task.id).waiting


@pytest.mark.parametrize("rights", [{}, {"allow": ["read", "write", "fetch"]}], ids=str)
def test_signed_in_owner_rewords_a_confined_task(scheduler, signed_in, with_key, rights):
    task = scheduler.create(DAILY | rights)
    with pytest.raises(Forbidden):
        with_key.edit(task.id, {"userMessage": "other"})
    edited = signed_in.edit(task.id, {"userMessage": "other"})
    assert (edited.user_message, edited.allow, edited.workdir) == ("other", task.allow, task.workdir)


@pytest.mark.parametrize("rights", UNCONFINED, ids=str)
def test_words_that_could_reach_an_unconfined_command_take_a_terminal(scheduler, signed_in, rights):
    task = scheduler.create(DAILY | rights | {"sessionId": "shared"})
    neighbour = scheduler.create(DAILY | {"sessionId": "shared"})
    for each in (task, neighbour):
        with pytest.raises(Forbidden, match="outside a sandbox"):
            signed_in.edit(each.id, {"userMessage": "other"})


@pytest.mark.parametrize("wider", [{"agent": "shell"}, {"allow": ["write"]}, {"check": "true"}, {"workdir": "/"}])
def test_signed_in_owner_never_widens_rights(scheduler, signed_in, wider):
    for task in (scheduler.create(DAILY), signed_in.create(DAILY)):
        with pytest.raises(Forbidden):
            signed_in.edit(task.id, wider | {"name": "renamed"})
        assert scheduler.get(task.id) == task


def test_grant_does_not_open_a_directory_that_the_owner_chose(scheduler, with_key):
    task = scheduler.create(DAILY | {"allow": ["tasks"]})
    assert with_key.edit(task.id, {"name": "renamed"}).workdir == task.workdir
    with pytest.raises(Forbidden, match="working directory"):
        with_key.edit(task.id, {"allow": ["read"]})


@pytest.mark.parametrize("less", [None, [], ["run"]], ids=str)
def test_only_the_owner_removes_an_approval(scheduler, signed_in, with_key, less):
    task = with_key.create(DAILY | {"ask": ["run", "tasks"]})
    for other in (with_key, signed_in):
        with pytest.raises(Forbidden, match="approval"):
            other.edit(task.id, {"ask": less})
    assert list(scheduler.edit(task.id, {"ask": less}).ask or []) == (less or [])


def test_edit_of_the_message_adds_no_directory_and_drops_no_grant(scheduler, with_key, tmp_path):
    task = with_key.create(DAILY | {"agent": "remind", "allow": ["read"]})
    with_directory = Scheduler.on(scheduler.state, Caller(origin="http", workdir=str(tmp_path)))
    for editor in (with_directory, scheduler):
        edited = editor.edit(task.id, {"userMessage": "other", "agent": "remind"})
        assert (edited.workdir, edited.allow) == (None, ("read",))


@pytest.mark.parametrize("change", [{"schedule": Cron("0 10 * * *")}, {"when": "every day at 10"}], ids=str)
def test_new_time_keeps_the_zone(scheduler, change):
    task = scheduler.create(DAILY | {"schedule": Cron("0 9 * * *", "Asia/Tokyo")})
    assert scheduler.edit(task.id, change).schedule == Cron("0 10 * * *", "Asia/Tokyo")


@pytest.mark.parametrize("new_time", [lambda now: At(now + 200), lambda _: Every(1000)], ids=["once", "recurring"])
def test_failed_one_shot_runs_at_its_new_time(scheduler, deployment, new_time):
    task = scheduler.run(scheduler.create({"agent": "shell", "userMessage": "cat mended", "maxAttempts": 1}).id)
    assert task.status in ("failed", "blocked")
    assert scheduler.edit(task.id, {"name": "renamed"}).status == task.status
    (deployment.home / "mended").write_text("it works")
    slot = scheduler.edit(task.id, {"schedule": new_time(scheduler.state.clock())}).scheduled_for
    assert scheduler.wait(task.id).result == "it works"
    assert scheduler.runs(task.id).items[0].started_at >= slot


def test_stored_limit_that_cannot_be_kept_stops_no_edit_of_another_field(scheduler):
    task = scheduler.create(DAILY | {"agent": "shell"})
    with scheduler.state.store.transaction():
        scheduler.state.store.all("UPDATE tasks SET options = json_set(options, '$.maxTokens', 5)")
    assert scheduler.edit(task.id, {"name": "renamed"}).max_tokens == 5
    with pytest.raises(BadInput, match="cannot be kept"):
        scheduler.edit(task.id, {"maxTokens": 6})


def test_grants_and_limits_that_the_user_set_outlast_an_edit_that_changes_their_defaults(
    scheduler, configure, deployment
):
    configure(agents={"second": {"url": "http://127.0.0.1:9/v1"}})
    workdir = str(Repo(deployment.home / "project", {"a": ""}).path)
    chosen = scheduler.create({"userMessage": "x", "workdir": workdir, "allow": ["read", "tasks"], "maxSteps": 25})
    assert scheduler.edit(chosen.id, {"worktree": True}).allow == ("read", "tasks")
    assert scheduler.edit(chosen.id, {"agent": "remind"}).allow == ("read", "tasks")
    assert scheduler.edit(chosen.id, {"agent": "second"}).allow == ("read", "tasks")


@pytest.mark.parametrize(("given", "kept"), [({"maxSteps": 25}, 25), ({}, None)])
def test_step_limit_goes_to_a_coding_agent_only_if_the_user_set_it(scheduler, configure, monkeypatch, given, kept):
    configure(agents={"claude": {"cli": "claude"}})
    monkeypatch.setattr("shutil.which", lambda name: name)
    task = scheduler.create({"userMessage": "x", "allow": ["read"], **given})
    scheduler.edit(task.id, {"userMessage": "y"})
    assert (task.max_steps, scheduler.edit(task.id, {"agent": "claude"}).max_steps) == (25, kept)


def test_default_base_follows_the_repository_and_a_chosen_one_stays(scheduler, deployment):
    first, second = (Repo(deployment.home / name, {"a": ""}) for name in ("first", "second"))
    second.git("switch", "-c", "trunk")
    for given, base in (({}, "trunk"), ({"base": "main"}, "main")):
        fields = {"userMessage": "x", "agent": "shell", "worktree": True, "workdir": str(first.path), **given}
        assert scheduler.edit(scheduler.create(fields).id, {"workdir": str(second.path)}).base == base


def test_edit_of_env_adds_to_the_variables_and_ensure_replaces_them(scheduler):
    new = {"userMessage": "true", "agent": "shell", "key": "k", "env": {"A": "1", "B": "2"}}
    task = scheduler.ensure(new)
    assert scheduler.edit(task.id, {"env": {"B": None, "C": "3"}}).env == {"A": "1", "C": "3"}
    assert scheduler.ensure(new).env == new["env"]
    assert scheduler.edit(task.id, {"env": None}).env is None


def test_group_of_rows_cannot_be_given_one_message_for_all(scheduler):
    scheduler.load(io.BytesIO(b"text\na\nb\n"), message="Rate {{text}}", group="rows")
    with pytest.raises(BadInput, match="no placeholder"):
        scheduler.edit_group("rows", {"userMessage": "Rate this"})
    assert [task.user_message for task in scheduler.list().items] == ["Rate b", "Rate a"]


def test_each_task_of_a_group_keeps_its_zone_through_an_edit_of_the_time(scheduler):
    zones = ["Asia/Tokyo", "Europe/Berlin"]
    scheduler.create_many([{"userMessage": "x", "schedule": Cron("0 9 * * *", tz)} for tz in zones], group="g")
    scheduler.edit_group("g", {"when": "daily at 10am"})
    assert [task.schedule for task in scheduler.list().items] == [Cron("0 10 * * *", tz) for tz in zones[::-1]]
    scheduler.edit_group("g", {"tz": "UTC"})
    assert [task.schedule for task in scheduler.list().items] == [Cron("0 10 * * *", "UTC")] * 2


def test_once_per_goes_when_each_does(rig):
    task = rig.create("Fix {{item}}", after=[rig.create(when="hourly")], each=True, oncePer="{{item}}")
    edited = rig.scheduler.edit(task, {"each": None, "after": None, "when": "daily at 9"})
    assert (edited.each, edited.once_per, edited.recurring) == (False, None, True)
