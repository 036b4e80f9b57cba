"""A Llama-8B layer with 4-bit weights and BF16 activations."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from cases import FP4_FORMATS, LLAMA_SHAPES, fp4_weight, fp8_weight, require_agreement
from gpu import GPU, Contender, race
from report import OURS, Table

from kernelgate import ops
from kernelgate.ops.linear import fp4_cuda
from kernelgate.ops.linear.cuda import chip

TOKENS = (1, 4, 8, 16, 32, 64)


def _contenders(m: int, w: Any, fp8: ops.FP8Weight, peers: list[str]) -> dict[str, Contender]:
    from yardstick import read

    x, dense = torch.randn(m, w.shape[1], dtype=torch.bfloat16, device=GPU), w.dequantize(torch.bfloat16)
    if (decision := ops.explain(x, w)).route == "torch":
        raise RuntimeError(f"No kernel of ours would be timed: {decision.reason}.")
    contenders: dict[str, Contender] = {
        OURS: (ops.linear, (x, w), w.nbytes),
        "cuBLAS BF16": (F.linear, (x, dense), dense.nbytes),
    }
    if "marlin" in peers:
        import marlin

        contenders["Marlin"] = marlin.fp4_linear(x, w)
    for name, (call, arguments, _) in contenders.items():
        require_agreement(f"{name} at {m}×{w.shape}", call(*arguments), F.linear(x, dense))
    return contenders | {
        "our FP8": (ops.linear, (x, fp8), fp8.nbytes),
        "a pure read": (read, (w.packed.new_ones(w.nbytes),), w.nbytes),
    }


def dense(peers: list[str]) -> Iterator[Table]:
    for kind in FP4_FORMATS:
        weights = [(fp4_weight(shape, kind, GPU), fp8_weight(*shape, GPU.type)) for shape in LLAMA_SHAPES]
        rows = {}
        for m in TOKENS:
            times = [race(_contenders(m, *pair, peers)) for pair in weights]
            rows[str(m)] = {name: sum(each[name] for each in times) for name in times[0]}
        yield Table(f"{kind}, a Llama-8B layer, summed", rows, by_batch=True)


def _launch(plan: Any, x: torch.Tensor, w: Any) -> torch.Tensor:
    return fp4_cuda.launch(x, w, None, plan, x.new_empty(len(x), w.shape[0]))


def plans(peers: list[str]) -> Iterator[Table]:
    """The planner's choice beside every kernel, for each projection."""
    for kind, shape in product(FP4_FORMATS, LLAMA_SHAPES):
        w, rows = fp4_weight(shape, kind, GPU), {}
        for m in TOKENS:
            x = torch.randn(m, shape[1], dtype=torch.bfloat16, device=GPU)
            contenders: dict[str, Contender] = {OURS: (ops.linear, (x, w), w.nbytes)}
            for plan in fp4_cuda.every_plan(m, *shape, chip(x.device), warps=8):
                require_agreement(f"{plan} at {m}×{w.shape}", _launch(plan, x, w), ops.linear(x, w))
                contenders[str(plan)] = partial(_launch, plan), (x, w), w.nbytes
            rows[str(m)] = race(contenders)
        yield Table(f"Plans for {kind}, {shape[0]}×{shape[1]}", rows, by_batch=True)
