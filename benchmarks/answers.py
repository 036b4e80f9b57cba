"""Saves a model in each checkpoint layout, and checks a server's answers against transformers in FP32."""

import copy
import hashlib
import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kernelgate import ops

MARGIN = 4  # the log-probabilities must be this many times closer to the right model than to a perturbed one
STEPS, LIKELIEST = 8, 10
# By the layout, the routes that some of its calls must take.
ROUTES = dict.fromkeys(("blocks", "channels", "online"), ("plain",)) | {
    "dense": ("cutedsl",),
    "experts": ("plain", "experts"),
}
CASES = {
    "one short prompt": (1, 24),
    "a batch of 3": (3, 4),
    "a batch of 12": (12, 2),
    "a long prompt": (1, 200),
}
TINY = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "initializer_range": 0.04,
    "attention_bias": True,
}

MIXTURE = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "norm_topk_prob": True}

Answer = list[tuple[int, dict[int, float]]]  # for each step, the token and the likeliest log-probabilities
Ask = Callable[[list[list[int]]], list[Answer]]


def dense_model(name: str | None, kind: str = "llama") -> torch.nn.Module:
    """The named model, or else a tiny one of this kind with random weights."""
    torch.manual_seed(0)
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    config = AutoConfig.for_model(kind, **TINY | (MIXTURE if "moe" in kind else {}))
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def saved(dense: torch.nn.Module, layout: str, folder: Path) -> torch.nn.Module:
    """Returns an FP32 model with the values that were saved."""
    model, twin = copy.deepcopy(dense), copy.deepcopy(dense).float()
    if layout == "experts":
        ops.accelerate(model.requires_grad_(False), fp8=True)
        twin.load_state_dict({name: weight.float() for name, weight in model.named_parameters()})
        model.save_pretrained(folder)
        return twin
    for name, layer in model.model.named_modules(prefix="model"):
        if not isinstance(layer, torch.nn.Linear) or layout == "dense":
            continue
        if layout == "blocks":
            if any(size % 128 for size in layer.weight.shape):  # published checkpoints keep these dense
                continue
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


def errors(ask: Ask, right, wrong, batch: int, length: int) -> tuple[float, float, str]:
    """The mean error against each model, and a digest of the server's figures."""
    prompts = torch.randint(5, 500, (batch, length), generator=torch.Generator().manual_seed(length))
    answers = ask(prompts.tolist())
    tokens = torch.cat([prompts, torch.tensor([[token for token, _ in answer] for answer in answers])], dim=1)
    served = {
        (row, length - 1 + step, token): value
        for row, answer in enumerate(answers)
        for step, (_, likeliest) in enumerate(answer)
        for token, value in likeliest.items()
    }

    def error(model: torch.nn.Module) -> float:
        expected = model(tokens).logits.log_softmax(-1)
        return statistics.mean(abs(expected[place].item() - value) for place, value in served.items())

    return error(right), error(wrong), hashlib.sha256(repr(served).encode()).hexdigest()[:8]


def check(stage: str, ask: Ask, right, wrong) -> bool:
    passed = True
    for case, shape in CASES.items():
        error, control, digest = errors(ask, right, wrong, *shape)
        passed &= (good := error * MARGIN < control)
        verdict = "pass" if good else "FAIL"
        print(f"{verdict}: {stage}, {case}: {error:.4f}, other weights {control:.2f}, {digest}", flush=True)
    return passed


def took(expected: Iterable[str], routes: Mapping[str, int]) -> bool:
    """Right answers say nothing of our kernels unless those ran."""
    missing = [route for route in expected if not routes.get(route)]
    for route in missing:
        print(f"FAIL: no call took the route {route}. The engine's log line says why.", flush=True)
    return not missing
