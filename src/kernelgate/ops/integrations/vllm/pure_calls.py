"""A layer's own kernel, as an op that writes nothing but its result.

A graph drops the server's kernel only if that is so. Humming's op declares that it writes to the layer's locks, so it
would stay in a small batch's graph and run beside ours. It leaves them as it found them, and so they can be hidden.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

_locks: WeakKeyDictionary[nn.Module, torch.Tensor] = WeakKeyDictionary()
# A name or a number in the graph would make each block's graph differ, and vLLM would compile them one by one.
_by_address: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def admit(layer: nn.Module, locks: torch.Tensor) -> None:
    """Lets `kernelgate::servers_linear` find the layer by its weight, and keeps its locks for as long as it lives.

    A reload gives the layer new locks, while CUDA graphs go on using these. Freed, they would make the kernel hang.
    """
    _locks[layer] = locks


def _owner(weight: torch.Tensor) -> Any:
    address = weight.data_ptr()
    layer: Any = _by_address.get(address)
    if layer is None or layer.weight.data_ptr() != address:  # a reload may move weights
        layers: list[Any] = list(_locks)
        _by_address.clear()
        _by_address.update({layer.weight.data_ptr(): layer for layer in layers})
    return _by_address[address]


def _call(x: torch.Tensor, weight: torch.Tensor, rows: int, bias: torch.Tensor | None) -> Any:
    layer = _owner(weight)
    return layer.quant_method.servers_apply(layer, x, bias)


def _fake(x: torch.Tensor, weight: torch.Tensor, rows: int, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], rows))


# Not `custom_op`, whose wrappers cost host time in each call of a batch that is too large for a CUDA graph.
_library = torch.library.Library("kernelgate", "FRAGMENT")
_library.define(
    "servers_linear(Tensor x, Tensor weight, int rows, Tensor? bias) -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("servers_linear", _call, "CompositeExplicitAutograd")
torch.library.register_fake("kernelgate::servers_linear", _fake, lib=_library)
