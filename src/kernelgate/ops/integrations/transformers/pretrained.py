"""Decides who loads a checkpoint: our quantiser, or transformers alone. Importing this needs transformers."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils.hub import cached_file

from kernelgate.ops.integrations.transformers import loading, lost_scales, saving  # noqa: F401 (it registers itself)
from kernelgate.ops.integrations.transformers.servable import is_servable, method_of

_HUB_OPTIONS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_STOCK_OPTIONS = ("gguf_file", "ignore_mismatched_sizes", "quantization_config")


def load(name_or_folder: str | os.PathLike[str], fp8: bool, options: dict[str, Any]) -> tuple[Any, Any, bool]:
    """The frozen model, transformers' loading info, and whether dense layers are still to be quantised."""
    config, options = _config(name_or_folder, options)
    described = [
        c for c in (config, config.get_text_config(decoder=True)) if hasattr(c, "quantization_config")
    ]
    stored = next((_as_dict(part.quantization_config) for part in described if part.quantization_config), {})
    asked = _as_dict(options.get("quantization_config"))
    # compressed-tensors' config leaves `dequantize` out of its dict.
    dequantize = getattr(options.get("quantization_config"), "dequantize", False)
    dequantize = dequantize or asked.get("dequantize") or stored.get("dequantize")

    keep_dense: list[str] = []
    if is_servable(stored):
        # transformers would expand it: wrongly where a last block is partial, and to a model that it saves wrongly.
        options.pop("ignore_mismatched_sizes", None)
        if method_of(asked) in ("fp8", method_of(stored)):
            del options["quantization_config"]
    elif method_of(asked) == "fp8" and is_servable(asked) and not dequantize:
        names = asked.get("modules_to_not_convert") or []
        fp8, keep_dense = True, [names] if isinstance(names, str) else list(names)
        del options["quantization_config"]

    if any(options.get(name) for name in _STOCK_OPTIONS) or (stored and not is_servable(stored)):
        model, info = _load_without_us(name_or_folder, config, options, stored)
        return model.requires_grad_(False), info, fp8
    for part in described:
        vars(part).pop("quantization_config", None)
    options["quantization_config"] = saving.QuantizerSettings(
        quantise=fp8, keep_dense=keep_dense, stored=stored
    )
    model, info = _from_pretrained(name_or_folder, config, options)
    lost_scales.check_layers_were_filled(model, info)
    if stored or not fp8:
        lost_scales.check_nothing_is_missing(model, info)
    if not stored:
        _describe_as_modelopt(model, name_or_folder, options)
    if dequantize and hasattr(model, "hf_quantizer"):
        return model.dequantize(), info, fp8
    return model, info, False


def _from_pretrained(name_or_folder: str | os.PathLike[str], config: Any, options: dict[str, Any]) -> Any:
    options = options | {"output_loading_info": True}
    try:
        return _model_class(config, options).from_pretrained(name_or_folder, config=config, **options)
    except ValueError as error:
        if "safetensors of unknown dtype" not in str(error):
            raise
        raise ValueError(
            f"config.json names no dtype, and transformers cannot tell one from these weights ({error}). "
            "Pass dtype=torch.bfloat16, or on a V100 torch.float16."
        ) from error


def _load_without_us(
    name_or_folder: str | os.PathLike[str], config: Any, options: dict[str, Any], stored: dict[str, Any]
) -> tuple[Any, Any]:
    try:
        model, info = _from_pretrained(name_or_folder, config, options)
    except Exception as error:
        if stored and not is_servable(stored):  # transformers may only say that some shapes differ
            error.add_note(
                f"kernelgate left this checkpoint to transformers, as it has no kernel for its {method_of(stored)} "
                f"quantization_config. {lost_scales.OTHER_CHECKPOINT}"
            )
        raise
    lost_scales.check_keys(model, info)
    lost_scales.check_layers_were_filled(model, info)
    return model, info


def _describe_as_modelopt(
    model: Any, name_or_folder: str | os.PathLike[str], options: dict[str, Any]
) -> None:
    """Early ModelOpt checkpoints have their description in a file of its own. It is saved in config.json."""
    if (loaded_as := getattr(getattr(model, "hf_quantizer", None), "loaded_as", None)) is None:
        return
    where = {name: options[name] for name in _HUB_OPTIONS if name in options}
    path = cached_file(
        name_or_folder, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **where
    )
    if path is None:
        return
    try:
        description = {"quant_method": "modelopt", **json.loads(Path(path).read_bytes())}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}). Fetch it again.") from None
    if not is_servable(description):
        raise ValueError(
            f"{path} describes weights that no kernel here reads. {lost_scales.OTHER_CHECKPOINT}"
        )
    model.config.quantization_config = description
    model.hf_quantizer.loaded_as = loaded_as._replace(description=description)


def _as_dict(description: Any) -> dict[str, Any]:
    return dict(description.to_dict() if hasattr(description, "to_dict") else description or {})


def _config(name_or_folder: str | os.PathLike[str], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config with the options that override it, and the other options."""
    if isinstance(given := options.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(given), options
    later: dict[str, Any] = {
        name: options.pop(name) for name in ("dtype", "torch_dtype", "quantization_config") if name in options
    }
    later |= {name: options[name] for name in (*_HUB_OPTIONS, "gguf_file") if name in options}
    where: Any = {name: options[name] for name in _HUB_OPTIONS if name in options}
    source = given or maybe_load_adapters(name_or_folder, where)[1]  # an adapter names its base model
    config, unused = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options)
    return config, unused | later


def _model_class(config: Any, options: dict[str, Any]) -> Any:
    """The class that saved the checkpoint, or else a causal language model."""
    name = (config.architectures or [""])[0]
    remote = getattr(config, "auto_map", {}) if options.get("trust_remote_code") else {}
    for auto in ("AutoModelForCausalLM", *remote):
        if str(remote.get(auto)).endswith(f".{name}") and hasattr(transformers, auto):
            return getattr(transformers, auto)
    if "AutoModelForCausalLM" in remote or not hasattr(transformers, name):
        return transformers.AutoModelForCausalLM
    options.pop("code_revision", None)
    return getattr(transformers, name)
