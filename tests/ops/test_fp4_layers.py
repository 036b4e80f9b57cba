"""How MXFP4 and NVFP4 weights are held, copied, saved and written."""

import copy
import io

import pytest
import torch
from torch import nn

from kernelgate import ops
from kernelgate.ops.formats import fp4
from kernelgate.ops.nn.quantized_tensor import QuantizedTensor
from kernelgate.ops.routing import count_routes


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def test_a_prepared_weight_is_pickled_with_a_version(fp4_case, monkeypatch):
    w, true = fp4_case(2, 6, 64, shares=2)
    assert reloaded(w, weights_only=True).dequantize(torch.float64).equal(true)
    state = w.pickled() | {"version": fp4.PICKLE_VERSION + 1}
    with pytest.raises(ValueError, match="Upgrade kernelgate"):
        fp4.unpickled(state)


@pytest.mark.parametrize("spelled", [torch.tensor, list])
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, reloaded])
def test_a_copy_still_knows_that_its_global_scales_are_for_halves(spelled, copied, fp4_parts):
    up = copied(ops.prepare_fp4(*fp4_parts("nvfp4", 1, 64, 32)[:2], spelled([[1.0, 2.0]])))
    down, choice = ops.prepare_fp4(*fp4_parts("nvfp4", 1, 32, 32)), torch.zeros(1, 1)
    with pytest.raises(ValueError, match="its gate is interleaved"):
        ops.moe(torch.ones(1, 32), up, down, choice.long(), choice, interleaved=True)


@pytest.fixture
def layer(kind, device, fp4_parts, fp4_values):
    """A layer that has loaded a checkpoint's tensors, and their values."""

    def make(dtype=torch.float32):
        made, parts = nn.Linear(64, 24, device=device).requires_grad_(False), fp4_parts(kind, 24, 64)
        ops.accelerate(made.to(dtype), fp8=True)
        made.load_state_dict(
            dict(zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=False)), strict=False
        )
        return made, fp4_values(*parts).float().to(device, dtype)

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
