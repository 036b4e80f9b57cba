"""A server's routed experts, whatever their format. vLLM and SGLang call them differently."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from kernelgate.ops.experts.block import Block
from kernelgate.ops.experts.op import decide, moe
from kernelgate.ops.integrations.serving import layers, probes, tally
from kernelgate.ops.integrations.serving.expert_tensors import ExpertTensors, FP8Tensors
from kernelgate.ops.integrations.serving.server import DoesNotFit, reason_of
from kernelgate.ops.integrations.serving.tally import MOST_TOKENS

# How much each projection of a probe magnifies its input. Down's is small so that no result overflows FP16.
_PROBED_GAINS = {"w13": 1.0, "w2": 1 / 16}
# Of the probes' inputs. The first tells activations apart and shows the biases, and the second reaches a clamp.
_PROBED_SIZES = (1, 32)


class Activation(NamedTuple):
    """As `moe` takes it."""

    name: str
    limit: float | None = None
    interleaved: bool = False


class ExpertLayers(ABC):
    """A `Kind` of layer. A subclass says how its server describes such a layer, and how it calls one."""

    arguments: ClassVar[tuple[str, ...]]  # the first ones of the server's `quant_method.apply`

    def __init__(self, base: type[nn.Module], activations: torch.dtype) -> None:
        self.base, self.activations = base, activations
        self._verdicts: dict[object, str] = {}  # for each kind of layer that was probed, why it is left

    @abstractmethod
    def obstacle(self, layer: Any) -> str:
        """Why the server's call may be more than a routed block. A model can bring that about after loading."""

    @abstractmethod
    def activation(self, layer: Any) -> Activation | None:
        """None if `moe` does not have it."""

    @abstractmethod
    def settings(self, layer: Any) -> tuple[object, ...]:
        """All that the server's kernel depends on, beside the tensors. Layers that differ in it are each probed."""

    @abstractmethod
    def held_here(self, layer: Any) -> torch.Tensor:
        """For each id that a router may choose, whether this GPU has that expert."""

    @abstractmethod
    def ours(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`run`, on the routing as the server's kernel would read it."""

    @abstractmethod
    def theirs(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> object:
        """The server's own result, for a copy of a layer that has other tensors."""

    @abstractmethod
    def apply(self, method: Any, *arguments: Any, **options: Any) -> Any:
        """Takes the place of `quant_method.apply`."""

    def tensors(self, layer: Any) -> ExpertTensors:
        """For a layer with no obstacle."""
        return FP8Tensors(layer)

    def probed_ids(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        """What the server's method would be given for this choice of a router."""
        return ids

    def takes(self, layer: Any, x: Any, ids: torch.Tensor) -> bool:
        return self.takes_tokens(layer, x) and ids.dtype in (torch.int32, torch.int64)

    def takes_tokens(self, layer: Any, x: Any) -> bool:
        return (
            not torch.compiler.is_compiling()
            and layers.is_served(layer, x)
            and 0 < len(x) <= MOST_TOKENS
            and not self.obstacle(layer)
        )

    def run(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """The ids count this GPU's experts."""
        tally.note(layer.w13_weight, len(x))
        return moe(x, expert_ids=ids, expert_weights=weights, **self._block(layer)._asdict())

    def _block(self, layer: Any) -> Block:
        """Looked up at each call, since a reload may replace the tensors."""
        activation = self.activation(layer)
        if activation is None:
            raise DoesNotFit("their experts have an activation or a clamp that ours do not")
        tensors = self.tensors(layer)
        stacks = tensors.stack("w13"), tensors.stack("w2")
        biases = tensors.bias("w13"), tensors.bias("w2")
        return Block(*stacks, *biases, activation.name, activation.limit, activation.interleaved)

    def check(self, layer: Any) -> None:
        if obstacle := self.obstacle(layer):
            raise DoesNotFit(obstacle)
        method = layer.quant_method
        if tuple(inspect.signature(method.apply).parameters)[: len(self.arguments)] != self.arguments:
            raise DoesNotFit(f"{type(method).__name__}.apply takes other arguments")
        self._check_layout(layer)
        layout = tuple((name, t.shape, t.stride(), t.dtype) for name, t in layer.named_parameters())
        kind = layout, layer.top_k, self.settings(layer)
        if kind not in self._verdicts:
            self._verdicts[kind] = self._why_results_differ(layer)
        if self._verdicts[kind]:
            raise DoesNotFit(self._verdicts[kind])

    def _check_layout(self, layer: Any) -> None:
        self.tensors(layer).check(self.activations)
        block = self._block(layer)
        experts, hidden, inner = block.down.shape
        if block.up.shape != (experts, 2 * inner, hidden):
            raise DoesNotFit("their experts have no gate, or have been padded or reshaped")
        x = torch.zeros(1, hidden, dtype=self.activations, device=block.up.device)
        decision = decide(x, block.up, None, block.down)
        if decision.route == "torch":
            raise DoesNotFit(decision.reason)

    def _why_results_differ(self, layer: Any) -> str:
        try:
            return "" if self._results_agree(layer) else "its experts' kernel gives other results than ours"
        except Exception as error:
            return reason_of(error)

    @torch.no_grad()
    def _results_agree(self, layer: Any) -> bool:
        probe, tensors, twin = probes.Probe(layer.w13_weight.device), self.tensors(layer), layer
        for projection, gain in _PROBED_GAINS.items():
            twin = probes.with_values(twin, tensors.made_up(projection, probe, gain))
        sizes = probes.batches(MOST_TOKENS)
        tokens, hidden = sum(sizes), tensors.stack("w13").shape[2]
        for size in _PROBED_SIZES:
            x = probe.activations(tokens, hidden, dtype=self.activations) * size
            weights, ids = probe.routing(tokens, self.held_here(layer), layer.top_k)
            call = x, weights, self.probed_ids(layer, ids)
            batches = zip(*(tensor.split(sizes) for tensor in call), strict=True)
            ours = torch.cat([self.ours(twin, *batch) for batch in batches])
            if not probes.agree(ours, self.theirs(twin, *call), ours.float().norm(dim=1, keepdim=True)):
                return False
        return True

    def serve(self, layer: Any) -> None:
        layers.take_calls(layer, self.apply, self.activations)

    def weight(self, layer: Any) -> torch.Tensor:
        weight: torch.Tensor = layer.w13_weight
        return weight

    def label(self, layer: Any) -> str:
        return f"{self.tensors(layer).label} experts'"

    def most_tokens(self, layer: Any) -> int:
        return MOST_TOKENS
