"""vLLM's 4-bit methods, its repacking and Humming's, with torch code in place of each launch on a GPU.

That code reads the tiles as we do. The true results come from the checkpoint's values, before anything is repacked.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import humming.device
import humming.ops
import pytest
import torch
from vllm import _custom_ops
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe, marlin_moe
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.utils import marlin_utils_test
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.model_executor.model_loader import DummyModelLoader
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import humming as vllms_humming

from kernelgate import ops
from kernelgate.ops.formats.fp4_tiles import TILINGS, borrowed, plain_bias

from . import mixtures
from .layouts import BLOCKS, E4M3
from .mixtures import DIFFERS, EXPERTS, gpt_oss, silu
from .test_vllm import _new_process, _worker, configure, load  # noqa: F401
from .test_vllm_experts import AGREE, LEFT, _launches, second_of_two_gpus  # noqa: F401


def compressed(format_name, **weights):
    weights |= {"type": "float", "num_bits": 4, "symmetric": True}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


LAYOUTS = {
    "ModelOpt's NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "compressed NVFP4": compressed("nvfp4-pack-quantized", strategy="tensor_group", group_size=16),
    "MXFP4 beside FP8": BLOCKS | {"store_dtype": "mxfp4"},
    "compressed MXFP4": compressed(
        "mxfp4-pack-quantized", strategy="group", group_size=32, scale_dtype="uint8"
    ),
}
NVFP4, MXFP4 = LAYOUTS["ModelOpt's NVFP4"], LAYOUTS["MXFP4 beside FP8"]
GPT_OSS = {"layout": {"quant_method": "gpt_oss_mxfp4"}, "activation": "swigluoai", "has_bias": True}
KERNELS = pytest.mark.parametrize("kernel", ["humming", "marlin"])


def repack(b_q_weight, size_k, size_n, num_bits):
    codes = torch.stack([b_q_weight >> shift & 15 for shift in range(0, 32, 4)], 1).view(size_k, size_n)
    order = marlin_utils_test.get_weight_perm(num_bits)
    return marlin_utils_test.marlin_weights(codes, size_k, size_n, num_bits, order)


def repack_for_humming(inputs, **_):
    """With 16-bit activations, its kernel writes what Marlin's does."""
    return torch.stack([repack(words.T, 8 * words.shape[1], len(words), 4) for words in inputs])


def product(kernel, misread, x, out, codes, scales, global_scales, bias, ids, weights=None):
    tiling = TILINGS[f"{kernel}-{'mxfp4' if global_scales is None else 'nvfp4'}"]
    given = {"codes": codes, "scales": scales, "global_scales": global_scales}
    w = borrowed(tiling, **given | misread(**given), sizes=(out.shape[1], x.shape[1])).dequantize()
    ids = ids.flatten()
    x = x.float().repeat_interleave(len(ids) // len(x), 0)
    out.zero_()
    for expert, rows in enumerate(ids == torch.arange(len(w))[:, None]):
        y = x[rows] @ w[expert].T + (0 if bias is None else plain_bias(bias, out.shape[1])[expert])
        out[rows] = (y if weights is None else y * weights.view(-1, 1)[rows]).to(out.dtype)
    return out


def align(topk_ids, block_size, num_experts, expert_map, **_):
    return None, topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids]), None


def stand_in_for_marlin(patch, misread):
    def launch(
        x, out, codes, bias, scales, global_scales, _zeros, _locks, _order, ids, _, weights, **options
    ):
        weights = weights if options["mul_topk_weights"] else None
        return product("marlin", misread, x, out, codes, scales, global_scales, bias, ids, weights)

    patch.setattr(_custom_ops, "gptq_marlin_repack", repack)
    patch.setattr(_custom_ops, "moe_wna16_marlin_gemm", launch)
    patch.setattr(marlin_moe, "moe_align_block_size", align)
    patch.setattr(marlin_moe, "get_marlin_workspace", lambda device: torch.zeros(1))
    patch.setattr(marlin_moe.MarlinExperts, "_supports_current_device", staticmethod(lambda: True))


def pretend_to_be_hopper(patch):
    h100 = SimpleNamespace(sm_version=90, sm_major=9, is_ppu=False)
    patch.setattr(humming.device.DeviceInfo, "__new__", lambda *_: h100)
    patch.setattr(humming.device.current_device, "_value", h100)
    patch.setattr(torch.cuda, "device", nullcontext)
    patch.setattr(current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 0))
    patch.setattr(humming.ops, "repack_weight", repack_for_humming)


def stand_in_for_humming(patch, misread):
    def launch(_config, inputs, weight, weight_scale, weight_scale_2, bias, outputs, expert_ids, **_):
        product("humming", misread, inputs, outputs, weight, weight_scale, weight_scale_2, bias, expert_ids)

    def process_input(experts, _name, inputs, quanted_input, activation=None, **_):
        if activation is not None:
            experts.apply_activation(activation, quanted_input, inputs)
        return inputs if activation is None else quanted_input, None, None

    def weighted_sum(inputs, topk_weights, outputs, **_):
        outputs.copy_((inputs * topk_weights[..., None]).sum(1))

    pretend_to_be_hopper(patch)
    patch.setattr(vllms_humming, "humming_forward", launch)
    patch.setattr(vllms_humming, "get_heuristics_config", lambda **_: [(0, 1 << 30, {"block_shape": [8]})])
    patch.setattr(fused_humming_moe, "create_humming_locks", lambda device: None)
    patch.setattr(fused_humming_moe, "num_compute_units", lambda device: 132)
    patch.setattr(fused_humming_moe, "moe_align_block_size", align)
    patch.setattr(fused_humming_moe, "moe_fused_mul_sum", weighted_sum)
    patch.setattr(fused_humming_moe, "get_humming_moe_gemm_type", lambda config: "indexed")
    patch.setattr(fused_humming_moe.HummingExpertsBase, "process_input", process_input)
    patch.setattr(
        fused_humming_moe.HummingExpertsBase, "_supports_current_device", staticmethod(lambda: True)
    )


def load_random(layer, projection, gate_differs):
    """Fills the checkpoint's tensors, and returns their values and the bias."""
    own = {name.removeprefix(f"{projection}_"): t.data for name, t in layer.named_parameters()}
    codes, scales, factors = own.get("weight", own.get("weight_packed")).random_(), own["weight_scale"], None
    if scales.dtype == E4M3:
        scales.view(torch.uint8).random_(0x50, 0x68)
        name = "weight_scale_2" if "weight_scale_2" in own else "weight_global_scale"
        held, factors = own[name].view(len(codes), -1), (torch.rand(len(codes), 1) + 1) / 1024
        held.copy_(factors if name == "weight_scale_2" else 1 / factors)
        held[:, 1:] *= 2 if gate_differs else 1
    else:
        scales.random_(120, 124)
    bias = own["bias"].normal_() if "bias" in own else torch.zeros(codes.shape[:2])
    return ops.prepare_fp4(codes, scales, factors).dequantize(), bias.clone()


@pytest.fixture
def mixture(monkeypatch, configure, hopper):  # noqa: F811
    """Loads a layer. Returns a function that checks its results, and gives the calls that ours took."""

    def make(kernel, layout=NVFP4, misread=dict, gate_differs=False, dtype=torch.bfloat16, **options):
        loaded = []

        def load_weights(_loader, model, _config):
            layer = next(module for module in model.modules() if isinstance(module, RoutedExperts))
            loaded.extend([layer, *(load_random(layer, name, gate_differs) for name in ("w13", "w2"))])

        {"humming": stand_in_for_humming, "marlin": stand_in_for_marlin}[kernel](monkeypatch, misread)
        monkeypatch.setattr(DummyModelLoader, "load_weights", load_weights)
        config = configure(layout, architectures=["Mixture"], num_local_experts=EXPERTS, blocks=[options])
        config.kernel_config.moe_backend, config.model_config.dtype = kernel, dtype
        load(config)
        layer, *values = loaded
        in_a_step = override_forward_context(ForwardContext({}, {}, {}))
        calls = partial(mixtures.calls_of_ours, layer, in_a_step(layer.forward_modular), loaded=values)
        return lambda **expected: [calls(tokens, **expected) for tokens in (1, 32, 33)]

    return make


@KERNELS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_batches_of_4_bit_experts_are_served(layout, kernel, mixture, log):
    calls = mixture(kernel, LAYOUTS[layout])
    assert log()[0].startswith(AGREE)
    assert calls() == [1, 1, 0]
    label = "NVFP4" if "NVFP4" in layout else "MXFP4"
    assert log()[1] == "kernelgate: 1 routers agree with vLLM's top-k."
    assert log()[2:] == [f"kernelgate: serves 1 {label} experts' layers up to 32 tokens."]


@KERNELS
@pytest.mark.parametrize(
    ("options", "activation"),
    [
        (GPT_OSS | {"hidden_size": 320, "intermediate_size": 192}, partial(gpt_oss, interleaved=True)),
        ({"layout": MXFP4, "swiglu_limit": 0.5}, partial(silu, limit=0.5)),
        ({"hidden_size": 192, "intermediate_size": 64}, silu),
    ],
    ids=["gpt-oss, padded", "a clamp", "NVFP4, padded"],
)
def test_biases_clamps_and_padding(options, activation, kernel, mixture):
    assert mixture(kernel, **options)(activation=activation) == [1, 1, 0]


@KERNELS
def test_only_this_gpus_experts_count(kernel, mixture, second_of_two_gpus):  # noqa: F811
    assert mixture(kernel)(held=range(4, 8)) == [1, 1, 0]


@pytest.mark.parametrize(
    ("layout", "misread"),
    [
        (MXFP4, lambda codes, **_: {"codes": codes.roll(1, -1)}),
        (MXFP4, lambda scales, **_: {"scales": scales.view(torch.uint8).roll(1, -1)}),
        (NVFP4, lambda scales, **_: {"scales": scales.view(torch.uint8).roll(1, 1)}),
        (NVFP4, lambda global_scales, **_: {"global_scales": global_scales.flip(0)}),
    ],
    ids=["codes", "rows' scales", "groups' scales", "global scales"],
)
def test_a_kernel_that_reads_the_tiles_otherwise_is_left(layout, misread, mixture, log):
    mixture("humming", layout, misread)
    assert log() == [f"{LEFT}{DIFFERS}."]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"gate_differs": True}, "global scales are not one FP32 number for each"),
        ({"dtype": torch.float16}, "scales are encoded for torch.float16"),
        ({"intermediate_size": 48}, "does not fill its tiles"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_other_tiles_are_left_with_the_reason(options, reason, mixture, log):
    mixture("humming", **options)
    assert log()[0].startswith(LEFT)
    assert reason in log()[0]


def test_tiles_for_8_bit_activations_are_left(mixture, monkeypatch, log):
    """DeepSeek V4 asks for them."""
    monkeypatch.setattr(mxfp4, "_resolve_humming_activation_key", lambda *_, **__: kFp8Dynamic128Sym)
    monkeypatch.setattr(humming.ops, "process_mxfp4_w4a8_weight", lambda codes, *_, **__: codes)
    mixture("humming", MXFP4)
    assert log() == [f"{LEFT}their 4-bit experts are set up for 8-bit activations in Humming."]
