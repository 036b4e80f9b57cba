"""Timers take turns, so that a drifting clock slows them all alike."""

from collections.abc import Callable, Iterable, Sequence

Timer = Callable[[], float]  # takes one sample, in seconds


def interleave(timers: Sequence[Timer], rounds: Iterable[int]) -> list[list[float]]:
    """Each timer's samples. Every second round runs backwards, so two timers go A, B, B, A."""
    samples: list[list[float]] = [[] for _ in timers]
    for number in rounds:
        for timer, taken in list(zip(timers, samples, strict=True))[:: -1 if number % 2 else 1]:
            taken.append(timer())
    return samples
