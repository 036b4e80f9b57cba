"""Lays out speed ratios on a logarithmic axis, so that twice and half as fast are equally far from 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgate.evidence.records import Timing

TICKS = (0.01, 0.1, 0.25, 0.5, 0.67, 0.8, 0.9, 0.95, 1.05, 1.1, 1.25, 1.5, 2.0, 3.0, 4.0, 10.0, 100.0)
TICK_GAP = 12  # per cent of the width, which leaves room for a label


@dataclass(frozen=True)
class Axis:
    low: float  # logarithms
    high: float

    @classmethod
    def around(cls, timings: Sequence[Timing]) -> "Axis":
        values = (value for it in timings for value in (it.low, it.ratio, it.high, it.floor))
        logs = [0.0, *(math.log(value) for value in values if value and 0 < value < math.inf)]
        margin = max(0.08 * (max(logs) - min(logs)), 0.06)
        return cls(min(logs) - margin, max(logs) + margin)

    def at(self, ratio: float) -> float:
        """Per cent of the width. An unbounded interval runs to the edge."""
        share = (math.log(ratio) - self.low) / (self.high - self.low) if ratio > 0 else 0.0
        return round(100 * min(max(share, 0.0), 1.0), 2)

    @property
    def ticks(self) -> list[float]:
        chosen = [1.0]
        for tick in sorted(TICKS, key=lambda tick: abs(math.log(tick))):
            if 3 < self.at(tick) < 97 and all(abs(self.at(tick) - self.at(it)) >= TICK_GAP for it in chosen):
                chosen.append(tick)
        return sorted(chosen)
