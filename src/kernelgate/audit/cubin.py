"""Reads a cubin, which is an ELF file of machine code for one GPU architecture.

cuobjdump 12.9 takes CUDA 13's sm_90a for sm_90, and a wheel may hold ten thousand cubins: too many to start a
process for each, or to parse with pyelftools.
"""

import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelgate.audit.build_paths import line_table_folders, source_paths
from kernelgate.config.architecture import Architecture
from kernelgate.errors import BadInput

EM_CUDA = 190
HEADER = struct.Struct(
    "<4xB3xB11xI16xQI8xHH"
)  # class, ABI, version, where sections start, flags, count, names
SECTION = struct.Struct("<II16xQQ4xI16x")  # name, type, offset, size, info
SYMBOL = struct.Struct("<IBBH16x")  # name, type and binding, other, section
NO_BITS, FUNCTION, KERNEL = 8, 2, 0x10
REGISTER_COUNT, STACK_SIZE, UNKNOWN_STACK = 0x2F, 0x12, 0xFFFFFFFF  # in .nv.info
FOR_ONE_CHIP = 9  # in .nv.compat, from CUDA 13 on
STRING_SECTIONS = (".nv.global.init", ".nv.constant3", ".debug_str", ".debug_info")
READ_SECTIONS = {
    *STRING_SECTIONS,
    ".debug_line",
    ".note.nv.tkinfo",
    ".nv.compat",
    ".nv.info",
    ".strtab",
    ".symtab",
}


@dataclass(frozen=True, slots=True)
class KernelResources:
    registers: int
    local_bytes: int


@dataclass
class Image:
    """One cubin, or one PTX text."""

    architecture: Architecture
    ptx_version: str | None = None  # None is a cubin
    kernels: dict[str, KernelResources | None] = field(default_factory=dict)
    toolkit: tuple[int, int] | None = None  # the CUDA release that made a cubin
    build_paths: set[str] = field(default_factory=set)

    @property
    def label(self) -> str:
        return f"{'sm' if self.ptx_version is None else 'compute'}_{self.architecture.number}"


@dataclass(frozen=True)
class Section:
    data: bytes  # empty unless it is one of READ_SECTIONS
    size: int
    info: int


ABSENT = Section(b"", 0, 0)


def is_cubin(start: bytes) -> bool:
    return start.startswith(b"\x7fELF") and int.from_bytes(start[18:20], "little") == EM_CUDA


def read_cubin(data: bytes, name: str) -> Image:
    try:
        return _read(data)
    except (struct.error, ValueError, IndexError) as error:
        raise BadInput(
            f"{name} is a truncated or damaged cubin ({error}). Download or build it again."
        ) from None


def _read(data: bytes) -> Image:
    width, abi, version, table, flags, count, names = HEADER.unpack_from(data)
    if width != 2 or not count:
        raise ValueError("it is not a 64-bit one with a table of sections")
    sections = _sections(data, table, count, names)
    note = sections.get(".note.nv.tkinfo", ABSENT).data
    if abi < 8:
        number, for_one_chip, releases = flags & 0xFF, flags & 0x800, [divmod(version, 10)]
    else:
        compatibility = dict(_attributes(sections.get(".nv.compat", ABSENT).data))
        number = flags >> 8 & 0xFF
        for_one_chip = flags & 0x8 or any(compatibility.get(FOR_ONE_CHIP, b""))
        releases = [(int(major), int(minor)) for major, minor in re.findall(rb"release (\d+)\.(\d+)", note)]
    suffix = "a" if for_one_chip else "f" if b"sm_%df" % number in note else ""
    paths = line_table_folders(sections.get(".debug_line", ABSENT).data)
    paths.update(*(source_paths(sections.get(name, ABSENT).data) for name in STRING_SECTIONS))
    architecture = Architecture.parse(f"{number}{suffix}")
    return Image(architecture, None, dict(_kernels(sections)), max(releases, default=None), paths)


def _sections(data: bytes, table: int, count: int, names: int) -> dict[str, Section]:
    rows = [SECTION.unpack_from(data, table + index * SECTION.size) for index in range(count)]
    if any(
        kind != NO_BITS and kind < 1 << 16 and start + size > len(data) for _, kind, start, size, _ in rows
    ):
        raise ValueError("a section lies past its end")
    found: dict[str, Section] = {}
    for at, kind, start, size, info in rows:
        name = _string(data, rows[names][2] + at)
        wanted = kind != NO_BITS and name in READ_SECTIONS and name not in found
        found.setdefault(name, Section(data[start : start + size] if wanted else b"", size, info))
    return found


def _kernels(sections: dict[str, Section]) -> Iterator[tuple[str, KernelResources]]:
    counts = {
        (attribute, int.from_bytes(value[:4], "little")): int.from_bytes(value[4:8], "little")
        for attribute, value in _attributes(sections.get(".nv.info", ABSENT).data)
    }
    for index, (at, kind, other, home) in enumerate(SYMBOL.iter_unpack(sections.get(".symtab", ABSENT).data)):
        if kind & 0xF == FUNCTION and other & KERNEL and home:
            name = sys.intern(_string(sections.get(".strtab", ABSENT).data, at))
            registers = counts.get((REGISTER_COUNT, index), sections.get(f".text.{name}", ABSENT).info >> 24)
            stack = counts.get((STACK_SIZE, index), 0)
            local = sections.get(f".nv.local.{name}", ABSENT).size
            yield name, KernelResources(registers, local + (0 if stack == UNKNOWN_STACK else stack))


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each has a format, a number and two bytes: its value, or in format 4 the length of the value that follows."""
    at = 0
    while at < len(data):
        form, attribute, length = struct.unpack_from("<BBH", data, at)
        yield attribute, data[at + 4 : at + 4 + length] if form == 4 else data[at + 2 : at + 4]
        at += 4 + (length if form == 4 else 0)


def _string(data: bytes, start: int) -> str:
    return data[start : data.index(b"\0", start)].decode(errors="replace")
