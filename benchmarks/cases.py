"""The shapes, as (N, K), and the check that a timed call is really ours."""

import torch

from kernelgate import ops

# DeepSeek V4 Flash's dense projections at TP4.
FP8_SHAPES = ((1536, 4096), (8192, 1024), (1024, 4096), (4096, 2048), (4096, 512))
# A Llama-8B layer, with q, k and v fused, and gate and up.
LLAMA_SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
LARGE_SHAPE = (16384, 7168)
BF16_SHAPES = ((2624, 6144), (2048, 2048), (6144, 2048), (4096, 4096), (7168, 1536), (6144, 7168))


def fp8_weight(n: int, k: int, device: str) -> ops.FP8Weight:
    w = ops.prepare_fp8(*ops.quantize_fp8(torch.randn(n, k, device=device) * 0.05))
    ops.explain(
        torch.zeros(k, dtype=torch.float16, device=device), w, backend="prescaled"
    )  # raises if it cannot
    return w
