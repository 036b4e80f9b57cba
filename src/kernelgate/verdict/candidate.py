"""Gathers from disk everything that the verdict depends on."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelgate.build.record import RECORD, Build, read_build, sdist_digests, variants_in, wheel_digests
from kernelgate.config.devices import Device
from kernelgate.config.variants import LockId, Variant
from kernelgate.errors import BadInput, CannotRun
from kernelgate.evidence.attempts import TargetEvidence, build_folder, read_evidence
from kernelgate.evidence.code import Files, code_files
from kernelgate.git import Checkout, checkout
from kernelgate.project import POLICY, Project
from kernelgate.sandbox.locks import read_lock
from kernelgate.verdict.history import History, read_history
from kernelgate.verdict.tags import Tag, read_tags


@dataclass(frozen=True)
class Built:
    """One folder dist/TARGET/pyX.Y."""

    record: Build | None  # None if build.json cannot be read
    wheels: dict[str, str]  # file name -> sha256, of the files as they are now
    files: Files = field(default_factory=dict)
    sdists: dict[str, str] = field(default_factory=dict)  # those of the record, as they are now


@dataclass(frozen=True)
class TargetState:
    devices: list[Device]
    builds: dict[Variant, Built]
    evidence: TargetEvidence
    declared: dict[Variant, list[Device]] = field(default_factory=dict)  # the matrix's variants
    pythons: tuple[str, ...] = ()  # the matrix's, before `exclude`
    locks: dict[LockId, str] = field(
        default_factory=dict
    )  # digests, of the environments that can hold servers

    def devices_of(self, variant: Variant | None) -> list[Device]:
        return self.declared.get(variant, self.devices) if variant else self.devices


@dataclass(frozen=True)
class ReleaseCandidate:
    checkout: Checkout | None
    tags: dict[str, Tag]
    targets: dict[str, TargetState]
    history: History = field(default_factory=History)


def gather(project: Project, channels: Iterable[str]) -> ReleaseCandidate:
    names = {target for channel in channels for target in project.policy.channels[channel].targets}
    targets = {name: read_target(project, name) for name in names}
    tags = read_tags(project.root)
    return ReleaseCandidate(checkout(project.root), tags, targets, read_history(project, tags))


def read_target(project: Project, target: str) -> TargetState:
    """A folder that the matrix does not build, such as a backup, is never released, so it blocks nothing."""
    present = filter(project.matrix.variants(target).__contains__, variants_in(project.dist, target))
    found = {variant: _read(project.dist / variant.folder) for variant in present}
    builds = {variant: built for variant, built in found.items() if built}
    current = [build_folder(variant, built.wheels) for variant, built in builds.items()]
    matrix, code = project.matrix, [built.files for built in builds.values()]
    evidence = read_evidence(project.evidence / target, current, code)
    for folder in project.evidence.glob("*/"):
        if folder.name not in matrix.targets:  # it may be this target, under a former name
            former = read_evidence(folder, (), code)
            attempts, wrong = evidence.attempts + former.attempts, evidence.wrong | former.wrong
            evidence = replace(evidence, attempts=attempts, wrong=wrong)
    declared = {variant: matrix.devices_of(variant) for variant in matrix.variants(target)}
    return TargetState(
        matrix.devices(target), builds, evidence, declared, matrix.python, _lock_digests(project, builds)
    )


def _lock_digests(project: Project, variants: Iterable[Variant]) -> dict[LockId, str]:
    matrix, digests = project.matrix, {}
    for variant in variants:
        for name in (None, *matrix.spare_environments):
            with suppress(BadInput):  # no evidence then matches it
                which = matrix.gate_lock(variant, name)
                digests[which] = read_lock(project.root / which.path).digest
    return digests


def channel_name(project: Project, spelling: str) -> str:
    if spelling not in project.policy.channels:
        choices = ", ".join(project.policy.channels)
        raise BadInput(f"No channel {spelling!r} in {POLICY}. Choose from: {choices}.")
    return spelling


def _read(folder: Path) -> Built | None:
    wheels = wheel_digests(folder)
    try:
        record = read_build(folder)
        sdists = {name: digest for name, digest in sdist_digests(folder).items() if name in record.sdists}
        return Built(record, wheels, code_files(folder), sdists)
    except CannotRun:
        return Built(None, wheels) if wheels or (folder / RECORD).exists() else None
