"""One comparison of a screen."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Output = torch.Tensor | Sequence[Any] | Mapping[Any, Any] | None


@dataclass(frozen=True, kw_only=True)
class Case:
    """Both functions are called as `function(*inputs(), *weights)`, each on its own copy of the arguments.

    They return a tensor, or tuples and dicts of tensors, or nothing if they work in place.
    """

    name: str
    inputs: Callable[[], Sequence[torch.Tensor]]
    """Makes new random tensors on the device, of the same shapes each time. The gate seeds torch."""
    reference: Callable[..., Output]
    candidate: Callable[..., Output]
    tolerance: float | Callable[..., torch.Tensor | float] | None = None
    """None is bit for bit. A number is the error allowed, as a share of the largest expected value.
    A function, called as `tolerance(expected, *inputs, *weights)`, returns the absolute error allowed."""
    weights: Sequence[Any] = ()
    """Arguments that stay the same. An object that has a `clone()` is copied by it."""
    scratch: Sequence[int] = ()
    """The positions, counted from 0, of arguments that the candidate may leave in any state."""
    special_values: bool | float = False
    """Also try NaN, infinities, signed zeros, subnormals and extremes in the inputs.
    A number is the magnitude of the extremes, where the kernel does not take its dtype's largest."""
    claim: str = "candidate against reference"
    """Cases with one claim are counted together, and the policy's speed limits go by it."""
    timed: bool = True
    calls: int = 0
    """Calls a token, from which the screen projects milliseconds a token."""
    bytes_read: int = 0
    """The least that either function must read from memory, to tell when a cold time is impossible."""

    @property
    def title(self) -> str:
        return f"{self.claim}, {self.name}"
