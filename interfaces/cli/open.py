"""`tickwork open`: sign a browser in to the web page."""

import os
import sys
import webbrowser

import click

from ...common import locks
from ...common.errors import TickworkError
from ...common.stamps import now_ms
from ...scheduler.lifecycle.waits import NO_SCHEDULER
from ...scheduler.schedules.times import format_duration
from ...scheduler.settings import access
from .invocation import Invocation
from .output import hint


@click.command("open")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@click.pass_obj
def open_page(invocation: Invocation, no_browser: bool) -> None:
    """Open the web page, signed in by a one-time link.

    \b
    Examples:
      tickwork open
      tickwork open --no-browser
    """
    url = locks.published(invocation.state_dir, locks.SERVE)
    if url is None:
        raise TickworkError(NO_SCHEDULER)
    if not url:
        raise TickworkError("There is no page yet. Start `tickwork serve`, or give it a moment if it is starting.")
    # With no desktop, `webbrowser` would take over the terminal with a text browser, and use up the link.
    desktop = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    opens = desktop and not no_browser
    # Other users of the machine can read a browser's arguments.
    links = access.links(invocation.state_dir, os.getuid() if opens else None)
    click.echo(link := f"{url}/sign-in?pass={links.issue(now_ms())}")
    hint(f"The link signs one browser in, and lapses in {format_duration(access.LINK_MS)}.")
    if opens and not webbrowser.open(link):
        hint("No browser could be started. Paste the link into one. For another device, use --no-browser.")
