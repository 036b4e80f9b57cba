"""A gate's child that runs it many times: `repeat.py COUNT JOB.json`. Each run becomes one check.

The runs share a process, which saves starting torch. Each has new random weights, or other questions.
"""

import gc
import sys
from pathlib import Path

import torch

from kernelgate.config.gates import GSM8K_QUESTIONS, Gsm8kGate, ScreenGate
from kernelgate.gates.child import run_gate
from kernelgate.gates.device import describe_machine
from kernelgate.gates.job import Job, Report
from kernelgate.gates.progress import progress
from kernelgate.gates.provenance import hide_rival_plugins
from kernelgate.release.evidence import Check, Result


def _varied(job: Job, run: int) -> Job:
    changes = {}
    if isinstance(job.gate, ScreenGate):
        changes["seed"] = run
    if isinstance(job.gate, Gsm8kGate):
        changes["first_question"] = run * job.gate.questions % (GSM8K_QUESTIONS - job.gate.questions + 1)
    return job.model_copy(
        update={"gate": job.gate.model_copy(update=changes), "journal": job.work / f"run-{run}"}
    )


def main(count: int, job: Job) -> None:
    hide_rival_plugins(job.site)
    checks = []
    for run in progress(range(count), f"good runs of {job.name}", count):
        result = run_gate(_varied(job, run))
        checks.append(Check(name=f"run {run}", outcome=result.outcome, reason=result.reason))
        gc.collect()
        torch.cuda.empty_cache()
    summary = Result(summary=f"{count} runs", checks=tuple(checks))
    report = Report(machine=describe_machine(job.device, job.engine), result=summary)
    job.report_path.write_text(report.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main(int(sys.argv[1]), Job.model_validate_json(Path(sys.argv[2]).read_bytes()))
