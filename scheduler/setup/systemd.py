"""Write, start and remove the systemd user unit, and find the variables that the service would lack."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...common import disk
from ...common.errors import BadInput, TickworkError
from ...workers import secrets
from ...workers.specs import MCP_VARIABLE
from ..settings.blocks import Settings

NAME = "tickwork.service"
_SOURCE = Path(__file__).parents[2] / "deploy" / "systemd" / NAME
# After the grace period the leader still has to end its workers and queue their runs again.
_STOP_MARGIN_SECONDS = 15

_PING = ("systemctl", "--user", "show", "--property=Version")
NO_LINGERING = "Lingering is off, so the service stops when you log out."

# Libraries and coding programs read these from the process's own environment, so `secrets.env` is no place for them.
_OF_THE_PROCESS = re.compile(
    "(?i:(HTTPS?|ALL|NO)_PROXY)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS"
    "|SSH_AUTH_SOCK|GIT_SSH(_COMMAND)?|GIT_SSL_CAINFO|GNUPGHOME|TZ|PYTHONPATH|DOCKER_HOST|KUBECONFIG"
    "|(ANTHROPIC|OPENAI)_BASE_URL|CLAUDE_CONFIG_DIR|CLAUDE_CODE_USE_.+|CODEX_HOME"
    "|AWS_(PROFILE|REGION|DEFAULT_REGION)|GOOGLE_APPLICATION_CREDENTIALS"
)
_SETTINGS = ("TICKWORK_", "ATOMIC_AGENT_TASKS_")


class Lacking(NamedTuple):
    """Variables that the service would lack. Keys belong in `secrets.env`, since `systemctl show` prints the unit."""

    in_secrets: list[str]
    in_unit: list[str]


def path() -> Path:
    configured = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (configured if configured.is_absolute() else Path.home() / ".config") / "systemd" / "user" / NAME


def write(state_dir: Path, settings: Settings, port: int | None) -> None:
    """Write the unit for this executable, PATH and state directory. With no `port`, the installed unit's is kept."""
    file = path()
    installed = re.search(r"^ExecStart=.* --port[ =](\d+)", _text(file), re.MULTILINE)
    text = _render(state_dir, settings, port or (int(installed[1]) if installed else None))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        disk.replace(file.resolve(), text)
    except OSError as error:
        raise TickworkError(f"{file} cannot be written: {error.strerror}. Check its folder's owner and mode.") from None


def installed_path() -> str | None:
    """The PATH in the installed unit. None without one."""
    found = re.search(r'^Environment=("?)PATH=((?:\\.|[^"\n])*)\1', _text(path()), re.MULTILINE)
    return re.sub(r"\\(.)", r"\1", found[2]).replace("%%", "%") if found else None


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _added_variables() -> set[str]:
    """The variables that the owner has given the service with `systemctl --user edit`."""
    names = set()
    for file in path().with_name(f"{NAME}.d").glob("*.conf"):
        for line in re.findall(r"^\s*Environment\s*=(.*)", _text(file), re.MULTILINE):
            names.update(re.findall(r"""(?:^|[\s"'])(\w+)=""", line))
    return names


def _render(state_dir: Path, settings: Settings, port: int | None) -> str:
    executable = _executable()
    # A relative entry would find programs in whichever directory a task works in.
    folders = dict.fromkeys(folder for folder in (*os.get_exec_path(), str(executable.parent)) if folder[:1] == "/")
    environment = {"PATH": os.pathsep.join(folders), "TICKWORK_STATE_DIR": state_dir.absolute()}
    lines = {
        # The colon turns off the expansion of `$NAME`, which systemd does only in command lines.
        "ExecStart": quote(f":{executable}") + " serve" + ("" if port is None else f" --port {port}"),
        "Environment": " ".join(quote(f"{name}={value}") for name, value in environment.items()),
        "TimeoutStopSec": -(-settings.tasks.stop_grace_ms // 1000) + _STOP_MARGIN_SECONDS,
    }
    source = _SOURCE.read_text(encoding="utf-8")
    return re.sub(rf"^({'|'.join(lines)})=.*", lambda line: f"{line[1]}={lines[line[1]]}", source, flags=re.MULTILINE)


def _executable() -> Path:
    called = Path(sys.argv[0])
    file = called.absolute() if called.name == "tickwork" else Path(sysconfig.get_path("scripts")) / "tickwork"
    if re.search(r"""["'\\]""", str(file)):
        raise BadInput(f"systemd cannot run {file}: its path holds a quote or a backslash. Install Tickwork elsewhere.")
    return file


def quote(word: str) -> str:
    if not word.isprintable():
        raise BadInput(f"{word!r} holds a character that a unit file cannot. Rename that folder, or use another.")
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def start() -> None:
    """Enable and start the service. A running one is restarted, so that it follows the new unit."""
    _need_manager()
    _change("daemon-reload")
    _change("enable", NAME)
    _change("restart", NAME)


def status() -> subprocess.CompletedProcess[str]:
    _need_manager()
    return _call("systemctl", "--user", "status", "--no-pager", NAME)


def uninstall() -> bool:
    """Remove the unit. False if no manager was there to stop the service."""
    file, managed = path(), not _call(*_PING).returncode
    if managed:
        _change("disable", "--now", NAME)
    try:
        (file.parent / "default.target.wants" / NAME).unlink(missing_ok=True)
        file.unlink()
    except OSError as error:
        raise TickworkError(f"{file} cannot be removed: {error.strerror}. Check its folder's owner and mode.") from None
    if managed:
        _change("daemon-reload")
    return managed


def lingering() -> bool | None:
    """Whether this user's services outlive a logout. None where logind cannot say."""
    answer = _call("loginctl", "show-user", str(os.getuid()), "--property=Linger")
    return {"Linger=yes": True, "Linger=no": False}.get(answer.stdout.strip())


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]}: {error.strerror}")


def _cause(answer: subprocess.CompletedProcess[str]) -> str:
    return answer.stderr.strip().partition("\n")[0].rstrip(".") or f"exit {answer.returncode}"


def _need_manager() -> None:
    if (answer := _call(*_PING)).returncode:
        raise TickworkError(
            f"No systemd user manager answers ({_cause(answer)}).\nLog in as this user, not through su or sudo, and "
            "run `loginctl enable-linger`. Without systemd, run `tickwork serve` under another supervisor."
        )


def _change(*arguments: str) -> None:
    answer = _call("systemctl", "--user", *arguments)
    if answer.returncode:
        raise TickworkError(
            f"`{shlex.join(answer.args)}` failed: {_cause(answer)}.\nSee why with: journalctl --user -u tickwork -e"
        )


def lacking(state_dir: Path, settings: Settings) -> Lacking:
    keys = set(settings.secret_names)
    if any((kind := agent.kind()).setting and not kind.confined for agent in settings.agents.values()):
        keys.update(secrets.PROVIDER_KEYS)
    for agent in settings.agents.values():
        keys.update(name for name in agent.sign_in_names if not _OF_THE_PROCESS.fullmatch(name))
    for server in settings.mcp_servers.values():
        written = msgspec.json.encode(server).decode().replace('"', " ")
        keys.update(found["braced"] or found["bare"] for found in MCP_VARIABLE.finditer(written))
    only_here = {name for name, value in os.environ.items() if value} - {"HOME", "USER", "PATH", "TICKWORK_STATE_DIR"}
    only_here -= _added_variables()
    used = {name for name in only_here if name in keys or secrets.is_own(name) or name.startswith(_SETTINGS)}
    return Lacking(sorted(used - set(secrets.read(state_dir))), sorted(filter(_OF_THE_PROCESS.fullmatch, only_here)))


def unit_line(name: str) -> str:
    """A value that may hold a password is left for the owner to fill in."""
    value = os.environ[name]
    return f"Environment={quote(f'{name}={value}' if value.isprintable() and '@' not in value else f'{name}=…')}"
