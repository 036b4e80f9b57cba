"""Routes a torch model's linear layers and stacked experts through the kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from kernelgate.ops.bf16 import op as bf16
from kernelgate.ops.formats.checkpoint import SCALE_NAMES
from kernelgate.ops.formats.fp8 import BLOCK, E4M3
from kernelgate.ops.formats.storage import Storage
from kernelgate.ops.native import lookahead
from kernelgate.ops.nn import experts, foreign_layers, offloading
from kernelgate.ops.nn.fp8_storage import FP8Storage
from kernelgate.ops.nn.layers import (
    BF16Linear,
    QuantizedLinear,
    change_class,
    hold,
    quantized_class,
    quantized_parameters,
)
from kernelgate.ops.nn.quantized_tensor import QuantizedTensor
from kernelgate.ops.nn.report import Report
from kernelgate.ops.nn.state_dicts import accept_codes
from kernelgate.ops.routing import BF16, FP8, Decision, Switch

StackNames = dict[nn.Module, tuple[str, ...]]  # each module of experts, with its [E, N, K] parameters

_ACROSS_OUTPUTS = Decision(
    "torch", "its scales are for groups of outputs, and the kernels need groups of inputs"
)


def convert(
    model: nn.Module, fp8: bool, backend: str | None, keep_dense: dict[nn.Module, str], stacks: StackNames
) -> Report:
    """Checks every layer before it changes any. They are then quantised one by one, so each dense weight is freed."""
    if backend is not None:
        backend = Switch("backend", tuple(dict.fromkeys(FP8.choices + BF16.choices))).read(backend)
    fp8_backend, bf16_backend = (backend if backend in switch.choices else None for switch in (FP8, BF16))
    dtype, report = _activations(model), Report()
    changes: list[Callable[[], None]] = []
    lookahead.link_layers(model)

    for name, module in model.named_modules():
        quantise = fp8 and module not in keep_dense
        try:
            if held := quantized_parameters(module):
                routes = [_route(module, key, w.stored, dtype, fp8_backend) for key, w in held.items()]
                kind = next(iter(held.values())).stored.KIND
                getattr(report, kind)[name] = _slowest(routes)
                changes.append(partial(_finish, module, fp8_backend))
            elif module in stacks and quantise:
                report.fp8[name] = _route_once_quantised(module, stacks[module], dtype, fp8_backend)
                changes.append(partial(_quantise, module, stacks[module], fp8_backend))
            elif not isinstance(module, nn.Linear):
                continue
            elif reason := _obstacle(module):
                report.skipped[name] = reason
            elif weight := foreign_layers.fp8_weight(module):
                report.fp8[name] = _route(module, "weight", FP8Storage.of(weight), dtype, fp8_backend)
                changes.append(partial(_take_over, module, dtype, fp8_backend))
            elif quantise and module.weight.numel() and module.weight.itemsize > 1:
                report.fp8[name] = _route_once_quantised(module, ("weight",), dtype, fp8_backend)
                changes.append(partial(_quantise, module, ("weight",), fp8_backend))
            elif module.weight.dtype == torch.bfloat16 and not foreign_layers.scheme(module):
                report.bf16[name] = _bf16_route(module, bf16_backend)
                changes.append(partial(_become_bf16, module, bf16_backend))
            elif fp8 and module in keep_dense:
                report.skipped[name] = keep_dense[module]
            else:
                report.skipped[name] = _why_left(module)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    for change in changes:
        change()
    if fp8 or report.quantized:
        _let_dense_layers_load_codes(model, stacks)
    foreign_layers.cancel_decompression(model)
    lookahead.link_layers(model)  # again, for the weights that have been quantised
    report.count_bytes(model)
    return report


def _let_dense_layers_load_codes(model: nn.Module, stacks: StackNames) -> None:
    for module in model.modules():
        is_dense_layer = isinstance(module, nn.Linear) and not foreign_layers.scale_name(module)
        has_stacks = module in stacks or experts.is_transposed(module)
        if (is_dense_layer or has_stacks) and not quantized_parameters(module):
            accept_codes(module)


def _obstacle(layer: nn.Linear) -> str:
    known = type(layer) in (nn.Linear, BF16Linear, QuantizedLinear)
    if not known and not foreign_layers.is_transformers_fp8_layer(layer):
        return f"{type(layer).__name__} is a subclass, whose behaviour would be lost"
    if foreign_layers.scheme(layer) and not foreign_layers.has_fp8_scheme(layer):
        return "its compressed-tensors scheme is not FP8 with row or block scales"
    if foreign_layers.has_unknown_forward(layer):
        return "its forward has been replaced"
    if not is_plain(layer, "weight"):
        return "its weight is computed by a hook, is a tensor subclass, or is not loaded"
    return ""


def is_plain(module: nn.Module, name: str) -> bool:
    weight = getattr(module, name)
    return type(weight) is nn.Parameter and (not weight.is_meta or offloading.is_offloaded(module))


def _why_left(layer: nn.Linear) -> str:
    if layer.weight.dtype == E4M3:
        return "its scales are not one for each 128×128 block, row or tensor, and need another kernel"
    return f"the weight is {layer.weight.dtype}, not BF16 or E4M3"


def _slowest(routes: list[Decision]) -> Decision:
    return next((decision for decision in routes if decision.route == "torch"), routes[0])


def _route(
    module: nn.Module, name: str, stored: Storage, dtype: torch.dtype, backend: str | None
) -> Decision:
    """A route does not depend on the codes, which may be offloaded."""
    if stored.transposed != experts.is_transposed(module):
        return _ACROSS_OUTPUTS
    if len(stored.shape) == 3 and experts.has_own_forward(module):
        stored = stored.map(lambda stack: stack[0])
    device = offloading.execution_device(module, name)
    stored = stored.map(lambda t: t if t.device == device else torch.empty_like(t, device=device))
    stored.backend = backend
    width = stored.shape[-2 if stored.transposed else -1]
    return stored.route(torch.zeros(1, width, dtype=dtype, device=device))


def route_of_one_expert(model: nn.Module, module: nn.Module) -> Decision:
    """For a mixture whose stacks are multiplied a matrix at a time."""
    name, stack = next(iter(quantized_parameters(module).items()))
    return _route(module, name, stack.stored.map(lambda t: t[0]), _activations(model), stack.stored.backend)


def _route_once_quantised(
    module: nn.Module, names: tuple[str, ...], dtype: torch.dtype, backend: str | None
) -> Decision:
    """Raises where quantising would. The route is that of a weight's last block."""
    routes = []
    for name in names:
        weight = offloading.loaded(module, name)
        FP8Storage.quantized(torch.stack(weight.aminmax())[None])
        shape = [1] * (weight.dim() - 2) + [size % BLOCK or BLOCK for size in weight.shape[-2:]]
        routes.append(_route(module, name, FP8Storage.quantized(weight.new_zeros(shape)), dtype, backend))
    return _slowest(routes)


def _bf16_route(layer: nn.Linear, backend: str | None) -> Decision:
    weight: torch.Tensor = layer.weight
    if weight.is_meta:
        device = offloading.execution_device(layer, "weight")
        weight = torch.empty_like(weight, device=device).requires_grad_(weight.requires_grad)
    return bf16.decide(weight.new_zeros(1, layer.in_features), weight, layer.bias, backend)


def _activations(model: nn.Module) -> torch.dtype:
    """The dtype that the model computes in, going by its first parameter that has one."""
    dtypes = (
        parameter.dtype
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and parameter.itemsize > 1 and name.split(".")[-1] not in SCALE_NAMES
    )
    return next(dtypes, torch.float16)


def _quantise(module: nn.Module, names: tuple[str, ...], backend: str | None) -> None:
    for name in names:
        hold(module, name, FP8Storage.quantized(offloading.loaded(module, name)), getattr(module, name).dtype)
    _finish(module, backend)


def _take_over(layer: nn.Linear, dtype: torch.dtype, backend: str | None) -> None:
    """A layer that holds codes and scales as two tensors."""
    weight, name = foreign_layers.fp8_weight(layer), foreign_layers.scale_name(layer)
    assert weight is not None
    assert name is not None
    if foreign_layers.is_transformers_fp8_layer(layer) or foreign_layers.scheme(layer):
        scale = getattr(layer, name)
        vars(layer)["checkpoint_scale"] = name, scale.shape, scale.dtype
    offloading.forget(layer, name)
    hold(layer, "weight", FP8Storage.of(weight), dtype)
    _finish(layer, backend)


def _finish(module: nn.Module, backend: str | None) -> None:
    for name, weight in quantized_parameters(module).items():
        if offloading.is_offloaded(module) and weight.stored.backend != backend:
            offloading.load_with(
                module, name, partial(_with_backend, offloading.getter(module, name), backend)
            )
        weight.stored.backend = backend
    plain = type(module) is BF16Linear or foreign_layers.is_transformers_fp8_layer(module)
    change_class(module, QuantizedLinear if plain else quantized_class(type(module)))  # type: ignore[arg-type]
    if plain:
        vars(module).pop("backend", None)


def _with_backend(load: Callable[[], torch.Tensor], backend: str | None) -> torch.Tensor:
    if isinstance(weight := load(), QuantizedTensor):
        weight.stored.backend = backend
    return weight


def _become_bf16(layer: nn.Linear, backend: str | None) -> None:
    change_class(layer, BF16Linear)
    vars(layer)["backend"] = backend
