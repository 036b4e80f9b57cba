"""The probes and the screen on a real GPU: python -m pytest tests/gates/gpu/on_a_gpu.py

It needs capability 9.0, 40 GiB of free GPU memory, Triton, and the nvcc of torch's CUDA.
Nothing here starts CUDA in pytest's own process.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TEST = """
import torch, planted

def test():
    x = torch.randn(24, 40, device="cuda").to(torch.{dtype})
    assert planted.{kernel}(x).shape == x.shape
"""
RIGHT = {  # each with the GPU probes that must have made a trial
    "right_when_tuned": {"autotune", "streams", "graph", "shared-memory"},
    "right_in_cuda": {"streams", "graph", "shared-memory"},
    "right_with_workspaces": {"streams", "graph", "shared-memory"},
    "right_in_an_object": {"streams", "graph", "shared-memory"},
    "right_but_reads_a_value": {"streams", "shared-memory"},
    "right_but_waits_for_the_device": {"streams", "shared-memory"},
}
WRONG = {  # each with words of its findings, by probe
    "offsets_in_32_bits": {"size": "With dimension 0 of x at 54,525,955"},
    "rows_on_grid_y": {"size": "x at 65,537"},
    "launches_no_blocks": {"size": "x at 0, it fails with CUDA error"},
    "wrong_in_one_config": {"autotune": "BLOCK: 1024"},
    "on_the_default_stream": {"streams": "On a side stream", "graph": "values of the result differ"},
    "default_stream_in_an_object": {"streams": "On a side stream", "graph": "values of the result differ"},
    "shares_a_workspace": {"streams": "On two streams at once"},
    "frees_its_workspace": {"graph": "it writes to memory that has been freed"},
    "greedy_in_cuda": {"shared-memory": "through_shared_memory asks for 131,072 bytes"},
    "greedy_in_triton": {"shared-memory": "_square_tile asks for"},
}
# Only these go past 2^31 elements, and in BF16, so that the tests can share the GPU.
LARGE = {"offsets_in_32_bits", "right_when_tuned"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = shutil.copytree(HERE / "site", tmp_path_factory.mktemp("wheel") / "site")
    flags = ["-shared", "-Xcompiler=-fPIC", "-cudart=shared", "-arch=sm_90"]  # it shares torch's runtime
    subprocess.run(["nvcc", *flags, "-o", "libplanted.so", "planted.cu"], cwd=site, check=True)
    return site


@pytest.fixture
def python(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    return lambda *words: subprocess.run(
        [sys.executable, *map(str, words)], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=False
    )


@pytest.fixture
def run(python, site, tmp_path):
    """A function of inside.py, in a process of its own."""

    def run(function, kernel=""):
        process = python(HERE / "inside.py", function, kernel, site)
        print(process.stdout)
        print(text := (tmp_path / "result.json").read_text())
        return json.loads(text)

    return run


@pytest.fixture
def hunt(run, tmp_path):
    def hunt(kernel):
        (tmp_path / "tests").mkdir()
        dtype = "bfloat16" if kernel in LARGE else "float32"
        (tmp_path / "tests/test_it.py").write_text(TEST.format(kernel=kernel, dtype=dtype))
        return run("hunt" if kernel in LARGE else "small_hunt")

    return hunt


def not_passed(result):
    checks = (it for it in result["checks"] if it["outcome"] != "pass")
    return {it["name"].rpartition(": ")[2]: f"{it['outcome']}: {it['reason']}" for it in checks}


def test_a_toleranced_bf16_case_of_4_gib_takes_at_most_8_times_that(run):
    result = run("large_screen")
    assert not_passed(result) == {}
    assert 2 < result["details"]["peak"] <= 8


@pytest.mark.parametrize("kernel", WRONG)
def test_a_fault_is_found_by_its_probe_and_shown_by_its_script(kernel, hunt, python, tmp_path):
    found = not_passed(result := hunt(kernel))
    assert found.keys() == WRONG[kernel].keys()
    for probe, words in WRONG[kernel].items():
        assert found[probe].startswith("fail") and words in found[probe]
    for name, script in result["details"]["scripts"].items():
        (tmp_path / name).write_text(script)
        ended = python("-c", f"import {name[:-3]} as it; print('fault:', it.main(it.call))")
        assert ended.returncode == 0 and "fault: None" not in ended.stdout


@pytest.mark.parametrize("kernel", RIGHT)
def test_a_right_kernel_is_probed_and_not_blamed(kernel, hunt):
    result = hunt(kernel)
    assert not_passed(result) == {}
    assert result["details"]["trials"][f"planted.{kernel}"].keys() >= RIGHT[kernel] | {"size", "memory"}


@pytest.mark.parametrize(
    ("kernel", "faulty"),
    [("right_in_cuda", set()), ("rows_on_grid_y", {"size"}), ("shares_a_workspace", {"streams"})],
)
def test_a_screen_has_the_same_probes(kernel, faulty, run):
    assert not_passed(run("screen", kernel)).keys() == faulty


@pytest.mark.parametrize(("kernel", "faulty"), [("right_in_cuda", set()), ("rows_on_grid_y", {"sizes"})])
def test_a_screens_sizes(kernel, faulty, run):
    assert not_passed(run("screen_with_sizes", kernel)).keys() == faulty
