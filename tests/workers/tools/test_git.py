import os
import subprocess
from datetime import datetime, time
from zoneinfo import ZoneInfo

import pytest

from support.repositories import Repo
from tickwork.workers.tools.git import moment


@pytest.fixture
def git(bench):
    top = bench.workdir

    def run(*arguments, when="2027-01-01T12:00+01:00", stdin=None):
        env = bench.environ | {"GIT_AUTHOR_DATE": when, "GIT_COMMITTER_DATE": when}
        return subprocess.check_output(["git", *arguments], cwd=top, env=env, text=True, input=stdin).strip()

    def commit(message, *options, **named):
        run("add", "--all")
        run("commit", "--quiet", "--allow-empty", "--message", message, *options, **named)

    (bench.home / ".gitconfig").write_text(
        "[user]\nname=Owner\nemail=owner+git@example.com\n[maintenance]\nauto=false\n"
    )
    run("init", "--quiet", "--template=", "--initial-branch=main")
    run.commit = commit
    return run


def everything(bench, **arguments):
    calls = [("git.status", {}), ("git.diff", {}), ("git.diff", {"commit": "HEAD"}), ("git.log", {})]
    answers = [bench(tool, **more, **arguments) for tool, more in calls]
    assert not [answer for answer in answers if answer.startswith("Error")]
    return answers


def test_log_gives_one_persons_whole_local_day_on_every_branch(bench, git):
    git.commit("Before", when="2026-12-31T23:59:00+01:00")
    bench.put("parser.py", "a\nb\n")
    git.commit("Early\n\nThe reason.", when="2027-01-01T00:01:00+01:00")
    git.commit("Another's", "--author=Other <other@example.com>")
    git("switch", "--quiet", "--create", "side")
    git.commit("Late", when="2027-01-01T23:59:00+01:00")
    git("switch", "--quiet", "main")
    git.commit("After", when="2027-01-02T00:01:00+01:00")
    log = bench("git.log", since="2027-01-01", until="2027-01-01", author="me")
    assert [line.strip() for line in log.split("\n") if line.startswith("    ")] == ["Late", "Early", "The reason."]
    assert "Fri 2027-01-01 23:59 Owner" in log
    assert "parser.py | 2 ++" in log
    assert bench("git.log", limit=1, branch="main").endswith(
        "After\n\n[There are older commits. Raise limit, or set until.]"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yesterday", "2027-03-28T00:00+01:00"),
        ("2 hours ago", "2027-03-29T07:00+02:00"),
        ("1.day.ago", "2027-03-28T09:00+02:00"),
        ("2027-01-01 08:30", "2027-01-01T08:30+01:00"),
        ("2027-01-01T08:30:00Z", "2027-01-01T08:30+00:00"),
    ],
)
def test_times_are_read_in_the_local_zone(text, expected):
    now = datetime(2027, 3, 29, 9, tzinfo=ZoneInfo("Europe/Berlin"))
    assert moment(text, now, time.min) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize("zone", ["UTC+05:30", "UTC+0530"])
def test_log_keeps_to_a_zone_that_is_only_an_offset(bench, git, zone):
    bench.setup.tz = zone
    git.commit("Early", when="2027-01-01T00:01:00+05:30")
    assert "Fri 2027-01-01 00:01 Owner" in bench("git.log", since="2027-01-01")


def test_directory_of_a_session_is_no_part_of_a_repository_around_the_state_directory(bench, git):
    git.commit("First")
    bench.setup.state_dir = str(bench.workdir / "state")
    bench.workdir /= "state/work/session"
    assert "not in a git repository" in bench("git.status")


def test_repository_without_commits_and_bad_times_are_explained(bench, git):
    bench.put("new.txt", "fresh\n")
    git("add", "new.txt")
    assert bench("git.log") == "(no commits match)"
    assert "+fresh" in bench("git.diff")
    assert "is not a time" in bench("git.log", since="the other day")


def test_folder_outside_any_repository_is_explained(bench):
    assert "not in a git repository" in bench("git.status")


@pytest.mark.parametrize(("workdir", "path"), [("", "."), ("", "src/deep/er"), ("src", "."), (".dot/a[1]", ".")])
def test_git_shows_nothing_hidden_closed_or_outside(bench, git, workdir, path):
    top = bench.workdir
    base = os.path.normpath(f"./{workdir}/{path}")
    bench.setup.state_dir = str(top / base / "PRIVATE-state")
    private = [f"{base}/{name}" for name in (".PRIVATE", "x/.PRIVATE/file", "PRIVATE-state/secrets.env")]
    private += ["PRIVATE.txt", "srcs/PRIVATE", ".dot/a1/PRIVATE"] * (base != ".")
    for name in private:
        bench.put(name)
    bench.put(f"{base}/seen.txt", "one\n")
    git.commit("First")
    for name in private:
        bench.put(name, "PRIVATE again\n")
        bench.put(f"{name}-untracked")
    (top / base / "PRIVATE-state/secrets.env-untracked").unlink()
    bench.put(f"{base}/seen.txt", "two\n")
    bench.workdir = top / workdir
    for answer in everything(bench, path=path):
        assert "seen.txt" in answer
        assert "PRIVATE" not in answer
        assert not workdir or workdir not in answer


def test_subfolder_sees_no_commit_that_is_only_outside_it(bench, git):
    bench.put("src/a", "a\n")
    git.commit("Inside")
    bench.put("b")
    git.commit("PRIVATE")
    git("config", "core.worktree", str(bench.workdir / "src"))
    bench.workdir /= "src"
    assert "PRIVATE" not in "".join(everything(bench))


def test_models_text_is_never_an_option_a_pathspec_or_a_file(bench, git):
    bench.put(".env")
    git.commit("First")
    output = bench.home / "written"
    for name in (f"--output={output}", "HEAD:.env", git("rev-parse", "HEAD:.env"), "HEAD^{tree}", "HEAD..HEAD"):
        assert "is not a commit" in bench("git.diff", base=name)
    assert bench("git.log", author=f"--output={output}") == "(no commits match)"
    assert bench("git.diff", commit="HEAD", path=":(top)*") == "(no changes)"
    assert not output.exists()


def test_git_runs_nothing_that_the_repository_configures(bench, git):
    bench.put(".gitattributes", "a diff=x filter=x=y\nb filter=long\nc filter=included\n")
    for name in "abc":
        bench.put(name, "one\n")
    bench.put("same", "same\n")
    git("init", "--quiet", "--template=", "module")
    git("-C", "module", "commit", "--quiet", "--allow-empty", "--message=Inner")
    git("-c", "advice.addEmbeddedRepo=false", "add", "--all")
    git.commit("First")
    signed = git("cat-file", "commit", "HEAD").replace(
        "\n\n", "\ngpgsig -----BEGIN PGP SIGNATURE-----\n -----END PGP SIGNATURE-----\n\n", 1
    )
    git("update-ref", "HEAD", git("hash-object", "-w", "-t", "commit", "--stdin", stdin=signed + "\n"))
    ran = bench.home / "ran"
    trap = bench.put(".git/hooks/post-index-change", f'#!/bin/sh\necho "$@" >> {ran}\n')
    trap.chmod(0o755)
    bench.put(".git/more", f'[filter "included"]\nclean={trap}\n')
    settings = (
        f"[core]\nfsmonitor={trap}\npager={trap}\n[diff]\nexternal={trap}\nsubmodule=diff\n[gpg]\nprogram={trap}\n"
        f'[diff "x"]\ntextconv={trap}\ncommand={trap}\n[filter "x=y"]\nclean={trap}\nrequired=true\n'
        f'[filter "long"]\nprocess={trap}\n[log]\nshowSignature=true\n[format]\npretty=%G?\n[include]\npath=more\n'
        "[status]\nsubmoduleSummary=true\n"
    )
    for config in (".git/config", "module/.git/config"):
        bench.put(config, (bench.workdir / config).read_text() + settings)
    for name in "abc":
        bench.put(name, "two\n")
    os.utime(bench.workdir / "same", (1, 1))
    index = (bench.workdir / ".git/index").read_bytes()
    status, diff, *_ = everything(bench)
    assert status.startswith("## main\n M a\n M b\n M c\n[Git's filters are not run")
    assert diff.count("+two") == 3
    assert "same" not in diff
    assert not ran.exists()
    assert (bench.workdir / ".git/index").read_bytes() == index
    subprocess.run(["git", "status"], cwd=bench.workdir, env=bench.environ, capture_output=True)
    assert ran.exists(), "plain git should spring the trap"


def test_missing_object_is_not_fetched(bench, git):
    bench.put("a", "one\n")
    git.commit("First")
    blob = git("rev-parse", "HEAD:a")
    (bench.workdir / ".git/objects" / blob[:2] / blob[2:]).unlink()
    ran = bench.home / "ran"
    remote = f'[remote "origin"]\nurl={bench.home}\npromisor=true\nuploadpack=touch {ran}\n[protocol]\nallow=always\n'
    bench.put(".git/config", (bench.workdir / ".git/config").read_text() + remote)
    assert bench("git.diff", commit="HEAD").startswith("Error: git failed")
    assert not ran.exists()


@pytest.mark.parametrize(("variable", "day"), [("Asia/Tokyo", "05:00"), ("UTC-05:30", "01:30")])
def test_log_keeps_to_the_zone_of_the_task(bench, git, variable, day):
    bench.variables["TZ"] = variable
    git.commit("Late", when="2027-01-01T20:00:00+00:00")
    assert f"Sat 2027-01-02 {day} Owner" in bench("git.log", since="2027-01-02")


def test_git_says_how_many_files_it_leaves_out(bench, git):
    for name in ("a", "b", "src/c", ".one", "src/.two"):
        bench.put(name, name)
    git.commit("Five")
    for answer in (bench("git.log"), bench("git.diff", commit="HEAD")):
        assert "3 files changed, 3 insertions(+)\n[Not shown: 2 hidden or credential files.]" in answer
    note = "[Not shown: 1 hidden or credential file.]"
    bench.put("src/.two", "changed")
    assert (bench("git.diff"), bench("git.status")) == (note, f"## main\n{note}")
    git.commit("Only hidden")
    for path in (".", "src"):
        assert f"Only hidden\n{note}\n\n" in bench("git.log", path=path)
    assert "Not shown" not in bench("git.log", path="a")


def test_git_shows_no_key_and_no_other_state_directory(bench, git):
    names = ("key.pem", "deep/Prod.ENV", "öther/config.json", "öther/tasks.sqlite")
    for version in ("1", "2"):
        for name in names:
            bench.put(name, f"SECRET{version}")
        bench.put("deploy", f"-----BEGIN EC PRIVATE KEY-----\n{f'SECRET{version}' * 9}\n")
        bench.put("credentials/config.json", f"seen{version}")
        if version == "1":
            git.commit("First")
    answers = everything(bench)
    for answer in answers:
        assert "credentials/config.json" in answer and "Not shown: 4 hidden" in answer
        assert not [word for word in (*names, "SECRET") if word in answer]
    assert "+seen2" in answers[1] and "it holds a key" in answers[1]


@pytest.mark.parametrize("tool", ["git.status", "git.diff"])
def test_a_file_that_only_its_filter_could_compare_is_not_simply_called_changed(bench, tool):
    repo = Repo(bench.workdir)
    repo.git("config", "filter.coded.clean", "base64")
    repo.commit({".gitattributes": "*.bin filter=coded\n", "src/a.bin": "a\n", "src/b.txt": "b\n"})
    bench.workdir /= "src"
    for name in ("a.bin", "b.txt"):
        os.utime(bench.workdir / name, (1, 1))
    assert "may be unchanged: a.bin]" in bench(tool)
