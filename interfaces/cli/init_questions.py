"""What `tickwork init` asks when no flag names the agent."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ...common.errors import BadInput
from ...scheduler.setup import agents
from ...workers.providers import PROVIDERS
from ...workers.secrets import Secrets
from ...workers.specs import Agent
from .output import hint

_MODELS_SHOWN = 30


def ask_for_agent(state_dir: Path, servers: Sequence[str]) -> Agent:
    offers = agents.offers(servers, Secrets(state_dir))
    if not offers:
        hint("Found no local model server, no provider's key in the environment, and no claude or codex command.")
    hint("Which agent should run your tasks?")
    _number([*(offer.label for offer in offers), "A provider, or another OpenAI-compatible server"])
    chosen = _ask("Choice", type=click.IntRange(1, len(offers) + 1), default=1)
    if chosen <= len(offers):
        return offers[chosen - 1].agent  # type: ignore[no-any-return]
    typed = _ask(f"Its address, or one of {', '.join(agents.PROVIDERS)}").strip()
    if typed.lower() in PROVIDERS:
        return agents.model_agent(typed.lower(), None)
    return Agent(url=typed, api_key_env=agents.key_variable(typed))


def ask_for_key(state_dir: Path, agent: Agent) -> tuple[Agent, str | None]:
    if agent.provider and (key := agents.known_key(state_dir, agent)):
        return agent, key
    if agent.api_key_env is None:
        return agent, None
    key = _ask("API key (hidden; Enter for none)", default="", show_default=False, hide_input=True).strip()
    if agent.provider and not key:
        raise BadInput(f"{agent.provider} needs a key. Run `tickwork init` again when you have one.")
    return (agent, key) if key else (replace(agent, api_key_env=None), None)


def ask_for_model(names: Sequence[str]) -> str | None:
    if len(names) == 1:
        return names[0]
    if not names:
        return _ask("The server lists no model. Name one (Enter for none)", default="", show_default=False) or None
    shown = names[:_MODELS_SHOWN]
    hint("Which model?")
    _number(shown)
    if names[_MODELS_SHOWN:]:
        hint(f"  and {len(names) - _MODELS_SHOWN:,} more")
    by_number = {str(number): name for number, name in enumerate(shown, 1)}
    typed: str = _ask("Number or name", default="1").strip()
    return by_number.get(typed, typed)


def agrees(question: str) -> bool:
    return bool(_ask(f"{question} [y/N]", type=bool, default=False, show_default=False))


def _number(lines: Sequence[str]) -> None:
    for number, line in enumerate(lines, 1):
        hint(f"{number:>3}. {line}")


def _ask(question: str, **how: Any) -> Any:
    try:
        return click.prompt(question, err=True, **how)
    except click.Abort:
        hint("")
        if sys.stdin.isatty():
            raise
        raise BadInput("Nobody is there to answer. In a script, give --url, --provider, --cli or --command.") from None
