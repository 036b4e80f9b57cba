"""A call that can be made again with other tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgate.gates.probes.copies import is_plain, named, rebuilt, tensors_in
from kernelgate.gates.probes.declarations import Declarations
from kernelgate.gates.probes.standalone import Function, Tensors


@dataclass(frozen=True)
class Call:
    function: Function  # makes the call, with fresh copies of any objects around these tensors
    tensors: Tensors
    held: frozenset[str] = frozenset()  # those inside objects, which choose their layout and size
    trained: tuple[str, ...] = ()  # those that required a gradient
    declarations: Declarations = field(default_factory=Declarations)
    closes_over_tensors: bool = False  # which every call then shares, through no fault of the kernel's
    copy_objects: Function | None = None  # the part of `function` that is not the kernel's work

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        held: Iterable[str] = (),
    ) -> "Call":
        keywords = dict(kwargs or {})
        arguments = named("argument", args) | keywords
        originals: Tensors = {}  # a tensor that is passed twice has only its first name
        for name, x in tensors_in(arguments).items():
            if is_plain(x) and not any(x is known for known in originals.values()):
                originals[name] = x

        def call(tensors: Tensors) -> Any:
            values = rebuilt(arguments, {id(x): tensors[name] for name, x in originals.items()})
            given = {name: values.pop(name) for name in keywords}
            return function(*values.values(), **given)

        return cls(
            call,
            {name: x.detach() for name, x in originals.items()},
            frozenset(held) | {name for name in originals if "." in name},
            tuple(name for name, x in originals.items() if x.requires_grad),
            Declarations.of(function, args, keywords),
        )

    @property
    def device(self) -> torch.device:
        return next((x.device for x in self.tensors.values() if x.is_cuda), torch.device("cpu"))
