"""A project: a folder with ci/matrix.yaml and ci/policy.yaml, and the places where its outputs go."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelgate.config.matrix import Matrix
from kernelgate.config.policy import Policy
from kernelgate.config.reader import read
from kernelgate.errors import BadInput

MATRIX = Path("ci/matrix.yaml")
POLICY = Path("ci/policy.yaml")


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls) -> "Project":
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / MATRIX).is_file():
                return cls(folder)
        raise BadInput(f"No {MATRIX} here or in a folder above. Change to a project, or run `kernelgate init`.")

    @cached_property
    def matrix(self) -> Matrix:
        return read(self.root / MATRIX, Matrix)

    @cached_property
    def policy(self) -> Policy:
        return read(self.root / POLICY, Policy)

    @property
    def dist(self) -> Path:
        return self.root / "dist"

    @property
    def evidence(self) -> Path:
        return self.root / "evidence"

    @property
    def releases(self) -> Path:
        return self.root / "releases"

    def target_name(self, spelling: str) -> str:
        """The matrix's name for the target that the user typed."""
        if spelling not in self.matrix.targets:
            raise BadInput(f"No target {spelling!r} in {MATRIX}. Choose from: {', '.join(self.matrix.targets)}.")
        return spelling
