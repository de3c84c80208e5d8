"""Phrases that more than one interface uses."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..common.text import dollars, one_line

if TYPE_CHECKING:
    from ..scheduler.diagnostics.usage import DaySpend

_WHAT_RUNS_DID = {"reply": "replied", "branch": "left a branch"}


def excerpt(text: str, most: int) -> str:
    return one_line(text, most, "…")


def plural(count: int, noun: str) -> str:
    """Such as `1 task` or `1,200 tasks`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(counts: Mapping[Any, int]) -> str:
    """Such as `3 pending, 1 failed`."""
    return ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)


def what_runs_did(kind: str) -> str:
    """The past-tense verb for a kind of inbox entry, as in `3 replied`."""
    return _WHAT_RUNS_DID.get(kind, kind)


def cost_with_unpriced(usd: float | None) -> str:
    return f"{dollars(usd)} + unpriced" if usd else "unpriced"


def against_budget(today: "DaySpend", budget_usd: float) -> str:
    return f"{dollars(today.cost_usd)} of the {dollars(budget_usd)} daily budget{plus_unpriced(today.unpriced_tokens)}"


def plus_unpriced(tokens: int) -> str:
    return f", plus {tokens:,} unpriced tokens" if tokens else ""
