"""Looks into the wheels that a project declares, for what their names do not tell."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kernelgate.errors import BadInput, CannotRun
from kernelgate.sandbox import pip
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.messages import say


@dataclass(frozen=True)
class Contents:
    modules: frozenset[str] = frozenset()  # the top-level ones
    plugins: tuple[str, ...] = ()  # by their names for pytest's -p


def read(requirement: Requirement, python: str) -> Contents:
    """Empty if it has no wheel. None of its code is run."""
    say(f"Looking into the wheel of {requirement.name}")
    with scratch() as folder:
        try:
            for package in pip.resolve([str(requirement)], python, supplied=["torch"]):
                if package.name == canonicalize_name(requirement.name):
                    pip.unpack(package, python, folder)
        except (BadInput, CannotRun):
            return Contents()
        entries = (it for found in distributions(path=[str(folder)]) for it in found.entry_points)
        return Contents(
            frozenset(it.name.partition(".")[0] for it in folder.iterdir() if it.suffix != ".dist-info"),
            tuple(it.name for it in entries if it.group == "pytest11"),
        )


def brought_along(
    modules: Collection[str], requirements: Iterable[Requirement], python: str
) -> dict[str, Requirement]:
    """The modules that are called like a distribution which one of these requires, and so is no stranger's."""

    def named(requirement: Requirement) -> Collection[str]:
        try:
            names = {it.name for it in pip.resolve([str(requirement)], python, supplied=["torch"])}
        except (BadInput, CannotRun):
            return ()
        return [it for it in modules if canonicalize_name(it) in names]

    return _first_with(modules, requirements, named)


def providers(
    modules: Collection[str], candidates: Iterable[Requirement], python: str
) -> dict[str, Requirement]:
    """The modules that are in one of the candidates' wheels."""
    return _first_with(modules, candidates, lambda it: read(it, python).modules)


def _first_with(
    modules: Collection[str],
    candidates: Iterable[Requirement],
    offered: Callable[[Requirement], Collection[str]],
) -> dict[str, Requirement]:
    """For each module, the first candidate that offers it. No more are asked than it takes, as that downloads."""
    found: dict[str, Requirement] = {}
    for candidate in candidates:
        if sought := {*modules} - {*found}:
            found |= dict.fromkeys(sought.intersection(offered(candidate)), candidate)
    return found
