"""The routed block of a mixture of experts, and its admission."""

import torch

from kernelgate.ops.experts import cuda, one_by_one
from kernelgate.ops.experts.block import Block
from kernelgate.ops.experts.plans import MOST_EXPERTS
from kernelgate.ops.formats.fp8 import VECTOR_COLUMNS
from kernelgate.ops.formats.prepare import STACKS, Matrix, Stack
from kernelgate.ops.linear import cpu
from kernelgate.ops.linear.op import kernel_obstacle, through_torch
from kernelgate.ops.routing import CHOSEN_TORCH, FP8, Decision, is_traced, record, records_gradients

_KERNEL = Decision("experts", "the experts' kernel takes these weights and activations")
_NO_GRAPH = (
    "With gradients, ops.moe reads the ids on the host. Call it under torch.no_grad(), or drop fullgraph."
)


def moe(
    x: torch.Tensor,
    up: Stack,
    down: Stack,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    backend: str | None = None,
) -> torch.Tensor:
    """For each token, the weighted sum of down(activation(gate(x), up(x))) over the experts that it chose.

    An id that names no expert, such as −1, adds nothing. `limit` clamps the gate from above, and up on both sides.
    The gate is the first half of up's rows, or its even rows if they are `interleaved`.
    """
    block = Block(up, down, up_bias, down_bias, activation, limit, interleaved)
    block.check(x, expert_ids, expert_weights)
    is_recorded = records_gradients(x, expert_weights, up_bias, down_bias)
    if is_recorded and torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=_NO_GRAPH)
        return torch.compiler.disable(_run)(x, block, expert_ids, expert_weights, backend)  # type: ignore[no-any-return]
    if is_recorded or not is_traced(x):
        return _run(x, block, expert_ids, expert_weights, backend)
    stacks = up.tensors(), up.format, down.tensors(), down.format
    y: torch.Tensor = _op(
        x, *stacks, expert_ids, expert_weights, up_bias, down_bias, activation, limit, interleaved, backend
    )
    return y


def decide(x: torch.Tensor, up: Stack, backend: str | None, down: Stack | None = None) -> Decision:
    backend = FP8.read(backend)
    if backend == "torch":
        return CHOSEN_TORCH
    if obstacle := _obstacle(x, up) or (down and _obstacle(x, down)):
        return FP8.refuse(backend, obstacle)
    if up.shape[1] % (2 * VECTOR_COLUMNS):
        return FP8.refuse(backend, f"the intermediate size is not a multiple of {VECTOR_COLUMNS}")
    if x.numel() == 0:
        return Decision("torch", "x has no rows")
    return Decision("torch", "autograd is recording") if records_gradients(x) else _KERNEL


def _obstacle(x: torch.Tensor, w: Stack) -> str:
    too_many = f"there are more than {MOST_EXPERTS} experts" if w.shape[0] > MOST_EXPERTS else ""
    return kernel_obstacle(x) or w.obstacle or too_many


def _run(
    x: torch.Tensor, block: Block, ids: torch.Tensor, weights: torch.Tensor, backend: str | None
) -> torch.Tensor:
    if x.dim() != 2:
        tokens, ids, weights = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (x, ids, weights))
        return _run(tokens, block, ids, weights, backend).view(x.shape)
    by_kernel = (
        decide(x, block.up, backend, block.down) is _KERNEL
        and ids.numel() > 0
        and not records_gradients(weights, block.up_bias, block.down_bias)
    )
    record(_KERNEL.route if by_kernel else "torch")
    if by_kernel and x.is_cuda:
        return cuda.run(x, block, ids, weights)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return one_by_one.run_in_graph(x, block, ids, weights)
    return one_by_one.run(x, block, ids, weights, _cpu_linear if by_kernel else through_torch)


def _cpu_linear(x: torch.Tensor, w: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    return cpu.linear(x.float(), w, bias, "plain", None)


@torch.library.custom_op("kernelgate::moe", mutates_args=())
def _op(
    x: torch.Tensor,
    up: list[torch.Tensor],
    up_format: str,
    down: list[torch.Tensor],
    down_format: str,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activation: str,
    limit: float | None,
    interleaved: bool,
    backend: str | None,
) -> torch.Tensor:
    stacks = STACKS[up_format](*up), STACKS[down_format](*down)
    return _run(x, Block(*stacks, up_bias, down_bias, activation, limit, interleaved), ids, weights, backend)


@_op.register_fake
def _(x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)
