"""The screen of `ops.moe` and of the top-k before it, and the sanitizer's list of their kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from typing import Any

import torch
import torch.nn.functional as F

from kernel_checks.fp8_cases import activation_dtypes, synthetic_codes
from kernel_checks.routes import expect_route
from kernelgate import ops
from kernelgate.gates.screen import Case
from kernelgate.ops.experts import cuda, top_k
from kernelgate.ops.experts.block import Block
from kernelgate.ops.experts.plans import Launch, Plan, Sizes, Splits
from kernelgate.ops.linear.cuda import chip
from kernelgate.ops.linear.products import shapes

# Sizes that end inside a block of scales, and a width that is no multiple of 32.
RAGGED = Sizes(experts=12, top_k=4, hidden=336, inner=208)
QWEN = Sizes(experts=16, top_k=8, hidden=2048, inner=768)  # Qwen3-30B-A3B's, with fewer experts
TOKENS = (1, 5, 19, 70)  # the last is sorted, and crowds the experts


def _even(tokens: int, sizes: Sizes) -> torch.Tensor:
    return torch.rand(tokens, sizes.experts).argsort(1)[:, : sizes.top_k]


def _skewed(tokens: int, sizes: Sizes) -> torch.Tensor:
    """Most choices fall on two experts, and a token may choose one twice."""
    return (torch.rand(tokens, sizes.top_k) ** 6 * sizes.experts).int()


def _mostly_empty(tokens: int, sizes: Sizes) -> torch.Tensor:
    """Some tokens have no expert at all. The ids of none lie on both sides of the experts'."""
    ids, draws = _even(tokens, sizes), torch.rand(tokens, sizes.top_k)
    draws[-1, -1] = 1
    return torch.where(draws < 0.4, -1, torch.where(draws < 0.7, sizes.experts, ids))


ROUTINGS = {"even": _even, "skewed": _skewed, "mostly empty": _mostly_empty}


def cases(device: torch.device) -> Iterator[Case]:
    dtypes = activation_dtypes(device)
    kinds = cycle(product(dtypes, ("block", "row")))
    for number, (routing, tokens) in enumerate(product(ROUTINGS, TOKENS)):
        yield _against_float64(RAGGED, routing, tokens, *next(kinds), device, like_gpt_oss=number % 3 == 0)
    sizes = QWEN if device.type == "cuda" else QWEN._replace(hidden=512, inner=256)
    for tokens in (1, 8):
        case = _against_float64(sizes, "even", tokens, dtypes[-1], "block", device)
        yield case
        by_torch = partial(case.candidate, backend="torch")
        yield replace(case, claim="experts against torch", reference=by_torch, tolerance=3e-2, timed=True)
    if device.type == "cuda":  # each compiled top-k kernel. The CPU has none.
        for dtype, experts, sigmoid in product(top_k.DTYPES, (100, 250, 512), (False, True)):
            yield _top_k(dtype, experts, sigmoid, device)


def every_kernel(device: torch.device) -> Iterator[Case]:
    """Each compiled kernel on one small problem, whichever sizes it would be chosen for."""
    for dtype, plan in product(activation_dtypes(device), every_plan(device)):
        case = _against_float64(Sizes(3, 2, 160, 160), "mostly empty", 40, dtype, "block", device)
        yield replace(case, name=f"{plan}, {dtype}", candidate=partial(launch, plan))


def every_plan(device: torch.device) -> Iterator[Plan | Splits]:
    if chip(device).built_for >= (9, 0):
        yield Splits(1, 1)
    yield Plan(False, 8, Launch(16, 4, 2, prefetch_bytes=256), Launch(16, 4, 2))
    for rows, group_size in shapes(chip(device)):
        yield Plan(True, group_size, Launch(rows, 2, 2), Launch(rows, 2, 2))


def launch(
    plan: Plan | Splits, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stacks: Any
) -> torch.Tensor:
    (up, down), y = stacks, torch.empty_like(x)
    if not cuda.launch(x, Block(up, down, None, None, "silu", None), ids, weights, plan, y):
        raise RuntimeError(f"The kernel refused {plan}.")
    return y


def _stack(experts: int, n: int, k: int, scales: str, device: torch.device) -> tuple[Any, torch.Tensor]:
    """The weights, and their values. They are scaled so that outputs are about as large as inputs."""
    codes, factors, values = map(
        torch.stack, zip(*(synthetic_codes(n, k, device, scales) for _ in range(experts)), strict=True)
    )
    gain = 2.0 ** -round(float(values[0].norm(dim=1).mean().log2()))
    return ops.prepare_fp8(codes, factors * gain, copy=False), values * gain


def _against_float64(
    sizes: Sizes,
    routing: str,
    tokens: int,
    dtype: torch.dtype,
    scales: str,
    device: torch.device,
    like_gpt_oss: bool = False,
) -> Case:
    """gpt-oss has biases, a clamp and an activation of its own."""
    up, up_values = _stack(sizes.experts, 2 * sizes.inner, sizes.hidden, scales, device)
    down, down_values = _stack(sizes.experts, sizes.hidden, sizes.inner, scales, device)
    biases = [torch.randn(w.shape[:2], device=device).to(dtype) for w in (up, down) if like_gpt_oss]
    options: dict[str, Any] = {"activation": "gpt_oss", "limit": 1.5} if like_gpt_oss else {}

    def inputs() -> tuple[torch.Tensor, ...]:
        x, weights = torch.randn(tokens, sizes.hidden).to(dtype), torch.rand(tokens, sizes.top_k) + 0.2
        return tuple(
            tensor.to(device) for tensor in (x, ROUTINGS[routing](tokens, sizes).contiguous(), weights)
        )

    def reference(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *_: Any) -> torch.Tensor:
        """Every expert takes every token."""
        both = x.double() @ up_values.double().mT
        if like_gpt_oss:
            gate, other = (both + biases[0][:, None]).chunk(2, -1)
            gate, other = gate.clamp(max=1.5), other.clamp(-1.5, 1.5)
            hidden = gate * torch.sigmoid(1.702 * gate) * (other + 1)
        else:
            hidden = F.silu(both[..., : sizes.inner]) * both[..., sizes.inner :]
        outputs = hidden @ down_values.double().mT + (biases[1][:, None] if like_gpt_oss else 0)
        chosen = ids == torch.arange(sizes.experts, device=device)[:, None, None]
        return (outputs * (chosen * weights.double()).sum(-1, keepdim=True)).sum(0)

    def candidate(
        x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any, backend: str | None = None
    ) -> torch.Tensor:
        named = dict(zip(("up_bias", "down_bias"), stored[2:], strict=False))
        return ops.moe(x, stored[0], stored[1], ids, weights, **named, **options, backend=backend)

    expect_route(lambda: candidate(*inputs(), up, down, *biases), "experts")
    name = (
        f"{routing}, {tokens}×{sizes.hidden}×{sizes.inner}, {scales} scales{', as gpt-oss' if biases else ''}"
    )
    return Case(
        claim="against float64",
        name=f"{name}, {str(dtype).removeprefix('torch.')}",
        inputs=inputs,
        reference=reference,
        candidate=candidate,
        weights=(up, down, *biases),
        tolerance=_tolerance(dtype),
        timed=False,
    )


def _top_k(dtype: torch.dtype, experts: int, sigmoid: bool, device: torch.device) -> Case:
    """Multiples of 1/8 give many ties, and no other scores so close that FP32 could order them wrongly."""
    tokens, rule = 7, top_k.Rule(8, sigmoid=sigmoid, factor=2.5)

    def inputs() -> tuple[torch.Tensor, ...]:
        logits, padding = (torch.randint(-32, 32, (tokens, experts)) / 8).to(dtype), torch.arange(tokens) == 2
        biases = [torch.randint(-2, 3, (experts,)) / 8] if sigmoid else []
        return tuple(tensor.to(device) for tensor in (logits, padding, *biases))

    def reference(logits: torch.Tensor, padding: torch.Tensor, *bias: torch.Tensor) -> tuple[Any, ...]:
        scores = logits.double().sigmoid() if sigmoid else logits.double().softmax(1)
        ids = (scores + sum(bias)).argsort(dim=1, descending=True, stable=True)[:, : rule.top_k]
        weights = rule.factor * F.normalize(scores.gather(1, ids), p=1)
        return weights.masked_fill(padding[:, None], 0), ids.int().masked_fill(padding[:, None], -1)

    def candidate(logits: torch.Tensor, padding: torch.Tensor, bias: Any = None) -> tuple[Any, ...]:
        return top_k.choose(logits, rule._replace(bias=bias), padding)

    scoring = "sigmoid and bias" if sigmoid else "softmax"
    return Case(
        claim="against float64",
        name=f"top-k of {experts}, {scoring}, {str(dtype).removeprefix('torch.')}",
        inputs=inputs,
        reference=reference,
        candidate=candidate,
        tolerance=1e-5,
        timed=False,
    )


def _tolerance(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """One rounding of the result, and many small ones of down's inputs, which scale with the token's largest result.

    In FP32 the sums' own errors are larger: 2^-22 of |x||w| in each projection, which is about √K times a result.
    """
    step = max(torch.finfo(dtype).eps, 2.0**-17)
    return lambda expected, *_: step * (expected.abs() + expected.abs().amax(dim=1, keepdim=True))
