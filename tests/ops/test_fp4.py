"""MXFP4 and NVFP4: the ops, and the tensor that a model holds."""

import copy
import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelgate import ops
from kernelgate.ops.experts import one_by_one
from kernelgate.ops.experts.block import Block
from kernelgate.ops.formats import fp4, fp4_layouts
from kernelgate.ops.linear import cpu, fp4_cuda
from kernelgate.ops.linear.cuda import chip
from kernelgate.ops.nn.quantized_tensor import QuantizedTensor
from kernelgate.ops.routing import count_routes

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


@pytest.fixture(params=["mxfp4", "nvfp4"])
def kind(request):
    return request.param


def true_values(codes, scales, global_scale=None):
    """In float64, by a table and torch's own casts."""
    levels = E2M1[torch.stack((codes % 16, codes // 16), -1).flatten(-2).long()]
    values = levels * scales.double().repeat_interleave(levels.shape[-1] // scales.shape[-1], -1)
    if global_scale is None:
        return values
    shares = global_scale.double().reshape(*codes.shape[:-2], -1)
    return values * shares.repeat_interleave(codes.shape[-2] // shares.shape[-1], -1)[..., None]


def random_parts(kind, *shape, shares=1):
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    if kind == "mxfp4":
        return codes, torch.randint(118, 123, (*rows, k // 32), dtype=torch.uint8).view(E8M0)
    scales = torch.randint(0x60, 0x7F, (*rows, k // 16), dtype=torch.uint8).view(E4M3)
    return codes, scales, (torch.rand(*rows[:-1], shares) + 0.5) / 8192


@pytest.fixture
def case(kind, device):
    def make(*shape, shares=1):
        parts = random_parts(kind, *shape, shares=shares)
        return ops.prepare_fp4(*(part.to(device) for part in parts)), true_values(*parts).to(device)

    return make


@pytest.fixture(params=[pytest.param(0, marks=pytest.mark.on("cpu"), id="portable"), "widest"])
def _instructions(request, monkeypatch):
    if request.param == 0:
        monkeypatch.setattr(cpu, "_instructions", lambda: 0)


def every_product(kind):
    """A row for each scale that is admitted, with every code in both halves of a byte."""
    count, dtype, groups = (253, E8M0, 1) if kind == "mxfp4" else (127, E4M3, 2)
    pairs = torch.arange(16, dtype=torch.uint8)
    scales = torch.arange(count, dtype=torch.uint8)[:, None].repeat(1, groups).view(dtype)
    return (pairs + 16 * pairs.flip(0)).repeat(count, 1), scales


@pytest.mark.usefixtures("_instructions")
def test_every_code_times_every_scale_is_exact(kind, device):
    codes, scales = every_product(kind)
    w, true = ops.prepare_fp4(codes.to(device), scales.to(device)), true_values(codes, scales).to(device)
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        assert w.dequantize(dtype).double().equal(true)
    eye = torch.eye(32, device=device)
    for backend in (None, "torch"):
        assert ops.linear(eye, w, backend=backend).T.double().equal(true)
        assert torch.stack([ops.linear(x, w, backend=backend) for x in eye], 1).double().equal(true)


@pytest.mark.parametrize("tokens", [8, 13, 104])
def test_scales_from_the_least_to_the_largest_may_share_a_row(tokens, kind, dtype, device):
    """Each token picks one weight of each row, so its result is rounded only once, to x's dtype."""
    count, scale_dtype, groups = (253, E8M0, 9) if kind == "mxfp4" else (127, E4M3, 18)
    codes = torch.randint(256, (count, 144), dtype=torch.uint8)
    scales = ((torch.arange(count)[:, None] + 29 * torch.arange(groups)) % count).byte().view(scale_dtype)
    sizes = 2.0 ** torch.randint(-24, 16, (tokens, 1)) if dtype == torch.float16 else 1
    x = (torch.eye(288)[torch.randperm(288)[:tokens]] * sizes).to(dtype)
    y = ops.linear(x.to(device), ops.prepare_fp4(codes.to(device), scales.to(device)))
    assert y.cpu().equal((x.double() @ true_values(codes, scales).T).to(dtype))


@pytest.mark.on("cuda")
@pytest.mark.parametrize("tokens", [8, 13])
def test_every_kernel_takes_scales_of_any_size(tokens, kind, dtype, device):
    codes, scales = (part.repeat(1, 16) for part in every_product(kind))
    scales = torch.stack([column.roll(29 * i) for i, column in enumerate(scales.view(torch.uint8).T)], 1)
    scales = scales.view(E8M0 if kind == "mxfp4" else E4M3)
    x = torch.eye(512)[torch.randperm(512)[:tokens]].to(device, dtype)
    w, exact = (
        ops.prepare_fp4(codes.to(device), scales.to(device)),
        x.cpu().double() @ true_values(codes, scales).T,
    )
    for plan in fp4_cuda.every_plan(len(x), *w.shape, chip(x.device), warps=2):
        assert fp4_cuda.launch(x, w, None, plan, x.new_empty(exact.shape)).cpu().equal(exact.to(dtype))


@pytest.mark.parametrize("backend", [None, "torch"])
def test_fp16_activations_meet_weights_beyond_fp16(backend, device):
    """6 × 2^20 overflows FP16 and 2^-31 vanishes in it, though both results fit."""
    codes = torch.tensor([[0x77] * 16, [0x11] * 16], dtype=torch.uint8, device=device)
    w = ops.prepare_fp4(codes, torch.tensor([[2.0**20], [2.0**-30]], device=device))
    x = torch.zeros(2, 32, dtype=torch.float16, device=device)
    x[0, 0], x[1, 0] = 2.0**-10, 2.0**15
    assert ops.linear(x, w, backend=backend).diagonal().tolist() == [6 * 2.0**10, 2.0**-16]


@pytest.mark.usefixtures("_instructions")
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 32), (3, 71, 416), (8, 130, 128), (9, 7, 96), (37, 197, 288), (5, 33, 8800)]
)
def test_linear_is_right_and_repeats(m, n, k, kind, case, dtype, device, assert_linear):
    k += 16 if kind == "nvfp4" and device.type == "cpu" else 0
    w, true = case(n, k, shares=n)
    x, bias = torch.randn(k, m, device=device).to(dtype).T, torch.randn(n, device=device).to(dtype)
    with count_routes() as taken:
        y = ops.linear(x, w, bias)
    assert taken == {ops.explain(x, w).route: 1} == {"fp4": 1}
    assert_linear(y, x, true, bias)
    out = torch.full_like(y, torch.nan)
    assert ops.linear(x, w, bias, out=out) is out
    assert out.equal(y)


@pytest.mark.on("cuda")
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 33, 512), (3, 7001, 288), (7, 40001, 4128), (8, 200, 12800), (13, 9001, 2560), (37, 3000, 6688)],
)
def test_every_kernel_is_right_whichever_is_planned(m, n, k, case, dtype, device, assert_linear):
    """Between them: one strip of columns and several, ragged ends, and more rows than a GPU takes at once."""
    w, true = case(n, k, shares=n)
    x, bias = torch.randn(m, k, device=device).to(dtype), torch.randn(n, device=device).to(dtype)
    for plan in fp4_cuda.every_plan(len(x), *w.shape, chip(x.device), warps=3):
        assert_linear(fp4_cuda.launch(x, w, bias, plan, x.new_full((m, n), torch.nan)), x, true, bias)


@pytest.mark.on("cuda")
def test_every_kernel_keeps_an_infinity_beside_rows_that_do_not_exist(case, dtype, device):
    (w, true), x = case(23, 512), torch.randn(3, 512, device=device).to(dtype)
    x[1, 200] = torch.inf
    for plan in fp4_cuda.every_plan(len(x), *w.shape, chip(x.device), warps=2):
        y = fp4_cuda.launch(x, w, None, plan, x.new_empty(3, 23))
        torch.testing.assert_close(y[1].double(), (x[1] * true).sum(-1), equal_nan=True)
        assert y[::2].isfinite().all()


@pytest.mark.on("cpu")
def test_no_result_depends_on_the_threads(case, monkeypatch):
    (w, _), x = case(700, 512), torch.randn(20, 512)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(torch.cat([ops.linear(x, w), ops.linear(x[:2], w)]))
    assert torch.equal(*results)


@pytest.mark.parametrize("m", [4, 20])
def test_special_values_stay_in_their_rows(m, case, dtype, device, assert_linear):
    (w, true), x = case(70, 160), torch.randn(m, 160, device=device).to(dtype)
    x[0, 3], x[1, 150], x[2] = (
        torch.nan,
        torch.inf,
        x[2].sign() * 2.0 ** (10 if dtype == torch.float16 else 100),
    )
    y, exact = ops.linear(x, w), (x[:2, None].double() * true).sum(-1)
    torch.testing.assert_close(y[:2].double(), exact, equal_nan=True)
    assert_linear(y[2:], x[2:], true)


def test_linear_takes_fp8_and_any_leading_axes(case, fp8_case, device, dtype):
    x = torch.randn(2, 3, 64, device=device).to(dtype)
    narrow, wide = case(5, 64)[0], fp8_case(5, 64)[0]
    assert ops.linear(x, wide).equal(ops.fp8_linear(x, wide))
    assert [ops.linear(given, narrow).shape for given in (x, x[0, 0], x[:0])] == [(2, 3, 5), (5,), (0, 3, 5)]
    with pytest.raises(TypeError, match="prepare_fp4"):
        ops.linear(x, x[0])
    with pytest.raises(ValueError, match=r"the weight as \[N, K\]"):
        ops.linear(x, case(2, 5, 64)[0])


def test_torch_expands_bounded_pieces_forwards_and_backwards(case, dtype, device, monkeypatch, assert_linear):
    (w, true), expanded, dequantize = case(70, 64, shares=2), [], fp4.FP4Weight.dequantize
    monkeypatch.setattr(fp4, "PIECE", 16 * 64)
    monkeypatch.setattr(
        fp4.FP4Weight, "dequantize", lambda w, to: expanded.append(w.shape[0]) or dequantize(w, to)
    )
    x, bias = (torch.randn(size, device=device).to(dtype).requires_grad_() for size in ((3, 64), (70,)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ops.linear(x, w, bias)
    assert not saved
    assert_linear(y, x, true, bias)
    y.backward(gradient := torch.randn_like(y))
    assert_linear(x.grad, gradient, true.T)
    torch.testing.assert_close(bias.grad, gradient.float().sum(0).to(dtype))
    assert sorted(expanded) == 2 * [6] + 8 * [16]


def test_a_large_stack_is_expanded_in_pieces_to_the_same_values(case, monkeypatch):
    w, true = case(3, 10, 64, shares=2)
    monkeypatch.setattr(fp4, "PIECE", 7 * 64)
    assert w.dequantize(torch.float64).equal(true)


@pytest.mark.parametrize(
    ("move", "splits_blocks", "keeps_rows"),
    [
        (lambda a, b: torch.cat([a, b]), False, True),
        (lambda a, b: torch.stack([a, b], 1).flatten(0, 1), True, True),
        (lambda a, b: torch.stack([b, a]), False, True),
        (lambda a, b: torch.cat([a, b], 1), False, False),
        (lambda a, b: a.T, False, False),
        (lambda a, b: torch.cat([a[:, ::2], a[:, 1::2]], 1), True, False),
        (lambda a, b: a.reshape(32, 128), True, False),
    ],
)
def test_scales_follow_a_conversion_only_if_it_keeps_rows_whole(move, splits_blocks, keeps_rows, case):
    (a, true_a), (b, true_b) = case(64, 64), case(64, 64)
    moved = fp4_layouts.with_rows_moved(
        lambda tensors: {"": move(**tensors)}, {"a": a, "b": b}, splits_blocks
    )
    assert (moved is not None) == keeps_rows
    assert moved is None or moved[""].dequantize(torch.float64).equal(move(true_a, true_b))


@pytest.mark.on("cuda")
def test_rows_that_a_gpu_cannot_load_whole_go_through_torch_and_say_so(kind, case, device, assert_linear):
    (w, true), x = case(8, 64), torch.randn(2, 64, device=device).half()
    shifted = F.pad(w.packed.flatten(), (8, 0))[8:].view_as(w.packed)
    cases = [(replace(w, packed=shifted), true)] + ([case(8, 48)] if kind == "nvfp4" else [])
    for weight, values in cases:
        inputs = x[:, : weight.shape[1]]
        assert ops.explain(inputs, weight).route == "torch"
        assert "aligned 4-bit rows that are a multiple of 32 long" in ops.explain(inputs, weight).reason
        assert_linear(ops.linear(inputs, weight), inputs, values)
        with pytest.raises(RuntimeError, match="multiple of 32"):
            ops.linear(inputs, weight, backend="plain")


@pytest.mark.on("cuda")
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_large_batch_takes_cublas_in_pieces_where_that_rounds_no_weight(
    with_bias, kind, case, dtype, device, monkeypatch, assert_linear
):
    monkeypatch.setattr(fp4_cuda, "PIECE_BYTES", 1)
    (w, true), x = case(300, 96, shares=3), torch.randn(100, 96, device=device).to(dtype)
    bias = torch.randn(300, device=device).to(dtype) if with_bias else None
    with count_routes() as taken, torch.autocast(device.type, torch.float16):
        y = ops.linear(x, w, bias)
    assert taken == {"fp4" if (kind, dtype) == ("mxfp4", torch.float16) else "dequantized": 1}
    assert_linear(y, x, true, bias)


@pytest.mark.on("cuda")
def test_a_large_batch_is_right_where_torch_may_sum_in_fp16(case, device, assert_linear):
    (w, true), x = case(16, 512), torch.randn(100, 512, device=device).half()
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        y = ops.linear(x, w)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert_linear(y, x, true)


@pytest.mark.on("cuda")
def test_up_to_8_tokens_a_result_does_not_depend_on_the_batch(case, dtype, device):
    (w, _), x = case(40, 1056), torch.randn(8, 1056, device=device).to(dtype)
    assert ops.linear(x, w).equal(torch.cat([ops.linear(part, w) for part in x.split([1, 4, 3])]))


def test_the_rollback_uses_no_native_code(case, device, monkeypatch, assert_linear):
    monkeypatch.setenv("KERNELGATE_FP8_BACKEND", "torch")
    monkeypatch.setattr(cpu, "native", None)
    monkeypatch.setattr(fp4_cuda, "native", None)
    (w, true), x = case(8, 64), torch.randn(2, 64, device=device).half()
    assert_linear(ops.linear(x, w), x, true)


BYTES, ONES = torch.zeros(4, 16, dtype=torch.uint8), torch.ones(4, 2).to(E4M3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BYTES, torch.full((4, 1), 255, dtype=torch.uint8)), r"scale at \[0, 0\] is nan"),
        ((BYTES, torch.full((4, 1), 253, dtype=torch.uint8)), r"up to 2\^125"),
        ((BYTES, torch.full((4, 1), 0.3)), "powers of two"),
        ((BYTES, torch.zeros(4, 1)), "powers of two"),
        ((BYTES, torch.full((4, 1), -2.0)), "powers of two"),
        ((BYTES, torch.ones(4, 1), 2.0), "no global scale"),
        ((BYTES, torch.full((4, 2), torch.nan).to(E4M3)), "is nan"),
        ((BYTES, torch.full((4, 2), -1.0).to(E4M3)), "not negative"),
        ((BYTES, torch.full((4, 2), 1.01)), "E4M3 numbers"),
        ((BYTES, ONES.view(torch.uint8)), "which type"),
        ((BYTES, ONES.view(E8M0)), "for each 32"),
        ((BYTES, ONES[:, :1]), "for each 16"),
        ((BYTES, ONES.T), "unswizzled"),
        ((BYTES, ONES, torch.inf), "must be finite"),
        ((BYTES, ONES, -1.0), "not negative"),
        ((BYTES, ONES, 1e37), "beyond FP32"),
        ((BYTES, ONES, torch.ones(3)), "equal share"),
        ((BYTES.expand(2, 4, 16), ONES.expand(2, 4, 2), torch.ones(4)), "for each expert"),
        ((BYTES.float(), ONES), "two E2M1 codes"),
        ((BYTES[0], ONES[0]), r"\[N, K/2\]"),
        ((BYTES[:0], ONES[:0]), "at least 1"),
    ],
)
def test_what_cannot_be_decoded_exactly_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.prepare_fp4(*arguments)


@pytest.mark.parametrize("arguments", [(BYTES.numpy(), ONES), (BYTES, 0.5), (BYTES, None)])
def test_codes_and_scales_must_be_tensors(arguments):
    with pytest.raises(TypeError, match="Pass tensors"):
        ops.prepare_fp4(*arguments)


def test_an_experts_number_may_come_from_numpy(case):
    w, true = case(3, 4, 32)
    assert w[torch.arange(3).numpy()[1]].dequantize(torch.float64).equal(true[1])


def test_each_spelling_of_a_weight_gives_a_copy_of_the_same_values():
    codes, scales = random_parts("mxfp4", 2, 3, 64)
    true = true_values(codes, scales)
    spellings = [
        (codes.view(torch.int8), scales.view(torch.uint8)),
        (codes.view(torch.float4_e2m1fn_x2), scales.float()),
        (codes.view(2, 3, 2, 16), scales),
        (codes.mT.contiguous().mT, scales.bfloat16()),
    ]
    weights = [ops.prepare_fp4(*spelling) for spelling in spellings]
    codes.zero_()
    for w in weights:
        assert (w.shape, w.nbytes) == ((2, 3, 64), 2 * 3 * 34)
        assert w.dequantize(torch.float64).equal(true)


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def test_a_prepared_weight_is_pickled_with_a_version(case, monkeypatch):
    w, true = case(2, 6, 64, shares=2)
    assert reloaded(w, weights_only=True).dequantize(torch.float64).equal(true)
    state = w.pickled() | {"version": fp4.PICKLE_VERSION + 1}
    with pytest.raises(ValueError, match="Upgrade kernelgate"):
        fp4.unpickled(state)


@pytest.mark.parametrize("spelled", [torch.tensor, list])
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, reloaded])
def test_a_copy_still_knows_that_its_global_scales_are_for_halves(spelled, copied):
    up = copied(ops.prepare_fp4(*random_parts("nvfp4", 1, 64, 32)[:2], spelled([[1.0, 2.0]])))
    down, choice = ops.prepare_fp4(*random_parts("nvfp4", 1, 32, 32)), torch.zeros(1, 1)
    with pytest.raises(ValueError, match="its gate is interleaved"):
        ops.moe(torch.ones(1, 32), up, down, choice.long(), choice, interleaved=True)


def true_block(x, up, down, ids, weights, biases, interleaved):
    both = x.double() @ up.mT + biases[0][:, None]
    gate, other = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    outputs = (F.silu(gate) * other) @ down.mT + biases[1][:, None]
    chosen = ids == torch.arange(len(up), device=ids.device)[:, None, None]
    return (outputs * (chosen * weights.double()).sum(-1, keepdim=True)).sum(0)


@pytest.fixture
def mixture(case, device):
    """Up has several global scales. Some ids name no expert."""
    (up, true_up), (down, true_down) = case(4, 128, 96, shares=4), case(4, 96, 64)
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
def test_moe_takes_long_rows_and_any_format_in_each_projection(tokens, top_k, downs, case, dtype, device):
    (up, true_up), parts = case(3, 576, 544), random_parts(downs, 3, 544, 288)
    down, true_down = ops.prepare_fp4(*(part.to(device) for part in parts)), true_values(*parts).to(device)
    x, weights = torch.randn(tokens, 544, device=device).to(dtype), torch.rand(tokens, top_k, device=device)
    ids, zeros = torch.randint(3, (tokens, top_k), device=device), [torch.zeros(3, 1, device=device)] * 2
    with count_routes() as taken:
        y = ops.moe(x, up, down, ids, weights)
    assert taken == {"experts": 1}
    assert_near(y, true_block(x, true_up, true_down, ids, weights, zeros, False), dtype)


@pytest.mark.on("cuda")
@pytest.mark.usefixtures("launches")
def test_a_tokens_result_does_not_depend_on_how_many_chose_its_expert(case, dtype, device):
    up, down = case(9, 1088, 1184)[0], case(9, 1184, 544)[0]
    x, weights = torch.randn(9, 1184, device=device).to(dtype), torch.ones(9, 1, device=device)
    own = torch.arange(9, device=device)[:, None]
    first, *others = (ops.moe(x, up, down, own * (own >= crowd), weights) for crowd in (9, 1, 2, 3, 8))
    assert first.isfinite().all()
    assert all(y[:crowd].equal(first[:crowd]) for y, crowd in zip(others, (1, 2, 3, 8), strict=True))


@pytest.mark.usefixtures("launches")
def test_moe_takes_a_bias_at_any_address(case, dtype, device):
    (up, true_up), (down, true_down) = case(3, 128, 96), case(3, 96, 64)
    biases = [torch.randn(3 * n + 1, device=device).to(dtype)[1:].view(3, n) for n in (128, 96)]
    x, weights = torch.randn(5, 96, device=device).to(dtype), torch.rand(5, 2, device=device)
    ids = torch.randint(3, (5, 2), device=device)
    y = ops.moe(x, up, down, ids, weights, up_bias=biases[0], down_bias=biases[1])
    assert_near(y, true_block(x, true_up, true_down, ids, weights, biases, False), dtype)


@pytest.mark.usefixtures("launches")
def test_moe_takes_mxfp4_scales_of_any_size(dtype, device):
    """Each size has rows in which it is the largest, and each result is judged against its own terms."""
    sizes, stacks, values = torch.tensor([0, 102, 120, 130], dtype=torch.uint8), [], []
    for n, k in ((128, 608), (608, 64)):
        codes, _ = random_parts("mxfp4", 2, n, k)
        choices = torch.randint(4, (2, n, k // 32)).minimum(torch.arange(n)[:, None] % 4)
        scales = sizes[choices].view(torch.float8_e8m0fnu)
        stacks.append(ops.prepare_fp4(codes.to(device), scales.to(device)))
        values.append(true_values(codes, scales).to(device))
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


def test_both_ops_compile_to_one_graph_for_any_batch(mixture, case, device):
    ((up, down, ids, weights), _), (w, _) = mixture, case(96, 96)

    def block(x, ids, weights):
        return ops.moe(ops.linear(x, w), up, down, ids, weights, interleaved=True)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (21, 5):
            arguments = torch.randn(m, 96, device=device).half(), ids[:m].clone(), weights[:m].clone()
            assert compiled(*arguments).equal(block(*arguments))


@pytest.mark.on("cuda")
def test_a_cuda_graph_follows_its_inputs(mixture, case, device):
    ((up, down, ids, weights), _), (w, _) = mixture, case(96, 96)
    x, graph = torch.randn(21, 96, device=device).half(), torch.cuda.CUDAGraph()
    ops.moe(ops.linear(x, w), up, down, ids, weights)
    with torch.cuda.graph(graph):
        y = ops.moe(ops.linear(x, w), up, down, ids, weights)
    x.normal_()
    ids.random_(4)
    graph.replay()
    assert_near(y, ops.moe(ops.linear(x, w), up, down, ids, weights).double(), torch.float16)


@pytest.fixture
def layer(kind, device):
    """A layer that has loaded a checkpoint's tensors, and their values."""

    def make(dtype=torch.float32):
        made, parts = nn.Linear(64, 24, device=device).requires_grad_(False), random_parts(kind, 24, 64)
        ops.accelerate(made.to(dtype), fp8=True)
        made.load_state_dict(
            dict(zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=False)), strict=False
        )
        return made, true_values(*parts).float().to(device, dtype)

    return make


def test_a_layers_weight_behaves_as_its_values(kind, layer, device, assert_linear):
    (made, values), x = layer(), torch.randn(3, 64, device=device)
    assert made.weight.nbytes <= 0.63 * values.numel()
    assert made.weight.equal(values)
    assert made.weight[5:9, 3].equal(values[5:9, 3])
    assert list(ops.accelerate(made).fp4) == [""]
    with count_routes() as taken:
        assert_linear(made(x), x, values, made.bias)
        assert_linear(x @ made.weight[5:9].T, x, values[5:9])
        assert torch.compile(made, fullgraph=True, backend="aot_eager")(x).equal(made(x))
    assert taken == {"fp4" if device.type == "cpu" else "torch": 4}
    other, dense = layer()[0], nn.Linear(64, 24, device=device)
    for taker in (other, dense):
        taker.load_state_dict(reloaded(made.state_dict(), weights_only=True))
    assert dense.weight.equal(values)
    for twin in (other, copy.deepcopy(made), reloaded(made, weights_only=False), made.half().float()):
        assert kind == twin.weight.stored.NAME
        assert twin.weight.equal(values)


@pytest.mark.parametrize("held_as", [torch.float32, torch.bfloat16], ids=str)
def test_a_write_that_can_be_stored_exactly_is(held_as, kind, layer):
    made, values = layer(held_as)
    before = made.weight.stored.map(torch.clone)
    made.load_state_dict({"weight": values}, strict=False)
    assert all(map(torch.equal, made.weight.stored.tensors().values(), before.tensors().values()))
    for write in (
        lambda w: w.neg_(),
        lambda w: w[3].zero_(),
        lambda w: w.data.mul_(64),
        lambda w: w.copy_(w.flip(1)),
        lambda w: w[:, :32].mul_(0.5),
    ):
        write(made.weight)
        write(values)
        assert kind == made.weight.stored.NAME
        assert made.weight.equal(values)
    made.weight_scale.mul_(0.5)
    assert made.weight.equal(values / 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.add_(1e-3),
        lambda layer: layer.weight.copy_(torch.randn(24, 64)),
        lambda layer: layer.weight[23, 63].fill_(torch.nan),
        lambda layer: setattr(layer.weight, "data", layer.weight + 1e-3),
        lambda layer: layer.load_state_dict({"weight": torch.randn(24, 64)}, strict=False),
        lambda layer: layer.load_state_dict({"weight": torch.randn(24, 64)}, strict=False, assign=True),
    ],
)
def test_any_other_write_names_the_fix_and_changes_nothing(write, layer):
    made, values = layer()
    with pytest.raises((ValueError, RuntimeError), match=r"4 bits\. Call the model's dequantize\(\) first"):
        write(made)
    assert isinstance(made.weight, QuantizedTensor)
    assert made.weight.equal(values)
