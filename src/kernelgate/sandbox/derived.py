"""The environments that follow from a build of torch, for a matrix that lists some."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kernelgate.config.build_files import BuildFiles
from kernelgate.config.matrix import Environment
from kernelgate.config.torch_builds import Cuda, TorchBuild
from kernelgate.errors import BadInput
from kernelgate.project import Project

# The first nvcc with --frandom-seed, without which no build repeats. Its code runs on any CUDA 12.
OLDEST_NVCC = (12, 9)
# Each newer GCC asks for a newer libstdc++, and so for a manylinux tag that fewer systems accept.
COMPILERS = ("gxx 11.*", "ninja")
CUDA_TOOLS = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-driver-dev")
SCRIPTS = ("setup.py", "CMakeLists.txt")
SETUPTOOLS = ("setuptools", "wheel", "packaging")  # a setup.py imports these without declaring them


def for_building(project: Project, own: Environment, torch: TorchBuild) -> Environment:
    """What to add to the matrix's `own` entry. torch itself is left out where no build file mentions it."""
    conda, pip, sources = [*COMPILERS], [], [*own.pip]
    if torch.cuda:
        conda += [nvcc_spec(torch.cuda), *CUDA_TOOLS]
    for path in (package.path for package in project.matrix.packages):
        folder = project.root / path
        system = BuildFiles(folder).table("build-system")
        conda += ["cmake"] if (folder / "CMakeLists.txt").is_file() else []
        pip += _lockable(system.get("requires", ()), path)
        pip += SETUPTOOLS if "setuptools" in system.get("build-backend", "setuptools") else ()
        sources += [(folder / it).read_text(errors="replace") for it in SCRIPTS if (folder / it).is_file()]
    wanted = [f"torch=={torch}"] if "torch" in " ".join(sources + pip).lower() else []
    return Environment(conda=not_named_in(own.conda, conda), pip=(*wanted, *not_named_in(own.pip, pip)))


def nvcc_spec(cuda: Cuda) -> str:
    return "cuda-version {}.{}.*".format(*max(cuda, OLDEST_NVCC))


def for_gating(project: Project, own: Environment, torch: TorchBuild) -> Environment:
    """What to add to the matrix's `own` entry."""
    files = {package.path: BuildFiles(project.root / package.path) for package in project.matrix.packages}
    tables = {path: its.table("project") for path, its in files.items()}
    ours = [
        its.stated("name") for its in files.values()
    ]  # the index may have a stranger's package of that name
    needed = [it for path, table in tables.items() for it in _lockable(table.get("dependencies", ()), path)]
    conda = [f"cuda-sanitizer-api {torch.cuda[0]}.*"] if torch.cuda else []
    pip = not_named_in([*own.pip, *ours], ["pytest", *needed])
    return Environment(conda=not_named_in(own.conda, conda), pip=(f"torch=={torch}", *pip))


def not_named_in(own: Sequence[str], specs: Iterable[str]) -> tuple[str, ...]:
    """The matrix's own word on a package replaces the derived one."""

    def name(spec: str) -> str:
        return canonicalize_name(re.split(r"[\s=<>!~;\[]", spec.strip())[0])

    return tuple(spec for spec in specs if name(spec) not in map(name, own))


def _lockable(texts: Iterable[str], path: str) -> list[str]:
    try:
        return [str(requirement) for requirement in map(Requirement, texts) if requirement.url is None]
    except InvalidRequirement as error:
        raise BadInput(
            f"{Path(path, 'pyproject.toml')} has a requirement that is not valid: {error}"
        ) from None
