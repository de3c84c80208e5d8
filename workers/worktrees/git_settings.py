"""Find the files by which git could be made to run a command, and set aside those that a confined turn has made."""

import os
import re
import stat
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from .repository import GITLINK, Git

# Git waits without end on a named pipe that stands where it expects a file.
_ASK_S = 10
_OBJECTS = ("objects", "commondir")
_INCLUDES = re.compile(r"include(if\..+)?\.path")
_COMMANDS = re.compile(r"core\.fsmonitor|(filter|diff|merge|hook)\..+\.(clean|smudge|process|textconv|command|driver)")
# What `git init` and `git clone` write, and a name to commit under.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks)"
    r"|extensions\.(objectformat|refstorage)|user\.(name|email)"
    r"|remote\..+\.(url|fetch|tagopt)|branch\..+\.(remote|merge)"
)


def is_git_directory(folder: Path) -> bool:
    """Git takes such a folder for a repository whatever its name, when it is run there."""
    return os.path.lexists(folder / "HEAD") and any(os.path.lexists(folder / name) for name in _OBJECTS)


def is_repository_part(top: Path, inside: Path) -> bool:
    """Whether a file is in a git directory under `top`, or could make its folder one."""
    return inside.name.upper() == "HEAD" or any(
        is_git_directory(top / step.parent)
        or (step.name.lower() in _OBJECTS and os.path.lexists(top / step.parent / "HEAD"))
        for step in (inside, *inside.parents)
    )


def repositories(top: Path, skip: Container[str]) -> Iterator[Path]:
    """Each `.git` and each other git directory under `top`, outermost first. Links are not followed."""
    folders = [] if str(top) in skip else [str(top)]
    for folder in folders:
        for entry in _entries(folder):
            name = entry.name.lower()
            if name == "head" and Path(folder).name != ".git" and is_git_directory(Path(folder)):
                yield Path(folder)
            elif name == ".git" and entry.path not in skip:
                yield Path(entry.path)
            if entry.is_dir(follow_symlinks=False) and entry.path not in skip:
                folders.append(entry.path)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError):
        if not os.access(folder, os.R_OK | os.X_OK):
            _allow(Path(folder), stat.S_IRUSR | stat.S_IXUSR)  # Otherwise chmod could hide a repository.
        return list(os.scandir(folder))
    return []


def obeyed_in(folder: Path) -> Iterator[Path]:
    """The configuration, hooks and scripts that git uses when it is run in `folder`. Some may not exist."""
    git = Git("-C", folder, timeout_s=_ASK_S)
    top = Path(git.maybe("rev-parse", "--show-toplevel") or folder)
    hooks = []
    if common := git.maybe("rev-parse", "--git-common-dir"):
        yield folder / common
        hooks.append(folder / common / "hooks")
    yield Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/config")
    fields = (git.maybe("config", "-z", "--list", "--show-origin") or "").split("\0")[:-1]
    for origin, setting in zip(fields[::2], fields[1::2], strict=True):
        key, _, value = setting.partition("\n")
        if origin.startswith("file:"):
            yield (file := top / origin.removeprefix("file:"))
            named = os.path.expanduser(value)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
            if _INCLUDES.fullmatch(key):
                yield file.parent / named
            elif key == "core.hookspath":
                hooks.append(top / named)
            elif _COMMANDS.fullmatch(key):
                yield from filter(os.path.isfile, (top / word.strip("'\"") for word in named.split()))
    for each in hooks:
        yield each
        yield from filter(os.path.islink, each.glob("*"))


def empty_submodules(folder: Path) -> list[Path]:
    """The empty submodule folders. `git status` would obey the settings of a repository that appears in one."""
    listed = Git("-C", folder, timeout_s=_ASK_S).maybe("ls-files", "-z", "--stage") or ""
    paths = (folder / entry.split("\t", 1)[1] for entry in listed.split("\0") if entry.startswith(GITLINK))
    return [path for path in paths if path.is_dir() and not any(path.iterdir())]


def unsafe_parts(repository: Path) -> list[Path]:
    """The parts of a new repository that could run a command. A plain clone, which may be the owner's, has none."""
    with suppress(OSError, ValueError):
        if repository.is_dir() and not repository.is_symlink():
            return _unsafe_in(repository)
        if _is_registered(repository):
            return []
    return [repository]


def _unsafe_in(repository: Path) -> list[Path]:
    found = [repository / name for name in ("commondir", "config.worktree", "rebase-merge")]
    if not _is_harmless(config := repository / "config"):
        found.append(config)
    hooks = repository / "hooks"
    if hooks.is_symlink() or any(not entry.name.endswith(".sample") for entry in _entries(str(hooks))):
        found.append(hooks)
    return list(filter(os.path.lexists, found))


def _is_harmless(config: Path) -> bool:
    if config.is_symlink() or not config.is_file():
        return False
    keys = Git(timeout_s=_ASK_S).maybe("config", "-z", "--list", "--name-only", "--file", config)
    return keys is not None and all(map(_HARMLESS.fullmatch, keys.split("\0")[:-1]))


def _is_registered(pointer: Path) -> bool:
    """Whether a `.git` file belongs to a worktree or a submodule whose git directory points back at it."""
    git = Git("--git-dir", pointer, timeout_s=_ASK_S)
    if not (git_dir := git.maybe("rev-parse", "--absolute-git-dir")):
        return False
    if (note := Path(git_dir, "gitdir")).is_file():
        return os.path.realpath(Path(git_dir, os.fsdecode(note.read_bytes()).strip())) == str(pointer)
    files = git.maybe("config", "core.worktree")
    return files is not None and os.path.realpath(Path(git_dir, files)) == str(pointer.parent)


def set_aside(path: Path, top: Path) -> str:
    """Rename the path, which loses nothing if the owner made it during the turn. Returns a warning for the owner."""
    names = (path.with_name(f"{path.name}.disabled{number or ''}") for number in count())
    _allow(path.parent, stat.S_IWUSR)
    aside = path.rename(next(name for name in names if not os.path.lexists(name)))
    return (
        f"{path.relative_to(top)} appeared during the turn and could run commands outside its confinement, "
        f"so it was renamed to {aside.name}."
    )


def _allow(folder: Path, rights: int) -> None:
    if (mode := folder.stat().st_mode) & rights != rights:
        folder.chmod(mode | rights)
