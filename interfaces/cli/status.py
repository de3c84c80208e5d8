"""How the scheduler is doing: `tickwork status`, `usage` and `doctor`."""

from collections import Counter
from collections.abc import Iterator, Sequence

import click

from ...common.limits import SPEND_DAYS_KEPT
from ...common.text import dollars
from ...scheduler.diagnostics.status import LeaderStatus, Overview, look, spending
from ...scheduler.diagnostics.usage import UsageReport
from ...scheduler.schedules.schedules import short
from ...scheduler.schedules.times import format_duration, format_local
from ..wording import against_budget, cost_with_unpriced, excerpt, plus_unpriced, tally
from . import terminal
from .terminal import Invocation, flat, hint, id_cell, print_json, print_table, wrapped

_ROWS = 40
_LABEL_CHARS = 50
_COLOURS = {"ok": "green", "advice": "yellow", "problem": "red"}


@click.command()
@terminal.as_json
@click.pass_obj
def status(invocation: Invocation, as_json: bool) -> None:
    """Show the leader, backlog, next slots and today's spend.

    \b
    Examples:
      tickwork status
      tickwork status --json
    """
    seen = look(invocation.scheduler)
    if as_json:
        print_json(seen)
        return
    now = invocation.scheduler.now()
    for title, text in _lines(seen, now):
        click.echo(wrapped(flat(text), f"{title:<9}"))
    if rows := [
        (format_local(slot.at), format_duration(slot.at - now), id_cell(slot.id), short(slot.schedule), slot.label)
        for slot in seen.next_slots
        if slot.at
    ]:
        click.echo()
        print_table(("NEXT SLOT", "IN", "ID", "SCHEDULE", "TASK"), rows)
    if seen.warning:
        hint(f"\n{seen.warning}")


def _lines(seen: Overview, now: int) -> list[tuple[str, str]]:
    age = f", the oldest for {format_duration(now - seen.oldest_due_at)}" if seen.oldest_due_at else ""
    reports = f"{seen.pending_reports:,} waiting, {seen.failed_reports:,} failed. `tickwork doctor` says why."
    return [
        ("State", seen.state_dir),
        ("Leader", _leader(seen.leader)),
        ("Workers", f"{seen.busy_workers} busy, of at most {seen.max_workers}"),
        ("Tasks", tally(seen.tasks) or "none"),
        ("Backlog", f"{seen.backlog:,} due{age}" if seen.backlog else "none"),
        *(("Hold", hold.message) for hold in seen.holds),
        *(("Waiting", f"{each.tasks:,}: {each.message}") for each in seen.waits),
        *(("Batches", each.sentence(now)) for each in seen.batches),
        *(("Limiter", text) for text in _paces(seen)),
        *(("Stalled", text) for text in seen.stalled),
        *([("Reports", reports)] if seen.pending_reports or seen.failed_reports else []),
        ("Today", against_budget(seen.today, seen.budget_usd) + _saved(seen.today.saved_usd)),
    ]


def _saved(usd: float) -> str:
    return f". Batches saved {dollars(usd)}." if usd else ""


def _paces(seen: Overview) -> Iterator[str]:
    for each in seen.limiters:
        pace = f"{', '.join(each.agents)}: {each.calls_per_second:,.1f} calls/s, {each.in_flight:,} in flight"
        yield f"{pace}; {each.limiting or 'no limit met'}"


def _leader(leader: LeaderStatus | None) -> str:
    if not leader:
        return "none"
    pid = f" (pid {leader.pid})" if leader.pid else ""
    if not leader.serve:
        return f"a command{pid}, which runs only the tasks that it was given"
    return f"serve{pid} at {leader.url}" if leader.url else "serve, starting"


@click.command()
@click.option(
    "--days",
    type=click.IntRange(1, SPEND_DAYS_KEPT),
    default=30,
    show_default=True,
    metavar="N",
    help="How many days to sum, today included.",
)
@click.option("--json", "as_json", is_flag=True, help="Print every row as JSON, with the total of each day.")
@click.pass_obj
def usage(invocation: Invocation, days: int, as_json: bool) -> None:
    """Show what each task has spent, and forecast the next 30 days.

    \b
    Examples:
      tickwork usage
      tickwork usage --days 7 --json
    """
    report = spending(invocation.scheduler, days)
    if as_json:
        print_json(report)
        return
    click.echo(f"Today: {against_budget(report.today, report.budget_usd)}{_saved(report.today.saved_usd)}")
    for each in report.batches:
        click.echo(wrapped(flat(each.sentence(invocation.scheduler.now())), "In batches: "))
    _print_spent(report)
    _print_branches(report)
    _print_forecast(report)
    _print_waste(report)
    if report.unmetered_agents:
        hint(f"\nThese agents are programs, whose spend Tickwork cannot see: {', '.join(report.unmetered_agents)}.")


def _print_spent(report: UsageReport) -> None:
    cost, unpriced = sum(day.cost_usd for day in report.days), sum(day.unpriced_tokens for day in report.days)
    click.echo(f"\nSince {report.days[0].day}: {dollars(cost)}{plus_unpriced(unpriced)}{_saved(report.saved_usd)}")
    rows = [
        (
            id_cell(task.id) if task.id else f"group of {task.tasks:,}",
            excerpt(task.label, _LABEL_CHARS),
            f"{task.input_tokens:,}",
            f"{task.output_tokens:,}",
            _cost(task.cost_usd, unpriced=bool(task.unpriced_tokens)),
            *([dollars(task.nominal_usd) if task.nominal_usd else "-"] if report.nominal_usd else []),
        )
        for task in report.tasks
    ]
    _print_first(("ID", "TASK", "TOKENS IN", "TOKENS OUT", "COST", *["NOMINAL"] * bool(report.nominal_usd)), rows)
    if report.nominal_usd:
        nominal = dollars(report.nominal_usd)
        click.echo(f"Nominal: {nominal}, on a subscription. It is in no other sum, and not in the daily budget.")
    if (pruned := cost - sum(task.cost_usd or 0 for task in report.tasks)) >= 0.005:
        click.echo(f"Tasks that have been pruned spent {dollars(pruned)} of this.")


def _print_branches(report: UsageReport) -> None:
    rows = [
        (
            id_cell(each.id) if each.id else "group",
            excerpt(each.label, _LABEL_CHARS),
            *(f"{count:,}" for count in (each.landed, each.discarded, each.waiting)),
            dollars(each.cost_per_landed_usd) if each.cost_per_landed_usd else "-",
        )
        for each in report.branches
    ]
    if rows:
        click.echo("\nBranches")
    _print_first(("ID", "TASK", "LANDED", "DISCARDED", "WAITING", "COST PER LANDED"), rows)


def _print_forecast(report: UsageReport) -> None:
    bases = Counter(each.basis for each in report.forecast)
    gaps = " and ".join(f"{bases[basis]:,} {basis}" for basis in ("unpriced", "unknown") if bases[basis])
    total = f"about {dollars(report.forecast_usd)}" + (f", not counting {gaps}" if gaps else "")
    if gaps and not report.forecast_usd:
        total = f"no figure ({gaps})"
    click.echo(f"\nNext {report.forecast_days} days: {total if report.forecast else 'no recurring task will fire'}")
    rows = [
        (
            id_cell(each.id),
            excerpt(each.label, _LABEL_CHARS),
            f"{each.slots:,}",
            "unknown: no turn yet" if each.basis == "unknown" else _cost(each.cost_usd, each.basis == "unpriced"),
        )
        for each in report.forecast
    ]
    _print_first(("ID", "TASK", "SLOTS", "COST"), rows)


def _print_waste(report: UsageReport) -> None:
    for each in report.waste[:_ROWS]:
        click.echo("\n" + wrapped(f"{excerpt(each.label, _LABEL_CHARS)}: {each.message} {each.fix}", "Waste  "))
        click.echo(wrapped(each.command.replace(each.id, id_cell(each.id)), " " * len("Waste  ")))


def _print_first(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print_table(header, rows[:_ROWS])
    if rows[_ROWS:]:
        click.echo(f"… and {len(rows) - _ROWS:,} more, which --json lists.")


def _cost(usd: float | None, unpriced: bool) -> str:
    return cost_with_unpriced(usd) if unpriced or usd is None else dollars(usd)


@click.command()
@terminal.as_json
@click.pass_context
def doctor(ctx: click.Context, as_json: bool) -> None:
    """Look for problems, and give the fix for each.

    It asks each model server for its list of models, which costs nothing. It exits 1 if there is a problem.

    \b
    Examples:
      tickwork doctor
      tickwork doctor --json
    """
    from ...scheduler.diagnostics.doctor import Unit, examine
    from ...scheduler.setup import systemd

    path = systemd.installed_path()
    findings = examine(ctx.obj.state_dir, None if path is None else Unit(path, systemd.lingering()))
    problems = sum(finding.level == "problem" for finding in findings)
    if as_json:
        print_json({"ok": not problems, "findings": findings})
    else:
        for finding in findings:
            level = click.style(f"{finding.level:<9}", fg=_COLOURS[finding.level])
            click.echo(level + flat(f"{finding.check}: {finding.message}"))
            if finding.fix:
                click.echo(" " * 9 + flat(f"Fix: {finding.fix}"))
        click.echo(f"\n{problems or 'No'} problem{'s' * (problems != 1)}.")
    ctx.exit(1 if problems else 0)
