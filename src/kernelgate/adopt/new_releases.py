"""Finds the releases of torch and Python that have appeared since a matrix was written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile
from operator import and_
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kernelgate.adopt import torch_limits
from kernelgate.adopt.requirements import Requirements
from kernelgate.adopt.source_tree import SourceTree
from kernelgate.adopt.torch_choice import allows_python
from kernelgate.build.solve import Solver, lock_ids
from kernelgate.config.build_files import BuildFiles
from kernelgate.config.exclusions import Unbuildable
from kernelgate.config.torch_builds import TorchBuild
from kernelgate.config.variants import LockId
from kernelgate.errors import BadInput
from kernelgate.project import Project
from kernelgate.sandbox import conda, releases


@dataclass
class NewReleases:
    # Each with the listed build that it succeeds, if it is from the same index.
    torches: dict[TorchBuild, TorchBuild | None] = field(default_factory=dict)
    pythons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on releases that are left out

    @property
    def names(self) -> list[str]:
        return [*(f"torch {it}" for it in self.torches), *(f"Python {it}" for it in self.pythons)]


@conda.one_listing()
def find(project: Project, solver: Solver) -> NewReleases:
    matrix, new = project.matrix, NewReleases()
    folders = [project.root / package.path for package in matrix.packages]
    required = reduce(and_, (Requirements(BuildFiles(it)).python for it in folders))
    later = [it for it in releases.pythons() if it > max(matrix.python) and allows_python(required, it)]
    if matrix.torch:
        last = max(map(TorchBuild.parse, matrix.torch), key=lambda it: it.age)
        allowed = reduce(and_, (required_torch(folder, last) for folder in folders))
        _find_torches(project, allowed, [*matrix.python, *later], new)
    else:
        new.notes.append(
            "The matrix has no `torch` list, so a torch that its environments name stays as it is."
        )
    newest = max([*map(TorchBuild.parse, matrix.torch), *new.torches], key=lambda it: it.age, default=None)
    environments = sorted({which.environment for which in lock_ids(project)})
    for python in later:
        try:
            for name in environments:
                solver.packages(project, LockId(name, python, str(newest) if newest else None))
        except Unbuildable as error:
            new.notes.append(f"Python {python} has to wait: {error.cause}.")
        except BadInput as error:
            new.notes.append(f"Python {python} has to wait: {error}")
        else:
            new.pythons.append(python)
    return new


def required_torch(folder: Path, listed: TorchBuild) -> SpecifierSet:
    """As far as the files say so without being run. A limit that the `listed` torch is past was misread."""
    files = BuildFiles(folder)
    found = torch_limits.find(files, SourceTree(folder))
    limits = (it for it in found if listed.version in SpecifierSet(it.specifier))
    return Requirements(files).torch & ",".join(it.specifier for it in limits)


def _find_torches(project: Project, allowed: SpecifierSet, pythons: Sequence[str], new: NewReleases) -> None:
    """Follows the default index, and on torch's own each label that the matrix takes from there."""
    listed = sorted(map(TorchBuild.parse, project.matrix.torch), key=lambda it: it.age)
    last_of_label = {torch.backend: torch for torch in listed}
    latest = releases.latest_torch(pythons).version
    own = [label for label, torch in last_of_label.items() if not releases.on_default_index(torch, pythons)]
    found: dict[TorchBuild, TorchBuild | None] = {}
    for label in own:
        releases.latest_torch(pythons, label)
        line = [torch for torch in listed if torch.backend == label]
        found |= dict(_successors(line, allowed, pythons, label))
    if line := [torch for torch in listed if torch.backend not in own]:
        found |= dict(_successors(line, allowed, pythons, None))
    elif line := [torch for torch in listed if torch.cuda]:  # so that a matrix outlives its labels
        major, minor = _minor(line[-1].version)
        later = allowed & f">={major}.{minor + 1}"
        found |= {torch: None for torch, _ in _successors(line, later, pythons, None)}
    new.torches = {it: found[it] for it in sorted(found, key=lambda it: it.age) if it not in listed}
    if latest not in allowed and latest > Version(listed[-1].version):
        new.notes.append(f"torch {latest} is left out, because the build files require torch{allowed}.")


def _successors(
    line: Sequence[TorchBuild], allowed: SpecifierSet, pythons: Sequence[str], label: str | None
) -> Iterator[tuple[TorchBuild, TorchBuild | None]]:
    """Later minor releases, and later patches of those that are listed. A gap that the user left stays."""
    available = releases.torches(allowed, pythons, label)
    for release in takewhile(lambda it: _minor(str(it.version)) >= _minor(line[0].version), available):
        minor = _minor(str(release.version))
        before = [torch for torch in line if _minor(torch.version) <= minor][-1]
        is_later = Version(release.version.base_version) > Version(before.version)
        if is_later and (before is line[-1] or _minor(before.version) == minor):
            yield releases.build_of(release), before


def _minor(version: str) -> tuple[int, int]:
    return Version(version).major, Version(version).minor
