"""Dense 4-bit layers, as vLLM has repacked them for Humming or for Marlin."""

from typing import Any, ClassVar

import torch

from kernelgate.ops.formats.fp4 import MXFP4, NVFP4, Format
from kernelgate.ops.formats.fp4_tiles import plain_bias
from kernelgate.ops.integrations.serving.layers import method_of
from kernelgate.ops.integrations.serving.linear_tensors import LinearTensors, width
from kernelgate.ops.integrations.serving.probes import Probe
from kernelgate.ops.integrations.serving.server import DoesNotFit
from kernelgate.ops.integrations.serving.weight_formats import FORMATS

# Each only passes a call on to its `kernel`. They are matched by exact name, as are the kernels.
METHODS = (
    "CompressedTensorsW4A4Fp4",
    "CompressedTensorsW4A4Mxfp4",
    "ModelOptLinearMethod",
    "Nvfp4WeightOnlyOnlineLinearMethod",
    "Mxfp4OnlineLinearMethod",
)


class _TiledTensors(LinearTensors):
    kernel: ClassVar[str]
    global_scale: ClassVar[str]  # its name. Under the other kernel's name, a layer may keep the checkpoint's

    def __init__(self, kind: Format) -> None:
        self.format = f"{self.kernel}-{kind.name}"
        self.names = ("weight", "weight_scale", *[self.global_scale] * kind.has_global_scale)

    def check(self, layer: Any, activations: torch.dtype) -> None:
        if activations != torch.bfloat16:
            raise DoesNotFit(f"their 4-bit scales are encoded for {activations}")

    def held(self, layer: Any) -> list[torch.Tensor]:
        return [getattr(layer, name) for name in self.names]

    def rows(self, layer: Any) -> int:
        rows: int = layer.output_size_per_partition
        return rows

    def made_up(self, layer: Any, probe: Probe) -> dict[str, torch.Tensor]:
        """The padding stays zero, as the kernel may count on. A result is about as large as a made-up bias."""
        values = [torch.zeros_like(tensor.data) for tensor in self.held(layer)]
        w = FORMATS[self.format].borrowed(values, (self.rows(layer), width(layer)))
        probe.fill_tiles(w, size=width(layer) ** -0.5)
        return dict(zip(self.names, values, strict=True))

    def bias(self, layer: Any, given: torch.Tensor | None) -> torch.Tensor | None:
        return None if given is None else plain_bias(given[None], self.rows(layer))[0]


class HummingTensors(_TiledTensors):
    kernel, global_scale = "humming", "weight_scale_2"
    kernel_writes_locks = True

    def check(self, layer: Any, activations: torch.dtype) -> None:
        super().check(layer, activations)
        if (bits := method_of(layer).kernel.layer_config.a_dtype.num_bits) < 16:
            raise DoesNotFit(
                f"their 4-bit weights are set up for {bits}-bit activations in Humming,"
                " which --quantization-config.linear.activation=null avoids"
            )
        if (layer.weight_schema.hadamard_block_size or 0) > 1:
            raise DoesNotFit("their activations go through a Hadamard transform")

    def bias(self, layer: Any, given: torch.Tensor | None) -> torch.Tensor | None:
        """Humming takes any bias for a request to add the layer's own."""
        return super().bias(layer, None if given is None else layer.bias)


class MarlinTensors(_TiledTensors):
    kernel, global_scale = "marlin", "weight_global_scale"


_TENSORS = {
    "HummingNvFp4LinearKernel": HummingTensors(NVFP4),
    "HummingMxFp4LinearKernel": HummingTensors(MXFP4),
    "MarlinNvFp4LinearKernel": MarlinTensors(NVFP4),
    "MarlinMxFp4LinearKernel": MarlinTensors(MXFP4),
}


def in_tiles(method: Any) -> LinearTensors:
    """For one of `METHODS`."""
    if (name := type(method.kernel).__name__) not in _TENSORS:
        raise DoesNotFit(f"they use {type(method).__name__} with {name}")
    return _TENSORS[name]
