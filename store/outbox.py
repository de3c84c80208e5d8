"""Reports that wait to be delivered, and how far each Telegram bot's updates have been read.

A report is added in the transaction that records its outcome.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from peewee import fn

from ..common import limits
from ..common.records import Delivery
from ..common.stamps import new_id
from .database import Store, as_json, each_of
from .models import Bots, Outbox

FILE_BYTES = 16 * limits.MIB
FILES_BYTES_PER_CHANNEL = 64 * limits.MIB

_OWNERLESS_KEPT_MS = 7 * limits.DAY_MS
_PENDING = Outbox.state == "pending"
_FIRST = Outbox.select(fn.min(Outbox.seq)).where(_PENDING)
_WAITING = "state = 'pending' AND channel = :channel"
# An urgent report has a key of this form until it ends, so the index of keys finds it however long the queue is.
_URGENT = "key GLOB 'urgent-*'"
_NEXT = f"""coalesce(
    (SELECT min(+seq) FROM outbox INDEXED BY outbox_key WHERE key NOT NULL AND {_URGENT} AND channel = :channel),
    (SELECT min(seq) FROM outbox WHERE {_WAITING}))"""
# A report that has a due time before its first attempt was postponed by quiet hours.
_POSTPONED = "(attempts = 0 AND due_at > 0)"

# Telegram keeps an update for a day, and may restart its numbering after a week with none. An offset is dropped between
# those two times, when it has nothing left to skip and cannot yet hide a new update.
_OFFSET_KEPT_MS = 3 * limits.DAY_MS


class Extras(Struct, omit_defaults=True):
    """What a channel needs in order to do more than send the text."""

    task_id: str | None = None
    agent: str | None = None
    """The agent that wrote the body, if the body is a reply."""
    body: tuple[int, int] | None = None
    """Where the reply, the error or the arguments start and end in the text."""
    approval: str | None = None
    expires_at: int | None = None
    answers: int | None = None
    """The message in the chat that this is an answer to."""


class Report(Struct):
    """`dropped` counts earlier reports that were given up, which this one will mention.

    A report with a `message_id` has had its text delivered, and only its file is left to send.
    """

    seq: int
    channel: str
    attempts: int
    created_at: int
    updated_at: int
    due_at: int
    dropped: int
    error: str | None
    text: str
    message_id: int | None
    extras: Extras


def add(
    store: Store,
    channel: str,
    text: str,
    now: int,
    *,
    task: int | None = None,
    key: str | None = None,
    urgent: bool = False,
    extras: Extras | None = None,
    file: str | None = None,
) -> None:
    """A channel gets one report for each `key`. Adding the key again only keeps its row from being aged out.

    An `urgent` report takes no `key`, and goes ahead of the others.
    """
    store.all(
        f"""INSERT INTO outbox
        (task, key, channel, state, attempts, created_at, updated_at, due_at, text, extras, attachment)
        VALUES (?1, ?2, ?3, 'pending', 0, ?4, ?4, 0, ?5, ?6, ?7)
        ON CONFLICT DO UPDATE SET updated_at = ?4 WHERE updated_at < ?4 - {limits.DAY_MS}""",
        [task, new_id("urgent") if urgent else key, channel, now, text, extras and as_json(extras), file],
    )


def has_pending(store: Store) -> bool:
    return bool(store.all("SELECT 1 FROM outbox WHERE state = 'pending' LIMIT 1"))


def heads(store: Store) -> list[Report]:
    """The next report of each channel."""
    channels = store.column(Outbox.select(Outbox.channel).where(_PENDING).distinct())
    return [report for channel in channels if (report := head(store, channel))]


def head(store: Store, channel: str) -> Report | None:
    query = f"SELECT {', '.join(Report.__struct_fields__)} FROM outbox WHERE seq = {_NEXT}"
    if not (rows := store.all(query, {"channel": channel})):
        return None
    *columns, extras = rows[0]
    return Report(*columns, msgspec.json.decode(extras or "{}", type=Extras))  # type: ignore[call-arg]


def count_waiting(store: Store, channel: str) -> int:
    return int(store.value(f"SELECT count(*) FROM outbox WHERE {_WAITING}", {"channel": channel}))


def file_of(store: Store, seq: int) -> str | None:
    file: str | None = store.value(Outbox.select(Outbox.attachment).where(Outbox.seq == seq))
    return file


def note_text_sent(store: Store, seq: int, message_id: int, spare_file: str | None) -> bool:
    """Record that the text arrived. True if a file is left to send: the report's own, or else `spare_file`."""
    query = """UPDATE outbox SET message_id = ?, dropped = 0, attachment = coalesce(attachment, ?)
        WHERE seq = ? RETURNING attachment NOT NULL"""
    return bool(store.value(query, [message_id, spare_file, seq]))


def is_postponed(store: Store, channel: str, until: int) -> bool:
    """Whether `postpone` has covered all of the channel's waiting reports. Only the newest needs a look."""
    query = f"SELECT due_at FROM outbox WHERE {_WAITING} AND attempts = 0 ORDER BY seq DESC LIMIT 1"
    return store.value(query, {"channel": channel}) in (None, until)


def postpone(store: Store, channel: str, until: int) -> None:
    """Note that the channel's reports wait on purpose, so that they count as neither late nor too many."""
    query = f"UPDATE outbox SET due_at = :until WHERE {_WAITING} AND attempts = 0 AND due_at != :until"
    store.all(query, {"channel": channel, "until": until})


def note_attempt(store: Store, seq: int, error: str | None, now: int, *, due_at: int = 0) -> None:
    noted = Outbox.update(attempts=Outbox.attempts + 1, error=error, updated_at=now, due_at=due_at)
    store.all(noted.where(Outbox.seq == seq))


def end(store: Store, seqs: Sequence[int], error: str | None, now: int) -> int:
    """Mark reports as sent or, with an error, as given up. Returns their number plus their `dropped` counts."""
    ended = store.all(
        f"""UPDATE outbox SET state = ?, error = ?, updated_at = ?, text = '', extras = NULL, attachment = NULL,
        key = iif({_URGENT}, NULL, key) WHERE seq IN (SELECT value FROM json_each(?)) RETURNING task, dropped""",
        ["sent" if error is None else "failed", error, now, as_json(seqs)],
    )
    store.each(
        """DELETE FROM outbox WHERE task = ?1 AND +state != 'pending' AND seq <= (
            SELECT seq FROM outbox WHERE task = ?1 AND +state != 'pending' ORDER BY seq DESC LIMIT 1 OFFSET ?2)""",
        {(task, limits.REPORTS_PER_TASK) for task, _ in ended},
    )
    # Reports with no task go by age. A channel's last delivery stays, since `recent_failures` counts from it.
    store.all(
        """DELETE FROM outbox WHERE task IS NULL AND +state != 'pending' AND updated_at < ? AND seq IS NOT (
            SELECT max(seq) FROM outbox sent WHERE state = 'sent' AND channel = outbox.channel)""",
        [now - _OWNERLESS_KEPT_MS],
    )
    return sum(1 + dropped for _, dropped in ended)


def withdraw(store: Store, report: Report) -> None:
    """Delete a report that is no longer needed. It counts as neither sent nor failed."""
    store.all(Outbox.delete().where(Outbox.seq == report.seq))
    _note_dropped(store, report.channel, report.dropped)


def drop(store: Store, channel: str, seqs: Sequence[int], error: str, now: int) -> None:
    """Give up these reports, and make the channel's next report say so."""
    _note_dropped(store, channel, end(store, seqs, error, now))


def _note_dropped(store: Store, channel: str, count: int) -> None:
    told = Outbox.update(dropped=Outbox.dropped + count)
    store.all(told.where(Outbox.seq == _FIRST.where(Outbox.channel == channel, Outbox.message_id.is_null())))


def surplus(store: Store, channel: str) -> list[int]:
    """The reports to drop: the oldest of each task that has too many waiting, and then the oldest of the channel.

    The first report in the queue is kept, since it carries the channel's backoff.
    """
    return store.column(
        f"""SELECT seq FROM (
            SELECT seq, crowded, sum(NOT crowded) OVER (ORDER BY seq DESC) AS place FROM (
                SELECT seq, task IS NOT NULL AND key IS NULL AND NOT {_POSTPONED}
                    AND row_number() OVER (PARTITION BY task ORDER BY seq DESC) > :per_task AS crowded
                FROM outbox WHERE {_WAITING}))
        WHERE (crowded OR place > :per_channel) AND seq > (SELECT min(seq) FROM outbox WHERE {_WAITING})
        ORDER BY seq""",
        {"channel": channel, "per_task": limits.REPORTS_PER_TASK, "per_channel": limits.REPORTS_PER_CHANNEL},
    )


def drop_surplus_files(store: Store, channel: str, note: str) -> int:
    """Keep the newest files that fit the channel's bound. The text of a report that loses its file gains `note`."""
    surplus = store.column(
        f"""SELECT seq FROM (
            SELECT seq, sum(octet_length(attachment)) OVER (ORDER BY seq DESC) AS bytes FROM outbox
            WHERE {_WAITING} AND octet_length(attachment) AND message_id IS NULL)
        WHERE bytes > :most""",
        {"channel": channel, "most": FILES_BYTES_PER_CHANNEL},
    )
    if surplus:
        with store.transaction():
            dropping = Outbox.update(attachment=None, text=Outbox.text.concat(note))
            store.all(dropping.where(Outbox.seq.in_(each_of(surplus)), _PENDING))
    return len(surplus)


def made_by(store: Store, channel: str, instant: int) -> list[int]:
    return store.column(
        Outbox.select(Outbox.seq).where(_PENDING, Outbox.channel == channel, Outbox.created_at <= instant)
    )


def note_working(store: Store, channel: str, now: int) -> None:
    """Record that a test message arrived, which clears the channel's failures. Does nothing while reports wait."""
    store.all(
        f"""INSERT INTO outbox (channel, state, attempts, created_at, updated_at, due_at, text)
        SELECT :channel, 'sent', 1, :now, :now, 0, '' WHERE NOT EXISTS (SELECT 1 FROM outbox WHERE {_WAITING})""",
        {"channel": channel, "now": now},
    )


def recent_failures(store: Store) -> list[tuple[str, str, int]]:
    """For each channel, the errors since its last delivered report, each with the number of reports that met it."""
    return store.all(
        """WITH last AS MATERIALIZED (
            SELECT channel, max(seq) AS sent FROM outbox WHERE state = 'sent' GROUP BY channel)
        SELECT channel, error, count(*) FROM outbox LEFT JOIN last USING (channel)
        WHERE state IN ('pending', 'failed') AND error IS NOT NULL AND seq > coalesce(sent, 0)
        GROUP BY channel, error ORDER BY max(seq) DESC"""
    )


def totals(store: Store) -> tuple[int, int, int | None]:
    """The numbers of waiting and of failed reports, and when the oldest began to wait, not counting quiet hours."""
    count = Outbox.select(fn.count())
    oldest = store.value(
        f"""SELECT min(iif({_POSTPONED}, due_at, created_at)) FROM outbox
        WHERE seq IN (SELECT min(seq) FROM outbox WHERE state = 'pending' GROUP BY channel)"""
    )
    return store.value(count.where(_PENDING)), store.value(count.where(Outbox.state == "failed")), oldest


def latest(store: Store, task: int) -> Delivery | None:
    rows = store.all(
        "SELECT channel, state, attempts, error, updated_at FROM outbox WHERE task = ? ORDER BY seq DESC LIMIT 1",
        [task],
    )
    return Delivery(*rows[0]) if rows else None


def count_repeat(store: Store, task: int, signature: str) -> int:
    """Count a failure. Returns how many times in a row the task has now failed with this signature."""
    return int(
        store.value(
            "INSERT INTO repeats VALUES (?1, ?2, 1) ON CONFLICT DO UPDATE"
            " SET count = iif(signature = ?2, count + 1, 1), signature = ?2 RETURNING count",
            [task, signature],
        )
    )


def end_repeats(store: Store, task: int) -> int:
    """Clear the task's count of repeated failures, and return it."""
    return store.value("DELETE FROM repeats WHERE task = ? RETURNING count", [task]) or 0


def end_group_repeats(store: Store, group_id: str) -> bool:
    """Clear the failure counts of a group's one-shots.

    True if there were any, meaning that its last report was a failure.
    """
    query = """DELETE FROM repeats WHERE EXISTS (
        SELECT 1 FROM tasks WHERE seq = repeats.task AND group_id = ? AND schedule IS NULL AND chain_root IS NULL)
        RETURNING 1"""
    return bool(store.all(query, [group_id]))


def bot_offset(store: Store, bot: str, now: int) -> int:
    """The id of the next update, or 0 for whichever Telegram has."""
    recent = Bots.heard_at.between(now - _OFFSET_KEPT_MS, now + _OFFSET_KEPT_MS)
    return store.value(Bots.select(Bots.next_update).where(Bots.bot == bot, recent)) or 0


def note_update(store: Store, bot: str, update_id: int, now: int) -> None:
    """Advance the bot's offset. Call this in the transaction in which the update takes effect."""
    heard = {Bots.next_update: update_id + 1, Bots.heard_at: now}
    store.all(Bots.insert({Bots.bot: bot, **heard}).on_conflict(conflict_target=[Bots.bot], update=heard))


def bot_trouble(store: Store, bot: str) -> str | None:
    cause: str | None = store.value(Bots.select(Bots.trouble).where(Bots.bot == bot))
    return cause


def set_bot_trouble(store: Store, bot: str, cause: str | None) -> None:
    noted = Bots.insert(bot=bot, next_update=0, trouble=cause)
    store.all(noted.on_conflict(conflict_target=[Bots.bot], update={Bots.trouble: cause}))
