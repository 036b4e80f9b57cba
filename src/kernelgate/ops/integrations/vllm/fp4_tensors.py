"""4-bit experts, as vLLM has repacked them for Humming or for Marlin."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch

from kernelgate.ops.formats.fp4 import Format
from kernelgate.ops.formats.fp4_tiles import TILE_COLUMNS, TILINGS, FP4Tiles, borrowed, plain_bias
from kernelgate.ops.integrations.serving.expert_tensors import ExpertTensors
from kernelgate.ops.integrations.serving.probes import Probe
from kernelgate.ops.integrations.serving.server import DoesNotFit


class _TiledTensors(ExpertTensors):
    kernel: ClassVar[str]

    def __init__(self, kind: Format, layer: Any) -> None:
        super().__init__(layer)
        self.tiling, self.label = TILINGS[f"{self.kernel}-{kind.name}"], kind.name.upper()

    @abstractmethod
    def sizes(self, projection: str) -> tuple[int, int]:
        """N and K, without the padding that the kernel hides from its caller."""

    @abstractmethod
    def rounds_activations(self) -> bool: ...

    def check(self, activations: torch.dtype) -> None:
        if self.rounds_activations():
            raise DoesNotFit(f"their 4-bit experts are set up for 8-bit activations in {self.kernel.title()}")
        if activations != torch.bfloat16:
            raise DoesNotFit(f"their 4-bit experts' scales are encoded for {activations}")
        try:
            self.stack("w13"), self.stack("w2")
        except ValueError as error:
            raise DoesNotFit(str(error)) from None

    def stack(self, projection: str) -> FP4Tiles:
        return self._borrowed(projection, self._held(projection))

    def bias(self, projection: str) -> torch.Tensor | None:
        bias = super().bias(projection)
        return None if bias is None else plain_bias(bias, self.sizes(projection)[0])

    def made_up_weights(self, projection: str, probe: Probe, size: float) -> dict[str, torch.Tensor]:
        """The padding stays zero, as the kernel may count on."""
        values = {name: torch.zeros_like(tensor) for name, tensor in self._held(projection).items()}
        probe.fill_tiles(self._borrowed(projection, values), size)
        return values

    def _held(self, projection: str) -> dict[str, torch.Tensor]:
        endings = ("", "_scale", "_scale_2") if self.tiling.kind.has_global_scale else ("", "_scale")
        names = [f"{projection}_weight{ending}" for ending in endings]
        return {name: getattr(self.layer, name).data for name in names}

    def _borrowed(self, projection: str, tensors: dict[str, torch.Tensor]) -> FP4Tiles:
        codes, scales, *global_scales = tensors.values()
        return borrowed(self.tiling, codes, scales, next(iter(global_scales), None), self.sizes(projection))


class HummingTensors(_TiledTensors):
    kernel = "humming"

    def sizes(self, projection: str) -> tuple[int, int]:
        config = self.layer.humming_configs[projection]
        return config.shape_n - config.pad_shape_n, config.shape_k - config.pad_shape_k

    def rounds_activations(self) -> bool:
        return any(config.a_dtype.num_bits < 16 for config in self.layer.humming_configs.values())


class MarlinTensors(_TiledTensors):
    kernel = "marlin"

    def sizes(self, projection: str) -> tuple[int, int]:
        _, across, words = getattr(self.layer, f"{projection}_weight").shape
        return words // 2, across * TILE_COLUMNS

    def rounds_activations(self) -> bool:
        return bool(self.layer.quant_method.moe_kernel.fused_experts.emulate_mxfp8_activations)
