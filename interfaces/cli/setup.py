"""First steps: `tickwork init`, `service`, `telegram` and `notify`."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ...common import locks
from ...common.errors import BadInput, TickworkError
from ...scheduler.schedules.times import parse_duration
from ...scheduler.settings import config
from ...scheduler.settings.blocks import built_in_agents
from ...scheduler.setup import agents, systemd
from ...scheduler.setup.agents import Choice
from ..wording import excerpt
from .terminal import Invocation, hint, naming, printable, readable

_FLAGS = {
    "agents.default.provider": "--provider",
    "agents.default.url": "--url",
    "agents.default.command": "--command",
    "agents.default.apiKeyEnv": "--api-key-env",
}
_CODING_AGENTS = [name for name, agent in built_in_agents().items() if agent.kind().coding]
_NOT_INSTALLED = "The service is not installed: there is no"
_LONGEST_KEY = 10_000
_MODELS_SHOWN = 30


@click.command()
@click.option("--url", metavar="URL", help="An OpenAI-compatible server, or another address for --provider.")
@click.option("--provider", metavar="NAME", help=f"A hosted one, such as {', '.join(agents.PROVIDERS)}.")
@click.option("--cli", type=click.Choice(_CODING_AGENTS), help="A coding agent. Its trial is a real edit.")
@click.option("--command", metavar="CMD", help="A program that reads a message and prints a reply.")
@click.option("--model", metavar="NAME", help="Default: a local server's first, or a remote server's only one.")
@click.option("--api-key-env", metavar="NAME", help="The variable that holds the key. Its value goes to secrets.env.")
@click.option("--api-key-stdin", is_flag=True, help="Read the key from standard input.")
@click.option("--probe", multiple=True, metavar="URL", help="Look for a server here, and not on the usual ports.")
@click.option("--no-try", is_flag=True, help="Save the agent without trying a turn.")
@click.option("--service/--no-service", default=None, help="Whether to install the systemd service.")
@click.pass_obj
def init(invocation: Invocation, /, model: str | None, no_try: bool, service: bool | None, **given: Any) -> None:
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
    url, provider, cli, command = given["url"], given["provider"], given["cli"], given["command"]
    state_dir, api_key_env, api_key_stdin = invocation.state_dir, given["api_key_env"], given["api_key_stdin"]
    for flag, value in (("--url", url), ("--command", command), ("--model", model)):
        readable(value or "", flag)
    named = [value for value in (url if provider is None else provider, cli, command) if value is not None]
    asking, keyed = not named, api_key_stdin or api_key_env is not None
    if named[1:]:
        raise click.UsageError("Give only one of --cli, --command and a model's --url or --provider.")
    if (keyed and (asking or command is not None)) or (model is not None and command is not None):
        raise click.UsageError("--model, --api-key-env and --api-key-stdin go with --url, --provider or --cli.")
    choice = Choice(state_dir, model)
    if asking:
        _ask_for_agent(choice, given["probe"])
        choice.complete(_ask_for_key(choice), _ask_for_model)
    else:
        with naming(_FLAGS):
            choice.use_named(url, provider, cli, command, (api_key_env or "") if keyed else None)
        choice.complete(_read_key() if api_key_stdin else choice.known_key(required=True), None)
    if not no_try:
        _try(choice, asking=asking)
    _save(choice)
    _offer_service(state_dir, service, asking=asking)


def _read_key() -> str:
    if sys.stdin.isatty():
        key = click.prompt("API key (hidden)", hide_input=True, err=True)
    else:
        key = sys.stdin.buffer.read(_LONGEST_KEY).decode("utf-8-sig", "replace")
    if not key.strip():
        raise BadInput("--api-key-stdin found no key on standard input.")
    return key.strip()


def _try(choice: Choice, *, asking: bool) -> None:
    hint(f"Trying one turn with {choice.label} ...")
    try:
        trial = agents.try_turn(choice.state_dir, choice.agent, choice.key)
        if trial.reply:
            hint(f"It replied: {excerpt(trial.reply, 200)}")
        if trial.doubt:
            hint(f"{excerpt(trial.doubt, 300).rstrip('.')}. Tasks that need tools may not work with it.")
        if choice.agent.keyed and not trial.priced:
            hint(
                "This model has no known price, so budget.dailyUnpricedTokens bounds it, and no limit in dollars does. "
                "For those, set agents.default.inputUsdPerMtok and outputUsdPerMtok."
            )
    except TickworkError as error:
        cause = excerpt(str(error), 500)
        if not asking:
            raise TickworkError(f"{cause}\nNothing was saved. --no-try saves the agent untried.") from None
        hint(f"The turn failed: {cause}")
        if not _agrees("Save this agent anyway?"):
            raise TickworkError("Nothing was saved.") from None


def _save(choice: Choice) -> None:
    state_dir, agent, key = choice.state_dir, choice.agent, choice.key
    agents.adopt(state_dir, agent, key)
    click.echo(printable(f"The default agent is now {choice.label}. Saved in {state_dir / config.FILE}"))
    if key:
        click.echo(printable(f"Its key is {agent.api_key_env} in {state_dir / 'secrets.env'}"))
    if variable := agents.overridden(state_dir, agent, key):
        hint(f"{variable} is set to something else, and wins over what was saved. Unset it.")


def _offer_service(state_dir: Path, wanted: bool | None, *, asking: bool) -> None:
    serving = locks.alive(state_dir, locks.SERVE)
    if wanted is None and asking and not serving and shutil.which("systemctl"):
        wanted = _agrees("Install the systemd user service, so that schedules fire unattended?")
    if wanted:
        _install_unit(state_dir)
    elif not serving:
        hint("Schedules fire while `tickwork serve` runs. `tickwork service install` keeps it on.")


def _ask_for_agent(choice: Choice, servers: Sequence[str]) -> None:
    offers = choice.offers(servers)
    if not offers:
        hint("Found no local model server, no provider's key in the environment, and no claude or codex command.")
    hint("Which agent should run your tasks?")
    _number([*(offer.label for offer in offers), "A provider, or another OpenAI-compatible server"])
    chosen = _ask("Choice", type=click.IntRange(1, len(offers) + 1), default=1)
    if chosen <= len(offers):
        choice.use(offers[chosen - 1].agent)
    else:
        choice.use_typed(_ask(f"Its address, or one of {', '.join(agents.PROVIDERS)}").strip())


def _ask_for_key(choice: Choice) -> str | None:
    agent = choice.agent
    if agent.provider and (known := choice.known_key()):
        return known
    if agent.api_key_env is None:
        return None
    key: str = _ask("API key (hidden; Enter for none)", default="", show_default=False, hide_input=True).strip()
    if agent.provider and not key:
        raise BadInput(f"{agent.provider} needs a key. Run `tickwork init` again when you have one.")
    return key or None


def _ask_for_model(names: Sequence[str]) -> str | None:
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


def _agrees(question: str) -> bool:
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


def _install_unit(state_dir: Path, *, port: int | None = None, start: bool = True) -> None:
    settings = config.load(state_dir, environ={})  # as the service will see them
    systemd.write(state_dir, settings, port)
    click.echo(f"Wrote {systemd.path()}")
    _hint_lacking(state_dir, systemd.lacking(state_dir, settings))
    if start:
        systemd.start()
        click.echo("Tickwork is running. Follow its log with: journalctl --user -u tickwork -f")
        _hint_lingering()


def _hint_lacking(state_dir: Path, lacking: systemd.Lacking) -> None:
    if lacking.in_secrets:
        hint(
            f"The service will not see these variables of your shell: {', '.join(lacking.in_secrets)}. "
            f"Put keys in {state_dir / 'secrets.env'} and settings in config.json beside it."
        )
    if lacking.in_unit:
        hint(
            f"The service may lack {', '.join(lacking.in_unit)}, which your shell has. If tasks need that, run "
            "`systemctl --user edit tickwork`, enter these lines, and run `systemctl --user restart tickwork`:"
        )
        hint("\n".join(["[Service]", *map(systemd.unit_line, lacking.in_unit)]))
    if "SSH_AUTH_SOCK" in lacking.in_unit:
        hint("An SSH agent that ends with your login is gone by night. Use a lasting one, or a deploy key.")


def _hint_lingering() -> None:
    if systemd.lingering() is False:
        hint(f"{systemd.NO_LINGERING} Turn it on: loginctl enable-linger")


@click.group()
def service() -> None:
    """Run Tickwork as a systemd user service.

    \b
    Examples:
      tickwork service install
      tickwork service status
    """


@service.command()
@click.option("--port", type=click.IntRange(1, 65535), help="Default: that of the installed unit, or 8787.")
@click.option("--no-start", is_flag=True, help="Only write the unit.")
@click.pass_context
def install(ctx: click.Context, port: int | None, no_start: bool) -> None:
    """Write the unit with this shell's PATH, enable it and start it.

    Run it again after a change of PATH or tasks.stopGraceMs.
    """
    _install_unit(ctx.obj.state_dir, port=port, start=not no_start)


@service.command()
@click.pass_context
def status(ctx: click.Context) -> None:
    """Show what systemd knows of the service. Exits 1 unless it is running."""
    if not systemd.path().exists():
        raise TickworkError(f"{_NOT_INSTALLED} {systemd.path()}. Run `tickwork service install`.")
    answer = systemd.status()
    click.echo(answer.stdout, nl=False)
    click.echo(answer.stderr, nl=False, err=True)
    _hint_lingering()
    if answer.returncode:
        ctx.exit(1)


@service.command()
def uninstall() -> None:
    """Stop the service and remove its unit. Tasks and settings stay."""
    path = systemd.path()
    if not path.exists():
        hint(f"{_NOT_INSTALLED} {path}.")
        return
    stopped = systemd.uninstall()
    click.echo(f"Removed {path}")
    if not stopped:
        hint("No systemd user manager answers here, so nothing was stopped.")


@click.group()
def telegram() -> None:
    """Get reports through a Telegram bot of your own."""


@telegram.command()
@click.option("--timeout", default="5m", show_default=True, metavar="D", help="How long to wait for the code.")
@click.option("--new-token", is_flag=True, help="Ask for a token even if one is kept.")
@click.pass_obj
def pair(invocation: Invocation, timeout: str, new_token: bool) -> None:
    """Tell Tickwork which Telegram user gets its reports.

    It asks for the bot's token if there is none, and shows a code. Send that to the bot in a private chat.
    It also turns on telegram.listen, so that `serve` receives your replies and buttons there.

    \b
    Examples:
      tickwork telegram pair
      tickwork telegram pair --new-token < token.txt
    """
    from ...scheduler.setup import pairing
    from ..telegram import answer

    scheduler, patience_ms = invocation.scheduler, parse_duration(timeout, "timeout")
    token = (None if new_token else pairing.known_token(scheduler)) or _ask_for_token()
    pairing.pair(scheduler, token, patience_ms, answer, lambda line: click.echo(printable(line)))
    hint('Try it: tickwork task create --agent remind --message "Hello" --notify telegram')


def _ask_for_token() -> str:
    hint("In Telegram, send /newbot to @BotFather. It answers with the bot's token.")
    typed: str = click.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
    token = typed.removeprefix("\ufeff").strip().strip("'\"")
    if not token:
        raise BadInput("No token was given. Paste it at the prompt, pipe it in, or set TELEGRAM_BOT_TOKEN.")
    return token


@click.group()
def notify() -> None:
    """Try the channels that get reports."""


@notify.command("test")
@click.argument("name")
@click.pass_obj
def test_channel(invocation: Invocation, name: str) -> None:
    """Send one message to the channel NAME now.

    \b
    Examples:
      tickwork notify test telegram
      tickwork notify test ops
    """
    from ...scheduler.setup import pairing

    pairing.send_test(invocation.scheduler, name)
    click.echo(printable(f"Sent a test message to {name}."))
