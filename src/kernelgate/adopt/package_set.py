"""The packages of a new matrix: the one that is adopted, and those of its repository that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kernelgate.adopt.architectures import Gpus
from kernelgate.adopt.package_build import PackageBuild
from kernelgate.adopt.source_tree import SourceTree
from kernelgate.adopt.switches import Variables
from kernelgate.build.compile import hints
from kernelgate.config.build_files import BuildFiles
from kernelgate.config.torch_builds import TorchBuild


@dataclass(frozen=True)
class PackageSet:
    root: Path  # of the repository
    builds: list[PackageBuild]  # the adopted one first
    unneeded: list[Path]  # the repository's other packages with compiled code

    @classmethod
    def around(cls, root: Path, main: PackageBuild) -> "PackageSet":
        """Another package is needed if one of the set requires it, or cannot be imported without it."""
        folders = {*main.tree.inner_packages, *SourceTree(root).inner_packages} - {main.files.folder}
        others = [replace(main, files=BuildFiles(it), tree=SourceTree(it)) for it in sorted(folders)]
        builds = [main]
        for build in builds:  # which grows
            wanted = {*build.essential_imports, *(it.name for it in build.requirements.run)}
            builds += [it for it in others if it not in builds and any(map(it.provides, wanted))]
        compiled = (it.files for it in others if it not in builds)
        return cls(root, builds, [it.folder for it in compiled if hints.NATIVE.search(it.setup)])

    def with_torch(self, torch: TorchBuild) -> "PackageSet":
        return replace(
            self, builds=[it if it.torch == torch else replace(it, torch=torch) for it in self.builds]
        )

    @property
    def main(self) -> PackageBuild:
        return self.builds[0]

    def path(self, build: PackageBuild) -> str:
        return build.files.folder.relative_to(self.root).as_posix()

    @cached_property
    def _native(self) -> list[PackageBuild]:
        return [it for it in self.builds if not it.is_pure]

    @cached_property
    def gpus(self) -> Gpus | None:
        """Those of the first package that has kernels. The others are built for the same."""
        lead = max(self.builds, key=lambda it: (it.compiles_kernels, it.has_run_time_kernels, not it.is_pure))
        return lead.gpus

    def is_forced(self, build: PackageBuild) -> bool:
        """Its own flags would not make the targets' code."""
        own = build.gpus if build.compiles_kernels else None
        return bool(own and self.gpus and (own.force or own.code != self.gpus.code))

    def is_jit(self, build: PackageBuild) -> bool:
        """Its wheel for a GPU holds only host code."""
        return bool(self.gpus) and not build.is_pure and not build.compiles_kernels

    @property
    def reaching_outside(self) -> list[PackageBuild]:
        """Those in a subfolder whose build files name paths above it."""
        return [it for it in self.builds if it.files.folder != self.root and it.looks_outside]

    @property
    def is_pure(self) -> bool:
        return not self._native

    @property
    def is_abi3(self) -> bool:
        return bool(self._native) and all(it.is_abi3 for it in self._native)

    @property
    def also_for_cpu(self) -> bool:
        with_kernels = [it for it in self.builds if it.compiles_kernels]
        return bool(with_kernels) and all(it.also_for_cpu for it in with_kernels)

    @property
    def gpu_variables(self) -> Variables:
        return {name: value for it in self.builds for name, value in it.switches.gpu.items()}

    @property
    def cpu_variables(self) -> Variables:
        return {name: value for it in self.builds for name, value in (it.switches.cpu or {}).items()}

    @property
    def conda_packages(self) -> list[str]:
        return sorted({name for it in self.builds for name in it.conda_packages})

    @property
    def modules(self) -> set[str]:
        """The top-level ones of all the wheels."""
        return {name for it in self.builds for name in it.top_modules}

    @property
    def essential_imports(self) -> set[str]:
        return {name for it in self.builds for name in it.essential_imports} - self.modules

    @property
    def gated_modules(self) -> list[str]:
        """For the import gate."""
        names = (name for it in self.builds for name in (*it.public_modules, *it.imported_modules))
        return list(dict.fromkeys(names))

    @property
    def run_requirements(self) -> list[Requirement]:
        """Beyond one another. The index may have a stranger's package under such a name."""
        own = {canonicalize_name(it.requirements.name) for it in self.builds}
        every = (it for build in self.builds for it in build.requirements.run)
        return [it for it in every if canonicalize_name(it.name) not in own]

    @property
    def notes(self) -> Iterator[str]:
        versions = {self.path(it): it.requirements.version for it in self.builds if it.requirements.version}
        if len({*versions.values()}) > 1:
            listed = " and ".join(f"{version} in {path}" for path, version in versions.items())
            yield f"A release has one version, and the packages have {listed}. Give them the same before you build."
        if self.unneeded:
            names = ", ".join(it.relative_to(self.root).as_posix() for it in self.unneeded)
            yield f"The matrix leaves out the extensions in {names}. To release one too, add it to `packages`."
