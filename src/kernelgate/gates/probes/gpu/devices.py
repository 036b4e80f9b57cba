"""The devices probe: a call runs on its tensors' GPU, and not on the current one."""

import torch

from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.probes.standalone import (
    Function,
    Tensors,
    Tolerance,
    as_refusal,
    copied,
    difference,
    run,
)
from kernelgate.gates.probes.subject import Subject, varied


def probe(subject: Subject) -> None:
    if torch.cuda.device_count() < 2:
        raise NotApplicable("it needs two GPUs")
    subject = varied(subject)
    if subject.random:
        raise NotApplicable("its results are random")
    subject.check(
        "With its tensors on a GPU that is not current", current_device_matters, tolerance=subject.tolerance
    )


def current_device_matters(call: Function, inputs: Tensors, tolerance: Tolerance) -> str | None:
    """Against the same GPU made current. Only after that has worked is a CUDA error the kernel's fault."""
    other = (torch.cuda.current_device() + 1) % torch.cuda.device_count()

    def while_current() -> tuple[Tensors, Tensors]:
        moved = {name: x.to(f"cuda:{other}") if x.is_cuda else x for name, x in inputs.items()}
        with torch.cuda.device(other):
            want = run(call, copied(moved))
        torch.cuda.synchronize(other)
        return moved, want

    def and_wait(given: Tensors) -> object:
        torch.cuda.synchronize(other)
        returned = call(given)
        torch.cuda.synchronize(other)
        return returned

    moved, want = as_refusal(while_current, "it fails on the other GPU even when that is current")
    return difference(run(and_wait, copied(moved)), want, tolerance)
