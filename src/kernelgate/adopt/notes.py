"""What `init` tells the maintainer about the build: what it could not read, and what it could not settle."""

import re
from collections.abc import Iterator

from kernelgate.adopt import git_version
from kernelgate.adopt.own_workflows import OwnWorkflows
from kernelgate.adopt.package_build import PackageBuild
from kernelgate.adopt.package_set import PackageSet

READS_THE_CLOCK = re.compile(r"\b(datetime\.(utc)?now|date(time)?\.today|time\.strftime)\(")


def on_the_packages(packages: PackageSet) -> Iterator[str]:
    yield from packages.notes
    for build in packages.builds:
        lead = f"{packages.path(build)}: " if build is not packages.main else ""
        yield from (lead + note for note in _on_the_build(build))


def _on_the_build(build: PackageBuild) -> Iterator[str]:
    files, needs = build.files, build.requirements
    if files.setup.strip() and build.outcome.error:
        yield f"A dry run of setup.py stopped ({build.outcome.error}), so only its text was read. Check the matrix."
    if needs.unread:
        yield (
            "The package's requirements were not read. In the matrix, list them under the gate environment's "
            "`pip`, and keep only a torch that they allow."
        )
    for setting, libraries in build.switches.left_off.items():
        yield (
            f"Your releases set {setting}, which links {' and '.join(libraries)}. The wheels go without that "
            "feature, until you add the library to the build environment's `conda`, and the variable to `env`."
        )
    for name in build.own_architecture_variables:
        yield (
            f"setup.py takes its GPUs from {name}, in a form that no dry run shows. Set it under the target's "
            "`env`, and give `architectures` the suffixes that the build adds."
        )
    if not build.is_abi3 and re.search(r"py_limited_api|wheel\.py-api", files.text):
        yield "If the wheel is abi3, add `one_build_for: [python]` to the matrix. The workflows then build it once."
    if READS_THE_CLOCK.search(files.text) and "SOURCE_DATE_EPOCH" not in files.text:
        yield (
            "setup.py reads the clock. If the time reaches the wheel or its version, `build --verify` fails. "
            "Take it from SOURCE_DATE_EPOCH."
        )
    if version := build.variables.get(git_version.VARIABLE):
        yield (
            f"Builds see no git tags, so the matrix sets the version to {version}, in {git_version.VARIABLE}. "
            "Raise it there for each release."
        )
    for requirement in (*needs.build, *needs.run):
        if requirement.url:
            yield f"{requirement.name} comes from a URL, which cannot be locked, so it was left out."


def on_the_workflows(workflows: OwnWorkflows) -> Iterator[str]:
    if workflows.publishing:
        yield (
            f"What no gate has run is still published by your {', '.join(workflows.publishing)}. "
            "Turn that off before your first stable release."
        )
    if others := workflows.other_systems:
        yield (
            f"Your workflows also build for {' and '.join(others)}. Keep those jobs: a target with `prebuilt` "
            "takes their wheels into the same release."
        )
