"""Spreads the routing of a Qwen3 mixture with dummy weights in vLLM, and counts the experts that its steps choose.

vLLM's dummy weights are the same in every layer, and nothing keeps its tokens' hidden states apart. Here each token's
embedding outweighs all that the layers add, and each router is drawn afresh. So tokens choose evenly and independently,
which touches at least as many experts as a trained router does on average. No kernel is added to a step.
"""

import statistics
from functools import partial

EMBEDDING_SIZE = 4096  # a layer with dummy FP8 weights adds about 10
# For each batch and layer, the ids in the last CUDA graph that was captured, which is the one that decodes.
_ids: dict[int, dict] = {}


def spread_dummy_routing() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    # Given only its name, vLLM imports it in another process too.
    ModelRegistry.register_model(Qwen3MoeForCausalLM.__name__, Qwen3MoeForCausalLM)

    @register_model_loader("dummy")
    class Loader(DummyModelLoader):
        def load_weights(self, model, model_config) -> None:
            super().load_weights(model, model_config)
            _spread(model.model)


def _spread(model) -> None:
    import torch

    embeddings = model.embed_tokens.weight.data
    generator = torch.Generator(embeddings.device).manual_seed(0)
    embeddings.normal_(std=EMBEDDING_SIZE, generator=generator)
    for number, layer in enumerate(model.layers):
        size_of_input = layer.post_attention_layernorm.weight.float().norm().item()
        layer.mlp.gate.weight.data.normal_(std=1 / size_of_input, generator=generator)
        layer.mlp.experts.router.set_capture_fn(partial(_keep, number))


def _keep(layer: int, ids) -> None:
    """While a graph's tensor is held, no later kernel of that graph gets its memory."""
    import torch

    if torch.cuda.is_current_stream_capturing():
        _ids.setdefault(len(ids), {})[layer] = ids


def experts_in_last_step(batch: int) -> float:
    """The mean over the layers. A hidden state that is NaN would show as few experts."""
    import torch

    torch.cuda.synchronize()
    chosen = torch.stack(list(_ids[batch].values())).flatten(1).tolist()
    return statistics.mean(len(set(ids) - {-1}) for ids in chosen)
