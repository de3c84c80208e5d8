"""Real bubblewrap, on a home of dummy files."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from support.model_server import ModelServer
from support.outside import program
from support.repositories import Repo, write
from tickwork.common.errors import BadInput
from tickwork.workers.turn import children, sandbox
from tickwork.workers.turn.sandbox import Sandbox


@pytest.fixture
def home(tmp_path, monkeypatch):
    program("bwrap")
    home = tmp_path / "home"
    write(home, {".ssh/id": "dummy", ".cargo/credentials.toml": "dummy", "state/secrets.env": "dummy", "work/a": "a"})
    monkeypatch.setenv("HOME", str(home))
    return home


def confined(home, **more):
    given = {"workdir": home / "work", "state_dir": home / "state", "environ": {"PATH": "/usr/bin:/bin"}} | more
    return Sandbox(scratch=given["state_dir"] / "scratch", **given)


def run(box, script, **more):
    return asyncio.run(children.run(children.sh(script), cwd=Path("/"), env={}, limit=10_000, sandbox=box, **more))


def test_commands_write_only_in_their_own_directories(home):
    Repo(home / "work")
    box = confined(home)
    assert run(box, "echo 1 > new && echo 2 > $TMPDIR/t && echo 3 > ~/h").code == 0
    assert run(box, "cat new $TMPDIR/t ~/h").stdout == "1\n2\n3\n"
    for script in ("echo > /usr/x", "echo > /x", "echo > .git/hooks/pre-commit", "git config a.b c", "mv .git old"):
        assert run(box, script).code, script
    run(box, "echo > ../outside")
    assert sorted(path.name for path in home.iterdir()) == [".cargo", ".ssh", "state", "work"]


def test_commands_see_no_key(home):
    environ = {"PATH": f"{home}:{home}/.cargo/bin:/usr/bin", "GITHUB_TOKEN": "dummy", "https_proxy": "http://u:dummy@p"}
    box = confined(home, environ=environ, net=True)
    files = " ".join(f"{home}/{name}" for name in (".ssh/id", ".cargo/credentials.toml", "state/secrets.env"))
    seen = run(box, f"cat {files} ~/.ssh/id /proc/[0-9]*/environ; env").stdout
    assert "PATH=" in seen
    assert "dummy" not in seen


def test_a_state_directory_in_the_working_directory_stays_hidden(home):
    write(home, {"work/state/secrets.env": "dummy"})
    box = confined(home, state_dir=home / "work/state")
    assert run(box, "mv state moved").code
    assert run(box, "echo 1 > file && echo 2 > ~/file; cat file ~/file state/secrets.env").stdout == "1\n2\n"
    with pytest.raises(BadInput, match="state directory"):
        confined(home, state_dir=home / "work/deep/state")


def test_only_what_every_user_can_read_shows_in_the_systems_folders(home, tmp_path, monkeypatch):
    opt = tmp_path / "opt"
    write(opt, {"app/open": "open", "app/key": "dummy", "vault/key": "dummy", "vault/work/a": "a", "data/x": "x"})
    for name in ("app/key", "vault", "vault/work/a", "data"):
        (opt / name).chmod(0o700)
    write(opt, {"listed/key": "dummy"})
    (opt / "listed").chmod(0o744)  # Others can list it, and open nothing in it.
    monkeypatch.setattr(sandbox, "_SYSTEM", (*sandbox._SYSTEM, str(opt)))
    monkeypatch.setattr(sandbox, "_WITH_SECRETS", (str(opt),))
    box = confined(home, workdir=opt / "vault/work", read=[opt / "data"])
    assert run(box, f"cat a {opt}/app/* {opt}/vault/key {opt}/listed/key {opt}/data/x").stdout == "aopenx"


def test_a_link_that_a_turn_left_on_the_path_shows_nothing(home):
    (home / "work/bin").symlink_to(home / ".ssh")
    box = confined(home, environ={"PATH": f"{home}/work/bin:/usr/bin"})
    assert "dummy" not in run(box, f"cat bin/id {home}/.ssh/id").stdout


def test_only_net_reaches_a_server(home):
    with ModelServer() as server:
        script = f"bash -c ': > /dev/tcp/127.0.0.1/{server.port}'"
        assert run(confined(home), script).code
        assert run(confined(home, net=True), script).code == 0


def test_tools_under_the_home_directory_run_and_listed_paths_can_be_read(home):
    tools = (".pyenv/versions/3/bin/py", ".local/share/uv/python/3/uv", ".nvm/versions/20/nv", ".rustup/stable/cg")
    write(home, {name: f"#!/bin/sh\necho {Path(name).name}" for name in tools} | {"data/x": "x"})
    write(home, {".cargo/bin/all": "#!/bin/sh\n" + "; ".join(f"~/{name}" for name in tools)})
    for name in (*tools, ".cargo/bin/all"):
        (home / name).chmod(0o755)
    box = confined(home, environ={"PATH": f"{home}/.cargo/bin:/usr/bin"}, read=[home / "data"])
    assert run(box, "all; mkdir ~/.cargo/registry && cat ~/data/x").stdout == "py\nuv\nnv\ncg\nx"
    assert run(box, f"echo > {home}/.cargo/bin/all").code


def test_this_machines_own_toolchains_run(tmp_path):
    program("bwrap")
    (tmp_path / "work").mkdir()
    box = confined(tmp_path, environ=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    for name in filter(shutil.which, ("python3", "node", "cargo", "git")):
        ended = run(box, f"{name} --version")
        assert ended.code == 0, ended.stderr


def test_nothing_outlives_a_command(home):
    assert run(confined(home), "setsid env -i sleep 987.6 & sleep 987.6", timeout_s=0.5).timed_out
    assert not [
        process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", "987.6"]
    ]


def test_no_sandbox_opens_the_home_directory(home):
    for workdir in (home, home.parent, home / "state"):
        with pytest.raises(BadInput, match="--workdir"):
            confined(home, workdir=workdir)


def test_a_missing_or_forbidden_bubblewrap_is_refused_with_the_fix(home, monkeypatch):
    monkeypatch.setattr(sandbox, "_working", [])
    monkeypatch.setenv("PATH", str(home))
    with pytest.raises(BadInput, match="apt install bubblewrap"):
        confined(home)
    write(home, {"bwrap": "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"})
    (home / "bwrap").chmod(0o755)
    with pytest.raises(BadInput, match=r"uid map.*apparmor"):
        confined(home)
