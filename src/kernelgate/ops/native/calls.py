"""The arguments of the native module's functions. csrc/binding.cpp reads their fields by name.

They hold addresses, so keep the tensors alive until the call has returned.
"""

from typing import NamedTuple

import torch

Address = int  # 0 for a tensor that is absent
FORMATS = ("fp8", "mxfp4", "nvfp4")  # `Format` in csrc/formats.h


class Span(NamedTuple):
    address: Address
    bytes: int


class FP8Operands(NamedTuple):
    """`Problem` in csrc/fp8/problem.h explains them, and csrc/formats.h the last two."""

    x: Address
    weight: Address
    scales: Address
    bias: Address
    y: Address
    m: int
    n: int
    k: int
    stride: int
    per_row: bool  # a scale for each row, and not for each block
    prescaled: bool
    in_place: bool
    format: int = 0
    group_scales: Address = 0


class FP8Cpu(NamedTuple):
    operands: FP8Operands
    activations: int
    threads: int
    instructions: int


class FP8Cuda(NamedTuple):
    operands: FP8Operands
    plan: tuple[int, ...]  # `Plan` in ops/linear/kernels.py
    partial_sums: Address
    early_stages: int
    early_blocks: int
    lookahead: Span
    bfloat16: bool
    device: int
    stream: Address


class FP4Cuda(NamedTuple):
    operands: FP8Operands
    plan: tuple[int, ...]  # `Plan` or `Strips` in ops/linear/fp4_cuda.py
    early_blocks: int
    bfloat16: bool
    device: int
    stream: Address


class Dequantize(NamedTuple):
    operands: FP8Operands
    bfloat16: bool
    device: int
    stream: Address


class Tiles(NamedTuple):
    """csrc/experts/problem.h explains this and the next three."""

    expert_scales: int = 0
    group_scales: int = 0
    swaps_scales: bool = False
    scale_offset: int = 0
    global_factor: float = 1.0


class Stack(NamedTuple):
    codes: Address
    scales: Address
    bias: Address
    expert_bytes: int
    row_bytes: int
    expert_scales: int
    row_scales: int
    column_scales: int
    per_row: bool
    n: int
    k: int
    format: int = 0
    group_scales: Address = 0
    tiles: Tiles = Tiles()


class Workspace(NamedTuple):
    hidden: Address
    group_size: int = 0
    groups: Address = 0
    order: Address = 0
    products: Address = 0
    most_groups: int = 0


class ExpertsCuda(NamedTuple):
    x: Address
    ids: Address
    weights: Address
    y: Address
    up: Stack
    down: Stack
    gate_to_gate: int
    gate_to_up: int
    experts: int
    tokens: int
    top_k: int
    wide_ids: bool
    wide_weights: bool
    activation: int
    limit: float
    workspace: Workspace
    plan: tuple[object, ...]  # `Plan` or `Splits` in ops/experts/plans.py
    follows_top_k: bool
    bfloat16: bool
    device: int
    stream: Address


class RepackedCuda(NamedTuple):
    x: Address
    w: Stack
    y: Address
    tokens: int
    plan: tuple[int, ...]  # `Strips` in ops/linear/fp4_cuda.py
    device: int
    stream: Address


class TopKCuda(NamedTuple):
    """csrc/experts/top_k.h explains them."""

    logits: Address
    bias: Address
    padding: Address
    ids: Address
    weights: Address
    tokens: int
    experts: int
    top_k: int
    sigmoid: bool
    renormalize: bool
    factor: float
    lets_next_start: bool
    dtype: int
    device: int
    stream: Address


class Cubin(NamedTuple):
    path: str
    symbol: str


class BF16Plan(NamedTuple):
    kernel: Address
    rows: int
    tokens: int
    warps: int
    prefetch_rows: int
    prefetch_columns: int


class BF16Cuda(NamedTuple):
    x: Address
    weight: Address
    bias: Address
    y: Address
    m: int
    n: int
    k: int
    plan: BF16Plan
    lookahead: Span
    device: int
    stream: Address


def address(tensor: torch.Tensor | None) -> Address:
    return 0 if tensor is None else tensor.data_ptr()


def current_stream(device: torch.device) -> Address:
    return torch._C._cuda_getCurrentRawStream(device.index)
