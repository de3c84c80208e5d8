import pytest

from tickwork.common.errors import BadInput
from tickwork.scheduler import Scheduler
from tickwork.scheduler.requests.rights import Caller
from tickwork.workers import secrets


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"1A": "hunter2"}, "not the name"),
        ({"A=hunter2": ""}, "not the name"),
        ({"": "hunter2"}, "not the name"),
        ({"TICKWORK_SLOT": "hunter2"}, "Tickwork's own"),
        ({"TELEGRAM_BOT_TOKEN": "hunter2"}, "Tickwork's own"),
        ({"A": "[redacted]"}, "Give the real value"),
        ({"A": "postgres://hunter2:[redacted]@db"}, "Give the real value"),
        ({"A": "hunter2\0"}, "NUL"),
        ({"A": "hunter2" * 10_000}, "larger than"),
    ],
)
def test_a_bad_variable_is_refused_without_its_value(scheduler, env, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        scheduler.create({"agent": "shell", "userMessage": "true", "env": env})
    assert "hunter2" not in str(refusal.value)


def test_variables_pass_from_flags_through_a_task_file_and_can_be_unset(deployment):
    flags = ["--agent", "shell", "--name", "a", "--when", "daily", "--message", "true"]
    env = {"EMPTY": "", "URL": "http://h/?a=1,2 b"}
    assert deployment.task("create", *flags, "--env", f"URL={env['URL']}", "--env", "EMPTY=")["env"] == env
    (deployment.home / "tasks.toml").write_text(deployment.run("export").stdout + "PORT = 80\n")
    deployment.run("apply", "tasks.toml")
    assert deployment.task("show", "a")["env"] == env | {"PORT": "80"}
    assert deployment.task("edit", "a", "--unset", "env")["env"] is None
    assert "NAME=VALUE" in deployment.run("task", "edit", "a", "--env", "URL", code=1).stderr


def test_only_the_owner_reads_a_value(scheduler):
    task = scheduler.create({"agent": "shell", "userMessage": "true", "env": {"TOKEN": "hunter2"}}, start=False)
    other = Scheduler.on(scheduler.state, Caller(origin="http"))
    assert other.get(task.id).env == other.list().items[0].env == other.pause(task.id).env == {"TOKEN": "[redacted]"}
    assert scheduler.get(task.id).env == {"TOKEN": "hunter2"}


def test_edit_of_a_group_adds_to_each_tasks_own_variables(rig):
    rig.scheduler.create_many([{"userMessage": "true", "agent": "shell", "env": {"A": own}} for own in "12"], group="g")
    rig.scheduler.edit_group("g", {"env": {"B": "3"}})
    assert [task.env for task in rig.scheduler.list().items] == [{"A": "2", "B": "3"}, {"A": "1", "B": "3"}]


SECRET = {"DB_PASSWORD": "tiger", "DB": "postgres://app:open-sesame@db/main", "COPY": "known-from-the-file"}
PLAIN = {"COMMIT": "9fceb02d0ae598e95dc970b74767f19372d61af8", "USE_TOKEN": "true"}
SHOWN = PLAIN | dict.fromkeys(SECRET, "[redacted]")


@pytest.fixture
def task(scheduler):
    secrets.write(scheduler.directory, "GH_TOKEN", SECRET["COPY"])
    fields = {"name": "a", "agent": "shell", "userMessage": "true", "when": "daily", "env": SECRET | PLAIN}
    return scheduler.create(fields)


def test_no_command_prints_a_secret_of_env(deployment, task):
    assert deployment.task("show", "a")["env"] == deployment.task("list", "--json")[0]["env"] == SHOWN
    assert deployment.task("list", "--json", "--search", "a")[0]["env"] == deployment.task("run", "a")["env"] == SHOWN
    assert "tiger" not in deployment.run("inbox", "--json").stdout + deployment.run("status", "--json").stdout


def test_edit_with_what_was_shown_keeps_the_secrets(scheduler, task):
    terminal = scheduler.acting_for("cli")
    edited = terminal.edit("a", {"env": terminal.get("a").env | {"NEW": "1"}})
    assert edited.env == SHOWN | {"NEW": "1"}
    assert scheduler.get("a").env == SECRET | PLAIN | {"NEW": "1"}
    assert scheduler.get(terminal.copy("a").id).env["DB_PASSWORD"] == "tiger"


def test_export_masks_secrets_and_apply_keeps_them_or_asks_for_them(deployment, scheduler, task, tmp_path):
    exported, file = deployment.run("export"), deployment.home / "tasks.toml"
    assert "masked" in exported.stderr and not any(value in exported.stdout for value in SECRET.values())
    file.write_text(exported.stdout)
    assert "1 unchanged" in deployment.run("apply", file).stdout
    elsewhere = deployment.run("--state-dir", tmp_path / "other", "apply", file, code=1)
    assert "Give the real value" in elsewhere.stderr

    file.write_text(exported.stdout.replace('DB_PASSWORD = "[redacted]"', 'DB_PASSWORD = "lion"'))
    printed = deployment.run("apply", file).stdout
    assert "env: " in printed and "tiger" not in printed and "lion" not in printed
    assert scheduler.get("a").env == SECRET | PLAIN | {"DB_PASSWORD": "lion"}
