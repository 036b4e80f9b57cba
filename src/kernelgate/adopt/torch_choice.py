"""Chooses the builds of torch that a new matrix lists."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kernelgate.config.torch_builds import TorchBuild
from kernelgate.errors import BadInput

PREFERRED = ("2.10.0", "2.11.0")  # the last for CUDA 12, which serves a V100 too, and the first for CUDA 13
NEWER = ("2.12.1", "2.13.0", "2.14.1")
OLDER = ("2.9.1", "2.8.0", "2.7.1", "2.6.0", "2.5.1")
# From which release on the default index's torch has that CUDA.
BACKENDS = {"2.11": "cu130", "2.8": "cu128", "2.7": "cu126", "2.5": "cu124", "2.1": "cu121"}


def choose(allowed: SpecifierSet) -> list[TorchBuild]:
    """The preferred ones that the extension allows, or else the nearest one. `lock` checks that it exists."""
    named = sorted(Version(it.version.removesuffix(".*")) for it in allowed if it.operator != "===")
    others = [*map(Version, NEWER + OLDER), *named]
    others += [Version(f"{it.major}.{it.minor + 1}") for it in named]
    versions = [*allowed.filter(map(Version, PREFERRED))] or [*allowed.filter(others)][:1]
    try:
        if builds := [TorchBuild.parse(_spelling(version)) for version in versions]:
            return builds
    except ValueError:
        pass
    raise BadInput(
        f"The extension needs torch{allowed}, and kernelgate needs a release from 2.1 on. Allow one."
    )


def _spelling(version: Version) -> str:
    default = next((backend for since, backend in BACKENDS.items() if version >= Version(since)), "")
    return f"{version.major}.{version.minor}.{version.micro}+{version.local or default}"
