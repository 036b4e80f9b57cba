"""Chooses the launches of a routed block on a GPU, from its sizes and the chip. The routing has no say.

csrc/experts/problem.h explains slots and groups. The `experts-plans` benchmark times these rules against other plans.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from kernelgate.ops.linear.kernels import TILE_TOKENS, Chip, ceil_div
from kernelgate.ops.linear.products import steps_of, warps_per_sm, whole_turns

MOST_EXPERTS = 8192  # as in csrc/experts/problem.h
PERSISTENT_WARPS, PERSISTENT_STEP_BYTES = 16, 256  # as in csrc/experts/persistent/

WORKSPACE_BYTES = 256 << 20
PREFETCH_BYTES = 6 << 20  # of down's weights, which keep memory busy between the two launches
# Sorting takes two more launches. It pays beyond so many slots, or half as many where down's rows are short.
MOST_UNSORTED_SLOTS, STEPS_OF_A_SHORT_ROW = 160, 2
FEWEST_PERSISTENT_SLOTS = {8: 24, 4: 1}  # by a code's bits
MOST_PERSISTENT_TOKENS = 32  # as far as it has been timed beside other kernels
MOST_SUMS_BYTES = 64 << 10  # of down, in the persistent kernel's shared memory
STEPS_TO_BEGIN = 0.3  # what a task costs beyond its steps


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    up_bits: int = 8  # of a code
    down_bits: int = 8


class Launch(NamedTuple):
    """`Plan` in csrc/experts/problem.h."""

    rows: int
    warps: int
    splits: int
    prefetch_bytes: int = 0


class Plan(NamedTuple):
    sorts: bool
    group_size: int
    up: Launch
    down: Launch


class Splits(NamedTuple):
    """The plan of csrc/experts/persistent/: the warps that share the columns of the same rows."""

    up: int
    down: int


@lru_cache(maxsize=1 << 12)
def persistent(tokens: int, sizes: Sizes, chip: Chip, is_tiled: bool = False) -> Splits | None:
    """None where separate launches are faster. The kernel may still refuse a call that does not fit it."""
    slots, down_tasks = tokens * sizes.top_k, ceil_div(sizes.hidden, 16 * chip.sms)
    sums_bytes, most = slots * down_tasks * 64, most_splits(sizes)
    has_enough_work = slots >= FEWEST_PERSISTENT_SLOTS[sizes.up_bits]
    is_faster = has_enough_work and tokens <= MOST_PERSISTENT_TOKENS and sums_bytes <= MOST_SUMS_BYTES
    if chip.built_for < (9, 0) or not (is_faster or is_tiled):
        return None
    groups = math.ceil(sizes.experts * (1 - (1 - 1 / sizes.experts) ** slots))  # with even routing
    up_tasks = ceil_div(groups * sizes.inner // 8, chip.sms)
    if sizes.up_bits == 4 and most.up < 8:
        up = _splits_of_short_rows(up_tasks, most.up, is_tiled)
    else:
        up = _quickest((4, 8), up_tasks, most.up)
    # Down's splits go to whichever warps are free, so more of them pay only while they are too few to even those out.
    are_few = groups * down_tasks <= (4 * PERSISTENT_WARPS if most.down >= 4 else PERSISTENT_WARPS // 2)
    return Splits(up, min(2 if are_few and 2 * sums_bytes <= MOST_SUMS_BYTES else 1, most.down))


def _splits_of_short_rows(tasks: int, steps: int, is_tiled: bool) -> int:
    """Decoding leaves few instructions to spare, so a split has two steps to bear the cost of its end."""
    splits = ceil_div(steps, 2)
    if PERSISTENT_WARPS % splits and PERSISTENT_WARPS // 2 < tasks <= PERSISTENT_WARPS:
        return 1  # teams would leave warps over, and need more rounds
    # In a long launch it counts for more that a team reads 1 KiB of a row at once.
    return steps if steps <= 4 and tasks > 1.5 * PERSISTENT_WARPS and not is_tiled else splits


def _quickest(choices: tuple[int, ...], tasks: int, steps: int) -> int:
    """The splits with which a block is first done with its tasks."""

    def time(splits: int) -> float:
        return ceil_div(tasks, PERSISTENT_WARPS // splits) * (ceil_div(steps, splits) + STEPS_TO_BEGIN)

    return min((min(splits, steps) for splits in choices), key=time)


def most_splits(sizes: Sizes) -> Splits:
    """One for each step of a row."""
    step = 8 * PERSISTENT_STEP_BYTES
    return Splits(ceil_div(sizes.hidden * sizes.up_bits, step), ceil_div(sizes.inner * sizes.down_bits, step))


def most_tokens(sizes: Sizes) -> int:
    """Of one pass. A pass reads every expert, so it may outgrow the workspace to give each 64 slots."""
    fitting = WORKSPACE_BYTES // (4 * sizes.hidden + 2 * sizes.inner)
    slots = min(max(fitting, 64 * sizes.experts), 1 << 19, (1 << 31) // max(sizes.hidden, sizes.inner))
    return max(1, slots // sizes.top_k)


@lru_cache(maxsize=1 << 12)
def plan(tokens: int, sizes: Sizes, chip: Chip) -> Plan:
    slots, down_steps = tokens * sizes.top_k, steps_of(sizes.inner, sizes.down_bits)
    crowded = slots > TILE_TOKENS * sizes.experts and tokens > TILE_TOKENS
    sorts = crowded or slots > MOST_UNSORTED_SLOTS // (2 if down_steps <= STEPS_OF_A_SHORT_ROW else 1)
    group_size = 2 * TILE_TOKENS if crowded else TILE_TOKENS if sorts else min(tokens, TILE_TOKENS)
    groups = most_groups(slots, sizes.experts, group_size)
    up = _projection(
        2 * sizes.inner,
        sizes.hidden,
        sizes.up_bits,
        groups,
        group_size,
        chip,
        least_splits=1 if crowded else 4,
    )
    if sorts:
        down = _projection(sizes.hidden, sizes.inner, sizes.down_bits, groups, group_size, chip)
        return Plan(True, group_size, up, down)

    blocks = 2 * sizes.inner * up.splits // (up.rows * up.warps)  # of each expert
    down_bytes = sizes.hidden * sizes.inner * sizes.down_bits // 8
    prefetch = min(down_bytes // 2, PREFETCH_BYTES // groups) // blocks // 16 * 16
    warps = max(
        4, warps_per_sm(16, group_size, chip, sizes.down_bits) // ceil_div(sizes.hidden // 16, chip.sms)
    )
    splits = max(1, min(ceil_div(down_steps, 2), warps // slots))
    return Plan(False, group_size, up._replace(prefetch_bytes=prefetch), Launch(16, warps, splits))


def most_groups(slots: int, experts: int, group_size: int) -> int:
    """Whatever the routing. Only an expert's last group can be short."""
    return min(slots, experts + slots // group_size)


def _projection(
    n: int, k: int, bits: int, groups: int, group_size: int, chip: Chip, least_splits: int = 1
) -> Launch:
    """As many warps split the columns as leave the grid one wave, and each has at least two steps."""
    steps = steps_of(k, bits)
    wide_tiles = n // 32 * groups if chip.built_for >= (8, 0) and n % 32 == 0 else 0
    # Wide tiles read their inputs half as often, but take longer, so in a few waves the last ones leave the chip idle.
    few_waves = steps > 32 or 12 * chip.sms < wide_tiles < 48 * chip.sms
    rows = 32 if wide_tiles >= 2 * chip.sms and (group_size > TILE_TOKENS or not few_waves) else 16
    tiles = n // rows
    one_wave = warps_per_sm(rows, group_size, chip, bits) // ceil_div(tiles * groups, chip.sms)
    splits = whole_turns(steps, min(max(least_splits, one_wave), ceil_div(steps, 2)))
    warps = 2 if group_size > TILE_TOKENS else 4
    side_by_side = max(count for count in range(1, max(1, warps // splits) + 1) if tiles % count == 0)
    return Launch(rows, splits * side_by_side, splits)
