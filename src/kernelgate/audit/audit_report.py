"""What an audit found. `kernelgate audit --json` prints this."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

Level = Literal["ok", "warning", "error"]
Answer = Literal["native", "ptx", "partial", "no"]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class Finding(Part):
    check: str
    level: Level
    message: str


class AuditedKernel(Part):
    name: str  # demangled
    code: tuple[str, ...]  # sm_70 is machine code, compute_70 is PTX
    empty: tuple[str, ...] = ()  # the code among those that does nothing
    registers: int | None = None  # this and the next: the most on any architecture
    local_bytes: int = 0  # a thread's spilled registers and local arrays


class GpuSupport(Part):
    """Whether one library runs on one GPU."""

    answer: Answer
    missing: tuple[str, ...] = ()
    empty: tuple[str, ...] = ()  # kernels that are there, but do nothing on this GPU
    through_ptx: int = 0  # kernels
    driver: int | None = None  # the oldest that can compile that PTX, where we know it
    ptx_version: str | None = None
    cuda: str | None = None  # the newest release among the machine code that this GPU runs
    machine_code_driver: int | None = None  # the oldest that loads that code, where we know it


class Library(Part):
    path: str
    architectures: tuple[str, ...] = ()
    gpus: dict[str, GpuSupport] = {}
    kernels: tuple[AuditedKernel, ...] = ()
    links: tuple[str, ...] = ()
    needs: dict[str, str] = {}  # GLIBC, GLIBCXX, CXXABI -> the newest version that a symbol asks for
    cxx_abi: Literal["cxx11", "pre-cxx11"] | None = None
    build_paths: tuple[str, ...] = ()
    unread: str | None = None  # what the audit could not read of it
    missing_from_torch: tuple[str, ...] = ()  # demangled; only with `against`


class AuditReport(Part):
    format: Literal[1] = 1
    file: str
    cuobjdump: str | None  # its version, if there was device code to read
    libraries: tuple[Library, ...]
    findings: tuple[Finding, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def some(names: "tuple[str, ...] | list[str]", most: int = 5) -> str:
    """For a message, which must stay short however many there are."""
    shown = "; ".join(name if len(name) <= 160 else name[:157] + "..." for name in names[:most])
    return shown + (f"; and {len(names) - most} more" if len(names) > most else "")
