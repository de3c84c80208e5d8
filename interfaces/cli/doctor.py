"""`tickwork doctor`."""

import click

from ...scheduler.diagnostics.doctor import Unit, examine
from ...scheduler.setup import systemd
from . import parameters
from .output import flat, print_json

_COLOURS = {"ok": "green", "advice": "yellow", "problem": "red"}


@click.command()
@parameters.as_json
@click.pass_context
def doctor(ctx: click.Context, as_json: bool) -> None:
    """Look for problems, and give the fix for each.

    It asks each model server for its list of models, which costs nothing. It exits 1 if there is a problem.

    \b
    Examples:
      tickwork doctor
      tickwork doctor --json
    """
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
