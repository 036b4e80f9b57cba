"""Routes a torch model's linear layers through the kernels."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import nn

from kernelgate.ops import bf16
from kernelgate.ops import fp8 as fp8_op
from kernelgate.ops.checkpoint import SCALE_NAMES, block_scales
from kernelgate.ops.layers import BF16Linear, FP8Linear
from kernelgate.ops.routing import BF16, FP8, Decision, Switch
from kernelgate.ops.weights import E4M3, FP8Weight, prepare_fp8, quantize_fp8

# transformers' FP8 layer has its own forward, but computes the same function.
_KNOWN_FP8_LAYER = "transformers.integrations.finegrained_fp8.FP8Linear"


@dataclass
class Report:
    """Each changed layer's route for one token, and why each other linear layer was left."""

    fp8: dict[str, Decision] = field(default_factory=dict)
    bf16: dict[str, Decision] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        kinds = {"FP8": self.fp8, "BF16": self.bf16}
        lines = Counter(
            f"{kind}, {d.route}: {d.reason}" for kind, layers in kinds.items() for d in layers.values()
        )
        lines.update(f"left unchanged: {reason}" for reason in self.skipped.values())
        return (
            "\n".join(f"{count} × {line}" for line, count in lines.items())
            or "The model has no linear layers."
        )


def accelerate(model: nn.Module, *, fp8: bool = False, backend: str | None = None) -> Report:
    """Changes the model in place, or not at all if it raises. `fp8=True` quantises its dense layers first."""
    if backend is not None:
        backend = Switch("backend", tuple(dict.fromkeys(FP8.choices + BF16.choices))).read(backend)
    fp8_backend, bf16_backend = (backend if backend in switch.choices else None for switch in (FP8, BF16))
    keep_dense = _must_stay_dense(model)
    report = Report()
    changes: list[tuple[nn.Linear, FP8Weight | None]] = []

    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        if reason := _obstacle(layer):
            report.skipped[name] = reason
        elif weight := _fp8_weight(name, layer, quantise=fp8 and layer not in keep_dense):
            token = torch.zeros(1, layer.in_features, dtype=_activations(model), device=weight.device)
            report.fp8[name] = fp8_op.decide(token, weight, None, fp8_backend)
            changes.append((layer, weight))
        elif layer.weight.dtype == torch.bfloat16:
            token = layer.weight.new_zeros(1, layer.in_features)
            report.bf16[name] = bf16.decide(token, layer.weight, layer.bias, bf16_backend)
            changes.append((layer, None))
        elif fp8 and layer in keep_dense:
            report.skipped[name] = keep_dense[layer]
        else:
            report.skipped[name] = f"the weight is {layer.weight.dtype}, not BF16 or block FP8"

    for layer, weight in changes:
        if weight is None:
            layer.__class__ = BF16Linear
        else:
            _become_fp8(layer, weight)
        vars(layer)["backend"] = bf16_backend if weight is None else fp8_backend
    return report


def _obstacle(layer: nn.Linear) -> str:
    kind = type(layer)
    known = (
        kind in (nn.Linear, BF16Linear, FP8Linear) or f"{kind.__module__}.{kind.__name__}" == _KNOWN_FP8_LAYER
    )
    if not known:
        return f"{kind.__name__} is a subclass, whose behaviour would be lost"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if kind is not FP8Linear and (type(layer.weight) is not nn.Parameter or layer.weight.is_meta):
        return "its weight is computed by a hook, is a tensor subclass, or is not loaded"
    return ""


def _must_stay_dense(model: nn.Module) -> dict[nn.Module, str]:
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    reasons: dict[nn.Module, str] = {}
    for module in model.modules():
        if owners[id(module._parameters.get("weight"))] > 1:
            reasons[module] = "its weight is tied"
        if isinstance(base := getattr(module, "base_layer", None), nn.Module):  # as PEFT wraps a layer
            reasons |= dict.fromkeys(set(module.modules()) - set(base.modules()), "it is part of an adapter")
    if (
        callable(find_head := getattr(model, "get_output_embeddings", None))
        and (head := find_head()) is not None
    ):
        reasons |= dict.fromkeys(head.modules(), "it is the output head")
    return reasons


def _scale_name(layer: nn.Linear) -> str | None:
    return next((name for name in SCALE_NAMES if isinstance(getattr(layer, name, None), torch.Tensor)), None)


def _fp8_weight(name: str, layer: nn.Linear, quantise: bool) -> FP8Weight | None:
    if isinstance(layer, FP8Linear):
        return layer.fp8
    try:
        if layer.weight.dtype == E4M3 and (scale_name := _scale_name(layer)):
            scales = block_scales(layer.weight, getattr(layer, scale_name))
            return None if scales is None else prepare_fp8(layer.weight, scales)
        if quantise and layer.weight.itemsize > 1:
            return prepare_fp8(*quantize_fp8(layer.weight))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return None


def _activations(model: nn.Module) -> torch.dtype:
    """The dtype that the model computes in, going by its first dense parameter."""
    dense = (
        parameter.dtype
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.itemsize > 1 and name.split(".")[-1] not in SCALE_NAMES
    )
    return next(dense, torch.float16)


def _become_fp8(layer: nn.Linear, weight: FP8Weight) -> None:
    if isinstance(layer, FP8Linear):
        return
    scale_name = _scale_name(layer) if layer.weight.dtype == E4M3 else None
    if scale_name:
        delattr(layer, scale_name)
    del layer.weight
    layer.__class__ = FP8Linear
    vars(layer).update(fp8=weight, scale_name=scale_name or "weight_scale_inv")
