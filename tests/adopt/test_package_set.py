"""A repository whose package needs another one that lies beside or within it."""

import pytest

from tests.adopt.adopting import run_init, setup_py

pytestmark = pytest.mark.usefixtures("no_index")

FLAGS = "extra_compile_args=['-std=c++17', '-gencode=arch=compute_90a,code=sm_90a']"


def pure(arguments=""):
    return f"from setuptools import setup\nsetup(name='toy', version='1.0', packages=['toy'], {arguments})"


def native(name, options="", version="1.0", source="a.cu"):
    modules = f"[CUDAExtension('{name}_ops', ['{source}'], {options})]"
    setup = setup_py(modules=modules, arguments=f"version='{version}', install_requires=['einops']")
    return setup.replace("name='toy'", f"name='toy-{name}'")


@pytest.mark.parametrize(
    "main",
    [
        {"setup.py": pure(), "toy/__init__.py": "from . import layer", "toy/layer.py": "import fast_ops"},
        {"setup.py": pure("install_requires=['toy_fast']"), "toy/__init__.py": ""},
    ],
)
def test_the_kernels_that_it_needs_are_built_with_it_and_decide_its_gpus_and_torch(tmp_path, main):
    files = {
        "csrc/fast/setup.py": native("fast", FLAGS),
        "csrc/extra/setup.py": native("extra"),
        "examples/demo/setup.py": native("fast"),
        "toy/later.py": "import extra_ops",
        "tests/test_a.py": "import toy, fast_ops\ndef test_it(): pass",
    }
    project, said = run_init(tmp_path, main | files)
    matrix, gates = project.matrix, project.policy.gates
    assert [(it.path, it.pure) for it in matrix.packages] == [(".", True), ("csrc/fast", False)]
    assert matrix.targets["gpu"].architectures == ("sm_90a",)
    assert "held to <2.15, because csrc/fast/setup.py passes" in said
    assert matrix.environments["gate"].pip == ("einops",)  # the index may have a stranger's toy-fast
    assert (gates["import"].command[-1], gates["tests"].args) == ("import torch, toy, fast_ops", ())
    assert "leaves out the extensions in csrc/extra. " in said
    assert "one version" not in said


def test_several_are_built_for_the_same_gpus_and_other_versions_are_named(tmp_path):
    files = {
        "python/setup.py": pure(),
        "python/toy/__init__.py": "import a_ops, b_ops, c_ops",
        "a/setup.py": native("a", FLAGS),
        "b/setup.py": native("b", FLAGS.replace("90a", "80"), version="2.0"),
        "c/setup.py": native("c", source="a.cpp"),
    }
    project, said = run_init(tmp_path, files, "python")
    assert [(it.path, it.force_architectures, it.jit) for it in project.matrix.packages] == [
        ("python", False, False),
        ("a", False, False),
        ("b", True, False),
        ("c", False, True),
    ]
    assert "the packages have 1.0 in python and 1.0 in a and 2.0 in b" in said
