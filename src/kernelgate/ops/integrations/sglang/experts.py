"""SGLang's routed experts. Its dispatcher has already turned the ids into this GPU's, with −1 for the others."""

from typing import Any

import torch

from kernelgate.ops.integrations.serving.experts import Activation, ExpertLayers
from kernelgate.ops.integrations.serving.layers import method_of

# By exact name, as a subclass is another thing. Other kernels reorder the weights, or talk to other GPUs.
_METHODS = ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoE")
_KERNEL = "fused_experts_none_to_triton"
_GPT_OSS_ALPHA = 1.702


class SglangExperts(ExpertLayers):
    arguments = ("layer", "dispatch_output")

    def apply(self, method: Any, layer: Any, dispatch_output: Any, *more: Any, **options: Any) -> Any:
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

        if not more and not options and _is_plain(dispatch_output):
            x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
            if self.takes(layer, x, routing.topk_ids):
                return StandardCombineInput(self.ours(layer, x, routing.topk_weights, routing.topk_ids))
        return method.servers_apply(layer, dispatch_output, *more, **options)

    def obstacle(self, layer: Any) -> str:
        from sglang.srt.runtime_context import get_exec

        if (name := type(method_of(layer)).__name__) not in _METHODS:
            return f"their experts use {name}"
        if (backend := get_exec().moe.moe_runner_backend) != "auto":
            return f"--moe-runner-backend is {backend}"
        runner = method_of(layer).runner
        if getattr(runner.fused_func, "__name__", None) != _KERNEL or layer._dwdp_bound:
            return "their experts' tokens or weights travel between GPUs, or their kernel is not Triton's"
        if runner.config.apply_router_weight_on_input:
            return "their experts' inputs are weighted"
        if runner.config.no_combine or runner.config.no_combine_rows:
            return "their experts' results are not summed"
        return ""

    def activation(self, layer: Any) -> Activation | None:
        config = _config(layer)
        match config.activation, config.gemm1_alpha, config.gemm1_clamp_limit:
            case "silu", None, None:  # with no alpha, SGLang applies `gemm1_clamp_limit` after the activation
                return Activation("silu", config.swiglu_limit)
            case "silu", alpha, limit if alpha == _GPT_OSS_ALPHA:
                return Activation("gpt_oss", limit, config.gate_up_interleaved)
            case "gelu" | "gelu_tanh" as name, None, None:
                return Activation(name)
        return None

    def settings(self, layer: Any) -> tuple[object, ...]:
        config = {
            name: value for name, value in vars(_config(layer)).items() if name not in ("layer", "layer_id")
        }
        return type(method_of(layer)), repr(config)

    def held_here(self, layer: Any) -> torch.Tensor:
        """A probe numbers this GPU's experts first."""
        ids = torch.arange(_config(layer).num_experts, device=layer.w13_weight.device)
        return ids < len(layer.w13_weight)

    def probed_ids(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        return ids.masked_fill(ids >= len(layer.w13_weight), -1)

    def ours(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        factor = _config(layer).routed_scaling_factor
        return self.run(layer, x, weights if factor in (None, 1) else weights.float() * factor, ids)

    def theirs(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> object:
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        dispatched = StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids, None))
        return layer.quant_method.apply(layer, dispatched).hidden_states


def _is_plain(dispatched: Any) -> bool:
    """Whether the tokens come unquantised, and with their experts chosen."""
    return (
        type(dispatched).__name__ == "StandardDispatchOutput"
        and type(dispatched.topk_output).__name__ == "StandardTopKOutput"
        and dispatched.hidden_states_scale is None
    )


def _config(layer: Any) -> Any:
    return method_of(layer).runner.config
