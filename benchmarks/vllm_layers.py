"""Loads a few of vLLM's layers with dummy weights, as its worker would load a model, so that the plugin sees them."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from gpu import GPU
from vllm_engine import OFFLINE


class LayersAlone(torch.nn.Module):
    """The least that vLLM takes for a model. A subclass makes the layers, from `vllm_config` and `prefix`."""

    def forward(self, input_ids: Any, positions: Any) -> None: ...

    def embed_input_ids(self, input_ids: Any) -> None: ...

    def compute_logits(self, hidden_states: Any) -> None: ...


@cache
def _start_a_worker() -> None:
    os.environ.update(OFFLINE)
    from vllm import distributed
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    load_general_plugins()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig(GPU.type))):
        distributed.init_distributed_environment(
            1, 0, f"file://{tempfile.mkdtemp()}/store", 0, backend="gloo"
        )
        distributed.initialize_model_parallel()
    init_workspace_manager(torch.empty(0, device=GPU).device)


def loaded(
    model: type[LayersAlone],
    settings: dict[str, Any],
    backends: dict[str, str],
    quantization_config: dict[str, Any] | None = None,
) -> Any:
    """`settings` are for config.json, `backends` for vLLM's `KernelConfig`, and the last is the engine's option."""
    _start_a_worker()
    from vllm import ModelRegistry
    from vllm.config import DeviceConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.config.quantization import resolve_quantization_config
    from vllm.model_executor.model_loader import get_model

    ModelRegistry.register_model(model.__name__, model)
    with tempfile.TemporaryDirectory() as folder:
        settings = settings | {"architectures": [model.__name__], "model_type": "llama"}
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = VllmConfig(
            model_config=ModelConfig(
                folder,
                dtype="bfloat16",
                skip_tokenizer_init=True,
                quantization_config=resolve_quantization_config(None, quantization_config),
            ),
            device_config=DeviceConfig(GPU.type),
            load_config=LoadConfig(load_format="dummy"),
        )
        for name, backend in backends.items():
            setattr(config.kernel_config, name, backend)
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)


def is_served(layer: Any) -> bool:
    return hasattr(layer.quant_method, "servers_apply")
