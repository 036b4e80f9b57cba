"""Finds the fatbins in a file. nvcc makes one for each source file, with that file's cubins and PTX."""

import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from kernelgate.errors import BadInput

Span = tuple[int, int]  # offset and size
MAGIC = b"\x50\xed\x55\xba"
HEADER = struct.Struct("<4sHHQ")  # magic, version, size of this header, size of what follows
# That header, and the kind and version of the first image. Code that merely knows the magic does not match.
WHOLE_HEADER = re.compile(re.escape(MAGIC) + rb"\x01\x00\x10\x00(.{8}).\x00\x01\x01", re.DOTALL)
CUBIN_HEADER = re.compile(rb"\x7fELF\x02\x01\x01[\x33\x41].{10}\xbe\x00", re.DOTALL)


def in_section(file: Path, name: str, section: Span) -> Iterator[Span]:
    start, end = section[0], sum(section)
    with file.open("rb") as source:
        while start < end:
            source.seek(start)
            magic, _, header, length = HEADER.unpack(source.read(HEADER.size).ljust(HEADER.size, b"\xff"))
            if magic == bytes(4):  # the linker's padding
                start += 4
                continue
            if magic != MAGIC or header < HEADER.size or start + header + length > end:
                raise BadInput(
                    f"The device code in {name} is truncated or damaged. Download or build it again."
                )
            yield start, header + length
            start += header + length


def search(file: Path, name: str) -> tuple[list[Span], int]:
    """For a file with no section of CUDA's: its fatbins, and the number of bare cubins that lie outside them."""
    spans, cubins, position = [], 0, 0
    with file.open("rb") as source, mmap.mmap(source.fileno(), 0, prot=mmap.PROT_READ) as data:
        while match := WHOLE_HEADER.search(data, position):
            start, size = match.start(), HEADER.size + int.from_bytes(match[1], "little")
            if start + size > len(data):
                raise BadInput(
                    f"The device code in {name} is truncated or damaged. Download or build it again."
                )
            cubins += len(CUBIN_HEADER.findall(data, position, start))
            spans.append((start, size))
            position = start + size
        return spans, cubins + len(CUBIN_HEADER.findall(data, position))
