"""The settings that a build needs, as its build files or its log give them away. `init` and errors both use this."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelgate.project import MATRIX

# How a header, a CMake target or a -l flag starts -> the conda-forge package that has it.
CUDA_LIBRARIES = {
    **{name: f"lib{name}-dev" for name in ("cublas", "cufft", "cufile", "curand", "cusolver", "cusparse")},
    "nvjitlink": "libnvjitlink-dev",
    "nvrtc": "cuda-nvrtc-dev",
    "nvml": "cuda-nvml-dev",
    "nvtx3": "cuda-nvtx-dev",
    "cuda_profiler_api": "cuda-profiler-api",
}
# How a header's path starts -> the conda-forge package that has it.
OTHER_LIBRARIES = {
    "boost/": "libboost-headers",
    "glm/": "glm",
    "google/dense_hash_": "sparsehash",
    "google/sparse_hash_": "sparsehash",
    "nlohmann/": "nlohmann_json",
    "sparsehash/": "sparsehash",
}
LINKED = re.compile(r"""(?:CUDA::|-l)(\w+)|libraries\s*\+?=\s*\[([^\]]*)""")
# The headers that the packages which come with torch do not always have.
INCLUDED = re.compile(r"""(?m)^\s*#\s*include\s*[<"]((?:curand|nvml|cuda_profiler_api)\w*)\.h""")
NOT_FOUND = re.compile(r"(\S+)\.h\w*: No such file|cannot find -l(\w+)|CUDA::(\w+)")
NO_HEADER = re.compile(r":\d+: fatal error: (\S+): No such file")
# CMake's cache variables that leave CUDA out by default.
BACKEND = re.compile(r"""(?im)^\s*set\(\s*(\w*(?:BACKEND|DEVICE)\w*)\s+"?cpu"?\s+CACHE""")
OPTION = re.compile(r"""(?im)^\s*option\(\s*((?:\w+_)?(?:CUDA|GPU))\s+"[^"]*"\s*(?:OFF\s*)?\)""")
OUTPUT_AMONG_SOURCES = re.compile(
    r"""_OUTPUT_DIRECTORY\s+"?\$\{\w*SOURCE_DIR\}|(?m:^\s*(write_to|version[_-]file)\s*=)"""
)
# A variable that a setup.py reads, and the text that it compares it with.
VARIABLE = re.compile(r"""(?:getenv\(|environ\.get\(|environ\[)\s*["'](\w+)["'](?:.*==\s*["'](\w+)["'])?""")
ABOUT_CUDA = re.compile(r"CUDA|GPU|EXT(ENSION)?S?\b|KERNELS|OPS\b", re.IGNORECASE)
NO_SWITCH = re.compile(
    r"HOME|PATH|DIR|ARCH|FLAGS|VERSION|VISIBLE|SKIP|DISABLE|WITHOUT|(\b|_)NO_", re.IGNORECASE
)
NATIVE = re.compile(r"Extension\b|ext[_-]modules|cmake|scikit.build|meson|maturin", re.IGNORECASE)

# A sign in a failed build's log -> its fix. \1 is what the sign's group matched.
CAUSES = {
    r"Read-only file system": "If the build must write among its sources, give its package `writes_sources: true`.",
    r"Missing dependencies|ModuleNotFoundError": (
        "Add what is missing to the build environment's `pip` list, and run `kernelgate lock`."
    ),
    r"#error.*C\+\+(\d\d) or later compatible compiler is required": (
        r"This torch needs C++\1. Take the older -std flag from the build files, or list an older torch."
    ),
    r"Unsupported gpu architecture '(\w+)'": (
        r"This nvcc has no \1. If the build files name it, give the package `force_architectures: true`."
    ),
    r"(?:not supported on|cannot be compiled for architecture) (?:\.target )?'sm_(\w+)'": (
        r"A kernel uses an instruction that sm\1 lacks. If it is one of that chip's own, such as wgmma, add the "
        "suffix `a` to the architecture. If not, take it from the target, or give each architecture a target."
    ),
    r"urlopen error|Temporary failure in name resolution|Could not resolve host": (
        "The build tried to download something. If that is a prebuilt wheel, set the variable that makes it "
        "compile under the package's `env`. Commit anything else, or add it as a submodule."
    ),
    r"unable to detect version": "Builds see no .git folder. Set SETUPTOOLS_SCM_PRETEND_VERSION under `env`.",
    r"(?:No such file or directory: '|: )(git|make|cmake|patch|which|sed|grep)(?:'|: (?:command )?not found)": (
        r"Add \1 to the build environment's `conda` list, and run `kernelgate lock`."
    ),
}


def linked_libraries(build_files: str) -> list[str]:
    return _packages(" ".join(name for found in LINKED.findall(build_files) for name in found))


def included_libraries(source: str) -> list[str]:
    return _packages(" ".join(INCLUDED.findall(source)))


def library_with(header: str) -> str | None:
    """Among those that are only headers, so that a wheel needs nothing of them."""
    return next((package for start, package in OTHER_LIBRARIES.items() if header.startswith(start)), None)


def cmake_arguments(cmake_lists: str) -> str:
    """What turns CUDA on, where the default is off."""
    switches = [f"-D{name}=cuda" for name in BACKEND.findall(cmake_lists)]
    options = [name for name in OPTION.findall(cmake_lists) if not NO_SWITCH.search(name)]
    return " ".join(switches + [f"-D{name}=ON" for name in options])


def cuda_switches(setup_source: str) -> dict[str, str]:
    """The variables of a setup.py whose names suggest that they turn CUDA on, each with the value for that."""
    return {
        name: value if value.lower() not in ("", "0", "false", "off") else "1"
        for name, value in VARIABLE.findall(setup_source)
        if ABOUT_CUDA.search(name) and not NO_SWITCH.search(name)
    }


def writes_sources(build_files: str) -> bool:
    return bool(OUTPUT_AMONG_SOURCES.search(build_files))


def for_failed_build(log: str, path: str) -> Iterator[str]:
    """`path` is the package's."""
    fixes = [found.expand(fix) for sign, fix in CAUSES.items() if (found := re.search(sign, log))]
    yield from fixes
    packages = _packages(" ".join(name for found in NOT_FOUND.findall(log) for name in found))
    packages += sorted({*filter(None, map(library_with, NO_HEADER.findall(log)))})
    if packages:
        yield f"Add {' and '.join(packages)} to the build environment's `conda` list, and run `kernelgate lock`."
        return
    if header := NO_HEADER.search(log):
        yield (
            f"If {header[1]} is a system library's, add its conda-forge package to the build environment's `conda` "
            "list, and run `kernelgate lock`. If it is yours, commit it or its submodule."
        )
    if (
        path != "."
        and not fixes
        and re.search(r"No such file|does not exist|not an existing|Cannot find source", log)
    ):
        yield f"The build sees only {path}. If it needs files from outside, list all under the package's `sources`."


def for_missing_kernels(
    folders: Collection[Path], already_set: Collection[str], shipped: Collection[str], has_host_code: bool
) -> Iterator[str]:
    """`folders` are the packages', `already_set` the build's variables, and `shipped` the files in its wheels."""

    def read(name: str) -> str:
        files = filter(Path.is_file, (folder / name for folder in folders))
        return "\n".join(file.read_text(errors="replace") for file in files)

    setup, cmake_lists = read("setup.py"), read("CMakeLists.txt")
    switches = cuda_switches(setup)
    if arguments := cmake_arguments(cmake_lists):
        switches["CMAKE_ARGS"] = arguments
    settings = [f"`{name}: {value}`" for name, value in switches.items() if name not in already_set]
    if not has_host_code and not NATIVE.search(setup + read("pyproject.toml")):
        yield (
            "The build files declare no extension. If the kernels are compiled at run time, as Triton's are, "
            f"give the package `pure: true` in {MATRIX}."
        )
        return
    if settings:
        yield f"The build files may leave CUDA off. In {MATRIX}, try {' or '.join(settings)} under the target's `env`."
    sources = [name for name in shipped if name.endswith((".cu", ".cuh", ".ptx"))]
    if sources or not settings:
        lead = f"The wheel holds {sources[0]}." if sources else "nvcc compiled nothing that is in the wheel."
        yield (
            f"{lead} If its kernels are compiled at run time, give the package "
            f"`{'jit' if has_host_code else 'pure'}: true` in {MATRIX}. If it has none, build it for the target cpu."
        )


def _packages(names: str) -> list[str]:
    words = re.findall(r"\w+", names.lower())
    return [package for start, package in CUDA_LIBRARIES.items() if any(it.startswith(start) for it in words)]
