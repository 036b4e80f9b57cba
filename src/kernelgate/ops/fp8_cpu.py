"""Runs the FP8 linear on the CPU."""

import torch

from kernelgate.ops.fp8_native import native, operands, padded
from kernelgate.ops.operands import destination
from kernelgate.ops.weights import FP8Weight


def dequantizes(x: torch.Tensor, w: FP8Weight) -> bool:
    return False


def linear(
    x: torch.Tensor, w: FP8Weight, bias: torch.Tensor | None, route: str, out: torch.Tensor | None
) -> torch.Tensor:
    wide = padded(x.float())
    if bias is not None:
        bias = bias.float().contiguous()
    y = destination(wide, w.shape[0], out)
    problem = operands(wide, w, bias, y, route == "prescaled")
    native(x.device).fp8_cpu(problem, torch.get_num_threads(), _portable())
    return y.to(x.dtype)


def _portable() -> bool:
    """Follows torch, whose ATEN_CPU_CAPABILITY=default turns vector code off."""
    return torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX")
