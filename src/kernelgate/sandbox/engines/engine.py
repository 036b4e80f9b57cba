"""What an engine must be able to do."""

import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernelgate.config.variants import LockId
from kernelgate.sandbox.folders import discard
from kernelgate.sandbox.images import IMAGE_PREFIX, lay_out, root_name
from kernelgate.sandbox.locks import Lock

_IN_A_ROOT = IMAGE_PREFIX.relative_to("/")


@dataclass(frozen=True)
class Mount:
    source: Path
    inside: Path
    writable: bool


@dataclass(frozen=True)
class Portable:
    """A folder that, once it is in another machine's cache, lets `install` work there without the network."""

    name: Path  # within that cache
    make: Callable[[Path], None]
    prefix: Path = _IN_A_ROOT  # of the environment, within the folder


def mount_option(mount: Mount) -> str:
    """As Docker, Podman and Apptainer all read it, which is as CSV."""
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.inside}"]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields if mount.writable else [*fields, "readonly"])
    return f"--mount={line.getvalue()}"


class Engine(ABC):
    """A way to run a command in a locked environment."""

    name: str  # for --engine, build.json and evidence
    # The command sees only the environment and its mounts. A channel's `container_*` settings ask for this.
    contained: bool
    runs_gates = True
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

    def shell_test(self, gpu: bool) -> str:
        """For a machine that has no Python yet: a sh command that succeeds if gates can use this engine there."""
        return "false"

    def portable(self, which: LockId, lock: Lock, cache: Path) -> Portable:
        return Portable(Path("roots", root_name(which, lock)), partial(lay_out, which, lock))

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

    def driver_variables(self) -> dict[str, str]:
        """How a command finds the GPU's driver. LD_LIBRARY_PATH comes after the environment's own libraries."""
        return {}

    def start_problem(self, status: int, gpu: bool) -> str | None:
        """The cause and the fix, if the engine ends with that status when it fails. The command has none."""
        return None

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<engine {self.name}>"
