"""Pass a turn's files through the owner's clean filters, as those of git-crypt and Git LFS, before they are committed.

A filter runs in the owner's own directory, so that it finds its keys, and no script that the turn wrote.
"""

from collections.abc import Iterable
from pathlib import Path
from tempfile import NamedTemporaryFile

from .repository import Git, GitError

_FILTER_S = 300


class Filters:
    """`start` runs git on the checkout's files, with the index of the starting commit."""

    def __init__(self, git_dir: Path, top: Path, files: Path, start: Git) -> None:
        self._place = ("-C", top, "--git-dir", git_dir, "--work-tree", top)
        self._files = files
        self._start = start
        self._git = Git("--git-dir", git_dir)

    def of(self, paths: Iterable[str]) -> dict[str, str]:
        """The filter of each path that has one.

        The starting commit's attributes come first, so a turn cannot take a filter off. Attributes that are not
        committed yet, the owner's or the turn's, count only if they name a required filter.
        """
        paths, required = list(paths), self._with("required", "--type=bool")
        if not (usable := required | self._with("(clean|process)")):
            return {}
        found = _attributes(self._start, paths, usable, "--cached")
        if required:
            found = _attributes(self._start, paths, required) | _attributes(Git(*self._place), paths, required) | found
        return found

    def alters_checkout(self, name: str) -> bool:
        """Whether the filter also changes files on checkout. The turn saw only their stored form."""
        return name in self._with("(smudge|process)")

    def clean(self, path: str, name: str) -> str:
        """Store the file as the filter gives it, and return its hash. Raises GitError if the filter fails."""
        if stored := self._stored_already(path, name):
            return stored
        # The owner may be on a branch whose attributes do not name the filter.
        with NamedTemporaryFile("w", encoding="utf-8") as attributes:
            print(f"* filter={name}", file=attributes, flush=True)
            settings = ("-c", f"core.attributesFile={attributes.name}", "-c", f"filter.{name}.required=true")
            git = Git(*self._place, *settings, timeout_s=_FILTER_S)
            if not _attributes(git, [path], {name}):
                raise GitError("your own checkout has other attributes for it", "worktree")
            return git("hash-object", "-w", f"--path={path}", "--", self._files / path)

    def _stored_already(self, path: str, name: str) -> str | None:
        """A file that was only moved or copied has been through the filter, and must not be encrypted twice."""
        blob = self._git("hash-object", "--no-filters", "--", self._files / path)
        twins = [entry.split("\t", 1)[1] for entry in self._start.names("ls-files", "--stage") if blob in entry]
        return blob if _attributes(self._start, twins, {name}, "--cached") else None

    def _with(self, setting: str, *options: str) -> set[str]:
        """The filters that have this setting, with a value that does something."""
        listed = self._git.maybe("config", "-z", *options, "--get-regexp", rf"^filter\..+\.{setting}$") or ""
        values = dict(entry.partition("\n")[::2] for entry in listed.split("\0"))
        keys = (key for key, value in values.items() if value not in ("", "false" if options else "cat"))
        return {key.removeprefix("filter.").rpartition(".")[0] for key in keys}


def _attributes(git: Git, paths: list[str], among: set[str], *options: str) -> dict[str, str]:
    stdin = "".join(f"{path}\0" for path in paths)
    fields = git("check-attr", "-z", "--stdin", *options, "filter", stdin=stdin).split("\0")[:-1] if paths else []
    return {path: name for path, name in zip(fields[::3], fields[2::3], strict=True) if name in among}
