"""Paired comparisons: an exact test for right and wrong answers, and an interval for a ratio of times."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from kernelgate.evidence.records import Timing

CONFIDENCE = 0.99
TRIMMED = 0.2  # of the pairs at each end, so that a few interrupted samples move nothing


def worse_p_value(lost: int, gained: int) -> float:
    """McNemar's exact test, one-sided: how likely so many losses are if flips go either way alike."""
    return float(stats.binom.sf(lost - 1, lost + gained, 0.5))


def smallest_detectable_loss(right: int, gained: int, alpha: float) -> int | None:
    """The smallest net loss that fails the test beside `gained` flips. None if losing all would not."""
    return next((lost - gained for lost in range(right + 1) if worse_p_value(lost, gained) <= alpha), None)


def paired_ratio(name: str, control: Sequence[float], candidate: Sequence[float]) -> Timing:
    """The trimmed mean of the pairs' log ratios, with its Tukey-McLaughlin interval. Times are seconds."""
    logs = np.log(np.divide(control, candidate))
    low, high = stats.mstats.trimmed_mean_ci(logs, limits=(TRIMMED, TRIMMED), alpha=1 - CONFIDENCE)
    return Timing(
        name=name,
        control_us=float(np.median(control)) * 1e6,
        candidate_us=float(np.median(candidate)) * 1e6,
        ratio=math.exp((low + high) / 2),
        low=math.exp(low),
        high=math.exp(high),
    )


def proven_bias(same: Timing) -> float:
    """For two arms that do the same work: the factor by which they differ beyond noise, 1 if they don't."""
    return max(1.0, same.low, 1 / same.high)


def widened(timing: Timing, factor: float) -> Timing:
    return timing.model_copy(update={"low": timing.low / factor, "high": timing.high * factor})


def total_ratio(name: str, timings: Sequence[Timing], weights: Sequence[int]) -> Timing:
    """The ratio of the weighted sums of independent timings."""
    candidate = np.multiply([timing.candidate_us for timing in timings], weights)
    control = candidate * [timing.ratio for timing in timings]
    ratio = float(control.sum() / candidate.sum())
    margins = np.log([timing.high / timing.ratio for timing in timings])
    margin = math.exp(np.linalg.norm(margins * control / control.sum()))
    return Timing(
        name=name,
        control_us=float(control.sum()),
        candidate_us=float(candidate.sum()),
        ratio=ratio,
        low=ratio / margin,
        high=ratio * margin,
    )
