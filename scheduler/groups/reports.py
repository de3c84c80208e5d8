"""The one report of a group that has a channel. The writer queues it in the commit that ends the group's last task."""

from collections.abc import Iterable

from ...common.records import ENDED
from ...common.text import cut, dollars
from ...store import accounts, groups, inserts, outbox, tasks
from ...store.database import Store
from ...store.keyspaces import group_name, is_group
from ..lifecycle import report_text
from ..lifecycle.report_text import ERROR_CHARS, RECOVERED


def review(store: Store, changed: Iterable[str | None], now: int) -> None:
    """A group in which tasks have changed owes a report while it has a live one, and sends it once it has none."""
    if not (keyspaces := [keyspace for keyspace in changed if keyspace and is_group(keyspace)]):
        return
    for keyspace, channel, was_live in groups.with_channels(store, keyspaces):
        live = groups.find_live_task(store, keyspace, was_live)
        if live == was_live or (not live and inserts.loader_of(store, keyspace)):
            continue
        groups.set_live_task(store, keyspace, live)
        if was_live and not live and (report := _report(store, keyspace, was_live)):
            outbox.add(store, channel, report, now)


def _report(store: Store, keyspace: str, last: int) -> str | None:
    """`last` is a task that has only now ended, so it has had every edit of the group's `notify_on`."""
    from shlex import quote

    totals, name = groups.totals(store, keyspace, with_scheduled=False), group_name(keyspace)
    if not (count := sum(totals.counts.values())):
        return None  # Its tasks were given schedules, and report for themselves.
    failure, ran = groups.first_failure(store, keyspace), groups.group_runs(store, keyspace)
    recovered = outbox.end_group_repeats(store, keyspace) and not failure
    if failure:
        outbox.count_repeat(store, last, "group")
    elif not (ran.warned or recovered) and tasks.get(store, last).options.notify_on == "failure":
        return None
    icon = "❌" if failure else "⏹" if "cancelled" in totals.counts else "✅"
    outcomes = ", ".join(f"{totals.counts[status]:,} {status}" for status in ENDED if status in totals.counts)
    lines = [
        f"{icon} Group ended: {name}",
        f"{count:,} task{'s' * (count != 1)}: {outcomes}",
        f"Cost: {_cost(totals, ran.nominal_usd, accounts.cap_of(store, keyspace))}",
        "",
    ]
    if failure:
        key, category, error = failure
        lines.append(f"First error, at key {key} [{category}]: {cut(error or '', ERROR_CHARS)}")
        lines.append(f"Try again: tickwork task resume --group {quote(name)}")
    if ran.warned:
        lines.append(f"Tasks with warnings: {ran.warned:,}. The first, at key {ran.key}:")
        lines.append(report_text.about_warnings(ran.warnings))
    if recovered:
        lines.append(RECOVERED)
    return "\n".join([*lines, f"Results: tickwork task results --group {quote(name)} --csv"])


def _cost(totals: groups.Totals, nominal_usd: float, cap: accounts.Cap | None) -> str:
    nothing = "none recorded" if totals.cost_usd is None else dollars(0)
    cost = report_text.cost(totals.cost_usd, nominal_usd) or nothing
    unpriced = f", and {totals.unpriced_tokens:,} tokens with no known price" if totals.unpriced_tokens else ""
    return cost + unpriced + (f" (cap {dollars(cap.max_total_usd)})" if cap else "")
