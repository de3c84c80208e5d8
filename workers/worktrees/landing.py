"""The git work of a landing: merge a branch with its base, move the base, and delete the branch.

Merges are made in the object store, so nothing of the owner's changes until `advance`.
"""

import fcntl
import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ...common.errors import Conflict
from ...common.text import one_line
from .repository import INERT, PLAIN_DIFF, Git, GitError, Repository, environment

_FILES_CHARS = 500
_MARKER = "^(<{7}|>{7}) [0-9a-f]{40}"
_JOURNAL = "tickwork-landing"
"""A file in the git directory, for as long as a fast-forward may be half done: the old tree, the commit, the folder."""
# Below 128, git has succeeded or refused, and the journal can go. A signal or a full disk gives 128 or more.
_DETACHED = '{ "$@"; test $? -ge 128 || rm -- "$0"; } &'


class Target(NamedTuple):
    """The local branch to land on, its current commit, and the commit that the change goes on top of."""

    name: str
    old: str | None
    onto: str | None


class Merge(NamedTuple):
    """A merged tree. The files in `conflicts` have conflict markers."""

    tree: str
    conflicts: list[str]


def target_of(repository: Repository, base: str) -> Target:
    """Find the branch to land on. For `origin/main` that is its tracking branch, fast-forwarded if it is behind."""
    git = repository.git
    if (local := repository.git.tip_of(base)) or git.maybe("symbolic-ref", "-q", "HEAD") == f"refs/heads/{base}":
        return Target(base, local, local)
    upstream = git.maybe("rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", base)
    listed = git("for-each-ref", "--format=%(refname:lstrip=2) %(upstream)", "refs/heads").splitlines()
    names = [name for name, _, tracked in (line.partition(" ") for line in listed) if upstream and tracked == upstream]
    names = [name for name in names if name == (upstream or "").split("/", 3)[-1]] or names
    if len(names) != 1:
        raise Conflict(
            f"The base {base} is not a local branch, and {'several track' if names else 'none tracks'} it. "
            "Name the branch to land on with `tickwork task edit --base`."
        )
    old, remote = repository.git.tip_of(names[0]), git.commit_of(base)
    return Target(names[0], old, remote if old and remote and repository.git.contains(remote, old) else old)


def require_level(repository: Repository, base: str, target: Target, tip: str) -> None:
    """Refuse a target that has diverged from `origin/main`: the remote's commits would land as the branch's change."""
    fork = repository.git.maybe("merge-base", repository.find(base) or tip, tip)
    if fork and target.onto and not repository.git.contains(target.onto, fork):
        raise Conflict(f"{target.name} and {base} have diverged. Bring {target.name} up to date first.")


def merge(repository: Repository, onto: str | None, tip: str) -> Merge:
    git, version = repository.git, repository.git_version
    if tuple(map(int, version.split(".")[:2])) < (2, 38):  # It has no `merge-tree --write-tree`.
        fix = "Upgrade git, or merge the branch with plain git."
        raise GitError(f"Landing a branch needs git 2.38 or later, and this is git {version}. {fix}", "worktree")
    if not onto:
        return Merge(git.tree_of(tip), [])
    options = ("--write-tree", "-z", "--name-only", "--no-messages", "--allow-unrelated-histories")
    tree, *conflicts = git("merge-tree", *options, tip, onto, ok=(0, 1)).rstrip("\0").split("\0")
    # A repair that failed, or overlooked a file, leaves markers in a branch that merges cleanly.
    touched = git.names("diff", *PLAIN_DIFF, "--name-only", "--no-renames", f"-G{_MARKER}", onto, tree, "--")
    marked = [path for path in touched if git.maybe("grep", "-qE", _MARKER, tree, "--", path) is not None]
    return Merge(tree, sorted({*conflicts, *marked}))


def listed(paths: list[str]) -> str:
    return one_line(", ".join(os.fsencode(path).decode(errors="replace") for path in paths), _FILES_CHARS, "…")


def _commit(repository: Repository, like: str, tree: str, parents: list[str], message: str) -> str:
    """Make a commit with the same author as the commit `like`."""
    name, email = repository.git("log", "-1", "--format=%an%n%ae", like, "--").split("\n")
    git = Git("--git-dir", repository.git_dir, "-c", f"user.name={name}", "-c", f"user.email={email}")
    return git(
        "commit-tree", "--no-gpg-sign", *(word for each in parents for word in ("-p", each)), tree, stdin=message
    )


def squash(repository: Repository, onto: str | None, tip: str, tree: str) -> str:
    """Squash the branch into one commit with all of its messages. Returns `onto` if that has the change already."""
    git = repository.git
    if onto and tree == git.tree_of(onto):
        return onto
    messages = git("log", "--reverse", "--no-merges", "--format=%B", f"{onto}..{tip}" if onto else tip, "--")
    return _commit(repository, tip, tree, [onto] if onto else [], messages.strip() + "\n")


def catch_up(repository: Repository, branch: str, base: str) -> list[str]:
    """Merge the base into the branch, for an agent that cannot run `git merge`. Returns the files that conflict."""
    tip, target = repository.git.tip_of(branch), target_of(repository, base)
    if not tip:
        raise Conflict(f"The branch {branch} is gone, so there is nothing to mend.")
    require_not_checked_out(repository, branch)
    merged = merge(repository, target.onto, tip)
    if target.onto and not repository.git.contains(tip, target.onto):
        commit = _commit(repository, tip, merged.tree, [tip, target.onto], f"Merge {target.name} into {branch}\n")
        repository.git("update-ref", "-m", "tickwork", f"refs/heads/{branch}", commit, tip)
    return merged.conflicts


def _checked_out_in(repository: Repository, branch: str) -> str:
    """The owner's working tree that has the branch checked out, or an empty string."""
    common = Path(repository.git("rev-parse", "--path-format=absolute", "--git-common-dir"))
    for file in (*common.glob("rebase-*/head-name"), *common.glob("worktrees/*/rebase-*/head-name")):
        if os.fsdecode(file.read_bytes()).strip() == f"refs/heads/{branch}":
            raise Conflict(f"{branch} is being rebased. Finish or abort that first.")
    return repository.git("for-each-ref", "--format=%(worktreepath)", f"refs/heads/{branch}") or (
        str(repository.top) if repository.current() == branch else ""
    )


def require_not_checked_out(repository: Repository, branch: str) -> None:
    if folder := _checked_out_in(repository, branch):
        raise Conflict(f"{branch} is checked out in {folder}. Switch to another branch there first.")


def require_clear_way(repository: Repository, target: Target, tree: str) -> None:
    """Refuse if uncommitted changes are in the way. Git's own check would bring back a file that the owner deleted."""
    if not (folder := _checked_out_in(repository, target.name)):
        return
    git = repository.git
    changed = set(git.names("diff", "--name-only", "--no-renames", git.tree_of(target.old), tree, "--"))
    options = ("--porcelain", "--no-renames", "--untracked-files=all", "--ignore-submodules")
    dirty = {entry[3:] for entry in Git("-C", folder).names("status", *options)}
    if paths := sorted(changed & dirty):
        raise Conflict(f"Uncommitted changes in {folder} are in the way: {listed(paths)}. Commit or stash them first.")


def advance(repository: Repository, target: Target, commit: str) -> None:
    """Move the base to the commit, with its files if it is checked out."""
    if repository.git.tip_of(target.name) != target.old:
        raise Conflict(f"{target.name} moved while the branch was being checked. Land it again.")
    require_clear_way(repository, target, commit)
    if not (folder := _checked_out_in(repository, target.name)):
        repository.git("update-ref", "-m", "tickwork: land", f"refs/heads/{target.name}", commit, target.old or "")
        return
    settings = [word for each in (*INERT, "core.fsync=committed", "maintenance.auto=false") for word in ("-c", each)]
    options = (
        "--quiet",
        "--ff-only",
        "--no-squash",
        "--no-autostash",
        "--no-overwrite-ignore",
        "--no-verify-signatures",
    )
    command, journal = ["git", "-C", folder, *settings, "merge", *options, commit], repository.git_dir / _JOURNAL
    with journal.open("wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Git inherits the lock, and holds it for as long as it runs.
        file.write(os.fsencode(f"{repository.git.tree_of(target.old)} {commit} {folder}"))
        os.fsync(file.fileno())
        # Git runs as an orphan in its own session, so that killing this worker does not stop it half-way.
        ended = subprocess.run(
            ["sh", "-c", _DETACHED, journal, *command],
            env=environment(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=[file.fileno()],
            start_new_session=True,
        )
    undo_partial_advance(repository)
    if not repository.git.contains(f"refs/heads/{target.name}", commit):
        raise GitError(f"git merge failed in {folder}: {ended.stderr.decode(errors='replace').strip()}", "worktree")


def undo_partial_advance(repository: Repository) -> None:
    """If git died during `advance`, restore the files that it had changed. Any that the owner has edited since stay."""
    journal = repository.git_dir / _JOURNAL
    with suppress(FileNotFoundError), journal.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Wait for a git that has outlived its worker.
        if record := journal.read_bytes():
            old, new, folder = os.fsdecode(record).split(" ", 2)
            git = Git("-C", folder)
            if Path(folder).is_dir() and git.tree_of(git.commit_of("HEAD")) == old:
                _restore(git, Path(folder), old, new)
        journal.unlink()


def _restore(git: Git, top: Path, old: str, new: str) -> None:
    """Remove each file that has only what git was writing to it, and then check out those that are missing."""
    git.maybe("read-tree", "-m", "-u", new, old)  # Git may have written the index too, and then all of the files.
    paths = git.names("diff", "--name-only", "--no-renames", old, new, "--")
    untouched = set(git.names("ls-files")) - set(git.names("diff-files", "--name-only", "--ignore-submodules"))
    for path in sorted(set(paths) - untouched):
        file = top / path
        if file.parent.resolve() != file.parent or not (file.is_symlink() or file.is_file()):
            continue
        found = str(file.readlink()) if file.is_symlink() else os.fsdecode(file.read_bytes())
        with suppress(GitError, OSError):  # The commit lacks the file, or its folder has other files.
            if git("cat-file", "--filters", f"{new}:{path}", whole=True).startswith(found):
                file.unlink()
                os.removedirs(file.parent)
    git.maybe("checkout-index", "--quiet", "-z", "--stdin", stdin="".join(f"{path}\0" for path in paths))


def delete(repository: Repository, branch: str, tip: str) -> None:
    """Delete the branch, but only if it is still at `tip`."""
    require_not_checked_out(repository, branch)
    repository.git("update-ref", "-d", f"refs/heads/{branch}", tip)


def fates(
    repository: Repository, base: str, branches: Mapping[str, str | None]
) -> dict[str, Literal["waiting", "landed", "discarded"]]:
    """Each branch's state according to git. `branches` gives its last known commit, for use if the branch is gone."""
    try:
        onto = target_of(repository, base).onto
    except Conflict:
        onto = None
    bases = dict.fromkeys(filter(None, (onto, repository.find(base))))
    tips = {name: repository.git.tip_of(name) for name in branches}
    known = {name: tips[name] or (last and repository.git.commit_of(last)) for name, last in branches.items()}
    landed: set[str] = set()
    for commit in bases:
        landed |= repository.landed(set(filter(None, known.values())), commit)
    return {name: "landed" if known[name] in landed else "waiting" if tips[name] else "discarded" for name in branches}
