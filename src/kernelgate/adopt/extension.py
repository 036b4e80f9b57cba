"""Gathers all that `init` writes about an extension."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from pathlib import Path

from packaging.requirements import Requirement

from kernelgate.adopt import known_torches, notes, torch_choice, torch_limits
from kernelgate.adopt.libraries import Libraries
from kernelgate.adopt.own_workflows import OwnWorkflows
from kernelgate.adopt.package_build import PackageBuild
from kernelgate.adopt.package_set import PackageSet
from kernelgate.adopt.requirements import lockable
from kernelgate.adopt.source_tree import SourceTree
from kernelgate.adopt.suite import Suite
from kernelgate.adopt.targets import Targets
from kernelgate.adopt.tests_gate import Tests
from kernelgate.adopt.torch_choice import TorchChoice, Wanted
from kernelgate.config.architecture import Architecture
from kernelgate.config.build_files import BuildFiles
from kernelgate.sandbox.derived import SETUPTOOLS
from kernelgate.sandbox.locks import GATE_TOOLS


@dataclass(frozen=True)
class Extension:
    choice: TorchChoice
    packages: PackageSet
    targets: Targets
    tests: Tests
    workflows: OwnWorkflows
    # Beyond what `lock` reads from pyproject.toml.
    build_requires: list[str]
    gate_requires: list[str]
    gate_compilers: list[str]
    notes: list[str]


def inspect(root: Path, folder: Path, own_gpu: Architecture | None = None) -> Extension:
    """`folder` is the package's, in the repository at `root`.

    What the build needs decides the torch, and the torch decides the GPUs. So the build is first read with the newest.
    """
    tree, workflows = SourceTree(folder), OwnWorkflows(root)
    main = PackageBuild(BuildFiles(folder), tree, workflows, known_torches.newest(), own_gpu)
    packages, suite = PackageSet.around(root, main), Suite(root, tree)
    limits, by_name = _limits(packages), Libraries.by_name(packages, suite)
    first = _wanted(packages, by_name, limits, workflows)
    choice = torch_choice.choose(first)
    libraries = by_name.without_stale_pins(choice.unlockable)
    libraries = libraries if choice.offline else libraries.by_contents(choice.pythons[0])
    if (wanted := _wanted(packages, libraries, limits, workflows)) != first:
        choice = torch_choice.choose(wanted)
    required_torch = reduce(and_, (it.requirements.torch for it in packages.builds))
    packages, missing = packages.with_torch(choice.torch), libraries.missing(choice.unlockable)
    # No gate passes until these are there, and from then on the tests that import them can run too.
    essential = packages.essential_imports & missing
    tests = Tests.of(suite, missing - essential, libraries.plugins, packages.gpus)

    def beyond(requirements: Sequence[str], given: Collection[str]) -> list[str]:
        return [it for it in requirements if it not in choice.unlockable and it not in given]

    def in_pyproject(table: str, key: str) -> list[str]:
        return lockable(
            Requirement(it) for one in packages.builds for it in one.files.table(table).get(key, ())
        )

    compilers = (name for it in packages.builds for name in it.run_time_compilers(suite.files))
    return Extension(
        choice=choice,
        packages=packages,
        targets=Targets.of(packages, workflows, without=choice.unserved_platforms),
        tests=tests,
        workflows=workflows,
        build_requires=beyond(wanted.build, {*in_pyproject("build-system", "requires"), *SETUPTOOLS}),
        gate_requires=beyond(
            sorted([*wanted.run, *wanted.tests]), {*in_pyproject("project", "dependencies"), *GATE_TOOLS.pip}
        ),
        gate_compilers=list(dict.fromkeys(compilers)),
        notes=[
            *(it.note for it in limits if it.narrows(required_torch)),
            *choice.notes,
            *(packages.gpus.notes if packages.gpus else ()),
            *(f"{it} has no wheel that fits, so the gates go without it." for it in choice.unlockable),
            *(
                f"The package cannot be imported without {name}, for which `init` has no wheel. No gate can pass "
                "until the gate environment's `pip` or `conda` list brings it, or ci/ holds a copy of its Python files."
                for name in sorted(essential)
            ),
            *tests.notes,
            *notes.on_the_packages(packages),
            *notes.on_the_workflows(workflows),
        ],
    )


def _wanted(
    packages: PackageSet, libraries: Libraries, limits: Sequence[torch_limits.Limit], workflows: OwnWorkflows
) -> Wanted:
    builds, run = packages.builds, packages.run_requirements
    return Wanted(
        torch=reduce(and_, (it.requirements.torch for it in builds))
        & ",".join(it.specifier for it in limits),
        python=reduce(and_, (it.requirements.python for it in builds)),
        build=lockable(it for one in builds for it in one.requirements.for_building(one.outcome.imports)),
        run=lockable(run),
        tests=lockable(it for it in libraries.sources.values() if it and it not in run),
        other_platforms=Targets.of(packages, workflows).other_platforms,
    )


def _limits(packages: PackageSet) -> list[torch_limits.Limit]:
    limits = [
        limit
        for it in packages.builds
        for limit in torch_limits.find(it.files, it.tree, it.outcome.flags, packages.root)
    ]
    return [*limits, torch_limits.FOR_VOLTA] if packages.gpus and packages.gpus.only_before_turing else limits
