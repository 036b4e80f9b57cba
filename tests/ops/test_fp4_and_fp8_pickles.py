"""`torch.load` opens a prepared weight of any format with its default settings, and trusts none of its fields."""

import io
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kernelgate import ops

E4M3 = torch.float8_e4m3fn


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def fp8(shape, scales, device="cpu", copy=True):
    codes = torch.randn(shape, device=device).to(E4M3)
    return ops.prepare_fp8(codes, 2.0 ** torch.randint(-3, 3, scales, device=device), copy=copy)


@pytest.mark.parametrize(
    ("shape", "scales", "copy"),
    [
        ((130, 200), (2, 2), True),
        ((130, 200), (130,), True),
        ((1, 144), (), True),
        ((130, 144), (2, 2), False),
        ((1, 144), (1,), False),
    ],
)
def test_an_fp8_matrix_comes_back_as_it_was(shape, scales, copy, device):
    w, x = fp8(shape, scales, device, copy), torch.randn(2, shape[1], device=device).half()
    first, second = reloaded([w, w])
    assert first is second
    assert (type(first), first.layout, first.device) == (ops.FP8Weight, w.layout, w.device)
    assert ops.explain(x, first) == ops.explain(x, w)
    assert ops.linear(x, first).equal(ops.linear(x, w))
    assert reloaded(first).dequantize().equal(w.dequantize())


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("scales", [(3, 2, 1), (3, 130), (3,)])
def test_fp8_experts_come_back_as_they_were(scales, copy, device):
    stack = fp8((3, 130, 48), scales, device, copy)[1:]
    assert type(again := reloaded(stack)) is type(stack)
    assert again.dequantize().equal(stack.dequantize())


def test_the_first_releases_weight_opens_too():
    saved = torch.load(Path(__file__).parents[1] / "released/0.1.0/weight.pt")
    assert saved["weight"].dequantize(torch.bfloat16).equal(saved["dense"])


def test_fields_that_do_not_belong_together_never_reach_a_kernel():
    w, stack = fp8((130, 200), (2, 2)), fp8((3, 130, 48), (3, 130))
    fp4 = ops.prepare_fp4(torch.zeros(4, 16, dtype=torch.uint8), torch.ones(4, 1))
    for damaged, message in [
        (replace(w, shape=(1300, 200)), "but its codes are"),
        (replace(w, scales=w.scales[:1]), "The scales have shape"),
        (replace(w, scales=w.scales * torch.nan), "is nan"),
        (replace(w, scales=None), "no codes or scales"),
        (replace(stack, scales=stack.scales[:2]), "there are 3 experts"),
        (replace(fp4, scales=fp4.scales[:2]), "for each 32 codes"),
    ]:
        with pytest.raises(ValueError, match=message):
            reloaded(damaged)
    assert reloaded(replace(w, prescaled=torch.ones(1))).prescaled.equal(w.prescaled)
