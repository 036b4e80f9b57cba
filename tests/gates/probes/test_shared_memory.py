"""Triton compiles for a GPU that is not there. Launches, and the profiler's events, are stand-ins."""

import pytest
import torch
import triton
import triton.language as tl

from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.gpu import shared_memory
from kernelgate.gates.probes.subject import Examination, Release
from kernelgate.gates.probes.table import examine

EVENTS = [
    {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "args": {}},
    {"cat": "kernel", "name": "sm80_xmma_gemm_bf16", "args": {"shared memory": 160_000}},
    {"cat": "kernel", "name": "void cutlass::Kernel<gemm>(gemm::Params)", "args": {"shared memory": 147_456}},
    *(
        {
            "cat": "kernel",
            "name": "void ext::(anonymous namespace)::attend<float, ext::Tile<128> >(float const*, int)",
            "args": {"shared memory": nbytes},
        }
        for nbytes in (131_072, 512)
    ),
]


def probed(site, function, *capabilities):
    examination = Examination(release=Release(site, capabilities))
    probes = {"shared-memory": shared_memory.probe}
    [outcome] = examine(Call.of(function, [torch.randn(4)]), examination=examination, probes=probes)
    return outcome


@pytest.mark.parametrize(
    ("library", "capability", "trials", "words"),
    [
        (
            b"_ZN3ext6attendIf",
            "8.6",
            1,
            "attend asks for 131,072 bytes of shared memory, where there are 101,376",
        ),
        (b"_ZN3ext6attendIf", "8.0", 1, None),
        (b"cudaLaunchKernel, to attend; class Kernel(Function)", "8.6", 1, None),
        (b"_ZN3ext6attendIf cudaDeviceGetAttribute", "8.6", 0, "only a run there can tell"),
        (b"_ZN3ext6attendIf", "99.0", 0, "does not know how much shared memory"),
    ],
)
def test_only_the_packages_own_kernel_is_blamed_and_only_if_it_cannot_adapt(
    library, capability, trials, words, tmp_path, monkeypatch
):
    (tmp_path / "_C.abi3.so").write_bytes(library)
    monkeypatch.setattr(shared_memory, "trace_of", lambda call, inputs: EVENTS)
    outcome = probed(tmp_path, torch.sin, capability)
    said = outcome.fault or "".join(outcome.skipped)
    assert (outcome.trials, bool(outcome.fault)) == (trials, bool(trials and words))
    assert words in said if words else not said


@pytest.mark.parametrize("error", [None, RuntimeError("CUPTI is not available")])
def test_a_profiler_that_sees_nothing_or_fails_neither_finds_nor_passes(error, tmp_path, monkeypatch):
    def trace_of(call, inputs):
        if error:
            raise error
        return EVENTS[:1]

    monkeypatch.setattr(shared_memory, "trace_of", trace_of)
    outcome = probed(tmp_path, torch.sin, "8.6")
    assert (outcome.fault, outcome.trials, len(outcome.skipped)) == (None, 0, 1)


def test_a_kernel_compiled_at_run_time_does_not_pass_because_one_profile_missed_it(tmp_path, monkeypatch):
    (tmp_path / "attend.cuh").write_text("__global__ void attend();")
    traces = iter([EVENTS, []])
    monkeypatch.setattr(shared_memory, "trace_of", lambda call, inputs: next(traces))
    outcome = probed(tmp_path, torch.sin, "8.6")
    assert (outcome.fault, outcome.trials) == (None, 0)
    assert "no launch of attend was seen" in outcome.skipped[0]


@triton.jit
def square(pointer, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(pointer + at)
    tl.store(pointer + at, tl.dot(tile, tile).to(tl.float16))


@pytest.mark.parametrize(("blocks", "too_large"), [([32], True), ([32, 16], False)])
def test_a_triton_kernel_fits_if_any_of_its_configs_does(
    blocks, too_large, tmp_path, tmp_path_factory, monkeypatch
):
    """With a limit of 1 KiB, since a kernel that needs 100 takes long to compile."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # or some versions warn
    monkeypatch.setitem(shared_memory.KIB, "8.6", 1)
    (tmp_path / "kernels.py").write_text("def square(): ...")
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in blocks], key=[])(square)
    kernel = triton.heuristics({"EVEN": lambda arguments: True})(tuned)
    monkeypatch.setattr(kernel, "run", lambda *args, **kwargs: None)
    outcome = probed(tmp_path, lambda x: kernel[1,](x.half()) or x + 1, "8.6")
    assert (outcome.trials, outcome.skipped, bool(outcome.fault)) == (1, [], too_large)
    assert not too_large or outcome.fault.startswith("On a GPU of capability 8.6, square asks for")
