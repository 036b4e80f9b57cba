"""What the settings of every kind of gate share, and the questions that the pipeline asks of them."""

from abc import abstractmethod
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, TypeAdapter, model_validator

from kernelgate.config.architecture import TargetName
from kernelgate.config.fields import ProjectPath
from kernelgate.config.inputs import Options
from kernelgate.config.needs import Needs
from kernelgate.config.reader import Mistake, Settings, suggest

Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Reason = Annotated[str, Field(pattern=r"\S")]
PROBES = (
    *("state", "layout", "memory", "size", "values", "gradients", "registration"),
    *("autotune", "streams", "devices", "shared-memory", "graph"),  # on a GPU
)


def _names_probes(reasons: dict[str, str]) -> dict[str, str]:
    for probe in reasons:
        if probe not in PROBES:
            raise Mistake(f"no probe is called {probe!r}. {suggest(probe, PROBES)}", probe)
    return reasons


Allowances = dict[str, Annotated[dict[str, Reason], AfterValidator(_names_probes)]]


class BaseGate(Settings):
    targets: Annotated[tuple[TargetName, ...], Field(min_length=1)] | None = None
    """The targets that must pass this gate. All of them, if left out."""
    overrides: dict[TargetName, Options] = Field(default_factory=dict)
    """For a target, settings that replace this gate's, key by key."""

    @property
    @abstractmethod
    def module(self) -> str:
        """The module below `kernelgate.gates.kinds` whose `run` returns the result.

        It is a name, so that only the process that runs a gate loads that gate's libraries.
        """

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def asks_for(self) -> tuple[str, ...]:
        """Paths in the project that it reads, although gates are not given them by default."""
        return ()

    @property
    def functions(self) -> tuple[str, ...]:
        """Each `module:function` that it calls."""
        return ()

    @property
    def unpinned(self) -> str | None:
        """What it reads that no digest covers. A pass of such a gate counts only at its own commit."""
        return None

    @model_validator(mode="after")
    def _overrides_are_settings(self) -> Self:
        for target, settings in self.overrides.items():
            if fixed := sorted({"kind", "targets", "overrides"} & settings.keys()):
                raise ValueError(f"`{fixed[0]}` cannot be overridden for {target}: declare a second gate")
            if self.targets is not None and target not in self.targets:
                raise ValueError(f"there are overrides for {target}, which is not among the gate's targets")
        # Validated under their own keys, so that an error points at the override's line.
        gate: Any = type(self)
        nested: TypeAdapter[Any] = TypeAdapter(dict[str, dict[str, gate]])
        nested.validate_python({"overrides": {target: self._merged(target) for target in self.overrides}})
        return self

    def _merged(self, target: str) -> Options:
        return self.model_dump(exclude_unset=True, exclude={"overrides"}) | self.overrides[target]

    def for_target(self, target: str) -> Self:
        """These settings with the target's overrides applied."""
        if target in self.overrides:
            return self.model_validate(self._merged(target))
        return self.model_copy(update={"overrides": {}})

    def on_an_emulator(self) -> Self | None:
        """The gate as it runs there, if its result would say anything."""
        return None

    def pins(self) -> dict[str, str]:
        """The inputs (model, dataset) that evidence must name, exactly, to count."""
        return {}

    @property
    def allowances(self) -> dict[str, dict[str, str]]:
        """What is by design: for a glob pattern of subjects, each probe with the reason."""
        return {}

    def allowance(self, check: str) -> str | None:
        """The reason, if these settings say that what fails that check is by design."""
        subject, _, probe = check.rpartition(": ")
        matching = (probes for pattern, probes in self.allowances.items() if fnmatchcase(subject, pattern))
        return next((probes[probe] for probes in matching if probe in probes), None)


class ProcessGate(BaseGate):
    """A gate that runs in a child process, on the installed wheels."""

    minutes: Limit = 60
    """A run that takes longer is stopped, and is inconclusive."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for the child, which inherits few."""
    mounts: tuple[str, ...] = ()
    """Paths that the gate reads and that are not in the commit, such as a checkpoint."""
    reads: tuple[ProjectPath, ...] = ()
    """Committed files and folders that the gate needs, and would not be given: docs, or kernelgate's settings."""

    @property
    def asks_for(self) -> tuple[str, ...]:
        return self.reads

    @property
    def unpinned(self) -> str | None:
        if self.mounts:
            return "its `mounts`"
        return "its servers" if self.needs.host else None
