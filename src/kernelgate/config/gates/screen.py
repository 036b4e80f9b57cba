"""The settings of a `screen` gate."""

from typing import Literal

from pydantic import Field

from kernelgate.config.gates.base import Allowances, Limit, ProcessGate
from kernelgate.config.inputs import Function, Options
from kernelgate.config.needs import Needs
from kernelgate.config.reader import Settings


class SpeedLimits(Settings):
    """Limits on the reference's cold time over the candidate's."""

    each: Limit | None = None
    """The floor for every case."""
    total: Limit | None = None
    """The floor for the cases' summed time, weighted by their calls a token."""
    ceiling: Limit | None = None
    """A total above this is too good to be true: the arms are not doing the same work."""
    same_nodes: bool = False
    """Both arms' CUDA graphs must hold the same numbers and kinds of nodes."""


class ScreenGate(ProcessGate):
    """A candidate function against a reference, on changing inputs: results, then speed."""

    kind: Literal["screen"]
    cases: Function
    """`module:function`, which takes the device and yields cases. The module is in a wheel or in ci/."""
    options: Options = Field(default_factory=dict)
    """Keyword arguments for that function."""
    trials: int = Field(default=64, ge=2)
    """Inputs for each case."""
    seed: int = 0
    probe_seconds: float = Field(default=60, ge=0, allow_inf_nan=False)
    """The time for the hunt's probes on all the candidates. 0 turns them off."""
    allow: Allowances = Field(default_factory=dict)
    """What is by design: for a glob pattern of `claim, name`, each probe with the reason, which the report shows."""
    rounds: int = Field(default=20, ge=5)
    """A/B/B/A rounds for each timing."""
    speed: dict[str, SpeedLimits] = Field(default_factory=dict)
    """By the cases' `claim`. Claims that are not listed are timed, but not judged."""
    release_floor: Limit | None = 0.97
    """The floor for the last release's time over the candidate's. null turns that comparison off."""

    @property
    def module(self) -> str:
        return "screen.gate"

    @property
    def needs(self) -> Needs:
        return Needs(imports_wheels=True, no_grad=True, last_release=self.release_floor is not None)

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.cases,)

    @property
    def allowances(self) -> dict[str, dict[str, str]]:
        return self.allow
