"""Read and write task files, in TOML. Their keys, called words here, are the flags of `task create`."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ...common import limits
from ...common.errors import BadInput, Conflict, TickworkError
from ...common.records import At, Cron, Every, NewTask, Options, Schedule
from ...common.stamps import TASK_ID
from ...common.text import clean
from ...store import keys, views
from ...store.keys import KeyedTask
from ...store.rows import Row, read_options, read_schedule
from ...store.tasks import Draft
from ...workers.secrets import REDACTED
from ..requests import lookup, rights
from ..requests.admission import DEFAULT_AGENT
from ..schedules import cron, schedules, times
from ..service import Scheduler
from ..state import State
from ..validation import documents
from ..validation.spelling import flag_word, letters, nearest, quote

_LISTS = ("task", "tasks")
_JSON_WORDS = ("context", "schema")
_SCHEDULE = ("when", "at", "every", "cron", "tz")
# The JSON name behind each word. A field in milliseconds takes a duration.
_FIELDS = {"name": "name", "message": "userMessage", "agent": "agent", "session": "sessionId"} | {
    flag_word(name): name for name in Options.__struct_encode_fields__
}
WORD_FOR = {name: word for word, name in _FIELDS.items()} | {"everyMs": "every", "expression": "cron"}
_WORDS = {letters(word): word for word in (*_FIELDS, *_SCHEDULE, "id", "paused")}
# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_KEY = re.compile(
    r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){100}""", re.MULTILINE
)


class FileEntry(Struct):
    """One task of a file. `where` names it in errors. `given` has its keys as written, and `task` their meaning."""

    where: str
    given: dict[str, Any]
    task: NewTask
    id: str | None
    paused: bool | None

    @property
    def identity(self) -> str:
        return self.id or self.task.name or ""


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Put the task and the key in front of an error."""
    try:
        yield
    except TickworkError as error:
        name = error.param or ""
        field = re.split(r"[.\[]", name)[0]
        word, message = WORD_FOR.get(field, field), str(error)
        if name and message.startswith(name):
            message = word + message.removeprefix(field)
        elif word in _WORDS.values():
            message = f"{word}: {message}"
        raise type(error)(f"{where}: {message} Nothing was changed.", error.param) from None


def read(path: Path, now: int) -> list[FileEntry]:
    data = documents.read_limited(path, limits.TASK_FILE_BYTES, str(path), "Split it.")
    return parse(data, str(path), now, path.parent)


def parse(data: bytes, what: str, now: int, folder: Path = Path()) -> list[FileEntry]:
    """Parse a task file. Schema files that it names are relative to `folder`."""
    tables = list(_tables(_document(data, what), what))
    if len(tables) > limits.TASK_FILE_TASKS:
        raise BadInput(f"{what} has {len(tables):,} tasks, and the most is {limits.TASK_FILE_TASKS:,}. Split it.")
    entries = []
    for number, table in enumerate(tables, 1):
        name = table.get("name")
        where = f"{what}, task {quote(name) if isinstance(name, str) else number}"
        with blaming(where):
            given = _by_word(table)
            if isinstance(schema := given.get("schema"), str) and schema and not schema.lstrip().startswith("{"):
                given["schema"] = documents.read(folder / schema)
            entries.append(_entry(where, given, now))
    _refuse_repeats(entries)
    return entries


def _document(data: bytes, what: str) -> dict[str, Any]:
    text = documents.as_text(data, what).removeprefix("\ufeff")
    too_deep = BadInput(f"{what} {documents.TOO_DEEP}")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        found = re.search(r"line (\d+)", str(error))
        line = re.split(r"\r?\n", text)[int(found[1]) - 1] if found else ""
        bare = re.match(r"""\s*[\w-]+\s*=\s*[^\s"'\[{]""", line)
        fix = ' Text, durations and cron expressions take straight quotes, as in every = "1h".' if bare else ""
        shown = f" The line is {quote(line)}." if line else ""
        raise BadInput(f"{what} is not valid TOML: {str(error)[:300]}.{shown}{fix}") from None


def _tables(document: dict[str, Any], what: str) -> Iterator[dict[str, Any]]:
    shapes = "Start each task with [[task]] and give it a name, or with [tasks.NAME]."
    for key, value in document.items():
        if key.lower() not in _LISTS or not isinstance(value, dict | list):
            raise BadInput(f"{what}: {quote(key)} stands outside any task. {shapes}")
        for name, table in value.items() if isinstance(value, dict) else ((None, table) for table in value):
            if not isinstance(table, dict):
                raise BadInput(f"{what}: {quote(key if name is None else f'{key}.{name}')} is not a task. {shapes}")
            yield table if name is None else {"name": name} | table


def _by_word(table: dict[str, Any]) -> dict[str, Any]:
    """Normalize the table's keys, so that `max-steps`, `max_steps` and `maxSteps` are the same."""
    given = {}
    for key, value in table.items():
        word = _WORDS.get(key) or _WORDS.get(letters(key))
        if key == "in":
            raise BadInput("`in` would mean another time at each apply. Use `at`, with a date.")
        if not word:
            guess = "message" if key in ("prompt", "userMessage") else nearest(key, _WORDS.values())
            fix = f"Did you mean {guess}?" if guess else f"The keys are: {', '.join(_WORDS.values())}."
            raise BadInput(f"{quote(key)} is not a key of a task. {fix}")
        if word in given:
            raise BadInput(f"{word} is given twice. Keep one.")
        given[word] = value
    return given


def _entry(where: str, given: dict[str, Any], now: int) -> FileEntry:
    fields = {_FIELDS[word]: _value(word, value) for word, value in given.items() if word in _FIELDS and value != ""}
    task = documents.convert(fields, NewTask)
    task.name, task.schedule = task.name and clean(task.name), _schedule(given, now)
    task_id, paused = given.get("id"), given.get("paused")
    if task_id is not None and not (isinstance(task_id, str) and TASK_ID.fullmatch(task_id)):
        raise BadInput("id must be a whole task id, as `tickwork export` writes it. Remove it from a new task.")
    if not task_id and not task.name:
        raise BadInput("name is required: it is how the next apply knows the task.")
    if not isinstance(paused, bool | None):
        raise BadInput("paused must be true or false, with no quotes.")
    return FileEntry(where, given, task, task_id, paused)


def _value(word: str, value: Any) -> Any:
    if _FIELDS[word].endswith("Ms"):
        return times.parse_duration(_text(word, value), word)
    if word in ("after", "attach") and isinstance(value, str):
        return [value]
    if word in ("allow", "ask") and isinstance(value, str):
        return [] if value == "none" else value.replace(",", " ").split()
    if word == "env" and isinstance(value, dict):
        return {name: _text(word, each) if type(each) is int else each for name, each in value.items()}
    if word in _JSON_WORDS:
        try:
            text = value if isinstance(value, str) else json.dumps(value, default=lambda day: day.isoformat())
        except (RecursionError, ValueError):
            raise BadInput(f"{word} nests too deep, or has a number that is too large.") from None
        return documents.parse_json(text, word)
    return value


def _text(word: str, value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, str) or (type(value) in (int, float) and abs(value) < 1e30):  # type: ignore[arg-type]
        return str(value)
    raise BadInput(f"{word} must be a string.")


def _schedule(given: dict[str, Any], now: int) -> Schedule | None:
    words: dict[str, Any] = {word: _text(word, given[word]) for word in _SCHEDULE if word in given}
    kinds = [word for word in words if word != "tz"]
    if kinds[1:]:
        raise BadInput(f"A task has one schedule, but {' and '.join(kinds)} are given. Keep one.")
    schedule = schedules.from_words(**words, now=now, past="any")
    if isinstance(schedule, At) and not _stays(schedule, words, now):
        cause = f"{quote(words[kinds[0]])} would mean another time at a later apply."
        raise BadInput(f"{cause} Give a date with its year, or a schedule that repeats.", kinds[0])
    return schedule


def _stays(schedule: At, words: dict[str, Any], now: int) -> bool:
    """Whether the words mean the same time at any later apply. `friday` and `1 July` do not."""
    try:
        return schedule == schedules.from_words(**words, now=max(now, schedule.at) + 8 * limits.DAY_MS, past="any")
    except BadInput:
        return False


def _refuse_repeats(entries: list[FileEntry]) -> None:
    ids: set[str] = set()
    by_name: dict[str | None, FileEntry] = {}
    for entry in entries:
        with blaming(entry.where):
            if entry.id in ids:
                raise BadInput("An earlier task has this id too. Remove the id from the one that is a copy.")
            first = by_name.setdefault(entry.task.name, entry)
            if first is not entry and not (first.id and entry.id):
                raise BadInput("An earlier task has this name too. Rename one.")
        ids.update(filter(None, [entry.id]))


def words_of(fields: dict[str, Any], schedule: Schedule | None, now: int) -> dict[str, Any]:
    """Turn a task's fields, by JSON name, into the keys of a task file. False and unset values are left out."""
    words: dict[str, Any] = {"name": None, "message": None}
    if isinstance(schedule, At):
        moment = times.local_time(schedule.at)
        # `apply` refuses a past date on another machine, so an overdue time is written in epoch milliseconds.
        words["at"] = moment.replace(microsecond=schedule.at % 1000 * 1000) if schedule.at > now else schedule.at
    elif isinstance(schedule, Every):
        words["every"] = times.format_duration(schedule.every_ms, exact=True)
    elif isinstance(schedule, Cron):
        words |= {"cron": schedule.expression, "tz": schedule.tz}
    for word, name in _FIELDS.items():
        value = fields.get(name)
        words[word] = times.format_duration(value, exact=True) if value and name.endswith("Ms") else value
    return {word: value for word, value in words.items() if value is not None and value is not False}


def render(words: dict[str, Any]) -> str:
    """One [[task]] table."""
    import tomli_w

    # tomli-w drops the CR of a CRLF in a string of several lines.
    plain = "\\r" not in json.dumps(words, default=str)
    try:
        text = tomli_w.dumps({"task": words}, multiline_strings=plain)
    except TypeError:  # TOML has no null.
        return render(
            words | {word: json.dumps(words[word], ensure_ascii=False) for word in _JSON_WORDS if word in words}
        )
    return text.replace("[task]", "[[task]]", 1)


def export(scheduler: Scheduler) -> list[str]:
    """One TOML table for each task, oldest first. Each has its id, so that applying it finds the same task."""
    state = scheduler.state
    found = keys.exportable(state.store)[::-1]
    sharing = Counter(task.session_id for task in found)
    named = Counter(task.name for task in found)
    names = {task.row.id: task.name for task in found if task.name and named[task.name] == 1}
    usual, tables = {"agent": DEFAULT_AGENT, "max-attempts": state.settings.tasks.max_attempts}, []
    for task in found:
        row = task.row
        words = _words(task.name, row, state.clock())
        # Defaults are left out, so that they stay defaults. The base stays, as its default is the checked-out branch.
        defaulted = {WORD_FOR[name] for name in (task.defaulted or "").split()} - {"base"}
        words = {word: value for word, value in words.items() if word not in defaulted and usual.get(word) != value}
        words.setdefault("workdir", "")
        if "cron" in words:
            words["cron"] = cron.acceptable(words["cron"])
        if "env" in words:
            words["env"] = rights.without_secrets(state, words["env"])
        if "after" in words:
            words["after"] = [names.get(parent, parent) for parent in words["after"]]
        if sharing[task.session_id] > 1 or not lookup.is_generated(task.session_id):
            words["session"] = task.session_id
        if row.status != "pending":
            words["paused"] = True
        tables.append(render(words | {"id": row.id}))
    return tables


def has_masks(tables: list[str]) -> bool:
    return any(f' = "{REDACTED}"' in table for table in tables)


def count_live(scheduler: Scheduler) -> int:
    """Count the tasks that have not ended, so that the command can say how many an export leaves out."""
    counts = views.counts(scheduler.state.store)
    return counts["pending"] + counts["running"] + counts["paused"]


def differences(state: State, task: KeyedTask, draft: Draft) -> list[tuple[str, Any, Any]]:
    """Each word that changes, with its old and its new value. None means unset, or damaged."""
    new = _words(draft.name, draft, 0)
    try:
        old = _words(task.name, task.row, 0)
    except Conflict:
        old = {}
    changed = [word for word in old | new if old.get(word) != new.get(word)]
    for words in (old, new):
        if "env" in words:
            words["env"] = rights.without_secrets(state, words["env"])
    return [(word, old.get(word), new.get(word)) for word in changed]


def _words(name: str | None, task: Row | Draft, now: int) -> dict[str, Any]:
    try:
        options = msgspec.to_builtins(read_options(task.options_json))
        schedule = read_schedule(task.schedule_json) if task.schedule_json else None
    except msgspec.DecodeError as error:
        raise Conflict(f"{task.id} cannot be read: {error}. Mend it with `tickwork task edit`.") from None
    return words_of(options | {"name": name, "userMessage": task.message, "agent": task.agent}, schedule, now)
