"""The torch that a build must be gated under."""

from pathlib import Path

from kernelgate.audit import audit
from kernelgate.config.variants import Variant
from kernelgate.project import Project
from kernelgate.sandbox.locks import read_lock

LIBRARIES = ("libtorch", "libc10")


def wanted_torch(project: Project, variant: Variant, wheels: Path) -> str | None:
    """The variant's, or else the one that the wheels were linked against. None if any will do."""
    if variant.torch:
        return variant.torch
    path = project.root / project.matrix.build_lock(variant).path
    if not path.exists():
        return None
    lock = read_lock(path)
    locked = lock.torch or next((package for package in lock.conda if package.name == "pytorch"), None)
    return locked.version if locked and any(map(_links_torch, wheels.glob("*.whl"))) else None


def _links_torch(wheel: Path) -> bool:
    return any(name.startswith(LIBRARIES) for library in audit(wheel).libraries for name in library.links)
