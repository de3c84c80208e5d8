"""The part of the disk that file tools may touch. Everything here blocks, so call it in a thread."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ...common.disk import checkouts_directory, sessions_directory
from ..turn import protection
from ..worktrees import git_settings
from . import credentials
from .tool import Refused, ToolContext

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PATH_CHARS = 4096


class Workspace:
    """`scratch` says that the root is a session's own directory or a slot's checkout, in the state directory."""

    def __init__(self, context: ToolContext) -> None:
        self._setup = context.setup
        self.root = Path(os.path.realpath(context.workdir))
        state = Path(os.path.realpath(context.setup.state_dir))
        self.checkouts = Path(os.path.realpath(checkouts_directory(state)))
        self.scratch = not {Path(os.path.realpath(sessions_directory(state))), self.checkouts}.isdisjoint(
            self.root.parents
        )
        if self.scratch:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        elif not self.root.is_dir():
            raise Refused(f"The working directory {context.workdir} does not exist. The task's owner must set another.")
        self._home = Path(os.path.realpath(context.environment().get("HOME") or Path.home()))
        # /proc holds the environment of each process.
        self._private = [Path("/proc")] if self.scratch else [Path("/proc"), state]
        self._key_folders = [Path(os.path.realpath(self._home / name)) for name in credentials.HOME_FOLDERS]
        self.closed = _prefixes(self._private + self._key_folders)

    def is_closed(self, real: Path) -> bool:
        """Whether to hide this entry of a folder that tools may list."""
        return (
            real.name.startswith(".")
            or _is_under(real, self.closed)
            or credentials.is_state_directory(str(real))
            or credentials.is_key_file(str(real))
        )

    def _holds_credentials(self) -> bool:
        """Whether the root is a folder such as ~/.config, or the hidden one in which a program keeps its sign-in."""
        if self.scratch:
            return False
        if any(name in credentials.FOLDERS_ANYWHERE for name in self.root.parts):
            return True
        if self._home not in self.root.parents or not self.root.relative_to(self._home).parts[0].startswith("."):
            return False
        if any(folder.is_relative_to(self.root) and folder.exists() for folder in self._key_folders):
            return True
        return not (self.root / ".git").exists() and credentials.holds_sign_in(str(self.root))

    def locate(self, path: str) -> Path:
        """Resolve `path` relative to the root. Raises `Refused` if tools must not open it."""
        if "\0" in path or len(path) > _PATH_CHARS:
            raise Refused(f"That is not a path: it has a NUL or over {_PATH_CHARS} characters.")
        real = Path(os.path.realpath(self.root / path))
        # After a loop of links, realpath leaves the rest unresolved. Only a path that it no longer changes is real.
        if not real.is_relative_to(self.root) or os.path.realpath(real) != str(real):
            raise Refused(f"{path} is outside the working directory. Use a path under {self.root}.")
        inside = real.relative_to(self.root)
        written = Path(os.path.relpath(self.root / path, self.root))
        names = inside.parts if ".." in written.parts else inside.parts + written.parts
        if any(name.startswith(".") for name in names):
            raise Refused(f"{path} is hidden, and tools do not open hidden files. Go on without it.")
        # A session's own directory lies in the state directory.
        folders = [each for each in (real, *real.parents) if not self.scratch or each.is_relative_to(self.root)]
        if _is_under(real, _prefixes(self._private)) or any(map(credentials.is_state_directory, map(str, folders))):
            raise Refused(f"{path} is in a state directory of Tickwork or in /proc, which tools do not open.")
        if _is_under(self.root, self.closed) or self._holds_credentials():
            raise Refused(
                f"The working directory {self.root} holds credentials, so tools do not open it. "
                "The task's owner must set another."
            )
        if _is_under(real, self.closed) or any(credentials.is_key_file(str(self.root / at)) for at in (inside, path)):
            raise Refused(f"{path} is a place for keys or credentials, which tools do not open. Go on without it.")
        return inside

    def check_writable(self, inside: Path) -> None:
        """Refuse what git or a Python agent would run with the owner's rights."""
        real = self.root / inside
        if git_settings.is_repository_part(self.root, inside):
            raise Refused(f"{inside} is or would be part of a git directory, which tools do not change.")
        if self.scratch:
            return
        protected = list(protection.python_code(self._setup, self.root))
        for folder in (self.root / each for each in inside.parents):
            if folder == self.root or os.path.lexists(folder / ".git"):
                protected += git_settings.obeyed_in(folder)
        resolved = (Path(os.path.realpath(path)) for path in protected)
        if _is_under(real, _prefixes([path for path in resolved if self.root in path.parents])):
            raise Refused(f"{inside} is run or obeyed by git or a Python agent, so tools do not change it.")

    @contextmanager
    def folder(self, inside: Path, *, create: bool = False) -> Iterator[int]:
        """Open a folder one component at a time, so that a link made since `locate` checked it is not followed."""
        descriptor = os.open(self.root, _FOLDER)
        try:
            for name in inside.parts:
                if create and not os.access(name, os.F_OK, dir_fd=descriptor):
                    os.mkdir(name, dir_fd=descriptor)
                parent, descriptor = descriptor, os.open(name, _FOLDER, dir_fd=descriptor)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def parent_of(
    context: ToolContext, path: str, *, write: bool = False, create: bool = False
) -> Iterator[tuple[int, Path]]:
    """The open folder of a file that tools may touch, and the file's path relative to the root."""
    space = Workspace(context)
    inside = space.locate(path)
    if write:
        space.check_writable(inside)
    with space.folder(inside.parent, create=create) as folder:
        yield folder, inside


def _prefixes(folders: list[Path]) -> list[str]:
    """Case is folded because some file systems ignore it."""
    return [f"{folder}/".casefold() for folder in folders]


def _is_under(real: Path, prefixes: list[str]) -> bool:
    return f"{real}/".casefold().startswith(tuple(prefixes))


def left_out(count: int) -> str:
    """A closing note for an answer that omits files, so that the model does not take the answer for complete."""
    return f"\n[Not shown: {count} hidden or credential file{'s' * (count > 1)}.]" if count > 0 else ""


def open_file(folder: int, inside: Path, mode: str) -> BinaryIO:
    """Open a plain file of `folder`, without waiting on a FIFO or a device."""

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, 0o666, dir_fd=folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise Refused(f"{inside} is not a plain file. For a folder, use files_list.")
        return descriptor

    return open(inside.name or ".", mode, opener=opener)  # type: ignore[return-value]
