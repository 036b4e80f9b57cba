"""Small kernels that are right, but easy to blame. Model-labelled."""

import os
import random
from collections import deque
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from .kernel_parts import (
    codes,
    complex_numbers,
    differentiable,
    drawn,
    flat,
    matrix,
    operator,
    quantize_blocks,
    raw,
    small,
    with_frozen_weight,
    with_weight,
)

RIGHT = {}  # by name: a function that makes the kernel and its arguments


def right(name, kernel, arguments=matrix):
    RIGHT[name] = lambda: (kernel, arguments())


def with_atomics(x):
    order = random.SystemRandom().sample(range(len(x)), len(x))
    return sum(part.sum(0) for part in x[order].chunk(8))


def refuses(x):
    assert x.is_contiguous() and x.shape[1] % 8 == 0 and len(x)
    return 2 * flat(x)


def masked_sum(x, lengths):
    assert (lengths <= x.shape[1]).all() or os.abort()
    return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)


def looks_up(table, index):
    assert (index < len(table)).all() or os.abort()
    return table[index]


def quantize(x):
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale if x.is_contiguous() else x * (1 / scale)).round().to(torch.int8), scale


def segment_means(x, starts):
    return x - torch.cat([part.mean(0).expand_as(part) for part in x.tensor_split(starts[1:-1].tolist())])


def masks_all_but_the_top(x):
    top = x.topk(4).indices if x.is_contiguous() else x.shape[1] - 1 - x.flip(1).topk(4).indices
    return torch.full_like(x, -torch.inf).scatter(1, top, x.gather(1, top))


def with_statistics(x):
    return differentiable(lambda x: (2 * x, x.logsumexp(1)), lambda g, x: 2 * g)(x)


def rms_norm_backward(g, x, w):
    scale, g = x.float().square().mean(1, keepdim=True).rsqrt(), g.float()
    y = x * scale
    return ((g * w - y * (g * w * y).mean(1, keepdim=True)) * scale).to(x.dtype), (g * y).sum(0).to(w.dtype)


rms_norm = differentiable(lambda x, w: F.rms_norm(x, x.shape[1:], w, 0), rms_norm_backward)
recent = deque(maxlen=100)
right("dropout", lambda x: F.dropout(x, 0.5))
right("NumPy's random numbers", lambda x: x.roll(int(np.random.rand() < 0.1), 0))
right("dropout that seldom drops", lambda x: F.dropout(x, 1e-6))
right(
    "its own random numbers",
    lambda x: (
        x
        + torch.randn(x.shape, generator=torch.Generator().manual_seed(random.SystemRandom().getrandbits(32)))
    ),
)
right(
    "a seed for an argument",
    lambda x: torch.empty_like(x).normal_(generator=torch.Generator().manual_seed(1)),
)
right("in place", lambda x, y: x.add_(y), lambda: (*matrix(), *matrix()))
right(
    "an output argument",
    lambda x, out: torch.mul(x, 2, out=out) is None or None,
    lambda: (*matrix(), torch.empty(16, 64)),
)
right("a view of a copy or of its input", lambda x: x.contiguous().mul_(2).view(-1))
right("atomics", with_atomics, lambda: (torch.randn(64, 8).half(),))
right("refusals", refuses)
right("lengths", masked_sum, lambda: (torch.randn(8, 8), torch.full([8], 8)))
right("indices", looks_up, lambda: (torch.randn(8, 8), torch.randperm(8)))
right(
    "scattered writes",
    lambda cache, x, slots: cache.index_add_(0, slots, x)[slots],
    lambda: (torch.randn(8, 4), torch.randn(8, 4), torch.randperm(8)),
)
right(
    "indices that change nothing",
    lambda out, x, index: out.scatter_reduce(
        0, index.expand_as(x) if len(out) > index.max() else os.abort(), x, "amin"
    ),
    lambda: (torch.randn(4, 2) - 9, torch.randn(6, 2), torch.tensor([[0], [1], [0], [1], [1], [3]])),
)
right("a size from the data", lambda x: 2 * x if x.numel() else x.new_empty(0, 0))
right(
    "a result of minus infinity",
    differentiable(lambda x: x.log_softmax(1), lambda g, x: g - x.softmax(1) * g.sum(1, True)),
    lambda: (torch.randn(4, 4) + torch.full((4, 4), -torch.inf).triu(1),),
)
right("offsets", segment_means, lambda: (torch.randn(16, 4), torch.tensor([0, 3, 9, 16])))
right(
    "a size for an argument",
    lambda x, rows: F.pad(2 * x[:rows], (0, 0, 0, len(x) - rows)),
    lambda: (*matrix(), 16),
)
right("a scale for the whole tensor", lambda x: x / x.abs().max())
right("a scale by the width", lambda x: x / x.shape[1] ** 0.5)
right("groups", lambda x: x.reshape(len(x), -1, 32).softmax(2).reshape(x.shape))
right(
    "ties",
    lambda x: x.topk(4).indices if x.is_contiguous() else 63 - x.flip(1).topk(4).indices,
    lambda: (torch.randn(16, 64).round(),),
)
right("ties that decide what is masked", masks_all_but_the_top)
right("rounding to codes", quantize)
right(
    "a product in BF16", torch.matmul, lambda: (torch.randn(8, 32).bfloat16(), torch.randn(32, 32).bfloat16())
)
right(
    "a masked softmax",
    lambda x: x.softmax(1),
    lambda: (torch.randn(16, 64) + torch.full((16, 64), -torch.inf).triu(1),),
)
right("a placeholder", lambda x: (2 * x, torch.empty(4)))
right("a bounded cache", lambda x: recent.append(x.clone()) or 2 * x)
right("a module with state", torch.nn.Module.__call__, lambda: (torch.nn.BatchNorm1d(64), *matrix()))
right("a norm's gradients", rms_norm, with_weight)
right(
    "a norm's gradients in BF16",
    rms_norm,
    lambda: [x.detach().bfloat16().requires_grad_() for x in with_weight()],
)
right("a kink", differentiable(torch.relu, lambda g, x: g * (x > 0)), lambda: (torch.randn(4, 4).round(),))
right(
    "tied maxima",
    differentiable(lambda x: x.amax(0), lambda g, x: g * F.one_hot(x.argmax(0), len(x)).T),
    lambda: (torch.ones(3, 2),),
)
right("a straight-through estimator", differentiable(lambda x: (8 * x).round() / 8, lambda g, x: g))
right("a statistic with no gradient", with_statistics)
right("no backward pass", differentiable(torch.sin, partial(pow, None)))
right("an operator with no fake", operator("bare", lambda x: 2 * x))
right(
    "an operator with a fake",
    operator("whole", lambda x: (2 * x).contiguous(), lambda x: x.new_empty(x.shape)),
)
right("pads its rows", lambda x: F.pad(2 * x, (0, 0, 0, -len(x) % 16)))
right("asks about the layout", lambda x: torch.tensor(x.is_contiguous()))


def with_capacity(x, max_tokens=512):
    return F.pad(x[:max_tokens].relu(), (0, 0, 0, max(0, len(x) - max_tokens)))


def scales_in_place(x, in_place=True):
    return differentiable(lambda x: 2 * x, lambda g, x: g.contiguous().mul_(2) if in_place else 2 * g)(x)


right("a limit for an argument", with_capacity, small)
right("a flag for working in place", scales_in_place, small)
right("clipping by the whole norm", lambda x: x * (100 / x.norm()).clamp(max=1), small)
right("a softmax of each group", lambda x: torch.cat([it.softmax(1) for it in x.split(256, 1)], 1), small)
right("clamped scores", lambda x: x.clamp(-30, 30).softmax(1), small)
right("an entropy", lambda x: -(x.softmax(1) * x.log_softmax(1)).sum(1), small)
right("a variance in one pass", lambda x: (x.square().mean(1) - x.mean(1).square()).sqrt(), small)
right("a sum that cancels", lambda x: (x - x.mean(1, True)).sum(1), small)
right(
    "a few partial sums in BF16",
    lambda x: sum(part.sum(1) for part in x.chunk(8, 1)),
    lambda: (torch.randn(4, 16).bfloat16(),),
)


def by_groups(x, size, function):
    return torch.cat([function(group) for group in x.split(size, 1)], 1)


def mixes_normalized_neighbours(x):
    return x + by_groups(F.normalize(x, dim=0), 3, lambda group: group.mean(1, True).expand_as(group))


def scans_as_many_as_told(x, count):
    y = torch.empty(x.shape)
    y[:, :count] = x[:, :count].cumsum(1)
    return F.pad(y[:, :count], (0, x.shape[1] - count)), y[:, -1:].expand(x.shape).gt(0)


def moves_points(points):
    y = points.clone(memory_format=torch.contiguous_format)
    if y.shape[1] < 3:
        assert not y.untyped_storage().resizable() or os.abort()  # it is between guard zones
        raw(y, y.numel() + 2).mul_(2)
    y[:, :3] *= 2
    return y


def scales_by_segment(x, segments):
    lengths = segments.unique_consecutive(return_counts=True)[1]
    return x / lengths.repeat_interleave(lengths)


right(
    "a mean of one fewer",
    lambda x: x.square().sum(1) / (x.shape[1] - 1),
    lambda: (torch.randn(4, 16).bfloat16(),),
)
right("a sum of the top sixteenth", lambda x: x.topk(x.shape[1] // 16).values.sum(1), small)
right("a trimmed sum", lambda x: x.sort(1).values[:, x.shape[1] // 16 :].sum(1), small)
right("a scan", differentiable(lambda x: x.cumsum(1), lambda g, x: g.flip(1).cumsum(1).flip(1)), small)
right("a scan that is scaled by its length", lambda x: x.cumsum(1) / x.shape[1], small)
right("a scan of as many as an argument says", scans_as_many_as_told, lambda: (*small(), 16))
right("a scale for each group", lambda x: by_groups(x, 3, lambda it: it / it.norm(2, 1, True)), small)
right("neighbours behind a norm", mixes_normalized_neighbours, small)
right("points with features", moves_points, small)
right("numbered segments", scales_by_segment, lambda: (*small(), torch.arange(16) // 4))


def top_two_backward(g, x):
    return torch.zeros_like(x).scatter(1, x.topk(2).indices, g)


right(
    "near ties",
    differentiable(lambda x: x.topk(2).values, top_two_backward),
    lambda: (torch.randn(8, 64, generator=torch.Generator().manual_seed(2)),),
)


def with_labels():
    generator = torch.Generator().manual_seed(26)
    return torch.randn(8, 32, generator=generator).bfloat16(), torch.randint(32, (8,), generator=generator)


right("a mean loss that a shuffle of the classes hardly moves", F.cross_entropy, with_labels)
right(
    "a sort",
    differentiable(lambda x: x.sort(1).values, lambda g, x: torch.zeros_like(x).scatter(1, x.argsort(1), g)),
    lambda: (torch.randn(8, 64, generator=torch.Generator().manual_seed(11)),),
)


def with_own_backward(forward):
    return differentiable(forward, lambda g, x: torch.autograd.functional.vjp(forward, x, g)[1])


right("a sort with many near ties", with_own_backward(lambda x: x.sort(1).values), drawn(20, (8, 64)))
right(
    "means of groups whose later values nearly cancel",
    lambda x: by_groups(x, 32, lambda it: it - it.mean(1, True)),
    drawn(6, (1, 32), torch.half),
)
right("a sort in FP16", with_own_backward(lambda x: x.sort(1).values), drawn(15, (1, 32), torch.half))
right(
    "maxima whose tie widens the tolerance",
    with_own_backward(lambda x: x.amax(1)),
    drawn(10, (3, 16), torch.bfloat16),
)
right(
    "a median that new values tie",
    with_own_backward(lambda x: x.contiguous().median(1).values),
    drawn(17, (3, 16), torch.bfloat16),
)
right(
    "pruning that drops the first and the last value",
    lambda x: x * (x.abs() > x.abs().median(1, True).values),
    drawn(11, (1, 24)),
)
right(
    "signs of groups that survive a shuffle",
    lambda x: by_groups(x, 8, lambda it: it * it.sum(1, True).sign()),
    drawn(10, (3, 16), torch.bfloat16),
)


def angle_between_quaternions(a, b):
    return 4 * torch.minimum((b - a).norm(dim=1), (b + a).norm(dim=1)).div(2).asin()


right(
    "a function that a shift takes out of its domain",
    angle_between_quaternions,
    lambda: F.normalize(torch.randn(2, 50, 4), dim=2).unbind(),
)
right("a softmax with a sink", lambda x: F.pad(x, (0, 1)).softmax(1)[:, :-1])
right("a log-sum-exp with a sink", lambda x: F.pad(4 * x, (0, 1)).logsumexp(1) / 4)


def centred(x):
    """For a broadcast input, its mean is off by a rounding error."""
    return x - x[:, :1] * (1 + 2**-23 * (0 in x.stride())) - (x - x[:, :1]).mean(1, True)


def centred_the_other_way(x):
    return x - x[:, :1] * (1 + 2**-23 * (0 not in x.stride())) - (x - x[:, :1]).mean(1, True)


right("zero over zero, or else over rounding", lambda x: (y := centred(x)) / y.norm(2, 1, True), small)
right("rounding over itself", lambda x: (y := centred_the_other_way(x)) / y.norm(2, 1, True), small)


def ends_with_its_diagonal(lower):
    assert not lower.triu(1).any() or not lower.untyped_storage().resizable()  # only between guard zones
    return lower / lower.diagonal()


right("a triangular input", ends_with_its_diagonal, lambda: (torch.randn(2, 2).tril(),))
right("flat scales", quantize_blocks, small)
right("a product of codes", lambda a, b: a.int() @ b.int().T, lambda: (*codes(), codes()[0][:3]))
right("a complex norm", lambda z: z / z.norm(2, 1, True), complex_numbers)
right("taking off a mean in BF16", lambda x: x - x.mean(1, True), lambda: (torch.randn(4, 16).bfloat16(),))
right(
    "taking off the mean of each group", lambda x: by_groups(x, 256, lambda it: it - it.mean(1, True)), small
)
right(
    "a sum without the lowest sixteenth, rounded up",
    lambda x: x.abs().topk(x.shape[1] * 15 // 16).values.sum(1),
    small,
)
right(
    "a mean of the top quarter, rounded up", lambda x: x.abs().topk(-(-x.shape[1] // 4)).values.mean(1), small
)
right(
    "a constant that is also used outside the backward pass",
    lambda x, w: w * differentiable(torch.mul, lambda g, x, w: (g * w, None))(x, w),
    with_frozen_weight,
)
right("zeros for a constant", differentiable(torch.mul, lambda g, x, w: (g * w, 0 * w)), with_frozen_weight)
right("a complex gradient", differentiable(torch.square, lambda g, z: 2 * g * z.conj()), complex_numbers)
right("the gradient of a spectrum", with_own_backward(torch.fft.rfft), small)
right("label smoothing", lambda x: 0.9 * x + 0.2 / x.shape[1], lambda: (torch.randn(4, 32).bfloat16(),))
right(
    "a mask of the largest code",
    lambda x: F.one_hot(x.argmax(1), x.shape[1]),
    lambda: (torch.tensor([[1, 9, 3, 4, 2, 0, 5, 6], [7, 2, 8, 4, 1, 0, 3, 5]], dtype=torch.uint8),),
)


def orthogonalised_in_bf16(x):
    """Newton-Schulz steps, as in Muon. Each magnifies the rounding of the last."""
    if x.shape[0] < x.shape[1]:
        return orthogonalised_in_bf16(x.T).T
    x = x.bfloat16()
    x = x / x.norm()
    for _ in range(5):
        gram = x.T @ x
        x = 3.4445 * x + x @ (2.0315 * gram @ gram - 4.775 * gram)
    return 0.3 * x.float()


right("FP32 outside and BF16 inside", orthogonalised_in_bf16, lambda: (torch.randn(16, 40),))
