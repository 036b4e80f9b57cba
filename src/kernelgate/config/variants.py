"""What is built. These two types make and parse the name of every build's folder and of every lock."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

LOCKS = Path("ci/locks")
LABELS = "py*"  # a glob for the labels of variants
LOCK_FILES = "*-py3.*.json"


@dataclass(frozen=True, order=True)
class Variant:
    """One build: a target's wheels for one Python."""

    target: str
    python: str

    @classmethod
    def parse(cls, target: str, label: str) -> Self:
        return cls(target, label.removeprefix("py"))

    @property
    def label(self) -> str:
        """Tells it from the target's other variants, in dist/ and evidence/ and in messages."""
        return f"py{self.python}"

    @property
    def folder(self) -> Path:
        """Within dist/, a project's or a release's."""
        return Path(self.target, self.label)

    def __str__(self) -> str:
        return f"{self.target} {self.label}"


@dataclass(frozen=True, order=True)
class LockId:
    """An environment of the matrix for one Python. Variants of several targets may share it."""

    environment: str
    python: str

    @property
    def label(self) -> str:
        return f"py{self.python}"

    @property
    def path(self) -> Path:
        """Within the project."""
        return LOCKS / f"{self.environment}-{self.label}.json"
