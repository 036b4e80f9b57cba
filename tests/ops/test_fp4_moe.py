"""Mixtures of MXFP4 and NVFP4 experts."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate import ops
from kernelgate.ops.experts import one_by_one
from kernelgate.ops.experts.block import Block
from kernelgate.ops.routing import count_routes

E8M0 = torch.float8_e8m0fnu


def true_block(x, up, down, ids, weights, biases, interleaved):
    both = x.double() @ up.mT + biases[0][:, None]
    gate, other = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    outputs = (F.silu(gate) * other) @ down.mT + biases[1][:, None]
    chosen = ids == torch.arange(len(up), device=ids.device)[:, None, None]
    return (outputs * (chosen * weights.double()).sum(-1, keepdim=True)).sum(0)


@pytest.fixture
def mixture(fp4_case, device):
    """Up has several global scales. Some ids name no expert."""
    (up, true_up), (down, true_down) = fp4_case(4, 128, 96, shares=4), fp4_case(4, 96, 64)
    ids, weights = torch.randint(-1, 5, (21, 3), device=device), torch.rand(21, 3, device=device)
    return (up, down, ids, weights), (true_up, true_down, ids, weights)


def assert_near(y, true, dtype):
    assert (y - true).norm() <= 4 * max(torch.finfo(dtype).eps, 1e-6) * true.norm()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.usefixtures("launches")
def test_moe_is_right_on_every_route(interleaved, mixture, dtype, device):
    given, true = mixture
    x, *biases = (torch.randn(size, device=device).to(dtype) for size in ((21, 96), (4, 128), (4, 96)))
    expected = true_block(x, *true, biases, interleaved)
    options = {"up_bias": biases[0], "down_bias": biases[1], "interleaved": interleaved}
    with count_routes() as taken:
        y = ops.moe(x, *given, **options)
    assert taken == {ops.explain(x, given[0]).route: 1} == {"experts": 1}
    assert y.equal(ops.moe(x, *given, **options))
    as_in_a_graph = one_by_one.run_in_graph(
        x, Block(*given[:2], *biases, "silu", None, interleaved), *given[2:]
    )
    for result in (y, ops.moe(x, *given, **options, backend="torch"), as_in_a_graph):
        assert_near(result, expected, dtype)


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 4), (7, 2), (45, 2)])
@pytest.mark.parametrize("downs", ["mxfp4", "nvfp4"])
@pytest.mark.usefixtures("launches")
def test_moe_takes_long_rows_and_any_format_in_each_projection(
    tokens, top_k, downs, fp4_case, dtype, device, fp4_parts, fp4_values
):
    (up, true_up), parts = fp4_case(3, 576, 544), fp4_parts(downs, 3, 544, 288)
    down, true_down = ops.prepare_fp4(*(part.to(device) for part in parts)), fp4_values(*parts).to(device)
    x, weights = torch.randn(tokens, 544, device=device).to(dtype), torch.rand(tokens, top_k, device=device)
    ids, zeros = torch.randint(3, (tokens, top_k), device=device), [torch.zeros(3, 1, device=device)] * 2
    with count_routes() as taken:
        y = ops.moe(x, up, down, ids, weights)
    assert taken == {"experts": 1}
    assert_near(y, true_block(x, true_up, true_down, ids, weights, zeros, False), dtype)


@pytest.mark.on("cuda")
@pytest.mark.usefixtures("launches")
def test_a_tokens_result_does_not_depend_on_how_many_chose_its_expert(fp4_case, dtype, device):
    up, down = fp4_case(9, 1088, 1184)[0], fp4_case(9, 1184, 544)[0]
    x, weights = torch.randn(9, 1184, device=device).to(dtype), torch.ones(9, 1, device=device)
    own = torch.arange(9, device=device)[:, None]
    first, *others = (ops.moe(x, up, down, own * (own >= crowd), weights) for crowd in (9, 1, 2, 3, 8))
    assert first.isfinite().all()
    assert all(y[:crowd].equal(first[:crowd]) for y, crowd in zip(others, (1, 2, 3, 8), strict=True))


@pytest.mark.usefixtures("launches")
def test_moe_takes_a_bias_at_any_address(fp4_case, dtype, device):
    (up, true_up), (down, true_down) = fp4_case(3, 128, 96), fp4_case(3, 96, 64)
    biases = [torch.randn(3 * n + 1, device=device).to(dtype)[1:].view(3, n) for n in (128, 96)]
    x, weights = torch.randn(5, 96, device=device).to(dtype), torch.rand(5, 2, device=device)
    ids = torch.randint(3, (5, 2), device=device)
    y = ops.moe(x, up, down, ids, weights, up_bias=biases[0], down_bias=biases[1])
    assert_near(y, true_block(x, true_up, true_down, ids, weights, biases, False), dtype)


@pytest.mark.usefixtures("launches")
def test_moe_takes_mxfp4_scales_of_any_size(dtype, device, fp4_parts, fp4_values):
    """Each size has rows in which it is the largest, and each result is judged against its own terms."""
    sizes, stacks, values = torch.tensor([0, 102, 120, 130], dtype=torch.uint8), [], []
    for n, k in ((128, 608), (608, 64)):
        codes, _ = fp4_parts("mxfp4", 2, n, k)
        choices = torch.randint(4, (2, n, k // 32)).minimum(torch.arange(n)[:, None] % 4)
        scales = sizes[choices].view(torch.float8_e8m0fnu)
        stacks.append(ops.prepare_fp4(codes.to(device), scales.to(device)))
        values.append(fp4_values(codes, scales).to(device))
    x, weights = torch.randn(5, 608, device=device).div(256).to(dtype), torch.ones(5, 1, device=device)
    ids, zeros = torch.randint(2, (5, 1), device=device), [torch.zeros(2, 1, device=device)] * 2
    y, true = ops.moe(x, *stacks, ids, weights), true_block(x, *values, ids, weights, zeros, False)
    for size in (2, 3) if dtype == torch.float16 else (1, 2, 3):
        assert_near(y[:, size::4], true[:, size::4], dtype)


def test_gradients_pass_through_moe(mixture, device):
    given, true = mixture
    x, zeros = torch.randn(21, 96, device=device, requires_grad=True), [torch.zeros(4, 1, device=device)] * 2
    ours, expected = (
        torch.autograd.grad(y.square().sum(), x)[0]
        for y in (ops.moe(x, *given), true_block(x, *true, zeros, False))
    )
    assert_near(ours, expected, torch.float32)


def test_both_ops_compile_to_one_graph_for_any_batch(mixture, fp4_case, device):
    ((up, down, ids, weights), _), (w, _) = mixture, fp4_case(96, 96)

    def block(x, ids, weights):
        return ops.moe(ops.linear(x, w), up, down, ids, weights, interleaved=True)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (21, 5):
            arguments = torch.randn(m, 96, device=device).half(), ids[:m].clone(), weights[:m].clone()
            assert compiled(*arguments).equal(block(*arguments))


@pytest.mark.on("cuda")
def test_a_cuda_graph_follows_its_inputs(mixture, fp4_case, device):
    ((up, down, ids, weights), _), (w, _) = mixture, fp4_case(96, 96)
    x, graph = torch.randn(21, 96, device=device).half(), torch.cuda.CUDAGraph()
    ops.moe(ops.linear(x, w), up, down, ids, weights)
    with torch.cuda.graph(graph):
        y = ops.moe(ops.linear(x, w), up, down, ids, weights)
    x.normal_()
    ids.random_(4)
    graph.replay()
    assert_near(y, ops.moe(ops.linear(x, w), up, down, ids, weights).double(), torch.float16)
