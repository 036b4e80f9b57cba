"""Reads which GPUs a text names: in nvcc's flags, or in a list such as TORCH_CUDA_ARCH_LIST."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from kernelgate.config.architecture import Architecture

# A number that is none of these, nor later than all, is something else, such as the 64 of `arch: 64`.
CHIPS = [
    Architecture(*divmod(number, 10))
    for number in (
        35,
        37,
        50,
        52,
        53,
        60,
        61,
        62,
        70,
        72,
        75,
        80,
        86,
        87,
        89,
        90,
        100,
        101,
        103,
        110,
        120,
        121,
    )
]
NUMBER = r"(?:\d{1,2}\.\d|\d{2,3})[af]?"
ENTRY = re.compile(rf"(?i)(?:sm_?)?({NUMBER})(\+PTX|-real|-virtual)?(?![\w.])")
RUN = rf"""{ENTRY.pattern[4:]}(?:(?:[\s;,"']|\s- )+{ENTRY.pattern[4:]})*"""
LIST = re.compile(
    rf"""(?i)(?P<name>(?<![a-z])(?:cuda|gpu)?(?:arch|capabilit)[\w-]*)[\s=:;,"'(\[{{}}\]+-]+(?P<entries>{RUN})"""
)
FLAG = re.compile(
    r"""(?:\bcode=|(?<![\w-])-(?:arch|code|-gpu-architecture)[= ])[\\"'\[]*((?:(?:sm|compute)_\w+,?)+)"""
)
ONLY_PTX = re.compile(r"code=\W*compute_\w+(?![\w,])")


@dataclass(frozen=True)
class GpuCode:
    chips: tuple[Architecture, ...] = ()  # the oldest first, and each capability once
    ptx: bool = False

    @classmethod
    def of(cls, chips: Iterable[Architecture], ptx: bool = False) -> "GpuCode":
        """Of sm90 and sm90a, the second is kept: it serves the same GPUs, and compiles all that the first does."""
        with_suffix_last = sorted(chips, key=lambda chip: ("", "f", "a").index(chip.suffix))
        return cls(tuple(sorted({chip.capability: chip for chip in with_suffix_last}.values())), ptx)

    def __or__(self, other: "GpuCode") -> "GpuCode":
        return GpuCode.of([*self.chips, *other.chips], self.ptx or other.ptx)

    def has(self, chip: Architecture) -> bool:
        return any(it.capability == chip.capability for it in self.chips)

    def runs_on(self, chip: Architecture) -> bool:
        return any(it.cubin_runs_on(chip) or (self.ptx and it.ptx_runs_on(chip)) for it in self.chips)


def read(text: str) -> GpuCode:
    code = GpuCode()
    for found in FLAG.finditer(text):
        for kind, number in re.findall(rf"(sm|compute)_({NUMBER})\b", found[1]):
            # -arch=sm_80 stands for both kinds of code.
            code |= _entry(number, ptx=kind == "compute" or "arch" in found[0])
    for found in LIST.finditer(text):
        is_cmakes = found["name"].upper() in ("ARCHITECTURES", "CUDAARCHS")  # where a bare number has PTX too
        for number, kind in ENTRY.findall(found["entries"]):
            code |= _entry(number, ptx=kind.lower() != "-real" if kind else is_cmakes and "." not in number)
    return code


def machine_code(flags: str) -> GpuCode:
    """Without the GPUs that get only PTX."""
    return read(ONLY_PTX.sub("", flags))


def in_file_name(name: str) -> list[Architecture]:
    numbers = re.findall(r"(?<![a-z])sm_?(\d{2,3})(?!\d)", name.lower())
    return [chip for number in numbers for chip in _entry(number, ptx=False).chips]


def _entry(number: str, ptx: bool) -> GpuCode:
    if number.startswith("0"):
        return GpuCode()
    chip = Architecture.parse(number)
    is_chip = Architecture(chip.major, chip.minor) in CHIPS or CHIPS[-1] < chip < Architecture(20, 0)
    return GpuCode((chip,), ptx) if is_chip else GpuCode()
