"""`tickwork serve` and `mcp`, which keep running, and `open`, which signs a browser in to `serve`."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import click

from ...common import locks
from ...common.errors import TickworkError
from ...common.stamps import now_ms
from ...scheduler.schedules.times import format_duration
from ...scheduler.service import NO_SCHEDULER
from ...scheduler.settings import access
from .terminal import Invocation, hint

SKILL = Path(__file__).parents[2] / "deploy" / "skill" / "SKILL.md"


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen.")
@click.option("--port", default=8787, show_default=True, type=click.IntRange(0, 65535), help="0 takes any free port.")
@click.option("--api-key", "given_key", metavar="KEY", help="Default: TICKWORK_API_KEY, or a new key in secrets.env.")
@click.pass_obj
def serve(invocation: Invocation, host: str, port: int, given_key: str | None) -> None:
    """Fire tasks on time, and answer HTTP.

    Ctrl-C or SIGTERM lets running turns finish, then stops. SIGHUP reads the settings again. After an
    upgrade, it starts the new version by itself.

    \b
    Examples:
      tickwork serve
      tickwork serve --host 0.0.0.0 --port 9000
    """
    from ...scheduler.daemon import Daemon
    from ..http.exchange import HttpContext
    from ..listener import listening
    from ..telegram import answer

    daemon = Daemon(invocation.scheduler, answer)
    daemon.log_broken_webhooks()
    context = HttpContext(daemon, access.api_key(invocation.state_dir, given_key))
    if url := daemon.run(partial(listening, context, host, port)):
        # A SIGHUP would kill the new version before it installs its handler, and systemd would see a clean exit.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        invocation.close()
        same_port = [] if port else ["--port", url.rpartition(":")[2]]
        # The process id stays, so a supervisor sees no change.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], *same_port])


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
    import webbrowser

    url = locks.published(invocation.state_dir, locks.SERVE)
    if url is None:
        raise TickworkError(NO_SCHEDULER)
    if not url:
        raise TickworkError("There is no page yet. Start `tickwork serve`, or give it a moment if it is starting.")
    # With no desktop, `webbrowser` would start a text browser in this terminal, and use up the one-time link.
    desktop = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    opens = desktop and not no_browser
    # Other local users can read a browser's command line, so a link passed there works only for this user.
    links = access.links(invocation.state_dir, os.getuid() if opens else None)
    click.echo(link := f"{url}/sign-in?pass={links.issue(now_ms())}")
    hint(f"The link signs one browser in, and lapses in {format_duration(access.LINK_MS)}.")
    if opens and not webbrowser.open(link):
        hint("No browser could be started. Paste the link into one. For another device, use --no-browser.")


@click.command()
@click.option("--skill", is_flag=True, help="Print the skill file, which teaches an agent when to use the tools.")
@click.pass_obj
def mcp(invocation: Invocation, skill: bool) -> None:
    """Serve the scheduling tools to an MCP client.

    The client starts this command, and talks to it over standard input and output. Its tasks work in the directory
    where it was started, with the agents and grants of api.allow.

    \b
    Examples:
      claude mcp add --scope user tickwork -- tickwork mcp
      tickwork mcp --skill > ~/.claude/skills/tickwork/SKILL.md
    """
    if skill:
        click.echo(SKILL.read_text(encoding="utf-8"), nl=False)
        return
    try:
        from ..mcp.server import serve
    except ImportError as error:
        raise TickworkError(f"The MCP SDK cannot be loaded: {error}. Install the extra: tickwork[mcp].") from None
    if sys.stdin.isatty():
        hint("Waiting for an MCP client on standard input. `tickwork mcp --help` shows how to add one; Ctrl-C ends.")
    serve(invocation.scheduler.acting_for("mcp"))
