"""`kernelgate lock`: solves each environment for each Python and torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from kernelgate.audit.cuobjdump import main_architectures
from kernelgate.build import feasible
from kernelgate.config.matrix import Matrix
from kernelgate.config.torch_builds import TorchBuild
from kernelgate.config.variants import LOCK_FILES, LOCKS, LockId, Variant
from kernelgate.errors import BadInput
from kernelgate.files import write_atomic
from kernelgate.project import MATRIX, Project
from kernelgate.sandbox import conda, pip
from kernelgate.sandbox.folders import explaining_full_disk, scratch
from kernelgate.sandbox.locks import (
    Lock,
    PipPackage,
    checked_gate_lock,
    current_lock,
    gate_environments,
    read_lock,
    request,
)
from kernelgate.sandbox.messages import say


def refresh(project: Project, environments: Sequence[str] = ()) -> None:
    """Nothing is written until every environment has been solved."""
    with explaining_full_disk():
        locks = {which.path: lock for which, lock in _solve(project, _locks(project, environments)).items()}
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
    locks = _locks(project, environments)
    _require_feasible(project, {which: current_lock(project, which) for which in locks})
    for variant, which in _gate_locks(project):
        if which in locks:
            checked_gate_lock(project, variant, which.environment)


def _locks(project: Project, environments: Sequence[str]) -> list[LockId]:
    """Those environments' locks, or else all that a variant uses."""
    matrix = project.matrix
    gating = (which for _, which in _gate_locks(project))
    used = sorted({*map(matrix.build_lock, _variants(matrix)), *gating}, key=lambda it: it.path)
    return [
        which
        for name in environments
        for which in [it for it in used if it.environment == name]
        or [LockId(name, python, torch) for python in matrix.python for torch in matrix.torch or [None]]
    ] or used


def _variants(matrix: Matrix) -> list[Variant]:
    return [variant for target in matrix.targets for variant in matrix.variants(target)]


def _gate_locks(project: Project) -> list[tuple[Variant, LockId]]:
    return [
        (variant, project.matrix.gate_lock(variant, name))
        for variant in _variants(project.matrix)
        for name in gate_environments(project, variant.target)
    ]


def _require_feasible(project: Project, locks: Mapping[LockId, Lock]) -> None:
    """As far as the locks that there are so far can tell."""
    matrix = project.matrix
    for variant in _variants(matrix):
        feasible.check_torch_build(matrix, variant)
        if build := locks.get(matrix.build_lock(variant)):
            feasible.check_compiler(matrix, variant, build)
    for variant, which in _gate_locks(project):
        if gate := locks.get(which):
            feasible.check_gate_torch(matrix, variant, which.environment, gate)


def _solve(project: Project, wanted: Sequence[LockId]) -> dict[LockId, Lock]:
    """In the order of cost, so that a refusal comes before any large download."""
    matrix, locks, supplied = project.matrix, dict[LockId, Lock](), {}
    _require_feasible(project, locks)
    for which in wanted:
        say(
            f"Solving {which.environment} for Python {which.python}"
            + f" and torch {which.torch}" * bool(which.torch)
        )
        requested = request(project, which)
        packages, supplied[which] = conda.solve(requested.conda)
        locks[which] = Lock(format=1, requested=requested, conda=packages)
        _require_feasible(project, locks)
    for which in wanted:
        locks[which] = _with_python_packages(locks[which], which, supplied[which])
        _require_feasible(project, locks)
    known = _known_architectures(project)
    for variant, which in _gate_locks(project):
        if (lock := locks.get(which)) and lock.torch and matrix.settings(variant).chips:
            if lock.torch.version not in known:
                known[lock.torch.version] = _torch_architectures(lock.torch, which.python)
            locks[which] = lock.model_copy(update={"torch_architectures": known[lock.torch.version]})
    return locks


def _with_python_packages(lock: Lock, which: LockId, supplied: Sequence[str]) -> Lock:
    """The default index has one build of each torch, with no label. It is taken if it is the one that is wanted."""

    def resolved(requirements: Sequence[str]) -> Lock:
        return lock.model_copy(
            update={"pip": pip.resolve(requirements, which.python, supplied, lock.requested.glibc)}
        )

    requirements = lock.requested.pip
    if f"torch=={which.torch}" not in requirements:
        return resolved(requirements)
    if "torch" in supplied:
        raise BadInput(f"{MATRIX} lists `torch`, so remove pytorch from the `conda` of {which.environment}.")
    torch = TorchBuild.parse(str(which.torch))
    if torch.cuda:
        with suppress(BadInput):
            default = resolved([it.removesuffix(f"+{torch.backend}") for it in requirements])
            if default.torch_cuda == torch.cuda:
                return default
        say(f"The default index has no torch {torch.version} for {torch.backend}. Asking torch's own index")
    return resolved(requirements)


def _known_architectures(project: Project) -> dict[str, tuple[str, ...]]:
    """By torch's version, from the locks that there are. Its wheels for each Python hold the same device code."""
    known = {}
    for path in sorted((project.root / LOCKS).glob(LOCK_FILES)):
        with suppress(BadInput):
            lock = read_lock(path)
            if lock.torch and lock.torch_architectures is not None:
                known[lock.torch.version] = lock.torch_architectures
    return known


def _torch_architectures(torch: PipPackage, python: str) -> tuple[str, ...]:
    say(f"Reading which GPUs torch {torch.version} has code for")
    with scratch() as folder:
        pip.unpack(torch, python, folder)
        library = folder / "torch" / "lib" / "libtorch_cuda.so"
        return tuple(map(str, main_architectures(library))) if library.exists() else ()
