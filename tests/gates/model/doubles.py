"""Arms whose "kernel" is torch's own linear, with a chosen flaw."""

import copy
import time
from collections import Counter
from contextlib import contextmanager

import torch
import transformers

from kernelgate.gates.model.arms import Arms

_counters = []
SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, **HEADS),
    "gpt2": transformers.GPT2Config(vocab_size=97, n_embd=32, n_layer=2, n_head=4, initializer_range=0.5),
    "sliding": transformers.MistralConfig(**SIZES, **HEADS, sliding_window=6),
}


def tiny_model(kind):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).eval().requires_grad_(False)


def greedy(model, prompt, count):
    """With no cache at all."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@contextmanager
def count_routes():
    _counters.append(Counter())
    yield _counters[-1]
    _counters.pop()


def arms(
    model,
    route: str = "kernel",
    decode_gain: float = 1.0,
    sleep: float = 0.0,
    control_sleep: float = 0.0,
    cliff: int | None = None,
):
    def kernel(layer, inputs, output):
        for counter in _counters:
            counter[route] += 1
        time.sleep(1 if cliff and output.shape[0] * output.shape[1] >= cliff else sleep)
        return output * decode_gain if output.shape[1] == 1 else output

    candidate = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    candidate.model.layers[0].mlp.down_proj.register_forward_hook(kernel)
    model.register_forward_pre_hook(lambda *_: time.sleep(control_sleep))
    return Arms(control=model, candidate=candidate, count_routes=count_routes)
