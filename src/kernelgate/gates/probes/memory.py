"""The memory probe: a call reads and writes only inside its tensors, and writes all of each result."""

import torch

from kernelgate.gates.probes.axes import FoundAxis, axes_of, describe_sizes
from kernelgate.gates.probes.backward import both_passes_of
from kernelgate.gates.probes.clock import unloaded_time
from kernelgate.gates.probes.differences import bits, first_fault
from kernelgate.gates.probes.guards import finite_poison, nan_poison
from kernelgate.gates.probes.noise import tolerance_for
from kernelgate.gates.probes.standalone import Axis, Function, Tensors, Tolerance, difference, resized
from kernelgate.gates.probes.subject import Subject, guarded, varied
from kernelgate.gates.probes.tails import at_odd_sizes, choices_of_axes

LONG = (257, 1025, 4097, 16_385)  # a long axis may take another path, such as a sum in parts
QUICK_SECONDS, MOST_BYTES = 0.05, 16 << 20  # of one such trial


def probe(subject: Subject) -> None:
    for each in both_passes_of(varied(subject)):
        _try(each)
    # At odd sizes a kernel's last block overhangs. The guards go first, as an overrun without them may end the process.
    for axes in choices_of_axes(varied(subject)):
        sizes = [axis.odd_size for axis in axes]
        what = f"{describe_sizes(axes, sizes)}, and poison around its tensors"
        if varied(subject).check(what, overruns, axes=[axis.inputs for axis in axes], sizes=sizes):
            break
    if odd := at_odd_sizes(subject):
        for each in both_passes_of(odd):
            _try(each)
    # A workspace or an object may be made for shorter sizes.
    if len(subject.free) == len(subject.call.tensors):
        for axis in axes_of(varied(subject)):
            _try_long_sizes(varied(subject), axis)


def _try_long_sizes(subject: Subject, axis: FoundAxis) -> None:
    results = {**axis.independent, **axis.unordered}
    names = [name for name in results if subject.want[name].is_floating_point()]
    grown = {**axis.inputs, **results}.items()
    for size in (size for size in LONG if 2 * axis.size < size <= axis.most):
        nbytes = sum(subject.want[name].nbytes * (size / axis.size) ** len(dims) for name, dims in grown)
        if nbytes > MOST_BYTES:
            return
        what = f"{describe_sizes([axis], [size])}, and poison around its tensors and in new ones"
        started = unloaded_time()
        accepted = subject.check(what, strays_when_long, large=True, axis=axis.inputs, size=size, names=names)
        if not accepted or unloaded_time() - started > QUICK_SECONDS:
            return


def _try(subject: Subject) -> None:
    what = "With poison around its tensors and in new ones"
    subject.check(what, strays, tolerance=subject.explore(what, lambda: _tolerance(subject)) or {})


def _tolerance(subject: Subject) -> Tolerance:
    """With the same poison each time, what it never writes is no part of its noise."""
    call, inputs = subject.call.function, subject.call.tensors
    runs = [guarded(call, inputs, finite_poison(1))[0] for _ in range(1 if subject.steady else 8)]
    poisoned = guarded(call, inputs, nan_poison())[0]
    names = [name for name in subject.produced if name in runs[0] and name in poisoned]
    # A result of which nothing is written is a placeholder or a buffer for the caller, or the tests would fail.
    written = [name for name in names if not _is_all_poison(poisoned[name], runs[0][name])]
    return tolerance_for(runs, [], written)


def _is_all_poison(with_nan: torch.Tensor, with_finite: torch.Tensor) -> bool:
    return _bytes_in(with_nan) == {0xFF} and len(_bytes_in(with_finite)) == 1


def _bytes_in(y: torch.Tensor) -> set[int]:
    """The lowest and the highest."""
    raw = bits(y).contiguous().view(-1).view(torch.uint8)
    return {int(it) for it in raw.aminmax()} if len(raw) else set()


def overruns(call: Function, inputs: Tensors, axes: list[Axis], sizes: list[int]) -> str | None:
    return first_fault(guarded(call, resized(inputs, axes, sizes), finite_poison(1))[1])


def strays_when_long(call: Function, inputs: Tensors, axis: Axis, size: int, names: list[str]) -> str | None:
    """The noise at this size is unknown, so only NaN counts."""
    inputs = resized(inputs, [axis], [size])
    got, damage = guarded(call, inputs, nan_poison())
    if (fault := first_fault(damage)) or not any(got[name].isnan().any() for name in names):
        return fault
    fault = difference(got, guarded(call, inputs, finite_poison(1))[0], dict.fromkeys(names))
    return fault and f"it uses memory that is outside them or that it never wrote: {fault}"


def strays(call: Function, inputs: Tensors, tolerance: Tolerance) -> str | None:
    want, damage = guarded(call, inputs, finite_poison(1))
    for poison in (nan_poison(), finite_poison(0), finite_poison(2)):
        got, more = guarded(call, inputs, poison)
        if fault := first_fault(damage + more):
            return fault
        if fault := difference(got, want, tolerance):
            return f"it uses memory that is outside them or that it never wrote: {fault}"
    return None
