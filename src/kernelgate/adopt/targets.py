"""The targets of a new matrix, and which of their devices the first channel runs."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from kernelgate.adopt.architectures import Gpus
from kernelgate.adopt.own_workflows import OwnWorkflows
from kernelgate.adopt.package_set import PackageSet
from kernelgate.adopt.served_gpus import served_on_arm
from kernelgate.adopt.switches import Variables


@dataclass(frozen=True)
class Target:
    name: str
    architectures: list[str] = field(default_factory=list)  # unless its name says it
    ptx: bool = False
    other_platforms: list[str] = field(default_factory=list)  # beside the builder's
    variables: Variables = field(default_factory=dict)


@dataclass(frozen=True)
class Targets:
    gpus: Gpus | None
    for_gpus: list[Target]
    cpu: Target | None

    @classmethod
    def of(cls, packages: PackageSet, workflows: OwnWorkflows, without: Collection[str] = ()) -> "Targets":
        """`without` are platforms that the project ships for, and that cannot be locked."""

        def platforms(gpu: bool) -> list[str]:
            return (
                [] if packages.is_pure else [it for it in workflows.other_platforms(gpu) if it not in without]
            )

        cpu = Target("cpu", other_platforms=platforms(gpu=False), variables=packages.cpu_variables)
        if not (gpus := packages.gpus):
            return cls(None, [], cpu)
        names = [f"sm{chip.number}" for chip in gpus.code.chips]
        one = Target("gpu", names, gpus.code.ptx, platforms(gpu=True), packages.gpu_variables)
        each = [replace(one, name=it, architectures=[], ptx=one.ptx and it == names[-1]) for it in names]
        return cls(gpus, each if gpus.apart else [one], cpu if packages.also_for_cpu else None)

    @property
    def all(self) -> list[Target]:
        return [*self.for_gpus, *filter(None, [self.cpu])]

    @property
    def other_platforms(self) -> list[str]:
        return list(dict.fromkeys(name for it in self.all for name in it.other_platforms))

    @property
    def exclusions(self) -> list[tuple[str, str]]:
        """Each GPU that a platform's torch has no code for, after that platform."""
        if not self.gpus:
            return []
        unserved = [chip.device_name for chip in self.gpus.code.chips if not served_on_arm(chip)]
        return [(platform, chip) for platform in self.for_gpus[0].other_platforms for chip in unserved]

    @property
    def rehearsed(self) -> list[Target]:
        """Those of the first channel. A build for the CPU as well has a channel of its own."""
        return self.for_gpus or self.all

    @property
    def audit_only(self) -> list[str]:
        """What the first channel does not run: all but the maintainer's own GPU and platform."""
        return [*(self.gpus.others if self.gpus else ()), *self.rehearsed[0].other_platforms]
