"""FP8 weights: checked once, at load time, and then packed or served in place."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar

import torch
import torch.nn.functional as F

from kernelgate.ops.formats.arguments import moved

BLOCK = 128  # one scale covers BLOCK × BLOCK weights
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
EXPONENT_BIAS = 256.0

# The packed layout, which csrc/fp8/problem.h describes.
GROUP_ROWS, CHUNK_COLUMNS, PADDED_ROWS = 8, 64, 32
VECTOR_COLUMNS = 16  # the kernels load this many codes at once

# Between these scales, every code's value is within FP16's range and precision.
FP16_SCALES = (2.0**-15, 2.0**7)


class Layout(StrEnum):
    PACKED = "packed"
    IN_PLACE = "in place"
    SETTLED = "settled"


@dataclass(frozen=True, eq=False)
class FP8Weight:
    """Made by `prepare_fp8`. Unless it is in place, never write to its tensors: a kernel reads them before the
    last one has ended."""

    format: ClassVar[str] = "fp8"

    packed: torch.Tensor  # the codes as bytes: [N/8, K/64, 8, 64], or [N, K] in place
    scales: torch.Tensor  # [N/128, K/128], or [N] with one for each row
    prescaled: torch.Tensor | None  # scales × 256, where that is admitted
    shape: tuple[int, int]
    fits_fp16: bool
    settled: bool = False  # in place, but no kernel that may still be running writes to it

    @property
    def in_place(self) -> bool:
        return self.packed.dim() == 2

    @property
    def obstacle(self) -> str:
        """Why a kernel cannot read it, or else nothing. Only an expert that was picked from a stack can have one."""
        if self.in_place and not rows_are_vectors(self.packed):
            return f"the weight's rows are not contiguous, aligned and a multiple of {VECTOR_COLUMNS} long"
        return ""

    @property
    def layout(self) -> Layout:
        return Layout.SETTLED if self.settled else Layout.IN_PLACE if self.in_place else Layout.PACKED

    @property
    def per_row(self) -> bool:
        return self.scales.dim() == 1

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes * (1 if self.prescaled is None else 2)

    def to(self, device: torch.device | str, *, copy: bool = False) -> "FP8Weight":
        there = replace(
            self,
            packed=moved(self.packed, device, copy),
            scales=moved(self.scales, device, copy),
            prescaled=None if self.prescaled is None else moved(self.prescaled, device, copy),
        )
        return _finished(there)

    def clone(self) -> "FP8Weight":
        return self.to(self.device, copy=True)

    def codes(self) -> torch.Tensor:
        """The E4M3 [N, K] tensor that this was prepared from. In place, it is that very memory."""
        if self.in_place:
            return self.packed.view(E4M3)
        n, k = self.shape
        return self.packed.transpose(1, 2).flatten(2).flatten(0, 1)[:n, :k].contiguous().view(E4M3)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return dequantized(self.codes(), self.scales, dtype)

    def pieces(self) -> list["FP8Weight"]:
        """The parts that torch expands at a time."""
        return [self]

    def expands_to(self, dtype: torch.dtype) -> bool:
        """Whether torch may multiply by its values in that dtype."""
        return dtype != torch.float16 or self.fits_fp16

    def rows(self, first: int, count: int) -> "FP8Weight":
        """A view of up to `count` rows. Both numbers must be multiples of 128."""
        n, k = self.shape

        def part(tensor: torch.Tensor, rows_each: int) -> torch.Tensor:
            return tensor[first // rows_each : (first + count) // rows_each]

        return FP8Weight(
            part(self.packed, 1 if self.in_place else GROUP_ROWS),
            part(self.scales, 1 if self.per_row else BLOCK),
            None if self.prescaled is None else part(self.prescaled, BLOCK),
            (min(count, n - first), k),
            self.fits_fp16,
        )


def dequantized(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values of codes [..., N, K], with scales [..., N/128, K/128] or [..., N]."""
    values = code_values(codes, torch.promote_types(dtype, torch.float32))
    if scales.dim() < codes.dim():
        return values.mul_(scales[..., None]).to(dtype)
    n, k = codes.shape[-2:]
    scales, whole = scales.repeat_interleave(BLOCK, -2)[..., :n, :, None], k // BLOCK
    values[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scales[..., :whole, :])
    values[..., whole * BLOCK :].mul_(scales[..., -1, :])
    return values.to(dtype)


def code_values(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Decodes as the kernels do. On the CPU that is several times faster than torch's own E4M3 cast."""
    bits = codes.view(torch.int8).to(torch.int16, memory_format=torch.contiguous_format)
    return bits.mul_(128).bitwise_and_(-0x4080).view(torch.float16).to(dtype).mul_(EXPONENT_BIAS)


def _finished(weight: FP8Weight) -> FP8Weight:
    if weight.packed.is_cuda:
        torch.cuda.current_stream(weight.device).synchronize()
    return weight


def scale_shape(n: int, k: int) -> tuple[int, int]:
    return -(-n // BLOCK), -(-k // BLOCK)


def prepare_fp8(weight: torch.Tensor, scale: torch.Tensor, *, copy: bool = True) -> FP8Weight:
    """Takes E4M3 weights [N, K], and scales that multiply them: one for each 128×128 block, row or tensor.

    With `copy=False` both are served in place, and may be rewritten between calls.
    """
    codes = checked_codes(weight)
    n, k = codes.shape
    arranged = arranged_scales(scale.detach(), n, k)
    scales = checked_scales(arranged)
    if not copy:
        return served_in_place(codes, arranged)
    scales = scales.to(codes.device)
    padded = F.pad(codes, (0, -k % CHUNK_COLUMNS, 0, -n % PADDED_ROWS))
    tiles = padded.unflatten(1, (-1, CHUNK_COLUMNS)).unflatten(0, (-1, GROUP_ROWS)).transpose(1, 2)
    packed = tiles.clone(memory_format=torch.contiguous_format)
    return _finished(FP8Weight(packed, scales, prescaled_scales(scales), (n, k), fits_fp16(scales)))


def prescaled_scales(scales: torch.Tensor) -> torch.Tensor | None:
    folded = scales * EXPONENT_BIAS
    exact = ((torch.frexp(scales).mantissa == 0.5) | (scales == 0)) & folded.isfinite()
    return folded if scales.dim() == 2 and exact.all() else None


def fits_fp16(scales: torch.Tensor) -> bool:
    return bool((((scales >= FP16_SCALES[0]) & (scales <= FP16_SCALES[1])) | (scales == 0)).all())


def rows_are_vectors(codes: torch.Tensor) -> bool:
    """Whether every row is contiguous and aligned, and a whole number of the kernels' loads long."""
    (*strides, step), k = codes.stride(), codes.shape[-1]
    return step == 1 and strides[-1] >= k and math.gcd(*strides, k, codes.data_ptr()) % VECTOR_COLUMNS == 0


def served_in_place(codes: torch.Tensor, scales: torch.Tensor) -> FP8Weight:
    """Nothing may be derived from the values, since they can change."""
    n, k = codes.shape
    if not rows_are_vectors(codes):
        raise ValueError(
            f"A weight of shape {(n, k)} and strides {codes.stride()} cannot be served in place: each row must be "
            f"contiguous, {VECTOR_COLUMNS}-byte aligned and a multiple of {VECTOR_COLUMNS} long. Pass copy=True."
        )
    if n == 1 and scales.dim() == 2 and scales.stride(1) == 0:  # the tensor's one scale is its one row's
        scales = scales[:, 0]
    if scales.dtype != torch.float32 or scales.device != codes.device or not scales.is_contiguous():
        raise ValueError(
            f"Scales that are served in place must be contiguous FP32 on {codes.device}, one for each block or "
            "row. Convert them, and keep the result to write to, or pass copy=True."
        )
    return FP8Weight(codes, scales, None, (n, k), fits_fp16=False)


def checked_codes(weight: torch.Tensor, dimensions: int = 2) -> torch.Tensor:
    if weight.dtype != E4M3:
        raise ValueError(
            f"The weight is {weight.dtype}, not {E4M3}. Quantise a dense weight with quantize_fp8, "
            f"or view raw E4M3 bytes with .view({E4M3})."
        )
    if weight.dim() != dimensions or weight.numel() == 0:
        raise ValueError(
            f"The weight has shape {tuple(weight.shape)}. Pass [N, K] or [E, N, K], with sizes of at least 1."
        )
    codes = weight.detach().view(torch.uint8)
    if codes.amax() == 0xFF or codes.view(torch.int8).amax() == 0x7F:
        found = ((codes & 0x7F) == 0x7F).nonzero()
        raise ValueError(
            f"The weight holds NaN codes: {len(found)}, the first at {found[0].tolist()}. "
            f"Clamp to ±{E4M3_MAX:g} before casting to E4M3, or fetch the checkpoint again."
        )
    return codes


def arranged_scales(scale: torch.Tensor, n: int, k: int) -> torch.Tensor:
    """A view of the scales as [N/128, K/128] or [N]. Axes of size 1 make no difference."""
    if not scale.is_floating_point():
        raise ValueError(
            f"The scales are {scale.dtype}. Pass floats, or view UE8M0 bytes with .view(torch.float8_e8m0fnu)."
        )
    if scale.numel() == 1:
        return scale.reshape(1, 1).expand(scale_shape(n, k))
    # Axes are matched in order, so [1, 2] is never taken for [2, 1].
    if padded_with_ones(scale.shape, scale_shape(n, k)):
        return scale.view(scale_shape(n, k))
    if padded_with_ones(scale.shape, (n, 1)):
        return scale.view(n)
    raise ValueError(
        f"The scales have shape {tuple(scale.shape)}. A {n}×{k} weight needs {scale_shape(n, k)}, "
        f"with one for each {BLOCK}×{BLOCK} block, or {(n, 1)}, with one for each row."
    )


def padded_with_ones(given: torch.Size, shape: tuple[int, ...]) -> bool:
    """Whether `given` is `shape` with more axes of size 1. A vector counts as one column."""
    rest = iter(given if len(given) > 1 else (*given, 1))
    return given.numel() == shape[0] * shape[1] and all(size in rest for size in shape)


def checked_scales(scale: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU, in FP32."""
    given = scale.cpu().double()
    scales = given.float().contiguous()
    if (bad := ~scales.isfinite() | (given < 0) | ((scales == 0) & (given != 0))).any():
        place = bad.nonzero()[0].tolist()
        raise ValueError(
            f"The scale at {place} is {given[tuple(place)].item()}. Scales must be finite, "
            "not negative, and within FP32's range: quantise the weight again."
        )
    return scales


def quantize_fp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes for a dense [N, K] weight, and for each block the least UE8M0 scale (a power of two) that fits."""
    blocks, scales = blocks_and_scales(weight)
    n, k = weight.shape
    codes = (blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[:n, :k]
    return codes.to(E4M3).contiguous(), scales


def blocks_and_scales(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A dense weight as FP32 [N/128, 128, K/128, 128], and the scales that `quantize_fp8` gives it."""
    if weight.dim() != 2 or weight.numel() == 0 or not weight.is_floating_point() or weight.itemsize == 1:
        raise ValueError(
            f"The weight is {weight.dtype} of shape {tuple(weight.shape)}. Pass a dense [N, K] matrix. "
            "For experts, quantise each and stack the results."
        )
    n, k = weight.shape
    blocks = F.pad(weight.detach().float(), (0, -k % BLOCK, 0, -n % BLOCK))
    blocks = blocks.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    return blocks, least_scales(blocks.abs().amax(dim=(1, 3)))


def least_scales(largest: torch.Tensor) -> torch.Tensor:
    """For each FP32 magnitude, the least power of two that brings it within E4M3's range."""
    if not largest.isfinite().all():
        raise ValueError("The weight holds NaN or infinite values, which E4M3 cannot. Check the checkpoint.")
    # 448 is 0.875 × 2^9. Comparing mantissas is exact, where a logarithm would round.
    mantissa, exponent = torch.frexp(largest)
    exponent = torch.where(largest == 0, 0, exponent - 9 + (mantissa > 0.875)).clamp(min=-126)
    return ((exponent + 127) << 23).to(torch.int32).view(torch.float32)
