"""What every command is given: the scheduler, shared arguments and flags, and their tab completion."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ...common.errors import BadInput, TickworkError
from ...common.text import clean
from ...scheduler import Scheduler
from ...scheduler.schedules import times
from ...scheduler.settings import config
from ..wording import excerpt
from .output import hint, printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_LATEST = 1000
_ABOUT_CHARS = 50
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
limit = click.option("--limit", type=int, default=100, show_default=True, metavar="N", help="The most to show.")
in_group = click.option("--group", metavar="NAME", help="The tasks of this group.")


class Invocation:
    """What every command gets as `ctx.obj`. The store is opened only if the command uses `scheduler`."""

    def __init__(self, state_dir: str | None = None) -> None:
        self.given_state_dir = state_dir

    @property
    def state_dir(self) -> Path:
        return config.state_dir(self.given_state_dir)

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(self.state_dir, note=hint).acting_for("cli").noting(hint)

    def warn_if_nothing_fires(self) -> None:
        if warning := self.scheduler.why_nothing_fires():
            hint(warning)

    def close(self) -> None:
        if "scheduler" in vars(self):
            self.scheduler.close()


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that gives a shell tab completion.

    \b
    Examples:
      eval "$(tickwork completion bash)"    # in ~/.bashrc
      eval "$(tickwork completion zsh)"     # in ~/.zshrc, after compinit
      tickwork completion fish | source     # in ~/.config/fish/config.fish
    """
    from click.shell_completion import shell_complete

    shell_complete(ctx.find_root().command, {}, "tickwork", "_TICKWORK_COMPLETE", f"{shell}_source")


def complete_tasks(ctx: click.Context, _param: click.Parameter, typed: str) -> "list[CompletionItem]":
    def find(scheduler: Scheduler) -> Iterable[tuple[str, str]]:
        for task in scheduler.stream_tasks(limit=_LATEST, with_result=False).items:
            about = f"{task.status}: {task.user_message}"
            named = task.name is not None and _is_one_word(task.name) and task.name.startswith(typed)
            yield (task.name or "") if named else task.id, about

    return _offer(ctx, typed, find)


def complete_sessions(ctx: click.Context, _param: click.Parameter, typed: str) -> "list[CompletionItem]":
    return _offer(ctx, typed, lambda scheduler: ((each.id, "") for each in scheduler.sessions(limit=_LATEST)))


def complete_agents(ctx: click.Context, _param: click.Parameter, typed: str) -> list[str]:
    try:
        agents = config.load(ctx.ensure_object(Invocation).state_dir).agents
    except TickworkError:
        return []
    return [name for name in agents if name.startswith(typed) and _is_one_word(name)]


def _offer(
    ctx: click.Context, typed: str, find: Callable[[Scheduler], Iterable[tuple[str, str]]]
) -> "list[CompletionItem]":
    from click.shell_completion import CompletionItem

    invocation = ctx.ensure_object(Invocation)
    try:
        found = dict(find(invocation.scheduler)) if invocation.state_dir.is_dir() else {}
    except (TickworkError, OSError):
        return []
    return [
        CompletionItem(value, help=printable(excerpt(about, _ABOUT_CHARS)))
        for value, about in found.items()
        if value.startswith(typed) and _is_one_word(value)
    ]


def _is_one_word(text: str) -> bool:
    """Bash pastes a completion unquoted, and a name may have been chosen by a model or a webhook."""
    return not text.startswith("-") and all(char.isalnum() or char in "-_./" for char in text)


task_id = click.argument("ref", metavar="ID", shell_complete=complete_tasks)
optional_task_id = click.argument("ref", metavar="[ID]", required=False, shell_complete=complete_tasks)
in_session = click.option("--session", metavar="ID", shell_complete=complete_sessions, help="This session's tasks.")


def id_or_group(ref: str | None, group: str | None) -> str:
    """Whichever was given. Both, or neither, is an error."""
    given = [each for each in (ref, group) if each is not None]
    if len(given) != 1:
        raise click.UsageError("Give either a task's ID or --group NAME.")
    return given[0]


def session_id(scheduler: Scheduler, typed: str | None) -> str | None:
    """The value of --session, which is always a whole id."""
    if typed is not None:
        with naming({"sessionId": "--session"}):
            scheduler.require_whole_session_id(readable(typed, "--session"))
    return typed


def duration(text: str, flag: str) -> int:
    with naming({flag: flag}):
        return times.parse_duration(text, flag)


def readable(text: str, flag: str) -> str:
    """Storing would replace such bytes, and a shell task would then run another command than was typed."""
    if clean(text) != text:
        raise BadInput(f"{flag} has bytes that are not text in this terminal's encoding. Convert them to UTF-8.")
    return text


def split_commas(values: tuple[str, ...]) -> list[str]:
    return [word for value in values for word in value.replace(",", " ").split()]


@contextmanager
def naming(flags: Mapping[str, str]) -> Iterator[None]:
    """The scheduler's errors speak of JSON fields. `flags` gives the flag that the user typed for each."""
    try:
        yield
    except TickworkError as error:
        field, message = error.param or "", str(error)
        flag = flags.get(field.partition("[")[0])
        if not flag or flag in message or message.startswith("Line "):
            raise
        if message.startswith(f"{field} "):
            raise BadInput(flag + message.removeprefix(field)) from None
        raise BadInput(f"{flag}{':' if message[0].isalpha() else ''} {message}") from None
