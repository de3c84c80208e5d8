"""Notice that an installer has replaced or removed Tickwork's files, or a dependency's, under this process.

After that, a late import or a new child process would mix two versions, or find none. Installers rewrite the
`.dist-info` directory of each package, so this module watches those. It does not see edits to a source checkout.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .errors import Waiting

_OURS = "tickwork"
_REQUIREMENT = r"(?m)^Requires-Dist: *([\w.-]+)[^;\n]*(;?)"


class Changed(Waiting):
    def __init__(self) -> None:
        super().__init__(
            "Tickwork or one of its dependencies was upgraded or removed while this program ran. Unfinished tasks are "
            "still queued. Once the installation is done, start the program again, or run `tickwork serve`."
        )


class Package(NamedTuple):
    """A `.dist-info` directory. The inode and mtime make a reinstalled package compare unequal."""

    metadata: str
    inode: int
    modified: int


class Installation:
    """The packages in `directories`, compared with how they were when this object was made."""

    def __init__(self, directories: list[str]) -> None:
        self._directories = directories
        self._original = self.packages()
        self._watched = {package.metadata.rpartition("/")[0] for package in self._original.values()}
        self._stamps = self._stamp()
        self._changed = False

    def changed(self, *, thorough: bool = False) -> bool:
        """Whether a needed package has changed. Once true, it stays true. It costs one `stat` for each directory.

        Pass `thorough` after a failure: that also detects a removal which has only just begun.
        """
        if not self._changed and ((stamps := self._stamp()) != self._stamps or thorough):
            self._stamps, now = stamps, self.packages()
            # Ignore added packages, which cannot conflict with loaded ones.
            had = self._original
            self._changed = any(now.get(name) != had[name] for name, _ in _needed(now) if name in had)
            self._changed |= thorough and _missing_module(now) is not None
        return self._changed

    def missing(self) -> str | None:
        """The package or module that a new process would fail to find, if any."""
        now = self.packages()
        for name, required in _needed(now):
            package = now.get(name)
            if package is None:
                if required:
                    return f"the package {name}"
            # pip and uv write INSTALLER once the package's own files are in place.
            elif package != self._original.get(name) and not Path(package.metadata, "INSTALLER").exists():
                return f"a part of the package {name}"
        return _missing_module(now)

    def packages(self) -> dict[str, Package]:
        found: dict[str, Package] = {}
        for directory in self._directories:
            with suppress(OSError), os.scandir(directory) as entries:
                for entry in entries:
                    if entry.name.endswith((".dist-info", ".egg-info")):
                        status, name = entry.stat(), entry.name.rpartition(".")[0].partition("-")[0]
                        found.setdefault(_normal(name), Package(entry.path, status.st_ino, status.st_mtime_ns))
        return found

    def _stamp(self) -> dict[str, int]:
        stamps = {}
        for directory in self._watched:
            with suppress(OSError):
                stamps[directory] = os.stat(directory).st_mtime_ns  # noqa: PTH116 (every tick asks)
        return stamps


def _needed(packages: dict[str, Package]) -> Iterator[tuple[str, bool]]:
    """Tickwork and its transitive dependencies, each with whether it is required. Those of an extra are not."""
    found = [(_OURS, True)]
    for name, required in found:
        yield name, required
        for dependency, condition in re.findall(_REQUIREMENT, _read(packages.get(name), "METADATA")):
            if (entry := (_normal(dependency), required and not condition)) not in found:
                found.append(entry)


def _missing_module(packages: dict[str, Package]) -> str | None:
    if ours := packages.get(_OURS):
        for line in _read(ours, "RECORD").splitlines():
            path = Path(ours.metadata).parent / line.partition(",")[0]
            if path.suffix == ".py" and not path.exists():
                return str(path)
    return None


def _read(package: Package | None, name: str) -> str:
    try:
        return Path(package.metadata, name).read_text("utf-8", "replace") if package else ""
    except OSError:
        return ""


def _normal(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


# Relative entries are skipped, since they would point elsewhere after a `chdir`.
installed = Installation([entry for entry in sys.path if entry.startswith("/")])
