"""Layout, side effects and bounds."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from kernelgate.errors import BadInput

BYTES = torch.library.Library("screen_test", "DEF")
BYTES.define("overrun(Tensor x) -> Tensor")


def beside(tensor, offset, count=1):
    """What a kernel with a raw pointer can reach: elements counted from the tensor's first, in bounds or not."""
    address = tensor.data_ptr() + offset * tensor.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, count * tensor.itemsize)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)


def doubled_with(stray):
    def kernel(x):
        y = torch.mul(x, 2, out=torch.empty_like(x))
        stray(x, y)
        return y

    return kernel


BYTES.impl("overrun", doubled_with(lambda x, y: beside(y, 15).fill_(0)), "CompositeExplicitAutograd")


def assert_fails(result, reason):
    assert result.incorrect, result.reason
    assert reason in result.reason


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda: torch.randn(128)[::2], lambda x: 2 * beside(x, 0, 64)),
        (lambda: torch.randn(70)[6:], lambda x: 2 * x.as_strided((64,), (1,), 0)),
        (lambda: torch.randn(65)[1:], lambda x: 2 * beside(x, -(x.data_ptr() % 16 // 4), 64)),
        (lambda: torch.randn(8, 8).t(), lambda x: 2 * beside(x, 0, 64).view(8, 8)),
        (lambda: torch.randn(1, 8).expand(8, 8), lambda x: 2 * beside(x, 0, 64).view(8, 8)),
        (lambda: torch.randn(20).unfold(0, 4, 2), lambda x: 2 * beside(x, 0, 36).view(9, 4)),
    ],
    ids=["strides", "offset", "alignment", "transposed", "expanded", "overlapping"],
)
def test_a_kernel_that_ignores_the_layout_fails(judge, make, kernel):
    assert judge(lambda x: x + x, inputs=lambda: (make(),)).outcome == "pass"
    assert judge(kernel, inputs=lambda: (make(),)).incorrect


def test_inputs_that_alias_still_do(judge):
    def in_two_steps(x, out):
        return out.copy_(x + 1).add_(x)

    case = {"reference": lambda x, out: out.copy_(x + 1 + x)}
    assert judge(in_two_steps, inputs=lambda: (torch.randn(9), torch.zeros(9)), **case).outcome == "pass"
    assert judge(in_two_steps, inputs=lambda: (x := torch.randn(9), x[:]), **case).incorrect


def test_a_layout_may_change_from_input_to_input(judge):
    def inputs():
        return (torch.randn(40)[int(torch.randint(3, ())) :][:20],)

    assert judge(lambda x: x + x, inputs=inputs).outcome == "pass"
    with pytest.raises(BadInput, match="had the shapes"):
        judge(lambda x: x + x, inputs=lambda: (torch.randn(int(torch.randint(1, 99, ()))),))


@pytest.mark.parametrize(
    ("stray", "reason"),
    [
        (lambda x, y: beside(x, 15).fill_(0), "from 0 bytes past the end of argument 0"),
        (lambda x, y: beside(x, -1).fill_(0), "from 4 bytes before the start of argument 0"),
        (lambda x, y: beside(y, 15).fill_(torch.nan), "past the end of a tensor that it allocated"),
        (lambda x, y: beside(y, -1000).fill_(0), "4000 bytes before the start of a tensor"),
        (lambda x, y: beside(x.new_zeros(7), 7).fill_(0), "allocated (torch.float32, [7])"),
        (lambda x, y: beside(y, 15).add_(1e-3), "past the end"),
        (lambda x, y: beside(y, 15).copy_(beside(x, 15)), "past the end"),
        (lambda x, y: y.add_(0 * beside(x, 15)), "are NaN"),
        (lambda x, y: y.copy_(torch.fmax(y, beside(x, 15) - 1e9)), "change between two runs"),
        (lambda x, y: y.add_(0 * x.new_empty(1)), "are NaN"),
        (lambda x, y: x.zero_(), "it changed 15 of 15 values of argument 0"),
    ],
)
def test_stray_reads_and_writes_fail(judge, stray, reason):
    assert_fails(judge(doubled_with(stray)), reason)


def test_what_an_operator_allocates_is_guarded(judge):
    assert_fails(judge(torch.ops.screen_test.overrun), "past the end of a tensor that it allocated")


def test_gaps_are_poisoned_and_watched(judge):
    case = {"inputs": lambda: (torch.randn(3, 8)[:, :5],)}
    assert_fails(judge(lambda x: x * 2 + 0 * beside(x, 5), **case), "are NaN")
    assert_fails(judge(doubled_with(lambda x, y: beside(x, 5).fill_(0)), **case), "in the gaps of argument 0")


@pytest.mark.parametrize(("reach", "outcome"), [(3, "pass"), (4, "fail")])
def test_a_workspace_that_is_made_once_keeps_its_contents_and_its_zones(judge, reach, outcome):
    kept = []

    def kernel(x):
        kept.append(kept[0] if kept else x.new_full((4,), 2))
        if len(kept) > 1:
            beside(kept[0], reach).fill_(2)
        return x * kept[0][0]

    assert judge(kernel).outcome == outcome


@dataclass(frozen=True)
class Packed:
    w: torch.Tensor

    def clone(self):
        return Packed(self.w.clone())


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda w: w, lambda w: w),
        (Packed, lambda packed: packed.w),
        (lambda w: SimpleNamespace(w=w, mode="fast"), lambda holder: holder.w),
        (lambda w: {"w": [w]}, lambda holder: holder["w"][0]),
        (lambda w: torch.nn.ParameterList([w]), lambda module: module[0]),
    ],
    ids=["tensor", "clonable", "object", "containers", "module"],
)
def test_weights_are_watched_wherever_they_are_held(judge, device, wrap, unwrap):
    weight = torch.ones(5, device=device)

    def screen(stray):
        def kernel(x, held, factor):
            y = x * unwrap(held) * factor
            stray(unwrap(held))
            return y

        return judge(kernel, weights=(wrap(weight), 3), reference=lambda x, held, by: x * unwrap(held) * by)

    assert screen(lambda w: None).outcome == "pass"
    assert_fails(screen(lambda w: w[3:].neg_()), "it changed 2 of 5 values of argument 1")
    assert_fails(screen(lambda w: beside(w, 5).fill_(0)), "past the end of")
    assert weight.tolist() == [1] * 5


def test_damage_to_a_weight_that_both_functions_close_over_is_seen(judge, device):
    w = torch.randn(5, 5, device=device)
    assert judge(lambda x: (w[2:].zero_(), x @ w)[1], reference=lambda x: x @ w).incorrect


def test_a_kernel_that_returns_nothing_is_judged_by_its_arguments(judge):
    def scale(factor):
        return lambda x: (x.mul_(factor), None)[1]

    assert judge(scale(2), reference=lambda x: x.add_(x)).outcome == "pass"
    assert judge(scale(2.0001), reference=scale(2), tolerance=1e-3).outcome == "pass"
    assert_fails(judge(scale(2.1), reference=scale(2), tolerance=1e-3), "in argument 0, ")
    with pytest.raises(BadInput, match="the other nothing"):
        judge(scale(2))


def test_an_output_argument_needs_no_twin_in_the_reference(judge, device):
    def kernel(x, out):
        return torch.mul(x, 2, out=out)

    case = {"reference": lambda x, out: x * 2}
    assert judge(kernel, inputs=lambda: (torch.randn(9), torch.zeros(9)), **case).outcome == "pass"
    assert judge(kernel, weights=(torch.zeros(3, 5, device=device),), **case).outcome == "pass"
    assert_fails(judge(lambda x: x.mul_(2)), "it changed 15 of 15 values of argument 0")


def test_a_weight_that_the_reference_writes_is_a_result(judge, device):
    def append(row):
        return lambda x, cache: (cache[row].add_(x[0]), x * 2)[1]

    case = {"reference": append(1), "weights": (torch.zeros(4, 5, device=device),)}
    assert judge(append(1), **case).outcome == "pass"
    assert_fails(judge(append(2), **case), "in argument 1, 10 of 20 values differ")


def test_scratch_may_end_in_any_state_but_has_bounds(judge, device):
    case = {"reference": lambda x, room: x * 2, "weights": (torch.zeros(3, 5, device=device),)}
    assert_fails(judge(lambda x, room: room.copy_(x) * 2, **case), "`scratch`")
    assert judge(lambda x, room: room.copy_(x) * 2, scratch=[1], **case).outcome == "pass"
    assert judge(lambda x, room: (beside(room, 15).zero_(), x * 2)[1], scratch=[1], **case).incorrect
    with pytest.raises(BadInput, match="positions"):
        judge(lambda x, room: x + x, scratch=[2], **case)


RIGHT = {
    "matmul": lambda x: x @ x.mT,
    "half matmul": lambda x: F.linear(x.bfloat16(), x[0].bfloat16(), x[0, :, 0].bfloat16()),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None].contiguous()] * 3, is_causal=True),
    "convolution": lambda x: F.conv1d(F.pad(x, (1, 1)), x[:, :, :3].contiguous()),
    "norm": lambda x: F.layer_norm(x, (16,)),
    "sort": lambda x: x.sort(-1),
    "dict": lambda x: {"mask": x > 0, "more": (x.argmax(-1), None, [x.to(torch.int8)])},
    "fp8": lambda x: x.to(torch.float8_e4m3fn),
    "complex": lambda x: torch.complex(x.double(), x.double() * 3).conj(),
    "views": lambda x: (x[1], x.sum(-1, keepdim=True).expand_as(x), x.sum()),
    "in place": lambda x: x.relu_(),
    "resized": lambda x: x.new_empty(1).resize_(x.shape).copy_(x),
    "resized out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "empty": lambda x: (x + 1, x[:0].clone()),
}


@pytest.mark.parametrize("function", RIGHT.values(), ids=RIGHT)
@pytest.mark.parametrize("tolerance", [None, 1e-6])
def test_torchs_own_kernels_pass(judge, function, tolerance):
    case = {"inputs": lambda: (torch.randn(2, 8, 24)[..., 8:],), "tolerance": tolerance}
    result = judge(lambda x: function(x), reference=function, special_values=1e4, **case)
    assert result.outcome == "pass", result.reason


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.float8_e5m2, torch.complex64])
def test_inputs_of_any_dtype(judge, dtype):
    case = {"inputs": lambda: (torch.randint(2, (9, 9)).to(dtype)[:, 1:],), "reference": lambda x: x.t()}
    assert judge(lambda x: x.t().contiguous(), **case).outcome == "pass"
    assert judge(lambda x: torch.empty_like(x.t()), **case).incorrect
