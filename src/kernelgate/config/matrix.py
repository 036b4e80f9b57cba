"""ci/matrix.yaml: what is built, for which chips, with which tools."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, ConfigDict, Field, WithJsonSchema, field_validator, model_validator

from kernelgate.config.architecture import (
    SPELLING,
    TEXT_OR_NUMBER,
    Architecture,
    ArchitectureName,
    TargetName,
    target_name,
)
from kernelgate.config.devices import Device
from kernelgate.config.reader import Mistake, Settings, read, suggest
from kernelgate.config.variants import LockId, Variant


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {expected}.")
        return text

    return AfterValidator(check)


def _inside_project(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or "\\" in text:
        raise ValueError(
            f"{text!r} is not a path inside the project. Write it from the project's root, with /."
        )
    return str(path)


def _from_an_index(text: str) -> str:
    try:
        if Requirement(text).url is None:
            return text
    except InvalidRequirement:
        pass
    raise ValueError(f"{text!r} cannot be locked. Give a name and a version, as in torch==2.10.0.")


PythonVersion = Annotated[
    str, _matching(r"3\.[1-9]\d", "a Python version from 3.10, such as 3.12"), TEXT_OR_NUMBER
]
EnvironmentName = Annotated[
    str, _matching(r"[a-z0-9]+([.-][a-z0-9]+)*", "a lower-case name, such as gate-cuda")
]
Platform = Annotated[
    str, _matching(r"manylinux_2_\d+_x86_64", "a platform tag such as manylinux_2_28_x86_64")
]
ProjectPath = Annotated[str, AfterValidator(_inside_project)]
Variables = dict[
    Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of an environment variable")],
    Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})],
]


class Environment(Settings):
    """Packages to lock, once for each Python. Python itself and a minimal system are always added."""

    conda: tuple[str, ...] = ()
    """Match specs of conda-forge packages, such as `cuda-nvcc-impl 12.9.*`."""
    pip: tuple[Annotated[str, AfterValidator(_from_an_index)], ...] = ()
    """Python requirements. Those that a conda package supplies are not fetched again."""


class Package(Settings):
    """A folder with a pyproject.toml or a setup.py, which becomes one wheel."""

    path: ProjectPath = "."
    sources: tuple[ProjectPath, ...] = ()
    """The only files and folders that the build sees. The whole of `path`, if left out."""
    pure: bool = False
    """The wheel holds no compiled code, and is the same for every target."""
    templates: tuple[ProjectPath, ...] = ()
    """Files in which @TARGET@ and @VERSION@ (that of the root pyproject.toml) are filled in."""
    platform: Platform | None = None
    """The wheel's platform tag, which the audit then holds it to."""
    env: Variables = Field(default_factory=dict)
    """Environment variables for the build."""
    force_architectures: bool = False
    """Replace the -gencode flags that the build files hard-code with the target's."""
    writes_sources: bool = False
    """The build writes among its sources, so it gets a copy that it may change."""


class Target(Settings):
    gpu: str | None = None
    """The cards' names, for people."""
    capability: Annotated[str, TEXT_OR_NUMBER] | None = None
    """The compute capability, such as 7.0, of the only GPUs whose evidence counts. None is the CPU.
    A target named after an architecture has that one."""
    suffix: Annotated[str, _matching("[af]?", "a suffix: a (this chip alone) or f (its family)")] = ""
    """Build code for this chip alone (a) or for its family (f), as in sm_90a."""
    ptx: bool = False
    """Embed PTX too, which newer GPUs can run."""
    runner: tuple[str, ...] = ()
    """Labels of the self-hosted runner that gates this target."""
    build: EnvironmentName = "build"
    """The environment that builds the wheels."""
    gate: EnvironmentName = "gate"
    """The environment that the gates run in."""
    env: Variables = Field(default_factory=dict)
    """Environment variables for this target's native builds."""

    @field_validator("capability")
    @classmethod
    def _normalise(cls, spelling: str | None) -> str | None:
        if spelling is None:
            return None
        architecture = Architecture.parse(spelling)
        if architecture.suffix:
            raise ValueError(
                f"write {architecture.capability} here, and add `suffix: {architecture.suffix}`."
            )
        return architecture.capability

    @property
    def architecture(self) -> Architecture | None:
        return None if self.capability is None else Architecture.parse(self.capability + self.suffix)


class LimitedKernels(Settings):
    """Kernels that are meant for only some chips, so that the audit does not miss them on others."""

    match: str
    """A pattern, with * and ?, for the whole demangled name."""
    only: tuple[ArchitectureName, ...]
    """The GPUs that need these kernels. None do, for a kernel that is empty on purpose."""


class Matrix(Settings):
    """What kernelgate builds, for which chips, with which tools."""

    version: int = Field(ge=1, le=1)
    python: tuple[PythonVersion, ...] = Field(min_length=1)
    """The CPython versions that get a wheel."""
    packages: tuple[Package, ...] = Field(default=(Package(),), min_length=1)
    targets: dict[TargetName, Target] = Field(min_length=1)
    environments: dict[EnvironmentName, Environment] = Field(default_factory=dict)
    kernels: tuple[LimitedKernels, ...] = ()

    @field_validator("python")
    @classmethod
    def _each_once(cls, versions: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(versions))

    @field_validator("targets", mode="before")
    @classmethod
    def _read_names(cls, targets: Any) -> Any:
        if not isinstance(targets, dict):
            return targets
        spellings: dict[str, str] = {}
        for spelling in targets:
            try:
                first = spellings.setdefault(target_name(spelling), spelling)
            except ValueError as error:
                raise Mistake(str(error), spelling) from None
            if first != spelling:
                raise Mistake(f"the same target as {first!r}. Remove one of the two.", spelling)
        return {spelling: _implied_by(spelling, settings or {}) for spelling, settings in targets.items()}

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        for name, target in self.targets.items():
            if SPELLING.fullmatch(name) and target.capability != Architecture.parse(name).capability:
                problem = f"does not agree with the name {name}. Remove it, or rename the target."
                raise Mistake(problem, "targets", name, "capability")
            if target.capability is None and name != "cpu":
                problem = "needs a `capability`, such as 9.0. Only the target called cpu has none."
                raise Mistake(problem, "targets", name)
            for role in sorted({"build", "gate"} & target.model_fields_set):
                if (wanted := getattr(target, role)) not in self.environments:
                    problem = f"no environment is called {wanted!r}. {suggest(wanted, self.environments)}"
                    raise Mistake(problem, "targets", name, role)
        return self

    def variants(self, target: str) -> list[Variant]:
        return [Variant(target, python) for python in self.python]

    def device(self, target: str) -> Device:
        """The one that must gate the target's wheels."""
        settings = self.targets[target]
        return Device(target, settings.architecture, settings.runner)

    def build_lock(self, variant: Variant) -> LockId:
        return LockId(self.targets[variant.target].build, variant.python)

    def gate_lock(self, variant: Variant) -> LockId:
        return LockId(self.targets[variant.target].gate, variant.python)


class _KernelsAlone(Settings):
    model_config = ConfigDict(extra="ignore")

    kernels: tuple[LimitedKernels, ...]


def read_kernels(path: Path) -> tuple[LimitedKernels, ...]:
    """The `kernels` of a matrix, or of a file that has nothing else."""
    return read(path, _KernelsAlone).kernels


def _implied_by(name: str, settings: Any) -> Any:
    if not (SPELLING.fullmatch(name) and isinstance(settings, dict)):
        return settings
    architecture = Architecture.parse(name)
    return {"capability": architecture.capability, "suffix": architecture.suffix} | settings
