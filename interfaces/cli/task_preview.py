"""`task preview`."""

import click

from ...common.stamps import now_ms
from ...scheduler.schedules import schedules, times
from ...scheduler.schedules.preview import preview as look_ahead
from ...scheduler.settings import config
from . import parameters
from .invocation import Invocation
from .output import print_json
from .task_flags import FLAG_OF_FIELD


@click.command()
@click.option("--when", metavar="PHRASE", help='A schedule in plain words, such as "weekdays at 9".')
@click.option("--cron", metavar="EXPR", help="A cron expression.")
@click.option("--every", metavar="DURATION", help="An interval.")
@click.option("--tz", metavar="ZONE", help="An IANA zone. Default: this machine's.")
@click.option("--except-holidays", metavar="PLACE", help="Mark the slots on its public holidays: US, DE-BE.")
@click.option("--from", "start", default="now", metavar="TIME", help="Show slots after this time. Default: now.")
@click.option("--count", type=int, default=5, show_default=True, metavar="N", help="How many slots.")
@parameters.as_json
@click.pass_obj
def preview(
    invocation: Invocation,
    when: str | None,
    cron: str | None,
    every: str | None,
    tz: str | None,
    except_holidays: str | None,
    start: str,
    count: int,
    as_json: bool,
) -> None:
    """Put a schedule in words and show its next slots. Creates nothing.

    \b
    Examples:
      tickwork task preview --when "last friday of each month at 17:00"
      tickwork task preview --cron "0 9 * * 1-5" --tz Europe/Berlin
      tickwork task preview --every 90m --from 2027-03-28T00:00 --count 3
    """
    now = now_ms()
    with parameters.naming(FLAG_OF_FIELD | {"at": "--from", "count": "--count"}):
        schedule = schedules.from_words(when=when, every=every, cron=cron, tz=tz, now=now)
        if schedule is None:
            raise click.UsageError("Give --when PHRASE, --cron EXPR or --every DURATION.")
        schedule = schedules.check(schedule, now, config.load(invocation.state_dir).tasks.min_interval_ms)
        tz = getattr(schedule, "tz", tz)
        ahead = look_ahead(schedule, times.parse_instant(start, tz, now, past="any"), count, except_holidays)
    if as_json:
        print_json(ahead)
    else:
        click.echo(ahead.description)
        for slot in ahead.slots:
            holiday = (ahead.holidays or {}).get(slot)
            click.echo(f"  {times.format_local(slot, tz)}" + (f"  skipped: {holiday}" if holiday else ""))
