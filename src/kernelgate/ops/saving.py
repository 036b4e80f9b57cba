"""Makes `save_pretrained` write a standard FP8 checkpoint. Importing this needs transformers."""

import copy
import math
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernelgate.ops import wrappers
from kernelgate.ops.checkpoint import in_smaller_blocks, kernel_scales
from kernelgate.ops.layers import FP8Linear
from kernelgate.ops.weights import BLOCK

METHOD = "kernelgate"
Description = dict[str, Any]  # the `quantization_config` of a config.json

_ACTIVATION_SCALES = ("input_scale", "activation_scale")


class QuantizerSettings(QuantizationConfigMixin):
    """How transformers is told to use our quantiser. No checkpoint holds it."""

    def __init__(self, **options: Any) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.options = options


class SavingQuantizer(HfQuantizer):
    """transformers asks a model's quantiser for the tensors just before it writes them and the config."""

    # What the model was loaded from. It is saved the same way while its layers' scales keep these shapes.
    loaded_as: tuple[Description, dict[str, torch.Size]] | None = None

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        tensors = model.state_dict()
        if self.loaded_as and self.loaded_as[1] == scale_shapes(model):
            description = self.loaded_as[0]
        else:
            description, scales = standard_form(model)
            for name, layer in fp8_layers(model).items():
                for unused in (layer.scale_name, *_ACTIVATION_SCALES):
                    tensors.pop(f"{name}.{unused}", None)
            tensors |= scales
        _unshare_config(model)
        model.config.quantization_config = description
        return tensors, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # adapters are, since gradients pass through an FP8 layer

    @property
    def is_compileable(self) -> bool:
        return True


def save_as_fp8(model: nn.Module) -> None:
    """Gives our quantiser to the transformers model in `model`, unless another one still has layers to describe."""
    owner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if owner is None or isinstance(getattr(owner, "hf_quantizer", None), SavingQuantizer):
        return
    if hasattr(owner, "hf_quantizer") and any(map(_is_quantised_otherwise, owner.modules())):
        return
    vars(owner)["hf_quantizer"] = SavingQuantizer(QuantizerSettings())
    # On saving, transformers undoes what its own quantisers did on loading. It would quantise the codes again.
    for conversion in getattr(owner, "_weight_conversions", None) or ():
        if any(".integrations." in type(step).__module__ for step in getattr(conversion, "operations", ())):
            owner._weight_conversions = None  # type: ignore[assignment]


def _is_quantised_otherwise(module: nn.Module) -> bool:
    narrow = any(p.itemsize == 1 or not p.is_floating_point() for p in module.parameters(recurse=False))
    return not isinstance(module, FP8Linear) and (narrow or wrappers.scheme(module) is not None)


def fp8_layers(model: nn.Module) -> dict[str, FP8Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, FP8Linear)}


def scale_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: layer.stored_scale.shape for name, layer in fp8_layers(model).items()}


def standard_form(model: PreTrainedModel) -> tuple[Description, dict[str, torch.Tensor]]:
    """A description that transformers and vLLM both read, and the scales that go with it."""
    layers, scales = fp8_layers(model), {}
    for name, layer in layers.items():
        found = kernel_scales(layer.weight, wrappers.loaded(layer, layer.scale_name))
        assert found is not None
        scales[name] = found.float().contiguous()
    if any(scale.dim() == 1 for scale in scales.values()):
        return _compressed_tensors_form(model, scales)
    # Neither reads a partial last block rightly in every case, so the blocks must divide the layers.
    size = math.gcd(
        BLOCK, *(side for layer in layers.values() for side in layer.weight.shape if side > BLOCK)
    )
    description = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [size, size],
        "modules_to_not_convert": _dense_names(model),
    }
    return description, {
        f"{name}.weight_scale_inv": in_smaller_blocks(
            scales[name], layer.out_features, layer.in_features, size
        )
        for name, layer in layers.items()
    }


def _compressed_tensors_form(
    model: PreTrainedModel, scales: dict[str, torch.Tensor]
) -> tuple[Description, dict[str, torch.Tensor]]:
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    groups: dict[str, Any] = {
        "rows": {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": "channel"},
            "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        }
    }
    if by_block := [name for name, scale in scales.items() if scale.dim() == 2]:
        groups["blocks"] = {
            "targets": by_block,
            "weights": fp8 | {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
            "input_activations": fp8 | {"strategy": "group", "group_size": BLOCK, "dynamic": True},
        }
    description = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": _dense_names(model),
    }
    return description, {f"{name}.weight_scale": scale.view(len(scale), -1) for name, scale in scales.items()}


def _dense_names(model: PreTrainedModel) -> list[str]:
    """What a loader would otherwise take for FP8, by its name in the model and by its name in the file."""
    names: set[str] = set()
    tensors: dict[str, torch.Tensor] = {}
    for name, module in model.named_modules():
        linear = isinstance(module, nn.Linear) and not isinstance(module, FP8Linear)
        own = dict(module.named_parameters(name, recurse=False))
        if linear or (own and name.endswith(".experts")):
            names.add(name)
            tensors |= {key: torch.empty_like(tensor, device="meta") for key, tensor in own.items()}
    names |= {key.rpartition(".")[0] for key in revert_weight_conversion(model, tensors)}
    return sorted(names)


def _unshare_config(model: PreTrainedModel) -> None:
    """Models that were built from one config object share it, and the others may be dense."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]
