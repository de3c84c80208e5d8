"""`tickwork telegram` and `tickwork notify`: set up and try the channels that get reports."""

import os
import sys
from secrets import choice
from typing import TYPE_CHECKING

import click

from ...common.errors import BadInput, TickworkError
from ...scheduler.schedules.times import format_duration, parse_duration
from ...scheduler.settings import config
from ...workers import secrets
from .invocation import Invocation
from .output import hint, printable

if TYPE_CHECKING:
    from ...scheduler.reports.telegram import Bot
    from ...scheduler.state import State

_CODE_LETTERS = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"
_CODE_LENGTH = 8
_PAIRED = (
    "Paired. Tickwork sends its reports to this chat. "
    "While `tickwork serve` runs, you can reply to a report to continue its task, or send /status."
)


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
    It also turns on telegram.listen, so that `serve` hears your replies and buttons there.

    \b
    Examples:
      tickwork telegram pair
      tickwork telegram pair --new-token < token.txt
    """
    from ...scheduler.reports.messages import Message
    from ...scheduler.reports.telegram import TOKEN, Bot

    state, patience_ms = invocation.scheduler.state, parse_duration(timeout, "timeout")
    api_url, known = state.settings.telegram.api_url, secrets.Secrets(state.directory).get(TOKEN)
    token = known if known and not new_token else _ask_for_token()
    bot = Bot(api_url, token)
    username = bot.username()
    # A service does not see this shell's variables.
    if secrets.read(state.directory).get(TOKEN) != token:
        secrets.write(state.directory, TOKEN, token)
        hint(f"The token is kept in {state.directory / secrets.FILE_NAME}.")
    if os.environ.get(TOKEN, "").strip() not in ("", token):
        hint(f"This shell has another {TOKEN}, which comes first. Unset it.")
    owner = _wait_for_owner(state, bot, username, patience_ms)
    config.update(state.directory, "telegram.ownerUserId", owner)
    config.update(state.directory, "telegram.listen", True)
    state.wake_leaders()
    Bot(api_url, token, owner).send(Message(_PAIRED))
    hint('Try it: tickwork task create --agent remind --message "Hello" --notify telegram')


def _ask_for_token() -> str:
    hint("In Telegram, send /newbot to @BotFather. It answers with the bot's token.")
    typed: str = click.prompt("Token", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
    token = typed.removeprefix("\ufeff").strip().strip("'\"")
    if not token:
        raise BadInput("No token was given. Paste it at the prompt, pipe it in, or set TELEGRAM_BOT_TOKEN.")
    return token


def _wait_for_owner(state: "State", bot: "Bot", username: str, patience_ms: int) -> int:
    from ...scheduler.reports import listener
    from ..telegram import answer

    code = "".join(choice(_CODE_LETTERS) for _ in range(_CODE_LENGTH))
    with listener.begin(state.directory, code):
        click.echo(printable(f"Send this code to @{username} in a private chat: {code}"))
        click.echo(printable(f"Or open https://t.me/{username}?start={code}"))
        chat = listener.wait_for_code(state, bot, code, patience_ms / 1000, answer)
    if not chat:
        raise TickworkError(f"No private chat sent the code in {format_duration(patience_ms)}. Run this again.")
    click.echo(printable(f"Paired with {chat.first_name or 'the user'} ({chat.id})."))
    return chat.id


@click.group()
def notify() -> None:
    """Try the channels that get reports."""


@notify.command()
@click.argument("name")
@click.pass_obj
def test(invocation: Invocation, name: str) -> None:
    """Send one message to the channel NAME now.

    \b
    Examples:
      tickwork notify test telegram
      tickwork notify test ops
    """
    from ...scheduler.reports import channels

    channels.send_test(invocation.scheduler.state, name)
    click.echo(printable(f"Sent a test message to {name}."))
