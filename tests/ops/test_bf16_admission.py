"""BF16 admission on every chip. Only the plugin's description is made up: the tensors and tables are real."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelgate import ops
from kernelgate.ops.bf16 import op as bf16
from kernelgate.ops.bf16 import tuning
from kernelgate.ops.errors import CannotRun
from kernelgate.ops.native import modules
from kernelgate.ops.native.modules import Cubins, Plugin

WHEELS = (
    Plugin("sm70", None, real=((7, 0),), virtual=((7, 0),)),
    Plugin("sm90", None, real=((9, 0),), cubins=Cubins((9, 0), Path(), {})),
    Plugin("sm100", None, real=((10, 0),), cubins=Cubins((10, 0), Path(), {}, family=True)),
)


@pytest.fixture
def on_chip(monkeypatch):
    def become(chip, wheels=WHEELS):
        monkeypatch.setattr(modules, "support", lambda _: modules.select(wheels, (), chip))

    yield become
    bf16._load.cache_clear()
    bf16.load_obstacle.cache_clear()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("chip", "reason"),
    [((9, 0), "measured on NVIDIA H"), ((10, 0), "sm100 table (unmeasured)"), ((10, 3), "(unmeasured)")],
)
def test_auto_follows_the_chips_table(chip, reason, on_chip):
    on_chip(chip)
    decision = ops.explain(empty(1, 6144), empty(2624, 6144))
    assert decision.route == "cutedsl"
    assert reason in decision.reason
    unlisted = empty(1, 8), empty(3, 8)
    assert "does not admit M=1, N=3, K=8" in ops.explain(*unlisted).reason
    assert ops.explain(*unlisted, backend="cutedsl").route == "cutedsl"


@pytest.mark.parametrize("chip", [(9, 0), (10, 0)])
@pytest.mark.parametrize(
    ("m", "n", "k", "route"),
    [
        (5, 896, 896, "cutedsl"),  # Qwen2.5-0.5B, which no table lists
        (5, 896, 904, "torch"),  # rows that are not whole cache lines
        (1, 151936, 2048, "torch"),  # a head: those that an H200 has timed gain too little for a rule
        (48, 4096, 4096, "torch"),
        (16, 14336, 4096, "torch"),  # a tie with cuBLAS
        (1, 64, 32768, "torch"),  # too few rows to fill the chip
    ],
)
def test_the_rule_routes_shapes_that_are_not_listed(chip, m, n, k, route, on_chip):
    on_chip(chip)
    assert ops.explain(empty(m, k), empty(n, k)).route == route


def test_cubins_that_will_not_load_fall_back_under_auto(on_chip):
    def refuse(cubin):
        raise RuntimeError("CUDA error: device kernel image is invalid")

    cubins = Cubins((9, 0), Path(), {"n8_m8_w16": {"symbol": "gemm"}})
    on_chip((9, 0), (Plugin("sm90", SimpleNamespace(bf16_load=refuse), real=((9, 0),), cubins=cubins),))
    x, weight = torch.randn(1, 2048).bfloat16(), torch.randn(512, 2048).bfloat16()
    assert "image is invalid). They need NVIDIA's driver 575" in ops.explain(x, weight).reason
    assert torch.equal(ops.bf16_linear(x, weight), torch.nn.functional.linear(x, weight))
    with pytest.raises(CannotRun, match="cubins did not load"):
        ops.bf16_linear(x, weight, backend="cutedsl")


@pytest.mark.parametrize("chip", [(7, 0), (8, 0), (12, 0)])
def test_other_chips_use_torch(chip, on_chip):
    on_chip(chip)
    operands = empty(1, 6144), empty(2624, 6144)
    assert ops.explain(*operands).route == "torch"
    with pytest.raises(CannotRun, match=f"no BF16 kernel for compute capability {chip[0]}.{chip[1]}"):
        ops.explain(*operands, backend="cutedsl")


@pytest.mark.parametrize(
    ("x", "weight", "reason"),
    [
        (empty(1, 64, dtype=torch.float16), empty(8, 64, dtype=torch.float16), "float16"),
        (empty(1, 60), empty(8, 60), "multiple of 8"),
        (empty(1, 64), empty(64, 8).T, "not contiguous"),
        (empty(1, 64), empty(513)[1:].view(8, 64), "aligned"),
    ],
)
def test_weights_that_the_kernel_cannot_read(x, weight, reason, on_chip):
    on_chip((9, 0))
    assert ops.explain(x, weight).route == "torch"
    assert ops.bf16_linear(x, weight).shape == (1, 8)
    with pytest.raises(CannotRun, match=reason):
        ops.explain(x, weight, backend="cutedsl")


@pytest.mark.parametrize("backend", ["auto", "cutedsl"])
def test_calls_that_always_go_to_torch(backend, on_chip):
    on_chip((9, 0))
    x, weight, bias = empty(1, 6144), empty(2624, 6144), empty(2624)

    def route(*operands):
        return ops.explain(*operands, backend=backend).route

    assert route(empty(0, 6144), weight) == route(empty(65, 6144), weight) == "torch"
    assert route(x.clone().requires_grad_(), weight) == "torch"
    with torch.autocast("cpu", torch.float16):
        assert route(x, weight) == "torch"
    with torch.no_grad():
        assert route(x.clone().requires_grad_(), weight) == "cutedsl"
        assert route(x, weight, bias.requires_grad_()) == route(x, weight.requires_grad_()) == "torch"


def test_deterministic_mode_stops_routing_by_batch(on_chip):
    on_chip((9, 0))
    operands = empty(1, 6144), empty(2624, 6144)
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic" in ops.explain(*operands).reason
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.on("cutedsl")
def test_the_table_names_only_kernels_that_the_wheel_has(device):
    cubins = modules.support(device).plugin.cubins
    named = {entry.launch.kernel for entry in tuning.table(cubins.capability).entries.values()}
    sizes = range(8, 40000, 520)
    named |= {tuning.default_launch(m, n, k).kernel for m in tuning.ROWS for n in sizes for k in sizes}
    assert named <= set(cubins.kernels)
