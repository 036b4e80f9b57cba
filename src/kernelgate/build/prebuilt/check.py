"""Audits wheels that were built elsewhere, as far as their formats can be read."""

import re
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version, parse_wheel_filename

from kernelgate.audit import AuditReport, Finding, audit
from kernelgate.audit.archive import open_wheel
from kernelgate.build.prebuilt import names
from kernelgate.build.wheel.metadata import read_metadata
from kernelgate.config.variants import Variant
from kernelgate.project import Project

# The systems that can load a file with each ending.
LOADED_BY = {
    ".pyd": re.compile(r"(^|_)win"),
    ".dylib": re.compile(r"macosx|ios"),
    ".so": re.compile(r"^(?!.*win(32|_))"),
}
COMPILED = re.compile(r"(?i)\.(pyd|dll|dylib|so(\.\d+)*)$")


def audit_wheels(project: Project, variant: Variant, folder: Path) -> list[AuditReport]:
    return [audit_wheel(project, variant, wheel) for wheel in sorted(folder.glob("*.whl"))]


def audit_wheel(project: Project, variant: Variant, wheel: Path) -> AuditReport:
    chips = () if wheel.name.endswith("-any.whl") else project.matrix.settings(variant).chips
    report = audit(wheel, [chip.capability for chip in chips], project.matrix.kernels, strict=True)
    problem = _renamed(wheel)
    finding = Finding(
        check="name", level="error" if problem else "ok", message=problem or "it agrees with the contents"
    )
    findings = (*report.findings, finding, *_check_compiled(project, wheel))
    return report.model_copy(update={"findings": findings})


def _check_compiled(project: Project, wheel: Path) -> Iterator[Finding]:
    """A build that skips its extension may still tag its wheel for a system, on which no gate can notice."""
    if wheel.name.endswith("-any.whl") or all(it.pure for it in project.matrix.packages):
        return
    with open_wheel(wheel) as archive:
        if not any(map(COMPILED.search, archive.names)):
            message = "the wheel holds no compiled code. Did its build skip the extension?"
            yield Finding(check="declared", level="error", message=message)


def _renamed(wheel: Path) -> str | None:
    """pip goes by the name to choose a file, and then refuses one whose metadata says something else."""
    name, version, _, _ = parse_wheel_filename(wheel.name)
    metadata = read_metadata(wheel)
    inside = metadata.get("name", ""), metadata.get("version", "")
    if (canonicalize_name(inside[0]), canonicalize_version(inside[1])) != (
        name,
        canonicalize_version(version),
    ):
        return f"its metadata says {' '.join(inside)}. Build it under this name, since pip refuses a renamed wheel"
    with open_wheel(wheel) as archive:
        endings = {Path(it).suffix for it in archive.names} & LOADED_BY.keys()
    for system in names.systems(wheel.name):
        if endings and system != names.ANY and not any(LOADED_BY[it].search(system) for it in endings):
            return f"it is tagged {system}, and holds only {' and '.join(sorted(endings))} files"
    return None
