"""Saves the distinct calls that the tests make."""

import itertools
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from kernelgate.gates.kinds.hunt.call_source import CallSource, encoded
from kernelgate.gates.kinds.hunt.wrapping import Target, Wrapping
from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.declarations import Declarations
from kernelgate.gates.probes.processes import Send
from kernelgate.gates.probes.standalone import Tensors, copied, span, unpickled
from kernelgate.gates.probes.subject import describe

MOST_KINDS, MOST_SHAPES = 32, 4  # for each function, and for each kind of call
MOST_BYTES, MOST_IN_ALL = 512 << 20, 2 << 30  # of one call, and on disk before only first calls are saved
LARGE_BYTES = 4 << 20  # of a call that is probed after smaller ones
MOST_PARTS = 40  # of a container or an object, by which calls are told apart
_NOT_SETTINGS = re.compile(r"^PYTEST_|KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|URL", re.IGNORECASE)


@dataclass(frozen=True)
class Recording:
    function: str
    module: str  # to import first
    source: str  # defines `call(t)`
    file: Path  # of the tensors
    objects: bytes = b""  # the other arguments, pickled, which `source` reads
    test: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)  # that the tests had set
    held: frozenset[str] = frozenset()  # this and the next two: see `Call`
    trained: tuple[str, ...] = ()
    declarations: Declarations = field(default_factory=Declarations)
    device: str = "cpu"
    kind: int = 0  # the same for calls that differ only in sizes and numbers
    rank: tuple[int, ...] = ()  # of the calls of one kind, the lowest is probed first

    def tensors(self) -> Tensors:
        tensors: Tensors = torch.load(self.file, weights_only=True)
        return tensors

    @property
    def imports(self) -> str:
        if not self.variables:
            return f"import {self.module}"
        return f"os.environ.update({dict(self.variables)})  # as the tests had\nimport {self.module}"

    def load(self) -> Call:
        exec(self.imports, {"os": os})
        names: dict[str, Any] = {"torch": torch, "unpickled": unpickled, "OBJECTS": encoded(self.objects)}
        exec(self.source, names)
        copy = partial(unpickled, names["OBJECTS"]) if self.objects else None
        return Call(
            names["call"], self.tensors(), self.held, self.trained, self.declarations, copy_objects=copy
        )


def in_order(calls: list[Recording]) -> list[Recording]:
    """The best call of each kind, then the second best of each, and so on."""
    kinds = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.rank):
        kinds[call.kind].append(call)
    return [call for turn in itertools.zip_longest(*kinds.values()) for call in turn if call]


@dataclass(frozen=True)
class NotRecorded:
    function: str
    reason: str


class Recorder:
    def __init__(
        self, packages: Collection[str], only: Collection[str], folder: Path, seconds: float, send: Send
    ) -> None:
        self.only, self.folder, self.most_seconds, self.send = only, folder, seconds, send
        self.wrapping = Wrapping(packages, self._on_call)
        self.first_variables = dict(os.environ)
        self.saved: dict[str, dict[Hashable, set[Hashable]]] = defaultdict(dict)
        self.failures: Counter[str] = Counter()
        self.passed_over: set[str] = set()
        self.test, self.process = "", os.getpid()
        self.seconds = self.bytes = 0.0

    def variables(self) -> dict[str, str]:
        """Not what may be secret, nor paths, since they end up in scripts."""
        return {
            name: value
            for name, value in os.environ.items()
            if value != self.first_variables.get(name) and not _NOT_SETTINGS.search(name) and "/" not in value
        }

    def _on_call(
        self, target: Target, proceed: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Saves the arguments before the call, which may change them, and keeps them only if it returns."""
        started, saved = time.monotonic(), None
        try:
            saved = self._save(target, args, kwargs) if self._wants(target.name) else None
        except _CannotRecord as reason:
            self._note_failure(target.name, str(reason))
        except Exception as error:
            self._note_failure(target.name, f"its arguments cannot be saved ({describe(error)})")
        self.seconds += time.monotonic() - started
        if not saved:
            return proceed()
        recording, kind, shapes = saved
        try:
            returned = proceed()
        except BaseException:
            recording.file.unlink()
            raise
        self.saved[target.name].setdefault(kind, set()).add(shapes)
        self.bytes += recording.file.stat().st_size
        self.send(recording)
        return returned

    def _note_failure(self, name: str, reason: str) -> None:
        self.failures[name] += 1
        self.send(NotRecorded(name, reason))

    def _wants(self, name: str) -> bool:
        if os.getpid() != self.process:  # one that a test forked
            return False
        if self.only and not any(fnmatchcase(name, pattern) for pattern in self.only):
            self.passed_over.add(name)
            return False
        if self.failures[name] > MOST_KINDS:
            return False
        if self.saved[name] and (self.seconds > self.most_seconds or self.bytes > MOST_IN_ALL):
            return False
        return not (  # the tensors of a trace or a capture hold no values
            torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._get_tracing_state()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _save(
        self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Recording, Hashable, Hashable] | None:
        """The recording, its kind and its shapes. None if a like call has been saved."""
        given = [*args, *kwargs.values()]
        if not _has_tensor(given) and target.method not in ("forward", "__call__", "step"):
            return None
        variables, kinds = self.variables(), self.saved[target.name]
        kind = _signature([args, kwargs, variables], sizes=False), torch.is_grad_enabled()
        shapes, known = _signature([args, kwargs], sizes=True), kinds.get(kind, set())
        if shapes in known or len(known) >= MOST_SHAPES or (not known and len(kinds) >= MOST_KINDS):
            return None
        if any(isinstance(it, os.PathLike) or (isinstance(it, str) and it.startswith("/")) for it in given):
            raise _CannotRecord("it takes a path, so calling it again might change a file")
        source = CallSource(target, args, kwargs, self.wrapping)
        tensors, held = source.tensors, frozenset(source.held)
        if not tensors:
            return None
        nbytes = sum(span(x.shape, x.stride()) * x.itemsize for x in tensors.values())
        if nbytes > MOST_BYTES:
            raise _CannotRecord(f"its arguments take over {MOST_BYTES >> 20} MiB")
        torch.save(copied(tensors), file := self.folder / f"{uuid4().hex}.pt")
        trained = tuple(name for name, x in tensors.items() if x.requires_grad and target.method != "step")
        sizes = [size for name, x in tensors.items() if name not in held for size in x.shape]
        on_gpu = any(x.is_cuda for x in tensors.values())
        recording = Recording(
            function=target.name,
            module=target.module,
            source=source.text,
            file=file,
            objects=source.pickled_objects,
            test=self.test,
            variables=variables,
            held=held,
            trained=trained,
            declarations=Declarations.of(target.original, args, kwargs),
            device="cuda" if on_gpu else "cpu",
            kind=hash(kind),
            rank=_rank(sizes, nbytes, bool(trained), on_gpu),
        )
        return recording, kind, shapes


class _CannotRecord(Exception):
    pass


def _rank(sizes: list[int], nbytes: int, is_trained: bool, on_gpu: bool) -> tuple[int, ...]:
    """An axis shows best where its size is above 1 and no other axis has it. A small call is quick.

    Only a function's first call gets the largest sizes, so a GPU's comes before the CPU's.
    """
    return (
        0 in sizes,
        not on_gpu,
        sizes.count(1),
        nbytes > LARGE_BYTES,
        not is_trained,
        -len(set(sizes)),
        nbytes,
    )


def _has_tensor(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_tensor(list(value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_tensor, value))
    return isinstance(value, torch.Tensor)


def _signature(value: Any, sizes: bool, depth: int = 5) -> Hashable:
    """Without `sizes`, what is likely to choose another kernel."""
    if isinstance(value, torch.Tensor):
        if sizes:
            return () if value.is_nested else tuple(value.shape)
        return type(value), value.dtype, value.dim(), value.device.type, value.requires_grad
    if value is None or isinstance(value, bool | str | torch.dtype):
        return value
    if isinstance(value, int | float):
        return repr(value) if sizes else value == 0
    if not depth or isinstance(value, type):
        return None
    if isinstance(value, list | tuple):
        parts = dict(enumerate(value[:MOST_PARTS]))
    else:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    keys = list(parts)[:MOST_PARTS]
    names = tuple(key for key in keys if isinstance(key, str))
    return type(value).__name__, names, *(_signature(parts[key], sizes, depth - 1) for key in keys)
