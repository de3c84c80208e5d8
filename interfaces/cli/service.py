"""`tickwork service`: the systemd user unit."""

from pathlib import Path

import click

from ...common.errors import TickworkError
from ...scheduler.settings import config
from ...scheduler.setup import systemd
from ...workers import secrets
from .output import hint


def install_unit(state_dir: Path, *, port: int | None = None, start: bool = True) -> None:
    settings = config.load(state_dir, environ={})  # as the service will see them
    systemd.write(state_dir, settings, port)
    click.echo(f"Wrote {systemd.path()}")
    _hint_lacking(state_dir, systemd.lacking(state_dir, settings))
    if start:
        systemd.start()
        click.echo("Tickwork is running. Follow its log with: journalctl --user -u tickwork -f")
        _hint_lingering()


def _hint_lacking(state_dir: Path, lacking: systemd.Lacking) -> None:
    if lacking.in_secrets:
        hint(
            f"The service will not see these variables of your shell: {', '.join(lacking.in_secrets)}. "
            f"Put keys in {state_dir / secrets.FILE_NAME} and settings in config.json beside it."
        )
    if lacking.in_unit:
        hint(
            f"The service may lack {', '.join(lacking.in_unit)}, which your shell has. If tasks need that, run "
            "`systemctl --user edit tickwork`, enter these lines, and run `systemctl --user restart tickwork`:"
        )
        hint("\n".join(["[Service]", *map(systemd.unit_line, lacking.in_unit)]))
    if "SSH_AUTH_SOCK" in lacking.in_unit:
        hint("An SSH agent that ends with your login is gone by night. Use a lasting one, or a deploy key.")


def _hint_lingering() -> None:
    if systemd.lingering() is False:
        hint(f"{systemd.NO_LINGERING} Turn it on: loginctl enable-linger")


@click.group()
def service() -> None:
    """Run Tickwork as a systemd user service.

    \b
    Examples:
      tickwork service install
      tickwork service status
    """


@service.command()
@click.option("--port", type=click.IntRange(1, 65535), help="Default: that of the installed unit, or 8787.")
@click.option("--no-start", is_flag=True, help="Only write the unit.")
@click.pass_context
def install(ctx: click.Context, port: int | None, no_start: bool) -> None:
    """Write the unit with this shell's PATH, enable it and start it.

    Run it again after a change of PATH or tasks.stopGraceMs.
    """
    install_unit(ctx.obj.state_dir, port=port, start=not no_start)


@service.command()
@click.pass_context
def status(ctx: click.Context) -> None:
    """Show what systemd knows of the service. Exits 1 unless it is running."""
    if not systemd.path().exists():
        raise TickworkError(
            f"The service is not installed: there is no {systemd.path()}. Run `tickwork service install`."
        )
    answer = systemd.status()
    click.echo(answer.stdout, nl=False)
    click.echo(answer.stderr, nl=False, err=True)
    _hint_lingering()
    if answer.returncode:
        ctx.exit(1)


@service.command()
def uninstall() -> None:
    """Stop the service and remove its unit. Tasks and settings stay."""
    path = systemd.path()
    if not path.exists():
        hint(f"The service is not installed: there is no {path}.")
        return
    stopped = systemd.uninstall()
    click.echo(f"Removed {path}")
    if not stopped:
        hint("No systemd user manager answers here, so nothing was stopped.")
