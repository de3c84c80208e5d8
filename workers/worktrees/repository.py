"""The owner's repository: run git safely in it, and find where slots start and the branches that they have left."""

import os
import re
import subprocess
import threading
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from ...common import disk
from ...common.errors import BadInput, NotFound

INERT = ("core.fsmonitor=", "core.hooksPath=/dev/null", "log.showSignature=false", "safe.bareRepository=explicit")
"""Settings that stop git from running programs. Filters have no such switch, so each is blanked by name."""
PROGRAM_SETTINGS = r"^(filter\.|hook\..*\.event$)"
EMPTY = "TICKWORK_EMPTY"
GITLINK = "160000"
PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "-O/dev/null")

_INHERITED = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM")
_SETTINGS = (
    *INERT,
    # The checkout is removed after a save, so the commit must be on the disk.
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

    def __call__(self, *arguments: str | Path, stdin: str = "", whole: bool = False, ok: Collection[int] = (0,)) -> str:
        """The output, less its last line break unless it is wanted `whole`. Exit codes not in `ok` raise."""
        command = ["git", "--no-pager", "--literal-pathspecs", *self._options, *arguments]
        try:
            ended = subprocess.run(
                command, cwd="/", env=self._env, input=os.fsencode(stdin), capture_output=True, timeout=self._timeout_s
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} was stopped after {self._timeout_s} s.", "worktree") from None
        except FileNotFoundError:
            raise GitError("A worktree needs git. Install it: sudo apt install git", "worktree") from None
        if ended.returncode not in ok:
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

    def tip_of(self, branch: str) -> str | None:
        return self.commit_of(f"refs/heads/{branch}")

    def contains(self, commit: str, ancestor: str) -> bool:
        return self.maybe("merge-base", "--is-ancestor", ancestor, commit) is not None

    def tree_of(self, commit: str | None) -> str:
        """With no commit, the empty tree."""
        return self("rev-parse", f"{commit}^{{tree}}") if commit else self("hash-object", "-t", "tree", "--stdin")


def on_files(git_dir: Path, files: Path, index: Path) -> Git:
    """Git on the owner's repository, with another work tree and index. It ignores any `.git` in that work tree."""
    named = (
        Git("--git-dir", git_dir).maybe("config", "-z", "--name-only", "--get-regexp", PROGRAM_SETTINGS) or ""
    ).split("\0")
    blanked = (f"--config-env={name}={EMPTY}" for name in named if name)
    return Git("-C", files, "--git-dir", git_dir, "--work-tree", files, *blanked, GIT_INDEX_FILE=str(index))


_PATCH = (*PLAIN_DIFF, "--binary", "--no-renames", "--src-prefix=a/", "--dst-prefix=b/", "--submodule=short")
_ID_CHARS = 8
_FILES_SEARCHED = 100
_SLUG_CHARS = 40
_FETCH_S = 120
_NOT_FOR_FETCHING = re.compile("PATH|LC_ALL|GIT_(?!SSH|SSL|ASKPASS|PROXY).*")
_judging = threading.Lock()

TASK_TRAILER = "Tickwork-Task"
"""The id of the task that made a commit. An item gives that of its --each task."""
SLOT_TRAILER = "Tickwork-Slot"
"""The id of the task or item, an `@`, and its slot."""


def branch_name(*words: str) -> str:
    slugs = ("-".join(re.findall(r"[^\W_]+", word.lower()))[:_SLUG_CHARS].strip("-") for word in words)
    return "tickwork/" + ("-".join(filter(None, slugs)).encode()[:200].decode(errors="ignore") or "task")


def _old_name(task_id: str, slot: int | None = None) -> str:
    """The part of a branch's name that identifies its task or slot, in branches from 0.2.0, which have no trailers."""
    if slot is None:
        return f"-{task_id[-_ID_CHARS:]}"
    fraction = f".{slot % 1000:03}" if slot % 1000 else ""
    return f"-{datetime.fromtimestamp(slot // 1000, UTC):%Y%m%d-%H%M%S}{fraction}{_old_name(task_id)}"


class Repository:
    """The repository at a working directory. `inside` is that directory, relative to `top`."""

    def __init__(self, workdir: Path) -> None:
        found = Git("-C", workdir)
        self.git_version = found("version").split()[2]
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
        return self.git.tip_of(name) or self.git.commit_of(name)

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
        if not (tip := self.git.tip_of(branch)):
            raise NotFound(f"The branch {branch} is no longer in {self.top}.")
        return self.git("diff", *PLAIN_DIFF, *options, self._fork(self.commit(base), tip), tip, "--")

    def require_prefix(self) -> None:
        """Git cannot have both a branch `tickwork` and branches under it."""
        if self.git.commit_of("refs/heads/tickwork"):
            raise BadInput(
                f"{self.top} has a branch named tickwork, so git can make none under tickwork/. "
                "Rename it: git branch -m tickwork tickwork-work",
                "worktree",
            )

    def free_name(self, name: str, used: Collection[str] = ()) -> str:
        """The name, with a number after it if it is `used`, or if there is such a branch here or on a remote."""
        refs = self.git("for-each-ref", "--format=%(refname)", "refs/heads/tickwork", "refs/remotes/*/tickwork/*")
        taken = {*used, *re.findall(r"/(tickwork/[^/\n]+)", refs.replace("refs/remotes/tickwork/", "/"))}
        return next(each for n in count(1) if (each := f"{name}-{n}" if n > 1 else name) not in taken)

    def fetch(self, base: str) -> None:
        """Bring a base such as `origin/main` up to date. Any other is left alone. Raises GitError."""
        if self.git.tip_of(base):
            return
        ref = self.git.maybe("rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", base) or ""
        for remote in self.git("remote").split() if ref.startswith("refs/remotes/") else ():
            if (branch := ref.removeprefix(f"refs/remotes/{remote}/")) != ref:
                with disk.held_folder(self.git_dir):  # Of two fetches at once, one would fail to lock the ref.
                    options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
                    self._online()("fetch", *options, "--", remote, f"+refs/heads/{branch}:{ref}")

    def download(self, commit: str) -> None:
        """Have a partial clone fetch the files of the commit that it lacks. Comparing them does so in one request."""
        if self.git.maybe("config", "--get-regexp", r"^(remote\..*\.promisor|extensions\.partialclone)$"):
            self._online(timeout_s=10 * _FETCH_S)("diff", *PLAIN_DIFF, "--shortstat", self.git.tree_of(None), commit)

    def _online(self, timeout_s: float = _FETCH_S) -> Git:
        """Git with network access, and the owner's keys and proxies."""
        variables = {name: value for name, value in os.environ.items() if not _NOT_FOR_FETCHING.fullmatch(name)}
        variables |= {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "GIT_NO_LAZY_FETCH": "0"}
        return Git("-C", self.top, timeout_s=timeout_s, **variables)

    def branches_of(self, task_id: str, base: str, slot: int | None = None, item_id: str | None = None) -> list[str]:
        """The branches with a commit of the task that the base lacks; or those of one slot, or of one item in it."""
        commit = self.commit(base)
        trailers = f"--format=%H %(trailers:key={TASK_TRAILER},key={SLOT_TRAILER},valueonly,separator=%x20)"
        log = self.git("log", trailers, "--branches=tickwork/*", *([f"^{commit}"] if commit else []), "--")
        wanted = f" {task_id} " + (f"{item_id or '[^ ]+'}@{slot}$" if slot is not None else "")
        commits = [f"--contains={line.split()[0]}" for line in log.split("\n") if re.search(wanted, line)]
        listing = ("for-each-ref", "--format=%(refname:lstrip=2)", *([f"--no-merged={commit}"] if commit else []))
        old = f"refs/heads/tickwork/*{_old_name(task_id, slot)}*{item_id[-_ID_CHARS:] if item_id else ''}"
        found = self.git(*listing, *commits, "refs/heads/tickwork").split() if commits else []
        return sorted({*found, *self.git(*listing, old).split()})

    def unreviewed(self, task_id: str, base: str, *, at_least: int = 0, but_slot: int | None = None) -> list[str]:
        """The task's branches whose changes are not in the base.

        To save time, it gives none if there are fewer than `at_least` unmerged ones.
        """
        branches = self.branches_of(task_id, base)
        if but_slot is not None and len(branches) >= at_least:
            branches = sorted(set(branches).difference(self.branches_of(task_id, base, but_slot)))
        if len(branches) < at_least:
            return []
        if not branches or not (commit := self.commit(base)):
            return branches
        listed = self.git("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads/tickwork").split()
        tips = dict(zip(listed[::2], listed[1::2], strict=True))
        landed = self.landed({tips[branch] for branch in branches if branch in tips}, commit)
        return [branch for branch in branches if branch in tips and tips[branch] not in landed]

    def landed(self, tips: set[str], commit: str) -> set[str]:
        """The `tips` whose changes are in the base `commit`."""
        with _judging:
            landed = _verdicts(self.git_dir, commit)
            if new := tips - landed.keys():
                with TemporaryDirectory() as folder:
                    options = ("--git-dir", self.git_dir, "-c", "apply.whitespace=nowarn")
                    (staged := Git(*options, GIT_INDEX_FILE=f"{folder}/index"))("read-tree", commit)
                    landed.update((tip, self._has_landed(tip, commit, staged)) for tip in new)
        return {tip for tip in tips if landed[tip]}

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


@lru_cache(maxsize=32)
def _verdicts(_git_dir: Path, _base: str) -> dict[str, bool]:
    """A cache of whether each commit has landed in the base. Every item of a slot asks, and finding out is slow."""
    return {}
