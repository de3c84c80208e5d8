"""Store any number of tasks as a group: all of them, or none."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import chain, starmap
from typing import IO, Any, TypedDict, cast
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...common import limits, templates
from ...common.errors import BadInput, StoreError, TickworkError
from ...common.limits import NAME_CHARS, REPLY_CHARS
from ...common.locks import Lock
from ...common.records import Name, NewTask, Options
from ...common.templates import ABSENT, Spans, Template
from ...common.text import clean
from ...store import accounts, groups, keys, tasks
from ...store.database import as_json
from ...store.keys import KeyedTask
from ...store.rows import read_options
from ...store.tasks import Draft, Source, Spool
from ..lifecycle import placeholders
from ..settings.blocks import Settings
from ..state import State
from ..validation import batch_files, documents, sources, tables
from ..validation.cells import Originals
from ..validation.spelling import flag_word, quote
from ..writer import Writer, writing
from . import costs
from .admission import Admission
from .rights import Caller

_TOTAL = re.compile(r"(grand )?total:?|sum", re.IGNORECASE)


class Filled(Struct, gc=False):
    """A row with its finished message. `outside` marks where the row's values stand in the message."""

    message: str
    outside: Spans
    key: str | None
    cells: dict[str, object]
    originals: Originals | None = None
    folder: str | None = None
    own: dict[str, Any] | None = None
    """Task fields that the row sets itself, such as the agent of a line of a batch file."""


def _read_rows(
    table: sources.Table, message: str, options: Options, key: str | None, note: Callable[[str], None]
) -> Iterator[tuple[int, Filled]]:
    """Yield each row with its number. `key` is the column that holds the rows' keys."""
    template, noun = Template(message), table.noun
    require_placeholder(template, options)
    inserted = 0 if _is_bare(template) else len(template.names)
    gaps = first_gap = number = 0
    cells: dict[str, object] = {}
    wanted = [*template.names, *placeholders.columns(options), *([] if key is None else [key])]
    for number, cells, originals in table.rows(wanted):
        try:
            filled = Filled(*fill(template, cells), None if key is None else _key(key, cells), cells, originals)
        except BadInput as error:
            raise BadInput(f"{noun} {number}: {error} Nothing was stored.") from None
        if table.folder:
            filled.folder, filled.key = table.folder, filled.key or _file_key(str(cells["path"]), table.folder)
        if len(filled.outside) < inserted:
            gaps, first_gap = gaps + 1, first_gap or number
        yield number, filled
    if gaps:
        note(f"Rows with an empty value in their message: {gaps:,}. The first is on {noun.lower()} {first_gap}.")
    if _TOTAL.fullmatch(str(next(filter(None, cells.values()), ""))):
        note(f"{noun} {number} looks like a row of totals, and counts as a task too.")


def _read_lines(file: IO[bytes], settings: Settings, shared: NewTask, note: Callable[[str], None]) -> "Entries":
    """Each line is a whole task, or a request for OpenAI's batch API."""
    left_out: set[str] = set()
    agent_of = {agent.model: name for name, agent in reversed(settings.agents.items()) if agent.kind().paced}
    for number, line in tables.read_json_lines(file):
        if not batch_files.is_request(line):
            yield number, line
            continue
        try:
            cells = documents.decode(line, dict[str, object])
            request = batch_files.read(cells)
            _check_length(len(request.message))
            filled = Filled(request.message or " ", [], _key("custom_id", cells), cells)
        except BadInput as error:
            raise BadInput(f"Line {number}: {error} Nothing was stored.") from None
        agent = shared.agent or agent_of.get(request.model) or f"openai:{request.model}"
        filled.own = {"agent": agent, "schema": shared.schema or request.schema}
        left_out |= request.left_out
        yield number, filled
    if left_out:
        note(f"The agent's own settings apply in place of the file's {', '.join(map(quote, sorted(left_out)))}.")


def require_placeholder(template: Template, options: Options) -> None:
    """Refuse a message that is the same for every row. A placeholder in a guard counts, as its output is appended."""
    if not template.names and not (template.words[0].strip() and placeholders.columns(options)):
        raise BadInput(
            'The message has no placeholder, so each row would get the same one. Name a column: "Rate this: {{text}}"'
        )


def fill(template: Template, cells: dict[str, object]) -> tuple[str, Spans]:
    """If the template is a single placeholder, that column is the prompt itself, and is not marked as outside data."""
    texts = {name: tables.text(name, cells) for name in dict.fromkeys(template.names)}
    values = [texts[name] for name in template.names]
    _check_length(template.length(values))
    message, spans = template.fill(values)
    if not message.strip():
        raise BadInput(f"{quote(template.names[0])} is empty, so the message would be blank. Fill or remove the row.")
    return message, [] if _is_bare(template) else spans


def _check_length(length: int) -> None:
    if length > REPLY_CHARS:
        raise BadInput(
            f"The message would have {length:,} characters, and the most is {REPLY_CHARS:,}. "
            "Shorten the row, or put the text in a file and --attach that."
        )


def _file_key(path: str, folder: str) -> str:
    """A file's key is its path in the folder. Its position would shift when a new file is added."""
    key = path.removeprefix(clean(folder)).lstrip("/")
    return key if len(key) <= NAME_CHARS else f"{crc32(key.encode()):08x}…{key[9 - NAME_CHARS :]}"


def _is_bare(template: Template) -> bool:
    return len(template.names) == 1 and not "".join(template.words).strip()


def _key(column: str, cells: dict[str, object]) -> str:
    if not 0 < len(key := tables.text(column, cells).strip()) <= NAME_CHARS:
        raise BadInput(f"The key in {quote(column)} must have 1 to {NAME_CHARS} characters, and has {len(key):,}.")
    return key


# Each part is inserted in one transaction, which a due task may have to wait for.
PART_TASKS = 10_000
PART_CHARS = 8 * limits.MIB
_JSON_NAMES = dict(zip(NewTask.__struct_fields__, NewTask.__struct_encode_fields__, strict=True))
_in_order = msgspec.json.Encoder(order="deterministic").encode


Entries = Iterable[tuple[int, bytes | Filled]]
"""Pairs of a line or row number, for errors, and a task as JSON or a row of a table."""


class Load(Struct):
    """`defaults`, by JSON name, fills the fields that an entry lacks. Its `notify` is also the group's channel."""

    entries: Entries
    noun: str
    group: str
    defaults: Mapping[str, Any]
    max_total_usd: float | None


class FileOptions(TypedDict, total=False):
    """`message` is the template for the rows of a table, and `key` is the column that holds their keys."""

    group: str | None
    defaults: Mapping[str, Any]
    max_total_usd: float | None
    message: str | None
    key: str | None
    encoding: str | None


def of_entries(entries: Entries, noun: str, group: str | None, defaults: Mapping[str, Any], cap: float | None) -> Load:
    name = f"g-{os.urandom(4).hex()}" if group is None else documents.convert(clean(group), Name, "The group's name")
    return Load(entries, noun, name, defaults, costs.read_cap(cap))


@contextmanager
def from_source(
    state: State,
    source: sources.Source,
    note: Callable[[str], None],
    *,
    group: str | None = None,
    defaults: Mapping[str, Any] = {},
    max_total_usd: float | None = None,
    message: str | None = None,
    key: str | None = None,
    encoding: str | None = None,
) -> Iterator[Load]:
    """Open the source as a `Load`. Its entries can be read only inside the block."""
    if message is None and (key, encoding) != (None, None):
        raise BadInput('--key and --encoding are for a table. Say how a row becomes a message: --message "{{COLUMN}}"')
    shared = _shared(defaults)
    with sources.opened(source, state.directory, note, encoding) as table:
        entries: Entries
        if message is not None:
            entries = _read_rows(table, message, shared, key, note)
        elif table.text:
            entries = _read_lines(table.text, state.settings, shared, note)
        elif sources.is_dicts(source):
            entries = enumerate(map(documents.encode, cast(Iterable[object], source)), 1)
        else:
            raise BadInput(
                'Say how each row becomes a message: --message "Rate this: {{COLUMN}}". A file has {{path}}.'
            )
        yield of_entries(entries, table.noun, group, defaults, max_total_usd)


def _shared(defaults: Mapping[str, Any]) -> NewTask:
    return documents.decode(documents.encode({**defaults, "userMessage": "-"}), NewTask)


def load(state: State, caller: Caller, given: Load, note: Callable[[str], None]) -> int:
    """Store the tasks, and return how many were new."""
    with closing(_Loader(state, caller, given)) as loading, Lock.new(state.directory) as loader:
        loading.read()
        notes = loading.about_deadlines()
        created = loading.accept(loader.name)
        try:
            _insert_staged(state, loader.name, all_new=created == loading.count)
        except StoreError as error:
            raise StoreError(
                f"{error}\nAll of the tasks were accepted, as the group {quote(given.group)}, and the next scheduler "
                "or drain adds the rest. Loading them again under another name would run them twice."
            ) from error
    for sentence in notes:
        note(sentence)
    return created


def preview(state: State, caller: Caller, given: Load, note: Callable[[str], None]) -> costs.Preview:
    """Make every check that `load` makes, and store nothing."""
    with closing(_Loader(state, caller, given)) as loading:
        loading.read()
        loading.check_group()
        for sentence in loading.about_deadlines():
            note(sentence)
        return costs.preview(state, loading.new_drafts(), groups.named_group(given.group))


def finish_dead_loads(state: State) -> None:
    for loader in tasks.loaders(state.store):
        if not state.alive(loader):
            _insert_staged(state, loader)


def _insert_staged(state: State, loader: str, *, all_new: bool = False) -> None:
    while True:
        if state.settings.tasks.run_on_create:
            state.wake_leaders()
        if loader not in tasks.loaders(state.store):
            return
        state.store.make_way()
        with writing(state.store, state.clock) as writer:
            if part := tasks.unstage(state.store, loader):
                writer.insert(*part, all_new=all_new, accepted=True)


class _Loader:
    """Checks and stores one load. The first part of the tasks stays in memory, and the rest go to a spool file."""

    def __init__(self, state: State, caller: Caller, given: Load) -> None:
        self._state, self._store, self._load = state, state.store, given
        self._group_id = groups.named_group(given.group)
        self._source = Source(state.clock(), caller.origin, caller.trigger, self._group_id)
        self._admission = Admission(state, caller, self._source.created_at)
        self._shared = _shared(given.defaults)
        self._defaults = [
            (field, getattr(self._shared, field))
            for field, name in _JSON_NAMES.items()
            if name in given.defaults and field not in ("user_message", "schedule", "when")
        ]
        self._spool = Spool()
        self._first: list[Draft] = []
        self.count = 0
        self._agents: set[str] = set()
        self._has_own_keys = self._has_own_schedules = self._has_deadlines = False

    def close(self) -> None:
        self._spool.close()

    def read(self) -> None:
        """Check each entry, and that no two have the same key."""
        part: list[Draft] = []
        lines: dict[str, int] = {}
        size = 0
        for position, (number, entry) in enumerate(self._load.entries, 1):
            try:
                draft = self._draft(entry)
            except TickworkError as error:
                raise type(error)(self._about(number, str(error)), error.param) from None
            if draft.key:
                self._has_own_keys = True
            else:
                draft.key = str(position)
            if (earlier := lines.setdefault(draft.key, number)) != number:
                raise self._repeated(draft.key, earlier, number)
            part.append(draft)
            size += len(draft.message) + len(draft.options_json) + len(draft.cells_json or "")
            if len(part) == PART_TASKS or size >= PART_CHARS:
                self._keep(part, lines)
                part, lines, size = [], {}, 0
        if part:
            self._keep(part, lines)
        if self._has_own_keys and self.count > len(self._first) and (repeated := self._spool.repeated_key()):
            raise self._repeated(*repeated)

    def check_group(self) -> None:
        """Refuse a cap that cannot be enforced, or a channel other than the group's."""
        if self._load.max_total_usd or accounts.cap_of(self._store, self._group_id):
            present = groups.first_of_each_agent(self._store, self._group_id)
            costs.require_known(self._state.settings, self._agents.union(present))
        if (channel := groups.channel(self._store, self._group_id)) and self._shared.notify not in (None, channel):
            raise BadInput(f"The group reports to {channel}. Change that with `task edit --group`.", "notify")

    def about_deadlines(self) -> list[str]:
        if not self._has_deadlines:
            return []
        now, cap = self._source.created_at, self._load.max_total_usd
        return list(costs.about_deadlines(self._state, self.new_drafts(), now, self._group_id, cap))

    def new_drafts(self) -> Iterator[Draft]:
        """Yield the drafts whose keys are new to the group. Refuse a known key that comes with different content."""
        for part in chain([self._first], (tasks.unpack(body)[1] for body in self._spool.bodies())):
            known = tasks.loaded_as(self._store, self._group_id, [draft.key or "" for draft in part])
            for draft in part:
                if draft.key not in known:
                    yield draft
                elif known[draft.key] not in (draft.checksum, draft.message, None):
                    self._refuse_changed(draft)

    def accept(self, loader: str) -> int:
        """Commit the load. Keys are compared outside the write lock, so it starts over if another load got in first."""
        store, group_id = self._store, self._group_id
        while self.count or tasks.group_in_use(store, group_id):
            while other := tasks.loader_of(store, group_id):
                _insert_staged(self._state, other)
            last = tasks.last_seq(store)
            self.check_group()
            created = sum(1 for _ in self.new_drafts()) if tasks.group_in_use(store, group_id) else self.count
            with writing(store, self._state.clock) as writer:
                if not tasks.added_since(store, group_id, last) and not tasks.loader_of(store, group_id):
                    self._write(writer, loader, created)
                    return created
        return 0

    def _write(self, writer: Writer, loader: str, created: int) -> None:
        """This commit accepts the whole load. If this process dies after it, the next leader inserts the rest."""
        if created:
            writer.insert(self._source, self._first, all_new=created == self.count)
            tasks.stage(self._store, loader, self._group_id, self._spool.bodies())
        if self._load.max_total_usd:
            writer.cap_group(self._group_id, self._load.max_total_usd)
        if self._shared.notify:
            groups.set_channel(self._store, self._group_id, self._shared.notify)

    def _draft(self, entry: bytes | Filled) -> Draft:
        """The checksum omits `paused` and the default schedule, since `--in 1h` is a different time at each load."""
        row: Filled | None = None
        if isinstance(entry, bytes):
            new = documents.decode(entry, NewTask)
            for field, value in self._defaults:
                own = getattr(new, field)
                if own is None or (own is False and not _has_field(entry, _JSON_NAMES[field])):
                    setattr(new, field, value)
        else:
            row = entry
            new = replace(
                self._shared, user_message=row.message, key=row.key, schedule=None, when=None, **row.own or {}
            )
        checksum = crc32(_in_order(replace(new, paused=False) if new.paused else new))
        if new.schedule or new.when:
            self._has_own_schedules = True
        else:
            new.schedule, new.when = self._shared.schedule, self._shared.when
        draft = self._admission.draft(new, outside=row.outside if row else (), row=bool(row))
        if row:
            placeholders.check_row(new, row.cells)
            checksum = crc32(_in_order(row.cells), checksum)
            draft.cells_json, draft.folder = as_json(row.cells), row.folder
            draft.originals_json = as_json(row.originals) if row.originals else None
        draft.checksum = checksum
        return draft

    def _keep(self, part: list[Draft], lines: dict[str, int]) -> None:
        # SQLite indexes random ids much faster when they are sorted.
        for draft, task_id in zip(part, sorted([draft.id for draft in part]), strict=True):
            draft.id = task_id
        self._spool.add(lines, tasks.pack(self._source, part) if self._first else None)
        self._first = self._first or part
        self.count += len(part)
        for agent, options in {(draft.agent, draft.options_json) for draft in part}:
            self._agents.update(filter(None, (agent, read_options(options).fallback)))
            self._has_deadlines |= bool(read_options(options).by)

    def _repeated(self, key: str, earlier: int, number: int) -> BadInput:
        cause = f"{self._load.noun.lower()} {earlier} has the key {quote(key)} too. Keys must differ."
        return BadInput(self._about(number, cause), "key")

    def _refuse_changed(self, draft: Draft) -> None:
        """Raise an error that names what differs from the stored task. Pass if an edit has since made them equal."""
        key = draft.key or ""
        task = keys.member(self._store, self._group_id, key)
        (member,) = groups.inputs(self._store, [task.row.seq])
        old, new = (msgspec.json.decode(cells or "{}") for cells in (member.cells_json, draft.cells_json))
        own_edit = f"tickwork task edit {task.row.id}"
        if column := next((name for name in old | new if old.get(name, ABSENT) != new.get(name, ABSENT)), None):
            was, now = (quote(templates.as_text(row[column])) if column in row else "missing" for row in (old, new))
            cause = f"and its column {quote(column)} was {was}, not {now}"
            fix = f"Put that back. `{own_edit} --message TEXT` changes what the task is asked."
        elif draft.session_id not in (None, task.session_id):
            cause, fix = "in another session", "A task's session cannot change."
        elif changes := self._changes(task, draft):
            shared = draft.cells_json or changes.keys() <= self._load.defaults.keys()
            edit = f"tickwork task edit --group {shlex.quote(self._load.group)}" if shared else own_edit
            cause = f"with another {' and '.join(f'--{_word(field)}' for field in changes)}"
            fix = f"Load it as before, and then change that: `{' '.join([edit, *starmap(_flag, changes.items())])}`."
        else:
            return
        other = (
            "For a second task, use a new key or another group."
            if self._has_own_keys
            else "With no keys given, a key is a position: add new ones at the end, or use another group."
        )
        cause = f"The group has the key {quote(key)} already, {cause}. {fix} {other}"
        raise BadInput(self._about(self._spool.line_of(key), cause), "key")

    def _changes(self, task: KeyedTask, draft: Draft) -> dict[str, object]:
        """The fields in which the draft differs from the stored task, by JSON name."""
        old, new = (
            {"userMessage": each.message, "agent": each.agent, "name": name, "when": each.schedule_json}
            | msgspec.json.decode(each.options_json)
            for each, name in ((task.row, task.name), (draft, draft.name))
        )
        # Compare with the group's channel, since a task's own copy of it can be out of date.
        old["notify"] = groups.channel(self._store, self._group_id) or old.get("notify")
        if not self._has_own_schedules and (draft.cells_json or draft.schedule_json):
            del old["when"], new["when"]
        changes = {field: new.get(field) for field in old | new if old.get(field) != new.get(field)}
        # The default workdir is wherever the command ran, so report it only if nothing else differs.
        return {field: value for field, value in changes.items() if field != "workdir"} or changes

    def _about(self, number: int, cause: str) -> str:
        return f"{self._load.noun} {number}: {cause} Nothing was stored."


def _word(field: str) -> str:
    return flag_word(field).removeprefix("user-")


def _flag(field: str, value: object) -> str:
    """The `task edit` flag that sets a field. A value that may be long, secret or outside data is shown as `…`."""
    word = _word(field)
    if value is None:
        return f"--unset {'schedule' if field == 'when' else word}"
    if value is True:
        return f"--{word}"
    if field in ("userMessage", "when", "after") or isinstance(value, dict):
        return f"--{word} …"
    text = (",".join(value) or "none") if isinstance(value, list) else f"{value}{'ms' * field.endswith('Ms')}"
    return f"--{word} {shlex.quote(text)}"


def _has_field(line: bytes, name: str) -> bool:
    """Whether the line sets the field to false itself. Most lines have no `false`, and are not parsed again."""
    return b"false" in line and name in documents.decode(line, dict[str, object])
