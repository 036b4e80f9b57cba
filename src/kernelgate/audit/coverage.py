"""Which kernels each GPU can run, by the rules that the CUDA driver follows."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernelgate.audit.cuobjdump import Image, Usage, demangle
from kernelgate.audit.report import Kernel, Support
from kernelgate.config.architecture import Architecture
from kernelgate.config.matrix import LimitedKernels

# From Volta on, a kernel this small has no registers for an address and a value: an #if has removed its body.
EMPTY_REGISTERS = 4
CUB_PROBE = re.compile(r"_ZN.*3cub.*11EmptyKernel")  # CUB puts one in every file, and never launches it
DRIVER_FOR_PTX = {
    "6.0": 384,
    "6.1": 390,
    "6.2": 396,
    "6.3": 410,
    "6.4": 418,
    "6.5": 440,
    "7.0": 450,
    "7.1": 455,
    "7.2": 460,
    "7.3": 465,
    "7.4": 470,
    "7.5": 495,
    "7.6": 510,
    "7.7": 515,
    "7.8": 520,
    "8.0": 525,
    "8.1": 530,
    "8.2": 535,
    "8.3": 545,
    "8.4": 550,
    "8.5": 555,
    "8.6": 565,
    "8.7": 570,
    "8.8": 575,
    "9.0": 580,
    "9.1": 590,
}
DRIVER_FOR_GPU = {9: 520, 10: 570, 11: 580, 12: 570}  # by major version


@dataclass
class OnGpu:
    missing: set[str] = field(default_factory=set)
    empty: set[str] = field(default_factory=set)
    through_ptx: set[str] = field(default_factory=set)
    ptx_versions: set[str] = field(default_factory=set)


class Coverage:
    """Gathers one library's device code, a source file at a time."""

    def __init__(self, gpus: Iterable[Architecture]) -> None:
        self.labels: set[str] = set()
        self._gpus = {gpu: OnGpu() for gpu in gpus}
        self._code: dict[str, set[str]] = defaultdict(set)
        self._empty: dict[str, set[str]] = defaultdict(set)
        self._usage: dict[str, Usage] = {}

    def add(self, images: Sequence[Image], loose: bool = False) -> None:
        """The driver loads one image of a fatbin. Loose cubins are loaded one by one, so any may serve."""
        empty = _empty_kernels(images)
        names = {name for image in images for name in image.kernels if not CUB_PROBE.match(name)}
        for image in images:
            self._note(image, names, empty)
        for gpu, state in self._gpus.items():
            usable = _usable(images, gpu)
            served: set[str] = set()
            for image in usable if loose else usable[:1]:
                held = names & image.kernels.keys()
                served |= held
                state.empty |= held & empty[image.architecture]
                if image.ptx_version is not None and held:
                    state.through_ptx |= held
                    state.ptx_versions.add(image.ptx_version)
            state.missing |= names - served

    def finish(self, limited: Sequence[LimitedKernels]) -> tuple[tuple[Kernel, ...], dict[str, Support]]:
        plain = demangle(self._code)
        kernels = sorted((self._kernel(name, plain[name]) for name in plain), key=lambda kernel: kernel.name)
        if not kernels:
            return (), {}
        return tuple(kernels), {str(gpu): self._support(gpu, plain, limited) for gpu in self._gpus}

    def _note(self, image: Image, names: set[str], empty: dict[Architecture, set[str]]) -> None:
        label = image.label
        self.labels.add(label)
        for name in names & image.kernels.keys():
            self._code[name].add(label)
            if name in empty[image.architecture]:
                self._empty[name].add(label)
            if usage := image.kernels[name]:
                most = self._usage.get(name, usage)
                self._usage[name] = Usage(
                    max(most.registers, usage.registers), max(most.local_bytes, usage.local_bytes)
                )

    def _kernel(self, name: str, plain: str) -> Kernel:
        usage = self._usage.get(name)
        return Kernel(
            name=plain,
            code=in_order(self._code[name]),
            empty=in_order(self._empty.get(name, ())),
            registers=usage.registers if usage else None,
            local_bytes=usage.local_bytes if usage else 0,
        )

    def _support(
        self, gpu: Architecture, plain: dict[str, str], limited: Sequence[LimitedKernels]
    ) -> Support:
        state = self._gpus[gpu]
        elsewhere = [rule.match for rule in limited if not _lists(rule, gpu)]
        excused = {
            name
            for name in state.missing | state.empty | state.through_ptx
            if any(fnmatch.fnmatchcase(plain[name], pattern) for pattern in elsewhere)
        }
        missing, through_ptx = state.missing - excused, state.through_ptx - state.missing - excused
        newest = (
            max(state.ptx_versions, key=lambda v: [int(n) for n in v.split(".") if n])
            if through_ptx
            else None
        )
        driver = DRIVER_FOR_PTX.get(newest or "")
        runs_nothing = len(state.missing) == len(plain)
        return Support(
            answer="no" if runs_nothing else "partial" if missing else "ptx" if through_ptx else "native",
            missing=tuple(sorted(plain[name] for name in missing)),
            empty=tuple(sorted(plain[name] for name in state.empty - excused)),
            through_ptx=len(through_ptx),
            driver=driver and max(driver, DRIVER_FOR_GPU.get(gpu.major, 0)),
            ptx_version=newest,
        )


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Machine code first, then PTX, each from the oldest chip."""
    return tuple(sorted(labels, key=lambda label: (label[0] == "c", len(label.rstrip("af")), label)))


def _usable(images: Sequence[Image], gpu: Architecture) -> list[Image]:
    """Best first: the nearest machine code, and only then the nearest PTX."""
    cubins = [i for i in images if i.ptx_version is None and i.architecture.cubin_runs_on(gpu)]
    texts = [i for i in images if i.ptx_version is not None and i.architecture.ptx_runs_on(gpu)]
    return sorted(cubins or texts, key=_nearness, reverse=True)


def _nearness(image: Image) -> tuple[int, int, int]:
    return image.architecture.major, image.architecture.minor, ["", "f", "a"].index(image.architecture.suffix)


def _empty_kernels(images: Sequence[Image]) -> dict[Architecture, set[str]]:
    """A kernel that is empty on each of several architectures was written that way, and is left out."""
    empty: dict[Architecture, set[str]] = defaultdict(set)
    working: set[str] = set()
    cubins = [image for image in images if image.ptx_version is None and image.architecture.major >= 7]
    for image in cubins:
        for name, usage in image.kernels.items():
            (empty[image.architecture] if usage and usage.registers <= EMPTY_REGISTERS else working).add(name)
    if len({image.architecture for image in cubins}) > 1:
        for names in empty.values():
            names &= working
    return empty


def _lists(rule: LimitedKernels, gpu: Architecture) -> bool:
    return any(Architecture.parse(name).capability == gpu.capability for name in rule.only)
