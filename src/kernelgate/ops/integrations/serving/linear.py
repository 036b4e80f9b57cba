"""A server's linear layers. vLLM and SGLang both run one as `layer.quant_method.apply(layer, x, bias)`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kernelgate.ops.integrations.serving import layers, probes, shared_weights
from kernelgate.ops.integrations.serving.linear_tensors import LinearTensors, in_rows, width
from kernelgate.ops.integrations.serving.server import DoesNotFit
from kernelgate.ops.integrations.serving.weight_formats import FORMATS

# Only these are tried, since another method may do more than multiply, such as wait for other GPUs. They are
# matched by exact name, as a subclass is another method.
_METHODS = (
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "Fp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
)


def apply(
    method: Any, layer: Any, x: Any, bias: torch.Tensor | None = None, *more: Any, **options: Any
) -> Any:
    """Servers capture a CUDA graph for each size of batch, but one trace of torch.compile serves them all."""
    if is_plain_call(layer, x, more, options) and not torch.compiler.is_compiling():
        tensors = layer.kernelgate_tensors
        if 0 < x.numel() <= FORMATS[tensors.format].most_tokens * x.shape[-1]:
            return shared_weights.linear(x, *tensors.operands(layer, bias))
    return method.servers_apply(layer, x, bias, *more, **options)


def is_plain_call(layer: Any, x: Any, more: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return not more and not options and layers.is_served(layer, x)


@dataclass(frozen=True)
class LinearLayers:
    base: type[nn.Module]
    activations: torch.dtype
    apply: Callable[..., Any] = apply

    def tensors(self, layer: Any) -> LinearTensors:
        if (name := type(layers.method_of(layer)).__name__) not in _METHODS:
            raise DoesNotFit(f"they use {name}")
        return in_rows(layer)

    def check(self, layer: Any) -> None:
        tensors, method = self.tensors(layer), layer.quant_method
        if list(inspect.signature(method.apply).parameters)[:3] != ["layer", "x", "bias"]:
            raise DoesNotFit(f"{type(method).__name__}.apply takes other arguments")
        tensors.check(layer, self.activations)
        self._check_layout(layer, tensors)
        self._check_results(layer, tensors)

    def _check_layout(self, layer: Any, tensors: LinearTensors) -> None:
        form, held = FORMATS[tensors.format], [tensor.data for tensor in tensors.held(layer)]
        try:
            w = form.borrowed(held, (tensors.rows(layer), width(layer)))
        except ValueError as error:
            raise DoesNotFit(str(error)) from None
        if obstacle := form.obstacle(
            torch.zeros(1, width(layer), dtype=self.activations, device=w.device), w
        ):
            raise DoesNotFit(obstacle)

    @torch.no_grad()
    def _check_results(self, layer: Any, tensors: LinearTensors) -> None:
        probe, batches = probes.Probe(layer.weight.device), probes.batches(self.most_tokens(layer))
        values = tensors.made_up(layer, probe)
        if layer.bias is not None:  # a kernel may read the layer's own, whichever it is given
            values["bias"] = probe.activations(*layer.bias.shape, dtype=self.activations)
        twin: Any = probes.with_values(layer, values)
        x = probe.activations(sum(batches), width(layer), dtype=self.activations)
        # Whatever the server's kernel keeps from its first call must come from the real weights.
        layer.quant_method.apply(layer, x, twin.bias)
        operands = tensors.operands(twin, twin.bias)
        ours = torch.cat([shared_weights.linear(part, *operands) for part in x.split(batches)])
        if not probes.agree(ours, theirs := layer.quant_method.apply(twin, x, twin.bias)):
            weight = f"{tensors.rows(layer)}×{width(layer)} in {tensors.format}"
            weight += "" if layer.bias is None else " with a bias"
            details = f"{weight}, {probes.difference(ours, theirs, batches)}"
            raise DoesNotFit("its kernel gives other results than ours", details=details)

    def serve(self, layer: Any) -> None:
        layer.kernelgate_tensors = self.tensors(layer)
        layers.take_calls(layer, self.apply, self.activations)

    def weight(self, layer: Any) -> torch.Tensor:
        return self.tensors(layer).held(layer)[0]

    def label(self, layer: Any) -> str:
        return FORMATS[self.tensors(layer).format].label

    def most_tokens(self, layer: Any) -> int:
        return FORMATS[self.tensors(layer).format].most_tokens
