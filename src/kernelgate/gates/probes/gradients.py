"""The gradients probe: the backward pass agrees with the forward one, and takes any gradient without changing it."""

from collections.abc import Sequence
from typing import Any

from kernelgate.gates.probes.backward import (
    CONTEXT,
    backward,
    backward_pass,
    differentiable,
    forward,
    untested_gradients,
    with_backward,
    with_gradients,
)
from kernelgate.gates.probes.complex_numbers import in_real_numbers
from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.probes.layout import try_layouts
from kernelgate.gates.probes.slopes import gradient_disagrees, is_smooth
from kernelgate.gates.probes.standalone import (
    Function,
    Tensors,
    Tolerance,
    changed_among,
    copied,
    difference,
    halved,
    run,
    seeded,
)
from kernelgate.gates.probes.subject import Subject, varied
from kernelgate.gates.probes.tails import at_odd_sizes

CLOSE_SECONDS = 0.02  # of both passes, up to which suspect slopes get a close look


def probe(subject: Subject) -> None:
    subject = in_real_numbers(varied(subject))
    if isinstance(settings := differentiable(subject), str):
        raise NotApplicable(settings)
    if not (both := backward_pass(subject)):
        subject.check(CONTEXT, backward_fails, **settings)
        return
    if subject.call.declarations.in_place:
        subject.skip("an argument lets it work in place, so its backward pass may overwrite what it is given")
    else:
        subject.check(CONTEXT, backward_writes, **settings)
    names = [name for name in settings["trained"] if _has_a_gradient(both, name)]
    _try_slopes(subject, both, names, settings)
    for name in subject.explore("other gradients", lambda: untested_gradients(subject, settings)) or []:
        _try_slopes(subject, both, [name], settings | {"trained": [*settings["trained"], name]})
    try_layouts(both, [name for name in both.free if name not in subject.call.tensors])
    if subject.steady:
        what = "With another call between the forward and the backward pass"
        subject.check(what, later_call_matters, other=subject.free, tolerance=both.tolerance, **settings)
    if odd := at_odd_sizes(subject):
        _try_slopes(odd, both, names, settings)
    if "layout" not in subject.examination.faulty and subject.free:
        try_layouts(both, subject.free)
    if both.is_quick:
        for name in names:
            _try_slopes_at_the_ends(subject, both, name, settings)


def _has_a_gradient(both: Subject, name: str) -> bool:
    """Where the tests asked for none, zeros may stand for none."""
    gradient = both.want.get(f"the gradient of {name}")
    return gradient is not None and (name in both.call.trained or bool(gradient.any()))


def _try_slopes(subject: Subject, both: Subject, names: Sequence[str], settings: dict[str, Any]) -> None:
    for name in names:
        _check_slopes(subject, both, f"For small changes of {name}", name=name, **settings)


def _check_slopes(subject: Subject, both: Subject, what: str, **settings: Any) -> None:
    subject.check(what, gradient_disagrees, closely=both.seconds < CLOSE_SECONDS, **settings)


def _try_slopes_at_the_ends(subject: Subject, both: Subject, name: str, settings: dict[str, Any]) -> None:
    """A wrong gradient at a boundary is too small a part of the whole to show there."""
    call = subject.call
    if not subject.explore(
        f"slopes of {name}", lambda: is_smooth(call.function, call.tensors, name, settings)
    ):
        return
    for dim, size in enumerate(call.tensors[name].shape):
        for index in (size - 1, 0) if size > 2 else ():
            what = f"For small changes of {name} at index {index} of dimension {dim}"
            _check_slopes(subject, both, what, name=name, part=(dim, index), **settings)


def backward_fails(call: Function, inputs: Tensors, **settings: Any) -> None:
    both_passes, given = with_backward(call, inputs, **settings)
    run(both_passes, copied(given))


def backward_writes(
    call: Function, inputs: Tensors, trained: Sequence[str], in_place: Sequence[str], through: Sequence[str]
) -> str | None:
    given = copied(with_gradients(call, inputs, trained, in_place, through))
    leaves, ys = forward(call, {name: given[name] for name in inputs}, trained, in_place)
    before = copied(given | ys)
    backward(leaves, ys, given)
    changed = changed_among(before, given | ys, before)
    return f"it overwrites {' and '.join(changed)}, which other code may still need" if changed else None


def later_call_matters(
    call: Function,
    inputs: Tensors,
    other: Sequence[str],
    tolerance: Tolerance,
    trained: Sequence[str],
    in_place: Sequence[str],
    through: Sequence[str],
) -> str | None:
    both_passes, given = with_backward(call, inputs, trained, in_place, through)
    want = run(both_passes, copied(given))
    leaves, ys = seeded(lambda own: forward(call, own, trained, in_place), copied(inputs))
    forward(call, halved(inputs, other), trained, in_place)
    return difference(backward(leaves, ys, copied(given)), want, tolerance)
