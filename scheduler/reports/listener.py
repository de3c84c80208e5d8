"""Receive the bot's updates by long polling: on a thread of `serve`, or in `telegram pair` to find the owner."""

import math
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from ...common import locks
from ...common.errors import Conflict, StoreError, TickworkError
from ...common.locks import Lock
from ...store import outbox
from ...store.outbox import Extras
from ..lifecycle.notices import fit
from ..lifecycle.policies import backoff
from ..log import Log
from ..state import State
from . import channels
from .channels import TELEGRAM
from .messages import Undelivered
from .telegram import Bot, TelegramChat, Update

Answer = Callable[[State, Update], str]
"""Handles an update from the owner, inside a transaction, and returns the text to send back."""

_POLL_S = 20
_PAUSE_S = 1.0

_PAIRING = "telegram-pairing"
_PAIRING_POLL_S = 10
_CHECK_EVERY_S = 0.1


def _handle(state: State, bot: Bot, update: Update, answer: Answer | None, log: Callable[[str], None]) -> str | None:
    """Commit an update's effect, the bot's answer and the new offset together, so that it takes effect exactly once.

    Returns the bot's answer. With no `answer` handler, or if the update is not the owner's, only the offset moves.
    """
    with state.store.transaction():
        outbox.note_update(state.store, bot.key, update.update_id, state.clock())
        if not answer or not update.is_from(state.settings.telegram.owner_user_id):
            return None
        said = _run_handler(state, update, answer, log)
        asked = update.callback_query.message if update.callback_query else update.message
        extras = Extras(answers=asked.message_id if asked else None)
        outbox.add(state.store, TELEGRAM, fit(said), state.clock(), urgent=True, extras=extras)
    state.wake_leaders()
    return said


def _run_handler(state: State, update: Update, answer: Answer, log: Callable[[str], None]) -> str:
    """Run the handler. A StoreError makes the update be read again. Any other error rolls back and is the answer."""
    try:
        with state.store.transaction():
            return answer(state, update)
    except StoreError:
        raise
    except TickworkError as error:
        return str(error)
    except Exception as error:
        log(repr(error))
        return "That failed, and nothing was changed. The log of `tickwork serve` says why."


class Listener:
    def __init__(self, state: State, log: Log, answer: Answer) -> None:
        self._state = state
        self._log = log
        self._answer = answer
        self._secrets = channels.secrets_of(state)
        self._closed = threading.Event()
        self._committing = threading.Lock()
        threading.Thread(target=self._run, name="telegram", daemon=True).start()

    def close(self) -> None:
        """Stop without waiting for the current poll. Telegram keeps its updates for the next reader."""
        with self._committing:
            self._closed.set()

    def _run(self) -> None:
        with closing(self._state.store):
            while not self._closed.is_set():
                pause_s = _PAUSE_S
                try:
                    if (bot := self._bot()) and (reader_lock := Lock.take(self._state.directory, _lock_name(bot))):
                        with reader_lock:
                            self._state.store.cache_little()
                            self._read(bot.key, reader_lock)
                except Exception as error:
                    self._log_failure(str(error))
                    pause_s = 10 * _PAUSE_S
                self._closed.wait(pause_s)

    def _bot(self, key: str | None = None) -> Bot | None:
        """The bot to listen to, by the current settings and token. With a `key`, only if it is still that bot."""
        bot = None if self._closed.is_set() else channels.bot_to_poll(self._state, self._secrets)
        return bot if bot and key in (None, bot.key) else None

    def _read(self, key: str, reader_lock: Lock) -> None:
        """Poll until the settings name another bot, or none."""
        store, failures = self._state.store, 0
        self._log.write("info", "telegram_listening")
        while bot := self._bot(key):
            try:
                updates = bot.poll(outbox.bot_offset(store, key, self._state.clock()), _POLL_S, reset_kinds=True)
            except Undelivered as refusal:
                failures += 1
                self._record_error(key, str(refusal))
                wait_ms = max(backoff(self._state.settings.tasks, failures), refusal.wait_ms)
                self._closed.wait(max(wait_ms / 1000, _PAUSE_S))
                continue
            for update in updates:
                if not self._receive(key, reader_lock, update):
                    return
            # Only a poll that runs to its timeout proves that no other program reads the bot, so clear the error then.
            if not updates:
                failures = 0
                self._record_error(key, None)
                # Avoid a busy loop against a server that answers each poll at once.
                self._closed.wait(_PAUSE_S / 10)

    def _receive(self, key: str, reader_lock: Lock, update: Update) -> bool:
        """Handle one update. False if the listener was closed, or the bot changed, during the poll."""
        state = self._state
        with self._committing:
            if not (bot := self._bot(key)):
                return False
            is_code = _forward_code(state.directory, reader_lock, update)
            said = _handle(state, bot, update, None if is_code else self._answer, self._log_failure)
        if said and update.callback_query:
            # Telegram refuses to acknowledge an old press. The answer in the outbox has the same text.
            with suppress(Undelivered):
                bot.acknowledge(update.callback_query, self._secrets.redact(said))
        return True

    def _log_failure(self, cause: str) -> None:
        self._log.write("error", "telegram_failed", error=self._secrets.redact(cause))

    def _record_error(self, key: str, cause: str | None) -> None:
        store = self._state.store
        with self._committing:
            if self._closed.is_set() or cause == outbox.bot_trouble(store, key):
                return
            with store.transaction():
                outbox.set_bot_trouble(store, key, cause)
        if cause:
            self._log.write("error", "telegram_unheard", error=cause)
        else:
            self._log.write("info", "telegram_listening")


def begin(directory: Path, code: str) -> Lock:
    """Publish the pairing code to a listening `serve`. Call this before showing the code, and keep the lock."""
    if not (lock := Lock.take(directory, _PAIRING, patience_s=0.3)):
        raise Conflict("Another `tickwork telegram pair` is waiting for its code. Finish or stop that one.")
    lock.publish(code)
    return lock


def wait_for_code(state: State, bot: Bot, code: str, patience_s: float, answer: Answer) -> TelegramChat | None:
    """The chat that sends the code, or None on timeout. `answer` handles what the current owner sends meanwhile."""
    deadline = time.monotonic() + patience_s
    while not (reader_lock := Lock.take(state.directory, _lock_name(bot))):
        seen, _, chat = (locks.published(state.directory, _lock_name(bot)) or "").partition(" ")
        if seen == code:
            return msgspec.json.decode(chat, type=TelegramChat)
        if time.monotonic() >= deadline:
            if cause := outbox.bot_trouble(state.store, bot.key):
                raise TickworkError(f"The code cannot be read. {cause}")
            return None
        time.sleep(_CHECK_EVERY_S)
    with reader_lock:
        return _poll_for_code(state, bot, code, deadline, answer)


def _forward_code(directory: Path, reader_lock: Lock, update: Update) -> bool:
    """If the update has the code that `telegram pair` waits for, publish its sender to that command and return True."""
    if (code := locks.published(directory, _PAIRING)) and (chat := _sender_of(code, update)):
        reader_lock.publish(f"{code} {msgspec.json.encode(chat).decode()}")
        return True
    return False


def _poll_for_code(state: State, bot: Bot, code: str, deadline: float, answer: Answer) -> TelegramChat | None:
    """Poll for the code. Telegram forgets the updates that are read, so handle the others as `serve` would have."""
    secrets = channels.secrets_of(state)
    listening = channels.bot_to_poll(state, secrets) is not None

    def log(cause: str) -> None:
        print(secrets.redact(cause), file=sys.stderr)

    while (left := deadline - time.monotonic()) > 0:
        offset = outbox.bot_offset(state.store, bot.key, state.clock())
        for update in bot.poll(offset, min(math.ceil(left), _PAIRING_POLL_S)):
            chat = _sender_of(code, update)
            _handle(state, bot, update, answer if listening and not chat else None, log)
            if chat:
                return chat
    return None


def _sender_of(code: str, update: Update) -> TelegramChat | None:
    """The private chat that sent the pairing code, whether typed or through a start link."""
    message = update.message
    return message.chat if message and message.chat.type == "private" and code in message.text.upper().split() else None


def _lock_name(bot: Bot) -> str:
    return f"telegram-{bot.key}"
