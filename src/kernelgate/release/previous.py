"""The release before this one, which the speed gates compare with."""

from dataclasses import dataclass
from pathlib import Path

from kernelgate.build.record import read_build
from kernelgate.config.gates import Gate
from kernelgate.config.policy import Policy
from kernelgate.config.reader import read
from kernelgate.config.variants import Variant
from kernelgate.errors import CannotRun
from kernelgate.project import POLICY, Project
from kernelgate.release import checksums
from kernelgate.verdict.history import read_history
from kernelgate.verdict.tags import Tag, read_tags


@dataclass(frozen=True)
class EarlierBuild:
    """What a build is compared with."""

    note: str  # for the cell: which build that is, or why there is none
    wheels: Path | None = None
    gates: dict[str, Gate] | None = None  # as the release had them, by today's names. None: not known
    commit: str | None = None  # the release's, if its tag is here


def earlier_release(project: Project, target: str, before: str) -> tuple[str, Tag | None] | None:
    """The name and the tag of the newest release below that version that has the target."""
    release = read_history(project, read_tags(project.root)).last_before(before, target)
    return (release.name, release.tag) if release else None


def earlier_build(project: Project, variant: Variant) -> EarlierBuild:
    version = read_build(project.dist / variant.folder).version
    history = read_history(project, read_tags(project.root))
    release = history.last_before(version, variant.target)
    if release is None and history.gap:
        raise CannotRun(f"Speed cannot be compared: {history.gap}.")
    if release is None:
        return EarlierBuild(f"no release before {version} with {variant.target} was found to compare with")
    counterpart = release.counterpart(variant)
    if counterpart is None:
        return EarlierBuild(f"not compared with {release.name}, which has no wheels for {variant.label}")
    folder, tag = project.releases / release.name, release.tag
    if checksums.problems(folder) or (tag and tag.seal != checksums.seal_of(folder)):
        raise CannotRun(
            f"The earlier release {release.name} is missing from {folder}, or was altered, so its speed is "
            f"unknown. Unpack {release.name}.tar.gz from that release into {project.releases}."
        )
    policy = read(folder / POLICY, Policy) if (folder / POLICY).exists() else None
    return EarlierBuild(
        f"the last release is {release.name}" + (f", but {history.gap}" if history.gap else ""),
        Project(folder).dist / counterpart.folder,
        _by_todays_names(policy, project.policy, variant.target) if policy else None,
        tag.commit if tag else None,
    )


def _by_todays_names(earlier: Policy, today: Policy, target: str) -> dict[str, Gate]:
    """A gate under a new name is taken for one of its kind whose name has gone."""
    then, now = earlier.gates_for(target), today.gates_for(target)
    gone = [gate for name, gate in then.items() if name not in now]
    gates = {}
    for name, gate in now.items():
        alike = [old for old in ([then[name]] if name in then else gone) if old.kind == gate.kind]
        if alike:
            gates[name] = gate if gate in alike else alike[0]
    return gates
