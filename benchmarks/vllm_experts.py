"""One of vLLM's own layers of 4-bit experts, with dummy weights and even routing: its kernel, and ours on its tiles."""

import gc
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
from cases import require_agreement
from experts import FP4_MODELS
from gpu import GPU
from report import OURS, Table
from vllm_engine import MXFP4_EXPERTS, NVFP4_EXPERTS
from vllm_layers import LayersAlone, is_served, loaded

from kernelgate.ops.integrations.serving.tally import MOST_TOKENS
from kernelgate.timing import calls

LAYERS, CALLS = 2, 12  # each call of a sample has a routing of its own
TOKENS = (MOST_TOKENS, 16, 8, 4, 2, 1)  # the largest first, as vLLM frees a workspace that it outgrows
LAYOUTS = {"MXFP4": MXFP4_EXPERTS, "NVFP4": NVFP4_EXPERTS}
OPTIONS = {"gpt-oss-120b": {"activation": "swigluoai", "has_bias": True}}
KERNELS = {"Humming": OURS, "Marlin": "ours, on Marlin's tiles"}


class ExpertsAlone(LayersAlone):
    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        from vllm.model_executor.layers.fused_moe import FusedMoEFactory

        super().__init__()
        options = vllm_config.model_config.hf_config.block | {"quant_config": vllm_config.quant_config}
        self.blocks = torch.nn.ModuleList(
            FusedMoEFactory(**options, prefix=f"{i}.experts") for i in range(LAYERS)
        )


def load(model: str, kernel: str) -> list[Any]:
    sizes, kind = FP4_MODELS[model]
    layers = layers_of(sizes, LAYOUTS[kind], OPTIONS.get(model, {}), kernel)
    if not is_served(layers[0]):
        raise RuntimeError(f"The plugin leaves {model} to {kernel}. Its log line says why.")
    return layers


def layers_of(sizes: Any, layout: dict[str, Any], options: dict[str, Any], kernel: str = "auto") -> list[Any]:
    experts, top_k, hidden, inner, *_ = sizes
    block = {"num_experts": experts, "top_k": top_k, "hidden_size": hidden, "intermediate_size": inner}
    settings = {"num_local_experts": experts, "quantization_config": layout, "block": block | options}
    model = loaded(ExpertsAlone, settings, {"moe_backend": kernel.lower()})
    return [block.routed_experts for block in model.blocks]


def _call(method: str, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    from vllm.forward_context import ForwardContext, override_forward_context

    with override_forward_context(ForwardContext({}, {}, {})):
        return getattr(layer.quant_method, method)(layer, x, weights, ids, None, None)


def times(model: str, kernels: dict[str, str] = KERNELS) -> dict[int, dict[str, float]]:
    """By the number of tokens and the contender."""
    gc.collect()  # the last model's layers
    sizes, held, result = FP4_MODELS[model][0], {kernel: load(model, kernel) for kernel in kernels}, {}
    for tokens in TOKENS:
        routings = [torch.rand(tokens, sizes.experts, device=GPU).topk(sizes.top_k) for _ in range(CALLS)]
        contenders = {}
        for kernel, layers in held.items():
            shape = tokens, layers[0].moe_config.hidden_dim  # with any padding
            copies = [
                (layer, torch.randn(shape, dtype=torch.bfloat16, device=GPU), weights, ids.int())
                for layer, (weights, ids) in zip(cycle(layers), routings)
            ]
            ours, theirs = partial(_call, "apply"), partial(_call, "servers_apply")
            require_agreement(
                f"{kernel} for {model} at {tokens} tokens", theirs(*copies[0]), ours(*copies[0])
            )
            contenders |= {kernels[kernel]: (ours, copies), kernel: (theirs, copies)}
        result[tokens] = calls.race(contenders, GPU)
    return result


def tables(by_model: dict[str, dict[int, dict[str, float]]]) -> Iterator[Table]:
    for tokens in sorted(TOKENS):
        rows = {f"{model}, {FP4_MODELS[model][1]}": own[tokens] for model, own in by_model.items()}
        yield Table(f"4-bit experts in vLLM's layer, M={tokens}", rows)


def fp4(peers: list[str]) -> Iterator[Table]:
    return tables({model: times(model) for model in FP4_MODELS})
