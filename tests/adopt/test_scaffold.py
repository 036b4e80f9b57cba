import json
import re

import pytest

from kernelgate.adopt.extension import inspect
from tests.extensions import KERNEL, PYTHON, ROOT, Extension

CMAKE_PROJECT = {
    "pyproject.toml": '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
    '[project]\nname = "Tiny-Kernels"\nversion = "2.0"\n',
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.28)\nproject(tiny CUDA)\n"
    "add_library(tiny SHARED kernel.cu)\ninstall(TARGETS tiny DESTINATION tiny_kernels)\n",
    "kernel.cu": KERNEL,
}


def adopt(extension):
    """As the manual says, but for one Python, and with only the environment that a build needs."""
    extension.run("init")
    matrix = extension.root / "ci/matrix.yaml"
    matrix.write_text(re.sub(r"(?m)^python: .*", f"python: [{PYTHON}]", matrix.read_text()))
    extension.run("lock", "build")
    extension.commit()


def only_library(extension, target):
    (wheel,) = extension.dist(target).glob("*.whl")
    (library,) = json.loads(extension.run("audit", wheel, "--json", "--require", target))["libraries"]
    return wheel.name, library


def test_the_example_goes_from_init_to_a_reproducible_wheel(tmp_path):
    extension = Extension.copied(ROOT / "examples/scale_add", tmp_path / "example")
    adopt(extension)
    extension.run("build", "sm70", "--engine", "host", "--verify")

    name, library = only_library(extension, "sm70")
    assert name.startswith("scale_add-0.1.0+sm70-")
    assert (library["architectures"], library["build_paths"]) == (["sm_70"], [])
    assert "libtorch_cpu.so" in library["links"]
    assert extension.record("sm70").items() >= {"verified": True, "dirty": False, "version": "0.1.0"}.items()
    assert extension.git("status", "--porcelain") == ""


def test_a_scikit_build_project_does_too(tmp_path):
    extension = Extension(tmp_path)
    extension.write(CMAKE_PROJECT)
    adopt(extension)
    extension.run("build", "sm100", "--engine", "host", "--verify")
    assert only_library(extension, "sm100")[1]["architectures"] == ["sm_100"]


def test_cmake_gives_the_same_bytes_on_the_host_and_in_a_container(tmp_path):
    extension = Extension.scripted(tmp_path)
    extension.commit(CMAKE_PROJECT)
    extension.run("build", "sm90", "--engine", "host")
    on_host = extension.record("sm90")["wheels"]
    extension.run("build", "sm90", "--engine", "docker")
    assert extension.record("sm90")["wheels"] == on_host


def test_nothing_is_overwritten(tmp_path):
    extension = Extension(tmp_path)
    extension.commit(CMAKE_PROJECT | {"noxfile.py": "# mine", ".gitignore": "dist\n"})
    output = extension.run("init")
    assert "kept   noxfile.py" in output
    assert "Add /evidence/" in output
    assert extension.git("diff") == ""
    assert list(extension.project.policy.gates) == ["audit", "screen", "sanitizer"]
    assert (tmp_path / "docker/Dockerfile").read_text() == (ROOT / "docker/Dockerfile").read_text()

    extension.commit()
    assert "wrote" not in extension.run("init")
    assert extension.git("status", "--porcelain") == ""


@pytest.mark.parametrize("files", [{}, {"setup.py": "def ("}, {"pyproject.toml": "[project"}])
def test_a_folder_that_is_not_an_extension_is_left_alone(tmp_path, files):
    extension = Extension(tmp_path)
    extension.commit(files)
    extension.run("init", expect=2)
    assert extension.git("status", "--porcelain") == ""


def test_what_is_read_from_a_setup_py_without_running_it(tmp_path):
    (tmp_path / "setup.py").write_text(
        "raise SystemExit\nimport torch\nNAME = 'fast-thing'\n"
        "FORCE = os.getenv('THING_FORCE_BUILD', 'FALSE') == 'TRUE'\nCUDA = os.getenv('FORCE_CUDA')\n"
        "flags = ['-gencode', 'arch=compute_80,code=sm_80']\n"
        "setup(name=NAME, version=find(), python_requires='>=3.12.1', install_requires=['torch<2.9', 'einops'])"
    )
    found = inspect(tmp_path)
    assert (found.module, found.pythons, found.hard_codes_architectures) == (
        "fast_thing",
        ["3.12", "3.13"],
        True,
    )
    assert found.variables == {"FORCE_CUDA": "1", "THING_FORCE_BUILD": "TRUE"}
    assert found.build_requires == ["packaging", "setuptools", "torch<2.9", "wheel"]
    assert found.run_requires == ["einops", "pytest", "torch<2.9"]
