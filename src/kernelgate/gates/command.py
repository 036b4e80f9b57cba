"""The command gate: any program, with the wheels first on Python's path."""

import shlex
import subprocess
import sys
import textwrap
from collections import deque

from kernelgate.config.gates import CommandGate
from kernelgate.errors import BadInput, CannotRun
from kernelgate.evidence.records import Result
from kernelgate.gates.measure.checks import exit_check, only, precondition, with_checks
from kernelgate.gates.measure.job import Job
from kernelgate.gates.measure.trouble import blame, machine_trouble

KEPT_LINES = 40


def run(job: Job, gate: CommandGate) -> Result:
    tail: deque[str] = deque(maxlen=KEPT_LINES)
    try:
        process = subprocess.Popen(
            gate.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise BadInput(
            f"Cannot start {gate.command[0]!r}: {error.strerror}. Correct the gate's `command`."
        ) from None
    with process:
        for line in process.stdout or ():
            sys.stderr.write(line)
            tail.append(line.rstrip()[:500])
    shown = textwrap.shorten(shlex.join(gate.command), 60, placeholder=" ...")
    if process.returncode == CannotRun.exit_code:
        check = precondition(
            "command", False, f"{shown} could not decide: {tail[-1] if tail else 'exit code 3'}"
        )
    elif process.returncode == 1 and _one_error(tail) and machine_trouble(tail[-1], job.site):
        check = blame("command", f"{shown} ended in {tail[-1]}", tail[-1], job.site)
    else:
        check = exit_check("command", shown, process.returncode)
    return with_checks(only(check), output=list(tail))


def _one_error(lines: deque[str]) -> bool:
    """With more than one, an earlier error may have been a wrong result."""
    return len(lines) == 1 or lines.count("Traceback (most recent call last):") == 1
