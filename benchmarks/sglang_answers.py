"""Checks SGLang's answers against transformers in FP32: sglang_answers.py LAYOUT [--model NAME] [--lora] [--reload].

The model is saved in the layout by `save_pretrained`. For `online` it is saved dense, and SGLang quantises it.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import sglang_engine
import torch
from answers import LIKELIEST, ROUTES, STEPS, Answer, check, dense_model, perturbed, saved, took, with_adapter


def ask(engine, prompts: list[list[int]], **options) -> list[Answer]:
    results = engine.generate(
        input_ids=prompts,
        sampling_params={"temperature": 0, "max_new_tokens": STEPS, "ignore_eos": True},
        return_logprob=True,
        top_logprobs_num=LIKELIEST,
        **options,
    )
    return [
        [
            (chosen, {token: value for value, token, _ in likeliest})
            for chosen, likeliest in zip(r["output_ids"], r["meta_info"]["output_top_logprobs"], strict=True)
        ]
        for r in results
    ]


def saved_for_sglang(dense: torch.nn.Module, layout: str, folder: Path) -> torch.nn.Module:
    if layout != "online":
        return saved(dense, layout, folder)
    saved(dense, "dense", folder)
    return saved(dense, "channels", folder.with_suffix(".unused"))


@torch.no_grad()
def main(folder: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=["blocks", "channels", "online", "dense", "experts"])
    parser.add_argument("--model", help="a dense model. The default is a tiny Qwen3 with random weights")
    parser.add_argument("--lora", action="store_true", help="check again with an adapter")
    parser.add_argument("--reload", action="store_true", help="check again after loading other weights")
    parser.add_argument("--options", type=json.loads, default={}, help="more options of the engine, as JSON")
    arguments = parser.parse_args()
    # SGLang's loader for Llama drops block scales.
    dense = dense_model(arguments.model, "qwen3_moe" if arguments.layout == "experts" else "qwen3")
    first = saved_for_sglang(dense, arguments.layout, folder / "first")
    second = saved_for_sglang(perturbed(dense), arguments.layout, folder / "second")

    options = {
        "quantization": "fp8" if arguments.layout == "online" else None,
        "context_length": 256,
        "chunked_prefill_size": 256,
        "max_total_tokens": 2048,
        "max_running_requests": 16,
        "cuda_graph_bs_decode": [1, 4, 16],
        "cuda_graph_bs_prefill": [16, 32, 256],
    }
    if arguments.layout == "dense":  # the routing table may admit none of a small model's shapes
        os.environ.setdefault("KERNELGATE_BF16_BACKEND", "cutedsl")
    if arguments.lora:
        adapted = with_adapter(first, folder / "lora")
        options["lora_paths"] = [f"lora={folder / 'lora'}"]
    with sglang_engine.start(folder / "first", **options | arguments.options) as engine:
        passed = check("loaded", partial(ask, engine), first, second)
        routes = sglang_engine.usage(engine)["routes"]
        print(f"routes: {routes}", flush=True)
        passed &= took(ROUTES[arguments.layout], routes)
        if arguments.lora:
            passed &= check("adapted", partial(ask, engine, lora_path="lora"), adapted, first)
        if arguments.reload:
            print(f"reloading: {engine.update_weights_from_disk(str(folder / 'second'))}", flush=True)
            passed &= check("reloaded", partial(ask, engine), second, first)
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
