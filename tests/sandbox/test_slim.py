"""Stubs for NVIDIA's libraries, on a small library in a made-up torch environment."""

import subprocess
import sys

import pytest

from kernelgate.config.matrix import Environment
from kernelgate.sandbox import images, slim
from kernelgate.sandbox.locks import GATE_TOOLS, Lock, PipPackage
from tests.extensions import PYTHON, toolchain

LIBRARY = """
const char kernels[2 << 20] = {1};
int cublasCount = 3;
int cublasSum(void) { return kernels[0]; }
__attribute__((weak)) int cublasWeak(void) { return 2; }
"""
USER = "extern int cublasCount; int cublasSum(), cublasWeak();"
USER += "int f() { return cublasSum() + cublasWeak() + cublasCount; }"


def gcc(folder, source, *options):
    command = [toolchain().prefix / "bin/gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", *options]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)


@pytest.fixture
def site(tmp_path):
    site = tmp_path / f"lib/python{PYTHON}/site-packages"
    for folder in ("nvidia", "triton", "torch/utils"):
        (site / folder).mkdir(parents=True)
    for name, file in {"nvidia_cublas": "nvidia/libcublas.so.12", "triton": "triton"}.items():
        (site / f"{name}-1.dist-info").mkdir()
        (site / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\n")
        (site / f"{name}-1.dist-info/RECORD").write_text(f"{file},,\n")
    (tmp_path / "versions").write_text("libcublas.so.12 { global: cublas*; local: *; };")
    options = "-Wl,-soname=libcublas.so.12,--version-script=versions"
    gcc(tmp_path, LIBRARY, options, "-o", site / "nvidia/libcublas.so.12")
    (tmp_path / "bin").mkdir()
    for tool in ("as", "ld"):
        (tmp_path / "bin" / tool).symlink_to(toolchain().prefix / "bin" / tool)
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\ncd "{site}" && exec "{sys.executable}" -S -c "$4"\n')
    (tmp_path / "bin/python").chmod(0o755)
    (site / "torch/utils/cpp_extension.py").write_text(
        "import ctypes; it = ctypes.CDLL('nvidia/libcublas.so.12')\n"
    )
    return site


def test_a_stub_links_to_the_same_bytes_and_explains_itself_when_called(tmp_path, site):
    library = site / "nvidia/libcublas.so.12"
    gcc(tmp_path, USER, library, "-o", "whole.so")
    slim.slim(tmp_path, PYTHON, frozenset())
    gcc(tmp_path, USER, library, "-o", "stubbed.so")
    assert library.stat().st_size < 50_000 and not (site / "triton").exists()
    assert (tmp_path / "whole.so").read_bytes() == (tmp_path / "stubbed.so").read_bytes()
    call = f"import ctypes; ctypes.CDLL({str(library)!r}).cublasSum()"
    done = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True)
    assert done.returncode == 70 and "add nvidia-cublas to the build environment's pip list" in done.stderr


@pytest.mark.parametrize("because", ["the matrix names them", "torch calls the library"])
def test_packages_stay_whole(tmp_path, site, because):
    whole, keep = (site / "nvidia/libcublas.so.12").read_bytes(), {"nvidia-cublas", "triton"}
    if because == "torch calls the library":
        with (site / "torch/utils/cpp_extension.py").open("a") as file:
            file.write("it.cublasSum()")
        keep = ()
    slim.slim(tmp_path, PYTHON, frozenset(keep))
    assert (site / "nvidia/libcublas.so.12").read_bytes() == whole and (site / "triton").exists()


def test_only_an_image_with_torch_where_no_gate_runs_is_slimmed():
    def layout(*requested, locked="torch"):
        pip = [PipPackage(name=locked, version="1", sha256=["0" * 64])]
        return images.layout(Lock(format=1, requested=Environment(pip=requested), conda=(), pip=pip))

    whole = layout("build", locked="build")
    assert layout("build", "torch", *GATE_TOOLS.pip) == whole
    assert len({whole, layout("build", "torch"), layout("build", "torch", "Triton>=3")}) == 3
