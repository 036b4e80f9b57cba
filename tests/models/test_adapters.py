"""PEFT's adapters, put on a model that is already FP8."""

import copy

import peft
import pytest
import torch

from kernelgate import ops
from kernelgate.ops.routing import count_routes


@pytest.fixture
def adapted(tiny, checkpoint, tmp_path):
    """Returns an FP8 checkpoint, a saved adapter for it, and the dense twin with that adapter."""

    def make(kind="Lora", **settings):
        folder, twin = checkpoint(tiny(), "deepseek-v3")
        twin.name_or_path = str(folder)
        config = getattr(peft, f"{kind}Config")(target_modules=["v_proj"], **settings)
        twin = peft.get_peft_model(twin, config).eval()
        for parameter in twin.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
        twin.save_pretrained(tmp_path / "adapter")
        return folder, tmp_path / "adapter", twin

    return make


@pytest.mark.parametrize("how", ["load_adapter", "by its folder"])
def test_transformers_loads_an_adapter(how, adapted, assert_same):
    folder, adapter, twin = adapted()
    model = ops.from_pretrained(folder if how == "load_adapter" else adapter)
    if how == "load_adapter":
        model.load_adapter(adapter)
    with count_routes() as counts:
        assert_same(model, twin)
    assert counts == {"plain": 14}


@pytest.mark.filterwarnings("ignore:.*(CUDA extension|butterfly)")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ("Lora", "BOFT", "FourierFT", "LoHa", "LoKr", "OFT", "Vera")),
        ("AdaLora", {"total_step": 5}),
        ("IA3", {"feedforward_modules": []}),
        ("VBLoRA", {"vector_length": 32}),
    ],
)
def test_an_adapter_that_calls_its_base_leaves_it_fp8(kind, settings, adapted, assert_same):
    folder, adapter, twin = adapted(kind, **settings)
    with count_routes() as counts:
        assert_same(peft.PeftModel.from_pretrained(ops.from_pretrained(folder), adapter), twin)
    assert counts == {"plain": 14}


@pytest.mark.parametrize(("kind", "settings"), [("Lora", {"use_dora": True}), ("HRA", {})])
def test_an_adapter_that_reads_the_weight_gets_its_values(kind, settings, adapted, assert_same):
    folder, adapter, twin = adapted(kind, **settings)
    model = peft.PeftModel.from_pretrained(ops.from_pretrained(folder), adapter, low_cpu_mem_usage=True)
    with pytest.warns(UserWarning, match="FP8 layers are expanded"):
        assert_same(model, twin)
    assert list(ops.accelerate(twin, fp8=True).skipped.values()).count("its adapter reads its weight") == 2


def test_an_adapter_is_merged_after_dequantize(adapted, assert_same):
    folder, adapter, twin = adapted()
    model = peft.PeftModel.from_pretrained(ops.from_pretrained(folder), adapter)
    model.dequantize()
    assert_same(model.merge_and_unload(), twin)


def test_an_adapted_layer_compiles_whole(adapted):
    folder, adapter, _ = adapted()
    model = peft.PeftModel.from_pretrained(ops.from_pretrained(folder), adapter)
    layer, x = model.get_base_model().model.layers[0].self_attn.v_proj, torch.randn(2, 128)
    assert torch.equal(torch.compile(copy.deepcopy(layer), fullgraph=True, backend="eager")(x), layer(x))


def test_training_keeps_no_dense_weights(adapted):
    folder, adapter, twin = adapted()
    model = peft.PeftModel.from_pretrained(ops.from_pretrained(folder), adapter, is_trainable=True)
    tokens, kept = torch.arange(9)[None], []
    with torch.enable_grad():
        twin(tokens, labels=tokens).loss.backward()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
    assert max(kept) < 128 * 128
    gradients = [{name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (model, twin)]
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_training_the_codes_themselves_is_warned_of(tiny, logits):
    model = tiny().train()
    ops.accelerate(model, fp8=True)
    logits(model)
    with pytest.warns(UserWarning, match="FP8 weights get no gradients"):
        logits(model.requires_grad_(True))
