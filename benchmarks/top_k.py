"""What a mixture's step holds beside its routed experts: the router's top-k, a shared expert, and the output head."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gpu
import torch
import torch.nn.functional as F
from cases import require_agreement
from experts import MODELS, arguments_of, cold_layers
from gpu import GPU
from report import OURS, Table

from kernelgate import ops
from kernelgate.ops.experts.top_k import Rule, choose
from kernelgate.ops.native.modules import native
from kernelgate.timing import calls

SOFTMAX_MODELS = ("Qwen3-30B-A3B", "Qwen3-Next")  # with the fewest experts, and the most
SHARED_MODELS = ("Qwen3.5-35B", "DeepSeek V3 at TP8")  # whose shared expert is as large as the others
TOKENS = (1, 4, 8, 32)
# Heads of public models, whole or split, and the extremes of such shapes.
HEADS = {
    1024: (32776, 151936, 262144),
    1536: (65536,),
    2048: (49152, 151936, 248320),
    2880: (201088,),
    3072: (100352,),
    4096: (37984, 128256, 151936),
    5120: (151936,),
    5376: (262144,),
    7168: (129280,),
    8192: (32776, 131072),
}  # N by K

Choice = tuple[torch.Tensor, torch.Tensor]  # weights and ids


def _vllms(logits: torch.Tensor, rule: Rule, padding: torch.Tensor) -> Choice:
    from vllm import _custom_ops

    weights = logits.new_empty((len(logits), rule.top_k), dtype=torch.float32)
    ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    _custom_ops.topk_softmax(weights, ids, sources, logits, rule.renormalize, is_padding=padding)
    return weights, ids


def _layer(
    top_k: Callable[..., Choice] | None,
    x: torch.Tensor,
    router: torch.Tensor,
    stacks: tuple[Any, Any],
    padding: torch.Tensor,
    known: Choice,
    early: bool = False,
) -> torch.Tensor:
    """From the router's product on. Unless `early`, our kernels overlap only each other, as in a server's mixture."""
    module = native(x.device)
    module.allow_early_start(early)
    try:
        logits = F.linear(x, router)
        weights, ids = top_k(logits, Rule(known[1].shape[1]), padding) if top_k else known
        return ops.moe(x, *stacks, ids, weights)
    finally:
        module.allow_early_start(True)


def _routed(model: str, peers: list[str]) -> Table:
    sizes, ours = MODELS[model], partial(choose, overlap=True)
    contenders = {
        OURS: partial(_layer, ours),
        **({"vLLM's top-k": partial(_layer, _vllms)} if "vllm" in peers else {}),
        "ours, with no overlap": partial(_layer, choose),
        "ours, overlapping the router too": partial(_layer, ours, early=True),
        "no top-k": partial(_layer, None),
    }
    layers, rows = cold_layers(sizes), {}
    for tokens in TOKENS:
        copies, padding = [], torch.zeros(tokens, dtype=torch.bool, device=GPU)
        for stacks in layers:
            x = torch.randn(tokens, sizes.hidden, dtype=torch.bfloat16, device=GPU)
            router = torch.randn(sizes.experts, sizes.hidden, dtype=x.dtype, device=GPU) / sizes.hidden**0.5
            copies.append((x, router, stacks, padding, choose(F.linear(x, router), Rule(sizes.top_k))))
        expected = _layer(None, *copies[0])
        for name, layer in contenders.items():
            require_agreement(f"{name} for {model} at {tokens} tokens", layer(*copies[0]), expected)
        rows[str(tokens)] = calls.race({name: (layer, copies) for name, layer in contenders.items()}, GPU)
    return Table(f"{model}'s router, top-k and FP8 experts, by tokens", rows, by_batch=True)


def _shared(model: str) -> Table:
    """As vLLM runs it, on a second stream, beside what taking it over would give: one more choice of each token."""
    from vllm import _custom_ops  # noqa: F401  (it registers torch.ops._C)

    sizes, side, module = MODELS[model], torch.cuda.Stream(), native(GPU)

    def beside(x: torch.Tensor, up: Any, down: Any, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            hidden = x.new_empty(len(x), sizes.inner)
            torch.ops._C.silu_and_mul(hidden, ops.linear(x, up[0]))
            shared = ops.linear(hidden, down[0])
        routed = ops.moe(x, up, down, ids, weights)
        torch.cuda.current_stream().wait_stream(side)
        return routed + shared

    def alone(*arguments: Any) -> torch.Tensor:
        return ops.moe(*arguments).add_(1)  # a model has a kernel here in any case

    layers, rows = cold_layers(sizes), {}
    module.allow_early_start(False)
    try:
        for tokens in TOKENS:
            copies = arguments_of(tokens, sizes, layers)
            with_it = [
                (*rest, F.pad(ids, (0, 1)), F.pad(weights, (0, 1), value=1)) for *rest, ids, weights in copies
            ]
            require_agreement(f"{model} at {tokens} tokens", beside(*copies[0]), ops.moe(*with_it[0]))
            contenders = {
                OURS: (beside, copies),
                "as one more choice": (alone, with_it),
                "without it": (alone, copies),
            }
            rows[str(tokens)] = calls.race(contenders, GPU)
    finally:
        module.allow_early_start(True)
    return Table(f"{model}'s routed and shared FP8 experts, by tokens", rows, by_batch=True)


def _heads(tokens: int) -> Table:
    rows = {}
    for n, k in ((n, k) for k, heights in HEADS.items() for n in heights):
        contenders = gpu.bf16_contenders(tokens, n, k)
        forced, (_, arguments, nbytes) = partial(ops.bf16_linear, backend="cutedsl"), contenders[OURS]
        require_agreement(f"The head at {tokens}×{n}×{k}", forced(*arguments), F.linear(*arguments))
        rows[f"{n}×{k}"] = gpu.race(contenders | {OURS: (forced, arguments, nbytes)}, between=True)
    return Table(f"BF16 output heads, M={tokens}, with a kernel between calls", rows)


def suite(peers: list[str]) -> Iterator[Table]:
    for model in SOFTMAX_MODELS:
        yield _routed(model, peers)
    yield from map(_heads, (1, 8, 16))
    if "vllm" in peers:
        yield from map(_shared, SHARED_MODELS)
