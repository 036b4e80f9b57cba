import pytest

from kernelgate.build.compile import hints


@pytest.mark.parametrize(
    ("log", "named"),
    [
        ("ops.cuh:17:10: fatal error: cublas_v2.h: No such file or directory", "libcublas-dev"),
        ("fatal error: nvtx3/nvToolsExt.h: No such file or directory", "cuda-nvtx-dev"),
        ('Target "a" links to:\n\n  CUDA::cublasLt\n\nbut the target was not found.', "libcublas-dev"),
        ("a.h:8:10: fatal error: google/dense_hash_map: No such file or directory", "Add sparsehash"),
        ("ld: cannot find -lcusparse: No such file or directory", "libcusparse-dev"),
        ("ld: cannot open output file a.so: Read-only file system", "writes_sources"),
        ("cc1plus: fatal error: ../csrc/op.cpp: No such file or directory", "`sources`"),
        (
            "ATen.h:9:2: error: #error C++20 or later compatible compiler is required to use ATen.",
            "needs C++20",
        ),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_70'", "no compute_70"),
        ("error   : Instruction 'wgmma.fence' not supported on .target 'sm_90'", "sm90 lacks"),
        ("error: <urlopen error [Errno -3] Temporary failure in name resolution>", "prebuilt wheel"),
        ("LookupError: setuptools-scm was unable to detect version for /src", "PRETEND_VERSION"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'git'", "Add git"),
        ("/bin/sh: line 1: make: command not found", "Add make"),
    ],
)
def test_a_failed_build_names_the_one_setting_that_it_lacks(log, named):
    (hint,) = hints.for_failed_build(log, "python")
    assert named in hint


def test_any_other_header_that_is_missing_is_named():
    log = "a.h:8:10: fatal error: maps/flat_map: No such file or directory"
    (hint,) = hints.for_failed_build(log, ".")
    assert "If maps/flat_map is a system library's" in hint
    assert "`sources`" in " ".join(hints.for_failed_build(log, "python"))


SWITCHED = 'if os.getenv("A_KEEP_CUDA_BUILD", "FALSE") == "TRUE" and os.getenv("CUDA_HOME"): CUDAExtension()'
OPTIONS = 'option(A_USE_CUDA "GPU" OFF)\noption(B_USE_CUDA "GPU" ON)\noption(NO_CUDA "CPU" OFF)'


@pytest.mark.parametrize(
    ("files", "already_set", "shipped", "named"),
    [
        ({"setup.py": SWITCHED}, [], ["a/__init__.py"], "try `A_KEEP_CUDA_BUILD: TRUE` under"),
        ({"setup.py": SWITCHED}, ["A_KEEP_CUDA_BUILD"], ["a.so"], "nvcc compiled nothing"),
        ({"CMakeLists.txt": OPTIONS}, [], ["a.so"], "try `CMAKE_ARGS: -DA_USE_CUDA=ON` under"),
        ({"setup.py": "setup(name='triton_only')"}, [], ["a/__init__.py"], "`pure: true`"),
        ({"setup.py": "Extension()"}, [], ["a.so", "a/fill.cu"], "`jit: true`"),
    ],
)
def test_a_wheel_without_kernels_names_its_own_cause(tmp_path, files, already_set, shipped, named):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (hint,) = hints.for_missing_kernels([tmp_path], already_set, shipped, has_host_code="a.so" in shipped)
    assert named in hint
