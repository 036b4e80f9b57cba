"""One arm of the vLLM suite: vllm_engine.py ARM BATCH... It loads, says so, waits for a line, and then measures."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

STEPS, REPEATS, PROMPT, BATCHED_TOKENS = 64, 3, 1024, 2048
READY, RESULT = "ENGINE READY", "ENGINE RESULT "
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
STOCK = {"KERNELGATE_FP8_BACKEND": "torch", "KERNELGATE_BF16_BACKEND": "torch"}
NO_DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "0"}
# name: (the checkpoint's quantization_config, environment variables, options of the engine)
ARMS = {
    "blocks": (BLOCKS, {}, {}),
    "blocks-over-cutlass": (BLOCKS, NO_DEEP_GEMM, {}),
    "blocks-stock": (BLOCKS, STOCK, {}),
    "blocks-cutlass": (BLOCKS, STOCK | NO_DEEP_GEMM, {}),
    "blocks-marlin": (
        BLOCKS,
        STOCK | NO_DEEP_GEMM | {"VLLM_TEST_FORCE_FP8_MARLIN": "1"},
        {"linear_backend": "marlin"},
    ),
    "channels": (CHANNELS, {}, {}),
    "channels-stock": (CHANNELS, STOCK, {}),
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


def load(arm: str, batches: list[int], folder: Path):
    quantization, variables, options = ARMS[arm]
    os.environ.update(OFFLINE | variables)
    from vllm import LLM

    config = LLAMA_8B | ({"quantization_config": quantization} if quantization else {})
    (folder / "config.json").write_text(json.dumps(config))
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=BATCHED_TOKENS,
        max_num_seqs=max(batches),
        max_num_batched_tokens=BATCHED_TOKENS,
        kv_cache_memory_bytes=(BATCHED_TOKENS + (max(batches) + 1) * (STEPS + 32)) * KV_BYTES_A_TOKEN,
        gpu_memory_utilization=0.01,  # only checked against what is free
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": batches},
        **options,
    )


def seconds(engine, batch: int, prompt: int, new: int, repeats: int = REPEATS) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [5 + i] * prompt} for i in range(batch)]
    settings = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        engine.generate(prompts, settings, use_tqdm=False)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main(arm: str, batches: list[int]) -> None:
    from kernelgate.ops.routing import count_routes

    prompts = {batch: min(PROMPT, BATCHED_TOKENS // batch) for batch in batches}
    with tempfile.TemporaryDirectory() as folder, count_routes() as routes:
        engine = load(arm, batches, Path(folder))
        for batch, prompt in prompts.items():
            seconds(engine, batch, prompt, 2, repeats=1)
    print(READY, flush=True)
    sys.stdin.readline()

    times = {
        f"a step at batch {batch}": (
            seconds(engine, batch, prompt, STEPS + 1) - seconds(engine, batch, prompt, 1)
        )
        / STEPS
        for batch, prompt in prompts.items()
    }
    times[f"the first token after {PROMPT}"] = seconds(engine, 1, PROMPT, 1, repeats=9)
    (weights,) = engine.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)
    result = {"us": {name: time * 1e6 for name, time in times.items()}, "weights": weights, "routes": routes}
    print(RESULT + json.dumps(result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], [int(batch) for batch in sys.argv[2:]])
