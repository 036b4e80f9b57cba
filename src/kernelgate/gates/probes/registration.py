"""The registration probe: each custom operator that a call reaches does what its schema and its fake say."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

from kernelgate.gates.probes.backward import both_passes_of
from kernelgate.gates.probes.differences import first_fault
from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.probes.guards import nan_poison
from kernelgate.gates.probes.standalone import Axis, Function, Tensors, copied, resized, seeded
from kernelgate.gates.probes.subject import Subject, guarded, varied

TORCH_OWN = r"aten|prims?|profiler|c10d|_c10d_functional|inductor|quantized|mkldnn"
# opcheck also fails where an operator has no fake, or a dtype that opcheck cannot compare. Those are no faults.
MISMATCH = (
    r"(?s)(Argument \S+ is not defined|Outputs? .* alias|Dispatcher operators below autograd|.*mismatch)"
)


def probe(subject: Subject) -> None:
    subject = varied(subject)
    reaching = [each for each in both_passes_of(subject) if _reaches_an_operator(each)]
    if not reaching:
        raise NotApplicable("it reaches no custom operator")
    for each in reaching:
        each.check("Under torch.library.opcheck", fails_opcheck, transposed=[])
    if subject not in reaching:
        return
    # A fake often gives its result the strides of an input, where the kernel's is contiguous.
    faulty, inputs = subject.examination.faulty, subject.call.tensors
    if "layout" not in faulty:
        for name in (name for name in subject.free if inputs[name].dim() > 1):
            what = f"With {name} transposed, under torch.library.opcheck"
            subject.check(what, fails_opcheck, transposed=[name])
    if "size" not in faulty:
        for odd in _at_each_odd_size(subject):
            odd.check("Under torch.library.opcheck", fails_opcheck, transposed=[])


def _at_each_odd_size(subject: Subject) -> Iterator[Subject]:
    """A fake may round a size the wrong way. That shows at any size which the kernel takes, whatever its results."""
    inputs = {name: subject.call.tensors[name] for name in subject.free}
    for size in dict.fromkeys(size for x in inputs.values() for size in x.shape if size and size % 2 == 0):
        subject.stop_if_late()
        axis = {name: tuple(dim for dim, n in enumerate(x.shape) if n == size) for name, x in inputs.items()}
        context = f"with {size + 1:,} in place of each size {size:,}"
        is_valid = subject.explore(context, partial(_stays_in_bounds, subject, axis, size + 1))
        if is_valid and (odd := subject.derive(context, with_sizes, axes=[axis], sizes=[size + 1])):
            yield odd


def with_sizes(
    call: Function, inputs: Tensors, axes: list[Axis], sizes: list[int]
) -> tuple[Function, Tensors]:
    return call, resized(inputs, axes, sizes)


def _stays_in_bounds(subject: Subject, axis: Axis, size: int) -> bool:
    call = subject.call
    return not first_fault(guarded(call.function, resized(call.tensors, [axis], [size]), nan_poison())[1])


def _reaches_an_operator(subject: Subject) -> bool:
    call = subject.call
    return bool(subject.explore("operators", lambda: operators(call.function, copied(call.tensors))))


def operators(call: Function, inputs: Tensors) -> dict[Any, Any]:
    """Each with the arguments of its first call."""
    found: dict[Any, Any] = {}

    def copy_of(x: torch.Tensor) -> torch.Tensor:
        return copied({"x": x})["x"]

    class Watch(_python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True
        _should_skip_dynamo = classmethod(lambda cls: False)

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_custom = isinstance(op, torch._ops.OpOverload) and not re.fullmatch(TORCH_OWN, op.namespace)
            if is_custom and op not in found:
                found[op] = _pytree.tree_map_only(torch.Tensor, copy_of, (args, kwargs or {}))
            return op(*args, **(kwargs or {}))

    with Watch():
        seeded(call, inputs)
    return found


def fails_opcheck(call: Function, inputs: Tensors, transposed: Sequence[str]) -> str | None:
    given, tests = copied(inputs), ("test_schema", "test_faketensor")
    for name in transposed:
        given[name] = inputs[name].mT.clone(memory_format=torch.contiguous_format).mT
    for op, (args, kwargs) in operators(call, given).items():
        errors = torch.library.opcheck(op, args, kwargs, test_utils=tests, raise_exception=False)
        for test, error in errors.items():
            if re.match(MISMATCH, str(error)):
                part = "schema" if test == "test_schema" else "fake"
                return f"{op.name()} does not match its {part}: {' '.join(str(error).split())[:300]}"
    return None
