"""The `tickwork` command: its subcommands, each imported only when it is used, and how an error ends it."""

import io
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NoReturn

import click

from ...common.errors import TickworkError
from ...scheduler.service import stopping_between_writes
from ...scheduler.validation.spelling import nearest, quote
from .terminal import Invocation, hint

TASK_COMMANDS = {
    "create": "task_definition:create",
    "list": "task_display:list_tasks",
    "show": "task_display:show",
    "runs": "history:runs",
    "logs": "history:show_logs",
    "diff": "history:diff",
    "land": "branches:land",
    "discard": "branches:discard",
    "results": "history:results",
    "edit": "task_definition:edit",
    "run": "task_actions:run",
    "try": "trials:try_change",
    "reply": "task_actions:reply",
    "tick": "task_actions:tick",
    "pause": "task_actions:pause",
    "resume": "task_actions:resume",
    "cancel": "task_actions:cancel",
    "prune": "task_actions:prune",
    "preview": "task_definition:preview",
}
COMMANDS = {
    "task": "commands:task",
    "inbox": "inbox:inbox",
    "serve": "servers:serve",
    "init": "setup:init",
    "status": "status:status",
    "doctor": "status:doctor",
    "approvals": "inbox:approvals",
    "approve": "inbox:approve",
    "deny": "inbox:deny",
    "usage": "status:usage",
    "open": "servers:open_page",
    "session": "history:session",
    "apply": "files:apply",
    "export": "files:export",
    "backup": "files:backup",
    "import": "files:import_from",
    "service": "setup:service",
    "telegram": "setup:telegram",
    "notify": "setup:notify",
    "mcp": "servers:mcp",
    "completion": "terminal:completion",
}
# The exit codes that a shell reports for a program killed by SIGINT or SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


class PipeClosed(Exception):
    """Carries a `BrokenPipeError` past click, which would exit 1: our code for bad input or a failed run."""


class LazyGroup(click.Group):
    """Imports a command on first use. `places` has each as `module:name`. `elsewhere` has hints for wrong names."""

    def __init__(self, *, places: Mapping[str, str], elsewhere: Mapping[str, str] = {}, **settings: Any) -> None:
        super().__init__(**settings)
        self.places = places
        self._elsewhere = elsewhere

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise PipeClosed from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.places)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.places:
            return None
        module, _, name = self.places[cmd_name].partition(":")
        return _take_state_dir(getattr(import_module(f".{module}", __package__), name))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.places and not ctx.resilient_parsing:
            known = {**self._elsewhere, **{name: name for name in self.places}}
            meant = nearest(args[0], known)
            guess = f" Did you mean `{ctx.command_path} {known[meant]}`?" if meant else ""
            ctx.fail(f"There is no command {quote(args[0])}.{guess}")
        return super().resolve_command(ctx, args)


def _take_state_dir(command: click.Command) -> click.Command:
    """Add the `--state-dir` option to this command and to all of its subcommands."""
    if not any(param.name == "state_dir" for param in command.params):
        option = click.Option(
            ["--state-dir"],
            metavar="DIR",
            type=click.Path(file_okay=False, readable=False),
            expose_value=False,
            callback=_note_state_dir,
            help="Where tasks and settings are kept.",
        )
        command.params.append(option)
    for child in command.commands.values() if isinstance(command, click.Group) else ():
        _take_state_dir(child)
    return command


def _note_state_dir(ctx: click.Context, _param: click.Parameter, value: str | None) -> None:
    invocation = ctx.ensure_object(Invocation)
    if value == "":
        # An unset shell variable must not send a script to the default directory.
        ctx.fail("--state-dir is empty. Give a directory, or leave the flag out.")
    invocation.given_state_dir = value or invocation.given_state_dir


@click.group(cls=LazyGroup, places=TASK_COMMANDS, elsewhere={"add": "create", "delete": "cancel"})
def task() -> None:
    """Create, see, change and run tasks.

    ID is a task's id, the start of one, or its name.

    \b
    Examples:
      tickwork task create --name tea --agent remind --in 20m --message "Tea is ready"
      tickwork task list
      tickwork task cancel tea
    """


@_take_state_dir
@click.group(
    cls=LazyGroup,
    places=COMMANDS,
    elsewhere={name: f"task {name}" for name in TASK_COMMANDS},
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tickwork", message="tickwork %(version)s")
def tickwork() -> None:
    """A durable scheduler for AI-agent work.

    \b
    Examples:
      tickwork task create --agent remind --message "It works"
      tickwork init
      tickwork task create --cron "0 9 * * 1-5" --message "Summarize yesterday's commits"
      tickwork serve
    """


def run() -> None:
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    invocation = Invocation()
    try:
        with stopping_between_writes():
            sys.exit(tickwork.main(prog_name="tickwork", obj=invocation, standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(1)
    except click.UsageError as error:
        _fail(" ".join(error.format_message().split()) + (f"\nSee `{error.ctx.command_path} -h`." if error.ctx else ""))
    except click.ClickException as error:
        _fail(error.format_message())
    except TickworkError as error:
        _fail(str(error))
    except OSError as error:
        sys.stdout = None  # If it was the output that failed, Python's last flush would fail again, and loudly.
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except (click.Abort, KeyboardInterrupt):
        sys.exit(_INTERRUPTED)
    except PipeClosed:
        sys.stdout = None
        sys.exit(_PIPE_CLOSED)
    finally:
        invocation.close()


def _fail(message: str) -> NoReturn:
    hint(f"Error: {message}")
    sys.exit(1)
