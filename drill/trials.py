"""Sends wheels through the policy's gates. Nothing here is saved as evidence."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from drill.faults import Fault
from kernelgate.config.gates import AuditGate, DecodeGate, Gate, Gsm8kGate, ScreenGate
from kernelgate.evidence.records import Result
from kernelgate.gates.run.prepared import PreparedBuild
from kernelgate.sandbox.messages import say

# Only lengths are cut. Every limit is the policy's.
SHORT_GSM8K = {"questions": 4, "shots": 1, "new_tokens": 64, "kl_tokens": 128}
SHORT_SCREEN = {"trials": 8}  # for faults only, where fewer inputs make the task harder
SHORT_DECODE = {"prompt_tokens": 128, "new_tokens": 64}


@dataclass(frozen=True)
class DrillBuild(PreparedBuild):
    released: Path | None = None
    runs: range = range(0)  # of the gate, in one child

    def earlier_wheels(self) -> Path | None:
        return self.released

    def program(self) -> list[str]:
        if not self.runs:
            return super().program()
        return [
            str(Path(__file__).with_name("repeat.py")),
            *map(str, (self.runs.start, self.runs.stop, self.runs.step)),
        ]


def shortened_gates(prepared: PreparedBuild) -> dict[str, Gate]:
    """All but the audit, which would object to any wheel that was repacked."""
    gates: dict[str, Gate] = {}
    for name, gate in prepared.project.policy.gates_for(prepared.variant.target).items():
        short = {Gsm8kGate: SHORT_GSM8K, DecodeGate: SHORT_DECODE}.get(type(gate), {})
        if not isinstance(gate, AuditGate):
            gates[name] = gate.model_copy(update=short)
    return gates


def catch(good: DrillBuild, fault: Fault, mutant: Path) -> tuple[str, Result] | None:
    """The first gate that objects to the faulty wheels as it should."""
    prepared = replace(good, wheels=mutant, released=good.wheels if fault.after_release else None)
    gates = shortened_gates(prepared)
    for name in sorted(gates, key=lambda name: name != fault.gate):
        fewer_inputs = SHORT_SCREEN if isinstance(gates[name], ScreenGate) else {}
        _, result = prepared.run(name, gates[name].model_copy(update=fewer_inputs))
        # A gate that never got to look, for want of its data, has caught nothing.
        if result.outcome == "fail" or (result.outcome == fault.expected and result.answers):
            return name, result
        say(f"{name} did not catch {mutant.name}: {result.outcome}: {result.reason}")
    return None


def repeat(good: DrillBuild, name: str, runs: range) -> Counter[str]:
    """How often each outcome came, in these runs of one gate on the good wheels."""
    _, result = replace(good, runs=runs).run(name, shortened_gates(good)[name])
    if result.outcome != "pass":
        say(f"{name}: {result.reason}")
    return Counter(check.outcome for check in result.checks)
