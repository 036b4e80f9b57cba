"""Chooses the FP8 kernel and its launch shape for a GPU.

A plan fixes the order of summation, so it is a formula in the sizes, the layout and the chip. It
is never tuned at run time.
Every shape named here is compiled in csrc/fp8/launch.cu or launch_sm90.cu.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from kernelgate.ops.plugins import Capability
from kernelgate.ops.weights import BLOCK

TILE_TOKENS = 8
MOST_SUMS_BYTES = 224 << 20  # of partial sums, within a call's 256 MiB
MOST_BLOCKS = (1 << 16) - 1  # along a grid's second or third axis
# The streaming kernel's blocks, as rows, tokens and warps.
STREAMING = (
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
# The wgmma kernel's tokens, by a block's rows and its teams.
WGMMA_TOKENS = {
    (64, 1): (16, 32, 48, 64, 80, 96),
    (64, 2): (16, 32),
    (64, 4): (16, 32),
    (128, 1): (16, 32, 48, 64, 80, 96, 128, 160, 192),
}
ROOMY_TOKENS = 32  # up to here its blocks have an inbox for their partial sums, apart from the stages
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
    stages: int = 1  # steps of 128 columns that a warp has in flight
    lean: bool = False  # the streaming kernel with fewer registers


# The streaming kernels that only code which starts early has.
EARLY_STREAMING = (
    Plan(Kernel.STREAMING, 8, 8, 32),
    Plan(Kernel.STREAMING, 16, 8, 32),
    Plan(Kernel.STREAMING, 16, 8, 8, stages=2, lean=True),
    Plan(Kernel.STREAMING, 16, 8, 4, stages=2, lean=True),
    Plan(Kernel.STREAMING, 16, 16, 8, lean=True),
)


class Chip(NamedTuple):
    capability: Capability
    sms: int
    built_for: Capability  # the plugin's code, which may be an older chip's
    wgmma: bool


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@lru_cache(maxsize=1 << 14)
def plan(m: int, n: int, k: int, chip: Chip, in_place: bool = False) -> Plan:
    if m <= TILE_TOKENS:
        return _one_tile(n, k, chip)
    if m % TILE_TOKENS:
        return plan(m + -m % TILE_TOKENS, n, k, chip, in_place)
    if not (plans := list(candidates(m, n, k, chip))):
        raise ValueError(f"About {m:,} rows of x are too many for one launch. Split x into smaller batches.")
    return min(plans, key=lambda plan: _microseconds(plan, m, n, k, chip, in_place))


def microseconds(m: int, n: int, k: int, chip: Chip) -> float:
    """The estimate for one launch on packed weights, right after another."""
    return _microseconds(plan(m, n, k, chip), m, n, k, chip, False)


def candidates(m: int, n: int, k: int, chip: Chip) -> Iterator[Plan]:
    """Plans that give a right result, with every compiled kernel among them."""
    for plan in dict.fromkeys(_compiled(m, n, k, chip)):
        by_rows = 1 if plan.kernel == Kernel.STREAMING else _ceil(n, plan.rows)
        if max(by_rows, _ceil(m, plan.tokens)) <= MOST_BLOCKS:
            yield plan


def _compiled(m: int, n: int, k: int, chip: Chip) -> Iterator[Plan]:
    steps = _ceil(k, BLOCK)
    yield from (Plan(Kernel.STREAMING, *block) for block in STREAMING)
    yield from EARLY_STREAMING if chip.built_for >= (9, 0) else ()
    for splits in (1, 2, 3, 4, 6, 8) if chip.wgmma else (1, 2, 3, 4, 6, 8, 12, 16, 24, 32):
        if splits > 1 and (2 * splits > steps or 4 * splits * m * n > MOST_SUMS_BYTES or m > MOST_BLOCKS):
            return
        if chip.wgmma:
            yield from _wgmma_plans(splits, steps)
        else:
            warps = 4 if chip.built_for >= (8, 0) else 8
            yield from (Plan(Kernel.TILED, BLOCK, tokens, warps, splits) for tokens in TILED_TOKENS)


def _one_tile(n: int, k: int, chip: Chip) -> Plan:
    """Aims at about 4,096 warps: enough loads in flight to fill the memory bus, and few enough to run as one wave.

    It does not depend on the batch, so neither does a token's result.
    """
    steps, early = _ceil(k, BLOCK), chip.built_for >= (9, 0)  # more warps than steps would idle
    if early and n <= 2112 and steps >= 24:
        # Fewer, larger blocks leave SMs free for the next kernel to load its weights on.
        return Plan(Kernel.STREAMING, 8 if n <= 512 else 16, TILE_TOKENS, 32)
    warps = 8 if steps > 8 else 4
    if early and 4 < steps <= 16 and 3072 < n * warps // 8 <= 4224:
        # The whole layer is in flight at once, in two thirds of the registers. The rest are for the next kernel.
        return Plan(Kernel.STREAMING, 16, TILE_TOKENS, warps, stages=2, lean=True)
    if n <= 4224 and steps > 8:
        return Plan(Kernel.STREAMING, 8 if n <= (512 if early else 2048) else 16, TILE_TOKENS, 16)
    return Plan(Kernel.STREAMING, 16, TILE_TOKENS, 4 if steps <= 4 or (early and n > 8448) else 8)


def _wgmma_plans(splits: int, steps: int) -> Iterator[Plan]:
    for (rows, teams), batches in WGMMA_TOKENS.items():
        warps, each = teams * rows // 16, _ceil(steps, splits * teams)
        for tokens in batches if splits * teams <= steps else ():
            for shared_kib in {4: (55, 75), 8: (112,), 16: (112, 226)}[
                warps
            ]:  # for each number of blocks on an SM
                room = shared_kib - _inbox_kib(rows, tokens, teams, splits)
                stages = max(2 if tokens <= ROOMY_TOKENS else 3, room // (teams * _stage_kib(rows, tokens)))
                yield Plan(Kernel.WGMMA, rows, tokens, warps, splits, min(stages, each))


def _inbox_kib(rows: int, tokens: int, teams: int, splits: int) -> int:
    if tokens > ROOMY_TOKENS or splits * teams == 1:
        return 0
    return _ceil(_ceil(rows * tokens // 128, splits) * splits * teams, 2)


def _stage_kib(rows: int, tokens: int) -> int:
    return (rows + 2 * tokens) * BLOCK // 1024


def _microseconds(plan: Plan, m: int, n: int, k: int, chip: Chip, in_place: bool) -> float:
    """An estimate, good for ranking plans. The constants are fitted to an H100's and an H200's timings.

    The busiest SM sets the time, unless memory does. It pays for each of its blocks' work, and for latency once in each
    wave of blocks that it can hold at once. A step is 128 columns, and a turn is a step of every warp.
    Packed weights were timed back to back, and those in place with other kernels in between, as in a model.
    """
    kernel, rows, tokens, warps, splits, stages, lean = plan
    blocks, outputs = splits * _ceil(m, tokens) * _ceil(n, rows), rows * tokens
    steps, each, at_once = _ceil(_ceil(k, BLOCK), splits), _ceil(blocks, chip.sms), blocks_per_sm(plan)
    if kernel == Kernel.TILED:
        work, latency = steps * (0.08 + 5e-3 * tokens), 2.5 + steps * (0.15 + 0.012 * tokens)
        adding = 1.5 + 2e-6 * splits * m * n if splits > 1 else 0
        return 1.25 + each * work + _ceil(each, at_once) * latency + adding

    megabytes = n * k / 1e6
    if kernel == Kernel.STREAMING:
        turns = _ceil(steps, warps * stages)
        fixed = 0.447 + 2.68 * in_place + 0.233 * lean * turns
        work = steps * (0.00132 * rows + 0.000141 * tokens) + 0.0502 * warps
        latency = 0.658 + turns * (0.253 + 0.00131 * outputs)
    else:
        if splits > 2:  # a cluster must fit in one group of 16 or 18 SMs, which leaves some unused
            one_to_an_sm = at_once == 1 or blocks <= chip.sms
            each = _ceil(blocks, chip.sms * (6 if splits == 6 and one_to_an_sm else 7) // 8)
        teams = warps * 16 // rows
        turns = _ceil(steps, teams)
        # A grid that takes more than half of the chip keeps the next kernel from loading packed weights early.
        crowding = (
            0 if in_place else min(1, max(0, 2 * blocks / (chip.sms * at_once) - 1)) * min(megabytes, 8)
        )
        fixed = 0.106 + 3.53 * in_place + 0.118 * crowding + 0.832 * (megabytes < 3)
        work = steps * (0.0024 * rows + 0.000468 * tokens) + outputs * (3.29e-5 + 0.000183 * (splits > 1))
        latency = 0.788 + turns * (0.181 + 0.00274 * tokens + 0.109 * (turns > stages) / stages)
        latency += 0.0138 * splits * teams + 0.788 * (teams == 4)
        latency += (0.217 + 0.0876 * (tokens > ROOMY_TOKENS)) * (splits > 1)
    busy = each * work + _ceil(each, at_once) * latency
    return fixed + math.cbrt(busy**3 + (0.161 * megabytes) ** 3)


@cache
def blocks_per_sm(plan: Plan) -> int:
    kernel, rows, tokens, warps, splits, stages, lean = plan
    if kernel == Kernel.TILED:
        return 8 // warps
    if kernel == Kernel.STREAMING:
        registers = 80 if lean else 64 if tokens == TILE_TOKENS else 96 if rows * tokens == 16 * 16 else 128
        return 2048 // (registers * warps)
    teams = warps * 16 // rows
    shared_kib = teams * stages * _stage_kib(rows, tokens) + _inbox_kib(rows, tokens, teams, splits) + 2
    return min((16 if tokens <= 64 else 12 if tokens <= 96 else 8) // warps, 228 // shared_kib)
