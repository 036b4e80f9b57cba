"""Writes evidence. Every attempt is kept, and logged."""

import contextlib
import hashlib
import os
from datetime import UTC
from pathlib import Path

from securesystemslib.signer import Signer  # type: ignore[attr-defined]

from kernelgate.build.record import read_build
from kernelgate.config.policy import digest_of
from kernelgate.errors import CannotRun
from kernelgate.evidence import attempts, envelope, keys
from kernelgate.evidence.envelope import Unreadable
from kernelgate.evidence.junit import junit_xml
from kernelgate.evidence.records import Evidence
from kernelgate.files import write_atomic
from kernelgate.mutex import locked
from kernelgate.project import Project

ARCHIVE_VARIABLE = "KERNELGATE_EVIDENCE_ARCHIVE"


def save(project: Project, evidence: Evidence) -> Path:
    """Store one attempt, signed if this machine has a key, with JUnit XML beside it."""
    signer = keys.runner_signer()
    path, data = sealed(with_context(project, evidence), signer)
    folder = project.evidence / evidence.target
    with locked(folder):
        write_atomic(folder / path, data)
        if archive := os.environ.get(ARCHIVE_VARIABLE):
            archived = Path(archive) / evidence.target
            write_atomic(archived / path, data)
            _restore(archived, folder, attempts.build_folder(evidence.variant, evidence.wheels))
        write_log(folder, signer)
        write_atomic((folder / path).with_suffix(".xml"), junit_xml(evidence))
    return folder / path


def with_context(project: Project, evidence: Evidence) -> Evidence:
    """Add the facts that would otherwise rest on unsigned files."""
    build = None
    with contextlib.suppress(CannotRun):  # the attempt is kept all the same, and counts only if it failed
        build = read_build(project.dist / evidence.variant.folder)
    gate = project.policy.gates_for(evidence.target).get(evidence.gate)
    context = {
        "build": build,
        "settings": digest_of(gate) if gate else None,
        "wanted_capability": project.matrix.device(evidence.target).capability,
    }
    return evidence.model_copy(update=context)


def sealed(evidence: Evidence, signer: Signer | None) -> tuple[str, bytes]:
    """An attempt's path within its target's folder, and its bytes."""
    payload = envelope.statement(evidence.wheels, attempts.EVIDENCE_TYPE, evidence)
    home = attempts.gate_folder(evidence.variant, evidence.wheels, evidence.gate)
    time = evidence.finished.astimezone(UTC).strftime("%Y%m%dT%H%M%SZ")
    return f"{home}/{time}-{_short(payload)}.json", envelope.seal(payload, signer)


def write_log(folder: Path, signer: Signer | None) -> None:
    """Replace this signer's logs by one that lists all that any log did, and every attempt in the folder."""
    logs = []
    for path in attempts.find(folder, attempts.LOGS):
        with contextlib.suppress(Unreadable):  # it stays where it is, and blocks
            logs.append(attempts.read_log(folder, path))
    entries = {path: digest for log in logs for path, digest in log.entries.items()}
    for path in set(attempts.find(folder, attempts.ALL_ATTEMPTS)) - entries.keys():
        with contextlib.suppress(Unreadable):
            entries[path] = attempts.read_attempt(folder, path).digest

    payload = envelope.statement(entries, attempts.LOG_TYPE, attempts.LogOf(target=folder.name))
    name = f"log-{_short(payload)}.json"
    write_atomic(folder / name, envelope.seal(payload, signer))
    mine = {signer.public_key.keyid} if signer else set()
    for log in logs:
        if log.signers == mine and log.path != name:
            (folder / log.path).unlink()


def _restore(archived: Path, folder: Path, build: str) -> None:
    """Bring back earlier attempts on these wheels: each CI job starts from an empty workspace."""
    for path in attempts.find(archived, f"{build}/{attempts.ATTEMPTS}"):
        if not (folder / path).exists():
            write_atomic(folder / path, (archived / path).read_bytes())


def _short(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()[: attempts.SHORT]
