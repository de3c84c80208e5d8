"""What the commands share: their arguments, and how they print. Only results go to standard output."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

import click
import msgspec

from ...common.errors import BadInput, TickworkError
from ...common.records import Step
from ...common.stamps import now_ms
from ...common.text import clean, last_lines, last_words, uncoloured, visible
from ...scheduler import Scheduler
from ...scheduler.schedules import times
from ...scheduler.settings import config
from ..wording import excerpt, tally

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from ...scheduler.diagnostics.overview import Items

_GAP = "  "
_NARROWEST = 10
_BYTES_AT_ONCE = 256 * 1024
_SHORT_ID = 10
_TEXT_CHARS = 100
_ABOUT_CHARS = 50
_MOST_COMPLETIONS = 1000


def printable(text: str) -> str:
    """Strip colours and escape control characters, so that untrusted text cannot control the terminal."""
    return visible(uncoloured(text).replace("\r\n", "\n"))


def flat(text: str) -> str:
    return printable(" ".join(text.split()))


def on_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def print_json(value: object) -> None:
    _print_pieces([_indented(value)])


def print_json_list(values: Iterable[object], within: Callable[[list[object]], object] = lambda found: found) -> None:
    """Stream the output of `print_json(within(list(values)))`. The list must be the last value in `within`'s result."""

    def pieces() -> Iterator[bytes]:
        head, _, tail = _indented(within([None])).rpartition(b"null")
        new_line, empty = head[head.rindex(b"\n") :], True
        for value in values:
            yield (head if empty else b"," + new_line) + _indented(value)[:-1].replace(b"\n", new_line)
            empty = False
        yield _indented(within([])) if empty else tail

    _print_pieces(pieces())


def print_json_lines(values: Iterable[object]) -> None:
    _print_pieces(msgspec.json.encode(value) + b"\n" for value in values)


def _indented(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _print_pieces(pieces: Iterable[bytes]) -> None:
    gathered = bytearray()
    for piece in chain(pieces, [b""]):
        gathered += piece
        if len(gathered) >= _BYTES_AT_ONCE or not piece:
            click.echo(visible(gathered.decode()).encode(), nl=False)
            gathered.clear()


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """On a terminal, columns with only dashes are left out, and all but the first column are cut to fit the width."""
    cells = [list(header), *([flat(cell) for cell in row] for row in rows)]
    if rows and on_terminal():
        used = [any(cell != "-" for cell in column) for column in zip(*rows, strict=True)]
        cells = [list(compress(row, used)) for row in cells]
    click.echo("\n".join(_GAP.join(row).rstrip() for row in (_fitted if on_terminal() else _padded)(cells)))


def _padded(cells: list[list[str]]) -> Iterable[Iterable[str]]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return (map(str.ljust, row, widths) for row in cells)


def _fitted(cells: list[list[str]]) -> Iterable[Iterable[str]]:
    from shutil import get_terminal_size

    from rich.cells import cell_len, set_cell_size

    def fit(cell: str, width: int) -> str:
        return set_cell_size(cell, width) if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"

    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    room = get_terminal_size().columns - len(_GAP) * (len(widths) - 1)
    while sum(widths) > room and max(widths[1:], default=0) > _NARROWEST:
        widths[widths.index(max(widths[1:]), 1)] -= 1
    return (map(fit, row, widths) for row in cells)


def hint(text: str) -> None:
    # A progress bar replaces `sys.stderr`, in order to print such lines above itself.
    click.echo(printable(text), file=sys.stderr, err=True)


def short_id(whole: str) -> str:
    return whole[:_SHORT_ID]


def id_cell(task_id: str) -> str:
    """The id, shortened on a terminal to leave room for other columns. Commands accept the short form."""
    return short_id(task_id) if on_terminal() else task_id


def time_cell(ms: int) -> str:
    """The time, shortened on a terminal if it is in this year, as in `Jan 4 09:00`."""
    moment, now = times.local_time(ms), times.local_time(now_ms())
    if on_terminal() and moment.year == now.year:
        return f"{moment:%H:%M:%S}" if moment.date() == now.date() else f"{moment:%b} {moment.day} {moment:%H:%M}"
    return times.format_plain(ms)


def error_lines(error: str, category: str | None, most: int) -> str:
    return with_category(last_lines(error, most), category)


def item_lines(items: "Items", ref: str) -> Iterator[str]:
    """A line for each item of the --each task `ref`, with its input and its outcome."""
    yield f"Items: {tally(items.counts)}."
    for item in items.first:
        said = (
            text_cell(item.text)
            if item.status == "completed"
            else f"{item.status}. {last_words(item.text, _TEXT_CHARS)}"
        )
        yield f"{excerpt(item.input, _ABOUT_CHARS)}: {said}"
    if items.first and items.first[0].id:
        yield f"tickwork task results --group {quote(ref)} --csv"


def with_category(error: str, category: str | None) -> str:
    return f"[{category}] {error}" if category else error


def wrapped(text: str, title: str) -> str:
    """Put `title` before the text and indent later lines, so the text cannot forge a title. Wraps on a terminal."""
    lines = printable(text.strip("\n").rstrip()).expandtabs().split("\n")
    if on_terminal():
        from shutil import get_terminal_size
        from textwrap import wrap

        width = max(get_terminal_size().columns - len(title), 20)
        lines = [part for line in lines for part in wrap(line, width, break_on_hyphens=False) or [""]]
    return title + f"\n{' ' * len(title)}".join(lines)


def text_cell(text: str) -> str:
    return excerpt(uncoloured(text), _TEXT_CHARS)


def print_steps(steps: Iterable[Step]) -> None:
    """Print each step under its role. Later lines are indented, so that a reply cannot forge another step."""
    for step in steps:
        said = [(step.role, step.content)] if step.content or not step.tool_calls else []
        for label, text in [*said, *(("call", f"{call.name} {call.arguments}") for call in step.tool_calls)]:
            click.echo(f"  {label + ':':<11}" + printable(text.rstrip()).replace("\n", "\n" + " " * 13))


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
        for task in scheduler.stream_tasks(limit=_MOST_COMPLETIONS, with_result=False).items:
            about = f"{task.status}: {task.user_message}"
            named = task.name is not None and _is_one_word(task.name) and task.name.startswith(typed)
            yield (task.name or "") if named else task.id, about

    return _offer(ctx, typed, find)


def complete_sessions(ctx: click.Context, _param: click.Parameter, typed: str) -> "list[CompletionItem]":
    return _offer(ctx, typed, lambda scheduler: ((each.id, "") for each in scheduler.sessions(limit=_MOST_COMPLETIONS)))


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
    """Whether the text is safe to complete. Bash pastes it unquoted, and a model or a webhook may have chosen it."""
    return not text.startswith("-") and all(char.isalnum() or char in "-_./" for char in text)


task_id = click.argument("ref", metavar="ID", shell_complete=complete_tasks)
optional_task_id = click.argument("ref", metavar="[ID]", required=False, shell_complete=complete_tasks)
in_session = click.option("--session", metavar="ID", shell_complete=complete_sessions, help="This session's tasks.")


def id_or_group(ref: str | None, group: str | None) -> str:
    """The task's id or the group's name, of which exactly one must be given."""
    given = [each for each in (ref, group) if each is not None]
    if len(given) != 1:
        raise click.UsageError("Give either a task's ID or --group NAME.")
    return given[0]


def session_id(scheduler: Scheduler, typed: str | None) -> str | None:
    """Check the value of --session, which must be a whole id and not the start of one."""
    if typed is not None:
        with naming({"sessionId": "--session"}):
            scheduler.require_whole_session_id(readable(typed, "--session"))
    return typed


def duration(text: str, flag: str) -> int:
    with naming({flag: flag}):
        return times.parse_duration(text, flag)


def readable(text: str, flag: str) -> str:
    """Refuse bytes that are not text. The store would replace them, and a shell task would run a different command."""
    if clean(text) != text:
        raise BadInput(f"{flag} has bytes that are not text in this terminal's encoding. Convert them to UTF-8.")
    return text


def split_commas(values: tuple[str, ...]) -> list[str]:
    return [word for value in values for word in value.replace(",", " ").split()]


@contextmanager
def naming(flags: Mapping[str, str]) -> Iterator[None]:
    """Reword the scheduler's errors, which name JSON fields, to name the user's flags. `flags` maps field to flag."""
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
