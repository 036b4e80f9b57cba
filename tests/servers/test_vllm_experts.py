"""vLLM's own mixture layer, methods and modular kernel, with torch code in place of each launch on a GPU."""

from functools import partial

import pytest
import torch
from torch import nn
from vllm import ModelRegistry, _custom_ops
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts, modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import FlashInferExperts
from vllm.model_executor.layers.fused_moe.experts.triton_cutlass_moe import TritonOrCutlassExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as compressed_fp8,
)
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from . import mixtures
from .layouts import BLOCKS, E4M3, SERVED
from .mixtures import DIFFERS, EXPERTS, HIDDEN, INNER, LAYOUTS, MISREADINGS, TOP_K, gelu, gpt_oss, silu
from .test_vllm import ThreeLayers, _new_process, _worker, configure, load  # noqa: F401

AGREE = "kernelgate: 1 layers agree with vLLM's kernels"
LEFT = "kernelgate: 0 layers agree with vLLM's kernels; leaves 1 to vLLM, as "
SIZES = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INNER}
TRITON = Fp8MoeBackend.TRITON, triton_moe.TritonExperts
OPENAI = {"swiglu_limit": 3.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
CUDA_ACTIVATIONS = {
    "silu_and_mul": silu,
    "gelu_and_mul": gelu,
    "gelu_tanh_and_mul": partial(gelu, approximate="tanh"),
    "swigluoai_and_mul": partial(gpt_oss, interleaved=True),
    "silu_and_mul_with_clamp": lambda both, limit, alpha, beta: gpt_oss(both, limit, False, alpha, beta),
}


class Mixture(ThreeLayers):
    def __init__(self, vllm_config, prefix=""):
        nn.Module.__init__(self)
        self.blocks = nn.ModuleList(
            FusedMoEFactory(**SIZES | options, quant_config=vllm_config.quant_config, prefix=f"{i}.experts")
            for i, options in enumerate(vllm_config.model_config.hf_config.blocks)
        )


def replace_activation(monkeypatch, name, activation):
    def launch(out, both, *constants):
        out.copy_(activation(both.float(), *constants))

    monkeypatch.setattr(torch.ops._C, name, launch, raising=False)


def assign(ids, _config, _tokens, _top_k, _experts, expert_map, **_):
    return None, ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids]), None


def replace_top_k(monkeypatch, misread=dict):
    """`misread` returns the arguments that it changes."""

    def launch(score, weights, ids, _, logits, renormalize, bias=None, factor=1.0, is_padding=None):
        scores = score(logits.float())
        given = {"scores": scores, "renormalize": renormalize, "bias": bias, "factor": factor}
        given |= {"padding": is_padding, "top_k": ids.shape[1]}
        for out, result in zip((weights, ids), mixtures.top_k(**given | misread(**given)), strict=True):
            out.copy_(result)

    monkeypatch.setattr(_custom_ops, "topk_softmax", partial(launch, partial(torch.softmax, dim=1)))
    monkeypatch.setattr(_custom_ops, "topk_sigmoid", partial(launch, torch.sigmoid))


@pytest.fixture(autouse=True)
def _launches(monkeypatch):
    replace_top_k(monkeypatch)
    for name, activation in CUDA_ACTIVATIONS.items():
        replace_activation(monkeypatch, name, activation)
    for module in (no_dp_ep, triton_moe):  # the grouped product rounds its own inputs
        monkeypatch.setattr(module, "moe_kernel_quantize_input", lambda x, *_, **__: (x, None))
    monkeypatch.setattr(triton_moe, "_prepare_expert_assignment", assign)
    monkeypatch.setattr(triton_moe, "is_deep_gemm_e8m0_used", lambda: True)  # so the activation is a launch
    for name in ("try_get_optimal_moe_config", "get_moe_configs", "masked_amax_scale"):
        monkeypatch.setattr(triton_moe, name, lambda *_, **__: None)
    monkeypatch.setattr(triton_moe.tl, "bfloat16", None, raising=False)
    monkeypatch.setattr(_custom_ops, "moe_sum", lambda rows, out, *_: out.copy_(rows.sum(1)))
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(E4M3), scale))
    ModelRegistry.register_model("Mixture", Mixture)
    init_workspace_manager(torch.device("cpu"))
    with torch.compiler.set_stance("force_eager"):
        yield
    reset_workspace_manager()


@pytest.fixture
def mixture(monkeypatch, configure, hopper):  # noqa: F811
    """Loads a model, and returns its last layer. `misread` is one of MISREADINGS."""

    def make(layout=BLOCKS, misread=dict, backend=TRITON, change=lambda config: None, before=(), **options):
        def launch(x, codes, out, _x_scales, scales, weights, _order, ids, *_, B_bias, **__):
            given = {"codes": codes, "scales": scales, "bias": B_bias, "ids": ids, "weights": weights}
            mixtures.grouped_product(x, out, **given | misread(**given))

        monkeypatch.setattr(triton_moe, "invoke_fused_moe_triton_kernel", launch)
        for method in (fp8, compressed_fp8):
            monkeypatch.setattr(method, "select_fp8_moe_backend", lambda **_: backend)
        config = configure(
            layout, architectures=["Mixture"], num_local_experts=EXPERTS, blocks=[*before, options]
        )
        change(config)
        return [module for module in load(config).modules() if isinstance(module, RoutedExperts)][-1]

    return make


@pytest.fixture
def second_of_two_gpus(monkeypatch):
    """With expert parallelism."""
    sizes = FusedMoEParallelConfig.make_no_parallel()
    sizes.use_ep, sizes.ep_size, sizes.ep_rank = True, 2, 1
    monkeypatch.setattr(FusedMoEParallelConfig, "make", lambda *_, **__: sizes)


def calls_of_ours(layer, tokens=(1, 32, 33), **expected):
    return [mixtures.calls_of_ours(layer, layer.forward_modular, count, **expected) for count in tokens]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_batches_of_experts_are_served(layout, mixture, log):
    layer = mixture(LAYOUTS[layout])
    assert log()[0].startswith(AGREE)
    assert calls_of_ours(layer) == [1, 1, 0]
    assert log()[2:] == ["kernelgate: serves 1 FP8 experts' layers up to 32 tokens."]


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu", "swiglu_limit": 2.0}, gelu),  # vLLM clamps no GELU
        ({"activation": "gelu_tanh"}, CUDA_ACTIVATIONS["gelu_tanh_and_mul"]),
        ({"swiglu_limit": 2.0, "has_bias": True}, partial(silu, limit=2.0)),
        ({"activation": "swigluoai", "has_bias": True}, partial(gpt_oss, interleaved=True)),
        ({"activation": "swigluoai_uninterleave"} | OPENAI, partial(gpt_oss, limit=3.0)),
        ({"routed_scaling_factor": 2.5}, silu),  # the router applies it
    ],
    ids=lambda given: str(given) if isinstance(given, dict) else "",
)
def test_activations_clamps_and_biases(options, activation, mixture):
    assert calls_of_ours(mixture(**options), activation=activation) == [1, 1, 0]


@pytest.mark.parametrize(("placement", "held"), [("linear", range(4, 8)), ("round_robin", range(1, 8, 2))])
def test_only_this_gpus_experts_count(placement, held, mixture, second_of_two_gpus):
    def place(config):
        config.parallel_config.expert_placement_strategy = placement

    layer = mixture(SERVED["channels"], change=place, num_expert_group=2)
    assert calls_of_ours(layer, held=held) == [1, 1, 0]


def test_a_kernel_that_chooses_between_two_others_is_served(mixture, monkeypatch):
    monkeypatch.setattr(
        TritonOrCutlassExperts, "_select_experts_impl", lambda both, *_: both.fallback_experts
    )
    layer = mixture(SERVED["channels"], backend=(Fp8MoeBackend.VLLM_CUTLASS, TritonOrCutlassExperts))
    assert calls_of_ours(layer) == [1, 1, 0]


@pytest.mark.parametrize("fault", MISREADINGS)
def test_a_kernel_that_reads_its_arguments_otherwise_is_left(fault, mixture, second_of_two_gpus, log):
    mixture(misread=MISREADINGS[fault], has_bias=True)
    assert log() == [f"{LEFT}{DIFFERS}."]


@pytest.mark.parametrize("activation", [gelu, partial(silu, limit=10.0)], ids=["GELU", "a clamp"])
def test_each_kind_of_layer_is_probed_for_its_activation(activation, mixture, monkeypatch, log):
    replace_activation(monkeypatch, "silu_and_mul", activation)
    mixture(before=[{"activation": "gelu"}, {}])
    assert log()[0].startswith(f"{AGREE}; leaves 2 to vLLM, as {DIFFERS}")


def test_a_kernel_that_runs_the_shared_experts_is_left(mixture, monkeypatch, log):
    def finalize(_kernel, output, *_, shared_experts, shared_experts_input):
        return output + shared_experts(shared_experts_input)

    monkeypatch.setattr(modular_kernel.FusedMoEKernelModularImpl, "_finalize", finalize)
    mixture()
    assert log() == [f"{LEFT}their experts' kernel runs the shared experts too."]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"apply_router_weight_on_input": True}, "inputs are weighted"),
        ({"activation": "swiglustep"}, "an activation or a clamp that ours do not"),
        ({"activation": "swigluoai_uninterleave"} | OPENAI | {"swiglu_alpha": 1.5}, "an activation"),
        ({"layout": mixtures.TENSORS | {"activation_scheme": "static"}}, "static scales"),
        ({"layout": mixtures.SMALL_BLOCKS}, "not for 128×128 blocks, rows or tensors"),
        ({"backend": (Fp8MoeBackend.FLASHINFER_CUTLASS, FlashInferExperts)}, "use FlashInferExperts"),
        (
            {"change": lambda config: setattr(config.kernel_config, "moe_backend", "triton")},
            "backend is triton",
        ),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_other_experts_are_left_with_the_reason(options, reason, mixture, log):
    mixture(**options)
    assert log()[0].startswith(LEFT)
    assert reason in log()[0]


def test_a_hook_that_is_added_after_loading_takes_the_calls_back(mixture):
    layer = mixture()
    experts = layer.quant_method.moe_kernel.fused_experts
    experts.post_gemm2_hook, experts._uses_post_gemm2_hook = print, lambda tokens: False
    assert calls_of_ours(layer, [2]) == [0]
