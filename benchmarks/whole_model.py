"""Pure decode of models with random weights, in the decode gate's own graph harness."""

import statistics
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from gpu import GPU
from report import OURS, Table
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig
from transformers.integrations.finegrained_fp8 import load_finegrained_fp8_kernel

from kernel_checks import arms
from kernelgate import ops
from kernelgate.gates.kinds.model.decoder import Decoder
from kernelgate.ops.routing import count_routes
from kernelgate.timing.clock import elapsed

PROMPT, STEPS, REPEATS = 1024, 64, 3
CAPACITY = PROMPT + STEPS + 1
LLAMA_8B = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
)
QWEN3_30B = Qwen3MoeConfig(num_hidden_layers=24, head_dim=128)  # the defaults are its other sizes
IMPLEMENTATIONS = ("batched_mm", "grouped_mm", "deepgemm", "sonicmoe")  # of transformers' experts


def _random_model(config: Any) -> Any:
    with GPU:  # a model keeps the config that it is given, and converting it changes that
        model = AutoModelForCausalLM.from_config(deepcopy(config), dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def _step_us(decoder: Decoder, prompt: list[int]) -> float:
    def steps(count: int) -> None:
        for _ in range(count):
            decoder.step()

    decoder.prefill(prompt)
    return elapsed(partial(steps, STEPS), decoder.token.device) / STEPS * 1e6


def _table(title: str, decoders: dict[str, Decoder]) -> Table:
    prompt = torch.randint(decoders[OURS].model.config.vocab_size, (PROMPT,)).tolist()
    repeats = [{name: _step_us(d, prompt) for name, d in decoders.items()} for _ in range(REPEATS)]
    row = {name: statistics.median(repeat[name] for repeat in repeats) for name in decoders}
    routes = (f"{count // (STEPS * REPEATS)} {route}" for route, count in decoders[OURS].routes.items())
    return Table(title, {f"a token (calls: {', '.join(routes)})": row})


def decode(peers: list[str]) -> Iterator[Table]:
    model = _random_model(LLAMA_8B)
    for kind, make_arms in (("BF16", arms.bf16), ("FP8", arms.fp8)):
        pair = make_arms(model)
        models = {OURS: pair.candidate, "dense BF16": pair.control}
        decoders = {name: Decoder(arm, count_routes, CAPACITY) for name, arm in models.items()}
        yield _table(f"{kind}, Llama-8B-shaped with random weights", decoders)


def _in_transformers_fp8(ours: Any) -> Any:
    try:
        load_finegrained_fp8_kernel()
    except Exception as error:
        print(f"transformers' FP8 does not run here, without its kernel from the Hub: {error!r:.200}")
        return None
    with tempfile.TemporaryDirectory() as folder:
        ours.save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=GPU.type)
    if any(weight.itemsize == 1 for weight in model.parameters()):
        return model
    print("transformers expands FP8 on this device.")
    return None


def mixture(peers: list[str]) -> Iterator[Table]:
    """Beside each of transformers' implementations that a CUDA graph can hold here, in BF16 and in FP8."""
    ours = _random_model(QWEN3_30B)
    ops.accelerate(ours, fp8=True)
    decoders = {OURS: Decoder(ours, count_routes, CAPACITY)}
    for kind, model in (("BF16", _random_model(QWEN3_30B)), ("FP8", _in_transformers_fp8(ours))):
        if model is None:
            continue
        default = model.config._experts_implementation
        for implementation in IMPLEMENTATIONS:
            try:
                model.set_experts_implementation(implementation)
                decoders[f"{kind}, {implementation}"] = Decoder(model, count_routes, CAPACITY)
            except Exception as error:
                print(f"{kind}, {implementation} does not run here: {error!r:.200}")
        model.set_experts_implementation(default)  # for the prompts. Each graph keeps its own.
    if len(decoders) == 1:
        raise RuntimeError("None of transformers' implementations runs in a CUDA graph here.")
    yield _table(f"FP8, Qwen3-30B-A3B-shaped with {QWEN3_30B.num_hidden_layers} layers", decoders)
