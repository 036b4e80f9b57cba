"""Writes evidence. Every attempt is kept, and logged."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from securesystemslib.signer import Signer  # type: ignore[attr-defined]

from kernelgate.build.record import read_build, wheel_digests
from kernelgate.config.policy import digest_of
from kernelgate.errors import CannotRun
from kernelgate.evidence import attempts, envelope, keys, running
from kernelgate.evidence.code import Files, code_files, code_of
from kernelgate.evidence.envelope import Unreadable
from kernelgate.evidence.junit import junit_xml
from kernelgate.evidence.records import Evidence
from kernelgate.files import write_atomic
from kernelgate.mutex import locked
from kernelgate.project import Project
from kernelgate.sandbox.folders import explaining_full_disk
from kernelgate.sandbox.messages import say

ARCHIVE_VARIABLE = "KERNELGATE_EVIDENCE_ARCHIVE"


def save(project: Project, evidence: Evidence, newer: Collection[str] = ()) -> Path:
    """Store one attempt, signed if this machine has a key, with JUnit XML beside it.

    It follows the gate's stored attempts, but for the paths in `newer`.
    """
    folder, built = project.evidence / evidence.target, project.dist / evidence.variant.folder
    files = code_files(built)
    if evidence.settings is None:  # a draft has those of its start, which may be long ago
        evidence = with_context(project, evidence)
    gate = project.policy.gates.get(evidence.gate)
    wrong = evidence.result.incorrect and not evidence.dirty and (gate is None or gate.needs.device)
    if wrong and evidence.code is None and wheel_digests(built) == evidence.wheels:
        evidence = evidence.model_copy(update={"code": code_of(files, None)})
    with locked(folder):
        if archive := _archive(evidence.target):
            _restore(archive, folder, attempts.build_folder(evidence.variant, evidence.wheels), files)
        home = attempts.gate_folder(evidence.variant, evidence.wheels, evidence.gate)
        paths = [path for path in attempts.find(folder, f"{home}/*.json") if path not in newer]
        earlier = filter(None, map(attempts.short_digest, paths))
        return _write(folder, evidence.model_copy(update={"follows": tuple(earlier)}))


@contextlib.contextmanager
def room_for_failures(project: Project, draft: running.Draft) -> Iterator[tuple[Path, ...]]:
    """Folders for a gate's wrong results while it runs. If the block raises, those become an attempt."""
    target, name = draft.evidence.target, uuid.uuid4().hex
    folders = tuple(place / name for place in _running_places(project, target))
    try:
        with explaining_full_disk(), contextlib.ExitStack() as held:
            recover(project, target)
            for folder in folders:
                held.enter_context(locked(folder))
                running.prepare(folder, draft)
            yield folders
            for folder in folders:
                shutil.rmtree(folder)
    finally:
        with contextlib.suppress(OSError):  # on a full disk the folders stay, and block in its place
            recover(project, target)


def recover(project: Project, target: str) -> None:
    """Store the wrong results of gates that were interrupted or killed."""
    for place in _running_places(project, target):
        for left in sorted(place.glob("*/")):
            # One that is still running, or is damaged, stays where it is.
            with contextlib.suppress(BlockingIOError, ValueError), locked(left, wait=False):
                if failure := running.failure_in(left):
                    with locked(project.evidence / target):
                        path = _write(project.evidence / target, failure)
                    say(f"{failure.gate} saw a wrong result before it was cut short. It is kept in {path}")
                shutil.rmtree(left)


def with_context(project: Project, evidence: Evidence) -> Evidence:
    """Add the facts that would otherwise rest on unsigned files."""
    build = None
    with contextlib.suppress(CannotRun):  # the attempt is kept all the same, and counts only if it failed
        build = read_build(project.dist / evidence.variant.folder)
    gate = project.policy.gates_for(evidence.target).get(evidence.gate)
    context = {
        "build": build,
        "settings": digest_of(gate) if gate else None,
        "wanted_capability": project.matrix.targets[evidence.target].capability,
    }
    return evidence.model_copy(update=context)


def sealed(evidence: Evidence, signer: Signer | None) -> tuple[str, bytes]:
    """An attempt's path within its target's folder, and its bytes."""
    attempt, payload = attempts.as_stored(evidence)
    return attempt.path, envelope.seal(payload, signer)


def write_log(folder: Path, signer: Signer | None) -> None:
    """Replace this signer's logs by one that lists all that any log did, and every attempt in the folder."""
    logs = []
    for path in attempts.find(folder, attempts.LOGS):
        with contextlib.suppress(Unreadable):  # it stays where it is, and blocks
            logs.append(attempts.read_log(folder, path))
    entries = {path: digest for log in logs for path, digest in log.entries.items()}
    wrong = {path: code for log in logs for path, code in log.wrong.items()}
    for path in set(attempts.find(folder, attempts.ALL_ATTEMPTS)) - entries.keys():
        with contextlib.suppress(Unreadable):
            attempt = attempts.read_attempt(folder, path)
            entries[path] = attempt.digest
            if attempt.evidence.code:
                wrong[path] = attempt.evidence.code

    predicate = attempts.LogOf(target=folder.name, wrong=dict(sorted(wrong.items())))
    payload = envelope.statement(entries, attempts.LOG_TYPE, predicate)
    name = f"log-{hashlib.sha256(payload).hexdigest()[: attempts.SHORT]}.json"
    write_atomic(folder / name, envelope.seal(payload, signer))
    mine = {signer.public_key.keyid} if signer else set()
    for log in logs:
        if log.signers == mine and log.path != name:
            (folder / log.path).unlink()


def _write(folder: Path, evidence: Evidence) -> Path:
    """The caller holds the folder's lock."""
    signer = keys.runner_signer()
    path, data = sealed(evidence, signer)
    write_atomic(folder / path, data)
    if archive := _archive(evidence.target):
        with locked(archive):
            write_atomic(archive / path, data)
            write_log(archive, signer)
    write_log(folder, signer)
    write_atomic((folder / path).with_suffix(".xml"), junit_xml(evidence))
    return folder / path


def _archive(target: str) -> Path | None:
    """Where a runner keeps its attempts, since each CI job starts from an empty workspace."""
    chosen = os.environ.get(ARCHIVE_VARIABLE)
    return Path(chosen).absolute() / target if chosen else None


def _running_places(project: Project, target: str) -> list[Path]:
    return [folder / running.RUNNING for folder in (project.evidence / target, _archive(target)) if folder]


def _restore(archive: Path, folder: Path, build: str, files: Files) -> None:
    """Bring back the earlier attempts on these wheels, and the wrong results of their code."""
    wrong = attempts.read_evidence(archive, (), [files]).wrong
    for path in {*attempts.find(archive, f"{build}/{attempts.ATTEMPTS}"), *wrong}:
        if (archive / path).exists() and not (folder / path).exists():
            write_atomic(folder / path, (archive / path).read_bytes())
