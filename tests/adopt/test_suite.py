"""The tests gate that `init` writes."""

import ast
import shlex
from zipfile import ZipFile

import pytest

from kernelgate.adopt import pytest_options, skips
from kernelgate.build.record import read_build, wheel_digests
from tests.adopt.adopting import adopted, run_init, setup_py
from tests.gates.toy import Toy

pytestmark = pytest.mark.usefixtures("no_index")

TEST = "def test_it(): pass\n"
TOY = {"setup.py": setup_py(), "toy/__init__.py": ""}
WITH_CPU = setup_py(modules="[CUDAExtension('a', ['a.cu'] if torch.cuda.is_available() else ['a.cpp'])]")


@pytest.mark.parametrize(
    ("names", "settings", "paths"),
    [
        (["test/test_a.py", "test/deep/b_test.py", "training/tests/test_c.py"], "", ["test"]),
        (["toy/ops/tests/test_a.py", "examples/tests/test_b.py"], "", ["toy/ops/tests"]),
        (["test_a.py", "third_party/x/tests/test_b.py"], "", ["test_a.py"]),
        (["qa/check_a.py", "tests/test_b.py"], "testpaths = qa/\npython_files = check_*.py", ["qa"]),
        (["other/tests/test_a.py", "other/setup.py", "bench/test_b.py"], "", None),
        (["test.py", "tests/tests_a.py", "toy/testing.py"], "", ["test.py", "tests/tests_a.py"]),
        (["test.py", "tests/test_a.py"], "", ["tests"]),
    ],
)
def test_the_tests_are_found_wherever_they_are(tmp_path, names, settings, paths):
    files = TOY | dict.fromkeys(names, TEST) | {"pytest.ini": f"[pytest]\n{settings}"}
    gate = adopted(tmp_path, files).policy.gates.get("tests")
    assert (gate and list(gate.paths)) == paths


def test_tests_beside_a_package_in_a_subfolder(tmp_path):
    files = {f"python/{name}": text for name, text in TOY.items()} | {
        "tests/test_a.py": f"import toy\n{TEST}"
    }
    gate = adopted(tmp_path, files).policy.gates["tests"]
    assert (gate.paths, gate.args) == (("tests",), ())


def test_a_package_in_a_subfolder_keeps_tests_that_pytest_runs_only_by_name(tmp_path):
    files = {f"python/{name}": text for name, text in (TOY | {"toy/test.py": TEST}).items()}
    assert adopted(tmp_path, files).policy.gates["tests"].paths == ("python/toy/test.py",)


def test_they_get_what_they_import_and_the_plugins_that_they_use_and_no_other_tool(tmp_path):
    extras = ["apache-tvm-ffi>=1", "pytest-timeout<9", "pytest-cov", "black", "seaborn"]
    files = {
        "setup.py": setup_py(arguments=f"extras_require={{'dev': {extras}}}"),
        "toy/__init__.py": "from . import layers\ndef later(): import seaborn",
        "toy/layers.py": "import einops",
        "pyproject.toml": "[tool.pytest.ini_options]\nasyncio_mode = 'auto'\naddopts = '-m \"not slow\"'",
        "tests/conftest.py": "from PIL import Image",
        "tests/helpers.py": "import tvm_ffi",
        "tests/test_a.py": f"import helpers, json, toy._C, numpy\n@pytest.mark.timeout(9)\n{TEST}",
        "tests/test_b.py": f"import undeclared\n{TEST}",
        "tests/long/test_c.py": f"import pandas\n{TEST}",
        "Makefile": "test:\n\tpytest \\\n\t--ignore=tests/long tests\n\nother:\n\tpytest --ignore=tests/test_a.py\n",
    }
    project, said = run_init(tmp_path, files)
    wanted = ("apache-tvm-ffi>=1", "einops", "pillow", "pytest-asyncio", "pytest-timeout<9")
    assert project.matrix.environments["gate"].pip == wanted
    gate = project.policy.gates["tests"]
    assert " ".join(gate.args) == "-p asyncio -p timeout --ignore=tests/long --ignore=tests/test_b.py"
    assert gate.may_skip == ("mark:slow", "tests/long", "tests/test_b.py")
    assert "leave out 1 of 2 test files, which import undeclared" in said


@pytest.mark.parametrize(
    ("text", "pip", "conda"),
    [
        ("from torch.testing._internal.common_utils import TestCase", ("expecttest",), ()),
        ("from torch.testing._internal import hypothesis_utils", ("expecttest", "hypothesis"), ()),
        ("def check(f): return torch.compile(f)", (), ("gxx 11.*",)),
        ("from triton import jit", (), ("gxx 11.*",)),
        ("import torch.testing  # not torch.compile(f)", (), ()),
    ],
)
def test_they_get_what_torch_needs_on_their_behalf(tmp_path, text, pip, conda):
    gate = adopted(tmp_path, TOY | {"tests/test_a.py": f"{text}\n{TEST}"}).matrix.environments.get("gate")
    assert ((gate.pip, gate.conda) if gate else ((), ())) == (pip, conda)


SCRIPT = "def test_it(case): assert case\nif __name__ == '__main__': test_it(1)\n"


def test_files_that_cannot_pass_in_a_gate_are_left_out_and_named(tmp_path):
    cannot = {
        "test_attention_rocm.py": TEST,
        "test_download.py": "def test_it(): AutoModel.from_pretrained('gpt2')",
        "test_nccl.py": "def rank(n): init_process_group('nccl')\ndef test_it(): mp_spawn(rank, nprocs=4)",
        "test_own_folder.py": f"model = '/mnt/models/llama'\n{TEST}",
        "test_script_sm100.py": SCRIPT,
        "test_script_spawns.py": f"{SCRIPT}mp.spawn(test_it)",
        "test_second_gpu.py": f"devices = ['cuda:2']\n{TEST}",
        "test_url.py": f"import from_git\n{TEST}",
        "test_uv_source.py": f"import by_uv\n{TEST}",
    }
    can = {
        "test_asks.py": f"devices = ['cuda:0', 'cuda:1'][: torch.cuda.device_count()]\n{TEST}",
        "test_gloo.py": "def rank(n): init_process_group('gloo')\ndef test_it(): mp.spawn(rank, nprocs=4)",
        "test_ranks.py": "@pytest.mark.skipif(device_count() < 2)\ndef test_it(): mp.spawn(rank, ['nccl'])",
        "test_round_trip.py": "def test_it(tmp_path): m.save_pretrained(tmp_path), M.from_pretrained(tmp_path)",
        "test_shipping.py": "def test_it(tmp_path, n=1): pass\nif __name__ == '__main__': test_it('.')",
    }
    files = {
        "setup.py": setup_py(arguments="extras_require={'test': ['from_git @ git+file:///a']}"),
        "pyproject.toml": "[dependency-groups]\ndev = ['from-git', 'by-uv']\n[tool.uv.sources]\nby-uv = {path = 'a'}",
    }
    project, said = run_init(tmp_path, files | {f"tests/{name}": it for name, it in (cannot | can).items()})
    assert project.policy.gates["tests"].args == tuple(f"--ignore=tests/{name}" for name in cannot)
    assert [name for name in cannot | can if name in said] == list(cannot)
    assert "gate" not in project.matrix.environments  # the index may have a stranger's by-uv


def test_a_program_that_evaluates_a_model_is_no_test(tmp_path):
    program = {"test.py": "def test(model): pass\nif __name__ == '__main__': test(load())"}
    assert list(adopted(tmp_path, TOY | program).policy.gates) == ["audit", "import"]


def test_one_among_the_tests_that_has_no_test_function_is_named(tmp_path):
    main = "\nif __name__ == '__main__': run()"
    files = {"tests/test_a.py": TEST + main, "tests/test_b.py": main, "tests/test_utils.py": "x = 1"}
    assert "No gate runs test_b.py, with" in run_init(tmp_path, TOY | files)[1]


def test_a_script_that_pytest_cannot_call_gets_a_gate_of_its_own(tmp_path):
    scripts = {"tests/test_Dense_Decode.py": SCRIPT, "tests/old/dense_decode_test.py": SCRIPT}
    gates = adopted(tmp_path / "alone", TOY | scripts).policy.gates
    assert {name: it.command[1] for name, it in gates.items() if name not in ("audit", "import")} == {
        "test-dense-decode-1": "tests/old/dense_decode_test.py",
        "test-dense-decode-2": "tests/test_Dense_Decode.py",
    }
    with_fixture = {"tests/test_a.py": SCRIPT, "tests/conftest.py": "@pytest.fixture\ndef case(): return 1"}
    assert list(adopted(tmp_path / "fixture", TOY | with_fixture).policy.gates)[2:] == ["tests", "hunt"]


@pytest.mark.parametrize(
    ("check", "targets"),
    [
        ("major, _ = torch.cuda.get_device_capability()\n assert major == 9", ("sm90",)),
        ("assert torch.cuda.get_device_capability(0) >= (9, 0)", ("sm90", "sm100", "sm120")),
        ("major = torch.cuda.get_device_capability()[0]\n assert major in (7, 8, 9, 10, 12)", None),
        ("if fp8: assert torch.cuda.get_device_capability()[0] == 9", None),
        ("major = version()\n assert major == 9", None),
    ],
)
def test_a_script_for_some_gpus_is_never_run_on_another(tmp_path, check, targets):
    script = {
        "tests/test_a.py": f"def test_it(case): pass\ndef main():\n {check}\nif __name__ == '__main__': main()"
    }
    for_each = setup_py(modules="[CUDAExtension('toy._%d%d' % torch.cuda.get_device_capability(), ['a.cu'])]")
    assert (
        adopted(tmp_path / "apart", {"setup.py": for_each} | script).policy.gates["test-a"].targets == targets
    )
    project, said = run_init(tmp_path / "together", TOY | script)
    assert ("test-a" not in project.policy.gates) == ("only some GPUs" in said) == bool(targets)


def test_a_library_that_the_package_needs_and_nothing_brings_is_named(tmp_path):
    files = {"toy/__init__.py": "import numpy, toy_scatter, toy._C", "tests/test_a.py": f"import toy\n{TEST}"}
    project, said = run_init(tmp_path, TOY | files)
    assert said.count("cannot be imported without") == 1
    assert "cannot be imported without toy_scatter" in said
    assert project.policy.gates["tests"].args == ()  # or the release would pass untested once it is there


def test_so_is_one_that_a_test_can_do_without(tmp_path):
    test = "def test_it():\n try: import reference, einops\n except ImportError: return"
    assert "The tests run without reference (" in run_init(tmp_path, TOY | {"tests/test_a.py": test})[1]


def test_the_import_gate_loads_a_compiled_module_that_the_package_itself_does_not(tmp_path):
    names = "['toy._C', '_top', 'toy._optional', 'toy._ops'] + ['toy._cuda'] * torch.cuda.is_available()"
    modules = f"[CUDAExtension(it, ['a.cu' if 'cuda' in it else 'a.cpp']) for it in {names}]"
    later = (
        "import _top\nfrom .._C import fill\nfrom toy import _cuda\ntry: import toy._optional\nexcept: pass"
    )
    files = TOY | {"setup.py": setup_py(modules=modules), "toy/torch/later.py": later}
    command = adopted(tmp_path, files).policy.gates["import"].command
    assert command[-1] == "import torch, toy, _top, toy._C, toy._optional"


@pytest.mark.parametrize(
    "build_files",
    [
        {"setup.py": setup_py("where = 'Code'", arguments="package_dir={'': where}", modules="[]")},
        {"pyproject.toml": "[project]\nname = 'toy'\n[tool.setuptools.packages.find]\nwhere = ['./Code/']"},
    ],
)
def test_a_package_is_read_in_whichever_folder_its_build_files_name(tmp_path, build_files):
    files = {"Code/toy/__init__.py": "import triton, einops", "old/other/__init__.py": "import pandas"}
    gate = adopted(tmp_path, build_files | files).matrix.environments["gate"]
    assert (gate.pip, gate.conda) == (("einops",), ("gxx 11.*",))


def test_tests_that_need_a_gpu_may_be_left_out_only_on_the_cpu(tmp_path):
    files = {
        "setup.py": WITH_CPU,
        "tests/test_any.py": "def test_it(device): assert device == torch.device('cuda:0') or device",
        "tests/test_bare.py": "def test_it(): torch.ones(1, device='cuda')",
        "tests/test_calls.py": f"import test_bare\n{TEST}",
        "tests/test_marked.py": f"@pytest.mark.skipif(not torch.cuda.is_available(), reason='')\n{TEST}",
    }
    policy = adopted(tmp_path, files).policy
    gpu, cpu = (policy.gates_for(target)["tests"] for target in ("gpu", "cpu"))
    assert (gpu.args, gpu.may_skip) == ((), ())
    left_out = ("tests/test_bare.py", "tests/test_calls.py")
    assert cpu.args == policy.gates_for("cpu")["hunt"].args == tuple(f"--ignore={it}" for it in left_out)
    assert cpu.may_skip == (*left_out, "tests/test_marked.py::test_it")


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        ("def test_a(n):\n if n > 2: pytest.skip()", ["::test_a"]),
        ("def test_a():\n major, _ = get_device_capability()\n if major < 9: pytest.skip()", ["::test_a"]),
        (
            "two = pytest.mark.skipif(device_count() < 2)\n@two\ndef test_a(): pass\ndef test_b(): pass",
            ["::test_a"],
        ),
        ("class TestA:\n @pytest.mark.xfail\n def test_a(self): pass", ["::TestA::test_a"]),
        (
            "@mark.parametrize('a', [param(1, marks=pytest.mark.skip('slow'))])\ndef test_a(a): pass",
            ["::test_a"],
        ),
        ("absent = pytest.importorskip('absent.part')", [""]),
        (
            "try: import absent; OK = 1\nexcept ImportError: OK = 0\npytestmark = pytest.mark.skipif(not OK)",
            [""],
        ),
        ("@pytest.mark.skipif(not os.getenv('RUN_SLOW'))\ndef test_a(): pass", ["::test_a"]),
        ("@pytest.mark.skipif(not os.getenv('RUN_GPU_TESTS'))\ndef test_a(): pass", []),
        ("@unittest.skipUnless(cuda.is_available() and has_fp8())\ndef test_a(): pass", ["::test_a"]),
        ("def test_a():\n if not cuda.is_available(): pass\n elif hopper(): pytest.skip()", ["::test_a"]),
        ("@pytest.mark.skipif(torch.cuda.is_available())\ndef test_a(): pass", ["::test_a"]),
        # Whatever else these ask, none skips where there is a GPU.
        ("def test_a(t):\n if t == torch.bfloat16 and not torch.cuda.is_available(): pytest.skip()", []),
        ("ON = cuda.is_available()\ndef test_a():\n if ON: pass\n elif fp8: pytest.skip()", []),
        ("@unittest.skipUnless(cuda.is_available() or mps.is_available())\ndef test_a(): pass", []),
        # Each of these would hide a wheel whose kernels do not load.
        ("kernels = pytest.importorskip('toy._C')", []),
        ("try: import toy._C\nexcept ImportError: pytest.skip(allow_module_level=True)", []),
        (
            "@pytest.mark.skipif(not toy.has_kernels(), reason='needs the version with fp8')\ndef test_a(): pass",
            [],
        ),
        ("@pytest.mark.skipif(not cuda.is_available() or toy._C is None)\ndef test_a(n): pass", []),
    ],
)
def test_only_skips_by_design_are_allowed_on_a_gpu(source, allowed):
    assert [it.test for it in skips.find(ast.parse(source), {"absent"}) if it.on_gpu] == allowed


def test_a_mark_counts_in_the_files_that_import_it(tmp_path):
    marks = (
        "def several(): return torch.cuda.device_count() > 1\ntwo = unittest.skipUnless(several(), '')\n"
        "built = unittest.skipUnless(toy.has_kernels(), '')"
    )
    tests = "@two\ndef test_a(): pass\n@built\ndef test_b(): pass\ndef test_c(): pass"
    files = {
        "tests/__init__.py": "",
        "tests/common.py": marks,
        "tests/test_all.py": f"from tests.common import *\n{tests}",
        "tests/test_named.py": f"from .common import built, two as both\n{tests.replace('two', 'both')}",
    }
    may_skip = adopted(tmp_path, TOY | files).policy.gates["tests"].may_skip
    assert may_skip == ("tests/test_all.py::test_a", "tests/test_named.py::test_a")


def run_gate(root, files, gate, shipped=()):
    """On a wheel whose `twice` is right. `shipped` are the files that it holds too."""
    toy = Toy(root)
    with ZipFile(toy.wheel, "a") as wheel:
        for name in shipped:
            wheel.writestr(name, files[name])
    record = read_build(toy.wheel.parent).model_copy(update={"wheels": wheel_digests(toy.wheel.parent)})
    toy.write(toy.wheel.with_name("build.json"), record.model_dump_json())
    for name, text in files.items():
        toy.write(name, text)
    code, result = toy.gate(**gate.model_dump(mode="json", exclude_unset=True, exclude={"overrides"}))
    return code, result.details["tests"]


REAL = "def test_it():\n import toy\n assert toy.native.twice(2) == 4\n"


def test_tests_that_are_modules_of_the_package_run_on_the_wheel(tmp_path):
    tests = {"toy/tests/__init__.py": "", "toy/tests/test_a.py": REAL}
    gate = adopted(tmp_path / "adopted", TOY | tests).policy.gates["tests"]
    assert run_gate(tmp_path / "built", TOY | tests, gate, shipped=tests) == (0, {"passed": 1})


@pytest.mark.parametrize(
    "tests",
    [
        {"tests/test.py": f"import test_helpers\n{REAL}", "tests/test_helpers.py": TEST},
        {"test.py": REAL, "tests.py": TEST},
    ],
)
def test_a_file_called_test_py_runs_beside_the_others_and_on_the_wheel(tmp_path, tests):
    gate = adopted(tmp_path / "adopted", TOY | tests).policy.gates["tests"]
    assert run_gate(tmp_path / "built", TOY | tests, gate) == (0, {"passed": 2})


def test_gpu_tests_that_the_usual_run_leaves_out_run_on_the_gpu_and_only_there(tmp_path):
    addopts = "-m 'not gpu and not slow' --ignore tests/cuda --ignore=tests/multi_gpu"
    files = {
        "setup.py": WITH_CPU,
        "pytest.ini": f"[pytest]\ntestpaths = tests\naddopts = {addopts}",
        "tests/test_plain.py": REAL,
        "tests/test_marked.py": f"import pytest\n@pytest.mark.gpu\n{TEST}@pytest.mark.slow\ndef test_slow(): 1 / 0",
        "tests/cuda/test_ignored.py": TEST,
        "gpu_tests/test_beside.py": TEST,
        "tests/multi_gpu/test_two.py": "def test_it(): 1 / 0",
        "other/test_other.py": "def test_it(): 1 / 0",
    }
    project, said = run_init(tmp_path / "adopted", files)
    gpu, cpu = (project.policy.gates_for(it)["tests"] for it in ("gpu", "cpu"))
    assert gpu.may_skip == ("mark:slow", "tests/multi_gpu")
    assert "leave out test_other.py, test_two.py, as your usual run" in said
    assert [
        (code, counts["passed"])
        for code, counts in (run_gate(tmp_path / "gpu", files, gpu), run_gate(tmp_path / "cpu", files, cpu))
    ] == [(0, 4), (0, 1)]
    assert project.policy.gates_for("gpu")["hunt"].args == gpu.args


def test_reports_are_turned_off_since_a_container_cannot_write_them(tmp_path):
    addopts = "--cov toy --cov-report=xml --strict-markers --junitxml out.xml --cov -p no:randomly"
    files = TOY | {"pytest.ini": f"[pytest]\naddopts = {addopts}", "tests/test_a.py": REAL}
    project = adopted(tmp_path, files)
    for kind in ("tests", "hunt"):
        assert project.policy.gates[kind].args == ("-o", "addopts=--strict-markers -p no:randomly")
    assert "gate" not in project.matrix.environments


def test_a_module_or_a_plugin_that_is_not_called_like_its_distribution(tmp_path, indexes):
    indexes.torch("2.40.0", "13.0")
    entry = {"pytest_blocks-1.dist-info/entry_points.txt": "[pytest11]\nother_name = blocks.plugin"}
    indexes.wheel("pytest-blocks", "1", files=entry)
    for name, module in {
        "trainer": "conductor",
        "tool": "linter",
        "site-maker": "pages",
        "wire": "proto",
    }.items():
        indexes.wheel(name, "1", files={f"{module}/__init__.py": ""})
    extras = {"testing": ["tool", "trainer>=1"], "docs": ["site-maker", "pytest_blocks", "pytest-unused"]}
    files = {
        "setup.py": setup_py(arguments=f"install_requires=['wire'], extras_require={extras}"),
        "toy/__init__.py": "import proto",
        "pytest.ini": "[pytest]\naddopts = --blocks",
        "tests/test_a.py": f"import conductor, toy\n{TEST}",
        "tests/test_b.py": f"import pages\n{TEST}",
    }
    project, said = run_init(tmp_path, files)
    assert project.matrix.environments["gate"].pip == ("pytest_blocks", "trainer>=1", "wire")
    assert project.policy.gates["tests"].args == ("-p", "other_name", "--ignore=tests/test_b.py")
    assert "cannot be imported" not in said


def test_a_module_that_comes_along_with_a_declared_library(tmp_path, indexes):
    indexes.torch("2.40.0", "13.0")
    indexes.wheel("launcher", "1", requires=["settings"])
    for name in ("settings", "stranger"):
        indexes.wheel(name, "1")
    files = {
        "setup.py": setup_py(arguments="extras_require={'more': ['launcher']}"),
        "tests/test_a.py": f"import launcher, settings\n{TEST}",
        "tests/test_b.py": f"import stranger\n{TEST}",
    }
    project = adopted(tmp_path, files)
    assert project.matrix.environments["gate"].pip == ("launcher",)
    assert project.policy.gates["tests"].args == ("--ignore=tests/test_b.py",)


def test_the_cpu_keeps_the_usual_run_where_only_the_gpu_needs_arguments(tmp_path):
    files = {"setup.py": WITH_CPU, "pytest.ini": "[pytest]\naddopts = -m 'not cuda'", "tests/test_a.py": TEST}
    policy = adopted(tmp_path, files).policy
    for kind in ("tests", "hunt"):
        assert [policy.gates_for(it)[kind].args for it in ("gpu", "cpu")] == [("-o", "addopts="), ()]


@pytest.mark.parametrize(
    ("usual", "on_gpu", "marks"),
    [
        ("-x -m 'not (needs_cuda or slow)' -q", "-x -m 'not slow' -q", ["slow"]),
        ("'-mnot gpu' -k 'not cuda and (a-b or c)'", "-k '(a-b or c)'", []),
        ("--deselect tests/test_gpu.py::test_a --ignore-glob=*_cuda.py --maxfail=1", "--maxfail=1", []),
        ("-m 'not multi_gpu and not no_cuda' -k 'not 2d'", None, ["multi_gpu", "no_cuda"]),
    ],
)
def test_the_ways_to_leave_gpu_tests_out(usual, on_gpu, marks):
    options = pytest_options.with_gpu_tests(shlex.split(usual))
    assert (options, pytest_options.deselected_marks(options)) == (shlex.split(on_gpu or usual), marks)
