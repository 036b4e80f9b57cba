import json
import os
import re
import subprocess
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest
from uv import find_uv_bin

from kernelgate.audit.torch_symbols import installed_version
from kernelgate.build.feasible import check_torch_build
from kernelgate.build.record import read_build
from kernelgate.config.torch_builds import TorchBuild
from kernelgate.errors import BadInput
from kernelgate.sandbox.locks import request
from tests.adopt.adopting import adopted, run_init, setup_py
from tests.extensions import KERNEL, PYTHON, ROOT, Extension
from tests.indexes import offline

OLDEST_TORCH = "2.10.0+cu128"
OWN_WORKFLOW = 'jobs: {wheel: {steps: [run: TORCH_CUDA_ARCH_LIST="9.0a;10.0+PTX" python -m build]}}'
CMAKE_PROJECT = {
    "pyproject.toml": '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
    '[project]\nname = "Tiny-Kernels"\nversion = "2.0"\n',
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.28)\nproject(tiny CUDA)\n"
    "add_library(tiny SHARED kernel.cu)\ninstall(TARGETS tiny DESTINATION tiny_kernels)\n",
    "kernel.cu": f"#include <bzlib.h>{KERNEL}",  # a header of one of the environment's conda packages
}


def adopt(extension, torch):
    """As the manual says, but with only the environment that a build needs."""
    extension.write({".github/workflows/wheels.yml": OWN_WORKFLOW})
    extension.run("init", "--gpu", "sm90", env=os.environ | offline(extension.root))
    matrix = extension.root / "ci/matrix.yaml"
    matrix.write_text(re.sub(r"(?m)^torch: .*", f"torch: [{torch}]", matrix.read_text()))
    extension.run("lock", "build")
    extension.commit()
    extension.run("build", "gpu", "--engine", "host", "--verify")
    (wheel,) = extension.root.glob(f"dist/gpu/py{PYTHON}-torch{torch.replace('+', '-')}/*.whl")
    (library,) = json.loads(extension.run("audit", wheel, "--json", "--require", "sm90,sm100"))["libraries"]
    assert (library["architectures"], library["build_paths"]) == (["sm_90a", "sm_100", "compute_100"], [])
    return wheel, library


def test_the_example_goes_from_init_to_a_reproducible_wheel(tmp_path, monkeypatch):
    """With the torch that is installed here, from the cache that it came through: any other is 4 GB to fetch."""
    uv_cache = subprocess.check_output([find_uv_bin(), "cache", "dir"], text=True).strip()
    monkeypatch.setenv("UV_CACHE_DIR", uv_cache)
    installed = installed_version(Path(find_spec("torch").origin).parent)
    torch = TorchBuild.parse(installed if "+cu" in installed else OLDEST_TORCH)
    extension = Extension.copied(ROOT / "examples/scale_add", tmp_path / "example")
    setup = extension.root / "setup.py"
    setup.write_text("import torch\nassert torch.cuda.is_available()\n" + setup.read_text())
    wheel, library = adopt(extension, str(torch))

    label = f"{torch.backend}.torch{torch.version}"
    assert re.fullmatch(rf"scale_add-0.1.0\+{label}-cp.*-manylinux_2_28_x86_64.whl", wheel.name)
    (metadata,) = distributions(path=[str(wheel)])
    assert f"torch=={torch.version}" in metadata.requires
    assert "libtorch_cpu.so" in library["links"]
    record = read_build(wheel.parent)
    assert (record.verified, record.dirty, list(record.sdists)) == (True, False, ["scale_add-0.1.0.tar.gz"])
    assert extension.git("status", "--porcelain") == ""
    assert list(extension.project.policy.gates) == ["audit", "import", "tests", "hunt", "screen", "sanitizer"]


def test_a_scikit_build_project_in_a_subfolder_does_too(tmp_path):
    extension = Extension(tmp_path)
    extension.write({f"python/{name}": text for name, text in CMAKE_PROJECT.items()})
    assert adopt(extension, OLDEST_TORCH)[0].name.startswith("tiny_kernels-2.0+gpu-")  # it serves every torch


@pytest.mark.needs("docker")
def test_cmake_gives_the_same_bytes_on_the_host_and_in_a_container(tmp_path):
    extension = Extension.scripted(tmp_path)
    extension.commit(CMAKE_PROJECT)
    extension.run("build", "sm90", "--engine", "host")
    on_host = extension.record("sm90")["wheels"]
    extension.run("build", "sm90", "--engine", "docker")
    assert extension.record("sm90")["wheels"] == on_host


def test_nothing_is_overwritten(tmp_path, no_index):
    extension = Extension(tmp_path)
    extension.commit(CMAKE_PROJECT | {"noxfile.py": "# mine", ".gitignore": "dist\n"})
    output = extension.run("init")
    assert "kept   noxfile.py" in output
    assert "Add /evidence/" in output
    assert extension.git("diff") == ""
    assert list(extension.project.policy.gates) == ["audit", "import"]
    assert (tmp_path / "docker/Dockerfile").read_text() == (ROOT / "docker/Dockerfile").read_text()

    extension.commit()
    assert "wrote" not in extension.run("init")
    assert extension.git("status", "--porcelain") == ""


@pytest.mark.parametrize("files", [{}, {"setup.py": "def ("}, {"pyproject.toml": "[project"}])
def test_a_folder_that_is_not_an_extension_is_left_alone(tmp_path, no_index, files):
    extension = Extension(tmp_path)
    extension.commit(files)
    extension.run("init", expect=2)
    assert extension.git("status", "--porcelain") == ""


def test_only_pythons_that_the_torch_has_are_listed_and_comments_among_requirements_are_skipped(
    tmp_path, no_index
):
    setup = 'setup(python_requires=">=3.12", install_requires="""# needed\n\ntorch~=2.4.0  # old""")'
    project = adopted(tmp_path, {"setup.py": setup})
    assert (project.matrix.python, project.matrix.torch) == (("3.12",), ("2.4.1+cu121",))


@pytest.mark.parametrize(
    ("required", "torch", "architectures"),
    [
        ("torch<2.12", "2.11.0+cu130", "sm75 sm80 sm86 sm90 sm100 sm120"),
        ("Torch==2.9.0", "2.9.0+cu128", "sm70 sm75 sm80 sm86 sm90 sm100 sm120"),
        ("torch==2.10.0+cu126", "2.10.0+cu126", "sm50 sm60 sm70 sm75 sm80 sm86 sm90"),
    ],
)
def test_with_nothing_to_go_by_the_matrix_serves_what_the_required_torch_does(
    tmp_path, no_index, required, torch, architectures
):
    project = adopted(tmp_path, {"setup.py": setup_py(arguments=f"install_requires=[{required!r}]")})
    assert (project.matrix.torch, project.matrix.targets["gpu"].ptx) == ((torch,), True)
    assert [it.name for it in project.matrix.devices("gpu")] == architectures.split()
    for variant in project.variants("sm90"):
        check_torch_build(project.matrix, variant)
        assert f"torch=={variant.torch}" in request(project, project.matrix.build_lock(variant)).pip
    assert {*project.policy.channels["rehearsal"].audit_only} == {*architectures.split()} - {"sm90"}


@pytest.mark.parametrize(("within", "arguments"), [(".", []), ("libs/my op", []), ("libs", ["my op"])])
def test_a_package_in_a_subfolder(tmp_path, no_index, within, arguments):
    files = {"pyproject.toml": "[tool.ruff]", "libs/my op/setup.py": "", "examples/demo/setup.py": ""}
    (package,) = adopted(tmp_path, files, *arguments, within=within).matrix.packages
    assert (package.path, package.sources) == ("libs/my op", ())


def test_a_subfolder_that_reads_files_above_it_gets_them(tmp_path, no_index):
    project = adopted(tmp_path, {"python/setup.py": "sources = ['../csrc/op.cu']"})
    assert project.matrix.packages[0].sources == (".",)


def test_several_packages_are_named(tmp_path, no_index):
    with pytest.raises(BadInput, match="several packages: one, two"):
        adopted(tmp_path, {"one/setup.py": "", "two/setup.py": ""})


def test_of_several_packages_the_one_for_torch_is_taken(tmp_path, no_index):
    files = {"for_jax/setup.py": "import jax  # not torch", "for_torch/setup.py": setup_py()}
    assert adopted(tmp_path, files).matrix.packages[0].path == "for_torch"


def test_the_projects_own_settings_for_actionlint_are_not_in_the_way(tmp_path, no_index):
    _, said = run_init(tmp_path, {"setup.py": setup_py(), ".github/actionlint.yaml": "# its own"})
    assert "kept   .github/actionlint.yaml" in said
    assert "rename" not in said


@pytest.mark.parametrize(
    ("settings", "tags", "version"),
    [
        ("[tool.setuptools_scm]", ["v9.0", "toy-v1.2.9", "nightly"], "1.2.10"),
        ("[tool.hatch.version]\nsource = 'vcs'", ["2.0rc1"], "2.0"),
        ("[tool.setuptools_scm]", [], "0.1.0"),
        ("[tool.setuptools.dynamic]\nversion = {attr = 'toy.__version__'}", ["v1.0"], None),
    ],
)
def test_a_version_that_comes_from_git_is_stated(tmp_path, no_index, settings, tags, version):
    extension = Extension(tmp_path)
    for tag in tags:
        extension.commit({"README.md": tag})
        extension.git("tag", tag)
    pyproject = f"[build-system]\nrequires = ['setuptools-scm']\n{settings}"
    project, said = run_init(tmp_path, {"setup.py": setup_py(), "pyproject.toml": pyproject})
    assert project.matrix.packages[0].env.get("SETUPTOOLS_SCM_PRETEND_VERSION") == version
    assert ("PRETEND_VERSION" in said) == bool(version)


@pytest.mark.parametrize(
    ("tag", "reach"),
    [
        ("'cp39'", ("python",)),
        ("torch.cuda.is_available() and 'cp39'", ()),
        ("False", ()),
        ("torch.__version__ >= '2.6.0' and 'cp39'", ("python",)),
        ("(2, 6) < torch.__version__ < '10' and 'cp39'", ("python",)),
        ("(torch.__version__ < '2.6' or torch.__version__ == 'parrots') and 'cp39'", ()),
    ],
)
def test_a_wheel_that_is_abi3_for_every_target_is_compiled_once(tmp_path, no_index, tag, reach):
    modules = "[CUDAExtension('a', ['a.cu' if torch.cuda.is_available() else 'a.cpp'])]"
    setup = setup_py(modules=modules, arguments=f"options={{'bdist_wheel': {{'py_limited_api': {tag}}}}}")
    assert adopted(tmp_path, {"setup.py": setup}).matrix.one_build_for == reach


def test_a_cmake_project_that_needs_three_settings(tmp_path, no_index):
    lists = """
        set(GPU_BACKEND "cpu" CACHE STRING "cpu or cuda")
        target_link_libraries(tiny CUDA::cudart CUDA::cublasLt CUDA::cusparse)
        set_target_properties(tiny PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/tiny")
    """
    project = adopted(tmp_path, CMAKE_PROJECT | {"CMakeLists.txt": lists})
    (package,) = project.matrix.packages
    assert (package.writes_sources, package.env) == (True, {})
    switches = {name: target.env for name, target in project.matrix.targets.items()}
    assert switches == {"gpu": {"CMAKE_ARGS": "-DGPU_BACKEND=cuda"}, "cpu": {}}
    wanted = request(project, project.matrix.build_lock(project.variants("gpu")[0]))
    assert {"libcublas-dev", "libcusparse-dev", "cmake", "cuda-nvcc-impl"} <= set(wanted.conda)
    assert wanted.pip == ("build", "scikit-build-core")  # and no torch, which this build never reads
