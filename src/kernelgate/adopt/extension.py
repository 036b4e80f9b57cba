"""Gathers all that `init` writes about an extension."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement

from kernelgate.adopt import known_torches, notes, torch_choice, torch_limits
from kernelgate.adopt.build_files import BuildFiles
from kernelgate.adopt.own_workflows import OwnWorkflows
from kernelgate.adopt.package_build import PackageBuild
from kernelgate.adopt.requirements import ALWAYS_THERE, Requirements, lockable
from kernelgate.adopt.source_tree import SourceTree
from kernelgate.adopt.suite import Suite
from kernelgate.adopt.targets import Targets
from kernelgate.adopt.tests_gate import Tests
from kernelgate.adopt.torch_choice import TorchChoice, Wanted
from kernelgate.config.architecture import Architecture
from kernelgate.sandbox.derived import SETUPTOOLS
from kernelgate.sandbox.locks import GATE_TOOLS


@dataclass(frozen=True)
class Extension:
    modules: list[str]  # for the import gate
    choice: TorchChoice
    build: PackageBuild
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
    files, tree, workflows = BuildFiles(folder), SourceTree(folder), OwnWorkflows(root)
    build, suite = PackageBuild(files, tree, workflows, known_torches.newest(), own_gpu), Suite(root, tree)
    needs = Requirements(files, build.arguments, workflows.text)
    packages = _packages(needs, build)
    imported = _imported(suite, packages, needs, build)
    limits = _limits(build)
    wanted = Wanted(
        torch=needs.torch & ",".join(it.specifier for it in limits),
        python=needs.python,
        build=lockable(needs.for_building(build.outcome.imports)),
        run=lockable(needs.run),
        tests=_for_tests(imported, needs),
        other_platforms=Targets.of(build, workflows).other_platforms,
    )
    choice = torch_choice.choose(wanted)
    if current := _without_stale_pins(imported, needs, choice.unlockable):
        imported |= current
        wanted = replace(wanted, tests=_for_tests(imported, needs))
        choice = torch_choice.choose(wanted)
    if choice.torch != build.torch:
        build = replace(build, torch=choice.torch)
    missing = {name for name, it in imported.items() if it is None or str(it) in choice.unlockable}
    missing -= {"cuda"}  # a namespace, in which a gate always has the bindings
    # No gate passes until these are there, and from then on the tests that import them can run too.
    essential = _for_importing(packages, build) & missing
    tests = Tests.of(suite, missing - essential, build.gpus)

    def beyond(requirements: Sequence[str], given: Collection[str]) -> list[str]:
        return [it for it in requirements if it not in choice.unlockable and it not in given]

    in_pyproject = lockable(map(Requirement, files.table("build-system").get("requires", ())))
    gate_has = {*GATE_TOOLS.pip, *(wanted.run if "dependencies" in files.table("project") else ())}
    return Extension(
        modules=[*packages, *(it for it in build.imported_modules if it not in packages)],
        choice=choice,
        build=build,
        targets=Targets.of(build, workflows, without=choice.unserved_platforms),
        tests=tests,
        workflows=workflows,
        build_requires=beyond(wanted.build, {*in_pyproject, *SETUPTOOLS}),
        gate_requires=beyond(sorted([*wanted.run, *wanted.tests]), gate_has),
        gate_compilers=build.run_time_compilers(suite.files),
        notes=[
            *(it.note for it in limits if it.narrows(needs.torch)),
            *choice.notes,
            *(build.gpus.notes if build.gpus else ()),
            *(f"{it} has no wheel that fits, so the gates go without it." for it in choice.unlockable),
            *(
                f"The package cannot be imported without {name}, for which `init` has no wheel. No gate can pass "
                "until the gate environment's `pip` or `conda` list brings it, or ci/ holds a copy of its Python files."
                for name in sorted(essential)
            ),
            *tests.notes,
            *notes.on_the_build(build, needs, workflows),
        ],
    )


def _packages(needs: Requirements, build: PackageBuild) -> list[str]:
    """What users import: the one that is called like the distribution, or else all that it seems to install."""
    given = needs.files.table("project").get("name") or "".join(needs.arguments.get("name", ()))
    name = re.sub(r"\W|^(?=\d)", "_", str(given or needs.files.folder.name).lower(), flags=re.ASCII)
    listed = [*needs.arguments.get("packages", ()), *needs.arguments.get("py_modules", ())]
    found = (
        [it.partition(".")[0] for it in listed if it.partition(".")[0].isidentifier()]
        or [it.name for it in build.tree.packages]
        or [it for it in sorted(build.outcome.names) if all(map(str.isidentifier, it.split(".")))]
    )
    return [it for it in found if it.lower() == name][:1] or list(dict.fromkeys(found)) or [name]


def _imported(
    suite: Suite, packages: list[str], needs: Requirements, build: PackageBuild
) -> dict[str, Requirement | None]:
    """Each library or plugin that the tests or the packages' first files use, and the requirement that brings it."""
    names = {name for file in suite.files for name in suite.libraries(file)}
    names |= _for_importing(packages, build)
    names -= {*ALWAYS_THERE, *packages, *(name.partition(".")[0] for name in build.outcome.names)}
    libraries = {name: needs.providing(name) for name in sorted(names)}
    return libraries | {name: needs.providing(name) or Requirement(name) for name in suite.plugins}


def _for_tests(imported: Mapping[str, Requirement | None], needs: Requirements) -> list[str]:
    return lockable(it for it in imported.values() if it and it not in needs.run)


def _without_stale_pins(
    imported: Mapping[str, Requirement | None], needs: Requirements, unlockable: Collection[str]
) -> dict[str, Requirement]:
    """A version that only a workflow names, and that no longer installs, was for that workflow's Python."""
    declared = replace(needs, workflows="")
    stale = {name: declared.providing(name) for name, it in imported.items() if str(it) in unlockable}
    return {name: it for name, it in stale.items() if it and it != imported[name]}


def _for_importing(packages: list[str], build: PackageBuild) -> set[str]:
    first_files = [it / "__init__.py" for it in build.tree.packages if it.name in packages]
    return {name for name, required in build.tree.libraries(first_files).items() if required}


def _limits(build: PackageBuild) -> list[torch_limits.Limit]:
    limits = list(torch_limits.find(build.files, build.tree, build.outcome.flags))
    return [*limits, torch_limits.FOR_VOLTA] if build.gpus and build.gpus.only_before_turing else limits
