import json
import os
import sys

import pytest
from click.testing import CliRunner

from tickwork.common.errors import TickworkError
from tickwork.interfaces.cli.setup import service
from tickwork.interfaces.cli.terminal import Invocation
from tickwork.scheduler.setup import systemd


class Machine:
    """A user's home, with scripts for systemctl and loginctl: the real ones act on the developer's session."""

    def __init__(self, root):
        self.tools = root / "tools"
        self.state_dir = root / "state"
        self.log = root / "calls"
        self.tools.mkdir()
        self.state_dir.mkdir()
        self.systemctl("exit 0")
        self.script("loginctl", "echo Linger=yes")

    def script(self, name, body):
        (self.tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.tools / name).chmod(0o755)

    def systemctl(self, body):
        self.script("systemctl", f'echo "$*" >> "{self.log}"\n{body}')

    def changes(self):
        calls = [line.removeprefix("--user ") for line in self.log.read_text().splitlines()]
        self.log.unlink()
        return [call for call in calls if not call.startswith("show")]

    def configure(self, settings):
        (self.state_dir / "config.json").write_text(json.dumps(settings))

    def run(self, *arguments):
        return CliRunner().invoke(service, arguments, obj=Invocation(str(self.state_dir)), catch_exceptions=False)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path)
    monkeypatch.setenv("PATH", str(made.tools))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(sys, "argv", ["/opt/tickwork/bin/tickwork"])
    return made


def test_install_starts_the_unit_and_uninstall_stops_it_and_keeps_the_state(machine):
    machine.configure({"tasks": {"stopGraceMs": 90_500}})

    machine.run("install", "--port", "9000")
    assert machine.changes() == ["daemon-reload", "enable tickwork.service", "restart tickwork.service"]
    lines = systemd.path().read_text().splitlines()
    assert 'ExecStart=":/opt/tickwork/bin/tickwork" serve --port 9000' in lines
    assert "TimeoutStopSec=106" in lines

    machine.run("uninstall")
    assert machine.changes() == ["disable --now tickwork.service", "daemon-reload"]
    assert not systemd.path().exists()
    assert (machine.state_dir / "config.json").exists()
    assert machine.run("uninstall").exit_code == 0


def test_installing_again_keeps_the_port(machine):
    for flags, port in ((["--port", "9000"], 9000), ([], 9000), (["--port", "8787"], 8787)):
        machine.run("install", "--no-start", *flags)
        assert f" serve --port {port}\n" in systemd.path().read_text()


def test_the_unit_carries_the_users_path_without_relative_entries(machine, monkeypatch):
    odd = '/home/me/100% "my" $tools\\n'
    monkeypatch.setenv("PATH", os.pathsep.join([odd, ".", "", "bin", str(machine.tools), odd]))
    assert systemd.installed_path() is None

    machine.run("install", "--no-start")

    assert systemd.installed_path() == f"{odd}:{machine.tools}:/opt/tickwork/bin"
    assert not machine.log.exists()


@pytest.mark.parametrize(
    ("answer", "expected"), [("echo Linger=yes", True), ("echo Linger=no", False), ("exit 1", None)]
)
def test_missing_lingering_is_reported_with_its_fix(machine, answer, expected):
    machine.script("loginctl", answer)

    assert systemd.lingering() is expected
    for command in ("install", "status"):
        assert ("loginctl enable-linger" in machine.run(command).stderr) == (expected is False)


def test_a_key_that_only_the_shell_has_is_named_and_never_copied(machine, monkeypatch):
    machine.configure({"agents": {"paid": {"url": "http://127.0.0.1:1/v1", "model": "m", "apiKeyEnv": "PAID_KEY"}}})
    monkeypatch.setenv("PAID_KEY", "sk-only-in-the-shell")

    result = machine.run("install")
    assert "PAID_KEY" in result.stderr
    assert "sk-only" not in result.output + systemd.path().read_text()

    (machine.state_dir / "secrets.env").write_text("PAID_KEY=sk-in-the-file\n")
    assert "PAID_KEY" not in machine.run("install").stderr


def test_cloud_sign_in_that_only_the_shell_has_is_named(machine, monkeypatch):
    machine.configure({"agents": {"aws": {"provider": "bedrock", "model": "m"}}})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-key")
    assert "AWS_SECRET_ACCESS_KEY" in machine.run("install").stderr


def test_proxy_and_ssh_agent_are_named_with_lines_to_paste_until_the_service_has_them(machine, monkeypatch):
    machine.configure({"mcpServers": {"notes": {"command": "notes", "env": {"A": "${NOTES_TOKEN}", "B": "$OTHER"}}}})
    variables = {"https_proxy": "http://me:hunter2@proxy:3128", "SSH_AUTH_SOCK": "/run/100%/agent"}
    for name, value in (variables | {"NOTES_TOKEN": "hunter2", "OTHER": "x", "UNRELATED": "x"}).items():
        monkeypatch.setenv(name, value)

    said = machine.run("install").stderr
    assert 'Environment="SSH_AUTH_SOCK=/run/100%%/agent"' in said and 'Environment="https_proxy=…"' in said
    assert "NOTES_TOKEN, OTHER" in said and "systemctl --user edit tickwork" in said
    assert "hunter2" not in said + systemd.path().read_text() and "UNRELATED" not in said

    (added := systemd.path().with_name("tickwork.service.d")).mkdir()
    (added / "override.conf").write_text("\n".join(line for line in said.splitlines() if line.startswith("Env")))
    assert not [name for name in variables if name in machine.run("install").stderr]


def test_input_that_would_break_the_unit_writes_nothing(machine, monkeypatch):
    machine.configure({"tasks": {"stopGraceMs": -1}})
    with pytest.raises(TickworkError, match="stopGraceMs"):
        machine.run("install")

    machine.configure({})
    monkeypatch.setenv("PATH", f"{machine.tools}:/a\nUser=root")
    with pytest.raises(TickworkError, match="a unit file cannot"):
        machine.run("install")

    monkeypatch.setattr(sys, "argv", ["/home/o'neill/bin/tickwork"])
    with pytest.raises(TickworkError, match="holds a quote"):
        machine.run("install")
    assert not systemd.path().exists()


def test_without_systemd_the_error_gives_the_way_out_and_the_unit_can_be_removed(machine):
    (machine.tools / "systemctl").unlink()

    for command in ("install", "status"):
        with pytest.raises(TickworkError, match=r"No systemd user manager answers \(systemctl: No such.*\n.*serve"):
            machine.run(command)
    assert "nothing was stopped" in machine.run("uninstall").stderr
    assert not systemd.path().exists()


def test_a_service_that_does_not_start_is_an_error_and_its_status_is_1(machine):
    with pytest.raises(TickworkError, match="not installed"):
        machine.run("status")
    machine.systemctl('case $2 in restart) echo "Job failed." >&2; exit 1;; status) echo inactive; exit 3;; esac')

    with pytest.raises(TickworkError, match=r"Job failed\.\n.*journalctl"):
        machine.run("install")
    result = machine.run("status")
    assert (result.exit_code, result.stdout) == (1, "inactive\n")
