"""The release before this one, which the speed gates compare with."""

from pathlib import Path

from kernelgate.build.record import read_build
from kernelgate.config.variants import Variant
from kernelgate.errors import CannotRun
from kernelgate.project import Project
from kernelgate.release import checksums
from kernelgate.verdict.tags import Tag, earlier_name, read_tags


def earlier_release(project: Project, target: str, before: str) -> tuple[str, Tag | None] | None:
    """The newest release below that version in any channel that holds the target.

    Tags name the releases. A copy of the project without git has only the folders in releases/ to go by.
    """
    known: dict[str, Tag | None] = {name: tag for name, tag in read_tags(project.root).items() if tag.seal}
    if not (project.root / ".git").exists():
        known = {folder.name: None for folder in project.releases.glob("*")}
    name = earlier_name(known, project.policy, target, before)
    return (name, known[name]) if name else None


def earlier_wheels(project: Project, variant: Variant) -> Path | None:
    """The earlier release's counterpart of the variant's folder, or None if there is nothing to compare with."""
    version = read_build(project.dist / variant.folder).version
    found = earlier_release(project, variant.target, version)
    if found is None:
        return None
    name, tag = found
    folder = project.releases / name
    if checksums.problems(folder) or (tag and tag.seal != checksums.seal_of(folder)):
        raise CannotRun(
            f"The earlier release {name} is missing from {folder}, or was altered, so its speed is unknown. "
            f"Unpack {name}.tar.gz from that release into {project.releases}."
        )
    wheels = Project(folder).dist / variant.folder
    return wheels if wheels.is_dir() else None
