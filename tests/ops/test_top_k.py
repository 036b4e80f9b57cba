import math

import pytest
import torch

from kernelgate import ops
from kernelgate.ops.experts.top_k import DTYPES, Rule, choose, claim_overlap
from kernelgate.ops.native.modules import native

KINDS = {
    "softmax": {},
    "whole softmax": {"renormalize": False},
    "sigmoid": {"sigmoid": True, "renormalize": False},
    "biased sigmoid": {"sigmoid": True, "factor": 2.5},
}
SIZES = [
    (1, 1),
    (8, 2),
    (32, 32),
    (60, 4),
    (128, 8),
    (129, 8),
    (256, 8),
    (257, 1),
    (384, 8),
    (512, 10),
    (512, 32),
]
every_kind = pytest.mark.parametrize("kind", KINDS)
every_dtype = pytest.mark.parametrize("logits_dtype", DTYPES, ids=str)


def make_rule(kind, experts, top_k, device):
    bias = (torch.randint(-4, 2, (experts,)) / 4).to(device) if kind == "biased sigmoid" else None
    return Rule(top_k, bias=bias, **KINDS[kind])


def coarse_logits(tokens, experts):
    """Many are equal. No other two scores are so close that FP32 could order them wrongly."""
    return torch.randint(-32, 32, (tokens, experts)) / 8


def exact(logits, rule):
    """In float64, without any of the code under test."""
    weights, ids = [], []
    for row in logits.cpu().double():
        scores = 1 / (1 + (-row).exp()) if rule.sigmoid else (row - row.logsumexp(0)).exp()
        if rule.sigmoid:
            scores[scores.isnan()] = 0
            ranks = scores if rule.bias is None else scores + rule.bias.cpu()
        else:
            scores, ranks = (scores, row) if row.max().isfinite() else torch.zeros(2, len(row)).double()
        chosen = sorted(range(len(row)), key=(-ranks).tolist().__getitem__)[: rule.top_k]
        total = scores[chosen].sum() if rule.renormalize and scores[chosen].any() else 1
        weights.append(scores[chosen] / total * rule.factor)
        ids.append(chosen)
    return torch.stack(weights), torch.tensor(ids)


def check(logits, rule, result=None):
    weights, ids = result or choose(logits, rule)
    true_weights, true_ids = exact(logits, rule)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == true_ids.tolist()
    torch.testing.assert_close(weights.cpu().double(), true_weights, rtol=1e-5, atol=1e-12)


@every_kind
@every_dtype
def test_matches_float64_with_ties_to_the_lower_id(kind, logits_dtype, device):
    for experts, top_k in SIZES:
        logits = coarse_logits(7, experts)
        logits[0], logits[1, -1], logits[2] = 1, 5, -logits[2].abs() - 1
        logits[3] *= 0  # zeros of both signs
        logits[4, 5::32] = 6  # all in one lane
        check(logits.to(device, logits_dtype), make_rule(kind, experts, top_k, device))


@every_dtype
@pytest.mark.parametrize("experts", [128, 512])
def test_logits_that_differ_in_their_last_bit_are_told_apart(experts, logits_dtype, device):
    close = 1 + torch.randint(60, (4, experts)) * torch.finfo(logits_dtype).eps
    logits = torch.cat([close, -close, torch.randn(4, experts) * 3, torch.randn(4, experts) * 1e-6])
    check(logits.to(device, logits_dtype), Rule(8))


@every_kind
@every_dtype
@pytest.mark.parametrize("experts", [40, 256, 512])
def test_logits_that_are_not_finite(kind, logits_dtype, experts, device):
    logits = coarse_logits(10, experts).to(logits_dtype)
    for row, value in enumerate((math.nan, -math.nan, math.inf, -math.inf)):
        logits[row], logits[4 + row, -3] = value, value
    logits[8, :-2] = -math.inf  # fewer are left than are chosen
    logits[9, 11], logits[9, 12] = torch.finfo(logits_dtype).max, torch.finfo(logits_dtype).min
    check(logits.to(device), make_rule(kind, experts, 8, device))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_no_bias_gives_an_id_twice_or_out_of_range(value, device):
    bias = torch.full((40,), value, device=device)
    weights, ids = choose(coarse_logits(3, 40).to(device), Rule(32, sigmoid=True, bias=bias))
    assert ids.tolist() == [list(range(32))] * 3
    assert weights.isfinite().all()


@pytest.mark.parametrize("tokens", [1, 4, 33, 300])
def test_padding_chooses_no_expert(tokens, device):
    logits, padding = coarse_logits(tokens, 128).to(device), torch.arange(tokens, device=device) % 3 == 1
    weights, ids = choose(logits, Rule(8), padding)
    check(logits[~padding], Rule(8), (weights[~padding], ids[~padding]))
    assert (ids[padding] == -1).all()
    assert not weights[padding].any()


def test_strided_misaligned_and_empty_logits(device):
    logits = coarse_logits(6, 131).to(device, torch.float16)
    for view in (logits[1:], logits[:, 1:], logits[::2, ::2], logits.T.contiguous().T):
        check(view, Rule(4))
    assert [tuple(result.shape) for result in choose(logits[:0], Rule(4))] == [(0, 4), (0, 4)]


@pytest.mark.parametrize(
    ("shape", "rule", "padding", "message"),
    [
        ((8,), Rule(2), None, r"as \[M, E\]"),
        ((1, 513), Rule(2), None, "more than 512 experts"),
        ((1, 8), Rule(9), None, "not 1 to 8"),
        ((1, 64), Rule(33), None, "not 1 to 32"),
        ((1, 8), Rule(2, bias=torch.zeros(8)), None, "the softmax has a bias"),
        ((1, 8), Rule(2, sigmoid=True, bias=torch.zeros(7)), None, "for each expert"),
        ((2, 8), Rule(2), torch.zeros(1, dtype=torch.bool), "for each token"),
        ((2, 8), Rule(2), torch.zeros(2, dtype=torch.bool, device="meta"), "as the logits are"),
    ],
)
def test_what_the_kernel_cannot_take_is_refused(shape, rule, padding, message, device):
    with pytest.raises(ValueError, match=message):
        choose(torch.zeros(shape, device=device), rule, padding)


@pytest.mark.on("cuda")
def test_only_the_first_launch_may_overlap_the_choice(device):
    logits = torch.zeros(1, 8, device=device)
    assert not claim_overlap(choose(logits, Rule(2))[1])
    ids = choose(logits, Rule(2), overlap=True)[1]
    assert [claim_overlap(ids), claim_overlap(ids)] == [True, False]


@pytest.fixture(params=[True, False], ids=["early", "as in a server"])
def _early_start(request, device):
    module = native(torch.empty(0, device=device).device)
    module.allow_early_start(request.param)
    yield
    module.allow_early_start(True)


@pytest.mark.on("cuda")
@pytest.mark.usefixtures("launches", "_early_start")
@pytest.mark.parametrize("tokens", [1, 8, 32, 40])
def test_a_graph_of_overlapping_layers_follows_its_inputs(tokens, device):
    """Each layer's ids take the memory of earlier ones, so a kernel that did not wait would find plausible values."""

    def stack(n, k):
        codes = torch.randn(64, n, k, device=device).to(torch.float8_e4m3fn)
        return ops.prepare_fp8(codes, torch.full((64,), k**-0.5, device=device), copy=False)

    def layers(x, overlap):
        for _ in range(4):
            weights, ids = choose(x[:, :64] * 2, Rule(8), padding, overlap)
            if not overlap:
                torch.cuda.synchronize()
            x = x + ops.moe(x, up, down, ids, weights)
        return x

    up, down = stack(256, 256), stack(256, 128)
    x = torch.randn(tokens, 256, device=device).half()
    padding = torch.zeros(tokens, dtype=torch.bool, device=device)
    layers(x, overlap=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layers(x, overlap=True)
    for _ in range(10):
        x.normal_()
        padding[1:] = torch.rand(tokens - 1, device=device) < 0.2
        graph.replay()
        assert torch.equal(y, layers(x, overlap=False))
        assert not torch.equal(y, x)
