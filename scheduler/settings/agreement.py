"""Whether a command's own variables agree with the settings of the `serve` that would run its turns."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path

import msgspec

from ...common import locks
from ...common.errors import Conflict
from .blocks import Settings

_TURN_BLOCKS = ("agents", "budget", "fetch", "mcpServers", "sandbox", "tasks", "workers")
# These take effect in the command itself, as it creates a task or decides whether to wait.
_COMMANDS_OWN = (
    "enabled",
    "schedulerEnabled",
    "schedulerTickMs",
    "schedulerBatch",
    "maxAttempts",
    "runOnCreate",
    "minIntervalMs",
    "stopGraceMs",
)


def digest(settings: Settings) -> str:
    """The settings that `serve` publishes for `require`. Each value is hashed, since some are secrets."""
    return msgspec.json.encode(_hashes(settings)).decode()


def require(state_dir: Path, settings: Settings, agents: Callable[[], Iterable[str]]) -> None:
    """Refuse if this process's variables ask for other settings than `serve` would use for these agents' turns."""
    if not settings.variables:
        return
    published = next(filter(None, (leader.published for leader in locks.leaders(state_dir))), None)
    if not published or not locks.alive(state_dir, locks.SERVE):
        return
    theirs, ours = msgspec.json.decode(published, type=dict[str, str]), _hashes(settings)
    differing = {
        variable: keys
        for variable, keys in settings.variables.items()
        if ours.get(name := ".".join(keys[:3])) != theirs.get(name) and (keys[0] != "agents" or keys[1] in agents())
    }
    if differing:
        raise Conflict(
            f"`tickwork serve` runs this work with its own settings, which differ from {', '.join(differing)} here. "
            f"Nothing was run. Set {', '.join('.'.join(keys) for keys in differing.values())} in "
            f"{state_dir / 'config.json'}, where `serve` takes it up at once, or unset the variable."
        )


def _hashes(settings: Settings) -> dict[str, str]:
    def leaves(value: object, keys: tuple[str, ...]) -> Iterable[tuple[str, str]]:
        if isinstance(value, dict) and len(keys) < 3:
            return [leaf for key, child in value.items() for leaf in leaves(child, (*keys, key))]
        return [(".".join(keys), sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16])]

    blocks = msgspec.to_builtins(settings)
    blocks["tasks"] = {key: value for key, value in blocks["tasks"].items() if key not in _COMMANDS_OWN}
    return dict(leaf for block in _TURN_BLOCKS for leaf in leaves(blocks[block], (block,)))
