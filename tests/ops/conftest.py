"""These tests are the `tests` gate. They run on KERNELGATE_TEST_DEVICE, and none of them skips.

Those marked for another device are deselected. The gate accepts that only where the policy's `may_skip` does.
"""

import os

import pytest
import torch

from kernelgate import ops
from kernelgate.ops.experts import plans
from kernelgate.ops.native import modules

DEVICE = os.environ.get("KERNELGATE_TEST_DEVICE", "cpu")
# By the chip, never by what the plugin offers: a wheel that lacks a kernel must fail its tests, not lose them.
CHIP = torch.cuda.get_device_capability() if DEVICE == "cuda" else None
TARGET = os.environ.get("KERNELGATE_TEST_TARGET", "")
VOLTA = CHIP == (7, 0) or TARGET == "sm70"
APPLIES = {
    "cpu": not CHIP,
    "cuda": bool(CHIP),
    "bfloat16": not VOLTA,
    # These targets' wheels promise the kernel, so it is tested on whatever chip they are gated.
    "cutedsl": bool(CHIP) and (TARGET in ("sm90", "sm100") if TARGET else CHIP in ((9, 0), (10, 0))),
}
DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.on("bfloat16"))]
if not CHIP:
    DTYPES.append(torch.float32)  # which only the CPU's kernel takes


def pytest_report_collectionfinish():
    absent = ", ".join(kind for kind, applies in APPLIES.items() if not applies)
    return f"tests/ops on {CHIP or DEVICE}: the tests for {absent} are deselected"


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if not all(APPLIES[mark.args[0]] for mark in item.iter_markers("on"))]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    monkeypatch.delenv("KERNELGATE_FP8_BACKEND", raising=False)
    monkeypatch.delenv("KERNELGATE_BF16_BACKEND", raising=False)
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def device():
    return torch.device(DEVICE)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(
    params=["planned", *(pytest.param(way, marks=pytest.mark.on("cuda")) for way in ("together", "apart"))]
)
def launches(request, monkeypatch):
    """Small experts would otherwise reach only one of a GPU's two ways to launch a routed block."""
    planned = plans.persistent
    if request.param == "together":
        monkeypatch.setattr(plans, "persistent", lambda *arguments: planned(*arguments[:3], True))
    elif request.param == "apart":
        monkeypatch.setattr(plans, "persistent", lambda *_: None)


@pytest.fixture
def dense():
    """The true weights in float64, without any of the code under test."""

    def expand(codes, scales):
        n, k = codes.shape
        if scales.dim() == 1:
            return (codes.cpu().double() * scales.cpu().double()[:, None]).to(DEVICE)
        blocks = scales.cpu().double().repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (codes.cpu().double() * blocks[:n, :k]).to(DEVICE)

    return expand


@pytest.fixture
def fp8_case(dense):
    """Makes (prepared weight, true weight) from every finite code, with a scale of its own for each block."""

    def make(n, k, factor=1.0, per_row=False, copy=True):
        codes = torch.randint(0, 256, (n, k), dtype=torch.uint8)
        codes = codes.masked_fill(codes & 0x7F == 0x7F, 1).view(torch.float8_e4m3fn)
        scales = 2.0 ** torch.randint(-11, -7, (n,) if per_row else (-(-n // 128), -(-k // 128))) * factor
        return ops.prepare_fp8(codes.to(DEVICE), scales.to(DEVICE), copy=copy), dense(codes, scales)

    return make


@pytest.fixture(params=["mxfp4", "nvfp4"])
def kind(request):
    return request.param


@pytest.fixture
def fp4_parts():
    """Makes random arguments for `prepare_fp4`. Each share of the rows has a global scale of its own."""

    def make(kind, *shape, shares=1):
        *rows, k = shape
        codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8)
        if kind == "mxfp4":
            return codes, torch.randint(118, 123, (*rows, k // 32), dtype=torch.uint8).view(
                torch.float8_e8m0fnu
            )
        scales = torch.randint(0x60, 0x7F, (*rows, k // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
        return codes, scales, (torch.rand(*rows[:-1], shares) + 0.5) / 8192

    return make


@pytest.fixture
def fp4_values():
    """The true weights in float64, by a table and torch's own casts."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    e2m1 = torch.cat([magnitudes, -magnitudes])

    def expand(codes, scales, global_scale=None):
        levels = e2m1[torch.stack((codes % 16, codes // 16), -1).flatten(-2).long()]
        values = levels * scales.double().repeat_interleave(levels.shape[-1] // scales.shape[-1], -1)
        if global_scale is None:
            return values
        shares = global_scale.double().reshape(*codes.shape[:-2], -1)
        return values * shares.repeat_interleave(codes.shape[-2] // shares.shape[-1], -1)[..., None]

    return expand


@pytest.fixture
def fp4_case(kind, fp4_parts, fp4_values):
    """Makes (prepared weight, true weight)."""

    def make(*shape, shares=1):
        parts = fp4_parts(kind, *shape, shares=shares)
        return ops.prepare_fp4(*(part.to(DEVICE) for part in parts)), fp4_values(*parts).to(DEVICE)

    return make


@pytest.fixture
def assert_linear():
    """y may be off by one rounding to its dtype, plus FP32's error in the sum."""

    def check(y, x, weight, bias=None):
        exact = torch.nn.functional.linear(
            x.double(), weight.double(), None if bias is None else bias.double()
        )
        size = x.double().abs() @ weight.double().abs().T
        assert y.dtype == x.dtype
        assert y.shape == exact.shape
        info = torch.finfo(y.dtype)
        assert ((y - exact).abs() <= info.eps * (exact.abs() + info.tiny) + 2e-6 * size).all()

    return check


@pytest.fixture
def with_plugins(monkeypatch):
    """Replaces the installed plugins for one test."""

    def install(*found, problems=()):
        monkeypatch.setattr(modules, "installed", lambda: (found, problems))
        modules.support.cache_clear()

    yield install
    modules.support.cache_clear()
