"""`accelerate` on models that transformers has loaded, dispatched or compressed, and saving them afterwards."""

import copy
import io
import json

import accelerate
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from transformers import AutoModelForCausalLM
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear

from kernelgate import ops
from kernelgate.ops.routing import count_routes


def description(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize(
    ("kind", "sizes", "block"),
    [
        ("llama", {}, 128),
        ("llama", {"hidden_size": 192, "intermediate_size": 320, "tie_word_embeddings": True}, 64),
        ("llama", {"intermediate_size": 200}, 8),
        ("mixtral", {"num_local_experts": 4}, 128),
    ],
)
def test_a_quantised_model_is_saved_as_standard_fp8(kind, sizes, block, tiny, assert_same, tmp_path):
    model = tiny(kind, **sizes)
    ops.accelerate(model, fp8=True)
    model.save_pretrained(tmp_path)
    saved = description(tmp_path)
    assert (saved["quant_method"], saved["weight_block_size"]) == ("fp8", [block, block])
    assert "lm_head" in saved["modules_to_not_convert"]
    assert (kind == "mixtral") == (
        "model.layers.0.block_sparse_moe.experts.0.w1" in saved["modules_to_not_convert"]
    )
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path), model)
    assert_same(ops.from_pretrained(tmp_path), model, atol=0)


def test_saving_does_not_mark_a_dense_model_that_shares_the_config(tiny, tmp_path):
    model = tiny()
    dense = type(model)(model.config)
    ops.accelerate(model, fp8=True)
    model.save_pretrained(tmp_path / "fp8")
    dense.save_pretrained(tmp_path / "dense")
    assert description(tmp_path / "dense") is None
    assert model.config is model.model.config


def test_a_model_that_transformers_expanded_is_quantised_only_once(tiny, checkpoint, assert_same, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(checkpoint(tiny(), "deepseek-v3")[0])
    assert len(ops.accelerate(model, fp8=True).fp8) == 14
    model.save_pretrained(tmp_path / "again")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "again"), model)


def test_a_loaded_model_is_copied_and_pickled(tiny, checkpoint, assert_same):
    folder, twin = checkpoint(tiny("mixtral", num_local_experts=2), "dynamic")
    torch.save(copy.deepcopy(ops.from_pretrained(folder)), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False), twin)


@pytest.mark.parametrize("how", ["disk", "cpu_offload", "resident"])
def test_dispatched_layers_are_quantised(how, tiny, on_disk, assert_same, tmp_path):
    twin = tiny(tie_word_embeddings=True)
    twin.save_pretrained(tmp_path / "dense")
    ops.accelerate(twin, fp8=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", **on_disk if how == "disk" else {})
    if how == "cpu_offload":
        accelerate.cpu_offload(model, "cpu")
    for module in model.modules() if how == "resident" else ():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    assert ops.accelerate(model, fp8=True).skipped.keys() == {"lm_head"}
    with count_routes() as counts:
        assert_same(model, twin, atol=0)
    assert counts == {"prescaled": 28}
    assert model.model.layers[1].mlp.up_proj.weight.is_meta == (how != "resident")
    if how == "disk":
        with pytest.warns(UserWarning, match="offloaded"):
            model.save_pretrained(tmp_path / "fp8")
        assert_same(ops.from_pretrained(tmp_path / "fp8"), twin, atol=0)
    else:
        assert_same(remove_hook_from_module(model, recurse=True), twin, atol=0)


def test_dispatched_bf16_layers_are_routed(tiny, on_disk, logits, tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path / "dense")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", **on_disk)
    expected = logits(model)
    assert len(ops.accelerate(model).bf16) == 15
    with count_routes() as counts:
        assert torch.equal(logits(model), expected)
    assert counts.total() == 15


def test_a_replaced_forward_under_a_hook_is_left():
    layer = torch.nn.Linear(8, 8)
    layer.forward = torch.neg
    add_hook_to_module(layer, AlignDevicesHook("cpu"))
    assert ops.accelerate(layer, fp8=True).skipped == {"": "its forward has been replaced"}


def test_a_quantised_model_can_be_offloaded(tiny, logits, tmp_path):
    model = tiny()
    ops.accelerate(model, fp8=True)
    expected = logits(model)
    accelerate.disk_offload(model, tmp_path, "cpu")
    assert torch.equal(logits(model), expected)
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("state", ["compressed", "called", "offloaded"])
@pytest.mark.parametrize("layout", ["dynamic", "compressed-blocks"])
def test_compressed_tensors_models_are_served(
    layout, state, tiny, checkpoint, on_disk, logits, assert_same, tmp_path
):
    folder, twin = checkpoint(tiny(), layout)
    model = AutoModelForCausalLM.from_pretrained(folder, **on_disk if state == "offloaded" else {})
    if state == "called":
        logits(model)
    assert len(ops.accelerate(model).fp8) == 14
    with count_routes() as counts:
        assert_same(model, twin)
    assert counts["plain"] == 14
    model.save_pretrained(tmp_path / "again")
    assert_same(ops.from_pretrained(tmp_path / "again"), twin)
    # compressed-tensors also rounds the activations to FP8.
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "again"), twin, atol=0.25)


def test_another_scheme_is_left_to_compressed_tensors(tiny, checkpoint, edit_config, logits):
    folder, _ = checkpoint(tiny(), "dynamic")
    changed = description(folder)
    changed["config_groups"]["group_0"]["weights"]["type"] = "int"
    edit_config(folder, quantization_config=changed | {"format": "int-quantized"})
    model = ops.from_pretrained(folder, fp8=True)
    assert torch.equal(logits(model), logits(AutoModelForCausalLM.from_pretrained(folder)))
    assert "14 × left unchanged: its compressed-tensors scheme is not FP8" in str(ops.accelerate(model))


def test_transformers_own_per_channel_layer_is_converted():
    codes, scales, x = torch.randn(24, 32).to(torch.float8_e4m3fn), torch.rand(1, 24), torch.randn(2, 32)
    layer = CompressedTensorsFP8Linear(32, 24)
    layer.load_state_dict({"weight": codes, "weight_scale": scales})
    assert ops.accelerate(layer).fp8
    torch.testing.assert_close(layer(x), x @ codes.float().T * scales)


def test_the_report_names_experts(tiny):
    model = tiny("mixtral", num_local_experts=8)
    report = ops.accelerate(model, fp8=True)
    assert report.served_bytes == 2 * 4 * 128 * 128
    assert report.unserved_bytes["MoE experts (MixtralExperts)"] == 2 * 8 * 3 * 128 * 256 * 4
    assert report.share == report.served_bytes / sum(parameter.nbytes for parameter in model.parameters())
    assert "2.0% of the weight bytes are served" in str(report)
    assert "96.3% not served: MoE experts" in str(report)


def test_the_report_names_conv1d():
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=50, n_positions=8)
    report = ops.accelerate(transformers.GPT2LMHeadModel(config), fp8=True)
    assert report.share == 0
    assert next(iter(report.unserved_bytes)) == "Conv1D"


def test_a_layer_that_goes_through_torch_is_not_served(tiny):
    assert ops.accelerate(tiny(), fp8=True, backend="torch").share == 0
