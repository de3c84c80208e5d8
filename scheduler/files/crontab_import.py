"""Import a crontab: read it by the rules of Vixie cron and cronie, and keep one `shell` task for each job."""

import os
import pwd
import re
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from ...common import limits
from ...common.errors import BadInput, TickworkError
from ...common.records import Cron, NewTask
from ...common.text import one_line
from ...store import keys
from ...store.keys import KeyedTask
from ...store.rows import Row, read_schedule
from ...store.tasks import Draft
from ..requests import reconciler, rights
from ..requests.admission import Admission
from ..requests.creation import key_of
from ..requests.reconciler import FINAL, Change, pair
from ..schedules import cron, schedules, zones
from ..schedules.english import WEEKDAY
from ..service import Scheduler
from ..state import State
from ..validation import documents
from ..validation.spelling import quote

_VARIABLE = r"""["']?([^\s="']+)["']?[ \t]*=[ \t]*(.*)"""
# cronie takes a minus in front, which only keeps a job out of its log.
_JOB = r"-?(@\w+|[\d*?~]\S*(?:[ \t]+\S+){4})(?:[ \t]+(.*))?"
_USER_COLUMN = r"([A-Za-z_][\w.-]*)(?::[\w-]+)?[ \t]+([^\s<>|&;-].*)"
_SIXTH_FIELD = rf"(?i)(?:[\d*?][\d*,/?#L-]*|{WEEKDAY}(?:[,-]{WEEKDAY})*)(?:\s|$)"
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*+\""""
_DETACHES = (
    r"(?:setsid(?! (?:-w|--wait) )|disown|daemon|daemonize|start-stop-daemon(?=.* (?:-S|--start) )"
    r"|tmux new(?:-session)?|screen(?: -S \S+)? -[A-Za-z]*d[A-Za-z]*"
    r"|(?:auto)?ssh(?: -\w+(?: [^\s-]\S*)?)* -[A-Za-z]*f[A-Za-z]*"
    r"|(?!(?:auto)?ssh |echo |[pe]?grep |pkill ).* --daemon(?:ize)?) "
)
_WRAPPERS = "! { if then else do exec command env nohup nice ionice chronic sudo flock timeout sh bash dash zsh"
_BACKGROUND = r"(?<![&<>|])&(?![&>])"
_BUILT_IN = "cd if for while until case exec export source eval set umask ulimit command time"
_USUAL_USERS = ("root", "www-data", "nobody", "apache", "git", "jenkins", "mysql", "postgres")
_MAIL = "Tickwork sends no mail of its own. Give the tasks a channel with `task edit ID --notify CHANNEL`."
_NOT_KEPT = {"MAILTO": _MAIL, "MAILFROM": _MAIL, "RANDOM_DELAY": "Tasks start on time, with no random delay."}
_NAME_CHARS = 60
_MOST_VARIABLES = 500
_IDS_SHOWN = 3
_BACKGROUND_NOTE = "The run waits for what it starts with &, and ends it after 24 hours. A server belongs in systemd."
_INPUT = "As in cron, the first bare % ends the command, and the rest is its input."
_SCOPE = "import:crontab"
_OWNER = rights.Caller(origin="import", owner=True)


class _Job(Struct):
    """A job's line. `rest` is the text after the time fields, and `variables` are those set above the line."""

    line: int
    times: str
    rest: str
    variables: dict[str, str]
    name: str | None


class _LineKey(NamedTuple):
    """The parts of an imported task's key, which record the line that it came from.

    `job` is a hash of the times and the command, `variables` a hash of the variables above the line, and `file` a hash
    of the crontab's path. `file` is empty once the line has been removed from the crontab.
    """

    job: str
    variables: str = ""
    file: str = ""
    line: str = "0"

    @classmethod
    def of(cls, task: KeyedTask) -> "_LineKey":
        return cls(*(task.key or "").split(" "))


class _Line(Change, kw_only=True):
    """What becomes of one line's task. It has no `draft` if the line is gone, or is new and refused."""

    mark: _LineKey
    job: NewTask
    notes: list[str] = []
    refusal: str | None = None


class ImportedJob(NamedTuple):
    name: str | None
    when: str
    message: str


class CrontabImport(Struct):
    """The outcome of an import. Each list entry starts with a line number. `notes` are warnings."""

    new: list[tuple[int, ImportedJob]] = []
    known: int = 0
    activated: int = 0
    refused: list[tuple[int, str]] = []
    notes: list[tuple[int, str]] = []


def from_crontab(
    scheduler: Scheduler,
    file: IO[bytes],
    path: Path,
    *,
    system: bool | None = None,
    dry_run: bool = False,
    activate: bool = False,
) -> CrontabImport:
    """`system` says whether the file has a column of users, if the caller knows."""
    data = documents.read_limited(file, limits.TASK_FILE_BYTES, "The crontab", "Split it.")
    state, done = scheduler.state, CrontabImport()
    jobs = _parse(documents.as_text(data, "The crontab"), done)
    if system is None and _has_user_column(jobs, path):
        system = True
    # Standard input has no path, so it counts as the same file in every directory.
    file_id = key_of(b"-" if path.name in ("-", "<stdin>") else os.fsencode(os.path.normpath(path)))[:16]
    admission, seen, lines = Admission(state, rights.owner(_OWNER.origin), state.clock()), Counter[str](), []
    for job in jobs:
        try:
            command = _command_of(job, system=system, path=path)
            new = _task_of(job, command)
            # A job is known by its times and its command. One that is listed twice runs twice, as it does in cron.
            seen[key := key_of(job.times.lower(), job.variables.get("CRON_TZ"), command)] += 1
            mark = _LineKey(f"{key}:{seen[key]}", key_of(job.variables)[:16], file_id, str(job.line))
            lines.append(_Line(mark=mark, job=new, draft=admission.draft(new)))
            script, *stdin = _split(command)
            if stdin:
                done.notes.append((job.line, _INPUT))
            if _has_background(script):
                done.notes.append((job.line, _BACKGROUND_NOTE))
        except TickworkError as error:
            done.refused.append((job.line, str(error)))
    plan = partial(_plan, state, lines, file_id, activate)
    for line in reconciler.reconcile(state, _OWNER, _SCOPE, plan, dry_run=dry_run):
        number = int(line.mark.line)
        done.notes += [(number, note) for note in line.notes]
        if line.refusal:
            done.refused.append((number, line.refusal))
        elif line.draft and line.task:
            done.known += 1
            done.activated += line.status == "resumed"
        elif draft := line.draft:
            when = schedules.short(read_schedule(draft.schedule_json or ""))
            done.new.append((number, ImportedJob(draft.name, when, draft.message)))
    done.refused.sort()
    return done


# Which task a line means


def _plan(state: State, listed: list[_Line], file: str, activate: bool) -> list[_Line]:
    """Match the lines with the tasks of earlier imports, and decide what happens to each.

    The file counts as an edit of an earlier crontab if it has the same path and still has one of its jobs. With only
    one of those two signs, a missing job may not have been removed: `crontab -l` no longer lists jobs that were moved
    to Tickwork. The active task of such a job is "in doubt", and no new line is imported until the owner settles it.
    """
    lines = [replace(line, notes=[]) for line in listed]
    stored = keys.keyed_tasks(state.store, _SCOPE, names=filter(None, (line.job.name for line in lines)))
    imported = [task for task in stored if task.scope == _SCOPE]
    left = pair(lines, imported, lambda line: line.mark.job, lambda task: _LineKey.of(task).job)
    left = [task for task in left if task.row.status not in FINAL]
    own = [task for task in left if _LineKey.of(task).file == file]
    own = pair(lines, own, lambda line: line.draft and line.draft.message, lambda task: task.row.message)
    own = pair(lines, own, lambda line: line.job.name, lambda task: task.name)
    continued = {_LineKey.of(line.task).file for line in lines if line.task} - {""}
    if file in continued:
        own = pair(
            lines, own, lambda line: line.draft and line.draft.schedule_json, lambda task: task.row.schedule_json
        )
    dropped = [task for task in own if file in continued or task.row.status == "paused"]
    active = [task for task in left if task.row.status != "paused" and _LineKey.of(task).file != file]
    in_doubt = [task for task in own if file not in continued and task.row.status != "paused"]
    in_doubt += [task for task in active if _LineKey.of(task).file in continued]
    alike = defaultdict[Hashable, list[KeyedTask]](list)
    for task in active:
        for sign in _signs(task.row):
            alike[sign].append(task)
    names, numbers = {task.name for task in stored}, defaultdict[str, Iterator[int]](lambda: count(2))
    for line in lines:
        assert line.draft
        if line.task:
            _plan_known(line, line.task, activate, in_doubt=bool(in_doubt))
        elif rivals := in_doubt or next(filter(None, map(alike.get, _signs(line.draft))), []):
            line.draft, line.refusal = None, _may_be_rewrite(rivals, file)
        else:
            # Number a name that is taken, since a shared name could not be used to find either task.
            while line.job.name and line.draft.name in names:
                line.draft = replace(line.draft, name=f"{line.job.name}-{next(numbers[line.job.name])}")
            names.add(line.draft.name)
            line.key, line.status = " ".join(line.mark), None if activate else "paused"
    return lines + [_unlisted(t, activate, in_doubt=True) for t in in_doubt] + [_unlisted(t, activate) for t in dropped]


def _signs(job: Draft | Row) -> tuple[Hashable, ...]:
    """Signs that a job of another file is the same job: the same command, or the same times and program."""
    return job.message, (job.schedule_json, job.message.split()[0])


def _may_be_rewrite(tasks: list[KeyedTask], file: str) -> str:
    ids = ", ".join(task.row.id for task in tasks[:_IDS_SHOWN]) + ", …" * (len(tasks) > _IDS_SHOWN)
    same_file = all(_LineKey.of(task).file == file for task in tasks)
    other = "import it from a file of another name" if same_file else "pause that task while you import"
    return (
        f"It may be a rewrite of {ids}, and would run twice. "
        f"If it is, cancel the old task and import again. If it is another job, {other}."
    )


def _plan_known(line: _Line, task: KeyedTask, activate: bool, *, in_doubt: bool) -> None:
    """Only what the crontab has changed is edited, so that the owner's other edits stay."""
    row, old, job, edit = task.row, _LineKey.of(task), line.job, dict[str, object]()
    if line.mark.job != old.job:
        edit |= {"userMessage": job.user_message, "schedule": to_builtins(job.schedule)}
    if line.mark.variables != old.variables:
        edit |= {"env": job.env, "workdir": job.workdir}
    if row.status in FINAL:
        line.notes.append(f"Its task {row.id} is {row.status}, so it does not run here.")
    elif edit and row.status != "paused" and not activate:
        line.key, line.refusal = task.key, f"It changes {row.id}, which is active. Import with --activate."
        return
    elif edit:
        line.edit = edit
        line.notes.append(f"It has changed, and replaces the old line of {row.id}.")
    if activate and row.status == "paused":
        if task.paused_by_import or not old.file:
            line.status = "resumed"
        else:
            line.notes.append(f"Its task {row.id} was paused by hand, and stays paused.")
    # While any task is in doubt, the others keep their old file hash, so that the next import sees the doubt too.
    # A dropped task stays marked as dropped until an import resumes it.
    keeps_file = in_doubt or not (old.file or activate)
    line.key = " ".join(line.mark._replace(file=old.file) if keeps_file else line.mark)


def _unlisted(task: KeyedTask, activate: bool, *, in_doubt: bool = False) -> _Line:
    """Plan for a task whose line is gone. It is paused rather than cancelled, so that a slip can be undone."""
    row = task.row
    line = _Line(mark=_LineKey.of(task), job=NewTask(user_message=row.message), task=task, key=task.key)
    if in_doubt:
        fate = "It still fires, since this may be another crontab. Cancel it if it should not."
    elif row.status != "paused" and not activate:
        fate = "It still fires, until you import with --activate."
    else:
        fate = "Its task is left paused, for you to cancel or resume."
        line.key, line.status = " ".join(line.mark._replace(file="")), "paused" if row.status == "pending" else None
    line.notes.append(f"The job that was here, {row.id} ({task.name or one_line(row.message, 60)}), is gone. {fate}")
    return line


# Reading a crontab


def _parse(text: str, done: CrontabImport) -> list[_Job]:
    """Return the jobs. A line that is neither a job nor a variable is added to `done.refused`."""
    jobs, variables, comments = list[_Job](), dict[str, str](), list[str]()
    for number, whole in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        line = whole.strip(" \t")
        if line.startswith("#"):
            comments.append(line)
            continue
        if job := re.fullmatch(_JOB, line):
            jobs.append(_Job(number, " ".join(job[1].split()), job[2] or "", variables, _name(comments)))
        elif (setting := re.fullmatch(_VARIABLE, line)) and (value := _unquoted(setting[2])) is not None:
            if setting[1] == "CRON_TZ" and value and value != (own := zones.resolve(None)):
                done.notes.append((number, _about_zone(value, own)))
            if setting[1] not in _NOT_KEPT:
                variables = variables | {setting[1]: value}
            elif value:
                done.notes.append((number, f"{setting[1]} is not kept. {_NOT_KEPT[setting[1]]}"))
        elif line.strip():
            # Nothing after = is shown, since it may be a secret.
            start = quote(re.sub("=.*", "=…", line))
            done.refused.append((number, f"{start} is neither five times and a command, nor NAME=value."))
        comments = []
        if len(jobs) + len(done.refused) > limits.TASK_FILE_TASKS or len(variables) > _MOST_VARIABLES:
            raise BadInput(
                f"A crontab may have {limits.TASK_FILE_TASKS:,} jobs and {_MOST_VARIABLES} variables. Split it."
            )
    return jobs


def _about_zone(zone: str, own: str) -> str:
    return (
        f"CRON_TZ is followed, as in cronie, so the times below it are in {quote(zone)}. Debian's and Ubuntu's cron "
        f"ignore it. If the jobs ran there, remove the line and import again, to keep them in this machine's {own}."
    )


def _unquoted(value: str) -> str | None:
    """Strip a value's quotes. As in cron, nothing is expanded. None if a quote is not closed."""
    if not value.startswith(("'", '"')):
        return value
    return value[1:-1] if value[1:].endswith(value[0]) and value[0] not in value[1:-1] else None


def _name(comments: list[str]) -> str | None:
    """A job's name, from a short one-line comment that is neither a column heading nor a commented-out job."""
    text = comments[0].strip("# \t") if len(comments) == 1 else ""
    if len(text) > _NAME_CHARS or re.search(r"(?i)[*=@|]|\b(?:dom|dow|weekday command)\b|^[\d,-]+\s[\d,-]+\s", text):
        return None
    return "-".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text.lower()))) or None


def _has_user_column(jobs: list[_Job], path: Path) -> bool:
    """Tell a system crontab by its path, or else by the first word of each job."""
    if path.parent.name == "cron.d" or path == Path("/etc/crontab"):
        return True
    words = [(match[1], job) for job in jobs if (match := re.fullmatch(_USER_COLUMN, job.rest))]
    if not words or len(words) < len(jobs):
        return False
    kinds = {(_is_user(word), _is_command(word, job.variables.get("PATH"))) for word, job in words}
    if (True, False) in kinds or (False, True) in kinds:
        return (True, False) in kinds
    word, job = words[0]
    raise BadInput(
        f"On line {job.line}, {quote(word)} could be a user or a command. "
        "Pass --system if the crontab has a column of users, or else --no-system. Nothing was imported."
    )


@lru_cache(maxsize=1024)
def _uid_of(user: str) -> int | None:
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None


def _is_user(word: str) -> bool:
    return word in _USUAL_USERS or _uid_of(word) is not None


@lru_cache(maxsize=1024)
def _is_command(word: str, path: str | None) -> bool:
    """`path` is the crontab's own PATH, if it sets one."""
    on_own_path = path and "\0" not in path and shutil.which(word, path=path)
    return bool(word in _BUILT_IN.split() or shutil.which(word) or on_own_path)


def _command_of(job: _Job, *, system: bool | None, path: Path) -> str:
    """The job's command. Refuses another user's job. `system` is None if the lack of a user column is a guess."""
    column = re.fullmatch(_USER_COLUMN, job.rest)
    user, command = None, job.rest
    if system and not column:
        raise BadInput("It has no user in front of its command, though this is a system crontab.")
    if system and column:
        user, command = column.groups()
    elif system is None and column and _is_user(column[1]) and not _is_command(column[1], job.variables.get("PATH")):
        raise BadInput(f"It seems to name the user {column[1]}, unlike other lines. Pass --system or --no-system.")
    elif "/var/spool/cron" in map(str, path.parents):
        user = path.name
    if user and _uid_of(user) != os.getuid():
        raise BadInput(f"It runs as {quote(user)}. Import it as that user.")
    return command


def _task_of(job: _Job, command: str) -> NewTask:
    """A task that acts as cron does: no retries, no late start, a long time limit, and a report only on output."""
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
        "notifyOn": "output",
        "maxLateMs": limits.DAY_MS // 24,
        "timeoutMs": limits.DAY_MS,
    }
    task = documents.convert(fields, NewTask)
    task.name, task.schedule = job.name, Cron(job.times, tz or zones.resolve(None))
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
    if sign := _daemon_sign(script):
        raise BadInput(
            f"It seems to leave a process running, {sign}, and a task's processes end with its run. "
            "Leave it to cron, or make it a systemd service."
        )
    plain = script
    # A task's processes end with its command, so the script must wait for those that it puts in the background.
    if _has_background(script) or "&>" in _bare(script):  # sh reads &> as & and then >
        script += '\ncode=$?; wait; exit "$code"'
    if stdin := "\n".join(lines):
        end = "END" + "_" * (max(map(len, lines)) if "END" in lines else 0)
        stdin = stdin.removesuffix("\n")
        script = f"exec <<'{end}'\n{stdin}\n{end}\n{script}"
    if script != plain and not re.fullmatch(r"(?:.*/)?(?:|ba|da|a|k|mk|z)sh", shell):
        raise BadInput(f"Its % or & needs a POSIX shell, and SHELL is {quote(shell)}. Move it into a script.")
    return script


def _has_background(script: str) -> bool:
    return bool(re.search(_BACKGROUND, _bare(script)))


def _bare(script: str) -> str:
    """The script without its quoted text and its comment."""
    return re.sub(r"(?:^|\s)#.*", "", re.sub(_QUOTED, "_", script))


def _daemon_sign(script: str) -> str | None:
    """The evidence, if any, that the script starts a daemon or a process that the shell cannot wait for."""
    for inner in re.findall(rf"(?:sh|flock)\b[^;&|'\"]{{0,200}} -\w*c +({_QUOTED})", script):
        if sign := _daemon_sign(f"({inner[1:-1]})"):
            return sign
    bare = _bare(script)
    if re.search(rf"{_BACKGROUND}\s*\)", bare):
        return "by & in a subshell"
    if re.search(r"\b(?:pgrep|pidof)\b", bare) and re.search(_BACKGROUND, bare):
        return "by & after pgrep or pidof"
    for command in re.split(r"[;&|()`]", bare):
        words = [word.rpartition("/")[2] for word in command.split() if not re.match(r"\w+=", word)]
        # Behind a wrapper and its options, any word may be the program.
        for at in range(len(words)) if words[:1] and words[0] in _WRAPPERS.split() else [0]:
            if found := re.match(_DETACHES, " ".join(words[at : at + 10]) + " "):
                return f"by {found[0].split()[0]}"
    return None


def _split(command: str) -> Iterator[str]:
    part = ""
    for piece in re.findall(r"\\.|[^\\%]+|.", command):
        if piece == "%":
            yield part
        part = "" if piece == "%" else part + ("%" if piece == "\\%" else piece)
    yield part
