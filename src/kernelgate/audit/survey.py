"""Goes through a wheel or a library, one binary at a time."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kernelgate.audit import cuobjdump, findings
from kernelgate.audit.archive import ELF_MAGIC, FATBIN_MAGIC, open_wheel
from kernelgate.audit.coverage import Coverage, in_order
from kernelgate.audit.elf import Elf, read_elf
from kernelgate.audit.labels import check_labels, newest_versions
from kernelgate.audit.report import Finding, Level, Library, Report
from kernelgate.config.architecture import Architecture
from kernelgate.config.matrix import LimitedKernels
from kernelgate.errors import BadInput
from kernelgate.sandbox.folders import explaining_full_disk, scratch

GPUS = {"sm_70": "V100", "sm_90": "H100", "sm_100": "B200"}


def audit(
    path: Path, require: Sequence[str] = (), limited: Sequence[LimitedKernels] = (), doubts: Level = "warning"
) -> Report:
    """`doubts` is the level of findings that only the code's authors could excuse, such as an empty kernel."""
    required = list(dict.fromkeys(map(_gpu, require)))
    survey = Survey(sorted({*map(_gpu, GPUS), *required}), limited)
    if not path.is_file():
        raise BadInput(f"{path} is not a file. Give a wheel or a shared library.")
    with explaining_full_disk():
        if _magic(path) in (ELF_MAGIC, FATBIN_MAGIC):
            survey.add(path, path.name)
            about_wheel = []
        elif _magic(path).startswith(b"PK"):
            about_wheel = _survey_wheel(path, survey)
        else:
            raise BadInput(f"{path} is not a wheel or a shared library. Give one of those.")
        libraries = survey.libraries()
    found = [
        *(findings.check_required(libraries, gpu) for gpu in required),
        *(finding for gpu in required for finding in findings.check_empty(libraries, gpu, doubts)),
        *findings.check_unresolved(survey.binaries, doubts),
        *about_wheel,
        *(
            [findings.check_links(survey.binaries), findings.check_paths(libraries)]
            if survey.binaries
            else []
        ),
        *findings.check_spills(libraries),
    ]
    version = cuobjdump.version() if any(library.architectures for library in libraries) else None
    return Report(file=path.name, cuobjdump=version, libraries=tuple(libraries), findings=tuple(found))


class Survey:
    def __init__(self, gpus: list[Architecture], limited: Sequence[LimitedKernels]) -> None:
        self.binaries: dict[str, Elf] = {}
        self._gpus, self._limited = gpus, limited
        self._libraries: list[Library] = []
        self._cubins: dict[str, dict[str, cuobjdump.Image]] = defaultdict(dict)  # by folder, then by name

    def add(self, file: Path, name: str) -> None:
        elf = read_elf(file, name) if _magic(file) == ELF_MAGIC else None
        if elf and elf.machine == "EM_CUDA":
            self._cubins[posixpath.dirname(name)][name] = cuobjdump.read_cubin(file, name)
            return
        coverage = Coverage(self._gpus)
        if span := elf.device_code if elf else (0, file.stat().st_size):
            for images in cuobjdump.read_fatbins(file, name, *span):
                coverage.add(images)
        library = self._library(name, coverage)
        if elf:
            self.binaries[name] = elf
            absolute = tuple(path for path in elf.search_paths if path.startswith("/"))
            library = library.model_copy(
                update={
                    "links": elf.links,
                    "needs": newest_versions(elf.versions),
                    "cxx_abi": elf.cxx_abi,
                    "build_paths": absolute + elf.source_paths,
                }
            )
        self._libraries.append(library)

    def libraries(self) -> list[Library]:
        """A folder's cubins count as one library, since they are often one kernel for several chips."""
        libraries = list(self._libraries)
        for folder, images in self._cubins.items():
            coverage = Coverage(self._gpus)
            coverage.add(list(images.values()), loose=True)
            name = posixpath.join(folder, "*.cubin") if len(images) > 1 else next(iter(images))
            libraries.append(self._library(name, coverage))
        return sorted(libraries, key=lambda library: library.path)

    def _library(self, name: str, coverage: Coverage) -> Library:
        if not coverage.labels:
            return Library(path=name)
        kernels, gpus = coverage.finish(self._limited)
        return Library(path=name, architectures=in_order(coverage.labels), kernels=kernels, gpus=gpus)


def _survey_wheel(path: Path, survey: Survey) -> list[Finding]:
    with open_wheel(path) as wheel, scratch() as folder:
        for name in wheel.binaries(folder / "binary"):
            survey.add(folder / "binary", name)
        return [wheel.check_record(), *check_labels(survey.binaries, wheel.tags, wheel.version)]


def _gpu(spelling: str) -> Architecture:
    try:
        return Architecture.parse(Architecture.parse(spelling).capability)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _magic(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(4)
