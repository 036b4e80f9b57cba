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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a.weight": torch.zeros(256, 128, dtype=torch.int8), "a.scale": torch.ones(256, 8)}, "MXFP4"),
        ({"a.scale": torch.ones(256, 1)}, "per-channel"),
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
