"""A client of Telegram's Bot API, and the updates that a bot is sent."""

import hashlib
from http.client import HTTPException
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from ...common import limits
from ...common.secret_values import spellings
from ...common.text import one_line
from ...workers.secrets import REDACTED
from .. import outbound
from .messages import OutgoingMessage, Undelivered

TOKEN = "TELEGRAM_BOT_TOKEN"
APPROVE, DENY = "approve", "deny"
"""A button's data is one of these, a colon and the approval's id. Telegram allows 64 bytes."""

_TIMEOUT_S = 20
_UPLOAD_S = 120
_TOAST_CHARS = 200
_JSON = {"Content-Type": "application/json"}
_FIXES = {
    401: f"Check {TOKEN}, or run `tickwork telegram pair --new-token`.",
    403: "Open the chat with the bot, and unblock or start it.",
    404: f"Check {TOKEN} and telegram.apiUrl.",
    409: "Another program or a webhook gets this bot's messages. Stop it, or make a bot for Tickwork alone.",
}


class TelegramChat(Struct):
    """A chat. The id of a private chat is that of its user."""

    id: int
    type: str
    first_name: str = ""


class User(Struct):
    id: int


class Incoming(Struct):
    chat: TelegramChat
    message_id: int = 0
    sender: User | None = field(default=None, name="from")
    text: str = ""
    caption: str = ""
    reply_to_message: "Incoming | None" = None
    forward_origin: object = None
    via_bot: object = None

    def is_written_by(self, user: int | None) -> bool:
        """Whether the user wrote this in their private chat. Forwarded and inline-bot messages do not count."""
        relayed = self.forward_origin is not None or self.via_bot is not None
        return self.is_in_chat_of(user) and self.sender in (None, User(self.chat.id)) and not relayed

    def is_written_by_bot(self) -> bool:
        """In a private chat, any message that the user did not send is the bot's."""
        return self.sender != User(self.chat.id)

    def is_in_chat_of(self, user: int | None) -> bool:
        return self.chat.type == "private" and self.chat.id == user


class Press(Struct):
    """A press of a button, which is attached to `message`."""

    id: str
    sender: User = field(name="from")
    message: Incoming
    data: str = ""


class Update(Struct):
    update_id: int
    message: Incoming | None = None
    callback_query: Press | None = None

    def is_from(self, owner: int | None) -> bool:
        if press := self.callback_query:
            return press.sender.id == owner and press.message.is_in_chat_of(owner)
        return self.message is not None and self.message.is_written_by(owner)


def _read_update(update: dict[str, object]) -> Update:
    """Parse an update. One of an unknown shape is read as empty, so that it cannot block later ones."""
    try:
        return msgspec.convert(update, Update)
    except msgspec.ValidationError:
        return msgspec.convert({"update_id": update.get("update_id")}, Update)


class _Parameters(Struct):
    retry_after: int = 0


class _Answer(Struct):
    ok: bool
    result: msgspec.Raw = msgspec.Raw(b"null")
    description: str = "no cause given"
    parameters: _Parameters = field(default_factory=_Parameters)


class _Result(Struct):
    """The fields that are read from the results of `getMe` and `sendMessage`."""

    username: str = ""
    message_id: int = 0


class Bot:
    def __init__(self, api_url: str, token: str, owner: int | None = None) -> None:
        self._api_url = api_url.rstrip("/")
        self._token = token
        self._owner = owner

    @property
    def key(self) -> str:
        """Identifies the bot's queue of updates. It uses the token's bot id, which stays when the token is renewed."""
        return hashlib.sha256(f"{self._api_url} {self._token.partition(':')[0]}".encode()).hexdigest()[:16]

    def send(self, message: OutgoingMessage) -> int:
        """Returns the sent message's id, or 0 for a file."""
        arguments: dict[str, object] = {"chat_id": self._owner}
        if message.silent:
            arguments["disable_notification"] = True
        if message.answers:
            arguments["reply_parameters"] = {"message_id": message.answers, "allow_sending_without_reply": True}
        if message.file:
            fields = {name: msgspec.json.encode(value).decode() for name, value in arguments.items()}
            headers, body = outbound.form(fields | {"caption": message.text}, "document", *message.file)
            self._post("sendDocument", Any, headers, body, _UPLOAD_S)
            return 0
        # To make a preview, Telegram would fetch any URL that a prompt injection made the model write.
        arguments["link_preview_options"] = {"is_disabled": True}
        if message.approval:
            row = [{"text": word.title(), "callback_data": f"{word}:{message.approval}"} for word in (APPROVE, DENY)]
            arguments["reply_markup"] = {"inline_keyboard": [row]}
        if message.styled and message.styled != (message.text, []):
            try:
                return int(self._call("sendMessage", _Result, **arguments, **message.styled._asdict()).message_id)
            except Undelivered as refusal:
                if refusal.status != 400:
                    raise
        return int(self._call("sendMessage", _Result, **arguments, text=message.text).message_id)

    def check(self) -> None:
        """Unlike `getChat`, showing "typing…" fails if the owner has blocked the bot."""
        self._call("sendChatAction", Any, chat_id=self._owner, action="typing")

    def close(self) -> None:
        """There is nothing to close, since each request has a connection of its own."""

    def username(self) -> str:
        return str(self._call("getMe", _Result).username)

    def poll(self, offset: int, wait_s: int, *, reset_kinds: bool = False) -> list[Update]:
        """The updates from `offset` on. Telegram then forgets the earlier ones.

        Telegram keeps the filter on update kinds that the bot's last reader set. `reset_kinds` clears that filter.
        """
        kinds: dict[str, list[str]] = {"allowed_updates": []} if reset_kinds else {}
        body = msgspec.json.encode({"offset": offset, "timeout": wait_s, **kinds})
        return list(map(_read_update, self._post("getUpdates", list[dict[str, Any]], _JSON, body, wait_s + _TIMEOUT_S)))

    def acknowledge(self, press: Press, text: str) -> None:
        """Stop the pressed button's spinner, show `text` as a toast, and remove the buttons."""
        try:
            self._call("answerCallbackQuery", Any, callback_query_id=press.id, text=one_line(text, _TOAST_CHARS))
        finally:
            self._call("editMessageReplyMarkup", Any, chat_id=self._owner, message_id=press.message.message_id)

    def _call(self, method: str, shape: Any, **arguments: object) -> Any:
        return self._post(method, shape, _JSON, msgspec.json.encode(arguments), _TIMEOUT_S)

    def _post(self, method: str, shape: Any, headers: dict[str, str], body: bytes, timeout_s: float) -> Any:
        url = f"{self._api_url}/bot{quote(self._token, safe=':')}/{method}"
        try:
            status, body = outbound.request(url, headers, body=body, timeout_s=timeout_s, most=8 * limits.MIB)
        except (OSError, HTTPException, ValueError) as error:
            cause = self._redact(str(getattr(error, "reason", error)))
            raise Undelivered(f"Telegram cannot be reached: {cause}. Check the network and telegram.apiUrl.") from None
        try:
            answer = msgspec.json.decode(body, type=_Answer)
            if answer.ok:
                return msgspec.json.decode(answer.result, type=shape)
        except (ValueError, msgspec.DecodeError, RecursionError):
            # A proxy or a captive portal answered, so its status says nothing about this report.
            raise Undelivered(f"The answer (HTTP {status}) is not the Bot API's. Check telegram.apiUrl.") from None
        message = f"Telegram answered {status}: {self._redact(answer.description)}. {_FIXES.get(status, '')}"
        raise Undelivered(message.strip(), status=status, wait_ms=answer.parameters.retry_after * 1000)

    def _redact(self, text: str) -> str:
        for form in spellings(self._token):
            text = text.replace(form, REDACTED)
        return one_line(text, 300).rstrip(".")
