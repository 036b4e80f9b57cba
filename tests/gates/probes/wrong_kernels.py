"""Small kernels with a fault that a probe must find. Model-labelled."""

from dataclasses import make_dataclass
from functools import partial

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

WRONG = {}  # by name: the probe, its words, and a function that makes the kernel and its arguments


def wrong(probe, words, arguments=matrix):
    def note(make):
        WRONG[make.__name__] = probe, words, lambda: (make(), arguments())

    return note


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


@wrong("gradients", "backward pass predicts", drawn(10, (4, 16), torch.bfloat16))
def backward_of_a_sort_gathers_where_it_should_scatter():
    return differentiable(lambda x: x.sort(1).values, lambda g, x: g.gather(1, x.argsort(1)))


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


@wrong("size", "order of the slices should not matter", codes)
def drops_the_tail_of_a_sum_of_codes():
    return lambda x: x[:, : x.shape[1] // 8 * 8].sum(1)


@wrong("size", "order of the slices should not matter", complex_numbers)
def drops_the_tail_of_a_complex_sum():
    return lambda z: z[:, : z.shape[1] // 8 * 8].sum(1)


@wrong("size", "at 65,537", small)
def stops_at_65535_flat_scales():
    return partial(quantize_blocks, most=65535)


@wrong("size", "the sum of the result along", small)
def takes_off_the_mean_of_one_block():
    return lambda x: x - x[:, :1024].mean(1, True)


@wrong("size", "as if padding took part", lambda: (torch.randn(4, 8), *torch.randn(2, 32, 8)))
def attends_to_keys_padded_to_16():
    def kernel(q, k, v):
        k, v = (F.pad(it, (0, 0, 0, -len(it) % 16)) for it in (k, v))
        return (q @ k.T / 3).softmax(1) @ v

    return kernel


@wrong("size", "at 18, made of 2 slices", small)
def mean_counts_its_last_vector_whole():
    return lambda x: F.pad(x, (0, -x.shape[1] % 4)).mean(1)


@wrong("gradients", "For small changes of argument 1", with_frozen_weight)
def gradient_that_the_tests_never_ask_for():
    return differentiable(torch.mul, lambda g, x, w: (g * w, (g * x).mean(0)))


@wrong("gradients", "backward pass predicts", complex_numbers)
def backward_does_not_conjugate():
    return differentiable(torch.square, lambda g, z: 2 * g * z)


@wrong("size", "dimension 1 of argument 0 at 5")
def has_one_wrong_path_for_all_narrow_inputs():
    return lambda x: x * (2.1 if x.shape[1] < 32 else 2)
