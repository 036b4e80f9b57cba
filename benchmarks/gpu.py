"""GPU benchmarks. Every contender runs in a graph, on cold weights, each call after the one before."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from cases import BF16_SHAPES, FP8_SHAPES, LARGE_SHAPE, fp8_weight
from report import OURS, Table

from kernelgate import ops
from kernelgate.timing import calls

OPTIONAL_PEERS = ("inductor", "gemlite", "vllm", "marlin", "monomoe")  # the first two take minutes to tune

GPU = torch.device("cuda")

Contender = tuple[
    Callable[..., object], tuple[Any, ...], int
]  # the call, its arguments, and its weight's bytes


def race(contenders: dict[str, Contender], between: bool = False) -> dict[str, float]:
    """With `between`, a small elementwise kernel follows each call, and its time is included."""
    ready = {
        name: (
            calls.with_neighbour(call, GPU) if between else call,
            calls.cold_copies(arguments, GPU, nbytes),
        )
        for name, (call, arguments, nbytes) in contenders.items()
    }
    return calls.race(ready, GPU)


def _gemv(x: torch.Tensor, codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return ((x.float() * codes.float()).sum(-1) * scale).half()


def fp8_contenders(m: int, n: int, k: int, peers: list[str]) -> dict[str, Contender]:
    """The peers get the easier job: one scale for the tensor or the row, and `_scaled_mm` FP8 inputs too."""
    from yardstick import read

    w, x = fp8_weight(n, k, "cuda"), torch.randn(m, k, dtype=torch.float16, device="cuda")
    codes, dense, one = w.codes(), w.dequantize(torch.float16), torch.ones((), device="cuda")
    contenders: dict[str, Contender] = {
        OURS: (ops.fp8_linear, (x, w), n * k),
        "our plain route": (partial(ops.fp8_linear, backend="plain"), (x, w), n * k),
        "cuBLAS FP16": (F.linear, (x, dense), 2 * n * k),
    }
    if torch.cuda.get_device_capability() >= (8, 9):
        x8 = torch.randn(16, k, device="cuda").to(codes.dtype)
        scaled_mm = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.float16)
        contenders["_scaled_mm"] = (lambda x, weight: scaled_mm(x, weight.T), (x8, codes), n * k)
    if "inductor" in peers and m == 1:
        gemv = torch.compile(_gemv, dynamic=False, options={"coordinate_descent_tuning": True})
        contenders["torch.compile GEMV"] = (gemv, (x, codes, one), n * k)
    if "gemlite" in peers:
        from gemlite.helper import A16W8_FP8

        contenders["GemLite"] = (lambda x, layer: layer(x), (x, A16W8_FP8().from_weights(dense)), n * k)
    return contenders | {"read only": (read, (codes,), n * k)}


def fp8(peers: list[str]) -> Iterator[Table]:
    for title, m, between in (("M=1", 1, False), ("M=8", 8, False), ("M=1, a kernel between calls", 1, True)):
        rows = {f"{n}×{k}": race(fp8_contenders(m, n, k, peers), between) for n, k in FP8_SHAPES}
        yield Table(f"FP8, {title}", rows, summed=True)
    n, k = LARGE_SHAPE
    yield Table("FP8, M=1, a large layer", {f"{n}×{k}": race(fp8_contenders(1, n, k, peers))})


def bf16_contenders(m: int, n: int, k: int) -> dict[str, Contender]:
    from yardstick import read

    x, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
    return {
        OURS: (ops.bf16_linear, (x, weight), weight.nbytes),
        "cuBLAS": (F.linear, (x, weight), weight.nbytes),
        "read only": (read, (weight,), weight.nbytes),
    }


def bf16(peers: list[str]) -> Iterator[Table]:
    for m, between in ((1, False), (8, False), (16, False), (1, True)):
        rows = {}
        for n, k in BF16_SHAPES:
            x, weight = (torch.empty(height, k, dtype=torch.bfloat16, device="cuda") for height in (m, n))
            note = "" if ops.explain(x, weight).route == "cutedsl" else ", left to cuBLAS"
            rows[f"{n}×{k}{note}"] = race(bf16_contenders(m, n, k), between)
        yield Table(f"BF16, M={m}, a kernel between calls" if between else f"BF16, M={m}", rows)


def host(peers: list[str]) -> Iterator[Table]:
    """The time until an eager call returns. The batches are too short to fill the launch queue."""
    rows = {}
    for name, contenders in (
        ("FP8", fp8_contenders(1, 2048, 2048, [])),
        ("BF16", bf16_contenders(1, 2048, 2048)),
    ):
        pair = {OURS: contenders[OURS], "F.linear": contenders["cuBLAS FP16" if name == "FP8" else "cuBLAS"]}
        samples: dict[str, list[float]] = {contender: [] for contender in pair}
        for _ in range(31):
            for contender, (call, arguments, _) in pair.items():
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(200):
                    call(*arguments)
                samples[contender].append((time.perf_counter() - start) / 200 * 1e6)
        rows[name] = {contender: statistics.median(times) for contender, times in samples.items()}
    yield Table("Host time of one eager call, 1×2048×2048", rows)
