"""Sends wheels through the policy's gates. Nothing here is saved as evidence."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from drill.faults import Fault
from drill.mutants import make_mutant
from drill.served import served_gate
from kernelgate.config.gates import AuditGate, DecodeGate, Gate, Gsm8kGate, ScreenGate
from kernelgate.errors import BadInput, KernelgateError
from kernelgate.gates.run.prepared import PreparedBuild
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.messages import say

# Only lengths are cut. Every limit is the policy's.
SHORT_GSM8K = {"questions": 4, "shots": 1, "new_tokens": 64, "kl_tokens": 128}
SHORT_SCREEN = {"trials": 8}  # for faults only, where fewer inputs make the task harder
SHORT_DECODE = {"prompt_tokens": 128, "new_tokens": 64}


@dataclass(frozen=True)
class DrillBuild(PreparedBuild):
    released: Path | None = None
    child: tuple[str, ...] = ()  # a script of this folder that runs the gate, and its arguments

    def earlier_wheels(self) -> Path | None:
        return self.released

    def program(self) -> list[str]:
        script, *arguments = self.child
        return [str(Path(__file__).with_name(script)), *arguments]


def shortened_gates(prepared: PreparedBuild) -> dict[str, Gate]:
    """All but the audit, which would object to any wheel that was repacked."""
    gates: dict[str, Gate] = {}
    for name, gate in prepared.project.policy.gates_for(prepared.variant.target).items():
        short = {Gsm8kGate: SHORT_GSM8K, DecodeGate: SHORT_DECODE}.get(type(gate), {})
        if not isinstance(gate, AuditGate):
            gates[name] = gate.model_copy(update=short)
    return gates


def catch(good: DrillBuild, fault: Fault, archive: Path | None) -> tuple[bool, str]:
    """Whether the fault's gate objects as it should, and what it said."""
    try:
        gate = served_gate(fault, good.copies) if fault.server else shortened_gates(good)[fault.gate]
        fewer_inputs = SHORT_SCREEN if isinstance(gate, ScreenGate) else {}
        gate = type(gate).model_validate(gate.model_dump(exclude_unset=True) | fewer_inputs | fault.shorter)
        with scratch() as wheels:
            make_mutant(good.project.root, good.variant.target, fault, archive, good.wheels, wheels)
            child = ("until_caught.py", "alone" if fault.timed else "shared")
            faulty = replace(
                good, wheels=wheels, released=good.wheels if fault.after_release else None, child=child
            )
            _, result = faulty.run(fault.gate, gate)
    except KernelgateError as error:
        outcome = "bad input" if isinstance(error, BadInput) else "error"
        return outcome == fault.expected and fault.reason in str(error), f"{outcome}: {error}"
    objections = [
        f"{check.name}: {check.reason}" for check in result.checks if check.outcome == fault.expected
    ]
    if result.outcome == fault.expected and (meant := [text for text in objections if fault.reason in text]):
        return True, f"{result.outcome}: {meant[0]}"
    return False, f"{result.outcome}: {result.reason}"


def repeat(good: DrillBuild, name: str, runs: range) -> Counter[str]:
    """How often each outcome came, in these runs of one gate on the good wheels."""
    child = ("repeat.py", *map(str, (runs.start, runs.stop, runs.step)))
    _, result = replace(good, child=child).run(name, shortened_gates(good)[name])
    if result.outcome != "pass":
        say(f"{name}: {result.reason}")
    return Counter(check.outcome for check in result.checks)
