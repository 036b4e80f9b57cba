"""What a hunt ran, what it could not, and what it found."""

import re
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kernelgate.evidence.records import Check, Result
from kernelgate.gates.child.checks import precondition
from kernelgate.gates.kinds.hunt.plan import Plan
from kernelgate.gates.kinds.hunt.suite import Recorded
from kernelgate.gates.probes.findings import Outcome

MOST_REASONS = 3  # shown for one probe of one function
MOST_NAMES = 3  # in a note
LONGEST_SCRIPT = 200_000  # characters, in evidence


@dataclass(frozen=True)
class Finding:
    function: str
    probe: str
    sentence: str
    script: str
    allowed: str | None  # the policy's reason

    @property
    def name(self) -> str:
        return f"{self.function}: {self.probe}"

    @property
    def file_name(self) -> str:
        return re.sub(r"\W", "_", f"{self.function}_{self.probe}") + ".py"


class Report:
    def __init__(self, plan: Plan, recorded: Recorded) -> None:
        self.plan, self.recorded = plan, recorded
        # By function and then by probe, summed over the function's calls.
        self.outcomes: dict[str, dict[str, Outcome]] = defaultdict(dict)
        self.probed_calls: set[Path] = set()  # by their files
        self.findings: list[Finding] = []
        self.unconfirmed: dict[
            tuple[str, str], str
        ] = {}  # by function and probe: a fault, and why it is in doubt

    def add(self, function: str, outcome: Outcome) -> None:
        """A probe counts as cut short only while it has run to its end on none of the function's calls."""
        first = Outcome(outcome.probe, cut_short=outcome.cut_short)
        total = self.outcomes[function].setdefault(outcome.probe, first)
        if not outcome.cut_short:
            total.cut_short = None
        total.trials += outcome.trials
        for reason in outcome.skipped:
            total.skip(reason)

    def add_part(self, function: str, outcome: Outcome) -> None:
        """Of a part of a probe that runs on its own, and so does not say whether the rest was cut short."""
        total = self.outcomes[function].setdefault(outcome.probe, Outcome(outcome.probe))
        total.trials += outcome.trials
        for reason in outcome.left_out:
            total.skip(reason)

    def faulty(self, function: str) -> set[str]:
        return {finding.probe for finding in self.findings if finding.function == function}

    def cut_short(self, function: str) -> list[str]:
        faulty = self.faulty(function)
        return [
            it.probe for it in self.outcomes[function].values() if it.cut_short and it.probe not in faulty
        ]

    def functions(self) -> list[str]:
        return sorted({*self.recorded.calls, *self.recorded.not_recorded})

    def trials(self, function: str) -> dict[str, int]:
        """By probe. A trial that crashed was never counted, so a finding stands for one."""
        counts = {probe: it.trials for probe, it in self.outcomes[function].items() if it.trials}
        for probe in sorted(self.faulty(function)):
            counts.setdefault(probe, 1)
        return counts

    def left_out(self, function: str) -> dict[str, list[str]]:
        """By probe: why it, or a part of it, did not run."""
        return {
            probe: it.left_out[:MOST_REASONS] for probe, it in self.outcomes[function].items() if it.left_out
        }

    def probed(self) -> list[str]:
        return [function for function in self.functions() if self.trials(function)]

    def not_probed(self) -> dict[str, str]:
        return {name: self._why_not_probed(name) for name in self.functions() if not self.trials(name)}

    def _why_not_probed(self, function: str) -> str:
        if function not in self.recorded.calls:
            return self.recorded.not_recorded[function]
        first_reasons = (reasons[0] for reasons in self.left_out(function).values())
        return next(first_reasons, "the time ran out before its turn")

    def lines_about(self, function: str) -> list[str]:
        if not (trials := self.trials(function)):
            return [f"not probed: {self._why_not_probed(function)}"]
        lines = ["trials: " + ", ".join(f"{probe} {count}" for probe, count in trials.items())]
        for probe, reasons in self.left_out(function).items():
            lines.append(f"{probe}, {'left out' if probe in trials else 'not run'}: {'; '.join(reasons)}")
        return lines

    def summary(self) -> str:
        allowed = sum(bool(finding.allowed) for finding in self.findings)
        count = len(self.findings) - allowed
        found = {0: "no findings", 1: "1 finding"}.get(count, f"{count} findings")
        if allowed:
            found += f" and {allowed} allowed"
        functions = f"{len(self.probed())} of {len(self.functions())} functions"
        calls = f"{len(self.probed_calls)} of {sum(map(len, self.recorded.calls.values()))} calls"
        return f"{found}; probed {functions}, with {calls}"

    def result(self) -> Result:
        probed = self.probed()
        details = {
            "trials": {name: self.trials(name) for name in probed},
            "left out": {name: self.left_out(name) for name in probed},
            "not probed": self.not_probed(),
            "scripts": {it.file_name: it.script for it in self.findings if len(it.script) <= LONGEST_SCRIPT},
        }
        return Result(summary=self.summary(), checks=self._checks(), details=details, notes=self._notes())

    def _checks(self) -> tuple[Check, ...]:
        checks = [
            Check(name=it.name, outcome="fail", reason=it.sentence) for it in self.findings if not it.allowed
        ]
        for (function, probe), reason in self.unconfirmed.items():
            name = f"{function}: {probe}"
            if probe not in self.faulty(function) and not self.plan.settings.allowance(name):
                checks.append(precondition(name, False, reason))
        checks += self.recorded.checks
        checks.append(precondition("probed", bool(self.probed()), self._coverage()))
        checks += [precondition(name, True, ". ".join(self.lines_about(name))) for name in self.probed()]
        return tuple(checks)

    def _coverage(self) -> str:
        if not self.functions():
            return self._why_nothing_was_recorded()
        words = f"{len(self.probed())} functions"
        if missing := self.not_probed():
            words += ". Not probed: " + "; ".join(f"{name} ({reason})" for name, reason in missing.items())
        return words

    def _why_nothing_was_recorded(self) -> str:
        packages, passed_over = " or ".join(self.plan.packages), sorted(self.recorded.passed_over)
        if passed_over:
            return f"`only` matches none of the functions that the tests call: {_first_few(passed_over)}"
        if not self.recorded.imported:
            return f"no test imported {packages}. Name a package or module, not a function, and tests that use it"
        return f"no test passed a tensor to a public function of {packages}. Name tests that call its kernels"

    def _notes(self) -> tuple[str, ...]:
        notes = [f"allowed, {it.name}: {it.allowed}" for it in self.findings if it.allowed]
        for pattern, probes in self.plan.settings.allow.items():
            if self._matches_nothing(pattern):
                notes.append(_unmatched("allow", pattern))
                continue
            found = {it.probe for it in self.findings if fnmatchcase(it.function, pattern)}
            for probe in (probe for probe in probes if probe not in found):
                notes.append(f"nothing was found that needs `allow` for {pattern}: {probe}")
        for pattern in filter(self._matches_nothing, self.plan.settings.only):
            notes.append(_unmatched("only", pattern))
        if missing := list(self.not_probed()):
            notes.append(f"not probed: {_first_few(missing)}")
        if cut := [f"{name}: {probe}" for name in self.functions() for probe in self.cut_short(name)]:
            notes.append(f"the budget cut short {_first_few(cut)}")
        if self.recorded.failed:
            notes.append(
                f"tests that failed while their calls were recorded: {_first_few(self.recorded.failed)}"
            )
        return tuple(notes)

    def _matches_nothing(self, pattern: str) -> bool:
        return not any(fnmatchcase(name, pattern) for name in (*self.functions(), *self.recorded.passed_over))


def _unmatched(key: str, pattern: str) -> str:
    problem = f"`{key}` names {pattern}, which matches no function that the tests call"
    return f"{problem}. Names are in full, such as `package.module.function`"


def _first_few(names: list[str]) -> str:
    shown = ", ".join(names[:MOST_NAMES])
    return f"{shown} and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else shown
