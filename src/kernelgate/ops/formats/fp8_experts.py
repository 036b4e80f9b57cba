"""One projection of all of a mixture's experts, as stacked FP8 weights."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from kernelgate.ops.formats import fp8
from kernelgate.ops.formats.arguments import Index, indexed, moved
from kernelgate.ops.formats.fp8 import BLOCK, E4M3, VECTOR_COLUMNS, FP8Weight


@dataclass(frozen=True, eq=False)
class FP8Experts:
    """Made by `prepare_fp8`. Its tensors are read at each call, so they may be rewritten between calls."""

    format: ClassVar[str] = "fp8"
    bits: ClassVar[int] = 8

    packed: torch.Tensor  # the codes as bytes: [E, N, K]
    scales: torch.Tensor  # FP32 with any strides: [E, N/128, K/128], or [E, N] with one for each row

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, n, k = self.packed.shape
        return experts, n, k

    @property
    def per_row(self) -> bool:
        return self.scales.dim() == 2

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes

    @property
    def obstacle(self) -> str:
        """Why a kernel cannot read it, or else nothing."""
        if not fp8.rows_are_vectors(self.packed):
            return (
                f"the experts' rows are not contiguous, {VECTOR_COLUMNS}-byte aligned and "
                f"a multiple of {VECTOR_COLUMNS} long"
            )
        if self.scales.dtype != torch.float32:
            return f"the experts' scales are {self.scales.dtype}, not FP32"
        return ""

    def tensors(self) -> list[torch.Tensor]:
        """The arguments that make it again."""
        return [self.packed, self.scales]

    def __getitem__(self, index: Index) -> Any:
        """A stack of some experts, or one's `FP8Weight`."""
        codes, scales = indexed(self.packed, index), self.scales[index]
        if codes.dim() == 3:
            return FP8Experts(codes, scales)
        return FP8Weight(codes, scales.contiguous(), None, self.shape[1:], fits_fp16=False)

    def to(self, device: torch.device | str, *, copy: bool = False) -> "FP8Experts":
        return FP8Experts(moved(self.packed, device, copy), moved(self.scales, device, copy))

    def clone(self) -> "FP8Experts":
        return self.to(self.device, copy=True)

    def codes(self) -> torch.Tensor:
        """The E4M3 [E, N, K] tensor, in that very memory."""
        return self.packed.view(E4M3)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return fp8.dequantized(self.codes(), self.scales, dtype)

    def select(self, experts: torch.Tensor) -> "FP8Experts":
        """A copy of the experts with these numbers, if any."""
        return FP8Experts(self.packed[experts], self.scales[experts])


def prepare(weight: torch.Tensor, scale: torch.Tensor, copy: bool) -> FP8Experts:
    codes = fp8.checked_codes(weight, dimensions=3)
    scales = arranged_scales(scale.detach(), *codes.shape)
    checked = fp8.checked_scales(scales)
    if copy:
        return FP8Experts(codes.clone(memory_format=torch.contiguous_format), checked.to(codes.device))
    if scales.dtype != torch.float32 or scales.device != codes.device:
        raise ValueError(
            f"Scales that are served in place must be FP32 on {codes.device}. "
            "Convert them, and keep the result to write to, or pass copy=True."
        )
    return FP8Experts(codes, scales)


def arranged_scales(scale: torch.Tensor, experts: int, n: int, k: int) -> torch.Tensor:
    """A view of the scales as [E, N/128, K/128] or [E, N]. Each expert's are read as a single weight's are."""
    if scale.numel() == 1:
        scale = scale.reshape(1).expand(experts)
    if scale.shape[0] != experts:
        raise ValueError(
            f"The scales have shape {tuple(scale.shape)}, and there are {experts} experts. "
            f"Pass them as [E, N/{BLOCK}, K/{BLOCK}], [E, N] or [E]."
        )
    try:
        first = fp8.arranged_scales(scale[0], n, k)
    except ValueError as error:
        raise ValueError(
            f"For each expert, of scales that are {tuple(scale.shape)} in all: {error}"
        ) from None
    return scale.as_strided((experts, *first.shape), (scale.stride(0), *first.stride()))
