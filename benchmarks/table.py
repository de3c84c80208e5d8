"""What a measurement gives: samples by line and column, and verdicts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median

Figures = Mapping[str, float]


@dataclass
class Verdict:
    target: str
    measured: float
    bound: float
    met: bool


@dataclass
class Table:
    title: str
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)

    def add(self, line: str, figures: Figures) -> None:
        for column, value in figures.items():
            self.samples.setdefault(line, {}).setdefault(column, []).append(value)

    def median(self, line: str, column: str) -> float:
        return median(self.samples[line][column])

    def at_least(self, target: str, measured: float, bound: float) -> None:
        self.verdicts.append(Verdict(target, measured, bound, measured >= bound))

    def at_most(self, target: str, measured: float, bound: float) -> None:
        self.verdicts.append(Verdict(target, measured, bound, measured <= bound))

    def markdown(self, *, met: bool = True) -> str:
        """Without `met`, only the targets that were missed are listed."""
        columns = list(dict.fromkeys(column for line in self.samples.values() for column in line))
        lines = [[name, *(_cell(line.get(column, [])) for column in columns)] for name, line in self.samples.items()]
        parts = [f"**{self.title}**", grid(["", *columns], lines)]
        if verdicts := [each for each in self.verdicts if met or not each.met]:
            judged = [[v.target, number(v.measured), number(v.bound), _word(v)] for v in verdicts]
            parts.append(grid(["Target", "Measured", "Bound", "Verdict"], judged))
        return "\n\n".join(parts)


def percentile(values: Iterable[float], share: float) -> float:
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def grid(head: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *lines])


def _cell(samples: list[float]) -> str:
    if not samples:
        return ""
    spread = f" ({number(min(samples))}–{number(max(samples))})" if min(samples) < max(samples) else ""
    return number(median(samples)) + spread


def _word(verdict: Verdict) -> str:
    return "met" if verdict.met else "**missed**"
