"""How each maker lays out quantised weights. An encoder gives a weight's stored tensors and their true values."""

import re
from functools import partial

import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kernelgate import ops

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS = {"num_experts_per_tok": 2, "num_hidden_layers": 1}
FP4 = {"type": "float", "num_bits": 4, "symmetric": True}
STACKS = "experts.gate_up_proj", "experts.down_proj"


def random_weight(shape, group, dtype=None):
    """Codes, scales, and their products, which are about as large as a trained weight if the scales are E8M0."""
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
    dtype = dtype or (E8M0 if group == 32 else E4M3)
    low, high = (119, 123) if dtype == E8M0 else (0x68, 0x7F)
    scales = torch.randint(low, high, (*rows, k // group), dtype=torch.uint8).view(dtype)
    levels = E2M1[torch.stack((codes % 16, codes // 16), -1).flatten(-2).long()]
    return codes, scales, levels * scales.float().repeat_interleave(group, -1)


def deepseek(key, weight):
    stem = key.removesuffix("weight")
    if re.search(r"\.experts\.\d", key):
        codes, scales, values = random_weight(weight.shape, 32)
        return {key: codes.view(torch.int8), f"{stem}scale": scales}, values
    if re.search(r"(\.w[oq]_[ab]|attn\.wkv|shared_experts\.w\d)\.weight", key):
        codes, scales = ops.quantize_fp8(weight)
        return {key: codes, f"{stem}scale": scales.to(E8M0)}, ops.prepare_fp8(codes, scales).dequantize()
    return None


def gpt_oss(key, weight):
    if not key.endswith(STACKS):
        return None
    codes, scales, _ = random_weight(weight.mT.shape, 32)
    blocks, scales = codes.unflatten(-1, (-1, 16)), scales.view(torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values.detach()


def modelopt(key, weight, group=16):
    if not key.endswith("_proj.weight"):
        return None
    (codes, scales, values), factor = random_weight(weight.shape, group, E4M3), (torch.rand(()) + 0.5) / 8192
    extra = {key.removesuffix("weight") + "input_scale": torch.tensor(0.25)}
    return {key: codes, f"{key}_scale": scales, f"{key}_scale_2": factor} | extra, values * factor


def modelopt_stacks(key, weight, group=16):
    """Llama 4's and gpt-oss's, which are [E, K, N]."""
    if not key.endswith(STACKS):
        return modelopt(key, weight, group)
    codes, scales, values = random_weight(weight.mT.shape, group, E4M3)
    factor = (torch.rand(()) + 0.5) / 8192
    parts = {"weight_scale": scales.mT, "weight_scale_2": factor, "input_scale": torch.tensor(0.25)}
    return {key: codes.mT} | {f"{key}_{name}": part for name, part in parts.items()}, values.mT * factor


def modelopt_mxfp4_stacks(key, weight):
    """Its groups lie along the last axis, though that is the outputs'."""
    if not key.endswith(STACKS):
        return None
    codes, scales, values = random_weight(weight.shape, 32)
    return {key: codes, f"{key}_weight_scale": scales.view(torch.uint8)}, values


def modelopt_fp8_stacks(key, weight):
    if not key.endswith(STACKS):
        return None
    codes = (weight / (scale := weight.abs().max() / 448)).to(E4M3)
    parts = {key: codes, f"{key}_weight_scale": scale, f"{key}_input_scale": torch.tensor(0.25)}
    return parts, codes.float() * scale


def fbgemm_stacks(key, weight):
    """A scale for each output, which for down_proj is stored as a column."""
    if not key.endswith(STACKS):
        return None
    codes = (weight / (scales := weight.abs().amax(1, keepdim=True) / 448)).to(E4M3)
    return {key: codes, f"{key}_scale": scales.mT if "down" in key else scales}, codes.float() * scales


def compressed_nvfp4(key, weight):
    """compressed-tensors itself packs these, and must expand them to the same values."""
    if not key.endswith("_proj.weight"):
        return None
    (_, scales, values), divisor = random_weight(weight.shape, 16), (torch.rand(1) + 0.5) * 8192
    scheme, values = preset_name_to_scheme("NVFP4A16", ["Linear"]), values / divisor
    dense = {"weight": values, "weight_scale": scales.float(), "weight_global_scale": divisor}
    stored = NVFP4PackedCompressor.compress(dense, scheme) | {"input_global_scale": torch.ones(1)}
    torch.testing.assert_close(NVFP4PackedCompressor.decompress(stored, scheme)["weight"], values.bfloat16())
    return {key.removesuffix("weight") + name: tensor for name, tensor in stored.items()}, values


def compressed_mxfp4(key, weight):
    if not key.endswith("_proj.weight"):
        return None
    codes, scales, values = random_weight(weight.shape, 32)
    return {f"{key}_packed": codes, f"{key}_scale": scales.view(torch.uint8)}, values


def compressed(name, **weights):
    group = {"targets": ["Linear"], "weights": FP4 | weights}
    description = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return description | {"format": f"{name}-pack-quantized", "config_groups": {"group_0": group}}


QWEN = "qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 96}
DEEPSEEK_SIZES = {
    "head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "n_routed_experts": 4,
}
DEEPSEEK_SIZES |= {"moe_intermediate_size": 128, "intermediate_size": 128, "num_key_value_heads": 1}
# name: (the kind of model, its sizes, what encodes a tensor, the description)
MAKERS = {
    "deepseek-v4": (
        "deepseek_v4",
        EXPERTS | DEEPSEEK_SIZES | {"max_position_embeddings": 64, "mlp_layer_types": ["moe"]},
        deepseek,
        {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
    ),
    "gpt-oss": (  # down_proj is square, as the real one is, so no shape tells that it is transposed
        "gpt_oss",
        EXPERTS | {"num_local_experts": 4, "intermediate_size": 128, "swiglu_limit": 1.0},
        gpt_oss,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    ),
    "modelopt": (*QWEN, modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "compressed-nvfp4": (
        *QWEN,
        compressed_nvfp4,
        compressed("nvfp4", strategy="tensor_group", group_size=16),
    ),
    "compressed-mxfp4": (*QWEN, compressed_mxfp4, compressed("mxfp4", strategy="group", group_size=32)),
}
GPT_OSS = MAKERS["gpt-oss"][:2]
LLAMA_4 = "llama4_text", EXPERTS | {"num_local_experts": 3, "intermediate_size": 96, "head_dim": 64}
MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
STACKED = {
    "llama4-nvfp4": (*LLAMA_4, modelopt_stacks, MAKERS["modelopt"][3]),
    "llama4-fp8": (*LLAMA_4, modelopt_fp8_stacks, MODELOPT_FP8),
    "llama4-fbgemm": (*LLAMA_4, fbgemm_stacks, {"quant_method": "fbgemm_fp8"}),
    "gpt-oss-nvfp4": (*GPT_OSS, modelopt_stacks, MAKERS["modelopt"][3]),
    "gpt-oss-fp8": (*GPT_OSS, modelopt_fp8_stacks, MODELOPT_FP8),
    "gpt-oss-mxfp4": (*GPT_OSS, modelopt_mxfp4_stacks, MODELOPT_FP8 | {"quant_algo": "MXFP4"}),
}
FUSED = "hrm_text", {"head_dim": 64, "num_hidden_layers": 1}, *MAKERS["modelopt"][2:]
WEIGHT_ONLY = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
CHECKPOINTS = MAKERS | STACKED | {"fused": FUSED}
CHECKPOINTS["modelopt-32"] = (*QWEN, partial(modelopt, group=32), WEIGHT_ONLY)
CHECKPOINTS["llama4-nvfp4-32"] = (*LLAMA_4, partial(modelopt_stacks, group=32), WEIGHT_ONLY)
