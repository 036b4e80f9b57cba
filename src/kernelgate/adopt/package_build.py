"""Works out how a package is built: what it compiles, for which GPUs, and what that needs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from kernelgate.adopt import (
    architectures,
    git_version,
    gpu_code,
    headers,
    instructions,
    known_torches,
    switches,
)
from kernelgate.adopt.architectures import Gpus
from kernelgate.adopt.dry_run import ARCH_LIST, DryRun, Outcome
from kernelgate.adopt.gpu_code import GpuCode
from kernelgate.adopt.own_workflows import OwnWorkflows
from kernelgate.adopt.requirements import ALWAYS_THERE, Requirements
from kernelgate.adopt.served_gpus import served_by
from kernelgate.adopt.source_tree import SourceTree
from kernelgate.adopt.switches import ANY_GPU, Switches, Variables
from kernelgate.build.compile import hints
from kernelgate.config.architecture import Architecture
from kernelgate.config.build_files import BuildFiles, read_text, without_comments
from kernelgate.config.torch_builds import TorchBuild
from kernelgate.errors import BadInput

KERNEL_SOURCES = (".cu", ".cuh", ".ptx")
HOST_SOURCES = (".h", ".hpp", ".cpp", ".cc")
KERNEL_LANGUAGES = {"triton", "tilelang", "cutlass", "helion", "cupy", "warp", "numba"}
CUDA_IN_CMAKE = re.compile(r"(?is)\b(project|enable_language)\s*\([^)]*\bCUDA\b|\.cu\b")
OUTSIDE = re.compile(r"\.\./|[\"']\.\.[\"']|\.parent\.parent|\.parents\[|pardir|dirname\([\w.]*dirname")
DEFINES_A_KERNEL = re.compile(r"__global__|_GLOBAL\b")
CALLS_NVCC = re.compile(r"\bload_inline\b|cpp_extension\.load\b|cpp_extension import[^\n]*\bload\b|\bnvcc\b")
CALLS_INDUCTOR = re.compile(r"@torch\.compile\b|\btorch\.compile\(|\btorch\._inductor\b|\bflex_attention\(")


@dataclass(frozen=True, eq=False)
class PackageBuild:
    """With one torch."""

    files: BuildFiles
    tree: SourceTree
    workflows: OwnWorkflows
    torch: TorchBuild
    own_gpu: Architecture | None = None

    @cached_property
    def _dry(self) -> DryRun:
        return DryRun(self.files.folder, self.torch)

    @cached_property
    def _tried(self) -> Switches:
        return switches.by_trial(self._dry, self.files, self.workflows)

    @cached_property
    def outcome(self) -> Outcome:
        """Of a dry run of its setup.py, for a GPU that it accepts."""
        variables = self._tried.package | self._tried.gpu
        chips = [ANY_GPU, *([it] for it in reversed(served_by(self.torch).chips))]
        outcomes = (self._dry(variables, it) for it in chips)
        first = next(outcomes)
        return next((it for it in outcomes if it.has_kernels), first) if self._may_refuse(first) else first

    @cached_property
    def requirements(self) -> Requirements:
        return Requirements(self.files, self._arguments, self.workflows.text)

    @cached_property
    def public_modules(self) -> list[str]:
        """What users import: the one that is called like the distribution, or else all that it seems to install."""
        name = re.sub(r"\W|^(?=\d)", "_", self.requirements.name.lower(), flags=re.ASCII)
        return [it for it in self._installed if it.lower() == name][:1] or self._installed or [name]

    @cached_property
    def _installed(self) -> list[str]:
        arguments = self.requirements.arguments
        listed = [*arguments.get("packages", ()), *arguments.get("py_modules", ())]
        found = (
            [it.partition(".")[0] for it in listed if it.partition(".")[0].isidentifier()]
            or [it.name for it in self.tree.packages]
            or [it for it in sorted(self.outcome.names) if all(map(str.isidentifier, it.split(".")))]
        )
        return list(dict.fromkeys(found))

    @property
    def top_modules(self) -> set[str]:
        return {it.partition(".")[0] for it in (*self.public_modules, *self._installed, *self.outcome.names)}

    @property
    def essential_imports(self) -> set[str]:
        """The libraries that it cannot be imported without."""
        first_files = [it / "__init__.py" for it in self.tree.packages if it.name in self.public_modules]
        required = {name for name, required in self.tree.libraries(first_files).items() if required}
        return required - ALWAYS_THERE - self.top_modules

    def provides(self, name: str) -> bool:
        """A module or a distribution. Its setup.py is run only if its files have that name."""
        spelling = canonicalize_name(name)
        known = " ".join([self.files.text, *(it.name for it in self.tree.packages)])
        if spelling not in canonicalize_name(known):
            return False
        try:
            return name in self.top_modules or spelling == canonicalize_name(self.requirements.name)
        except BadInput:  # a template, say
            return False

    @property
    def _arguments(self) -> dict[str, list[str]]:
        """Those of `setup`. A requirement of whichever torch builds it says nothing on the choice of one."""
        given, release = self.outcome.arguments, self.torch.version.rpartition(".")[0]
        if not any(release in it for it in given.get("install_requires", ())):
            return given
        earlier, _ = next(known_torches.within(SpecifierSet(f"<{release}")))
        with_other = replace(self, torch=earlier).outcome.arguments
        constant = with_other.get("install_requires", given["install_requires"])
        return given | {"install_requires": [it for it in given["install_requires"] if it in constant]}

    @staticmethod
    def _may_refuse(outcome: Outcome) -> bool:
        return not outcome.has_kernels and (outcome.asks_gpu or ARCH_LIST in outcome.variables)

    @cached_property
    def cmake(self) -> str:
        """The text of the CMake files, if the wheel is built with them."""
        uses_cmake = re.search(r"(?i)cmake|scikit.build|skbuild", self.files.text)
        return self.files.cmake if uses_cmake and not self.outcome.has_kernels else ""

    @property
    def _is_followed(self) -> bool:
        """The dry run saw all that is compiled."""
        has_sources = all(module.sources for module in self.outcome.extensions)
        return self.outcome.has_kernels or (has_sources and not self.outcome.error and not self.cmake.strip())

    @cached_property
    def switches(self) -> Switches:
        return self._tried if self._is_followed else switches.by_name(self.files, self.cmake)

    @property
    def is_pure(self) -> bool:
        if self._is_followed and self.outcome.extensions:
            return False
        if self._is_followed:  # it may still compile in a command of its own
            return not re.search(
                r"CUDAExtension\(|has_ext_modules|ext-modules|meson|maturin", self.files.text
            )
        return not hints.NATIVE.search(self.files.text)

    @cached_property
    def compiles_kernels(self) -> bool:
        """Ahead of time."""
        if self._is_followed and (self.outcome.extensions or self.is_pure):
            return self.outcome.has_kernels
        if self.cmake.strip() and self.has_run_time_kernels:
            return bool(CUDA_IN_CMAKE.search(self.cmake))
        return not self.is_pure

    @cached_property
    def has_run_time_kernels(self) -> bool:
        imported = (it.top for file in self.tree.shipped(".py") for it in self.tree.imports(file))
        return bool(self.tree.shipped(*KERNEL_SOURCES)) or not KERNEL_LANGUAGES.isdisjoint(imported)

    @property
    def is_jit(self) -> bool:
        return not self.is_pure and not self.compiles_kernels and self.has_run_time_kernels

    def run_time_compilers(self, tests: Iterable[Path]) -> list[str]:
        """The conda packages that its gates need, for what the wheel or its `tests` compile at run time."""
        modules = self.tree.shipped(".py")
        ships_cuda = self.is_jit and self.tree.shipped(*KERNEL_SOURCES)
        if ships_cuda or (
            not self.compiles_kernels and any(CALLS_NVCC.search(read_text(it)) for it in modules)
        ):
            sources = (it for it in self.tree.files if it.suffix in (".py", *HOST_SOURCES))
            dumps = any("cuobjdump" in read_text(it) for it in sources)
            tools = ["cuda-nvcc", "cuda-cuobjdump"] if dumps else ["cuda-nvcc"]
            return ["gxx 11.*", "ninja", *(f"{it} {(self.torch.cuda or (13,))[0]}.*" for it in tools)]
        return ["gxx 11.*"] if any(map(self._compiles_host_code, [*modules, *tests])) else []

    def _compiles_host_code(self, file: Path) -> bool:
        """A kernel language does for its launchers, and torch.compile for those and for the CPU."""
        in_a_language = any(it.top in KERNEL_LANGUAGES for it in self.tree.imports(file))
        return in_a_language or bool(CALLS_INDUCTOR.search(without_comments(read_text(file))))

    @property
    def _written_for(self) -> GpuCode:
        """The GPUs in the names of the kernels' files, as in sm90_gemm.cuh, if most of them have one."""
        files = [it for it in self.tree.shipped(*KERNEL_SOURCES) if DEFINES_A_KERNEL.search(read_text(it))]
        named = [chips for it in files if (chips := gpu_code.in_file_name(it.name))]
        return GpuCode.of(chip for chips in named for chip in chips if 2 * len(named) > len(files))

    @cached_property
    def gpus(self) -> Gpus | None:
        """None for an extension that is only for the CPU."""
        in_release = gpu_code.read(self.workflows.release)
        if self.is_pure or self.is_jit:
            return architectures.for_run_time(self._written_for, self.torch, self.own_gpu)
        if not self.compiles_kernels:
            return None
        if not self.outcome.has_kernels:
            return architectures.from_text(
                f"{self.files.text}\n{self.cmake}", in_release, self.torch, self.own_gpu
            )
        trial = partial(self._dry, self.switches.package | self.switches.gpu)
        return architectures.by_trial(trial, in_release, self.torch, self.own_gpu, self._needed_chip)

    @property
    def _needed_chip(self) -> Architecture | None:
        """Unless the build looks at its GPUs, and so may choose its sources by them."""
        if self.outcome.asks_gpu or ARCH_LIST in self.outcome.variables:
            return None
        sources = (it for it in self.outcome.sources if it.endswith(".cu"))
        return instructions.needed_by(read_text(self.files.folder / it) for it in sources)

    @property
    def own_architecture_variables(self) -> list[str]:
        """Of a build that a dry run cannot follow, and that reads none of those by which it is told its GPUs."""
        read = [it for it in self.outcome.variables if re.search(r"(CUDA|GPU)_?ARCH", it)]
        return [] if self._is_followed or {ARCH_LIST, "CUDAARCHS"} & {*read} else read

    @cached_property
    def also_for_cpu(self) -> bool:
        """Many a setup.py has a branch for the CPU, copied from another project, that cannot compile."""
        if not self.compiles_kernels or self.switches.cpu is None:
            return False
        return not any(map(headers.OF_CUDA.fullmatch, self._foreign_headers(self._for_cpu)))

    def _foreign_headers(self, outcome: Outcome) -> set[str]:
        return headers.always_included((self.files.folder / it for it in outcome.sources), self.tree.files)

    @property
    def _for_cpu(self) -> Outcome:
        return self._dry.for_cpu(self.switches.package | (self.switches.cpu or {}))

    @property
    def is_abi3(self) -> bool:
        """For every target."""
        return self.outcome.is_abi3 and (not self.also_for_cpu or self._for_cpu.is_abi3)

    @cached_property
    def variables(self) -> Variables:
        """For every target."""
        return self.switches.package | git_version.variables(self.files)

    @property
    def imported_modules(self) -> list[str]:
        """The compiled modules of every target that its Python files import.

        Its first file may not load them, or may fall back on other code if they do not load.
        """
        built = self.outcome.names if not (self.gpus and self.gpus.apart) else set()
        if self.also_for_cpu:
            built &= self._for_cpu.names
        imported = {it for file in self.tree.shipped(".py") for it in self.tree.full_names(file)}
        return sorted(name for name in built if any(f"{it}.".startswith(f"{name}.") for it in imported))

    @property
    def writes_sources(self) -> bool:
        in_command = self.files.writes_in_a_command
        return self.outcome.writes or in_command or hints.writes_sources(self.files.text + self.cmake)

    @property
    def looks_outside(self) -> bool:
        """Of its own folder."""
        return bool(OUTSIDE.search(self.files.text + self.cmake))

    @property
    def conda_packages(self) -> list[str]:
        """That the build needs beyond the compilers."""
        return sorted([*self._cuda_libraries, *self._other_libraries, *self._dry.programs])

    @property
    def _other_libraries(self) -> set[str]:
        """Those whose headers it includes, unless it has a copy, which may be a submodule that is not checked out."""
        found = {it: hints.library_with(it) for it in self._foreign_headers(self.outcome)}
        submodules = read_text(self.workflows.root / ".gitmodules").lower()
        return {
            library
            for header, library in found.items()
            if library and library.partition("-")[0].removeprefix("lib") not in submodules
            if not any(self.workflows.root.glob(f"[!.]*/**/{header}"))
        }

    @property
    def _cuda_libraries(self) -> set[str]:
        if self.is_pure or not self.gpus:
            return set()
        linked = " ".join(
            f"-l{name.removeprefix('-l')}" for it in self.outcome.extensions for name in it.libraries
        )
        followed = self._is_followed and self.outcome.extensions
        sources = (it for it in self.tree.files if it.suffix in (*KERNEL_SOURCES, *HOST_SOURCES))
        return {
            *hints.linked_libraries(linked if followed else self.files.text + self.cmake),
            *(name for file in sources for name in hints.included_libraries(read_text(file))),
        }
