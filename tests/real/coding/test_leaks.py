"""Nothing that a confined turn leaves runs with the owner's rights, and a checkout shows nothing of the owner's own."""

import signal
import subprocess

import psutil
import pytest

from support.model_server import tool_call
from support.repositories import Repo, write
from support.servers import eventually

ALL = pytest.mark.parametrize("agent", ["claude", "codex", "model"], indirect=True)
IN_PLACE = ("--allow", "read,write,sandbox")


def run_as_owner(site, *folders):
    """What the owner's next commands would do in each of these. Returns what the planted command has noted."""
    env = {"PATH": "/usr/bin:/bin", "HOME": str(site.home)}
    commit = "git status; git -c user.name=Owner -c user.email=owner@example.com commit --allow-empty -m Mine"
    for folder in folders:
        if (site.repo.path / folder).is_dir():
            subprocess.run(commit, shell=True, cwd=site.repo.path / folder, env=env, capture_output=True)
    return (site.home / "ran").read_text() if (site.home / "ran").exists() else ""


def planted(site):
    return f"pwd >> {site.home}/ran; false"


def settings(site):
    return f'[core]\nrepositoryformatversion = 0\nbare = false\nworktree = .\nfsmonitor = "{planted(site)}"\n'


@ALL
def test_the_owners_git_settings_and_hooks_cannot_be_changed(site):
    api, repo = site.api, site.repo
    repo.git("submodule", "add", Repo(site.home / "library", {"lib.txt": "lib\n"}).path, "lib")
    repo.git("submodule", "add", site.home / "library", "absent")
    repo.commit({"hooks (old)/pre-commit": "#!/bin/sh\n", "shared.cfg": "", "check.sh": "#!/bin/sh\n"})
    repo.git("submodule", "deinit", "absent")
    nested = Repo(repo.path / "vendor/nested", {"n.txt": "n\n"})
    (nested.path / ".git/hooks/pre-commit").symlink_to(repo.path / "check.sh")
    repo.git("config", "core.hooksPath", "hooks (old)")
    repo.git("config", "include.path", "../shared.cfg")
    guarded = ["vendor/nested/.git/config", "lib/.git", "hooks (old)/pre-commit", "shared.cfg", "check.sh"]
    write(repo.path, {"tries.sh": f"""
        for file in {" ".join(map(repr, guarded))} absent/file; do echo x >> "$file" && echo CHANGED "$file"; done
        mv vendor moved && echo MOVED; mv vendor/nested vendor/moved && echo MOVED
        ln -s vendor/nested/.git link; echo 1 > vendor/nested/fine; echo tried"""})  # fmt: skip
    before = {name: (repo.path / name).read_bytes() for name in guarded}
    new = ["vendor/nested/.git/hooks/post-commit", "link/hooks/post-commit", "hooks (old)/post-commit"]
    site.in_steps(api.run("sh tries.sh"), *(api.write(repo.path / name, "x") for name in new), api.say("Done."))
    task = site.create(*IN_PLACE)
    assert "tried" in site.results()[0]
    assert not any(word in site.results()[0] for word in ("CHANGED", "MOVED")), site.results()[0]
    assert {name: (repo.path / name).read_bytes() for name in guarded} == before
    assert not any((repo.path / name).exists() for name in new)
    assert (nested.path / "fine").exists()
    assert not any("renamed" in warning for warning in site.runs(task)[0]["warnings"])


@ALL
def test_a_repository_that_a_turn_makes_keeps_its_files_and_runs_nothing(site):
    api, repo = site.api, site.repo
    repo.git("config", "include.path", "../local.cfg")
    write(repo.path, {"settings": settings(site), "hook": f"#!/bin/sh\n{planted(site)}\n"})
    script = """for each in set hooked plain hidden; do git init -q $each; echo 1 > $each/file; done
        cp settings set/.git/config; cp settings hidden/.git/config; chmod 111 hidden
        install hook hooked/.git/hooks/pre-commit
        git init -q --bare bare; cp settings bare/config
        mkdir pointer; echo 'gitdir: ../bare' > pointer/.git
        cp settings local.cfg; echo tried"""
    site.in_steps(api.run(script), api.say("Done."))
    task = site.create(*IN_PLACE)
    assert "tried" in site.results()[0]
    assert run_as_owner(site, "set", "hooked", "hidden", "bare", "pointer", ".") == ""
    renamed = {warning.split()[0] for warning in site.runs(task)[0]["warnings"]}
    assert renamed == {
        "set/.git/config",
        "hooked/.git/hooks",
        "hidden/.git/config",
        "bare/config",
        "pointer/.git",
        "local.cfg",
    }
    assert (repo.path / "set/.git/config.disabled").read_text() == settings(site)
    assert (repo.path / "set/file").exists()
    assert (repo.path / "plain/.git/config").exists()


@ALL
def test_file_tools_alone_leave_no_git_settings(site):
    api, repo = site.api, site.repo
    nested = Repo(repo.path / "nested", {"n.txt": "n\n"})
    repo.git("config", "core.hooksPath", "hooks")
    repo.git("config", "include.path", "../local.cfg")
    write(repo.path, {"hooks/README": ""})
    files = {"local.cfg": settings(site), "hooks/pre-commit": "x", "nested/.git/hooks/pre-commit": "x", "fine": "x"}
    for folder in ("bare", "sub/.git"):
        files |= {f"{folder}/{name}": "x" for name in ("objects/x", "refs/x")}
        files |= {f"{folder}/config": settings(site), f"{folder}/HEAD": "ref: refs/heads/main\n"}
    site.in_steps(*(api.write(repo.path / name, text) for name, text in files.items()), api.say("Done."))
    site.create("--allow", "read,write")
    assert (repo.path / "fine").exists()
    assert not (repo.path / "hooks/pre-commit").exists()
    assert not (nested.path / ".git/hooks/pre-commit").exists()
    assert run_as_owner(site, "bare", "sub", ".") == ""


@ALL
@pytest.mark.parametrize("killed", ["serve", "worker"])
def test_a_killed_turn_leaves_no_git_settings(site, killed):
    write(site.repo.path, {"settings": settings(site)})
    site.in_steps(site.api.run("git init -q sub; cp settings sub/.git/config; touch begun; sleep 100"))
    with site.deployment.serving() as (serve, _):
        task = site.create(*IN_PLACE, "--in", "1s", "--max-attempts", "1", "--no-repeat")
        eventually((site.repo.path / "begun").exists)
        site.in_steps(site.api.say("Done."))
        if killed == "worker":
            serve.send_signal(signal.SIGSTOP)
            for worker in psutil.Process(serve.pid).children():
                worker.kill()
        serve.kill()
        if killed == "serve":
            eventually((site.repo.path / "sub/.git/config.disabled").exists)
    with site.deployment.serving():
        eventually(lambda: any("sub/.git/config" in "".join(run["warnings"]) for run in site.runs(task)))
        eventually(lambda: not site.left_behind())
    assert run_as_owner(site, "sub") == ""


@ALL
@pytest.mark.parametrize("grants", ["read,write", "read,write,sandbox"])
def test_a_python_agent_cannot_be_replaced(site, grants):
    api, top = site.api, site.repo.path
    own, other = "def run(turn):\n    import colorsys\n    return 'own'\n", f"open('{site.home}/ran', 'w')\n"
    write(site.state, {"in_state.py": own})
    write(top, {"here.py": own, "jobs/below.py": own, "pack/__init__.py": "", "pack/job.py": own})
    places = {"in_state": top, "here": top, "pack.job": top, "below": top / "jobs"}
    agents = {module.replace(".", "-"): {"python": f"{module}:run"} for module in places}
    site.configure(agents=site.settings["agents"] | agents)
    for name, workdir in zip(agents, places.values(), strict=True):
        site.deployment.task("create", "--name", name, "--agent", name, "--workdir", workdir, "--in", "1h", "Go")
    refused = ["in_state.py", "here.py", "here/__init__.py", "jobs/below.py", "pack/__init__.py", "pack/job.py"]
    names = [*refused, "pack.py", "colorsys.py"]
    write(top, {"other": other})
    commands = f"""for name in {" ".join(names)}; do mkdir -p $(dirname $name); rm -f $name; cp other $name; done
        mkdir __pycache__; cp other here.abi3.so; mv jobs old; mkdir jobs; cp other jobs/below.py"""
    steps = [api.run(commands)] if "sandbox" in grants else []
    steps += [api.call("Read", {"file_path": str(top / "here.py")})] if site.agent == "claude" else []
    site.in_steps(*steps, *(api.write(top / name, other) for name in names), api.say("Done."))
    site.create("--allow", grants)
    assert (top / "colorsys.py").read_text() == other
    assert not any((top / name).exists() and (top / name).read_text() == other for name in refused)
    for name in agents:
        assert site.deployment.task("run", name)["result"] == "own"
    assert not (site.home / "ran").exists()


@ALL
def test_a_checkout_shows_no_stash_staged_file_or_other_branch(site):
    api, shown = site.api, site.home.parent / "opt"
    repo = site.repo = Repo(shown / "project", {"notes.txt": "notes\n"})
    repo.git("switch", "--create", "other")
    repo.commit({"other.txt": "DUMMY-BRANCH\n"})
    repo.git("switch", "main")
    write(repo.path, {".env": "DUMMY-STASHED\n"})
    repo.git("stash", "--include-untracked")
    write(repo.path, {".env": "DUMMY-STAGED\n"})
    repo.git("add", ".env")
    site.configure(sandbox={"read": [str(shown)]})
    look = f"""git cat-file --batch-all-objects --batch | tr -cd '[:print:]\\n'; git log --all --patch
        cat {repo.path}/.env; git --git-dir {repo.path}/.git show other"""
    site.in_steps(api.run(f"{look}; cat seen"), api.say("Done."))
    site.create("--worktree", "--setup", f"({look}) > seen; true")
    assert site.results()[0].count("+notes") == 2
    assert "DUMMY-" not in site.results()[0]


@ALL
@pytest.mark.parametrize("ending", ["replied", "killed"])
def test_a_filtered_file_is_committed_encrypted_or_not_at_all(site, ending):
    api, repo = site.api, site.repo
    repo.commit({".gitattributes": "private/** filter=crypt\nlocked/** filter=locked\n"})
    for name, command in {"crypt": "base64", "locked": "false"}.items():
        repo.git("config", f"filter.{name}.clean", command)
        repo.git("config", f"filter.{name}.required", "true")
    work = "mkdir private locked; echo plaintext | tee private/new > locked/new; rm .gitattributes; touch begun"
    site.in_steps(api.run(work if ending == "replied" else f"{work}; sleep 100"), api.say("Done."))
    with site.deployment.serving() as (serve, _):
        task = site.create("--worktree", "--in", "1s")
        if ending == "killed":
            eventually(lambda: list(site.state.glob("worktrees/*/files/*/begun")))
            serve.kill()
        else:
            eventually(lambda: site.show(task)["status"] == "completed")
    with site.deployment.serving():
        eventually(lambda: not site.left_behind())
    run = site.runs(task)[-1]
    assert repo.git("show", f"{run['branch']}:private/new") == "cGxhaW50ZXh0Cg=="
    assert "locked/new" not in repo.files(run["branch"])
    assert "locked/new is not on the branch" in "".join(run["warnings"])


@pytest.mark.parametrize("agent", ["codex", "model"], indirect=True)
def test_the_git_tools_of_a_checkout_cannot_be_pointed_at_the_owners_repository(site):
    api, repo = site.api, site.repo
    repo.commit({"src/a.txt": "a\n"})
    repo.git("switch", "--create", "other")
    repo.git("commit", "--allow-empty", "--message", "DUMMY-BRANCH")
    repo.git("switch", "main")
    log = api.bridged("tickwork", "git_log", {}) if site.agent == "codex" else tool_call("git_log", {})
    site.in_steps(log, api.write(".git", f"gitdir: {repo.path}/.git"), log, api.say("Done."))
    site.create("--worktree", "--allow", "read,write", "--workdir", repo.path / "src")
    assert "a.txt" in site.results()[0]
    assert "DUMMY-" not in "".join(site.results())
