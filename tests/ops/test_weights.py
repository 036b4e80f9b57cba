import pytest
import torch

from kernelgate import ops

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_codes_are_refused(code, device):
    codes = torch.zeros(130, 70, dtype=torch.uint8, device=device)
    codes[129, 69] = code
    with pytest.raises(ValueError, match=r"NaN codes: 1, the first at \[129, 69\]"):
        ops.prepare_fp8(codes.view(E4M3), torch.ones(2, 1))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -1.0, 1e300, 1e-300])
def test_bad_scales_are_refused(value):
    with pytest.raises(ValueError, match=r"scale at \[1, 0\]"):
        ops.prepare_fp8(torch.zeros(130, 70).to(E4M3), torch.tensor([[1.0], [value]], dtype=torch.float64))


@pytest.mark.parametrize(
    ("weight", "scale", "message"),
    [
        (torch.zeros(4, 4), torch.ones(1, 1), "quantize_fp8"),
        (torch.zeros(4).to(E4M3), torch.ones(1, 1), r"Pass \[N, K\]"),
        (torch.zeros(0, 4).to(E4M3), torch.ones(0, 1), "at least 1"),
        (torch.zeros(129, 4).to(E4M3), torch.ones(1, 2), r"needs \(2, 1\)"),
        (torch.zeros(4, 4).to(E4M3), torch.ones(1, 1, dtype=torch.uint8), "float8_e8m0fnu"),
    ],
)
def test_other_formats_are_refused(weight, scale, message):
    with pytest.raises(ValueError, match=message):
        ops.prepare_fp8(weight, scale)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (32, 64), (130, 333)])
def test_packing_loses_nothing_and_shares_nothing(n, k, device, dense):
    codes, scales = ops.quantize_fp8(torch.randn(k, n, device=device).T)
    w, true = ops.prepare_fp8(codes, scales), dense(codes, scales)
    assert torch.equal(w.codes().view(torch.uint8), codes.view(torch.uint8))
    codes.view(torch.uint8).zero_()
    scales.zero_()
    assert torch.equal(w.dequantize(torch.float64), true)
    assert torch.equal(w.to("cpu").clone().dequantize(), true.float().cpu())


def test_weights_stay_at_one_byte_each(fp8_case):
    w, _ = fp8_case(1536, 576)
    assert w.nbytes < 1.001 * 1536 * 576


def test_quantising_picks_the_least_power_of_two_that_fits(device, dense):
    weight = torch.randn(640, 100, device=device).clamp(-1, 1)
    weight[0, 0], weight[128, 0], weight[256:384], weight[384:512] = 448, -448.001, 0, 1e-44
    codes, scales = ops.quantize_fp8(weight)
    assert scales.flatten().tolist() == [1, 2, 1, 2.0**-126, 2.0**-8]
    assert ((dense(codes, scales) - weight).abs() <= weight.abs() / 16 + 2.0**-9).all()


def test_quantising_refuses_infinity():
    with pytest.raises(ValueError, match="NaN or infinite"):
        ops.quantize_fp8(torch.tensor([[1.0, torch.inf]]))


@pytest.mark.parametrize(
    ("shape", "per_row"),
    [
        ((2, 3), False),
        ((2, 1, 3, 1), False),
        ((1, 2, 3), False),
        ((), False),
        ((1, 1), False),
        ((130,), True),
        ((130, 1), True),
    ],
)
def test_scales_may_be_for_blocks_rows_or_the_tensor_with_any_axes_of_size_1(shape, per_row, dense):
    codes, scales = torch.randn(130, 300).to(E4M3), torch.rand(shape) + 0.5
    w = ops.prepare_fp8(codes, scales)
    flat = scales.flatten()
    assert w.per_row == per_row
    true = dense(codes, flat if per_row else flat.expand(6).view(2, 3))
    assert torch.equal(w.dequantize(torch.float64), true.cpu())


@pytest.mark.parametrize("shape", [(3, 2), (6,), (300,), (1, 300), (130, 3)])
def test_scales_along_the_wrong_axis_are_refused(shape):
    with pytest.raises(ValueError, match=r"needs \(2, 3\).*or \(130, 1\)"):
        ops.prepare_fp8(torch.zeros(130, 300).to(E4M3), torch.ones(shape))


@pytest.mark.parametrize(
    ("weight", "scale", "message"),
    [
        (torch.zeros(4, 24).to(E4M3), torch.ones(1, 1), "multiple of 16"),
        (torch.zeros(32, 32).to(E4M3).T, torch.ones(1, 1), "must be contiguous"),
        (torch.zeros(4, 48).to(E4M3)[:, 8:40], torch.ones(1, 1), "aligned"),
        (torch.zeros(4, 32).to(E4M3), torch.ones(1, 1).bfloat16(), "contiguous FP32"),
        (torch.zeros(4, 256).to(E4M3), torch.ones(()), "one for each block or row"),
    ],
)
def test_what_cannot_be_shared_is_not_copied_in_silence(weight, scale, message):
    with pytest.raises(ValueError, match=f"{message}.*copy=True"):
        ops.prepare_fp8(weight, scale, copy=False)
