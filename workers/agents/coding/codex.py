"""Codex: `codex exec`. Its own sandbox confines its commands and patches, and is given the same paths as ours."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ....common.errors import BadInput
from ....common.records import ToolCall, ToolOutcome
from ....common.secret_values import can_be_hidden, in_variable
from ... import providers
from ...protocol import Failure
from ...reaping import CHILD_MARK
from ...specs import Agent
from ...turn.attempt import paragraphs
from ...turn.media import File
from ...turn.sandbox import Sandbox
from ..wires.wire import QUOTA_SPENT, Counts
from .program import UNKNOWN_SHAPE, Allowance, Launch, Program, Progress, amount, path_outside, text_of

# The owner's config.toml is ignored, since it can trust a project, start servers and widen the sandbox.
# These say how to reach a model, so they are passed on.
_KEPT_SETTINGS = re.compile(r"model(_(?!providers|instructions).+)?|.+_base_url|cli_auth_.+|forced_.+|service_tier")
_OFF = (
    *("apps", "browser_use", "computer_use", "goals", "hooks", "image_generation", "memories", "multi_agent"),
    *("plugins", "shell_snapshot", "skill_mcp_dependency_install", "unbounded_connection_retries"),
)
_TOKEN = "TICKWORK_BRIDGE_TOKEN"
_LOADER = re.compile("LD_|GCONV_PATH|GLIBC_TUNABLES|CODEX_")
_STEERING = re.compile(f"{_LOADER.pattern}|(NODE_OPTIONS|PATH|HOME|.+_PROXY)$", re.IGNORECASE)
_STATUS = re.compile(r"(?:unexpected|last) status:? (\d{3})")
_RESET = re.compile(r"try again at (?:(\w{3} \d+)\w\w, (\d{4}) )?(\d+:\d\d [AP]M)", re.IGNORECASE)
_TIER_OMITTED = re.compile("service tier .* will be omitted")
_UNSTATED_RESET_MS = 1_800_000
_CALLS = {"command_execution": "shell", "file_change": "apply_patch", "web_search": "web_search"}


class Codex(Program):
    title = "Codex"
    sign_in = "codex login"
    help = ("exec", "--help")
    needed_flag = "--ignore-user-config"
    keeps_totals = True
    takes_pdf = False
    lost = "no rollout found"

    def __init__(self, path: str, agent: Agent, environ: dict[str, str], key: str | None) -> None:
        super().__init__(path, agent, dict(environ))
        self._home = Path(environ.get("CODEX_HOME") or Path.home() / ".codex")
        self._logs: dict[str, list[Path]] = {}
        self._log_offsets: dict[Path, int] = {}
        self._log_totals: dict[str | None, Counts] = {}
        self._last_message = ""
        self._asked_for_tool = self._tier_omitted = False
        file = self._home / "config.toml"
        try:
            owners = tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
        except ValueError as error:
            raise BadInput(f"{file} cannot be read: {error}. Correct it.") from None
        self._settings = {name: value for name, value in owners.items() if _KEPT_SETTINGS.fullmatch(name)}
        self.model = self.model or self._settings.get("model")
        self.tier = providers.tier_in(self._settings.get("service_tier"))
        self._provider: dict[str, Any] = owners.get("model_providers", {}).get(owners.get("model_provider"), {})
        if self._provider:
            self._move_secrets()
            self._settings["model_providers"] = {owners["model_provider"]: self._provider}
        if key:
            self.environ[self._provider.get("env_key", "CODEX_API_KEY")] = key

    def _move_secrets(self) -> None:
        """Move the provider's secrets into variables, since other users can see settings on the command line."""
        if token := self._provider.pop("experimental_bearer_token", None):
            self.environ[self._provider.setdefault("env_key", "CODEX_PROVIDER_KEY")] = token
        for number, (name, value) in enumerate(self._provider.pop("http_headers", {}).items()):
            self._provider.setdefault("env_http_headers", {})[name] = f"CODEX_PROVIDER_HEADER_{number}"
            self.environ[f"CODEX_PROVIDER_HEADER_{number}"] = value

    def native(self, grants: tuple[str, ...]) -> tuple[str, ...]:
        """Codex reads files only through commands, so a turn with no commands gets our file tools."""
        return ("read", "write", "sandbox", "shell") if {"sandbox", "shell"} & set(grants) else ()

    def owns(self, variable: str) -> bool:
        named = (self._provider.get("env_key"), *self._provider.get("env_http_headers", {}).values())
        return super().owns(variable) or variable in named

    def billing(self) -> bool | None:
        if name := self._provider.get("env_key"):
            return True if self.environ.get(name) else None
        if self.environ.get("CODEX_API_KEY") or (self._provider and not self._provider.get("requires_openai_auth")):
            return True
        ended = self.ask("login", "status")
        return None if ended.returncode else "ChatGPT" not in ended.stdout + ended.stderr

    def command(
        self, launch: Launch, left: Allowance, conversation: str | None, *, resume: bool
    ) -> tuple[list[str], dict[str, str]]:
        server = {"bearer_token_env_var": _TOKEN, "required": True, "default_tools_approval_mode": "approve"}
        features = dict.fromkeys(("shell_tool", "view_image"), launch.runs_commands) | dict.fromkeys(_OFF, False)
        settings = self._settings | {
            "approval_policy": "never",
            "allow_login_shell": False,
            "analytics": {"enabled": False},
            "agents": {"enabled": False},
            "web_search": "disabled",
            "features": features,
            "developer_instructions": launch.instructions,
            "mcp_servers": {
                name: {"url": url, "tool_timeout_sec": 360, **server} for name, url in launch.servers.items()
            },
        }
        if "shell" in launch.grants:
            settings["default_permissions"] = ":danger-full-access"
            inherited, stated = dict(launch.variables), dict(launch.task_env)
            names = [*inherited, *stated, CHILD_MARK]
        else:
            settings |= {"default_permissions": "tickwork", "permissions": {"tickwork": self._permissions(launch)}}
            inherited, stated = {}, _sandbox_variables(launch.sandbox) if launch.sandbox else {}
            names = list(stated)
        secret = self._secrets_among({name: value for name, value in stated.items() if name in launch.task_env})
        # Any user of the machine can read the command line, so what may hold a key is inherited by its name.
        settings["shell_environment_policy"] = {
            "inherit": "all" if inherited or secret else "none",
            "ignore_default_excludes": True,
            "include_only": names,
            "set": {name: value for name, value in stated.items() if name not in secret},
        }
        env = inherited | self.environ | secret | {_TOKEN: launch.token}
        argv = [self.path, "exec", "--json", "--ignore-user-config", "--ignore-rules", "--skip-git-repo-check"]
        argv += ["--cd", str(launch.workdir)]  # A resumed conversation would otherwise stay in its first directory.
        argv += (word for name, value in settings.items() for word in ("-c", f"{name}={_toml(value)}"))
        argv += ["--model", self.agent.model] if self.agent.model else []
        return [*argv, *self.agent.args, *(("resume", conversation or "") if resume else ()), "-"], env

    def attach(self, launch: Launch, argv: list[str], prompt: str, files: list[File]) -> str:
        if "," in str(launch.private):  # Codex would split the path at the comma, and go on without the image.
            raise BadInput("Codex cannot be given an image while the state directory's path has a comma. Move it.")
        for number, file in enumerate(files):
            (path := launch.private / f"{number}.{file.media_type.removeprefix('image/')}").write_bytes(file.data)
            argv.insert(-1, f"--image={path}")
        return prompt

    def _secrets_among(self, task_env: dict[str, str]) -> dict[str, str]:
        """The variables that hold secrets. They go through Codex's environment, so none may be one that Codex reads."""
        secret = {}
        for name, value in task_env.items():
            found = list(in_variable(name, value))
            if found and not self.owns(name.upper()) and not _STEERING.match(name):
                secret[name] = value
            elif any(map(can_be_hidden, found)):
                raise BadInput(
                    f"The task's {name} holds a secret, and Codex reads a variable of that name itself. "
                    "Give it another name with `tickwork task edit --env`."
                )
        return secret

    def _permissions(self, launch: Launch) -> dict[str, Any]:
        # Codex starts a copy of itself inside its sandbox, and npm keeps that binary in a sibling package.
        real = Path(self.path).resolve()
        installed = next((folder for folder in real.parents if folder.name == "@openai"), real)
        paths = {installed: "read"}
        if sandbox := launch.sandbox:
            paths |= {path.resolve(): "read" for path in sandbox.readable}
            paths |= dict.fromkeys(sandbox.hidden, "deny") | dict.fromkeys(
                (*sandbox.writable, *sandbox.pinned), "write"
            )
            paths |= dict.fromkeys(sandbox.protected, "read")
        else:
            paths[launch.workdir] = "write" if "write" in launch.grants else "read"
            paths |= dict.fromkeys(launch.read_only, "read") | dict.fromkeys(launch.closed, "deny")
        return {"filesystem": {":minimal": "read"} | paths, "network": {"enabled": bool(sandbox and sandbox.net)}}

    def read(self, event: dict[str, Any], progress: Progress) -> None:
        match event:
            case {"type": "thread.started", "thread_id": str(thread)} if re.fullmatch(r"\w[\w-]{0,99}", thread):
                progress.conversation = thread
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                progress.text, self._last_message = paragraphs(progress.text, text), text
            case {"item": {"type": "error", "message": str(said)}} if _TIER_OMITTED.search(said):
                self._tier_omitted, self.tier = True, None
            case {"type": "item.completed", "item": {"type": "mcp_tool_call"} as item}:
                result = (item.get("result") or {}).get("content") or (item.get("error") or {}).get("message")
                _add_call(progress, item, str(item["tool"]), item["arguments"], text_of(result))
            case {"type": "item.completed", "item": {"type": kind} as item} if kind in _CALLS:
                arguments = {name: item[name] for name in ("command", "changes", "query") if name in item}
                _add_call(progress, item, _CALLS[kind], arguments, item.get("aggregated_output") or item.get("status"))
            case {"type": "turn.completed"}:
                progress.reply = self._last_message if progress.text else ""
                progress.totals = _counts(event["usage"])
            case {"type": "turn.failed", "error": {"message": str(said)}}:
                progress.failure = self._classify(said)

    def _classify(self, said: str) -> Failure:
        """Codex gives its errors only as prose."""
        words = said.lower()
        if status := _STATUS.search(words):
            return self.failure(said, status=int(status[1]))
        if "usage limit" in words:
            return self.usage_limit(said, reset_time(said, datetime.now()))
        if QUOTA_SPENT.search(words) or "quota exceeded" in words:
            return self.spent_quota(said)
        if re.search("rate[ _]limit|too many requests", words):
            return self.failure(said, status=429)
        if re.search("missing environment variable|sign in again|log in again|upgrade to", words):
            return self.failure(said, "auth")
        if re.search("high demand|at capacity|overloaded", words):
            return self.failure(said, status=503)
        if "connection failed" in words:
            return self.unreachable(said)
        return self.failure(said, "transport" if re.search("stream disconnected|timed out", words) else "tool")

    def read_files(self, progress: Progress, *, ended: bool) -> None:
        """Read Codex's session log. Its events name no model, and count tokens only after a successful turn."""
        progress.model = progress.model or self.model
        for line in self._new_lines(progress.conversation) if progress.conversation else ():
            with suppress(*UNKNOWN_SHAPE):
                self._read_log_entry(json.loads(line), progress)
        if ended and (totals := progress.totals or self._log_totals.get(progress.conversation)):
            progress.totals = totals._replace(tier=self.tier)

    def _new_lines(self, conversation: str) -> Iterator[bytes]:
        if not self._logs.get(conversation):
            self._logs[conversation] = list(self._home.glob(f"sessions/*/*/*/rollout-*{conversation}.jsonl"))
        for path in self._logs[conversation]:
            with suppress(FileNotFoundError), path.open("rb") as lines:
                lines.seek(self._log_offsets.setdefault(path, 0))
                for line in lines:
                    if not line.endswith(b"\n"):
                        break  # It is still being written.
                    self._log_offsets[path] += len(line)
                    yield line

    def _read_log_entry(self, entry: Any, progress: Progress) -> None:
        match entry:
            case {"type": "turn_context", "payload": {"model": str(model)}}:
                progress.model = model
            # The log names the configured tier even if the model lacks it. Only an event says that it was omitted.
            case {"payload": {"thread_settings": dict(settings)}} if not self._tier_omitted:
                self.tier = providers.tier_in(settings.get("service_tier"))
            case {"type": "response_item", "payload": {"type": str(kind)}} if kind.endswith("_call"):
                self._asked_for_tool = progress.in_tool = True
            case {"type": "response_item", "payload": {"type": str(kind)}} if kind.endswith("_call_output"):
                progress.in_tool = False
            case {"type": "token_usage_record", "payload": {"usage": dict(usage)} as record}:
                progress.calls.append(_counts(usage)._replace(tier=self.tier))
                progress.goes_on, self._asked_for_tool = self._asked_for_tool, False
                self._log_totals[progress.conversation] = _counts(record["thread_token_usage"])


def _counts(usage: dict[str, Any]) -> Counts:
    names = ("input", "output", "cached_input", "cache_write_input")
    whole, output, read, written = (int(amount(usage.get(f"{name}_tokens"))) for name in names)
    return Counts(whole, output, read, written)


def _sandbox_variables(sandbox: Sandbox) -> dict[str, str]:
    """Codex starts its sandbox with the command's variables, so none may lead it to code that a turn has written."""
    variables = sandbox.variables | {name: text for name, text in sandbox.task_env.items() if not _LOADER.match(name)}
    return variables | {"PATH": path_outside(variables, *sandbox.writable)}


def reset_time(said: str, now: datetime) -> int:
    """When a usage limit ends. Codex names the minute, in the local zone."""
    if not (found := _RESET.search(said)):
        return int(now.timestamp() * 1000) + _UNSTATED_RESET_MS
    day = f"{found[1]} {found[2]}" if found[1] else f"{now:%b %d %Y}"
    return int(datetime.strptime(f"{day} {found[3]}", "%b %d %Y %I:%M %p").timestamp() + 60) * 1000


def _add_call(progress: Progress, item: dict[str, Any], name: str, arguments: Any, result: Any) -> None:
    outcomes: dict[str, ToolOutcome] = {"failed": "exit" if name == "shell" else "error", "declined": "denied"}
    call = ToolCall(str(item["id"]), name, json.dumps(arguments, ensure_ascii=False))
    progress.add_call(call, str(result or ""), outcomes.get(str(item.get("status")), "ok"))


def _toml(value: Any) -> str:
    """One value on one line, which tomli-w does not write. JSON's strings and numbers are TOML's too."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(str(name))}={_toml(entry)}" for name, entry in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


PROGRAM = Codex
