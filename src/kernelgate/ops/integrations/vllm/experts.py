"""vLLM's routed experts. It runs them inside an op that its compiler does not trace, so each call sees its batch."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from kernelgate.ops.formats.fp4 import MXFP4, NVFP4
from kernelgate.ops.integrations.serving.expert_tensors import ExpertTensors, FP8Tensors
from kernelgate.ops.integrations.serving.experts import Activation, ExpertLayers
from kernelgate.ops.integrations.serving.server import DoesNotFit
from kernelgate.ops.integrations.vllm.fp4_tensors import HummingTensors, MarlinTensors

_FP8 = dict.fromkeys(("TritonExperts", "TritonOrCutlassExperts", "TritonOrDeepGemmExperts"), FP8Tensors)
_FP4 = {
    "HummingIndexedExperts": HummingTensors,
    "HummingGroupedExperts": HummingTensors,
    "MarlinExperts": MarlinTensors,
}
_MXFP4, _NVFP4 = ({name: partial(cls, kind) for name, cls in _FP4.items()} for kind in (MXFP4, NVFP4))
# By the exact names of the method and its kernel, as a subclass is another thing. Other kernels order the weights
# otherwise, or talk to other GPUs.
_TENSORS: dict[str, Mapping[str, Callable[[Any], ExpertTensors]]] = {
    "Fp8MoEMethod": _FP8,
    "CompressedTensorsW8A8Fp8MoEMethod": _FP8,
    "Mxfp4MoEMethod": _MXFP4,
    "GptOssMxfp4MoEMethod": _MXFP4,
    "PackedMxfp4MoEMethod": _MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _MXFP4,
    "ModelOptNvFp4FusedMoE": _NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _NVFP4,
}
_DISPATCHERS = ("MoEPrepareAndFinalizeNoDPEPModular",)
_FUSED_WORK = ("defer_finalize", "post_gemm2_hook", "_lora_context")
# vLLM's general SwiGLU is gate · sigmoid(alpha · gate) · (up + beta). Our names for it, by alpha and beta.
_SWIGLUS = {(1.0, 0.0): "silu", (1.702, 1.0): "gpt_oss"}


class VllmExperts(ExpertLayers):
    arguments = ("layer", "x", "topk_weights", "topk_ids")

    def apply(
        self, method: Any, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *more: Any, **options: Any
    ) -> Any:
        if self.takes(layer, x, topk_ids):
            return self.ours(layer, x, topk_weights, topk_ids)
        return method.servers_apply(layer, x, topk_weights, topk_ids, *more, **options)

    def obstacle(self, layer: Any) -> str:
        method = layer.quant_method
        if (name := type(method).__name__) not in _TENSORS:
            return f"their experts use {name}"
        kernel, kernels = method.moe_kernel, _TENSORS[name]
        for part, known in ((kernel.fused_experts, kernels), (kernel.prepare_finalize, _DISPATCHERS)):
            if (name := type(part).__name__) not in known:
                return f"their experts use {name}"
        # For some 4-bit models, that flag is the only way to a layout that we read.
        if method.moe.moe_backend != "auto" and kernels is _FP8:
            return f"--moe-backend is {method.moe.moe_backend}"
        if layer.apply_router_weight_on_input:
            return "their experts' inputs are weighted"
        if method.moe.is_lora_enabled:
            return "their experts have LoRA"
        fused_work = [getattr(kernel.fused_experts, name, None) for name in _FUSED_WORK]
        if any(fused_work) or kernel.can_overlap_shared_experts or method.moe.use_deferred_moe_finalize:
            return "their experts' kernel has other work fused into it"
        return ""

    def tensors(self, layer: Any) -> ExpertTensors:
        method = layer.quant_method
        return _TENSORS[type(method).__name__][type(method.moe_kernel.fused_experts).__name__](layer)

    def activation(self, layer: Any) -> Activation | None:
        config = layer.quant_method.moe_kernel.fused_experts.activation_config
        match layer.activation.value:
            case "silu":
                return Activation("silu", config.clamp_limit)
            case "gelu" | "gelu_tanh" as name:
                return Activation(name)
            case "swigluoai":
                return Activation("gpt_oss", limit=7.0, interleaved=True)  # vLLM fixes this one's constants
            case "swigluoai_uninterleave" if (config.alpha, config.beta) in _SWIGLUS:
                return Activation(_SWIGLUS[config.alpha, config.beta], config.clamp_limit)
        return None

    def settings(self, layer: Any) -> tuple[object, ...]:
        experts = layer.quant_method.moe_kernel.fused_experts
        expert_map = None if layer.expert_map is None else tuple(layer.expert_map.tolist())
        return (
            type(layer.quant_method),
            type(experts),
            layer.activation,
            experts.activation_config,
            expert_map,
        )

    def held_here(self, layer: Any) -> torch.Tensor:
        if layer.expert_map is None:
            return torch.ones(len(layer.w13_weight), dtype=torch.bool, device=layer.w13_weight.device)
        held: torch.Tensor = layer.expert_map >= 0
        return held

    def ours(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if (expert_map := layer.expert_map) is not None:
            mapped = ids.clamp(0, len(expert_map) - 1)  # −1 marks padding, and would index the last expert
            ids = expert_map[mapped].masked_fill_(mapped != ids, -1)
        return self.run(layer, x, weights, ids)

    def theirs(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> object:
        """vLLM's kernel holds on to a layer's scales and biases, so this one gets a kernel of its own."""
        from vllm.forward_context import ForwardContext, override_forward_context
        from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
        from vllm.model_executor.layers.fused_moe.oracle.fp8 import make_fp8_moe_kernel

        method = copy.copy(layer.quant_method)
        config = method.moe_quant_config = method.get_fused_moe_quant_config(layer)
        if hasattr(method, "fp8_backend"):
            method.moe_kernel = make_fp8_moe_kernel(
                config, method.moe, method.experts_cls, method.fp8_backend
            )
        else:
            method.moe_kernel = make_moe_kernel(config, method.moe, method.experts_cls)
        with override_forward_context(ForwardContext({}, {}, {})):  # Humming asks it for other GPUs' tokens
            return method.apply(
                layer, x, weights, ids, shared_experts=_shared_experts, shared_experts_input=x
            )


def _shared_experts(*_: object, **__: object) -> None:
    """vLLM offers them to each kernel, and runs them itself unless the kernel says that it will."""
    raise DoesNotFit("their experts' kernel runs the shared experts too")
