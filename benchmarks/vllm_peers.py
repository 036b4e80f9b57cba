"""vLLM's FP8 kernels, called as its layers call them."""

import torch
from gpu import Contender
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import fp8_utils, marlin_utils_fp8

BLOCK = 128


def contenders(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> dict[str, Contender]:
    layer = torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = n, k = codes.shape
    layer.weight_block_size, layer.orig_dtype = [BLOCK, BLOCK], x.dtype
    layer.weight = torch.nn.Parameter(codes, requires_grad=False)
    layer.weight_scale_inv = torch.nn.Parameter(scales, requires_grad=False)
    marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)

    def marlin(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return marlin_utils_fp8.apply_fp8_marlin_linear(x, weight, scales, layer.workspace, n, k, None)

    return {
        "Marlin": (marlin, (x, layer.weight.data, layer.weight_scale_inv.data), n * k),
        "CUTLASS": (_cutlass, (x, codes, scales), n * k),
    }


def _cutlass(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """It multiplies FP8 by FP8, so quantising x is part of its time."""
    x8, x_scales = fp8_utils.per_token_group_quant_fp8(x, BLOCK, column_major_scales=True, use_ue8m0=False)
    return _custom_ops.cutlass_scaled_mm(x8, codes.T, x_scales, scales.T, x.dtype)
