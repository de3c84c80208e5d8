"""A turn's files. The leader stores each under its hash, and a step has only an `Attachment`, which refers to that.

A worker may have thousands of turns, so it holds a file's bytes only while it reads the file or sends it.
"""

import asyncio
import math
import os
import socket
import stat
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from hashlib import sha256
from pathlib import Path

from ...common import limits
from ...common.errors import BadInput
from ...common.records import Attachment
from ...common.templates import Template
from ..protocol import Fetch, Keep
from ..tools.tool import Refused, ToolContext
from ..tools.workspace import open_file, parent_of
from ..turn import media
from ..turn.attempt import Attempt, failed
from ..turn.children import in_thread
from ..turn.media import File


class _Allowance:
    """How many MiB of files a worker's turns may hold at once. A turn that needs more than that goes alone."""

    def __init__(self, mib: int) -> None:
        self._mib = mib
        self._free = asyncio.Semaphore(mib)
        self._next = asyncio.Lock()

    async def take(self, size: int, until: ExitStack) -> None:
        """Wait for room for `size` bytes. It is given back when `until` closes."""
        if mib := min(math.ceil(size / limits.MIB), self._mib):
            async with self._next:
                for _ in range(mib):
                    await self._free.acquire()
                    until.callback(self._free.release)


# A file's size is not known before it is read, so the readers are counted instead.
_reading = asyncio.Semaphore(2)
# Storing a file waits for a commit, which small files share.
_storing = _Allowance(16)
# A file takes several times its size in memory while it is in a request.
_sending = _Allowance(96)


def paths(attempt: Attempt) -> list[tuple[str, bool]]:
    """Each --attach path of the task, and whether a placeholder was filled into it."""
    values, found = attempt.go.values, []
    for path in attempt.turn.options.attach or ():
        if values and (template := Template(path, *values)).names:
            found.append((template.fill([values.get(name, "") for name in template.names])[0], True))
        else:
            found.append((path, False))
    return found


class Attachments:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._read_from: dict[str, tuple[str, bool]] = {}

    async def of_task(self) -> tuple[Attachment, ...]:
        """Read, check and store the task's attachments. Raises if the agent cannot be given one of them."""
        if (replay := self._attempt.replay) and replay.attached:
            return replay.attached
        found: list[Attachment] = []
        for path, filled in paths(self._attempt):
            with ExitStack() as room:
                async with _reading:
                    data = await in_thread(self._read, path, filled)
                    media.require_room(path, len(data) + sum(each.size for each in found))
                    file = await media.checked(path, data, self._attempt.secrets)
                    await _storing.take(len(data), until=room)
                found.append(await self.keep(file._replace(name=Path(path).name)))
                del data, file  # Free the bytes before waiting to read the next file.
            self._read_from[found[-1].digest] = path, filled
        return tuple(found)

    def _read(self, path: str, filled: bool) -> bytes:
        """Read a file. The file tools' rules apply if a placeholder, or a link that a turn could make, led to it."""
        attempt, options = self._attempt, self._attempt.turn.options
        if not path.strip():
            raise BadInput("A placeholder of --attach is empty, so it names no file.")
        # A checkout would lack the files that git does not track.
        root = Path(options.workdir or attempt.workdir())
        whole = root / (path if filled else os.path.expanduser(path))  # noqa: PTH111 (keeps `~nobody`)
        try:
            real = Path(os.path.realpath(whole))
            writable = {"write", "sandbox"} & set(options.grants) and whole.is_relative_to(root)
            if not (filled or (writable and real != Path(os.path.abspath(whole)))):  # noqa: PTH100 (keeps links)
                if not stat.S_ISREG(real.stat().st_mode):
                    raise Refused("It is not a plain file. For the files of a folder, use --from or --watch.")
                with real.open("rb") as own:
                    return media.read(path, own)
            if (listed := attempt.go.folder) and real.is_relative_to(os.path.realpath(listed)):
                root = Path(listed)
            with parent_of(ToolContext.of(attempt, root), str(whole)) as opened, open_file(*opened, "rb") as file:
                return media.read(path, file)
        except (Refused, ValueError) as error:
            raise BadInput(f"{path} cannot be attached: {error}") from None
        except OSError as error:
            raise BadInput(f"{whole} cannot be attached on {socket.gethostname()}: {error.strerror}.") from None

    async def keep(self, file: File) -> Attachment:
        """Have the leader store the file. The bytes are sent only if the leader lacks them."""
        run, digest = self._attempt.go.run, sha256(file.data).hexdigest()
        if not (await self._attempt.exchange(Keep(run, digest))).stored:
            await self._attempt.exchange(Keep(run, digest, file.data))
        return Attachment(file.name, file.media_type, digest, len(file.data), file.tokens)

    async def load(self, attached: Attachment) -> File:
        """Load the file from the disk if it is unchanged there, or else from the leader."""
        data = None
        if source := self._read_from.get(attached.digest):
            with suppress(BadInput):
                data = await in_thread(self._read, *source)
        if data is None or sha256(data).hexdigest() != attached.digest:
            data = (await self._attempt.exchange(Fetch(self._attempt.go.run, attached.digest))).data
        if data is None:
            raise failed("tool", f"The store no longer has {attached.name}. Create the task again.", "tickwork")
        return File(attached.name, attached.media_type, data, attached.tokens)

    @asynccontextmanager
    async def loaded(self, attached: Iterable[Attachment]) -> AsyncIterator[dict[str, bytes]]:
        """The files' bytes by digest. Waits until they fit in the worker's memory allowance."""
        wanted = {each.digest: each for each in attached}
        with ExitStack() as room:
            await _sending.take(sum(each.size for each in wanted.values()), until=room)
            room.callback((contents := dict[str, bytes]()).clear)
            for digest, each in wanted.items():
                contents[digest] = (await self.load(each)).data
            yield contents

    async def without_pdf(self, attached: Attachment) -> list[Attachment]:
        if attached.media_type != media.PDF:
            return [attached]
        async with _reading:
            files, warning = await media.without_pdf(await self.load(attached))
            if warning:
                self._attempt.warn(warning)
            return [await self.keep(file) for file in files]
