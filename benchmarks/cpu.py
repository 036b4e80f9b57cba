"""The CPU kernel against torch's dense linear, with weights beyond the cache."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from cases import FP8_SHAPES, fp8_weight
from report import OURS, Table

from kernelgate import ops

COLD_BYTES = 2**29


def fp8(peers: list[str]) -> Iterator[Table]:
    rows = {}
    for n, k in FP8_SHAPES:
        w, x = fp8_weight(n, k, "cpu"), torch.randn(1, k)
        contenders = {
            OURS: (partial(ops.fp8_linear, x), w),
            "torch FP32": (partial(F.linear, x), w.dequantize()),
            "torch BF16": (partial(F.linear, x.bfloat16()), w.dequantize(torch.bfloat16)),
        }
        copies = {
            name: [w.clone() for _ in range(COLD_BYTES // w.nbytes)] for name, (_, w) in contenders.items()
        }
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(9):
            for name, (call, _) in contenders.items():
                start = time.perf_counter()
                for weight in copies[name]:
                    call(weight)
                samples[name].append((time.perf_counter() - start) / len(copies[name]) * 1e6)
        rows[f"{n}×{k}"] = {name: statistics.median(times) for name, times in samples.items()}
    yield Table(f"FP8 on the CPU, M=1, {torch.get_num_threads()} threads", rows, summed=True)
