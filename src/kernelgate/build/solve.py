"""`kernelgate lock`: solves each environment for each Python."""

from collections.abc import Sequence
from contextlib import suppress

from kernelgate.audit.cuobjdump import main_architectures
from kernelgate.errors import BadInput
from kernelgate.files import write_atomic
from kernelgate.project import Project
from kernelgate.sandbox import conda, pip
from kernelgate.sandbox.folders import explaining_full_disk, scratch
from kernelgate.sandbox.locks import (
    LOCKS,
    Lock,
    PipPackage,
    current_lock,
    gate_lock,
    lock_path,
    read_lock,
    request,
)
from kernelgate.sandbox.messages import say


def refresh(project: Project, environments: Sequence[str] = ()) -> None:
    """Nothing is written until every environment has been solved."""
    names = environments or _used(project)
    with explaining_full_disk():
        locks = {
            lock_path(name, python): _solve(project, name, python)
            for name in names
            for python in project.matrix.python
        }
        for path, lock in locks.items():
            write_atomic(project.root / path, lock.text().encode())
            say(f"Wrote {path}: {len(lock.conda)} conda and {len(lock.pip)} Python packages")
    if not environments:
        for path in (project.root / LOCKS).glob("*-py3.*.json"):
            if path.relative_to(project.root) not in locks:
                path.unlink()
                say(f"Removed {path.relative_to(project.root)}, which no target uses")
    check(project, names)


def check(project: Project, environments: Sequence[str] = ()) -> None:
    names = environments or _used(project)
    for python in project.matrix.python:
        for name in names:
            current_lock(project, name, python)
        for target, settings in project.matrix.targets.items():
            if settings.gate in names:
                gate_lock(project, target, python)


def _used(project: Project) -> list[str]:
    return sorted(
        {name for target in project.matrix.targets.values() for name in (target.build, target.gate)}
    )


def _solve(project: Project, name: str, python: str) -> Lock:
    wanted = request(project, name, python)
    say(f"Solving {name} for Python {python}")
    packages, supplied = conda.solve(wanted.conda)
    lock = Lock(format=1, requested=wanted, conda=packages, pip=pip.resolve(wanted.pip, python, supplied))
    gates_a_gpu = any(target.gate == name and target.capability for target in project.matrix.targets.values())
    if lock.torch is None or not gates_a_gpu:
        return lock
    with suppress(BadInput):
        before = read_lock(project.root / lock_path(name, python))
        if before.torch == lock.torch and before.torch_architectures is not None:
            return lock.model_copy(update={"torch_architectures": before.torch_architectures})
    return lock.model_copy(update={"torch_architectures": _torch_architectures(lock.torch, python)})


def _torch_architectures(torch: PipPackage, python: str) -> tuple[str, ...]:
    say(f"Reading which GPUs torch {torch.version} has code for")
    with scratch() as folder:
        pip.unpack(torch, python, folder)
        library = folder / "torch" / "lib" / "libtorch_cuda.so"
        return tuple(map(str, main_architectures(library))) if library.exists() else ()
