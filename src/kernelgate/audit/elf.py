"""What an ELF file asks of the machine that loads it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection, GNUVerSymSection
from elftools.elf.sections import SymbolTableSection

from kernelgate.errors import BadInput

CHUNK = 16 << 20
LONGEST_STRING = 1 << 16
SOURCE_PATH = re.compile(
    rb"/(?<![\w./+-]/)[\w.+-]{1,80}(?:/[\w.+-]{1,80}){1,24}\.(?:cuh?|[ch]pp|cxx|cc|[ch])\b"
)
MANGLED_NAME = re.compile(rb"\0(_Z\w+)(?=\0)")
SYSTEM_LIBRARY = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cuda|cudart)\.so")
UNVERSIONED = ("VER_NDX_LOCAL", "VER_NDX_GLOBAL")
PATH_SECTIONS = (".rodata", ".debug_str", ".debug_line_str")


@dataclass(frozen=True)
class Elf:
    machine: str
    links: tuple[str, ...]
    versions: frozenset[str]  # such as GLIBC_2.17
    cxx_abi: Literal["cxx11", "pre-cxx11"] | None
    search_paths: tuple[str, ...]
    source_paths: tuple[str, ...]
    device_code: tuple[int, int] | None  # offset and size
    unresolved: frozenset[str]  # C++ functions that a library with device code calls, and nothing supplies


def read_elf(file: Path, name: str) -> Elf:
    with file.open("rb") as stream:
        try:
            return _read(ELFFile(stream), file.stat().st_size)
        except (
            Exception
        ) as error:  # pyelftools trusts its input, and fails in many ways when it should not have
            problem = f"{name} is a truncated or damaged ELF file ({error})"
            raise BadInput(f"{problem}. Download or build it again.") from None


def _read(elf: ELFFile, size: int) -> Elf:
    machine = str(elf["e_machine"])
    if machine == "EM_CUDA":
        return Elf(machine, (), frozenset(), None, (), (), None, frozenset())
    sections = list(elf.iter_sections())
    if any(s["sh_type"] != "SHT_NOBITS" and s["sh_offset"] + s["sh_size"] > size for s in sections):
        raise ValueError("a section lies past its end")
    tags = [tag for section in sections if isinstance(section, DynamicSection) for tag in section.iter_tags()]
    needs = [section for section in sections if isinstance(section, GNUVerNeedSection)]
    search_paths = [getattr(tag, kind) for tag in tags for kind in ("rpath", "runpath") if hasattr(tag, kind)]
    links = tuple(tag.needed for tag in tags if hasattr(tag, "needed"))
    fatbin = elf.get_section_by_name(".nv_fatbin") or elf.get_section_by_name("__nv_relfatbin")
    return Elf(
        machine=machine,
        links=links,
        versions=frozenset(
            v.name for section in needs for _, wanted in section.iter_versions() for v in wanted
        ),
        cxx_abi=_cxx_abi(elf),
        search_paths=tuple(path for paths in search_paths for path in paths.split(":")),
        source_paths=tuple(sorted(_find(elf, SOURCE_PATH, *PATH_SECTIONS))),
        device_code=(fatbin["sh_offset"], fatbin["sh_size"]) if fatbin else None,
        unresolved=frozenset(_unversioned(elf) if fatbin and all(map(SYSTEM_LIBRARY.match, links)) else ()),
    )


def _unversioned(elf: ELFFile) -> Iterator[str]:
    """Whatever the system's libraries supply has a version, so nothing there will supply these."""
    symbols, versions = elf.get_section_by_name(".dynsym"), elf.get_section_by_name(".gnu.version")
    if isinstance(symbols, SymbolTableSection) and isinstance(versions, GNUVerSymSection):
        for index, symbol in enumerate(symbols.iter_symbols()):
            wanted = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
            if wanted and symbol.name.startswith("_Z") and versions.get_symbol(index)["ndx"] in UNVERSIONED:
                yield symbol.name


def _cxx_abi(elf: ELFFile) -> Literal["cxx11", "pre-cxx11"] | None:
    """By the std::string in its symbols. Those that it shares with torch decide, as they must match."""
    symbols = _find(elf, MANGLED_NAME, ".dynstr")
    for names in ([name for name in symbols if re.match(r"_ZNK?(3c10|2at|5torch)", name)], symbols):
        if any("St7__cxx11" in name or "B5cxx11" in name for name in names):
            return "cxx11"
        if any(re.search(r"RKSs|^_ZNK?Ss", name) for name in names):
            return "pre-cxx11"
    return None


def _find(elf: ELFFile, pattern: re.Pattern[bytes], *sections: str) -> set[str]:
    return {
        found.decode() for name in sections for text in _strings(elf, name) for found in pattern.findall(text)
    }


def _strings(elf: ELFFile, name: str) -> Iterator[bytes]:
    """A section in pieces that begin and end between strings."""
    section = elf.get_section_by_name(name)
    if section is None or section["sh_type"] == "SHT_NOBITS":
        return
    carried = b"\0"
    for done in range(0, section["sh_size"], CHUNK):
        elf.stream.seek(section["sh_offset"] + done)
        text = carried + elf.stream.read(min(CHUNK, section["sh_size"] - done))
        carried = text[text.rfind(b"\0") :][-LONGEST_STRING:]
        yield text
