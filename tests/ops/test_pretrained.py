"""Loading, offloading and saving on the device under test. tests/models has the layouts and the refusals."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from kernelgate import ops
from kernelgate.ops.routing import count_routes

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "vocab_size": 100}


@pytest.fixture
def saved(tmp_path, device):
    """A dense checkpoint in `dense`, and an FP8 one in `fp8`. Returns the quantised model."""
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **SIZES)).half()
    model.save_pretrained(tmp_path / "dense")
    model = LlamaForCausalLM.from_pretrained(tmp_path / "dense").to(device)
    ops.accelerate(model, fp8=True)
    model.save_pretrained(tmp_path / "fp8")
    return model


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("source", ["dense", "fp8"])
@torch.no_grad()
def test_a_loaded_model_runs_on_the_kernel(source, offloaded, saved, device, tmp_path):
    here, elsewhere = (0, "cpu") if device.type == "cuda" else ("cpu", "disk")
    parts = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    places = dict.fromkeys(parts, here) | {"model.layers.1": elsewhere if offloaded else here}
    model = ops.from_pretrained(
        tmp_path / source, fp8=True, device_map=places, offload_folder=tmp_path / "offload"
    )
    assert model.get_memory_footprint() == saved.get_memory_footprint()
    for length in (1, 12, 40):
        tokens = torch.arange(length, device=device)[None]
        with count_routes() as counts:
            logits = model(tokens).logits
        assert counts == {"prescaled": 14}
        assert torch.equal(logits, saved(tokens).logits)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta == offloaded


def test_loading_warns_if_no_kernel_will_run(saved, device, with_plugins, tmp_path):
    with_plugins()
    with pytest.warns(UserWarning, match="which is slow: no installed plugin has code"):
        ops.from_pretrained(tmp_path / "fp8", device_map=device)
