"""A kernel that only reads the weights, starting as early as ours may."""

import torch
import triton
import triton.language as tl

WORDS = 4096
OVERLAP = torch.cuda.get_device_capability() >= (9, 0)


@triton.jit
def _read(words, sink, count, block: tl.constexpr, overlap: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(words + offsets, mask=offsets < count, other=0)
    if overlap:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    total = tl.sum(values)
    tl.store(sink, total, mask=total == 0x12345678)  # all but never, yet the loads cannot be dropped


def read(weight: torch.Tensor) -> None:
    words = weight.view(torch.int32)
    grid = (triton.cdiv(words.numel(), WORDS),)
    _read[grid](words, words.new_empty(1), words.numel(), WORDS, OVERLAP, num_warps=8, launch_pdl=OVERLAP)
