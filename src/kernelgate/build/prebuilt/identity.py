"""Whether wheels are this project's, at this version. The verdict also holds them against the wheels built here."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import InvalidVersion, Version

from kernelgate.build.compile.sources import template_values
from kernelgate.build.prebuilt.names import package_of
from kernelgate.config.build_files import BuildFiles
from kernelgate.config.matrix import Matrix, Package


def problems(root: Path, matrix: Matrix, target: str, wheels: Sequence[Path]) -> Iterator[str]:
    declared = [_declared(root, package, target) for package in matrix.packages]
    names = [it["name"] for it in declared if "name" in it]
    versions = [it["version"] for it in declared if "version" in it]
    newest = max(Version(parse_wheel_filename(it.name)[1].public) for it in wheels)
    for wheel in wheels:
        name, version, _, _ = parse_wheel_filename(wheel.name)
        if len(names) == len(declared) and package_of(name, target) not in (
            package_of(it, target) for it in names
        ):
            yield f"{wheel} is of another package than {' or '.join(names)}. Remove it, or narrow `prebuilt`"
        elif versions and _differs(version, versions[0]):
            yield f"{wheel} is of another version than the sources' {versions[0]}. Remove it, or build it again"
        elif not versions and Version(version.public) != newest:
            yield f"{wheel} is of an older version than {newest}, which is here too. Remove it"


def _differs(version: Version, declared: str) -> bool:
    """A build may add a suffix, such as .dev1, to a final version."""
    try:
        wanted = Version(declared)
    except InvalidVersion:
        return False
    return Version(wanted.public) not in (Version(version.public), Version(version.base_version))


def _declared(root: Path, package: Package, target: str) -> dict[str, str]:
    """The name and the version, as far as the build files spell them out."""
    files = BuildFiles(root / package.path)
    found = {key: text for key in ("name", "version") if (text := files.stated(key))}
    for word, value in template_values(root, package, target).items():
        found = {key: text.replace(f"@{word}@", value) for key, text in found.items()}
    return found
