"""Chooses the FP8 kernel and its launch shape for a GPU.

A plan fixes the order of summation, so it is a formula in the sizes and the chip, and is never tuned at run time.
Every shape named here is compiled in csrc/fp8/launch.cu or launch_sm90.cu.
"""

from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from kernelgate.ops.plugins import Capability
from kernelgate.ops.weights import BLOCK

TILE_TOKENS = 8
STREAMING_TOKENS = 16
PIECE_BYTES = 224 << 20  # of dequantised weights at a time, which leaves cuBLAS 32 MiB of a call's 256
# The streaming kernel's blocks, as rows, tokens and warps. Only code that starts early has those of 32 warps.
STREAMING = (
    (8, 8, 32),
    (16, 8, 32),
    (8, 8, 16),
    (16, 8, 16),
    (16, 8, 8),
    (16, 8, 4),
    (16, 16, 16),
    (32, 16, 8),
    (32, 16, 4),
)
WGMMA_TOKENS = (16, 32, 48, 64, 80, 96, 128)
TILED_TOKENS = (32, 48, 64)


class Kernel(IntEnum):
    """As in csrc/fp8/problem.h."""

    STREAMING = 0
    TILED = 1
    WGMMA = 2


class Plan(NamedTuple):
    kernel: Kernel
    rows: int  # of a block, as are the tokens and the warps
    tokens: int
    warps: int
    splits: int = 1  # blocks that share the columns of one tile
    stages: int = 0  # of the wgmma kernel's pipeline


class Chip(NamedTuple):
    capability: Capability
    sms: int
    built_for: Capability  # the plugin's code, which may be an older chip's
    wgmma: bool


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(maxsize=1 << 14)
def plan(m: int, n: int, k: int, chip: Chip) -> Plan:
    if m <= TILE_TOKENS:
        return _one_tile(n, k, chip)
    if m <= STREAMING_TOKENS:
        return _two_tiles(n, k)
    if chip.wgmma:
        return min(wgmma_plans(m, n, k), key=lambda plan: _wgmma_time(plan, m, n, k, chip))
    return _tiled(m, n, k, chip)


def candidates(m: int, n: int, k: int, chip: Chip) -> Iterator[Plan]:
    """Plans that give a right result, with every compiled kernel among them."""
    for rows, tokens, warps in STREAMING:
        if warps < 32 or chip.built_for >= (9, 0):
            yield Plan(Kernel.STREAMING, rows, tokens, warps)
    if chip.wgmma:
        yield from wgmma_plans(m, n, k)
        return
    for tokens in TILED_TOKENS:
        for splits in range(1, min(8, _ceil(k, BLOCK)) + 1):
            yield Plan(Kernel.TILED, BLOCK, tokens, 4 if chip.built_for >= (8, 0) else 8, splits)


def dequantizes(m: int, n: int, k: int, chip: Chip) -> bool:
    return m > (640 if chip.wgmma else 128) and piece_rows(n, k) > 0


def piece_rows(n: int, k: int) -> int:
    """Pieces of about equal size. It is 0 where not even one block of rows fits."""
    blocks, most = _ceil(n, BLOCK), PIECE_BYTES // (2 * BLOCK * BLOCK * _ceil(k, BLOCK))
    return most and _ceil(blocks, _ceil(blocks, most)) * BLOCK


def _one_tile(n: int, k: int, chip: Chip) -> Plan:
    """Aims at about 4,096 warps: enough loads in flight to fill the memory bus, and few enough to run as one wave."""
    steps = _ceil(k, BLOCK)  # more warps than this would idle
    if n <= 2048 and steps >= 32 and chip.built_for >= (9, 0):
        # Fewer, larger blocks leave SMs free for the next kernel to load its weights on.
        rows, warps = 8 if n <= 1024 else 16, 32
    elif n <= 4096 and steps > 8:
        rows, warps = 8 if n <= 2048 else 16, 16
    else:
        rows, warps = 16, 8 if steps > 4 else 4
    return Plan(Kernel.STREAMING, rows, TILE_TOKENS, warps)


def _two_tiles(n: int, k: int) -> Plan:
    steps = _ceil(k, BLOCK)
    if n <= 2048 and steps > 8:
        return Plan(Kernel.STREAMING, 16, STREAMING_TOKENS, 16)
    return Plan(Kernel.STREAMING, 32, STREAMING_TOKENS, 8 if steps > 4 and n <= 4096 else 4)


def _tiled(m: int, n: int, k: int, chip: Chip) -> Plan:
    tokens = next(size for size in TILED_TOKENS if size * _ceil(m, TILED_TOKENS[-1]) >= m)
    blocks = _ceil(m, tokens) * _ceil(n, BLOCK)
    splits = max(1, min(2 * chip.sms // blocks, _ceil(k, BLOCK) // 2))
    return Plan(Kernel.TILED, BLOCK, tokens, 4 if chip.built_for >= (8, 0) else 8, splits)


def wgmma_plans(m: int, n: int, k: int) -> Iterator[Plan]:
    steps = _ceil(k, BLOCK)
    for tokens in WGMMA_TOKENS:
        for warps, shared_kib in ((4, 75), (8, 113)):
            fit = shared_kib * 1024 // ((warps * 16 + 2 * tokens) * BLOCK)
            for splits in range(1, min(8, steps) + 1):
                yield Plan(
                    Kernel.WGMMA, warps * 16, tokens, warps, splits, min(max(fit, 3), _ceil(steps, splits))
                )


def _wgmma_time(plan: Plan, m: int, n: int, k: int, chip: Chip) -> float:
    blocks = plan.splits * _ceil(m, plan.tokens) * _ceil(n, plan.rows)
    step = plan.warps / 4 * (0.08 + plan.tokens * 0.003)
    return _ceil(blocks, chip.sms) * (1 + _ceil(_ceil(k, BLOCK), plan.splits) * step) + (plan.splits > 1)
