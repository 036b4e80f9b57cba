"""Which kernels each GPU can run, by the rules that the CUDA driver follows."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernelgate.audit import drivers
from kernelgate.audit.audit_report import AuditedKernel, GpuSupport
from kernelgate.audit.cubin import Image, KernelResources
from kernelgate.audit.cuobjdump import demangle
from kernelgate.config.architecture import Architecture
from kernelgate.config.matrix import LimitedKernels

# From Volta on, a kernel this small has no registers for an address and a value: an #if has removed its body.
EMPTY_REGISTERS = 4
CUB_PROBE = re.compile(r"_ZN.*3cub.*11EmptyKernel")  # CUB puts one in every file, and never launches it


@dataclass
class OnGpu:
    missing: set[str] = field(default_factory=set)
    empty: set[str] = field(default_factory=set)
    through_ptx: set[str] = field(default_factory=set)
    ptx_versions: set[str] = field(default_factory=set)
    toolkits: set[tuple[int, int]] = field(default_factory=set)


class Coverage:
    """Gathers one library's device code, a source file at a time."""

    def __init__(self, gpus: Iterable[Architecture]) -> None:
        self.labels: set[str] = set()
        self.build_paths: set[str] = set()
        self._gpus = {gpu: OnGpu() for gpu in gpus}
        self._code: dict[str, set[str]] = defaultdict(set)
        self._empty: dict[str, set[str]] = defaultdict(set)
        self._usage: dict[str, KernelResources] = {}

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
                if image.toolkit and held:
                    state.toolkits.add(image.toolkit)
            state.missing |= names - served

    def finish(
        self, limited: Sequence[LimitedKernels]
    ) -> tuple[tuple[AuditedKernel, ...], dict[str, GpuSupport]]:
        plain = demangle(self._code)
        kernels = sorted((self._kernel(name, plain[name]) for name in plain), key=lambda kernel: kernel.name)
        if not kernels:
            return (), {}
        return tuple(kernels), {str(gpu): self._support(gpu, plain, limited) for gpu in self._gpus}

    def _note(self, image: Image, names: set[str], empty: dict[Architecture, set[str]]) -> None:
        label = image.label
        self.labels.add(label)
        self.build_paths |= image.build_paths
        for name in names & image.kernels.keys():
            self._code[name].add(label)
            if name in empty[image.architecture]:
                self._empty[name].add(label)
            if usage := image.kernels[name]:
                most = self._usage.get(name, usage)
                self._usage[name] = KernelResources(
                    max(most.registers, usage.registers), max(most.local_bytes, usage.local_bytes)
                )

    def _kernel(self, name: str, plain: str) -> AuditedKernel:
        usage = self._usage.get(name)
        return AuditedKernel(
            name=plain,
            code=in_order(self._code[name]),
            empty=in_order(self._empty.get(name, ())),
            registers=usage.registers if usage else None,
            local_bytes=usage.local_bytes if usage else 0,
        )

    def _support(
        self, gpu: Architecture, plain: dict[str, str], limited: Sequence[LimitedKernels]
    ) -> GpuSupport:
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
        toolkit = max(state.toolkits, default=None)
        runs_nothing = len(state.missing) == len(plain)
        return GpuSupport(
            answer="no" if runs_nothing else "partial" if missing else "ptx" if through_ptx else "native",
            missing=tuple(sorted(plain[name] for name in missing)),
            empty=tuple(sorted(plain[name] for name in state.empty - excused)),
            through_ptx=len(through_ptx),
            driver=drivers.for_ptx(newest, gpu),
            ptx_version=newest,
            cuda=f"{toolkit[0]}.{toolkit[1]}" if toolkit else None,
            machine_code_driver=drivers.for_machine_code(toolkit, gpu),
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
