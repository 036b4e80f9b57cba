"""One layer's routed experts, in block FP8 or 4 bits, with BF16 activations, SiLU and even routing."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from itertools import cycle, product
from statistics import geometric_mean
from typing import Any

import torch
from cases import fp4_weight, require_agreement
from gpu import GPU
from report import OURS, Table

from kernelgate import ops
from kernelgate.ops.experts import cuda, plans
from kernelgate.ops.experts.block import Block
from kernelgate.ops.experts.plans import Launch, Plan, Sizes, Splits
from kernelgate.ops.linear.cuda import chip
from kernelgate.timing import calls

MODELS = {
    "Qwen3-30B-A3B": Sizes(128, 8, 2048, 768),
    "Qwen3.5-35B": Sizes(256, 8, 2048, 512),
    "Qwen3-Next": Sizes(512, 10, 2048, 512),
    "DeepSeek V3 at TP8": Sizes(256, 8, 7168, 256),
    "GLM-5 at TP8": Sizes(256, 8, 6144, 256),
    "DeepSeek V4 Flash at TP4": Sizes(256, 6, 4096, 512),
}
FP4_MODELS = {
    "DeepSeek V4 Flash at TP4": (MODELS["DeepSeek V4 Flash at TP4"], "MXFP4"),
    "Qwen3.5-35B": (MODELS["Qwen3.5-35B"], "NVFP4"),
    "gpt-oss-120b": (Sizes(128, 4, 2880, 2880), "MXFP4"),
}
TOKENS = (1, 2, 4, 8, 16, 32, 64, 256)
DISTINCT = 8  # FP8 experts whose codes differ, since quantising hundreds takes long. All their scales do
MONO_MOE, MONO_MOE_MODEL, MONO_MOE_TOKENS = "MonoMoE, with its top-k", "Qwen3.5-35B", 8
READ_BYTES = 2 << 30
LAYERS = 12  # each call of a sample has weights and a routing of its own


def cold_layers(sizes: Sizes, kind: str = "FP8") -> list[tuple[Any, Any]]:
    def stack(n: int, k: int) -> Any:
        if kind != "FP8":
            return fp4_weight((sizes.experts, n, k), kind, GPU)
        codes, scales = ops.quantize_fp8(torch.randn(DISTINCT * n, k, device=GPU) / k**0.5)
        codes, scales = (tensor.repeat(sizes.experts // DISTINCT, 1) for tensor in (codes, scales))
        scales = scales * torch.empty_like(scales).uniform_(1.1, 1.9)
        return ops.prepare_fp8(codes.view(-1, n, k), scales.unflatten(0, (sizes.experts, -1)), copy=False)

    up, down = stack(2 * sizes.inner, sizes.hidden), stack(sizes.hidden, sizes.inner)
    return [(up.clone(), down.clone()) for _ in range(LAYERS)]


def arguments_of(tokens: int, sizes: Sizes, layers: list[tuple[Any, Any]]) -> list[tuple[Any, ...]]:
    def one(up: Any, down: Any) -> tuple[Any, ...]:
        weights, ids = torch.rand(tokens, sizes.experts, device=GPU).topk(sizes.top_k)
        x = torch.randn(tokens, sizes.hidden, dtype=torch.bfloat16, device=GPU)
        return x, up, down, ids.int(), weights / weights.sum(1, keepdim=True)

    return [one(*layer) for layer in layers]


def _as_many_bytes(copies: list[tuple[Any, ...]]) -> list[tuple[torch.Tensor]]:
    """For each call. Large ones take turns on a few buffers, which the others have long pushed out of the cache."""
    _, up, down, *_ = copies[0]
    sizes = [len(ids.unique()) * (up.nbytes + down.nbytes) // up.shape[0] for *_, ids, _ in copies]
    count = min(len(copies), max(2, READ_BYTES // max(sizes)))
    buffers = [up.packed.new_ones(max(sizes)) for _ in range(count)]
    return [(buffer[:size],) for buffer, size in zip(cycle(buffers), sizes)]


def _times(model: str, sizes: Sizes, kind: str, peers: list[str]) -> dict[int, dict[str, float]]:
    """By the number of tokens and the contender."""
    from yardstick import read

    layers, times = cold_layers(sizes, kind), {}
    if "marlin" in peers:
        import marlin

        marlin_moe, tensors = marlin.experts(*layers[0])
        repacked = [deepcopy(tensors) for _ in layers]
    if with_mono_moe := "monomoe" in peers and (model, kind) == (MONO_MOE_MODEL, "FP8"):
        import monomoe

        mono_moe, interleaved = monomoe.experts(GPU), [monomoe.interleaved(up) for up, _ in layers]
    for tokens in TOKENS:
        copies = arguments_of(tokens, sizes, layers)
        contenders: dict[str, Any] = {OURS: (ops.moe, copies)}
        if "vllm" in peers and kind == "FP8":
            import vllm_peers

            contenders["vLLM's Triton"] = vllm_peers.triton_moe, copies
        if "marlin" in peers:
            pairs = zip(copies, repacked, strict=True)
            contenders["Marlin"] = (
                marlin_moe,
                [(x, ids, weights, own) for (x, _, _, ids, weights), own in pairs],
            )
        if with_mono_moe and tokens <= MONO_MOE_TOKENS:
            contenders[MONO_MOE] = mono_moe, list(map(monomoe.arguments, copies, interleaved))
        if (decision := ops.explain(*copies[0][:2])).route == "torch":
            raise RuntimeError(f"No kernel of ours would be timed: {decision.reason}.")
        expected = ops.moe(*copies[0], backend="torch")
        for name, (kernel, arguments) in contenders.items():
            require_agreement(f"{name} for {model} at {tokens} tokens", kernel(*arguments[0]), expected)
        contenders["a pure read"] = read, _as_many_bytes(copies)
        times[tokens] = calls.race(contenders, GPU)
    return times


def _tables(title: str, times: dict[str, dict[int, dict[str, float]]]) -> Iterator[Table]:
    """A pure read's time over ours is the share of its speed that we reach."""
    means, alone = {}, {}
    for tokens in TOKENS:
        rows = {model: own[tokens] for model, own in times.items()}
        if MONO_MOE in (row := rows.get(MONO_MOE_MODEL, {})):
            alone[str(tokens)] = {OURS: row[OURS], MONO_MOE: row.pop(MONO_MOE)}
        yield (table := Table(f"{title}, M={tokens}", rows))
        means[str(tokens)] = {
            name: geometric_mean(row[name] for row in rows.values()) for name in (OURS, *table.peers)
        }
    if alone:
        yield Table(f"{title} of {MONO_MOE_MODEL}, by tokens", alone, by_batch=True)
    yield Table(f"{title}, geometric means by tokens", means, by_batch=True)


def fp8(peers: list[str]) -> Iterator[Table]:
    return _tables(
        "FP8 experts", {model: _times(model, sizes, "FP8", peers) for model, sizes in MODELS.items()}
    )


def fp4(peers: list[str]) -> Iterator[Table]:
    times = {
        f"{model}, {kind}": _times(model, sizes, kind, peers) for model, (sizes, kind) in FP4_MODELS.items()
    }
    return _tables("4-bit experts", times)


def _others(plan: Plan) -> Iterator[Plan]:
    """Plans that differ from this one in one launch."""
    for rows, splits, tiles in product((16, 32), (1, 2, 4, 8, 16), (1, 2, 4)):
        if splits * tiles <= 16:
            launch = Launch(rows, splits * tiles, splits)
            yield plan._replace(up=launch)
            if plan.sorts:
                yield plan._replace(down=launch)
    for warps, splits in () if plan.sorts else product((8, 16, 32), (1, 2, 3)):
        yield plan._replace(down=Launch(16, warps, splits))


def _persistent(sizes: Sizes) -> Iterator[Splits]:
    most = plans.most_splits(sizes)
    for up, down in product((1, 2, 4, 8, 16), (1, 2, 4)) if chip(GPU).built_for >= (9, 0) else ():
        if up <= most.up and down <= most.down:
            yield Splits(up, down)


def _launch(
    plan: Plan | Splits, x: torch.Tensor, up: Any, down: Any, ids: torch.Tensor, weights: torch.Tensor
) -> None:
    block = Block(up, down, None, None, "silu", None)
    if not cuda.launch(x, block, ids, weights, plan, torch.empty_like(x)):
        cuda.run(x, block, ids, weights)


def regret(peers: list[str]) -> Iterator[Table]:
    """Shows where the planner's rules miss on this GPU, and what they should have chosen."""
    for model, sizes in MODELS.items():
        layers, rows = cold_layers(sizes), {}
        for tokens in TOKENS:
            copies, separate = arguments_of(tokens, sizes, layers), plans.plan(tokens, sizes, chip(GPU))
            others = separate, *_others(separate), *_persistent(sizes)
            contenders = {plan: (partial(_launch, plan), copies) for plan in others}
            times = calls.race(contenders | {OURS: (ops.moe, copies)}, GPU, rounds=4)
            best = min(others, key=times.__getitem__)
            rows[f"M={tokens}: {best.up}, {best.down}"] = {OURS: times[OURS], "the best": times[best]}
        yield Table(f"Plans for {model}, and the best one for up and down", rows)
