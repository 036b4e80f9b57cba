"""4-bit experts as a server has repacked them for Humming or Marlin. Both keep the codes in the same tiles."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from kernelgate.ops.formats.arguments import moved
from kernelgate.ops.formats.fp4 import MXFP4, NVFP4, VECTOR_BYTES, Format, FP4Weight

TILE_ROWS, TILE_COLUMNS = 64, 16
TILE_BYTES = TILE_ROWS * TILE_COLUMNS // 2


@dataclass(frozen=True)
class Tiling:
    """How a kernel wants the scales. Marlin's NVFP4 is as it is for BF16 activations."""

    name: str
    kind: Format
    swaps_scales: bool = False  # the middle two of each four
    scale_offset: int = 0  # added to each scale's byte that is not zero
    global_factor: float = 1.0  # times the global scale that is held, it gives the true one


TILINGS = {
    tiling.name: tiling
    for tiling in (
        Tiling("humming-mxfp4", MXFP4),
        Tiling("humming-nvfp4", NVFP4),
        Tiling("marlin-mxfp4", MXFP4, swaps_scales=True),
        Tiling("marlin-nvfp4", NVFP4, swaps_scales=True, scale_offset=120, global_factor=2.0**-119),
    )
}


@dataclass(frozen=True, eq=False)
class FP4Tiles:
    """One projection [E, N, K]. Its tensors are views that leave out any padding, and are read at each call.

    A tile's byte 64·(n % 8) + 16·(k % 8 // 2) + 4·(n // 16) + 2·(k % 2) + n % 16 // 8 holds row n and column k, in
    its high bits if k ≥ 8. Of each 64 scales, row n's is at 8·(n % 8) + n // 8, before any swap.
    """

    bits: ClassVar[int] = 4

    tiling: Tiling
    packed: torch.Tensor  # bytes [E, K/16, N/64, 512]
    scales: torch.Tensor  # bytes [E, K/group, N]
    global_scales: torch.Tensor | None = None  # FP32 [E]

    @property
    def kind(self) -> Format:
        return self.tiling.kind

    @property
    def format(self) -> str:
        return self.tiling.name

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, across, down, _ = self.packed.shape
        return experts, down * TILE_ROWS, across * TILE_COLUMNS

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @property
    def obstacle(self) -> str:
        """Why a kernel cannot read it, or else nothing."""
        starts = [size for t in (self.packed, self.scales) for size in (t.data_ptr(), *t.stride()[:2])]
        is_dense = self.packed[0, 0].is_contiguous() and self.scales[0, 0].is_contiguous()
        if not is_dense or any(start % VECTOR_BYTES for start in starts):
            return f"the experts' tiles are not contiguous and {VECTOR_BYTES}-byte aligned"
        if self.shape[2] % TILE_ROWS:
            return f"the experts' tiled rows are not a multiple of {TILE_ROWS} long"
        return ""

    def tensors(self) -> list[torch.Tensor]:
        """The arguments that make it again, after the tiling."""
        return [t for t in (self.packed, self.scales, self.global_scales) if t is not None]

    def to(self, device: torch.device | str, *, copy: bool = False) -> "FP4Tiles":
        return FP4Tiles(self.tiling, *(moved(tensor, device, copy) for tensor in self.tensors()))

    def clone(self) -> "FP4Tiles":
        return self.to(self.device, copy=True)

    def select(self, experts: slice | torch.Tensor) -> FP4Weight:
        """A copy of these experts, in rows."""
        _, n, k = self.shape
        even, odd = torch.unflatten(self.packed[experts], -1, (8, 4, 4, 2, 2)).unbind(-2)
        pairs = torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), dim=-1)
        packed = pairs.permute(0, 2, 5, 6, 3, 1, 7, 4).reshape(-1, n, k // 2)
        offset = self.tiling.scale_offset
        scales = _transposed(_swapped(self.scales[experts], self.tiling), 8, 8).clamp(min=offset) - offset
        if self.global_scales is None:
            return FP4Weight(packed, scales.mT.contiguous())
        global_scales = self.global_scales[experts, None] * self.tiling.global_factor
        return FP4Weight(packed, scales.mT.contiguous(), global_scales.repeat(1, n))

    def __getitem__(self, expert: int) -> FP4Weight:
        return self.select(slice(expert, expert + 1))[0]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.select(slice(None)).dequantize(dtype)


def borrowed(
    tiling: Tiling,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scales: torch.Tensor | None,
    sizes: tuple[int, int],
) -> FP4Tiles:
    """From a server's int32 [E, K/16, 2N] and its scales [E, K/group, N]. Both may be padded beyond these N and K."""
    (n, k), group = sizes, tiling.kind.group
    if n % TILE_ROWS or k % group:
        raise ValueError(f"a weight of {n}×{k} does not fill its tiles of {TILE_ROWS}×{group}")
    if codes.dtype != torch.int32 or codes.dim() != 3 or scales.itemsize != 1:
        raise ValueError(f"{codes.dtype} codes with {scales.dtype} scales are not {tiling.name}'s tiles")
    experts, rows, columns = len(codes), codes.shape[2] // 2, codes.shape[1] * TILE_COLUMNS
    if scales.shape != (experts, columns // group, rows) or rows < n or columns < k or rows % TILE_ROWS:
        raise ValueError(
            f"codes {tuple(codes.shape)} and scales {tuple(scales.shape)} are not {tiling.name}'s tiles of {n}×{k}"
        )
    given = (
        None if global_scales is None else (global_scales.dtype, global_scales.shape, global_scales.stride())
    )
    if given != ((torch.float32, (experts,), (1,)) if tiling.kind.has_global_scale else None):
        raise ValueError("the global scales are not one FP32 number for each NVFP4 expert")
    tiles = torch.unflatten(codes.view(torch.uint8), -1, (-1, TILE_BYTES))
    own = tiles[:, : k // TILE_COLUMNS, : n // TILE_ROWS], scales.view(torch.uint8)[:, : k // group, :n]
    return FP4Tiles(tiling, *own, global_scales)


def tiled(w: FP4Weight, tiling: Tiling) -> FP4Tiles:
    """A stack, repacked for tests and benchmarks. Each expert gets its first row's global scale."""
    experts, n, k = w.shape
    left, right = w.packed.view(experts, n // TILE_ROWS, 4, 2, 8, k // TILE_COLUMNS, 2, 4).unbind(-2)
    pairs = torch.stack((left & 15 | right << 4, left >> 4 | right & 0xF0), dim=-1)
    packed = pairs.permute(0, 5, 1, 4, 6, 2, 7, 3).flatten(3).contiguous()
    scales = _swapped(_transposed(w.scales.mT, 8, 8), tiling)
    if tiling.scale_offset:  # it leaves no room for subnormal scales
        scales = torch.where(scales < 8, 0, scales + tiling.scale_offset)
    global_scales = None if w.global_scales is None else w.global_scales[:, 0] / tiling.global_factor
    return FP4Tiles(tiling, packed, scales.contiguous(), global_scales)


def plain_bias(bias: torch.Tensor, n: int) -> torch.Tensor:
    """A copy in the order of the rows. Both kernels keep row n at 8·(n % 8 // 2) + 2·(n // 8) + n % 2 of each 32."""
    return torch.unflatten(bias[:, :n], -1, (-1, 4, 4, 2)).transpose(-2, -3).flatten(1)


def _transposed(t: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Each run of rows × columns along the last axis."""
    return torch.unflatten(t, -1, (-1, rows, columns)).mT.flatten(-3)


def _swapped(scales: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    return _transposed(scales, 2, 2) if tiling.swaps_scales else scales
