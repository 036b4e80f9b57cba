"""What vLLM's linear layers need beyond any server's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernelgate.ops.integrations.serving import linear
from kernelgate.ops.integrations.serving.layers import method_of
from kernelgate.ops.integrations.serving.linear_tensors import LinearTensors
from kernelgate.ops.integrations.vllm import fp4_linear, pure_calls


def _apply(
    method: Any, layer: Any, x: Any, bias: torch.Tensor | None = None, *more: Any, **options: Any
) -> Any:
    if not (torch.compiler.is_compiling() and linear.is_plain_call(layer, x, more, options)):
        return linear.apply(method, layer, x, bias, *more, **options)
    tensors = layer.kernelgate_tensors
    if tensors.kernel_writes_locks:
        theirs = torch.ops.kernelgate.servers_linear(x, layer.weight, tensors.rows(layer), bias)
    else:
        theirs = method.servers_apply(layer, x, bias)
    return torch.ops.kernelgate.ours_or_theirs(x, *tensors.operands(layer, bias), theirs)


@dataclass(frozen=True)
class VllmLinearLayers(linear.LinearLayers):
    apply: Callable[..., Any] = _apply

    def tensors(self, layer: Any) -> LinearTensors:
        method = method_of(layer)
        if type(method).__name__ in fp4_linear.METHODS:
            return fp4_linear.in_tiles(method)
        return super().tensors(layer)

    def serve(self, layer: Any) -> None:
        super().serve(layer)
        if layer.kernelgate_tensors.kernel_writes_locks:
            pure_calls.admit(layer, method_of(layer).kernel.locks)
        # Or the norm or activation before it would round x to FP8 for vLLM's kernel, whatever the batch.
        if getattr(layer, "_input_quant_key", None) is not None:
            layer.requires_unquantized_input = True
