"""`accelerate` and `from_pretrained`: converting a model, with what transformers and PEFT need around it."""

import os
import sys
import warnings
from typing import Any

from torch import nn

from kernelgate.ops.integrations import peft
from kernelgate.ops.integrations.transformers import dense_layers, lost_scales
from kernelgate.ops.nn.convert import convert
from kernelgate.ops.nn.report import Report
from kernelgate.ops.routing import CHOSEN_TORCH

OLDEST_TRANSFORMERS = (5, 17)


def accelerate(model: nn.Module, *, fp8: bool = False, backend: str | None = None) -> Report:
    """Changes the model in place, or not at all if it raises. `fp8=True` quantises its dense layers first."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The model is a {type(model).__name__}. Pass a torch module, such as a pipeline's .model."
        )
    lost_scales.check_weights(model)
    keep_dense = dense_layers.dense_by_checkpoint(model) | dense_layers.must_stay_dense(model)
    keep_dense |= peft.adapter_layers(model)
    if not _uses_current_transformers():
        return convert(model, fp8, backend, keep_dense, {})

    from kernelgate.ops.integrations.transformers import experts, saving

    report = convert(model, fp8, backend, keep_dense, experts.quantisable_stacks(model))
    experts.use_kernel(model)
    experts.correct_routes(model, report)
    saving.give_quantizers(model)
    return report


def _uses_current_transformers() -> bool:
    """With an older one a model's linear layers are still converted, and it saves their values."""
    if "transformers.core_model_loading" not in sys.modules:  # which came with transformers 5
        return False
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) >= OLDEST_TRANSFORMERS


def from_pretrained(name_or_folder: str | os.PathLike[str], *, fp8: bool = False, **options: Any) -> Any:
    """Takes the options of transformers' `from_pretrained`. Quantised weights keep their size.

    `fp8=True` quantises a dense model.
    """
    try:
        from kernelgate.ops.integrations.transformers import pretrained
    except ImportError as error:
        raise ImportError(
            f"ops.from_pretrained needs transformers 5.17 or later ({error}). Install kernelgate-ops[transformers]."
        ) from error

    model, info, still_to_quantise = pretrained.load(name_or_folder, fp8, dict(options))
    report = accelerate(model, fp8=still_to_quantise)
    if chosen := options.get("experts_implementation"):
        model.set_experts_implementation(chosen)
    for reason in {d.reason for d in report.quantized.values() if d.route == "torch" and d != CHOSEN_TORCH}:
        warnings.warn(
            f"Quantised layers will expand their weights at every call, which is slow: {reason}. "
            "A V100 needs dtype=torch.float16, and any GPU a 16-bit dtype. model.dequantize() expands them once.",
            stacklevel=2,
        )
    return (model, info) if options.get("output_loading_info") else model
