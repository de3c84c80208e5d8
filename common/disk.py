"""The files of a state directory: where they are, and how to change them so that a crash spoils nothing."""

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
    # Unlike `Path.expanduser`, this leaves a `~name` that is nobody's home as it is.
    return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111


def session_directory(state_dir: str | Path, session_id: str) -> Path:
    """For the tasks of a session that have no working directory of their own."""
    from hashlib import sha256

    return sessions_directory(state_dir) / sha256(session_id.encode()).hexdigest()[:32]


def sessions_directory(state_dir: str | Path) -> Path:
    return Path(state_dir, "work")


def checkouts_directory(state_dir: str | Path) -> Path:
    """It has a folder named `TASK@SLOT` for each slot with a checkout."""
    return Path(state_dir, "worktrees")


def histories_directory(state_dir: str | Path) -> Path:
    """A cache with a folder for each repository, of the history that confined turns are shown."""
    return Path(state_dir, "histories")


def listings_directory(state_dir: str | Path) -> Path:
    """A cache with a file for each watch, named by the task's id."""
    return Path(state_dir, "listings")


def modules_directory(state_dir: str | Path) -> Path:
    """It has a note for each module that a Python agent is imported from, outside the state directory."""
    return Path(state_dir, "modules")


def scratch_directory(state_dir: str | Path) -> Path:
    """It has the private folders of attempts in flight."""
    return Path(state_dir, "scratch")


def sync(path: Path) -> None:
    """A file's content, or a directory's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    """Make the directory, keep other writers out of it, and sync it afterwards. It does not nest."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with held_folder(state_dir):
        yield
        sync(state_dir)


def replace(path: Path, text: str) -> None:
    """The file has its old text or all of the new, and only its owner can read it."""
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
    """False if another holds the file."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def held_folder(path: Path, *, create: bool = True) -> Iterator[bool]:
    """Lock a directory. With `create`, make it and wait for the lock. Without, yield False if it is in use or gone.

    A turn holds each directory that it fills, so one that nobody holds was left by a killed worker.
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
                # The last holder may have removed it.
                locked = try_lock(descriptor, fcntl.LOCK_EX) and os.path.samestat(os.fstat(descriptor), path.stat())
            if locked or not create:
                yield locked
                return
        finally:
            if descriptor is not None:
                os.close(descriptor)


def open_up(top: Path) -> None:
    """Give the owner back the rights that a command took away, as Go does in its module cache. Links are left."""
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
    """A new directory that is removed afterwards. If its process is killed, a leader removes it."""
    path = parent / os.urandom(6).hex()
    with held_folder(path):
        try:
            yield path
        finally:
            remove(path)
