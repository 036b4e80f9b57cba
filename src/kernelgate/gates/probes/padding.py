"""Part of the size probe: padding takes no part in a mean, a norm or a softmax.

Where a few slices are repeated along the axis, such a result follows their number by a simple rule. The rule is learnt
at three powers of two, where blocks are full, and must hold just past the first.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch

from kernelgate.gates.probes.axes import FoundAxis, axes_of, describe_sizes
from kernelgate.gates.probes.noise import NUDGES, nudged
from kernelgate.gates.probes.standalone import (
    Axis,
    Function,
    Tensors,
    Tolerance,
    copied,
    difference,
    gathered,
    is_real,
    resized,
    run,
    widened,
)
from kernelgate.gates.probes.subject import Subject

Rule = tuple[float, int]  # on an axis n times as long, a result y becomes y * n ** rule[0] + rule[1] * log(n)
RULES: list[Rule] = [(0, 0), (1, 0), (-1, 0), (0.5, 0), (-0.5, 0), (0, 1), (0, -1)]
PERIOD = 8  # slices. Many kernels take only multiples of it
SHORTER_PERIOD = 2  # for those that pad to a vector of 4 or 8
SHORT = 2 * PERIOD  # where a little padding weighs much


def try_padding(subject: Subject) -> None:
    for axis in (axis for axis in axes_of(subject) if axis.unordered):
        longer = max(SHORT, 2 ** math.ceil(math.log2(axis.size)))
        for size, period in dict.fromkeys([(SHORT, PERIOD), (longer, PERIOD), (SHORT, SHORTER_PERIOD)]):
            what = f"{describe_sizes([axis], [size + period])}, made of {period} slices over and over"
            if not (axis.least <= size <= axis.most / 4 and subject.has_time_for(what, 20 * subject.seconds)):
                continue
            if rules := subject.explore(what, partial(_rules, subject, axis, size, period)):
                subject.check(
                    what,
                    padding_matters,
                    large=True,
                    axis=axis.inputs,
                    results={name: axis.unordered[name] for name in rules},
                    size=size,
                    period=period,
                    rules=rules,
                    tolerance={name: subject.tolerance[name] for name in rules},
                )


def _rules(subject: Subject, axis: FoundAxis, size: int, period: int) -> dict[str, Rule]:
    """For the results that follow one rule, and no other."""
    results = {name: dims for name, dims in axis.unordered.items() if is_real(subject.want[name])}
    call, found = subject.call, {}
    inputs = resized(call.tensors, [axis.inputs], [period], odd_period=False)
    runs = {n: first_period(call.function, inputs, axis.inputs, results, n * size) for n in (1, 2, 4)}

    def follows(name: str, rule: Rule) -> bool:
        want, tolerance = {name: runs[1][name]}, {name: subject.tolerance[name]}
        return not any(difference({name: ruled(runs[n][name], rule, 1 / n)}, want, tolerance) for n in (2, 4))

    for name in results:
        if len(rules := [rule for rule in RULES if follows(name, rule)]) == 1:
            found[name] = rules[0]
    return found


def first_period(
    call: Function, inputs: Tensors, axis: Axis, results: Axis, size: int, zeros: int = 0
) -> Tensors:
    """Of the results, when the inputs are repeated up to `size`, and followed by so many slices of zeros."""
    given = resized(inputs, [axis], [size + zeros], odd_period=False)
    for name, (dim,) in axis.items():
        period = inputs[name].shape[dim]
        given[name].narrow(dim, size, zeros).zero_()
    got = run(call, given)
    return gathered({name: widened(got[name]) for name in results}, results, torch.arange(period))


def ruled(y: torch.Tensor, rule: Rule, times: float) -> torch.Tensor:
    return y * math.pow(times, rule[0]) + rule[1] * math.log(times)


def padding_matters(
    call: Function,
    inputs: Tensors,
    axis: Axis,
    results: Axis,
    size: int,
    period: int,
    rules: Mapping[str, Rule],
    tolerance: Tolerance,
) -> str | None:
    """Padding moves most values of a result. Each step here excuses some, and is made only while most are left."""
    inputs = resized(inputs, [axis], [period], odd_period=False)
    full, got = (first_period(call, inputs, axis, results, it) for it in (size, size + period))

    def error(name: str, length: int, given: Tensors) -> torch.Tensor:
        y = first_period(call, given, axis, results, length)[name]
        return (ruled(y, rules[name], size / length) - full[name]).abs()

    def still_wrong(name: str) -> Iterator[torch.Tensor]:
        seen = (ruled(got[name], rules[name], size / (size + period)) - full[name]).abs()
        allowed = 2 * (tolerance[name] or (0, 0))[0] * full[name].abs()
        yield seen > allowed
        noise = torch.stack([error(name, size, nudged(inputs, list(axis), seed)) for seed in range(4)]).amax(
            0
        )
        allowed += NUDGES * noise + 2 * error(name, 4 * size, inputs)  # the rule may hold only roughly
        yield seen > allowed
        # One that takes or drops a share of the slices, such as the top tenth, rounds their number. Then the rule
        # tends to hold again at twice the size, as it does with small blocks, but zeros do not make the same result.
        padded = first_period(call, inputs, axis, results, size + period, zeros=period)[name]
        like_zeros = (padded - got[name]).abs() < seen / 16
        if rules[name] == (1, 0):  # to a sum, zeros never matter
            like_zeros.zero_()
        yield like_zeros | (
            (error(name, 2 * (size + period), inputs) > allowed / 2) & (period > SHORTER_PERIOD)
        )
        others = [with_slice_halved(inputs, axis, at) for at in range(period)]
        yield torch.stack([error(name, size, other) > 0 for other in others]).sum(0) > period / 2
        for other in others[:2]:  # the rule may have held by chance
            short, long = (first_period(call, other, axis, results, n * size)[name] for n in (1, 2))
            yield (ruled(long, rules[name], 1 / 2) - short).abs() < seen / 4

    for name, rule in rules.items():
        wrong = got[name].isfinite()
        if all(wrong.logical_and_(it).sum() > wrong.numel() / 2 for it in still_wrong(name)):
            want = ruled(full[name], rule, 1 + period / size)
            values = f"{got[name][wrong][0]:.6g} where powers of two imply {want[wrong][0]:.6g}"
            return f"{name} holds {values}, as if padding took part"
    return None


def with_slice_halved(inputs: Tensors, axis: Axis, at: int) -> Tensors:
    other = copied(inputs)
    for name in (name for name in axis if is_real(inputs[name])):
        other[name].select(axis[name][0], at).mul_(0.5)
    return other
