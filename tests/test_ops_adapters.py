"""`accelerate` beside other libraries' layers. They are not in the gate environments, so this is not in tests/ops."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.integrations.finegrained_fp8 import FP8Linear

from kernelgate import ops
from kernelgate.ops.routing import count_routes


@pytest.mark.parametrize("fp8", [False, True])
def test_a_lora_adapter_still_runs(fp8):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 50}
    base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).bfloat16()
    for layer in base.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = ops.prepare_fp8(*ops.quantize_fp8(layer.weight)).dequantize(torch.bfloat16)
    adapter = LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
    model = get_peft_model(base, adapter).eval().requires_grad_(False)
    twin, tokens = copy.deepcopy(model), torch.tensor([[1, 2, 3]])

    report = ops.accelerate(model, fp8=fp8)
    assert not [name for name in report.fp8 if "lora_" in name]
    with count_routes() as counts:
        logits = model(tokens).logits
    assert counts["prescaled"] == 7 * fp8
    torch.testing.assert_close(logits, twin(tokens).logits, rtol=0, atol=0.01)
    with model.disable_adapter():
        assert (model(tokens).logits - logits).abs().max() > 0.1


def test_transformers_own_fp8_layer_is_converted():
    codes, scales = ops.quantize_fp8(torch.randn(256, 384))
    layer = FP8Linear(384, 256, block_size=(128, 128))
    stored = {"weight": codes, "weight_scale_inv": scales}
    layer.load_state_dict(stored)
    assert ops.accelerate(layer).fp8
    assert layer.state_dict().keys() == stored.keys()
    x = torch.randn(1, 384)
    assert torch.equal(layer(x), ops.fp8_linear(x, ops.prepare_fp8(codes, scales)))
