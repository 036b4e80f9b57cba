"""Against cuobjdump's own listing of a public wheel."""

import re
import subprocess
from collections import defaultdict

import pytest

from kernelgate.audit import audit, cuobjdump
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
