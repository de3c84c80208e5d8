"""Find the state directory, read and write its settings, and tell when a command's differ from those of `serve`."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin
from urllib.parse import urlsplit

import msgspec

from ...common import disk, locks
from ...common.disk import state_dir as state_dir
from ...common.errors import BadInput, Conflict
from ...common.limits import BODY_BYTES
from ...workers import secrets
from ...workers.protocol import fits_frame
from ...workers.providers import PROVIDERS
from ...workers.specs import BY_SETTING, OUTPUT_LIMIT_PARAMS, Agent, implied, with_implied
from ..validation.documents import alternatives, base, convert, fields, is_struct, parse_json
from ..validation.spelling import letters, nearest, quote
from .blocks import Settings, TaskSettings, WorkerSettings, built_in_agents, other_providers

_Keys = tuple[str, ...]

# The prefixes of variables, each with the block that it implies. A later prefix wins.
_PREFIXES = {"ATOMIC_AGENT_TASKS_": "TASKS_", "TICKWORK_": ""}
_NOT_SETTINGS = ("TICKWORK_API_KEY",)
_VARIABLE_BLOCKS = tuple(f"{block.upper()}_" for block in Settings.__struct_fields__)
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

_MCP_KEYS = ("type", "command", "args", "env", "cwd", "url", "headers", "timeout", "disabled")
_MCP_SYNONYMS = {
    "type": ("transport", "transportType"),
    "env": ("environment",),
    "cwd": ("workingDirectory", "workingDir"),
    "url": ("httpUrl", "serverUrl", "baseUrl"),
    "timeout": ("toolTimeoutSec",),
    "enabled": ("isActive",),
    "includeTools": ("enabledTools", "allowedTools", "tools"),
    "excludeTools": ("disabledTools", "blockedTools"),
}
# Other clients' approval keys are ignored: here a task's grants and `ask` decide what it may call.
_APPROVALS = ("autoApprove", "autoApproved", "autoApproveTools", "alwaysAllow", "trust")
_FOR_THE_CLIENT = (
    *("name", "displayName", "title", "description", "comment", "note", "notes", "version", "icon", "tags", "source"),
    *("id", "gallery", "dev", "watchPaths", "initTimeout", "startupTimeoutSec", "startupTimeoutMs"),
)

_MCP_KEY_OF = {
    letters(name): key for key in (*_MCP_KEYS, *_MCP_SYNONYMS) for name in (key, *_MCP_SYNONYMS.get(key, ()))
}
_MCP_IGNORED = set(map(letters, (*_APPROVALS, *_FOR_THE_CLIENT, "//")))

FILE = "config.json"

_SHAPES = tuple(BY_SETTING)
# The parameters of a model call that Tickwork sets itself.
_NOT_PARAMS = ("model", "messages", "input", "tools", "stream", "max_retries", "extra_headers")
_BLOCKS = Settings.__struct_encode_fields__


class _Override(NamedTuple):
    variable: str
    keys: _Keys
    value: object


def load(state_dir: Path, environ: Mapping[str, str] = os.environ) -> Settings:
    """The defaults, then `config.json`, then the variables of `secrets.env` and of `environ`."""
    read_at, document = stamp(state_dir), read_document(state_dir / FILE)
    variables = list(_overrides(state_dir, environ, document))
    settings = _build(document, variables, state_dir / FILE)
    settings.variables.update({each.variable: each.keys for each in variables if environ.get(each.variable)})
    settings.stamp.update(read_at)
    return settings


def stamp(state_dir: Path) -> dict[str, tuple[int, int]]:
    """The change time and size of each file that `load` reads, by which `serve` notices an edit."""
    stamps = {}
    for name in (FILE, secrets.FILE_NAME):
        with suppress(OSError):
            status = (state_dir / name).stat()
            stamps[name] = status.st_ctime_ns, status.st_size
    return stamps


def update(state_dir: Path, dotted_key: str, value: object) -> None:
    """Set one key of `config.json` to a JSON value. A change that would not load is not written."""
    path, keys = state_dir / FILE, tuple(dotted_key.split("."))
    try:
        with disk.locked(state_dir):
            document = read_document(path)
            _put(document, keys, value, path)
            # A variable for this very key would hide a bad value until the day that it is unset.
            others = [each for each in _overrides(state_dir, os.environ, document) if each.keys[: len(keys)] != keys]
            _build(document, others, path)
            disk.replace(path.resolve(), json.dumps(document, indent=2, ensure_ascii=False) + "\n")
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.", dotted_key) from None


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(BODY_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():
            raise BadInput(f"{path} links to a file that is missing. Restore it, or remove the link.", FILE) from None
        return {}
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", FILE) from None
    if len(data) > BODY_BYTES:
        raise BadInput(f"{path} is larger than {BODY_BYTES:,} bytes. Move what is not a setting out of it.", FILE)
    return convert(parse_json(data, str(path)), dict[str, Any], str(path))


def _put(document: dict[str, Any], keys: _Keys, value: object, path: Path) -> dict[str, Any]:
    """Set a nested key. Returns the object that holds the key."""
    for depth, key in enumerate(keys[:-1], 1):
        document = document.setdefault(key, {})
        if not isinstance(document, dict):
            raise BadInput(f"{path}: {'.'.join(keys[:depth])} must be an object.", ".".join(keys[:depth]))
    document[keys[-1]] = value
    return document


def _build(document: dict[str, Any], variables: list[_Override], path: Path) -> Settings:
    if not document and not variables:
        return Settings()
    for key in document:
        if key not in _BLOCKS and (meant := _meant(key, document[key])):
            raise BadInput(f"{path}: {quote(key)} is not a block of settings. Did you mean {meant}?", key)
    merged = {key: deepcopy(value) for key, value in document.items() if key in _BLOCKS}
    if isinstance(servers := merged.get("mcpServers"), dict):
        merged["mcpServers"] = {name: _mcp_server(entry) for name, entry in servers.items()}
    overridden = {each.keys for each in variables}
    for _, keys, value in variables:
        holder = _put(merged, keys, value, path)
        if keys[0] == "agents" and len(keys) == 3 and keys[-1] in _SHAPES:
            for shape in _SHAPES:
                # A variable that sets the kind of agent replaces the file's kind, except that a url keeps the provider.
                if (*keys[:-1], shape) not in overridden and (keys[-1], shape) != ("url", "provider"):
                    holder.pop(shape, None)
    try:
        return _complete(convert(merged, Settings))
    except BadInput as error:
        entry = tuple((error.param or "").split(".")[:2])
        source = next((each.variable for each in variables if ".".join(each.keys) == error.param), None)
        if source is None and len(entry) == 2 and entry[1] not in (document.get(entry[0]) or ()):
            source = next((each.variable for each in variables if each.keys[:2] == entry), None)
        raise BadInput(f"{source or path}: {error}", error.param) from None


def _meant(key: str, value: object) -> str | None:
    """Suggest what an unknown top-level key should be. None for a block of another program that shares the file."""
    # Atomic Agent has an `agent` block of its own.
    if key == "agent" and not any(f'"{shape}":' in json.dumps(value) for shape in _SHAPES):
        return None
    block, dot, rest = key.partition(".")
    if dot and block in _BLOCKS:
        return f'"{block}": {{{json.dumps(rest)}: …}}'
    for name, record in (("tasks", TaskSettings), ("workers", WorkerSettings)):
        if key in record.__struct_encode_fields__:
            return f'"{name}": {{"{key}": …}}'
    return nearest(key, _BLOCKS, 0.8)


# Environment variables


def _overrides(state_dir: Path, environ: Mapping[str, str], document: dict[str, Any]) -> Iterator[_Override]:
    """The settings that variables set. A name is spelled as in `document`: MY_BOT is `my-bot`, or else `my_bot`."""
    environ = secrets.read(state_dir) | {name: text for name, text in environ.items() if text}
    agents = document.get("agents")
    document = document | {"agents": built_in_agents() | (agents if isinstance(agents, dict) else {})}
    for prefix, block in _PREFIXES.items():
        for variable in sorted(name for name in environ if name.startswith(prefix) and name not in _NOT_SETTINGS):
            words, text = block + variable.removeprefix(prefix), environ[variable].strip()
            if not text or not words.startswith(_VARIABLE_BLOCKS):
                continue
            candidates = list(_candidates(Settings, document, words, ()))
            spelled = {_variable_name(*keys): (keys, kind) for keys, kind in reversed(candidates)}
            if words not in spelled:
                guess = (nearest(words, spelled, 0) or f"{words}NAME").removeprefix(block)
                raise BadInput(f"{variable} is not a setting. The nearest is {prefix}{guess}.", variable)
            keys, kind = spelled[words]
            yield _Override(variable, keys, _variable_value(text, kind, variable, ".".join(keys)))


def _variable_name(*keys: str) -> str:
    return "_".join(re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]", "_", key).upper() for key in keys)


def _candidates(kind: Any, held: object, words: str, keys: _Keys) -> Iterator[tuple[_Keys, Any]]:
    """The settings under `keys` that the variable name `words` could mean, the likeliest first."""
    held = held if isinstance(held, dict) else {}
    if is_struct(kind):
        for key, child in fields(kind).items():
            if keys or words.startswith(_variable_name(key)):
                yield from _candidates(child, held.get(key), words, (*keys, key))
    elif get_origin(kind) is dict:
        rest, entry = words.removeprefix(_variable_name(*keys) + "_"), get_args(kind)[1]
        names = sorted(held, key=len, reverse=True)
        if rest and rest != words:
            ends = [match.start() for match in re.finditer("(?<=.)_", rest)] if is_struct(entry) else [len(rest)]
            # The case of a variable's name matters to the program that gets it.
            names += [rest[:end] if keys[-1] == "env" else rest[:end].lower() for end in ends or [len(rest)]]
        for name in names:
            yield from _candidates(entry, held.get(name), words, (*keys, name))
    else:
        yield keys, kind


def _variable_value(text: str, kind: Any, variable: str, key: str) -> object:
    wanted = base(alternatives(kind)[0])
    value: object = text
    if wanted is bool:
        value = _TRUTH.get(text.lower(), text)
    elif wanted in (int, float):
        try:
            value = wanted(text)
        except ValueError:
            noun = "a whole number" if wanted is int else "a number"
            raise BadInput(f"{variable} must be {noun}, in digits and with no unit.", key) from None
    elif wanted is not str:
        value = parse_json(text, variable)
    try:
        convert(value, kind, name=variable)
    except BadInput as error:
        raise BadInput(str(error), key) from None
    return value


# Entries of `mcpServers`


def _mcp_server(entry: object) -> object:
    """Translate another client's `mcpServers` entry to ours. A likely typo stays, so that the type check reports it.

    Any other unknown key may be a restriction. It goes into `unsupported`, which disables only this server.
    """
    if not isinstance(entry, dict):
        return entry
    ours: dict[str, Any] = {}
    unsupported = []
    for given, value in entry.items():
        key = _MCP_KEY_OF.get(letters(given))
        if value is None or letters(given) in _MCP_IGNORED:
            continue
        if key and _is_mcp_value(key, value, ours):
            ours[key] = ours.get(key, []) + value if key == "excludeTools" else value
        elif given in _MCP_KEYS or (not key and nearest(given, _MCP_KEYS, 0.8)):
            ours[given] = value
        elif key or value not in ("", [], {}):
            unsupported.append(given)
    if ours.pop("enabled", True) is False:
        ours["disabled"] = True
    if isinstance(command := ours.get("command"), list) and command and "args" not in ours:
        ours["command"], ours["args"] = command[0], command[1:]
    if isinstance(ours.get("env"), dict):
        ours["env"] = {name: _as_text(value) for name, value in ours["env"].items() if value is not None}
    if isinstance(ours.get("args"), list):
        ours["args"] = list(map(_as_text, ours["args"]))
    return ours | {"unsupported": unsupported}


def _is_mcp_value(key: str, value: object, so_far: dict[str, Any]) -> bool:
    """Some clients use the same names for other things, such as `tools` for descriptions of the tools."""
    if key != "excludeTools" and so_far.get(key, value) != value and key != "type":
        return False
    if key in ("includeTools", "excludeTools"):
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    return isinstance(value, {"type": str, "enabled": bool}.get(key, object))


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, int | float) else value


# Checks that the types cannot make


def _complete(settings: Settings) -> Settings:
    """Add the built-in agents, and check the rules that span more than one key."""
    settings.agents = with_implied(built_in_agents() | settings.agents)
    for name, agent in settings.agents.items():
        if (built_in := built_in_agents().get(name)) and all(getattr(agent, shape) is None for shape in _SHAPES):
            agent.url, agent.cli = built_in.url, built_in.cli
        if (named := implied(name)) and named.provider and not agent.model:
            agent.provider, agent.model = agent.provider or named.provider, named.model
        check_agent(name, agent)
    for name in settings.agents:
        if fault := settings.fault_in_fallbacks(name):
            raise BadInput(f"agents.{name}.fallback cannot be used. {fault}", f"agents.{name}.fallback")
    for name, webhook in settings.webhooks.items():
        if webhook.session_mode == "named" and webhook.session_id is None:
            raise _broken(f"webhooks.{name}.sessionId", "is required when sessionMode is named")
        if webhook.secret == "":
            raise _broken(f"webhooks.{name}.secret", "is empty. Give it a value, or remove it to require the API key")
        if chained := next((key for key in ("after", "on", "each", "once_per") if getattr(webhook, key)), None):
            raise _broken(
                f"webhooks.{name}.{chained.replace('_p', 'P')}",
                "is for chains, and a delivery's task follows none. Remove it",
            )
        _check_filter(f"webhooks.{name}.when", webhook.when or {})
    for name, server in settings.mcp_servers.items():
        if not (server.disabled or server.unsupported) and bool(server.command) == bool(server.url):
            raise _broken(f"mcpServers.{name}", "needs exactly one of command and url")
    _check_cluster(settings.workers)
    if settings.api.workdir:
        settings.api.workdir = os.path.expanduser(settings.api.workdir)  # noqa: PTH111
        if not Path(settings.api.workdir).is_absolute():
            raise _broken("api.workdir", "must be a full path, or start with ~/")
    if not all(path.startswith(("/", "~/")) and "\0" not in path for path in settings.sandbox.read):
        raise _broken("sandbox.read", "must list full paths, or ones that start with ~/")
    _check_url("telegram.apiUrl", settings.telegram.api_url)
    if (hours := settings.reports.quiet_hours) is not None:
        found = re.fullmatch(r"((?:[01]\d|2[0-3]):[0-5]\d)-((?:[01]\d|2[0-3]):[0-5]\d)", hours, re.ASCII)
        if not found or found[1] == found[2]:
            raise _broken("reports.quietHours", f"is {quote(hours)}. Write two different times, like 22:00-07:00")
    return settings


def _check_filter(key: str, when: Mapping[str, object]) -> None:
    for name, wanted in when.items():
        if not re.fullmatch(r"header\.[\w.-]+|body(\.[^.]+)+", name):
            raise _broken(key, f"has the key {quote(name)}. Write it like header.X-GitHub-Event or body.action")
        if wanted == ():
            raise _broken(f"{key}.{name}", "is an empty list, which no delivery matches. List the values to take")


def check_agent(name: str, agent: Agent) -> None:
    key = f"agents.{name}"
    shapes = [shape for shape in _SHAPES if getattr(agent, shape) is not None]
    if shapes[:2] == ["provider", "url"]:
        shapes.remove("url")
    if len(shapes) > 1 or not (shapes or name in built_in_agents()):
        has = " and ".join(shapes) or "none"
        raise _broken(key, f"needs exactly one of {', '.join(_SHAPES[:-1])} and {_SHAPES[-1]}, and has {has}")
    if agent.url is not None:
        _check_url(f"{key}.url", agent.url)
    if agent.command is not None and not (agent.command and agent.command[0]):
        raise _broken(f"{key}.command", 'names no program. Write it like ["llm", "prompt"]')
    if agent.args and not agent.kind().coding:
        raise _broken(f"{key}.args", "goes with cli. Put a program's arguments in its command")
    if agent.python is not None and not re.fullmatch(r".+:[\w.]+", agent.python):
        raise _broken(f"{key}.python", "must name a module and a function, like my_agent:run")
    if agent.api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", agent.api_key_env):
        raise _broken(f"{key}.apiKeyEnv", "takes the name of a variable. Put the key itself in secrets.env")
    if agent.provider is not None:
        check_provider(f"{key}.provider", agent.provider)
        if not agent.model:
            raise _broken(f"{key}.model", "is required with a provider")
    _check_params(f"{key}.params", agent.params)
    for header, value in agent.headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", header, re.ASCII):
            raise _broken(f"{key}.headers", f"has the name {quote(header)}, which no header can have")
        if not (value.isascii() and value.isprintable()):
            raise _broken(f"{key}.headers.{header}", "must be one line of ASCII")


def check_provider(key: str, name: str) -> None:
    if name not in PROVIDERS:
        raise _broken(key, f"is {quote(name)}, which is not a provider. {other_providers(name)}")


def _check_params(key: str, params: dict[str, Any]) -> None:
    for name, value in params.items():
        if name in _NOT_PARAMS:
            raise _broken(f"{key}.{name}", "is set by Tickwork for each call. Remove it")
        if name in OUTPUT_LIMIT_PARAMS and (type(value) is not int or value < 1):
            raise _broken(f"{key}.{name}", "must be a whole number above 0")
    if not fits_frame(params):
        raise _broken(key, "has a whole number that is too large. Write it with an exponent, like 1e30")


def _check_cluster(workers: WorkerSettings) -> None:
    if workers.ray_address is not None:
        match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", workers.ray_address, re.ASCII)
        if not match or not 0 < int(match[1]) < 65536:
            raise _broken("workers.rayAddress", "must be the host and port of the cluster's head, like 10.0.0.1:6379")
    for name, amount in workers.resources.items():
        if name.upper() in ("CPU", "GPU") and not name.isupper():
            raise _broken(f"workers.resources.{name}", f"is not a resource of Ray's. Write {name.upper()}")
        if amount > 1 and amount % 1:
            raise _broken(f"workers.resources.{name}", "must be a whole number, or less than 1")


def _check_url(key: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise _broken(key, "must be an address that starts with http:// or https://")


def _broken(key: str, cause: str) -> BadInput:
    return BadInput(f"{key} {cause}.", key)


_TURN_BLOCKS = ("agents", "budget", "fetch", "mcpServers", "sandbox", "tasks", "workers")
# These settings act in the command's own process, so they may differ from those of `serve`.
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
    """The settings that `serve` publishes for `require_agreement`. Each value is hashed, since some are secrets."""
    return msgspec.json.encode(_hashes(settings)).decode()


def require_agreement(state_dir: Path, settings: Settings, agents: Callable[[], Iterable[str]]) -> None:
    """Refuse if `serve` would run these agents with other settings than this process's variables ask for."""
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
