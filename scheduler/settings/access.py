"""The secrets that let callers in: the API key, and the tokens that sign a browser in for a while."""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from ...common import disk
from ...common.errors import BadInput, StoreError
from ...common.limits import DAY_MS
from ...workers import secrets as stored_secrets

VARIABLES = ("TICKWORK_API_KEY", "ATOMIC_AGENT_API_KEY")

LINK_MS = 120_000
VISIT_MS = 30 * DAY_MS
_FOLDER = "passes"
_PAGE_PATH = "page-path"


def api_key(state_dir: Path, given: str | None = None) -> str:
    """Return `given`, or the key from the environment or `secrets.env`. With none, generate one and save it there."""
    if given is not None:
        if not (key := given.strip()) or not key.isprintable():
            raise BadInput("--api-key is empty or has a control character. Paste it again, or leave the option out.")
        # In this variable, the key is redacted from output and withheld from every child of a worker.
        os.environ[VARIABLES[0]] = key
        return key
    try:
        if known := _known(state_dir):
            return known
        # Two first starts at once must agree on one key.
        with disk.locked(state_dir):
            if not (known := _known(state_dir)):
                stored_secrets.write(state_dir, VARIABLES[0], known := f"tw_{secrets.token_urlsafe(32)}")
            return known
    except OSError as error:
        path = state_dir / stored_secrets.FILE_NAME
        raise BadInput(f"A new API key cannot be written to {path}: {error.strerror}. Set {VARIABLES[0]}.") from None


def _known(state_dir: Path) -> str | None:
    values = (
        source.get(name, "").strip() for source in (os.environ, stored_secrets.read(state_dir)) for name in VARIABLES
    )
    return next(filter(None, values), None)


class LoginTokens:
    """Expiring tokens, stored as hashes. A token is valid only for the `purpose` that it was issued for."""

    def __init__(self, state_dir: Path, purpose: str, lifetime_ms: int) -> None:
        self._directory = state_dir / _FOLDER
        self._purpose = purpose
        self._lifetime_ms = lifetime_ms

    def issue(self, now: int) -> str:
        secret = secrets.token_urlsafe(24)
        try:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            for path in self._directory.iterdir():
                if 0 < _lapses_at(path) <= now:
                    path.unlink(missing_ok=True)
            self._path(secret).write_text(str(now + self._lifetime_ms))
        except OSError as error:
            raise StoreError(f"Cannot write to {self._directory}: {error.strerror}.") from error
        return secret

    def valid(self, secret: str, now: int) -> bool:
        return now < _lapses_at(self._path(secret))

    def spend(self, secret: str, now: int) -> bool:
        """Delete a token, and return whether it was valid. In a race, only the caller that deletes it gets True."""
        valid = self.valid(secret, now)
        try:
            self._path(secret).unlink()
        except FileNotFoundError:
            return False
        return valid

    def _path(self, secret: str) -> Path:
        return self._directory / hashlib.sha256(f"{self._purpose}\0{secret}".encode(errors="replace")).hexdigest()


def links(state_dir: Path, user: int | None = None) -> LoginTokens:
    """The tokens of sign-in links. With a `user`, they work only from that user's programs on this machine."""
    return LoginTokens(state_dir, f"link {user}", LINK_MS)


def visits(state_dir: Path, api_key: str) -> LoginTokens:
    """The tokens of signed-in browsers. A new API key signs them all out."""
    return LoginTokens(state_dir, f"page {api_key}", VISIT_MS)


def page_path(state_dir: Path) -> str | None:
    """The secret prefix of the page's URLs. None until a browser has signed in."""
    with suppress(FileNotFoundError):
        return (state_dir / _FOLDER / _PAGE_PATH).read_text()
    return None


def make_page_path(state_dir: Path) -> str:
    """Create the page's secret prefix, unless there is one, so bookmarks stay valid. Issue a token first."""
    with disk.locked(state_dir):
        if not (path := page_path(state_dir)):
            disk.replace(state_dir / _FOLDER / _PAGE_PATH, path := f"p{secrets.token_hex(12)}")
    return path


def _lapses_at(path: Path) -> int:
    with suppress(FileNotFoundError, ValueError):
        return int(path.read_text())
    return 0
