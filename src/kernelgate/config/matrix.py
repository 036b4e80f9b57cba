"""ci/matrix.yaml: what is built, for which chips, with which tools."""

from pydantic import Field

from kernelgate.config.reader import Settings


class Target(Settings):
    gpu: str | None = None
    """The cards' names, for people."""
    capability: str | None = None
    """The compute capability, such as 7.0, of the only GPUs whose evidence counts. None is the CPU."""
    runner: tuple[str, ...] = ()
    """Labels of the self-hosted runner that gates this target."""


class Matrix(Settings):
    version: int = Field(ge=1, le=1)
    python: tuple[str, ...] = Field(min_length=1)
    targets: dict[str, Target] = Field(min_length=1)
