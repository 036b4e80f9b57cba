"""4-bit checkpoints and stacked experts in each maker's layout, against dense models of the same values."""

import copy
import io
import json
import pickle
import re

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file

from kernelgate import ops
from kernelgate.ops.nn.quantized_tensor import QuantizedTensor
from kernelgate.ops.routing import count_routes
from tests.models.makers import (
    CHECKPOINTS,
    E4M3,
    EXPERTS,
    MAKERS,
    STACKED,
    modelopt,
)


@pytest.fixture
def published(tiny, tmp_path, edit_config):
    """Returns a maker's checkpoint, and a dense model with the same values."""

    def publish(maker, **changes):
        kind, sizes, encode, description = CHECKPOINTS[maker]
        model, folder, twin = tiny(kind, **sizes | changes), tmp_path / maker, tmp_path / "twin"
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_(std=0.3)
        for place in (folder, twin):
            model.save_pretrained(place)
        stored, dense = {}, load_file(twin / "model.safetensors")
        for key, tensor in dense.items():
            parts, dense[key] = encode(key, tensor) or ({key: tensor}, tensor)
            stored |= parts
        for place, tensors in ((folder, stored), (twin, dense)):
            save_file(
                {key: t.contiguous().clone() for key, t in tensors.items()}, place / "model.safetensors"
            )
        edit_config(folder, quantization_config=description)
        return folder, type(model).from_pretrained(twin)

    return publish


def contents(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        key: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for key, t in tensors.items()
    }


def description_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def quantised(model):
    return [p for p in model.parameters() if isinstance(p, QuantizedTensor)]


@pytest.mark.parametrize("maker", MAKERS)
def test_a_checkpoint_keeps_its_size_runs_on_the_kernels_and_saves_unchanged(
    maker, published, assert_same, tmp_path, monkeypatch
):
    folder, twin = published(maker)
    model, info = ops.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    narrow = sum(len(data) for dtype, _, data in contents(folder).values() if dtype.itemsize == 1)
    assert narrow <= sum(p.nbytes for p in quantised(model)) <= 1.07 * narrow
    report = ops.accelerate(model)
    assert report.fp4["model.layers.0.mlp.experts"].route == "experts"
    assert report.served_bytes >= 0.99 * narrow
    with monkeypatch.context() as patch, count_routes() as taken:
        for storage in {type(p.stored) for p in quantised(model)}:
            patch.setattr(storage, "values", None)  # so that nothing is expanded unseen
        assert_same(model, twin)
    assert taken["experts"] == 1
    assert "torch" not in taken

    torch.save(model, file := io.BytesIO())
    file.seek(0)
    torch.load(file, weights_only=False).save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    assert description_in(tmp_path / "again") == description_in(folder)
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours + 0, theirs, rtol=3e-7, atol=0, msg=name)


@pytest.fixture
def assert_reloads_and_saves_unchanged(assert_same, tmp_path):
    def check(model, folder, twin):
        for entries in (load_file(folder / "model.safetensors"), copy.deepcopy(model.state_dict())):
            for weight in quantised(model):
                weight.zero_()
            model.load_state_dict(entries)
            assert_same(model, twin)
        model.save_pretrained(tmp_path / "again")
        assert contents(tmp_path / "again") == contents(folder)

    return check


@pytest.mark.parametrize("maker", ["deepseek-v4", "gpt-oss", "compressed-nvfp4", "llama4-nvfp4"])
def test_codes_may_be_stored_in_torchs_own_4_bit_dtype(maker, published, assert_same, tmp_path):
    folder, twin = published(maker)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    for key, tensor in tensors.items():
        if tensor.dtype in (torch.uint8, torch.int8) and "scale" not in key:
            tensors[key] = tensor.view(torch.float4_e2m1fn_x2)
    save_file(tensors, folder / "model.safetensors")
    assert_same(model := ops.from_pretrained(folder), twin)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


@pytest.mark.parametrize("maker", ["modelopt-32", "llama4-nvfp4-32"])
def test_nvfp4_may_have_a_scale_for_each_32_codes(
    maker, published, assert_same, assert_reloads_and_saves_unchanged, tmp_path
):
    folder, twin = published(maker)
    model = ops.from_pretrained(folder)
    with count_routes() as taken:
        assert_same(model, twin)
    assert "fp4" in taken
    assert "torch" not in taken
    assert_reloads_and_saves_unchanged(model, folder, twin)

    model.model.layers[0].self_attn.v_proj.weight_scale[:, 0].mul_(0.5)
    twin.model.layers[0].self_attn.v_proj.weight[:, :16].mul_(0.5)
    with pytest.warns(UserWarning, match="saved as dense values"):
        model.save_pretrained(tmp_path / "changed")
    assert_same(ops.from_pretrained(tmp_path / "changed"), twin)


def mixture(model):
    return next((name, module) for name, module in model.named_modules() if name.endswith(".experts"))


@pytest.mark.parametrize("maker", [name for name in STACKED if "mxfp4" not in name])
def test_transposed_stacks_run_on_the_kernels_and_save_unchanged(
    maker, published, assert_same, assert_reloads_and_saves_unchanged, monkeypatch
):
    folder, twin = published(maker)
    model, info = ops.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    name, experts = mixture(model)
    assert len(quantised(experts)) == 2
    with monkeypatch.context() as patch, count_routes() as taken:
        patch.setattr(type(experts.down_proj.stored), "values", None)
        assert_same(model, twin)
    assert ops.accelerate(model).quantized[name].route in taken
    assert "torch" not in taken

    model = pickle.loads(pickle.dumps(model))
    assert_reloads_and_saves_unchanged(model, folder, twin)
    for changed in (mixture(model)[1], mixture(twin)[1]):
        changed.gate_up_proj[1, :32].neg_()
    assert_same(model, twin)
    assert not quantised(model.dequantize())
    assert_same(model, twin)


def test_stacks_that_are_grouped_along_their_outputs_are_right_but_slow(published, assert_same, tmp_path):
    folder, twin = published("gpt-oss-mxfp4")
    with pytest.warns(UserWarning, match=r"groups of outputs.*dequantize"):
        model = ops.from_pretrained(folder)
    assert len(quantised(model)) == 2
    assert_same(model, twin)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


@pytest.mark.parametrize("maker", ["llama4-fp8", "gpt-oss"])
def test_a_stack_that_stayed_dense_expands_the_codes_of_a_state_dict(maker, published, assert_same):
    folder, twin = published(maker)
    model = copy.deepcopy(twin)
    ops.accelerate(model, fp8=True)
    ops.accelerate(twin, fp8=True)
    mixture(model)[1].down_proj.zero_()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert not quantised(mixture(model)[1])
    assert_same(model, twin)


def test_scales_that_fit_either_axis_of_a_stack_are_refused(published, assert_same):
    folder, twin = published("llama4-fbgemm", intermediate_size=128)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    with pytest.raises(ValueError, match=r"down_proj_scale may be .* store it as \[E, 1, N\]"):
        ops.from_pretrained(folder)
    key = f"{mixture(twin)[0]}.down_proj_scale"
    save_file(tensors | {key: tensors[key].mT.contiguous()}, folder / "model.safetensors")
    assert_same(model := ops.from_pretrained(folder), twin)
    with pytest.raises(RuntimeError, match="down_proj_scale may be"):
        model.load_state_dict(tensors)


@pytest.mark.parametrize("maker", ["gpt-oss", "compressed-nvfp4"])
def test_state_dicts_gradients_and_dequantize(
    maker, published, assert_same, tmp_path, assert_reloads_and_saves_unchanged
):
    folder, twin = published(maker)
    model = ops.from_pretrained(folder)
    assert_reloads_and_saves_unchanged(model, folder, twin)

    with torch.enable_grad():
        x = torch.randn(1, 5, 128, requires_grad=True)
        gradients = [
            torch.autograd.grad(m(inputs_embeds=x).logits.square().sum(), x)[0] for m in (model, twin)
        ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)

    stack = model.model.layers[0].mlp.experts.down_proj
    with pytest.raises(ValueError, match=r"dequantize\(\) first"):
        stack[1].add_(1e-3)
    for changed in (stack, twin.model.layers[0].mlp.experts.down_proj):
        changed[1].neg_()
    model.save_pretrained(tmp_path / "changed")
    assert_same(ops.from_pretrained(tmp_path / "changed"), twin)
    assert not quantised(model.dequantize())
    model.save_pretrained(tmp_path / "dense")
    assert description_in(tmp_path / "dense") is None
    assert_same(type(twin).from_pretrained(tmp_path / "dense"), twin)


def test_gpt_oss_compiles_goes_to_disk_and_expands_when_asked(published, on_disk, assert_same):
    folder, twin = published("gpt-oss", num_hidden_layers=2)
    model = ops.from_pretrained(folder, **on_disk)
    assert model.model.layers[1].mlp.experts.down_proj.is_meta
    with count_routes() as taken:
        assert_same(model, twin)
    assert taken == {"experts": 2}

    block, x = ops.from_pretrained(folder).model.layers[0].mlp, torch.randn(1, 5, 128)
    with count_routes() as taken:
        y = torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0]
    assert taken == {"experts": 1}
    torch.testing.assert_close(y, twin.model.layers[0].mlp(x)[0], rtol=0, atol=1e-4)

    dense = ops.from_pretrained(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert not quantised(dense)
    assert_same(dense, twin)


def test_modelopts_separate_description_is_read_and_saved(published, edit_config, assert_same, tmp_path):
    folder, twin = published("modelopt")
    edit_config(folder, quantization_config=None)
    separate = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(separate), encoding="utf-8-sig")
    ops.from_pretrained(folder).save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    assert description_in(tmp_path / "again") == {"quant_method": "modelopt", **separate}
    assert_same(ops.from_pretrained(tmp_path / "again"), twin)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_SVD"}}))
    with pytest.raises(ValueError, match="no kernel here reads"):
        ops.from_pretrained(folder)


def test_weights_that_no_longer_fit_their_checkpoint_are_saved_as_values(published, assert_same, tmp_path):
    folder, twin = published("modelopt")
    model = ops.from_pretrained(folder)
    for changed in (model, twin):
        changed.model.layers[0].self_attn.v_proj.weight[0].mul_(16)  # which takes a global scale of its own
    with pytest.warns(UserWarning, match="saved as dense values"):
        model.save_pretrained(tmp_path / "again")
    assert description_in(tmp_path / "again") is None
    assert_same(type(twin).from_pretrained(tmp_path / "again"), twin)


def test_a_weight_that_was_expanded_is_saved_as_it_came_until_it_changes(published, assert_same, tmp_path):
    folder, twin = published("modelopt")
    parts, values = modelopt("_proj.weight", twin.model.embed_tokens.weight)
    twin.model.embed_tokens.weight.copy_(values)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {key.replace("_proj", "model.embed_tokens"): part for key, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    model = ops.from_pretrained(folder)
    assert_same(model, twin)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)

    for changed in (model, twin):
        changed.model.embed_tokens.weight[7].add_(0.1)
    with pytest.warns(UserWarning, match="saved as dense values"):
        model.save_pretrained(tmp_path / "changed")
    assert_same(ops.from_pretrained(tmp_path / "changed"), twin)


def test_projections_that_the_file_fuses_are_saved_unchanged(published, assert_same, tmp_path):
    folder, twin = published("fused")
    assert any(key.endswith("gqkv_proj.weight_scale") for key in contents(folder))
    model = ops.from_pretrained(folder)
    assert_same(model, twin)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


def test_weights_stay_in_4_bits_when_a_head_is_dropped_or_added(published, assert_same, tmp_path):
    folder, twin = published("modelopt")
    ops.from_pretrained(folder, architectures=["Qwen3MoeModel"]).save_pretrained(base := tmp_path / "base")
    assert contents(base) == {key: data for key, data in contents(folder).items() if key != "lm_head.weight"}
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(ops.from_pretrained(base)(tokens)[0], twin.model(tokens)[0], rtol=0, atol=1e-4)

    tensors = load_file(base / "model.safetensors")
    save_file(
        {key.removeprefix("model."): t.clone() for key, t in tensors.items()}, base / "model.safetensors"
    )
    model = ops.from_pretrained(base, architectures=["Qwen3MoeForCausalLM"])
    model.lm_head.weight.copy_(twin.lm_head.weight)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again").keys() == {*contents(base), "lm_head.weight"}
    assert_same(ops.from_pretrained(tmp_path / "again"), twin)


def test_a_group_for_activations_alone_changes_nothing(published, edit_config, assert_same, tmp_path):
    folder, twin = published("compressed-nvfp4")
    description = description_in(folder)
    attention = QuantizationScheme(targets=["Qwen3MoeAttention"], input_activations={"type": "float"})
    description["config_groups"]["attention"] = attention.model_dump(mode="json")
    edit_config(folder, quantization_config=description)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    for side in "qkv":
        tensors[f"model.layers.0.self_attn.{side}_scale"] = torch.ones(1)
        tensors[f"model.layers.0.self_attn.{side}_zero_point"] = torch.zeros(1).to(E4M3)
    save_file(tensors, folder / "model.safetensors")
    model = ops.from_pretrained(folder)
    assert len(quantised(model)) == 6
    assert_same(model, twin)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


def test_an_earlier_pickles_record_of_an_fp8_checkpoint_still_saves_it(tiny, checkpoint, tmp_path):
    folder, _ = checkpoint(tiny(num_hidden_layers=1), "deepseek-v4")
    model = ops.from_pretrained(folder)
    forms = model.hf_quantizer.loaded_as.forms
    for name, form in forms.items():
        key, scales = list(form.tensors.items())[1]
        forms[name] = key, scales.shape, scales.dtype
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


def test_separate_experts_load_where_the_dense_checkpoint_stacks_them(
    tiny, tmp_path, edit_config, assert_same
):
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32}
    twin = tiny("mistral4", transformers.AutoModelForPreTraining, **EXPERTS | sizes)
    folder, stored = tmp_path / "separate", {}
    twin.save_pretrained(folder)
    dense = load_file(folder / "model.safetensors")
    assert "model.layers.0.mlp.experts.down_proj" in dense
    for key, tensor in twin.state_dict().items():
        stem, _, stack = key.rpartition(".")
        layers = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(stack)
        weights = {key: tensor}
        if layers:
            names = [f"{stem}.{expert}.{layer}.weight" for expert in range(4) for layer in layers]
            weights = dict(zip(names, tensor.flatten(0, 1).chunk(len(names)), strict=True))
        for name, weight in weights.items():
            parts, values = modelopt(name, weight) or ({name: weight}, weight)
            stored |= parts
            weight.copy_(values)
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config=MAKERS["modelopt"][3])

    model = ops.from_pretrained(folder)
    with count_routes() as taken:
        assert_same(model, twin)
    assert taken["experts"] == 1
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    # transformers alone must find the experts in any other file.
    model.model.layers[0].self_attn.o_proj.weight = twin.model.layers[0].self_attn.o_proj.weight
    with pytest.warns(UserWarning, match="saved as dense values"):
        model.save_pretrained(tmp_path / "changed")
    model.dequantize().save_pretrained(tmp_path / "dense")
    assert contents(tmp_path / "changed").keys() == contents(tmp_path / "dense").keys() == dense.keys()


def test_modelopt_is_known_under_each_of_its_names(published, edit_config, assert_same, tmp_path):
    folder, twin = published("modelopt")
    scales = {f"model.layers.0.self_attn.{name}_scale": torch.ones(1) for name in "qkv"}
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | scales, folder / "model.safetensors")
    for description in ({"quant_algo": "NVFP4"}, {"quant_method": "modelopt_fp4", "quant_algo": "nvfp4"}):
        edit_config(folder, quantization_config=description)
        model = ops.from_pretrained(folder)
        assert_same(model, twin)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"})
    with pytest.raises(Exception, match="no kernel for its modelopt quantization_config"):
        ops.from_pretrained(folder)


def test_a_dtype_that_transformers_cannot_infer_is_asked_for(published, edit_config, assert_same):
    folder, twin = published("deepseek-v4")
    edit_config(folder, dtype=None)
    with pytest.raises(ValueError, match=r"names no dtype.*F8_E8M0.*Pass dtype="):
        ops.from_pretrained(folder)
    assert_same(ops.from_pretrained(folder, dtype=torch.float32), twin)


def test_deepseeks_config_says_which_experts_were_saved(published, tmp_path):
    model = ops.from_pretrained(published("deepseek-v4", expert_dtype="fp4")[0])
    model.save_pretrained(tmp_path / "fp4")
    ops.accelerate(model.dequantize(), fp8=True)
    model.save_pretrained(tmp_path / "fp8")
    for name in ("fp4", "fp8"):
        assert json.loads((tmp_path / name / "config.json").read_text())["expert_dtype"] == name


def test_mxfp4_values_that_transformers_expanded_are_not_taken_for_codes(published):
    folder, twin = published("compressed-mxfp4")
    twin.config.quantization_config = description_in(folder)
    weight = twin.model.layers[0].mlp.experts.down_proj
    assert weight.to(E4M3).float().equal(weight)
    assert ops.accelerate(twin).skipped


@pytest.mark.parametrize(
    ("maker", "lost", "message"),
    [
        (
            "gpt-oss-fp8",
            r"experts.down_proj(?!_bias)",
            "nothing for .*experts.down_proj, which would be random",
        ),
        ("modelopt", "o_proj", "nothing for .*o_proj.weight, which would be random"),
        ("modelopt", "experts.1.up_proj", "lacks some experts' layers of .*gate_up_proj"),
    ],
)
def test_a_checkpoint_that_lacks_a_weight_is_refused(maker, lost, message, published):
    path = published(maker)[0] / "model.safetensors"
    save_file({key: t.clone() for key, t in load_file(path).items() if not re.search(lost, key)}, path)
    with pytest.raises(ValueError, match=message):
        ops.from_pretrained(path.parent)


def test_a_damaged_checkpoint_is_refused_by_name(published):
    folder, _ = published("modelopt")
    whole = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    up = "model.layers.0.mlp.experts.2.up_proj"
    for change, message in [
        ({"weight_scale_2": None}, "0 global scales"),
        ({"weight_global_scale": torch.ones(1)}, "2 global scales"),
        ({"weight_scale_2": None, "weight_global_scale": torch.ones(1)}, "may multiply or divide"),
        ({"weight_scale": None}, "0 scale tensors"),
        ({"weight_scale_2": torch.tensor(torch.nan)}, "is nan"),
        ({"weight_scale": torch.ones(128, 8).to(E4M3)}, "unpadded"),
        ({"pre_quant_scale": torch.ones(128)}, "rescales the layer's input"),
    ]:
        tensors = whole | {f"{up}.{name}": tensor for name, tensor in change.items()}
        save_file({key: t for key, t in tensors.items() if t is not None}, folder / "model.safetensors")
        with pytest.raises(ValueError, match=f"{up}.*{message}"):
            ops.from_pretrained(folder)
