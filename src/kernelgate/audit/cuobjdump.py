"""Asks NVIDIA's cuobjdump what device code a file holds."""

import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from kernelgate.audit.archive import FATBIN_MAGIC
from kernelgate.audit.elf import read_elf
from kernelgate.config.architecture import Architecture
from kernelgate.config.matrix import Environment
from kernelgate.errors import BadInput, CannotRun
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.images import host_prefix
from kernelgate.sandbox.locks import CondaPackage, Lock

TOOLS = {
    "cuda-cuobjdump": "113c354cb176eee131cc193507214a471bef73e000f5a143f7367c0e48d92959",
    "cuda-cuxxfilt": "54e59c7c802e3491ec901011711e79a0dd65e75a12c3e6178c3948f653ac5a59",
}
TOOLS_VERSION, TOOLS_BUILD = "12.9.82", "hffce074_1"
FATBIN_HEADER = struct.Struct("<4sHHQ")  # magic, version, size of this header, size of what follows
LINE = re.compile(
    r"Fatbin (?P<kind>\w+) code:"
    r"|arch = (?P<arch>\S+)"
    r"|\.version (?P<version>\d+\.\d+)"
    r"| Function (?P<function>\S+):"
    r"|  REG:(?P<registers>\d+) STACK:(?P<stack>\w+) SHARED:\w+ LOCAL:(?P<local>\d+)"
    r"|STT_FUNC +\S+ +STO_ENTRY +(?P<symbol>\S+)$"
    r"|(?:\.\w+ +)*\.entry +(?P<entry>[\w$]+)"
)


@dataclass(frozen=True, slots=True)
class Usage:
    registers: int
    local_bytes: int


@dataclass
class Image:
    """One cubin, or one PTX text."""

    architecture: Architecture
    ptx_version: str | None = None  # None is a cubin
    kernels: dict[str, Usage | None] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{'sm' if self.ptx_version is None else 'compute'}_{self.architecture.number}"


@cache
def tools() -> Path:
    if chosen := os.environ.get("KERNELGATE_CUDA_BIN"):
        if not all(shutil.which(tool, path=chosen) for tool in ("cuobjdump", "cu++filt")):
            raise CannotRun(
                f"KERNELGATE_CUDA_BIN is {chosen}, which lacks cuobjdump or cu++filt. Mend or unset it."
            )
        return Path(chosen)
    pins = [
        CondaPackage(name=n, version=TOOLS_VERSION, build=TOOLS_BUILD, sha256=s) for n, s in TOOLS.items()
    ]
    return host_prefix("audit", Lock(format=1, requested=Environment(), conda=tuple(pins)), python="") / "bin"


def version() -> str:
    text = subprocess.run(
        [tools() / "cuobjdump", "--version"], capture_output=True, text=True, check=False
    ).stdout
    return match[1] if (match := re.search(r"\bV(\d[\d.]+)", text)) else "unknown"


def demangle(names: Iterable[str]) -> dict[str, str]:
    mangled = list(names)
    command = [tools() / "cu++filt"]
    done = subprocess.run(
        command, input="\n".join([*mangled, ""]), capture_output=True, text=True, check=False
    )
    plain = done.stdout.splitlines()
    return dict(zip(mangled, plain if len(plain) == len(mangled) else mangled, strict=True))


def read_cubin(file: Path, name: str) -> Image:
    with _dump(file, name, "--dump-elf") as lines:
        found = [match[1] for line in lines if (match := re.match(r"64.?bit \w+: .*\bsm=(\w+)", line))]
    if not found:
        raise BadInput(f"cuobjdump finds no architecture in {name}. It is damaged, or not a 64-bit cubin.")
    return _read(file, name, [Image(_architecture(found[0], name))])[0]


def read_fatbins(file: Path, name: str, start: int, size: int) -> Iterator[list[Image]]:
    """The images of each source file in turn. Given a whole torch at once, cuobjdump takes 6 GB."""
    end = start + size
    with file.open("rb") as source, scratch() as folder:
        while start < end:
            source.seek(start)
            magic, _, header, length = FATBIN_HEADER.unpack(source.read(16).ljust(16, b"\xff"))
            if magic == bytes(4):  # the linker's padding
                start += 4
                continue
            if magic != FATBIN_MAGIC or header < FATBIN_HEADER.size or start + header + length > end:
                raise BadInput(
                    f"The device code in {name} is truncated or damaged. Download or build it again."
                )
            with (folder / "one.fatbin").open("wb") as piece:
                os.sendfile(piece.fileno(), source.fileno(), start, header + length)
            yield _read(folder / "one.fatbin", name, [])
            start += header + length


def main_architectures(library: Path) -> list[Architecture]:
    """Those with machine code in most source files. A few files are often built for one more chip."""
    start, size = read_elf(library, library.name).device_code or (0, 0)
    counts: Counter[Architecture] = Counter()
    total = 0
    for images in read_fatbins(library, library.name, start, size):
        counts.update({image.architecture for image in images if image.ptx_version is None})
        total += 1
    return sorted(architecture for architecture, count in counts.items() if 2 * count > total)


def _read(file: Path, name: str, images: list[Image]) -> list[Image]:
    kind, function = "elf", ""
    usage: dict[str, Usage] = {}
    with _dump(file, name, "--dump-resource-usage", "--dump-elf-symbols", "--dump-ptx") as lines:
        for match in filter(None, map(LINE.match, lines)):
            if match["kind"]:
                kind, usage = match["kind"], {}
            elif kind not in ("elf", "ptx"):  # link-time IR, which no driver runs
                continue
            elif match["arch"]:
                images.append(Image(_architecture(match["arch"], name), "" if kind == "ptx" else None))
            elif match["version"]:
                images[-1].ptx_version = match["version"]
            elif match["function"]:
                function = match["function"]
            elif match["registers"]:
                stack = int(match["stack"]) if match["stack"].isdigit() else 0  # UNKNOWN under recursion
                usage[function] = Usage(int(match["registers"]), stack + int(match["local"]))
            else:
                kernel = sys.intern(match["entry"] or match["symbol"])
                images[-1].kernels[kernel] = usage.get(kernel)
    return images


def _architecture(spelling: str, name: str) -> Architecture:
    try:
        return Architecture.parse(spelling)
    except ValueError:
        raise BadInput(
            f"{name} holds code for {spelling!r}, which is no CUDA architecture. It is damaged."
        ) from None


@contextmanager
def _dump(file: Path, name: str, *options: str) -> Iterator[Iterable[str]]:
    command = [str(tools() / "cuobjdump"), *options, str(file.absolute())]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, errors="replace"
        ) as process:
            assert process.stdout is not None
            yield process.stdout
        log.seek(0)
        complaint = log.read(1000).strip()
    if process.returncode:
        reason = complaint.replace(str(file.absolute()), name) or f"status {process.returncode}"
        raise BadInput(
            f"cuobjdump cannot read {name} ({reason}). It is damaged, or needs a newer cuobjdump: "
            "name that one's folder in KERNELGATE_CUDA_BIN."
        )
