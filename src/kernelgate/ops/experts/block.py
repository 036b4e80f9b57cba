"""What a routed block computes with, apart from the tokens and their routing."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from kernelgate.ops.formats.prepare import Stack, is_stack

# From the gate and up to down's input. In the order of `Activation` in csrc/experts/problem.h.
ACTIVATIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "gpt_oss": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


def halves(gate_and_up: torch.Tensor, interleaved: bool) -> tuple[torch.Tensor, ...]:
    return (gate_and_up[..., ::2], gate_and_up[..., 1::2]) if interleaved else gate_and_up.chunk(2, dim=-1)


class Block(NamedTuple):
    up: Stack  # [E, 2I, H]
    down: Stack  # [E, H, I]
    up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    activation: str
    limit: float | None
    interleaved: bool = False  # the gate is the even rows of `up`, and not the first half

    def activate(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        gate, up = halves(gate_and_up, self.interleaved)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return ACTIVATIONS[self.activation](gate, up)

    def check(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        for name, w in (("up", self.up), ("down", self.down)):
            if not is_stack(w):
                raise TypeError(
                    f"{name} is a {type(w).__name__} that is no stack of experts. "
                    "Pass what prepare_fp8 or prepare_fp4 returns for a weight of shape [E, N, K]."
                )
        for name, given in (("x", x), ("expert_ids", ids), ("expert_weights", weights)):
            if not isinstance(given, torch.Tensor):
                raise TypeError(f"{name} is a {type(given).__name__}. Pass a tensor.")
        if self.interleaved and getattr(self.up, "in_halves", False):
            raise ValueError(
                "up has a global scale for each half of its rows, but its gate is interleaved. "
                "Give prepare_fp4 one for each row: global_scale.repeat(1, I)."
            )
        experts, hidden, inner = self.down.shape
        if self.up.shape != (experts, 2 * inner, hidden):
            raise ValueError(
                f"up has shape {self.up.shape} and down {self.down.shape}. "
                "Pass up as [E, 2I, H], with the gate first, and down as [E, H, I]."
            )
        if x.dim() == 0 or x.shape[-1] != hidden or not x.is_floating_point() or x.itemsize == 1:
            raise ValueError(
                f"x is {x.dtype} of shape {tuple(x.shape)}. Pass floats of 16 bits or more, as [M, {hidden}]."
            )
        if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, expert_ids {tuple(ids.shape)} and expert_weights "
                f"{tuple(weights.shape)}. Pass them as [M, H], [M, top_k] and [M, top_k]."
            )
        if ids.dtype not in (torch.int32, torch.int64) or not weights.is_floating_point():
            raise ValueError(
                f"expert_ids is {ids.dtype} and expert_weights {weights.dtype}. "
                "Pass the ids as int32 or int64, and then the weights as floats."
            )
        for name, bias, rows in (("up_bias", self.up_bias, 2 * inner), ("down_bias", self.down_bias, hidden)):
            if bias is not None and bias.shape != (experts, rows):
                raise ValueError(f"{name} has shape {tuple(bias.shape)}. Pass shape {(experts, rows)}.")
        others = {"expert_ids": ids, "expert_weights": weights, **self._asdict()}
        for name, other in others.items():
            if (device := getattr(other, "device", x.device)) != x.device:
                raise ValueError(f"x is on {x.device} and {name} on {device}. Move one with .to().")
        if self.activation not in ACTIVATIONS:
            raise ValueError(
                f"{self.activation!r} is not an activation. Choose from: {', '.join(ACTIVATIONS)}."
            )
        if self.limit is not None and not 0 < self.limit <= math.inf:
            raise ValueError(f"The limit is {self.limit}. Pass a positive number, or None for no clamp.")
