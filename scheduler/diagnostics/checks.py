"""Check that agents, their servers and the sandbox could run a turn, without running one."""

import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from http.client import HTTPException
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ...common.errors import TickworkError
from ...common.functions import home_of
from ...common.limits import ERROR_CHARS
from ...common.records import Record
from ...store import overview, queue
from ...workers import providers, secrets
from ...workers.agents.python import locate
from ...workers.agents.wires.wire import Credentials, credentials_of
from ...workers.specs import CODING_PROGRAMS, Agent, on_loopback, shown_url
from ...workers.turn import sandbox
from ...workers.turn.attempt import Failed
from .. import outbound
from ..requests.admission import DEFAULT_AGENT
from ..settings.blocks import built_in_agents
from ..setup import agents
from ..state import State

Level = Literal["ok", "advice", "problem"]

_TIMEOUT_S = 5
# Agents are checked on several threads, and pydantic-ai's circular imports are not safe against that.
_importing = threading.Lock()
_LOCAL_EVERY_MS = 5_000
_REMOTE_EVERY_MS = 60_000
_OUTDATED_MS = 120_000
_FIRST_WAIT_S = 0.3


class Finding(Record):
    """The result of one check. A `problem` stops or loses work. `advice` does neither, for now."""

    check: str
    level: Level
    message: str
    fix: str | None = None


def http_get(url: str, headers: Mapping[str, str] = {}, *, direct: bool = False) -> tuple[int | None, str]:
    """GET the URL. Returns the status and the start of the body, or None and the reason that no response came."""
    try:
        status, body = outbound.request(url, headers, timeout_s=_TIMEOUT_S, most=ERROR_CHARS, direct=direct)
        return status, body.decode(errors="replace")
    except OSError as error:
        return None, str(getattr(error, "reason", error))
    except (ValueError, HTTPException):
        # These errors quote the URL or the header, which may hold a key.
        return None, "the address, the key or the answer is not valid HTTP"


def confinement(*, needed: bool) -> Finding:
    try:
        return Finding("sandbox", "ok", f"{sandbox.bubblewrap()} can make one.")
    except sandbox.NoSandbox as error:
        return Finding("sandbox", "problem" if needed else "advice", error.cause, error.fix)


class AgentCheck(Struct):
    """`workdirs` are those of the agent's pending tasks, or None if it has none. `unit_path` is the service's PATH."""

    directory: Path
    name: str
    agent: Agent
    workdirs: Sequence[str] | None = ()
    unit_path: str | None = None

    def run(self) -> Finding:
        if self.name == DEFAULT_AGENT and self.workdirs is None and self.agent == built_in_agents()[self.name]:
            return self._found("advice", "It has not been set up, and no task uses it.", "Run `tickwork init`.")
        checks = {"url": self._model, "cli": self._coding_agent, "command": self._command, "python": self._python}
        check = checks.get(self.agent.kind().setting or "")
        return check() if check else self._found("ok", "There is nothing to check.")

    def _found(self, level: Level, message: str, fix: str | None = None) -> Finding:
        return Finding(f"agent {self.name}", level, message, fix)

    def _command(self) -> Finding:
        (program, *_) = self.agent.command or [""]
        found, cli = self._program(program), Path(program).name
        if found.level == "ok" and cli in CODING_PROGRAMS and shutil.which(program):
            cause = f"As a plain command, {cli} gets no grants, is not resumed, and spends outside the budget."
            return self._found("advice", cause, f'Set agents.{self.name} to {{"cli": "{cli}"}}.')
        return found

    def _program(self, program: str) -> Finding:
        if "/" in program:
            paths = [Path(folder, program) for folder in self.workdirs or ["."]]
            if missing := next((path for path in paths if not shutil.which(path.absolute())), None):
                fix = "Make it executable, or correct the agent's command."
                return self._found("problem", f"{missing} is not a program that can be run.", fix)
            return self._found("ok", f"{paths[0]} can be run.")
        if found := shutil.which(program, path=self.unit_path):
            return self._found("ok", f"{program} is {found}.")
        if shutil.which(program):
            fix = "Run `tickwork service install` from this shell."
            return self._found("problem", f"Your shell finds {program}, but the service's PATH does not.", fix)
        return self._found("problem", f"{program} is not on PATH.", "Install it, or give its full path in config.json.")

    def _coding_agent(self) -> Finding:
        from ...workers.agents.coding.program import find

        try:
            program = find(self.agent, secrets.Secrets(self.directory))
            paid = program.billing()
            version = program.ask("--version").stdout.strip()
            has_flag = program.needed_flag in program.ask(*program.help).stdout
        except (TickworkError, Failed, OSError) as error:
            return self._found("problem", str(error), "Correct that, and run `tickwork doctor` again.")
        if not has_flag:
            return self._found("problem", f"{version} is too old to be confined.", f"Run `{self.agent.cli} update`.")
        if paid is None:
            return self._found("problem", f"{program.title} is not signed in.", f"Run `{program.sign_in}`.")
        if (for_service := self._program(self.agent.cli or "")).level != "ok":
            return for_service
        return self._found("ok", f"{program.path} is {version}, on {'a key' if paid else 'a subscription'}.")

    def _python(self) -> Finding:
        """Look for the agent's module without importing it, which would run its code."""
        target, folders = self.agent.python or "", self.workdirs or [str(self.directory)]
        homes = [home_of(target, self.directory, folder) for folder in folders]
        if any(home is None or locate(target, home).home for home in homes):
            return self._found("ok", f"The module of {target} is there.")
        level: Level = "advice" if self.workdirs is None else "problem"
        fix = "Put it in the task's working directory or the state directory, or install it."
        return self._found(level, f"The module of {target} was not found.", fix)

    def _model(self) -> Finding:
        agent, keys, file = self.agent, secrets.Secrets(self.directory), self.directory / secrets.FILE_NAME
        if agent.known_provider and (cause := providers.lack(agent.known_provider, agent.url)):
            return self._found("problem", "Its model cannot be asked.", cause)
        for variable in agent.secret_names:
            fix = f"Add {variable}=… to {file}."
            if not keys.get(variable):
                return self._found("problem", f"Its key, {variable}, is not set.", fix)
            if self.unit_path is not None and variable not in secrets.read(self.directory):
                return self._found("problem", f"Only your shell has {variable}, so the service has no key.", fix)
        try:
            found = self._server(credentials_of(agent, keys))
        except Failed as error:
            return self._found("problem", str(error), f"Correct it in {file}.")
        if not (notice := self._retirement()):
            return found
        return replace(found, message=f"{found.message} {notice.message}") if found.level == "problem" else notice

    def _server(self, keys: Credentials) -> Finding:
        agent, setting = self.agent, f"agents.{self.name}"
        if not (asked := agents.listing_request(agent, keys.key, keys.headers)):
            return self._found("ok", f"It is set up. {agent.provider} has no list of models to ask for.")
        address = shown_url(asked[0]).removesuffix("/models")
        if (listed := agents.models(agent, keys.key, _TIMEOUT_S, keys.headers)) is not None:
            # Ollama adds a tag to each name, and Gemini a prefix. llama.cpp takes any name, so a miss is only advice.
            if agent.model and not any(agent.model.removeprefix("models/") in each for each in listed):
                fix = f"Check {setting}.model. It lists: {', '.join(listed[:5]) or 'nothing'}."
                return self._found("advice", f"{address} answers, but does not list {agent.model}.", fix)
            return self._found("ok", f"{address} answers.")
        status, cause = http_get(*asked)
        if status is None:
            hosted = not agent.url or providers.at(agent.url)
            fix = "Check the network and any proxy." if hosted else f"Start it, or correct {setting}.url."
            return self._found("problem", f"{address} cannot be reached: {cause}.", fix)
        if status == 401 and "@" not in (agent.url or ""):
            fix = f"Put a valid key in {secrets.FILE_NAME}, and name its variable in {setting}.apiKeyEnv."
            return self._found("problem", f"{address} refuses the key (401).", fix)
        if status >= 500:
            return self._found("problem", f"{address} answers {status}.", "Look at the server's log or status page.")
        fix = f"If its tasks fail, check {setting}.url, which usually ends in /v1, and its key."
        return self._found("advice", f"{address} answers {status}, with no list of models.", fix)

    def _retirement(self) -> Finding | None:
        provider, model = self.agent.known_provider, self.agent.model
        if not provider or not provider.library_name or not model:
            return None
        with _importing:
            from pydantic_ai.exceptions import UserError
            from pydantic_ai.providers import infer_provider_class

            try:
                profile = infer_provider_class(provider.library_name).model_profile(model.removeprefix("models/"))
            except UserError as error:
                return self._found("problem", str(error), f"Correct agents.{self.name}.model.")
        if not profile or not (plan := profile.get("deprecation")):
            return None
        day = plan.retirement_date
        over = day is not None and day <= date.today()
        message = f"{model} {'was' if over else 'is to be'} retired{f' on {day}' if day else ''}."
        if plan.rerouted_to:
            message += f" From then on, {plan.rerouted_to} answers in its place."
        fix = f"Set agents.{self.name}.model to {plan.replacement or 'a current model'}. See {plan.source_url}"
        breaks_tasks = over and self.workdirs is not None and not plan.rerouted_to
        return self._found("problem" if breaks_tasks else "advice", message, fix)


class Checked(Struct, frozen=True):
    """The latest check of an agent's server. `problem` is None if the server answered."""

    problem: str | None
    at: int


class ServerChecks:
    """Periodic checks of the model servers in use. Each runs on its own thread, so a hung server blocks nothing."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._latest: dict[str, Checked] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()

    def latest(self) -> dict[str, Checked]:
        """The recent result for each agent. This also starts the checks that are due."""
        now, names = self._state.clock(), self._needed()
        with self._lock:
            started = {name: self._start(name) for name in names if self._is_due(name, now)}
        # Wait briefly where there is no recent result, since most servers answer at once.
        deadline = time.monotonic() + _FIRST_WAIT_S
        for name, thread in started.items():
            if not self._recent(name, now):
                thread.join(deadline - time.monotonic())
        return {name: checked for name in names if (checked := self._recent(name, now))}

    def _needed(self) -> list[str]:
        store, settings = self._state.store, self._state.settings
        if settings.workers.ray_address:
            return []  # Only the nodes can tell what they reach.
        held = {hold.agent for hold in queue.holds(store)}
        models = (name for name in dict.fromkeys([*settings.agents, *held]) if settings.kind_of(name).paced)
        return [name for name in models if name in held or overview.has_work(store, name)]

    def _recent(self, name: str, now: int) -> Checked | None:
        checked = self._latest.get(name)
        return checked if checked and now - checked.at < _OUTDATED_MS else None

    def _is_due(self, name: str, now: int) -> bool:
        if name in self._threads and self._threads[name].is_alive():
            return False
        every = _LOCAL_EVERY_MS if on_loopback(self._state.settings.agents[name].url) else _REMOTE_EVERY_MS
        return name not in self._latest or abs(now - self._latest[name].at) >= every

    def _start(self, name: str) -> threading.Thread:
        thread = self._threads[name] = threading.Thread(target=self._check, args=[name], name="check", daemon=True)
        thread.start()
        return thread

    def _check(self, name: str) -> None:
        state = self._state
        # The settings may have been reloaded without this agent, or the file of keys may be unreadable for a moment.
        with suppress(KeyError, TickworkError):
            found = AgentCheck(state.directory, name, state.settings.agents[name]).run()
            problem = f"{found.message} {found.fix}" if found.level == "problem" else None
            self._latest[name] = Checked(problem, state.clock())
