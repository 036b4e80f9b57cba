"""Locks that follow from a build of torch, and those that are refused."""

import hashlib
import subprocess
from zipfile import ZipFile

import pytest
import yaml

from kernelgate.build import solve
from kernelgate.config.matrix import Environment
from kernelgate.errors import BadInput, CannotRun
from kernelgate.project import Project
from kernelgate.sandbox import conda, pip
from kernelgate.sandbox.locks import GATE_TOOLS, CondaPackage, Lock, checked_gate_lock, request
from tests.extensions import KERNEL, PYTHON, toolchain
from tests.https_proxy import playing_every_https_host
from tests.indexes import serving_indexes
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
    def solved(specs, *_):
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


@pytest.fixture
def indexes(tmp_path_factory, monkeypatch):
    with serving_indexes(tmp_path_factory.mktemp("indexes"), monkeypatch) as served:
        yield served


def build_lock(root, torch, **matrix):
    project = project_with(root, python=["3.12"], torch=[torch], targets={"sm90": {}}, **matrix)
    (lock,) = solve.Solver().solve(project, ["build"]).values()
    return lock


@pytest.mark.parametrize(
    ("torch", "own", "message"),
    [
        ("2.40.0+cu132", ["setuptools<70"], r"(?s)lock of build .*setuptools>=77.*setuptools<70"),
        ("2.40.0+cu130", ["setuptools<70"], r"(?s)lock of build .*setuptools>=77.*setuptools<70"),
        ("2.39.0+cu132", [], r"no wheels for Python 3.12. Add `- {torch: 2.39.0\+cu132, python: 3.12}`"),
        ("2.39.0+cu130", [], r"no wheels for Python 3.12. Add `- {torch: 2.39.0\+cu130, python: 3.12}`"),
        ("2.41.0+cu130", [], r"No index has torch 2.41.0\+cu130"),
    ],
)
def test_a_lock_that_fails_names_the_real_cause(tmp_path, indexes, capsys, torch, own, message):
    indexes.wheel("setuptools", "69")
    for version, pythons in (("2.40.0", ["3.12"]), ("2.39.0", ["3.11"])):
        indexes.torch(version, "13.2", pythons)
        indexes.torch(f"{version}+cu130", "13.0", pythons)
    with pytest.raises(BadInput, match=message):
        build_lock(tmp_path, torch, environments={"build": {"pip": own}})
    assert ("own index" in capsys.readouterr().err) == torch.endswith("cu130")


@pytest.mark.parametrize(("label", "cuda", "nvcc"), [("cu130", "13.0", (13, 0)), ("cu139", "13.9", (13, 2))])
def test_without_a_mirror_even_a_cuda_that_uv_and_conda_forge_lack_is_locked(
    tmp_path, indexes, monkeypatch, label, cuda, nvcc
):
    indexes.torch("2.40.0+cpu", None)
    indexes.torch(f"2.40.0+{label}", cuda)
    monkeypatch.delenv(pip.TORCH_INDEX_VARIABLE)
    with playing_every_https_host(indexes.folder, monkeypatch):
        lock = build_lock(tmp_path, f"2.40.0+{label}")
        pip.unpack(lock.torch, "3.12", tmp_path / "site")
    assert (lock.torch.version, lock.nvcc) == (f"2.40.0+{label}", nvcc)
    assert (tmp_path / "site/torch/lib/libtorch_cuda.so").is_file()


def test_only_a_lock_of_the_first_format_may_hold_one_more_gate_tool():
    wanted = Environment(pip=tuple(sorted(GATE_TOOLS.pip)))

    def answers(number, *more):
        requested = Environment(pip=tuple(sorted([*wanted.pip, *more])))
        return Lock(format=number, requested=requested, conda=()).answers(wanted)

    assert [answers(1), answers(1, "a"), answers(1, "a", "b")] == [True, True, False]
    assert [answers(2), answers(2, "a")] == [True, False]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", "[project]\nname = 'Own_Kernels'"),
        ("setup.py", "NAME = 'Own_Kernels'\nsetup(name=NAME)"),
        ("setup.cfg", "[metadata]\nname = Own_Kernels"),
    ],
)
def test_a_package_of_the_project_is_never_taken_from_the_index(file, text, tmp_path):
    packages = [{"path": "."}, {"path": "kernels"}]
    project = project_with(tmp_path, torch=["2.11.0+cu130"], targets={"sm90": {}}, packages=packages)
    (tmp_path / "pyproject.toml").write_text(
        "[project]\nname = 'a'\ndependencies = ['own-kernels>=1', 'einops']"
    )
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / file).write_text(text)
    wanted = request(project, project.matrix.gate_lock(*project.variants("sm90"))).pip
    assert "einops" in wanted
    assert "own-kernels>=1" not in wanted
