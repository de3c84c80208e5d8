"""Open a channel by its name. Apprise runs in a child process, to keep its memory out of the leader."""

import json
import subprocess
import sys
import threading
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from ...common.errors import BadInput, TickworkError
from ...workers.secrets import Secrets
from ..requests.admission import check_channel
from ..settings import config
from ..settings.blocks import Settings
from ..state import State
from .messages import OutgoingMessage, Undelivered
from .telegram import TOKEN, Bot

_TIMEOUT_S = 90
_CAUSES = {
    "url": "Apprise does not accept its URL",
    "connection": "the connection to its service failed",
    "unknown": "its service did not take the message",
    None: f"Apprise ended, or gave no answer in {_TIMEOUT_S} s",
}

TELEGRAM = "telegram"


class AppriseChannel:
    def __init__(self, name: str, url: str, environment: dict[str, str]) -> None:
        self._name = name
        self._url = url
        self._child = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("apprise_script.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: value.encode(errors="surrogateescape") for name, value in environment.items()},
            start_new_session=True,
        )

    def send(self, message: OutgoingMessage) -> int:
        """Returns 0, since Apprise gives a message no id. A file is dropped if the service takes none."""
        self._ask(message.text, message.file)
        return 0

    def check(self) -> None:
        self._ask(None)

    def close(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()

    def _ask(self, text: str | None, file: tuple[str, str] | None = None) -> None:
        child, answer = self._child, None
        assert child.stdin and child.stdout
        limit = threading.Timer(_TIMEOUT_S, child.kill)
        limit.daemon = True
        limit.start()
        try:
            with suppress(OSError, ValueError):
                child.stdin.write(json.dumps([self._url, text, file]).encode() + b"\n")
                child.stdin.flush()
                answer = json.loads(child.stdout.readline())
        finally:
            limit.cancel()
        if answer != "ok":
            status = answer if isinstance(answer, int) else None
            cause = f"its service answered {status}" if status else _CAUSES[answer]
            raise Undelivered(f"The channel {self._name} failed: {cause}. Check channels.{self._name}.", status=status)


Channel = Bot | AppriseChannel


def secrets_of(state: State) -> Secrets:
    return Secrets(state.directory, state.settings.secret_names, settings=msgspec.to_builtins(state.settings))


def is_telegram(settings: Settings, name: str) -> bool:
    """Whether the name means the paired bot. An Apprise channel in the settings may be called `telegram` too."""
    return name == TELEGRAM and name not in settings.channels


def connect(state: State, name: str) -> Channel:
    """Open a channel. The caller closes it."""
    try:
        check_channel(state, name)
    except BadInput:
        # The channel may have been set up since this process read its settings.
        state = replace(state, settings=config.load(state.directory))
        check_channel(state, name)
    settings, secrets = state.settings, secrets_of(state)
    if name in settings.channels:
        return AppriseChannel(name, settings.channels[name], secrets.environment(tool=True))
    return Bot(settings.telegram.api_url, secrets.get(TOKEN) or "", settings.telegram.owner_user_id)


def bot_to_poll(state: State, secrets: Secrets) -> Bot | None:
    """The paired bot, if there is one and `telegram.listen` is on."""
    telegram = state.settings.telegram
    wanted = telegram.listen and telegram.owner_user_id is not None and is_telegram(state.settings, TELEGRAM)
    token = secrets.get(TOKEN) if wanted else None
    return Bot(telegram.api_url, token, telegram.owner_user_id) if token else None


def check(state: State, name: str) -> str | None:
    """What is wrong with a channel, as far as can be seen without sending a message."""
    try:
        with closing(connect(state, name)) as channel:
            channel.check()
    except TickworkError as error:
        return str(error)
    return None
