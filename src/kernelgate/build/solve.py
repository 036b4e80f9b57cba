"""`kernelgate lock`: solves each environment for each Python."""

from collections.abc import Sequence
from contextlib import suppress

from kernelgate.audit.cuobjdump import main_architectures
from kernelgate.config.variants import LOCK_FILES, LOCKS, LockId
from kernelgate.errors import BadInput
from kernelgate.files import write_atomic
from kernelgate.project import Project
from kernelgate.sandbox import conda, pip
from kernelgate.sandbox.folders import explaining_full_disk, scratch
from kernelgate.sandbox.locks import (
    Lock,
    PipPackage,
    checked_gate_lock,
    current_lock,
    read_lock,
    request,
)
from kernelgate.sandbox.messages import say


def refresh(project: Project, environments: Sequence[str] = ()) -> None:
    """Nothing is written until every environment has been solved."""
    with explaining_full_disk():
        locks = {which.path: _solve(project, which) for which in _locks(project, environments)}
        for path, lock in locks.items():
            write_atomic(project.root / path, lock.text().encode())
            say(f"Wrote {path}: {len(lock.conda)} conda and {len(lock.pip)} Python packages")
    if not environments:
        for path in (project.root / LOCKS).glob(LOCK_FILES):
            if path.relative_to(project.root) not in locks:
                path.unlink()
                say(f"Removed {path.relative_to(project.root)}, which no target uses")
    check(project, environments)


def check(project: Project, environments: Sequence[str] = ()) -> None:
    locks, matrix = _locks(project, environments), project.matrix
    for which in locks:
        current_lock(project, which)
    for target in matrix.targets:
        for variant in matrix.variants(target):
            if matrix.gate_lock(variant) in locks:
                checked_gate_lock(project, variant)


def _locks(project: Project, environments: Sequence[str]) -> list[LockId]:
    """Those environments' locks, or else all that a variant uses."""
    matrix = project.matrix
    variants = [variant for target in matrix.targets for variant in matrix.variants(target)]
    used = sorted(
        {*map(matrix.build_lock, variants), *map(matrix.gate_lock, variants)}, key=lambda it: it.path
    )
    return [
        which
        for name in environments
        for which in [it for it in used if it.environment == name]
        or [LockId(name, python, torch) for python in matrix.python for torch in matrix.torch or [None]]
    ] or used


def _solve(project: Project, which: LockId) -> Lock:
    name, python, wanted = which.environment, which.python, request(project, which)
    say(f"Solving {name} for Python {python}")
    packages, supplied = conda.solve(wanted.conda)
    lock = Lock(format=1, requested=wanted, conda=packages, pip=pip.resolve(wanted.pip, python, supplied))
    gates_a_gpu = any(target.gate == name and target.capability for target in project.matrix.targets.values())
    if lock.torch is None or not gates_a_gpu:
        return lock
    with suppress(BadInput):
        before = read_lock(project.root / which.path)
        if before.torch == lock.torch and before.torch_architectures is not None:
            return lock.model_copy(update={"torch_architectures": before.torch_architectures})
    return lock.model_copy(update={"torch_architectures": _torch_architectures(lock.torch, python)})


def _torch_architectures(torch: PipPackage, python: str) -> tuple[str, ...]:
    say(f"Reading which GPUs torch {torch.version} has code for")
    with scratch() as folder:
        pip.unpack(torch, python, folder)
        library = folder / "torch" / "lib" / "libtorch_cuda.so"
        return tuple(map(str, main_architectures(library))) if library.exists() else ()
