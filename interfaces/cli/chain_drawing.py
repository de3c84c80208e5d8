"""Draw a chain as indented lines, each part under the last of its parents."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...common.text import last_words
from ...scheduler.requests.chains import Part
from ...store.keyspaces import is_group
from .cells import short_id
from .output import flat, one_line

_MARKS = {"completed": "✓", "failed": "✗", "blocked": "✗", "running": "▶", "skipped": "–", "cancelled": "–"}
_DETAIL_CHARS = 100
_DEEPEST = 12


def draw(parts: Sequence[Part], task_id: str) -> list[str]:
    """`task_id` is marked as the one that was asked about."""
    by_id = {part.id: part for part in parts}
    below: dict[str | None, list[Part]] = defaultdict(list)
    for part in parts:
        below[max(part.after, key=lambda parent: by_id[parent].depth, default=None)].append(part)
    rows = [(f"{branch}{_MARKS.get(part.state, '·')} {_label(part)}", part) for branch, part in _walk(below, None, "")]
    width = max((len(head) for head, _ in rows), default=0)
    return [f"{head:{width}}  {_about(part, by_id)}{'  ←' * (part.id == task_id)}" for head, part in rows]


def _walk(below: dict[str | None, list[Part]], parent: str | None, indent: str) -> Iterator[tuple[str, Part]]:
    for part in below[parent]:
        last = part is below[parent][-1]
        yield indent + ("" if parent is None else "└─ " if last else "├─ "), part
        deeper = "" if parent is None or (last and part.depth > _DEEPEST) else "   " if last else "│  "
        yield from _walk(below, part.id, indent + deeper)


def _label(part: Part) -> str:
    if part.name:
        return flat(one_line(part.name, 40))
    return flat(part.id) if is_group(part.id) else short_id(part.id)


def _about(part: Part, by_id: dict[str, Part]) -> str:
    words = [part.state]
    if part.items:
        words.append(", ".join(f"{count:,} {status}" for status, count in part.items.items()))
    if part.on != "success":
        words.append(f"on {part.on}")
    if part.after[1:]:
        words.append(
            f"after {', '.join(_label(by_id[parent]) for parent in part.after[:5])}{' …' * bool(part.after[5:])}"
        )
    if part.detail and part.state in ("failed", "blocked", "skipped"):
        words.append(flat(last_words(part.detail, _DETAIL_CHARS)))
    return " · ".join(words)
