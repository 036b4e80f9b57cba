"""The libraries and pytest plugins that a project's packages and tests use, and the requirements that bring them."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from packaging.requirements import Requirement

from kernelgate.adopt import wheel_contents
from kernelgate.adopt.package_set import PackageSet
from kernelgate.adopt.requirements import ALWAYS_THERE, Requirements
from kernelgate.adopt.suite import PLUGINS, Suite


@dataclass(frozen=True)
class Libraries:
    needs: Requirements
    sources: dict[str, Requirement | None]  # by module, or by a plugin's distribution
    required: set[str]  # the modules without which a file cannot be imported
    plugins: dict[str, tuple[str, ...]]  # by distribution, their names for pytest's -p

    @classmethod
    def by_name(cls, packages: PackageSet, suite: Suite) -> "Libraries":
        needs = packages.main.requirements
        uses = [*(it for file in suite.files for it in suite.libraries(file).items())]
        uses += [(it, True) for it in packages.essential_imports]
        names = sorted({name for name, _ in uses} - ALWAYS_THERE - packages.modules)
        plugins = suite.plugins(it.name for it in needs.mentioned)
        sources = {name: needs.providing(name) for name in names}
        sources |= {name: needs.providing(name) or Requirement(name) for name in plugins}
        required = {name for name, is_required in uses if is_required and name in names}
        return cls(needs, sources, required, {name: (entry,) for name, entry in plugins.items()})

    def by_contents(self, python: str) -> "Libraries":
        """A module need not be called like its distribution, nor a plugin."""
        unknown = [it for it in self.required if self.sources[it] is None and it != "cuda"]
        candidates = (it for it in self.needs.for_testing if it not in self.sources.values())
        unlisted = {
            name: it for name, it in self.sources.items() if it and name in {*self.plugins} - {*PLUGINS}
        }
        entries = {name: wheel_contents.read(it, python).plugins for name, it in unlisted.items()}
        wanted = dict.fromkeys([*self.needs.run, *(it for _, it in sorted(self.sources.items()) if it)])
        along = wheel_contents.brought_along(unknown, [it for it in wanted if not it.url], python)
        return replace(
            self,
            sources=self.sources
            | along
            | wheel_contents.providers({*unknown} - {*along}, candidates, python),
            plugins=self.plugins | {name: it for name, it in entries.items() if it},
        )

    def without_stale_pins(self, unlockable: Collection[str]) -> "Libraries":
        """A version that only a workflow names, and that no longer installs, was for that workflow's Python."""
        declared = replace(self.needs, workflows="")
        stale = {name: declared.providing(name) for name, it in self.sources.items() if str(it) in unlockable}
        return replace(self, sources=self.sources | {name: it for name, it in stale.items() if it})

    def missing(self, unlockable: Collection[str]) -> set[str]:
        """`cuda` is a namespace, in which a gate always has the bindings."""
        return {name for name, it in self.sources.items() if it is None or str(it) in unlockable} - {"cuda"}
