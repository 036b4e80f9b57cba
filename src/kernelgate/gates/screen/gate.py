"""The screen gate: every case's results, then the speed of those that are timed."""

from collections import Counter
from functools import partial

import torch

from kernelgate.config.gates import ScreenGate
from kernelgate.errors import BadInput
from kernelgate.evidence.records import Check, Result
from kernelgate.gates.measure import last_release
from kernelgate.gates.measure.checks import precondition, require
from kernelgate.gates.measure.conditions import conditions, with_conditions
from kernelgate.gates.measure.job import Job, configured
from kernelgate.gates.measure.progress import progress
from kernelgate.gates.measure.statistics import Schedule
from kernelgate.gates.screen import speed
from kernelgate.gates.screen.case import Case
from kernelgate.gates.screen.results import try_case


def run(job: Job, gate: ScreenGate) -> Result:
    cases = _load_cases(job, gate)
    if not cases:
        return Result(
            summary="no cases", checks=(precondition("cases", False, f"{gate.cases} yielded no cases"),)
        )
    claims = sorted({case.claim for case in cases if case.timed})
    if unknown := [claim for claim in gate.speed if claim not in claims]:
        raise BadInput(f"The policy limits the speed of {unknown[0]!r}, but the timed claims are {claims}.")
    result = _check_results(cases, gate, torch.device(job.device))
    timed = [case for case in cases if case.timed]
    if result.outcome != "pass" or not timed:
        return result  # the speed of a wrong kernel is of no interest
    before = conditions(job.device)
    result = speed.check_speed(result, timed, gate, job.device)
    schedule = Schedule(2 * gate.rounds, speed.judged_ratios(timed, gate))
    result = last_release.compare(job, result, gate.release_floor, _timers(timed, job), schedule)
    return with_conditions(result, before, conditions(job.device))


def candidate_timers(job: Job, gate: ScreenGate) -> last_release.Timers:
    return _timers([case for case in _load_cases(job, gate) if case.timed], job)


def _timers(cases: list[Case], job: Job) -> last_release.Timers:
    return {case.title: partial(speed.cold_candidate, case, torch.device(job.device)) for case in cases}


def _load_cases(job: Job, gate: ScreenGate) -> list[Case]:
    torch.manual_seed(gate.seed)
    cases = list(configured(gate.cases, gate.options)(torch.device(job.device)))
    if not all(isinstance(case, Case) for case in cases):
        raise BadInput(f"{gate.cases} must yield kernelgate.gates.screen.Case objects.")
    if twice := [title for title, count in Counter(case.title for case in cases).items() if count > 1]:
        raise BadInput(f"{gate.cases} yields two cases called {twice[0]!r}. Give each its own name.")
    return cases


def _check_results(cases: list[Case], gate: ScreenGate, device: torch.device) -> Result:
    checks: list[Check] = []
    right: Counter[str] = Counter()
    for case in progress(cases, "results", len(cases)):
        tally = try_case(case, gate.trials, device)
        right[case.claim] += tally.right
        kind = "bitwise equal" if case.tolerance is None else "within tolerance"
        reason = f"{tally.right} of {gate.trials} {kind}" + (
            f"; {tally.first_fault}" if tally.first_fault else ""
        )
        checks.append(require(case.title, tally.right == gate.trials, reason))
        if not tally.changed:
            checks.append(
                precondition(f"{case.title}: inputs", False, "the expected result never changed with them")
            )
    tried = Counter(case.claim for case in cases)
    counts = {claim: f"{right[claim]} of {tried[claim] * gate.trials}" for claim in tried}
    first = cases[0].claim
    summary = f"{first}: {counts[first]} {'bitwise' if cases[0].tolerance is None else 'within tolerance'}"
    if len(tried) > 1:
        summary += f" ({right.total()} of {tried.total() * gate.trials} in all)"
    return Result(summary=summary, checks=tuple(checks), details={"right": dict(counts)})
