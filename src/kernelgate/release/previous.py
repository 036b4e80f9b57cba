"""The release before this one, which the speed gates compare with."""

from pathlib import Path

from kernelgate.build.record import build_dir, read_build
from kernelgate.errors import CannotRun
from kernelgate.project import Project
from kernelgate.release import checksums
from kernelgate.release.tags import Tag, earlier_name, read_tags


def earlier_release(project: Project, target: str, before: str) -> tuple[str, Tag | None] | None:
    """The newest release below that version in any channel that holds the target.

    Tags name the releases. A copy of the project without git has only the folders in releases/ to go by.
    """
    known: dict[str, Tag | None] = {name: tag for name, tag in read_tags(project.root).items() if tag.seal}
    if not (project.root / ".git").exists():
        known = {folder.name: None for folder in project.releases.glob("*")}
    name = earlier_name(known, project.policy, target, before)
    return (name, known[name]) if name else None


def earlier_wheels(project: Project, target: str, python: str) -> Path | None:
    """The earlier release's counterpart of dist/TARGET/pyX.Y, or None if there is nothing to compare with."""
    version = read_build(build_dir(project.dist, target, python)).version
    found = earlier_release(project, target, version)
    if found is None:
        return None
    name, tag = found
    folder = project.releases / name
    if checksums.problems(folder) or (tag and tag.seal != checksums.seal_of(folder)):
        raise CannotRun(
            f"The earlier release {name} is missing from {folder}, or was altered, so its speed is unknown. "
            f"Unpack {name}.tar.gz from that release into {project.releases}."
        )
    wheels = build_dir(Project(folder).dist, target, python)
    return wheels if wheels.is_dir() else None
