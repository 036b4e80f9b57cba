"""Every probe by its name, and how they are run on one call."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from math import inf

import torch

from kernelgate.gates.probes import gradients, layout, memory, offsets, registration, size, state, values
from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.findings import MEASURING, OUT_OF_TIME, Fault, NotApplicable, Outcome, OutOfTime
from kernelgate.gates.probes.gpu import autotune, devices, graphs, shared_memory, streams
from kernelgate.gates.probes.gpu.health import is_spoilt
from kernelgate.gates.probes.standalone import is_launch_error
from kernelgate.gates.probes.subject import Examination, Subject, describe

Probe = Callable[[Subject], None]

PROBES: dict[str, Probe] = {
    "state": state.probe,
    "layout": layout.probe,
    "memory": memory.probe,
    "size": size.probe,
    "values": values.probe,
    "gradients": gradients.probe,
    "registration": registration.probe,
}
GPU_PROBES: dict[str, Probe] = {
    "autotune": autotune.probe,
    "streams": streams.probe,
    "devices": devices.probe,
    "shared-memory": shared_memory.probe,
    "graph": graphs.probe,
}
# Once for each function, if time is left.
COSTLY_PROBES: dict[str, Probe] = {"size": offsets.probe_with_many_slices}


def probes_for(device: torch.device) -> dict[str, Probe]:
    if device.type != "cuda":
        return PROBES
    # The graph comes before the long trials, after which no call of its own would outgrow a workspace.
    probes = PROBES | GPU_PROBES
    return {
        name: probes[name] for name in sorted(probes, key=lambda it: it not in ("state", "layout", "graph"))
    }


def examine(
    call: Call,
    names: Collection[str] | None = None,
    seconds: float = inf,
    examination: Examination | None = None,
    probes: Mapping[str, Probe] | None = None,
) -> Iterator[Outcome]:
    """In this process. Each probe has its share of the time, and makes at least one trial.

    It stops early if the process can no longer use its GPU.
    """
    examination, deadline = examination or Examination(), time.monotonic() + seconds
    probes = probes or probes_for(call.device)
    chosen = [name for name in probes if names is None or name in names]
    examination.announce(MEASURING)
    try:
        with torch.random.fork_rng([]):  # not a GPU's generator, which cannot be set after an illegal access
            subject = Subject(call, examination)
    except Exception as error:
        yield from (Outcome(name, skipped=[why_not_repeated(error)]) for name in chosen)
        return
    for done, name in enumerate(chosen):
        share = min(1, 2 / (len(chosen) - done))  # more than an even one, since most probes need little
        now = time.monotonic()
        examination.deadline, examination.outcome = now + share * (deadline - now), Outcome(name)
        with torch.random.fork_rng([]):
            _run(probes[name], subject)
        yield examination.outcome
        if is_spoilt():
            return


def why_not_repeated(error: Exception) -> str:
    if isinstance(error, NotApplicable):
        return str(error)
    return f"when made again, the call raises {describe(error)}"


def _run(probe: Probe, subject: Subject) -> None:
    outcome = subject.examination.outcome
    try:
        probe(subject)
    except Fault as fault:
        outcome.fault, outcome.trial = str(fault), fault.trial
        subject.examination.faulty.add(outcome.probe)
    except NotApplicable as reason:
        outcome.skip(str(reason))
    except OutOfTime:
        outcome.cut_short = OUT_OF_TIME
    except Exception as error:  # as where torch cannot compute in the call's dtype
        if is_launch_error(error):
            raise
        outcome.skip(f"the probe stopped with {describe(error)}")
