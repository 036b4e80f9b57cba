"""`python -m drill [TARGET]`: which gate catches each planted fault, and how often a good build is failed."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from drill.faults import Fault, faults_for
from drill.mutants import make_mutants
from drill.trials import DrillBuild, catch, repeat, shortened_gates
from kernelgate.config.gates import ModelGate, ScreenGate
from kernelgate.config.variants import Variant
from kernelgate.errors import BadInput, KernelgateError
from kernelgate.gates.run.downloads import Copies
from kernelgate.gates.run.install import private_copy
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
    jobs: Annotated[int, typer.Option(min=1, help="Untimed faults, and good runs, at once.")] = 1,
    mutants: Annotated[
        Path | None, typer.Option(help="Keep the faulty wheels here, or take them from here.")
    ] = None,
    plant_only: Annotated[
        bool, typer.Option(help="Only make them, for a machine without a toolchain.")
    ] = False,
) -> None:
    """Plant faults in copies of the built wheels, and send them and the good wheels through the gates."""
    project = Project.find()
    target = project.target_name(target)
    faults = _select(target, fault, quick)
    variant, device = Variant(target, python), project.matrix.device(target)
    with scratch() as work:
        private_copy(project.dist / variant.folder, work / "good")
        planted = make_mutants(project, target, python, work / "good", faults, mutants or work / "mutants")
        if plant_only:
            return
        good = DrillBuild(project, variant, device, choose_engine(engine), work / "good", Copies.supplied())
        missed = _try_faults(good, faults, planted, jobs)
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


def _try_faults(good: DrillBuild, faults: dict[str, Fault], mutants: dict[str, Path], jobs: int) -> int:
    """Returns how many were missed."""
    missed = 0
    for timed, workers in ((False, jobs), (True, 1)):
        names = [name for name, fault in faults.items() if fault.timed == timed]
        with ThreadPoolExecutor(workers) as pool:
            catches = pool.map(lambda name: catch(good, faults[name], mutants[name]), names)
            for name, caught in zip(names, catches, strict=True):
                missed += caught is None
                verdict = f"{caught[0]} | {caught[1].outcome}: {caught[1].reason}" if caught else "MISSED |"
                print(f"{name} | {faults[name].what} | {verdict}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} faults caught", flush=True)
    return missed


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
