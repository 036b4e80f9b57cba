"""A stack of weights, as the addresses and strides that the native module takes."""

from collections.abc import Callable

import torch

from kernelgate.ops.formats.fp4 import FP4Weight
from kernelgate.ops.formats.fp4_tiles import FP4Tiles
from kernelgate.ops.formats.fp8_experts import FP8Experts
from kernelgate.ops.formats.prepare import Stack as AnyStack
from kernelgate.ops.native.calls import FORMATS, Stack, Tiles, address


def described(w: AnyStack, bias: torch.Tensor | None) -> Stack:
    return _STACKS[type(w)](w, bias)


def _fp8_stack(w: FP8Experts, bias: torch.Tensor | None) -> Stack:
    (_, n, k), codes, scales = w.shape, w.packed.stride(), (*w.scales.stride(), 0)
    tensors = w.packed.data_ptr(), w.scales.data_ptr(), address(bias)
    return Stack(*tensors, codes[0], codes[1], scales[0], scales[1], scales[2], w.per_row, n, k)


def _fp4_stack(w: FP4Weight, bias: torch.Tensor | None) -> Stack:
    _, n, k = w.shape
    return Stack(
        codes=w.packed.data_ptr(),
        scales=address(w.global_scales),
        bias=address(bias),
        expert_bytes=n * k // 2,
        row_bytes=k // 2,
        expert_scales=n,
        row_scales=1,
        column_scales=0,
        per_row=w.global_scales is not None,
        n=n,
        k=k,
        format=FORMATS.index(w.format),
        group_scales=w.scales.data_ptr(),
    )


def _tiled_stack(w: FP4Tiles, bias: torch.Tensor | None) -> Stack:
    (_, n, k), tiling = w.shape, w.tiling
    return Stack(
        codes=w.packed.data_ptr(),
        scales=address(w.global_scales),
        bias=address(bias),
        expert_bytes=w.packed.stride(0),
        row_bytes=w.packed.stride(1),
        expert_scales=1,
        row_scales=0,
        column_scales=0,
        per_row=w.global_scales is not None,
        n=n,
        k=k,
        format=FORMATS.index(w.kind.name),
        group_scales=w.scales.data_ptr(),
        tiles=Tiles(
            w.scales.stride(0),
            w.scales.stride(1),
            tiling.swaps_scales,
            tiling.scale_offset,
            tiling.global_factor,
        ),
    )


_STACKS: dict[type, Callable[..., Stack]] = {
    FP8Experts: _fp8_stack,
    FP4Weight: _fp4_stack,
    FP4Tiles: _tiled_stack,
}
