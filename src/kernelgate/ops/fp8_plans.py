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
ALWAYS_FUSED, LARGEST_FUSED = 128, 4096  # somewhere between these batches, dequantising for cuBLAS takes over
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
    (16, 16, 8),
    (16, 16, 4),
    (32, 16, 8),
    (32, 16, 4),
    (16, 24, 8),
)
WGMMA_TOKENS = {4: (16, 32, 48, 64, 80, 96), 8: (16, 32, 48, 64, 80, 96, 128)}  # by a block's warps
TILED_TOKENS = (32, 48, 64)
# The most tokens that the tiled kernel serves on a large layer. It is where a chip's arithmetic, at the rate that the
# kernel can reach, takes as long as a pass over the weights and then cuBLAS. Only Hopper's is measured.
TILED_LIMITS = {(7, 0): 256, (8, 0): 384, (9, 0): 256, (10, 0): 128, (10, 3): 128}
OTHER_TILED_LIMIT = 1024  # consumer cards have less arithmetic for their memory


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
        return _one_tile(m, n, k, chip)
    if m % TILE_TOKENS:
        return plan(m + -m % TILE_TOKENS, n, k, chip)
    return min(candidates(m, n, k, chip), key=lambda plan: _microseconds(plan, m, n, k, chip))


def candidates(m: int, n: int, k: int, chip: Chip) -> Iterator[Plan]:
    """Plans that give a right result, with every compiled kernel among them."""
    steps = _ceil(k, BLOCK)
    for rows, tokens, warps in STREAMING:
        if m <= LARGEST_FUSED and (warps < 32 or chip.built_for >= (9, 0)):
            yield Plan(Kernel.STREAMING, rows, tokens, warps)
    for splits in (1, 2, 4, 6, 8) if chip.wgmma else (1, 2, 3, 4, 6, 8, 12, 16, 24, 32):
        if splits > 1 and (2 * splits > steps or 4 * splits * m * n > PIECE_BYTES):
            return
        if chip.wgmma:
            yield from _wgmma_plans(splits, _ceil(steps, splits))
        else:
            warps = 4 if chip.built_for >= (8, 0) else 8
            yield from (Plan(Kernel.TILED, BLOCK, tokens, warps, splits) for tokens in TILED_TOKENS)


def dequantizes(m: int, n: int, k: int, chip: Chip) -> bool:
    return m > _most_fused(n, k, chip) and piece_rows(n, k) > 0


@lru_cache(maxsize=1 << 12)
def _most_fused(n: int, k: int, chip: Chip) -> int:
    """The last batch for our own kernels: cuBLAS wins on the next ones, and the change is no cliff."""
    megabytes = n * k / 1e6

    def cublas_over_fused(m: int) -> float:
        through_cublas = 4.5 + k / 4096 + (0.85 + max(0.6, 0.0027 * m)) * megabytes
        return through_cublas / _microseconds(plan(m, n, k, chip), m, n, k, chip)

    first = ALWAYS_FUSED if chip.wgmma else TILED_LIMITS.get(chip.capability, OTHER_TILED_LIMIT)
    if (
        not chip.wgmma and megabytes > 8
    ):  # on smaller layers fixed costs decide, and chips differ less in those
        return first
    for m in range(first, LARGEST_FUSED, 128):
        if cublas_over_fused(m + 64) < 1 and cublas_over_fused(m) < 1.3:
            return m
    return LARGEST_FUSED


def piece_rows(n: int, k: int) -> int:
    """Pieces of about equal size. It is 0 where not even one block of rows fits."""
    blocks, most = _ceil(n, BLOCK), PIECE_BYTES // (2 * BLOCK * BLOCK * _ceil(k, BLOCK))
    return most and _ceil(blocks, _ceil(blocks, most)) * BLOCK


def _one_tile(m: int, n: int, k: int, chip: Chip) -> Plan:
    """Aims at about 4,096 warps: enough loads in flight to fill the memory bus, and few enough to run as one wave.

    The warps alone fix the order of summation, so they must not depend on m.
    """
    steps = _ceil(k, BLOCK)  # more warps than this would idle
    if n <= 2048 and steps >= 32 and chip.built_for >= (9, 0):
        # Fewer, larger blocks leave SMs free for the next kernel to load its weights on.
        rows, warps = 8 if n <= (1024 if m <= 4 else 512) else 16, 32
    elif n <= 4096 and steps > 8:
        rows, warps = 8 if n <= 2048 else 16, 16
    else:
        rows, warps = 16, 8 if steps > 4 else 4
    return Plan(Kernel.STREAMING, rows, TILE_TOKENS, warps)


def _wgmma_plans(splits: int, steps: int) -> Iterator[Plan]:
    for warps, shared_kib in ((4, 75), (8, 113)):  # which fits three blocks on an SM, or two
        for tokens in WGMMA_TOKENS[warps]:
            stages = max(3, shared_kib // _stage_kib(warps * 16, tokens))
            yield Plan(Kernel.WGMMA, warps * 16, tokens, warps, splits, min(stages, steps))


def _stage_kib(rows: int, tokens: int) -> int:
    return (rows + 2 * tokens) * BLOCK // 1024


def _microseconds(plan: Plan, m: int, n: int, k: int, chip: Chip) -> float:
    """An estimate, good for ranking plans. The constants are fitted to an H200's timings.

    The busiest SM sets the time. It pays for each of its blocks' work, and for latency once in each wave of blocks
    that it can hold at once. A step is 128 columns.
    """
    kernel, rows, tokens, warps, splits, stages = plan
    blocks, outputs = splits * _ceil(m, tokens) * _ceil(n, rows), rows * tokens
    steps, each = _ceil(_ceil(k, BLOCK), splits), _ceil(blocks, chip.sms)
    if kernel == Kernel.STREAMING:
        registers = 64 if tokens == TILE_TOKENS else 96 if outputs == 16 * 16 else 128
        waves = _ceil(each, 2048 // (registers * warps))
        work = steps * (1.588e-3 * rows + 6.53e-4 * tokens) + 0.0242 * warps
        latency = 0.701 + _ceil(steps, warps) * (0.246 + 1.105e-3 * outputs)
        return 0.7 + each * work + waves * latency
    if kernel == Kernel.TILED:
        work, latency = steps * (0.08 + 5e-3 * tokens), 2.5 + steps * (0.15 + 0.012 * tokens)
        adding = 1.5 + 2e-6 * splits * m * n if splits > 1 else 0
        return 1.25 + each * work + _ceil(each, 8 // warps) * latency + adding
    by_registers = (16 if tokens <= 64 else 12 if tokens <= 96 else 8) // warps
    at_once = min(by_registers, 228 // (stages * _stage_kib(rows, tokens) + 2))
    if splits > 2:  # a cluster must fit in one group of 16 or 18 SMs, which leaves some unused
        each = _ceil(blocks, chip.sms * (6 if (splits, at_once) == (6, 1) else 7) // 8)
    waves = _ceil(each, at_once)
    work = steps * (1.98e-3 * rows + 8.48e-4 * tokens + 9.31e-6 * outputs) + 1.759e-4 * outputs
    latency = 0.468 + steps * (0.162 + 1.83e-3 * tokens)
    if splits > 1:
        work, latency = work + 5.4e-5 * outputs, latency + 0.723
    return 1.04 + each * work + waves * latency
