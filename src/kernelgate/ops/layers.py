"""The classes that `accelerate` gives to linear layers. A layer changes class in place, so it keeps its hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kernelgate.ops.bf16 import bf16_linear
from kernelgate.ops.checkpoint import block_scales
from kernelgate.ops.fp8 import fp8_linear
from kernelgate.ops.weights import E4M3, FP8Weight, prepare_fp8, quantize_fp8


class BF16Linear(nn.Linear):
    backend: str | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return bf16_linear(input, self.weight, self.bias, backend=self.backend)


class FP8Linear(nn.Linear):
    """Its state dict holds E4M3 `weight` and its scales. It loads that, or a dense weight, which it quantises."""

    backend: str | None = None
    fp8: FP8Weight
    scale_name: str

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A copy in E4M3, so that code which computes with it, or merges into it, fails loudly."""
        return self.fp8.codes()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return fp8_linear(input, self.fp8, self.bias, backend=self.backend)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.fp8 = self.fp8.to(fn(self.fp8.packed.new_empty(0)).device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.fp8.codes()
        destination[prefix + self.scale_name] = self.fp8.scales.clone()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        weight = state_dict.pop(prefix + "weight", None)
        scale = state_dict.pop(prefix + self.scale_name, None)
        if weight is None:
            missing_keys.append(prefix + "weight")
        else:
            try:
                self.fp8 = self._prepared(weight.to(self.fp8.device), scale)
            except ValueError as error:
                error_msgs.append(f"{prefix}weight: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _prepared(self, weight: torch.Tensor, scale: torch.Tensor | None) -> FP8Weight:
        if weight.shape != self.fp8.shape:
            raise ValueError(f"its shape is {tuple(weight.shape)}, and the layer's is {self.fp8.shape}.")
        if scale is None and weight.dtype != E4M3:
            return prepare_fp8(*quantize_fp8(weight))
        if scale is None or (scales := block_scales(weight, scale)) is None:
            raise ValueError(
                f"pass a dense weight alone, or an E4M3 one with block scales in {self.scale_name}."
            )
        return prepare_fp8(weight, scales)
