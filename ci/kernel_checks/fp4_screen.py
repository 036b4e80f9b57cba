"""The screen of the kernels for MXFP4 and NVFP4, and the sanitizer's list of them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from typing import Any

import torch
import torch.nn.functional as F

from kernel_checks.experts_screen import every_plan, launch
from kernel_checks.four_bits import values_of
from kernel_checks.fp8_cases import LARGEST_ACTIVATION, activation_dtypes, activations
from kernel_checks.routes import expect_route
from kernelgate import ops
from kernelgate.gates.screen import Case
from kernelgate.ops.formats.fp4_tiles import TILINGS, Tiling, tiled
from kernelgate.ops.linear import fp4_cuda, fp4_tiled
from kernelgate.ops.linear.cuda import chip

# name: (the codes that share a scale, its type, how many of its bytes are admitted)
FORMATS = {"MXFP4": (32, torch.float8_e8m0fnu, 253), "NVFP4": (16, torch.float8_e4m3fn, 127)}
# (M, N, K in the least widths that a kernel takes). Most end inside a step and a block, on either side of 8 tokens.
SIZES = (
    (1, 1, 1),
    (1, 131, 13),
    (5, 71, 9),
    (8, 64, 8),
    (9, 7, 5),
    (19, 197, 11),
    (200, 70, 3),
    (2, 256, 90),
)
TILED_SIZES = ((1, 192, 320), (3, 64, 2368), (8, 4352, 4096))  # (M, N, K) of a server's dense layer
EXPERTS, TOP_K = 6, 3
SHORT_ROWS, LONG_ROWS, TILED_ROWS = (160, 96), (1120, 544), (576, 192)  # hidden and inner


def cases(device: torch.device) -> Iterator[Case]:
    dtypes = cycle(activation_dtypes(device))
    for name in FORMATS:
        least_width = 32 if device.type == "cuda" else FORMATS[name][0]
        for m, n, widths in SIZES:
            yield _linear(name, m, n, widths * least_width, next(dtypes), device)
        for dtype, tokens in product(activation_dtypes(device), (4, 32)):
            yield _every_product(name, tokens, dtype, device)
    for name, (tokens, interleaved) in product(FORMATS, ((1, False), (5, True), (40, False))):
        yield _experts(name, tokens, interleaved, next(dtypes), device)
    for tiling, (tokens, interleaved) in zip(TILINGS.values(), cycle(((1, False), (9, True), (30, False)))):
        yield _experts(
            tiling.kind.name.upper(), tokens, interleaved, activation_dtypes(device)[-1], device, tiling
        )
    if device.type == "cuda":
        for name, (tokens, interleaved) in product(FORMATS, ((2, True), (7, False))):
            yield _experts(name, tokens, interleaved, next(dtypes), device, rows=LONG_ROWS)
        yield from _tiled_layers(device)
        for name, m in product(FORMATS, (1, 16, 256)):
            case = _linear(name, m, 4096, 4096, activation_dtypes(device)[-1], device)
            yield case
            by_torch = partial(ops.linear, backend="torch")
            yield replace(
                case, claim="4 bits against torch", reference=by_torch, special_values=False, timed=True
            )


def every_kernel(device: torch.device) -> Iterator[Case]:
    """Each compiled kernel on one small problem, whichever sizes it would be chosen for."""
    for name, dtype in product(FORMATS, activation_dtypes(device)):
        yield _dequantizing(name, dtype, device)
        for m, k in ((19, 800), (1, 800), (5, 4640), (19, 4640)):
            case = _linear(name, m, 71, k, dtype, device)
            for plan in fp4_cuda.every_plan(m, 71, k, chip(device), warps=2):
                yield replace(case, name=f"{case.name}, {plan}", candidate=partial(_launch_linear, plan))
        for launches in every_plan(device):
            case = _experts(name, 19, False, dtype, device)
            yield replace(case, name=f"{name}, {launches}, {dtype}", candidate=partial(launch, launches))
        yield _experts(name, 19, False, dtype, device, TILINGS[f"humming-{name.lower()}"])


def _tiled_layers(device: torch.device) -> Iterator[Case]:
    for tiling, sizes in product(TILINGS.values(), TILED_SIZES if chip(device).built_for >= (9, 0) else ()):
        yield _linear(tiling.kind.name.upper(), *sizes, torch.bfloat16, device, tiling)


def _dequantizing(name: str, dtype: torch.dtype, device: torch.device) -> Case:
    """Without the product that follows, as for FP8."""
    weight, _ = _synthetic(name, (23, 96), 1, device)
    values = values_of(weight.packed, weight.scales.view(FORMATS[name][1])).to(dtype)
    return Case(
        claim="dequantised",
        name=f"{name}, {dtype}",
        inputs=lambda: (),
        reference=lambda _: values,
        candidate=lambda weight: fp4_cuda.dequantize(weight, dtype),
        weights=(weight,),
        timed=False,
    )


def _launch_linear(plan: Any, x: torch.Tensor, weight: Any, bias: torch.Tensor) -> torch.Tensor:
    return fp4_cuda.launch(x, weight, bias, plan, x.new_empty(len(x), weight.shape[0]))


def _synthetic(
    name: str, shape: tuple[int, ...], shares: int, device: torch.device
) -> tuple[Any, torch.Tensor]:
    """Random weights of about 0.1, and their values. Each share of the rows has a global scale of its own."""
    (*experts, n, k), (group, dtype, _) = shape, FORMATS[name]
    codes = torch.randint(256, (*experts, n, k // 2), dtype=torch.uint8, device=device)
    exponents = torch.empty(*experts, n, k // group, device=device).uniform_(-7, -3)
    if name == "MXFP4":
        scales = torch.exp2(exponents.floor()).to(dtype)
        return ops.prepare_fp4(codes, scales), values_of(codes, scales)
    scales = torch.exp2(exponents + 11).to(dtype)
    factors = torch.empty(*experts, shares, device=device).uniform_(2**-12, 2**-10)
    values = values_of(codes, scales) * factors.repeat_interleave(n // shares, -1)[..., None]
    return ops.prepare_fp4(codes, scales, factors), values


def _every_product(name: str, tokens: int, dtype: torch.dtype, device: torch.device) -> Case:
    """Each token picks one column of a weight with a row for each scale, so that only FP16's range rounds anything."""
    group, scale_dtype, count = FORMATS[name]
    pairs = torch.arange(16, dtype=torch.uint8, device=device)
    codes = (pairs + 16 * pairs.flip(0)).repeat(count, 1)
    scales = (
        torch.arange(count, dtype=torch.uint8, device=device)[:, None]
        .repeat(1, 32 // group)
        .view(scale_dtype)
    )
    values = values_of(codes, scales)

    def candidate(x: torch.Tensor, weight: Any) -> torch.Tensor:
        return torch.cat([ops.linear(part, weight) for part in x.split(tokens)])

    return Case(
        claim="every code times every scale",
        name=f"{name}, {tokens} tokens at a time, {str(dtype).removeprefix('torch.')}",
        inputs=lambda: (torch.eye(32, dtype=dtype, device=device)[torch.randperm(32)],),
        reference=lambda x, _: (x.double() @ values.T).to(dtype),
        candidate=candidate,
        weights=(ops.prepare_fp4(codes, scales),),
        tolerance=0.0,
        timed=False,
    )


def _linear(
    name: str, m: int, n: int, k: int, dtype: torch.dtype, device: torch.device, tiling: Tiling | None = None
) -> Case:
    linear: Any = fp4_tiled.linear if tiling else ops.linear
    if tiling:
        stack, (values,) = _synthetic(name, (1, n, k), 1, device)
        weight = tiled(stack, tiling)
        if obstacle := fp4_tiled.obstacle(values.to(dtype), weight):
            raise RuntimeError(f"The kernel for tiles would not run: {obstacle}.")
    else:
        weight, values = _synthetic(name, (n, k), n, device)
    bias = torch.randn(n, device=device).to(dtype)
    inputs, number = partial(activations, m, k, dtype, device), torch.finfo(dtype)
    fits = dtype == torch.bfloat16 or name == "NVFP4"
    through_cublas = device.type == "cuda" and m > fp4_cuda.MOST_FUSED and fits
    expect_route(lambda: linear(*inputs(), weight, bias), "dequantized" if through_cublas else "fp4")

    def tolerance(expected: torch.Tensor, x: torch.Tensor, *_: Any) -> Any:
        """As for FP8: one rounding of the result, and what FP32 sums must achieve."""
        summation = (
            2 ** (-20 if through_cublas else -22) * x.double().norm(dim=1, keepdim=True) * values.norm(dim=1)
        )
        return number.eps * (expected.abs() + number.smallest_normal) + summation + k * 2.0**-149

    return Case(
        claim="against float64",
        name=f"{tiling.name if tiling else name} {m}×{n}×{k}, {str(dtype).removeprefix('torch.')}",
        inputs=inputs,
        reference=lambda x, _, bias: F.linear(x.double(), values, bias.double()),
        candidate=linear,
        weights=(weight, bias),
        tolerance=tolerance,
        special_values=LARGEST_ACTIVATION,
        timed=False,
    )


def _experts(
    name: str,
    tokens: int,
    interleaved: bool,
    dtype: torch.dtype,
    device: torch.device,
    tiling: Tiling | None = None,
    rows: tuple[int, int] = SHORT_ROWS,
) -> Case:
    hidden, inner = TILED_ROWS if tiling else rows
    shares = 1 if tiling else 2 * inner if interleaved else 2
    up, up_values = _synthetic(name, (EXPERTS, 2 * inner, hidden), shares, device)
    down, down_values = _synthetic(name, (EXPERTS, hidden, inner), 1, device)
    if tiling:
        up, down = tiled(up, tiling), tiled(down, tiling)
    step = max(torch.finfo(dtype).eps, 2.0**-17)  # experts_screen.py gives the reasons

    def inputs() -> tuple[torch.Tensor, ...]:
        ids = torch.rand(tokens, EXPERTS + 1, device=device).argsort(1)[:, :TOP_K] - 1  # some name no expert
        return *activations(tokens, hidden, dtype, device), ids, torch.rand(ids.shape, device=device) + 0.2

    def reference(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *_: Any) -> torch.Tensor:
        both = x.double() @ up_values.mT
        gate, other = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
        chosen = ids == torch.arange(EXPERTS, device=device)[:, None, None]
        shares = (chosen * weights.double()).sum(-1, keepdim=True)
        return ((F.silu(gate) * other) @ down_values.mT * shares).sum(0)

    def candidate(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stacks: Any) -> torch.Tensor:
        return ops.moe(x, stacks[0], stacks[1], ids, weights, interleaved=interleaved)

    expect_route(lambda: candidate(*inputs(), up, down), "experts")
    order = ", interleaved" * interleaved + ", long rows" * (rows == LONG_ROWS)
    return Case(
        claim="experts against float64",
        name=f"{tiling.name if tiling else name}, {tokens} tokens{order}, {str(dtype).removeprefix('torch.')}",
        inputs=inputs,
        reference=reference,
        candidate=candidate,
        weights=(up, down),
        tolerance=lambda expected, *_: step * (expected.abs() + expected.abs().amax(dim=1, keepdim=True)),
        timed=False,
    )
