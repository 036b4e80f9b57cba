"""The faults in faults.yaml, and how one is applied to the sources."""

from pathlib import Path
from typing import Literal

from kernelgate.config.reader import Settings, read
from kernelgate.errors import BadInput


class Edit(Settings):
    file: str
    old: str
    new: str


class Fault(Settings):
    what: str
    cpu: tuple[Edit, ...] = ()
    cuda: tuple[Edit, ...] = ()
    python: tuple[Edit, ...] = ()
    targets: tuple[str, ...] | None = None
    gate: str = "screen"
    """The gate that is tried first. The others follow, until one objects."""
    expected: Literal["fail", "inconclusive"] = "fail"
    """Inconclusive, where the experiment is broken and not the kernel. It blocks a release too."""
    timed: bool = False
    """Only a timing can show it, so it needs the machine to itself."""
    after_release: bool = False
    """The good wheels stand for the last release."""
    quick: bool = False

    def edits(self, target: str) -> tuple[Edit, ...]:
        if self.targets is not None and target not in self.targets:
            return ()
        return (*(self.cpu if target == "cpu" else self.cuda), *self.python)


class _Faults(Settings):
    version: Literal["1"]
    faults: dict[str, Fault]


def faults_for(target: str) -> dict[str, Fault]:
    faults = read(Path(__file__).with_name("faults.yaml"), _Faults).faults
    return {name: fault for name, fault in faults.items() if fault.edits(target)}


def edited(root: Path, edits: tuple[Edit, ...]) -> dict[str, str]:
    """The faulty text of each file, by its path. Nothing under `root` is changed."""
    texts = {edit.file: (root / edit.file).read_text(encoding="utf-8") for edit in edits}
    for edit in edits:
        if (count := texts[edit.file].count(edit.old)) != 1:
            raise BadInput(f"{edit.old!r} occurs {count} times in {edit.file}. Update drill/faults.yaml.")
        texts[edit.file] = texts[edit.file].replace(edit.old, edit.new)
    return texts
