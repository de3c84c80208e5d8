"""The owner's repository: run git safely in it, and find where slots start and the branches that they have left."""

import os
import re
import subprocess
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from ...common.errors import BadInput, NotFound

INERT = ("core.fsmonitor=", "core.hooksPath=/dev/null", "log.showSignature=false", "safe.bareRepository=explicit")
"""Settings that turn off what would run. Filters have no such switch, so each is blanked by name."""
PROGRAM_SETTINGS = r"^(filter\.|hook\..*\.event$)"
EMPTY = "TICKWORK_EMPTY"
GITLINK = "160000"
PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "-O/dev/null")

_INHERITED = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM")
_SETTINGS = (
    *INERT,
    # The checkout is removed next, so the commit must be on the disk.
    "core.fsync=committed",
    "core.fsyncMethod=batch",
    "core.ignoreStat=false",
    "core.quotePath=false",
    "core.safecrlf=false",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
)


class GitError(BadInput):
    pass


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Git gets no network, no terminal, and no PATH entry that depends on the directory."""
    return {name: environ[name] for name in _INHERITED if name in environ} | {
        "PATH": os.pathsep.join(filter(os.path.isabs, os.get_exec_path(environ))),
        "GIT_ALLOW_PROTOCOL": "",
        "GIT_NO_LAZY_FETCH": "1",
        "GIT_OPTIONAL_LOCKS": "0",
        "GIT_TERMINAL_PROMPT": "0",
        "LC_ALL": "C",
        EMPTY: "",
    }


class Git:
    """Git with fixed leading options. Text goes in and out as file names do, so any bytes survive."""

    def __init__(self, *options: str | Path, timeout_s: float | None = None, **variables: str) -> None:
        self._timeout_s = timeout_s
        self._options = [*(word for setting in _SETTINGS for word in ("-c", setting)), *map(str, options)]
        self._env = environment(os.environ) | variables

    def __call__(self, *arguments: str | Path, stdin: str = "", whole: bool = False) -> str:
        """The output, less its last line break unless it is wanted `whole`."""
        command = ["git", "--no-pager", "--literal-pathspecs", *self._options, *arguments]
        try:
            ended = subprocess.run(
                command, cwd="/", env=self._env, input=os.fsencode(stdin), capture_output=True, timeout=self._timeout_s
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} was stopped after {self._timeout_s} s.", "worktree") from None
        except FileNotFoundError:
            raise GitError("A worktree needs git. Install it: sudo apt install git", "worktree") from None
        if ended.returncode:
            raise GitError(f"git {arguments[0]} failed: {ended.stderr.decode(errors='replace').strip()}", "worktree")
        return os.fsdecode(ended.stdout).removesuffix("" if whole else "\n")

    def maybe(self, *arguments: str | Path, stdin: str = "") -> str | None:
        """None if git fails."""
        try:
            return self(*arguments, stdin=stdin)
        except GitError:
            return None

    def names(self, command: str, *arguments: str) -> list[str]:
        return self(command, "-z", *arguments).split("\0")[:-1]

    def commit_of(self, name: str) -> str | None:
        return self.maybe("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")

    def tree_of(self, commit: str | None) -> str:
        """With no commit, the empty tree."""
        return self("rev-parse", f"{commit}^{{tree}}") if commit else self("hash-object", "-t", "tree", "--stdin")


def on_files(git_dir: Path, files: Path, index: Path) -> Git:
    """The owner's repository, with other files and another index. It reads no `.git` among those files."""
    named = (
        Git("--git-dir", git_dir).maybe("config", "-z", "--name-only", "--get-regexp", PROGRAM_SETTINGS) or ""
    ).split("\0")
    blanked = (f"--config-env={name}={EMPTY}" for name in named if name)
    return Git("-C", files, "--git-dir", git_dir, "--work-tree", files, *blanked, GIT_INDEX_FILE=str(index))


_PATCH = (*PLAIN_DIFF, "--binary", "--no-renames", "--src-prefix=a/", "--dst-prefix=b/", "--submodule=short")
_ID_CHARS = 8
_FILES_SEARCHED = 100


def branch_name(task_id: str, name: str | None, slot: int, item_id: str | None = None) -> str:
    """It has part of the task's id, by which the task's branches are found even after it is renamed."""
    slug = "-".join(re.findall("[a-z0-9]+", (name or "").lower()))[:40].strip("-") or "task"
    return f"tickwork/{slug}{slot_mark(task_id, slot)}" + (f"-{item_id[-_ID_CHARS:]}" if item_id else "")


def slot_mark(task_id: str, slot: int) -> str:
    """What the names of all the branches of one slot have in them."""
    moment = datetime.fromtimestamp(slot // 1000, UTC)
    fraction = f".{slot % 1000:03}" if slot % 1000 else ""  # of a slot that was run by hand
    return f"-{moment:%Y%m%d-%H%M%S}{fraction}-{task_id[-_ID_CHARS:]}"


class Repository:
    """The repository at a working directory. `inside` is that directory, relative to `top`."""

    def __init__(self, workdir: Path) -> None:
        found = Git("-C", workdir)
        found("version")
        try:
            self.top = Path(found("rev-parse", "--show-toplevel"))
        except GitError as error:
            raise BadInput(
                f"--worktree needs a git repository at {workdir}, and {error}\n"
                "Run `git init` there, or choose a repository with --workdir.",
                "worktree",
            ) from None
        self.inside = workdir.resolve().relative_to(self.top)
        self.git_dir = Path(found("rev-parse", "--absolute-git-dir"))
        self.git = Git("--git-dir", self.git_dir)

    def current(self) -> str:
        """The current branch, or the commit where there is none."""
        branch = self.git.maybe("symbolic-ref", "--quiet", "HEAD")
        return branch.removeprefix("refs/heads/") if branch else self.git("rev-parse", "HEAD")

    def find(self, name: str) -> str | None:
        """A branch comes before a tag of the same name."""
        return self.git.commit_of(f"refs/heads/{name}") or self.git.commit_of(name)

    def commit(self, base: str) -> str | None:
        """None for a repository with no commit yet."""
        found = self.find(base)
        if not found and base != self.current():
            raise BadInput(
                f"The base {base!r} is not a branch, tag or commit of {self.top}. "
                f"Choose one with --base, such as {self.current()}.",
                "base",
            )
        return found

    def diff(self, base: str, branch: str, *options: str) -> str:
        """What the branch changes."""
        if not (tip := self.git.commit_of(f"refs/heads/{branch}")):
            raise NotFound(f"The branch {branch} is no longer in {self.top}.")
        return self.git("diff", *PLAIN_DIFF, *options, self._fork(self.commit(base), tip), tip, "--")

    def unreviewed(self, task_id: str, base: str, *, at_least: int = 0, but: str | None = None) -> list[str]:
        """The task's branches whose changes are not in the base, except those that have `but` in their names.

        To save time, it gives none if there are fewer than `at_least` unmerged ones.
        """
        commit = self.commit(base)
        unmerged = [f"--no-merged={commit}"] if commit else []
        pattern = f"refs/heads/tickwork/*-{task_id[-_ID_CHARS:]}*"
        branches = self.git("for-each-ref", "--format=%(refname:lstrip=2)", *unmerged, pattern).split()
        branches = [branch for branch in branches if not but or but not in branch]
        if len(branches) < at_least:
            return []
        if not commit or not branches:
            return branches
        with TemporaryDirectory() as folder:
            staged = Git("--git-dir", self.git_dir, "-c", "apply.whitespace=nowarn", GIT_INDEX_FILE=f"{folder}/index")
            staged("read-tree", commit)
            return [branch for branch in branches if not self._has_landed(f"refs/heads/{branch}", commit, staged)]

    def _fork(self, base: str | None, tip: str) -> str:
        return (base and self.git.maybe("merge-base", base, tip)) or self.git.tree_of(None)

    def _has_landed(self, tip: str, base: str, staged: Git) -> bool:
        """Whether the base has the changes now, or had them by a squash or a rebase and has moved on since."""
        git, fork = self.git, self._fork(base, tip)
        files = git.names("diff", "--name-only", "--no-renames", fork, tip, "--")
        patch = git("diff", *_PATCH, fork, tip, "--") + "\n"
        if not files or staged.maybe("apply", "--cached", "--reverse", "--check", stdin=patch) is not None:
            return True

        def ids(*command: str) -> set[str]:
            patches = git(command[0], *_PATCH, "--unified=0", *command[1:]) + "\n"
            return {line.split()[0] for line in git("patch-id", "--stable", stdin=patches).splitlines()}

        log = ("log", "--format=commit %H", "--no-follow", "--full-diff", "--max-count=500")
        landed = ids(*log, f"{tip}..{base}", "--", *files[:_FILES_SEARCHED])
        return any(
            ours and ours <= landed for ours in (ids("diff", fork, tip, "--"), ids(*log, f"{base}..{tip}", "--"))
        )
