"""vLLM's loaders, configs, linear layers and FP8 methods, with the plugin registered as vLLM registers it."""

import gc
import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from vllm import ModelRegistry, _custom_ops, envs
from vllm.compilation.passes import inductor_pass
from vllm.config import (
    CompilationConfig,
    CompilationMode,
    DeviceConfig,
    LoadConfig,
    LoRAConfig,
    ModelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.config.utils import Range
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.fp8 import cutlass
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import DummyModelLoader, get_model
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.plugins import load_general_plugins

from kernelgate.ops.integrations.serving import weight_formats
from kernelgate.ops.integrations.vllm import compilation, plugin
from kernelgate.ops.routing import Decision, count_routes

from .layouts import BLOCKS, SERVED, STATIC, error, load_random, run, values

WIDTH = 256
AGREE = "kernelgate: 3 layers agree with vLLM's kernels"


class ThreeLayers(nn.Module):
    def __init__(self, vllm_config, prefix=""):
        super().__init__()
        quantized = {"quant_config": vllm_config.quant_config}
        self.up = MergedColumnParallelLinear(WIDTH, [WIDTH, WIDTH], bias=True, prefix="up", **quantized)
        self.down = RowParallelLinear(2 * WIDTH, WIDTH, bias=False, prefix="down", **quantized)
        self.square = ReplicatedLinear(WIDTH, WIDTH, bias=False, prefix="square", **quantized)

    def forward(self, input_ids, positions): ...

    def embed_input_ids(self, input_ids): ...

    def compute_logits(self, hidden_states): ...


def scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    y = values(a, scale_a) @ values(b.t(), scale_b if scale_b.shape[-1] == 1 else scale_b.t()).t()
    return (y if bias is None else y + bias).to(out_dtype)


def hoppers_kernel(config, **_):
    in_blocks = config.activation_quant_key.scale.group_shape.is_per_group()
    return cutlass.CutlassFp8BlockLinearKernel if in_blocks else cutlass.CutlassFp8LinearKernel


@pytest.fixture(scope="module", autouse=True)
def _worker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(kernels, "choose_scaled_mm_linear_kernel", hoppers_kernel)
        for kernel in (cutlass.CutlassFp8BlockLinearKernel, cutlass.CutlassFp8LinearKernel):
            patch.setattr(kernel, "is_supported", classmethod(lambda *_: (True, None)))
        patch.setattr(QuantFP8, "forward_cuda", QuantFP8.forward_native)
        patch.setattr(QuantFP8, "maybe_compile", lambda _, function, **__: function)
        patch.setattr(_custom_ops, "cutlass_scaled_mm", scaled_mm)
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        patch.setattr(gc, "collect", lambda *_: 0)  # each load calls it twice, at a second each
        load_general_plugins()
        ModelRegistry.register_model("ThreeLayers", ThreeLayers)
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            store = tmp_path_factory.mktemp("group") / "store"
            init_distributed_environment(1, 0, f"file://{store}", 0, backend="gloo")
            initialize_model_parallel()
        yield
        destroy_model_parallel()  # another module may use this fixture next


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(compilation, "_served", [])
    monkeypatch.setattr(compilation, "_starts_early", [])


@pytest.fixture
def configure(tmp_path):
    def configure(layout=BLOCKS, mode=CompilationMode.VLLM_COMPILE, options=None, **model):
        settings = {"architectures": ["ThreeLayers"], "model_type": "llama", "quantization_config": layout}
        (tmp_path / "config.json").write_text(json.dumps(settings | model))
        return VllmConfig(
            model_config=ModelConfig(
                str(tmp_path), dtype="bfloat16", skip_tokenizer_init=True, **options or {}
            ),
            device_config=DeviceConfig("cpu"),
            load_config=LoadConfig(load_format="dummy"),
            compilation_config=CompilationConfig(mode=mode, backend="inductor"),
        )

    return configure


def load(config):
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def batch(*tokens, width=WIDTH):
    return torch.randn(*tokens, width, dtype=torch.bfloat16)


def traced(layer, x, largest_batch):
    """As vLLM compiles a model: traced for any batch, and lowered for a range of them."""
    torch.compiler.reset()
    torch._dynamo.mark_dynamic(x, 0)
    with inductor_pass.pass_context(Range(start=1, end=largest_batch)):
        return run(torch.compile(lambda x: layer(x), fullgraph=True, backend="aot_eager"), x)


@pytest.mark.parametrize("layout", SERVED)
def test_small_batches_are_served_from_vllms_weights_and_others_are_left(layout, configure, hopper, log):
    model = load(configure(SERVED[layout]))
    assert log() == [f"{AGREE}."]
    for tokens, calls, limit in ((1,), 1, 0.003), ((2, 16), 1, 0.003), ((33,), 0, 0.04):
        for layer in model.children():
            weight = load_random(layer)
            x = batch(*tokens, width=layer.input_size)
            y, taken = run(layer, x)
            assert taken == calls
            assert error(y, x, weight, layer.bias) < limit
    assert log()[1:] == ["kernelgate: serves 3 FP8 layers up to 32 tokens."]


def test_the_check_at_load_leaves_weights_and_random_numbers_as_they_were(configure, hopper, monkeypatch):
    def state():
        torch.manual_seed(0)
        return [*load(configure()).state_dict().values(), torch.rand(1)]

    checked = state()
    monkeypatch.setattr(plugin, "_serve", lambda *_: None)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(checked, state(), strict=True))


def test_each_range_of_batches_is_compiled_with_one_kernel(configure, hopper):
    config = configure()
    before = config.compilation_config.compile_ranges_endpoints
    layer = load(config).up
    assert config.compilation_config.compile_ranges_endpoints == [32, *before]
    weight = load_random(layer)
    for x, largest_batch, calls, limit in (
        (batch(4), 32, 1, 0.003),
        (batch(4), 2048, 0, 0.04),
        (batch(4, 1), 32, 1, 0.003),
        (batch(4, 2), 32, 0, 0.04),  # up to 64 rows
    ):
        y, taken = traced(layer, x, largest_batch)
        assert taken == calls
        assert error(y, x, weight, layer.bias) < limit


def test_the_log_counts_only_layers_that_our_kernel_ran(configure, hopper, log):
    model = load(configure())
    for _ in range(3):
        model.up(batch(4))
        model.square(batch(4, 16))  # a row for each head
    assert log()[1:] == ["kernelgate: serves 1 FP8 layers up to 32 tokens; 2 more have had no such call."]


def test_a_model_that_is_not_compiled_is_served_and_gets_unrounded_activations(configure, hopper, log):
    layer = load(configure(mode=CompilationMode.NONE)).down
    assert log() == [f"{AGREE}; no kernel starts early, as vLLM does not compile the model."]
    assert get_input_quant_key(layer) is None
    weight, x = load_random(layer), batch(2, width=2 * WIDTH)
    assert run(layer, x)[1] == 1
    kernel = layer.quant_method.fp8_linear
    y, taken = run(
        layer, QuantizedActivation(*kernel.quant_fp8(x), x.dtype, x.shape, kernel.input_quant_key())
    )
    assert taken == 0
    assert error(y, x, weight) < 0.04


def test_a_loader_with_its_own_load_model_is_served_once(configure, hopper, log):
    class Delegating(DummyModelLoader):
        def load_model(self, vllm_config, model_config, prefix=""):
            return DummyModelLoader(self.load_config).load_model(vllm_config, model_config, prefix)

    class Direct(DummyModelLoader):
        def load_model(self, vllm_config, model_config, prefix=""):
            return BaseModelLoader.load_model(self, vllm_config, model_config, prefix)

    for loader in (Delegating, Direct):
        with set_current_vllm_config(config := configure()):
            model = loader(config.load_config).load_model(config, config.model_config)
        assert run(model.up, batch(1))[1] == 1
    assert log() == [f"{AGREE}."] * 2


class WithHead(ThreeLayers):
    def __init__(self, vllm_config, prefix=""):
        super().__init__(vllm_config, prefix)
        self.lm_head = ParallelLMHead(300, WIDTH, bias=True)


def test_the_head_is_served_where_the_table_admits_it(configure, hopper, log, monkeypatch):
    ModelRegistry.register_model("WithHead", WithHead)
    calls = []
    monkeypatch.setattr(weight_formats.bf16, "decide", lambda *_: Decision("cutedsl", "as on Hopper"))
    monkeypatch.setattr(
        weight_formats.bf16, "bf16_linear", lambda *given: calls.append(given) or F.linear(*given)
    )
    with set_current_vllm_config(config := configure(architectures=["WithHead"])):
        head, logits = load(config).lm_head, LogitsProcessor(300)
    assert log() == ["kernelgate: 4 layers agree with vLLM's kernels."]
    head.weight.normal_(), head.bias.normal_(), calls.clear()
    for x in (batch(1), batch(32), batch(33)):
        expected = F.linear(x, head.weight, head.bias)[:, :300]
        torch.testing.assert_close(logits(head, x, head.bias), expected, rtol=0.02, atol=0.2)
    assert [len(x) for x, *_ in calls] == [1, 32]


def starts_early():
    with inductor_pass.pass_context(Range(start=1, end=32)):
        return compilation._graph_starts_early()


def test_kernels_start_early_in_a_compiled_dense_model_on_one_gpu(configure, hopper):
    load(configure())
    assert starts_early()
    assert hopper == []
    load(configure(num_local_experts=8))  # a draft model
    assert not starts_early()
    assert hopper == [False]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda config: setattr(config.parallel_config, "world_size", 2), "the model is on several GPUs"),
        (lambda config: setattr(config, "lora_config", LoRAConfig()), "LoRA is enabled"),
    ],
)
def test_no_kernel_starts_early_among_other_neighbours(change, reason, configure, hopper, log):
    change(config := configure())
    load(config)
    assert log() == [f"{AGREE}; no kernel starts early, as {reason}."]
    assert hopper == [False]
    assert not starts_early()


@pytest.fixture
def unknown(monkeypatch):
    monkeypatch.setattr(plugin, "VLLM", replace(plugin.VLLM, tested=()))


def test_an_unknown_version_is_served_with_no_early_start(unknown, configure, hopper, log):
    layer = load(configure()).up
    assert log() == [f"{AGREE}; no kernel starts early, as vLLM 0.36.0 has not been tested."]
    assert hopper == [False]
    assert not starts_early()
    weight, x = load_random(layer), batch(3)
    y, taken = traced(layer, x, 32)
    assert taken == 1
    assert error(y, x, weight, layer.bias) < 0.003


@pytest.mark.parametrize(
    ("stored", "restored", "left"),
    [
        (
            lambda s: s.t().contiguous(),
            lambda s: s.t(),
            ["2 to vLLM, as their scales", "1 to vLLM, as its kernel"],
        ),
        (torch.reciprocal, torch.reciprocal, ["3 to vLLM, as its kernel gives other results"]),
        (lambda s: s.flip(1), lambda s: s.flip(1), ["3 to vLLM, as its kernel gives other results"]),
        (lambda s: s / 2, lambda s: s * 2, ["3 to vLLM, as its kernel gives other results"]),
    ],
    ids=["transposed", "inverted", "reordered", "halved"],
)
def test_a_changed_scale_layout_is_found_although_all_loaded_scales_are_one(
    stored, restored, left, unknown, configure, hopper, log, monkeypatch
):
    kernel, multiply = (
        cutlass.CutlassFp8BlockLinearKernel,
        cutlass.CutlassFp8BlockLinearKernel.apply_block_scaled_mm,
    )

    def process(_, layer):
        layer.weight_scale_inv.data = stored(torch.ones_like(layer.weight_scale_inv))

    monkeypatch.setattr(kernel, "process_weights_after_loading", process)
    monkeypatch.setattr(
        kernel, "apply_block_scaled_mm", lambda k, A, B, As, Bs: multiply(k, A, B, As, restored(Bs))
    )
    model = load(configure())
    assert all(reason in log()[0] for reason in left)
    assert not any(run(layer, batch(1, width=layer.input_size))[1] for layer in model.children())


def _with_other_arguments(patch):
    apply = Fp8LinearMethod.apply
    patch.setattr(
        Fp8LinearMethod, "apply", lambda self, layer, x, gain=1, bias=None: apply(self, layer, x, bias)
    )


@pytest.mark.parametrize(
    ("plant", "reason"),
    [
        (_with_other_arguments, "Fp8LinearMethod.apply takes other arguments"),
        (lambda patch: patch.delattr(inductor_pass, "pass_context"), "cannot import name 'pass_context'"),
        (lambda patch: patch.setattr(inductor_pass, "PassContext", lambda _: None), "for which batches"),
        (lambda patch: patch.setattr(envs, "compile_factors", dict), "its compile cache would not tell"),
    ],
    ids=["apply", "no pass context", "no range", "cache key"],
)
def test_a_changed_seam_leaves_vllm_working_and_is_logged(
    plant, reason, unknown, configure, hopper, log, monkeypatch
):
    config = configure()
    endpoints = config.compilation_config.compile_ranges_endpoints
    plant(monkeypatch)
    layer = load(config).down
    assert reason in log()[0]
    assert config.compilation_config.compile_ranges_endpoints == endpoints
    weight, x = load_random(layer), batch(1, width=2 * WIDTH)
    y, taken = run(layer, x)
    assert taken == 0
    assert error(y, x, weight) < 0.04


def test_a_vllm_without_the_loaders_seam_still_starts(log, monkeypatch):
    monkeypatch.setattr(plugin, "_serve_after_loading", plugin._serve_after_loading.__wrapped__)
    monkeypatch.delattr(BaseModelLoader, "load_model")
    plugin.register()
    assert log() == ["kernelgate leaves every layer to vLLM: its loaders have no load_model."]


@pytest.mark.parametrize(
    ("part", "name", "value", "reason"),
    [
        ("kernel_config", "linear_backend", "cutlass", "a linear back end was chosen (cutlass)"),
        ("kernel_config", "linear_backend_per_quant", {"fp8_w8a8": "triton"}, "was chosen (triton)"),
        ("compilation_config", "mode", CompilationMode.STOCK_TORCH_COMPILE, "this compilation config"),
        ("compilation_config", "compile_mm_encoder", True, "this compilation config"),
        ("load_config", "use_tqdm_on_load", False, "only on Hopper"),
    ],
)
def test_an_engine_that_it_cannot_serve_is_left_alone(part, name, value, reason, configure, log):
    setattr(getattr(config := configure(), part), name, value)
    with count_routes() as routes:
        load(config).up(batch(1))
    assert reason in log()[0]
    assert not routes


def test_batch_invariant_mode_is_left_alone(configure, hopper, log, monkeypatch):
    config = configure()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    load(config)
    assert "batch-invariant mode" in log()[0]


def test_static_activation_scales_are_left(configure, hopper, log):
    load(configure(STATIC))
    assert "leaves 3 to vLLM, as their activations have static scales" in log()[0]


def test_graphs_with_other_layers_or_another_mode_have_another_compile_cache(configure, hopper):
    def keys(**model):
        compilation._served.clear()
        compilation._starts_early.clear()
        config = configure(**model)
        config.compilation_config.cache_dir = "named"
        load(config)
        return {config.compilation_config.cache_dir, repr(envs.compile_factors())}

    first = keys()
    assert keys() == first
    assert keys(num_local_experts=8).isdisjoint(first)
    assert keys(layout=BLOCKS | {"ignored_layers": ["square"]}).isdisjoint(first)
