"""vLLM's dense 4-bit layers: its choice of a kernel, its repacking and Humming's, with torch code for each launch.

That code reads the tiles as we do. The true results come from the checkpoint's values, before anything is repacked.
"""

import gc
import json
import weakref
from collections import Counter
from dataclasses import replace

import humming.ops
import pytest
import torch
from torch import nn
from vllm import ModelRegistry, _custom_ops
from vllm.compilation.passes import inductor_pass
from vllm.config import set_current_vllm_config
from vllm.config.quantization import QuantizationConfigArgs
from vllm.config.utils import Range
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.mxfp4 import humming as mxfp4_humming
from vllm.model_executor.kernels.linear.nvfp4 import humming as nvfp4_humming
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_nvfp4
from vllm.model_executor.layers.quantization.online import mxfp4 as online_mxfp4
from vllm.model_executor.layers.quantization.online import nvfp4 as online_nvfp4
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.humming import priority
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import PlatformEnum, current_platform

from kernelgate import ops
from kernelgate.ops.formats.fp4_tiles import TILINGS, borrowed, plain_bias
from kernelgate.ops.integrations.serving.layers import method_of
from kernelgate.ops.linear import fp4_tiled
from kernelgate.ops.routing import count_routes

from .layouts import E4M3, SERVED, error
from .test_vllm import ThreeLayers, _new_process, _worker, batch, configure, load  # noqa: F401
from .test_vllm_fp4 import KERNELS, LAYOUTS, pretend_to_be_hopper, repack

MOST = fp4_tiled.MOST_TOKENS
AGREE = "kernelgate: 3 layers agree with vLLM's kernels."
LEFT = "kernelgate: 0 layers agree with vLLM's kernels; leaves 3 to vLLM, as "
NVFP4, MXFP4 = LAYOUTS["compressed NVFP4"], LAYOUTS["compressed MXFP4"]
_WEIGHTS = NVFP4["config_groups"]["all"]
DENSE = {
    "ModelOpt's NVFP4": LAYOUTS["ModelOpt's NVFP4"],
    "ModelOpt's weight-only NVFP4": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"},
    "compressed NVFP4": NVFP4
    | {
        "config_groups": {"all": _WEIGHTS | {"input_activations": _WEIGHTS["weights"] | {"dynamic": "local"}}}
    },
    "compressed weight-only NVFP4": NVFP4,
    "compressed MXFP4": MXFP4,
}
UNROUNDED = {"quantization_config": QuantizationConfigArgs(linear={"activation": None})}
LOAD_DUMMY_WEIGHTS = DummyModelLoader.load_weights
launches = Counter()


class Padded(ThreeLayers):
    """Humming pads N to 256 and K to 128. Marlin pads one of them to 128."""

    def __init__(self, vllm_config, prefix=""):
        nn.Module.__init__(self)
        quantized = {"quant_config": vllm_config.quant_config}
        self.up = MergedColumnParallelLinear(192, [128, 64], bias=True, prefix="up", **quantized)
        self.down = RowParallelLinear(320, 64, bias=True, skip_bias_add=True, prefix="down", **quantized)
        self.square = ReplicatedLinear(
            128, vllm_config.model_config.hf_config.rows, prefix="square", **quantized
        )


class WithQuantizedHead(ThreeLayers):
    def __init__(self, vllm_config, prefix=""):
        super().__init__(vllm_config, prefix)
        self.lm_head = ParallelLMHead(
            300, 256, bias=True, quant_config=vllm_config.quant_config, prefix="head"
        )


def product(kernel, x, codes, scales, global_scale, bias, rows):
    launches[kernel] += 1
    tiling = TILINGS[f"{kernel}-{'mxfp4' if global_scale is None else 'nvfp4'}"]
    held = codes.data[None], scales.data[None], None if global_scale is None else global_scale.data.view(1)
    w = borrowed(tiling, *held, (codes.shape[1] // 2, x.shape[1])).dequantize()[0]
    y = x.float() @ w.T + (0 if bias is None else plain_bias(bias[None], len(w)))
    return y[:, :rows].to(x.dtype)


@torch.library.custom_op("stand_in::humming", mutates_args=("outputs", "locks"))
def _launch_humming(
    x: torch.Tensor, held: list[torch.Tensor | None], outputs: torch.Tensor, locks: torch.Tensor
) -> None:
    """It declares the same writes as `humming::launch_kernel.out`."""
    outputs.copy_(product("humming", x, *held, outputs.shape[1]))


def humming_gemm(layer_config, inputs, weight, weight_scale, weight_scale_2, bias, locks, **_):
    config = torch.compiler.assume_constant_result(json.loads)(layer_config)
    outputs = inputs.new_empty(len(inputs), config["shape_n"] - config["pad_shape_n"])
    _launch_humming(inputs, [weight, weight_scale, weight_scale_2, bias], outputs, locks)
    return outputs


def marlin_gemm(x, _out, codes, bias, scales, global_scale, _zeros, _locks, _type, _m, rows, *_):
    return product("marlin", x, codes, scales, global_scale, bias, rows)


def stand_in(patch):
    """vLLM chooses among its kernels for CUDA, as on Hopper. Our kernel's place is taken by the CPU's."""
    pretend_to_be_hopper(patch)
    for table in (kernels._POSSIBLE_NVFP4_KERNELS, kernels._POSSIBLE_MXFP4_KERNELS):
        patch.setitem(table, current_platform._enum, table[PlatformEnum.CUDA])
        for kernel in table[PlatformEnum.CUDA]:
            runs = kernel.__name__.startswith(("Humming", "Marlin"))
            patch.setattr(kernel, "is_supported", classmethod(lambda *_, runs=runs: (runs, "")))
    patch.setattr(priority, "prefers_humming", lambda *_: True)
    for module in (nvfp4_humming, mxfp4_humming):
        patch.setattr(module, "create_humming_locks", lambda device: torch.zeros(8, dtype=torch.int32))
    patch.setattr(humming.ops, "humming_gemm", humming_gemm)
    patch.setattr(humming.ops, "process_mxfp4_w4a8_weight", lambda codes, *_, **__: codes)
    patch.setattr(_custom_ops, "gptq_marlin_repack", repack)
    patch.setattr(torch.ops._C, "marlin_gemm", marlin_gemm, raising=False)
    patch.setattr(marlin_utils, "get_marlin_workspace", lambda device: None)
    real = fp4_tiled.obstacle
    patch.setattr(fp4_tiled, "obstacle", lambda x, w: "" if "Hopper" in real(x, w) else real(x, w))
    patch.setattr(fp4_tiled, "linear", lambda x, w, bias: ops.linear(x, w[0], bias))


def load_random(layer):
    """Fills the checkpoint's tensors, and returns their values and the bias."""
    own = {name: t.data for name, t in layer.named_parameters()}
    codes, scales, factor = own.get("weight", own.get("weight_packed")), own["weight_scale"], None
    if codes.dtype == E4M3:
        codes.copy_(torch.randn(codes.shape))
        return codes.float() * scales.uniform_(0.01, 0.1), None
    codes.random_()
    if scales.dtype == E4M3:
        scales.view(torch.uint8).random_(0x50, 0x68)
        factor = (torch.rand(()).item() + 1) / 1024
        for name in own.keys() & {
            "weight_scale_2",
            "weight_global_scale",
            "input_scale",
            "input_global_scale",
        }:
            own[name].fill_(1 / factor if "global" in name else factor)
    else:
        scales.random_(120, 124)
    bias = own["bias"].normal_().clone() if "bias" in own else None
    return ops.prepare_fp4(codes, scales, factor).dequantize(), bias


@pytest.fixture
def dense(monkeypatch, configure, hopper):  # noqa: F811
    """Loads a model. Each layer gets its true weight and bias, and the model its config."""

    def load_weights(_loader, model, _config):
        for layer in model.children():
            layer.truth = load_random(layer)

    def make(layout=NVFP4, backend="auto", dtype=torch.bfloat16, model=ThreeLayers, **settings):
        ModelRegistry.register_model(model.__name__, model)
        config = configure(layout, architectures=[model.__name__], **settings)
        config.kernel_config.linear_backend, config.model_config.dtype = backend, dtype
        loaded = load(config)
        loaded.config = config
        return loaded

    stand_in(monkeypatch)
    monkeypatch.setattr(DummyModelLoader, "load_weights", load_weights)
    with torch.library._scoped_library("vllm", "FRAGMENT") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("vllm::marlin_gemm", "CPU"):
            library.impl("marlin_gemm", marlin_utils._marlin_gemm, "CPU")
        yield make


def who_runs(layer, tokens, forward=None):
    """The kernels that a call launches. Its result must be right, whoever computes it."""
    weight, bias = layer.truth
    x = batch(tokens, width=weight.shape[1])
    torch._dynamo.maybe_mark_dynamic(x, 0)
    launches.clear()
    with count_routes() as routes:
        y, skipped = (forward or layer)(x)
    assert error(y, x, weight, bias if skipped is None else None) < 0.004
    return list((routes + launches).elements())


def who_runs_compiled(layer, tokens, largest_batch, backend="aot_eager"):
    torch.compiler.reset()
    with inductor_pass.pass_context(Range(start=1, end=largest_batch)):
        return who_runs(layer, tokens, torch.compile(lambda x: layer(x), fullgraph=True, backend=backend))


@pytest.mark.parametrize("backend", ["auto", "marlin"])
@pytest.mark.parametrize("layout", DENSE)
def test_small_batches_are_served_from_vllms_tiles(layout, backend, dense, log):
    needs_the_flag = "MXFP4" in layout and backend == "auto"
    model = dense(DENSE[layout], backend, options=UNROUNDED if needs_the_flag else None)
    assert log() == [AGREE]
    theirs = "humming" if backend == "auto" else backend
    for tokens, expected in ((1, "fp4"), (MOST, "fp4"), (MOST + 1, theirs)):
        assert [who_runs(layer, tokens) for layer in model.children()] == [[expected]] * 3
    assert log()[1:] == [f"kernelgate: serves 3 {layout[-5:]} layers up to {MOST} tokens."]


@pytest.mark.parametrize("layout", ["compressed weight-only NVFP4", "compressed MXFP4"])
def test_a_reload_frees_no_locks_that_a_cuda_graph_may_use(layout, dense):
    """Humming's kernel waits for ever on locks that something else has written."""
    model = dense(DENSE[layout], options=UNROUNDED if "MXFP4" in layout else None)
    captured = [weakref.ref(method_of(layer).kernel.locks) for layer in model.children()]
    with set_current_vllm_config(model.config):
        layerwise.initialize_layerwise_reload(model)
        for layer in model.children():
            layerwise.materialize_layer(layer, layerwise.get_layerwise_info(layer))
            layer.truth = load_random(layer)
            layerwise.get_layerwise_info(layer).load_numel = 1
        layerwise.finalize_layerwise_reload(model, model.config.model_config)
    gc.collect()
    for layer, locks in zip(model.children(), captured, strict=True):
        assert locks() is not method_of(layer).kernel.locks
        assert locks() is not None
        assert (who_runs(layer, 1), who_runs(layer, MOST + 1)) == (["fp4"], ["humming"])


@pytest.mark.parametrize("method", ["nvfp4_weight_only", "mxfp4"])
def test_weights_that_vllm_quantises_at_load_are_served(method, dense, log, monkeypatch):
    def quantize(weight, largest=None):
        codes = torch.randint(256, (len(weight), weight.shape[1] // 2), dtype=torch.uint8)
        if largest is None:
            return codes, torch.full_like(codes[:, ::16], 120)
        return codes, torch.ones(codes[:, ::8].shape, dtype=E4M3), torch.tensor(0.01)

    monkeypatch.setattr(DummyModelLoader, "load_weights", LOAD_DUMMY_WEIGHTS)
    monkeypatch.setattr(online_nvfp4, "_quantize_nvfp4", quantize)
    monkeypatch.setattr(online_mxfp4, "mxfp4_quantize", quantize)
    layer = dense(None, options={"quantization": method} | (UNROUNDED if method == "mxfp4" else {})).up
    assert log() == [AGREE]
    x = batch(MOST + 1)
    with count_routes() as routes:
        torch.testing.assert_close(layer(x[:2])[0], layer(x)[0][:2])
    assert routes == {"fp4": 1}


@KERNELS
def test_padding_and_biases_that_are_added_or_skipped(kernel, dense, log):
    model = dense(backend=kernel, model=Padded, rows=320)
    assert log() == [AGREE]
    for layer in model.children():
        assert [who_runs(layer, tokens) for tokens in (3, MOST + 1)] == [["fp4"], [kernel]]


@KERNELS
def test_a_4_bit_head_is_served(kernel, dense):
    head = dense(DENSE["ModelOpt's weight-only NVFP4"], kernel, model=WithQuantizedHead).lm_head
    assert who_runs(head, 2, lambda x: (head.quant_method.apply(head, x, bias=head.bias), None)) == ["fp4"]


@KERNELS
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_each_range_of_batches_is_compiled_with_one_kernel(kernel, compiler, dense, configure):  # noqa: F811
    """Humming's op writes to its locks, which would keep it in every graph."""
    model = dense(backend=kernel)
    before = configure().compilation_config.compile_ranges_endpoints
    assert model.config.compilation_config.compile_ranges_endpoints == [MOST, *before]
    with torch._inductor.config.patch(force_disable_caches=True):
        assert who_runs_compiled(model.up, 4, MOST, compiler) == ["fp4"]
        assert who_runs_compiled(model.up, 4, MOST + 1, compiler) == [kernel]


def test_a_compiled_layer_is_found_after_its_weight_has_moved(dense):
    model = dense()
    assert who_runs_compiled(model.down, 40, 2048) == ["humming"]
    model.down.weight.data = model.down.weight.data.clone()
    assert who_runs_compiled(model.down, 40, 2048) == ["humming"]


def test_layers_with_other_limits_have_a_range_each_and_one_line_in_the_log(dense, log):
    groups = {
        "fp8": SERVED["channels"]["config_groups"]["all"]
        | {"targets": ["down"], "format": "float-quantized"},
        "fp4": _WEIGHTS | {"targets": ["up", "square"], "format": NVFP4["format"]},
    }
    model = dense(NVFP4 | {"format": "mixed-precision", "config_groups": groups})
    assert model.config.compilation_config.compile_ranges_endpoints[:2] == [MOST, 32]
    for tokens in (32, 24, MOST, 1):  # as vLLM captures them
        for layer in model.children():
            layer(batch(tokens, width=layer.input_size))
    assert log() == [
        AGREE,
        f"kernelgate: serves 2 NVFP4 layers up to {MOST} tokens, and 1 FP8 layers up to 32 tokens.",
    ]
    assert [who_runs_compiled(layer, 24, 32) for layer in (model.up, model.down)] == [["humming"], ["plain"]]


@KERNELS
def test_the_check_at_load_leaves_the_tiles_as_they_were_and_keeps_no_copy(kernel, dense, monkeypatch):
    def state():
        torch.manual_seed(0)
        return {name: t.flatten().view(torch.uint8) for name, t in dense(backend=kernel).state_dict().items()}

    checked = state()
    monkeypatch.setattr("kernelgate.ops.integrations.vllm.plugin._serve", lambda *_: None)
    torch.testing.assert_close(checked, state(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("misread", "details"),
    [
        (lambda weight, **_: {"weight": weight.roll(1, -1)}, "512 columns differ from column 0 on"),
        (lambda weight_scale, **_: {"weight_scale": weight_scale.view(torch.uint8).roll(1, -1)}, "columns"),
        (lambda weight_scale_2, **_: {"weight_scale_2": weight_scale_2 * 2}, f"% at batch {MOST}, and our"),
        (lambda bias, **_: {"bias": None if bias is None else bias.roll(2)}, "columns differ"),
    ],
    ids=["codes", "scales", "global scale", "bias"],
)
def test_a_kernel_that_reads_the_tiles_otherwise_is_left_with_the_details(
    misread, details, dense, log, monkeypatch
):
    monkeypatch.setattr(humming.ops, "humming_gemm", lambda **given: humming_gemm(**given | misread(**given)))
    assert not hasattr(dense().up, "kernelgate_tensors")
    assert (
        "as its kernel gives other results than ours (up: 512×256 in humming-nvfp4 with a bias, " in log()[0]
    )
    assert details in log()[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float16}, "their 4-bit scales are encoded for torch.float16"),
        ({"dtype": torch.float16, "backend": "marlin"}, "their 4-bit scales are encoded for torch.float16"),
        ({"layout": MXFP4}, "set up for 8-bit activations in Humming, which --quantization-config"),
        ({"model": Padded, "rows": 96}, "96×128 does not fill its tiles"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_other_tiles_are_left_with_the_reason(options, reason, dense, log):
    dense(**options)
    assert reason in log()[0]


def test_a_hadamard_transform_is_left(dense, log, monkeypatch):
    kernel = nvfp4_humming.HummingNvFp4LinearKernel
    process = kernel.process_weights_after_loading

    def with_transform(self, layer):
        process(self, layer)
        layer.weight_schema = replace(layer.weight_schema, hadamard_block_size=16)

    monkeypatch.setattr(kernel, "process_weights_after_loading", with_transform)
    dense()
    assert log() == [f"{LEFT}their activations go through a Hadamard transform."]


def test_another_kernel_is_left(dense, log, monkeypatch):
    subclass = type("HummingNextLinearKernel", (nvfp4_humming.HummingNvFp4LinearKernel,), {})
    monkeypatch.setattr(compressed_tensors_w4a4_nvfp4, "init_nvfp4_linear_kernel", lambda **_: subclass(None))
    dense()
    assert log() == [f"{LEFT}they use CompressedTensorsW4A4Fp4 with HummingNextLinearKernel."]


def test_the_fp8_switch_leaves_4_bit_layers_too(dense, log, monkeypatch):
    monkeypatch.setenv("KERNELGATE_FP8_BACKEND", "torch")
    assert who_runs(dense().up, 1) == ["humming"]
    assert log() == [f"{LEFT}the torch backend was chosen."]
