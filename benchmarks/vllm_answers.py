"""Checks vLLM's answers against transformers in FP32: vllm_answers.py LAYOUT [--model NAME] [--lora] [--eager].

The model is saved in the layout by `save_pretrained`, and served. The default one is then reloaded with other weights.
"""

import argparse
import copy
import hashlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from vllm_engine import OFFLINE

from kernelgate import ops
from kernelgate.ops.routing import count_routes

MARGIN = 4  # the log-probabilities must be this many times closer to the right model than to a perturbed one
CASES = {
    "one short prompt": (1, 24),
    "a batch of 3": (3, 4),
    "a batch of 12": (12, 2),
    "a long prompt": (1, 200),
}
TINY = LlamaConfig(
    hidden_size=512,
    intermediate_size=1536,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    vocab_size=512,
    initializer_range=0.04,
    attention_bias=True,
)


def saved(dense: torch.nn.Module, layout: str, folder: Path) -> torch.nn.Module:
    """Returns an FP32 model with the values that were saved."""
    model, twin = copy.deepcopy(dense), copy.deepcopy(dense).float()
    for name, layer in model.model.named_modules(prefix="model"):
        if not isinstance(layer, torch.nn.Linear) or layout == "dense":
            continue
        if layout == "blocks":
            codes, scales = ops.quantize_fp8(layer.weight)
        else:
            scales = layer.weight.float().abs().amax(1, keepdim=True) / 448
            codes = (layer.weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        layer.weight = torch.nn.Parameter(codes, requires_grad=False)
        layer.register_buffer("weight_scale", scales)
        twin.get_submodule(name).weight.copy_(ops.prepare_fp8(codes, scales).dequantize())
    ops.accelerate(model)
    model.save_pretrained(folder)
    return twin


def widened(model: torch.nn.Module) -> torch.nn.Module:
    """The same function, padded with zeros to the multiples of 128 that vLLM wants for block scales."""
    old, config = model.config, copy.deepcopy(model.config)
    config.hidden_size += -old.hidden_size % 128
    config.intermediate_size += -old.intermediate_size % 128
    config.num_key_value_heads += -old.num_key_value_heads % max(1, 128 // old.head_dim)
    config.num_attention_heads = (
        config.num_key_value_heads * old.num_attention_heads // old.num_key_value_heads
    )
    share = old.hidden_size / config.hidden_size  # the zeros lower a norm's mean square by this
    config.rms_norm_eps *= share
    wide = AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()
    for name, parameter in wide.named_parameters():
        values = model.get_parameter(name) * (share**0.5 if "norm" in name else 1)
        parameter.zero_()[tuple(map(slice, values.shape))] = values
    return wide


def perturbed(model: torch.nn.Module) -> torch.nn.Module:
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            parameter.add_(torch.randn_like(parameter) * (0.3 * parameter.std() + 0.01))
    return model


def with_adapter(model: torch.nn.Module, folder: Path) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(model), config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def errors(engine, right, wrong, batch: int, length: int, **options) -> tuple[float, float, str]:
    """The mean error against each model, in the 10 likeliest tokens of 8 steps, and a digest of vLLM's figures."""
    from vllm import SamplingParams

    prompts = torch.randint(5, 500, (batch, length), generator=torch.Generator().manual_seed(length))
    settings = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, logprobs=10)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
    answers = [result.outputs[0] for result in engine.generate(requests, settings, use_tqdm=False, **options)]
    tokens = torch.cat([prompts, torch.tensor([answer.token_ids for answer in answers])], dim=1)
    served = {
        (row, length - 1 + step, token): entry.logprob
        for row, answer in enumerate(answers)
        for step, likeliest in enumerate(answer.logprobs)
        for token, entry in likeliest.items()
    }

    def error(model: torch.nn.Module) -> float:
        expected = model(tokens).logits.log_softmax(-1)
        return statistics.mean(abs(expected[place].item() - value) for place, value in served.items())

    return error(right), error(wrong), hashlib.sha256(repr(served).encode()).hexdigest()[:8]


def check(stage: str, engine, right, wrong, **options) -> bool:
    passed = True
    for case, shape in CASES.items():
        error, control, digest = errors(engine, right, wrong, *shape, **options)
        passed &= (good := error * MARGIN < control)
        verdict = "pass" if good else "FAIL"
        print(f"{verdict}: {stage}, {case}: {error:.4f}, other weights {control:.2f}, {digest}", flush=True)
    return passed


@torch.no_grad()
def main(scratch: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=["blocks", "channels", "dense"])
    parser.add_argument("--model", help="a dense Llama. The default is a tiny one with random weights")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--folder", type=Path, help="for the checkpoints. Name one to reuse a compile cache")
    arguments = parser.parse_args()
    folder = arguments.folder or scratch
    torch.manual_seed(0)
    if arguments.model:
        dense = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
        dense = widened(dense) if arguments.layout == "blocks" else dense
    else:
        dense = AutoModelForCausalLM.from_config(TINY, dtype=torch.bfloat16).eval()
    first = saved(dense, arguments.layout, folder / "first")
    second = saved(perturbed(dense), arguments.layout, folder / "second")

    os.environ.update(OFFLINE | dict(os.environ))
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    with count_routes() as routes:
        engine = LLM(
            str(folder / "first"),
            skip_tokenizer_init=True,
            max_model_len=256,
            max_num_seqs=16,
            max_num_batched_tokens=256,
            kv_cache_memory_bytes=128 << 20,
            gpu_memory_utilization=0.01,
            enable_prefix_caching=False,
            enable_lora=arguments.lora,
            enforce_eager=arguments.eager,
            compilation_config={"cudagraph_capture_sizes": [1, 4, 16]},
        )
        passed = check("loaded", engine, first, second)
    print(f"routes: {dict(routes)}", flush=True)
    if arguments.lora:
        adapted, request = with_adapter(first, folder / "lora"), LoRARequest("lora", 1, str(folder / "lora"))
        return check("adapted", engine, adapted, first, lora_request=request) and passed
    if arguments.model:  # its perturbed copy is too sensitive to rounding to be the right answer
        return passed
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "second")})
    return check("reloaded", engine, second, first) and passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
