"""Figures with 95% intervals."""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def shown(self, form: str, between: str = " ") -> str:
        return f"{self.value:{form}}{between}({self.low:{form}} to {self.high:{form}})"

    @property
    def arms(self) -> list[list[float]]:
        """As matplotlib takes one error bar."""
        return [[max(0, self.value - self.low)], [max(0, self.high - self.value)]]


@dataclass
class Mean:
    """Of values that it doesn't keep."""

    count: int = 0
    total: float = 0
    squares: float = 0

    def add(self, value: float) -> None:
        self.count, self.total, self.squares = self.count + 1, self.total + value, self.squares + value * value

    @property
    def value(self) -> float:
        return self.total / self.count

    def share(self) -> Estimate:
        """For values from 0 to 1: Wilson's interval. It is cautious where they lie between, as F1 does."""
        pull = _Z**2 / self.count
        centre = (self.value + pull / 2) / (1 + pull)
        arm = sqrt(pull * (self.value * (1 - self.value) + pull / 4)) / (1 + pull)
        return Estimate(self.value, max(0, min(self.value, centre - arm)), min(1, max(self.value, centre + arm)))

    def duration(self) -> Estimate:
        """For values from 0 up: the normal approximation."""
        variance = max(0, self.squares - self.total * self.value) / max(1, self.count - 1)
        arm = _Z * sqrt(variance / self.count)
        return Estimate(self.value, max(0, self.value - arm), self.value + arm)
