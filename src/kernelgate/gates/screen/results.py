"""Whether a case's candidate gives the right results."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelgate.errors import BadInput
from kernelgate.gates.screen.case import Case, Output
from kernelgate.timing.graphs import Replay

_SAME_SIZED_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Tally:
    right: int = 0
    first_fault: str | None = None
    changed: bool = False  # whether the expected result ever moved with the input


def try_case(case: Case, trials: int, device: torch.device) -> Tally:
    """The candidate is replayed from a graph. The reference is called afresh, so it cannot be stale too."""
    static = [tensor.clone() for tensor in make_inputs(case, device)]
    replay = Replay(lambda: _tensors(case, case.candidate(*static, *case.weights)), device)
    tally, previous = Tally(), None
    for trial in range(trials):
        inputs = make_inputs(case, device)
        # Before the reference, whose freed buffers could hand the answer to a kernel that writes nothing.
        first, second = (_replay_poisoned(replay, static, inputs) for _ in range(2))
        expected = _tensors(case, case.reference(*(tensor.clone() for tensor in inputs), *case.weights))
        if fault := _fault(case, inputs, first, second, expected):
            tally.first_fault = tally.first_fault or f"input {trial}: {fault}"
        else:
            tally.right += 1
        if previous and not tally.changed:
            tally.changed = not all(map(torch.equal, map(_bits, previous), map(_bits, expected)))
        previous = expected
    return tally


def make_inputs(case: Case, device: torch.device) -> Sequence[torch.Tensor]:
    inputs = case.inputs()
    if isinstance(inputs, tuple | list) and all(isinstance(x, torch.Tensor) for x in inputs):
        return [tensor.to(device) for tensor in inputs]
    raise BadInput(f"The inputs of {case.title} must be a tuple of tensors. Write one tensor as `(x,)`.")


def _tensors(case: Case, output: Output) -> list[torch.Tensor]:
    tensors = list(output) if isinstance(output, tuple | list) else [output]
    if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise BadInput(f"Both functions of {case.title} must return a tensor or a tuple of tensors.")
    return tensors  # type: ignore[return-value]


def _replay_poisoned(
    replay: Replay[list[torch.Tensor]], static: list[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    for output in replay.output:
        output.fill_(torch.nan if output.is_floating_point() else 0x55)
    for buffer, tensor in zip(static, inputs, strict=True):
        buffer.copy_(tensor)
    return [output.clone() for output in replay()]


def _fault(
    case: Case,
    inputs: Sequence[torch.Tensor],
    first: list[torch.Tensor],
    second: list[torch.Tensor],
    expected: list[torch.Tensor],
) -> str | None:
    if (shapes := [tuple(y.shape) for y in first]) != (wanted := [tuple(y.shape) for y in expected]):
        return f"the outputs have the shapes {shapes}, not {wanted}"
    for seen, again, want in zip(first, second, expected, strict=True):
        want = want.to(seen.device)
        if case.tolerance is None and seen.dtype != want.dtype:
            return f"the output is {seen.dtype}, not {want.dtype}"
        for wrong, other, what in (
            (seen.isnan(), want, "are NaN or were never written"),
            (_bits(seen) != _bits(again), again, "change between two runs"),
            (_beyond_tolerance(case, inputs, seen, want), want, "differ"),
        ):
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist())
                where = f"first at {list(at)}: {seen[at].item()!r} against {other[at].item()!r}"
                return f"{int(wrong.sum())} of {wrong.numel()} values {what}, {where}"
    return None


def _beyond_tolerance(
    case: Case, inputs: Sequence[torch.Tensor], seen: torch.Tensor, want: torch.Tensor
) -> torch.Tensor:
    if case.tolerance is None:
        return _bits(seen) != _bits(want)
    seen, want = (y.to(torch.complex128 if y.is_complex() else torch.float64) for y in (seen, want))
    if callable(case.tolerance):
        allowed = case.tolerance(want, *inputs, *case.weights)
    else:
        allowed = case.tolerance * want.abs().nan_to_num(posinf=0).max()
    return ~((seen == want) | (((seen - want).abs() <= allowed) & allowed.isfinite()))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    integer = _SAME_SIZED_INTEGER.get(tensor.element_size())
    return tensor.view(integer) if integer else tensor
