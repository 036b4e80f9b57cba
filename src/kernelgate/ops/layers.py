"""The classes that `accelerate` gives to linear layers. A layer changes class in place, so it keeps its hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kernelgate.ops.bf16 import bf16_linear
from kernelgate.ops.checkpoint import kernel_scales, other_format
from kernelgate.ops.fp8 import fp8_linear
from kernelgate.ops.operands import aligned
from kernelgate.ops.weights import (
    BLOCK,
    E4M3,
    VECTOR_COLUMNS,
    FP8Weight,
    checked_codes,
    checked_scales,
    fits_fp16,
    prepare_fp8,
    prescaled_scales,
    quantize_fp8,
)

_PIECE = 1 << 18  # weights that are quantised at once, which takes several FP32 copies of them


class BF16Linear(nn.Linear):
    backend: str | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return bf16_linear(input, self.weight, self.bias, backend=self.backend)


class FP8Linear(nn.Linear):
    """Holds a checkpoint's own tensors: an E4M3 `weight` parameter, which it serves in place, and a buffer of scales.

    So torch and transformers count, move, offload and save it as they do any layer.
    """

    backend: str | None = None
    scale_name: str

    @property
    def stored_scale(self) -> torch.Tensor:
        scale = self._buffers[self.scale_name]
        assert scale is not None
        return scale

    @property
    def fp8(self) -> FP8Weight:
        weight: torch.Tensor = self.weight
        if not torch.compiler.is_compiling():
            if self._derived_from != self._versions():
                self._derive()
            weight = aligned(weight)
        if self._packed is not None:
            return self._packed
        shape = (self.out_features, self.in_features)
        return FP8Weight(weight.view(torch.uint8), self._scales, self._prescaled, shape, self._fits_fp16)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return fp8_linear(input, self.fp8, self.bias, backend=self.backend)

    def hold(self, codes: torch.Tensor, scale: torch.Tensor) -> None:
        """Takes checked tensors as they are. `codes` is a meta tensor while the layer is offloaded."""
        for name in ("weight", self.scale_name):  # or an offloading store would copy into the old tensor
            self._parameters.pop(name, None)
        self._parameters["weight"] = nn.Parameter(aligned(codes.detach()), requires_grad=False)
        self._buffers[self.scale_name] = scale.detach()
        self._derive()

    def _versions(self) -> tuple[int, ...]:
        """Changes when a tensor that `_derive` read is replaced or written to."""
        read = (self.stored_scale, self.weight) if self.in_features % VECTOR_COLUMNS else (self.stored_scale,)
        return tuple(n for t in read for n in (t.data_ptr(), 0 if t.is_inference() else t._version))

    def _derive(self) -> None:
        """Works out what the kernels need beside the codes."""
        self._derived_from: tuple[int, ...] = ()
        self._packed: FP8Weight | None = None
        if self.stored_scale.is_meta:
            return
        scales = checked_scales(_usable_scales(self.weight, self.stored_scale))
        self._fits_fp16 = fits_fp16(scales)
        self._scales = scales.to(self.stored_scale.device)
        self._prescaled = prescaled_scales(self._scales)
        if self.in_features % VECTOR_COLUMNS:  # such rows cannot be served in place
            if self.weight.is_meta:
                return
            self._packed = prepare_fp8(self.weight, scales)
        self._derived_from = self._versions()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        weight, scale = self.weight, self.stored_scale

        def keeping_dtypes(tensor: torch.Tensor) -> torch.Tensor:
            if (tensor is weight or tensor is scale) and (
                probe := fn(tensor.new_empty(0))
            ).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(keeping_dtypes, recurse)
        if not scale.is_meta:  # `to_empty` leaves nothing to derive from
            self._derive()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state.pop("fp8", None)  # as version 0.1.0 pickled it
        super().__setstate__(state)
        if packed is not None:
            self.hold(packed.codes(), packed.scales)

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
        """Takes an E4M3 weight with its scales, or a dense one, which it quantises."""
        weight_key, scale_key = prefix + "weight", prefix + self.scale_name
        weight, scale = state_dict.pop(weight_key, None), state_dict.pop(scale_key, None)
        if weight is None:
            missing_keys.append(weight_key)
        else:
            try:
                self._load(weight, scale, assign=local_metadata.get("assign_to_params_buffers", False))
            except ValueError as error:
                error_msgs.append(f"{weight_key}: {error}")
        missing: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys += [key for key in missing if key not in (weight_key, scale_key)]

    def _load(self, weight: torch.Tensor, scale: torch.Tensor | None, assign: bool) -> None:
        if weight.shape != self.weight.shape:
            raise ValueError(
                f"its shape is {tuple(weight.shape)}, and the layer's is {tuple(self.weight.shape)}."
            )
        if (scale is None) == (weight.dtype == E4M3):
            raise ValueError(
                f"pass a dense weight alone, or an E4M3 one with row or block scales in {self.scale_name}."
            )
        if scale is None:
            weight, scale = quantize_in_pieces(weight)
        check_pair(weight, scale)
        if assign:
            self.hold(weight, scale)
        else:
            self.hold(weight.to(self.weight.device, copy=True), scale.to(self.stored_scale.device, copy=True))


def _usable_scales(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if (scales := kernel_scales(weight, scale)) is None:
        raise ValueError(f"The weight {other_format(weight, scale)}")
    return scales


def check_pair(weight: torch.Tensor, scale: torch.Tensor) -> None:
    checked_codes(weight)
    checked_scales(_usable_scales(weight, scale))


def quantize_in_pieces(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What `quantize_fp8` gives, with little temporary memory."""
    rows = BLOCK * max(1, _PIECE // BLOCK // max(1, weight.shape[-1]))
    codes, scales = torch.empty(weight.shape, dtype=E4M3, device=weight.device), []
    for dense, destination in zip(weight.split(rows), codes.split(rows), strict=True):
        piece, scale = quantize_fp8(dense)
        destination.copy_(piece)
        scales.append(scale)
    return codes, torch.cat(scales)
