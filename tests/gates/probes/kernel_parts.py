"""What the wrong and the right kernels are both made of."""

import ctypes
from uuid import uuid4

import torch


def matrix():
    return (torch.randn(16, 64),)


def flat(x):
    """What a kernel sees that takes its pointer to be that of a contiguous tensor."""
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


def raw(x, count, offset=0):
    """So many floats from its pointer on, in bounds or not."""
    floats = (ctypes.c_float * count).from_address(x.data_ptr() + 4 * offset)
    return torch.frombuffer(floats, dtype=torch.float32)


def differentiable(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, gradient, *ignored):
            return backward(gradient, *ctx.saved_tensors)

    return Kernel.apply


def operator(name, kernel, fake=None):
    name += f"_{uuid4().hex}"
    torch.library.define(f"probed::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"probed::{name}", "cpu", kernel)
    if fake:
        torch.library.register_fake(f"probed::{name}", fake)
    return getattr(torch.ops.probed, name)


def with_weight():
    return torch.randn(16, 64, requires_grad=True), torch.ones(64, requires_grad=True)


def small():
    return (torch.randn(4, 16),)


def drawn(seed, shape, dtype=torch.float32):
    return lambda: (torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype),)


def codes():
    return (torch.randint(100, (4, 16), dtype=torch.int8),)


def complex_numbers():
    return (torch.randn(4, 16, dtype=torch.cfloat),)


def quantize_blocks(x, most=None):
    scales = x.reshape(-1, 8).abs().amax(1) / 127
    scales[most or len(scales) :] = 1
    return (x.reshape(-1, 8) / scales[:, None]).round().to(torch.int8).view(x.shape), scales


def with_frozen_weight():
    return torch.randn(4, 16, requires_grad=True), torch.randn(16)
