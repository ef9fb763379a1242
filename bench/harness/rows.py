"""A result: hutch's figure, the baseline's, and the target that judges them."""

import operator
from dataclasses import dataclass
from typing import Literal, NamedTuple

COLUMNS = ("Work", "hutch", "Baseline", "Ratio", "Target", "Met")


class Target(NamedTuple):
    of: Literal["ratio", "figure", "excess"]  # hutch's over the baseline's; hutch's; hutch's less the other
    relation: Literal["≤", "≥"]
    bound: float


def at_most(ratio: float) -> Target:
    return Target("ratio", "≤", ratio)


def at_least(ratio: float) -> Target:
    return Target("ratio", "≥", ratio)


def under(figure: float) -> Target:
    return Target("figure", "≤", figure)


def reaches(figure: float) -> Target:
    return Target("figure", "≥", figure)


def adds_under(excess: float) -> Target:
    return Target("excess", "≤", excess)


@dataclass(frozen=True)
class Row:
    """Times are in seconds. Any other `unit` is printed as it is."""

    work: str
    figure: float
    baseline: str = ""
    baseline_figure: float | None = None
    target: Target | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float | None:
        return self.figure / self.baseline_figure if self.baseline_figure else None

    @property
    def met(self) -> bool | None:
        if not self.target:
            return None
        of, relation, bound = self.target
        judged = {
            "ratio": self.ratio,
            "figure": self.figure,
            "excess": self.figure - (self.baseline_figure or 0),
        }
        return (operator.le if relation == "≤" else operator.ge)(judged[of], bound)

    def cells(self) -> tuple[str, ...]:
        compared = self.baseline_figure is not None
        return (
            self.work,
            self.amount(self.figure),
            f"{self.amount(self.baseline_figure)}, {self.baseline}" if compared else "",
            "" if self.ratio is None else digits(self.ratio),
            self._describe_target(),
            {True: "yes", False: "no", None: ""}[self.met],
        )

    def amount(self, value: float) -> str:
        if self.unit == "s" and abs(value) < 1:
            return f"{digits(value * 1000)} ms"
        return f"{digits(value)} {self.unit}"

    def _describe_target(self) -> str:
        if not self.target:
            return ""
        of, relation, bound = self.target
        if of == "ratio":
            return f"ratio {relation} {digits(bound)}"
        return f"{'adds ' if of == 'excess' else ''}{relation} {self.amount(bound)}"


def digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
