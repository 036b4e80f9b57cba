import subprocess

import pytest

from kernelgate.audit import audit
from kernelgate.sandbox import pip


@pytest.fixture(scope="module")
def ptxas_13(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda13")
    packages = pip.resolve(["nvidia-cuda-nvcc==13.0.88"], "3.11", supplied=())
    pip.unpack(next(it for it in packages if it.name == "nvidia-cuda-nvcc"), "3.11", folder)
    return folder / "nvidia/cu13/bin/ptxas"


@pytest.mark.parametrize(
    ("label", "on_b300"), [("sm_100", "native"), ("sm_100f", "native"), ("sm_100a", "no")]
)
def test_cuda_13_marks_its_suffixes_in_another_place(compiled, ptxas_13, tmp_path, label, on_b300):
    subprocess.run(
        [ptxas_13, f"-arch={label}", compiled / "asserts.ptx", "-o", tmp_path / "k.cubin"], check=True
    )
    (library,) = audit(tmp_path / "k.cubin", ["10.3"]).libraries
    assert (library.architectures, library.gpus["sm_103"].answer) == ((label,), on_b300)
    assert (library.gpus["sm_100"].cuda, library.gpus["sm_100"].machine_code_driver) == ("13.0", 580)
