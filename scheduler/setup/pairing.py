"""Set up the channels that get reports: pair a Telegram bot with its owner, and send a test message."""

import os
from collections.abc import Callable
from contextlib import closing
from secrets import choice

from ...common.errors import TickworkError
from ...store import outbox
from ...workers import secrets
from ..reports import channels, listener
from ..reports.messages import OutgoingMessage
from ..reports.telegram import TOKEN, Bot
from ..schedules.times import format_duration
from ..service import Scheduler
from ..settings import config

_CODE_LETTERS = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"
_CODE_LENGTH = 8
_PAIRED = (
    "Paired. Tickwork sends its reports to this chat. "
    "While `tickwork serve` runs, you can reply to a report to continue its task, or send /status."
)


def known_token(scheduler: Scheduler) -> str | None:
    return secrets.Secrets(scheduler.directory).get(TOKEN)


def pair(
    scheduler: Scheduler, token: str, patience_ms: int, answer: listener.Answer, show: Callable[[str], None]
) -> None:
    """Save the token, `show` a code, and make whoever sends that code to the bot its owner."""
    directory, api_url = scheduler.directory, scheduler.settings.telegram.api_url
    bot = Bot(api_url, token)
    username = bot.username()
    # A service does not see this shell's variables.
    if secrets.read(directory).get(TOKEN) != token:
        secrets.write(directory, TOKEN, token)
        scheduler.note(f"The token is kept in {directory / secrets.FILE_NAME}.")
    if os.environ.get(TOKEN, "").strip() not in ("", token):
        scheduler.note(f"This shell has another {TOKEN}, which comes first. Unset it.")
    code = "".join(choice(_CODE_LETTERS) for _ in range(_CODE_LENGTH))
    with listener.begin(directory, code):
        show(f"Send this code to @{username} in a private chat: {code}")
        show(f"Or open https://t.me/{username}?start={code}")
        chat = listener.wait_for_code(scheduler.state, bot, code, patience_ms / 1000, answer)
    if not chat:
        raise TickworkError(f"No private chat sent the code in {format_duration(patience_ms)}. Run this again.")
    show(f"Paired with {chat.first_name or 'the user'} ({chat.id}).")
    config.update(directory, "telegram.ownerUserId", chat.id)
    config.update(directory, "telegram.listen", True)
    scheduler.state.wake_leaders()
    Bot(api_url, token, chat.id).send(OutgoingMessage(_PAIRED))


def send_test(scheduler: Scheduler, name: str) -> None:
    state = scheduler.state
    with closing(channels.connect(state, name)) as channel:
        channel.send(OutgoingMessage("This is a test from Tickwork. Reports arrive here."))
    with state.store.transaction():
        outbox.note_working(state.store, name, state.clock())
