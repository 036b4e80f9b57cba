"""The smallest root folder that a container can run: one program, which exits with 0."""

import struct
from pathlib import Path

PROGRAM = "/exit"
START_SECONDS = 120
_ADDRESS, _ELF_HEADER, _SEGMENT_HEADER = 0x400000, 64, 56
_CODE = bytes.fromhex("b83c000000 31ff 0f05")  # mov eax, 60 (exit); xor edi, edi; syscall


def lay_out_probe(root: Path) -> None:
    """A static x86-64 ELF file, so that the probe needs no download, no compiler and no library."""
    start = _ELF_HEADER + _SEGMENT_HEADER
    size = start + len(_CODE)
    identity = struct.pack("<16sHHI", b"\x7fELF\x02\x01\x01", 2, 62, 1)  # an executable, for x86-64
    layout = struct.pack("<QQQIHHH6x", _ADDRESS + start, _ELF_HEADER, 0, 0, _ELF_HEADER, _SEGMENT_HEADER, 1)
    segment = struct.pack("<IIQQQQQQ", 1, 5, 0, _ADDRESS, _ADDRESS, size, size, 0x1000)  # load, read, execute
    root.mkdir()
    (program := root / PROGRAM.lstrip("/")).write_bytes(identity + layout + segment + _CODE)
    program.chmod(0o755)
