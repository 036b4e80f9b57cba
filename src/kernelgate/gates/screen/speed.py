"""How fast a case's candidate is, and whether that figure can be trusted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelgate.config.gates import SpeedLimits
from kernelgate.evidence.records import Check, Timing
from kernelgate.gates.measure.captures import captures_agree, compare_captures
from kernelgate.gates.measure.checks import at_least, at_most, require
from kernelgate.gates.measure.graphs import Replay
from kernelgate.gates.measure.statistics import Timer, interleave, paired_ratio, total_ratio
from kernelgate.gates.measure.timing import elapsed, scrub
from kernelgate.gates.screen.case import Case
from kernelgate.gates.screen.results import make_inputs

GPU_CALLS = 32  # in one graph, so that its launch does not dilute a ratio
GPU_BYTES = 512 << 20  # of copies of a case's arguments, which bounds the calls of a large case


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
    graphs = [_capture(function, copies, device) for function in order]
    timers = [partial(_sample, graph, partial(scrub, device), len(copies), device) for graph in graphs]
    cold, same = compare_captures(f"{case.title}, cold", interleave(timers, range(rounds)))

    warm_graphs = [_capture(function, copies[:1] * len(copies), device) for function in order[:2]]
    timers = [partial(_sample, graph, graph, len(copies), device) for graph in warm_graphs]
    warm = paired_ratio(f"{case.title}, warm", *interleave(timers, range(rounds)))
    return Measurement(case, cold, warm, same, [graph.nodes() for graph in graphs])


def cold_candidate(case: Case, device: torch.device) -> Timer:
    copies = _copies(case, device)
    return partial(
        _sample, _capture(case.candidate, copies, device), partial(scrub, device), len(copies), device
    )


def _copies(case: Case, device: torch.device) -> list[list[Any]]:
    arguments = [*make_inputs(case, device), *case.weights]
    size = max(1, case.bytes_read, sum(getattr(argument, "nbytes", 0) for argument in arguments))
    count = min(GPU_CALLS, max(2, GPU_BYTES // size)) if device.type == "cuda" else 1
    return [[argument.clone() for argument in arguments] for _ in range(count)]


def _capture(function: Callable[..., object], copies: list[list[Any]], device: torch.device) -> Replay[None]:
    def work() -> None:
        for arguments in copies:
            function(*arguments)

    return Replay(work, device)


def _sample(graph: Replay[None], prepare: Callable[[], object], calls: int, device: torch.device) -> float:
    prepare()
    return elapsed(graph, device) / calls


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
