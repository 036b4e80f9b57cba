"""Holds a wheel's tags against its extension modules for Windows and macOS, by their names and headers.

A wheel may bundle modules for several systems or Pythons, so a tag is false only if none of them fits it.
"""

import re
from collections.abc import Iterator, Mapping

from packaging.tags import Tag

from kernelgate.audit.audit_report import Finding, some
from kernelgate.audit.formats import MACOS, WINDOWS, Format

# Each processor's number in a header -> the system, as a platform tag spells it without its version.
PE_MACHINES = {0x14C: "win32", 0x8664: "win_amd64", 0xAA64: "win_arm64"}
MACH_O_CPUS = {0x1000007: "macosx_x86_64", 0x100000C: "macosx_arm64"}
FAT_ENTRY_BYTES = {b"\xca\xfe\xba\xbe": 20, b"\xca\xfe\xba\xbf": 32}
PYTHON_IN_NAME = re.compile(r"\.(?:cp|cpython-)(\d+t?)[dm]*-[^/]*\.(?:pyd|so)$")


def systems_of(name: str, kind: Format, start: bytes) -> set[str]:
    """Where a module loads, by the start of its file. Empty for any other file, and for an unknown processor."""
    if not name.endswith((".pyd", ".so")):
        return set()
    found: list[str | None] = []
    if kind is WINDOWS:
        header = int.from_bytes(start[60:64], "little")
        found = [PE_MACHINES.get(int.from_bytes(start[header + 4 : header + 6], "little"))]
    elif kind is MACOS:
        found = list(map(MACH_O_CPUS.get, _mach_o_cpus(start)))
    return set(filter(None, found))


def _mach_o_cpus(start: bytes) -> list[int]:
    if size := FAT_ENTRY_BYTES.get(start[:4]):
        count = int.from_bytes(start[4:8], "big")
        return [int.from_bytes(start[8 + n * size :][:4], "big") for n in range(count)]
    return [int.from_bytes(start[4:8], "little")]


def check_tags(modules: Mapping[str, set[str]], has_elf: bool, tags: frozenset[Tag]) -> Iterator[Finding]:
    """`modules` has each one's systems."""
    if not modules:
        return
    # A file with another system's suffix can refute a tag, but must not excuse the modules that Python would import.
    modules = {name: systems for name, systems in modules.items() if _importable(name, systems)} or modules
    held = set().union(*modules.values())
    platforms = sorted({tag.platform for tag in tags})
    if false := [it for it in platforms if not _serves(held, has_elf, it)]:
        message = f"the tag says {some(false)}, but its modules are for {some(sorted(held))}"
        yield Finding(check="platform", level="error", message=message)
    named = [found for found in map(PYTHON_IN_NAME.search, modules) if found]
    if has_elf or len(named) < len(modules):  # one of the others may be for any Python
        return
    pythons = {f"cp{found[1]}" for found in named}
    claimed = {tag.interpreter if tag.abi == "none" else tag.abi.rstrip("dm") for tag in tags}
    if false := sorted(it for it in claimed - pythons if it.startswith(("cp", "abi3"))):
        message = f"the tag says {some(false)}, but its modules are built for {some(sorted(pythons))}"
        yield Finding(check="python", level="error", message=message)


def _importable(name: str, systems: set[str]) -> bool:
    return name.endswith(".pyd" if systems <= set(PE_MACHINES.values()) else ".so")


def _serves(held: set[str], has_elf: bool, platform: str) -> bool:
    if "linux" in platform:
        return has_elf
    system = re.sub(r"^macosx_\d+_\d+", "macosx", platform)
    if system == "macosx_universal2":
        return held >= set(MACH_O_CPUS.values())
    return system in held or system not in (*PE_MACHINES.values(), *MACH_O_CPUS.values())
