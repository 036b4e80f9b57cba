"""Finds the layers of a loaded model that our kernels can serve, whatever their kind, and hands them over."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, Protocol

import torch
from torch import nn

from kernelgate.ops.integrations.serving import tally
from kernelgate.ops.integrations.serving.server import DoesNotFit, Server, reason_of
from kernelgate.ops.native import lookahead


class Kind(Protocol):
    """One kind of a server's layers, such as its linear ones."""

    @property
    def base(self) -> type[nn.Module]:
        """The server's class for them."""

    def check(self, layer: Any) -> None:
        """Raises unless our kernel gives this layer's results. It changes nothing."""

    def serve(self, layer: Any) -> None:
        """From then on, each call that our kernel takes must pass `weight(layer)` to `tally.note`."""

    def weight(self, layer: Any) -> torch.Tensor: ...

    def label(self, layer: Any) -> str:
        """For the log, such as FP8."""

    def most_tokens(self, layer: Any) -> int:
        """The largest batch that our kernel takes."""


def take_calls(layer: Any, apply: Callable[..., Any], activations: torch.dtype) -> None:
    """The layer's method keeps its class, by which the server's models and loaders tell what it is."""
    method = layer.quant_method
    if not hasattr(method, "servers_apply"):
        method.servers_apply, method.apply = method.apply, MethodType(apply, method)
    layer.kernelgate_activations = activations


def is_served(layer: Any, x: Any) -> bool:
    """Not so if x is quantised already, or if the layer only shares its method with one that is served."""
    return isinstance(x, torch.Tensor) and x.dtype == getattr(layer, "kernelgate_activations", None)


def method_of(layer: Any) -> Any:
    """For compressed-tensors, the layer's method only passes calls on to its scheme."""
    name = type(layer.quant_method).__name__
    passes_on = name in ("CompressedTensorsLinearMethod", "CompressedTensorsFusedMoEMethod")
    return layer.scheme if passes_on else layer.quant_method


def name_in_use(layer: Any, name: str, otherwise: str) -> str:
    """Of a tensor that servers keep under either name."""
    return otherwise if getattr(layer, name, None) is None else name


@dataclass(frozen=True)
class Selection:
    server: Server
    fitting: dict[str, tuple[Kind, nn.Module]]  # by name
    left: Counter[str]  # by reason
    examples: dict[str, str]  # of the reasons that have details

    def limits(self) -> dict[str, int]:
        """The largest batch that each fitting layer serves."""
        return {name: kind.most_tokens(layer) for name, (kind, layer) in self.fitting.items()}

    def serve(self, why_not_early: str) -> None:
        """`why_not_early` is for the log, and empty if kernels may start early."""
        expected = {}
        for kind, layer in self.fitting.values():
            kind.serve(layer)
            expected[kind.weight(layer).data_ptr()] = tally.Layer(kind.most_tokens(layer), kind.label(layer))
        tally.expect(self.server.logger, expected)
        name = self.server.name
        parts = [f"{len(self.fitting)} layers agree with {name}'s kernels"]
        for reason, count in self.left.items():
            example = f" ({self.examples[reason]})" if reason in self.examples else ""
            parts.append(f"leaves {count} to {name}, as {reason}{example}")
        if self.fitting and why_not_early:
            parts.append(f"no kernel starts early, as {why_not_early}")
        self.server.logger.info("kernelgate: %s.", "; ".join(parts))


def select(server: Server, model: nn.Module, kinds: Sequence[Kind]) -> Selection:
    lookahead.link_layers(model)  # the routing table admits more layers that look ahead
    selection = Selection(server, {}, Counter(), {})
    for name, layer in model.named_modules():
        if kind := next((kind for kind in kinds if isinstance(layer, kind.base)), None):
            try:
                kind.check(layer)
            except Exception as error:
                selection.left[reason_of(error)] += 1
                if isinstance(error, DoesNotFit) and error.details:
                    selection.examples.setdefault(str(error), f"{name}: {error.details}")
            else:
                selection.fitting[name] = kind, layer
    return selection
