"""How far a call's results may move with nothing wrong."""

import pickle
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from kernelgate.gates.probes.standalone import (
    Function,
    Tensors,
    Tolerance,
    copied,
    is_real,
    run,
    uniform,
    widened,
)
from kernelgate.gates.probes.uncompiled import PassiveMode, uncompiled

# Another path through right code may round differently, and may use TF32 for FP32. By the bytes of a value.
ROUNDING = {1: 0.25, 2: 0.02, 4: 2e-3, 8: 1e-5}
NOISES, NUDGES = 8, 4  # times the largest change seen between runs, and after nudging the inputs
RANDOM = 0.1  # noise of this share of a typical value is no rounding


def tolerance_for(runs: Sequence[Tensors], nudged_runs: Sequence[Tensors], names: Iterable[str]) -> Tolerance:
    """`runs` had the same inputs. A result is left out if its shape varies, or if no finite error covers rounding.

    That is so where rounding can make NaN of it or a number of its NaN, as with 0 / 0, or decides which of two tied
    values is masked with an infinity.
    """
    want, tolerance = runs[0], dict[str, tuple[float, float] | None]()
    coarsest = max((ROUNDING[x.itemsize] for x in want.values() if is_real(x)), default=0)
    for name in names:
        y = want[name]
        if any(name not in other or other[name].shape != y.shape for other in runs):
            continue
        values = widened(y).abs()
        typical = float(values[values.isfinite()].mean().nan_to_num())
        noise = _largest_change(name, want, runs[1:])
        is_integer = not (y.is_floating_point() or y.is_complex())
        if noise > RANDOM * typical or (noise and is_integer):
            tolerance[name] = None
            continue
        if any(_has_more_nans(it.get(name), y) or _becomes_finite(it.get(name), y) for it in nudged_runs):
            continue
        relative = 0 if is_integer else max(coarsest, ROUNDING[y.real.itemsize])
        moved = min(_largest_change(name, want, nudged_runs), 1e300)  # a script cannot spell infinity
        absolute = max(NOISES * noise, NUDGES * moved, relative * typical)
        tolerance[name] = relative, float(f"{absolute:.2g}")
    return tolerance


def _has_more_nans(y: torch.Tensor | None, usual: torch.Tensor) -> bool:
    return y is not None and bool(widened(y).isnan().sum() > widened(usual).isnan().sum())


def _becomes_finite(y: torch.Tensor | None, usual: torch.Tensor) -> bool:
    """An overflow only adds infinities."""
    if y is None or y.shape != usual.shape:
        return False
    return bool((~widened(usual).isfinite() & widened(y).isfinite()).any())


def _largest_change(name: str, want: Tensors, others: Sequence[Tensors]) -> float:
    largest, y = 0.0, widened(want[name])
    for results in others:
        if name not in results or results[name].shape != y.shape or not y.numel():
            continue
        other = widened(results[name])
        same = (other == y) | (other.isnan() & y.isnan())
        change = (other - y).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
        largest = max(largest, float(change.max()))
    return largest


def nudged(inputs: Tensors, names: Collection[str], seed: int, narrowed: bool = False) -> Tensors:
    """Moved as rounding might move them, which shows ties and cancellation. 0 and 1 may be masks, and stay.

    With `narrowed`, those of more than 16 bits move as far as BF16 would.
    """
    other, generator = copied(inputs), torch.Generator().manual_seed(seed)
    for name in names:
        if is_real(x := other[name]) or x.is_complex():
            step = max(torch.finfo(x.dtype).eps, 2**-18 if x.real.itemsize == 4 else 2**-40)
            if narrowed and x.real.itemsize > 2:
                step = torch.finfo(torch.bfloat16).eps
            moved = (widened(x) * (1 + step * uniform(x, generator).abs())).to(x.dtype)
            other[name] = torch.where((x.abs() == 1) | moved.isinf(), x, moved)
    return other


def narrows(call: Function, inputs: Tensors, names: Collection[str], result: str) -> bool:
    """Whether it rounds to fewer bits than these inputs have, so that a nudge leaves most of the result as it was."""
    want = widened(run(call, copied(inputs))[result])
    counted = want.isfinite() & (want != 0)
    moved = (widened(run(call, nudged(inputs, names, seed))[result]) for seed in range(3))
    return any(y.shape == want.shape and (y == want)[counted].sum() > counted.sum() / 2 for y in moved)


class _OwnGenerators(PassiveMode):
    """Sees whether a call draws from a generator of its own."""

    used = False

    @uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used |= any(isinstance(it, torch.Generator) for it in (*args, *(kwargs or {}).values()))
        return func(*args, **(kwargs or {}))


def draws_random_numbers(work: Callable[[], object]) -> bool:
    before = _generator_states()
    with _OwnGenerators() as generators:
        work()
    return generators.used or before != _generator_states()


def _generator_states() -> list[object]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return [
        random.getstate(),
        pickle.dumps(np.random.get_state(legacy=False)),
        *(state.tolist() for state in states),
    ]
