"""Weights in Humming's and Marlin's tiles. tests/servers compares the layout with what vLLM really makes."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate import ops
from kernelgate.ops.experts import cuda
from kernelgate.ops.experts.block import Block
from kernelgate.ops.formats.fp4 import LEVELS
from kernelgate.ops.formats.fp4_tiles import TILINGS, FP4Tiles, borrowed, tiled
from kernelgate.ops.linear import fp4_tiled
from kernelgate.ops.linear.fp4_cuda import Strips
from kernelgate.ops.linear.kernels import Chip
from kernelgate.ops.routing import count_routes

EXPERTS = 5
VALUES = torch.tensor([*LEVELS, *(-level for level in LEVELS)], dtype=torch.float64)


@pytest.fixture(params=TILINGS)
def tiling(request):
    return TILINGS[request.param]


def padded(tiling, n, k, device):
    """A server's tensors, with values in their padding, and the true values of what lies before it."""
    rows, columns, group = n + 64, k + 64, tiling.kind.group
    codes = torch.randint(16, (EXPERTS, rows, columns), dtype=torch.uint8)
    scales, factors = torch.empty(EXPERTS, rows, columns // group).uniform_(1, 4), None
    if tiling.kind.has_global_scale:
        scales, factors = scales.to(torch.float8_e4m3fn), (torch.rand(EXPERTS) + 0.5) / (8 * k**0.5)
    else:
        scales = (scales / (8 * k**0.5)).log2().round().exp2()
    values = VALUES[codes.long()] * scales.double().repeat_interleave(group, -1)
    values *= 1 if factors is None else factors[:, None, None]
    w = tiled(ops.prepare_fp4(codes[..., ::2] | codes[..., 1::2] << 4, scales, factors), tiling).to(device)
    return (w.packed.flatten(2).view(torch.int32), w.scales, w.global_scales), values[:, :n, :k].to(device)


def stack(tiling, n, k, device):
    tensors, values = padded(tiling, n, k, device)
    return borrowed(tiling, *tensors, (n, k)), values


def inputs(tokens, hidden, device):
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(3)
    ids[1::3, 0] = -1
    return torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device), ids, weights


def test_tiles_are_borrowed_and_read_as_their_values(tiling, device):
    tensors, values = padded(tiling, 128, 192, device)
    w = borrowed(tiling, *tensors, (128, 192))
    assert (w.shape, w.format, w.obstacle) == ((EXPERTS, 128, 192), tiling.name, "")
    assert [t.data_ptr() for t in w.tensors()] == [t.data_ptr() for t in tensors if t is not None]
    assert torch.equal(w.dequantize(), values.float())
    assert torch.equal(w[3].dequantize(), values[3].float())
    assert torch.equal(w.select(torch.tensor([4, 0], device=device)).dequantize(), values[[4, 0]].float())


@pytest.mark.on("bfloat16")
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "interleaved", "backend"),
    [
        (1, 320, 192, False, None),
        (7, 64, 64, True, None),
        (32, 1088, 128, False, None),
        (90, 128, 576, True, None),
        (200, 64, 64, False, None),
        (3, 128, 64, False, "torch"),
    ],
)
@pytest.mark.usefixtures("launches")
def test_a_routed_block_matches_float64(tokens, hidden, inner, interleaved, backend, tiling, device):
    up, true_up = stack(tiling, 2 * inner, hidden, device)
    down, true_down = stack(tiling, hidden, inner, device)
    x, ids, weights = inputs(tokens, hidden, device)
    up_bias, down_bias = (torch.randn(w.shape[:2], device=device).bfloat16() for w in (up, down))
    options = {"up_bias": up_bias, "down_bias": down_bias, "interleaved": interleaved, "backend": backend}
    with count_routes() as routes:
        y = ops.moe(x, up, down, ids, weights, **options)
    assert routes == {backend or "experts": 1}
    both = x.double() @ true_up.mT + up_bias[:, None]
    gates, ups = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    shares = torch.stack([torch.where(ids == e, weights, 0).sum(1, keepdim=True) for e in range(EXPERTS)])
    exact = (shares * ((F.silu(gates) * ups) @ true_down.mT + down_bias[:, None])).sum(0)
    assert ((y - exact).norm(dim=1) <= torch.finfo(y.dtype).eps * exact.norm(dim=1)).all()


def matrix(tiling, n, k, device):
    tensors, values = padded(tiling, n, k, device)
    return borrowed(tiling, *(t if t is None else t[3:4] for t in tensors), (n, k)), values[3]


@pytest.mark.on("bfloat16")
@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 64), (2, 192, 320), (8, 128, 2368), (11, 64, 128)])
def test_a_dense_layer_matches_float64(m, n, k, tiling, device, assert_linear):
    (w, true), bias = matrix(tiling, n, k, device), torch.randn(n, device=device).bfloat16()
    x = torch.randn(k, m, device=device).bfloat16().T
    with count_routes() as routes:
        y = fp4_tiled.linear(x, w, bias)
    assert routes == {"fp4": 1}
    assert_linear(y, x, true, bias)
    assert fp4_tiled.linear(x[:0], w, bias).shape == (0, n)


@pytest.mark.on("cutedsl")
@pytest.mark.parametrize(("n", "k"), [(64, 4672), (8704, 320)])
def test_every_plan_for_a_dense_layer_is_right_whatever_the_batch(n, k, tiling, device, assert_linear):
    (w, true), x = matrix(tiling, n, k, device), torch.randn(8, k, device=device).bfloat16()
    assert fp4_tiled.obstacle(x, w) == ""
    for plan in (Strips(splits, paired) for splits in (1, 3, 16) for paired in (False, True)):
        y = fp4_tiled.launch(x, w, None, plan)
        assert_linear(y, x, true)
        assert all(fp4_tiled.launch(x[:m], w, None, plan).equal(y[:m]) for m in (1, 3))


@pytest.mark.on("bfloat16")
def test_a_dense_layer_takes_every_code_times_every_scale(tiling, device):
    """Each token picks one weight of each row, which BF16 holds exactly."""
    is_mxfp4 = not tiling.kind.has_global_scale
    count, dtype = (253, torch.float8_e8m0fnu) if is_mxfp4 else (127, torch.float8_e4m3fn)
    scales = (torch.arange(256)[:, None] + 29 * torch.arange(128 // tiling.kind.group)) % count
    scales = torch.where(scales < (8 if tiling.scale_offset else 0), 0, scales).byte().view(dtype)
    codes = torch.randint(16, (256, 128), dtype=torch.uint8)
    true = VALUES[codes.long()] * scales.double().repeat_interleave(tiling.kind.group, -1)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    w = tiled(ops.prepare_fp4(packed[None], scales[None], None if is_mxfp4 else torch.ones(1)), tiling)
    eye, w = torch.eye(128, dtype=torch.bfloat16, device=device), w.to(device)
    assert torch.cat([fp4_tiled.linear(x, w, None) for x in eye.split(8)]).cpu().double().equal(true.T)


@pytest.mark.parametrize(("most_tokens", "copies"), [(0, 2), (3, 0)])
def test_tiles_that_the_single_launch_refuses_are_copied_at_most_once(
    most_tokens, copies, monkeypatch, device
):
    """The launches are stand-ins, which give each token back."""
    up, down = (stack(TILINGS["marlin-nvfp4"], *sizes, device)[0] for sizes in ((128, 64), (64, 64)))
    copied, select = [], FP4Tiles.select

    def launch(x, block, ids, weights, plan, y):
        if takes := len(x) <= most_tokens or not isinstance(block.up, FP4Tiles):
            y.copy_(x)
        return takes

    monkeypatch.setattr(cuda, "launch", launch)
    monkeypatch.setattr(cuda, "chip", lambda _: Chip((9, 0), 132, (9, 0), True))
    monkeypatch.setattr(FP4Tiles, "select", lambda w, ids: copied.append(w) or select(w, ids))
    x, ids, weights = inputs(21, 64, device)
    assert cuda.run(x, Block(up, down, None, None, "silu", None), ids, weights).equal(x)
    assert len(copied) == copies


@pytest.mark.on("bfloat16")
def test_a_compiled_block_gives_the_same(device):
    up, down = (stack(TILINGS["marlin-nvfp4"], *sizes, device)[0] for sizes in ((128, 64), (64, 64)))
    x, ids, weights = inputs(2, 64, device)
    compiled = torch.compile(ops.moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, up, down, ids, weights), ops.moe(x, up, down, ids, weights))


@pytest.mark.parametrize(
    ("change", "sizes", "reason"),
    [
        (lambda c, s, g: (c, s, g), (96, 64), "does not fill its tiles"),
        (lambda c, s, g: (c, s, g), (192, 64), "tiles of 192×64"),
        (lambda c, s, g: (c, s[:, ::2], g), (64, 64), "tiles of 64×64"),
        (lambda c, s, g: (c, s.bfloat16(), g), (64, 64), "bfloat16 scales"),
        (lambda c, s, g: (c, s, g[:, None].expand(-1, 128)), (64, 64), "one FP32 number"),
        (lambda c, s, g: (c, s, None), (64, 64), "one FP32 number"),
    ],
)
def test_other_tensors_are_refused(change, sizes, reason, device):
    tiling = TILINGS["humming-nvfp4"]
    with pytest.raises(ValueError, match=reason):
        borrowed(tiling, *change(*padded(tiling, 64, 64, device)[0]), sizes)
