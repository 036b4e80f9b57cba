"""Tries a case at the edges of its `sizes`, within bounds on time and memory."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from kernelgate.errors import BadInput, KernelgateError
from kernelgate.gates.child.trouble import machine_trouble
from kernelgate.gates.kinds.screen.rounding import Rounding
from kernelgate.gates.kinds.screen.sides import Tensors
from kernelgate.gates.kinds.screen.sizes import Edges, Sizes, distinct, in_turn, words
from kernelgate.gates.kinds.screen.tolerance import Trial
from kernelgate.gates.kinds.screen.trials import StartAgain, Trials
from kernelgate.gates.probes.copies import is_plain
from kernelgate.gates.probes.standalone import is_launch_error
from kernelgate.gates.probes.uncompiled import PassiveMode, uncompiled

T = TypeVar("T")
TOP, TOP_FOR_16_BITS = 1 << 18, 1 << 20  # of an axis
SECONDS, SECONDS_FOR_A_SIZE = 120.0, 10.0
LARGEST_TENSOR = {"cpu": 320 << 20, "cuda": 2560 << 20}  # bytes, or twice the usual sizes' if that is more
ADVICE = "If it is not meant to take these sizes, set `least`, `most` or `multiple_of`"


class _LargestTensor(PassiveMode):
    """Measures the reference, whose memory may grow with the square of a size."""

    nbytes = 0

    @uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sizes = (leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if is_plain(leaf))
        self.nbytes = max([self.nbytes, *sizes])
        return result


@dataclass(frozen=True)
class _Cost:
    nbytes: int
    seconds: float


@dataclass
class Sweep:
    """Stops at the first fault, since a kernel that has strayed may have spoilt what follows."""

    tried: list[Sizes] = field(default_factory=list)
    limits: dict[str, str] = field(default_factory=dict)  # why an axis went no further
    left_out: int = 0  # sizes, for want of time
    layouts: list[tuple[Sizes, object]] = field(default_factory=list)  # the inputs' shapes and strides
    edges: Edges = field(default_factory=lambda: Edges({}))  # a case that is wrong at once is not swept

    def __call__(self, trials: Trials) -> None:
        self.trials, self.edges = trials, Edges(trials.case.sizes)
        self.tried, self.limits, self.left_out, self.deadline = [], {}, 0, time.monotonic() + SECONDS
        self.layouts = []
        if not self.edges.axes:
            return
        edges, usual = self.edges, self._try(self.edges.usual, _LargestTensor())
        self.most_bytes = max(LARGEST_TENSOR[trials.device.type], 2 * usual.nbytes if usual else 0)
        for sizes in edges.corners():
            self._try_once(sizes)
        reach = self._double_axes()
        if not self._over() and not trials.special.first_fault and edges.ragged != edges.usual:
            make = partial(trials.inputs_at, edges.ragged)
            trials.try_mixtures(trials.mixtures_for(make()), make, 0, f", at {words(edges.ragged)}")
            trials.candidates.clear()
        axes = ([edges.with_axis(name, n) for n in edges.between(name) if n <= reach[name]] for name in reach)
        for sizes in distinct(in_turn([*axes, edges.mixed(torch.initial_seed())])):
            self._try_once(sizes)

    def ranges(self) -> str:
        spans = {name: [sizes[name] for sizes in self.tried] for name in self.edges.axes}
        return "; ".join(f"{name} {min(sizes):,} to {max(sizes):,}" for name, sizes in spans.items())

    def notes(self) -> list[str]:
        late = [f"{self.left_out} sizes were left out after {SECONDS:.0f} s"] if self.left_out else []
        idle = [
            f"{name} changed no input's shape. If it is meant to, use it in `inputs`"
            for name in self.edges.axes
            if self._changed_no_shape(name)
        ]
        return [*self.limits.values(), *late, *idle]

    def _changed_no_shape(self, name: str) -> bool:
        """It may be a length that is passed as a value, so this is only noted."""
        others = self.edges.usual | {name: 0}
        alone = {sizes[name]: layout for sizes, layout in self.layouts if sizes | {name: 0} == others}
        return len(alone) > 2 and len(set(alone.values())) == 1

    def _double_axes(self) -> dict[str, int]:
        """Doubles the axes in turn, while the last two sizes of each show that the next is affordable."""
        top = TOP_FOR_16_BITS if self.trials.has_16_bit_input else TOP
        ladders = {name: self.edges.ladder(name, max(top, a.usual)) for name, a in self.edges.axes.items()}
        reach, costs = self.edges.usual, {name: list[_Cost]() for name in ladders}
        for rung in in_turn([{name: size} for size in ladder] for name, ladder in ladders.items()):
            ((name, size),) = rung.items()
            if name in self.limits or self.trials.sized.first_fault:
                continue
            if self._over():
                self.left_out += 1
            elif size > reach[name] and (why := self._too_costly(costs[name][-2:])):
                self.limits[name] = f"{name} went no further than {reach[name]:,}: {why}"
            elif cost := self._try(self.edges.with_axis(name, size), _LargestTensor()):
                reach[name] = max(reach[name], size)
                costs[name].append(cost)
        return reach

    def _too_costly(self, last: Sequence[_Cost]) -> str | None:
        if len(last) < 2:
            return None
        growth = last[1].nbytes / max(1, last[0].nbytes)
        if last[1].nbytes * min(max(growth, 1), 8) > self.most_bytes:
            return f"the next size would need a tensor of over {self.most_bytes >> 20:,} MiB"
        grows = last[1].seconds > 1.5 * last[0].seconds  # as the time for compiling does not
        if grows and last[1].seconds > SECONDS_FOR_A_SIZE:
            return f"that size took {last[1].seconds:.0f} s"
        return None

    def _over(self) -> bool:
        return bool(self.trials.sized.first_fault) or time.monotonic() > self.deadline

    def _try_once(self, sizes: Sizes) -> None:
        if sizes in self.tried or self.trials.sized.first_fault:
            return
        if self._over():
            self.left_out += 1
        else:
            self._try(sizes, None)

    def _try(self, sizes: Sizes, meter: _LargestTensor | None) -> _Cost | None:
        trials, started = self.trials, time.monotonic()
        try:
            fault = _in_a_frame_called(f"at {words(sizes)}", partial(self._trial, sizes, meter))
        except StartAgain:
            raise
        except BadInput as error:
            raise BadInput(f"At {words(sizes)}: {error} {ADVICE}.") from None
        except KernelgateError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            if self._is_a_limit(sizes, error, problem):
                return None
            if machine_trouble(problem, trials.site):
                raise
            fault = f"it raised {problem.rstrip('.')}. {ADVICE}"
        finally:
            trials.candidates.clear()
        self.tried.append(sizes)
        trials.count(trials.sized, f"at {words(sizes)}", fault)
        return _Cost(meter.nbytes if meter else 0, time.monotonic() - started)

    def _is_a_limit(self, sizes: Sizes, error: Exception, problem: str) -> bool:
        """Beyond the usual size, memory may run out, and a case that sets no `most` may be refused."""
        for name, axis in self.edges.axes.items():
            excused = _out_of_memory(error) or (axis.most is None and _refuses(error))
            if excused and sizes[name] > axis.usual:
                note = f"{name}={sizes[name]} was not checked, since it raised {problem}"
                self.limits.setdefault(name, note)
                return True
        return False

    def _trial(self, sizes: Sizes, meter: _LargestTensor | None) -> str | None:
        trials = self.trials

        def draw() -> Tensors:
            call = trials.reference.call(trials.varying(trials.inputs_at(sizes)))
            return call.outputs | call.after

        inputs = trials.inputs_at(sizes)
        self.layouts.append((sizes, tuple((x.shape, is_plain(x) and x.stride()) for x in inputs)))
        rounding = Rounding(trials.case, sizes, inputs, draw)
        return trials.trial(1 + len(self.tried) % 3, Trial(inputs, rounding=rounding), False, meter)


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def _refuses(error: Exception) -> bool:
    clean = isinstance(error, ValueError | AssertionError | RuntimeError)
    return clean and not is_launch_error(error)


def _in_a_frame_called(name: str, action: Callable[[], T]) -> T:
    """If the kernel crashes the process, the traceback is all that tells at which size."""

    def frame(action: Callable[[], T]) -> T:
        return action()

    result: T = FunctionType(frame.__code__.replace(co_name=name), {})(action)
    return result
