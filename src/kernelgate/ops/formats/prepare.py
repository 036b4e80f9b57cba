"""From a checkpoint's tensors to a weight that the ops take."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch

from kernelgate.ops.formats import fp8, fp8_experts
from kernelgate.ops.formats.fp4 import MXFP4, NVFP4, FP4Weight
from kernelgate.ops.formats.fp4_tiles import TILINGS, FP4Tiles

Matrix = fp8.FP8Weight | FP4Weight
Stack = fp8_experts.FP8Experts | FP4Weight | FP4Tiles

# By a stack's `format`, what makes it from its `tensors()`.
STACKS: dict[str, Callable[..., Stack]] = {
    fp8_experts.FP8Experts.format: fp8_experts.FP8Experts,
    MXFP4.name: FP4Weight,
    NVFP4.name: FP4Weight,
    **{name: partial(FP4Tiles, tiling) for name, tiling in TILINGS.items()},
}


def is_stack(w: object) -> TypeGuard[Stack]:
    """torch 2.10 cannot compile an `isinstance` with a union such as `Stack`."""
    return isinstance(w, (fp8_experts.FP8Experts, FP4Weight, FP4Tiles)) and len(w.shape) == 3


def prepare_fp8(weight: torch.Tensor, scale: torch.Tensor | float, *, copy: bool = True) -> Any:
    """Takes E4M3 weights [N, K], and scales that multiply them: one for each 128×128 block, row or tensor.

    It gives an `FP8Weight`, or `FP8Experts` where both are stacked along a first axis. With `copy=False` both are
    served in place, and may be rewritten between calls.
    """
    if isinstance(scale, int | float):
        scale = torch.tensor(scale, dtype=torch.float32, device=weight.device)
    if weight.dim() == 3:
        return fp8_experts.prepare(weight, scale, copy)
    return fp8.prepare_fp8(weight, scale, copy=copy)
