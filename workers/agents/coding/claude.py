"""Claude Code: `claude -p`. Its file tools are confined by `--restricted`, and its commands by our sandbox."""

import json
import re
import shlex
import shutil
import sys
import uuid
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....common.records import Category, ToolCall, ToolOutcome
from ... import providers
from ...reaping import CHILD_MARK
from ...specs import Agent
from ...tools import credentials
from ...turn.attempt import paragraphs
from ...turn.media import PDF, File
from ..wires.wire import Counts
from .program import Allowance, Launch, Program, Progress, amount, text_of

_SIGN_INS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
_PAID = (*_SIGN_INS[:2], "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
# `--restricted` ignores the owner's settings. These settings say how to reach a model, so they are passed on.
_KEPT_SETTINGS = ("model", "effortLevel", "awsAuthRefresh", "awsCredentialExport", "apiKeyHelper")
_TOOLS = {"read": ("Read", "Glob", "Grep"), "write": ("Edit", "Write", "NotebookEdit")}
# The files that our own file tools hide. They are not denied to a turn with commands, which could open them anyway.
_HIDDEN_FILES = [f"{tool}(./**/{name})" for name in (".*", *credentials.NAMES) for tool in ("Read", "Edit")]
_LIMITS: dict[str, Category] = {"error_max_turns": "steps", "error_max_budget_usd": "budget"}
_NOTES = "If the working directory has a CLAUDE.md or an AGENTS.md, read it first: it has the project's conventions."


class Claude(Program):
    title = "Claude Code"
    sign_in = "claude auth login"
    help = ("--help",)
    needed_flag = "--restricted"
    keeps_totals = False
    takes_pdf = True
    lost = "No conversation found"

    def __init__(self, path: str, agent: Agent, environ: dict[str, str], key: str | None) -> None:
        owners: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            folder = Path(environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
            owners = dict(json.loads((folder / "settings.json").read_bytes()))
            environ = environ | {name: str(value) for name, value in dict(owners.get("env", {})).items()}
        if key:
            environ = {name: value for name, value in environ.items() if name not in _SIGN_INS}
            environ[agent.api_key_env if agent.api_key_env in _SIGN_INS else _SIGN_INS[0]] = key
        super().__init__(path, agent, environ)
        self._settings = {name: owners[name] for name in _KEPT_SETTINGS if name in owners}
        self._open_calls: dict[str, ToolCall] = {}
        self._usage: dict[str, Any] = {}
        self._last_call: Counts | None = None
        self._resets_at: int | None = None
        self._error = ""

    def new_conversation(self) -> str:
        return str(uuid.uuid4())

    def native(self, grants: tuple[str, ...]) -> tuple[str, ...]:
        return ("read", "write", "sandbox", "shell")

    def billing(self) -> bool | None:
        if any(map(self.environ.get, _PAID)) or "apiKeyHelper" in self._settings:
            return True
        if self.environ.get("CLAUDE_CODE_OAUTH_TOKEN"):
            return False
        ended = self.ask("auth", "status")
        with suppress(ValueError, KeyError, TypeError):
            status = json.loads(ended.stdout)
            if not status["loggedIn"]:
                return None
            return "apiKeySource" in status or status.get("authMethod") not in ("claude.ai", "oauth_token")
        return True

    def command(
        self, launch: Launch, left: Allowance, conversation: str | None, *, resume: bool
    ) -> tuple[list[str], dict[str, str]]:
        tools = [tool for grant, names in _TOOLS.items() if grant in launch.grants for tool in names]
        allowed = [*tools, *(f"mcp__{name}" for name in launch.servers)]
        denied = [f"{tool}(/{_literal(path)}/**)" for path in launch.closed for tool in ("Read", "Edit")]
        denied += (f"Edit(/{_literal(path)}{below})" for path in launch.read_only for below in ("", "/**"))
        permissions = {"allow": allowed, "deny": denied if launch.runs_commands else denied + _HIDDEN_FILES}
        settings = self._settings | {"permissions": permissions}
        env = self.environ | {
            "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
            "CLAUDE_CODE_EAGER_FLUSH": "1",
            "CLAUDE_CODE_TMPDIR": str(launch.private),
        }
        if launch.runs_commands:
            tools.append("Bash")
            settings["hooks"] = {"PreToolUse": [{"matcher": "Bash", "hooks": [_hook(launch)]}]}
            # Claude Code's shell reads the owner's start-up files, which may source files from the current directory.
            env["CLAUDE_CODE_SHELL"] = _script(launch.private / "bash", f'cd / && exec {_bash()} "$@"')
        headers = {"Authorization": f"Bearer {launch.token}"}
        servers = {name: {"type": "http", "url": url, "headers": headers} for name, url in launch.servers.items()}
        options = {
            "--tools": ",".join(tools),
            "--permission-mode": "dontAsk",
            "--settings": _written(launch.private / "settings.json", json.dumps(settings)),
            "--mcp-config": _written(launch.private / "mcp.json", json.dumps({"mcpServers": servers})),
            "--append-system-prompt-file": _written(launch.private / "prompt", f"{launch.instructions}\n{_NOTES}"),
            "--model": self.agent.model,
            "--max-turns": left.steps,
            "--max-budget-usd": left.cost_usd and f"{max(left.cost_usd, 1e-6):.6f}",
            "--resume" if resume else "--session-id": conversation,
        }
        argv = [self.path, "-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"]
        argv += ["--restricted", "--strict-mcp-config", "--disable-slash-commands"]
        argv += (word for flag, value in options.items() if value is not None for word in (flag, str(value)))
        self._last_call, self._resets_at, self._error, self._open_calls = None, None, "", {}
        return [*argv, *self.agent.args], env

    def attach(self, launch: Launch, argv: list[str], prompt: str, files: list[File]) -> str:
        argv[2:2] = "--input-format", "stream-json"
        blocks: list[dict[str, Any]] = [
            {
                "type": "document" if file.media_type == PDF else "image",
                "source": {"type": "base64", "media_type": file.media_type, "data": b64encode(file.data).decode()},
            }
            for file in files
        ]
        message = {"role": "user", "content": [*blocks, {"type": "text", "text": prompt}]}
        return json.dumps({"type": "user", "message": message}) + "\n"

    def read(self, event: dict[str, Any], progress: Progress) -> None:
        match event:
            case {"type": "system", "subtype": "init"}:
                progress.conversation, progress.model = str(event["session_id"]), str(event["model"])
            case {"type": "stream_event", "event": {"type": "message_start", "message": {"usage": dict(usage)}}}:
                self._usage = usage
            case {"type": "stream_event", "event": {"type": "message_delta", "usage": dict(usage)} as delta}:
                usage = self._usage | {name: count for name, count in usage.items() if count}
                names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
                for_an_hour = int(amount((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")))
                tier = providers.tier_in(usage.get("speed"))
                self._last_call = _tokens([usage], names)._replace(cache_write_1h=for_an_hour, tier=tier)
                progress.calls.append(self._last_call)
                progress.goes_on = delta["delta"]["stop_reason"] == "tool_use"
            case {"type": "rate_limit_event", "rate_limit_info": {"status": status} as info}:
                # The event follows the call that it is about.
                overage = bool(info.get("isUsingOverage"))
                if overage and not progress.overage and not progress.calls and self._last_call:
                    progress.rebilled.append(self._last_call)
                progress.overage = overage
                self._resets_at = int(info["resetsAt"] * 1000) if status == "rejected" and not overage else None
            case {"type": "assistant", "error": str(error)}:
                self._error = error
            case {"type": "assistant" | "user", "message": {"content": list(blocks)} as message}:
                progress.model = str(message.get("model") or "") or progress.model
                for block in blocks:
                    self._read_block(block, progress, said=event["type"] == "assistant")
                progress.in_tool = bool(self._open_calls)
            case {"type": "result"}:
                self._read_result(event, progress)

    def _read_block(self, block: Any, progress: Progress, *, said: bool) -> None:
        match block:
            case {"type": "text", "text": str(text)} if said:
                progress.text = paragraphs(progress.text, text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                self._open_calls[call_id] = ToolCall(call_id, name, json.dumps(block["input"], ensure_ascii=False))
            case {"type": "tool_result", "tool_use_id": call_id}:
                call, result = self._open_calls.pop(call_id), text_of(block.get("content"))
                failure: ToolOutcome = "exit" if call.name == "Bash" else "error"
                failure = "denied" if "No such tool available" in result[:100] else failure
                progress.add_call(call, result, failure if block.get("is_error") else "ok")

    def _read_result(self, event: dict[str, Any], progress: Progress) -> None:
        if "total_cost_usd" in event:
            names = ("inputTokens", "cacheCreationInputTokens", "cacheReadInputTokens", "outputTokens")
            totals = _tokens(list(event.get("modelUsage", {}).values()), names)
            progress.totals = totals._replace(cost_usd=amount(float(event["total_cost_usd"])))
        progress.denied += (str(denial["tool_name"]) for denial in event.get("permission_denials", ()))
        # The subtype is `success` after an error of the API too.
        if event["subtype"] == "success" and event["is_error"] is False and isinstance(event.get("result"), str):
            progress.reply = event["result"]
            return
        said = str(event.get("result") or "; ".join(event.get("errors") or ()) or event["subtype"])
        status = event.get("api_error_status")
        if self._resets_at and status in (429, None) and event["subtype"] not in _LIMITS:
            progress.failure = self.usage_limit(said, self._resets_at)
        elif self._error == "billing_error":
            progress.failure = self.spent_quota(said)
        elif self._error == "authentication_failed":
            progress.failure = self.failure(said, "auth")
        elif self._error == "server_error" and not status:
            progress.failure = self.unreachable(said)
        else:
            progress.failure = self.failure(said, _LIMITS.get(event["subtype"], "tool"), status)


def _tokens(usages: list[dict[str, Any]], names: tuple[str, str, str, str]) -> Counts:
    fresh, written, cached, output = (sum(int(amount(usage.get(name))) for usage in usages) for name in names)
    return Counts(fresh + written + cached, output, cached, written)


def _literal(path: Path) -> str:
    """A pattern for the path in a permission rule. The wildcard `?` replaces each special character."""
    return re.sub(r"[][*\\()]", "?", str(path))


def _hook(launch: Launch) -> dict[str, str]:
    """Each command gets the turn's variables in place of the program's, and the sandbox if there is one."""
    runner = _script(
        launch.private / "run",
        f'exec /usr/bin/env -i {CHILD_MARK}="${CHILD_MARK}" {shlex.quote(_command_script(launch))} "$1"',
    )
    prefix = f"cd {shlex.quote(str(launch.workdir))} && {shlex.quote(runner)}"
    hook = [sys.executable, "-I", "-S", str(Path(__file__).with_name("claude_hook.py")), prefix]
    # Exit code 2 blocks the call, even one that Claude Code would take for harmless.
    return {"type": "command", "command": f"{shlex.join(hook)} || exit 2"}


def _command_script(launch: Launch) -> str:
    """The script sets the variables itself, since any user could read them on the command line of `env`."""
    shell = [_bash(), "-c", "--"]
    if sandbox := launch.sandbox:
        arguments = _written(launch.private / "arguments", sandbox.private_arguments())
        variables, start = launch.variables, f'{shlex.join(sandbox.argv(shell, 9))} "$1" 9<{shlex.quote(arguments)}'
    else:
        variables, start = {**launch.variables, **launch.task_env}, f'{shlex.join(shell)} "$1"'
    # `command` keeps the script going past a name that the shell cannot hold.
    exports = (f"command export {shlex.quote(f'{name}={value}')} 2>/dev/null" for name, value in variables.items())
    return _script(launch.private / "command", "\n".join([*exports, f"exec {start}"]))


def _bash() -> str:
    return shutil.which("bash", path="/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin") or "/bin/sh"


def _script(path: Path, body: str) -> str:
    _written(path, f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return str(path)


def _written(path: Path, text: str) -> str:
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
    return str(path)


PROGRAM = Claude
