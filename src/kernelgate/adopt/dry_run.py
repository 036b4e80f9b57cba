"""Asks a setup.py what it would build, by running it against stand-ins. See inside/dry_setup.py."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import packaging
from pydantic import BaseModel, ValidationError

from kernelgate.config.architecture import Architecture
from kernelgate.config.torch_builds import TorchBuild
from kernelgate.sandbox.folders import scratch

SCRIPT = Path(__file__).parent / "inside" / "dry_setup.py"
ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
SECONDS = 60
# The programs of a build's environment, and those that it gets if the setup.py stops without them.
ALWAYS_THERE = ("cmake", "ninja", "gcc", "g++", "c++")
ON_REQUEST = {"git", "make", "patch"}


class Module(BaseModel):
    """One of `ext_modules`."""

    name: str
    sources: list[str]
    flags: str
    macros: list[str]
    libraries: list[str]

    @property
    def has_kernels(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)


class Outcome(BaseModel):
    error: str = ""  # why it did not reach `setup`
    lacks: str = ""  # the program, if that was why
    extensions: list[Module] = []
    arguments: dict[str, list[str]] = {}  # of `setup`, each as a flat list
    own_list: str = ""  # a TORCH_CUDA_ARCH_LIST that it sets itself
    variables: dict[str, list[str]] = {}  # that it reads, each with the quoted words near it
    imports: list[str] = []  # libraries
    writes: bool = False  # among its sources
    asks_gpu: bool = False  # for its capability
    is_abi3: bool = False  # the wheel is, by the options of `setup`

    @property
    def has_kernels(self) -> bool:
        return any(module.has_kernels for module in self.extensions)

    @property
    def flags(self) -> str:
        return " ".join(module.flags for module in self.extensions)

    @property
    def features(self) -> set[str]:
        """The macros that it defines."""
        return {
            *re.findall(r"(?<!\S)-D\S+", self.flags),
            *(it for one in self.extensions for it in one.macros),
        }

    @property
    def sources(self) -> set[str]:
        return {name for module in self.extensions for name in module.sources}

    @property
    def libraries(self) -> set[str]:
        return {name for module in self.extensions for name in module.libraries}

    @property
    def names(self) -> set[str]:
        return {module.name for module in self.extensions}


@dataclass(frozen=True)
class DryRun:
    folder: Path
    torch: TorchBuild
    programs: set[str] = field(default_factory=set)  # that the runs so far have needed, beyond the usual
    _known: dict[str, Outcome] = field(default_factory=dict)

    def __call__(
        self,
        variables: Mapping[str, str],
        chips: Sequence[Architecture],
        ptx: bool = False,
        pretend_gpu: bool = True,
    ) -> Outcome:
        """As a build for a target with these `chips` would go. With none, the build is left to choose."""
        listed = ";".join(f"{chip.capability}{chip.suffix}" for chip in chips) + ("+PTX" if ptx else "")
        gpus = [chip.capability for chip in chips if pretend_gpu]
        return self._outcome(({ARCH_LIST: listed} if chips else {}) | dict(variables), gpus, ["nvcc"])

    def for_cpu(self, variables: Mapping[str, str]) -> Outcome:
        return self._outcome(dict(variables), [], [])

    def _outcome(self, variables: dict[str, str], gpus: list[str], compilers: list[str]) -> Outcome:
        if not (self.folder / "setup.py").is_file():
            return Outcome(error="there is none")
        if (key := repr((variables, gpus, compilers))) not in self._known:
            outcome = self._run(variables, gpus, [*ALWAYS_THERE, *compilers, *self.programs])
            while outcome.lacks in ON_REQUEST - self.programs:
                self.programs.add(outcome.lacks)
                outcome = self._run(variables, gpus, [*ALWAYS_THERE, *compilers, *self.programs])
            self._known[key] = outcome
        return self._known[key]

    def _run(self, variables: dict[str, str], gpus: list[str], programs: list[str]) -> Outcome:
        libraries = Path(packaging.__file__).parent.parent
        torch = str(self.torch) if self.torch.cuda else f"{self.torch.version}+cu130"
        with scratch() as cuda:
            for name in ("bin", "include", "lib64", "targets"):
                (cuda / name).mkdir()
            for name in programs:
                (cuda / "bin" / name).touch(0o755)
            fixed = {"CUDA_HOME": str(cuda), "HOME": str(cuda), "PATH": f"{cuda}/bin", "MAX_JOBS": "1"}
            try:
                done = subprocess.run(
                    [sys.executable, "-ISB", "-Xutf8", SCRIPT, torch, " ".join(gpus), libraries],
                    cwd=self.folder,
                    env=fixed | variables,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=SECONDS,
                    check=False,
                )
                outcome = Outcome.model_validate_json(done.stdout)
            except subprocess.TimeoutExpired:
                return Outcome(error=f"it took more than {SECONDS} s")
            except ValidationError:
                return Outcome(error=f"it ended with code {done.returncode}")
        return outcome.model_copy(update={"error": re.sub(r"\s+", " ", outcome.error).strip(" .:")[:200]})
