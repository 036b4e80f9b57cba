"""A case's candidate as a call for the probes, without blaming the kernel for what the screen's own code does."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kernelgate.gates.kinds.screen.case_loading import is_wheel_code, make_inputs, needs_autograd
from kernelgate.gates.probes.blocks import is_large
from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.copies import copy_named, is_plain, tensors_in
from kernelgate.gates.probes.declarations import Declarations
from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.screen import Case

MOST_BYTES = 512 << 20  # of the arguments, which the probes copy many times


def probed_call(case: Case, seed: int, device: torch.device, site: Path) -> Call:
    """The same in every process. Weights keep their layout and size, which a kernel may have chosen for them."""
    torch.manual_seed(seed)
    inputs = make_inputs(case, device)
    arguments = {
        f"argument {at} (scratch)" if at in case.scratch else f"argument {at}": value
        for at, value in enumerate((*inputs, *case.weights))
    }
    tensors = {name: x for name, x in tensors_in(arguments).items() if is_plain(x)}
    if any(map(is_large, inputs)) or sum(x.nbytes for x in tensors.values()) > MOST_BYTES:
        raise NotApplicable("its arguments are too large")
    candidate, pointers, own = case.candidate, _Pointers(site), copy_named(arguments)
    try:
        with pointers:
            candidate(*own.values())
    except RuntimeError as error:
        if not needs_autograd(error):
            raise
        candidate = torch.enable_grad()(candidate)
    closed_over = [x for x in _closed_over(case.candidate, site, set()) if is_plain(x)]
    own_buffers = {x.untyped_storage().data_ptr() for x in closed_over}
    # `sizes` say which sizes it takes. Scratch and closed-over tensors may have been made for the usual ones.
    shapes = [x.shape for x in inputs] if case.sizes or case.scratch or closed_over else None

    def unshared(value: Any) -> Any:
        """The screen passes the same buffer again, so a later call may well change it."""
        is_own = is_plain(value) and value.untyped_storage().data_ptr() in own_buffers
        return value.clone() if is_own else value

    def call(**given: Any) -> Any:
        values = list(given.values())
        if shapes and shapes != [x.shape for x in values[: len(shapes)]]:
            raise NotApplicable("its sizes are the case's to choose")
        returned = candidate(*values)
        return tree_map(unshared, returned) if own_buffers else returned

    free = [] if pointers.taken else list(arguments)[: len(inputs)]
    probed = Call.of(call, (), arguments, held=tensors.keys() - free)
    declarations = Declarations.of(case.candidate, list(arguments.values()), {})
    return replace(probed, declarations=declarations, closes_over_tensors=bool(closed_over))


class _Pointers(TorchFunctionMode):
    """Sees a screen that hands addresses to a kernel. That kernel is never told the layout."""

    def __init__(self, site: Path) -> None:
        super().__init__()
        self.site, self.taken = site, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and not torch.compiler.is_compiling():
            self.taken |= _is_screen_code(_file_of(sys._getframe(1)), self.site)
        return func(*args, **(kwargs or {}))


def _file_of(frame: FrameType) -> str:
    """Generated code, such as Triton's for a kernel's arguments, belongs to its caller."""
    while frame.f_code.co_filename.startswith("<") and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename


def _is_screen_code(file: str, site: Path) -> bool:
    path = Path(file)
    return not (is_wheel_code(path, site) or {"site-packages", "dist-packages"} & {*path.parts})


def _closed_over(function: Callable[..., Any], site: Path, met: set[int]) -> Iterator[torch.Tensor]:
    """The tensors that the screen's own functions hold or name."""
    if id(function) in met:
        return
    met.add(id(function))
    values: list[Any] = []
    if isinstance(function, partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, FunctionType) and _is_screen_code(function.__code__.co_filename, site):
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        values += [function.__globals__.get(name) for name in function.__code__.co_names]
    for value in values:
        if isinstance(value, partial | FunctionType):
            yield from _closed_over(value, site, met)
        else:
            yield from tensors_in({"": value}).values()
