"""The CPU kernel against torch's dense linear, from one token to a prefill, with weights beyond the cache."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from cases import FP8_SHAPES, fp8_weight
from report import OURS, Table

from kernelgate import ops
from kernelgate.timing.clock import scrub
from kernelgate.timing.turns import interleave

BATCHES = (1, 4, 9, 16, 32, 128, 512)
ROUNDS = 9


def fp8(peers: list[str]) -> Iterator[Table]:
    """On one thread and by its CPU time, so that waiting for a core on a shared machine does not count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    weights = [fp8_weight(n, k, "cpu") for n, k in FP8_SHAPES]
    for name, dtype in (("BF16", torch.bfloat16), ("FP32", torch.float32)):
        contenders = {
            OURS: (ops.fp8_linear, weights),
            f"torch {name}": (F.linear, [w.dequantize(dtype) for w in weights]),
        }
        rows = {}
        for m in BATCHES:
            inputs = [torch.randn(m, k, dtype=dtype) for _, k in FP8_SHAPES]
            timers = [partial(_cpu_seconds, *contender, inputs) for contender in contenders.values()]
            medians = [statistics.median(taken) * 1e6 for taken in interleave(timers, range(ROUNDS))]
            rows[f"M={m}"] = dict(zip(contenders, medians, strict=True))
        yield Table(f"FP8 on one CPU thread, {name} activations, the five shapes summed", rows)
    torch.set_num_threads(threads)


def _cpu_seconds(linear: Callable[..., object], weights: list[Any], inputs: list[torch.Tensor]) -> float:
    scrub(torch.device("cpu"))
    started = time.thread_time()
    for x, weight in zip(inputs, weights, strict=True):
        linear(x, weight)
    return time.thread_time() - started
