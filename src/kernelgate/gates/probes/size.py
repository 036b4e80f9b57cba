"""The size probe: slices that are independent at the tests' sizes stay so at every size."""

from kernelgate.gates.probes import offsets, padding, reductions, scans
from kernelgate.gates.probes.axes import axes_of
from kernelgate.gates.probes.backward import both_passes_of
from kernelgate.gates.probes.clock import unloaded_time
from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.probes.resizing import Resizer, Sizes
from kernelgate.gates.probes.standalone import difference
from kernelgate.gates.probes.subject import Subject, varied

PAST_THE_GRID = 65_537  # a grid's y and z hold at most 65,535 blocks
# The first two show how long the third will take. The last two are for blocks that take several slices each.
LONG = (1025, 8193, PAST_THE_GRID, 2 * 65_536 + 3, 16 * 65_536 + 5)
# Sizes that often take a path of their own.
EDGES = sorted({*range(2, 34), *(k * 2**n + by for n in range(4, 13) for k in (2, 3) for by in (-1, 0, 1))})
EDGE_SECONDS = 1.0  # for all of them on one axis
# Of the inputs and results of one trial: what the other axes are shortened to stay within, and the limit.
USUAL_BYTES, MOST_BYTES = 16 << 20, 256 << 20
MOST_GPU_BYTES = 2 << 30  # of a long trial


def probe(subject: Subject) -> None:
    if difference(subject.first, subject.want, subject.tolerance):
        raise NotApplicable("its first call differs from the next, as it may at each new size")
    resizers = []
    for each in both_passes_of(varied(subject)):
        resizers.append(resizer := Resizer(each))
        _try_short_sizes(resizer)
        reductions.try_short(each)
        padding.try_padding(each)
        scans.try_prefixes(each)
        offsets.try_distant_slices(each)
        for at in range(len(resizer.axes)):
            _try_long_sizes(resizer, at)
    if not any(axes_of(resizer.subject) for resizer in resizers):
        raise NotApplicable("no axis was found whose slices are independent, interchangeable or causal")
    for resizer in resizers:
        reductions.try_long_sums(resizer.subject)
        for at in range(len(resizer.axes)):
            _try_edges(resizer, at)


def _try_short_sizes(resizer: Resizer) -> None:
    axes, skip = resizer.axes, resizer.subject.skip
    if len(axes) > 1:
        resizer.check({at: axis.odd_size for at, axis in enumerate(axes)})
        resizer.check({at: (3, 5, 7)[at % 3] for at in range(len(axes))})
    for at, axis in enumerate(axes):
        if axis.least:
            skip(f"{axis} was kept at {axis.least} or more, as another input may index it")
        if axis.most < PAST_THE_GRID:
            skip(f"{axis} was kept at {axis.most} or less, as another argument may limit it")
        for size in dict.fromkeys([0, 1, axis.odd_size, (axis.size - 2) | 1]):
            resizer.check({at: size})


def _try_long_sizes(resizer: Resizer, at: int) -> None:
    axis, subject = resizer.axes[at], resizer.subject
    most_bytes = MOST_GPU_BYTES if subject.device.type == "cuda" else MOST_BYTES
    for size in (size for size in LONG if axis.size < size <= axis.most):
        sizes = _with_other_axes_shortened(resizer, at, size)
        fits, seconds = resizer.bytes_at(sizes) <= most_bytes, resizer.seconds_at(sizes)
        if size > PAST_THE_GRID and (not fits or seconds > max(subject.seconds_left / 2, 1)):
            return
        if not fits:
            subject.skip(f"{axis} at {PAST_THE_GRID:,} would take too much memory")
            return
        if not subject.has_time_for(f"{axis} at {PAST_THE_GRID:,}", seconds):
            return
        resizer.check(sizes)


def _with_other_axes_shortened(resizer: Resizer, at: int, size: int) -> Sizes:
    """Only if need be, and first to sizes that few kernels refuse."""
    sizes = {at: size}
    for short in (16, 8, 1):
        if resizer.bytes_at(sizes) <= USUAL_BYTES and resizer.seconds_at(sizes) <= 1:
            break
        sizes = {other: short for other, axis in enumerate(resizer.axes) if axis.least <= short < axis.size}
        sizes[at] = size
    return sizes


def _try_edges(resizer: Resizer, at: int) -> None:
    stop = unloaded_time() + EDGE_SECONDS
    for size in EDGES:
        if unloaded_time() > stop or resizer.bytes_at({at: size}) > MOST_BYTES:
            return
        resizer.check({at: size})
