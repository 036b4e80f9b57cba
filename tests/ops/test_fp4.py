"""MXFP4 and NVFP4: prepared weights, and the linear op."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from kernelgate import ops
from kernelgate.ops.formats import fp4, fp4_layouts
from kernelgate.ops.linear import cpu, fp4_cuda
from kernelgate.ops.linear.cuda import chip
from kernelgate.ops.routing import count_routes

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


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
def test_every_code_times_every_scale_is_exact(kind, device, fp4_values):
    codes, scales = every_product(kind)
    w, true = ops.prepare_fp4(codes.to(device), scales.to(device)), fp4_values(codes, scales).to(device)
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        assert w.dequantize(dtype).double().equal(true)
    eye = torch.eye(32, device=device)
    for backend in (None, "torch"):
        assert ops.linear(eye, w, backend=backend).T.double().equal(true)
        assert torch.stack([ops.linear(x, w, backend=backend) for x in eye], 1).double().equal(true)


@pytest.mark.parametrize("tokens", [8, 13, 104])
def test_scales_from_the_least_to_the_largest_may_share_a_row(tokens, kind, dtype, device, fp4_values):
    """Each token picks one weight of each row, so its result is rounded only once, to x's dtype."""
    count, scale_dtype, groups = (253, E8M0, 9) if kind == "mxfp4" else (127, E4M3, 18)
    codes = torch.randint(256, (count, 144), dtype=torch.uint8)
    scales = ((torch.arange(count)[:, None] + 29 * torch.arange(groups)) % count).byte().view(scale_dtype)
    sizes = 2.0 ** torch.randint(-24, 16, (tokens, 1)) if dtype == torch.float16 else 1
    x = (torch.eye(288)[torch.randperm(288)[:tokens]] * sizes).to(dtype)
    y = ops.linear(x.to(device), ops.prepare_fp4(codes.to(device), scales.to(device)))
    assert y.cpu().equal((x.double() @ fp4_values(codes, scales).T).to(dtype))


@pytest.mark.on("cuda")
@pytest.mark.parametrize("tokens", [8, 13])
def test_every_kernel_takes_scales_of_any_size(tokens, kind, dtype, device, fp4_values):
    codes, scales = (part.repeat(1, 16) for part in every_product(kind))
    scales = torch.stack([column.roll(29 * i) for i, column in enumerate(scales.view(torch.uint8).T)], 1)
    scales = scales.view(E8M0 if kind == "mxfp4" else E4M3)
    x = torch.eye(512)[torch.randperm(512)[:tokens]].to(device, dtype)
    w, exact = (
        ops.prepare_fp4(codes.to(device), scales.to(device)),
        x.cpu().double() @ fp4_values(codes, scales).T,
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
def test_linear_is_right_and_repeats(m, n, k, kind, fp4_case, dtype, device, assert_linear):
    k += 16 if kind == "nvfp4" and device.type == "cpu" else 0
    w, true = fp4_case(n, k, shares=n)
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
def test_every_kernel_is_right_whichever_is_planned(m, n, k, fp4_case, dtype, device, assert_linear):
    """Between them: one strip of columns and several, ragged ends, and more rows than a GPU takes at once."""
    w, true = fp4_case(n, k, shares=n)
    x, bias = torch.randn(m, k, device=device).to(dtype), torch.randn(n, device=device).to(dtype)
    for plan in fp4_cuda.every_plan(len(x), *w.shape, chip(x.device), warps=3):
        assert_linear(fp4_cuda.launch(x, w, bias, plan, x.new_full((m, n), torch.nan)), x, true, bias)


@pytest.mark.on("cuda")
def test_every_kernel_keeps_an_infinity_beside_rows_that_do_not_exist(fp4_case, dtype, device):
    (w, true), x = fp4_case(23, 512), torch.randn(3, 512, device=device).to(dtype)
    x[1, 200] = torch.inf
    for plan in fp4_cuda.every_plan(len(x), *w.shape, chip(x.device), warps=2):
        y = fp4_cuda.launch(x, w, None, plan, x.new_empty(3, 23))
        torch.testing.assert_close(y[1].double(), (x[1] * true).sum(-1), equal_nan=True)
        assert y[::2].isfinite().all()


@pytest.mark.on("cpu")
def test_no_result_depends_on_the_threads(fp4_case, monkeypatch):
    (w, _), x = fp4_case(700, 512), torch.randn(20, 512)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(torch.cat([ops.linear(x, w), ops.linear(x[:2], w)]))
    assert torch.equal(*results)


@pytest.mark.parametrize("m", [4, 20])
def test_special_values_stay_in_their_rows(m, fp4_case, dtype, device, assert_linear):
    (w, true), x = fp4_case(70, 160), torch.randn(m, 160, device=device).to(dtype)
    x[0, 3], x[1, 150], x[2] = (
        torch.nan,
        torch.inf,
        x[2].sign() * 2.0 ** (10 if dtype == torch.float16 else 100),
    )
    y, exact = ops.linear(x, w), (x[:2, None].double() * true).sum(-1)
    torch.testing.assert_close(y[:2].double(), exact, equal_nan=True)
    assert_linear(y[2:], x[2:], true)


def test_linear_takes_fp8_and_any_leading_axes(fp4_case, fp8_case, device, dtype):
    x = torch.randn(2, 3, 64, device=device).to(dtype)
    narrow, wide = fp4_case(5, 64)[0], fp8_case(5, 64)[0]
    assert ops.linear(x, wide).equal(ops.fp8_linear(x, wide))
    assert [ops.linear(given, narrow).shape for given in (x, x[0, 0], x[:0])] == [(2, 3, 5), (5,), (0, 3, 5)]
    with pytest.raises(TypeError, match="prepare_fp4"):
        ops.linear(x, x[0])
    with pytest.raises(ValueError, match=r"the weight as \[N, K\]"):
        ops.linear(x, fp4_case(2, 5, 64)[0])


def test_torch_expands_bounded_pieces_forwards_and_backwards(
    fp4_case, dtype, device, monkeypatch, assert_linear
):
    (w, true), expanded, dequantize = fp4_case(70, 64, shares=2), [], fp4.FP4Weight.dequantize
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


def test_a_large_stack_is_expanded_in_pieces_to_the_same_values(fp4_case, monkeypatch):
    w, true = fp4_case(3, 10, 64, shares=2)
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
def test_scales_follow_a_conversion_only_if_it_keeps_rows_whole(move, splits_blocks, keeps_rows, fp4_case):
    (a, true_a), (b, true_b) = fp4_case(64, 64), fp4_case(64, 64)
    moved = fp4_layouts.with_rows_moved(
        lambda tensors: {"": move(**tensors)}, {"a": a, "b": b}, splits_blocks
    )
    assert (moved is not None) == keeps_rows
    assert moved is None or moved[""].dequantize(torch.float64).equal(move(true_a, true_b))


@pytest.mark.on("cuda")
def test_rows_that_a_gpu_cannot_load_whole_go_through_torch_and_say_so(kind, fp4_case, device, assert_linear):
    (w, true), x = fp4_case(8, 64), torch.randn(2, 64, device=device).half()
    shifted = F.pad(w.packed.flatten(), (8, 0))[8:].view_as(w.packed)
    cases = [(replace(w, packed=shifted), true)] + ([fp4_case(8, 48)] if kind == "nvfp4" else [])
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
    with_bias, kind, fp4_case, dtype, device, monkeypatch, assert_linear
):
    monkeypatch.setattr(fp4_cuda, "PIECE_BYTES", 1)
    (w, true), x = fp4_case(300, 96, shares=3), torch.randn(100, 96, device=device).to(dtype)
    bias = torch.randn(300, device=device).to(dtype) if with_bias else None
    with count_routes() as taken, torch.autocast(device.type, torch.float16):
        y = ops.linear(x, w, bias)
    assert taken == {"fp4" if (kind, dtype) == ("mxfp4", torch.float16) else "dequantized": 1}
    assert_linear(y, x, true, bias)


@pytest.mark.on("cuda")
def test_a_large_batch_is_right_where_torch_may_sum_in_fp16(fp4_case, device, assert_linear):
    (w, true), x = fp4_case(16, 512), torch.randn(100, 512, device=device).half()
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        y = ops.linear(x, w)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert_linear(y, x, true)


@pytest.mark.on("cuda")
def test_up_to_8_tokens_a_result_does_not_depend_on_the_batch(fp4_case, dtype, device):
    (w, _), x = fp4_case(40, 1056), torch.randn(8, 1056, device=device).to(dtype)
    assert ops.linear(x, w).equal(torch.cat([ops.linear(part, w) for part in x.split([1, 4, 3])]))


def test_the_rollback_uses_no_native_code(fp4_case, device, monkeypatch, assert_linear):
    monkeypatch.setenv("KERNELGATE_FP8_BACKEND", "torch")
    monkeypatch.setattr(cpu, "native", None)
    monkeypatch.setattr(fp4_cuda, "native", None)
    (w, true), x = fp4_case(8, 64), torch.randn(2, 64, device=device).half()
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


def test_an_experts_number_may_come_from_numpy(fp4_case):
    w, true = fp4_case(3, 4, 32)
    assert w[torch.arange(3).numpy()[1]].dequantize(torch.float64).equal(true[1])


def test_each_spelling_of_a_weight_gives_a_copy_of_the_same_values(fp4_parts, fp4_values):
    codes, scales = fp4_parts("mxfp4", 2, 3, 64)
    true = fp4_values(codes, scales)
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
