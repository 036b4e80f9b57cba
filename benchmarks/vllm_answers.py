"""Checks vLLM's answers against transformers in FP32: vllm_answers.py LAYOUT [--model NAME] [--lora] [--eager].

The model is saved in the layout, and served. The default one is then reloaded with other weights.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from answers import LIKELIEST, ROUTES, STEPS, Answer, check, dense_model, perturbed, saved, took, with_adapter
from vllm_checkpoints import FOUR_BITS, saved_in_4_bits
from vllm_engine import OFFLINE, captured_routes

from kernel_checks.fp8_checkpoint import widened
from kernelgate.ops.routing import count_routes


def ask(engine, prompts: list[list[int]], **options) -> list[Answer]:
    from vllm import SamplingParams

    settings = SamplingParams(
        temperature=0, max_tokens=STEPS, ignore_eos=True, detokenize=False, logprobs=LIKELIEST
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    answers = [result.outputs[0] for result in engine.generate(requests, settings, use_tqdm=False, **options)]
    return [
        [
            (chosen, {token: entry.logprob for token, entry in likeliest.items()})
            for chosen, likeliest in zip(answer.token_ids, answer.logprobs, strict=True)
        ]
        for answer in answers
    ]


@torch.no_grad()
def main(scratch: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=["blocks", "channels", "dense", "experts", *FOUR_BITS])
    parser.add_argument("--model", help="a dense Llama. The default is a tiny one with random weights")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--folder", type=Path, help="for the checkpoints. Name one to reuse a compile cache")
    arguments = parser.parse_args()
    folder = arguments.folder or scratch
    four_bits = FOUR_BITS.get(arguments.layout)
    save, options, expected = (
        (saved_in_4_bits, four_bits.options, four_bits.routes)
        if four_bits
        else (saved, {}, ROUTES[arguments.layout])
    )
    dense = dense_model(arguments.model, "qwen3_moe" if "experts" in expected else "llama")
    if "fp4" in expected and not arguments.model:
        for name, parameter in dense.named_parameters():
            # vLLM reorders them, which zeros would not show. Its Qwen3-MoE has none on o_proj.
            if name.endswith(".bias") and not ("experts" in expected and "o_proj" in name):
                parameter.normal_(std=0.5)
    if arguments.model and arguments.layout == "blocks":
        dense = widened(dense)
    first = save(dense, arguments.layout, folder / "first")
    second = save(perturbed(dense), arguments.layout, folder / "second")

    # vLLM 0.36's default way to reload fails on Humming's dense NVFP4 layers, with or without the plugin.
    reloading = {"VLLM_RELOAD_MODE": "layerwise"} if "fp4" in expected else {}
    os.environ.update(OFFLINE | reloading | dict(os.environ))
    from vllm import LLM
    from vllm.lora.request import LoRARequest

    with captured_routes() as routes:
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
            **{"compilation_config": {"cudagraph_capture_sizes": [1, 4, 16]}} | options,
        )
        with count_routes() as outside_graphs:
            passed = check("loaded", partial(ask, engine), first, second)
    print(f"routes in CUDA graphs: {dict(routes)}", flush=True)
    if not arguments.lora and not took(expected, routes + outside_graphs):
        return False
    if arguments.lora:
        adapted, request = with_adapter(first, folder / "lora"), LoRARequest("lora", 1, str(folder / "lora"))
        return check("adapted", partial(ask, engine, lora_request=request), adapted, first) and passed
    if arguments.model:  # its perturbed copy is too sensitive to rounding to be the right answer
        return passed
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "second")})
    return check("reloaded", partial(ask, engine), second, first) and passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
