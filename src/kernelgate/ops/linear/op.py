"""The linear op for quantised weights, and its admission."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from kernelgate.ops.formats.fp4 import FP4Weight
from kernelgate.ops.formats.fp8 import FP8Weight
from kernelgate.ops.formats.prepare import Matrix
from kernelgate.ops.linear import cpu, cuda, fp4_cuda, tables
from kernelgate.ops.native import modules
from kernelgate.ops.native.operands import check_operands, deliver
from kernelgate.ops.routing import CHOSEN_TORCH, FP8, Decision, is_traced, record, records_gradients

_PRESCALED = Decision("prescaled", "every scale is a power of two that stays finite when multiplied by 256")
_FP4 = Decision("fp4", "the kernel takes these 4-bit weights and activations")
_CHOSEN_PLAIN = Decision("plain", "the plain backend was chosen")
_DEQUANTIZED = Decision(
    "dequantized", "at this batch it is faster to write the weights out and use torch's GEMM"
)
_ON_A_GPU = {FP8Weight: cuda, FP4Weight: fp4_cuda}


def linear(
    x: torch.Tensor,
    w: Matrix,
    bias: torch.Tensor | None = None,
    *,
    backend: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x·Wᵀ + bias for a prepared weight of any format, summed in FP32 and returned in x's dtype."""
    if isinstance(w, FP8Weight):
        return fp8_linear(x, w, bias, backend=backend, out=out)
    if not isinstance(w, FP4Weight):
        raise TypeError(
            f"The weight is a {type(w).__name__}. Pass what prepare_fp8 or prepare_fp4 returns for one matrix."
        )
    check_operands(x, w.shape, w.device, bias, out)
    if not is_traced(x):
        return _run(x, w, bias, backend, out)
    if records_gradients(x, bias):
        return deliver(through_torch(x, w, bias), out)
    return deliver(_fp4_op(x, w.tensors(), bias, backend), out)


def fp8_linear(
    x: torch.Tensor,
    w: FP8Weight,
    bias: torch.Tensor | None = None,
    *,
    backend: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x·Wᵀ + bias, summed in FP32 and returned in x's dtype."""
    if not isinstance(w, FP8Weight):
        raise TypeError(f"The weight is a {type(w).__name__}. Pass what prepare_fp8(weight, scale) returns.")
    check_operands(x, w.shape, w.device, bias, out)
    if not is_traced(x):
        return _run(x, w, bias, backend, out)
    if records_gradients(x, bias):
        return deliver(through_torch(x, w, bias), out)
    y = _op(x, w.packed, w.scales, w.prescaled, bias, w.shape[0], w.fits_fp16, backend, w.settled)
    return deliver(y, out)


def decide(x: torch.Tensor, w: Matrix, bias: torch.Tensor | None, backend: str | None) -> Decision:
    backend = FP8.read(backend)
    if backend == "torch":
        return CHOSEN_TORCH
    if obstacle := kernel_obstacle(x) or w.obstacle:
        return FP8.refuse(backend, obstacle)

    if isinstance(w, FP4Weight):
        decision = _FP4
    elif backend == "plain":
        decision = _CHOSEN_PLAIN
    elif w.prescaled is None:
        decision = FP8.refuse(backend, _why_not_prescaled(w), fallback="plain")
    else:
        decision = _PRESCALED
    if x.numel() == 0:
        return Decision("torch", "x has no rows")
    if records_gradients(x, bias):
        return Decision("torch", "autograd is recording")
    return _DEQUANTIZED if _runner(x, w).dequantizes(x, w) else decision


def explain(x: torch.Tensor, w: Matrix, bias: torch.Tensor | None, backend: str | None) -> Decision:
    """The decision, and on a GPU the table that its launches are planned by."""
    route, reason = decide(x, w, bias, backend)
    if _runner(x, w) is cuda and route != "torch":
        reason += f"; {tables.source(cuda.chip(x.device))}"
    return Decision(route, reason)


def _runner(x: torch.Tensor, w: Matrix) -> Any:
    """The module that serves the call, with its `dequantizes` and `linear`."""
    return _ON_A_GPU[type(w)] if x.is_cuda else cpu


def _why_not_prescaled(w: FP8Weight) -> str:
    if w.in_place:
        return "the weight is served in place, so its scales may change"
    if w.per_row:
        return "each row has a scale of its own"
    return "a scale is not a power of two, or overflows when multiplied by 256"


def kernel_obstacle(x: torch.Tensor) -> str:
    """Why no kernel can take these activations, or else nothing."""
    support = modules.support(x.device)
    if support.plugin is None:
        return support.fp8_obstacle
    if x.dtype == torch.float16 or _takes(support.plugin, x):
        return ""
    return f"kernelgate-{support.plugin.name} has no kernel for {x.dtype} activations"


def _takes(plugin: modules.Plugin, x: torch.Tensor) -> bool:
    if x.is_cuda:
        return x.dtype == torch.bfloat16 and plugin.has_bfloat16
    return x.dtype in (torch.bfloat16, torch.float32)


def _run(
    x: torch.Tensor, w: Matrix, bias: torch.Tensor | None, backend: str | None, out: torch.Tensor | None
) -> torch.Tensor:
    route = decide(x, w, bias, backend).route
    record(route)
    if route == "torch":
        return deliver(through_torch(x, w, bias), out)
    return deliver(_runner(x, w).linear(x, w, bias, route, out), out)


def through_torch(x: torch.Tensor, w: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    if not x.is_floating_point() or x.itemsize == 1:
        raise ValueError(f"x is {x.dtype}. Pass floating-point activations of 16 bits or more.")
    narrow = x.is_cuda and w.expands_to(x.dtype)
    dtype = x.dtype if narrow else torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        inputs, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        multiply = _Recorded.apply if records_gradients(x, bias) and not is_traced(x) else _expanded
        pieces: Sequence[Matrix] = w.pieces()
        if len(pieces) == 1:
            return multiply(inputs, w, bias).to(x.dtype)
        biases = [None] * len(pieces) if bias is None else bias.split(pieces[0].shape[0])
        parts = [
            multiply(inputs, rows, its_bias).to(x.dtype)
            for rows, its_bias in zip(pieces, biases, strict=True)
        ]
    return torch.cat(parts, dim=-1)


def _expanded(x: torch.Tensor, w: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(x, w.dequantize(x.dtype), bias)


class _Recorded(torch.autograd.Function):
    """Expands the weight again for the backward pass. Autograd would keep every layer's dense copy until then."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, w: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
        y = _expanded(x, w, bias)
        return y.clone() if y._is_view() else y  # autograd forbids writing to a view that a Function returns

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.w = inputs[1]

    @staticmethod
    def jvp(ctx: Any, of_x: torch.Tensor, _: None, of_bias: torch.Tensor | None) -> torch.Tensor:
        return _Recorded.forward(of_x, ctx.w, of_bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None, torch.Tensor | None]:
        of_x, _, of_bias = ctx.needs_input_grad
        return (
            gradient @ ctx.w.dequantize(gradient.dtype) if of_x else None,
            None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if of_bias else None,
        )


@torch.library.custom_op("kernelgate::fp8_linear", mutates_args=())
def _op(
    x: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor,
    prescaled: torch.Tensor | None,
    bias: torch.Tensor | None,
    n: int,
    fits_fp16: bool,
    backend: str | None,
    settled: bool = False,
) -> torch.Tensor:
    """Routing happens in here, out of the compiler's sight, so a changing batch does not recompile."""
    w = FP8Weight(packed, scales, prescaled, (n, x.shape[-1]), fits_fp16, settled)
    return _run(x, w, bias, backend, None).contiguous()


@_op.register_fake
def _(
    x: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor,
    prescaled: torch.Tensor | None,
    bias: torch.Tensor | None,
    n: int,
    fits_fp16: bool,
    backend: str | None,
    settled: bool = False,
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], n))


@torch.library.custom_op("kernelgate::fp4_linear", mutates_args=())
def _fp4_op(
    x: torch.Tensor, weight: list[torch.Tensor], bias: torch.Tensor | None, backend: str | None
) -> torch.Tensor:
    return _run(x, FP4Weight(*weight), bias, backend, None).contiguous()


@_fp4_op.register_fake
def _(x: torch.Tensor, weight: list[torch.Tensor], *_: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight[0].shape[0]))
