"""The slot of an --each task: split its input into items, wait for them, and gather their replies."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import msgspec
from msgspec.structs import replace

from ...common import limits
from ...common.records import NO_REPLY, Wait
from ...common.stamps import new_id
from ...common.templates import ABSENT, Template, as_text
from ...common.text import clean, cut, failed_items
from ...store import groups, inbox, pruning, queue, run_requests, runs, sessions, tasks
from ...store.database import Store, as_json
from ...store.rows import Row
from ...store.tasks import Draft, Source
from ...workers.protocol import Failure
from ..lifecycle import derivation, inputs, notices, placeholders, policies, transitions
from ..lifecycle.inputs import UnusableInput
from ..lifecycle.policies import Effects

_FENCE = re.compile(r"^ {0,3}(```|~~~)[^\n]*+\n(.*?)^ {0,3}\1", re.MULTILINE | re.DOTALL)
# The array starts a line, or follows a sentence of three or more words that ends in a colon.
_ARRAY_START = re.compile(r"\A(?:[^\s\[{]++ ){2,}[^\s\[{]++(?<=:) (?=\[)|^[ \t]*+(?=\[)", re.MULTILINE)
_ARRAY_END = re.compile(r".*\](?=\.?[ \t\r]*$)", re.MULTILINE | re.DOTALL)
_SPREAD_JSON = re.compile(r"""^[\[{][ \t\r]*\n(?:[ \t]|["{\[])""", re.MULTILINE)


def split(reply: str, most: float = limits.ITEMS) -> list[object]:
    """Split a reply into items: a JSON array, alone, in a code fence or amid prose; or else its non-empty lines."""
    text = reply.removeprefix("\ufeff").strip()
    if text == NO_REPLY:
        return []
    fenced = [found[2].strip() for found in islice(_FENCE.finditer(text), 2)] if text[:1] != "[" else []
    only_block = fenced if len(fenced) == 1 else []
    for candidate in (text, *only_block) if only_block else (_without_prose(text),):
        if candidate.startswith("["):
            with suppress(msgspec.DecodeError):
                return _within_limit(_array(candidate), most)
            _refuse_broken_array(candidate)
        elif candidate.startswith("{") and "\n" in candidate and isinstance(placeholders.with_fields(candidate), dict):
            raise UnusableInput("The reply is one JSON object, not a list. Have that task reply with an array.")
    if _SPREAD_JSON.search(text):
        raise UnusableInput("The reply has JSON among its lines, but not as one array. Give that task a --schema.")
    # A reply that is one code block means the lines in it.
    lines = only_block[0] if only_block and _FENCE.fullmatch(text) else text
    return _within_limit([line.strip() for line in re.split("[\r\n]", lines) if line.strip()], most)


def _without_prose(text: str) -> str:
    """Extract an array that has prose around it. A plain list of lines is kept, even if one line looks like `[1]`."""
    if not ((start := _ARRAY_START.search(text)) and (end := _ARRAY_END.match(text, start.end()))):
        return text
    array, before, after = end[0], text[: start.end()], text[end.end() :]
    others = [line.rstrip("*_ \t") for line in f"{before}\n{after}".splitlines() if line.strip()]
    is_lead_in = len(others) == 1 and " " in before.strip()
    is_prose = is_lead_in or all(line.endswith((":", ".", "!", "?")) for line in others)
    return array if ("\n" in array or is_prose) and isinstance(placeholders.with_fields(array), list) else text


def _array(text: str) -> list[object]:
    try:
        return msgspec.json.decode(text, type=list[object])
    except RecursionError:
        raise UnusableInput("The array of items nests too deep.") from None


def _refuse_broken_array(text: str) -> None:
    """Refuse invalid JSON, whose lines would each become a paid, useless item. Lines such as `[INFO] x` are fine."""
    if re.match(r"""\[\s*(["'{]|$)|\[[ \t\r]*\n""", text) and not re.match(r"\[[^\n]*\][^\n]*\n\s*\[", text):
        raise UnusableInput("The reply starts like a JSON array, and is not valid JSON. Give that task a --schema.")


def _within_limit(found: Sequence[object], most: float) -> list[object]:
    if len(found) > most:
        raise UnusableInput(f"The task before it gave {len(found):,} items, and the limit is {most:,}. None ran.")
    return list(found)


def placeholders_of(row: Row) -> list[str]:
    return [*Template(row.message, "item").names, *placeholders.under(row.options, "item")]


def require_fields(names: Sequence[str], values: Sequence[object]) -> None:
    for name in sorted(set(names)) if values else ():
        if all(placeholders.of_item([name], value)[name] is ABSENT for value in values):
            raise UnusableInput(f"No item has {{{{{name}}}}}. The first is: {cut(as_text(values[0]), 200)}")


def drafts(store: Store, row: Row, values: Mapping[str, object]) -> list[Draft]:
    """Draft an item for each key. If they are too large together, a task that keeps keys gets those that fit."""
    options_json = as_json(derivation.options_for("item", row.options))
    rights = "\n".join(sessions.rights_in(store, sessions.id_of(store, row.session)))
    template, size, made = Template(row.message, "item"), 0, list[Draft]()
    for (key, value), item_id in zip(values.items(), sorted(new_id("t") for _ in values), strict=True):
        texts = {name: clean(as_text(each)) for name, each in placeholders.of_item(template.names, value).items()}
        inserted = [texts[name] for name in template.names]
        if (size := size + template.length(inserted)) > limits.ITEMS_BYTES:
            if made and row.options.keeps_keys:
                break
            raise UnusableInput(f"The items' messages come to more than {limits.ITEMS_BYTES:,} characters. None ran.")
        message, outside = template.fill(inserted)
        draft = Draft(item_id, key, None, None, row.agent, message, options_json, rights, None, None, None)
        draft.outside_json, draft.cells_json = as_json(outside) if outside else None, as_json(value)
        made.append(draft)
    return made


NO_ITEMS = "The task before it gave no items."
ALL_SKIPPED = "Its condition said of each item that there was nothing to do."
NONE_DONE = "Each new item was denied, or skipped by its condition."


def fan_out(writer: Effects, row: Row) -> bool:
    """Create the current slot's items. If the slot already has items, requeue those that have not completed.

    Returns False if the slot has ended instead. Otherwise, call `await_items` once the writer has written its rows.
    """
    store, now = writer.store, writer.now
    if not groups.has_items(store, row):
        groups.retire_items(store, row)
        pruning.remove_retired_items(store, row.seq)
    try:
        # The parent may have been run again since the items were made, and two lists must not be mixed.
        values = groups.item_values(store, row.seq) or split(inputs.of(store, row)[0].text)
        require_fields(placeholders_of(row), values)
        made = drafts(store, row, {str(number): value for number, value in enumerate(values, 1)})
    except inputs.UnusableInput as error:
        writer.fail_unstarted(row, "failed", Failure("tool", str(error)))
        return False
    if not made:
        writer.conclude(row, policies.skip(row, NO_ITEMS, now))
        return False
    numbers = groups.unfinished(store, row.seq)
    unfinished = tasks.get_many(store, list(numbers))
    for item in edited(writer, unfinished, [made[int(numbers[item.seq]) - 1] for item in unfinished]):
        writer.save(going_on(item, now))
    writer.insert(Source(row.slot, "item", row.trigger, groups.of_items(row), item_of=row.seq), made)
    run_requests.pass_on(store, [(row, seq) for seq in groups.unfinished(store, row.seq)], now)
    writer.save(transitions.wait(row, Wait("task", row.id)))
    return True


def edited(writer: Effects, items: Sequence[Row], made: Sequence[Draft]) -> Iterator[Row]:
    """Apply their task's current definition to these items, since it may have been edited.

    The caller saves the rows.
    """
    store = writer.store
    # Flag their sessions as changed, even if the leader that is running one is the one writing this.
    queue.refresh(store, [item.session for item in items], writer.now, by=None)
    for item, draft in zip(items, made, strict=True):
        yield writer.edit(item, transitions.edit(item, draft, running=runs.is_running(store, item)), draft)


def going_on(item: Row, now: int) -> Row:
    return transitions.wake(item, now) if item.status == "pending" else transitions.resume(item, now)


def await_items(writer: Effects, row: Row) -> None:
    store = writer.store
    if item := groups.live_member(store, groups.of_items(row), tasks.seq_of(store, row.wait_key)):
        writer.save(transitions.wait(row, Wait("task", tasks.id_of(store, item))))
    else:
        gather(writer, row, writer.number_run(), groups.items_used(store, row.seq), writer.now)


def gather(writer: Effects, stored: Row, number: int, used: groups.Used, busy_until: int) -> None:
    """End the slot, with one run of this `number` and one report for all of its items."""
    store, now = writer.store, writer.now
    total, replied = groups.tally(store, stored.seq)
    if not (failure := _failure(store, stored, total)) and not replied:
        cause = NONE_DONE if stored.options.keeps_keys else ALL_SKIPPED
        writer.conclude(stored, policies.skip(stored, cause, busy_until))
        return
    warnings = list(islice(dict.fromkeys(groups.item_warnings(store, stored.seq)), limits.WARNINGS_PER_RUN))
    row = replace(stored, attempts=stored.attempts + 1, started_at=used.started_at or now)
    run = runs.Closed(number, "failed", used.started_at or now, now, model=used.model)
    if failure:
        # A failing key is retried only a few times, so it must not trip the breaker and slow the whole task.
        paid = bool(used.cost_usd) and not row.options.keeps_keys
        told = verdict = policies.end_slot(row, "failed", failure, now, busy_until=busy_until, paid=paid)
        run.error, run.error_category = failure.message, failure.category
    else:
        replies = groups.replies(store, row.seq)
        result = as_json(replies)
        row = policies.succeeded(stored, result, stored.digest, run.started_at, now)
        verdict = policies.end_slot(row, "completed", None, now, busy_until=busy_until)
        told = replace(verdict, row=replace(verdict.row, result=_readable(replies)))
        run.outcome, run.reply = "completed", cut(result, limits.REPLY_CHARS)
        run.redacted = groups.any_item_redacted(store, row.seq)
    _add_run(store, row, run, used, warnings)
    writer.conclude(stored, verdict, report=False)
    notices.after_run(store, told, now, row.attempts, now - run.started_at, warnings)


def break_off(writer: Effects, row: Row, cause: str) -> None:
    """End a slot whose items have not ended. Its run keeps their cost, since the next slot deletes them."""
    used, now = groups.items_used(writer.store, row.seq), writer.now
    run = runs.Closed(
        writer.number_run(), "skipped", used.started_at or now, now, None, cause, "dependency", used.model
    )
    _add_run(writer.store, replace(row, attempts=row.attempts + 1), run, used, [])


def _add_run(store: Store, row: Row, run: runs.Closed, used: groups.Used, warnings: list[str]) -> None:
    sums = used.input_tokens, used.output_tokens, used.cost_usd, used.nominal_usd, used.agent
    runs.add_summary(store, row, run, sums, warnings)
    inbox.add(store, [run.seq])


def _failure(store: Store, row: Row, total: int) -> Failure | None:
    if failed := groups.failed_items(store, row.seq):
        cause = f"{failed_items(len(failed), total)} {inputs.about_item(store, row, failed[0])}"
        return Failure(failed[0].category or "tool", cut(cause, limits.ERROR_CHARS))
    if (size := groups.reply_bytes(store, row.seq)) > limits.ITEMS_BYTES:
        cause = f"The items' replies come to {size:,} bytes, and the limit is {limits.ITEMS_BYTES:,}."
        return Failure("tool", f"{cause} Have the items write to files, and reply with the paths.")
    return None


def _readable(replies: list[str | None]) -> str:
    """The replies as a report shows them, in place of the JSON array."""
    return "\n\n".join(reply for reply in replies if reply and reply != NO_REPLY) or NO_REPLY
