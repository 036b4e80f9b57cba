"""The state probe: one call leaves nothing behind that changes another, or that takes ever more memory."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from kernelgate.gates.probes.backward import both_passes_of
from kernelgate.gates.probes.differences import first_fault
from kernelgate.gates.probes.findings import Fault, NotApplicable, Step
from kernelgate.gates.probes.guards import nan_poison
from kernelgate.gates.probes.leaks import FEWEST_CALLS, memory_grows
from kernelgate.gates.probes.standalone import (
    Function,
    Tensors,
    Tolerance,
    changed_among,
    copied,
    difference,
    gathered,
    halved,
    is_index,
    is_real,
    results,
    run,
    seeded,
    widened,
)
from kernelgate.gates.probes.subject import Subject, guarded, varied

SAMPLE = 16  # values of a result, which another process compares with its own


def probe(subject: Subject) -> None:
    grows = any(subject.later[-1].get(name, y).numel() > y.numel() for name, y in subject.want.items())
    if grows and not subject.random:
        raise NotApplicable("its result grows with each call, so it keeps state by design")
    _try_first_call(subject)
    for each in both_passes_of(varied(subject)):
        _try_first_call(each)
        _try_later_calls(each)
    if subject.steady and not subject.random:
        _defer_another_first_call(subject)


def _try_later_calls(subject: Subject) -> None:
    real = [name for name in subject.produced if subject.want[name].is_floating_point()]
    if real and not subject.steady:
        subject.check("When the same call is made again", results_drift, names=real)
    what, moved = "After a later call with other values", _movable(subject)
    subject.check(what, earlier_results_change, other=subject.free, moved=moved, names=subject.produced)
    writable = [name for name in subject.free if 0 not in subject.call.tensors[name].stride()]
    if writable and subject.steady:
        what = "When its inputs get new values in place"
        moved = moved if set(moved) <= set(writable) else []  # only together are they known to be valid
        subject.check(what, old_values_matter, other=writable, moved=moved, tolerance=subject.tolerance)
    if subject.has_time_for("looking for a leak", FEWEST_CALLS * subject.seconds):
        _look_for_a_leak(subject)


def _movable(subject: Subject) -> list[str]:
    """The inputs whose slices may change places. Halving leaves codes as they were, and a norm's or a sort's result."""
    inputs = subject.call.tensors
    names = [name for name in subject.free if not is_index(inputs[name])]

    def if_valid() -> list[str]:
        got, damage = guarded(subject.call.function, other_values(inputs, subject.free, names), nan_poison())
        is_finite = all(widened(y).isfinite().all() for y in got.values())
        return names if is_finite and not first_fault(damage) else []

    return names and (subject.explore("moving slices", if_valid) or [])


def other_values(inputs: Tensors, names: Sequence[str], moved: Sequence[str]) -> Tensors:
    other = halved(inputs, names)
    for name in moved:
        x = other[name]
        if dims := [dim for dim, size in enumerate(x.shape) if size > 1]:
            other = gathered(other, {name: (dims[0],)}, torch.arange(x.shape[dims[0]]).roll(1))
    return other


def _look_for_a_leak(subject: Subject) -> None:
    copy = subject.call.copy_objects
    try:
        subject.check("When the same call is made many times", memory_grows, large=True)
    except Fault:
        if not (copy and subject.explore("copies", lambda: memory_grows(copy, subject.call.tensors))):
            raise
        subject.skip("copies of its objects take ever more memory, so a leak of its own would not show")


def _defer_another_first_call(subject: Subject) -> None:
    """A cache that is keyed by shape has been filled with the tests' values. Another process fills it with others."""
    inputs = subject.call.tensors
    tolerance = {name: allowed for name in subject.produced if (allowed := subject.tolerance.get(name))}
    want = {name: sample_of(subject.want[name]).tolist() for name in tolerance}
    settings: dict[str, Any] = {"want": want, "tolerance": tolerance}
    other = [name for name, x in inputs.items() if is_real(x) or (name in subject.free and _is_unsorted(x))]
    what = "When the first call of a process had the same shapes and other values"
    trial = subject.trial(what, earlier_values_matter, other=other, factor=0.5, **settings)
    control = Step(earlier_values_matter, settings | {"other": [], "factor": 1})
    subject.examination.outcome.deferred = replace(trial, control=control)


def _is_unsorted(x: torch.Tensor) -> bool:
    """Indices or codes, which are as valid in another order. Offsets are not."""
    return not x.is_complex() and bool((widened(x).flatten().diff() < 0).any())


def _try_first_call(subject: Subject) -> None:
    """That call was made when the subject was measured, and only a fresh process can make it again."""
    if fault := difference(subject.first, subject.want, subject.tolerance):
        what = "In the first call of a process, against the second"
        raise Fault(subject.trial(what, first_call_differs, tolerance=subject.tolerance), fault)


def first_call_differs(call: Function, inputs: Tensors, tolerance: Tolerance) -> str | None:
    first, second, third = (run(call, copied(inputs)) for _ in range(3))
    return None if difference(third, second, tolerance) else difference(first, second, tolerance)


def results_drift(call: Function, inputs: Tensors, names: Sequence[str]) -> str | None:
    """Noise goes to and fro. A sum into a buffer that is never cleared grows by equal steps."""
    runs = [run(call, copied(inputs)) for _ in range(6)]
    for name in names:
        steps = torch.stack([widened(it[name]).flatten() for it in runs]).diff(dim=0)
        size, unevenness = steps[0].norm(), (steps - steps[0]).norm(dim=1).max()
        if size > 0.01 * widened(runs[0][name]).norm() and unevenness < 0.01 * size:
            return f"{name} moves by up to {steps[0].abs().max():.4g} more each time"
    return None


def earlier_results_change(
    call: Function, inputs: Tensors, other: Sequence[str], moved: Sequence[str], names: Sequence[str]
) -> str | None:
    own = copied(inputs)
    earlier = results(seeded(call, own), own)
    before = copied(earlier)
    seeded(call, other_values(inputs, other, moved), seed=1)
    changed = changed_among(names, earlier, before)
    return f"{changed[0]} of the earlier call has changed" if changed else None


def old_values_matter(
    call: Function, inputs: Tensors, other: Sequence[str], moved: Sequence[str], tolerance: Tolerance
) -> str | None:
    new = other_values(inputs, other, moved)

    def refilled(given: Tensors) -> Tensors:
        for name in (name for name in given if name in other or 0 not in given[name].stride()):
            given[name].copy_(new[name])
        return given

    want, reused = run(call, refilled(copied(inputs))), copied(inputs)
    run(call, reused)
    return difference(run(call, refilled(reused)), want, tolerance)


def earlier_values_matter(
    call: Function,
    inputs: Tensors,
    other: Sequence[str],
    factor: float,
    want: Mapping[str, list[float]],
    tolerance: Tolerance,
) -> str | None:
    """`want` is a sample of the results in a process that had seen no other values."""
    earlier = halved(inputs, other)
    for name in (name for name in other if not is_real(inputs[name])):
        earlier[name] = inputs[name].roll(1)
    with suppress(Exception):  # it may take only some numbers
        run(with_floats_times(call, factor), copied(earlier))
    run(call, earlier)
    got = run(call, copied(inputs))
    samples = {name: sample_of(got[name]) for name in want if name in got}
    expected = {name: torch.tensor(values, dtype=torch.float64) for name, values in want.items()}
    fault = difference(samples, expected, tolerance)
    return fault and f"in a sample {fault}"


def with_floats_times(call: Any, factor: float) -> Any:
    """A recorded call has its float arguments as literals. A cache's key may leave one out."""
    constants = tuple(it * factor if isinstance(it, float) else it for it in call.__code__.co_consts)
    return type(call)(call.__code__.replace(co_consts=constants), call.__globals__)


def sample_of(y: torch.Tensor) -> torch.Tensor:
    values = widened(y).real.flatten().cpu()
    return values[:: (len(values) // SAMPLE) | 1].nan_to_num(0, 0, 0)
