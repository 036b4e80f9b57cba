"""The table of engines. All other code asks an `Engine` what it does, and never which one it is."""

from typing import Annotated

from pydantic import AfterValidator

from kernelgate.errors import BadInput, CannotRun
from kernelgate.sandbox.engines.apptainer import Apptainer
from kernelgate.sandbox.engines.containers import Docker, Podman
from kernelgate.sandbox.engines.engine import Engine, Mount
from kernelgate.sandbox.engines.host import Host
from kernelgate.sandbox.engines.nix import Nix
from kernelgate.sandbox.messages import say

__all__ = [
    "CHOICES",
    "ENGINES",
    "GATE_CHOICES",
    "HOST",
    "Engine",
    "EngineName",
    "Mount",
    "choose_engine",
    "first_working",
]

HOST = Host()
ENGINES: dict[str, Engine] = {
    engine.name: engine for engine in (Docker(), Podman(), Apptainer(), Nix(), HOST)
}
CHOICES = ("auto", *ENGINES)
GATE_CHOICES = ("auto", *(engine.name for engine in ENGINES.values() if engine.runs_gates))


def _known(name: str) -> str:
    if name not in ENGINES:
        raise ValueError(f"no engine is called {name!r}")
    return name


EngineName = Annotated[str, AfterValidator(_known)]


def choose_engine(wanted: str) -> Engine:
    """`auto` takes the first engine that works. One that was asked for by name has no fallback."""
    if wanted not in CHOICES:
        raise BadInput(f"No engine {wanted!r}. Choose from: {', '.join(CHOICES)}.")
    if engine := ENGINES.get(wanted):
        if problem := engine.problem():
            raise CannotRun(f"{problem}. Install or start it, or use `--engine host`.")
        return engine
    engine, problems = first_working()
    if not engine.contained:
        say(f"No container engine, so this runs on the host ({'; '.join(problems)}).")
    return engine


def first_working() -> tuple[Engine, list[str]]:
    """The engine that `auto` stands for here, and what is wrong with those before it in the table."""
    problems: list[str] = []
    for engine in ENGINES.values():
        if engine.automatic:
            if (problem := engine.problem() or engine.trial_problem()) is None:
                return engine, problems
            problems.append(problem)
    return HOST, problems
