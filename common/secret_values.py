"""Tell the secrets among variables and settings from ordinary values, which redaction must not mangle."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote, unquote

_SHORTEST = 4
_SHORTEST_PLAIN = 8
_PLACEHOLDER = re.compile(
    r"(sk)?(lmstudio|llamacpp|llamafile|localai|ollama|vllm|empty|none|anything|placeholder|changeme|password|redacted"
    r"|tokenabc123|not(needed|required|used)|unused|no(api)?key(needed|required)?|your(api)?key(here)?|x+)(api)?(key)?"
)
_SWITCH = re.compile(r"|0|1|true|false|yes|no|on|off|null", re.IGNORECASE)
# How `env`, `set`, `export`, YAML, JSON and Python print a name with its value.
_LABELLED = ("{}={}", "{}='{}'", '{}="{}"', "{}: {}", '"{}": "{}"', '"{}":"{}"', "'{}': '{}'")
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|AUTHORIZATION|COOKIE|(API|_)KEYS?|_(AUTH|PASS|PWD|PAT|SIG))_"
)
# Names such as SSH_KEY_FILE and TOKEN_URL say where a secret is. Their values are not secrets.
_SETTING_NAME = re.compile(
    r"_(FILE|PATH|DIR|SOCK|ENV|URL|URI|ENDPOINT|HOST|PORT|USER|USERNAME|NAME|ID|MODEL|MODE|TYPE|METHOD|REGION|TTL"
    r"|VERSION|LIMIT|SIZE|PREFIX|HEADER|SCOPES?|ENABLED|(PUBLIC|SORT|PRIMARY|PROJECT)_KEY)_$"
)
_PUBLIC_HEADER = re.compile(r"^_(ACCEPT|CONTENT)_|_(AGENT|REFERER|ORIGIN|TITLE|BETA|ORGANIZATION|PROJECT)_$")
_TOKEN_FORMAT = re.compile(r"(sk|gh[pousr]|github_pat|glpat|xox[a-z]|hf)[-_].{8,}")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){4}[\da-f]{8}")
# `git describe` puts a g before the hash.
_HASH = re.compile(r"(?<![a-z\d])g?[\da-f]{7,}(?![a-z\d])", re.IGNORECASE)
_PATH = re.compile(r"(?![A-Za-z\d+/=]{40,}$)(~|\.\.?|/[\w.@-]+)/[\w.@ /:~-]*")
_HOST_OR_ADDRESS = re.compile(r"([\w.+-]+@)?[a-z\d.-]+\.[a-z]{2,12}(:\d+)?")
_URL = re.compile(r"(?<![\w+.-])([\w+.-]+)://(?:([^\s/:@]*)(?::([^\s/]*))?@)?([^\s/?#]*)(\S*)")
_PAIR = re.compile(r"(?<![\w-])([\w-]+)=([^\s;&]+)")
_SCHEME = re.compile(r"^(bearer|basic|token|bot|apikey) +", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_SECRET_SETTING = re.compile(r"(secret|password|apiKey|botToken)$", re.IGNORECASE)


def can_be_hidden(secret: str) -> bool:
    """Whether redacting this leaves ordinary text intact. False for placeholders, and for short words and numbers."""
    if len(secret) < _SHORTEST_PLAIN:
        return len(secret) >= _SHORTEST and all(re.search(kind, secret) for kind in ("[A-Za-z]", r"[^A-Za-z\s._-]"))
    return not _is_placeholder(secret)


def named(name: str, value: str) -> Iterator[str]:
    """The strings to redact for a named secret. A plain word or number is redacted only where it follows its name."""
    yield (secret := _SCHEME.sub("", value))
    if not (can_be_hidden(secret) or _is_placeholder(secret) or _SWITCH.fullmatch(secret)):
        yield value  # such as `Bearer tiger`
        yield from (form.format(name, secret) for form in _LABELLED)


def _is_placeholder(value: str) -> bool:
    """Whether the value is a dummy such as `lm-studio`, which a local model server takes in place of a key."""
    return _PLACEHOLDER.fullmatch(re.sub(r"[-_. ]", "", value.lower())) is not None


def spellings(secret: str) -> set[str]:
    """The secret as it is, URL-encoded and JSON-escaped, and each token-like line of a multi-line key."""
    encoded = {quote(secret, safe=safe, errors="replace") for safe in ("", "/", ":")}
    escaped = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    return {secret, *encoded, *escaped, *filter(_is_token, secret.splitlines())}


def _is_token(value: str) -> bool:
    """Whether the value has a known token format, or a long run that mixes digits, capitals and small letters."""
    if "://" in value or re.search(r"\s", value) or _HOST_OR_ADDRESS.fullmatch(value):
        return False
    return bool(_TOKEN_FORMAT.fullmatch(value) or _UUID.fullmatch(value)) or any(
        len(re.findall(r"\d+|[A-Z]+[a-z]*|[a-z]+", run)) >= 6 or (len(run) >= 16 and re.search(r"\d\D|\D\d", run))
        for run in re.findall(r"[A-Za-z0-9]{12,}", value)
    )


def _is_token_and_no_id(value: str) -> bool:
    return _is_token(value if _TOKEN_FORMAT.fullmatch(value) else _HASH.sub("-", value))


def in_task_variable(name: str, value: str) -> Iterator[str]:
    """Like `in_variable`, but `--env` often holds a commit hash, which is a secret only if its name says so."""
    return in_variable(name, value, _is_token_and_no_id)


def in_variable(name: str, value: str, is_token: Callable[[str], bool] = _is_token) -> Iterator[str]:
    """The secrets inside a variable's value, and the whole value if its name or its form suggests a secret."""
    words = _words(name)
    yield from in_text(value, is_token)
    if _PATH.fullmatch(value):
        return
    if "://" in value and "WEBHOOK" in words:
        yield value
    elif not _SETTING_NAME.search(words) and (_SECRET_NAME.search(words) or is_token(value)):
        yield from named(name, value)


def in_text(text: str, is_token: Callable[[str], bool] = _is_token) -> Iterator[str]:
    """The passwords and tokens in URLs, and in pairs such as `password=…`."""
    for scheme, user, password, _, rest in _URL.findall(text):
        if password:
            # In postgres://postgres:postgres@host, or with a short password, only the pair can be hidden.
            common = password in (user, scheme) or not can_be_hidden(password)
            yield from [f"{user}:{password}"] if common else [password, unquote(password)]
        yield from filter(_is_token, [user])
        yield from filter(is_token, re.split(r"[/?#&=]", rest))
    for name, value in _PAIR.findall(text):
        if (
            _SECRET_NAME.search(words := _words(name))
            and not _SETTING_NAME.search(words)
            and not _PATH.fullmatch(value)
        ):
            yield from (*named(name, value), unquote(value))


def in_channel(url: str) -> Iterator[str]:
    """The whole URL, since anyone who has it can post, and its tokens, which some services put in place of a host."""
    yield url
    yield from in_text(url)
    yield from filter(_is_token, re.split(r"[/:@?#&=]", url))


def in_settings(node: object, variables: Mapping[str, str], keys: tuple[str, ...] = ()) -> Iterator[str]:
    """The secrets in a document like `config.json`. It need not be valid: a mistake in it must not expose them."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from in_settings(child, variables, (*keys, key))
    elif isinstance(node, list) and keys[-1:] in (("args",), ("command",)):
        yield from _in_arguments([_expanded(part, variables) for part in node if isinstance(part, str)])
    elif isinstance(node, str) and keys:
        value = _expanded(node, variables)
        for name, _ in _VARIABLE.findall(node):
            yield from in_variable(name, variables.get(name, ""))
        match keys:
            case ("channels", _):
                yield from in_channel(node)
            case (*_, "headers", name):
                yield from _in_header(name, value)
            case (*_, "env" | "environment", name):
                yield from in_variable(name, value)
            case (*_, "url" | "apiUrl" | "httpUrl" | "serverUrl" | "baseUrl"):
                yield from in_text(value)
            case (*_, name) if _SECRET_SETTING.search(name):
                yield from named(name, node)


def _in_header(name: str, value: str) -> Iterator[str]:
    """The secrets in an HTTP header. A key's header can have any name, so only known headers and words are exempt."""
    yield from in_variable(name, value)
    words = _words(name)
    if "COOKIE" in words:
        yield from (cookie for _, cookie in _PAIR.findall(value))
    ordinary = _PUBLIC_HEADER.search(words) or _SETTING_NAME.search(words) or re.fullmatch(r"[A-Za-z ]*", value)
    if not ordinary and "://" not in value:
        yield _SCHEME.sub("", value)


def _in_arguments(arguments: list[str]) -> Iterator[str]:
    for flag, argument in zip(["", *arguments], arguments, strict=False):
        yield from in_text(argument)
        if flag in ("--header", "-H"):
            name, _, value = argument.partition(":")
            yield from _in_header(name, value.strip())
        elif flag.startswith("--") and "=" not in flag and not argument.startswith("-"):
            yield from in_variable(flag, argument)


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: variables.get(found[1]) or found[2] or "", text)


def _words(name: str) -> str:
    """`x-api-key` and `xApiKey` as `_X_API_KEY_`."""
    return "_" + re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]", "_", name).upper() + "_"
