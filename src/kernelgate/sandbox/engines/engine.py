"""What an engine must be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.config.variants import LockId
from kernelgate.sandbox.folders import discard
from kernelgate.sandbox.locks import Lock


@dataclass(frozen=True)
class Mount:
    source: Path
    inside: Path
    writable: bool


class Engine(ABC):
    """A way to run a command in a locked environment."""

    name: str  # for --engine, build.json and evidence
    # The command sees only the environment and its mounts. A channel's `container_*` settings ask for this.
    contained: bool
    automatic = False  # `--engine auto` may choose it
    recipe: tuple[Path, ...] = ()  # the project's files that, with the lock, define an environment

    def problem(self) -> str | None:
        """Why it cannot be used on this machine, as a sentence with no full stop."""
        return None

    def trial_problem(self) -> str | None:
        """Like `problem`, found by starting something. It costs more, so only `auto` asks."""
        return None

    def gpu_problem(self) -> str | None:
        """Why its commands cannot reach a GPU, and the fix."""
        return None

    @abstractmethod
    def install(self, root: Path, which: LockId, lock: Lock) -> tuple[Path, str | None]:
        """Installs the lock on first use. Returns the prefix that commands see, and the image, if there is one."""

    def installed(self) -> dict[str, float]:
        """What `install` has made, for any project, and when: each image, or where there is none, each prefix."""
        return {}

    def uninstall(self, name: str) -> None:
        """Removes one of those, or raises CannotRun. By default it is a folder in the cache."""
        discard(Path(name))

    @abstractmethod
    def entry(self, image: str | None, mounts: Sequence[Mount], gpu: bool, network: bool) -> list[str]:
        """The words to put before a command, so that it runs in the environment."""

    def start_problem(self, status: int, gpu: bool) -> str | None:
        """The cause and the fix, if that exit status is the engine's own failure, and not the command's."""
        return None

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<engine {self.name}>"
