"""Second looks at a difference that the size probe has seen. They cost time only then.

An axis is found by a few trials, and noise is measured on the tests' values alone. A function with jumps, such as one
that selects, can pass those trials by chance, or have a tie only among a trial's new values.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from kernelgate.gates.probes.axes import FoundAxis
from kernelgate.gates.probes.noise import nudged
from kernelgate.gates.probes.standalone import (
    Axis,
    Function,
    Tensors,
    Tolerance,
    copied,
    difference,
    gathered,
    resized,
    run,
    widened,
)
from kernelgate.gates.probes.subject import Subject

ROUNDS, ROUNDS_IF_SLOW = 16, 3
Comparison = Callable[[Function, Tensors], tuple[Tensors, Tensors]]  # the results that it got, and wanted


def dependent(subject: Subject, axis: FoundAxis, tolerance: Tolerance) -> str | None:
    """An excuse, if slices drawn at random change each other's results even at the tests' size."""
    draw = partial(torch.randint, axis.size, [axis.size])
    return _refuted(subject, axis, axis.independent, draw, tolerance, "depend on each other")


def ordered(subject: Subject, axis: FoundAxis, tolerance: Tolerance) -> str | None:
    """An excuse, if a shuffle changes the results even at the tests' size."""
    draw = partial(torch.randperm, axis.size)
    return _refuted(subject, axis, axis.unordered, draw, tolerance, "are not interchangeable")


def _refuted(
    subject: Subject,
    axis: FoundAxis,
    results: Axis,
    draw: Callable[..., torch.Tensor],
    tolerance: Tolerance,
    words: str,
) -> str | None:
    failures = 0
    for seed in _seeds(subject):
        index = draw(generator=torch.Generator().manual_seed(seed))
        got = run(subject.call.function, gathered(copied(subject.call.tensors), axis.inputs, index))
        failures += bool(difference(got, gathered(subject.want, results, index), tolerance))
        if failures == 2:  # one may be rare noise
            return f"the slices along {axis} {words}, at the tests' size too"
    return None


def gradual(
    subject: Subject, axes: Sequence[FoundAxis], sizes: Sequence[int], tolerance: Tolerance
) -> str | None:
    """An excuse, if each value's difference at these short sizes is partly there at longer ones.

    A term such as label smoothing's 1 / n hides in the tolerance at the tests' size. A lost tail is lost or is not.
    """
    usual_sizes = [max(size, axis.size) for axis, size in zip(axes, sizes, strict=True)]
    longer = [min(2 * size, (size + usual) // 2) for size, usual in zip(sizes, usual_sizes, strict=True)]
    if 0 in sizes or longer == list(sizes):
        return None

    def start_of_results(lengths: Sequence[int]) -> Tensors:
        got = run(subject.call.function, resized(subject.call.tensors, [it.inputs for it in axes], lengths))
        for axis, size in zip(axes, sizes, strict=True):
            got = gathered(got, axis.independent, torch.arange(size))
        return got

    got, between, want = map(start_of_results, (sizes, longer, usual_sizes))
    for name in (name for name in tolerance if got[name].shape == want[name].shape):
        usual = widened(want[name])
        share = ((widened(between[name]) - usual) / (widened(got[name]) - usual)).real
        got[name] = torch.where((share > 0.1) & (share < 0.9), want[name], got[name])
    return (
        None if difference(got, want, tolerance) else "its result changes smoothly with the length of an axis"
    )


def tied(subject: Subject, inputs: Tensors, compare: Comparison, tolerance: Tolerance) -> str | None:
    """An excuse, if each value's difference all but vanishes when these inputs move as rounding might move them."""
    call = subject.call.function
    got, want = compare(call, inputs)
    gaps = {name: _gap(got, want, name) for name in tolerance}
    for seed in _seeds(subject):
        other = compare(call, nudged(inputs, subject.free, seed))
        for name, gap in gaps.items():
            got[name] = torch.where(_gap(*other, name) < gap / 16, want[name], got[name])
        if not difference(got, want, tolerance):
            return "a trial's new values made a tie, which it may break either way"
    return None


def _gap(got: Tensors, want: Tensors, name: str) -> torch.Tensor:
    return (widened(got[name]) - widened(want[name])).abs()


def _seeds(subject: Subject) -> Iterable[int]:
    return range(ROUNDS if subject.is_quick else ROUNDS_IF_SLOW)
