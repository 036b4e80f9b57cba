"""What `init` learns from a dry run of setup.py, and from the build files' text where that stops."""

import pytest

from tests.adopt.adopting import adopted, run_init, setup_py

pytestmark = pytest.mark.usefixtures("no_index")

NEEDS = "einops  # for shapes\r\n\r\ntorch<2.14\r\n"
DYNAMIC = """
[project]
name = "toy"
dynamic = ["dependencies"]
[tool.setuptools.dynamic]
dependencies = {file = ["needs.txt"]}
"""
BY_PROGRAM = """
def needs():
    try:
        subprocess.run(["rocm-smi"], check=True)
    except FileNotFoundError:
        return ["einops", "torch<2." + str(14)]
"""


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": setup_py(arguments="install_requires=open('needs.txt').readlines()")},
        {"setup.py": setup_py(BY_PROGRAM, arguments="install_requires=needs()")},
        {"setup.py": setup_py(), "setup.cfg": "[options]\ninstall_requires =\n  einops\n  torch<2.14\n"},
        {"setup.py": setup_py(), "setup.cfg": "[options]\ninstall_requires = file: needs.txt\n"},
        {"pyproject.toml": DYNAMIC},
    ],
)
def test_requirements_that_are_computed_or_kept_elsewhere(tmp_path, files):
    project, said = run_init(tmp_path, files | {"needs.txt": NEEDS})
    assert (project.matrix.torch, project.matrix.environments["gate"].pip) == (("2.13.0+cu130",), ("einops",))
    assert "not read" not in said


def test_what_the_build_imports_and_includes_is_added_to_its_environment(tmp_path):
    files = {
        "setup.py": setup_py("import numpy", "libraries=['cublas']"),
        "a.cu": "#include <curand_kernel.h>",
    }
    build = adopted(tmp_path, files).matrix.environments["build"]
    assert (build.conda, build.pip) == (("libcublas-dev", "libcurand-dev"), ("numpy",))


@pytest.mark.parametrize(
    ("files", "conda"),
    [
        ({}, ("glm", "sparsehash")),
        ({"third_party/maths/glm/glm.hpp": ""}, ("sparsehash",)),
        ({".gitmodules": '[submodule "third_party/glm"]'}, ("sparsehash",)),
    ],
)
def test_so_is_a_library_of_headers_that_it_has_no_copy_of(tmp_path, files, conda):
    sources = {
        "fill.cu": '#include "a.h"\n#include <glm/glm.hpp>\n#ifdef MORE\n#include <boost/any.hpp>\n#endif',
        "a.h": "#include <google/dense_hash_map>",
    }
    assert (
        adopted(tmp_path, {"setup.py": setup_py()} | sources | files).matrix.environments["build"].conda
        == conda
    )


def test_so_are_the_programs_that_it_stops_without_and_a_setuptools_that_has_pkg_resources(tmp_path):
    before = """
from pkg_resources import parse_version
assert parse_version(torch.version.cuda) > parse_version("9.0")
subprocess.run(["git", "submodule", "update"])
try: subprocess.run(["make"])
except OSError: pass
"""
    files = {"setup.py": setup_py(before), "pyproject.toml": "[build-system]\nrequires = ['setuptools']"}
    project, said = run_init(tmp_path, files)
    build = project.matrix.environments["build"]
    assert (build.conda, build.pip, "dry run" in said) == (("git",), ("setuptools<81",), False)


@pytest.mark.parametrize(("mode", "writes"), [("w", True), ("r", False)])
def test_a_build_command_that_writes_files_may_do_so(tmp_path, mode, writes):
    before = (
        f"from setuptools.command import build\nclass Own(build.build):\n def run(self): open('f', {mode!r})"
    )
    assert adopted(tmp_path, {"setup.py": setup_py(before)}).matrix.packages[0].writes_sources == writes


def test_files_in_the_way_and_a_version_from_the_clock_are_named(tmp_path):
    own = dict.fromkeys(["ci/requirements.txt", "noxfile.py"], "# mine")
    theirs = {".github/workflows/release.yml": "jobs: {a: {steps: [{run: python -m build; twine upload}]}}"}
    said = run_init(tmp_path, {"setup.py": setup_py("import time; time.strftime('%F')"), **own, **theirs})[1]
    assert "rename your own ci/requirements.txt" in said
    assert "wrote  .github/workflows/kernelgate-release.yml" in said
    assert "still published by your release.yml." in said
    assert "sessions.register()" in said
    assert "reads the clock" in said
    for name in own:
        (tmp_path / name).rename(tmp_path / f"{name}.old")
    assert "your own" not in run_init(tmp_path, {})[1]


def test_a_dry_run_changes_nothing_and_notices_a_build_that_would(tmp_path):
    before = """
import pathlib, shutil
open("version.py", "w").write("1"), pathlib.Path("kept").write_text("lost"), os.makedirs("made")
shutil.rmtree("toy"), os.remove("kept"), shutil.copy("kept", "copy"), os.system("touch ran")
subprocess.run(["git", "init", "nested"], check=True)
"""
    project, said = run_init(tmp_path, {"setup.py": setup_py(before), "kept": "1", "toy/__init__.py": ""})
    ours = {".git", ".github", ".gitignore", "ci", "docker", "noxfile.py"}
    assert {it.name for it in tmp_path.iterdir()} - ours == {"setup.py", "kept", "toy"}
    assert ((tmp_path / "kept").read_text(), project.matrix.packages[0].writes_sources) == ("1", True)
    assert "dry run" not in said


@pytest.mark.parametrize(
    ("stop", "reason"),
    [("raise SystemExit('no')", "SystemExit: no"), ("os.open('made', os.O_CREAT)", "does not allow open")],
)
def test_where_it_stops_the_text_is_read(tmp_path, stop, reason):
    before = f"{stop}\nFORCE = os.getenv('A_FORCE_BUILD', 'FALSE') == 'TRUE'\nCUDA = os.getenv('FORCE_CUDA')"
    options = "extra_compile_args=['-gencode', 'arch=compute_80,code=sm_80']"
    arguments = "python_requires='>=3.13.1,<3.14', setup_requires=['torch<2.9'], install_requires=needs()"
    project, said = run_init(tmp_path, {"setup.py": setup_py(before, options, arguments)})
    matrix, gpu = project.matrix, project.matrix.targets["gpu"]
    assert (matrix.python, matrix.torch, gpu.architectures) == (("3.13",), ("2.8.0+cu128",), ("sm_80",))
    assert (matrix.packages[0].env, gpu.env) == ({"A_FORCE_BUILD": "TRUE"}, {"FORCE_CUDA": "1"})
    assert matrix.packages[0].force_architectures
    assert reason in said
    assert "requirements were not read" in said
    assert not (tmp_path / "made").exists()
