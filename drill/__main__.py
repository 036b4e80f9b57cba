"""`python -m drill [TARGET]`: which gate catches each planted fault, and how often a good build is failed."""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from drill.faults import Fault, faults_for
from drill.mutants import plant
from drill.trials import DrillBuild, catch, repeat, shortened_gates
from kernelgate.config.gates import ModelGate, ScreenGate
from kernelgate.config.variants import Variant
from kernelgate.errors import BadInput, KernelgateError
from kernelgate.files import cache_dir
from kernelgate.gates.run.downloads import Copies
from kernelgate.gates.run.install import private_copy
from kernelgate.mutex import locked
from kernelgate.project import Project
from kernelgate.sandbox.engines import choose_engine
from kernelgate.sandbox.folders import scratch

RUNNING_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def drill(
    target: Annotated[str, typer.Argument()] = "cpu",
    python: str = RUNNING_PYTHON,
    engine: str = "host",
    fault: Annotated[list[str] | None, typer.Option(help="Only this fault. `none` skips them all.")] = None,
    gate: Annotated[list[str] | None, typer.Option(help="Repeat only this gate on the good build.")] = None,
    screens: Annotated[int, typer.Option(min=0, help="Runs of each screen on the good build.")] = 100,
    models: Annotated[int, typer.Option(min=0, help="Runs of each model gate on the good build.")] = 20,
    released: Annotated[
        bool, typer.Option(help="Also time the good build against itself as the last release.")
    ] = False,
    quick: Annotated[bool, typer.Option(help="A few faults and one good screen, for CI.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Compiles, untimed faults, or good runs, at once.")] = 1,
    mutants: Annotated[
        Path | None, typer.Option(help="Keep the compiled faults here, or take them from here.")
    ] = None,
    plant_only: Annotated[
        bool, typer.Option(help="Only compile them, for a machine without a toolchain.")
    ] = False,
) -> None:
    """Plant faults in copies of the built wheels, and send them and the good wheels through the gates."""
    project = Project.find()
    target = project.target_name(target)
    faults = _select(target, fault, quick)
    variant, device = Variant(target, python), project.matrix.device(target)
    archives = plant(project, variant, faults, mutants or cache_dir() / "mutants", jobs)
    if plant_only:
        return
    with scratch() as work:
        private_copy(project.dist / variant.folder, work / "good")
        good = DrillBuild(project, variant, device, choose_engine(engine), work / "good", Copies.supplied())
        missed = _try_faults(good, faults, archives, jobs)
        failed = _try_good_build(
            replace(good, released=good.wheels if released else None),
            gate,
            jobs,
            *((1, 0) if quick else (screens, models)),
        )
    raise typer.Exit(1 if missed or failed else 0)


def _select(target: str, names: list[str] | None, quick: bool) -> dict[str, Fault]:
    faults = faults_for(target)
    if unknown := set(names or ()) - {"none", *faults}:
        raise BadInput(f"No fault {min(unknown)!r} for {target}. Choose from: {', '.join(faults)}.")
    return {
        name: fault
        for name, fault in faults.items()
        if (name in names if names else fault.quick or not quick)
    }


def _try_faults(good: DrillBuild, faults: dict[str, Fault], archives: dict[str, Path], jobs: int) -> int:
    """Returns how many were missed. Timed faults start up beside the others, and then take turns after them."""
    started = time.monotonic()

    def report(name: str) -> bool:
        fault = faults[name]
        caught, said = catch(good, fault, archives.get(name))
        verdict, seconds = fault.gate if caught else f"MISSED by {fault.gate}", time.monotonic() - started
        first_line = said.partition("\n")[0]
        sys.stdout.write(f"{name} | {fault.what} | {verdict} | {first_line} | at {seconds:.0f} s\n")
        sys.stdout.flush()
        return caught

    # The screens end soonest, so they go last.
    untimed = sorted(
        (name for name in faults if not faults[name].timed),
        key=lambda name: faults[name].gate.startswith("screen"),
    )
    with ThreadPoolExecutor(jobs) as waiting, ThreadPoolExecutor(jobs) as side_by_side:
        with locked(Path(__file__).parent):
            timed = waiting.map(report, [name for name in faults if faults[name].timed])
            caught = sum(side_by_side.map(report, untimed))
        caught += sum(timed)
    print(f"{caught} of {len(faults)} faults caught", flush=True)
    return len(faults) - caught


def _try_good_build(good: DrillBuild, only: list[str] | None, jobs: int, screens: int, models: int) -> int:
    """Returns how many runs failed. A gate that never passed counts as one."""
    failed = 0
    for name, gate in shortened_gates(good).items():
        count = screens if isinstance(gate, ScreenGate) else models if isinstance(gate, ModelGate) else 0
        if not count or (only and name not in only):
            continue
        shares = [range(first, count, jobs) for first in range(min(jobs, count))]
        with ThreadPoolExecutor(jobs) as pool:
            outcomes = sum(pool.map(partial(repeat, good, name), shares), Counter[str]())
        print(
            f"{name} on the good build: {outcomes['pass']} passed, {outcomes['fail']} failed, "
            f"{outcomes['inconclusive']} inconclusive",
            flush=True,
        )
        failed += outcomes["fail"] or not outcomes["pass"]
    return failed


if __name__ == "__main__":
    try:
        typer.run(drill)
    except KernelgateError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
