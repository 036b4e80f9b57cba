"""Saves a model in the 4-bit layouts that vLLM loads."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from vllm_engine import FP4, MARLIN, MXFP4, NVFP4_EXPERTS, ROUTERS, UNROUNDED

from kernel_checks.four_bits import round_to_mxfp4, round_to_nvfp4

COMPRESSED_MXFP4_EXPERTS = MXFP4 | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"]}
# Without the routers, whose names would match a Llama's gate_up_proj.
MODELOPTS_NVFP4 = NVFP4_EXPERTS | {"ignore": ["lm_head"]}
NVFP4_THROUGHOUT = NVFP4_EXPERTS | {"ignore": ["lm_head", *ROUTERS]}
WEIGHT_ONLY_NVFP4 = MXFP4 | {
    "format": "nvfp4-pack-quantized",
    "config_groups": {
        "all": {"targets": ["Linear"], "weights": FP4 | {"strategy": "tensor_group", "group_size": 16}}
    },
}
DENSE_MARLIN = {"linear_backend": "marlin"}
# At 24 tokens, the experts are ours and the dense layers Humming's, among kernels that start early.
BETWEEN_THE_LIMITS = {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 24]}}
# vLLM makes one layer of each of these, with one global scale.
FUSED = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))


def _modelopts(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    return round_to_nvfp4(weight) | {"input_scale": torch.tensor(1.0)}


def _compressed_nvfp4(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    codes, scales, factor = round_to_nvfp4(weight).values()
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor}


def _compressed_mxfp4(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    codes, scales = round_to_mxfp4(weight).values()
    return {"weight_packed": codes, "weight_scale": scales.view(torch.uint8)}


class Layout(NamedTuple):
    rounded: Callable[[torch.Tensor], dict[str, torch.Tensor]]  # rounds a matrix, and gives its tensors
    quantization: dict[str, Any]
    options: dict[str, Any]  # of the engine
    routes: tuple[str, ...]  # "experts" if the experts are rounded, and "fp4" if the linear layers are


FOUR_BITS = {
    "nvfp4": Layout(_modelopts, NVFP4_EXPERTS, {}, ("experts",)),
    "mxfp4": Layout(_compressed_mxfp4, COMPRESSED_MXFP4_EXPERTS, MARLIN, ("experts",)),
    "nvfp4-throughout": Layout(_modelopts, NVFP4_THROUGHOUT, BETWEEN_THE_LIMITS, ("experts", "fp4")),
    "dense-nvfp4": Layout(_compressed_nvfp4, WEIGHT_ONLY_NVFP4, {}, ("fp4",)),
    "dense-nvfp4-marlin": Layout(_modelopts, MODELOPTS_NVFP4, DENSE_MARLIN, ("fp4",)),
    "dense-mxfp4": Layout(_compressed_mxfp4, MXFP4, UNROUNDED, ("fp4",)),
    "dense-mxfp4-marlin": Layout(_compressed_mxfp4, MXFP4, DENSE_MARLIN, ("fp4",)),
}


def _experts(model: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Each group of weights that share a global scale, by their layers' names in a checkpoint."""
    for name, stack in model.named_parameters():
        prefix, _, projection = name.partition(".experts.")
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for expert, weight in enumerate(stack if projection else ()):
            names = (f"{prefix}.experts.{expert}.{part}" for part in parts)
            yield dict(zip(names, weight.chunk(len(parts)), strict=True))


def _linear_layers(model: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    for name, module in model.named_modules():
        for parts in FUSED:
            if isinstance(getattr(module, parts[0], None), torch.nn.Linear):
                yield {f"{name}.{part}": getattr(module, part).weight for part in parts}


def saved_in_4_bits(dense: torch.nn.Module, name: str, folder: Path) -> torch.nn.Module:
    """Returns an FP32 model with the values that were saved."""
    layout, twin = FOUR_BITS[name], copy.deepcopy(dense).float()
    tensors = {key: t.clone() for key, t in dense.state_dict().items() if ".experts." not in key}
    for route in layout.routes:
        for group in {"experts": _experts, "fp4": _linear_layers}[route](twin):
            whole, rows = torch.cat(list(group.values())), [len(weight) for weight in group.values()]
            for key, tensor in layout.rounded(whole).items():
                shares = tensor.split(rows) if tensor.dim() else [tensor] * len(rows)
                for layer, share in zip(group, shares, strict=True):
                    if key == "weight_packed":
                        tensors.pop(f"{layer}.weight", None)
                    tensors[f"{layer}.{key}"] = share.clone()
            for weight, values in zip(group.values(), whole.split(rows), strict=True):
                weight.copy_(values)
    config = copy.deepcopy(dense.config)
    config.update({"quantization_config": layout.quantization, "architectures": [type(dense).__name__]})
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return twin
