"""Docker, Podman or neither: which one works here, and how it is asked to run a container."""

import csv
import io
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from kernelgate.errors import BadInput, CannotRun
from kernelgate.sandbox.messages import say

Engine = Literal["docker", "podman", "host"]
CONTAINER_ENGINES: tuple[Engine, ...] = ("docker", "podman")
ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Mount:
    source: Path
    inside: Path
    writable: bool

    def option(self) -> str:
        fields = ["type=bind", f"source={self.source}", f"target={self.inside}"]
        line = io.StringIO()  # both engines read the option as CSV
        csv.writer(line, lineterminator="").writerow(fields if self.writable else [*fields, "readonly"])
        return f"--mount={line.getvalue()}"


def choose_engine(wanted: str) -> Engine:
    """`auto` takes the first engine that works. One that was asked for by name has no fallback."""
    if wanted == "host":
        return "host"
    if wanted not in ("auto", *CONTAINER_ENGINES):
        raise BadInput(f"No engine {wanted!r}. Choose from: auto, docker, podman, host.")
    problems = []
    for engine in CONTAINER_ENGINES:
        if wanted in ("auto", engine):
            if (problem := engine_problem(engine)) is None:
                return engine
            problems.append(problem)
    if wanted != "auto":
        raise CannotRun(f"{problems[0]}. Install or start it, or use `--engine host`.")
    say(f"No container engine, so this runs on the host ({'; '.join(problems)}).")
    return "host"


def engine_problem(engine: str) -> str | None:
    if shutil.which(engine) is None:
        return f"{engine} is not installed"
    try:
        done = _info(engine)
    except subprocess.TimeoutExpired:
        return f"{engine} did not answer in {ANSWER_SECONDS} s"
    if done.returncode:
        return f"{engine} does not work: {done.stderr.strip().partition(chr(10))[0].rstrip('.')}"
    if engine == "docker" and "buildahVersion" in done.stdout:
        return "docker is Podman under another name"
    return None


def run_command(engine: Engine, image: str, mounts: Sequence[Mount], gpu: bool, network: bool) -> list[str]:
    command = [
        engine,
        "run",
        "--rm",
        "--interactive",
        "--pull=never",
        "--label=kernelgate",
        "--log-driver=none",
    ]
    command += ["--read-only", "--tmpfs=/tmp:exec,mode=1777", "--shm-size=1g", "--cap-drop=ALL"]
    command += ["--security-opt=no-new-privileges", "--security-opt=label=disable"]
    command += [f"--network={'host' if network else 'none'}", *_as_caller(engine)]
    if gpu:
        command += _gpu_options(engine)
    return [*command, *(mount.option() for mount in mounts), image]


@cache
def _info(engine: str) -> subprocess.CompletedProcess[str]:
    command = [engine, "info"]
    return subprocess.run(command, capture_output=True, text=True, timeout=ANSWER_SECONDS, check=False)


def _as_caller(engine: Engine) -> list[str]:
    user = f"--user={os.getuid()}:{os.getgid()}"
    if os.getuid() == 0:
        return [user, "--cap-add=DAC_OVERRIDE"]  # root often works in a checkout that another user owns
    if engine == "podman":
        return [user, "--userns=keep-id"]
    # Rootless Docker maps the container's root to the caller.
    return ["--user=0:0"] if "rootless" in _info(engine).stdout else [user]


def _gpu_options(engine: Engine) -> list[str]:
    return ["--gpus=all"] if engine == "docker" else ["--device=nvidia.com/gpu=all"]
