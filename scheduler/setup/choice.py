"""The steps of `tickwork init`, from the owner's words to a saved `default` agent. The caller asks the questions."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from ...common.errors import BadInput
from ...workers import providers
from ...workers.secrets import Secrets
from ...workers.specs import Agent
from ..requests.admission import DEFAULT_AGENT
from ..settings import config
from ..settings.blocks import built_in_agents
from . import agents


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
        if agent.cli:
            return f"the coding agent {agent.cli}"
        if agent.command:
            return f"`{shlex.join(agent.command)}`"
        return f"{agent.model or 'the model'} at {agent.url or agent.provider}"

    def offers(self, servers: Sequence[str]) -> list[agents.Offer]:
        return agents.offers(servers or list(agents.LOCAL_SERVERS), Secrets(self.state_dir))

    def use(self, agent: Agent) -> None:
        config.check_agent(DEFAULT_AGENT, replace(agent, model=self._model or "not chosen yet"))
        if agent.known_provider and (cause := providers.lack(agent.known_provider, agent.url)):
            raise BadInput(cause)
        self.agent = agent

    def use_typed(self, text: str) -> None:
        """`text` is a provider's name or a server's address."""
        if text.lower() in providers.PROVIDERS:
            self.use(agents.model_agent(text.lower(), None))
        else:
            self.use(Agent(url=text, api_key_env=agents.key_variable(text)))

    def use_named(
        self, url: str | None, provider: str | None, cli: str | None, command: str | None, key_variable: str | None
    ) -> None:
        """An empty `key_variable` means that there is a key, and that any fitting variable may hold it."""
        if provider is not None:
            config.check_provider("--provider", provider := provider.lower())
        if cli:
            agent = built_in_agents()[cli]
        else:
            agent = agents.model_agent(provider, url) if command is None else agents.command_agent(command)
        if key_variable is not None:
            fitting = agent.api_key_env or agents.key_variable(agent.address or provider or cli or "")
            agent = replace(agent, api_key_env=key_variable or fitting)
        self.use(agent)

    def known_key(self, *, required: bool = False) -> str | None:
        """From the environment or secrets.env."""
        agent, key = self.agent, agents.known_key(self.state_dir, self.agent)
        if required and agent.api_key_env and not key:
            # Any other name is left out, in case the key itself was given for it.
            usual = agents.model_agent(agent.provider, agent.url).api_key_env
            name = usual if usual == agent.api_key_env else "The key's variable"
            raise BadInput(f"{name} is not set. Export it, or give the key with --api-key-stdin.")
        return key

    def complete(self, key: str | None, pick_model: Callable[[Sequence[str]], str | None] | None) -> None:
        """Take the key, and settle the address and the model. `pick_model` is given the names that the server lists."""
        agents.check_key(key)
        agent, model = self.agent if key else replace(self.agent, api_key_env=None), self._model
        if agent.url and not agent.provider:
            agent = replace(agent, url=agents.base_url(agent.url, key))
        if not (model or agent.cli or agent.command):
            names = agents.models(agent, key) or []
            model = pick_model(names) if pick_model else agents.only_model(agent, names)
        if agent.provider and not model:
            if not agents.listing_request(agent, key):
                raise BadInput(f"{agent.provider} has no list of models to choose from. Name one with --model.")
            raise BadInput(f"{agent.provider} gave no list of models. Check the key, or name a model with --model.")
        self.agent, self.key = agents.keeping_settings(self.state_dir, replace(agent, model=model)), key
