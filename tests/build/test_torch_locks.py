"""Locks that follow from a build of torch, and those that are refused."""

import hashlib
import subprocess
from zipfile import ZipFile

import pytest
import yaml

from kernelgate.build import solve
from kernelgate.errors import BadInput, CannotRun
from kernelgate.project import Project
from kernelgate.sandbox import conda, pip
from kernelgate.sandbox.locks import CondaPackage, checked_gate_lock, request
from tests.extensions import KERNEL, PYTHON, toolchain
from tests.release.published import serving

WHEEL = "torch-2.10.0+cu126-py3-none-manylinux_2_28_x86_64.whl"


def project_with(root, **matrix):
    (root / "ci").mkdir()
    (root / "ci/matrix.yaml").write_text(yaml.safe_dump({"version": 1, "python": [PYTHON]} | matrix))
    (root / "setup.py").write_text("import torch")
    return Project(root)


@pytest.fixture
def torch_index(tmp_path, monkeypatch):
    """Laid out as torch's own, with a stand-in that has code for sm_90. Yields that wheel's digest."""
    (page := tmp_path / "whl/cu126/torch").mkdir(parents=True)
    (tmp_path / "k.cu").write_text(KERNEL)
    nvcc = [
        toolchain().prefix / "bin/nvcc",
        "-w",
        "-arch=sm_90",
        "-shared",
        "-Xcompiler=-fPIC",
        "-cudart=none",
    ]
    path = {"PATH": str(toolchain().prefix / "bin")}
    subprocess.run([*nvcc, "k.cu", "-o", "k.so"], cwd=tmp_path, env=path, check=True)
    with ZipFile(page.parent / WHEEL, "w") as wheel:
        wheel.write(tmp_path / "k.so", "torch/lib/libtorch_cuda.so")
        info = "torch-2.10.0+cu126.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.10.0+cu126\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr(f"{info}/RECORD", "")
    digest = hashlib.sha256((page.parent / WHEEL).read_bytes()).hexdigest()
    link = f"/whl/cu126/{WHEEL.replace('+', '%2B')}#sha256={digest}"
    (page / "index.html").write_text(f'<a href="{link}">{WHEEL}</a>')
    with serving(tmp_path) as address:
        monkeypatch.setenv(pip.TORCH_INDEX_VARIABLE, f"{address}/whl")
        yield digest


def test_without_a_mirror_uv_is_asked_for_torchs_own_index(monkeypatch):
    monkeypatch.delenv(pip.TORCH_INDEX_VARIABLE, raising=False)
    with pytest.raises(CannotRun, match=f"(?s)cu999.*--torch-backend.*{pip.TORCH_INDEX_VARIABLE}"):
        pip.resolve(["torch==2.10.0+cu999"], PYTHON, [])


def test_a_torch_from_its_own_index(tmp_path, torch_index):
    project = project_with(tmp_path, torch=["2.10.0+cu126"], targets={"sm90": {}})
    solve.refresh(project, ["gate"])
    lock = checked_gate_lock(project, *project.variants("sm90"))
    assert (lock.torch.version, lock.torch.sha256) == ("2.10.0+cu126", (torch_index,))
    assert lock.torch_architectures == ("sm_90",)
    assert "127.0.0.1" not in lock.text()
    with pytest.raises(CannotRun, match=pip.TORCH_INDEX_VARIABLE):
        pip.resolve(["torch==2.10.0+cu999"], PYTHON, [])


@pytest.mark.parametrize(
    ("torch", "nvcc", "message"),
    [
        ("2.11.0+cu130", None, r"cannot serve sm70.*\{torch: 2.11.0\+cu130, architecture: sm70\}"),
        ("2.10.0+cpu", None, "that torch is for the CPU"),
        ("2.7.1+cu118", None, "list a build for CUDA 12"),
        (None, "13.0.88", "nvcc 13.0, which cannot compile for sm70"),
    ],
)
def test_a_v100_is_refused_before_torch_is_looked_at(tmp_path, monkeypatch, torch, nvcc, message):
    settings = {"torch": [torch] if torch else [], "environments": {"build": {}, "gate": {}}}
    with pytest.raises(BadInput, match=message):
        lock_with_nvcc(project_with(tmp_path, targets={"sm70": {}}, **settings), nvcc, monkeypatch)


def test_so_is_an_nvcc_of_another_major_version(tmp_path, monkeypatch):
    own = {"build": {"conda": ["cuda-version 12.9.*"]}}
    project = project_with(tmp_path, torch=["2.11.0+cu130"], targets={"sm90": {}}, environments=own)
    with pytest.raises(BadInput, match=r"nvcc 12.9 and a torch for CUDA 13.0.*remove its `cuda-version`"):
        lock_with_nvcc(project, "12.9.86", monkeypatch)


def lock_with_nvcc(project, version, monkeypatch):
    def solved(specs):
        return (CondaPackage(name="cuda-nvcc-tools", version=version, build="0", sha256="0" * 64),), []

    monkeypatch.setattr(conda, "solve", solved)
    monkeypatch.delattr(pip, "resolve")
    solve.refresh(project)


def test_the_matrix_adds_to_a_derived_environment_and_overrides_it_by_name(tmp_path):
    own = {"build": {"conda": ["gxx 14.*"], "pip": ["Setuptools<70", "einops"]}}
    project = project_with(tmp_path, torch=["2.11.0+cu130"], targets={"sm90": {}}, environments=own)
    wanted = request(project, project.matrix.build_lock(*project.variants("sm90")))
    assert [it for it in wanted.conda if it.startswith(("gxx", "cuda-version"))] == [
        "cuda-version 13.0.*",
        "gxx 14.*",
    ]
    assert set(wanted.pip) == {
        "Setuptools<70",
        "build",
        "einops",
        "packaging",
        "torch==2.11.0+cu130",
        "wheel",
    }
