"""Refuses combinations of chips, nvcc and torch that cannot work, from their versions alone."""

from kernelgate.config.architecture import Architecture
from kernelgate.config.matrix import Matrix
from kernelgate.config.torch_builds import Cuda, TorchBuild
from kernelgate.config.variants import Variant
from kernelgate.errors import BadInput
from kernelgate.project import MATRIX
from kernelgate.sandbox.derived import OLDEST_NVCC
from kernelgate.sandbox.locks import Lock

# The first CUDA with each chip that CUDA 12.0 does not know.
SINCE = {"10.0": (12, 8), "10.1": (12, 8), "12.0": (12, 8), "10.3": (12, 9), "12.1": (12, 9), "11.0": (13, 0)}
# The first torch with wheels for each Python.
FIRST_TORCH = {"3.12": (2, 2), "3.13": (2, 5), "3.14": (2, 9)}


def has_wheels(torch: TorchBuild, python: str) -> bool:
    return torch.age[0] >= FIRST_TORCH.get(python, ())


def supports(cuda: Cuda, chip: Architecture) -> bool:
    oldest = (7, 5) if cuda >= (13, 0) else (5, 0)
    return (chip.major, chip.minor) >= oldest and cuda >= SINCE.get(chip.capability, (0, 0))


def check_torch_build(matrix: Matrix, variant: Variant) -> None:
    """Needs no lock, and so no network."""
    if variant.torch is None:
        return
    if not has_wheels(TorchBuild.parse(variant.torch), variant.python):
        raise BadInput(
            f"torch {variant.torch} has no wheels for Python {variant.python}. "
            f"Add `- {{torch: {variant.torch}, python: {variant.python}}}` under `exclude` in {MATRIX}."
        )
    cuda = TorchBuild.parse(variant.torch).cuda
    if cuda and cuda[0] < OLDEST_NVCC[0]:
        raise BadInput(
            f"torch {variant.torch} needs nvcc {cuda[0]}, whose output does not repeat. "
            f"In {MATRIX}, list a build for CUDA {OLDEST_NVCC[0]} or later."
        )
    for chip in matrix.settings(variant).chips:
        if not (cuda and supports(cuda, chip)):
            cause = f"CUDA {_text(cuda)} does not support it" if cuda else "that torch is for the CPU"
            which = f"architecture: {chip.device_name}" if cuda else f"target: {variant.target}"
            raise BadInput(
                f"torch {variant.torch} cannot serve {chip.device_name}: {cause}. "
                f"Add `- {{torch: {variant.torch}, {which}}}` under `exclude` in {MATRIX}."
            )


def check_compiler(matrix: Matrix, variant: Variant, lock: Lock) -> None:
    nvcc, name = lock.nvcc, matrix.build_lock(variant).environment
    if nvcc is None:
        return
    for chip in matrix.settings(variant).chips:
        if not supports(nvcc, chip):
            raise BadInput(
                f"The environment {name} has nvcc {_text(nvcc)}, which cannot compile for {chip.device_name}. "
                f"In {MATRIX}, give it `cuda-version {_text(_nvcc_with(chip))}.*`, or remove {chip.device_name}."
            )
    cuda = TorchBuild.parse(variant.torch).cuda if variant.torch else lock.torch_cuda
    if cuda and cuda[0] != nvcc[0] and matrix.settings(variant).chips:
        pin = f"give it `cuda-version {_text(max(cuda, OLDEST_NVCC))}.*`, or pin a torch for CUDA {nvcc[0]}"
        raise BadInput(
            f"The environment {name} has nvcc {_text(nvcc)} and a torch for CUDA {_text(cuda)}, and torch refuses "
            f"an nvcc of another major version. In {MATRIX}, "
            f"{'remove its `cuda-version`, which follows from `torch`' if variant.torch else pin}."
        )


def check_gate_torch(matrix: Matrix, variant: Variant, name: str, lock: Lock) -> None:
    for chip in matrix.settings(variant).chips:
        if lock.torch and lock.torch_cuda and not supports(lock.torch_cuda, chip):
            raise BadInput(
                f"The environment {name} has torch {lock.torch.version}, for CUDA "
                f"{_text(lock.torch_cuda)}, which has no code for {chip.device_name}. Under `pip` in {MATRIX}, "
                "pin one that has: torch==2.10.0 serves sm70 to sm120."
            )


def _nvcc_with(chip: Architecture) -> Cuda:
    return max(OLDEST_NVCC, SINCE.get(chip.capability, OLDEST_NVCC))


def _text(cuda: Cuda) -> str:
    return f"{cuda[0]}.{cuda[1]}"
