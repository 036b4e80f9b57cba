"""Runs a routed block as two linear layers for each expert, on the CPU's kernel or through torch."""

from collections.abc import Callable

import torch

from kernelgate.ops.experts.block import Block
from kernelgate.ops.formats.prepare import Matrix, Stack

Linear = Callable[[torch.Tensor, Matrix, torch.Tensor | None], torch.Tensor]

GATHERED_BYTES = 256 << 20  # of weights that are expanded at a time in a graph


def run(
    x: torch.Tensor, block: Block, ids: torch.Tensor, weights: torch.Tensor, linear: Linear
) -> torch.Tensor:
    """It reads the ids on the host. Each expert takes all its tokens at once, and experts are added in order."""
    wide = torch.promote_types(x.dtype, torch.float32)
    # Sums of nothing, so that autograd reaches both even if no id names an expert.
    y = x.new_zeros(x.shape, dtype=wide) + x[:0].sum() + weights[:0].sum()
    inputs = x.to(wide) if x.requires_grad else x  # a token's gradient is a sum over its choices
    chosen, slots = ids.flatten().sort(stable=True)
    experts, counts = (found.tolist() for found in chosen.unique_consecutive(return_counts=True))
    for expert, own in zip(experts, slots.split(counts), strict=True):
        if not 0 <= expert < block.up.shape[0]:
            continue
        tokens = own // ids.shape[1]
        up_bias, down_bias = (None if b is None else b[expert] for b in (block.up_bias, block.down_bias))
        gate_and_up = linear(inputs[tokens].to(x.dtype), block.up[expert], up_bias)
        hidden = block.activate(gate_and_up.to(wide)).to(x.dtype)
        product = linear(hidden, block.down[expert], down_bias)
        y.index_put_((tokens,), product * weights.flatten()[own, None].to(wide), accumulate=True)
    return y.to(x.dtype)


def run_in_graph(x: torch.Tensor, block: Block, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Through torch, with no wait for the host. It expands an expert again for each token that chose it."""
    wide = torch.promote_types(x.dtype, torch.float32)
    (experts, rows, width), top_k = block.up.shape, ids.shape[1]
    exists = (ids >= 0) & (ids < experts)
    chosen, inputs = torch.where(exists, ids, 0).flatten(), x.to(wide).repeat_interleave(top_k, 0)
    step, products = max(1, GATHERED_BYTES // (rows * width * wide.itemsize)), []
    for own, tokens in zip(chosen.split(step), inputs.split(step), strict=True):
        hidden = block.activate(_each_by_its_own(tokens, block.up, block.up_bias, own)).to(x.dtype)
        products.append(_each_by_its_own(hidden.to(wide), block.down, block.down_bias, own))
    weighted = torch.cat(products).view(*ids.shape, width) * weights[..., None].to(wide)
    return torch.where(exists[..., None], weighted, 0).sum(1).to(x.dtype)


def _each_by_its_own(
    x: torch.Tensor, w: Stack, bias: torch.Tensor | None, experts: torch.Tensor
) -> torch.Tensor:
    y = (w.select(experts).dequantize(x.dtype) * x[:, None]).sum(-1)
    return y if bias is None else y + bias[experts]
