"""The settings of the gates that run pytest: `tests` and `hunt`."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import Field

from kernelgate.config.gates.base import Allowances, Limit, ProcessGate
from kernelgate.config.needs import Needs, found_by_pytest

HUNT_SECONDS = 270  # with starting up and a last confirmation, within five minutes


class SuiteGate(ProcessGate):
    """A gate that runs pytest."""

    paths: tuple[str, ...] = Field(default=("tests",), min_length=1)
    args: tuple[str, ...] = ()
    """Further arguments for pytest."""

    @property
    def needs(self) -> Needs:
        paths = tuple(path.partition("::")[0] for path in self.paths)
        return Needs(paths=paths, words=self.args, discovers=found_by_pytest(paths))


class PytestGate(SuiteGate):
    """pytest. Every test under `paths` must run and pass, unless `may_skip` lists it."""

    kind: Literal["tests"]
    may_skip: tuple[str, ...] = ()
    """The tests that may be skipped, deselected or not collected: glob patterns of ids, or `mark:NAME`."""
    emulated_paths: tuple[str, ...] = ()
    """Those among `paths` that run under an emulator, which is slow and has no compiler. All, if left out."""

    def on_an_emulator(self) -> Self:
        return self.model_copy(update={"paths": self.emulated_paths}) if self.emulated_paths else self

    @property
    def module(self) -> str:
        return "tests.gate"

    @property
    def needs(self) -> Needs:
        return replace(super().needs, imports_wheels=True)


class HuntGate(SuiteGate):
    """The calls that the tests under `paths` make, again with other layouts, sizes and more. It needs no reference."""

    kind: Literal["hunt"]
    budget_seconds: Limit = HUNT_SECONDS
    """The time that it may take on top of the tests' own."""
    only: tuple[str, ...] = ()
    """Glob patterns of the functions to probe. Every public one, if left out."""
    allow: Allowances = Field(default_factory=dict)
    """What is by design: for a function's name or glob pattern, each probe with the reason, which the report shows."""

    @property
    def module(self) -> str:
        return "hunt.gate"

    @property
    def allowances(self) -> dict[str, dict[str, str]]:
        return self.allow
