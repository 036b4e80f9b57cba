"""Judges one gate on one build. Pure: nothing here reads a file or a clock.

Doubt always counts against the release: a failure stands whoever signed it and at whatever commit, while a
pass must meet every condition.
"""

from dataclasses import dataclass
from typing import Literal

from kernelgate.config.gates import Gate
from kernelgate.config.policy import Policy, digest_of
from kernelgate.config.variants import Variant
from kernelgate.evidence.attempts import Attempt, gate_folder
from kernelgate.evidence.records import Evidence
from kernelgate.sandbox.engines import ENGINES
from kernelgate.verdict.candidate import TargetState
from kernelgate.verdict.history import Release

State = Literal["pass", "fail", "inconclusive", "missing", "stale", "stand-in", "untrusted", "damaged"]
Ruling = tuple[State, str]


@dataclass(frozen=True)
class Cell:
    gate: str
    state: State
    reason: str
    fix: str | None = None  # the command that would fill the cell
    attempts: tuple[Attempt, ...] = ()  # all on these wheels, oldest first
    shown: Attempt | None = None  # the one that the state rests on
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Judge:
    """What a channel asks of one target's evidence."""

    policy: Policy
    policy_digest: str
    channel: str
    commit: str | None
    target: str
    state: TargetState
    earlier: Release | None  # the target's last release
    gates: dict[str, Gate]

    def cell(self, variant: Variant | None, gate: str) -> Cell:
        run = f"kernelgate gate {self.target} {gate}"
        if variant is None or (built := self.state.builds.get(variant)) is None:
            return Cell(gate, "missing", "not built", f"kernelgate build {self.target} && {run}")

        stored = self.state.evidence
        home = gate_folder(variant, built.wheels, gate) + "/"
        mine = (attempt for attempt in stored.attempts if attempt.path.startswith(home))
        attempts = tuple(sorted(mine, key=_order))
        for path, problem in stored.damaged.items():
            if path.startswith(home) or "/" not in path:  # a log could have listed any gate's attempts
                reason = f"evidence/{self.target}/{path} {problem}. Restore it from the machine that ran it"
                return Cell(gate, "damaged", reason, None, attempts)
        if not attempts:
            if (variant, gate) in stored.superseded:
                return Cell(gate, "stale", "the evidence is for other wheels than those in dist/", run)
            return Cell(gate, "missing", "never run on these wheels", run)

        settings = digest_of(self.gates[gate])
        shown, (state, reason) = self._decide(attempts, settings)
        fix = None if state == "pass" else run
        if state == "fail" and shown.evidence.result.incorrect:
            reason += ". No later pass on these wheels erases this, so mend the code first"
            fix = f"kernelgate build {self.target} && {run}"
        notes = (*shown.evidence.result.notes, *self._notes(attempts, settings))
        return Cell(gate, state, reason, fix, attempts, shown, notes)

    def _decide(self, attempts: tuple[Attempt, ...], settings: str) -> tuple[Attempt, Ruling]:
        for attempt in attempts:
            if attempt.evidence.result.incorrect and self._failure_counts(attempt.evidence, settings):
                return attempt, ("fail", attempt.evidence.result.reason)
        for attempt in reversed(attempts):
            result = attempt.evidence.result
            if result.outcome == "fail" and self._failure_counts(attempt.evidence, settings):
                return attempt, ("fail", result.reason)
            if result.outcome == "pass" and self._objection(attempt) is None:
                return attempt, ("pass", result.reason)
        own = [attempt for attempt in attempts if not self.is_stand_in(attempt.evidence)]
        latest = (own or attempts)[-1]
        return latest, self._objection(latest) or ("inconclusive", latest.evidence.result.reason)

    def is_stand_in(self, evidence: Evidence) -> bool:
        if self._runs_no_code(evidence):
            return False
        return not all(
            map(self.state.device.matches, (evidence.machine.capability, evidence.wanted_capability))
        )

    def _runs_no_code(self, evidence: Evidence) -> bool:
        """An audit only reads the wheels, so it needs neither the GPU nor a container."""
        return not self.gates[evidence.gate].needs.device

    def _failure_counts(self, evidence: Evidence, settings: str) -> bool:
        same_test = evidence.policy == self.policy_digest or evidence.settings == settings
        return evidence.result.outcome == "fail" and same_test and not self.is_stand_in(evidence)

    def _objection(self, attempt: Attempt) -> Ruling | None:
        evidence, result = attempt.evidence, attempt.evidence.result
        if self.is_stand_in(evidence):
            return (
                "stand-in",
                f"{result.outcome} on {evidence.machine.device}, but only {self.state.device} counts",
            )
        if stale := self._staleness(evidence):
            return "stale", f"{stale} ({result.outcome}: {result.reason})"
        if result.outcome == "pass" and (distrust := self._distrust(attempt)):
            return "untrusted", distrust
        return None

    def _staleness(self, evidence: Evidence) -> str | None:
        if self.commit and evidence.commit != self.commit:
            return f"ran at another commit, {evidence.commit[:10]}"
        if evidence.dirty:
            return "ran on a dirty tree"
        if evidence.policy != self.policy_digest:
            return "ran under another policy"
        if evidence.result.outcome != "pass":
            return None
        gate, inputs = self.gates[evidence.gate], evidence.result.inputs
        for name, pinned in gate.pins().items():
            if inputs.get(name) != pinned:
                return f"used another {name}, {inputs.get(name)}, where the policy pins {pinned}"
        earlier = self.earlier.digests(evidence.variant) if self.earlier else ""
        if earlier and gate.needs.last_release and inputs.get("earlier wheels") != earlier:
            return "was not compared with the last release, which must be in releases/ where the gate runs"
        build = evidence.build
        if not build or (build.wheels, build.commit, build.dirty) != (
            evidence.wheels,
            evidence.commit,
            False,
        ):
            return "ran on wheels with no record of a clean build at this commit"
        return None

    def _distrust(self, attempt: Attempt) -> str | None:
        evidence, channel = attempt.evidence, self.policy.channels[self.channel]
        if unsigned := self._signature_problem(attempt.signers):
            return unsigned
        logs = (log for log in self.state.evidence.logs if not self._signature_problem(log.signers))
        if not any(log.entries.get(attempt.path) == attempt.digest for log in logs):
            return f"no trusted log lists this pass. Copy all of evidence/{self.target}/, or run it again"
        if channel.container_build and not (evidence.build and ENGINES[evidence.build.engine].contained):
            return f"the gate saw a host build, and {self.channel} needs a container build"
        contained = ENGINES[evidence.machine.engine].contained
        if channel.container_gates and not contained and not self._runs_no_code(evidence):
            return f"ran on the host, and {self.channel} needs gates to run in a container"
        return None

    def _signature_problem(self, signers: frozenset[str]) -> str | None:
        if not self.policy.needs_signatures(self.channel):
            return None
        known = {name: key for name, key in self.policy.keys.items() if key.public in signers}
        if any(key.vouches_for(self.state.device) for key in known.values()):
            return None
        if known:
            return f"signed by {', '.join(known)}, a key for another target"
        if signers:
            return f"signed by an unknown key, {min(signers)[:16]}, that is not in the policy"
        return f"not signed, and {self.channel} needs a signature. Set KERNELGATE_SIGNING_KEY on the runner"

    def _notes(self, attempts: tuple[Attempt, ...], settings: str) -> tuple[str, ...]:
        """What the other attempts found, so that a pass never hides them."""
        own = [attempt.evidence for attempt in attempts if not self.is_stand_in(attempt.evidence)]
        others = [attempt.evidence for attempt in attempts if self.is_stand_in(attempt.evidence)]
        failed = [evidence for evidence in own if evidence.result.outcome == "fail"]
        counts = {
            "inconclusive": sum(evidence.result.outcome == "inconclusive" for evidence in own),
            "failed": sum(self._failure_counts(evidence, settings) for evidence in failed),
            "failed under other settings": sum(not self._failure_counts(it, settings) for it in failed),
            "passed on a stand-in": sum(evidence.result.outcome == "pass" for evidence in others),
            "did not pass on a stand-in": sum(evidence.result.outcome != "pass" for evidence in others),
        }
        if len(attempts) == 1:
            return ()
        return (f"{len(attempts)} attempts", *(f"{count} {what}" for what, count in counts.items() if count))


def _order(attempt: Attempt) -> tuple[float, bool, str]:
    """Of two attempts that ended together, the failure is taken as the later."""
    evidence = attempt.evidence
    return evidence.finished.timestamp(), evidence.result.outcome == "fail", attempt.path
