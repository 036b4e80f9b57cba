"""One arm of the vLLM suite: vllm_engine.py ARM BATCH... It loads, says so, and measures once for each line.

The line "profile" gets each kernel's share of a step at batch 1 instead.
"""

import gc
import itertools
import json
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import vllm_routing

from kernelgate.files import cache_dir

STEPS, SPARE_STEPS, PROMPT, BATCHED_TOKENS = 64, 8, 1024, 2048
PAGE = 64  # tokens that a request may hold beyond its length. With too few, vLLM sets some requests aside
READY, RESULT, PROFILE = "ENGINE READY", "ENGINE RESULT ", "profile"
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
QWEN3_30B_A3B = LLAMA_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
KV_BYTES_A_TOKEN = 32 * 8 * 128 * 2 * 2

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CHANNELS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "rows": {
            "targets": ["Linear"],
            "weights": _FP8 | {"strategy": "channel"},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(QWEN3_30B_A3B["num_hidden_layers"])]
FP8_EXPERTS = BLOCKS | {"ignored_layers": ROUTERS}  # as in published checkpoints
MXFP4_EXPERTS = FP8_EXPERTS | {"store_dtype": "mxfp4"}  # with block FP8 elsewhere
NVFP4_EXPERTS = {  # with BF16 elsewhere
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "ignore": ["lm_head", "*self_attn*", *ROUTERS],
}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "ignore": ["lm_head"]}
FP4 = {"type": "float", "num_bits": 4, "symmetric": True}
MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "uint8"},
        }
    },
}
# By default, Humming rounds a dense MXFP4 layer's activations to FP8, and has other tiles for that.
UNROUNDED = {"quantization_config": {"linear": {"activation": None}}}
MARLIN = {"moe_backend": "marlin"}
STOCK = {"KERNELGATE_FP8_BACKEND": "torch", "KERNELGATE_BF16_BACKEND": "torch"}
NO_DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "0"}
UNCOMPILED = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}  # as vLLM runs Qwen3.5, DeepSeek V4 and GLM-5 by default
# name: (the checkpoint's quantization_config, environment variables, options of the engine)
ARMS = {
    "blocks": (BLOCKS, {}, {}),
    "blocks-over-cutlass": (BLOCKS, NO_DEEP_GEMM, {}),
    "blocks-stock": (BLOCKS, STOCK, {}),
    "blocks-deepgemm": (BLOCKS, STOCK | {"VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0"}, {}),
    "blocks-cutlass": (BLOCKS, STOCK | NO_DEEP_GEMM, {}),
    "blocks-marlin": (BLOCKS, STOCK | NO_DEEP_GEMM, {"linear_backend": "marlin"}),
    "blocks-uncompiled": (BLOCKS, UNCOMPILED, {}),
    "blocks-uncompiled-stock": (BLOCKS, STOCK | UNCOMPILED, {}),
    "channels": (CHANNELS, {}, {}),
    "channels-stock": (CHANNELS, STOCK, {}),
    "experts": (FP8_EXPERTS, {}, {}),
    "experts-stock": (FP8_EXPERTS, STOCK, {}),
    "experts-mxfp4": (MXFP4_EXPERTS, {}, {}),
    "experts-mxfp4-stock": (MXFP4_EXPERTS, STOCK, {}),
    "experts-nvfp4": (NVFP4_EXPERTS, {}, {}),
    "experts-nvfp4-stock": (NVFP4_EXPERTS, STOCK, {}),
    "experts-nvfp4-marlin": (NVFP4_EXPERTS, {}, MARLIN),
    "experts-nvfp4-marlin-stock": (NVFP4_EXPERTS, STOCK, MARLIN),
    "nvfp4": (NVFP4, {}, {}),
    "nvfp4-stock": (NVFP4, STOCK, {}),
    "mxfp4": (MXFP4, {}, UNROUNDED),
    "mxfp4-stock": (MXFP4, STOCK, {}),
    "mxfp4-unrounded-stock": (MXFP4, STOCK, UNROUNDED),
    "dense": (None, {}, {}),
    "dense-stock": (None, STOCK, {}),
}
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # of batches that are not measured
}
_requests = itertools.count()


@contextmanager
def captured_routes() -> Iterator[Counter[str]]:
    """The calls in CUDA graphs, which leaves out those by which the plugin checks each layer at load."""
    import torch

    from kernelgate.ops.routing import listeners

    routes = Counter()

    def count(route: str) -> None:
        if torch.cuda.is_current_stream_capturing():
            routes[route] += 1

    listeners.append(count)
    try:
        yield routes
    finally:
        listeners.remove(count)


def load(arm: str, batches: list[int]):
    quantization, variables, options = ARMS[arm]
    os.environ.update(OFFLINE | variables)
    from vllm import LLM

    model = QWEN3_30B_A3B if arm.startswith("experts") else LLAMA_8B
    if model is QWEN3_30B_A3B:
        vllm_routing.spread_dummy_routing()
    config = model | ({"quantization_config": quantization} if quantization else {})
    folder = cache_dir() / "bench" / arm  # its name is in the key of vLLM's compile cache
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=BATCHED_TOKENS,
        max_num_seqs=max(batches),
        max_num_batched_tokens=BATCHED_TOKENS,
        kv_cache_memory_bytes=(BATCHED_TOKENS + (max(batches) + 1) * (STEPS + SPARE_STEPS + PAGE))
        * KV_BYTES_A_TOKEN,
        gpu_memory_utilization=0.01,  # only checked against what is free
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": batches},
        **options,
    )


def _submit(core, batch: int, prompt: int, new: int) -> None:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    settings = SamplingParams(
        temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
    )
    for i in range(batch):
        core.add_request(str(next(_requests)), {"prompt_token_ids": [5 + i] * prompt}, settings)


def _finish(core) -> None:
    while core.has_unfinished_requests():
        core.step()


def step_seconds(core, batch: int) -> float:
    """The mean of STEPS steps in a row, all of which decode the whole batch and nothing else.

    Replies are made of the tokens only afterwards, since `vllm serve` does that in another process.
    """
    _submit(core, batch, min(PROMPT, BATCHED_TOKENS // batch), STEPS + SPARE_STEPS)
    moments, steps, finished = [], [], 0
    while finished < batch:
        steps.append(outputs := core.engine_core.get_output().outputs)
        finished += sum(output.finished for output in outputs)
        if len(outputs) == batch:
            moments.append(time.perf_counter())
    for outputs in steps:
        core.output_processor.process_outputs(outputs)
    return (moments[-3] - moments[-3 - STEPS]) / STEPS


@contextmanager
def decoding(core, batch: int) -> Iterator[None]:
    """Within it, each of up to STEPS calls of `core.step` decodes the whole batch and nothing else."""
    _submit(core, batch, min(PROMPT, BATCHED_TOKENS // batch), STEPS + SPARE_STEPS)
    for _ in range(SPARE_STEPS // 2):
        core.step()
    yield
    _finish(core)


def experts_touched(core, batch: int) -> float:
    """How many distinct experts a layer's step reads, as the mean over layers and steps."""
    counts = []
    with decoding(core, batch):
        for _ in range(STEPS // 4):
            core.step()
            counts.append(vllm_routing.experts_in_last_step(batch))
    return statistics.mean(counts)


def kernels_of_a_step(core) -> dict[str, tuple[float, float]]:
    """At batch 1, each kernel's launches and µs. The time of one that starts early includes its wait."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    with decoding(core, 1):
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(STEPS // 2):
                core.step()
            torch.cuda.synchronize()
    return {
        event.key: (event.count / (STEPS // 2), event.device_time_total / (STEPS // 2))
        for event in profiler.key_averages()
        if event.device_time_total
    }


def first_token_seconds(core) -> float:
    started = time.perf_counter()
    _submit(core, 1, PROMPT, 1)
    _finish(core)
    return time.perf_counter() - started


def main(arm: str, batches: list[int]) -> None:
    with captured_routes() as routes:
        engine = load(arm, batches)
        core = engine.llm_engine
        for batch in batches:
            _submit(core, batch, min(PROMPT, BATCHED_TOKENS // batch), 2)
            _finish(core)
    (weights,) = engine.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)
    touched = {batch: experts_touched(core, batch) for batch in batches} if arm.startswith("experts") else {}
    gc.freeze()  # as vLLM's own server does
    print(READY, flush=True)
    for line in sys.stdin:
        if line.strip() == PROFILE:
            print(RESULT + json.dumps(kernels_of_a_step(core)), flush=True)
            continue
        times = {f"a step at batch {batch}": step_seconds(core, batch) for batch in batches}
        times[f"the first token after {PROMPT}"] = statistics.median(
            first_token_seconds(core) for _ in range(5)
        )
        result = {
            "us": {name: time * 1e6 for name, time in times.items()},
            "weights": weights,
            "routes": routes,
            "experts": touched,
        }
        print(RESULT + json.dumps(result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], [int(batch) for batch in sys.argv[2:]])
