"""Runs the linear op for 4-bit weights on a GPU: by our kernel, or by writing the weights out for cuBLAS.

The plans follow from the sizes and the chip's count of SMs. They were compared with others on an H200.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch

from kernelgate.ops.formats.fp4 import FP4Weight
from kernelgate.ops.linear.arguments import fp4_operands
from kernelgate.ops.linear.cuda import chip
from kernelgate.ops.linear.division import PIECE_BYTES
from kernelgate.ops.linear.kernels import TILE_TOKENS, Chip, ceil_div
from kernelgate.ops.linear.products import shapes, steps_of, warps_per_sm, whole_turns
from kernelgate.ops.native.calls import Dequantize, FP4Cuda, current_stream
from kernelgate.ops.native.modules import native
from kernelgate.ops.native.operands import aligned, destination

# The kernel takes a pass over the weights for each 16 tokens. Writing them out and reading them back moves as many
# bytes as eight passes do.
MOST_FUSED = 96
PIECE_ROWS = 128  # a piece has a multiple of so many, which keeps it aligned
STRIPS_WARPS = 16  # of a block, as in csrc/fp4/strips/
STRIPS_ROWS = 128  # whose sums it has room for, with as many splits and 16 tokens


class Plan(NamedTuple):
    """As in csrc/fp4/problem.h."""

    rows: int
    tokens: int
    warps: int


class Strips(NamedTuple):
    """The plan of csrc/fp4/strips/."""

    splits: int  # the warps that share the columns of the same rows, at most
    paired: bool = False  # two blocks do too


def every_plan(m: int, n: int, k: int, chip: Chip, warps: int) -> Iterator[Plan | Strips]:
    """Plans that reach each kernel that can take the sizes."""
    yield from (Plan(rows, tokens, warps) for rows, tokens in shapes(chip))
    if _fits_strips(m, n, k, chip):
        yield from (Strips(warps), Strips(STRIPS_WARPS))
    if _fits_strips(m, n, k // 2, chip):
        yield from (Strips(warps, True), Strips(STRIPS_WARPS, True))


def _fits_strips(m: int, n: int, k: int, chip: Chip) -> bool:
    rows, columns = (16, 256) if m <= TILE_TOKENS else (32, 128)  # of a tile
    return chip.built_for >= (9, 0) and n >= rows and k >= columns and m <= MOST_FUSED


@lru_cache(maxsize=1 << 14)
def plan(m: int, n: int, k: int, chip: Chip) -> Plan | Strips:
    """Up to 8 tokens the plan is the same, and so a token's result does not depend on its batch."""
    if _fits_strips(m, n, k, chip):
        return _strips(m, n, k, chip)
    tokens = TILE_TOKENS if m <= TILE_TOKENS else 2 * TILE_TOKENS
    batches = ceil_div(m, tokens)
    # Wide blocks read x half as often. That pays beyond 8 tokens, where there are enough for nearly every SM.
    is_wide = chip.built_for >= (8, 0) and m > TILE_TOKENS and n // 32 * batches >= 0.9 * chip.sms
    rows = 32 if is_wide else 16
    blocks_per_sm = ceil_div(ceil_div(n, rows) * batches, chip.sms)
    one_wave = warps_per_sm(rows, tokens, chip, bits=4) // blocks_per_sm
    return Plan(rows, tokens, whole_turns(steps_of(k, bits=4), max(2, one_wave)))


def _strips(m: int, n: int, k: int, chip: Chip) -> Strips:
    rows = ceil_div(n * ceil_div(m, 2 * TILE_TOKENS), chip.sms)  # of an SM
    if m <= TILE_TOKENS:
        return Strips(STRIPS_WARPS, k > 4096 and 2 * rows <= STRIPS_ROWS)
    if k >= 2048 and 2 * rows <= (STRIPS_ROWS if m <= 2 * TILE_TOKENS else STRIPS_ROWS // 2):
        return Strips(STRIPS_WARPS, True)
    # With fewer splits a block has room for the sums of more rows, which may save a wave.
    return Strips(STRIPS_WARPS // 2 if rows > STRIPS_ROWS else STRIPS_WARPS)


def dequantizes(x: torch.Tensor, w: FP4Weight) -> bool:
    """Only where that rounds no weight, and torch will keep the sums in FP32."""
    if x.numel() <= MOST_FUSED * w.shape[1]:
        return False
    if x.dtype == torch.float16:
        return w.kind.fits_fp16 and not torch.backends.cuda.matmul.allow_fp16_accumulation
    return True


def linear(
    x: torch.Tensor, w: FP4Weight, bias: torch.Tensor | None, route: str, out: torch.Tensor | None
) -> torch.Tensor:
    x, (n, k) = aligned(x), w.shape
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    y = destination(x, n, out)
    if route == "dequantized":
        _through_cublas(x.view(-1, k), w, bias, y.view(-1, n))
        return y
    return launch(x, w, bias, plan(x.numel() // k, n, k, chip(x.device)), y)


def launch(
    x: torch.Tensor, w: FP4Weight, bias: torch.Tensor | None, plan: Plan | Strips, y: torch.Tensor
) -> torch.Tensor:
    device, gpu = x.device, chip(x.device)
    if isinstance(plan, Strips):
        run, first_wave = native(device).fp4_strips_cuda, gpu.sms
    else:
        run = native(device).fp4_cuda
        first_wave = gpu.sms * (warps_per_sm(plan.rows, plan.tokens, gpu, bits=4) // plan.warps)
    problem, bfloat16 = fp4_operands(x, w, bias, y), x.dtype == torch.bfloat16
    run(FP4Cuda(problem, plan, first_wave, bfloat16, device.index, current_stream(device)))
    return y


def dequantize(w: FP4Weight, dtype: torch.dtype) -> torch.Tensor:
    """Each code times its group's scale, without the global scales."""
    device, values = w.device, w.packed.new_empty(w.shape, dtype=dtype)
    problem = fp4_operands(None, w, None, values)
    native(device).dequantize_cuda(
        Dequantize(problem, dtype == torch.bfloat16, device.index, current_stream(device))
    )
    return values


def _through_cublas(x: torch.Tensor, w: FP4Weight, bias: torch.Tensor | None, y: torch.Tensor) -> None:
    """The sums leave cuBLAS in FP32, so that a result is rounded only once it has its global scale."""
    (m, k), n = x.shape, w.shape[0]
    rows = max(1, PIECE_BYTES // (2 * k + 4 * m) // PIECE_ROWS) * PIECE_ROWS
    for first in range(0, n, rows):
        part = slice(first, first + rows)
        _multiply(x, w[part], None if bias is None else bias[part], y[:, part])


def _multiply(x: torch.Tensor, w: FP4Weight, bias: torch.Tensor | None, y: torch.Tensor) -> None:
    with torch.autocast(x.device.type, enabled=False):
        sums = torch.mm(x, dequantize(w, x.dtype).T, out_dtype=torch.float32)
    scales = sums.new_ones(1) if w.global_scales is None else w.global_scales
    if bias is None:
        torch.mul(sums, scales, out=y)
    else:
        torch.addcmul(bias.float(), sums, scales, out=y)
