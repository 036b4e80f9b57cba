"""The releases so far, and which of their builds a new build's speed is compared with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from shlex import quote

from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from kernelgate.config.variants import Variant
from kernelgate.git import can_ask_git, git
from kernelgate.project import Project
from kernelgate.verdict.tags import WHEEL, Tag


@dataclass(frozen=True)
class Release:
    name: str
    wheels: Mapping[str, str]  # path in the release -> sha256
    tag: Tag | None = None  # None: it is known only by its folder in releases/

    def builds(self, target: str) -> dict[Variant, dict[str, str]]:
        """For each variant of the target, its wheels' names and digests."""
        found: dict[Variant, dict[str, str]] = {}
        for name, digest in self.wheels.items():
            path = PurePosixPath(name)
            if path.parent.parent == PurePosixPath("dist", target) and _version(path.name):
                found.setdefault(Variant.parse(target, path.parent.name), {})[path.name] = digest
        return found

    def version(self, target: str) -> Version | None:
        names = (name for wheels in self.builds(target).values() for name in wheels)
        return max(filter(None, map(_version, names)), default=None)

    def counterpart(self, variant: Variant) -> Variant | None:
        """The same variant, or else one whose wheels run there too, as pure and abi3 wheels do."""
        builds = self.builds(variant.target)
        if variant in builds:
            return variant
        usable = (it for it in builds if it.torch == variant.torch and _run_on(builds[it], variant.python))
        return min(usable, default=None)

    def digests(self, variant: Variant) -> str:
        """The counterpart's wheels, as evidence names them. Empty if there is none."""
        found = self.counterpart(variant)
        return ",".join(sorted(self.builds(variant.target)[found].values())) if found else ""


@dataclass(frozen=True)
class History:
    releases: tuple[Release, ...] = ()
    gap: str | None = None  # why this clone may not know every release, and the fix

    def last_before(self, version: str, target: str) -> Release | None:
        """The newest release below that version that has the target, in any channel."""
        limit = Version(Version(version).public)
        older = {
            (found, release.name): release
            for release in self.releases
            if (found := release.version(target)) and found < limit
        }
        return older[max(older)] if older else None


def read_history(project: Project, tags: Mapping[str, Tag]) -> History:
    """Tags name the releases. Where they may be missing, so do the folders in releases/."""
    known = {name: Release(name, tag.wheels, tag) for name, tag in tags.items() if tag.seal}
    gap = _gap(project.root)
    if gap or not known:
        for sums in project.releases.glob("[!.]*/SHA256SUMS"):
            listed = WHEEL.findall(sums.read_text(encoding="utf-8-sig", errors="replace"))
            known.setdefault(sums.parent.name, Release(sums.parent.name, {path: sha for sha, path in listed}))
    return History(tuple(known.values()), gap)


def _gap(root: Path) -> str | None:
    if not can_ask_git(root):
        return None
    unknown = "so it may not know the last release"
    if git(root, "rev-parse", "--is-shallow-repository").strip() == "true":
        return f"this clone is shallow, {unknown}. Run `git fetch --unshallow --tags`"
    remotes = git(root, "remote").split()
    remote = remotes[0] if remotes and "origin" not in remotes else "origin"
    if git(root, "config", "--default=", "--get", f"remote.{remote}.tagOpt").strip() == "--no-tags":
        fix = f"git config remote.{quote(remote)}.tagOpt --tags && git fetch {quote(remote)}"
        return f"this clone fetches no tags, {unknown}. Run `{fix}`"
    return None


def _version(wheel: str) -> Version | None:
    try:
        return Version(parse_wheel_filename(wheel)[1].public)
    except InvalidWheelFilename:
        return None


def _run_on(wheels: Iterable[str], python: str) -> bool:
    """By their Python and ABI tags. The platform is the target's, and so the same."""
    version = tuple(map(int, python.split(".")))
    interpreter = "cp" + python.replace(".", "")
    tags = [*cpython_tags(version, [interpreter], ["any"]), *compatible_tags(version, interpreter, ["any"])]
    accepted = {(tag.interpreter, tag.abi) for tag in tags}
    return all(
        any((tag.interpreter, tag.abi) in accepted for tag in parse_wheel_filename(wheel)[3])
        for wheel in wheels
    )
