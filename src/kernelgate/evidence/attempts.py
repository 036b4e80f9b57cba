"""Reads a target's evidence, and says what is wrong with each file that cannot be believed.

    evidence/TARGET/pyX.Y-WHEELS/GATE/TIME-DIGEST.json    one attempt
    evidence/TARGET/log-DIGEST.json                       the digests of all the attempts that a machine holds

A pass counts only while a log lists it, and a logged attempt must be present. So removing a failure, with
or without its log, leaves the target blocked.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kernelgate.config.variants import LABELS, Variant
from kernelgate.evidence import envelope
from kernelgate.evidence.envelope import Opened, Statement, Unreadable
from kernelgate.evidence.records import Evidence, Record

EVIDENCE_TYPE = "urn:kernelgate:gate:v1"
LOG_TYPE = "urn:kernelgate:log:v1"
LOGS = "log-*.json"
ATTEMPTS = "*/[!.]*.json"  # within a build's folder; not the hidden files that some copying tools add
ALL_ATTEMPTS = f"{LABELS}/{ATTEMPTS}"  # within a target's folder
SHORT = 16  # hex digits of a digest in a file name
MAX_MIB = 64


class LogOf(Record):
    target: str


@dataclass(frozen=True)
class Attempt:
    path: str  # within evidence/TARGET/
    digest: str
    signers: frozenset[str]
    evidence: Evidence


@dataclass(frozen=True)
class AttemptLog:
    path: str
    signers: frozenset[str]
    entries: dict[str, str]  # an attempt's path -> its digest


@dataclass(frozen=True)
class TargetEvidence:
    """What one target's folder holds about the wheels that are built now."""

    attempts: tuple[Attempt, ...] = ()
    logs: tuple[AttemptLog, ...] = ()
    damaged: dict[str, str] = field(default_factory=dict)  # path -> what is wrong with the file
    superseded: frozenset[tuple[Variant, str]] = frozenset()  # the gates with evidence for other wheels


def build_folder(variant: Variant, wheels: dict[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(wheels, sort_keys=True).encode()).hexdigest()
    return f"{variant.label}-{digest[:SHORT]}"


def gate_folder(variant: Variant, wheels: dict[str, str], gate: str) -> str:
    return f"{build_folder(variant, wheels)}/{gate}"


def read_attempt(folder: Path, path: str) -> Attempt:
    opened = _open(folder / path)
    statement = envelope.parse(opened.payload, Statement[Evidence], EVIDENCE_TYPE)
    evidence = statement.predicate
    if evidence.target != folder.name:
        raise Unreadable(f"is for another target, {evidence.target}")
    home = gate_folder(evidence.variant, evidence.wheels, evidence.gate)
    if statement.digests != evidence.wheels or path.rpartition("/")[0] != home:
        raise Unreadable("is for other wheels or another gate than its folder says")
    return Attempt(path, opened.digest, opened.signers, evidence)


def read_log(folder: Path, path: str) -> AttemptLog:
    opened = _open(folder / path)
    statement = envelope.parse(opened.payload, Statement[LogOf], LOG_TYPE)
    if statement.predicate.target != folder.name:
        raise Unreadable(f"is for another target, {statement.predicate.target}")
    return AttemptLog(path, opened.signers, statement.digests)


def read_evidence(folder: Path, current: Iterable[str]) -> TargetEvidence:
    """`current` names the builds' folders. Evidence for other wheels is counted, never opened."""
    current = set(current)
    attempts, logs, damaged = [], [], {}
    for path in find(folder, LOGS):
        try:
            logs.append(read_log(folder, path))
        except Unreadable as problem:
            damaged[path] = str(problem)
    for path in (path for build in sorted(current) for path in find(folder, f"{build}/{ATTEMPTS}")):
        try:
            attempts.append(read_attempt(folder, path))
        except Unreadable as problem:
            damaged[path] = str(problem)
    present = {attempt.path: attempt.digest for attempt in attempts}
    for log in logs:
        for path, digest in log.entries.items():
            if path.partition("/")[0] in current and present.get(path) != digest:
                damaged.setdefault(path, "is in the log of attempts, but was removed")
    superseded = frozenset(
        (Variant.parse(folder.name, gate.parent.name.rpartition("-")[0]), gate.name)
        for gate in folder.glob(f"{LABELS}/*")
        if gate.parent.name not in current
    )
    return TargetEvidence(tuple(attempts), tuple(logs), damaged, superseded)


def find(folder: Path, pattern: str) -> list[str]:
    start = len(str(folder)) + 1
    return sorted(str(path)[start:] for path in folder.glob(pattern))


def _open(path: Path) -> Opened:
    try:
        if not path.is_file() or path.stat().st_size > MAX_MIB << 20:
            raise Unreadable(f"is not a plain file of at most {MAX_MIB} MiB")
        opened = envelope.unseal(path.read_bytes())
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None
    if not path.stem.endswith(opened.digest[:SHORT]):
        raise Unreadable("was edited or renamed: its name holds another digest")
    return opened
