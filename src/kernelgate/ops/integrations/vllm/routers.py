"""The top-k of vLLM's routers, in the calls whose experts we then run.

`_compute_routing` is the step that each of vLLM's routers implements. We replace only that, so the hooks that
`select_experts` calls around it see our choice.
"""

import inspect
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from kernelgate.ops.experts import top_k
from kernelgate.ops.integrations.serving import layers, probes
from kernelgate.ops.integrations.serving.server import DoesNotFit, Server, reason_of
from kernelgate.ops.integrations.serving.tally import MOST_TOKENS
from kernelgate.ops.integrations.vllm.experts import VllmExperts

_PLAIN, _BIASED = (
    "FusedTopKRouter",
    "FusedTopKBiasRouter",
)  # by their exact names, as a subclass is another thing
_ARGUMENTS = ("hidden_states", "router_logits", "indices_type", "input_ids")
_MOST_ERROR = 1e-4  # of a weight, which both compute in FP32


@dataclass(frozen=True)
class Routers:
    server: Server
    fitting: list[tuple[Any, VllmExperts, nn.Module]] = field(default_factory=list)  # each with its experts
    left: Counter[str] = field(default_factory=Counter)  # by reason

    def serve(self, overlap: bool) -> None:
        """`overlap` lets the next kernel start early. A hand-tuned model may call a router before one of its own."""
        for router, experts, layer in self.fitting:
            router._compute_routing = partial(
                _route, router._compute_routing, router, experts, layer, overlap
            )
        if self.fitting or self.left:
            name = self.server.name
            parts = [f"{len(self.fitting)} routers agree with {name}'s top-k"]
            parts += [f"leaves {count} to {name}, as {reason}" for reason, count in self.left.items()]
            self.server.logger.info("kernelgate: %s.", "; ".join(parts))


def are_all_ours(model: nn.Module, routers: Routers) -> bool:
    """Whether a small batch runs none of vLLM's kernels for mixtures. Those of a shared expert count."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    ours = {layer for *_, layer in routers.fitting}
    runners = [(it, own) for it in model.modules() for own in it.children() if isinstance(own, RoutedExperts)]
    return bool(runners) and all(
        own in ours and getattr(it, "_shared_experts", True) is None for it, own in runners
    )


def select(model: nn.Module, selection: layers.Selection) -> Routers:
    """Among the routers of the selected experts. It changes nothing."""
    kinds = {layer: kind for kind, layer in selection.fitting.values() if isinstance(kind, VllmExperts)}
    routers = Routers(selection.server)
    for runner in model.modules():
        for layer in filter(kinds.__contains__, runner.children()):
            try:
                _check(runner.router, layer, kinds[layer].activations)
            except Exception as error:
                routers.left[reason_of(error)] += 1
            else:
                routers.fitting.append((runner.router, kinds[layer], layer))
    return routers


def _route(
    theirs: Any,
    router: Any,
    experts: VllmExperts,
    layer: nn.Module,
    overlap: bool,
    hidden_states: Any,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: torch.Tensor | None = None,
) -> Any:
    if (
        experts.takes_tokens(layer, hidden_states)
        and indices_type in (None, torch.int32)
        and router_logits.dtype in top_k.DTYPES
        and router_logits.shape == (len(hidden_states), router.global_num_experts)
        and not _obstacle(router)
    ):
        return _ours(router, router_logits, overlap)
    return theirs(hidden_states, router_logits, indices_type, input_ids=input_ids)


def _ours(router: Any, logits: torch.Tensor, overlap: bool) -> tuple[torch.Tensor, torch.Tensor]:
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    return top_k.choose(logits, _rule(router), get_moe_padding_mask(len(logits)), overlap)


def _rule(router: Any) -> top_k.Rule:
    """Looked up at each call, since a reload may replace the bias."""
    rule = top_k.Rule(router.top_k, bool(router.renormalize), router.scoring_func == "sigmoid")
    if type(router).__name__ == _PLAIN:
        return rule
    return rule._replace(bias=router.e_score_correction_bias, factor=router.routed_scaling_factor)


def _obstacle(router: Any) -> str:
    if (name := type(router).__name__) not in (_PLAIN, _BIASED):
        return f"they are {name}s"
    if router.scoring_func not in ("softmax", "sigmoid"):
        return f"they score by {router.scoring_func}"
    if router.eplb_state is not None:
        return "EPLB is enabled"
    if name == _BIASED and (router._hash_indices_table is not None or router.bias_vl is not None):
        return "they look at the tokens' ids"
    if name == _BIASED and router.num_fused_shared_experts:
        return "they add shared experts"
    return _rule(router).obstacle(router.global_num_experts)


@torch.no_grad()
def _check(router: Any, layer: Any, activations: torch.dtype) -> None:
    from vllm.forward_context import ForwardContext, override_forward_context

    if obstacle := _obstacle(router):
        raise DoesNotFit(obstacle)
    if tuple(inspect.signature(router._compute_routing).parameters) != _ARGUMENTS:
        raise DoesNotFit("their top-k takes other arguments")
    probe, bias = probes.Probe(layer.w13_weight.device), _rule(router).bias
    values = {} if bias is None else {"e_score_correction_bias": probe.eighths(*bias.shape, most=2)}
    twin: Any = probes.with_values(router, values)
    twin.set_capture_fn(None)
    logits = probe.eighths(MOST_TOKENS, router.global_num_experts, most=32)
    x = probe.activations(MOST_TOKENS, 1, dtype=activations)
    padding = torch.arange(MOST_TOKENS, device=logits.device) % 8 == 7
    with override_forward_context(ForwardContext({}, {}, {}, is_padding=padding)):
        for given in (logits, logits.to(activations)):
            if not _agree(_ours(twin, given, overlap=False), twin.select_experts(x, given)):
                raise DoesNotFit("their top-k gives other results than ours")


def _agree(ours: tuple[torch.Tensor, torch.Tensor], theirs: tuple[torch.Tensor, torch.Tensor]) -> bool:
    """The order of a token's choices does not matter, nor do the weights of padding."""
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return False
    ids, their_ids = ours[1].sort(), theirs[1].sort()
    weights, their_weights = ours[0].gather(1, ids.indices), theirs[0].gather(1, their_ids.indices)
    close = torch.isclose(weights, their_weights, rtol=_MOST_ERROR, atol=0) | (ids.values < 0)
    return torch.equal(ids.values, their_ids.values) and bool(close.all())
