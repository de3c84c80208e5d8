"""Decide whether a run is reported, word the report, and write it into the outbox."""

import json
import re
from collections.abc import Iterable, Sequence

import msgspec

from ...common.records import ASK_RUN, NO_REPLY, Approval
from ...common.text import CUT_MARK, cut, dollars, one_line
from ...store import chains, groups, outbox, runs, tasks, threads
from ...store.database import Store
from ...store.outbox import Extras
from ...store.rows import Row
from ..schedules.times import format_duration, format_local
from .policies import BREAKER, BREAKER_STREAK, Verdict

MESSAGE_CHARS = 120
REPLY_CHARS = 3000
ERROR_CHARS = 500
WARNINGS_CHARS = 800
UTF16_UNITS = 4096
"""The most that a Telegram message holds."""

RECOVERED = "Working again."


def units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def fit(text: str, *beside: str) -> str:
    """Cut the text so that it fits into one message together with the texts `beside` it."""
    room = UTF16_UNITS - sum(map(units, beside))
    if units(text) <= room:
        return text
    return text.encode("utf-16-le")[: 2 * max(room - len(CUT_MARK), 0)].decode("utf-16-le", "ignore") + CUT_MARK


def outcome_in_words(of_run: str, task_status: str) -> str:
    """A recurring task goes on after a permanent error, so it is not called blocked though its run was."""
    return "failed" if of_run == "blocked" and task_status != "blocked" else of_run


def about_warnings(warnings: Sequence[str]) -> str:
    return cut("\n".join(f"⚠️ {warning}" for warning in warnings), WARNINGS_CHARS)


def cost_in_words(paid_usd: float | None, nominal_usd: float | None) -> str:
    """Empty if nothing is known to have been spent."""
    paid = dollars(paid_usd) if paid_usd else ""
    nominal = f"{dollars(nominal_usd)}, nominal, on a subscription" if nominal_usd else ""
    return ", and ".join(filter(None, (paid, nominal)))


NO_FILE = "There was no room for the whole of it as a file. `tickwork task runs` or `approvals` has it."

_ICONS = {"completed": "✅", "failed": "❌", "blocked": "⛔", "missed": "❌", "skipped": "⏭"}
_KINDS = {"cron": "cron", "every": "interval"}
_BRANCHES_SHOWN = 20
_SKIPPED = "⏭ Scheduled task skipped"


def after_run(
    store: Store, verdict: Verdict, now: int, attempt: int = 0, took_ms: int = 0, warnings: Sequence[str] = ()
) -> None:
    row = verdict.row
    channel = _channel(row)
    if not channel or (row.status == "cancelled" and not row.last_slot) or verdict.outcome not in _ICONS:
        return
    if _group_reports_for(store, row, channel):
        return
    if verdict.outcome in ("missed", "skipped") and not verdict.failure:
        return
    left = runs.latest_yield(store, row.seq) if attempt else runs.Yield(None, None, None, None)
    branches = _branches(store, row, left) if attempt and row.options.worktree else None
    reply = ""
    if verdict.failure:
        body = f"Error [{verdict.failure.category}]: {cut(verdict.failure.message, ERROR_CHARS)}"
        footnote = _about_repeats(store, row, body)
    else:
        said = (row.result or "").strip()
        reply = "" if said in ("", NO_REPLY) else (row.result or "")
        body = cut(reply, REPLY_CHARS) or "(no reply)"
        # An owner who has replied to a task is waiting for an answer, even if there is nothing to say.
        nothing = said == NO_REPLY or (not said and row.options.notify_on == "output")
        quiet = nothing and not branches and not threads.replied_to(store, row.seq)
        silent = row.options.notify_on == "failure" or quiet
        footnote = _about_recovery(outbox.end_repeats(store, row.seq), silent=silent and not warnings)
    if row.status == "cancelled" and (verdict.failure or footnote is not None):
        footnote = "The task cancelled itself, and will not run again."
    if footnote is None:
        return
    outcome = outcome_in_words(verdict.outcome, row.status)
    cost = cost_in_words(left.cost_usd, left.nominal_usd)
    tried = f"Attempt {attempt}/{row.options.max_attempts} · took {format_duration(took_ms)}"
    head = _lines(
        f"{_ICONS[outcome]} Scheduled task {outcome}",
        _about_task(row),
        None if outcome == "skipped" else tried,
        _about_name(store, row),
        cost and f"Cost: {cost}",
    )
    branch = "" if branches is None else _about_branches(branches, left.diffstat, verdict)
    notes = [branch, about_warnings(warnings), footnote]
    extras = Extras(row.id, row.agent if reply else None)
    _add(store, channel, row, now, extras, head=head, body=body, whole=reply or body, notes=notes)


def about_hold(store: Store, channels: Iterable[str], key: str, cause: str, now: int) -> None:
    for channel in channels:
        outbox.add(store, channel, fit(f"⏸ Scheduled tasks are waiting\n\n{cause}"), now, key=key)


def about_lateness(store: Store, channel: str, row: Row, key: str, cause: str, now: int) -> None:
    outbox.add(store, channel, _notice("⏰ Scheduled task will be late", store, row, cause), now, key=key)


def about_skips(store: Store, rows: Iterable[Row], key: str, cause: str, now: int) -> None:
    """One report for each channel of these tasks, however many slots are skipped under `key`."""
    for channel, row in {_channel(row): row for row in rows}.items():
        if channel:
            outbox.add(store, channel, _notice(_SKIPPED, store, row, cause), now, key=key)


def about_stall(store: Store, row: Row, key: str, cause: str, now: int) -> None:
    """Report a skip that the owner must act on, to the followers' channels too: often only the last has one."""
    below = tasks.get_many(store, chains.all_after(store, row.id))
    for channel in {_channel(each) for each in (row, *below) if each.status != "cancelled"}:
        if channel:
            outbox.add(store, channel, _notice(_SKIPPED, store, row, cause), now, key=key)


def _notice(title: str, store: Store, row: Row, cause: str) -> str:
    head = _lines(title, _about_task(row), _about_name(store, row))
    return fit(f"{head}\n\n{cause}")


def about_approval(store: Store, row: Row, approval: Approval, now: int) -> None:
    """An item asks in the name of its task."""
    row = tasks.get(store, row.item_of) if row.item_of else row
    if not (channel := row.options.notify):
        return
    head = _lines("❓ Approval needed", _about_task(row), _about_name(store, row))
    head += f"\n\nIt asks to {_exact(request(approval))}, with these arguments:"
    # As JSON, so that a line break in an argument cannot pass for a line of ours.
    arguments = _exact(msgspec.json.format(msgspec.json.encode(approval.arguments)).decode())
    body = cut(arguments, REPLY_CHARS)
    notes = [
        "" if body == arguments else "Read the rest before you decide: in the file, or with `tickwork approvals`.",
        _lines(
            f"With no decision by {format_local(approval.expires_at)}, it is denied.",
            f"tickwork approve {approval.id}",
            f"tickwork deny {approval.id}",
        ),
    ]
    extras = Extras(row.id, approval=approval.id, expires_at=approval.expires_at)
    _add(store, channel, row, now, extras, head=head, body=body, whole=arguments, notes=notes)


def request(approval: Approval) -> str:
    return "start a run" if approval.tool == ASK_RUN else f"call {one_line(approval.tool, MESSAGE_CHARS)}"


def task_named_in(message: str) -> str | None:
    """The id of the task that a report, or its file's caption, is about.

    It is read from a part that no agent writes.
    """
    found = re.match(r"\S+ Scheduled task \w+\nTask: .* (\S+)\)\n|The whole reply of task (\S+)\Z", message)
    return found and (found[1] or found[2])


def caption(extras: Extras) -> str:
    """The caption of a report's file."""
    if extras.approval:
        return f"The whole arguments of approval {extras.approval}"
    return f"The whole reply of task {extras.task_id}"


def _add(
    store: Store,
    channel: str,
    row: Row,
    now: int,
    extras: Extras,
    *,
    head: str,
    body: str,
    whole: str,
    notes: list[str],
) -> None:
    """Queue a report. If its body has to be cut, the `whole` text is attached as a file."""
    too_large = len(whole.encode()) > outbox.FILE_BYTES
    head, ending = f"{head}\n\n", "".join(f"\n\n{note}" for note in (*notes, too_large and NO_FILE) if note)
    body = fit(body, head, ending)
    extras.body = len(head), len(head) + len(body)
    file = None if body == whole or too_large else whole
    text = head + body + ending
    outbox.add(store, channel, text, now, task=row.seq, urgent=bool(extras.approval), extras=extras, file=file)


def _exact(text: str) -> str:
    """Escape, as JSON does, each character that is invisible or looks like a space."""
    return re.sub(r"[^\n -~]", lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text)


def _lines(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


def _about_task(row: Row) -> str:
    return f"Task: {one_line(row.message, MESSAGE_CHARS)} ({_kind(row)} {row.id})"


def _about_name(store: Store, row: Row) -> str | None:
    name = tasks.name_of(store, row.seq)
    return name and f"Name: {one_line(name, MESSAGE_CHARS)}"


def _branches(store: Store, row: Row, left: runs.Yield) -> list[str]:
    if row.options.each:
        return groups.item_branches(store, row.seq)
    return [left.branch] if left.branch else []


def _about_branches(branches: Sequence[str], diffstat: str | None, verdict: Verdict) -> str:
    if branches:
        more = f"… and {len(branches) - _BRANCHES_SHOWN:,} more" if branches[_BRANCHES_SHOWN:] else None
        return _lines(*(f"Branch: {branch}" for branch in branches[:_BRANCHES_SHOWN]), more, diffstat)
    if verdict.failure and verdict.failure.category in ("crash", "timeout"):
        # A killed worker commits nothing, and the leader does so only after this report.
        return f"For any work that it left: tickwork task diff {verdict.row.id}"
    return "No change, so there is no branch."


def _about_recovery(failures: int, *, silent: bool) -> str | None:
    """After a reported failure, the next success is reported too, even if it has nothing to say."""
    if failures > 1:
        return f"Working again, after {failures} failures in a row."
    if not silent:
        return ""
    return RECOVERED if failures else None


def _about_repeats(store: Store, row: Row, error: str) -> str | None:
    """What to add to the report of a failure, or None if this repeat is not reported."""
    if not row.recurring or row.status == "blocked":
        outbox.end_repeats(store, row.seq)
        if row.options.notify_on in ("output", "failure"):
            outbox.count_repeat(store, row.seq, "")  # so that a success after `resume` is reported
        stopped = f"The task has stopped. Once the cause is mended: tickwork task resume {row.id}"
        return stopped if row.recurring else ""
    # Request ids, ports and times differ from one occurrence of an error to the next.
    count = outbox.count_repeat(store, row.seq, re.sub(r"[\w-]*\d[\w-]*", "#", error))
    if row.streak == BREAKER_STREAK:
        return BREAKER
    if count == 1:
        return ""
    is_power_of_four = count.bit_count() == 1 and count.bit_length() % 2
    if not is_power_of_four:
        return None
    return f"It has failed this way {count} times in a row. The next report comes at {count * 4}."


def _channel(row: Row) -> str | None:
    """None for a damaged row, which must not stop the tick."""
    try:
        return row.options.notify
    except msgspec.DecodeError:
        return None


def _kind(row: Row) -> str:
    if row.chain_root:
        return "chain"
    return next((kind for tag, kind in _KINDS.items() if f'"{tag}"' in (row.schedule_json or "")), "one-shot")


def _group_reports_for(store: Store, row: Row, channel: str) -> bool:
    """Whether the group's report takes the place of this task's own."""
    scheduled = row.schedule_json or row.chain_root
    return bool(row.group_id and not scheduled and groups.channel(store, row.group_id) == channel)
