"""One case at the edges of its sizes."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from kernelgate.errors import BadInput
from kernelgate.gates.kinds.screen import gate, sizes, sweep
from kernelgate.gates.screen import Case, Size

MATRIX = {
    "inputs": lambda rows, cols: (torch.randn(rows, cols),),
    "sizes": {"rows": Size(4, least=0), "cols": Size(64, multiple_of=8)},
}
VECTOR = {"inputs": lambda n: (torch.randn(n),), "sizes": {"n": Size(128)}}


def wrong_if(condition):
    return lambda x: x * 3 if condition(*x.shape) else x + x


def test_a_right_kernel_passes_and_meets_only_the_sizes_that_it_takes(judge):
    met = set()
    result = judge(lambda x: met.add(x.shape) or x + x, **MATRIX)
    assert (result.outcome, result.notes) == ("pass", ())
    assert "(rows 0 to 262,145; cols 8 to 262,152)" in result.checks[1].reason
    rows, cols = map(set, zip(*met, strict=True))
    assert rows >= {*range(64), 127, 128, 129, 65537} and cols >= {80, 96, 576, 1016, 1024, 1032}
    assert not any(size % 8 for size in cols)
    assert max(shape.numel() for shape in met) <= 8 * 262_145


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (wrong_if(lambda rows, cols: rows > 65535), "at rows=65537, cols=8: "),
        (wrong_if(lambda rows, cols: rows % 2 and cols % 16), "at rows=3, cols=56: "),
        (lambda x: x + x if x.max() else x, "at rows=0, cols=8: it raised RuntimeError"),
        (lambda x: x + x if len(x) else x[:, :1], "the results have the shapes"),
    ],
)
def test_a_fault_at_an_edge_is_named_by_its_sizes(judge, kernel, reason):
    result = judge(kernel, **MATRIX)
    assert result.incorrect
    assert reason in result.reason


def test_an_axis_that_the_inputs_ignore_is_noted(judge):
    axes = {"rows": Size(4, most=9), "cols": Size(8, most=9)}
    result = judge(lambda x: x + x, inputs=lambda rows, cols: (torch.randn(rows, 8),), sizes=axes)
    [note] = result.notes
    assert "cols changed no input's shape" in note


def test_one_size_that_takes_a_wrong_path(judge):
    assert "at n=96: " in judge(wrong_if(lambda n: n == 96), **VECTOR).reason


def test_a_sum_that_is_kept_in_16_bits(judge):
    def mean_square(dtype):
        def kernel(x):
            parts = F.pad(x.float(), (0, -len(x) % 1400)).square().view(-1, 1400).sum(1).to(dtype)
            return (sum(parts).float() / len(x)).to(x.dtype)

        return kernel

    for dtype in (torch.float16, torch.bfloat16):
        case = {"reference": lambda x: x.double().square().mean(), "tolerance": 1e-2}
        case |= {"inputs": lambda n, dtype=dtype: (torch.randn(n).to(dtype),), "sizes": {"n": Size(4096)}}
        result = judge(mean_square(dtype), **case)
        assert [check.outcome for check in result.checks] == ["pass", "fail"]
    assert judge(mean_square(torch.float32), **case).outcome == "pass"


def two_pass_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.parametrize(
    ("kernel", "reference", "case"),
    [
        (lambda x: torch.tensor(x.cpu().numpy().cumsum()[-1:]), lambda x: x.double().sum()[None], VECTOR),
        (
            two_pass_norm,
            lambda x: F.layer_norm(x.double(), x.shape[-1:], eps=1e-6),
            {"inputs": lambda n: (torch.randn(999, n),), "sizes": {"n": Size(16, most=16)}},
        ),
    ],
    ids=["a long sum that cancels", "a norm of two values"],
)
def test_rounding_at_an_edge_is_no_fault(judge, kernel, reference, case):
    case = case | {"reference": reference, "tolerance": 3e-6, "capturable": False, "timed": False}
    result = judge(kernel, **case)
    assert result.outcome == "pass", result.reason
    assert judge(lambda x: kernel(x) * (1.001 if x.shape[-1] == 5 else 1), **case).incorrect


def test_a_quadratic_reference_stops_growing_and_says_so(judge, monkeypatch):
    monkeypatch.setattr(sweep, "LARGEST_TENSOR", {"cpu": 1 << 20, "cuda": 1 << 20})
    result = judge(lambda x: x.max() * x, reference=lambda x: x * x.repeat(len(x), 1).max(), **VECTOR)
    assert result.outcome == "pass"
    assert "n went no further than 257: the next size would need a tensor of over 1 MiB" in result.notes[0]


def test_time_is_bounded(judge, monkeypatch):
    monkeypatch.setattr(sweep.time, "monotonic", itertools.count().__next__)
    result = judge(lambda x: x + x, **MATRIX)
    assert result.outcome == "pass"
    assert "sizes were left out after 120 s" in result.notes[0]


@pytest.mark.parametrize(
    ("error", "most", "outcome"),
    [
        (ValueError("at most 300 values"), None, "pass"),
        (ValueError("at most 300 values"), 1000, "fail"),
        (RuntimeError("CUDA error: invalid configuration argument"), None, "fail"),
    ],
)
def test_only_a_size_that_the_case_does_not_claim_may_be_refused(judge, error, most, outcome):
    def kernel(x):
        if len(x) > 300:
            raise error
        return x + x

    result = judge(kernel, **VECTOR | {"sizes": {"n": Size(8, most=most)}})
    assert result.outcome == outcome
    assert str(error) in "".join([result.reason, *result.notes])


def test_special_values_also_meet_a_tail(judge):
    def softmax(x):  # its padding takes part in the maximum
        weights = (x - F.pad(x, (0, -len(x) % 8)).max()).exp()
        return weights / weights.sum()

    case = VECTOR | {
        "sizes": {"n": Size(16, most=16)},
        "reference": lambda x: x.softmax(0),
        "tolerance": 1e-5,
    }
    assert (
        "rows of -256 and -512 in argument 0, at n=15: " in judge(softmax, special_values=True, **case).reason
    )


def test_an_output_argument_follows_the_sizes(judge):
    case = {"inputs": lambda n: (torch.randn(n), torch.zeros(n)), "sizes": {"n": Size(8, least=0, most=9)}}
    result = judge(lambda x, out: torch.mul(x, 2, out=out), reference=lambda x, out: x * 2, **case)
    assert result.outcome == "pass"


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda: {"sizes": {"n": 128}}, "to `Size`s"),
        (lambda: {"sizes": {"rows": Size(8)}}, "unexpected keyword argument 'rows'"),
        (lambda: {"sizes": {"n": Size(12, multiple_of=8)}}, "divide the usual size"),
        (lambda: {"sizes": {"n": Size(0)}}, "from `least` to `most`"),
        (lambda: {"sizes": {"n": Size(1e3)}}, "whole numbers"),
        (lambda: {"reference": lambda x: x * 2 + 0 * x[4]}, "At n=3: `reference` of .* set `least`"),
    ],
)
def test_a_slip_in_the_sizes_is_bad_input(judge, case, message):
    with pytest.raises(BadInput, match=message):
        judge(lambda x: x + x, **VECTOR | case())


def test_timings_take_the_usual_sizes_and_a_sanitizer_none_larger():
    case = Case(name="a", reference=torch.neg, candidate=torch.neg, **MATRIX)
    assert gate._shapes(case, torch.device("cpu")) == "[((4, 64), torch.float32)]"
    met = [tuple(point.values()) for point in sizes.Edges(case.sizes).up_to_usual()]
    assert {(4, 64), (0, 64), (3, 56), (4, 8), (4, 40)} <= {*met}
    assert all(rows <= 4 and cols <= 64 for rows, cols in met)
