"""A plan that a GPU would refuse must show here, where there is none."""

import random

import pytest

from kernelgate.ops.experts import plans
from kernelgate.ops.linear import fp4_cuda
from kernelgate.ops.linear.kernels import Chip
from kernelgate.ops.linear.products import warps_per_sm

CHIPS = [
    Chip(c, sms, c, c == (9, 0)) for c, sms in [((7, 0), 80), ((8, 0), 20), ((9, 0), 132), ((10, 0), 148)]
]
SHARED_BYTES = 44 << 10  # of a block's 48 KiB, less what the kernels declare


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: str(chip.capability))
def test_every_plan_can_be_launched(chip, bits):
    draw = random.Random(0)

    def up_to(bits):
        return int(2 ** draw.uniform(0, bits))

    for _ in range(4000):
        hidden, inner = (128 // bits * up_to(10) for _ in range(2))
        sizes = plans.Sizes(up_to(13), up_to(6), hidden, inner, bits, bits)
        tokens = min(up_to(draw.choice([5, 20])), plans.most_tokens(sizes))
        plan, slots = plans.plan(tokens, sizes, chip), tokens * sizes.top_k
        assert plans.most_groups(slots, sizes.experts, plan.group_size) < 1 << 16
        assert slots * max(sizes.hidden, sizes.inner) <= 1 << 31
        splits, most = plans.persistent(tokens, sizes, chip, True), plans.most_splits(sizes)
        assert (splits is None) == (chip.built_for < (9, 0))
        assert all(0 < own <= min(limit, 16) for own, limit in zip(splits or (1, 1), most, strict=True))
        projections = [(plan.up, 2 * sizes.inner)]
        if plan.sorts:
            projections.append((plan.down, sizes.hidden))
        else:
            assert slots <= 256 and plan.group_size <= 8
            assert plan.down.warps <= warps_per_sm(16, 8, chip, bits)
            assert slots * plan.down.splits * 16 * 4 <= SHARED_BYTES
        for launch, n in projections:
            assert launch.rows == 16 or chip.built_for >= (8, 0)
            assert launch.warps <= warps_per_sm(launch.rows, plan.group_size, chip, bits)
            assert launch.warps % launch.splits == 0
            assert n % (launch.warps // launch.splits * launch.rows) == 0
            assert launch.warps * plan.group_size * (launch.rows + 4) * 4 <= SHARED_BYTES
        blocks = 2 * sizes.inner // (plan.up.warps // plan.up.splits * plan.up.rows)
        assert plan.up.prefetch_bytes * blocks <= sizes.hidden * sizes.inner * bits // 8


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: str(chip.capability))
def test_every_plan_of_a_4_bit_layer_can_be_launched(chip):
    draw = random.Random(0)
    for _ in range(2000):
        m, n, vectors = (int(2 ** draw.uniform(0, bits)) for bits in (12, 18, 12))
        plan = fp4_cuda.plan(m, n, 32 * vectors, chip)
        assert m > 8 or plan == fp4_cuda.plan(1, n, 32 * vectors, chip)
        if isinstance(plan, fp4_cuda.Strips):
            assert chip.built_for >= (9, 0) and 0 < plan.splits <= 16
            assert n >= (32 if m > 8 else 16) and vectors >= (4 if m > 8 else 8)
            continue
        assert plan.rows == 16 or chip.built_for >= (8, 0)
        assert 0 < plan.warps <= warps_per_sm(plan.rows, plan.tokens, chip, 4)
        assert plan.warps * plan.tokens * (plan.rows + 4) * 4 <= SHARED_BYTES
