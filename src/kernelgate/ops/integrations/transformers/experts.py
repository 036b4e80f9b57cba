"""Runs a mixture's quantised experts through transformers' `ExpertsInterface`. Importing this needs transformers."""

from types import FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from kernelgate.ops.nn import experts
from kernelgate.ops.nn.convert import StackNames, is_plain, route_of_one_expert
from kernelgate.ops.nn.layers import quantized_parameters
from kernelgate.ops.nn.quantized_tensor import QuantizedTensor
from kernelgate.ops.nn.report import Report
from kernelgate.ops.routing import Decision

IMPLEMENTATION = "kernelgate"
_DEFAULT = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"
_ONE_BY_ONE = "the experts' kernel lacks their activation, so they run one at a time"


class Gate(NamedTuple):
    """What `ops.moe` needs to compute a module's activation, or None if it cannot.

    Unpickling it imports this file, which registers the implementation that the model's config names.
    """

    arguments: tuple[str, float | None] | None
    settings: dict[str, object]  # the module's numbers, functions and kinds of parts, when that was found

    @classmethod
    def of(cls, module: Any) -> "Gate":
        own = [name for name, it in vars(module).items() if type(it) in (int, float, NoneType, FunctionType)]
        settings = {name: _setting(module, name) for name in (*own, *module._modules) if name[0] != "_"}
        if not module.has_gate or getattr(module, "has_post_expert_norm", False):
            return cls(None, settings)
        limits = [float(it) for it in settings.values() if isinstance(it, int | float) and it > 0]
        return cls(experts.matching_gate(module._apply_gate, limits, not module.is_concatenated), settings)

    def still_describes(self, module: Any) -> bool:
        return all(_setting(module, name) == value for name, value in self.settings.items())


def _setting(module: Any, name: str) -> object:
    value = getattr(module, name, None)
    return type(value) if isinstance(value, nn.Module) else value


def _gate_arguments(module: Any) -> tuple[str, float | None] | None:
    """None also while a hook watches the activation, which the kernel would not call."""
    if not hasattr(module, "moe_gate") or any(
        it._forward_hooks or it._forward_pre_hooks for it in module.children()
    ):
        return None
    if not module.moe_gate.still_describes(module):
        if torch.compiler.is_compiling():
            return None
        module.moe_gate = Gate.of(module)
    return module.moe_gate.arguments  # type: ignore[no-any-return]


def stack_names(module: Any) -> tuple[str, ...]:
    """Its stacked weights, if its forward goes through the interface."""
    if "is_concatenated" not in vars(module):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    are_stacks = all(name in module._parameters and getattr(module, name).dim() == 3 for name in names)
    return names if are_stacks else ()


def can_quantise(module: Any) -> bool:
    """transformers loads no FP8 checkpoint of a stack that is stored transposed."""
    return bool(stack_names(module)) and not module.is_transposed


def quantisable_stacks(model: nn.Module) -> StackNames:
    return {
        module: stack_names(module)
        for module in filter(can_quantise, model.modules())
        if all(is_plain(module, name) and getattr(module, name).itemsize > 1 for name in stack_names(module))
    }


def use_kernel(model: nn.Module) -> None:
    quantised: set[Any] = {
        module for module in model.modules() if stack_names(module) and quantized_parameters(module)
    }
    for module in quantised:
        module.moe_gate = Gate.of(module)
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for module in quantised | {owner for owner in models if not quantised.isdisjoint(owner.modules())}:
        module.config._experts_implementation = IMPLEMENTATION


def correct_routes(model: nn.Module, report: Report) -> None:
    """The report was made from the weights alone."""
    for decisions in (report.fp8, report.fp4):
        for name, decision in decisions.items():
            gate = getattr(module := model.get_submodule(name), "moe_gate", None)
            if decision.route == "experts" and gate and not gate.arguments:
                decisions[name] = Decision(route_of_one_expert(model, module).route, _ONE_BY_ONE)


def use_default(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("moe_gate", None)
        if getattr(config := vars(module).get("config"), "_experts_implementation", None) == IMPLEMENTATION:
            config._experts_implementation = _DEFAULT  # type: ignore[union-attr]


def _has_kernel(module: Any, stack: Any) -> bool:
    return bool(getattr(stack, "has_kernel", False) and stack.transposed == module.is_transposed)


def forward(module: Any, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if not isinstance(up, QuantizedTensor) and not isinstance(down, QuantizedTensor):
        return ALL_EXPERTS_FUNCTIONS[_DEFAULT](module, x, top_k_index, top_k_weights)
    gate = _gate_arguments(module)
    if gate and _has_kernel(module, up) and _has_kernel(module, down):
        biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
        trained = (x, top_k_weights, up, down, *biases)
        if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in trained)):
            stacks = experts.Stacks(up, down, biases[0], biases[1], not module.is_concatenated)
            return experts.run(x, stacks, top_k_index, top_k_weights, gate)
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return ALL_EXPERTS_FUNCTIONS["batched_mm"](module, x, top_k_index, top_k_weights)
    # The model's own loop multiplies by one expert at a time, which runs the linear kernel where that fits.
    return type(module).forward.__wrapped__(module, x, top_k_index, top_k_weights)


ExpertsInterface.register(IMPLEMENTATION, forward)
