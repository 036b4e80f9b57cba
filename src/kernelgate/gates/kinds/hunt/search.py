"""The hunt itself: records the tests' calls, and shares the time among them.

This process only imports and forks. It computes nothing, so that no fork inherits CUDA or a pool of threads.
"""

import gc
import itertools
import time
from collections.abc import Callable

import torch

from kernelgate.gates.child import provenance
from kernelgate.gates.kinds.hunt.plan import Plan
from kernelgate.gates.kinds.hunt.recording import Recording
from kernelgate.gates.kinds.hunt.report import Finding, Report
from kernelgate.gates.kinds.hunt.suite import record
from kernelgate.gates.kinds.hunt.supervisor import Supervisor
from kernelgate.gates.probes.table import COSTLY_PROBES, probes_for

LEAST_SECONDS = 3  # for one call, once each function has had a turn
MOST_SECONDS = 60  # for one call, until all have had a turn
# Of the budget, for the costly probes. On a GPU they are quick, and compiling for other sizes could take all the time.
KEPT_ON_A_GPU = 0.25


def hunt(plan: Plan, on_finding: Callable[[Finding], None]) -> Report:
    """`on_finding` is called as soon as one is confirmed."""
    report = Report(plan, record(plan))
    if any(check.name == provenance.NAME and check.outcome != "pass" for check in report.recorded.checks):
        return report
    deadline = time.monotonic() + plan.settings.budget_seconds - report.recorded.seconds
    try:
        _probe_all(Supervisor(report, deadline, on_finding))
    finally:
        gc.unfreeze()
    return report


def _probe_all(supervisor: Supervisor) -> None:
    """Every function has a call probed before any has a second."""
    turns = itertools.zip_longest(*supervisor.report.recorded.calls.values())
    first_calls = list(next(turns, ()))
    on_gpu = [call for call in first_calls if call.device == "cuda"]
    kept = supervisor.seconds_left * KEPT_ON_A_GPU if on_gpu else 0
    _take_turns(supervisor, first_calls, least=0, kept=kept)
    # On the CPU, a function that lacked time for the lesser sizes has no use for the costly ones yet.
    cut_short = supervisor.report.cut_short
    slow = [call for call in first_calls if call not in on_gpu and "size" in cut_short(call.function)]
    seconds = max(supervisor.seconds_left / 3, min(kept, supervisor.seconds_left))
    _probe_costly(supervisor, [call for call in first_calls if call not in slow], seconds)
    for turn in turns:
        _take_turns(supervisor, [recording for recording in turn if recording], least=LEAST_SECONDS)
    _finish_what_was_cut_short(supervisor, first_calls)
    _probe_costly(supervisor, slow, supervisor.seconds_left)


def _take_turns(supervisor: Supervisor, recordings: list[Recording], least: float, kept: float = 0) -> None:
    for done, recording in enumerate(recordings):
        if supervisor.seconds_left <= 0:
            return
        share = max(0, supervisor.seconds_left - kept) / (len(recordings) - done)
        probes = probes_for(torch.device(recording.device))
        supervisor.probe(recording, probes, min(max(share, least), MOST_SECONDS))


def _probe_costly(supervisor: Supervisor, recordings: list[Recording], seconds: float) -> None:
    kept = supervisor.seconds_left - seconds
    recordings = [recording for recording in recordings if supervisor.report.trials(recording.function)]
    for done, recording in enumerate(recordings):
        if (left := supervisor.seconds_left - kept) <= 0:
            return
        share = min(1, 3 / (len(recordings) - done))  # more than an even one, since few can use it
        supervisor.probe(recording, COSTLY_PROBES, share * left, costly=True)


def _finish_what_was_cut_short(supervisor: Supervisor, recordings: list[Recording]) -> None:
    """With whatever time the other calls did not need."""
    cut_short = supervisor.report.cut_short
    unfinished = [recording for recording in recordings if cut_short(recording.function)]
    for done, recording in enumerate(unfinished):
        probes = probes_for(torch.device(recording.device))
        chosen = {name: probes[name] for name in probes if name in cut_short(recording.function)}
        supervisor.probe(recording, chosen, supervisor.seconds_left / (len(unfinished) - done))
