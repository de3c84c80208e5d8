import getpass
import io
from pathlib import Path

import pytest

from tickwork.common.errors import BadInput
from tickwork.common.records import Cron
from tickwork.scheduler.files.crontab_import import from_crontab

ME = getpass.getuser()
CRONTAB = """\
MAILTO=ops@example.com
GREETING = "  hello $HOME "

# Nightly backup
30 2 */2 * mon /bin/true # kept for the shell
CRON_TZ=Asia/Tokyo
GREETING=hi
# m h dom mon dow command
@daily /bin/true
@daily /bin/true
"""


@pytest.fixture
def load(scheduler, deployment, monkeypatch):
    monkeypatch.setenv("HOME", str(deployment.home))
    monkeypatch.setenv("TZ", "UTC")

    def load(text, path="/home/jobs", **options):
        return from_crontab(scheduler, io.BytesIO(text.encode()), Path(path), **options)

    return load


def stored(scheduler):
    return scheduler.list().items[::-1]


@pytest.mark.parametrize("text", [CRONTAB, "\ufeff" + CRONTAB.replace("\n", " \r\n").rstrip()])
def test_each_job_arrives_paused_with_the_variables_above_it(load, scheduler, deployment, text):
    done = load(text)
    first, second, third = stored(scheduler)
    assert (first.name, first.status, first.agent) == ("nightly-backup", "paused", "shell")
    assert (first.user_message, first.workdir) == ("/bin/true # kept for the shell", str(deployment.home))
    assert (first.schedule, first.env) == (Cron("30 2 */2 * mon", "UTC"), {"GREETING": "  hello $HOME "})
    assert (second.name, second.schedule) == (None, Cron("@daily", "Asia/Tokyo"))
    assert second.env == third.env == {"GREETING": "hi", "TZ": "UTC"}
    assert not done.refused and "MAILTO is not kept" in dict(done.notes)[1]


def test_importing_again_doubles_nothing_and_can_activate(load, scheduler):
    assert len(load(CRONTAB, dry_run=True).new) == 3 and not stored(scheduler)
    load(CRONTAB)
    done = load("# Nightly backup\n0 1 * * * /bin/false\n" + CRONTAB, activate=True)
    assert (len(done.new), done.known, done.activated) == (1, 3, 3)
    assert [task.status for task in stored(scheduler)] == ["pending"] * 4
    assert stored(scheduler)[-1].name == "nightly-backup-2"
    assert not load(CRONTAB.replace("=hi", "=bye"), activate=True).new
    assert [task.env["GREETING"] for task in stored(scheduler)[1:3]] == ["bye", "bye"]


SAVE, SYNC = ("0 3 * * *", "/bin/tar cf a.tar /srv"), ("@hourly", "/bin/sync")


def text_of(*jobs):
    return "".join(f"{times} {command}\n" for times, command in jobs)


def firing(scheduler):
    return sorted((t.schedule.expression, t.user_message) for t in stored(scheduler) if t.status == "pending")


@pytest.mark.parametrize("path", ["/home/jobs", "/home/<stdin>"])
@pytest.mark.parametrize("active", [False, True])
@pytest.mark.parametrize(
    "jobs",
    [
        [("0 4 * * *", SAVE[1]), SYNC],
        [(SAVE[0], "/bin/cp -r /srv /mnt"), SYNC],
        [("0 4 * * *", "/bin/cp -r /srv /mnt"), SYNC],
        [("0 4 * * *", SAVE[1])],
        [SAVE, SAVE, SYNC],
        [SYNC],
    ],
)
def test_after_an_edit_exactly_the_listed_jobs_fire_and_the_edit_can_be_undone(load, scheduler, jobs, active, path):
    load(text_of(SAVE, SYNC), path, activate=active)
    before = stored(scheduler)
    load(text_of(*jobs), path, activate=True, dry_run=True)
    assert stored(scheduler) == before
    for listed in (jobs, jobs, [SAVE, SYNC]):
        assert not load(text_of(*listed), path, activate=True).refused
        assert firing(scheduler) == sorted(listed)


@pytest.mark.parametrize("changed", [f"0 4 * * * {SAVE[1]}", "# Save\n0 4 * * * /bin/cp -r /srv /mnt"])
def test_a_changed_line_keeps_its_task_and_what_the_owner_added(load, scheduler, changed):
    load("# Save\n" + text_of(SAVE), activate=True)
    old = scheduler.edit("save", {"maxAttempts": 4, "env": {"A": "b"}})
    assert old.id in load(changed, activate=True).notes[0][1]
    (task,) = stored(scheduler)
    assert (task.id, task.max_attempts, task.env) == (old.id, 4, {"A": "b"})
    assert changed.endswith(f"{task.schedule.expression} {task.user_message}")


def test_a_variable_that_leaves_the_crontab_leaves_its_tasks(load, scheduler):
    load("A=1\nB=2\n" + text_of(SAVE), activate=True)
    load("B=3\n" + text_of(SAVE), activate=True)
    assert [task.env for task in stored(scheduler)] == [{"B": "3"}]


def test_a_removed_job_is_named_and_fires_again_when_its_line_is_back(load, scheduler):
    load(text_of(SAVE, SYNC), activate=True)
    old = scheduler.run(stored(scheduler)[1].id)
    ((_, note),) = load(text_of(SAVE), activate=True).notes
    assert old.id in note and firing(scheduler) == [SAVE]
    load(text_of(SAVE, SYNC)), load(text_of(SAVE, SYNC), activate=True)
    assert firing(scheduler) == [SAVE, SYNC] and len(stored(scheduler)) == 2


def test_without_activate_no_active_task_changes(load, scheduler):
    load(text_of(SAVE, SYNC), activate=True)
    done = load(text_of(("0 4 * * *", SAVE[1])))
    assert "--activate" in done.refused[0][1] and "still fires" in done.notes[0][1]
    assert firing(scheduler) == [SAVE, SYNC]


@pytest.mark.parametrize(
    ("jobs", "path"),
    [
        ([("0 4 * * *", "/bin/cp -r /srv /mnt")], "/home/jobs"),
        ([("0 4 * * *", "/bin/cp -r /srv /mnt"), SYNC], "/home/copy"),
        ([("0 4 * * *", SAVE[1])], "/home/copy"),
        ([(SAVE[0], "/bin/tar czf a.tgz /srv")], "/home/copy"),
    ],
)
def test_a_line_that_may_be_a_rewrite_or_another_job_is_not_guessed(load, scheduler, jobs, path):
    load(text_of(SAVE, SYNC), activate=True)
    for _ in range(2):
        ((_, cause),) = load(text_of(*jobs), path, activate=True).refused
        assert stored(scheduler)[0].id in cause and firing(scheduler) == [SAVE, SYNC]
    for task in stored(scheduler):
        if (task.schedule.expression, task.user_message) not in jobs:
            scheduler.cancel(task.id)
    assert not load(text_of(*jobs), path, activate=True).refused and firing(scheduler) == sorted(jobs)


def test_another_crontab_and_an_emptied_one_stop_nothing(load, scheduler):
    load(text_of(SAVE), activate=True)
    load(text_of(SYNC), "/home/other", activate=True)
    load("", activate=True)
    assert firing(scheduler) == [SAVE, SYNC]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        (r"printf '\%s\n' 50\%", "50%"),
        (r"cat%Dear $USER,%%100\% `sure`\n%END", "Dear $USER,\n\n100% `sure`\\n\nEND"),
        ("wc -l%one%two%", "2"),
        ("(sleep 0.3; echo late > file) & echo early; sleep 0 &", "early"),
        ("pwd", "{home}"),
    ],
)
def test_a_command_runs_as_cron_would_run_it(load, scheduler, deployment, command, output):
    load(f"@yearly {command}", system=False)
    (task,) = stored(scheduler)
    deployment.run("task", "run", task.id)
    assert scheduler.get(task.id).result == output.format(home=deployment.home)
    assert (deployment.home / "file").exists() == ("late" in command)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("@reboot /bin/true", "@reboot is not a time"),
        ("61 * * * * /bin/true", "minute field"),
        ("0 22-2 * * * /bin/true", "backward range"),
        ("0 0 9 * * 1-5 /bin/true", "more than five time fields"),
        ("0 9 * * /bin/true", "no command"),
        ("0 9 * * * -n /bin/true", "option of cron"),
        ("0 9 * * * /bin/echo a\\\\b", "some crons halve"),
        ("0 9 * * * root /bin/true", "seems to name the user root"),
        ("export TOKEN=hunter2", "'export TOKEN=…' is neither"),
        ("CRON_TZ=Mars/Olympus\n0 9 * * * /bin/true", "not a time zone"),
        ("SHELL=/usr/bin/fish\n0 9 * * * /bin/cat%text", "POSIX shell"),
    ],
)
def test_a_line_that_cannot_be_taken_is_listed_and_the_rest_arrive(load, line, cause):
    done = load(f"@hourly /bin/true\n{line}\n")
    ((number, said),) = done.refused
    assert (number, len(done.new)) == (2 + line.count("\n"), 1)
    assert cause in said


@pytest.mark.parametrize(
    "command",
    [
        "setsid /srv/bot >/dev/null 2>&1 &",
        "cd /srv && PORT=80 /usr/bin/setsid ./bot",
        "flock -n /tmp/bot.lock setsid /srv/bot",
        "pgrep bot >/dev/null || nohup /srv/bot &",
        "/srv/bot & disown",
        "(/srv/bot &)",
        "/bin/bash -lc 'cd /srv; ./bot > log 2>&1 &'",
        "screen -dmS bot /srv/bot",
        "tmux has-session -t bot || tmux new -d -s bot /srv/bot",
        "autossh -M 0 -f -N -R 2222:localhost:22 relay",
        "/srv/venv/bin/gunicorn app:app --daemon",
    ],
)
def test_a_line_that_starts_a_daemon_is_not_taken(load, command):
    done = load(f"*/5 * * * * {command}", system=False)
    assert not done.new and "leave a process running" in done.refused[0][1]


@pytest.mark.parametrize(
    "command",
    [
        "grep -c setsid /var/log/syslog # or & disown",
        "echo 'setsid &' | sh -c 'cat 2>&1'",
        "setsid --wait /srv/job",
        "ssh backup rm -f /tmp/old",
        "pgrep bot &>/dev/null || echo down",
        "screen -S bot -X stuff save",
    ],
)
def test_a_line_that_only_looks_like_a_daemon_is_taken_without_remark(load, command):
    done = load(f"*/5 * * * * {command}", system=False)
    assert (len(done.new), done.notes) == (1, [])


def test_a_job_in_the_background_is_taken_with_a_note_on_its_time_limit(load):
    assert "after 24 hours" in load("@daily nohup /srv/job &", system=False).notes[0][1]


def test_a_zone_that_some_crons_ignore_is_pointed_out_and_can_be_taken_back(load, scheduler):
    ((line, note),) = load("CRON_TZ=Asia/Tokyo\n" + text_of(SAVE)).notes
    assert line == 1 and "Debian" in note and "this machine's UTC" in note
    load(text_of(SAVE))
    assert [task.schedule for task in stored(scheduler)] == [Cron(SAVE[0], "UTC")]
    assert not load("CRON_TZ=UTC\n" + text_of(SYNC), "/home/other").notes


def test_a_system_crontab_gives_only_the_users_own_jobs(load, scheduler):
    done = load(f"17 * * * *\t{ME}\tcd / && true\n@daily www-data /bin/true\n")
    assert [task.user_message for task in stored(scheduler)] == ["cd / && true"]
    assert "runs as 'www-data'" in done.refused[0][1]
    assert "runs as 'someone'" in load("@daily /bin/true", "/var/spool/cron/crontabs/someone").refused[0][1]


def test_a_word_that_could_be_a_user_or_a_command_is_not_guessed(load):
    text = "@daily deployer /srv/run.sh\n"
    with pytest.raises(BadInput, match="--no-system"):
        load(text)
    assert load(text, "/etc/cron.d/app").refused and load(text, system=True).refused
    assert load(text, system=False).new[0][1].message == "deployer /srv/run.sh"


def test_the_command_lists_what_it_took_and_what_it_did_not(deployment):
    (deployment.home / "jobs").write_text(CRONTAB + "@reboot /bin/true\n")
    said = deployment.run("import", "crontab", "jobs", code=1).stdout
    assert "Line 5: nightly-backup: " in said and "Not taken: line 11: @reboot" in said
    assert said.endswith("Imported 3, paused. Already here: 0. Not taken: 1.\n")


def test_a_job_runs_in_the_shell_and_with_the_variables_of_its_crontab(load, scheduler, deployment):
    load(
        'SHELL=/bin/bash\nCRON_TZ=Asia/Tokyo\nWHO="a  $b"\n@yearly /bin/echo "${BASH_VERSION:+bash} $WHO $(date +\\%Z)"'
    )
    (task,) = stored(scheduler)
    deployment.run("task", "run", task.id)
    assert scheduler.get(task.id).result == "bash a  $b UTC"
