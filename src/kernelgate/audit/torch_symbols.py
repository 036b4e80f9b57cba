"""Looks up a wheel's undefined symbols in one torch, as the dynamic linker will at import."""

import posixpath
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kernelgate.audit.archive import open_wheel, refusing_damage
from kernelgate.audit.audit_report import Finding, some
from kernelgate.audit.cuobjdump import demangle
from kernelgate.audit.elf import STANDARD_SYMBOL, SYSTEM_LIBRARY, Elf, Exports, read_exports
from kernelgate.audit.findings import CUDA, TORCH
from kernelgate.errors import BadInput
from kernelgate.sandbox.folders import scratch

CHECK = "against"
TORCH_SYMBOL = re.compile(r"_Z[A-Z]*(3c10|2at|5torch|6caffe2)|aoti_torch_|torch_|(_Z\d+)?THP")
ALWAYS_LOADED = "libtorch_global_deps.so"  # by `import torch`, for all to use
FOLDERS = (".", "torch", "lib/python3*/site-packages/torch")


@dataclass(frozen=True)
class Torch:
    name: str
    libraries: frozenset[str]  # the files in torch/lib
    read: Callable[[str], Exports]


@contextmanager
def open_torch(path: Path) -> Iterator[Torch]:
    """`path` is torch's wheel, or an installed torch: its own folder, site-packages, or the whole environment."""
    refusal = BadInput(
        f"{path} is not a torch for Linux: it has no torch/lib/libc10.so. Give torch's wheel, or where it is installed."
    )
    if path.is_dir():
        found = [file for folder in FOLDERS for file in sorted(path.glob(f"{folder}/lib/libc10.so"))]
        found = [file for file in found if (file.parent.parent / "version.py").is_file()]
        if not found:
            raise refusal
        lib = found[0].parent
        name = f"torch {version}" if (version := installed_version(lib.parent)) else str(path)
        yield Torch(name, frozenset(it.name for it in lib.iterdir()), lambda it: read_exports(lib / it, it))
        return
    if not path.is_file():
        raise refusal
    with open_wheel(path) as wheel, scratch() as folder:

        def read(library: str) -> Exports:
            with (
                refusing_damage(path),
                wheel.open(f"torch/lib/{library}") as member,
                (folder / "so").open("wb") as copy,
            ):
                shutil.copyfileobj(member, copy)
            return read_exports(folder / "so", library)

        libraries = {posixpath.basename(it) for it in wheel.names if posixpath.dirname(it) == "torch/lib"}
        if "libc10.so" not in libraries:
            raise refusal
        yield Torch(f"torch {wheel.version}", frozenset(libraries), read)


def installed_version(package: Path) -> str | None:
    """As `torch.__version__` would give it."""
    source = (
        (package / "version.py").read_text(errors="replace") if (package / "version.py").is_file() else ""
    )
    found = re.search(r"(?m)^__version__\b.*?['\"](.+?)['\"]", source)
    return found[1] if found else None


def resolve(
    binaries: Mapping[str, Elf], own_symbols: set[str], torch: Torch
) -> tuple[Finding, dict[str, tuple[str, ...]]]:
    """The finding, and the missing symbols of each binary. `own_symbols` are those that the binaries define."""
    shipped = {posixpath.basename(name) for name in binaries}
    wanted = {name: _expected_of_torch(elf, shipped, torch) - own_symbols for name, elf in binaries.items()}
    links = {link for elf in binaries.values() for link in elf.links} - shipped
    if not any(wanted.values()) and not any(map(TORCH.match, links)):
        return Finding(check=CHECK, level="ok", message="it uses none of torch's symbols"), {}

    # Code that links none of torch's libraries relies on its caller to have loaded them.
    loaded = _load(torch, links & torch.libraries or filter(TORCH.match, torch.libraries))
    supplied = set[str]().union(*(it.symbols for it in loaded))
    problems, missing = [], {}
    for name, elf in binaries.items():
        if absent := [it for it in elf.links if TORCH.match(it) and it not in torch.libraries | shipped]:
            problems.append(f"{name} links {', '.join(absent)}, which {torch.name} does not have")
        if wanted[name] and any(it.machine != elf.machine for it in loaded):
            problems.append(f"{name} is for another processor than {torch.name}")
        if symbols := wanted[name] - supplied:
            missing[name] = tuple(sorted(demangle(symbols).values()))
            problems.append(
                f"{name} needs {len(symbols)} symbols that {torch.name} lacks: {some(missing[name])}"
            )
            if elf.cxx_abi and (other := {it.cxx_abi for it in loaded} - {None, elf.cxx_abi}):
                problems.append(f"{name} has the {elf.cxx_abi} C++ ABI, and that torch the {other.pop()} one")
    if problems:
        fix = "It will not import. Build it against that torch, or install the torch that it was built with."
        return Finding(check=CHECK, level="error", message="\n".join([*problems, fix])), missing
    count = len(set[str]().union(*wanted.values()))
    return Finding(check=CHECK, level="ok", message=f"{torch.name} has all {count} symbols that it needs"), {}


def _expected_of_torch(elf: Elf, shipped: set[str], torch: Torch) -> set[str]:
    """Those in torch's namespaces. Where it links torch and no unknown library, any other C++ symbol as well."""
    only_torch = any(map(TORCH.match, elf.links)) and all(
        TORCH.match(link)
        or CUDA.match(link)
        or SYSTEM_LIBRARY.match(link)
        or link in shipped | torch.libraries
        for link in elf.links
    )
    return {
        symbol
        for symbol in elf.undefined
        if TORCH_SYMBOL.match(symbol)
        or (only_torch and symbol.startswith("_Z") and not STANDARD_SYMBOL.match(symbol))
    }


def _load(torch: Torch, linked: Iterable[str]) -> list[Exports]:
    """Those libraries, and the others of torch's that they link."""
    loaded: dict[str, Exports] = {}
    waiting = [ALWAYS_LOADED, *linked]
    while waiting:
        if (library := waiting.pop()) in torch.libraries and library not in loaded:
            loaded[library] = torch.read(library)
            waiting += loaded[library].links
    return list(loaded.values())
