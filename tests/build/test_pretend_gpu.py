"""What a setup.py that looks for CUDA finds, in a build for each kind of target."""

import pytest

from tests.extensions import Extension

LOOKS = """
import shutil, subprocess, torch.cuda
from torch.utils.cpp_extension import CUDA_HOME, library_paths
try:
    started = subprocess.run(["nvcc"], capture_output=True) is not None
except FileNotFoundError:
    started = False
print("found", *torch.cuda.get_arch_list(), end=" ")
print(torch.cuda.is_available(), CUDA_HOME, bool(shutil.which("nvcc")), started, library_paths())
"""
TORCH = {
    "torch/__init__.py": "",
    "torch/cuda.py": "def is_available(): return 'truth'\ndef get_arch_list(): return []",
    "torch/utils/__init__.py": "",
    "torch/utils/cpp_extension.py": "CUDA_HOME = 'toolkit'\ndef library_paths(): return CUDA_HOME",
}


@pytest.mark.parametrize(
    ("target", "package", "found"),
    [
        ("sm90", {}, "sm_90 True toolkit True True toolkit"),
        ("cpu", {}, "False None False False toolkit"),
        ("cpu", {"pretend_gpu": False}, "truth toolkit True True toolkit"),
    ],
)
def test_the_cpu_target_is_built_as_on_a_machine_without_cuda(tmp_path, target, package, found):
    extension = Extension.scripted(tmp_path, "python looks.py; exit 1", package=package)
    extension.commit({"looks.py": LOOKS, **TORCH})
    assert f"found {found}\n" in extension.run("build", target, "--engine", "host", expect=1)
