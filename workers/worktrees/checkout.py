"""A slot's checkout, from its first attempt until its work is on a branch and its directory is gone.

Its folder records all that is needed to finish it, so after a crash any process that holds the folder's lock can.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from ...common import disk
from ...common.text import cut, one_line
from . import git_settings, history
from .filters import Filters
from .repository import GITLINK, PLAIN_DIFF, SLOT_TRAILER, Git, GitError, Repository, branch_name, on_files

_IDENTITY = {"user.name": "Tickwork", "user.email": "tickwork@localhost"}
SUBJECT_CHARS = 72
_BODY_CHARS = 4000
UNCHANGED = sha256().hexdigest()
"""The `fingerprint` of a checkout as it began."""


class _Tree:
    """The checked-out files of one repository. `owner` is the owner's git directory, and `top` has their files.

    `home` holds the git directory that the turn sees, and Tickwork's own index, which the turn cannot write.
    """

    def __init__(self, owner: Path, top: Path, files: Path, home: Path) -> None:
        self._owner = owner
        self._top = top
        self._files = files
        self._own = home / "git"
        self._index = home / "index"
        self._alternates = self._own / "objects/info/alternates"
        self.git = Git("--git-dir", owner)
        self.warnings: list[str] = []

    def check_out(self, commit: str | None, branch: str) -> dict[str, str]:
        """Check out the commit. Returns each submodule's path and commit."""
        if not self._own.exists():
            self._init(branch)
        if not commit:
            return {}
        git = on_files(self._owner, self._files, self._index)
        git("read-tree", "--reset", "-u", commit)
        shutil.copy2(self._index, self._own / "index")
        self._borrow_objects()
        Git("--git-dir", self._own)("update-ref", "HEAD", commit)
        entries = (entry.split("\t", 1) for entry in git.names("ls-files", "--stage") if entry.startswith(GITLINK))
        return {path: fields.split()[1] for fields, path in entries}

    def confine(self, caches: Path, base: str | None, tips: Sequence[str]) -> None:
        """Limit the turn's git directory to the history of these commits, and the branches and tags in that history."""
        tips = [base, *tips] if base else tips
        if tips:
            named = self._copy_refs(*(f"--merged={tip}" for tip in tips))
            # The same commit has more history once a shallow clone is deepened.
            shallow = self._own / "shallow"
            key = sha256(self._borrow_objects() + (shallow.read_bytes() if shallow.exists() else b"")).hexdigest()
            own = Git("--git-dir", self._own)
            history.copy(own, self._own / "objects/pack", caches / key[:32], tips[0], [*tips, *named])
        else:
            (self._own / "packed-refs").unlink(missing_ok=True)
        self._alternates.unlink(missing_ok=True)

    def changed(self, start: str | None) -> list[str]:
        with self._staging(start, start) as git:
            return [*_changes(git), *_untracked(git)]

    def disarm_repositories(self, start: str | None, skip: Collection[str]) -> None:
        """Set aside hooks and settings in new bare repositories, which git would commit and later obey."""
        with self._staging(start, start) as git:
            paths = [*_changes(git), *self._new_files(git, skip)]
        for folder in sorted({self._files / folder for path in paths for folder in Path(path).parents}):
            if git_settings.is_git_directory(folder) and folder.resolve() == folder:
                self.warnings += (
                    git_settings.set_aside(path, self._files) for path in git_settings.unsafe_parts(folder)
                )

    def commit(self, start: str | None, message: str, skip: Collection[str], links: Mapping[str, str]) -> str | None:
        """Commit the files, after any commits of the turn's own. `links` has the commits of submodules.

        Returns `start` if nothing has changed.
        """
        filters = Filters(self._owner, self._top, self._files, on_files(self._owner, self._files, self._index))
        head = self._head(start, filters)
        with self._staging(start, head) as git:
            self._unlink_repositories(git, start)
            changes = {path: status for path, status in _changes(git).items() if path not in skip}
            _update(git, ["--force-remove"], [path for path, status in changes.items() if status == "D"])
            kept = [path for path, status in changes.items() if status != "D"]
            paths = [*kept, *self._new_files(git, skip)]
            filtered = filters.of(path for path in paths if _is_plain_file(self._files / path))
            _update(git, ["--add", "--remove", "--replace"], [path for path in paths if path not in filtered])
            for path, name in filtered.items():
                self._add_filtered(git, filters, path, name, is_new=path not in changes)
            for path, commit in links.items():
                git("update-index", "--add", "--replace", "--cacheinfo", GITLINK, commit, path)
            tree = git("write-tree")
        if tree == self.git.tree_of(start):
            return start
        author = Git("--git-dir", self._owner, *(word for pair in self._identity() for word in ("-c", "=".join(pair))))
        return author("commit-tree", "--no-gpg-sign", *(("-p", head) if head else ()), tree, stdin=message)

    def keep_side_branches(self, branch: str, start: str | None) -> None:
        """An unconfined turn may have committed or stashed work that its HEAD lacks. Each such ref becomes a branch."""
        own = Git("--git-dir", self._own)
        known = set(self.git("for-each-ref", "--format=%(objectname)", "refs/heads").split())
        unmerged = ["--no-merged=HEAD"] if own.commit_of("HEAD") else []
        refs = own("for-each-ref", "--format=%(objectname) %(refname)", *unmerged, "refs/heads", "refs/stash").split()
        for commit, ref in zip(refs[::2], refs[1::2], strict=True):
            if commit in known or self.git.commit_of(commit):
                continue
            self._take(commit, start)
            name = ref.removeprefix("refs/").removeprefix("heads/")
            side = f"{branch}-{branch_name(name.removeprefix(branch), commit[:7]).partition('/')[2]}"
            self.git("update-ref", "-m", "tickwork", f"refs/heads/{side}", commit)
            self.warnings.append(
                f"The turn left other commits on {name}. They are on {side}, unchecked and unfiltered."
            )

    def ignored(self, start: str | None) -> list[str]:
        """The files that will not be on the branch."""
        own = Git("--git-dir", self._own)
        committed = own.names("ls-tree", "-r", "--name-only", "HEAD") if own.commit_of("HEAD") != start else []
        with self._staging(start, start) as git:
            return sorted(set(git.names("ls-files", "--others", "--ignored", "--exclude-standard")) - set(committed))

    def _unlink_repositories(self, git: Git, start: str | None) -> None:
        """If the turn has committed a repository of its own, git has only a link to it. Keep its files instead."""
        new = ("diff-index", "--cached", "--raw", "--no-renames", "--diff-filter=AT", "--ignore-submodules=none")
        fields = git.names(*new, self.git.tree_of(start))
        paths = [path for modes, path in zip(fields[::2], fields[1::2], strict=True) if modes.split()[1] == GITLINK]
        declared = paths and git.maybe("config", "-z", "--blob", ":.gitmodules", "--get-regexp", r"\.path$")
        modules = [path for path in paths if f"\n{path}\0" in (declared or "")]
        self.warnings += (f"The turn added the submodule {path}. The branch has only a link to it." for path in modules)
        _update(git, ["--force-remove"], [path for path in paths if path not in modules])

    def _add_filtered(self, git: Git, filters: Filters, path: str, name: str, *, is_new: bool) -> None:
        try:
            blob = filters.clean(path, name)
        except GitError as error:
            self.warnings.append(f"{path} is not on the branch, as your git filter {name} was not applied: {error}")
            return
        mode = "100755" if (self._files / path).stat().st_mode & 0o100 else "100644"
        git("update-index", "--add", "--replace", "--cacheinfo", mode, blob, path)
        if not is_new and filters.alters_checkout(name):
            self.warnings.append(f"The turn changed {path}, which it saw only as your git filter {name} stores it.")

    def _init(self, branch: str) -> None:
        self._own.parent.mkdir(parents=True, exist_ok=True)
        hashes, shallow, exclude = self.git(
            *("rev-parse", "--show-object-format", "--path-format=absolute"),
            *("--git-path", "shallow", "--git-path", "info/exclude"),
        ).split("\n")
        Git(GIT_DEFAULT_REF_FORMAT="files")(
            *("init", "--template=", f"--object-format={hashes}", f"--initial-branch={branch}"),
            *("--separate-git-dir", self._own, self._files),
        )
        self._copy_refs()
        (self._own / "info").mkdir()
        for source, name in ((shallow, "shallow"), (exclude, "info/exclude")):
            with suppress(FileNotFoundError):
                shutil.copyfile(source, self._own / name)
        for name, value in self._identity():
            Git()("config", "--file", self._own / "config", name, value)

    def _borrow_objects(self) -> bytes:
        """Let the turn's git directory read all of the owner's objects. Returns where they are."""
        objects = os.fsencode(self.git("rev-parse", "--path-format=absolute", "--git-path", "objects", whole=True))
        self._alternates.write_bytes(objects)
        return objects

    def _copy_refs(self, *only: str) -> list[str]:
        """Copy the owner's refs, and return their objects. Builds read tags, and agents compare with other branches."""
        kinds = ("refs/heads", "refs/remotes", "refs/tags")
        refs = self.git("for-each-ref", "--format=%(objectname) %(refname)", *only, *kinds, whole=True)
        (self._own / "packed-refs").write_bytes(os.fsencode(refs))
        return [line.split()[0] for line in refs.split("\n") if line]

    def _identity(self) -> list[tuple[str, str]]:
        return [(name, self.git.maybe("config", name) or fallback) for name, fallback in _IDENTITY.items()]

    def _head(self, start: str | None, filters: Filters) -> str | None:
        """The commit to build on. An unconfined turn's own commits are copied to the owner's repository."""
        own = Git("--git-dir", self._own)
        head = own.commit_of("HEAD")
        if not head or head == start:
            return start
        new = [head, f"^{start}"] if start else [head]
        if filters.of(own.names("log", "--format=", "--name-only", "--no-renames", "--diff-filter=d", "-m", *new)):
            self.warnings.append("The turn's own commits were made without your git filters, so they were squashed.")
            return start
        self._take(head, start)
        return head

    def _take(self, commit: str, start: str | None) -> None:
        """Copy the turn's commits since `start` to the owner's repository."""
        wanted = f"{commit}\n^{start}\n" if start else f"{commit}\n"
        pack = Git("--git-dir", self._own)("pack-objects", "--revs", "--local", "--stdout", stdin=wanted, whole=True)
        self.git("unpack-objects", stdin=pack)

    @contextmanager
    def _staging(self, start: str | None, head: str | None) -> Iterator[Git]:
        """Work on a copy of the index, so that a kill at any moment spoils nothing."""
        draft = self._index.with_name("draft")
        for leftover in (draft, draft.with_name("draft.lock")):
            leftover.unlink(missing_ok=True)
        if start:
            shutil.copy2(self._index, draft)
        git = on_files(self._owner, self._files, draft)
        if head and head != start:
            git("read-tree", "--reset", head)
        git("update-index", "-q", "--ignore-submodules", "--refresh")
        yield git

    def _new_files(self, git: Git, skip: Collection[str]) -> list[str]:
        """The untracked files. A repository that the turn has made loses its `.git`, or git would skip its files."""
        while True:
            paths = [path for path in _untracked(git) if path not in skip]
            if not (nested := [path for path in paths if path.endswith("/")]):
                return paths
            for path in nested:
                disk.remove(self._files / path / ".git")


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_own_file(path: Path) -> bool:
    """A plain file with no link on the way to it, so that reading it cannot leave the checkout."""
    return path.is_file() and path.resolve() == path


def commit_message(summary: str, trailers: Mapping[str, str]) -> str:
    """The summary's first line is the subject. If that has to be cut, the body has it whole."""
    first, _, rest = summary.partition("\n")
    line = first.strip("#*_ \t\r") or first
    body = cut(summary if len(line) > SUBJECT_CHARS else rest.strip("\n"), _BODY_CHARS)
    ending = "\n".join(f"{key}: {value}" for key, value in trailers.items())
    return "\n\n".join(filter(None, (one_line(line, SUBJECT_CHARS, "…"), body, ending))) + "\n"


def _changes(git: Git) -> dict[str, str]:
    """Each changed path and its status. `git status` would run in submodules, whose settings the turn controls."""
    fields = git.names("diff-files", "--name-status", "--no-renames", "--ignore-submodules=dirty")
    return dict(zip(fields[1::2], fields[::2], strict=True))


def _untracked(git: Git) -> list[str]:
    return git.names("ls-files", "--others", "--exclude-standard")


def _update(git: Git, options: list[str], paths: list[str]) -> None:
    if paths:
        git("update-index", *options, "-z", "--stdin", stdin="".join(f"{path}\0" for path in paths))


class Saved(NamedTuple):
    branch: str
    diffstat: str
    commit: str


class _Part(Struct):
    """The repository (at the path `.`) or a submodule. `tip` is the branch's commit when we last saw it."""

    path: str
    git_dir: str
    start: str | None
    branch: str
    tip: str | None = None
    by_products: dict[str, int] = {}
    """What `--setup` and `--check` changed, with each file's time stamp then."""
    top: str = "/"
    """Where the owner has the repository's files."""


class _Manifest(Struct):
    name: str
    inside: str
    base: str | None
    message: str
    parts: list[_Part] = []
    absent: list[str] = []
    """Submodules that the owner's checkout lacks."""
    confined: bool = False
    trailers: dict[str, str] = {}


class Checkout:
    """Hold the folder with `disk.held_folder` around every use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._file = self._folder / "checkout.json"
        self.ready = self._file.exists()
        """Whether a turn may have worked in it. Until then there is nothing to save."""
        self.warnings: list[str] = []
        """The warnings from the last save."""
        if self.ready:
            # Unlike msgspec, `json` carries file names that are not UTF-8.
            self._manifest = msgspec.convert(json.loads(self._file.read_text()), _Manifest)

    @property
    def top(self) -> Path:
        return self._folder / "files" / self._manifest.name

    @property
    def workdir(self) -> Path:
        return self.top / self._manifest.inside

    @property
    def scratch(self) -> Path:
        """The sandbox's home, which lasts as long as the checkout, since `--setup` fills caches there."""
        return self._folder / "scratch"

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def branch(self) -> str:
        return self._manifest.parts[0].branch

    def readable(self) -> list[Path]:
        """The paths that git must be able to read in a sandbox, after `confine`."""
        return [self.top, self._folder / "repositories"]

    def originals(self) -> list[Path]:
        """The owner's own files and git directory, which a sandbox must hide even in a folder that it shows."""
        root = self._manifest.parts[0]
        return [Path(root.top), Path(self._tree(root).git("rev-parse", "--path-format=absolute", "--git-common-dir"))]

    def confine(self, caches: Path, base: str | None, branches: Sequence[str]) -> None:
        """Show only the history of the checkout, of the commit `base` and of `branches`. Call it before each use."""
        for part in self._manifest.parts:
            tree, is_root = self._tree(part), part.path == "."
            tips = [part.start, base if is_root else None]
            tips += (tree.git.tip_of(branch) for branch in branches)
            tree.confine(caches, self._manifest.base if is_root else part.start, list(filter(None, tips)))
        self._manifest.confined = True
        if self.ready:
            self._store()

    def create(self, repository: Repository, base: str, branch: str, message: str) -> None:
        """Check out the base. This first removes what an attempt left if it was cut off before `begin`."""
        for leftover in self._folder.iterdir():
            disk.remove(leftover)
        commit = repository.commit(base)
        self._manifest = _Manifest(repository.top.name or "root", str(repository.inside), commit, message)
        self._check_out(repository, ".", commit, branch)

    def begin(self, repository: Repository, *, fresh: bool = False) -> None:
        """Hand the checkout to the turn. If the branch exists, it is checked out first, unless `fresh` is set."""
        root = self._manifest.parts[0]
        if not fresh and (tip := repository.git.tip_of(root.branch)):
            self._manifest.base = self._manifest.base and repository.git.maybe("merge-base", self._manifest.base, tip)
            self._check_out(repository, ".", tip, root.branch)
        for part in () if fresh else self._manifest.parts:
            if self._tree(part).git.tip_of(part.branch) == part.start:
                part.tip = part.start
        self._store()
        self.ready = True

    def sign(self, trailers: Mapping[str, str]) -> None:
        """Set the trailers of the commits that `save` makes."""
        self._manifest.trailers = {key: " ".join(value.split()) for key, value in trailers.items()}
        self._store()

    def changed(self) -> set[tuple[str, str]]:
        """The changed files, each as its repository's path and its own path in that."""
        return {
            (part.path, path)
            for part in self._present()
            for path in set(self._tree(part).changed(part.start)) - self._disowned(part)
        }

    def ignored(self) -> list[Path]:
        return [
            self.top / part.path / path for part in self._present() for path in self._tree(part).ignored(part.start)
        ]

    def before_and_after(self, part_path: str, path: str) -> tuple[str | None, str | None]:
        """The text of a changed file, or None where there was or is no such file."""
        part, file = next(each for each in self._manifest.parts if each.path == part_path), self.top / part_path / path
        before = part.start and self._tree(part).git.maybe("cat-file", "blob", f"{part.start}:{path}")
        return before, os.fsdecode(file.read_bytes()) if _is_own_file(file) else None

    def fingerprint(self) -> str:
        """A hash of the changed files. Two states have the same hash if they would make the same commit."""
        digest = sha256()
        for part, path in sorted(self.changed()):
            top = self.top / part / path
            for file in sorted(top.rglob("*")) if path.endswith("/") else [top]:
                digest.update(os.fsencode(f"{file}\0{file.readlink() if file.is_symlink() else ''}\0"))
                if _is_own_file(file):
                    with file.open("rb") as opened:
                        digest.update(file_digest(opened, sha256).digest() + bytes([file.stat().st_mode & 0o100]))
        return digest.hexdigest()

    def disown(self, changes: Iterable[tuple[str, str]]) -> None:
        """Keep these changes off the branch, unless the files change again."""
        parts = {part.path: part for part in self._manifest.parts}
        for part, path in changes:
            parts[part].by_products[path] = _stamp(self.top / part / path)
        if self.ready:
            self._store()

    def unsaved(self) -> list[str]:
        """The absent submodules that the turn wrote in. Git has no place for such files."""
        return [path for path in self._manifest.absent if self._is_real(path) and any((self.top / path).iterdir())]

    def save(self, summary: str = "") -> Saved | None:
        """Put the work so far on the branch, in place of an earlier save. None if there is no change."""
        if not self.ready:
            return None
        message = commit_message(summary.strip() or self._manifest.message, self._manifest.trailers)
        try:
            return self._save(message)
        except GitError:
            disk.open_up(self.top)
            return self._save(message)

    def remove(self) -> None:
        # Remove the manifest first, or a half-removed checkout would be saved as the deletion of its files.
        self._file.unlink(missing_ok=True)
        disk.sync(self._folder)
        self.ready = False
        disk.remove(self._folder)

    def _save(self, message: str) -> Saved | None:
        self.warnings = [
            f"Files in the submodule {path} are not on the branch, as your checkout lacks that submodule."
            for path in self.unsaved()
        ]
        commits: dict[str, str] = {}
        for part in reversed(self._present()):
            links = {
                str(Path(path).relative_to(part.path)): commits.pop(path)
                for path in list(commits)
                if Path(path).is_relative_to(part.path)
            }
            tree = self._tree(part)
            if self._manifest.confined:
                tree.disarm_repositories(part.start, self._disowned(part))
            commit = tree.commit(part.start, message, self._disowned(part), links)
            tree.keep_side_branches(part.branch, part.start)
            self.warnings += tree.warnings
            if commit and commit != part.start:
                commits[part.path] = commit
            self._publish(part, commit)
        root = self._manifest.parts[0]
        if not root.tip:
            return None
        git = self._tree(root).git
        stat = git("diff", *PLAIN_DIFF, "--shortstat", git.tree_of(self._manifest.base), root.tip, "--")
        return Saved(root.branch, stat.strip(), root.tip)

    def _publish(self, part: _Part, commit: str | None) -> None:
        """Move the branch. If the owner has moved it or has it checked out, leave it and take another name."""
        git = self._tree(part).git
        if commit == part.start and part.tip in (None, part.start):
            return
        # An earlier attempt's change was undone.
        undone = commit == part.start and (part.path != "." or commit == self._manifest.base)
        mark = self._manifest.trailers.get(SLOT_TRAILER, "")
        for branch in (part.branch, *(f"{part.branch}-{number}" for number in range(2, 1000))):
            ref = f"refs/heads/{branch}"
            tip = git.commit_of(ref)
            # A save that was killed before it could note the tip has left the same tree.
            same = tip and git.tree_of(tip) == git.tree_of(commit) and mark in git("cat-file", "commit", tip)
            ours = tip == part.tip and f"branch {ref}" not in git("worktree", "list", "--porcelain").split("\n")
            if ours or not tip or same:
                break
        if ours and undone:
            git("update-ref", "-d", ref, tip or "")
        elif commit and not undone and (ours or not tip or part.path != "."):
            git("update-ref", "-m", "tickwork", ref, commit, tip or "")
            tip = commit
        part.branch, part.tip = branch, None if undone else tip
        self._store()

    def _check_out(self, repository: Repository, path: str, commit: str | None, branch: str) -> None:
        parts = self._manifest.parts
        part = next((part for part in parts if part.path == path), None)
        if not part:
            parts.append(part := _Part(path, str(repository.git_dir), commit, branch, top=str(repository.top)))
        part.start = commit
        for name, linked in self._tree(part).check_out(commit, branch).items():
            if module := _submodule(repository.top / name, linked):
                self._check_out(module, str(Path(path, name)), linked, branch)
            else:
                self._manifest.absent.append(str(Path(path, name)))
        if path == ".":
            self.workdir.mkdir(parents=True, exist_ok=True)

    def _disowned(self, part: _Part) -> set[str]:
        return {path for path, stamp in part.by_products.items() if _stamp(self.top / part.path / path) == stamp}

    def _present(self) -> list[_Part]:
        return [part for part in self._manifest.parts if self._is_real(part.path)]

    def _is_real(self, path: str) -> bool:
        """A turn may have put a link to anywhere in the place of a submodule."""
        return (self.top / path).is_dir() and (self.top / path).resolve() == self.top / path

    def _tree(self, part: _Part) -> _Tree:
        home = self._folder / "repositories" / str(self._manifest.parts.index(part))
        return _Tree(Path(part.git_dir), Path(part.top), self.top / part.path, home)

    def _store(self) -> None:
        disk.replace(self._file, json.dumps(msgspec.to_builtins(self._manifest)))


def _submodule(path: Path, commit: str) -> Repository | None:
    """The owner's copy of a submodule, if it has that commit. Nothing is fetched."""
    module = Repository(path) if (path / ".git").exists() else None
    return module if module and module.git.commit_of(commit) else None


def _stamp(path: Path) -> int:
    with suppress(OSError):
        return path.lstat().st_mtime_ns
    return 0
