"""Import a crontab: read it by the rules of Vixie cron and cronie, and keep one `shell` task for each job."""

import os
import pwd
import re
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from msgspec import Struct, field, to_builtins

from ...common import limits
from ...common.errors import BadInput, TickworkError
from ...common.records import Cron, NewTask
from ...common.text import one_line
from ...store import file_tasks, keys
from ...store.file_tasks import FileTask
from ...store.inserts import Draft, Source
from ...store.rows import Row
from ..requests import actions, rights
from ..requests.admission import Admission
from ..requests.creation import key_of
from ..schedules import cron, zones
from ..schedules.english import WEEKDAY
from ..state import State
from ..validation import documents
from ..validation.spelling import quote
from ..writer import Writer, writing
from . import activation
from .activation import ORIGIN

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


class LineKey(NamedTuple):
    """What a task's key remembers of its line. `job` stands for the times and the command.

    `file` is empty once the crontab has dropped the line.
    """

    job: str
    variables: str = ""
    file: str = ""
    line: str = "0"

    @classmethod
    def of(cls, task: FileTask) -> "LineKey":
        return cls(*(task.key or "").split(" "))

    @property
    def key(self) -> str:
        return " ".join(self)


class Line(Struct):
    """`task` is the stored one that it means. `may_replace` are active ones of which it could be a rewrite."""

    mark: LineKey
    new: NewTask
    draft: Draft
    task: FileTask | None = None
    may_replace: Sequence[FileTask] = ()

    @property
    def number(self) -> int:
        return int(self.mark.line)


class Unlisted(NamedTuple):
    """Live tasks with no line. `removed` were taken out of this crontab, and `in_doubt` may have been."""

    removed: list[FileTask]
    in_doubt: list[FileTask]


def pair(lines: Sequence[Line], stored: Sequence[FileTask], file: str) -> Unlisted:
    """Fill in the `task` or the `may_replace` of each line.

    A file is an edit of an earlier one if it has the same path and still has one of its jobs. With only one of these
    signs, it may as well hold other jobs: `crontab -l` no longer lists those that were moved here.
    """
    by_job = {LineKey.of(task).job: task for task in stored}
    for line in lines:
        line.task = by_job.pop(line.mark.job, None)
    free = [task for task in by_job.values() if task.row.status not in ("completed", "cancelled")]
    own = [task for task in free if LineKey.of(task).file == file]
    own = _match(lines, own, lambda each, _: each.message)
    own = _match(lines, own, lambda _, name: name)
    continued = {LineKey.of(line.task).file for line in lines if line.task} - {""}
    if file in continued:
        _match(lines, own, lambda each, _: each.schedule_json)
    taken = {line.task.row.seq for line in lines if line.task}
    unlisted, alike = Unlisted([], []), defaultdict[Hashable, list[FileTask]](list)
    for task in (task for task in free if task.row.seq not in taken):
        home, active = LineKey.of(task).file, task.row.status != "paused"
        if home == file and (file in continued or not active):
            unlisted.removed.append(task)
        elif active and (home == file or home in continued):
            unlisted.in_doubt.append(task)
        elif active:
            for sign in _signs(task.row):
                alike[sign].append(task)
    for line in lines:
        if not line.task:
            line.may_replace = unlisted.in_doubt or next(filter(None, map(alike.get, _signs(line.draft))), ())
    return unlisted


def _match(
    lines: Sequence[Line], tasks: list[FileTask], shared: Callable[[Draft | Row, str | None], str | None]
) -> list[FileTask]:
    """Give each line that has no task one with which it has `shared` in common. Returns the tasks that are left."""
    waiting = defaultdict[str | None, list[FileTask]](list)
    for task in tasks:
        waiting[shared(task.row, task.name)].append(task)
    for line in lines:
        if not line.task and (value := shared(line.draft, line.draft.name)) and waiting[value]:
            line.task = waiting[value].pop()
    return [task for left in waiting.values() for task in left]


def _signs(job: Draft | Row) -> tuple[Hashable, ...]:
    """That a job of another file may be the same one: its command, or its times and its program."""
    return job.message, (job.schedule_json, job.message.split()[0])


_SCOPE = "import:crontab"
_OWNER = rights.Caller(origin=ORIGIN, owner=True)
_IDS_SHOWN = 3


class CrontabImport(Struct):
    """Each entry of a list starts with its line's number. `notes` say what may surprise."""

    new: list[tuple[int, Draft]]
    known: int
    activated: int
    refused: list[tuple[int, str]]
    notes: list[tuple[int, str]]


class _Plan(Struct):
    """What becomes of the tasks that are here already, by their numbers."""

    edits: dict[int, dict[str, object]] = {}
    pausing: list[int] = []
    waking: set[int] = set()
    keys: list[tuple[int, str | None]] = []


def from_crontab(
    state: State,
    file: IO[bytes],
    path: Path,
    *,
    system: bool | None = None,
    dry_run: bool = False,
    activate: bool = False,
) -> CrontabImport:
    """`system` says whether the file has a column of users, if the caller knows."""
    if len(data := file.read(limits.TASK_FILE_BYTES + 1)) > limits.TASK_FILE_BYTES:
        raise BadInput(f"The crontab is larger than {limits.TASK_FILE_BYTES:,} bytes. Split it.")
    table = parse(documents.as_text(data, "The crontab"))
    if system is None and has_user_column(table.jobs, path):
        system = True
    done = CrontabImport([], 0, 0, table.unread, table.notes)
    # The name of standard input is no path, so it is the same file in every directory.
    file_id = key_of(b"-" if path.name in ("-", "<stdin>") else os.fsencode(os.path.normpath(path)))[:16]
    lines = _lines(state, table.jobs, path, file_id, system, done)
    # Pairing is under the write lock, so that two imports at once cannot both take a line for new.
    with writing(state.store, state.clock) as writer:
        stored = file_tasks.candidates(state.store, _SCOPE, [], filter(None, (line.draft.name for line in lines)))
        unlisted = pair(lines, [task for task in stored if task.scope == _SCOPE], file_id)
        plan = _Plan()
        _plan_new(lines, done, activate)
        _plan_known(state, lines, plan, done, activate, in_doubt=bool(unlisted.in_doubt))
        _plan_unlisted(unlisted, plan, done, activate)
        _number_names([draft for _, draft in done.new], stored)
        if not dry_run:
            _write(state, writer, plan, [draft for _, draft in done.new])
    state.wake_leaders()
    done.refused.sort()
    return done


def _plan_new(lines: Sequence[Line], done: CrontabImport, activate: bool) -> None:
    for line in lines:
        if line.may_replace:
            ids = ", ".join(task.row.id for task in line.may_replace[:_IDS_SHOWN])
            cause = f"It may be a rewrite of {ids}{', …' * (len(line.may_replace) > _IDS_SHOWN)}, and would run twice."
            if all(LineKey.of(task).file == line.mark.file for task in line.may_replace):
                other = "import it from a file of another name"
            else:
                other = "pause that task while you import"
            fix = f"If it is, cancel the old task and import again. If it is another job, {other}."
            done.refused.append((line.number, f"{cause} {fix}"))
        elif not line.task:
            line.draft.key, line.draft.paused = line.mark.key, not activate
            done.new.append((line.number, line.draft))


def _plan_known(
    state: State, lines: Sequence[Line], plan: _Plan, done: CrontabImport, activate: bool, *, in_doubt: bool
) -> None:
    """While a task is `in_doubt`, the others stay with their old file, so that the next import sees the doubt too."""
    known = [(line, line.task) for line in lines if line.task]
    never_activated = activation.paused_by_import(state, [task.row for _, task in known])
    for line, task in known:
        row, old = task.row, LineKey.of(task)
        if row.status in ("completed", "cancelled"):
            done.notes.append((line.number, f"Its task {row.id} is {row.status}, so it does not run here."))
        elif changes := _changes(line, old):
            if row.status != "paused" and not activate:
                done.refused.append((line.number, f"It changes {row.id}, which is active. Import with --activate."))
                continue
            plan.edits[row.seq] = changes
            done.notes.append((line.number, f"It has changed, and replaces the old line of {row.id}."))
        if activate and row.status == "paused":
            if row.seq in never_activated or not old.file:
                plan.waking.add(row.seq)
            else:
                done.notes.append((line.number, f"Its task {row.id} was paused by hand, and stays paused."))
        # Only an import that resumes a dropped task may forget that it was dropped.
        keeps_file = in_doubt or not (old.file or activate)
        if (mark := line.mark._replace(file=old.file) if keeps_file else line.mark) != old:
            plan.keys.append((row.seq, mark.key))
        done.known += 1
    done.activated = len(plan.waking)


def _changes(line: Line, old: LineKey) -> dict[str, object]:
    """Only what the crontab has changed, so that the owner's other edits stay."""
    changes: dict[str, object] = {}
    if line.mark.job != old.job:
        changes |= {"userMessage": line.new.user_message, "schedule": to_builtins(line.new.schedule)}
    if line.mark.variables != old.variables:
        changes |= {"env": line.new.env, "workdir": line.new.workdir}
    return changes


def _plan_unlisted(unlisted: Unlisted, plan: _Plan, done: CrontabImport, activate: bool) -> None:
    """A dropped task is paused and not cancelled, so that a slip in the file can be undone."""

    def tell(task: FileTask, outcome: str) -> None:
        label = f"{task.row.id} ({task.name or one_line(task.row.message, 60)})"
        done.notes.append((int(LineKey.of(task).line), f"The job that was here, {label}, is gone. {outcome}"))

    for task in unlisted.in_doubt:
        tell(task, "It still fires, since this may be another crontab. Cancel it if it should not.")
    for task in unlisted.removed:
        if task.row.status != "paused" and not activate:
            tell(task, "It still fires, until you import with --activate.")
            continue
        tell(task, "Its task is left paused, for you to cancel or resume.")
        plan.pausing += [task.row.seq] if task.row.status == "pending" else []
        plan.keys.append((task.row.seq, LineKey.of(task)._replace(file="").key))


def _write(state: State, writer: Writer, plan: _Plan, new: list[Draft]) -> None:
    keys.assign(state.store, _SCOPE, plan.keys)
    writer.change(list(plan.edits), lambda row: actions.edit(plan.edits[row.seq], state, _OWNER, row, writer))
    activation.resume(state, writer, plan.waking)
    writer.change(plan.pausing, lambda row: actions.pause(state, _OWNER, row, writer))
    writer.insert(Source(writer.now, ORIGIN, "user", key_scope=_SCOPE), new)


def _lines(
    state: State, jobs: list[Job], path: Path, file_id: str, system: bool | None, done: CrontabImport
) -> list[Line]:
    """A job is known by its times and its command. One that is listed twice runs twice, as it does in cron."""
    admission, seen, lines = Admission(state, rights.owner(ORIGIN), state.clock()), Counter[str](), []
    for job in jobs:
        try:
            command = command_of(job, system=system, path=path)
            task = task_of(job, command)
            task.name = job.name
            seen[key := key_of(job.times.lower(), job.variables.get("CRON_TZ"), command)] += 1
            mark = LineKey(f"{key}:{seen[key]}", key_of(job.variables)[:16], file_id, str(job.line))
            lines.append(Line(mark, task, admission.draft(task)))
            if has_input(command):
                done.notes.append(
                    (job.line, "As in cron, the first bare % ends the command, and the rest is its input.")
                )
        except TickworkError as error:
            done.refused.append((job.line, str(error)))
    return lines


def _number_names(drafts: list[Draft], stored: list[FileTask]) -> None:
    """A name that two tasks share would find neither."""
    taken, numbers = {task.name for task in stored}, defaultdict[str, Iterator[int]](lambda: count(2))
    for draft in drafts:
        name = draft.name
        while name and draft.name in taken:
            draft.name = f"{name}-{next(numbers[name])}"
        taken.add(draft.name)
