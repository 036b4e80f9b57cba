"""Runs `ops.moe` on a mixture's two quantised stacks, in a way that a compiler can follow."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from kernelgate.ops.experts.block import ACTIVATIONS
from kernelgate.ops.experts.op import moe
from kernelgate.ops.nn.quantized_tensor import OPS, QuantizedTensor

_library = torch.library.Library("kernelgate", "FRAGMENT")
_library.define(
    "quantized_moe(Tensor x, Tensor up, Tensor down, Tensor ids, Tensor weights, Tensor? up_bias, "
    "Tensor? down_bias, str activation, float? limit, bool interleaved) -> Tensor"
)


def has_own_forward(module: nn.Module) -> bool:
    """Such a mixture, as Llama 4's, multiplies by each expert's matrix, and does not describe its stacks."""
    return "is_transposed" not in vars(module)


def is_transposed(module: nn.Module) -> bool:
    """Whether its stacks are [E, K, N]. Only then is gate_up_proj [E, H, 2I] beside a down_proj [E, I, H]."""
    if not has_own_forward(module):
        return bool(module.is_transposed)
    up, down = (module._parameters.get(name) for name in ("gate_up_proj", "down_proj"))
    if up is None or down is None or down.dim() != 3:
        return False
    experts, inner, hidden = down.shape
    return up.shape == (experts, hidden, 2 * inner)


def matching_gate(
    gate: Callable[[torch.Tensor], torch.Tensor], limits: Iterable[float], interleaved: bool
) -> tuple[str, float | None] | None:
    """The activation and the limit with which `moe` computes what `gate` does, found by trying them."""
    grid = torch.tensor([-1e6, -40, -9, -2.5, -0.7, 0, 0.3, 1.1, 2.7, 6.5, 12, 90, 1e6], device="cpu")
    gates, ups = (side.flatten()[None] for side in torch.meshgrid(grid, grid, indexing="ij"))
    try:
        with torch.no_grad():
            wanted = gate(torch.stack([gates, ups], dim=-1 if interleaved else -2).flatten(-2))
    except RuntimeError:  # it has weights of its own, or a fixed width
        return None
    for bound in (None, *limits):
        for name, activation in ACTIVATIONS.items():
            clamped = (gates, ups) if bound is None else (gates.clamp(max=bound), ups.clamp(-bound, bound))
            if wanted.shape == gates.shape and torch.allclose(activation(*clamped), wanted, 1e-5, 1e-6):
                return name, bound
    return None


class Stacks(NamedTuple):
    up: QuantizedTensor
    down: QuantizedTensor
    up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    interleaved: bool


def run(
    x: torch.Tensor, stacks: Stacks, ids: torch.Tensor, weights: torch.Tensor, gate: tuple[str, float | None]
) -> torch.Tensor:
    """Only for a call that autograd does not record."""
    call = torch.ops.kernelgate.quantized_moe.default if torch.compiler.is_compiling() else _moe
    biases = stacks.up_bias, stacks.down_bias
    return call(x, stacks.up, stacks.down, ids, weights, *biases, *gate, stacks.interleaved)


def _moe(
    x: torch.Tensor,
    up: QuantizedTensor,
    down: QuantizedTensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activation: str,
    limit: float | None,
    interleaved: bool,
) -> torch.Tensor:
    return moe(
        x,
        up.stored.prepared,
        down.stored.prepared,
        ids,
        weights,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation,
        limit=limit,
        interleaved=interleaved,
        backend=up.stored.backend,
    )


OPS[torch.ops.kernelgate.quantized_moe.default] = _moe
