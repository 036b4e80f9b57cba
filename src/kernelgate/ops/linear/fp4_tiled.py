"""The linear op for a server's 4-bit weights, in the tiles that it has made for Humming or Marlin."""

import torch

from kernelgate.ops.formats.fp4_tiles import FP4Tiles
from kernelgate.ops.linear import op
from kernelgate.ops.linear.cuda import chip
from kernelgate.ops.linear.fp4_cuda import STRIPS_ROWS, STRIPS_WARPS, Strips
from kernelgate.ops.linear.kernels import TILE_TOKENS, Chip, ceil_div
from kernelgate.ops.linear.stacks import described
from kernelgate.ops.native.calls import RepackedCuda, current_stream
from kernelgate.ops.native.modules import native
from kernelgate.ops.native.operands import aligned, check_operands
from kernelgate.ops.routing import CHOSEN_TORCH, FP8, record

MOST_TOKENS = TILE_TOKENS  # more would take a second pass over the weights, and lose to the server
COLUMNS = 128  # of a tile in csrc/fp4/strips/repacked.cuh


def obstacle(x: torch.Tensor, w: FP4Tiles) -> str:
    """Why the kernel cannot take the call, or else nothing."""
    if FP8.read(None) == "torch":
        return CHOSEN_TORCH.reason
    if reason := op.kernel_obstacle(x) or w.obstacle:
        return reason
    if not x.is_cuda or chip(x.device).built_for < (9, 0) or x.dtype != torch.bfloat16:
        return "a dense layer's tiles are read only with BF16 activations, from Hopper on"
    return f"the rows are shorter than {COLUMNS}" if w.shape[2] < COLUMNS else ""


def linear(x: torch.Tensor, w: FP4Tiles, bias: torch.Tensor | None) -> torch.Tensor:
    """`w` is a stack of one. Where there is an obstacle, it is copied into rows."""
    _, n, k = w.shape
    if not x.numel() or obstacle(x, w):
        return op.linear(x, w[0], bias)
    check_operands(x, (n, k), w.device, bias, None)
    record("fp4")
    return launch(x, w, bias, plan(n, k, chip(x.device)))


def plan(n: int, k: int, chip: Chip) -> Strips:
    """Pairs of blocks pay where rows are few and long."""
    return Strips(STRIPS_WARPS, k >= 2048 and 2 * ceil_div(n, chip.sms) <= STRIPS_ROWS)


def launch(x: torch.Tensor, w: FP4Tiles, bias: torch.Tensor | None, plan: Strips) -> torch.Tensor:
    x, (_, n, k), device = aligned(x), w.shape, x.device
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    y, queue = x.new_empty((*x.shape[:-1], n)), (device.index, current_stream(device))
    call = RepackedCuda(x.data_ptr(), described(w, bias), y.data_ptr(), x.numel() // k, plan, *queue)
    native(device).fp4_repacked_cuda(call)
    return y
