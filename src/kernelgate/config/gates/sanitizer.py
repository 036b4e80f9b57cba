"""The settings of a `sanitizer` gate."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PositiveInt, model_validator

from kernelgate.config.gates.base import ProcessGate
from kernelgate.config.inputs import Function, Options
from kernelgate.config.needs import Needs

SanitizerTool = Literal["memcheck", "initcheck", "racecheck", "synccheck"]
KernelNames = Annotated[tuple[Annotated[str, Field(pattern=r"^[\w$]+$")], ...], Field(min_length=1)]


class SanitizerGate(ProcessGate):
    """A screen's `cases`, or a `command`, under compute-sanitizer's tools."""

    kind: Literal["sanitizer"]
    cases: Function | tuple[Function, ...] = ()
    """A screen's `module:function`, or several."""
    options: Options = Field(default_factory=dict)
    """Keyword arguments for each of those functions."""
    seed: int = 0
    only: tuple[str, ...] = ()
    """Glob patterns of the cases to run, on `claim, name`. All of them, if left out."""
    skip: tuple[str, ...] = ()
    """Glob patterns of the cases to leave out."""
    cases_per_kernel: dict[SanitizerTool, PositiveInt] = Field(default_factory=dict)
    """For a tool: run only so many of the cases that launch each kernel, the smallest first."""
    command: tuple[str, ...] = ()
    """In place of `cases`: a program whose Python processes launch the kernels."""
    tools: tuple[SanitizerTool, ...] = Field(default=get_args(SanitizerTool), min_length=1)
    kernels: Literal["wheels", "all"] | KernelNames = "wheels"
    """The kernels to check: those named in the wheels' files, all, or those whose names hold one of these words."""
    exempt: dict[SanitizerTool, KernelNames] = Field(default_factory=dict)
    """For a tool: words in the names of kernels that it is known to misjudge."""
    args: dict[SanitizerTool, tuple[str, ...]] = Field(default_factory=dict)
    """For a tool: further arguments for compute-sanitizer."""
    side_by_side: PositiveInt = 4
    """Tools that run at once. Each has its own copy of the data on the GPU."""

    @property
    def module(self) -> str:
        return "sanitizer.gate"

    @property
    def needs(self) -> Needs:
        return Needs(words=self.command)

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.cases,) if isinstance(self.cases, str) else self.cases

    @model_validator(mode="after")
    def _has_one_thing_to_run(self) -> Self:
        if bool(self.cases) == bool(self.command):
            raise ValueError("give either `cases` or `command`")
        for_cases = [key for key in ("options", "only", "skip", "cases_per_kernel") if getattr(self, key)]
        if self.command and for_cases:
            raise ValueError(f"`{for_cases[0]}` is for `cases`, and does nothing to a `command`")
        return self
