"""`tickwork init`."""

import shlex
import shutil
import sys
from pathlib import Path

import click
from msgspec.structs import replace

from ...common import locks
from ...common.errors import BadInput, TickworkError
from ...scheduler.requests.admission import DEFAULT_AGENT
from ...scheduler.settings import config
from ...scheduler.settings.blocks import built_in_agents
from ...scheduler.setup import agents
from ...workers import providers, secrets
from ...workers.specs import CODING_PROGRAMS, Agent
from . import init_questions as questions
from .invocation import Invocation
from .output import hint, one_line, printable
from .parameters import naming, readable
from .service import install_unit

_FLAGS = {
    "agents.default.provider": "--provider",
    "agents.default.url": "--url",
    "agents.default.command": "--command",
    "agents.default.apiKeyEnv": "--api-key-env",
}
_LONGEST_KEY = 10_000


@click.command()
@click.option("--url", metavar="URL", help="An OpenAI-compatible server, or another address for --provider.")
@click.option("--provider", metavar="NAME", help=f"A hosted one, such as {', '.join(agents.PROVIDERS)}.")
@click.option("--cli", type=click.Choice(list(CODING_PROGRAMS)), help="A coding agent. Its trial is a real edit.")
@click.option("--command", metavar="CMD", help="A program that reads a message and prints a reply.")
@click.option("--model", metavar="NAME", help="Default: a local server's first, or a remote server's only one.")
@click.option("--api-key-env", metavar="NAME", help="The variable that holds the key. Its value goes to secrets.env.")
@click.option("--api-key-stdin", is_flag=True, help="Read the key from standard input.")
@click.option("--probe", multiple=True, metavar="URL", help="Look for a server here, and not on the usual ports.")
@click.option("--no-try", is_flag=True, help="Save the agent without trying a turn.")
@click.option("--service/--no-service", default=None, help="Whether to install the systemd service.")
@click.pass_obj
def init(
    invocation: Invocation,
    url: str | None,
    provider: str | None,
    cli: str | None,
    command: str | None,
    model: str | None,
    api_key_env: str | None,
    api_key_stdin: bool,
    probe: tuple[str, ...],
    no_try: bool,
    service: bool | None,
) -> None:
    """Choose the default agent, and try a turn with a tool.

    With no flags it offers what it finds: a llama.cpp, Ollama or LM Studio server, a provider's key in the
    environment, or claude or codex on the path. With --url, --provider, --cli or --command it asks nothing.

    \b
    Examples:
      tickwork init
      tickwork init --url http://127.0.0.1:11434/v1 --model qwen3
      tickwork init --provider openai --model gpt-6-luna --api-key-stdin < key.txt
      tickwork init --cli claude --service
    """
    state_dir = invocation.state_dir
    for flag, value in (("--url", url), ("--command", command), ("--model", model)):
        readable(value or "", flag)
    named = [value for value in (url if provider is None else provider, cli, command) if value is not None]
    asking, keyed = not named, api_key_stdin or api_key_env is not None
    if named[1:]:
        raise click.UsageError("Give only one of --cli, --command and a model's --url or --provider.")
    if (keyed and (asking or command is not None)) or (model is not None and command is not None):
        raise click.UsageError("--model, --api-key-env and --api-key-stdin go with --url, --provider or --cli.")
    config.load(state_dir)  # Settings that cannot be read are reported before any question.

    with naming({} if asking else _FLAGS):
        if asking:
            agent = questions.ask_for_agent(state_dir, probe or list(agents.LOCAL_SERVERS))
        else:
            agent = built_in_agents()[cli] if cli else _named_agent(url, provider, command)
            if keyed:
                agent = replace(
                    agent,
                    api_key_env=api_key_env
                    or agent.api_key_env
                    or agents.key_variable(agent.address or provider or cli or ""),
                )
        config.check_agent(DEFAULT_AGENT, replace(agent, model=model or "not chosen yet"))
    if agent.known_provider and (cause := providers.lack(agent.known_provider, agent.url)):
        raise BadInput(cause)
    agent, key = questions.ask_for_key(state_dir, agent) if asking else (agent, _key(state_dir, agent, api_key_stdin))
    agents.check_key(key)
    if agent.cli:
        agent = replace(agent, model=model)
    elif not agent.command:
        agent = _with_model(agent, key, model, asking=asking)
    agent = agents.keeping_settings(state_dir, agent)

    if not no_try:
        _try(state_dir, agent, key, asking=asking)
    _save(state_dir, agent, key)
    _offer_service(state_dir, service, asking=asking)


def _named_agent(url: str | None, provider: str | None, command: str | None) -> Agent:
    if command is not None:
        return agents.command_agent(command)
    if provider is not None:
        config.check_provider("--provider", provider := provider.lower())
    return agents.model_agent(provider, url)


def _with_model(agent: Agent, key: str | None, model: str | None, *, asking: bool) -> Agent:
    if agent.url and not agent.provider:
        agent = replace(agent, url=agents.base_url(agent.url, key))
    if not model:
        names = agents.models(agent, key) or []
        model = questions.ask_for_model(names) if asking else agents.only_model(agent, names)
    if agent.provider and not model:
        if not agents.listing_request(agent, key):
            raise BadInput(f"{agent.provider} has no list of models to choose from. Name one with --model.")
        raise BadInput(f"{agent.provider} gave no list of models. Check the key, or name a model with --model.")
    return replace(agent, model=model)


def _key(state_dir: Path, agent: Agent, from_stdin: bool) -> str | None:
    if not from_stdin:
        key = agents.known_key(state_dir, agent)
        if agent.api_key_env and not key:
            # Any other name is left out, in case the key itself was given for it.
            usual = agents.model_agent(agent.provider, agent.url).api_key_env
            name = usual if usual == agent.api_key_env else "The key's variable"
            raise BadInput(f"{name} is not set. Export it, or give the key with --api-key-stdin.")
        return key
    if sys.stdin.isatty():
        key = click.prompt("API key (hidden)", hide_input=True, err=True)
    else:
        key = sys.stdin.buffer.read(_LONGEST_KEY).decode("utf-8-sig", "replace")
    if not key.strip():
        raise BadInput("--api-key-stdin found no key on standard input.")
    return key.strip()


def _try(state_dir: Path, agent: Agent, key: str | None, *, asking: bool) -> None:
    hint(f"Trying one turn with {_label(agent)} ...")
    try:
        trial = agents.try_turn(state_dir, agent, key)
        if trial.reply:
            hint(f"It replied: {one_line(trial.reply, 200)}")
        if trial.doubt:
            hint(f"{one_line(trial.doubt, 300).rstrip('.')}. Tasks that need tools may not work with it.")
        if agent.keyed and not trial.priced:
            hint(
                "This model has no known price, so budget.dailyUnpricedTokens bounds it, and no limit in dollars does. "
                f"For those, set agents.{DEFAULT_AGENT}.inputUsdPerMtok and outputUsdPerMtok."
            )
    except TickworkError as error:
        cause = one_line(str(error), 500)
        if not asking:
            raise TickworkError(f"{cause}\nNothing was saved. --no-try saves the agent untried.") from None
        hint(f"The turn failed: {cause}")
        if not questions.agrees("Save this agent anyway?"):
            raise TickworkError("Nothing was saved.") from None


def _save(state_dir: Path, agent: Agent, key: str | None) -> None:
    agents.adopt(state_dir, agent, key)
    click.echo(printable(f"The default agent is now {_label(agent)}. Saved in {state_dir / config.FILE}"))
    if key:
        click.echo(printable(f"Its key is {agent.api_key_env} in {state_dir / secrets.FILE_NAME}"))
    if variable := agents.overridden(state_dir, agent, key):
        hint(f"{variable} is set to something else, and wins over what was saved. Unset it.")


def _offer_service(state_dir: Path, wanted: bool | None, *, asking: bool) -> None:
    serving = locks.alive(state_dir, locks.SERVE)
    if wanted is None and asking and not serving and shutil.which("systemctl"):
        wanted = questions.agrees("Install the systemd user service, so that schedules fire unattended?")
    if wanted:
        install_unit(state_dir)
    elif not serving:
        hint("Schedules fire while `tickwork serve` runs. `tickwork service install` keeps it on.")


def _label(agent: Agent) -> str:
    if agent.cli:
        return f"the coding agent {agent.cli}"
    if agent.command:
        return f"`{shlex.join(agent.command)}`"
    return f"{agent.model or 'the model'} at {agent.url or agent.provider}"
