"""The screen gate: every case's results, then the speed of those that are timed."""

from functools import partial

import torch

from kernelgate.config.gates import ScreenGate
from kernelgate.errors import BadInput
from kernelgate.evidence.records import Result
from kernelgate.gates.child import last_release
from kernelgate.gates.child.checks import precondition, with_notes
from kernelgate.gates.child.conditions import conditions, with_conditions
from kernelgate.gates.child.earlier_process import Workload, Workloads
from kernelgate.gates.child.job import Job
from kernelgate.gates.child.statistics import Schedule
from kernelgate.gates.kinds.screen import speed
from kernelgate.gates.kinds.screen.case_loading import load_cases, make_inputs
from kernelgate.gates.kinds.screen.probing import check_probes
from kernelgate.gates.kinds.screen.results import check_results
from kernelgate.gates.screen import Case


def run(job: Job, gate: ScreenGate) -> Result:
    cases = _load_cases(job, gate)
    if not cases:
        return Result(
            summary="no cases", checks=(precondition("cases", False, f"{gate.cases} yielded no cases"),)
        )
    claims = sorted({case.claim for case in cases if case.timed})
    if unknown := [claim for claim in gate.speed if claim not in claims]:
        raise BadInput(f"The policy limits the speed of {unknown[0]!r}, but the timed claims are {claims}.")
    result = check_results(cases, gate.trials, torch.device(job.device), job.site)
    if result.outcome == "pass":
        result = check_probes(result, cases, job, gate)
    timed = [case for case in cases if case.timed]
    if result.outcome != "pass" or not timed:
        return result  # the speed of a wrong kernel is of no interest
    before = conditions(job.device)
    result = speed.check_speed(result, timed, gate, job.device)
    schedule = Schedule(2 * gate.rounds, speed.judged_ratios(timed, gate))
    result = last_release.compare(job, result, gate.release_floor, _timers(timed, job), schedule)
    measured = with_conditions(result, before, conditions(job.device))
    has_limits = any(limits.each or limits.total or limits.ceiling for limits in gate.speed.values())
    compared = any(check.name.startswith(last_release.AGAINST) for check in result.checks)
    return measured if has_limits or compared else _unjudged(result, measured)


def _unjudged(result: Result, measured: Result) -> Result:
    """No verdict rests on the timings, so a doubt about them is only noted."""
    doubts = [check for check in measured.checks if check.outcome == "inconclusive"]
    checks = tuple(check for check in result.checks if check.outcome != "inconclusive")
    notes = [f"the timings, which no limit judges, are unreliable: {check.reason}" for check in doubts[-1:]]
    return with_notes(measured.model_copy(update={"checks": checks}), *notes)


def candidate_timers(job: Job, gate: ScreenGate) -> Workloads:
    return _timers([case for case in _load_cases(job, gate) if case.timed], job)


def _timers(cases: list[Case], job: Job) -> Workloads:
    device = torch.device(job.device)
    return {
        case.title: Workload(partial(speed.cold_candidate, case, device), partial(_shapes, case, device))
        for case in cases
    }


def _shapes(case: Case, device: torch.device) -> str:
    return str([(tuple(tensor.shape), tensor.dtype) for tensor in make_inputs(case, device)])


def _load_cases(job: Job, gate: ScreenGate) -> list[Case]:
    return load_cases(gate.cases, gate.options, gate.seed, torch.device(job.device), job.site)
