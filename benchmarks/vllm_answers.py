"""Checks vLLM's answers against transformers in FP32: vllm_answers.py LAYOUT [--model NAME] [--lora] [--eager].

The model is saved in the layout, and served. The default one is then reloaded with other weights.
"""

import argparse
import copy
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from answers import LIKELIEST, STEPS, Answer, check, dense_model, perturbed, saved, with_adapter
from safetensors.torch import save_file
from vllm_engine import MARLIN, NVFP4_EXPERTS, OFFLINE, captured_routes

from kernel_checks.four_bits import round_to_mxfp4, round_to_nvfp4
from kernel_checks.fp8_checkpoint import widened
from kernelgate.ops.routing import count_routes

_MXFP4_WEIGHTS = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
COMPRESSED_MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    "config_groups": {
        "experts": {"targets": ["Linear"], "weights": _MXFP4_WEIGHTS | {"scale_dtype": "uint8"}}
    },
}


def _modelopts(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    return round_to_nvfp4(weight) | {"input_scale": torch.tensor(1.0)}


def _compressed(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    codes, scales = round_to_mxfp4(weight).values()
    return {"weight_packed": codes, "weight_scale": scales.view(torch.uint8)}


# layout: (what rounds a matrix and gives its tensors, the quantization_config, options of the engine)
FOUR_BITS = {"nvfp4": (_modelopts, NVFP4_EXPERTS, {}), "mxfp4": (_compressed, COMPRESSED_MXFP4, MARLIN)}


def saved_in_4_bits(dense: torch.nn.Module, layout: str, folder: Path) -> torch.nn.Module:
    """Only the experts are rounded. Returns an FP32 model with the values that were saved."""
    (rounded, quantization, _), twin = FOUR_BITS[layout], copy.deepcopy(dense).float()
    tensors = {name: t for name, t in dense.state_dict().items() if ".experts." not in name}
    for name, stack in twin.named_parameters():
        prefix, _, projection = name.partition(".experts.")
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for expert, weight in enumerate(stack if projection else ()):
            for key, tensor in rounded(weight).items():
                shares = tensor.chunk(len(parts)) if tensor.dim() else [tensor] * len(parts)
                for part, share in zip(parts, shares, strict=True):
                    tensors[f"{prefix}.experts.{expert}.{part}.{key}"] = share.clone()
    config = copy.deepcopy(dense.config)
    config.update({"quantization_config": quantization, "architectures": [type(dense).__name__]})
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return twin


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
    in_4_bits = arguments.layout in FOUR_BITS
    save, options = (saved_in_4_bits, FOUR_BITS[arguments.layout][2]) if in_4_bits else (saved, {})
    dense = dense_model(
        arguments.model, "qwen3_moe" if in_4_bits or arguments.layout == "experts" else "llama"
    )
    if arguments.model and arguments.layout == "blocks":
        dense = widened(dense)
    first = save(dense, arguments.layout, folder / "first")
    second = save(perturbed(dense), arguments.layout, folder / "second")

    os.environ.update(OFFLINE | dict(os.environ))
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
            compilation_config={"cudagraph_capture_sizes": [1, 4, 16]},
            **options,
        )
        with count_routes() as outside_graphs:
            passed = check("loaded", partial(ask, engine), first, second)
    print(f"routes in CUDA graphs: {dict(routes)}", flush=True)
    if in_4_bits and not arguments.lora and not (routes + outside_graphs)["experts"]:
        print("FAIL: our kernel ran no experts. The engine's log line says why.", flush=True)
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
