"""The screen of the FP8 kernels beyond 8 tokens, and the sanitizer's list of every kernel."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from kernelgate import ops
from kernelgate.extension.fp8_cases import activation_dtypes, activations, against_float64, synthetic
from kernelgate.gates.screen import Case
from kernelgate.ops import fp8_cuda, fp8_division, fp8_plans
from kernelgate.ops.weights import EXPONENT_BIAS

# The most tokens of each range, which the policy gives a floor of its own.
RANGES = {16: "up to 16 tokens", 64: "17 to 64 tokens", 256: "65 to 256 tokens", 4096: "prefill"}
# For a GPU and for the CPU: the timed layers, and the batches that are timed whatever the routes are.
LAYERS = {"cuda": ((4096, 4096), (1536, 4096)), "cpu": ((1024, 1024),)}
BATCHES = {"cuda": (16, 32, 64, 128, 256, 1024), "cpu": (32, 128, 512)}
CPU_CHANGES = (4, 6, 8)  # the last batch that streams, by the dtype and the processor
# M, N, K, the kind of scales, and whether the weight is in place. Each ends inside a tile in every direction.
EDGES = (
    (3, 131, 272, "row", True),
    (9, 200, 1000, "block", False),
    (15, 2100, 1168, "block", True),
    (19, 131, 4496, "row", False),
    (45, 1100, 1104, "block", True),
    (70, 1540, 523, "block", False),
    (139, 264, 2064, "row", True),
)
PREFILL = (4100, 136, 523)  # which every GPU dequantises
CUT = (771, 3900, 1168)  # which takes two launches on a Hopper with 132 SMs


def cases(device: torch.device) -> Iterator[Case]:
    dtypes = activation_dtypes(device)
    for n, k in LAYERS[device.type]:
        weight, dense = synthetic(n, k, device, scales="block")
        if (
            device.type == "cuda"
        ):  # a CPU is timed in FP32: with AMX, torch's BF16 would fail every good build
            dense = dense.to(dtypes[-1])
        changes = _changes_of_route(n, k, weight.device)
        for m in sorted({*BATCHES[device.type], *changes, *(m + 1 for m in changes)}):
            yield _against_dense(m, weight, dense)
        for m in changes:
            yield _one_more_token(m, weight, dense.dtype)
    for number, (m, n, k, scales, in_place) in enumerate(EDGES):
        dtype, (weight, dense) = (
            dtypes[number % len(dtypes)],
            synthetic(n, k, device, scales=scales, in_place=in_place),
        )
        name = f"{scales} scales{', in place' * in_place}"
        yield against_float64(name, weight, dense, "plain", m, dtype, torch.randn(n, device=device).to(dtype))
    if device.type == "cuda":
        m, n, k = CUT  # in place and in FP16, no GPU dequantises it
        weight, dense = synthetic(n, k, device, scales="row", in_place=True)
        bias = torch.randn(n, device=device).half()
        yield against_float64("row scales, in place", weight, dense, "plain", m, torch.float16, bias)
        m, n, k = PREFILL
        for scales, dtype in zip(("block", "row"), (dtypes[0], dtypes[-1]), strict=True):
            yield against_float64(
                f"{scales} scales", *synthetic(n, k, device, scales=scales), "dequantized", m, dtype, None
            )


def _changes_of_route(n: int, k: int, device: torch.device) -> list[int]:
    """Each batch after which another kernel takes over, or a call needs a second block or a second launch."""
    if device.type == "cpu":
        return list(CPU_CHANGES)
    chip, changes = fp8_cuda.chip(device), [fp8_plans.TILE_TOKENS]
    for m in range(changes[0] + 1, max(RANGES)):
        if fp8_division.dequantizes(m + 1, n, k, chip):
            return [*changes, m]
        before, after = (fp8_plans.plan(tokens, n, k, chip) for tokens in (m, m + 1))
        launches, next_launches = (len(fp8_division.launches(tokens, n, k, chip)) for tokens in (m, m + 1))
        if before.kernel != after.kernel or m == 2 * fp8_plans.TILE_TOKENS or launches != next_launches:
            changes.append(m)
    return changes


def _against_dense(m: int, weight: Any, dense: torch.Tensor) -> Case:
    n, k = weight.shape
    return Case(
        claim=next(name for most, name in RANGES.items() if m <= most),
        name=f"{m}×{n}×{k}",
        inputs=partial(activations, m, k, dense.dtype, dense.device),
        reference=lambda x, weight, dense: torch.nn.functional.linear(x, dense),
        candidate=lambda x, weight, dense: ops.fp8_linear(x, weight),
        weights=(weight, dense),
        tolerance=1e-2,
        bytes_read=n * k,
    )


def _one_more_token(m: int, weight: Any, dtype: torch.dtype) -> Case:
    n, k = weight.shape
    return Case(
        claim="one more token",
        name=f"{m + 1} against {m}, {n}×{k}",
        inputs=partial(activations, m + 1, k, dtype, weight.device),
        reference=lambda x, weight: ops.fp8_linear(x[:m], weight),
        candidate=lambda x, weight: ops.fp8_linear(x, weight)[:m],
        weights=(weight,),
        tolerance=1e-2,
        bytes_read=n * k,
    )


def every_kernel(device: torch.device) -> Iterator[Case]:
    """Each compiled kernel on one small, ragged problem, whichever sizes it would be chosen for."""
    m, n, k = 19, 131, 1168
    for dtype, in_place in product(activation_dtypes(device), (False, True)):
        weight, dense = synthetic(n, k, device, in_place=in_place)
        weight = replace(
            weight, prescaled=weight.scales * EXPONENT_BIAS
        )  # as a model's layer has it, in place too
        case = against_float64("", weight, dense, "plain", m, dtype, torch.randn(n, device=device).to(dtype))
        # In place, a kernel that can split the columns does. Packed, it goes round its pipeline instead.
        for plan in fp8_plans.candidates(m, n, k, fp8_cuda.chip(weight.device)):
            if plan.kernel == fp8_plans.Kernel.STREAMING or plan.splits == (4 if in_place else 1):
                name = f"{plan.kernel.name.lower()} {plan[1:]}{', in place' * in_place}, {dtype}"
                yield replace(case, name=name, candidate=partial(_launch, plan))
    m, n, k = PREFILL
    for dtype in activation_dtypes(device):
        yield against_float64("prefill", *synthetic(n, k, device), "dequantized", m, dtype, None)


def _launch(plan: fp8_plans.Plan, x: torch.Tensor, weight: Any, bias: torch.Tensor) -> torch.Tensor:
    if plan.tokens == fp8_plans.TILE_TOKENS:
        fp8_cuda.launch(x, weight, bias, plan, prescaled=True)
    return fp8_cuda.launch(x, weight, bias, plan)
