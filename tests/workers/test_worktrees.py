import os
import subprocess

import pytest

from support.repositories import Repo, write
from tickwork.common import disk
from tickwork.common.errors import BadInput, NotFound
from tickwork.workers.worktrees.checkout import Checkout
from tickwork.workers.worktrees.repository import SLOT_TRAILER, TASK_TRAILER, Repository, branch_name

TASK = "t-0123456789abcdef"
BRANCH = branch_name("Fix it!", "2026-07-01")


@pytest.fixture(autouse=True)
def _no_identity(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "project", {"a.txt": "a\n", "src/b.txt": "b\n", ".gitignore": "*.log\n"})


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "slot"


def begun(folder, workdir, branch=BRANCH, base="main", task=TASK):
    folder.mkdir(exist_ok=True)
    checkout, repository = Checkout(folder), Repository(workdir)
    checkout.create(repository, base, branch, "Fix it")
    checkout.begin(repository)
    checkout.sign({TASK_TRAILER: task, SLOT_TRAILER: f"{task}@1"})
    return checkout


def sh(checkout, script):
    return subprocess.run(["sh", "-ec", script], cwd=checkout.workdir, check=True, stdout=-1, text=True).stdout


def test_work_ends_on_a_branch_and_nothing_of_the_owners_changes(repo, folder):
    write(repo.path, {"a.txt": "the owner's edit\n", "staged.txt": "staged\n"})
    repo.git("add", "staged.txt")
    before = repo.snapshot()
    checkout = begun(folder, repo.path)
    assert sh(checkout, "cat a.txt; git status --short --branch") == f"a\n## {BRANCH}\n"
    sh(checkout, "echo new > 'n *.txt'; echo more >> a.txt; rm src/b.txt; echo x > ignored.log")
    saved = checkout.save("It is fixed.")
    checkout.remove()
    assert saved[:2] == ("tickwork/fix-it-2026-07-01", "3 files changed, 2 insertions(+), 1 deletion(-)")
    assert repo.files(BRANCH) == [".gitignore", "a.txt", "n *.txt"]
    assert repo.git("log", "--format=%an: %s", f"main..{BRANCH}") == "Tickwork: It is fixed."
    assert repo.snapshot() == before
    assert not folder.exists()


def test_no_change_leaves_no_branch_even_after_an_earlier_save(repo, folder):
    checkout = begun(folder, repo.path)
    assert checkout.save() is None
    sh(checkout, "echo 1 > new")
    assert checkout.save()
    sh(checkout, "rm new")
    assert checkout.save() is None
    assert repo.branches() == []


def test_a_checkout_is_finished_from_its_folder_alone_with_one_commit(repo, folder):
    checkout = begun(folder, repo.path)
    sh(checkout, "echo 1 > one")
    checkout.save()
    sh(checkout, "echo 2 > two")
    assert Checkout(folder).save().diffstat.startswith("2 files")
    assert repo.git("rev-list", "--count", f"main..{BRANCH}") == "1"


def test_a_save_that_was_killed_before_its_note_makes_no_second_branch(repo, folder):
    checkout = begun(folder, repo.path)
    sh(checkout, "echo 1 > one")
    note = (folder / "checkout.json").read_bytes()
    checkout.save("A reply.")
    (folder / "checkout.json").write_bytes(note)
    assert Checkout(folder).save().branch == BRANCH
    assert repo.branches() == [BRANCH]


def test_a_new_checkout_of_an_existing_branch_goes_on_from_it(repo, folder):
    first = begun(folder, repo.path)
    sh(first, "echo 1 > one")
    first.save()
    first.remove()
    repo.commit({"later.txt": "later\n"})
    second = begun(folder, repo.path)
    assert second.save()[:2] == (BRANCH, "1 file changed, 1 insertion(+)")
    sh(second, "cat one > two")
    assert second.save()[:2] == (BRANCH, "2 files changed, 2 insertions(+)")
    sh(second, "rm two")
    assert second.save()[:2] == (BRANCH, "1 file changed, 1 insertion(+)")


def test_a_branch_that_the_owner_has_checked_out_is_not_moved(repo, folder):
    checkout = begun(folder, repo.path)
    sh(checkout, "echo 1 > one")
    checkout.save()
    repo.git("switch", BRANCH)
    sh(checkout, "echo 2 > two")
    assert checkout.save().branch == f"{BRANCH}-2"
    assert repo.git("status", "--short") == ""
    assert "two" in repo.files(f"{BRANCH}-2")


def test_the_turns_own_commits_are_kept(repo, folder):
    repo.git("config", "user.name", "Owner")
    checkout = begun(folder, repo.path)
    sh(checkout, "echo 1 > kept.log; git add -f kept.log; git commit -qm Mine; echo 2 > left")
    checkout.save()
    checkout.remove()
    assert repo.git("log", "--format=%an %s", f"main..{BRANCH}") == "Owner Fix it\nOwner Mine"
    assert {"kept.log", "left"} <= set(repo.files(BRANCH))
    repo.git("fsck", "--strict")


def test_what_setup_made_stays_out_unless_the_turn_changes_it(repo, folder):
    checkout = begun(folder, repo.path)
    sh(checkout, "mkdir deps; echo 1 > deps/x; echo 1 > lock; echo 1 >> a.txt")
    checkout.disown(checkout.changed())
    assert checkout.save() is None
    sh(checkout, "echo 2 > lock; touch -d tomorrow lock")
    assert checkout.save().diffstat == "1 file changed, 1 insertion(+)"


def test_an_empty_repository_gets_a_first_commit_on_the_branch(tmp_path, folder):
    repo = Repo(tmp_path / "empty")
    checkout = begun(folder, repo.path, base=Repository(repo.path).current())
    assert checkout.save() is None
    sh(checkout, "echo 1 > one")
    assert checkout.save()[:2] == (BRANCH, "1 file changed, 1 insertion(+)")
    assert "+1" in Repository(repo.path).diff("main", BRANCH)
    assert Repository(repo.path).unreviewed(TASK, "main") == [BRANCH]


@pytest.mark.parametrize("inside", ["src", "untracked"])
def test_a_subfolder_is_the_working_directory(repo, folder, inside):
    (repo.path / inside).mkdir(exist_ok=True)
    checkout = begun(folder, repo.path / inside)
    sh(checkout, "echo 1 > one")
    checkout.save()
    assert f"{inside}/one" in repo.files(BRANCH)


def test_a_shallow_clone_and_a_linked_worktree_can_be_checked_out(repo, tmp_path, folder):
    repo.commit({"c.txt": "c\n"})
    repo.git("clone", "--depth=1", repo.path.as_uri(), tmp_path / "shallow")
    repo.git("worktree", "add", tmp_path / "linked")
    for name, commits in (("shallow", "1\n"), ("linked", "2\n")):
        checkout = begun(folder, tmp_path / name)
        assert sh(checkout, "git rev-list --count HEAD; echo 1 > one") == commits
        assert checkout.save()
        checkout.remove()


def test_work_in_a_submodule_is_kept_on_a_branch_of_the_submodule(repo, tmp_path, folder):
    library = Repo(tmp_path / "library", {"lib.txt": "lib\n"})
    for name in ("vendor/lib", "absent"):
        repo.git("submodule", "add", library.path, name)
    repo.commit({})
    repo.git("submodule", "deinit", "absent")
    before = repo.snapshot()
    checkout = begun(folder, repo.path)
    assert checkout.save() is None
    sh(checkout, "echo more >> vendor/lib/lib.txt; echo 1 > absent/file")
    assert checkout.save().diffstat.startswith("1 file changed")
    assert checkout.unsaved() == ["absent"]
    checkout.remove()
    linked = repo.git("rev-parse", f"{BRANCH}:vendor/lib")
    assert repo.git("-C", "vendor/lib", "rev-parse", BRANCH) == linked
    assert repo.git("-C", "vendor/lib", "show", f"{linked}:lib.txt") == "lib\nmore"
    assert repo.snapshot() == before


def test_odd_changes_are_all_kept(repo, folder):
    checkout = begun(folder, repo.path)
    sh(checkout, "git init -q new; echo 1 > new/file; rm -r src a.txt; ln -s /etc src; mkdir a.txt; echo 1 > a.txt/x")
    (checkout.top / os.fsdecode(b"caf\xe9")).write_text("1\n")
    checkout.save()
    assert repo.files(BRANCH) == [".gitignore", "a.txt/x", '"caf\\351"', "new/file", "src"]


def test_no_program_that_the_turn_names_is_run(repo, tmp_path, folder):
    library = Repo(tmp_path / "library", {"lib.txt": "lib\n"})
    repo.git("submodule", "add", library.path, "lib")
    repo.commit({})
    checkout = begun(folder, repo.path)
    ran, program = tmp_path / "ran", tmp_path / "program"
    program.write_text(f"#!/bin/sh\necho $0 $* >> {ran}\n")
    program.chmod(0o755)
    settings = "core.fsmonitor filter.x.clean filter.x.smudge diff.x.textconv diff.x.command diff.external gpg.program"
    sh(
        checkout,
        f"""git commit -q --allow-empty -m Mine; git init -q nested
        for at in . lib nested {repo.path}; do
            hooks=$(git -C $at rev-parse --absolute-git-dir)/hooks; mkdir -p $hooks
            for h in pre-commit post-commit reference-transaction post-index-change; do cp {program} $hooks/$h; done
            for name in {settings}; do git -C $at config $name {program}; done
            git -C $at config commit.gpgSign true
            echo '* filter=x diff=x' > $at/.gitattributes
        done
        echo b > a.txt; echo LIB > lib/lib.txt""",
    )
    assert checkout.save()
    assert "+b" in Repository(repo.path).diff("main", BRANCH)
    assert Repository(repo.path).unreviewed(TASK, "main") == [BRANCH]
    assert not ran.exists(), ran.read_text()


def test_a_branch_is_reviewed_once_it_is_deleted_or_its_changes_are_in_the_base(repo, folder):
    names = {}
    for number, way in enumerate(("merged", "squashed", "edited", "rebased", "deleted", "waiting")):
        names[way] = branch_name("fix", str(number))
        checkout = begun(folder, repo.path, names[way])
        sh(checkout, f"echo 1 > {way}; git add .; git commit -qm One; echo 2 >> {way}")
        checkout.save()
        checkout.remove()
    sh(checkout := begun(folder, repo.path, "tickwork/other", task="t-another"), "touch other")
    checkout.save()
    assert len(Repository(repo.path).unreviewed(TASK, "main")) == 6
    repo.git("merge", names["merged"])
    for way in ("squashed", "edited"):
        repo.git("merge", "--squash", names[way])
        repo.commit({})
    repo.git("cherry-pick", f"{names['rebased']}~1", names["rebased"])
    repo.commit({"edited": "rewritten\n", "rebased": "rewritten\n"})
    repo.git("branch", "-D", names["deleted"])
    assert Repository(repo.path).unreviewed(TASK, "main") == [names["waiting"]]
    with pytest.raises(NotFound, match="no longer"):
        Repository(repo.path).diff("main", names["deleted"])


def test_no_repository_and_an_unknown_base_are_refused_with_the_fix(repo, tmp_path):
    with pytest.raises(BadInput, match="git init"):
        Repository(tmp_path)
    for base in ("mian", "--all"):
        with pytest.raises(BadInput, match="--base, such as main"):
            Repository(repo.path).commit(base)


def test_a_folder_in_use_cannot_be_held_by_another(folder):
    with disk.held_folder(folder), disk.held_folder(folder, create=False) as second:
        assert not second
    with disk.held_folder(folder, create=False) as later:
        assert later


ALL_OBJECTS = "git cat-file --batch-all-objects --batch | tr -cd '[:print:]\\n'"


def confined(folder, repo, *parents, base="main", branch=BRANCH):
    checkout = begun(folder, repo.path, branch, base)
    checkout.confine(folder.parent / "histories", Repository(repo.path).find(base), parents)
    return checkout


def test_a_confined_turn_sees_only_the_history_of_its_base_and_its_parents(repo, folder):
    repo.git("tag", "--message=One", "v1")
    repo.commit({"a.txt": "second\n"})
    for branch in ("private", "parent"):
        repo.git("switch", "--create", branch, "main")
        repo.commit({"b.txt": f"on {branch}\n"})
        repo.git("tag", "--message", f"of {branch}", f"{branch}-tag")
    repo.git("switch", "main")
    write(repo.path, {".env": "private stash\n"})
    repo.git("stash", "--include-untracked")
    write(repo.path, {".env": "private staging\n"})
    repo.git("add", ".env")
    repo.git("gc")
    checkout = confined(folder, repo, "parent", "gone")
    assert "private" not in sh(checkout, f"{ALL_OBJECTS}; git for-each-ref")
    assert sh(checkout, "git fsck; git show main~:a.txt parent:b.txt; git describe --abbrev=0") == "a\non parent\nv1\n"
    assert not any(path.is_relative_to(repo.path) for path in checkout.readable())
    sh(checkout, "echo 1 > one")
    assert checkout.save().diffstat == "1 file changed, 1 insertion(+)"


def test_a_cached_history_serves_later_commits_and_no_other_branch(repo, tmp_path):
    repo.commit({"large": os.urandom(20_000).hex()})
    repo.git("branch", "public")
    repo.commit({"b.txt": "private\n"})
    confined(tmp_path / "first", repo)
    (cached,) = tmp_path.glob("histories/*/*/*.pack")
    repo.commit({"c.txt": "later\n"})
    assert sh(confined(tmp_path / "second", repo), "git fsck; git show HEAD:c.txt") == "later\n"
    assert cached.stat().st_nlink == 3
    assert "private" not in sh(confined(tmp_path / "third", repo, base="public"), f"git fsck; {ALL_OBJECTS}")
    for number in range(4):
        repo.git("switch", "--orphan", f"root{number}")
        repo.commit({"root": str(number)})
        confined(tmp_path / f"root{number}", repo, base=f"root{number}")
    assert len(list(tmp_path.glob("histories/*/*"))) == 3
    assert sh(Checkout(tmp_path / "second"), "git fsck; git rev-list --count HEAD") == "4\n"


def test_a_confined_turn_sees_no_stash_of_a_submodule(repo, tmp_path, folder):
    repo.git("submodule", "add", Repo(tmp_path / "library", {"lib.txt": "lib\n"}).path, "lib")
    repo.commit({})
    write(repo.path, {"lib/lib.txt": "private\n"})
    repo.git("-C", "lib", "stash")
    seen = sh(confined(folder, repo), f"cd lib; git fsck; {ALL_OBJECTS}")
    assert "lib\n" in seen
    assert "private" not in seen


@pytest.mark.parametrize(("how", "commits"), [("--depth=1", 1), ("--shared", 2), ("--filter=blob:none", 2)])
def test_each_kind_of_clone_can_be_confined(repo, tmp_path, folder, how, commits):
    repo.commit({"a.txt": "second\n"})
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.git("clone", how, repo.path if how == "--shared" else repo.path.as_uri(), tmp_path / "clone")
    checkout = confined(folder, Repo(tmp_path / "clone"))
    assert sh(checkout, "git rev-list --count HEAD; git show HEAD:a.txt") == f"{commits}\nsecond\n"


def test_a_repository_with_no_commit_shows_nothing_of_what_is_staged(tmp_path, folder):
    repo = Repo(tmp_path / "empty")
    write(repo.path, {".env": "private\n"})
    repo.git("add", ".env")
    assert sh(confined(folder, repo), ALL_OBJECTS) == ""


def test_a_git_directory_of_another_name_reaches_the_branch_without_its_settings(repo, folder):
    checkout = confined(folder, repo)
    sh(checkout, "git init -q --bare --template= docs; git config --file docs/config core.fsmonitor 'touch ran'")
    checkout.save()
    assert [name for name in repo.files(BRANCH) if "config" in name] == ["docs/config.disabled"]
    assert "docs/config" in checkout.warnings[0]


@pytest.fixture
def crypt(repo):
    """Files under private/ are stored in base64, by a script of the repository."""
    repo.git("config", "filter.crypt.clean", "sh encrypt.sh")
    repo.git("config", "filter.crypt.smudge", "base64 -d")
    repo.git("config", "filter.crypt.required", "true")
    repo.git("branch", "old")
    repo.commit({"encrypt.sh": "base64", ".gitattributes": "private/** filter=crypt\n", "private/old": "old\n"})
    return repo


@pytest.mark.parametrize(
    "also",
    [
        "true",
        "rm .gitattributes",
        "echo '* -filter' > private/.gitattributes",
        "echo cat > encrypt.sh",
        "git add .; git commit -qm Mine",
    ],
)
def test_a_new_file_goes_through_the_owners_filter_whatever_else_the_turn_does(crypt, folder, also):
    checkout = begun(folder, crypt.path)
    sh(checkout, f"echo plaintext > private/new; {also}")
    checkout.save()
    assert crypt.git("show", f"{BRANCH}:private/new") == "cGxhaW50ZXh0Cg=="
    assert "plaintext" not in subprocess.getoutput(f"cd {crypt.path}; {ALL_OBJECTS}")
    assert bool(checkout.warnings) == ("commit" in also)


def test_a_filter_applies_while_the_owner_is_on_a_branch_that_does_not_name_it(crypt, folder):
    crypt.git("config", "filter.crypt.clean", "base64")
    crypt.git("switch", "old")
    checkout = begun(folder, crypt.path)
    sh(checkout, "echo plaintext > private/new")
    checkout.save()
    assert crypt.git("show", f"{BRANCH}:private/new") == "cGxhaW50ZXh0Cg=="


def test_a_required_filter_applies_before_its_attributes_are_committed(crypt, folder):
    checkout = begun(folder, crypt.path, base="old")
    sh(checkout, "mkdir private; echo plaintext > private/new")
    checkout.save()
    assert crypt.git("show", f"{BRANCH}:private/new") == "cGxhaW50ZXh0Cg=="


def test_a_moved_file_is_encrypted_once_and_a_changed_one_has_a_warning(crypt, folder):
    checkout = begun(folder, crypt.path)
    sh(checkout, "cp private/old private/copy; mv a.txt private/a; echo new > private/old; ln -s old private/link")
    checkout.save()
    crypt.git("switch", BRANCH)
    assert [(crypt.path / "private" / name).read_text() for name in ("copy", "a", "link")] == ["old\n", "a\n", "new\n"]
    (warning,) = checkout.warnings
    assert "private/old" in warning


@pytest.mark.parametrize("fault", [("filter.crypt.clean", "false"), ("--unset", "filter.crypt.clean")])
@pytest.mark.parametrize("name", ["new", "old"])
def test_a_file_whose_filter_fails_is_left_out_with_a_warning(crypt, folder, fault, name):
    crypt.git("config", *fault)
    checkout = begun(folder, crypt.path)
    sh(checkout, f"echo plaintext > private/{name}; echo 1 > one")
    checkout.save()
    assert crypt.git("diff", "--name-only", "main", BRANCH) == "one"
    assert f"private/{name} is not on the branch" in checkout.warnings[0]
