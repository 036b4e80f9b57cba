"""Made-up values for a server's layer, on which its kernel and ours must agree.

The loaded values will not do. They may be zeros, or all scales may be equal, until the server loads others.
"""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from kernelgate.ops.formats.fp4_tiles import FP4Tiles
from kernelgate.ops.formats.fp8 import E4M3

# Of each output column. Hopper's FP8 units keep few bits of a long sum, which can cost a server's kernel several
# percent. A weight or a scale that is read from the wrong place costs about as much as the column itself.
MOST_ERROR = 0.1
_CODES_BELOW_TWO = 0xBF  # a mask that clears the top bit of the exponent, and so also every NaN
_TYPICAL_E2M1 = 4
_E8M0_OF_ONE = 127
_PROBED_E4M3, _TYPICAL_E4M3 = range(0x60, 0x78), 128  # the bytes of 32 to 240


def batches(most_tokens: int) -> tuple[int, ...]:
    """For our kernel. The server's gets them all at once, so it needs none for small batches, which it may compile."""
    return 1, most_tokens - 1, most_tokens


def powers_around(size: float) -> range:
    """The exponents of three neighbouring powers of two. With a wider range, a few experts would drown the others."""
    middle = round(math.log2(size))
    return range(middle - 1, middle + 2)


class Probe:
    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(0)  # the server's own is left as it was

    def weight(self, like: torch.Tensor) -> torch.Tensor:
        values = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        if like.dtype != E4M3:
            return values.normal_(std=2.0**-6, generator=self.generator)
        values.view(torch.uint8).random_(generator=self.generator).bitwise_and_(_CODES_BELOW_TWO)
        return values

    def scales(self, like: torch.Tensor, exponents: range = range(-10, -3)) -> torch.Tensor:
        """Powers of two, which a kernel that rounds its scales to them leaves as they are."""
        values = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        return values.random_(exponents.start, exponents.stop, generator=self.generator).exp2_()

    def fill_tiles(self, w: FP4Tiles, size: float) -> None:
        """With codes and scales whose values are about that large."""
        size /= _TYPICAL_E2M1
        w.packed.random_(generator=self.generator)
        if w.global_scales is None:
            scales, offset = powers_around(size), _E8M0_OF_ONE
        else:
            scales, offset = _PROBED_E4M3, w.tiling.scale_offset
            held = size / _TYPICAL_E4M3 / w.tiling.global_factor
            w.global_scales.copy_(self.scales(w.global_scales, powers_around(held)))
        w.scales.random_(scales.start + offset, scales.stop + offset, generator=self.generator)

    def activations(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Each is ±1, and so loses nothing to a kernel that rounds it to FP8."""
        values = torch.empty(shape, dtype=dtype, device=self.generator.device)
        return values.random_(2, generator=self.generator).mul_(2).sub_(1)

    def eighths(self, *shape: int, most: int) -> torch.Tensor:
        """Multiples of 1/8, which every float holds. A router's scores are then equal, or far enough apart."""
        values = torch.empty(shape, dtype=torch.float32, device=self.generator.device)
        return values.random_(-most, most + 1, generator=self.generator).div_(8)

    def routing(self, tokens: int, held_here: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A router's weights and ids. The weights differ, so that one which goes to another expert shows.

        `held_here` marks this GPU's experts. Each token chooses at least one of them, or its result would be zero.
        """
        scores, weights = self._uniform(tokens, len(held_here)), self._uniform(tokens, top_k) + 0.25
        first_choice = (self._uniform(*scores.shape) + held_here.to(scores.device)).argmax(1, keepdim=True)
        return weights, scores.scatter_(1, first_choice, 1.0).topk(top_k).indices.int()

    def _uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, dtype=torch.float32, generator=self.generator, device=self.generator.device)


def with_values(layer: nn.Module, tensors: Mapping[str, torch.Tensor]) -> nn.Module:
    """A shallow copy. The layer itself is never written to, since other processes may share its memory."""
    twin = copy.copy(layer)
    twin._parameters, twin._buffers = dict(layer._parameters), dict(layer._buffers)
    for name, values in tensors.items():
        parameter = nn.Parameter(values, requires_grad=False)
        vars(parameter).update(vars(getattr(layer, name)))  # servers note a tensor's layout on it
        setattr(twin, name, parameter)
    return twin


def agree(ours: torch.Tensor, theirs: object, token_sizes: torch.Tensor | float = 1.0) -> bool:
    """Dividing by `token_sizes` lets all tokens count alike, where a few would otherwise decide."""
    if not isinstance(theirs, torch.Tensor) or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    return bool(_close_columns(ours.float() / token_sizes, theirs.float() / token_sizes).all())


def difference(ours: torch.Tensor, theirs: object, sizes: Sequence[int]) -> str:
    """For the log, of results that do not agree. It tells a wrong order from a wrong factor or one wrong batch."""
    if not isinstance(theirs, torch.Tensor):
        return f"its result is a {type(theirs).__name__}"
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return f"its result is {theirs.dtype} {list(theirs.shape)}, and ours {ours.dtype} {list(ours.shape)}"
    ours, theirs = ours.float(), theirs.float()
    columns = (~_close_columns(ours, theirs)).nonzero().flatten().tolist()
    parts = zip(ours.split(list(sizes)), theirs.split(list(sizes)), strict=True)
    errors = ", ".join(f"{(a - b).norm() / b.norm():.0%} at batch {len(a)}" for a, b in parts)
    return (
        f"{len(columns)} columns differ from column {columns[0]} on, the error is {errors},"
        f" and our result's norm is {ours.norm():.3g} against {theirs.norm():.3g}"
    )


def _close_columns(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    close: torch.Tensor = (ours - theirs).norm(dim=0) <= MOST_ERROR * ours.norm(dim=0)
    return close
