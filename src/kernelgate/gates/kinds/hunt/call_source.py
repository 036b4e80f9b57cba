"""Writes a call as Python source, with its tensors apart. The probes and a finding's script both run that source."""

import base64
import builtins
import dis
import inspect
import io
import marshal
import math
import pickle
import pkgutil
import re
import textwrap
import zlib
from collections.abc import Mapping
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from kernelgate.gates.kinds.hunt.wrapping import Target, Wrapping
from kernelgate.gates.probes.copies import is_plain, tensors_in
from kernelgate.gates.probes.declarations import by_name

LONGEST_LITERAL = 256  # items
_MODULE_ATTRIBUTE = r"\._(?:parameters|buffers|modules)\['(\w+)'\]"


def encoded(data: bytes) -> str:
    """As `unpickled` and `loaded` of the probes read it."""
    return base64.b64encode(zlib.compress(data, 1)).decode()


def packed(data: bytes) -> str:
    """As a literal of that text."""
    text = encoded(data)
    return '"""\n' + "\n".join(text[at : at + 120] for at in range(0, len(text), 120)) + '"""'


class CallSource:
    """`text` defines `call(t)`, where `t` stands for `tensors`. It reads `pickled_objects` from `OBJECTS`."""

    def __init__(
        self, target: Target, args: tuple[Any, ...], kwargs: Mapping[str, Any], wrapping: Wrapping
    ) -> None:
        self.target, self.wrapping = target, wrapping
        self.tensors: dict[str, torch.Tensor] = {}
        self.held: set[str] = set()
        self.objects: dict[str, Any] = {}
        positional = by_name(target.original, args)
        self.names: dict[int, str] = {}  # of the tensors, by `id`
        for name, x in tensors_in(positional | dict(kwargs)).items():
            self.names.setdefault(id(x), re.sub(_MODULE_ATTRIBUTE, r".\1", name))
        words = [self._written(value, name) for name, value in positional.items()]
        keywords = {**_float_defaults(target, len(args)), **kwargs}
        words += [f"{name}={self._written(value, name)}" for name, value in keywords.items()]
        callee = f"{words.pop(0)}.{target.method}" if target.method else target.expression
        self.text = self._definition(f"return {callee}({', '.join(words)})")
        self.pickled_objects = self._pickled_objects()

    def _definition(self, statement: str) -> str:
        lines = []
        if self.target.expression and not self.target.expression.startswith("torch.ops."):
            lines.append(f"from {self.target.module} import {self.target.expression.partition('.')[0]}")
        if self.objects:
            kinds = ", ".join(f"{name}: {type(it).__name__}" for name, it in self.objects.items())
            lines.append(f"objects = unpickled(OBJECTS, t)  # {kinds}")
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            autocast = f"with torch.autocast({device!r}, {torch.get_autocast_dtype(device)}):"
            statement = f"{autocast}\n{textwrap.indent(statement, '    ')}"
        return "def call(t):\n" + textwrap.indent("\n".join([*lines, statement]), "    ")

    def _pickled_objects(self) -> bytes:
        """Pickling adds their tensors to `tensors` and `held`."""
        stream = io.BytesIO()
        if self.objects:
            _Pickler(stream, self).dump(self.objects)
        return stream.getvalue()

    def name_of(self, tensor: torch.Tensor) -> str:
        name = self.names.setdefault(id(tensor), f"tensor {len(self.names)}")
        self.tensors[name] = tensor
        return name

    def _written(self, value: Any, name: str) -> str:
        kind = type(value)
        if is_plain(value):
            return f"t[{self.name_of(value)!r}]"
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or kind in (bool, int, float, str, torch.dtype, torch.Size, torch.memory_format):
            return repr(value)
        if kind is torch.device:
            return f"torch.device({str(value)!r})"
        if kind in (list, tuple) and len(value) <= LONGEST_LITERAL:
            parts = [self._written(part, f"{name}[{at}]") for at, part in enumerate(value)]
            if kind is list:
                return f"[{', '.join(parts)}]"
            return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"
        if kind is dict and all(type(key) in (str, int) for key in value):
            items = [f"{key!r}: " + self._written(part, f"{name}[{key!r}]") for key, part in value.items()]
            return "{" + ", ".join(items) + "}"
        self.objects[name] = value
        return f"objects[{name!r}]"


def _float_defaults(target: Target, positional: int) -> dict[str, float]:
    """Written out, so that the state probe can change them too. A method's may be overridden."""
    if target.method or not isinstance(target.original, FunctionType):
        return {}
    parameters = inspect.signature(target.original, follow_wrapped=False).parameters.values()
    return {
        it.name: it.default
        for at, it in enumerate(parameters)
        if type(it.default) is float
        and (it.kind is it.KEYWORD_ONLY or (it.kind is it.POSITIONAL_OR_KEYWORD and at >= positional))
    }


class _Deferred:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.recipe = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe

    def __call__(self) -> None:
        """pickle takes only a callable for the `function` of another."""


class _Pickler(pickle.Pickler):
    """Writes what the standard library alone can read, so that a script needs nothing more."""

    def __init__(self, stream: io.BytesIO, source: CallSource) -> None:
        super().__init__(stream)
        self.source, self.wrapping = source, source.wrapping

    def persistent_id(self, value: Any) -> str | None:
        if not is_plain(value):
            return None
        self.source.held.add(name := self.source.name_of(value))
        if self.source.target.method == "step" and value.is_leaf and value.grad is not None:  # an optimiser's
            self.source.tensors[f"{name}.grad"] = value.grad
            self.source.held.add(f"{name}.grad")
        return name

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return import_module, (value.__name__,)
        if isinstance(value, torch.optim.Optimizer):  # whose own pickling leaves out a subclass's attributes
            return object.__new__, (type(value),), vars(value)
        if type(value) is torch.Generator:  # torch's own unpickling never frees one
            return torch.Generator.set_state, (_Deferred(torch.Generator, value.device), value.get_state())
        if not (isinstance(value, type) or inspect.isroutine(value)):
            return NotImplemented
        if path := self.wrapping.paths.get(id(value)):
            return pkgutil.resolve_name, (path,)
        if isinstance(value, type):
            instances = [it for it in self.wrapping.values if type(it) is value]
            if instances and "<locals>" in value.__qualname__:  # it has no name, but a public instance has
                return type, (_Deferred(pkgutil.resolve_name, self.wrapping.paths[id(instances[0])]),)
        elif isinstance(value, FunctionType) and "<" in value.__qualname__:
            return self._by_value(value)
        return NotImplemented

    def _by_value(self, function: FunctionType) -> tuple[Any, ...]:
        """A lambda or a local function, which has no name to be found by."""
        if self.wrapping.owns(module := function.__globals__["__name__"]):
            names: Any = _Deferred(vars, _Deferred(import_module, module))
        else:
            used = names_in(function.__code__)
            names = {name: it for name, it in function.__globals__.items() if name in used}
            names["__builtins__"] = builtins  # through which native code imports
        cell = _Deferred(pkgutil.resolve_name, "types:CellType")
        closure = tuple(_Deferred(cell, it.cell_contents) for it in function.__closure__ or ())
        code = _Deferred(marshal.loads, marshal.dumps(function.__code__))
        parts = code, names, function.__name__, function.__defaults__, closure
        return _Deferred(pkgutil.resolve_name, "types:FunctionType"), parts


def names_in(code: CodeType) -> list[str]:
    """The globals that it uses, in its inner functions too."""
    own = (it.argval for it in dis.get_instructions(code) if it.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (name for it in code.co_consts if isinstance(it, CodeType) for name in names_in(it))
    return [name for name in dict.fromkeys([*own, *inner]) if name != "__name__"]
