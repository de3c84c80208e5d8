"""Read a crontab by the rules of Vixie cron and cronie, and say each job as a `shell` task."""

import os
import pwd
import re
import shutil
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from msgspec import Struct, field

from ...common import limits
from ...common.errors import BadInput
from ...common.records import Cron, NewTask
from ..schedules import cron, zones
from ..schedules.english import WEEKDAY
from ..validation import documents
from ..validation.spelling import quote

_VARIABLE = r"""["']?([^\s="']+)["']?[ \t]*=[ \t]*(.*)"""
# cronie takes a minus in front, which only keeps a job out of its log.
_JOB = r"-?(@\w+|[\d*?~]\S*(?:[ \t]+\S+){4})(?:[ \t]+(.*))?"
_USER_COLUMN = r"([A-Za-z_][\w.-]*)(?::[\w-]+)?[ \t]+([^\s<>|&;-].*)"
_SIXTH_FIELD = rf"(?i)(?:[\d*?][\d*,/?#L-]*|{WEEKDAY}(?:[,-]{WEEKDAY})*)(?:\s|$)"
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*+\""""
_BUILT_IN = "cd if for while until case exec export source eval set umask ulimit command time"
_USUAL_USERS = ("root", "www-data", "nobody", "apache", "git", "jenkins", "mysql", "postgres")
_MAIL = "Tickwork sends no mail of its own. Give the tasks a channel with `task edit ID --notify CHANNEL`."
_NOT_KEPT = {"MAILTO": _MAIL, "MAILFROM": _MAIL, "RANDOM_DELAY": "Tasks start on time, with no random delay."}
_NAME_CHARS = 60
_MOST_VARIABLES = 500


class Job(Struct):
    """`rest` is what follows the times. `variables` are those that were set above it."""

    line: int
    times: str
    rest: str
    variables: dict[str, str]
    name: str | None


class Crontab(Struct):
    """`unread` are lines that are neither a job nor a variable, and `notes` name variables that only cron obeys."""

    jobs: list[Job] = field(default_factory=list)
    unread: list[tuple[int, str]] = field(default_factory=list)
    notes: list[tuple[int, str]] = field(default_factory=list)


def parse(text: str) -> Crontab:
    table, variables, comments = Crontab(), dict[str, str](), list[str]()
    for number, whole in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        line = whole.strip(" \t")
        if line.startswith("#"):
            comments.append(line)
            continue
        if job := re.fullmatch(_JOB, line):
            table.jobs.append(Job(number, " ".join(job[1].split()), job[2] or "", variables, _name(comments)))
        elif (setting := re.fullmatch(_VARIABLE, line)) and (value := _unquoted(setting[2])) is not None:
            if setting[1] not in _NOT_KEPT:
                variables = variables | {setting[1]: value}
            elif value:
                table.notes.append((number, f"{setting[1]} is not kept. {_NOT_KEPT[setting[1]]}"))
        elif line.strip():
            # Nothing after = is shown, since it may be a secret.
            start = quote(re.sub("=.*", "=…", line))
            table.unread.append((number, f"{start} is neither five times and a command, nor NAME=value."))
        comments = []
        if len(table.jobs) + len(table.unread) > limits.TASK_FILE_TASKS or len(variables) > _MOST_VARIABLES:
            raise BadInput(
                f"A crontab may have {limits.TASK_FILE_TASKS:,} jobs and {_MOST_VARIABLES} variables. Split it."
            )
    return table


def _unquoted(value: str) -> str | None:
    """cron expands nothing in a value. None if a quote opens it and does not close it."""
    if not value.startswith(("'", '"')):
        return value
    return value[1:-1] if value[1:].endswith(value[0]) and value[0] not in value[1:-1] else None


def _name(comments: list[str]) -> str | None:
    """From a short comment of one line, unless that is a heading of the columns or a job that is turned off."""
    text = comments[0].strip("# \t") if len(comments) == 1 else ""
    if len(text) > _NAME_CHARS or re.search(r"(?i)[*=@|]|\b(?:dom|dow|weekday command)\b|^[\d,-]+\s[\d,-]+\s", text):
        return None
    return "-".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text.lower()))) or None


def has_user_column(jobs: list[Job], path: Path) -> bool:
    """By where the file lies, or else by the first word of each job."""
    if path.parent.name == "cron.d" or path == Path("/etc/crontab"):
        return True
    words = [(match[1], job) for job in jobs if (match := re.fullmatch(_USER_COLUMN, job.rest))]
    if not words or len(words) < len(jobs):
        return False
    kinds = {(_is_user(word), _is_command(word, job)) for word, job in words}
    if (True, False) in kinds or (False, True) in kinds:
        return (True, False) in kinds
    word, job = words[0]
    raise BadInput(
        f"On line {job.line}, {quote(word)} could be a user or a command. "
        "Pass --system if the crontab has a column of users, or else --no-system. Nothing was imported."
    )


@lru_cache(maxsize=1024)
def _is_user(word: str) -> bool:
    try:
        return word in _USUAL_USERS or bool(pwd.getpwnam(word))
    except KeyError:
        return False


def _is_command(word: str, job: Job) -> bool:
    return word in _BUILT_IN.split() or _on_path(word, job.variables.get("PATH"))


@lru_cache(maxsize=1024)
def _on_path(word: str, path: str | None) -> bool:
    return bool(shutil.which(word) or (path and "\0" not in path and shutil.which(word, path=path)))


def command_of(job: Job, *, system: bool | None, path: Path) -> str:
    """The job's command, if it is this user's. `system` is None if the file only seems to have no user column."""
    column = re.fullmatch(_USER_COLUMN, job.rest)
    user, command = None, job.rest
    if system and not column:
        raise BadInput("It has no user in front of its command, though this is a system crontab.")
    if system and column:
        user, command = column.groups()
    elif system is None and column and _is_user(column[1]) and not _is_command(column[1], job):
        raise BadInput(f"It seems to name the user {column[1]}, unlike other lines. Pass --system or --no-system.")
    elif "/var/spool/cron" in map(str, path.parents):
        user = path.name
    if user and user != _own_user():
        raise BadInput(f"It runs as {quote(user)}. Import it as that user.")
    return command


def _own_user() -> str | None:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return None


def task_of(job: Job, command: str) -> NewTask:
    """cron neither retries a job nor runs it long after its time, and gives it as long as it needs."""
    if job.times.lower() == "@reboot":
        raise BadInput("@reboot is not a time. Leave it to cron, or make it a systemd service.")
    if re.match(_SIXTH_FIELD, command):
        raise BadInput(f"It has more than five time fields: {quote(f'{job.times} {command.split()[0]}')}.")
    if command.startswith("-"):
        raise BadInput(f"{quote(command.split()[0])} is an option of cron, and Tickwork has none like it. Remove it.")
    if cron.wraps(job.times):
        raise BadInput(f"{quote(job.times)} has a backward range, which crons read in different ways. List its values.")
    env = dict(job.variables)
    if tz := env.pop("CRON_TZ", None):
        env.setdefault("TZ", zones.resolve(None))  # CRON_TZ moves the times, and not the command's own clock.
    fields = {
        "agent": "shell",
        "userMessage": _script(command, env.get("SHELL", "sh")),
        "env": env,
        "workdir": env.get("HOME") or str(Path.home()),
        "maxAttempts": 1,
        "noRepeat": True,
        "maxLateMs": limits.DAY_MS // 24,
        "timeoutMs": limits.DAY_MS,
    }
    task = documents.convert(fields, NewTask)
    task.schedule = Cron(job.times, tz or None)
    return task


def _script(command: str, shell: str) -> str:
    """The first bare % ends the command. What follows is its input, in which each further % ends a line."""
    script, *lines = _split(command)
    if not script.strip():
        raise BadInput("It has no command.")
    if "\0" in command:
        raise BadInput("It has a NUL character.")
    if "\\\\" in script:
        raise BadInput("It has \\\\, which some crons halve and others do not. Move the command into a script.")
    plain = script
    # A task's processes end with its command, so the script must wait for those that it puts in the background.
    if re.search(r"(?<![&<>|])&(?!&)", re.sub(_QUOTED, "", script)):
        script += '\ncode=$?; wait; exit "$code"'
    if stdin := "\n".join(lines):
        end = "END" + "_" * (max(map(len, lines)) if "END" in lines else 0)
        stdin = stdin.removesuffix("\n")
        script = f"exec <<'{end}'\n{stdin}\n{end}\n{script}"
    if script != plain and not re.fullmatch(r"(?:.*/)?(?:|ba|da|a|k|mk|z)sh", shell):
        raise BadInput(f"Its % or & needs a POSIX shell, and SHELL is {quote(shell)}. Move it into a script.")
    return script


def has_input(command: str) -> bool:
    return len(list(_split(command))) > 1


def _split(command: str) -> Iterator[str]:
    part = ""
    for piece in re.findall(r"\\.|[^\\%]+|.", command):
        if piece == "%":
            yield part
        part = "" if piece == "%" else part + ("%" if piece == "\\%" else piece)
    yield part
