"""The layout of a state directory, and crash-safe ways to change its files."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def state_dir(given: str | Path | None) -> Path:
    chosen = given or os.environ.get("TICKWORK_STATE_DIR")
    if not chosen:
        from platformdirs import user_state_path

        chosen = user_state_path() / "tickwork"
    # Unlike `Path.expanduser`, this does not raise for a `~name` of an unknown user.
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111


def session_directory(state_dir: str | Path, session_id: str) -> Path:
    """The working directory for a session's tasks that have none of their own."""
    from hashlib import sha256

    return sessions_directory(state_dir) / sha256(session_id.encode()).hexdigest()[:32]


def sessions_directory(state_dir: str | Path) -> Path:
    return Path(state_dir, "work")


def checkouts_directory(state_dir: str | Path) -> Path:
    """Holds a folder named `TASK@SLOT` for each slot that has a checkout."""
    return Path(state_dir, "worktrees")


def histories_directory(state_dir: str | Path) -> Path:
    """Caches the git history that confined turns may see, in a folder for each repository."""
    return Path(state_dir, "histories")


def listings_directory(state_dir: str | Path) -> Path:
    """Caches each watch's last listing, in a file named by the task's id."""
    return Path(state_dir, "listings")


def modules_directory(state_dir: str | Path) -> Path:
    """Holds a record of each Python agent's module that lives outside the state directory."""
    return Path(state_dir, "modules")


def scratch_directory(state_dir: str | Path) -> Path:
    """Holds the private folders of running attempts."""
    return Path(state_dir, "scratch")


def sync(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    """Create the directory, lock out other writers, and fsync it afterwards. The lock is not reentrant."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with held_folder(state_dir):
        yield
        sync(state_dir)


def replace(path: Path, text: str) -> None:
    """Write a file atomically, with mode 0600."""
    from tempfile import mkstemp

    descriptor, name = mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def try_lock(descriptor: int, mode: int) -> bool:
    """Take a `flock` without blocking. False if the file is already locked."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def held_folder(path: Path, *, create: bool = True) -> Iterator[bool]:
    """Lock a directory. With `create`, make it and wait for the lock. Without, yield False if it is in use or gone.

    A turn locks each directory that it fills, so an unlocked one was left by a killed worker.
    """
    while True:
        if create:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.mkdir(mode=0o700, exist_ok=True)
        descriptor = None
        try:
            locked = False
            with suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_RDONLY)
                if create:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                # The previous holder may have removed the directory while we waited.
                locked = try_lock(descriptor, fcntl.LOCK_EX) and os.path.samestat(os.fstat(descriptor), path.stat())
            if locked or not create:
                yield locked
                return
        finally:
            if descriptor is not None:
                os.close(descriptor)


def open_up(top: Path) -> None:
    """Restore the owner's permissions, which some tools remove, as Go does in its module cache. Skips symlinks."""
    paths = [str(top)]
    for path in paths:
        with suppress(OSError):
            mode = os.lstat(path).st_mode
            if stat.S_ISDIR(mode):
                Path(path).chmod(mode | stat.S_IRWXU)
                paths += (entry.path for entry in os.scandir(path))
            elif stat.S_ISREG(mode) and not mode & stat.S_IRUSR:
                Path(path).chmod(mode | stat.S_IRUSR)


def remove(path: Path) -> None:
    import shutil

    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        open_up(path)
        shutil.rmtree(path)


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """A new directory that is removed afterwards. If this process is killed first, a leader removes it."""
    path = parent / os.urandom(6).hex()
    with held_folder(path):
        try:
            yield path
        finally:
            remove(path)
