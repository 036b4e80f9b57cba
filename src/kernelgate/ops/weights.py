"""FP8 weights: checked, packed and given their scales once, at load time."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

BLOCK = 128  # one scale covers BLOCK × BLOCK weights
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
EXPONENT_BIAS = 256.0

# The packed layout, which csrc/fp8/problem.h describes.
GROUP_ROWS, CHUNK_COLUMNS, PADDED_ROWS = 8, 64, 32

# Between these scales, every code's value is within FP16's range and precision.
FP16_SCALES = (2.0**-15, 2.0**7)


@dataclass(frozen=True, eq=False)
class FP8Weight:
    """Made by `prepare_fp8`. Never write to its tensors: a kernel reads them before the last one has ended."""

    packed: torch.Tensor
    scales: torch.Tensor
    prescaled: torch.Tensor | None  # scales × 256, where that is admitted
    shape: tuple[int, int]
    fits_fp16: bool

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes * (1 if self.prescaled is None else 2)

    def to(self, device: torch.device | str, *, copy: bool = False) -> "FP8Weight":
        moved = replace(
            self,
            packed=self.packed.to(device, copy=copy),
            scales=self.scales.to(device, copy=copy),
            prescaled=None if self.prescaled is None else self.prescaled.to(device, copy=copy),
        )
        return _finished(moved)

    def clone(self) -> "FP8Weight":
        return self.to(self.device, copy=True)

    def codes(self) -> torch.Tensor:
        """The E4M3 [N, K] tensor that this was prepared from."""
        n, k = self.shape
        return self.packed.transpose(1, 2).flatten(2).flatten(0, 1)[:n, :k].contiguous().view(E4M3)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        n, k = self.shape
        groups, chunks = self.packed.shape[:2]
        wide = torch.promote_types(dtype, torch.float32)
        scales = self.scales.to(wide).repeat_interleave(BLOCK // GROUP_ROWS, 0)[:groups]
        scales = scales.repeat_interleave(BLOCK // CHUNK_COLUMNS, 1)[:, :chunks]
        values = _values(self.packed.transpose(1, 2), wide).mul_(scales[:, None, :, None])
        return values.flatten(2).flatten(0, 1)[:n, :k].to(dtype).contiguous()


def _values(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Decodes as the kernels do. On the CPU that is several times faster than torch's own E4M3 cast."""
    bits = codes.view(torch.int8).to(torch.int16, memory_format=torch.contiguous_format)
    return bits.mul_(128).bitwise_and_(-0x4080).view(torch.float16).to(dtype).mul_(EXPONENT_BIAS)


def _finished(weight: FP8Weight) -> FP8Weight:
    if weight.packed.is_cuda:
        torch.cuda.current_stream(weight.device).synchronize()
    return weight


def scale_shape(n: int, k: int) -> tuple[int, int]:
    return -(-n // BLOCK), -(-k // BLOCK)


def prepare_fp8(weight: torch.Tensor, scale: torch.Tensor) -> FP8Weight:
    """Packs E4M3 weights [N, K] whose block scales, [ceil(N/128), ceil(K/128)], multiply them."""
    codes = _checked_codes(weight)
    n, k = codes.shape
    scales = _checked_scales(scale, n, k).to(codes.device)
    padded = F.pad(codes, (0, -k % CHUNK_COLUMNS, 0, -n % PADDED_ROWS))
    tiles = padded.unflatten(1, (-1, CHUNK_COLUMNS)).unflatten(0, (-1, GROUP_ROWS)).transpose(1, 2)

    folded = scales * EXPONENT_BIAS
    exact = ((torch.frexp(scales).mantissa == 0.5) | (scales == 0)) & folded.isfinite()
    fits_fp16 = ((scales >= FP16_SCALES[0]) & (scales <= FP16_SCALES[1])) | (scales == 0)
    packed = tiles.clone(memory_format=torch.contiguous_format)
    return _finished(
        FP8Weight(packed, scales, folded if exact.all() else None, (n, k), bool(fits_fp16.all()))
    )


def _checked_codes(weight: torch.Tensor) -> torch.Tensor:
    if weight.dtype != E4M3:
        raise ValueError(
            f"The weight is {weight.dtype}, not {E4M3}. Quantise a dense weight with quantize_fp8, "
            f"or view raw E4M3 bytes with .view({E4M3})."
        )
    if weight.dim() != 2 or weight.numel() == 0:
        raise ValueError(f"The weight has shape {tuple(weight.shape)}. Pass [N, K], with N and K at least 1.")
    codes = weight.detach().view(torch.uint8)
    if (codes & 0x7F).amax() == 0x7F:
        found = ((codes & 0x7F) == 0x7F).nonzero()
        raise ValueError(
            f"The weight holds NaN codes: {len(found)}, the first at {found[0].tolist()}. "
            f"Clamp to ±{E4M3_MAX:g} before casting to E4M3, or fetch the checkpoint again."
        )
    return codes


def _checked_scales(scale: torch.Tensor, n: int, k: int) -> torch.Tensor:
    if not scale.is_floating_point():
        raise ValueError(
            f"The scales are {scale.dtype}. Pass floats, or view UE8M0 bytes with .view(torch.float8_e8m0fnu)."
        )
    if scale.shape != scale_shape(n, k):
        raise ValueError(
            f"The scales have shape {tuple(scale.shape)}. A {n}×{k} weight needs {scale_shape(n, k)}: "
            f"one for each {BLOCK}×{BLOCK} block."
        )
    given = scale.detach().cpu().double()
    scales = given.float().contiguous()
    if (bad := ~scales.isfinite() | (given < 0) | ((scales == 0) & (given != 0))).any():
        row, column = bad.nonzero()[0].tolist()
        raise ValueError(
            f"The scale at [{row}, {column}] is {given[row, column].item()}. Scales must be finite, "
            "not negative, and within FP32's range: quantise the weight again."
        )
    return scales


def quantize_fp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes for a dense [N, K] weight, and for each block the least UE8M0 scale (a power of two) that fits."""
    if weight.dim() != 2 or weight.numel() == 0 or not weight.is_floating_point() or weight.itemsize == 1:
        raise ValueError(
            f"The weight is {weight.dtype} of shape {tuple(weight.shape)}. Pass a dense [N, K] matrix."
        )
    n, k = weight.shape
    blocks = F.pad(weight.detach().float(), (0, -k % BLOCK, 0, -n % BLOCK))
    blocks = blocks.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    largest = blocks.abs().amax(dim=(1, 3))
    if not largest.isfinite().all():
        raise ValueError("The weight holds NaN or infinite values, which E4M3 cannot. Check the checkpoint.")
    # 448 is 0.875 × 2^9. Comparing mantissas is exact, where a logarithm would round.
    mantissa, exponent = torch.frexp(largest)
    exponent = torch.where(largest == 0, 0, exponent - 9 + (mantissa > 0.875)).clamp(min=-126)
    scales = ((exponent + 127) << 23).to(torch.int32).view(torch.float32)
    codes = (blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[:n, :k]
    return codes.to(E4M3).contiguous(), scales
