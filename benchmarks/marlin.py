"""vLLM's Marlin kernels, on our weights as its layers would repack them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from gpu import Contender
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8
from vllm.scalar_type import scalar_types

from kernelgate.ops.formats.fp8 import BLOCK, E4M3

DTYPE = torch.bfloat16
HIDDEN_TILE, INNER_TILE = 256, 128  # vLLM pads MXFP4 experts to these


def _layer(**attributes: Any) -> Any:
    layer = torch.nn.Module()
    for name, value in (attributes | {"orig_dtype": DTYPE, "params_dtype": DTYPE}).items():
        # vLLM may repack a parameter in its own memory.
        setattr(layer, name, torch.nn.Parameter(value.clone(), False) if torch.is_tensor(value) else value)
    return layer


def _workspace(device: torch.device) -> torch.Tensor:
    """Given none, Marlin would clear a new one in each timed call, which it does not do in a server."""
    return marlin_utils.marlin_make_workspace_new(device, 4)


def fp8_linear(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> Contender:
    (n, k), workspace = codes.shape, _workspace(x.device)
    sizes = {"output_size_per_partition": n, "input_size_per_partition": k}
    layer = _layer(weight=codes, weight_scale_inv=scales, weight_block_size=[BLOCK, BLOCK], **sizes)
    marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)

    def linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return marlin_utils_fp8.apply_fp8_marlin_linear(x, weight, scales, workspace, n, k, None)

    return linear, (x, layer.weight.data, layer.weight_scale_inv.data), n * k


def fp4_linear(x: torch.Tensor, w: Any) -> Contender:
    (n, k), workspace = w.shape, _workspace(x.device)
    tensors = {"weight": w.packed, "weight_scale": w.scales}
    if w.global_scales is not None:
        tensors |= {"weight_scale": w.scales.view(E4M3), "weight_global_scale": w.global_scales[:1]}
    layer = _layer(**tensors, output_size_per_partition=n, input_size_per_partition=k)
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    global_scale = getattr(layer, "weight_global_scale", None)

    def linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return marlin_utils_fp4.apply_fp4_marlin_linear(x, weight, scales, global_scale, workspace, n, k)

    return linear, (x, layer.weight.data, layer.weight_scale.data), w.nbytes


def experts(up: Any, down: Any) -> tuple[Callable[..., torch.Tensor], dict[str, torch.Tensor]]:
    """A function of x, the ids and the weights, and the repacked tensors that it takes after them."""
    count, hidden, inner = down.shape
    layer = _layer(num_experts=count, hidden_size=hidden, intermediate_size_per_partition=inner)
    repack, code_type = _EXPERTS[up.format]
    tensors = repack(layer, up, down)
    padding = tensors["w1"].shape[1] * marlin_utils.GPTQ_MARLIN_TILE - hidden
    fixed = {"bias1": None, "bias2": None, "quant_type_id": code_type.id, "workspace": _workspace(up.device)}

    def moe(
        x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tensors: dict[str, Any]
    ) -> torch.Tensor:
        x = F.pad(x, (0, padding)) if padding else x
        return fused_marlin_moe(x, topk_weights=weights, topk_ids=ids, **fixed, **tensors)[:, :hidden]

    return moe, tensors


def _fp8_experts(layer: Any, up: Any, down: Any) -> dict[str, torch.Tensor]:
    layer.weight_block_size = [BLOCK, BLOCK]
    layer.w13_weight = up.codes()  # vLLM 0.26 asks it for the device
    tensors = up.codes(), down.codes(), up.scales, down.scales
    repacked = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(layer, *tensors)
    return dict(zip(("w1", "w2", "w1_scale", "w2_scale"), repacked, strict=True))


def _mxfp4_experts(layer: Any, up: Any, down: Any) -> dict[str, torch.Tensor]:
    _, hidden, inner = down.shape
    more_hidden, more_inner = -hidden % HIDDEN_TILE, -inner % INNER_TILE

    def padded(t: torch.Tensor, parts: int, rows: int, columns: int, width: int) -> torch.Tensor:
        """`width` is the weight's, of which each of t's columns holds several."""
        padding = 0, columns * t.shape[-1] // width, 0, rows
        return F.pad(t.unflatten(1, (parts, -1)), padding).flatten(1, 2)

    w1, w1_scale = (padded(t, 2, more_inner, more_hidden, hidden) for t in up.tensors())
    w2, w2_scale = (padded(t, 1, more_hidden, more_inner, inner) for t in down.tensors())
    repacked = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
        layer, w1, w2, w1_scale, w2_scale, None, None
    )
    return dict(zip(("w1", "w2", "w1_scale", "w2_scale"), repacked[:4], strict=True))


def _nvfp4_experts(layer: Any, up: Any, down: Any) -> dict[str, torch.Tensor]:
    tensors = [t for w in (up, down) for t in (w.packed, w.scales.view(E4M3), w.global_scales[:, 0].clone())]
    repacked = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *tensors, is_act_and_mul=True)
    names = "w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2"
    return dict(zip(names, repacked, strict=True))


_EXPERTS = {
    "fp8": (_fp8_experts, scalar_types.float8_e4m3fn),
    "mxfp4": (_mxfp4_experts, scalar_types.float4_e2m1f),
    "nvfp4": (_nvfp4_experts, scalar_types.float4_e2m1f),
}
