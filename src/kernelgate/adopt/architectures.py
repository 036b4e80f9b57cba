"""Chooses the GPUs of a new matrix: those that the project ships for, as far as its torch serves them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgate.adopt import gpu_code
from kernelgate.adopt.dry_run import ARCH_LIST, Outcome
from kernelgate.adopt.gpu_code import GpuCode
from kernelgate.adopt.served_gpus import served_by, serves
from kernelgate.build import feasible
from kernelgate.config.architecture import Architecture
from kernelgate.config.torch_builds import TorchBuild

HARD_CODED = re.compile(
    r"arch=compute_|-arch[= ](sm_|native|all)|CUDA_ARCHITECTURES\s+[\"'$a-z\d]|TORCH_CUDA_ARCH_LIST\W+\d"
)
# CMake adds PTX for a number that has no `-real`, so a list that cannot be read may well have some.
COMPUTED_IN_CMAKE = re.compile(r"CUDA_ARCHITECTURES\s+\"?\$\{")
TURING, HOPPER = Architecture(7, 5), Architecture(9, 0)
OLDEST_FOR_TRITON = Architecture(8, 0)

Trial = Callable[[Sequence[Architecture], bool], Outcome]  # a dry run for these chips, with or without PTX


@dataclass(frozen=True)
class Gpus:
    code: GpuCode
    own: Architecture  # the one that the first channel is gated on
    force: bool = False  # the build files would not make this code by themselves
    apart: bool = False  # each chip needs a wheel of its own
    only_before_turing: bool = False  # is what the project names
    notes: tuple[str, ...] = ()

    @property
    def others(self) -> list[str]:
        return [it.device_name for it in self.code.chips if it.capability != self.own.capability]


def for_run_time(named: GpuCode, torch: TorchBuild, own: Architecture | None) -> Gpus:
    """For kernels that are compiled on the user's machine. `named` are the GPUs that they are written for, if any."""
    if named.chips:
        return _settle(named, torch, own)
    code = GpuCode.of(chip for chip in served_by(torch).chips if chip >= OLDEST_FOR_TRITON)
    return _settle(code | GpuCode.of([own] if own and serves(torch, own) else []), torch, own)


def from_text(build_files: str, in_release: GpuCode, torch: TorchBuild, own: Architecture | None) -> Gpus:
    named = in_release | gpu_code.read(build_files)
    if named.chips and not named.chips[-1].suffix and COMPUTED_IN_CMAKE.search(build_files):
        named = replace(named, ptx=True)
    gpus = _settle(named if named.chips else served_by(torch), torch, own)
    return replace(gpus, force=bool(HARD_CODED.search(build_files)))


def by_trial(
    trial: Trial,
    in_release: GpuCode,
    torch: TorchBuild,
    own: Architecture | None,
    needed: Architecture | None,
) -> Gpus:
    """`needed` is the first chip that has the instructions of its kernels."""
    named = in_release | _code(trial(in_release.chips, in_release.ptx))
    notes = []
    # The list of a build that is for whichever GPU it finds is only for where it finds none.
    if not named.chips or (not in_release.chips and trial([HOPPER], False).asks_gpu):
        named |= _accepted(trial, torch)
        if needed and (unable := [chip for chip in named.chips if not needed.ptx_runs_on(chip)]):
            named = GpuCode.of({*named.chips, needed} - {*unable}, named.ptx and not needed.suffix)
            notes.append(f"The matrix leaves out {_names(unable)}: the kernels' PTX needs sm{needed.number}.")
    flags = trial(named.chips, named.ptx).flags
    if (
        gpu_code.read(flags).chips and not gpu_code.machine_code(flags).chips
    ):  # it is for all that its PTX runs on
        named |= GpuCode.of(filter(named.runs_on, served_by(torch).chips))
    gpus = _settle(named, torch, own)
    gpus = replace(gpus, notes=(*notes, *gpus.notes))
    code, together = gpus.code, trial(gpus.code.chips, gpus.code.ptx)
    follows_target = together.asks_gpu or ARCH_LIST in together.variables
    if follows_target and any(_needs_own_wheel(chip, trial([chip], False), together) for chip in code.chips):
        each = [GpuCode((chip,), code.ptx and chip == code.chips[-1]) for chip in code.chips]
        force = not all(_makes(trial(it.chips, it.ptx), it, torch) for it in each)
        return replace(gpus, force=force, apart=True)
    if not _makes(together, code, torch):
        return replace(gpus, force=True)
    return replace(gpus, notes=(*gpus.notes, *_differences(together, code)))


def _differences(outcome: Outcome, wanted: GpuCode) -> Iterator[str]:
    """Between the matrix and a build that is left to its own flags."""
    if extra := [it for it in _code(outcome).chips if not wanted.has(it)]:
        yield f"The build files still compile for {_names(extra)}, which no gate will run."
    for module in (it for it in outcome.extensions if it.has_kernels):
        own = gpu_code.read(module.flags)
        if own.chips and (lacking := [it for it in wanted.chips if not own.runs_on(it)]):
            yield (
                f"{module.name} has no code for {_names(lacking)}, so the first build fails its audit. "
                "It prints the `kernels` list that allows this."
            )


def _code(outcome: Outcome) -> GpuCode:
    """What the build asks for by itself."""
    flagged = gpu_code.read(outcome.flags)
    return flagged if flagged.chips else gpu_code.read(f"{ARCH_LIST}={outcome.own_list}")


def _accepted(trial: Trial, torch: TorchBuild) -> GpuCode:
    """A build that makes its own flags from the GPUs that it is given may know only some, and add suffixes."""
    default = served_by(torch)
    outcome = trial(default.chips, default.ptx)
    if not outcome.error and not _code(outcome).chips and not outcome.asks_gpu:
        return default
    known, offered = GpuCode(), [chip for chip in gpu_code.CHIPS if serves(torch, chip)]
    for chip in offered:
        if (alone := trial([chip], False)).has_kernels:
            has_own_flags = _code(alone).chips or _code(outcome).chips
            known |= _code(alone) if has_own_flags else GpuCode((chip,))
    unusual = [chip for chip in offered if not default.has(chip)]
    if all(map(known.has, unusual)):  # it takes whatever it is given
        known = GpuCode.of(filter(default.has, known.chips))
    if not known.chips:
        return default
    with_ptx = _code(trial(known.chips, True))
    return replace(known, ptx=not known.chips[-1].suffix and (with_ptx.ptx or not with_ptx.chips))


def _settle(wanted: GpuCode, torch: TorchBuild, own: Architecture | None) -> Gpus:
    """Leaves out what the torch cannot serve, and adds the maintainer's GPU if the code runs on it."""
    code = GpuCode.of((chip for chip in wanted.chips if serves(torch, chip)), wanted.ptx)
    notes = []
    if dropped := [chip for chip in wanted.chips if not code.has(chip)]:
        notes.append(
            f"The matrix leaves out {_names(dropped)}, for which torch {torch} has no code on x86-64."
        )
        if dropped[0] < TURING:
            notes[-1] += " Torch 2.14.1+cu126 serves sm50 to sm70: add it, and exclude those from later ones."
    code = code if code.chips else served_by(torch)
    if own and not code.has(own):
        if code.runs_on(own) and serves(torch, own):
            code |= GpuCode((own,))
        else:
            notes.append(f"The wheels will not run on your {own.device_name}, so the gates need another GPU.")
            own = None
    chosen = own or (HOPPER if code.has(HOPPER) else code.chips[0])
    only_old = wanted.chips[-1] < TURING
    return Gpus(
        code, Architecture(chosen.major, chosen.minor), only_before_turing=only_old, notes=tuple(notes)
    )


def _makes(outcome: Outcome, wanted: GpuCode, torch: TorchBuild) -> bool:
    """Whether the build, left to its own flags, compiles and has all that is wanted."""
    flags, made = outcome.flags, _code(outcome)
    if not made.chips:
        return not HARD_CODED.search(flags)
    newest = wanted.chips[-1].number
    ptx = rf"code=\S*compute_{newest}\b|-arch[= ]sm_{newest}\b"
    has_ptx = re.search(ptx, flags) or (outcome.own_list.endswith("+PTX") and made.chips[-1].number == newest)
    machine_code = gpu_code.machine_code(flags) if gpu_code.read(flags).chips else made
    return (
        all(map(machine_code.has, wanted.chips))
        and all(chip in made.chips or (not chip.suffix and made.has(chip)) for chip in wanted.chips)
        and not any(feasible.chip_obstacle(torch, chip) for chip in made.chips)
        and bool(has_ptx or not wanted.ptx)
    )


def _needs_own_wheel(chip: Architecture, alone: Outcome, together: Outcome) -> bool:
    """Among the others, it would go without a module of its own, or get one that is not for it and fail."""
    foreign = (it for it in together.extensions if it.has_kernels and it.name not in alone.names)
    codes = (gpu_code.read(module.flags) for module in foreign)
    gets_foreign = any(code.has(chip) or not code.chips for code in codes)
    return not alone.error and (gets_foreign or not alone.names <= together.names)


def _names(chips: Sequence[Architecture]) -> str:
    return ", ".join(f"sm{chip.number}" for chip in chips)
