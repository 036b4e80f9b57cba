"""The screen of the FP8 kernel."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt

from kernelgate import ops
from kernelgate.errors import BadInput
from kernelgate.extension.routes import expect_route
from kernelgate.gates.screen import Case

BLOCK = 128
ROUTES = ("plain", "prescaled")
# DeepSeek V4 Flash on four GPUs: N, K, and calls a token.
SHAPES = {
    "wq_a + wkv": (1536, 4096, 43),
    "wq_b": (8192, 1024, 43),
    "wo_a": (1024, 4096, 86),
    "wo_b": (4096, 2048, 43),
    "shared down": (4096, 512, 43),
}
# M, N, K: batches, partial edge blocks, and K that ends inside a vector.
EDGES = ((1, 200, 1000), (2, 576, 1536), (3, 130, 523), (5, 960, 320), (8, 264, 2064))
LARGEST_ACTIVATION = 2.0**100  # that docs/kernels.md promises no overflow for


class Layer(BaseModel):
    """A layer of a checkpoint. Two prefixes are fused."""

    model_config = ConfigDict(extra="forbid")
    prefixes: list[str]
    calls: PositiveInt = 1


def cases(
    device: torch.device, checkpoint: Path | None = None, layers: tuple[Layer, ...] = ()
) -> Iterator[Case]:
    if bool(checkpoint) != bool(layers):
        raise BadInput(
            "The FP8 screen's options `checkpoint` and `layers` go together. Give both or neither."
        )
    dtypes = _activation_dtypes(device)
    for layer in layers:
        assert checkpoint
        weight = ops.load_fp8(checkpoint, *layer.prefixes, device=device)
        routes = ("plain",) if weight.prescaled is None else ROUTES
        yield from _layer_cases(" + ".join(layer.prefixes), weight, weight.dequantize(), layer.calls, routes)
    for name, (n, k, calls) in ({} if layers else SHAPES).items():
        yield from _layer_cases(name, *_synthetic(n, k, device), calls, ROUTES)
    for number, (m, n, k) in enumerate(EDGES):
        weight, dense = _synthetic(n, k, device)
        for route in ROUTES:
            dtype = dtypes[number % len(dtypes)]
            yield _against_float64(
                "edges", weight, dense, route, m, dtype, torch.randn(n, device=device).to(dtype)
            )
    yield from _layout_cases(dtypes[0], device)


def _activation_dtypes(device: torch.device) -> list[torch.dtype]:
    """The usual one first."""
    if device.type == "cpu":
        return [torch.float32, torch.float16, torch.bfloat16]
    # By the target and the chip, never by what the plugin offers: a wheel that lacks a kernel must not pass.
    volta_code = os.environ.get("KERNELGATE_TEST_TARGET") == "sm70"
    if volta_code or torch.cuda.get_device_capability() < (8, 0):
        return [torch.float16]
    return [torch.float16, torch.bfloat16]


def _synthetic(n: int, k: int, device: torch.device) -> tuple[Any, torch.Tensor]:
    """Random weights, and their values by torch's own decoding, which shares nothing with ours."""
    codes = torch.randint(256, (n, k), dtype=torch.uint8, device=device)
    codes[(codes & 0x7F) == 0x7F] = 0  # NaN
    codes[3::8] &= 0x87  # rows of subnormals, which larger weights would drown
    scale = torch.exp2(torch.randint(-14, -8, (-(-n // BLOCK), -(-k // BLOCK)), device=device).float())
    weight = codes.view(torch.float8_e4m3fn)
    dense = weight.float() * scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    return ops.prepare_fp8(weight, scale), dense


def _layer_cases(
    name: str, weight: Any, dense: torch.Tensor, calls: int, routes: tuple[str, ...]
) -> Iterator[Case]:
    (n, k), dtypes = dense.shape, _activation_dtypes(dense.device)
    inputs = partial(_activations, 1, k, dtypes[0], dense.device)
    timed = partial(Case, name=f"{name} {n}×{k}", inputs=inputs, calls=calls, bytes_read=n * k)
    if "prescaled" in routes:
        yield timed(
            claim="prescaled against plain",
            reference=partial(ops.fp8_linear, backend="plain"),
            candidate=partial(ops.fp8_linear, backend="prescaled"),
            weights=(weight,),
            special_values=LARGEST_ACTIVATION,
        )
    yield timed(
        claim="FP8 against dense",
        reference=lambda x, weight, dense: torch.nn.functional.linear(x, dense),
        candidate=lambda x, weight, dense: ops.fp8_linear(x, weight),
        weights=(weight, dense.to(dtypes[0])),
        tolerance=1e-2,
    )
    for route in routes:
        yield _against_float64(name, weight, dense, route, 1, dtypes[0], None)


def _activations(m: int, k: int, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor]:
    return (torch.randn(m, k, device=device).to(dtype),)


def _layout_cases(dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    """Tensors that the op must copy, or must not write while it reads. K is whole, so padding copies nothing."""
    m, n = 4, 512
    weight, dense = _synthetic(n, n, device)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).to(dtype)

    layouts: dict[str, Callable[[], tuple[torch.Tensor, ...]]] = {
        "rows with gaps": lambda: (normal(m, n + 64)[:, :n],),
        "misaligned": lambda: (normal(m * n + 1)[1:].view(m, n),),
        "transposed, into rows with gaps": lambda: (normal(n, m).t(), normal(m, n + 8)[:, :n]),
        "into an argument": lambda: (normal(m, n), normal(m, n)),
        "in place": lambda: (x := normal(m, n), x[:]),
    }
    for name, inputs in layouts.items():
        yield replace(_against_float64(name, weight, dense, "prescaled", m, dtype, None), inputs=inputs)


def _against_float64(
    name: str,
    weight: Any,
    dense: torch.Tensor,
    route: str,
    m: int,
    dtype: torch.dtype,
    bias: torch.Tensor | None,
) -> Case:
    """Both routes could be wrong together, so each is held to what FP32 accumulation must achieve.

    A second input, if `inputs` is replaced to give one, is the op's `out`.
    """
    (n, k), exact = dense.shape, dense.double()
    inputs = partial(_activations, m, k, dtype, dense.device)
    expect_route(lambda: ops.fp8_linear(*inputs(), weight, bias, backend=route), route)
    row_sizes, number = exact.norm(dim=1), torch.finfo(dtype)
    # Each product may round to a multiple of FP32's smallest subnormal before its block's scale multiplies it.
    underflow = k * 2.0**-149 * max(1.0, float(exact.abs().max()))

    def reference(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
        *out, _, bias = arguments
        y = torch.nn.functional.linear(x.double(), exact, None if bias is None else bias.double())
        return out[0].copy_(y) if out else y

    def candidate(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
        *out, weight, bias = arguments
        return ops.fp8_linear(x, weight, bias, backend=route, out=out[0] if out else None)

    def tolerance(expected: torch.Tensor, x: torch.Tensor, *_: Any) -> torch.Tensor:
        # |x||w| bounds every partial sum. FP32 sums err by well under 2^-22 of it, FP16 sums by far more.
        summation = 2**-22 * x.double().norm(dim=1, keepdim=True) * row_sizes
        rounding = number.eps * (expected.abs() + number.smallest_normal)
        return rounding + summation + underflow  # type: ignore[no-any-return]

    return Case(
        claim="against float64",
        name=f"{name} {m}×{n}×{k}, {route}, {str(dtype).removeprefix('torch.')}",
        inputs=inputs,
        reference=reference,
        candidate=candidate,
        weights=(weight, bias),
        tolerance=tolerance,
        special_values=LARGEST_ACTIVATION,
        timed=False,
    )
