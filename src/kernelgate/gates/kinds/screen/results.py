"""The screen's verdict on its cases' results."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kernelgate.evidence.records import Check, Result
from kernelgate.gates.child.checks import precondition, require
from kernelgate.gates.kinds.screen.sweep import Sweep
from kernelgate.gates.kinds.screen.trials import Trials, try_case
from kernelgate.gates.kinds.screen.wheel_code import is_same_function
from kernelgate.gates.probes.guards import GuardedAllocations
from kernelgate.gates.screen import Case
from kernelgate.progress import progress


def check_results(cases: Sequence[Case], count: int, device: torch.device, site: Path) -> Result:
    """Each case on `count` inputs. `site` is where the wheels under test are installed."""
    checks: list[Check] = []
    notes: list[str] = []
    right: Counter[str] = Counter()
    largest: dict[str, Any] = {}
    allocations = GuardedAllocations(device)  # one for all cases, which may share a workspace
    for case in progress(cases, "results", len(cases)):
        try:
            trials = try_case(case, count, allocations, site, sweep := Sweep())
            checks += _verdicts(trials, sweep)
            notes += [f"{case.title}: {note}" for note in sweep.notes()]
            checks += _doubts(trials, site)
        except Exception as error:
            if all(check.outcome != "fail" for check in checks):
                raise
            # Raising would leave no trace of the failure.
            checks.append(
                precondition(case.title, False, f"the screen stopped here: {error}".partition("\n")[0])
            )
            break
        right[case.claim] += trials.ordinary.right
        if figures := trials.tolerance.largest():
            largest[case.title] = figures

    tried = Counter(case.claim for case in cases)
    counts = {claim: f"{right[claim]} of {tried[claim] * count}" for claim in tried}
    first = cases[0].claim
    is_exact = all(case.tolerance is None for case in cases if case.claim == first)
    summary = f"{first}: {counts[first]} {'bitwise' if is_exact else 'within tolerance'}"
    if len(tried) > 1:
        summary += f" ({right.total()} of {tried.total() * count} in all)"
    details: dict[str, Any] = {"right": counts}
    if largest:
        worst = max(largest.values(), key=lambda figures: figures["share of allowed"])
        summary += f"; errors up to {100 * worst['share of allowed']:.3g}% of the tolerance"
        details["largest"] = largest
    return Result(summary=summary, checks=tuple(checks), details=details, notes=tuple(notes))


def _verdicts(trials: Trials, sweep: Sweep) -> list[Check]:
    case, checks = trials.case, []
    kind = "bitwise equal" if case.tolerance is None else "within tolerance"
    for tally, figures in (
        (trials.ordinary, _figures(trials)),
        (trials.special, ""),
        (trials.sized, f" ({sweep.ranges()})" if sweep.tried else ""),
    ):
        if tally.tried:
            fault = f"; {tally.first_fault}" if tally.first_fault else ""
            checks.append(
                require(tally.name, not fault, f"{tally.right} of {tally.tried} {kind}{figures}{fault}")
            )
    return checks


def _figures(trials: Trials) -> str:
    parts = [f"{trials.late} also with late inputs"] if trials.late else []
    if largest := trials.tolerance.largest():
        error = f"largest error {largest['error']:.3g}"
        parts.append(
            f"{_tolerance(trials)}; {error}, at most {100 * largest['share of allowed']:.3g}% of that"
        )
    return f" ({'; '.join(parts)})" if parts else ""


def _tolerance(trials: Trials) -> str:
    setting = trials.case.tolerance
    given = f"{setting:g} of the largest value" if isinstance(setting, int | float) else "a function"
    return f"tolerance: {given}, allowing up to {trials.tolerance.largest()['allowed']:.3g}"


def _doubts(trials: Trials, site: Path) -> list[Check]:
    """The reasons why this case could not have failed."""
    case, doubts = trials.case, {}
    if not (trials.result_changed or trials.empty):
        doubts["inputs"] = "the expected result never changed with them"
    elif trials.unexplained_nan and not trials.empty:
        doubts["inputs"] = "the reference makes NaN of finite ones. If that is meant, set `special_values`"
    if accepted := trials.tolerance.too_wide():
        doubts["tolerance"] = f"it accepts {accepted} on every input ({_tolerance(trials)}). Tighten it"
    if case.candidate is case.reference or (
        site.exists() and is_same_function(case.candidate, case.reference)
    ):
        doubts["candidate"] = "it is the reference. Compare the kernel with something else"
    elif site.exists() and not trials.runs_wheel_code():
        doubts["candidate"] = "it ran no code of the wheels under test. Make it call the kernel"
    return [precondition(f"{case.title}: {what}", False, reason) for what, reason in doubts.items()]
