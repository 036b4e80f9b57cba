import pytest
import torch
from safetensors.torch import save_file

from kernelgate import ops


def layer(n, k, name="attn.wq_a", scale_name="scale", scale_dtype=torch.float32):
    codes, scales = ops.quantize_fp8(
        torch.randn(n, k) * 2.0 ** torch.randint(-8, 0, (n, 1)) * torch.arange(k)
    )
    return {f"{name}.weight": codes, f"{name}.{scale_name}": scales.to(scale_dtype)}, codes, scales


@pytest.mark.parametrize(
    ("scale_name", "scale_dtype"),
    [
        ("scale", torch.float8_e8m0fnu),
        ("scale", torch.float32),
        ("weight_scale_inv", torch.float32),
        ("weight_scale_inv", torch.bfloat16),
        ("weight_scale", torch.bfloat16),
    ],
)
def test_each_scale_layout(scale_name, scale_dtype, tmp_path, device, dense, assert_linear):
    tensors, codes, scales = layer(200, 300, scale_name=scale_name, scale_dtype=scale_dtype)
    save_file(tensors, tmp_path / "model.safetensors")
    w = ops.load_fp8(tmp_path / "model.safetensors", "attn.wq_a", device=device)
    x = torch.randn(2, 300, dtype=torch.float16, device=device)
    assert ops.explain(x, w).route == "prescaled"
    assert_linear(ops.fp8_linear(x, w), x, dense(codes, scales))


def test_layers_fuse_across_shards(tmp_path, device, dense):
    first, *q = layer(256, 200, scale_dtype=torch.float8_e8m0fnu)
    second, *kv = layer(70, 200, "attn.wkv")
    save_file(first, tmp_path / "1.safetensors")
    save_file(second, tmp_path / "2.safetensors")
    w = ops.load_fp8(tmp_path, "attn.wq_a", "attn.wkv", device=device)
    assert torch.equal(w.dequantize(torch.float64), torch.cat([dense(*q), dense(*kv)]))
    with pytest.raises(ValueError, match="multiple of 128"):
        ops.load_fp8(tmp_path, "attn.wkv", "attn.wq_a")


def test_one_scale_covers_every_block(tmp_path):
    codes = torch.ones(130, 130).to(torch.float8_e4m3fn)
    save_file({"a.weight": codes, "a.weight_scale": torch.tensor(0.5)}, tmp_path / "m.safetensors")
    assert (ops.load_fp8(tmp_path, "a").dequantize() == 0.5).all()


@pytest.mark.parametrize("shape", [(200,), (200, 1)])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_per_channel_scales(shape, scale_dtype, tmp_path, device, assert_linear):
    codes, scales = layer(200, 300)[1], torch.rand(shape).to(scale_dtype) / 100
    save_file({"a.weight": codes, "a.weight_scale": scales}, tmp_path / "m.safetensors")
    x = torch.randn(2, 300, dtype=torch.float16, device=device)
    y = ops.fp8_linear(x, ops.load_fp8(tmp_path, "a", device=device))
    assert_linear(y, x, (codes.double() * scales.view(-1, 1)).to(device))


@pytest.mark.parametrize("shape", [(2, 1, 3, 1), (1, 2, 3), (2, 3, 1)])
def test_axes_of_size_one_make_no_difference(shape, tmp_path, dense):
    _, codes, scales = layer(256, 384)
    save_file({"a.weight": codes, "a.weight_scale": scales.view(shape)}, tmp_path / "m.safetensors")
    assert torch.equal(ops.load_fp8(tmp_path, "a").dequantize(torch.float64), dense(codes, scales).cpu())


def test_scales_for_rows_and_tensors_fuse_at_any_height(tmp_path):
    scales = {
        "q": torch.rand(70, 1),
        "k": torch.tensor(0.5),
        "v": torch.rand(130),
        "blocks": torch.rand(1, 2),
    }
    heights = {"q": 70, "k": 30, "v": 130, "blocks": 128}
    tensors = {f"{name}.weight": torch.ones(n, 200).to(torch.float8_e4m3fn) for name, n in heights.items()}
    save_file(tensors | {f"{name}.weight_scale": s for name, s in scales.items()}, tmp_path / "m.safetensors")
    expected = torch.cat([scales["q"][:, 0], scales["k"].expand(30), scales["v"]])
    assert torch.equal(ops.load_fp8(tmp_path, "q", "k", "v").dequantize(), expected[:, None].expand(-1, 200))
    with pytest.raises(ValueError, match="one kind of scale"):
        ops.load_fp8(tmp_path, "blocks", "q")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a.weight": torch.zeros(256, 128, dtype=torch.int8), "a.scale": torch.ones(256, 8)}, "MXFP4"),
        ({"a.scale": torch.ones(256, 8)}, "MXFP8"),
        ({"a.scale": torch.arange(1.0, 17).view(4, 4)}, "other groups"),
        ({"a.weight_scale": torch.ones(2, 2)}, "has 2 scale tensors"),
        ({"a.scale": torch.full((2, 2), 255, dtype=torch.uint8)}, r"a in .*is nan"),
    ],
)
def test_other_formats_are_named(change, message, tmp_path):
    save_file(layer(256, 256, "a")[0] | change, tmp_path / "m.safetensors")
    with pytest.raises(ValueError, match=message):
        ops.load_fp8(tmp_path, "a")


def test_missing_ambiguous_and_truncated_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="No safetensors checkpoint"):
        ops.load_fp8(tmp_path, "a")
    path = tmp_path / "m.safetensors"
    save_file(layer(8, 8, "a")[0], path)
    with pytest.raises(ValueError, match=r"has no b\.weight"):
        ops.load_fp8(path, "b")
    (tmp_path / "copy.safetensors").write_bytes(path.read_bytes())
    with pytest.raises(ValueError, match="More than one file"):
        ops.load_fp8(tmp_path, "a")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        ops.load_fp8(path, "a")
