"""The CPU kernel against torch's dense linear, with weights beyond the cache."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from cases import FP8_SHAPES, fp8_weight
from report import OURS, Table

from kernelgate import ops
from kernelgate.timing.calls import race


def fp8(peers: list[str]) -> Iterator[Table]:
    rows = {}
    for n, k in FP8_SHAPES:
        w, x = fp8_weight(n, k, "cpu"), torch.randn(1, k)
        contenders = {
            OURS: (ops.fp8_linear, [(x, w)]),
            "torch FP32": (F.linear, [(x, w.dequantize())]),
            "torch BF16": (F.linear, [(x.bfloat16(), w.dequantize(torch.bfloat16))]),
        }
        rows[f"{n}×{k}"] = race(contenders, x.device, rounds=64)
    yield Table(f"FP8 on the CPU, M=1, {torch.get_num_threads()} threads", rows, summed=True)
