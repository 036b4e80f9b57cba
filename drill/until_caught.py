"""A gate's child for a faulty build: `until_caught.py shared|alone JOB.json`.

A screen stops at the first case that does not pass. A gate that must be `alone` starts up beside the others, and
then waits for its turn.
"""

import fcntl
import os
import sys
from importlib import import_module
from pathlib import Path

from kernelgate.gates.measure.job import Job
from kernelgate.gates.measure.kinds import module_of
from kernelgate.gates.measure.provenance import hide_rival_plugins
from kernelgate.gates.run import child


def _stop_early(screen, only_timed: bool) -> None:
    check_results = screen.check_results

    def until_one_objects(cases, *settings):
        for case in (case for case in cases if case.timed or not only_timed):
            if (result := check_results([case], *settings)).outcome != "pass":
                break
        return result

    screen.check_results = until_one_objects


def _wait_for_the_machine(job: Job) -> None:
    """The drill holds this lock while the other faults run. Ours ends with the process."""
    hide_rival_plugins(job.site)
    import_module("torch").zeros(1, device=job.device)
    fcntl.flock(os.open(Path(__file__).parent, os.O_RDONLY), fcntl.LOCK_EX)


if __name__ == "__main__":
    alone, job = sys.argv[1] == "alone", Job.model_validate_json(Path(sys.argv[2]).read_bytes())
    if hasattr(module := module_of(job.gate), "check_results"):
        _stop_early(module, only_timed=alone)
    if alone:
        _wait_for_the_machine(job)
    child.main(job)
