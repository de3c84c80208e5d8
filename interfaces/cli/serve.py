"""`tickwork serve`."""

import os
import signal
import sys
from functools import partial

import click

from .invocation import Invocation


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
    from ...scheduler import webhooks
    from ...scheduler.leader.server import Server
    from ...scheduler.settings.access import api_key
    from ..http.context import Context
    from ..server.listener import listening
    from ..telegram import answer

    server = Server(invocation.scheduler.state, answer)
    # One broken webhook is no reason to leave every other task unfired.
    for problem in webhooks.problems(server.state):
        server.log.write("error", "webhook_unusable", error=problem)
    if url := server.run(partial(listening, Context(server, api_key(invocation.state_dir, given_key)), host, port)):
        # A reload would otherwise end the new version before it listens for one, and systemd would call that clean.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        invocation.close()
        same_port = [] if port else ["--port", url.rpartition(":")[2]]
        # The process id stays, so a supervisor sees no change.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], *same_port])
