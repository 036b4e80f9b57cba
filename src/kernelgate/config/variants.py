"""What is built. These two types make and parse the name of every build's folder and of every lock."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from kernelgate.config.torch_builds import TorchBuild

LOCKS = Path("ci/locks")
LABELS = "py*"  # a glob for the labels of variants
LABEL = re.compile(r"py3\.\d+(-torch\d+\.\d+\.\d+-(cpu|cu\d+))?")
LOCK_FILES = "*-py3.*.json"

# What one build can serve: every Python, every torch, or every torch that has its major version of CUDA.
Reach = Literal["python", "torch", "torch-of-its-cuda"]


def _label(python: str, torch: str | None) -> str:
    return f"py{python}-torch{torch.replace('+', '-')}" if torch else f"py{python}"


@dataclass(frozen=True)
class Variant:
    """A target's wheels for one Python and, where the matrix lists them, one build of torch."""

    target: str
    python: str
    torch: str | None = None  # such as 2.11.0+cu130

    @classmethod
    def parse(cls, target: str, label: str) -> Self:
        python, _, torch = label.removeprefix("py").partition("-torch")
        return cls(target, python, torch.replace("-", "+") or None)

    @property
    def label(self) -> str:
        """Tells it from the target's other variants, in dist/ and evidence/ and in messages."""
        return _label(self.python, self.torch)

    @property
    def folder(self) -> Path:
        """Within dist/, a project's or a release's."""
        return Path(self.target, self.label)

    @property
    def age(self) -> tuple[tuple[tuple[int, ...], ...], str]:
        """Sorts the oldest torch first, and then the oldest Python."""
        return TorchBuild.parse(self.torch).age if self.torch else (), self.python

    def __str__(self) -> str:
        return f"{self.target} {self.label}"

    def __lt__(self, other: "Variant") -> bool:
        return (self.target, self.label) < (other.target, other.label)


@dataclass(frozen=True)
class LockId:
    """An environment of the matrix for one Python and torch. Variants of several targets may share it."""

    environment: str
    python: str
    torch: str | None = None

    @property
    def label(self) -> str:
        return _label(self.python, self.torch)

    @property
    def path(self) -> Path:
        """Within the project."""
        return LOCKS / f"{self.environment}-{self.label}.json"
