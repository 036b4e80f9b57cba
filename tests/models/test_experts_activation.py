"""The experts' kernel runs only while it computes what the module's own activation does."""

import copy

import pytest
import torch
import torch.nn.functional as F

from kernelgate import ops
from kernelgate.ops.routing import count_routes


@pytest.fixture
def model(tiny):
    return tiny("mixtral", num_local_experts=4)


def clamping(experts, name):
    """As models that keep their limit under a name of their own."""

    def gate(self, both):
        gate, up = both.chunk(2, -1)
        limit = getattr(self, name)
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    experts.__class__ = type("Clamping", (type(experts),), {"_apply_gate": gate})
    setattr(experts, name, 0.2)


def routes_if_right(experts, call=None):
    x, ids, weights = torch.randn(5, 128), torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)
    up, down = (stack.dequantize()[ids] for stack in (experts.gate_up_proj, experts.down_proj))
    hidden = experts._apply_gate(torch.einsum("th,tknh->tkn", x, up))
    with count_routes() as routes:
        y = (call or experts)(x, ids, weights)
    torch.testing.assert_close(y, torch.einsum("tki,tkhi,tk->th", hidden, down, weights))
    return set(routes)


@pytest.mark.parametrize("name", ["limit", "swiglu_limit"])
def test_a_limit_is_found_under_any_name_and_may_change(name, model):
    clamping(experts := model.model.layers[0].mlp.experts, name)
    ops.accelerate(model, fp8=True)
    assert routes_if_right(experts) == {"experts"}
    setattr(experts, name, 0.05)
    assert routes_if_right(experts) == {"experts"}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_new_activation_or_a_hook_on_it_takes_effect(compiled, model):
    ops.accelerate(model, fp8=True)
    experts = copy.deepcopy(model).model.layers[0].mlp.experts
    call = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiled else experts
    assert routes_if_right(experts, call) == {"experts"}
    experts.act_fn = torch.nn.ReLU()
    assert "experts" not in routes_if_right(experts, call)
    experts.act_fn = torch.nn.GELU()
    assert routes_if_right(experts) == {"experts"}
    experts.act_fn.register_forward_hook(lambda *given: 2 * given[-1])
    assert "experts" not in routes_if_right(experts)


def test_the_report_says_where_the_kernel_lacks_the_activation(model):
    (experts := model.model.layers[0].mlp.experts).act_fn = torch.nn.ReLU()
    decision = ops.accelerate(model, fp8=True).fp8["model.layers.0.mlp.experts"]
    assert routes_if_right(experts) == {decision.route}
    assert "one at a time" in decision.reason
