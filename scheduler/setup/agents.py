"""The steps of `tickwork init`: find candidates for the `default` agent, test one, and save it. The CLI prompts."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...common.errors import BadInput, TickworkError
from ...common.limits import MODEL_ANSWER_BYTES
from ...common.records import NewTask
from ...workers import providers, secrets
from ...workers.secrets import Secrets
from ...workers.specs import Agent, on_loopback
from .. import outbound
from ..requests.admission import DEFAULT_AGENT
from ..service import Scheduler
from ..settings import config
from ..settings.blocks import DEFAULT_URL, Settings, TaskSettings, WorkerSettings, built_in_agents

LOCAL_SERVERS = {
    DEFAULT_URL: "llama.cpp",
    "http://127.0.0.1:11434/v1": "Ollama",
    "http://127.0.0.1:1234/v1": "LM Studio",
}
PROVIDERS = {name: Agent(provider=name, api_key_env=each.key_variable) for name, each in providers.OFFERED.items()}

_PROBE_S = 2
_PATIENCE_S = 10

_GREETING = "Say hello in five words or fewer."
_WITH_A_TOOL = "List the files in the working directory. Then say hello in five words or fewer."
_AN_EDIT = "Create the file hello.txt, with the word hello in it. Then say so in five words or fewer."
# A local server may have to load its model first.
_TRIAL_MS = 180_000
_TRIAL_STEPS = 4


class Offer(Struct):
    label: str
    agent: Agent


class Trial(NamedTuple):
    reply: str
    doubt: str | None
    """A warning, if the test suggests that tasks with tools will not work."""
    priced: bool = True


class _Model(Struct):
    id: str


class _Listing(Struct):
    # Ollama sends null while it has no model.
    data: list[_Model] | None


class Choice:
    """The agent that the owner has chosen, and its key. First call `use_named`, `use_typed` or `use`."""

    def __init__(self, state_dir: Path, model: str | None) -> None:
        config.load(state_dir)  # Settings that cannot be read are reported before any question.
        self.state_dir = state_dir
        self.agent = Agent()
        self.key: str | None = None
        self._model = model

    @property
    def label(self) -> str:
        agent = self.agent
        if agent.kind().coding:
            return f"the coding agent {agent.cli}"
        if agent.command:
            return f"`{shlex.join(agent.command)}`"
        return f"{agent.model or 'the model'} at {agent.url or agent.provider}"

    def offers(self, servers: Sequence[str]) -> list[Offer]:
        """The agents that this machine could use. Only `servers`, or the usual local ones, are contacted."""
        servers, known = servers or list(LOCAL_SERVERS), Secrets(self.state_dir)
        with ThreadPoolExecutor() as threads:
            listed = threads.map(lambda url: models(Agent(url=url), None, _PROBE_S), servers)
        found = [
            Offer(f"{LOCAL_SERVERS.get(url, 'The server')} at {url}", Agent(url=url))
            for url, names in zip(servers, listed, strict=True)
            if names is not None
        ]
        for name, agent in PROVIDERS.items():
            if known.get(agent.api_key_env or ""):
                found.append(Offer(f"{name}, with the key in {agent.api_key_env}", agent))
        return found + [
            Offer(f"The coding agent {name}", agent)
            for name, agent in built_in_agents().items()
            if agent.kind().coding and shutil.which(name)
        ]

    def use(self, agent: Agent) -> None:
        config.check_agent(DEFAULT_AGENT, replace(agent, model=self._model or "not chosen yet"))
        if agent.known_provider and (cause := providers.lack(agent.known_provider, agent.url)):
            raise BadInput(cause)
        self.agent = agent

    def use_typed(self, text: str) -> None:
        """`text` is a provider's name or a server's address."""
        if text.lower() in providers.PROVIDERS:
            self.use(_model_agent(text.lower(), None))
        else:
            self.use(Agent(url=text, api_key_env=key_variable(text)))

    def use_named(
        self, url: str | None, provider: str | None, cli: str | None, command: str | None, variable: str | None
    ) -> None:
        """Choose by the flags of `init`. An empty `variable` means that a key is given without a variable's name."""
        if provider is not None:
            config.check_provider("--provider", provider := provider.lower())
        if cli:
            agent = built_in_agents()[cli]
        else:
            agent = _model_agent(provider, url) if command is None else _command_agent(command)
        if variable is not None:
            fitting = agent.api_key_env or key_variable(agent.address or provider or cli or "")
            agent = replace(agent, api_key_env=variable or fitting)
        self.use(agent)

    def known_key(self, *, required: bool = False) -> str | None:
        """The agent's key, from the environment or secrets.env."""
        agent, key = self.agent, _known_key(self.state_dir, self.agent)
        if required and agent.api_key_env and not key:
            # Show only the usual name, since the owner may have typed the key itself as the variable's name.
            usual = _model_agent(agent.provider, agent.url).api_key_env
            name = usual if usual == agent.api_key_env else "The key's variable"
            raise BadInput(f"{name} is not set. Export it, or give the key with --api-key-stdin.")
        return key

    def complete(self, key: str | None, pick_model: Callable[[Sequence[str]], str | None] | None) -> None:
        """Set the key, and settle the address and the model. `pick_model` gets the models that the server lists."""
        if key and not (key.isascii() and key.isprintable()):
            raise BadInput("The key holds a line break or a character that no key has. Give it alone, on one line.")
        agent = replace(self.agent, model=self._model, api_key_env=self.agent.api_key_env if key else None)
        if agent.url and not agent.provider:
            # People often give an address with `/chat/completions` on the end, or without its `/v1`.
            url = agent.url.strip().rstrip("/").removesuffix("/chat/completions")
            lacks_v1 = not urlsplit(url).path and models(Agent(url=f"{url}/v1"), key) is not None
            agent.url = url + "/v1" * lacks_v1
        if not agent.model and agent.kind().paced:
            names = models(agent, key) or []
            agent.model = pick_model(names) if pick_model else _only_model(agent, names)
        if agent.provider and not agent.model:
            if not listing_request(agent, key):
                raise BadInput(f"{agent.provider} has no list of models to choose from. Name one with --model.")
            raise BadInput(f"{agent.provider} gave no list of models. Check the key, or name a model with --model.")
        # Choosing the same agent again, as for a new key, keeps its prices and limits.
        present = config.load(self.state_dir, environ={}).agents[DEFAULT_AGENT]
        if _identity(present) == _identity(agent):
            agent = replace(present, provider=agent.provider, url=agent.url, api_key_env=agent.api_key_env)
        self.agent, self.key = agent, key


def _model_agent(provider: str | None, url: str | None) -> Agent:
    """A model's agent. If the provider or the url is a known one, it reads its key from the usual variable."""
    try:
        known = providers.PROVIDERS[provider] if provider else providers.at(url or "")
    except ValueError:
        known = None  # The check of the agent says what is wrong with the url.
    return Agent(provider=provider, url=url, api_key_env=known.key_variable if known else None)


def listing_request(
    agent: Agent, key: str | None, headers: Mapping[str, str] = {}
) -> tuple[str, dict[str, str]] | None:
    """The address and headers that ask for the agent's list of models. None if its provider has no such route."""
    provider = agent.known_provider or providers.at(agent.url or "")
    if provider and (provider.extra or not provider.url):
        return None
    parts = urlsplit(f"{provider.base(agent.url)}{provider.path}" if provider else agent.url or "")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    sent = {"authorization": f"Bearer {key}"} if key else {}
    if key and provider is providers.OFFERED["anthropic"]:
        sent = {"x-api-key": key, "anthropic-version": "2023-06-01"}
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=f"{path}/models").geturl()
    return address, sent | dict(headers)


def models(
    agent: Agent, key: str | None, timeout_s: float = _PATIENCE_S, headers: Mapping[str, str] = {}
) -> list[str] | None:
    """The chat models that the agent's server lists, or None if it gives no list."""
    try:
        if not (asked := listing_request(agent, key, headers)):
            return None
        status, body = outbound.request(*asked, timeout_s=timeout_s, most=MODEL_ANSWER_BYTES)
        listing = msgspec.json.decode(body, type=_Listing)
    except (OSError, ValueError, HTTPException, RecursionError, msgspec.DecodeError):
        return None
    names = [model.id.removeprefix("models/") if agent.provider else model.id for model in listing.data or ()]
    return [name for name in names if "embed" not in name.lower()] if status < 300 else None


def _only_model(agent: Agent, names: Sequence[str]) -> str | None:
    """The model to use without asking. A paid server's models differ too much in price to pick one of several."""
    provider = agent.known_provider
    if names[1:] and (not on_loopback(agent.address) or (provider and not provider.free)):
        raise BadInput(f"The server has {len(names):,} models, such as {', '.join(names[:5])}. Name one with --model.")
    return names[0] if names else None


def _command_agent(command: str) -> Agent:
    try:
        program, *arguments = shlex.split(command) or [""]
    except ValueError as error:
        raise BadInput(f"--command cannot be split into words: {str(error).lower()}.") from None
    # Each task has a directory of its own, where a relative path would find another program or none.
    if "/" in program:
        program = str(Path(os.path.expanduser(program)).absolute())  # noqa: PTH111 (keeps `~nobody`)
    return Agent(command=(program, *arguments))


def _identity(agent: Agent) -> object:
    provider = agent.known_provider
    return provider, provider.base(agent.url) if provider else agent.url, agent.model, agent.command, agent.cli


def key_variable(url: str) -> str:
    """A key variable for this server alone. A shared one would let `serve` send a new key to the old server."""
    server = url.strip().split("://", 1)[-1].partition("/")[0].rpartition("@")[2]
    return f"API_KEY_{re.sub('[^A-Z0-9]+', '_', server.upper())}"


def _known_key(state_dir: Path, agent: Agent) -> str | None:
    return Secrets(state_dir).get(agent.api_key_env) if agent.api_key_env else None


def try_turn(state_dir: Path, agent: Agent, key: str | None) -> Trial:
    """Run a test turn in a temporary store, so that a running `serve` cannot take it and nothing is left behind."""
    settings = Settings(
        agents=built_in_agents() | {DEFAULT_AGENT: agent},
        tasks=TaskSettings(hold_ms=1000),
        workers=WorkerSettings(count=1),
    )
    # Keys reach the worker through the environment, so that none is copied to a temporary file.
    before = dict(os.environ)
    if not agent.kind().coding:
        os.environb.update({name.encode(): value.encode() for name, value in Secrets(state_dir).from_file().items()})
    if agent.api_key_env and key:
        os.environ[agent.api_key_env] = key
    try:
        with (
            TemporaryDirectory(prefix="tickwork-") as root,
            Scheduler(Path(root, "state"), settings=settings) as trying,
        ):
            if agent.kind().coding:
                return _edit_trial(trying, Path(root, "work"))
            return _trial(trying, Path(root, "work"), tools=agent.kind(DEFAULT_AGENT).tools)
    finally:
        os.environ.clear()
        os.environ.update(before)


def _trial(scheduler: Scheduler, workdir: Path, *, tools: bool) -> Trial:
    new = NewTask(user_message=_GREETING, max_attempts=1, timeout_ms=_TRIAL_MS)
    if tools:
        workdir.mkdir()
        (workdir / "hello.txt").touch()
        new = replace(new, user_message=_WITH_A_TOOL, allow=("read",), workdir=str(workdir), max_steps=_TRIAL_STEPS)
    task = scheduler.wait(scheduler.create(new).id)
    runs = scheduler.runs(task.id).items
    priced = not tools or any(run.cost_usd is not None for run in runs)
    # These failures still show that the server and the key work, and the model may do for plain prompts.
    if task.last_error_category in ("gave_up", "steps", "grammar"):
        return Trial("", task.last_error, priced)
    if task.status != "completed":
        raise TickworkError(task.last_error or f"The turn ended {task.status}.")
    called = any(step.role == "tool" for run in runs for step in scheduler.steps(run))
    doubt = "The model called no tool, or its server takes none." if tools and not called else None
    return Trial(task.result or "", doubt, priced)


def _edit_trial(scheduler: Scheduler, workdir: Path) -> Trial:
    """Have a coding agent make a real edit in a new repository, as a nightly job would."""
    from ...workers.turn.sandbox import bubblewrap
    from ...workers.worktrees.repository import Git

    Git()("init", workdir)
    grants, doubt = None, None
    try:
        bubblewrap()
    except BadInput as error:
        grants, doubt = ("read", "write"), str(error)
    new = NewTask(
        user_message=_AN_EDIT, workdir=str(workdir), worktree=True, allow=grants, max_attempts=1, timeout_ms=_TRIAL_MS
    )
    task = scheduler.wait(scheduler.create(new).id)
    if task.status != "completed":
        raise TickworkError(task.last_error or f"The turn ended {task.status}.")
    if not scheduler.runs(task.id).items[0].branch:
        raise TickworkError(f"It was asked to make a file, and made none. It replied: {task.result}")
    return Trial(task.result or "", doubt)


def adopt(state_dir: Path, agent: Agent, key: str | None) -> None:
    """Save the agent and its key. The key is saved even if the shell has it, since a service would not see it there."""
    if agent.api_key_env and key:
        secrets.write(state_dir, agent.api_key_env, key)
    defaults = msgspec.to_builtins(Agent())
    chosen = {name: value for name, value in msgspec.to_builtins(agent).items() if value != defaults[name]}
    config.update(state_dir, f"agents.{DEFAULT_AGENT}", chosen)


def overridden(state_dir: Path, agent: Agent, key: str | None) -> str | None:
    """The variables that would win over what `adopt` wrote, if there are any."""
    if config.load(state_dir).agents[DEFAULT_AGENT] != agent:
        return "TICKWORK_AGENTS_DEFAULT_*"
    return agent.api_key_env if key and _known_key(state_dir, agent) != key else None
