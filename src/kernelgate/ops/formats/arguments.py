"""What the prepared weights' methods refuse. A tensor would accept it, and the kernels would then misread the bytes."""

from numbers import Integral

import torch

Index = int | slice | list[int] | torch.Tensor


def moved(tensor: torch.Tensor, device: torch.device | str, copy: bool) -> torch.Tensor:
    if isinstance(device, (torch.dtype, torch.Tensor)):
        raise TypeError(
            "A prepared weight has no dtype to change, since it computes in x's. "
            "Pass a device to .to(), or call .dequantize(dtype) for its values."
        )
    return tensor.to(device, copy=copy)


def indexed(tensor: torch.Tensor, index: Index) -> torch.Tensor:
    """Along the first axis alone. The result is a matrix or a stack."""
    if isinstance(index, (int, slice, list, torch.Tensor, Integral)):
        part = tensor[index]
        if part.dim() in (2, 3) and part.numel():
            return part
    raise IndexError(
        "A prepared weight gives one or more of its experts, or a slice of a 4-bit matrix's rows. "
        "For any other part, index the codes and scales before you prepare them."
    )
