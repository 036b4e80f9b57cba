"""A server's linear layers. vLLM and SGLang both run one as `layer.quant_method.apply(layer, x, bias)`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kernelgate.ops.bf16 import op as bf16
from kernelgate.ops.formats.fp8 import E4M3, FP8Weight
from kernelgate.ops.integrations.serving import layers, probes, shared_weights
from kernelgate.ops.integrations.serving.server import DoesNotFit
from kernelgate.ops.integrations.serving.tally import MOST_TOKENS
from kernelgate.ops.linear import op as fp8

# Only these are tried, since another method may do more than multiply, such as wait for other GPUs. They are
# matched by exact name, as a subclass is another method.
_METHODS = (
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "Fp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
)
_WIDTHS = ("embedding_dim", "input_size_per_partition", "input_size")  # of a head, a split layer, any other


def apply(
    method: Any, layer: Any, x: Any, bias: torch.Tensor | None = None, *more: Any, **options: Any
) -> Any:
    """Servers capture a CUDA graph for each size of batch, but one trace of torch.compile serves them all."""
    if is_plain_call(layer, x, more, options) and not torch.compiler.is_compiling() and _is_small(x):
        return shared_weights.linear(x, *weight_and_scales(layer), bias)
    return method.servers_apply(layer, x, bias, *more, **options)


def is_plain_call(layer: Any, x: Any, more: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return not more and not options and layers.is_served(layer, x)


def _is_small(x: torch.Tensor) -> bool:
    return 0 < x.numel() <= MOST_TOKENS * x.shape[-1]


def weight_and_scales(layer: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Looked up at each call, since a reload may replace them."""
    weight = layer.weight
    if weight.dtype != E4M3:
        return weight, None
    scales = getattr(layer, _name_of_scales(layer))
    if weight.stride(1) != 1:  # a weight with a scale for each channel is kept as a view of shape [K, N]
        return weight.t(), scales.flatten()
    return weight, scales


def _name_of_scales(layer: Any) -> str:
    return layers.name_in_use(layer, "weight_scale_inv", "weight_scale")


@dataclass(frozen=True)
class LinearLayers:
    base: type[nn.Module]
    activations: torch.dtype
    apply: Callable[..., Any] = apply

    def check(self, layer: Any) -> None:
        # For compressed-tensors, the layer's method only passes calls on to its scheme.
        method = layer.quant_method
        passes_on = type(method).__name__ == "CompressedTensorsLinearMethod"
        if (name := type(layer.scheme if passes_on else method).__name__) not in _METHODS:
            raise DoesNotFit(f"they use {name}")
        if list(inspect.signature(method.apply).parameters)[:3] != ["layer", "x", "bias"]:
            raise DoesNotFit(f"{type(method).__name__}.apply takes other arguments")
        if getattr(layer, "input_scale", None) is not None:
            raise DoesNotFit("their activations have static scales")
        self._check_layout(layer)
        self._check_results(layer)

    def _check_layout(self, layer: Any) -> None:
        weight = getattr(layer, "weight", None)
        if weight is None or weight.dim() != 2 or not weight.is_floating_point():
            raise DoesNotFit("their weights are not matrices of floats")
        try:
            w = shared_weights.borrowed(*weight_and_scales(layer))
        except ValueError:
            raise DoesNotFit("their scales or rows are kept in another form") from None
        if w.shape[1] != next(getattr(layer, name) for name in _WIDTHS if hasattr(layer, name)):
            raise DoesNotFit("their weights have been padded or reshaped")
        x = torch.zeros(1, w.shape[1], dtype=self.activations, device=w.device)
        decision = fp8.decide(x, w, None, None) if isinstance(w, FP8Weight) else bf16.decide(x, w, None, None)
        if decision.route == "torch":
            raise DoesNotFit(decision.reason)

    @torch.no_grad()
    def _check_results(self, layer: Any) -> None:
        weight, scales = weight_and_scales(layer)
        (n, k), probe = weight.shape, probes.Probe(weight.device)
        values = {"weight": probe.weight(layer.weight)}
        if scales is not None:
            values[_name_of_scales(layer)] = probe.scales(getattr(layer, _name_of_scales(layer)))
        twin = probes.with_values(layer, values)
        x = probe.activations(sum(probes.BATCHES), k, dtype=self.activations)
        bias = None if layer.bias is None else probe.activations(n, dtype=self.activations)
        # Whatever the server's kernel keeps from its first call must come from the real weights.
        layer.quant_method.apply(layer, x, bias)
        ours = [
            shared_weights.linear(part, *weight_and_scales(twin), bias) for part in x.split(probes.BATCHES)
        ]
        if not probes.agree(torch.cat(ours), layer.quant_method.apply(twin, x, bias)):
            raise DoesNotFit("its kernel gives other results than ours")

    def serve(self, layer: Any) -> None:
        layers.take_calls(layer, self.apply, self.activations)

    def weight(self, layer: Any) -> torch.Tensor:
        return weight_and_scales(layer)[0]

    def label(self, layer: Any) -> str:
        return "FP8" if layer.weight.dtype == E4M3 else "BF16"
