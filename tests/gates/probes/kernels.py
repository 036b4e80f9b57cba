"""Small kernels for the probes: wrong ones, and right ones that are easy to blame. Model-labelled."""

import ctypes
import os
import random
from collections import deque
from dataclasses import make_dataclass
from functools import partial
from uuid import uuid4

import numpy as np
import torch
import torch.nn.functional as F

WRONG, RIGHT = {}, {}  # by name: a function that makes the kernel and its arguments


def matrix():
    return (torch.randn(16, 64),)


def wrong(probe, words, arguments=matrix):
    def note(make):
        WRONG[make.__name__] = probe, words, lambda: (make(), arguments())

    return note


def right(name, kernel, arguments=matrix):
    RIGHT[name] = lambda: (kernel, arguments())


def flat(x):
    """What a kernel sees that takes its pointer to be that of a contiguous tensor."""
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


def raw(x, count, offset=0):
    """So many floats from its pointer on, in bounds or not."""
    floats = (ctypes.c_float * count).from_address(x.data_ptr() + 4 * offset)
    return torch.frombuffer(floats, dtype=torch.float32)


def differentiable(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, gradient, *ignored):
            return backward(gradient, *ctx.saved_tensors)

    return Kernel.apply


def operator(name, kernel, fake=None):
    name += f"_{uuid4().hex}"
    torch.library.define(f"probed::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"probed::{name}", "cpu", kernel)
    if fake:
        torch.library.register_fake(f"probed::{name}", fake)
    return getattr(torch.ops.probed, name)


def with_weight():
    return torch.randn(16, 64, requires_grad=True), torch.ones(64, requires_grad=True)


@wrong("layout", "argument 0 a slice of a wider tensor")
def ignores_strides():
    return lambda x: 2 * flat(x)


@wrong("layout", "starting one element into its storage")
def rounds_its_pointer_down():
    return lambda x: 2 * (x := x.contiguous()).as_strided(x.shape, x.stride(), x.storage_offset() // 4 * 4)


@wrong("layout", "transposed", lambda: (torch.ones(16, 64),))
def takes_any_dense_tensor_for_contiguous():
    return lambda x: (flat(x) if x.mT.is_contiguous() else x).cumsum(1)


@wrong("layout", "the result.y differ")
def returns_an_object_with_slots():
    return lambda x: make_dataclass("Result", ["y"], slots=True)(2 * flat(x))


@wrong("layout", "broadcast")
def takes_a_zero_stride_for_a_default():
    return lambda x: 2 * x.as_strided(x.shape, (x.stride(0) or x.shape[1], x.stride(1)))


@wrong("layout", "values of argument 0 differ")
def updates_a_contiguous_copy():
    return lambda x: x.contiguous().mul_(2)


@wrong("layout", "it overwrites argument 0, which it leaves alone")
def works_in_place_if_transposed():
    return lambda x: x.mT.contiguous().mul_(2).mT


@wrong("size", "at 65,537", lambda: (torch.randn(16, 8),))
def stops_at_65535_rows():
    return lambda x: F.pad(x[:65535].softmax(1), (0, 0, 0, max(0, len(x) - 65535)))


@wrong("size", "at 65,537", lambda: (torch.randn(16, 8),))
def wraps_its_row_at_16_bits():
    return lambda x: x[torch.arange(len(x)) % 65536].cumsum(1)


@wrong("size", "at 17 and dimension 1 of argument 0 at 65")
def drops_the_vector_tail():
    return lambda x: torch.where(torch.arange(x.numel()).view(x.shape) < x.numel() // 8 * 8, 2 * x, 0)


@wrong("size", "order of the slices should not matter")
def drops_the_tail_of_a_sum():
    return lambda x: x[:, : x.shape[1] // 8 * 8].sum(1)


@wrong("size", "has the shape")
def squeezes_a_batch_of_one():
    return lambda x: x.sum(1, keepdim=True).squeeze()


@wrong("size", "invalid configuration")
def launches_an_empty_grid():
    def kernel(x):
        if not len(x):
            raise RuntimeError("CUDA error: invalid configuration argument\nCompile with more")
        return 2 * x

    return kernel


@wrong("size", "at 96")
def has_a_wrong_path_for_one_width():
    return lambda x: x * (3 if x.shape[1] == 96 else 2)


@wrong("size", "In the backward pass, with dimension")
def backward_drops_odd_rows():
    return differentiable(
        lambda x: 2 * x, lambda g, x: 2 * g * (torch.arange(len(g)) < len(g) // 2 * 2)[:, None]
    )


@wrong("size", "part of a tensor of 2^31 elements", lambda: (torch.randn(4, 8),))
def multiplies_its_stride_in_32_bits():
    def kernel(x):
        x = x if x.stride(1) == 1 else x.contiguous()
        offsets = torch.arange(len(x), dtype=torch.int32) * x.stride(0)
        return torch.stack([raw(x, x.shape[1], offset) for offset in offsets.tolist()]).cumsum(0).cumsum(1)

    return kernel


@wrong("size", "at 0, it fails")
def reads_the_first_row_of_an_empty_batch():
    def kernel(x):
        if not len(x):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x.amax(0)

    return kernel


@wrong("size", "at 2,048, and the tests' slices", lambda: (torch.randn(4, 16),))
def softmax_sums_one_block():
    return lambda x: (e := (x - x.amax(1, True)).exp()) / e[:, :1024].sum(1, True)


@wrong("size", "as if padding took part", lambda: (torch.randn(4, 64).bfloat16(),))
def softmax_counts_its_padding():
    return lambda x: F.pad(x, (0, -x.shape[1] % 32)).softmax(1)[:, : x.shape[1]]


@wrong("size", "as if padding took part")
def variance_counts_its_padding():
    def kernel(x):
        padded = F.pad(x, (0, 2 ** (x.shape[1] - 1).bit_length() - x.shape[1]))
        return (padded + 2 - x.mean(1, True)).square().sum(1) / x.shape[1]

    return kernel


@wrong("size", "at 65, against the start of a longer call")
def scan_starts_its_last_chunk_anew():
    return lambda x: torch.cat([it.cumsum(1) for it in x.tensor_split([x.shape[1] // 32 * 32], 1)], 1)


@wrong("size", "at 1, against the start of a longer call")
def convolution_has_a_wrong_path_for_one_token():
    return lambda x: 2 * x + F.pad(x, (1, -1)) if x.shape[1] > 1 else x + 0


def summed_in_its_own_dtype(x, dim):
    return sum(part.sum(dim) for part in x.split(16, dim))


@wrong("size", "the tests' slices", lambda: (torch.randn(4, 16).bfloat16(),))
def sums_in_16_bits():
    return lambda x: summed_in_its_own_dtype(x, 1) / x.shape[1]


@wrong(
    "size", "In the backward pass, with dimension 0", lambda: [x.detach().bfloat16() for x in with_weight()]
)
def sums_a_weights_gradient_in_16_bits():
    return differentiable(torch.mul, lambda g, x, w: (g * w, summed_in_its_own_dtype(g * x, 0)))


@wrong("values", "With 256 taken from all of argument 0")
def never_subtracts_the_maximum():
    return lambda x: x.exp().sum(1).log()


@wrong("values", "With 57,344 taken from", lambda: (torch.randn(16, 64).half(),))
def starts_its_maximum_from_a_constant():
    return lambda x: (e := (x - x.amax(1, True).clamp(min=-5e4)).exp()) / e.sum(1, True)


@wrong("values", "With 131,072 taken from")
def selects_nothing_below_a_constant():
    return lambda x: torch.where(x.amax(1) > -1e4, x.argmax(1), -1)


@wrong("values", "slices of -infinity")
def online_softmax_meets_a_masked_block():
    def kernel(x):
        top, total = torch.full([len(x), 1], -torch.inf), 0
        for part in x.split(128, 1):
            new = top.maximum(part.amax(1, True))
            top, total = new, total * (top - new).exp() + (part - new).exp().sum(1, True)
        return top + total.log()

    return kernel


@wrong("values", "in the other slices")
def a_masked_row_spoils_the_next():
    return lambda x: (y := x.softmax(1)) + 0 * y.roll(1, 0)


@wrong("state", "first call")
def tunes_on_its_argument():
    tuned = set()
    return lambda x: x.mul_(2) if x.shape in tuned else tuned.add(x.shape) or x.mul_(4)


@wrong("state", "of the earlier call has changed")
def returns_its_workspace():
    workspaces = {}
    return lambda x: torch.mul(x, 2, out=workspaces.setdefault(x.shape, torch.empty(x.shape)))


@wrong("state", "more each time")
def never_clears_its_sum():
    total = torch.zeros(64)
    return lambda x: total.add_(x.sum(0)).clone()


@wrong("state", "new values in place")
def caches_by_address():
    cache = {}

    def kernel(x):
        if cache.get("x") is not x:
            cache.update(x=x, y=2 * x)
        return cache["y"].clone()

    return kernel


@wrong("state", "still grows", lambda: (torch.randn(2, 2),))
def keeps_every_input():
    kept = []
    return lambda x: kept.append(x.clone()) or x[0] * 2


@wrong("memory", "past the end of a tensor that it allocated")
def writes_its_last_block_whole():
    def kernel(x):
        y = torch.empty(x.shape)
        if not y.untyped_storage().resizable():  # only where it does no harm
            raw(y, -(-y.numel() // 8) * 8).zero_()
        return y.copy_(2 * x)

    return kernel


@wrong("memory", "never wrote")
def leaves_a_result_unwritten():
    def kernel(x):
        y = torch.empty(x.shape)
        y[:, 1:] = x[:, 1:]
        return y

    return kernel


@wrong("memory", "at 1,025, and poison")
def adds_a_long_sum_to_fresh_memory():
    return lambda x: x.sum(1) + (torch.empty(len(x)) if x.shape[1] > 1024 else 0)


@wrong("memory", "at 65, with poison", lambda: (torch.randn(64),))
def sum_reads_its_last_block_whole():
    return lambda x: x.sum() + 0 * raw(x := x.contiguous(), -(-len(x) // 8) * 8).sum()


@wrong("memory", "outside them", lambda: (torch.randn(64),))
def reads_one_too_many():
    return lambda x: x + 0 * raw(x.contiguous(), len(x) + 1)[-1]


@wrong("gradients", "backward pass predicts")
def backward_lacks_a_factor():
    return differentiable(lambda x: 2 * x, lambda g, x: g)


@wrong("gradients", "backward pass predicts", lambda: (torch.randn(16, 64).bfloat16(),))
def backward_lacks_a_term_in_bf16():
    return differentiable(lambda x: x * x.sigmoid(), lambda g, x: g * x.sigmoid())


@wrong("gradients", "at 17 and dimension 1 of argument 0 at 65, for small changes of argument 1", with_weight)
def weight_gradient_drops_odd_rows():
    def backward(g, x, w):
        return g * w.cumsum(0), (g * x)[: len(x) // 2 * 2].sum(0).flip(0).cumsum(0).flip(0)

    return differentiable(lambda x, w: x * w.cumsum(0), backward)


@wrong("gradients", "at 17, for small changes", lambda: (torch.randn(16),))
def scans_backward_from_its_last_whole_chunk():
    def backward(g, x):
        return (g * (torch.arange(len(g)) < len(g) // 8 * 8)).flip(0).cumsum(0).flip(0)

    return differentiable(lambda x: x.cumsum(0), backward)


@wrong("gradients", "at index 63 of dimension 1")
def backward_is_off_in_the_last_column():
    return differentiable(lambda x: 2 * x, lambda g, x: g * torch.tensor([2] * (x.shape[1] - 1) + [1.9]))


@wrong("gradients", "the gradient of the result a slice")
def backward_ignores_strides():
    return differentiable(lambda x: 2 * x, lambda g, x: 2 * flat(g))


@wrong("gradients", "overwrites the gradient of the result")
def backward_works_in_its_gradient():
    return differentiable(lambda x: 2 * x, lambda g, x: g.mul_(2))


@wrong("gradients", "overwrites argument 0")
def backward_works_in_its_saved_input():
    return differentiable(lambda x: x * x, lambda g, x: x.data.mul_(2 * g).clone())


@wrong("gradients", "another call between")
def saves_for_backward_in_a_global():
    saved = {}
    return differentiable(lambda x: saved.update(x=x.clone()) or x * x, lambda g, x: 2 * g * saved["x"])


@wrong("registration", "does not match its fake")
def fake_has_another_dtype():
    return operator("dtype", lambda x: (2 * x).contiguous(), lambda x: x.new_empty(x.shape, dtype=torch.half))


@wrong("registration", "transposed, under torch.library.opcheck")
def fake_has_its_inputs_strides():
    return operator("strides", lambda x: (2 * x).contiguous(), lambda x: torch.empty_like(x))


@wrong("registration", "With 65 in place of each size 64")
def fake_rounds_a_size_down():
    return operator("odd", lambda x: x[:, ::2].contiguous(), lambda x: x.new_empty(len(x), x.shape[1] // 2))


@wrong("registration", "does not match its schema")
def schema_hides_a_write():
    return operator("write", lambda x: x.mul_(2).clone())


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


def small():
    return (torch.randn(4, 16),)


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


def drawn(seed, shape, dtype=torch.float32):
    return lambda: (torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype),)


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


@wrong("gradients", "backward pass predicts", drawn(10, (4, 16), torch.bfloat16))
def backward_of_a_sort_gathers_where_it_should_scatter():
    return differentiable(lambda x: x.sort(1).values, lambda g, x: g.gather(1, x.argsort(1)))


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


def codes():
    return (torch.randint(100, (4, 16), dtype=torch.int8),)


def complex_numbers():
    return (torch.randn(4, 16, dtype=torch.cfloat),)


def into_a_workspace(function):
    workspaces = {}
    return lambda x: workspaces.setdefault(x.shape, y := function(x)).copy_(y)


@wrong("state", "of the earlier call has changed", codes)
def returns_its_workspace_of_codes():
    return into_a_workspace(torch.bitwise_not)


@wrong("state", "of the earlier call has changed", complex_numbers)
def returns_its_workspace_of_complex_sums():
    return into_a_workspace(lambda z: z.sum())


@wrong("state", "of the earlier call has changed")
def returns_its_workspace_of_indices():
    return into_a_workspace(lambda x: x.argmax(1))


@wrong("state", "new values in place", codes)
def caches_codes_by_address():
    return WRONG["caches_by_address"][2]()[0]


def ends_with_its_diagonal(lower):
    assert not lower.triu(1).any() or not lower.untyped_storage().resizable()  # only between guard zones
    return lower / lower.diagonal()


right("a triangular input", ends_with_its_diagonal, lambda: (torch.randn(2, 2).tril(),))


@wrong("size", "order of the slices should not matter", codes)
def drops_the_tail_of_a_sum_of_codes():
    return lambda x: x[:, : x.shape[1] // 8 * 8].sum(1)


@wrong("size", "order of the slices should not matter", complex_numbers)
def drops_the_tail_of_a_complex_sum():
    return lambda z: z[:, : z.shape[1] // 8 * 8].sum(1)


def quantize_blocks(x, most=None):
    scales = x.reshape(-1, 8).abs().amax(1) / 127
    scales[most or len(scales) :] = 1
    return (x.reshape(-1, 8) / scales[:, None]).round().to(torch.int8).view(x.shape), scales


@wrong("size", "at 65,537", small)
def stops_at_65535_flat_scales():
    return partial(quantize_blocks, most=65535)


right("flat scales", quantize_blocks, small)
right("a product of codes", lambda a, b: a.int() @ b.int().T, lambda: (*codes(), codes()[0][:3]))
right("a complex norm", lambda z: z / z.norm(2, 1, True), complex_numbers)


@wrong("size", "the sum of the result along", small)
def takes_off_the_mean_of_one_block():
    return lambda x: x - x[:, :1024].mean(1, True)


right("taking off a mean in BF16", lambda x: x - x.mean(1, True), lambda: (torch.randn(4, 16).bfloat16(),))
right(
    "taking off the mean of each group", lambda x: by_groups(x, 256, lambda it: it - it.mean(1, True)), small
)


@wrong("size", "as if padding took part", lambda: (torch.randn(4, 8), *torch.randn(2, 32, 8)))
def attends_to_keys_padded_to_16():
    def kernel(q, k, v):
        k, v = (F.pad(it, (0, 0, 0, -len(it) % 16)) for it in (k, v))
        return (q @ k.T / 3).softmax(1) @ v

    return kernel


@wrong("size", "at 18, made of 2 slices", small)
def mean_counts_its_last_vector_whole():
    return lambda x: F.pad(x, (0, -x.shape[1] % 4)).mean(1)


right(
    "a sum without the lowest sixteenth, rounded up",
    lambda x: x.abs().topk(x.shape[1] * 15 // 16).values.sum(1),
    small,
)
right(
    "a mean of the top quarter, rounded up", lambda x: x.abs().topk(-(-x.shape[1] // 4)).values.mean(1), small
)


def with_frozen_weight():
    return torch.randn(4, 16, requires_grad=True), torch.randn(16)


@wrong("gradients", "For small changes of argument 1", with_frozen_weight)
def gradient_that_the_tests_never_ask_for():
    return differentiable(torch.mul, lambda g, x, w: (g * w, (g * x).mean(0)))


right(
    "a constant that is also used outside the backward pass",
    lambda x, w: w * differentiable(torch.mul, lambda g, x, w: (g * w, None))(x, w),
    with_frozen_weight,
)
right("zeros for a constant", differentiable(torch.mul, lambda g, x, w: (g * w, 0 * w)), with_frozen_weight)


@wrong("gradients", "backward pass predicts", complex_numbers)
def backward_does_not_conjugate():
    return differentiable(torch.square, lambda g, z: 2 * g * z)


right("a complex gradient", differentiable(torch.square, lambda g, z: 2 * g * z.conj()), complex_numbers)
right("the gradient of a spectrum", with_own_backward(torch.fft.rfft), small)


right("label smoothing", lambda x: 0.9 * x + 0.2 / x.shape[1], lambda: (torch.randn(4, 32).bfloat16(),))
right(
    "a mask of the largest code",
    lambda x: F.one_hot(x.argmax(1), x.shape[1]),
    lambda: (torch.tensor([[1, 9, 3, 4, 2, 0, 5, 6], [7, 2, 8, 4, 1, 0, 3, 5]], dtype=torch.uint8),),
)


@wrong("size", "dimension 1 of argument 0 at 5")
def has_one_wrong_path_for_all_narrow_inputs():
    return lambda x: x * (2.1 if x.shape[1] < 32 else 2)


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
