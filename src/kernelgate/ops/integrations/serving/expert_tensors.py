"""How a server's layer holds its experts. A projection is named as the servers do: w13 is gate and up, and w2 down."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch

from kernelgate.ops.formats.fp8 import BLOCK, E4M3
from kernelgate.ops.formats.fp8_experts import FP8Experts, arranged_scales
from kernelgate.ops.formats.prepare import Stack
from kernelgate.ops.integrations.serving.layers import name_in_use
from kernelgate.ops.integrations.serving.probes import Probe, powers_around
from kernelgate.ops.integrations.serving.server import DoesNotFit


class ExpertTensors(ABC):
    label: str  # for the log

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @abstractmethod
    def check(self, activations: torch.dtype) -> None:
        """Raises `DoesNotFit` unless `stack` can read them."""

    @abstractmethod
    def stack(self, projection: str) -> Stack:
        """In the server's own memory."""

    @abstractmethod
    def made_up_weights(self, projection: str, probe: Probe, size: float) -> dict[str, torch.Tensor]:
        """Other codes and scales, by their names, whose values are about that large."""

    def bias(self, projection: str) -> torch.Tensor | None:
        bias = getattr(self.layer, self._name_of_bias(projection), None)
        return None if bias is None else bias.data

    def made_up(self, projection: str, probe: Probe, gain: float) -> dict[str, torch.Tensor]:
        """Other tensors for a projection, with which it magnifies its input by about `gain`."""
        values = self.made_up_weights(projection, probe, gain / math.sqrt(self.stack(projection).shape[2]))
        name = self._name_of_bias(projection)
        if (bias := getattr(self.layer, name, None)) is not None:
            values[name] = probe.activations(*bias.shape, dtype=bias.dtype) * gain
        return values

    def _name_of_bias(self, projection: str) -> str:
        return name_in_use(self.layer, f"{projection}_bias", f"{projection}_weight_bias")


class FP8Tensors(ExpertTensors):
    """In rows, as the checkpoint has them."""

    label = "FP8"

    def check(self, activations: torch.dtype) -> None:
        if getattr(self.layer, "w13_input_scale", None) is not None:
            raise DoesNotFit("their activations have static scales")
        if self.layer.w13_weight.dtype != E4M3 or self.layer.w2_weight.dtype != E4M3:
            raise DoesNotFit("their experts are not FP8")
        try:
            up, down = self.stack("w13"), self.stack("w2")
        except ValueError:
            raise DoesNotFit(
                f"their experts' scales are not for {BLOCK}×{BLOCK} blocks, rows or tensors"
            ) from None
        if down.shape[2] % BLOCK and self._scales("w13")[0].numel() not in (1, up.shape[1]):
            raise DoesNotFit("their experts' gate ends within a block of scales")

    def stack(self, projection: str) -> FP8Experts:
        codes = getattr(self.layer, f"{projection}_weight").data
        return FP8Experts(codes.view(torch.uint8), arranged_scales(self._scales(projection), *codes.shape))

    def made_up_weights(self, projection: str, probe: Probe, size: float) -> dict[str, torch.Tensor]:
        return {
            f"{projection}_weight": probe.weight(getattr(self.layer, f"{projection}_weight")),
            self._name_of_scales(projection): probe.scales(self._scales(projection), powers_around(size)),
        }

    def _name_of_scales(self, projection: str) -> str:
        return name_in_use(self.layer, f"{projection}_weight_scale_inv", f"{projection}_weight_scale")

    def _scales(self, projection: str) -> torch.Tensor:
        scales: torch.Tensor = getattr(self.layer, self._name_of_scales(projection)).data
        return scales
