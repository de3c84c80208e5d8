"""Keys and tokens: where they are read from, which children get them, and how they are kept out of text."""

import copy
import io
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..common import disk
from ..common.errors import BadInput
from ..common.limits import BODY_BYTES
from ..common.text import CUT_MARK

FILE_NAME = "secrets.env"
SETTINGS_FILE = "config.json"
REDACTED = "[redacted]"
KEEP_OUT = "Leave the secret out. If it is none, move it to --env, under a name such as BUILD_ID."
# If text was cut in the middle of a secret, the part that is left is hidden when it is at least this long.
_SHORTEST_START = 8

# The programs of command agents read these variables directly, so no setting names them.
PROVIDER_KEYS = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
    "DEEPSEEK_API_KEY",
    "GEMINI_API_KEY",
    "GROQ_API_KEY",
    "MISTRAL_API_KEY",
    "OPENAI_API_KEY",
    "OPENROUTER_API_KEY",
    "XAI_API_KEY",
)
_OWN = re.compile(
    "TICKWORK_API_KEY|ATOMIC_AGENT_API_KEY|TELEGRAM_BOT_TOKEN|TICKWORK_CHANNELS_.+|TICKWORK_WEBHOOKS_.+_SECRET"
)
# Set by a coding agent that started the scheduler. A child that had them would take itself for part of that session.
_PARENT_AGENT = re.compile(
    "CLAUDECODE|AI_AGENT|CLAUDE_(PID|EFFORT)|CLAUDE_CODE_(ENTRYPOINT|EXECPATH|SSE_PORT|(SESSION|CHILD)_.+)"
    "|CODEX_(CI|VERSION|PERMISSION_PROFILE|SANDBOX.*|(THREAD|SESSION|TOOL_CALL)_ID)"
)
# The scheduler's environment is full of unrelated variables, so only those with such a name count as secrets.
_EXPORTED_SECRET = re.compile("(TOKEN|SECRET|PASSWORD|(API|SECRET|ACCESS)_KEY)$")
_SETTING_PREFIXES = ("TICKWORK_AGENTS_", "TICKWORK_MCP_SERVERS_", "TICKWORK_TELEGRAM_")


def is_own(name: str) -> bool:
    """Whether the variable holds one of Tickwork's own secrets, which no child may have."""
    return _OWN.fullmatch(name) is not None


def marks_parent_agent(name: str) -> bool:
    return _PARENT_AGENT.fullmatch(name) is not None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}. Check its owner and mode.") from None


def read(state_dir: Path) -> dict[str, str]:
    text = _text(state_dir / FILE_NAME)
    if not text:
        return {}
    from dotenv import dotenv_values

    if "\0" in text:
        raise BadInput(f"{state_dir / FILE_NAME} holds a NUL character. Save it as UTF-8 text.")
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {name: value for name, value in values.items() if value and "=" not in name}


def write(state_dir: Path, name: str, value: str) -> None:
    """Set one value, and keep the file's other lines."""
    from dotenv.parser import parse_stream

    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise BadInput(f"{name!r} is not the name of a variable. Use letters, digits and _, such as OPENAI_API_KEY.")
    if not value.isprintable():
        raise BadInput(f"The value for {name} holds a line break or a control character. Paste it again, on one line.")
    if re.search(r"""[\s#'"]""", value):
        value = "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
    path = state_dir / FILE_NAME
    kept = "".join(line.original.string for line in parse_stream(io.StringIO(_text(path))) if line.key != name)
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    disk.replace(path, f"{kept.rstrip()}\n{name}={value}\n".lstrip())


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _unfinished(secret: str, text: str) -> int:
    """If the text ends with the first part of the secret, where that part starts. Otherwise the text's length."""
    start = text.find(secret[0], 1 - len(secret))
    while start >= 0 and not secret.startswith(text[start:]):
        start = text.find(secret[0], start + 1)
    return start if start >= 0 else len(text)


class Secrets:
    """Looks up secrets in the environment and then in `secrets.env`. `names` are the variables with model keys.

    Secrets in `config.json` are redacted too, as are those in `settings`, the current settings in that file's format.
    """

    def __init__(
        self,
        state_dir: Path,
        names: Iterable[str] = (),
        environ: Mapping[str, str] = os.environ,
        settings: object = None,
    ) -> None:
        self._state_dir = state_dir
        self.path = state_dir / FILE_NAME
        self._settings_path = state_dir / SETTINGS_FILE
        self._settings = settings
        self._model_keys = frozenset((*names, *PROVIDER_KEYS))
        self._environ = environ
        self._stamps: object = None
        self._file: dict[str, str] = {}
        self._unreadable: BadInput | None = None
        self._hidden: list[str] = []
        self._included: tuple[str, ...] = ()
        self.redacted: set[str] = set()
        """The secrets that have been redacted from some text. A copy from `including` shares this set."""

    def including(self, values: Collection[str]) -> "Secrets":
        """A copy that also hides these values, which only one turn knows."""
        wider = copy.copy(self)
        if values:
            wider._included, wider._stamps = (*self._included, *values), None
        return wider

    def with_key(self, name: str | None) -> "Secrets":
        """A copy that also treats this variable as a model's key, though no setting names it."""
        if not name or name in self._model_keys:
            return self
        wider = copy.copy(self)
        wider._model_keys, wider._stamps = self._model_keys | {name}, None
        return wider

    def for_turn(self, task_env: Mapping[str, str]) -> "Secrets":
        """A copy that also hides the secrets in a task's `--env`, and starts with an empty `redacted`."""
        from ..common.secret_values import in_task_variable

        self.refresh()
        own = self.including([secret for name, value in task_env.items() for secret in in_task_variable(name, value)])
        own.redacted = set()
        return own

    def get(self, name: str) -> str | None:
        if value := self._environ.get(name, "").strip():
            return value
        self.refresh()
        if self._unreadable:
            raise BadInput(str(self._unreadable))
        return self._file.get(name)

    def found_in(self, text: str) -> list[str]:
        """The secrets that the text holds, the longest first."""
        self.refresh()
        return [value for value in self._hidden if value in text]

    def redact(self, text: str, *, refresh: bool = True) -> str:
        """`refresh` first checks the files for changes, which costs far more than redacting a short text."""
        if refresh:
            self.refresh()
        for value in self._hidden:
            if value in text:
                text = text.replace(value, REDACTED)
                self.redacted.add(value)
        if CUT_MARK not in text:
            return text
        *cut, last = text.split(CUT_MARK)
        return CUT_MARK.join([*map(self._redact_end, cut), last])

    def redact_stream(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the redacted text, and a tail that may begin a secret. Prepend that tail to the next chunk."""
        if last:
            return self._redact_end(self.redact(text)), ""
        found = self.found_in(text)
        end = min((_unfinished(value, text) for value in self._hidden), default=len(text))
        if not found:
            return text[:end], text[end:]
        # The end of one whole secret may look like the start of another.
        for whole in re.finditer("|".join(map(re.escape, found)), text):
            if whole.start() < end < whole.end():
                end = whole.start()
        return self.redact(text[:end]), text[end:]

    def _redact_end(self, text: str) -> str:
        """Text that was cut before it came here may end in the first part of a secret."""
        for value in self._hidden:
            start = text.rfind(value[:_SHORTEST_START], -len(value))
            if start >= 0 and value.startswith(text[start:]):
                return text[:start] + REDACTED
        return text

    def environment(self, *, tool: bool) -> dict[str, str]:
        """The environment of a child process. A `tool` child is controlled by a model, so it gets no model's key."""
        self.refresh()
        merged = {
            name: value for name, value in {**self._file, **self._environ}.items() if not marks_parent_agent(name)
        }
        withheld = {name for name in merged if is_own(name) or (tool and name in self._model_keys)}
        # The same key is often exported under a second name.
        copies = {merged[name] for name in withheld if merged[name].strip() in self._hidden}
        return {name: value for name, value in merged.items() if name not in withheld and value not in copies}

    def inherited(self) -> dict[str, str]:
        """The environment of a coding program, which gets nothing from `secrets.env`."""
        return {name: value for name, value in self.environment(tool=False).items() if name in self._environ}

    def from_file(self) -> dict[str, str]:
        """The variables that `secrets.env` adds to an agent's environment."""
        self.refresh()
        return {name: value for name, value in self._file.items() if name not in self._environ and not is_own(name)}

    def refresh(self) -> None:
        """Read the files again if they have changed."""
        stamps = _stamp(self.path), _stamp(self._settings_path)
        if stamps != self._stamps:
            self._load()
            # Set last, so that another thread never takes the old secrets for the present ones.
            self._stamps = stamps

    def _load(self) -> None:
        from ..common.secret_values import can_be_hidden, spellings

        try:
            self._file, self._unreadable = read(self._state_dir), None
        except BadInput as error:
            self._unreadable = error
        # A key that was just replaced may still be quoted by a call in flight.
        hidden = set(self._hidden)
        for value in filter(can_be_hidden, map(str.strip, self._candidates())):
            hidden |= spellings(value)
        self._hidden = sorted(hidden, key=len, reverse=True)

    def _candidates(self) -> Iterator[str]:
        from ..common.secret_values import in_channel, in_settings, in_variable, named

        yield from self._included
        for name, value in (*self._file.items(), *self._environ.items()):
            if name.startswith("TICKWORK_CHANNELS_"):
                yield from in_channel(value)
            elif is_own(name) or name in self._model_keys:
                yield from named(name, value.strip())
            elif name in self._file or name.startswith(_SETTING_PREFIXES) or _EXPORTED_SECRET.search(name):
                yield from in_variable(name, value)
        variables = {**self._file, **self._environ}
        yield from in_settings(self._settings, variables)
        # Whoever loads the settings reports a file that is broken.
        with suppress(OSError, ValueError, RecursionError), self._settings_path.open("rb") as file:
            yield from in_settings(json.loads(file.read(BODY_BYTES)), variables)
