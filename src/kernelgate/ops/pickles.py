"""Opens what version 0.1 pickled, and lets `torch.load` open prepared FP8 weights with its default settings.

A pickle names each class by the module that held it when it was saved.
"""

import sys
from abc import ABC
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from kernelgate.ops import experts
from kernelgate.ops.formats import fp8, fp8_experts
from kernelgate.ops.formats.block_scaled import BlockScaled
from kernelgate.ops.nn import foreign_layers, layers, offloading, state_dicts
from kernelgate.ops.nn.fp8_storage import FP8Storage


class _Derived(NamedTuple):
    """What an FP8 layer had worked out from its scales. It is dropped."""

    versions: object
    source: object
    scales: object
    prescaled: object
    fits_fp16: object
    packed: object


class FP8Linear(nn.Linear):
    """It held a prepared weight, and later codes beside a buffer of scales. It opens as a `QuantizedLinear`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for store, name, dtype, _ in state.pop("viewed_as_bytes", ()):
            state[store][name] = state[store][name].view(dtype)
        prepared, scale_name = state.pop("fp8", None), state.pop("scale_name", "")
        dtype, backend = state.pop("compute_dtype", torch.float32), state.pop("backend", None)
        state.pop("_derived", None)
        super().__setstate__(state)
        if prepared is None:
            codes, scales = (offloading.loaded(self, name) for name in ("weight", scale_name))
        else:
            codes, scales = prepared.codes(), prepared.scales
        stored = FP8Storage.of(BlockScaled.checked(codes, scales))
        stored.backend = backend
        offloading.forget(self, scale_name)
        layers.hold(self, "weight", stored, dtype)
        self.__class__ = layers.QuantizedLinear  # type: ignore[assignment]
        foreign_layers.use_class_forward(self)


class SeparateExperts(nn.ModuleList):
    """It held each expert's layers apart. It opens as transformers' own module, with the same values stacked."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from kernelgate.ops.integrations.transformers.experts import stack_names, use_kernel

        merged = state["merged"]
        for name, parts in zip(stack_names(merged), (state["inward"], [state["outward"]]), strict=True):
            weights = [[expert[part].weight for part in parts] for expert in state["_modules"].values()]
            merged._parameters[name] = nn.Parameter(state_dicts.stacked(weights), requires_grad=False)
        merged.train(state["training"])
        vars(self).update(vars(merged))
        quantised = layers.quantized_parameters(merged)
        self.__class__ = layers.quantized_class(type(merged)) if quantised else type(merged)  # type: ignore[assignment, arg-type]
        use_kernel(self)


class _Quantizer(ABC):  # noqa: B024 (as transformers' is, or the class could not be changed)
    """It opens as today's, which saves the standard layout."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from kernelgate.ops.integrations.transformers.saving import QuantizerSettings, SavingQuantizer

        self.__class__ = SavingQuantizer  # type: ignore[assignment]
        vars(self).update(vars(SavingQuantizer(QuantizerSettings())))


class _UncheckedFP8:
    """With `weights_only`, `torch.load` makes this in place of a prepared FP8 weight or stack, which it becomes.

    The real classes are not safe to allow: the kernels trust their fields, so a file could make them read any memory.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = _prepared_again(state["packed"], state["scales"], state.get("shape"))
        vars(self).update(vars(weight))
        self.__class__ = type(weight)


def _prepared_again(packed: torch.Tensor, scales: torch.Tensor, shape: tuple[int, int] | None) -> Any:
    """Only a matrix has a `shape` of its own."""
    if any(type(tensor) is not torch.Tensor or tensor.is_meta for tensor in (packed, scales)):
        raise ValueError("The saved FP8 weight has no codes or scales to check. Load it onto a real device.")
    if shape is None:
        return fp8_experts.prepare(packed.view(fp8.E4M3), scales, copy=False)
    saved = fp8.FP8Weight(packed, scales, None, shape, fits_fp16=False)
    if (codes := saved.codes()).shape != shape:
        raise ValueError(
            f"The saved FP8 weight is {shape}, but its codes are {tuple(codes.shape)}. Fetch the file again."
        )
    return fp8.prepare_fp8(codes, scales, copy=not saved.in_place)


def _module(name: str, **contents: object) -> None:
    module = sys.modules[f"kernelgate.ops.{name}"] = ModuleType(f"kernelgate.ops.{name}")
    vars(module).update(contents)


_module("weights", FP8Weight=fp8.FP8Weight)
_module(
    "layers",
    BF16Linear=layers.BF16Linear,
    FP8Linear=FP8Linear,
    _Derived=_Derived,
    _expand_entry=state_dicts.expand_codes,
)
_module("saving", SavingQuantizer=_Quantizer, QuantizerSettings=type("QuantizerSettings", (), {}))
_module("loading", LoadingQuantizer=_Quantizer)
vars(experts).update(SeparateExperts=SeparateExperts)

torch.serialization.add_safe_globals(
    [
        (_UncheckedFP8, f"kernelgate.ops.{name}")
        for name in ("weights.FP8Weight", "formats.fp8.FP8Weight", "formats.fp8_experts.FP8Experts")
    ]
)
