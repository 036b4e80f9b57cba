"""The process in which one gate meets the installed wheels: `python -m kernelgate.gates.run.child JOB.json`."""

import faulthandler
import sys
import traceback
from importlib import import_module
from pathlib import Path

from kernelgate.errors import BadInput, CannotRun
from kernelgate.evidence.records import Result
from kernelgate.files import write_atomic
from kernelgate.gates.measure import provenance
from kernelgate.gates.measure.checks import only, precondition, require, with_checks
from kernelgate.gates.measure.conditions import describe_machine
from kernelgate.gates.measure.job import ChildReport, Job
from kernelgate.gates.measure.kinds import module_of


def main(job: Job) -> None:
    faulthandler.enable()
    provenance.hide_rival_plugins(job.site)
    try:
        machine = describe_machine(job.device, job.engine)
        write_atomic(job.report_path, ChildReport(machine=machine).model_dump_json().encode())
        report = ChildReport(machine=machine, result=run_gate(job))
    except (BadInput, CannotRun, ModuleNotFoundError) as error:
        report = ChildReport(error=str(error), bad_input=isinstance(error, BadInput))
    write_atomic(job.report_path, report.model_dump_json().encode())


def run_gate(job: Job) -> Result:
    if job.unavailable:
        return only(precondition("inputs", False, job.unavailable))
    needs, module = job.gate.needs, module_of(job.gate)
    if needs.no_grad:
        import_module("torch").set_grad_enabled(False)
    try:
        result: Result = module.run(job, job.gate)
    except BadInput:
        raise
    except Exception as error:
        result = _from_error(error, job.site)
    if foreign := provenance.foreign_modules(job.site):
        return only(
            precondition(provenance.NAME, False, f"{foreign[0]} was loaded in place of the wheels' copy")
        )
    return with_checks(result, provenance.wheels_were_used(job.site)) if needs.imports_wheels else result


def _from_error(error: Exception, site: Path) -> Result:
    """What the machine lacks says nothing about the wheels. Any other error fails them."""
    if isinstance(error, CannotRun):
        return only(precondition("gate ran", False, str(error)))
    traceback.print_exception(error)
    reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    absent = isinstance(error, ModuleNotFoundError) and (
        str(error.name).partition(".")[0] not in provenance.top_level_names(site)
    )
    exhausted = isinstance(error, MemoryError) or "out of memory" in reason or "allocate memory" in reason
    if absent or exhausted or (isinstance(error, OSError) and error.errno):
        return only(precondition("gate ran", False, reason))
    return only(require("gate ran", False, reason))


if __name__ == "__main__":
    main(Job.model_validate_json(Path(sys.argv[1]).read_bytes()))
