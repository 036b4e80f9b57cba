"""The program that the tools watch: `python -m kernelgate.gates.sanitizer.cases JOB.json [NUMBER ...]`.

It calls the candidate of each numbered case once. Without numbers, it takes all that the policy selects.
"""

import sys
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from kernelgate.config.gates import SanitizerGate
from kernelgate.errors import BadInput, CannotRun
from kernelgate.gates.measure import provenance
from kernelgate.gates.measure.job import Job, configured
from kernelgate.gates.sanitizer.trace import note
from kernelgate.gates.screen import Case


def main(job: Job, numbers: Collection[int]) -> None:
    gate, device = job.gate, torch.device(job.device)
    assert isinstance(gate, SanitizerGate)
    provenance.hide_rival_plugins(job.site)
    for number, case in enumerate(_cases(gate, device)):
        if number in numbers if numbers else _selected(gate, case.title):
            # A case gets the same inputs, and leaves the same to later ones, whichever others are run.
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                note(started=number, title=case.title)
                note(finished=_run(case, device))
    if foreign := provenance.foreign_modules(job.site):
        raise CannotRun(f"{foreign[0]} was loaded in place of the wheels' copy")


def _cases(gate: SanitizerGate, device: torch.device) -> Iterator[Case]:
    """One at a time, since each tool's process has its own copy of the weights."""
    for function in gate.screens:
        torch.manual_seed(gate.seed)
        for case in configured(function, gate.options)(device):
            if not isinstance(case, Case):
                raise BadInput(f"{function} must yield kernelgate.gates.screen.Case objects.")
            yield case


def _selected(gate: SanitizerGate, title: str) -> bool:
    wanted = not gate.only or any(fnmatchcase(title, pattern) for pattern in gate.only)
    return wanted and not any(fnmatchcase(title, pattern) for pattern in gate.skip)


def _run(case: Case, device: torch.device) -> int:
    inputs = case.inputs()
    outputs = case.candidate(*inputs, *case.weights)
    if device.type == "cuda":
        torch.cuda.synchronize()
    tensors = [*inputs, *(outputs if isinstance(outputs, tuple | list) else [outputs])]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    try:
        main(Job.model_validate_json(Path(sys.argv[1]).read_bytes()), set(map(int, sys.argv[2:])))
    except (BadInput, CannotRun) as error:
        note(**{"bad_input" if isinstance(error, BadInput) else "cannot_run": str(error)})
        sys.exit(error.exit_code)
