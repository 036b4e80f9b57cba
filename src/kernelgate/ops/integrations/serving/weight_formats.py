"""The forms in which a server may keep a linear layer's weight, and our kernel for each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelgate.ops.bf16 import op as bf16
from kernelgate.ops.formats import fp4_tiles
from kernelgate.ops.formats.fp4_tiles import FP4Tiles, Tiling
from kernelgate.ops.formats.fp8 import FP8Weight, arranged_scales, served_in_place
from kernelgate.ops.integrations.serving.tally import MOST_TOKENS
from kernelgate.ops.linear import fp4_tiled
from kernelgate.ops.linear import op as fp8
from kernelgate.ops.routing import Decision


class WeightFormat(ABC):
    label: str  # for the log
    most_tokens = MOST_TOKENS  # a larger batch is left to the server

    @abstractmethod
    def borrowed(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, int]) -> Any:
        """What our op takes, on the same memory, or a `ValueError`. No value is read: the server may load others."""

    @abstractmethod
    def obstacle(self, x: torch.Tensor, w: Any) -> str:
        """Why our kernel would not take this call."""

    @abstractmethod
    def linear(self, x: torch.Tensor, w: Any, bias: torch.Tensor | None, settled: bool) -> torch.Tensor:
        """`settled` promises that no kernel which may still be running writes to the weight or its scales."""


class _BF16Rows(WeightFormat):
    label = "BF16"

    def borrowed(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, int]) -> torch.Tensor:
        return tensors[0]

    def obstacle(self, x: torch.Tensor, w: torch.Tensor) -> str:
        return _why_torch(bf16.decide(x, w, None, None))

    def linear(
        self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, settled: bool
    ) -> torch.Tensor:
        return bf16.bf16_linear(x, w, bias)


class _FP8Rows(WeightFormat):
    label = "FP8"

    def borrowed(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, int]) -> FP8Weight:
        codes, scales = tensors
        try:
            return served_in_place(codes.view(torch.uint8), arranged_scales(scales, *sizes))
        except ValueError:
            raise ValueError("their scales or rows are kept in another form") from None

    def obstacle(self, x: torch.Tensor, w: FP8Weight) -> str:
        return _why_torch(fp8.decide(x, w, None, None))

    def linear(self, x: torch.Tensor, w: FP8Weight, bias: torch.Tensor | None, settled: bool) -> torch.Tensor:
        return fp8.fp8_linear(x, replace(w, settled=True) if settled else w, bias)


class _FP4Tiles(WeightFormat):
    """The codes, their scales and any global scale, as for one expert."""

    most_tokens = fp4_tiled.MOST_TOKENS

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.label = tiling, tiling.kind.name.upper()

    def borrowed(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, int]) -> FP4Tiles:
        codes, scales, *more = tensors
        return fp4_tiles.borrowed(
            self.tiling, codes[None], scales[None], more[0].view(-1) if more else None, sizes
        )

    def obstacle(self, x: torch.Tensor, w: FP4Tiles) -> str:
        return fp4_tiled.obstacle(x, w)

    def linear(self, x: torch.Tensor, w: FP4Tiles, bias: torch.Tensor | None, settled: bool) -> torch.Tensor:
        return fp4_tiled.linear(x, w, bias)


def _why_torch(decision: Decision) -> str:
    return decision.reason if decision.route == "torch" else ""


FORMATS: dict[str, WeightFormat] = {
    "bf16": _BF16Rows(),
    "fp8": _FP8Rows(),
    **{name: _FP4Tiles(tiling) for name, tiling in fp4_tiles.TILINGS.items()},
}
