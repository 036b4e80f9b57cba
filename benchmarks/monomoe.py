"""FlashInfer's MonoMoE, which serves one shape on Hopper. Its first call compiles it with nvcc."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from flashinfer.fused_moe import monomoe

TOP_K = 8
NOT_CHOSEN = -30.0  # a logit


def experts(device: torch.device) -> Callable[..., torch.Tensor]:
    """A function of what `arguments` returns. As in a server, all calls share one scratchpad."""
    scratchpad = monomoe.alloc_scratchpad(device)
    return partial(monomoe.mono_moe, top_k=TOP_K, scratchpad=scratchpad, interleave_up=False)


def interleaved(up: Any) -> torch.Tensor:
    codes = up.codes()
    return monomoe.interleave_for_tma_wgmma_up(codes.view(torch.uint8)).view(codes.dtype)


def arguments(ours: tuple[Any, ...], up_codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """It routes by itself, so it gets logits whose softmax gives our ids and weights."""
    x, up, down, ids, weights = ours
    logits = weights.new_full((len(x), up.shape[0]), NOT_CHOSEN).scatter_(1, ids.long(), weights.log())
    return x, logits.to(x.dtype), up_codes, up.scales.contiguous(), down.codes(), down.scales.contiguous()
