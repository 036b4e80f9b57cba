"""How fast a case's candidate is, and whether that figure can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgate.config.gates import SpeedLimits
from kernelgate.evidence.records import Check, Timing
from kernelgate.gates.measure.captures import captures_agree, compare_captures
from kernelgate.gates.measure.checks import at_least, at_most, require
from kernelgate.gates.measure.statistics import paired_ratio, total_ratio
from kernelgate.gates.screen.case import Case
from kernelgate.gates.screen.results import make_inputs
from kernelgate.timing.calls import CallTimer, calls_in_a_sample
from kernelgate.timing.turns import Timer, interleave


@dataclass(frozen=True)
class Measurement:
    case: Case
    cold: Timing
    warm: Timing
    same: list[Timing]  # the A/A controls: each arm's first capture against its second, cold
    nodes: list[dict[str, int]]  # of the cold graphs, in the order of capture: A, B, B, A


def measure(case: Case, rounds: int, device: torch.device) -> Measurement:
    """Cold: every call has its own copy of the arguments, after a scrub. Warm: all calls share one."""
    copies = _copies(case, device)
    order = (case.reference, case.candidate, case.candidate, case.reference)
    timers = [CallTimer(function, copies, device) for function in order]
    cold, same = compare_captures(f"{case.title}, cold", interleave(timers, range(rounds)))
    warm_timers = [CallTimer(function, copies, device, warm=True) for function in order[:2]]
    warm = paired_ratio(f"{case.title}, warm", *interleave(warm_timers, range(rounds)))
    return Measurement(case, cold, warm, same, [timer.replay.nodes() for timer in timers])


def cold_candidate(case: Case, device: torch.device) -> Timer:
    return CallTimer(case.candidate, _copies(case, device), device)


def _copies(case: Case, device: torch.device) -> list[list[Any]]:
    arguments = [*make_inputs(case, device), *case.weights]
    size = max(case.bytes_read, sum(getattr(argument, "nbytes", 0) for argument in arguments))
    return [[argument.clone() for argument in arguments] for _ in range(calls_in_a_sample(size, device))]


def soundness(measured: Measurement, peak_bandwidth: float | None) -> list[Check]:
    """Checks of the measurement itself."""
    title = measured.case.title
    checks = captures_agree(title, measured.same, measured.nodes)
    if peak_bandwidth and measured.case.bytes_read:
        rate = measured.case.bytes_read / min(measured.cold.control_us, measured.cold.candidate_us) * 1e6
        reason = (
            f"the cold time implies {rate / 1e9:.0f} GB/s, and the memory gives {peak_bandwidth / 1e9:.0f}"
        )
        checks.append(require(f"{title}: bandwidth", rate <= peak_bandwidth, reason, speed=True))
    return checks


def total(claim: str, measured: Sequence[Measurement]) -> Timing:
    return total_ratio(f"{claim}, total", [m.cold for m in measured], [m.case.calls or 1 for m in measured])


def within_limits(claim: str, measured: Sequence[Measurement], limits: SpeedLimits) -> list[Check]:
    summed = total(claim, measured)
    checks = [at_least(m.cold, limits.each) for m in measured] if limits.each else []
    if limits.total:
        checks.append(at_least(summed, limits.total))
    if limits.ceiling:
        checks.append(at_most(f"{claim}: ceiling", summed, limits.ceiling))
    if limits.same_nodes:
        for m in measured:
            reason = f"the reference's graph holds {m.nodes[0]}, the candidate's {m.nodes[1]}"
            checks.append(
                require(f"{m.case.title}: same nodes", m.nodes[0] == m.nodes[1], reason, speed=True)
            )
    return checks
