"""Part of the size probe: where the order of the slices does not matter, as in a sum, that stays so at every size.

In the long trials, the tests' slices come first or last among many faint ones, which together weigh as much. A kernel
that stops early loses the tests' slices when they come last. A 16-bit sum loses the faint ones after the others.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from kernelgate.gates.probes import controls
from kernelgate.gates.probes.axes import FoundAxis, axes_of, describe_sizes, independent_axes, lengthened
from kernelgate.gates.probes.clock import unloaded_time
from kernelgate.gates.probes.noise import narrows, nudged
from kernelgate.gates.probes.scores import softmax_inputs
from kernelgate.gates.probes.standalone import (
    Axis,
    Function,
    Tensors,
    Tolerance,
    copied,
    difference,
    gathered,
    is_real,
    resized,
    run,
    survives,
    widened,
)
from kernelgate.gates.probes.subject import Subject

# Of an axis: the size that is always tried if time allows, and the last, for a kernel that is quick.
LONG, LONGEST, QUICK_SECONDS = 2**17, 2**20, 0.25
MOST_BYTES = 64 << 20  # of the inputs of one trial
Filler = tuple[str, str]  # an input, and how its further slices are made faint: see `faded`


def try_short(subject: Subject) -> None:
    for axis in (axis for axis in axes_of(subject) if axis.unordered):
        tolerance = {name: _doubled(subject.tolerance[name]) for name in axis.unordered}
        for size in sorted({axis.odd_size, int(min(2 * axis.size - 1, axis.most))}):
            subject.check(
                f"{describe_sizes([axis], [size])}, where the order of the slices should not matter",
                order_matters,
                excuses=[
                    partial(controls.ordered, subject, axis, tolerance),
                    partial(_tied, subject, axis, size, tolerance),
                ],
                axis=axis.inputs,
                results=axis.unordered,
                size=size,
                tolerance=tolerance,
            )
        if _is_a_batch(subject, axis) and not (axis.independent or axis.least):
            subject.check(describe_sizes([axis], [0]), survives, axes=[axis.inputs], sizes=[0])


def _is_a_batch(subject: Subject, axis: FoundAxis) -> bool:
    inputs = subject.call.tensors
    return set(axis.inputs.values()) == {(0,)} and any(inputs[name].dim() > 1 for name in axis.inputs)


def _doubled(allowed: tuple[float, float] | None) -> tuple[float, float] | None:
    return allowed and (allowed[0], 2 * allowed[1])


def order_matters(
    call: Function, inputs: Tensors, axis: Axis, results: Axis, size: int, tolerance: Tolerance
) -> str | None:
    return difference(*in_two_orders(call, lengthened(inputs, axis, size), axis, results, size), tolerance)


def in_two_orders(
    call: Function, inputs: Tensors, axis: Axis, results: Axis, size: int
) -> tuple[Tensors, Tensors]:
    order = torch.arange(size).roll(size // 2)
    want = gathered(run(call, copied(inputs)), results, order)
    return run(call, gathered(copied(inputs), axis, order)), want


def _tied(subject: Subject, axis: FoundAxis, size: int, tolerance: Tolerance) -> str | None:
    compare = partial(in_two_orders, axis=axis.inputs, results=axis.unordered, size=size)
    return controls.tied(subject, lengthened(subject.call.tensors, axis.inputs, size), compare, tolerance)


def try_long_sums(subject: Subject) -> None:
    for axis in (axis for axis in axes_of(subject) if axis.unordered):
        fillers = []
        for name in (name for name in axis.inputs if is_real(subject.call.tensors[name])):
            kinds = ["exponentials"] if name in softmax_inputs(subject) else ["values", "squares"]
            fillers += [(name, kind) for kind in kinds]
        try_lengths(subject, axis, fillers, "faint ones", LONGEST)


def try_lengths(
    subject: Subject, axis: FoundAxis, fillers: Sequence[Filler], words: str, longest: int
) -> None:
    """Doubles the axis again and again. It is made of equal blocks, whose size is a power of two.

    With four of them, a kernel that by design works on each group of 2^n slices apart gives the same in both orders.
    A plain sum gets three, which leaves a tail.
    """
    results = {name: dims for name, dims in axis.unordered.items() if is_real(subject.want[name])}
    if not results:  # indices, say, which the repeated slices would tie
        return
    other_axes, other_sizes = _shortened_axes(subject, axis)
    short = resized(subject.call.tensors, other_axes, other_sizes)
    slice_bytes = sum(short[name].nbytes for name in axis.inputs) // axis.size
    blocks = 4 if any(results.values()) else 3
    block, seconds = 2 ** math.ceil(math.log2(axis.size)), 0.0
    while (size := blocks * block) <= min(longest, axis.most):
        if size * slice_bytes > MOST_BYTES or (size > LONG and seconds > QUICK_SECONDS):
            return
        if not subject.has_time_for(f"{axis} at {size:,}", 2 * seconds):
            return
        started = unloaded_time()
        for name, kind in fillers:
            if not subject.check(
                f"{describe_sizes([axis], [size])}, and the tests' slices of {name} moved from before {words} to after",
                position_matters,
                large=True,
                shortened=(other_axes, other_sizes),
                axis=axis.inputs,
                results=results,
                filler=(name, kind),
                size=size,
                start=size - block,
            ):
                return
        block, seconds = 2 * block, unloaded_time() - started


def _shortened_axes(subject: Subject, axis: FoundAxis) -> tuple[list[Axis], list[int]]:
    """The other axes that can be cut short, to make room for this one."""
    others = [it for it in independent_axes(subject) if it is not axis and it.least <= 8 < it.size]
    axes, sizes = [other.inputs for other in others], [8] * len(others)
    if not axes:
        return [], []
    call = subject.call
    accepted = subject.explore(f"{axes} at 8", lambda: run(call.function, resized(call.tensors, axes, sizes)))
    return (axes, sizes) if accepted else ([], [])


def faded(x: torch.Tensor, kind: str, count: float) -> torch.Tensor:
    """So that `count` copies add as much to a sum of values, of squares or of exponentials as x does."""
    if kind == "values":
        return x / count
    if kind == "squares":
        return x / math.sqrt(count)
    return x - math.log(count) if kind == "exponentials" else torch.full_like(x, -torch.inf)


def position_matters(
    call: Function,
    inputs: Tensors,
    shortened: tuple[list[Axis], list[int]],
    axis: Axis,
    results: Axis,
    filler: Filler,
    size: int,
    start: int,
) -> str | None:
    """Compares the results with the tests' slices at 0 and at `start`. All others are the same in both."""
    inputs, (name, kind) = resized(inputs, *shortened), filler
    usual, count = run(call, copied(inputs)), inputs[name].shape[axis[name][0]]
    faint = inputs | {name: faded(inputs[name], kind, size / count)}
    faint = resized(resized(faint, [axis], [size - start]), [axis], [size], odd_period=False)

    def results_with_slices_at(first: int, nudge: int = 0, narrowed: bool = False) -> Tensors:
        given = copied(faint)
        given[name].narrow(axis[name][0], first, count).copy_(inputs[name])
        got = run(call, nudged(given, list(axis), nudge, narrowed) if nudge else given)
        got = {
            key: y
            for key, y in got.items()
            if key in results and all(y.shape[d] == size for d in results[key])
        }
        found = gathered(got, results, torch.arange(first, first + count))
        found = {key: widened(y) for key, y in found.items() if y.shape == usual[key].shape and y.numel()}
        # A mean that is taken off hardly moves the tests' slices, but it moves every faint one.
        for key in [key for key in found if results[key]]:
            y, total = got[key].nan_to_num(0, 0, 0), f"the sum of {key} along that dimension"
            found[total] = y.sum(results[key], dtype=torch.float64)
            scales[total] = largest_finite(y.abs().sum(results[key], dtype=torch.float64))
        return found

    scales: dict[str, float] = {}  # of results whose terms may cancel
    got, want = results_with_slices_at(start), results_with_slices_at(0)
    tolerance = {key: (0.1, 0.02 * largest_finite(y)) for key, y in want.items()}
    tolerance |= {key: (0.1, 0.1 * scale) for key, scale in scales.items() if key in want}
    if not difference(got, want, tolerance):
        return None
    narrowed = any(narrows(call, inputs, list(axis), key) for key in results)
    for nudge in (1, 2, 3):  # terms may cancel, and leave only noise
        for first, steady in ((0, want), (start, got)):
            for key, y in results_with_slices_at(first, nudge, narrowed).items():
                tolerance[key] = 0.1, max(tolerance[key][1], 4 * largest_finite(y - steady[key]))
    for key in want:  # a result near its dtype's limit may overflow in only one order
        got[key] = torch.where(got[key].isinf() | want[key].isinf(), want[key], got[key])
    return difference(got, want, tolerance)


def largest_finite(y: torch.Tensor) -> float:
    return float(y.abs().nan_to_num(0, 0, 0).max())
