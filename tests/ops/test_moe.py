import math

import pytest
import torch
import torch.nn.functional as F

from kernelgate import ops
from kernelgate.ops.experts import one_by_one, plans
from kernelgate.ops.experts.block import Block
from kernelgate.ops.routing import count_routes

pytestmark = pytest.mark.usefixtures("launches")

E4M3 = torch.float8_e4m3fn
SCALES = {
    "block": lambda e, n, k: (e, -(-n // 128), -(-k // 128)),
    "row": lambda e, n, k: (e, n, 1),
    "tensor": lambda e, n, k: (e,),
}
ACTIVATIONS = {
    "silu": lambda g, u: g * torch.sigmoid(g) * u,
    "gelu": lambda g, u: g * (1 + torch.erf(g / math.sqrt(2))) / 2 * u,
    "gelu_tanh": lambda g, u: g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2 * u,
    "gpt_oss": lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1),
}


class Mixture:
    """Random experts, and their routed block in float64 without any of the code under test."""

    def __init__(self, device, experts=6, hidden=272, inner=144, scales="block", copy=False):
        self.device, self.experts, self.hidden = device, experts, hidden
        self.up, self.true_up = self._stack(2 * inner, hidden, scales, copy)
        self.down, self.true_down = self._stack(hidden, inner, scales, copy)

    def _stack(self, n, k, kind, copy):
        codes = (torch.randn(self.experts, n, k) * 32).to(E4M3)
        scales = (torch.rand(SCALES[kind](self.experts, n, k)) + 0.5) / (32 * math.sqrt(k))
        factors = scales.view(-1, 1, 1) if kind == "tensor" else scales
        if kind == "block":
            factors = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :n, :k]
        prepared = ops.prepare_fp8(codes.to(self.device), scales.to(self.device), copy=copy)
        return prepared, (codes.double() * factors.double()).to(self.device)

    def inputs(self, tokens, top_k, dtype):
        ids = torch.rand(tokens, self.experts).argsort(1)[:, :top_k]
        given = torch.randn(tokens, self.hidden).to(dtype), ids, torch.rand(tokens, top_k) + 0.2
        return [tensor.to(self.device) for tensor in given]

    def __call__(self, x, ids, weights, **options):
        return ops.moe(x, self.up, self.down, ids, weights, **options)

    def exact(
        self, x, ids, weights, up_bias=None, down_bias=None, activation="silu", limit=None, interleaved=False
    ):
        y = torch.zeros_like(x, dtype=torch.float64)
        for e in range(self.experts):
            both = x.double() @ self.true_up[e].T + (0 if up_bias is None else up_bias[e])
            gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
            if limit:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            out = ACTIVATIONS[activation](gate, up) @ self.true_down[e].T
            share = torch.where(ids == e, weights, 0).double().sum(-1, keepdim=True)
            y = y + share * (out + (0 if down_bias is None else down_bias[e]))
        return y

    def check(self, x, ids, weights, route="experts", backend=None, **options):
        with count_routes() as routes:
            y = self(x, ids, weights, backend=backend, **options)
        assert routes == {route: 1}
        assert y.dtype == x.dtype
        assert_close(y, self.exact(x, ids, weights, **options), 1 if route == "experts" else 2)
        return y


def assert_close(y, exact, places=1):
    """For each token. Rounding the activations and the result costs about a third of a last place."""
    assert y.shape == exact.shape
    limit = places * max(torch.finfo(y.dtype).eps, 4e-6)
    assert ((y - exact).norm(dim=-1) <= limit * exact.norm(dim=-1)).all()


@pytest.fixture
def mixture(device):
    return Mixture(device)


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 33, 150])
def test_matches_float64(tokens, scales, dtype, device):
    mixture = Mixture(device, scales=scales, copy=tokens == 3)
    mixture.check(*mixture.inputs(tokens, 3, dtype))


@pytest.mark.parametrize("scales", ["block", "row"])
@pytest.mark.parametrize("tokens", [2, 33])
def test_the_gate_may_be_the_even_rows(tokens, scales, device):
    mixture, bias = Mixture(device, scales=scales), torch.randn(6, 288, device=device).half()
    mixture.check(*mixture.inputs(tokens, 3, torch.float16), up_bias=bias, interleaved=True)


@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "inner"),
    [
        (1, 1, 16, 16),
        (3, 3, 128, 128),
        (40, 10, 80, 48),
        (4, 2, 2880, 96),
        (4, 2, 64, 2064),
        (70, 17, 32, 32),
    ],
)
def test_any_shape(experts, top_k, hidden, inner, dtype, device):
    mixture = Mixture(device, experts, hidden, inner)
    for tokens in (1, 2, 7, 16, 70):
        mixture.check(*mixture.inputs(tokens, top_k, dtype))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("limit", [None, 0.7])
def test_activations_biases_and_the_clamp(activation, limit, mixture, dtype, device):
    up_bias, down_bias = (torch.randn(6, rows, device=device).to(dtype) for rows in (288, 272))
    for tokens in (2, 100):
        options = {"up_bias": up_bias, "down_bias": down_bias, "activation": activation, "limit": limit}
        mixture.check(*mixture.inputs(tokens, 3, dtype), **options)


@pytest.mark.parametrize("tokens", [1, 8, 20, 40, 200])
def test_every_token_may_choose_one_expert_again_and_again(tokens, mixture, dtype):
    x, ids, weights = mixture.inputs(tokens, 3, dtype)
    mixture.check(x, torch.full_like(ids, 4), weights)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("tokens", [4, 100])
@pytest.mark.parametrize("stray", [-1, 6, -(2**31), 2**31 - 1, 2**32 + 1])
def test_an_id_that_names_no_expert_adds_nothing(stray, tokens, backend, mixture):
    x, ids, weights = mixture.inputs(tokens, 3, torch.float16)
    ids[0], ids[1:, 1] = stray, stray
    weights[ids == stray] = math.nan
    ids = ids.int() if abs(stray) <= 2**31 else ids
    y = mixture.check(x, ids, weights, "torch" if backend == "torch" else "experts", backend)
    assert not y[0].any()


@pytest.mark.parametrize("tokens", [5, 100])
def test_a_nan_stays_with_its_token(tokens, mixture):
    x, ids, weights = mixture.inputs(tokens, 3, torch.float16)
    clean = mixture(x, ids, weights, limit=5.0)
    x[0, -1] = math.nan
    y = mixture(x, ids, weights, limit=5.0)
    assert y[0].isnan().all()
    assert torch.equal(y[1:], clean[1:])


@pytest.mark.on("bfloat16")
@pytest.mark.parametrize("exponent", [-100, -30, 30, 100])
def test_activations_may_lie_far_outside_fp16(exponent, mixture):
    """The scales make up for x's size. Some of down's inputs are a million times the others."""
    x, ids, weights = mixture.inputs(5, 3, torch.bfloat16)
    x[:, 70:140] *= 2.0**-20
    for block, power in ((0, -exponent), (2, 20)):
        mixture.up.scales[:, block:] *= 2.0**power
        mixture.true_up[:, 128 * block :] *= 2.0**power
    mixture.check(x * 2.0**exponent, ids, weights)


@pytest.mark.on("cuda")
def test_a_token_does_not_depend_on_the_others_routing(mixture, dtype):
    x, ids, weights = mixture.inputs(12, 3, dtype)
    alone = mixture(x, torch.cat([torch.full_like(ids[:-1], -1), ids[-1:]]), weights)[-1]
    for others in (ids[:-1], ids[-1].expand(11, -1), ids[-1].where(ids[:-1] < 2, -1)):
        assert torch.equal(mixture(x, torch.cat([others, ids[-1:]]), weights)[-1], alone)


@pytest.mark.on("cuda")
@pytest.mark.parametrize(("hidden", "inner"), [(3344, 400), (1040, 1552)])
def test_more_work_than_a_gpu_takes_at_once(hidden, inner, dtype, device):
    mixture = Mixture(device, 24, hidden, inner)
    for tokens in (2, 9, 50):
        mixture.check(*mixture.inputs(tokens, 5, dtype))


@pytest.mark.parametrize("tokens", [1, 30, 300])
def test_results_repeat(tokens, mixture, dtype):
    given = mixture.inputs(tokens, 3, dtype)
    first = mixture(*given)
    assert all(torch.equal(mixture(*given), first) for _ in range(8))


def test_strided_inputs_and_weights_in_a_larger_tensor(mixture, dtype):
    for name in ("up", "down"):
        w = getattr(mixture, name)
        codes = F.pad(w.packed, (16, 32, 1, 2), value=0x7E)[:, 1:-2, 16:-32].view(E4M3)
        setattr(mixture, name, ops.prepare_fp8(codes, w.scales.mT.contiguous().mT, copy=False))
    x, ids, weights = (t.T.contiguous().T for t in mixture.inputs(6, 3, dtype))
    mixture.check(x, ids.int(), weights.to(dtype))
    mixture.check(*(tensor.unflatten(0, (2, 3)) for tensor in (x, ids, weights)))


def test_weights_in_place_may_be_rewritten(mixture):
    given = mixture.inputs(2, 3, torch.float16)
    mixture(*given)
    mixture.down.scales.mul_(3), mixture.up.packed.bitwise_xor_(0x80)
    mixture.true_down.mul_(3), mixture.true_up.neg_()
    mixture.check(*given)


def test_a_batch_larger_than_the_workspace(monkeypatch, mixture):
    monkeypatch.setattr(plans, "WORKSPACE_BYTES", 1)
    assert plans.most_tokens(plans.Sizes(6, 3, 272, 144)) < 300
    mixture.check(*mixture.inputs(700, 3, torch.float16))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (2, 0)])
def test_nothing_to_do(tokens, top_k, mixture):
    y = mixture.check(*mixture.inputs(tokens, top_k, torch.float16), "torch")
    assert y.shape == (tokens, 272)


@pytest.mark.parametrize(("hidden", "inner"), [(40, 32), (32, 24)])
def test_sizes_that_the_kernel_does_not_take_go_through_torch(hidden, inner, device):
    mixture = Mixture(device, 3, hidden, inner)
    x, ids, weights = mixture.inputs(4, 2, torch.float16)
    mixture.check(x, ids, weights, "torch")
    assert "multiple of 16" in ops.explain(x, mixture.up).reason
    with pytest.raises(RuntimeError, match="multiple of 16"):
        mixture(x, ids, weights, backend="plain")


def test_the_switch_rolls_back_to_torch(monkeypatch, mixture, dtype):
    given = mixture.inputs(4, 2, dtype)
    assert ops.explain(given[0], mixture.up).route == "experts"
    monkeypatch.setenv("KERNELGATE_FP8_BACKEND", "torch")
    assert ops.explain(given[0], mixture.up).route == "torch"
    mixture.check(*given, "torch")


@pytest.mark.parametrize("scales", SCALES)
def test_the_torch_route_for_graphs(scales, monkeypatch, device):
    monkeypatch.setattr(one_by_one, "GATHERED_BYTES", 1 << 20)
    mixture, bias = Mixture(device, scales=scales), torch.randn(6, 272, device=device)
    x, ids, weights = mixture.inputs(5, 3, torch.float16)
    ids[1, 2], weights[1, 2] = -1, math.nan
    y = one_by_one.run_in_graph(x, Block(mixture.up, mixture.down, None, bias, "gelu", 2.0), ids, weights)
    assert_close(y, mixture.exact(x, ids, weights, None, bias, "gelu", 2.0))


def test_gradients_reach_x_the_routing_weights_and_the_biases(mixture, device):
    x, ids, weights = mixture.inputs(5, 3, torch.float32)
    bias = torch.randn(6, 288, device=device)
    for leaf in (x, weights, bias):
        leaf.requires_grad_()
        (found,) = torch.autograd.grad(mixture(x, ids, weights, up_bias=bias).square().sum(), leaf)
        (exact,) = torch.autograd.grad(mixture.exact(x, ids, weights, bias).square().sum(), leaf)
        assert_close(found.flatten(), exact.flatten(), 4)
        leaf.requires_grad_(False)


def test_a_tokens_gradient_is_summed_in_fp32_over_its_choices(mixture, device):
    x, ids, weights = mixture.inputs(2, 3, torch.float16)
    ids, weights = ids.repeat(1, 2048), weights.repeat(1, 2048) / 256
    (found,) = torch.autograd.grad(mixture(x.requires_grad_(), ids, weights).sum(), x)
    (exact,) = torch.autograd.grad(mixture.exact(x, ids, weights).sum(), x)
    assert_close(found, exact.double(), 2)


def test_gradients_are_zero_where_no_id_names_an_expert(mixture):
    x, ids, weights = mixture.inputs(2, 3, torch.float32)
    y = mixture(x.requires_grad_(), torch.full_like(ids, -1), weights.requires_grad_())
    assert not any(gradient.any() for gradient in torch.autograd.grad(y.sum(), (x, weights)))


def test_compiles_whole_while_the_routing_changes(mixture):
    compiled = torch.compile(mixture.__call__, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (2, 2, 100):
        given = mixture.inputs(tokens, 3, torch.float16)
        assert torch.equal(compiled(*given), mixture(*given))


@pytest.mark.on("cuda")
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_a_graph_follows_the_routing_that_it_computes(tokens, backend, mixture, dtype):
    """Each call's inputs come from the kernels just before it, and its result feeds the next."""
    x, _, weights = mixture.inputs(tokens, 3, dtype)

    def two_layers():
        first = mixture(x, ids := x[:, :6].topk(3).indices, weights, backend=backend)
        return (
            ids,
            first,
            mixture(first, later := first[:, :6].topk(3).indices, weights, backend=backend),
            later,
        )

    two_layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ids, first, second, later = two_layers()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(first, mixture.exact(x, ids, weights))
        assert_close(second, mixture.exact(first, later, weights))


@pytest.mark.on("cuda")
def test_streams_share_nothing(mixture):
    jobs = [(torch.cuda.Stream(), mixture.inputs(tokens, 3, torch.float16)) for tokens in (4, 4, 100, 100)]
    expected, results = [mixture(*given) for _, given in jobs], []
    torch.cuda.synchronize()
    for stream, given in jobs * 10:
        with torch.cuda.stream(stream):
            results.append(mixture(*given))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 10))


def test_bad_arguments_are_named(mixture, device):
    x, ids, weights = mixture.inputs(2, 3, torch.float16)
    good = {"x": x, "up": mixture.up, "down": mixture.down, "expert_ids": ids, "expert_weights": weights}
    for changes, message in [
        ({"up": mixture.down, "down": mixture.up}, "with the gate first"),
        ({"up": mixture.up[0]}, "up is a FP8Weight"),
        ({"x": x[:, :16]}, r"as \[M, 272\]"),
        ({"expert_ids": ids[:1]}, r"\[M, top_k\]"),
        ({"expert_ids": weights, "expert_weights": ids}, "int32 or int64"),
        ({"up_bias": torch.zeros(288, device=device)}, r"shape \(6, 288\)"),
        ({"expert_ids": ids.to("meta")}, "expert_ids on meta"),
        ({"activation": "relu"}, "Choose from: silu"),
        ({"expert_ids": ids.tolist()}, "expert_ids is a list"),
        ({"limit": 0}, "positive number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ops.moe(**good | changes)


@pytest.mark.parametrize("share", [slice(2, 5), slice(None, None, 2), [4, 0, 1]], ids=str)
@pytest.mark.parametrize("scales", SCALES)
def test_some_of_the_experts_are_a_stack(share, scales, device):
    mixture = Mixture(device, scales=scales)
    for name in ("up", "down", "true_up", "true_down"):
        setattr(mixture, name, getattr(mixture, name)[share])
    mixture.experts = 3
    mixture.check(*mixture.inputs(5, 2, torch.float16))


@pytest.mark.parametrize(("k", "route"), [(48, "plain"), (40, "torch")])
def test_one_expert_of_any_width_is_a_weight(k, route, device, assert_linear):
    codes = torch.randn(2, 24, k, device=device).to(torch.float8_e4m3fn)
    w, x = ops.prepare_fp8(codes, 0.75)[1], torch.randn(3, k, device=device).half()
    assert ops.explain(x, w).route == route
    assert_linear(ops.linear(x, w), x, codes[1].float() * 0.75)


def test_a_prepared_weight_takes_no_dtype_and_no_other_index(mixture, device):
    four_bits = ops.prepare_fp4(torch.zeros(6, 8, 32, dtype=torch.uint8), torch.ones(6, 8, 2))
    for w in (mixture.up, mixture.up[0], four_bits, four_bits[0]):
        for to in (torch.bfloat16, torch.ones(1, device=device)):
            with pytest.raises(TypeError, match="has no dtype"):
                w.to(to)
    for w in (mixture.up, four_bits):
        for index in (slice(6, None), (0, slice(2)), (..., slice(16)), None):
            with pytest.raises(IndexError, match="one or more of its experts"):
                w[index]
    with pytest.raises(IndexError, match="a slice of a 4-bit matrix's rows"):
        four_bits[0][0]


def test_global_scales_for_halves_are_refused_where_the_gate_is_interleaved():
    def stack(n, k, global_scale):
        return ops.prepare_fp4(
            torch.zeros(3, n, k // 2, dtype=torch.uint8), torch.ones(3, n, k // 16), global_scale
        )

    x, ids, weights = torch.ones(1, 32), torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1)
    down, two = stack(32, 32, 1.0), torch.rand(3, 2)
    with pytest.raises(ValueError, match="one for each row"):
        ops.moe(x, stack(64, 32, two).clone(), down, ids, weights, interleaved=True)
    assert not ops.moe(x, stack(64, 32, two.repeat(1, 32)), down, ids, weights, interleaved=True).any()


def test_compiling_whole_with_gradients_says_why_it_cannot(mixture):
    x, ids, weights = mixture.inputs(2, 3, torch.float16)
    x.requires_grad_()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="reads the ids on the host"):
        torch.compile(mixture.__call__, fullgraph=True, backend="eager")(x, ids, weights)
    assert torch.compile(mixture.__call__, backend="eager")(x, ids, weights).requires_grad


def test_one_scale_may_be_a_number(device):
    codes = torch.ones(2, 16, 16, device=device).to(E4M3)
    assert all((ops.prepare_fp8(it, 0.25).dequantize() == 0.25).all() for it in (codes, codes[0]))


def test_bad_stacks_are_refused(device):
    codes = torch.zeros(2, 256, 256, device=device).to(E4M3)
    with pytest.raises(ValueError, match="there are 2 experts"):
        ops.prepare_fp8(codes, torch.ones(3, 2, 2))
    with pytest.raises(ValueError, match=r"needs \(2, 2\)"):
        ops.prepare_fp8(codes, torch.ones(2, 4, 4))
    with pytest.raises(ValueError, match="must be FP32"):
        ops.prepare_fp8(codes, torch.ones(2, 2, 2, device=device).half(), copy=False)
    codes.view(torch.uint8)[1, 2, 3] = 0x7F
    with pytest.raises(ValueError, match=r"NaN codes: 1, the first at \[1, 2, 3\]"):
        ops.prepare_fp8(codes, torch.ones(2))
