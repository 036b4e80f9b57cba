"""`init` keeps the GPUs, the CPU build and the platforms that a project ships."""

import pytest

from kernelgate.adopt import gpu_code, scaffold
from kernelgate.errors import BadInput
from kernelgate.gpu import Gpu
from tests.adopt.adopting import adopted, run_init, setup_py

pytestmark = pytest.mark.usefixtures("no_index")

RELEASE = ".github/workflows/wheels.yml"
EITHER = "[CUDAExtension('toy._C', ['a.cu']) if cuda else CppExtension('toy._C', ['a.cpp'])]"
BY_LIST = """
KNOWN = {"8.0": "80", "8.9": "89", "9.0": "90a"}
listed = [it.rstrip("a") for it in os.environ["TORCH_CUDA_ARCH_LIST"].split(";")]
flags = [f"-gencode=arch=compute_{KNOWN[it]},code=sm_{KNOWN[it]}" for it in listed]
names = ["toy._all", "toy._hopper"] if "9.0" in listed else ["toy._all"]
"""


def gencode(*numbers):
    return f"extra_compile_args={{'nvcc': {[f'-gencode=arch=compute_{it},code=sm_{it}' for it in numbers]}}}"


def gpus(project):
    target = project.matrix.targets["gpu"]
    return (
        " ".join(chip.number for chip in target.chips),
        target.ptx,
        project.matrix.packages[0].force_architectures,
    )


def workflow(run="python -m build", matrix="{}", runner="ubuntu-24.04"):
    job = f"    runs-on: {runner}\n    strategy:\n      matrix: {matrix}\n    steps:\n      - run: {run}\n"
    return f"on: push\njobs:\n  wheel:\n{job}"


@pytest.mark.parametrize(
    ("text", "numbers", "ptx"),
    [
        ('export TORCH_CUDA_ARCH_LIST="7.5;8.0 9.0;9.0a;12.0+PTX"', "75 80 90a 120", True),
        ("${TORCH_CUDA_ARCH_LIST:-8.0 8.6} CUDA=12.1", "80 86", False),
        ("cuda-archs:\n  - '8.9'\n  - 10.0f\ncuda: 12.1", "89 100f", False),
        ('os.getenv("MY_CUDA_ARCHS", "80;90")', "80 90", False),
        ('set(CMAKE_CUDA_ARCHITECTURES "75-real;86-real")', "75 86", False),
        ("set(CMAKE_CUDA_ARCHITECTURES 75 86)", "75 86", True),
        (
            "-gencode arch=compute_100f,code=sm_100 -gencode=arch=compute_80,code=[sm_80,compute_80]",
            "80 100",
            True,
        ),
        ("nvcc -arch=sm_90a", "90a", True),
        ("arch: 64\nsearch: 8.0\narch: x86_64\nif(ARCH VERSION_GREATER 8.0)", "", False),
    ],
)
def test_the_ways_to_name_architectures(text, numbers, ptx):
    code = gpu_code.read(text)
    assert (" ".join(chip.number for chip in code.chips), code.ptx) == (numbers, ptx)


def test_hard_coded_flags_are_kept_with_their_suffixes_and_left_to_the_build(tmp_path):
    project = adopted(tmp_path, {"setup.py": setup_py(options=gencode("75", "90a", "120"))})
    assert gpus(project) == ("75 90a 120", False, False)
    assert project.policy.channels["rehearsal"].audit_only == ("sm75", "sm120")


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (["compute_80"], ("80 86 90 100 120", True, True)),
        (["sm_80", "compute_90"], ("80 90", True, True)),
        (["[compute_80,sm_80]"], ("80", True, False)),
    ],
)
def test_a_gpu_that_gets_only_ptx_gets_machine_code_too(tmp_path, codes, expected):
    flags = [f"--generate-code=arch=compute_80,code={it}" for it in codes]
    assert gpus(adopted(tmp_path, {"setup.py": setup_py(options=f"extra_compile_args={flags}")})) == expected


def test_a_module_that_lacks_one_of_the_gpus_is_named(tmp_path):
    each = {"old": (75, 80, 86), "new": (80,)}
    modules = ", ".join(f"CUDAExtension({name!r}, ['a.cu'], {gencode(*it)})" for name, it in each.items())
    said = run_init(tmp_path, {"setup.py": setup_py(modules=f"[{modules}]")})[1]
    assert (said.count("has no code for"), "new has no code for sm75, so" in said) == (1, True)


def test_a_dry_run_has_torchs_list_of_architectures(tmp_path):
    options = "extra_compile_args=['-arch=' + torch.cuda.get_arch_list()[-1]]"
    project, said = run_init(tmp_path, {"setup.py": setup_py(options=options)})
    assert (gpus(project), "stopped" in said) == (("75 80 86 90 100 120", True, True), False)


def test_a_chip_that_nvcc_has_dropped_is_named_and_its_flag_replaced(tmp_path):
    project, said = run_init(tmp_path, {"setup.py": setup_py(options=gencode("70", "80"))})
    assert gpus(project) == ("80", False, True)
    assert "leaves out sm70" in said


def test_a_project_for_the_v100_alone_gets_a_torch_that_serves_it(tmp_path):
    project = adopted(tmp_path, {"setup.py": setup_py(options=gencode("70"))})
    assert (gpus(project), project.matrix.torch) == (("70", False, False), ("2.10.0+cu128",))


def test_flags_that_depend_on_nvcc_follow_the_chosen_torch(tmp_path):
    before = "new = 'release 13' in subprocess.check_output([CUDA_HOME + '/bin/nvcc', '-V'], text=True)"
    options = "extra_compile_args=['-gencode=arch=compute_90,code=' + ('sm_90a' if new else 'sm_90')]"
    for torch, expected in (("torch", "90a"), ("torch<2.11", "90")):
        setup = setup_py(before, options, f"install_requires=[{torch!r}]")
        assert gpus(adopted(tmp_path / expected, {"setup.py": setup}))[0] == expected


def test_the_release_workflow_and_its_scripts_name_them_and_a_test_workflow_does_not(tmp_path):
    files = {
        "setup.py": setup_py(),
        RELEASE: workflow("source .github/${{ matrix.cuda }}-env.sh && python setup.py bdist_wheel"),
        ".github/cu128-env.sh": 'export TORCH_CUDA_ARCH_LIST="8.0;12.0+PTX"\r\n# TORCH_CUDA_ARCH_LIST=8.6\r\n',
        ".github/workflows/test.yml": workflow("TORCH_CUDA_ARCH_LIST=8.9 pip install ."),
    }
    assert gpus(adopted(tmp_path, files)) == ("80 120", True, False)


def test_a_list_that_the_build_sets_for_itself(tmp_path):
    setup = setup_py("os.environ.setdefault('TORCH_CUDA_ARCH_LIST', '8.0 8.9+PTX')")
    assert gpus(adopted(tmp_path, {"setup.py": setup})) == ("80 89", True, False)


def test_a_build_that_makes_its_own_flags_is_asked_which_gpus_it_knows(tmp_path):
    setup = setup_py(BY_LIST, "extra_compile_args=flags")
    assert gpus(adopted(tmp_path, {"setup.py": setup})) == ("80 89 90a", False, False)


def test_modules_for_only_some_gpus_need_a_wheel_for_each(tmp_path):
    modules = "[CUDAExtension(it, ['a.cu'], extra_compile_args=flags) for it in names]"
    project = adopted(tmp_path, {"setup.py": setup_py(BY_LIST, modules=modules)})
    channel = project.policy.channels["rehearsal"]
    assert (channel.targets, channel.audit_only) == (("sm80", "sm89", "sm90a"), ("sm80", "sm89"))


BY_GPU = """
number = "%d%d" % torch.cuda.get_device_capability() if torch.cuda.is_available() else "89"
flags = [f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]"]
"""


def test_a_build_for_whichever_gpu_it_finds_is_not_held_to_its_fallback(tmp_path):
    project = adopted(tmp_path, {"setup.py": setup_py(BY_GPU, "extra_compile_args=flags")})
    assert gpus(project) == ("75 80 86 89 90 100 120", True, True)


def test_one_that_names_its_module_for_that_gpu_needs_a_wheel_for_each(tmp_path):
    modules = "[CUDAExtension(f'toy._{number}', ['a.cu'], extra_compile_args=flags)]"
    matrix = adopted(tmp_path, {"setup.py": setup_py(BY_GPU, modules=modules)}).matrix
    assert " ".join(matrix.targets) == "sm75 sm80 sm86 sm89 sm90 sm100 sm120"
    assert not matrix.packages[0].force_architectures


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ('asm volatile("cp.async.commit_group;\\n" ::);', ("80 86 90 100 120", True)),
        ('asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 ");', ("89 90 100 120", True)),
        ('asm("cp.async.wait_all;"); asm("wgmma.fence.sync.aligned;");', ("90a", False)),
        ('#if __CUDA_ARCH__ >= 800\nasm("cp.async.wait_all;");\n#endif', ("75 80 86 90 100 120", True)),
        ('/* A */\n#ifndef A\n#define A\nasm("cp.async.wait_all;");\n#endif', ("80 86 90 100 120", True)),
        ('asm("bar.sync 0;"); // not "cp.async.wait_all"', ("75 80 86 90 100 120", True)),
    ],
)
def test_with_no_list_a_gpu_that_lacks_the_kernels_instructions_is_left_out(tmp_path, kernel, expected):
    project, said = run_init(tmp_path, {"setup.py": setup_py(), "fill.cu": kernel})
    assert gpus(project)[:2] == expected
    assert ("leaves out sm75" in said) == ("75" not in expected[0])


def test_a_feature_of_the_projects_releases_is_kept_or_else_named(tmp_path):
    before = "on = [it for it in ('FAST', 'METIS', 'EITHER', 'NO_BACKWARD', 'MORE') if os.getenv(it) == '1']"
    options = "define_macros=[(it, None) for it in on], libraries=['metis'] * ('METIS' in on)"
    modules = f"[CUDAExtension('toy._C', ['a.cu'] + ['b.cu'] * ('MORE' in on), {options})]"
    builds = "FAST=1 METIS=1 EITHER=1 python -m build; EITHER=0 python -m build"
    files = {
        "setup.py": setup_py(before, modules=modules),
        RELEASE: workflow(f"{builds}; aws s3 sync dist s3://wheels"),
        ".github/workflows/test.yml": workflow("NO_BACKWARD=1 MORE=1 python -m build"),
    }
    project, said = run_init(tmp_path, files)
    assert project.matrix.packages[0].env == {"FAST": "1", "MORE": "1"}
    assert "set METIS=1, which links metis" in said


def test_a_variable_of_its_own_for_the_gpus_is_named_where_it_cannot_be_tried(tmp_path):
    setup = setup_py("os.getenv('TOY_CUDA_ARCH')", modules="[Extension('toy', [])]")
    assert "takes its GPUs from TOY_CUDA_ARCH" in run_init(tmp_path, {"setup.py": setup})[1]


def test_a_dry_run_gives_torchs_folder_and_a_temporary_one(tmp_path):
    before = "import tempfile; scratch, headers = tempfile.TemporaryDirectory(), torch.__path__[0]"
    project, said = run_init(tmp_path, {"setup.py": setup_py(before)})
    assert "stopped" not in said
    assert not project.matrix.packages[0].writes_sources


def test_the_first_channel_needs_only_the_maintainers_gpu(tmp_path, monkeypatch):
    files = {"setup.py": setup_py(options=gencode("80", "90"))}
    monkeypatch.setattr(scaffold, "first_gpu", lambda: Gpu("RTX 4090", "8.9", "580"))
    project = adopted(tmp_path / "found", files)
    assert gpus(project) == ("80 89 90", False, True)
    assert project.policy.channels["rehearsal"].audit_only == ("sm80", "sm90")
    assert adopted(tmp_path / "named", files, gpu="8.0").policy.channels["rehearsal"].audit_only == ("sm90",)
    assert "will not run on your sm120" in run_init(tmp_path / "unserved", files, gpu="sm120")[1]
    with pytest.raises(BadInput, match="--gpu: 'H100' is not an architecture"):
        adopted(tmp_path / "wrong", files, gpu="H100")


@pytest.mark.parametrize(
    ("cuda", "gpu", "cpu"),
    [
        ("torch.cuda.is_available() or os.getenv('FORCE_CUDA') == '1'", {"FORCE_CUDA": "1"}, {}),
        ("os.environ.get('TOY_FAST', 'no') == 'please'", {"TOY_FAST": "please"}, {}),
        ("torch.cuda.is_available() and os.getenv('ZOOM') == 'ON'", {"ZOOM": "ON"}, {}),
        ("torch.cuda.is_available()", {}, {}),
        ("CUDA_HOME is not None", {}, {}),
        ("__import__('shutil').which('nvcc')", {}, {}),
        ("not int(os.getenv('ONLY_CPU', 0))", {}, {"ONLY_CPU": "1"}),
    ],
)
def test_each_target_gets_its_own_switch_whatever_its_name(tmp_path, cuda, gpu, cpu):
    matrix = adopted(tmp_path, {"setup.py": setup_py(f"cuda = {cuda}", modules=EITHER)}).matrix
    assert {name: it.env for name, it in matrix.targets.items()} == {"gpu": gpu, "cpu": cpu}
    assert matrix.packages[0].env == {}


def test_a_build_with_its_kernels_turned_off_is_no_cpu_build(tmp_path):
    before = "FORCE = os.getenv('TOY_FORCE_BUILD', 'FALSE') == 'TRUE'"
    modules = "[CUDAExtension(it, ['a.cu']) for it in 'ab'[: int(os.getenv('KEEP', 0)) + int(os.getenv('MORE', 0))]]"
    files = {"setup.py": setup_py(before, modules=modules), RELEASE: workflow("MORE=1 python -m build")}
    matrix = adopted(tmp_path, files).matrix
    assert {name: it.env for name, it in matrix.targets.items()} == {"gpu": {"KEEP": "1", "MORE": "1"}}
    assert matrix.packages[0].env == {"TOY_FORCE_BUILD": "TRUE"}


def test_gates_that_need_a_gpu_do_not_apply_to_the_cpu(tmp_path):
    files = {"setup.py": setup_py("cuda = torch.cuda.is_available()", modules=EITHER), "ci/screens.py": ""}
    policy = adopted(tmp_path, files | {"tests/test_a.py": "def test_a(): ones(1).cuda()"}).policy
    assert list(policy.gates_for("gpu")) == ["audit", "import", "tests", "hunt", "screen", "sanitizer"]
    assert list(policy.gates_for("cpu")) == ["audit", "import", "screen"]
    assert policy.channels["cpu"].targets == ("cpu",)


HOST_ONLY = setup_py(modules="[Extension('toy._host', ['host.c'])]")


@pytest.mark.parametrize(
    ("files", "kind", "targets", "compilers"),
    [
        (
            {"pyproject.toml": "[project]\nname = 'toy'", "src/toy/__init__.py": "import triton"},
            "pure",
            "gpu",
            1,
        ),
        (
            {"setup.py": setup_py(modules="[]"), "toy/__init__.py": "cpp_extension.load('a')"},
            "pure",
            "gpu",
            3,
        ),
        ({"setup.py": HOST_ONLY, "toy/__init__.py": "run('nvcc')", "toy/fill.cu": ""}, "jit", "gpu", 3),
        ({"setup.py": HOST_ONLY, "toy/__init__.py": ""}, None, "cpu", 0),
    ],
)
def test_packages_that_compile_no_kernels_ahead_of_time(tmp_path, files, kind, targets, compilers):
    matrix = adopted(tmp_path, files).matrix
    assert (matrix.packages[0].pure, matrix.packages[0].jit) == (kind == "pure", kind == "jit")
    assert list(matrix.targets) == [targets]
    assert sum(len(it.conda) for it in matrix.environments.values()) == compilers


@pytest.mark.parametrize(("general", "expected"), [("a", "90 100"), ("ab", "80 86 90 100 120")])
def test_run_time_kernels_that_are_mostly_for_certain_gpus(tmp_path, general, expected):
    kernels = {f"toy/{it}.cuh": "__global__ void f();" for it in ("sm90_gemm", "gemm_sm100", *general)}
    host = setup_py(modules="[CUDAExtension('toy._host', ['host.cpp'], libraries=['nvrtc'])]")
    project = adopted(tmp_path, {"setup.py": host, "toy/__init__.py": "run('cuobjdump')", **kernels})
    assert gpus(project)[0] == expected
    assert project.matrix.environments["build"].conda == ("cuda-nvrtc-dev",)
    assert project.matrix.environments["gate"].conda[-2:] == ("cuda-nvcc 13.*", "cuda-cuobjdump 13.*")


def test_a_setup_py_that_runs_cmake_is_read_with_its_cmake_files(tmp_path):
    setup = setup_py("class CMakeExtension(Extension): pass", modules="[CMakeExtension('toy', [])]")
    files = {
        "setup.py": setup,
        "CMakeLists.txt": "project(toy CUDA)\nset(CMAKE_CUDA_ARCHITECTURES 80 90a-real)",
    }
    assert gpus(adopted(tmp_path / "used", files)) == ("80 90a", True, True)
    computed = 'project(toy CUDA)\nset(TOY_ARCHS "80;90")\nset(CMAKE_CUDA_ARCHITECTURES ${TOY_ARCHS})'
    assert gpus(adopted(tmp_path / "computed", files | {"CMakeLists.txt": computed})) == ("80 90", True, True)
    assert gpus(adopted(tmp_path / "unused", files | {"setup.py": setup_py()}))[0].startswith("75 80 86 90 ")


ARM = "{os: [ubuntu-22.04, ubuntu-22.04-arm], cuda: [cpu, cu128]%s}"


@pytest.mark.parametrize(
    ("matrix", "on_arm"),
    [
        (ARM % "", ["gpu", "cpu"]),
        (ARM % ", exclude: [{os: ubuntu-22.04-arm, cuda: cu128}]", ["cpu"]),
        ("{include: [{os: ubuntu-22.04, arch: x86_64}, {os: macos-14, arch: arm64}]}", []),
    ],
)
def test_aarch64_is_kept_for_the_targets_that_ship_it(tmp_path, matrix, on_arm):
    setup = setup_py("cuda = torch.cuda.is_available()", modules=EITHER)
    project, said = run_init(tmp_path, {"setup.py": setup, RELEASE: workflow(matrix=matrix)})
    assert [name for name, it in project.matrix.targets.items() if "aarch64" in it.platforms] == on_arm
    first, for_cpu = (project.policy.channels[it] for it in ("rehearsal", "cpu"))
    assert (first.targets, for_cpu.targets) == (("gpu",), ("cpu",))
    assert [it.targets[0] for it in (first, for_cpu) if "aarch64" in it.audit_only] == on_arm
    assert [(it.platform, it.architecture) for it in project.matrix.exclude] == [("aarch64", "sm_75")] * (
        "gpu" in on_arm
    )
    assert ("also build for macOS" in said) == (not on_arm)
    assert ("/wheelhouse/" in (tmp_path / ".gitignore").read_text()) == (not on_arm)


@pytest.mark.parametrize(
    ("build", "only_sdist"),
    [("python setup.py sdist", True), ("BUILD_NO_CUDA=1 python -m build", True), ("python -m build", False)],
)
def test_a_project_that_sends_only_its_sdist_to_pypi_goes_on_doing_so(tmp_path, build, only_sdist):
    pypi = adopted(
        tmp_path, {"setup.py": setup_py(), RELEASE: workflow(f"{build}; twine upload a")}
    ).policy.pypi
    assert (pypi and pypi.wheels) is (False if only_sdist else None)


@pytest.mark.parametrize(
    ("header", "targets"),
    [
        ("#ifndef A_H\n#define A_H\n#if A\n#endif\n#include <cuda_runtime.h>\n#endif", ["gpu"]),
        ("#pragma once\n#include <ATen/cuda/CUDAContext.h>", ["gpu"]),
        ("#ifndef A_H\n#define A_H\n#ifdef WITH_CUDA\n#include <cuda.h>\n#endif\n#endif", ["gpu", "cpu"]),
        ('/*\n#include <cuda.h>\n*/\n#include "a.h"\n#include "cuda_stubs.h"', ["gpu", "cpu"]),
    ],
)
def test_a_branch_for_the_cpu_that_needs_cudas_headers_gets_no_target(tmp_path, header, targets):
    modules = "[CUDAExtension('toy._C', ['a.cpp', *['a.cu'] * torch.cuda.is_available()])]"
    files = {"a.cpp": '#include "a.h"', "include/a.h": header, "include/cuda_stubs.h": ""}
    assert [*adopted(tmp_path, files | {"setup.py": setup_py(modules=modules)}).matrix.targets] == targets
