"""What each limiter is doing. A leader keeps it in a file beside its lock, where other processes read it."""

from contextlib import suppress
from pathlib import Path

import msgspec

from ...common import locks
from ...common.records import Record

_SUFFIX = ".limiters"


class LimiterStatus(Record):
    """`limit` is a one-word label for what sets the pace. `limiting` describes it in words, or is empty."""

    agents: list[str]
    calls_per_second: float
    in_flight: int
    limit: str
    limiting: str


def publish(state_dir: Path, leader: str, statuses: list[LimiterStatus]) -> None:
    path = locks.path_of(state_dir, leader + _SUFFIX)
    with suppress(OSError):
        if statuses:
            path.with_suffix(".new").write_bytes(msgspec.json.encode(statuses))
            path.with_suffix(".new").replace(path)
        else:
            path.unlink(missing_ok=True)


def current(state_dir: Path) -> list[LimiterStatus]:
    """The limiters of every live leader."""
    found: list[LimiterStatus] = []
    for path in sorted(locks.path_of(state_dir, "").glob(f"*{_SUFFIX}")):
        with suppress(OSError, msgspec.DecodeError):
            if locks.alive(state_dir, path.stem):
                found += msgspec.json.decode(path.read_bytes(), type=list[LimiterStatus])
    return found
