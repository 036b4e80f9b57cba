"""Against cuobjdump's own listing of a public wheel."""

import re
import subprocess
from collections import defaultdict

import pytest

from kernelgate.audit import audit, cuobjdump, fatbins
from kernelgate.audit.cubin import read_cubin
from kernelgate.audit.elf import read_elf
from kernelgate.sandbox import pip


@pytest.fixture(scope="module")
def bitsandbytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bitsandbytes")
    requirement = pip.resolve(["bitsandbytes==0.50.2"], "3.11", supplied=["torch", "numpy", "packaging"])
    pip.unpack(requirement[0], "3.11", folder)
    return folder / "bitsandbytes"


@pytest.mark.parametrize(("cuda", "on_v100"), [("cuda128", "native"), ("cuda130", "no")])
def test_every_kernel_and_architecture_agrees(bitsandbytes, cuda, on_v100):
    path = bitsandbytes / f"libbitsandbytes_{cuda}.so"
    listing = subprocess.check_output([cuobjdump.tools() / "cuobjdump", "--list-text", path], text=True)
    listed = defaultdict(set)
    for name, architecture in re.findall(r"-(_Z\w+)\.(sm_\w+)\.elf", listing):
        if "EmptyKernel" not in name:
            listed[name].add(architecture)
    plain = cuobjdump.demangle(listed)

    (library,) = audit(path).libraries
    assert len(library.kernels) == 201
    assert {kernel.name: set(kernel.code) for kernel in library.kernels} == {
        plain[n]: listed[n] for n in listed
    }
    assert (library.gpus["sm_70"].answer, library.gpus["sm_100"].answer) == (on_v100, "native")


@pytest.mark.parametrize("cuda", ["cuda118", "cuda130"])
def test_our_reader_of_cubins_agrees_on_kernels_registers_and_spills(bitsandbytes, tmp_path, cuda):
    path = bitsandbytes / f"libbitsandbytes_{cuda}.so"
    spans = fatbins.in_section(path, "", read_elf(path, "").device_code)
    images = [it for fatbin in cuobjdump.read_fatbins(path, "", spans, unpack=False) for it in fatbin.images]
    command = [cuobjdump.tools() / "cuobjdump", "--extract-elf", "all", path]
    files = re.findall(r"\S+\.cubin", subprocess.check_output(command, cwd=tmp_path, text=True))
    ours = [read_cubin((tmp_path / name).read_bytes(), name) for name in files]
    assert sum(len(it.kernels) for it in ours) > 1000
    assert [(it.label, it.kernels) for it in ours] == [
        (it.label, it.kernels) for it in images if it.ptx_version is None
    ]
    assert {it.toolkit for it in ours} == {divmod(int(cuda[4:]), 10)}
