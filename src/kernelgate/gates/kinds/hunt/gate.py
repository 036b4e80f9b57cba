"""The hunt as a gate."""

from functools import partial

import torch

from kernelgate.config.gates import HuntGate
from kernelgate.errors import CannotRun
from kernelgate.evidence.records import Result
from kernelgate.gates.child.checks import describe_exit, require
from kernelgate.gates.child.job import Job
from kernelgate.gates.child.provenance import package_names
from kernelgate.gates.kinds.hunt.plan import Plan
from kernelgate.gates.kinds.hunt.report import LONGEST_SCRIPT, Finding
from kernelgate.gates.kinds.hunt.search import hunt
from kernelgate.gates.kinds.tests.gate import require_paths, run_pytest
from kernelgate.gates.probes.processes import Child, ChildError, Send
from kernelgate.gates.probes.subject import Release

LONGEST_PRINTED = 16_000  # characters of a script


def run(job: Job, gate: HuntGate) -> Result:
    require_paths(job, gate)
    (work := job.work / "calls").mkdir(exist_ok=True)
    packages, pytest = tuple(sorted(package_names(job.site))), partial(run_pytest, job, gate)
    plan = Plan(packages, pytest, work, gate, Release(job.site, job.other_gpus))
    # The hunt forks, which a process that has started CUDA must not.
    with Child(partial(_hunt, plan), quiet=False, fresh=torch.cuda.is_initialized()) as child:
        try:
            for message in child:
                if isinstance(message, Result):
                    return message
                _keep(message)
        except ChildError as error:
            raise CannotRun(f"the hunt stopped with {error}") from None
    raise CannotRun(describe_exit("the hunt", child.exit_code))


def _hunt(plan: Plan, send: Send) -> None:
    send(hunt(plan, send).result())


def _keep(finding: Finding) -> None:
    if finding.allowed:
        return
    require(finding.name, False, finding.sentence)  # puts it on disk, in case the gate is stopped
    if len(finding.script) > LONGEST_SCRIPT:
        print(f"{finding.name}: its script is too long for the evidence. `kernelgate hunt` writes it out")
    elif len(finding.script) > LONGEST_PRINTED:
        print(f"{finding.name}: its script is in the evidence and in report.html")
    else:
        print(f"\n# ---- {finding.file_name} ----\n{finding.script}")
