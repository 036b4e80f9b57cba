"""Runs a routed block on a GPU."""

import math

import torch

from kernelgate.ops.experts import plans, top_k
from kernelgate.ops.experts.block import ACTIVATIONS, Block
from kernelgate.ops.experts.plans import Plan, Sizes, Splits
from kernelgate.ops.formats.fp4_tiles import FP4Tiles
from kernelgate.ops.formats.prepare import Stack as AnyStack
from kernelgate.ops.linear.cuda import chip
from kernelgate.ops.linear.stacks import described
from kernelgate.ops.native.calls import ExpertsCuda, Workspace, current_stream
from kernelgate.ops.native.modules import native
from kernelgate.ops.native.operands import aligned

_ACTIVATIONS = {name: number for number, name in enumerate(ACTIVATIONS)}
_GROUP_WORDS = 4  # `SortedGroup` in csrc/experts/problem.h
_COUNTER_VALUES = 4  # which follow its `hidden`


def run(x: torch.Tensor, block: Block, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    experts, hidden, inner = block.down.shape
    sizes = Sizes(experts, ids.shape[1], hidden, inner, block.up.bits, block.down.bits)
    y, gpu = x.new_empty(x.shape), chip(x.device)
    if _run_persistent(block, sizes, x, ids, weights, y):
        return y
    if _is_tiled(block):
        block = block._replace(up=_in_rows(block.up), down=_in_rows(block.down))
    passes = math.ceil(len(x) / plans.most_tokens(sizes))
    if passes == 1:
        launch(x, block, ids, weights, plans.plan(len(x), sizes, gpu), y)
        return y
    parts = zip(*(tensor.tensor_split(passes) for tensor in (x, ids, weights, y)), strict=True)
    for inputs, its_ids, its_weights, outputs in parts:
        launch(inputs, block, its_ids, its_weights, plans.plan(len(inputs), sizes, gpu), outputs)
    return y


def _run_persistent(block: Block, sizes: Sizes, *call: torch.Tensor) -> bool:
    """Only that kernel reads tiles. So it gets their tokens in halves until it takes them, or refuses a single one."""
    x, ids, weights, y = call
    if not (splits := plans.persistent(len(x), sizes, chip(x.device), _is_tiled(block))):
        return False
    if launch(x, block, ids, weights, splits, y):
        return True
    if not _is_tiled(block) or len(x) == 1:
        return False
    halves = zip(*(tensor.tensor_split(2) for tensor in call), strict=True)
    return all(_run_persistent(block, sizes, *half) for half in halves)


def _is_tiled(block: Block) -> bool:
    return isinstance(block.up, FP4Tiles) or isinstance(block.down, FP4Tiles)


def _in_rows(w: AnyStack) -> AnyStack:
    return w.select(slice(None)) if isinstance(w, FP4Tiles) else w


def launch(
    x: torch.Tensor,
    block: Block,
    ids: torch.Tensor,
    weights: torch.Tensor,
    plan: Plan | Splits,
    y: torch.Tensor,
) -> bool:
    """False if the persistent kernel cannot take the call.

    The workspace comes from torch's allocator at each call, so streams and graphs never share one.
    """
    x, ids, device = aligned(x), ids.contiguous(), x.device
    weights = (weights if weights.dtype == x.dtype else weights.float()).contiguous()
    biases = [None if b is None else aligned(b.to(x.dtype)) for b in (block.up_bias, block.down_bias)]
    (experts, hidden, inner), slots = block.down.shape, ids.numel()
    activations = x.new_empty(slots * inner + _COUNTER_VALUES)
    workspace = Workspace(activations.data_ptr(), plan.group_size if isinstance(plan, Plan) else 0)
    if isinstance(plan, Plan) and plan.sorts:
        most_groups = plans.most_groups(slots, experts, plan.group_size)
        groups = x.new_empty(most_groups * _GROUP_WORDS, dtype=torch.int32)
        order, products = groups.new_empty(slots), x.new_empty(slots * hidden, dtype=torch.float32)
        workspace = Workspace(
            *workspace[:2], groups.data_ptr(), order.data_ptr(), products.data_ptr(), most_groups
        )
    call = ExpertsCuda(
        x.data_ptr(),
        ids.data_ptr(),
        weights.data_ptr(),
        y.data_ptr(),
        described(block.up, biases[0]),
        described(block.down, biases[1]),
        2 if block.interleaved else 1,
        1 if block.interleaved else inner,
        experts,
        ids.shape[0],
        ids.shape[1],
        ids.dtype == torch.int64,
        weights.dtype == torch.float32,
        _ACTIVATIONS[block.activation],
        math.inf if block.limit is None else block.limit,
        workspace,
        plan,
        top_k.claim_overlap(ids),
        x.dtype == torch.bfloat16,
        device.index,
        current_stream(device),
    )
    if isinstance(plan, Splits):
        return bool(native(device).persistent_experts_cuda(call))
    native(device).experts_cuda(call)
    return True
