"""What experiments are made of. It needs only torch, because a finding's script holds a copy of what it uses."""

import base64
import inspect
import io
import pickle
import random
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]
Function = Callable[[Tensors], Any]
# For each result: the relative and the absolute error allowed. None: it is random, so anything but NaN will do.
Tolerance = Mapping[str, tuple[float, float] | None]
Axis = Mapping[str, tuple[int, ...]]  # for each tensor that has the axis, its dimensions that are that axis


def is_launch_error(error: Exception) -> bool:
    """As opposed to a clean refusal, or a lack of memory."""
    signs = r"CUDA error|Error \[CUDA\]|cudaError|CUDA_ERROR|illegal memory access"
    return bool(re.search(signs, str(error))) and not is_out_of_memory(error)


def is_out_of_memory(error: Exception) -> bool:
    return bool(re.search(r"out of memory|ALLOC_FAILED|can't allocate memory", str(error)))


def as_refusal(work: Callable[[], T], reason: str) -> T:
    """For a step of an experiment at which not even a CUDA error is a fault."""
    try:
        return work()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise RuntimeError(reason) from error


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def copied(inputs: Tensors) -> Tensors:
    """With the same strides."""
    copies = {}
    for name, x in inputs.items():
        memory = x.detach().as_strided([span(x.shape, x.stride())], [1]).clone()
        copies[name] = memory.as_strided(x.shape, x.stride()).detach()
    return copies


def outputs(value: Any, name: str = "the result", depth: int = 4) -> Tensors:
    """The tensors in what a call returned."""
    if isinstance(value, torch.Tensor):
        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        return {name: value} if plain and not (value.is_meta or value.is_nested or value.is_quantized) else {}
    if isinstance(value, tuple | list):
        parts = {f"{name}[{at}]": part for at, part in enumerate(value)}
    elif isinstance(value, dict):  # a backward pass names its own results, such as "the gradient of x"
        parts = {key if str(key).startswith("the ") else f"{name}[{key!r}]": value[key] for key in value}
    else:
        members = [
            it for kind in type(value).__mro__ if "__slots__" in vars(kind) for it in vars(kind).items()
        ]
        slots = {key: getattr(value, key, None) for key, it in members if inspect.ismemberdescriptor(it)}
        parts = {f"{name}.{key}": part for key, part in {**slots, **getattr(value, "__dict__", {})}.items()}
    found: Tensors = {}
    for key, part in parts.items():
        if depth:
            found |= outputs(part, key, depth - 1)
    return found


def results(returned: Any, inputs: Tensors) -> Tensors:
    """The outputs, and the inputs as the call left them."""
    return {name: y.detach() for name, y in (outputs(returned) | inputs).items()}


def seeded(call: Function, inputs: Tensors, seed: int = 0) -> Any:
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
    torch.default_generator.manual_seed(seed)
    if not torch.cuda.is_initialized():
        return call(inputs)
    torch.cuda.manual_seed_all(seed)
    returned = call(inputs)
    torch.cuda._sleep(0)  # torch checks this launch, and so finds an error that the call left unchecked
    torch.cuda.synchronize()
    return returned


def run(call: Function, inputs: Tensors, seed: int = 0) -> Tensors:
    found = results(seeded(call, inputs, seed), inputs)
    return {name: y if name in inputs else y.clone() for name, y in found.items()}


def widened(x: torch.Tensor) -> torch.Tensor:
    x = x.view(torch.uint8) if str(x.dtype).endswith("_x2") else x  # two values a byte
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64)


def difference(got: Tensors, want: Tensors, tolerance: Tolerance) -> str | None:
    for name in (name for name in tolerance if name in want):
        if name not in got:
            return f"{name} is missing"
        a, b, allowed = got[name], want[name].to(got[name].device), tolerance[name]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name} is {a.dtype} {list(a.shape)} in place of {b.dtype} {list(b.shape)}"
        if a.itemsize > 1 and torch.equal(a, b):
            continue
        a, b = widened(a), widened(b)
        wrong = ~torch.isclose(a, b, *allowed, equal_nan=True) if allowed else a.isnan() & b.isfinite().all()
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            first = f"{a[at].item():.6g} in place of {b[at].item():.6g}"
            return f"{int(wrong.sum())} of {a.numel()} values of {name} differ, such as {first}"
    return None


def changed_among(names: Iterable[str], after: Tensors, before: Tensors) -> list[str]:
    return [name for name in names if difference(after, before, {name: (0, 0)})]


def is_real(x: torch.Tensor) -> bool:
    """Whether it holds numbers that can be changed a little, as opposed to indices or codes."""
    return x.is_floating_point() and x.itemsize > 1


def is_index(x: torch.Tensor) -> bool:
    """Whether it may hold indices, lengths or a mask, as opposed to numbers or codes."""
    return x.dtype in (torch.bool, torch.int16, torch.int32, torch.int64)


def halved(inputs: Tensors, names: Collection[str]) -> Tensors:
    """A copy with other values, which are as valid."""
    other = copied(inputs)
    for name in names:
        if is_real(other[name]) or other[name].is_complex():
            other[name] = other[name] * 0.5
    return other


def repeated(x: torch.Tensor, dim: int, size: int, odd_period: bool) -> torch.Tensor:
    """Its slices over and over. With an odd period, an index that wraps around finds another slice."""
    if odd_period:
        x = x.index_select(dim, torch.arange(x.shape[dim] | 1, device=x.device) % x.shape[dim])
    y, done = x.new_empty([*x.shape[:dim], size, *x.shape[dim + 1 :]]), min(size, x.shape[dim])
    y.narrow(dim, 0, done).copy_(x.narrow(dim, 0, done))
    while step := min(done, size - done):
        y.narrow(dim, done, step).copy_(y.narrow(dim, 0, step))
        done += step
    return y


def resized(
    inputs: Tensors, axes: Collection[Axis], sizes: Collection[int], odd_period: bool = True
) -> Tensors:
    other = copied(inputs)
    for axis, size in sorted(zip(axes, sizes, strict=True), key=lambda pair: pair[1]):  # the longest last
        for name in axis.keys() & other.keys():
            for dim in axis[name]:
                other[name] = repeated(other[name], dim, size, odd_period)
    return other


def gathered(tensors: Tensors, axis: Axis, index: torch.Tensor) -> Tensors:
    other = dict(tensors)
    for name in axis.keys() & other.keys():
        for dim in axis[name]:
            other[name] = other[name].index_select(dim, index.to(other[name].device))
    return other


def uniform(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """From -1 to 1, in FP64."""
    return (2 * torch.rand(like.shape, generator=generator, dtype=torch.float64) - 1).to(like.device)


def survives(call: Function, inputs: Tensors, axes: Collection[Axis], sizes: Collection[int]) -> None:
    run(call, resized(inputs, axes, sizes))


def unpickled(text: str, tensors: Tensors) -> Any:
    """The objects that the tests passed, around these tensors."""

    class Reader(pickle.Unpickler):
        def persistent_load(self, name: str) -> torch.Tensor:
            if f"{name}.grad" in tensors:
                tensors[name].grad = tensors[f"{name}.grad"]
            return tensors[name]

    return Reader(io.BytesIO(zlib.decompress(base64.b64decode(text)))).load()


def loaded(text: str) -> Tensors:
    """The tensors that the tests passed."""
    tensors: Tensors = torch.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), weights_only=True)
    return tensors


def judged(
    experiment: Callable[..., str | None], call: Function, inputs: Tensors, **settings: Any
) -> str | None:
    try:
        return experiment(call, inputs, **settings)
    except Exception as error:
        if is_launch_error(error):
            return f"it fails with {error}"
        if is_out_of_memory(error):
            raise  # which does not show that the fault is gone
        print(f"The call was refused, which is no fault: {error!r}")
        return None
