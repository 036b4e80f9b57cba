"""Trials of a call at other sizes of its independent axes, and what they cost."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from kernelgate.gates.probes import controls
from kernelgate.gates.probes.axes import describe_sizes, independent_axes
from kernelgate.gates.probes.clock import unloaded_time
from kernelgate.gates.probes.standalone import (
    Axis,
    Function,
    Tensors,
    Tolerance,
    copied,
    difference,
    resized,
    results,
    run,
    seeded,
)
from kernelgate.gates.probes.subject import SLOW, Subject

Sizes = Mapping[int, int]  # by an axis's position in `Resizer.axes`. The others keep their size
MOST_COMPARED = 2**20  # values of a result, as a sample of all and again at its end
QUICK_GPU_BYTES = 1 << 30  # a smaller trial that is slow may have been compiling, and is timed again


class Resizer:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.axes = subject, independent_axes(subject)
        self.largest_bytes, self.largest_seconds = 1, 0.0  # of the largest trial so far

    def bytes_at(self, sizes: Sizes) -> int:
        """Of the inputs and the results."""
        total = 0.0
        for name, y in self.subject.want.items():
            growth = (
                (size / self.axes[at].size, self.axes[at].dims.get(name, ())) for at, size in sizes.items()
            )
            total += y.nbytes * math.prod(factor ** len(dims) for factor, dims in growth)
        return int(total)

    def seconds_at(self, sizes: Sizes) -> float:
        return self.largest_seconds * self.bytes_at(sizes) / self.largest_bytes

    def check(self, sizes: Sizes) -> bool:
        """Leaves an axis alone where its new size may be invalid. False if the call was refused."""
        chosen = {}
        for at, size in sizes.items():
            if self.axes[at].least <= size <= self.axes[at].most and size != self.axes[at].size:
                chosen[at] = size
        if not chosen:
            return True
        axes, nbytes = [self.axes[at] for at in chosen], self.bytes_at(chosen)
        names = [name for name in axes[0].independent if all(name in axis.independent for axis in axes)]
        tolerance = {name: self.subject.tolerance[name] for name in names}
        check = partial(
            self.subject.check,
            describe_sizes(axes, list(chosen.values())),
            size_matters,
            large=nbytes > 4 * self.bytes_at({}),
            excuses=[
                *(partial(controls.dependent, self.subject, axis, tolerance) for axis in axes),
                partial(controls.gradual, self.subject, axes, list(chosen.values()), tolerance),
            ],
            axes=[axis.dims for axis in axes],
            sizes=list(chosen.values()),
            tolerance=tolerance,
        )
        accepted, seconds = _timed(check)
        if accepted and nbytes > self.largest_bytes:
            if self.subject.device.type == "cuda" and seconds > SLOW and nbytes < QUICK_GPU_BYTES:
                seconds = _timed(check)[1]
            self.largest_bytes, self.largest_seconds = nbytes, max(seconds - self.subject.seconds, 0)
        return accepted


def _timed(check: Callable[[], bool]) -> tuple[bool, float]:
    started = unloaded_time()
    return check(), unloaded_time() - started


def size_matters(
    call: Function, inputs: Tensors, axes: Sequence[Axis], sizes: Sequence[int], tolerance: Tolerance
) -> str | None:
    """The inputs' slices are repeated or left out, so the result's should be too."""
    want, other = run(call, copied(inputs)), resized(inputs, axes, sizes)
    got = results(seeded(call, other), other)
    for name in [name for name in tolerance if name in got]:
        new_sizes = {dim: size for axis, size in zip(axes, sizes, strict=True) for dim in axis[name]}
        shape = [new_sizes.get(dim, size) for dim, size in enumerate(want[name].shape)]
        seen = list(got[name].shape)
        if len(seen) == len(shape):
            if 0 in sizes and all(n in (0, size) for n, size in zip(seen, shape, strict=True)):
                del want[name]  # with no data, a size that it takes from the data may be 0 too
                continue
            for dim, size in new_sizes.items():  # it may pad its result to whole blocks
                got[name] = got[name].narrow(dim, 0, min(size, seen[dim]))
        if list(got[name].shape) != shape:
            return f"{name} has the shape {seen} in place of {shape}"
        for dim in sorted(new_sizes, key=lambda dim: -new_sizes[dim]):
            index, old_size = compared_slices(got[name], dim), want[name].shape[dim]
            got[name] = got[name].index_select(dim, index)
            want[name] = want[name].index_select(dim, index % (old_size | 1) % old_size)  # as `repeated` does
    return difference(got, want, tolerance)


def compared_slices(y: torch.Tensor, dim: int) -> torch.Tensor:
    size = y.shape[dim]
    count = max(1, size * MOST_COMPARED // max(1, y.numel()))
    end = max(0, size - count)
    return torch.cat([torch.arange(0, end, (size // count) | 1), torch.arange(end, size)]).to(y.device)
