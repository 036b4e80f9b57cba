"""BF16 under `auto`, on the projections of public models. The routing rule was fitted to none of these shapes."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from report import OURS, Table

from kernelgate import ops
from kernelgate.timing.calls import cold_copies, race, with_neighbour

# As (N, K).
MODELS = {
    "Qwen2.5-0.5B": ((896, 896), (128, 896), (4864, 896), (896, 4864)),
    "Qwen2.5-1.5B": ((1536, 1536), (256, 1536), (8960, 1536), (1536, 8960)),
    "Qwen3-4B": ((4096, 2560), (1024, 2560), (2560, 4096), (9728, 2560), (2560, 9728)),
    "Gemma-2-2B": ((2048, 2304), (1024, 2304), (2304, 2048), (9216, 2304), (2304, 9216)),
    "Phi-3-mini": ((9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
    "TinyLlama-1.1B": ((256, 2048), (5632, 2048), (2048, 5632)),
    "Llama-2-7B": ((11008, 4096), (4096, 11008)),
    "Llama-2-13B": ((5120, 5120), (13824, 5120), (5120, 13824)),
}


def bf16(peers: list[str]) -> Iterator[Table]:
    device = torch.device("cuda")
    alone = {OURS: ops.bf16_linear, "cuBLAS": F.linear}
    interleaved = {name: with_neighbour(call, device) for name, call in alone.items()}
    for setting, calls in (("", alone), (", a kernel between calls", interleaved)):
        for m in (1, 8, 16):
            rows = {}
            for model, shapes in MODELS.items():
                for n, k in shapes:
                    x, weight = (torch.randn(size, k, dtype=torch.bfloat16, device=device) for size in (m, n))
                    note = "" if ops.explain(x, weight).route == "cutedsl" else ", left to cuBLAS"
                    copies = cold_copies((x, weight), device)
                    contenders = {name: (call, copies) for name, call in calls.items()}
                    rows[f"{model}, {n}×{k}{note}"] = race(contenders, device)
            yield Table(f"BF16 on unlisted shapes, M={m}{setting}", rows)
