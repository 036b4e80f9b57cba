"""Kernels that double a matrix: right ones, and some with a fault that only a GPU shows."""

import ctypes
from pathlib import Path

import torch
import triton
import triton.language as tl

_cuda = ctypes.CDLL(str(Path(__file__).with_name("libplanted.so")))
_workspaces = {}


@triton.jit
def _scale(x, y, count, factor, INDEX: tl.constexpr, BLOCK: tl.constexpr, MOST: tl.constexpr):
    at = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < count) & (tl.arange(0, BLOCK) < MOST)
    tl.store(y + at, factor * tl.load(x + at, inside), inside)


@triton.jit
def _square_tile(x, y):
    row = tl.arange(0, 128)[:, None]
    rows = tl.load(x + 256 * row + tl.arange(0, 256)[None, :])
    tl.store(y + 128 * row + tl.arange(0, 128)[None, :], tl.dot(rows, tl.trans(rows)))


def _scaled(x, factor, into=None, index=tl.int64):
    x = x.contiguous()
    y = torch.empty_like(x) if into is None else into[: x.numel()].view(x.shape)
    _scale[triton.cdiv(x.numel(), 1024),](x, y, x.numel(), factor, index, 1024, 1024)
    return y


def _tuned(most):
    """The first config always wins, as it may on one GPU."""
    configs = [triton.Config({"BLOCK": size}) for size in (256, 1024)]
    kernel = triton.autotune(configs, key=[], do_bench=lambda call, quantiles: [1, 1, 1])(_scale)

    def double(x):
        x, y = x.contiguous(), x.new_zeros(x.shape)
        kernel[lambda it: (triton.cdiv(x.numel(), it["BLOCK"]),)](x, y, x.numel(), 2.0, tl.int64, MOST=most)
        return y

    return double


def _launch(function, x, *numbers, stream=None):
    x, y = x.contiguous(), x.new_empty(x.shape)
    stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
    function(*map(ctypes.c_long, (x.data_ptr(), y.data_ptr(), *numbers, stream)))
    return y


def _through_a_workspace(x, key, keep):
    spaces = _workspaces.setdefault(key, [])
    if not spaces or len(spaces[-1]) < x.numel():
        spaces[:] = [*(spaces if keep else []), x.new_empty(2 * x.numel())]
    half_way = _scaled(x, 4.0, into=spaces[-1])
    torch.cuda._sleep(100_000)
    return _scaled(half_way, 0.5)


right_when_tuned = _tuned(most=1024)
wrong_in_one_config = _tuned(most=512)


def right_in_cuda(x):
    return _launch(_cuda.flat, x, x.numel(), 64 << 10) if x.numel() else x.clone()


def right_with_workspaces(x):
    return _through_a_workspace(x, torch.cuda.current_stream().cuda_stream, keep=True)


def right_but_reads_a_value(x):
    x.sum().item()
    return _scaled(x, 2.0)


def right_but_waits_for_the_device(x):
    torch.cuda.synchronize()
    return _scaled(x, 2.0)


def on_the_default_stream(x):
    return _launch(_cuda.flat, x, x.numel(), 1024, stream=0) if x.numel() else x.clone()


def shares_a_workspace(x):
    return _through_a_workspace(x, "all streams", keep=True)


def frees_its_workspace(x):
    return _through_a_workspace(x, torch.cuda.current_stream().cuda_stream, keep=False)


class Checked(torch.nn.Module):
    """It waits for the GPU when it is copied, and not when it is called."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def __setstate__(self, state):
        torch.ones(1, device="cuda").item()
        super().__setstate__(state)

    def forward(self, x):
        return self.kernel(x)


right_in_an_object = Checked(right_in_cuda)
default_stream_in_an_object = Checked(on_the_default_stream)


def greedy_in_cuda(x):
    return _launch(_cuda.flat, x, x.numel(), 128 << 10) if x.numel() else x.clone()


def greedy_in_triton(x):
    _square_tile[1,](x.new_zeros(128, 256), x.new_empty(128, 128), num_warps=8)
    return _scaled(x, 2.0)


def launches_no_blocks(x):
    return _launch(_cuda.flat, x, x.numel(), 1024)


def rows_on_grid_y(x):
    return _launch(_cuda.by_rows, x, *x.shape) if x.numel() else x.clone()


def offsets_in_32_bits(x):
    return _scaled(x, 2.0, index=tl.int32)
