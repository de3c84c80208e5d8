"""Read what the owner sends to the bot: by long polling on a thread of `serve`, or to learn who the owner is."""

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
from ..lifecycle.policies import backoff
from ..lifecycle.report_text import fit
from ..log import Log
from ..state import State
from . import channels
from .channels import TELEGRAM
from .messages import Undelivered
from .telegram import Bot, TelegramChat, Update

Answer = Callable[[State, Update], str]
"""Does what an update of the owner's asks, inside a transaction, and gives what to say back."""


def take(state: State, bot: Bot, update: Update, answer: Answer | None, log: Callable[[str], None]) -> str | None:
    """Its effect, its answer and the offset past it are one commit, so it takes effect exactly once.

    Gives what was said back. With no `answer`, or if it is not the owner's, the update is only passed over.
    """
    with state.store.transaction():
        outbox.note_update(state.store, bot.key, update.update_id, state.clock())
        if not answer or not update.is_from(state.settings.telegram.owner_user_id):
            return None
        said = _obey(state, update, answer, log)
        asked = update.callback_query.message if update.callback_query else update.message
        extras = Extras(answers=asked.message_id if asked else None)
        outbox.add(state.store, TELEGRAM, fit(said), state.clock(), urgent=True, extras=extras)
    state.wake_leaders()
    return said


def _obey(state: State, update: Update, answer: Answer, log: Callable[[str], None]) -> str:
    """Only a store that cannot be written has the update read again. Any other error is its answer."""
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


_POLL_S = 20
_PAUSE_S = 1.0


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
        """A poll in flight is not waited for. What it brings stays with Telegram, for the next reader."""
        with self._committing:
            self._closed.set()

    def _run(self) -> None:
        with closing(self._state.store):
            while not self._closed.is_set():
                pause_s = _PAUSE_S
                try:
                    if (bot := self._bot()) and (reading := become_reader(self._state.directory, bot)):
                        with reading:
                            self._state.store.cache_little()
                            self._read(bot.key, reading)
                except Exception as error:
                    self._log_failure(str(error))
                    pause_s = 10 * _PAUSE_S
                self._closed.wait(pause_s)

    def _bot(self) -> Bot | None:
        """The one to listen to, as the settings and the token are now."""
        return None if self._closed.is_set() else channels.bot_to_hear(self._state, self._secrets)

    def _bot_with(self, key: str) -> Bot | None:
        bot = self._bot()
        return bot if bot and bot.key == key else None

    def _read(self, key: str, reading: Lock) -> None:
        """Until the settings name another bot, or none."""
        store, failures = self._state.store, 0
        self._log.write("info", "telegram_listening")
        while bot := self._bot_with(key):
            try:
                updates = bot.poll(outbox.bot_offset(store, key, self._state.clock()), _POLL_S, reset_kinds=True)
            except Undelivered as refusal:
                failures += 1
                self._note_trouble(key, str(refusal))
                wait_ms = max(backoff(self._state.settings.tasks, failures), refusal.wait_ms)
                self._closed.wait(max(wait_ms / 1000, _PAUSE_S))
                continue
            for update in updates:
                if not self._take(key, reading, update):
                    return
            # Only a poll that ran to its timeout proves that no other program reads the bot, so clear the trouble then.
            if not updates:
                failures = 0
                self._note_trouble(key, None)
                # A server that does not hold a poll open must not be asked without pause.
                self._closed.wait(_PAUSE_S / 10)

    def _take(self, key: str, reading: Lock, update: Update) -> bool:
        """False if we stopped listening while the poll was in flight."""
        state = self._state
        with self._committing:
            if not (bot := self._bot_with(key)):
                return False
            is_code = pass_on(state.directory, reading, update)
            said = take(state, bot, update, None if is_code else self._answer, self._log_failure)
        if said and update.callback_query:
            # Telegram refuses this for an old press. The answer in the outbox says the same.
            with suppress(Undelivered):
                bot.acknowledge(update.callback_query, self._secrets.redact(said))
        return True

    def _log_failure(self, cause: str) -> None:
        self._log.write("error", "telegram_failed", error=self._secrets.redact(cause))

    def _note_trouble(self, key: str, cause: str | None) -> None:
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


_PAIRING = "telegram-pairing"
_PAIRING_POLL_S = 10
_LOOK_S = 0.1


def become_reader(directory: Path, bot: Bot) -> Lock | None:
    return Lock.take(directory, _reader_lock(bot))


def begin(directory: Path, code: str) -> Lock:
    """Publish the code for a listening `serve`. Call this before the code is shown, and hold the lock meanwhile."""
    if not (lock := Lock.take(directory, _PAIRING, patience_s=0.3)):
        raise Conflict("Another `tickwork telegram pair` is waiting for its code. Finish or stop that one.")
    lock.publish(code)
    return lock


def wait_for_code(state: State, bot: Bot, code: str, patience_s: float, answer: Answer) -> TelegramChat | None:
    """None if the time runs out. `answer` is for what the present owner sent before the code."""
    deadline = time.monotonic() + patience_s
    while not (reading := become_reader(state.directory, bot)):
        seen, _, chat = (locks.published(state.directory, _reader_lock(bot)) or "").partition(" ")
        if seen == code:
            return msgspec.json.decode(chat, type=TelegramChat)
        if time.monotonic() >= deadline:
            if cause := outbox.bot_trouble(state.store, bot.key):
                raise TickworkError(f"The code cannot be read. {cause}")
            return None
        time.sleep(_LOOK_S)
    with reading:
        return _read_until(state, bot, code, deadline, answer)


def pass_on(directory: Path, reading: Lock, update: Update) -> bool:
    """For `serve`. Whether the update has the code that a pairing waits for."""
    if (code := locks.published(directory, _PAIRING)) and (chat := _sender_of(code, update)):
        reading.publish(f"{code} {msgspec.json.encode(chat).decode()}")
        return True
    return False


def _read_until(state: State, bot: Bot, code: str, deadline: float, answer: Answer) -> TelegramChat | None:
    """Telegram forgets each update that is read past, so those that `serve` would have acted on are acted on here."""
    secrets = channels.secrets_of(state)
    listening = channels.bot_to_hear(state, secrets) is not None

    def log(cause: str) -> None:
        print(secrets.redact(cause), file=sys.stderr)

    while (left := deadline - time.monotonic()) > 0:
        for update in bot.poll(
            outbox.bot_offset(state.store, bot.key, state.clock()), min(math.ceil(left), _PAIRING_POLL_S)
        ):
            chat = _sender_of(code, update)
            take(state, bot, update, answer if listening and not chat else None, log)
            if chat:
                return chat
    return None


def _sender_of(code: str, update: Update) -> TelegramChat | None:
    """It may be typed, or come through a start link."""
    message = update.message
    return message.chat if message and message.chat.type == "private" and code in message.text.upper().split() else None


def _reader_lock(bot: Bot) -> str:
    return f"telegram-{bot.key}"
