"""vLLM's own routers and runner, with torch code in place of its top-k kernels."""

from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.eplb.eplb_state import EplbLayerState
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

from kernelgate.ops.experts import op, top_k
from kernelgate.ops.integrations.vllm import plugin

from . import test_vllm_experts
from .mixtures import EXPERTS, HIDDEN, TOP_K, load_random
from .test_vllm import _new_process, _worker, batch, configure, load, starts_early  # noqa: F401
from .test_vllm_experts import _launches, mixture, replace_top_k  # noqa: F401

AGREE = "kernelgate: 1 routers agree with vLLM's top-k."
LEFT = "kernelgate: 0 routers agree with vLLM's top-k; leaves 1 to vLLM, as "
BIASED = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
MISREADINGS = {
    "ties to the higher id": lambda bias, **_: {"bias": bias + torch.arange(len(bias)) * 1e-6},
    "no bias": lambda **_: {"bias": None},
    "the bias in the weights": lambda scores, bias, **_: {"scores": scores + bias, "bias": None},
    "no factor": lambda **_: {"factor": 1.0},
    "no renormalising": lambda **_: {"renormalize": False},
    "no padding": lambda **_: {"padding": None},
}


@pytest.fixture
def runner(mixture, monkeypatch):  # noqa: F811
    """Loads a model, and returns what holds its router and experts. A `bias` starts as zeros, as a dummy one does."""
    models = []
    monkeypatch.setattr(test_vllm_experts, "load", lambda config: models.append(load(config)) or models[-1])

    def make(bias=None, **options):
        if bias:
            options["e_score_correction_bias"] = torch.nn.Parameter(torch.zeros(EXPERTS, dtype=bias))
        monkeypatch.setattr(test_vllm_experts, "SIZES", test_vllm_experts.SIZES | options)  # not all are JSON
        mixture()
        return models[-1].blocks[-1]

    return make


@pytest.fixture
def choices(monkeypatch):
    """Our top-k's calls."""
    calls, choose = [], top_k.choose

    def record(logits, rule, padding, overlap):
        weights, ids = choose(logits, rule, padding, overlap)
        calls.append(SimpleNamespace(ids=ids, overlap=overlap))
        return weights, ids

    monkeypatch.setattr(top_k, "choose", record)
    return calls


def is_ours(router, choices, tokens=4, indices=None):
    """The result must be vLLM's, whoever computes it."""
    x, logits, before = batch(tokens), torch.randn(tokens, EXPERTS), len(choices)
    with override_forward_context(ForwardContext({}, {}, {}, is_padding=torch.arange(40) % 3 == 1)):
        weights, ids = router.select_experts(x, logits, indices)
        their_weights, their_ids = type(router)._compute_routing(router, x, logits, indices)
    torch.testing.assert_close(ids, their_ids)
    torch.testing.assert_close(weights[ids >= 0], their_weights[ids >= 0])
    return len(choices) > before


@pytest.mark.parametrize(
    "options",
    [{}, {"renormalize": False}, {"scoring_func": "sigmoid"}, BIASED | {"bias": torch.float32}],
    ids=str,
)
def test_small_batches_are_routed_by_us(options, runner, choices, log):
    router = runner(**options).router
    assert log()[1] == AGREE
    for bias in router.parameters():
        bias.normal_()  # as a reload does
    assert [is_ours(router, choices, tokens) for tokens in (1, 32, 33)] == [True, True, False]
    assert not is_ours(router, choices, indices=torch.int64)


def test_the_experts_and_the_capture_hook_get_our_very_ids(runner, choices, monkeypatch):
    """A copy would not let the experts' kernel start early."""
    block, seen, run = runner(), [], op._run
    load_random(block.routed_experts)
    monkeypatch.setattr(op, "_run", lambda x, w, ids, *more: seen.append(ids) or run(x, w, ids, *more))
    block.router.set_capture_fn(seen.append)
    with override_forward_context(ForwardContext({}, {}, {})):
        block._forward_impl(batch(3, width=HIDDEN), torch.randn(3, EXPERTS), None)
    assert [ids is choices[-1].ids for ids in seen] == [True, True]
    assert choices[-1].overlap


def test_the_check_at_load_calls_no_hook_and_keeps_the_bias(runner):
    router, seen = FusedTopKBiasRouter(TOP_K, EXPERTS, torch.zeros(EXPERTS)), []
    router.set_capture_fn(seen.append)
    assert "_compute_routing" in vars(runner(router=router).router)
    assert not seen
    assert router.capture_fn
    assert not router.e_score_correction_bias.any()


def test_no_kernel_overlaps_it_in_a_hand_tuned_model(runner, choices, monkeypatch):
    monkeypatch.setattr(plugin, "_is_hand_tuned", lambda model: True)
    assert is_ours(runner().router, choices)
    assert not choices[-1].overlap


@pytest.mark.parametrize("fault", MISREADINGS)
def test_a_top_k_that_computes_otherwise_is_left(fault, runner, choices, monkeypatch, log):
    replace_top_k(monkeypatch, MISREADINGS[fault])
    router = runner(bias=torch.float32, **BIASED).router
    assert log()[1] == f"{LEFT}their top-k gives other results than ours."
    assert not is_ours(router, choices)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}, "they are GroupedTopKRouters"),
        ({"custom_routing_function": print}, "they are CustomRoutingRouters"),
        ({"bias": torch.float32, "scoring_func": "sqrtsoftplus"}, "they score by sqrtsoftplus"),
        ({"bias": torch.float32}, "the softmax has a bias"),
        ({"bias": torch.bfloat16} | BIASED, "the bias is not one FP32 number for each expert"),
        ({"router": FusedTopKRouter(TOP_K, EXPERTS, eplb_state=EplbLayerState())}, "EPLB is enabled"),
        (
            {"router": FusedTopKBiasRouter(TOP_K, EXPERTS, num_fused_shared_experts=1)},
            "they add shared experts",
        ),
        (
            {"router": FusedTopKBiasRouter(TOP_K, EXPERTS, hash_indices_table=torch.zeros(9, TOP_K))},
            "they look at the tokens' ids",
        ),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_other_routers_are_left_with_the_reason(options, reason, runner, log):
    assert "_compute_routing" not in vars(runner(**options).router)
    assert log()[1] == f"{LEFT}{reason}."


def test_simulated_routing_is_left(runner, monkeypatch, log):
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    runner()
    assert log()[1] == f"{LEFT}they are RoutingSimulatorRouters."


def test_the_torch_backend_leaves_the_router_with_its_experts(runner, choices, monkeypatch):
    monkeypatch.setenv("KERNELGATE_FP8_BACKEND", "torch")
    assert not is_ours(runner().router, choices)


def test_a_call_whose_experts_go_back_to_vllm_keeps_its_top_k(runner, choices):
    block = runner()
    block.routed_experts.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
    assert not is_ours(block.router, choices)


@pytest.mark.parametrize(
    ("options", "is_early"),
    [
        ({}, True),
        ({"apply_router_weight_on_input": True}, False),
        ({"shared_experts": torch.nn.Identity()}, False),
    ],
    ids=["all ours", "vLLM's experts", "a shared expert"],
)
def test_kernels_start_early_only_where_none_of_vllms_runs_the_mixture(options, is_early, runner, hopper):
    runner(**options)
    assert (starts_early(), hopper) == (is_early, [] if is_early else [False])


def test_no_kernel_starts_early_beside_vllms_top_k(runner, monkeypatch):
    replace_top_k(monkeypatch, MISREADINGS["no renormalising"])
    runner()
    assert not starts_early()
