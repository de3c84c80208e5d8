"""Check --watch and --once-per when a task is made or edited."""

from urllib.parse import urlsplit

from ...common import folders
from ...common.errors import BadInput
from ...common.records import FEED_FIELDS, FILE_FIELDS, Options
from ...common.templates import Template
from ..lifecycle import placeholders
from ..validation.spelling import quote


def default_interval(options: Options) -> int:
    return 60_000 if options.watches_files else 1_800_000


def check(options: Options) -> None:
    """Check --watch and --once-per, and set `each` for a watch."""
    if source := options.watch:
        if options.after:
            raise BadInput("--watch gives a task its items, and so does --after with --each. Keep one.", "watch")
        if "\0" in source or not (options.watches_files or _is_web_address(source)):
            raise BadInput(f"{quote(source)} is not a folder, a glob, or an http:// or https:// address.", "watch")
        options.each = True
    if options.once_per and not options.each:
        raise BadInput("--once-per gives each item a key. Add --each, or leave it out.", "oncePer")
    if options.once_per and not Template(options.once_per, "item").names:
        cause = f"--once-per {quote(options.once_per)} would give all items the same key."
        raise BadInput(f"{cause} Use {{{{item}}}}, or a field such as {{{{item.id}}}}.", "oncePer")


def _is_web_address(source: str) -> bool:
    try:
        return (url := urlsplit(source)).scheme in ("http", "https") and bool(url.hostname)
    except ValueError:
        return False


def require_folder(options: Options) -> None:
    if not (folder := folders.split(options.watch or "", options.workdir)[0]).is_dir():
        raise BadInput(f"There is no folder {folder} to watch. Create it, or give a glob in quotes.", "watch")


def require_fields(message: str, options: Options) -> None:
    known = [f"item.{name}" for name in (FILE_FIELDS if options.watches_files else FEED_FIELDS)]
    used = [*Template(f"{message} {options.once_per}", "item").names, *placeholders.under(options, "item")]
    if unknown := set(used) - {"item", *known}:
        raise BadInput(f"An item of this watch has no {{{{{min(unknown)}}}}}. It has: {', '.join(known)}.", "watch")
