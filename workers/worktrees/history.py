"""Copy only some commits' history from a repository, leaving out its stashes, staged files and other branches.

Most of it is packed once and kept in a cache, from which each checkout gets hard links.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from ...common import disk
from .repository import Git

_KEPT = 3
"""How many histories are cached for one repository. Only bases that are not each other's ancestors need several."""
_GROWTH = 0.25
"""A cached history is rebuilt once a checkout has to pack more than this fraction of its size on top of it."""


def copy(git: Git, packs: Path, cache: Path, base: str, tips: Iterable[str]) -> None:
    """Pack all that is reachable from `base` and `tips` into `packs`. `cache` has a folder for each cached commit."""
    with disk.held_folder(cache):
        disk.remove(draft := cache / "draft")
        entries = sorted(cache.iterdir(), key=os.path.getmtime, reverse=True)
        entry = next((each for each in entries if git.contains(base, each.name)), None)
        if not entry:
            for old in entries[_KEPT - 1 :]:
                _discard(old)
            draft.mkdir()
            _pack(git, draft, [base])
            entry = draft.rename(cache / base)
        for used in (entry, cache):
            used.touch()
        for file in entry.iterdir():
            (packs / file.name).unlink(missing_ok=True)
            (packs / file.name).hardlink_to(file)
        added = _pack(git, packs, [base, *tips, f"^{entry.name}"])
        if entry.name != base and added > _GROWTH * sum(file.stat().st_size for file in entry.glob("*.pack")):
            _discard(entry)


def _pack(git: Git, folder: Path, revisions: list[str]) -> int:
    """Returns the bytes written. A partial clone lacks some objects, and they are not fetched."""
    options = ("--revs", "--non-empty", "--missing=allow-any", "--window=0", "--delta-base-offset")
    names = git("pack-objects", *options, folder / "pack", stdin="".join(f"{each}\n" for each in revisions)).split()
    return sum((folder / f"pack-{name}.pack").stat().st_size for name in names)


def _discard(entry: Path) -> None:
    """Rename the entry first, so that a kill leaves no partial history in the cache."""
    disk.remove(entry.rename(entry.with_name("draft")))
