"""The one report of a group that has a channel. The writer queues it in the commit that ends the group's last task."""

from collections.abc import Iterable

from ...common.records import ENDED
from ...common.text import cut, dollars
from ...store import accounts, groups, outbox, tasks
from ...store.database import Store
from ...store.groups import group_name, is_named_group
from ..lifecycle import notices
from ..lifecycle.notices import ERROR_CHARS, RECOVERED


def review(store: Store, changed: Iterable[str | None], now: int) -> None:
    """Track the live tasks of these changed groups, and queue a group's report once its last task has ended."""
    if not (group_ids := [group_id for group_id in changed if group_id and is_named_group(group_id)]):
        return
    for group_id, channel, was_live in groups.with_channels(store, group_ids):
        live = groups.live_member(store, group_id, was_live, with_scheduled=False)
        if live == was_live or (not live and tasks.loader_of(store, group_id)):
            continue
        groups.set_live_task(store, group_id, live)
        if was_live and not live and (report := _report(store, group_id, was_live)):
            outbox.add(store, channel, report, now)


def _report(store: Store, group_id: str, last: int) -> str | None:
    """The report's text, if any.

    `last` ended last, so every edit of the group reached it, and its `notify_on` applies.
    """
    from shlex import quote

    totals, name = groups.totals(store, group_id, with_scheduled=False), group_name(group_id)
    if not (count := sum(totals.counts.values())):
        return None  # Its tasks were given schedules, and report for themselves.
    failure, ran = groups.first_with(store, group_id, ("failed", "blocked")), groups.group_runs(store, group_id)
    recovered = outbox.end_group_repeats(store, group_id) and not failure
    if failure:
        outbox.count_repeat(store, last, "group")
    elif not (ran.warned or recovered) and _is_silent(store, group_id, tasks.get(store, last).options.notify_on):
        return None
    icon = "❌" if failure else "⏹" if "cancelled" in totals.counts else "✅"
    outcomes = ", ".join(f"{totals.counts[status]:,} {status}" for status in ENDED if status in totals.counts)
    lines = [
        f"{icon} Group ended: {name}",
        f"{count:,} task{'s' * (count != 1)}: {outcomes}",
        f"Cost: {_cost(totals, ran.nominal_usd, accounts.cap_of(store, group_id))}",
        "",
    ]
    if failure:
        lines.append(f"First error, at key {failure.key} [{failure.category}]: {cut(failure.error or '', ERROR_CHARS)}")
        lines.append(f"Try again: tickwork task resume --group {quote(name)}")
    if ran.warned:
        lines.append(f"Tasks with warnings: {ran.warned:,}. The first, at key {ran.key}:")
        lines.append(notices.about_warnings(ran.warnings))
    if recovered:
        lines.append(RECOVERED)
    return "\n".join([*lines, f"Results: tickwork task results --group {quote(name)} --csv"])


def _is_silent(store: Store, group_id: str, notify_on: str | None) -> bool:
    """Whether a group in which nothing went wrong sends no report."""
    return notify_on == "failure" or (notify_on == "output" and not groups.any_output(store, group_id))


def _cost(totals: groups.Totals, nominal_usd: float, cap: float | None) -> str:
    nothing = "none recorded" if totals.cost_usd is None else dollars(0)
    cost = notices.cost_in_words(totals.cost_usd, nominal_usd) or nothing
    unpriced = f", and {totals.unpriced_tokens:,} tokens with no known price" if totals.unpriced_tokens else ""
    return cost + unpriced + (f" (cap {dollars(cap)})" if cap else "")
