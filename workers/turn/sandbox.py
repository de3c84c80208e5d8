"""Confine commands with bubblewrap. They see the system and the installed tools, and write only where allowed."""

import os
import re
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ...common.errors import BadInput

# Not /run or /var: a read-only mount does not stop a connection to the sockets there, such as Docker's.
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "etc", "opt", "nix/store", "snap", "sys/devices/system/cpu")
# Services keep keys under these folders, in files that are not world-readable.
_WITH_SECRETS = ("/etc", "/opt")
# Only the folders of programs, since files beside them hold tokens, as ~/.cargo/credentials.toml does.
IN_HOME = (
    ".asdf",
    ".bun/bin",
    ".cargo/bin",
    ".deno/bin",
    ".local/bin",
    ".local/lib",
    ".local/pipx/venvs",
    ".local/share/fnm",
    ".local/share/mise/installs",
    ".local/share/pipx/venvs",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".nvm",
    ".pyenv",
    ".rbenv",
    ".rustup",
    ".sdkman/candidates",
    ".tool-versions",
    ".volta",
    "go/bin",
)
_ROOTS = ("ASDF_DATA_DIR", "GOROOT", "JAVA_HOME", "NVM_DIR", "PYENV_ROOT", "RBENV_ROOT", "RUSTUP_HOME", "VOLTA_HOME")
_CERTIFICATES = ("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
_PLAIN = re.compile("PATH|LANG|LANGUAGE|LC_[A-Z]+|TZ|TERM|USER|LOGNAME|CI|PYENV_VERSION|RUSTUP_TOOLCHAIN")
_NETWORK = re.compile(
    "(HTTPS?|ALL|NO)_PROXY|PIP_INDEX_URL|UV_(DEFAULT_INDEX|INDEX_URL)|NPM_CONFIG_REGISTRY|GOPROXY", re.IGNORECASE
)
_ISOLATION = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
_TMP = Path("/tmp")
_working: list[str] = []


class NoSandbox(BadInput):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}", "allow")
        self.cause, self.fix = cause, fix


def _tool_paths(environ: Mapping[str, str], home: Path) -> Iterator[Path]:
    """Where the system and the installed tools may be. Some of these paths do not exist."""
    yield from (Path("/", name) for name in _SYSTEM)
    yield from (home / name for name in IN_HOME)
    yield from (Path(environ[name]) for name in (*_ROOTS, *_CERTIFICATES) if name in environ)
    for folder in map(Path, os.get_exec_path(environ)):
        yield folder
        if folder.name == ".bin" or any(os.path.lexists(folder.parent / mark) for mark in ("pyvenv.cfg", "conda-meta")):
            yield folder.parent
        elif folder.name == "bin":
            yield from (folder.parent / name for name in ("lib", "lib64", "libexec", "include"))


@lru_cache(maxsize=8)
def _restricted(tops: tuple[str, ...], chosen: frozenset[str], _minute: int) -> list[Path]:
    """The paths under `tops` that this user can read and others cannot, except `chosen` ones. Cached for a minute."""
    found, folders = [], list(tops)
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in (entry for entry in entries if entry.path not in chosen):
                with suppress(FileNotFoundError):  # A file that has just gone must not end the folder's scan.
                    mode = entry.stat(follow_symlinks=False).st_mode
                    public = stat.S_IROTH | stat.S_IXOTH if stat.S_ISDIR(mode) else stat.S_IROTH
                    if mode & public != public:
                        found += [Path(entry.path)] if os.access(entry, os.R_OK) else []
                    elif stat.S_ISDIR(mode):
                        folders.append(entry.path)
    return found


def _safe_variables(environ: Mapping[str, str], *, net: bool) -> dict[str, str]:
    """Only known variables pass, since any other may hold a key. So may a URL with a user name in it."""
    return {
        name: value
        for name, value in environ.items()
        if name in _ROOTS
        or name in _CERTIFICATES
        or _PLAIN.fullmatch(name)
        or (net and _NETWORK.fullmatch(name) and "@" not in value)
    }


def bubblewrap() -> str:
    """The path of a bubblewrap that has been seen to work. Otherwise this raises `NoSandbox`."""
    if _working:
        return _working[0]
    if sys.platform != "linux":
        raise NoSandbox("The sandbox needs Linux.", "Grant `shell` to run commands unconfined, or grant neither.")
    if not (program := shutil.which("bwrap")):
        raise NoSandbox("The sandbox needs bubblewrap.", "Install it: sudo apt install bubblewrap")
    trial = [program, *_ISOLATION, "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "/bin/sh", "-c", ":"]
    ended = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise NoSandbox(
            f"No sandbox can be made here ({ended.stderr.strip()}).",
            "Allow bubblewrap to make user namespaces. On Ubuntu: sudo apt install apparmor-profiles && sudo cp "
            "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ "
            "&& sudo systemctl reload apparmor",
        )
    _working.append(str(Path(program).absolute()))
    return _working[0]


def check_workdir(workdir: Path, state_dir: Path) -> None:
    """Refuse a working directory that contains the home or the state directory.

    A state directory directly inside is hidden by a mount. A deeper one would appear if a command renamed its parent.
    """
    workdir, state = workdir.resolve(), state_dir.resolve()
    opens_state = state.is_relative_to(workdir) and state.parent != workdir
    if name := "home" if Path.home().resolve().is_relative_to(workdir) else "state" if opens_state else None:
        raise BadInput(
            f"A sandbox in {workdir} would open the {name} directory. Choose a project's folder with --workdir.",
            "workdir",
        )


class Sandbox:
    """The confinement of one turn's commands. Making one reads the disk, so do it in a thread.

    `scratch` holds their home and temporary directories. `read` lists more paths to show. `hide` lists folders to hide
    even though they lie in a system folder. `read_only` lists paths in the working directory.
    """

    def __init__(
        self,
        *,
        workdir: Path,
        scratch: Path,
        state_dir: Path,
        environ: Mapping[str, str],
        task_env: Mapping[str, str] = {},
        read: Sequence[Path] = (),
        hide: Iterable[Path] = (),
        read_only: Iterable[Path] = (),
        net: bool = False,
    ) -> None:
        self._program = bubblewrap()
        check_workdir(workdir, state_dir)
        self.workdir, self.scratch, self.net = workdir.resolve(), scratch.resolve(), net
        home, state = Path.home(), state_dir.resolve()
        private = {home, home.resolve(), state}
        tools = [
            path
            for path in _tool_paths({**environ, **task_env}, home)
            if path.is_absolute() and not {path, path.resolve()} & private and path.resolve() != Path("/")
        ]
        private |= {path for path in hide if path not in (*tools, *read)}
        if net:
            tools.append(Path("/etc/resolv.conf").resolve())
        named = frozenset(str(path) for path in (*tools, *read) if str(path).startswith(_WITH_SECRETS))
        restricted = _restricted(_WITH_SECRETS, named, int(time.monotonic() // 60))
        private |= {path for path in restricted if not path.is_relative_to(self.workdir)}
        # Mount nothing from inside the working directory: an earlier turn may have left a symbolic link there.
        outside = [path for path in (*tools, *read) if not self._is_writable(path)]
        self.readable = _outermost(filter(os.path.exists, [*outside, *map(Path.resolve, outside)]), private)
        shown = {*self.readable, self.workdir}
        self.hidden = sorted(path for path in private if path.exists() and _shows_through(path, shown, private))
        self.writable = [self.workdir, self.scratch / "home", self.scratch / "tmp"]
        git = self.workdir / ".git"
        self.protected = sorted({*read_only, *([git] if git.exists() and not git.is_symlink() else [])})
        # Make each parent of a protected path a mount point, so that no command can rename it and reuse the path.
        self.pinned = sorted({each for path in self.protected for each in path.parents if self.workdir in each.parents})
        folders = {"HOME": str(self.scratch / "home"), "TMPDIR": str(self.scratch / "tmp")}
        self.variables = _safe_variables(environ, net=net) | folders
        self.task_env = {name: value for name, value in task_env.items() if name not in folders}
        self._make_home(home)

    def argv(self, command: Sequence[str], private_fd: int) -> list[str]:
        """The command line. Run it with only `variables`, since a command can read bubblewrap's own environment.

        Bubblewrap reads `private_arguments` from the descriptor `private_fd`.
        """
        mounts: list[tuple[Path, tuple[str | Path, ...]]] = []
        mounts += [(path, ("--ro-bind-try", path, path)) for path in self.readable]
        folders = list(filter(Path.is_dir, self.hidden))
        mounts += [
            (path, ("--tmpfs", path) if path in folders else ("--ro-bind", os.devnull, path)) for path in self.hidden
        ]
        mounts += [(path, ("--bind", path, path)) for path in self.writable]
        mounts += [(path, ("--bind-try", path, path)) for path in self.pinned]
        mounts += [(path, ("--ro-bind-try", path, path)) for path in self.protected]
        # /tmp persists between commands unless it has mount points, which an earlier command could swap for links.
        lasting = not any(path.is_relative_to(_TMP) for path, _ in mounts)
        tmp = ("--bind", self.scratch / "tmp", _TMP) if lasting else ("--tmpfs", _TMP)
        mounts.sort(key=lambda mount: len(mount[0].parts))
        words = [self._program, *_ISOLATION, *(["--share-net"] if self.net else []), "--proc", "/proc", "--dev", "/dev"]
        words += map(str, (*tmp, *(word for _, mount in mounts for word in mount)))
        # Otherwise a write to a path outside would seem to succeed, in memory.
        words += (word for path in (*folders, "/") for word in ("--remount-ro", str(path)))
        return [*words, "--args", str(private_fd), "--chdir", str(self.workdir), "--", *command]

    def private_arguments(self) -> str:
        """The arguments that set the task's variables. On the command line, any user of the machine could read them.

        Nor can they go in bubblewrap's own environment, where one such as LD_LIBRARY_PATH would affect bubblewrap.
        """
        return "".join(f"--setenv\0{name}\0{value}\0" for name, value in self.task_env.items())

    def _is_writable(self, path: Path) -> bool:
        return any(step.resolve().is_relative_to(self.workdir) for step in (path, *path.parents))

    def _make_home(self, home: Path) -> None:
        """Link the toolchains into the sandbox's $HOME. This is done only once, before any command can change it."""
        with suppress(FileExistsError):
            self.scratch.mkdir(mode=0o700, parents=True)
            (self.scratch / "tmp").mkdir()
            (self.scratch / "home").mkdir()
            links = {Path(name) for name in IN_HOME if (home / name).exists()}
            links |= {path.relative_to(home) for path in self.readable if home in path.parents}
            for name in _outermost(links, ()):
                (link := self.scratch / "home" / name).parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(home / name)


def _outermost(paths: Iterable[Path], covered: Iterable[Path]) -> list[Path]:
    """Drop each path that lies in another, unless a covered directory stands between the two."""
    listed, covered = set(paths), set(covered)
    return sorted(path for path in listed if not _shows_through(path, listed, covered))


def _shows_through(path: Path, shown: set[Path], covered: set[Path]) -> bool:
    return next((above for above in path.parents if above in shown or above in covered), None) in shown
