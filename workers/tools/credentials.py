"""Recognize files and folders that hold keys. The search script imports this, so use only the standard library."""

import os
import re
import stat
from contextlib import suppress
from fnmatch import translate
from pathlib import Path

NAMES = (
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.keytab", "*.kdbx", "*.ovpn"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk", "ssh_host_*_key"),
    *("*.env", "*.env.local", "*.env.prod", "*.env.production", "*.env.bak", "*.env.old", "*.env~"),
    *("credentials", "*credentials.json", "*credentials.csv", "*accesskeys.csv", "client_secret*.json"),
    *(f"{stem}.{suffix}" for stem in ("credentials", "secrets") for suffix in ("json", "yaml", "yml", "toml", "ini")),
    *("*.tfstate", "*.tfstate.backup", "kubeconfig", "*.kubeconfig", "netrc", "_netrc", "htpasswd", "pgpass.conf"),
)
"""Patterns for a file's name, in any case. Both `fnmatch` and git read them."""
HOME_FOLDERS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".oci", ".password-store", ".pki", ".terraform.d"),
    *(".config/gcloud", ".config/gh", ".config/glab-cli", ".config/github-copilot", ".config/op", ".config/rclone"),
    *(".config/sops", ".config/google-chrome", ".config/chromium", ".mozilla", ".thunderbird", ".local/share/keyrings"),
    "Library/Keychains",
)
FOLDERS_ANYWHERE = (".ssh", ".gnupg", ".aws")
STORE = "tasks.sqlite"
BESIDE_STORE = ("config.json", "secrets.env", "run")

_HEAD_BYTES = 16 * 1024
_NAME = re.compile("|".join(map(translate, NAMES)), re.IGNORECASE)
# In a program's hidden folder in the home directory, these files hold its sign-in. In a project they can be anything.
_SIGN_IN = re.compile(r"auth\.json|hosts\.yml|\.?(\w+[-_])?(tokens?|creds|credentials)(\.json)?|\.env|\.netrc")
# Source files are exempt, since programs and their tests quote the markers of keys.
_SOURCE = re.compile(r"\.(py|[cm]?[jt]sx?|go|rs|java|kt|rb|php|cs|swift|c|cc|cpp|h|hpp|exs?|scala|dart)$")
_BEGIN = r"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----"
_KEY = re.compile(
    rf"\A\s*({_BEGIN}|PuTTY-User-Key-File-\d)|{_BEGIN}(\s|\\[rn])+(Proc-Type:|[A-Za-z0-9+/]{{40}})"
    r'|AGE-SECRET-KEY-1[A-Z0-9]{50}|client-key-data: *[A-Za-z0-9+/]{40}|"refresh_token": *"[\w./+-]{40}'
)


def has_key_name(name: str) -> bool:
    return _NAME.match(name) is not None


def has_key_text(name: str, text: str) -> bool:
    return not _SOURCE.search(name) and _KEY.search(text) is not None


def is_key_file(path: str) -> bool:
    """Judge by the file's name and its first bytes. A file that does not exist yet is judged by name alone."""
    if os.path.isdir(path):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
        return False
    if has_key_name(Path(path).name):
        return True
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return has_key_text(path, file.read(_HEAD_BYTES).decode("utf-8-sig", "replace"))
    return False


def is_state_directory(folder: str) -> bool:
    return os.path.lexists(f"{folder}/{STORE}") and any(os.path.lexists(f"{folder}/{name}") for name in BESIDE_STORE)


def holds_sign_in(folder: str) -> bool:
    """Whether a hidden folder of the home directory directly contains credentials."""
    with suppress(OSError), os.scandir(folder) as scan:
        return any((has_key_name(entry.name) or _SIGN_IN.fullmatch(entry.name)) and entry.is_file() for entry in scan)
    return False
