"""Loads one GPU's share of split FP8 experts in vLLM, and fails unless the plugin finds that its results are vLLM's."""

import sys
from dataclasses import replace
from itertools import product
from unittest.mock import patch

from vllm_engine import BLOCKS, CHANNELS
from vllm_experts import layers_of
from vllm_layers import is_served

SIZES = 16, 4, 1024, 1024  # experts, top-k, hidden and intermediate
SHARES = {
    "the second of 4 tensor-parallel GPUs": {"tp_size": 4, "tp_rank": 1},
    "the second of 2 expert-parallel GPUs": {"use_ep": True, "ep_size": 2, "ep_rank": 1},
}
KINDS = {
    "block scales": (BLOCKS, {}),
    "block scales, GELU": (BLOCKS, {"activation": "gelu"}),
    "block scales, a clamp": (BLOCKS, {"swiglu_limit": 2.0}),
    "block scales, gpt-oss's gate and biases": (BLOCKS, {"activation": "swigluoai", "has_bias": True}),
    "row scales": (CHANNELS, {}),
}


def main() -> bool:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig

    results = []
    for (share, sizes), (kind, (layout, options)) in product(SHARES.items(), KINDS.items()):
        parallel = replace(FusedMoEParallelConfig.make_no_parallel(), **sizes)
        with patch.object(FusedMoEParallelConfig, "make", return_value=parallel):
            layer = layers_of(SIZES, layout, options)[0]
        kernel = type(layer.quant_method.moe_kernel.fused_experts).__name__
        results.append(
            is_served(layer) or kernel == "FlashInferExperts"
        )  # which orders its weights otherwise
        verdict = "agrees with" if is_served(layer) else "is left to"
        print(f"{share}, {kind}: {tuple(layer.w13_weight.shape)} {verdict} {kernel}", flush=True)
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
