"""Runs a command in a locked environment, in a container or on the host."""

import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kernelgate.errors import BadInput, CannotRun
from kernelgate.files import sha256_file
from kernelgate.project import Project
from kernelgate.sandbox.engines import Engine, Mount, run_command
from kernelgate.sandbox.folders import explaining_full_disk, scratch
from kernelgate.sandbox.images import DOCKERFILE, IMAGE_PREFIX, host_prefix, image
from kernelgate.sandbox.lifeline import tethered
from kernelgate.sandbox.locks import current_lock, gate_lock, lock_path

DRIVER_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64")  # where NVIDIA's container toolkit puts libcuda
ENGINE_FAILED = 125


@dataclass(frozen=True)
class Environment:
    engine: Engine
    prefix: Path
    image: str | None
    digest: str  # of its packages
    locks: dict[str, str]  # path in the project -> sha256

    @property
    def python(self) -> Path:
        return self.prefix / "bin" / "python"

    def run(
        self,
        command: Sequence[str],
        *,
        read_only: Sequence[Path] = (),
        writable: Sequence[Path] = (),
        variables: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        gpu: bool = False,
        network: bool = False,
        output: IO[Any] | None = None,
        timeout: float | None = None,
        mounts: Sequence[Mount] = (),
        umask: int = 0o022,
    ) -> int:
        """Returns the exit status, or raises subprocess.TimeoutExpired. Nothing that it starts outlives it.

        Paths are mounted under their own names, and no variable is inherited. On the host nothing is mounted,
        so nothing is read-only and the network stays in reach.
        """
        with scratch() as home:
            python = [str(self.python)]
            if self.image is not None:
                paths = dict.fromkeys(read_only, False) | dict.fromkeys([*writable, home], True)
                shared = [
                    Mount(path.resolve(), path.absolute(), can_write) for path, can_write in paths.items()
                ]
                python = [*run_command(self.engine, self.image, [*mounts, *shared], gpu, network), *python]
            variables = self._defaults(home) | dict(variables or {})
            with tethered(command, variables, cwd or home, output, umask=umask, python=python) as process:
                status = process.wait(timeout)
        if self.image is not None and status == ENGINE_FAILED:
            hint = " For the GPU it needs NVIDIA's container toolkit." if gpu else ""
            raise CannotRun(
                f"{self.engine} could not start a container.{hint} Mend it, or use `--engine host`."
            )
        return status

    def _defaults(self, home: Path) -> dict[str, str]:
        contained = self.image is not None
        libraries = [str(self.prefix / "lib"), *(DRIVER_FOLDERS if contained else ())]
        return {
            "PATH": f"{self.prefix}/bin" + (":/usr/bin" if contained else ""),
            "LD_LIBRARY_PATH": ":".join(libraries),
            "HOME": str(home),
            "TMPDIR": str(home),
            "USER": "kernelgate",
            "PYTHONUTF8": "1",
        }


def recipe(project: Project, name: str, python: str, engine: Engine) -> dict[str, str]:
    """The files that define an environment, with their digests, provided that they match the matrix."""
    current_lock(project, name, python)
    paths = [lock_path(name, python)]
    if engine != "host":
        if not (project.root / DOCKERFILE).is_file():
            raise BadInput(f"{DOCKERFILE} is missing. `kernelgate init` writes it and overwrites nothing.")
        paths.append(DOCKERFILE)
    return {str(path): sha256_file(project.root / path) for path in paths}


def locked_environment(project: Project, name: str, python: str, engine: Engine) -> Environment:
    """Fetches and installs it on first use."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise CannotRun("The locked environments are for Linux on x86-64. Use such a machine.")
    locks = recipe(project, name, python, engine)
    lock = current_lock(project, name, python)
    with explaining_full_disk():
        if engine == "host":
            return Environment(engine, host_prefix(name, lock, python), None, lock.digest, locks)
        tag = image(engine, name, lock, python, (project.root / DOCKERFILE).read_bytes())
        return Environment(engine, IMAGE_PREFIX, tag, lock.digest, locks)


def gate_environment(project: Project, target: str, python: str, engine: Engine) -> Environment:
    gate_lock(project, target, python)
    return locked_environment(project, project.matrix.targets[target].gate, python, engine)
