"""How a server's linear layer holds its weight. All is looked up at each call, since a reload may replace it."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from kernelgate.ops.formats.fp8 import E4M3
from kernelgate.ops.integrations.serving.layers import name_in_use
from kernelgate.ops.integrations.serving.probes import Probe
from kernelgate.ops.integrations.serving.server import DoesNotFit

_WIDTHS = ("embedding_dim", "input_size_per_partition", "input_size")  # of a head, a split layer, any other


class LinearTensors(ABC):
    """It keeps nothing of a layer, so it reads a layer's copies too. torch.compile traces `operands`."""

    format: str  # a key of `weight_formats.FORMATS`
    # Whether the server's op tells torch.compile that it writes to its kernel's `locks`.
    kernel_writes_locks = False

    @abstractmethod
    def check(self, layer: Any, activations: torch.dtype) -> None:
        """Raises `DoesNotFit` if the layer's settings rule our kernel out."""

    @abstractmethod
    def held(self, layer: Any) -> list[torch.Tensor]:
        """The weight's tensors, as its format takes them. The codes come first."""

    @abstractmethod
    def rows(self, layer: Any) -> int:
        """N, without any padding that the server's kernel hides from its caller."""

    @abstractmethod
    def made_up(self, layer: Any, probe: Probe) -> dict[str, torch.Tensor]:
        """Other values for the layer's tensors, by their names."""

    def bias(self, layer: Any, given: torch.Tensor | None) -> torch.Tensor | None:
        """What the server's kernel adds when it is given this one, in the order of the rows."""
        return given

    def operands(
        self, layer: Any, bias: torch.Tensor | None
    ) -> tuple[str, list[torch.Tensor], int, torch.Tensor | None]:
        """The arguments of `shared_weights.linear`, after x."""
        return self.format, self.held(layer), self.rows(layer), self.bias(layer, bias)


def width(layer: Any) -> int:
    """K, as the layer's callers see it."""
    return int(next(getattr(layer, name) for name in _WIDTHS if hasattr(layer, name)))


class _Rows(LinearTensors):
    """As the checkpoint has them."""

    def check(self, layer: Any, activations: torch.dtype) -> None:
        if getattr(layer, "input_scale", None) is not None:
            raise DoesNotFit("their activations have static scales")
        if self.held(layer)[0].shape[1] != width(layer):
            raise DoesNotFit("their weights have been padded or reshaped")

    def rows(self, layer: Any) -> int:
        return self.held(layer)[0].shape[0]

    def made_up(self, layer: Any, probe: Probe) -> dict[str, torch.Tensor]:
        return {"weight": probe.weight(layer.weight)}


class _BF16Rows(_Rows):
    format = "bf16"

    def held(self, layer: Any) -> list[torch.Tensor]:
        return [layer.weight]


class _FP8Rows(_Rows):
    format = "fp8"

    def held(self, layer: Any) -> list[torch.Tensor]:
        weight, scales = layer.weight, getattr(layer, _name_of_scales(layer))
        if weight.stride(1) != 1:  # a weight with a scale for each channel is kept as a view of shape [K, N]
            return [weight.t(), scales.flatten()]
        return [weight, scales]

    def made_up(self, layer: Any, probe: Probe) -> dict[str, torch.Tensor]:
        name = _name_of_scales(layer)
        return super().made_up(layer, probe) | {name: probe.scales(getattr(layer, name))}


def _name_of_scales(layer: Any) -> str:
    return name_in_use(layer, "weight_scale_inv", "weight_scale")


def in_rows(layer: Any) -> LinearTensors:
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dim() != 2 or not weight.is_floating_point():
        raise DoesNotFit("their weights are not matrices of floats")
    return _FP8Rows() if weight.dtype == E4M3 else _BF16Rows()
