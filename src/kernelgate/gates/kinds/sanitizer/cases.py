"""The program that the tools watch: `python -m kernelgate.gates.kinds.sanitizer.cases JOB.json [NUMBER ...]`.

It calls the candidate of each numbered case once, or once at each of a few `sizes`. Without numbers, it takes all
that the policy selects.
"""

import sys
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from kernelgate.config.gates import SanitizerGate
from kernelgate.errors import BadInput, CannotRun
from kernelgate.gates.child import provenance
from kernelgate.gates.child.job import Job
from kernelgate.gates.kinds.sanitizer.trace import note
from kernelgate.gates.kinds.screen.case_loading import call_candidate, load_cases, with_autograd_if_needed
from kernelgate.gates.kinds.screen.sizes import Edges, Sizes
from kernelgate.gates.screen import Case, Output


def main(job: Job, numbers: Collection[int]) -> None:
    gate, device = job.gate, torch.device(job.device)
    assert isinstance(gate, SanitizerGate)
    provenance.hide_rival_plugins(job.site)
    screens = (load_cases(function, gate.options, gate.seed, device, job.site) for function in gate.functions)
    for number, case in enumerate(chain.from_iterable(screens)):
        if number in numbers if numbers else _selected(gate, case.title):
            torch.manual_seed(gate.seed + number)  # the same inputs, whichever other cases are run
            note(started=number, title=case.title)
            runs = (partial(_run, case, device, job.site, sizes) for sizes in Edges(case.sizes).up_to_usual())
            note(finished=sum(map(with_autograd_if_needed, runs)))
    if foreign := provenance.foreign_modules(job.site):
        raise CannotRun(f"{foreign[0]} was loaded in place of the wheels' copy")


def _selected(gate: SanitizerGate, title: str) -> bool:
    wanted = not gate.only or any(fnmatchcase(title, pattern) for pattern in gate.only)
    return wanted and not any(fnmatchcase(title, pattern) for pattern in gate.skip)


def _run(case: Case, device: torch.device, site: Path, sizes: Sizes) -> int:
    """Returns the bytes of its inputs and outputs."""
    inputs: list[torch.Tensor] = []

    def candidate(*arguments: Any) -> Output:
        inputs.extend(arguments[: len(arguments) - len(case.weights)])
        return case.candidate(*arguments)

    outputs = call_candidate(replace(case, candidate=candidate), device, site, sizes)
    tensors = [*inputs, *(outputs if isinstance(outputs, tuple | list) else [outputs])]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    try:
        main(Job.model_validate_json(Path(sys.argv[1]).read_bytes()), set(map(int, sys.argv[2:])))
    except (BadInput, CannotRun) as error:
        note(**{"bad_input" if isinstance(error, BadInput) else "cannot_run": str(error)})
        sys.exit(error.exit_code)
