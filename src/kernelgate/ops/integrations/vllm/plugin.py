"""The entry point that vLLM calls in each of its processes. See docs/running/vllm.md."""

import inspect
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

from torch import nn

from kernelgate.ops.integrations.serving import admission, layers
from kernelgate.ops.integrations.serving.server import DoesNotFit, Server
from kernelgate.ops.integrations.vllm import compilation, routers
from kernelgate.ops.integrations.vllm.experts import VllmExperts
from kernelgate.ops.integrations.vllm.linear import VllmLinearLayers

VLLM = Server("vLLM", oldest=(0, 36), tested=("0.36.0",))
# For some 4-bit layers, naming one is the only way to a layout that we read. Both repack FP8, which is then left.
_BACKENDS = {"auto", "humming", "marlin"}

_seen: WeakSet[nn.Module] = WeakSet()  # a loader may hand its work to another


def register() -> None:
    with VLLM.standing_aside_on_error():
        admission.require_a_backend()
        VLLM.require_a_recent_version()
        _serve_after_loading()


@cache
def _serve_after_loading() -> None:
    """Some loaders have a `load_model` of their own, so each is wrapped as it is made."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    if not hasattr(BaseModelLoader, "load_model"):
        raise DoesNotFit("its loaders have no load_model")
    initialize = BaseModelLoader.__init__

    @wraps(initialize)
    def initialize_and_wrap(loader: Any, *arguments: Any, **options: Any) -> None:
        initialize(loader, *arguments, **options)
        loader.load_model = _and_serve(loader.load_model)

    BaseModelLoader.__init__ = initialize_and_wrap


def _and_serve(load_model: Any) -> Any:
    @wraps(load_model)
    def load_and_serve(*arguments: Any, **options: Any) -> Any:
        model = load_model(*arguments, **options)
        with VLLM.standing_aside_on_error():
            if model not in _seen:
                _seen.add(model)
                # A draft model comes with the target's `vllm_config`, and a `model_config` of its own.
                given = inspect.signature(load_model).bind(*arguments, **options).arguments
                _serve(model, given["vllm_config"], given["model_config"])
        return model

    return load_and_serve


def _serve(model: nn.Module, config: Any, model_config: Any) -> None:
    """All that may fail comes before the first change to a layer."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    _require_a_plain_engine(config)
    linear = (VllmLinearLayers(base, model_config.dtype) for base in (LinearBase, ParallelLMHead))
    selection = layers.select(VLLM, model, [*linear, *_experts(model_config)])
    their_routers = routers.select(model, selection)
    why_not_early = _why_not_early(model, config, model_config, their_routers)
    overlap = VLLM.version in VLLM.tested and not _is_hand_tuned(model)
    if why_not_early:
        admission.forbid_early_start()
    compilation.prepare(config.compilation_config, selection.limits(), starts_early=not why_not_early)
    selection.serve(why_not_early)
    their_routers.serve(overlap)


def _experts(model_config: Any) -> list[layers.Kind]:
    if not model_config.is_moe:
        return []
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    return [VllmExperts(RoutedExperts, model_config.dtype)]


def _require_a_plain_engine(config: Any) -> None:
    from vllm import envs

    kernels, offload = config.kernel_config, config.offload_config
    if envs.VLLM_BATCH_INVARIANT:
        raise DoesNotFit("in batch-invariant mode, the kernel must not depend on the batch")
    if chosen := {kernels.linear_backend, *(kernels.linear_backend_per_quant or {}).values()} - _BACKENDS:
        raise DoesNotFit(f"a linear back end was chosen ({', '.join(sorted(chosen))})")
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise DoesNotFit("weights are offloaded")
    compilation.require_graphs_by_batch(config.compilation_config)
    admission.require_hopper(config.device_config.device_type)


def _why_not_early(model: nn.Module, config: Any, model_config: Any, their_routers: routers.Routers) -> str:
    """Kernels start early only among neighbours that are known to wait before they read: Inductor's, and attention.

    The dense kernels of Humming and Marlin are safe neighbours too, as they run between two limits. On Hopper neither
    asks to start early, and where Humming's does, it waits before it reads x.
    """
    if VLLM.version not in VLLM.tested:
        return f"vLLM {VLLM.version} has not been tested"
    if config.parallel_config.world_size_across_dp > 1:
        return "the model is on several GPUs"
    if model_config.is_moe and not routers.are_all_ours(model, their_routers):
        return "the model has experts, routers or shared experts that are vLLM's"
    if config.lora_config:
        return "LoRA is enabled"
    if not compilation.is_compiled(config.compilation_config):
        return "vLLM does not compile the model"
    if model_config.is_hybrid or model_config.is_attention_free or _is_hand_tuned(model):
        return "the model has kernels of its own"
    return ""


def _is_hand_tuned(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("vllm.models.") for module in model.modules())
