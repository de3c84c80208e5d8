"""Keep a confined turn from leaving what git or a Python agent would later run with the owner's rights.

What exists is made read-only. No mount can forbid a name that does not exist yet, so what appears is set aside when the
turn ends. A record in the turn's scratch folder lets another process do that after a kill.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from ...common import disk, functions
from .. import reaping
from ..protocol import Setup
from ..worktrees import git_settings

_RECORD = "protection.json"


def python_code(setup: Setup, workdir: Path) -> Iterator[Path]:
    """The modules of the Python agents, where they are or would be found, and Tickwork's own installation."""
    yield from (Path(sys.prefix), Path(__file__).parents[2])
    yield from (Path(entry) for entry in sys.path if entry.endswith("-packages"))
    modules = functions.noted_modules(setup.state_dir)
    for module in {agent.python.partition(":")[0] for agent in setup.agents.values() if agent.python}:
        modules += ((module, Path(home)) for home in (workdir, functions.installed_in(module)) if home)
    for module, home in modules:
        yield from functions.files_of(module, home)
        if (file := functions.file_of(module, home)) and file.parent != home:
            yield home / module.partition(".")[0]  # Its whole package.


class Protection(Struct):
    """The protected paths of one turn that works in the owner's own directory."""

    workdir: str
    state_dir: str
    task_id: str
    run_id: str
    read_only: list[str] = []
    watched: dict[str, str | None] = {}
    """What cannot be made read-only: each symbolic link with its target, and each absent path with None."""
    warnings: list[str] = []

    @classmethod
    def read(cls, scratch: Path) -> Self | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            # Unlike msgspec, `json` carries file names that are not UTF-8.
            return msgspec.convert(json.loads((scratch / _RECORD).read_text()), cls)
        return None

    @contextmanager
    def around_turn(self, setup: Setup, scratch: Path) -> Iterator[None]:
        self._survey(setup)
        self._store(scratch)
        with reaping.on_exit(lambda: self.finish(scratch)):
            try:
                yield
            finally:
                self.finish(scratch)

    def finish(self, scratch: Path) -> None:
        """Set aside what has appeared. Call it once the turn's processes are dead."""
        top, known = Path(self.workdir), len(self.warnings)
        for path, link in self.watched.items():
            if os.path.lexists(path) and (link is None or _link(Path(path)) != link):
                # If the turn has made a link of a folder above it, the path itself may be outside.
                self._set_aside(next(filter(Path.is_symlink, _descent(top, Path(path))), Path(path)))
        for repository in list(git_settings.repositories(top, {self.state_dir, *self.read_only, *self.watched})):
            for part in git_settings.unsafe_parts(repository) if os.path.lexists(repository) else ():
                self._set_aside(part)
        if len(self.warnings) > known:
            self._store(scratch)

    def _survey(self, setup: Setup) -> None:
        top = Path(self.workdir)
        found = list(git_settings.repositories(top, {self.state_dir}))
        # Skip the repositories that a concurrent turn has made: it could swap one for a link just as it is mounted.
        others = _active(self.state_dir)
        found = [path for path in found if not any(other._is_new(path) for other in others)]
        paths = [*found, *python_code(setup, top)]
        for folder in {top, *(path.parent for path in found if path.name == ".git")}:
            paths += (*git_settings.obeyed_in(folder), *git_settings.empty_submodules(folder))
        existing = {top} & set(found)
        for path in paths:
            real = Path(os.path.realpath(path))
            if Path(self.state_dir) in _descent(top, real):
                continue  # The whole state directory is hidden.
            if any(other._must_lack(real) for other in others) and top in real.parents:
                self.watched[str(real)] = None
                continue
            links = (step for step in _descent(top, Path(os.path.normpath(path))) if step.is_symlink())
            self.watched |= {str(link): _link(link) for link in links}
            if top in real.parents and os.path.lexists(real):
                existing.add(real)
            elif top in real.parents:
                self.watched[str(real)] = None
        self.read_only = sorted(str(path) for path in existing if existing.isdisjoint(path.parents))
        self.watched = {path: link for path, link in self.watched.items() if existing.isdisjoint(Path(path).parents)}

    def _is_new(self, repository: Path) -> bool:
        known = {*self.read_only, *self.watched}
        return repository.is_relative_to(self.workdir) and known.isdisjoint(map(str, (repository, *repository.parents)))

    def _must_lack(self, path: Path) -> bool:
        return any(self.watched.get(str(step), "") is None for step in (path, *path.parents))

    def _set_aside(self, path: Path) -> None:
        try:
            self.warnings.append(git_settings.set_aside(path, Path(self.workdir)))
        except FileNotFoundError:
            pass  # Another turn has just done it.
        except OSError as error:
            self.warnings.append(f"Remove {path}, which could run commands and cannot be renamed: {error.strerror}.")

    def _store(self, scratch: Path) -> None:
        disk.replace(scratch / _RECORD, json.dumps(msgspec.to_builtins(self)))


def is_planted(state_dir: str, file: Path) -> bool:
    """Whether the file appeared during a confined turn whose clean-up has not run yet."""
    return any(each._must_lack(path) for each in _active(state_dir) for path in (file, file.resolve()))


def _active(state_dir: str) -> list[Protection]:
    return list(filter(None, map(Protection.read, disk.scratch_directory(state_dir).glob("*"))))


def _descent(top: Path, path: Path) -> list[Path]:
    """Each path from `top` down to `path`, without `top`. Empty if `path` is not under `top`."""
    return [step for step in (*reversed(path.parents), path) if top in step.parents]


def _link(path: Path) -> str | None:
    return os.path.realpath(path) if path.is_symlink() else None
