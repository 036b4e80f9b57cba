"""Finds the inputs of which only the differences matter, as with a softmax's scores, by small trials."""

from dataclasses import dataclass
from functools import partial

import torch

from kernelgate.gates.probes.standalone import Tensors, copied, is_real, run, widened
from kernelgate.gates.probes.subject import Subject, once

SHIFT = 2
DEPTH = (
    10  # below zero, where a constant outweighs a sum of exponentials, and not even FP16's have underflowed
)


@dataclass(frozen=True)
class Response:
    """Of one result, to a constant that is added to an input."""

    shifts: bool  # by that constant, as a maximum or a log-sum-exp does. If not, it stays the same
    selects: bool  # it is a maximum or its index, say, and not a function of exponentials


@once
def responses(subject: Subject) -> dict[str, dict[str, Response]]:
    """By input, and then by result."""
    found = {}
    for name in subject.free:
        if is_real(x := subject.call.tensors[name]) and x.numel() > 1:
            subject.stop_if_late()
            if by_result := subject.explore(f"shifting {name}", partial(_responses_to, subject, name)):
                found[name] = by_result
    return found


def softmax_inputs(subject: Subject) -> list[str]:
    found = responses(subject)
    return [name for name in found if not all(response.selects for response in found[name].values())]


def _responses_to(subject: Subject, name: str) -> dict[str, Response]:
    inputs, x = subject.call.tensors, subject.call.tensors[name]

    def results_for(values: torch.Tensor) -> Tensors:
        return run(subject.call.function, copied(inputs | {name: values}))

    def holds_below_zero(key: str, response: Response) -> bool:
        """A constant in the sum, such as attention's sink, may be too small to show among the tests' values."""
        shift = -max(0, float(x.nan_to_num(0, 0, 0).max()) + DEPTH)
        lowered = x + shift
        want = widened(results_for(lowered - shift)[key])  # which has lost the same digits
        got = widened(results_for(lowered)[key]) - (shift if response.shifts else 0)
        return _size(got - want) < _size(widened(doubled[key]) - want) / 8

    shifted, doubled, found = results_for(x + SHIFT), results_for(2 * x), {}
    for key in (key for key in subject.produced if subject.tolerance.get(key)):
        want = subject.want[key]
        if not (want.numel() and want.shape == shifted[key].shape == doubled[key].shape):
            continue
        if is_real(want):
            response = _response(widened(want), widened(shifted[key]), widened(doubled[key]))
            if response and not response.selects and not holds_below_zero(key, response):
                response = None
        elif (
            want.dtype in (torch.int32, torch.int64) and want.equal(shifted[key]) and want.equal(doubled[key])
        ):
            response = Response(shifts=False, selects=True)
        else:
            response = None
        if response and not (response.shifts and want.numel() >= x.numel()):  # which is just a sum of inputs
            found[key] = response
    return found


def _response(want: torch.Tensor, shifted: torch.Tensor, doubled: torch.Tensor) -> Response | None:
    if not shifted.isfinite().equal(want.isfinite()):  # the shift has left the function's domain
        return None
    slack = 0.05 * _size(doubled - want)
    # The input hardly matters, or its scale does not, as in a norm.
    if slack < 0.001 * _size(want) or not slack:
        return None
    scales = any(_size(doubled - factor * want) < 0.02 * _size(doubled) for factor in (0.25, 0.5, 2, 4))
    if _size(shifted - SHIFT - want) < slack:
        return Response(shifts=True, selects=scales)
    # One that also scales is a variance or the like, which loses its precision far from zero.
    return Response(shifts=False, selects=False) if _size(shifted - want) < slack and not scales else None


def _size(y: torch.Tensor) -> float:
    return float(y.nan_to_num(0, 0, 0).norm())
