"""Judges one gate on one build. Pure: nothing here reads a file or a clock.

Doubt always counts against the release: a failure stands whoever signed it and at whatever commit, while a
pass must meet every condition.
"""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kernelgate.config.architecture import Architecture
from kernelgate.config.devices import Device
from kernelgate.config.gates import Gate
from kernelgate.config.policy import Policy, Waiver, digest_of
from kernelgate.config.variants import LockId, Variant
from kernelgate.evidence.attempts import SHORT, Attempt, build_folder, gate_of, short_digest
from kernelgate.evidence.code import holds
from kernelgate.evidence.keys import KEY_VARIABLE
from kernelgate.evidence.records import ENVIRONMENT, Evidence
from kernelgate.evidence.software import mismatch
from kernelgate.sandbox.engines import ENGINES
from kernelgate.verdict.candidate import Built, TargetState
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
    waivable: tuple[str, ...] = ()  # the short digests of the attempts that block it until they are waived

    @property
    def waiver_entries(self) -> list[str]:
        """For the policy's `waivers`. The reason is the user's to give."""
        return [f'- {{attempt: "{digest}", reason: ""}}' for digest in self.waivable]


@dataclass(frozen=True)
class Waived:
    """An attempt that would have blocked a build."""

    waiver: Waiver
    path: str  # within evidence/TARGET/
    finding: str

    @property
    def gate(self) -> str:
        return gate_of(self.path)


@dataclass(frozen=True)
class Judge:
    """What a channel asks of one target's evidence from one of its devices."""

    policy: Policy
    policy_digest: str
    channel: str
    commit: str | None
    target: str
    state: TargetState
    earlier: Release | None  # the target's last release
    gates: dict[str, Gate]
    device: Device

    @property
    def audit_only(self) -> bool:
        chip = self.device.architecture
        return chip is not None and chip.device_name in self.policy.channels[self.channel].audit_only

    @property
    def build_command(self) -> str:
        return (
            f"kernelgate build {self.target}"
            + " --verify" * self.policy.channels[self.channel].verified_build
        )

    def cells(self, variant: Variant | None) -> tuple[Cell, ...]:
        """One for each gate, and one for each former gate that still has a wrong result against this code."""
        paths = [*(attempt.path for attempt in self.state.evidence.attempts), *self.state.evidence.wrong]
        former = (self.cell(variant, gate) for gate in sorted(set(map(gate_of, paths)) - self.gates.keys()))
        cells = [*(self.cell(variant, gate) for gate in self.gates), *(it for it in former if it.waivable)]
        return tuple(filter(self._is_asked_for, cells))

    def _is_asked_for(self, cell: Cell) -> bool:
        """An architecture that ships with only an audit needs no run. One that failed there blocks all the same."""
        return (
            not self.audit_only or cell.state in ("fail", "damaged") or not self.gates[cell.gate].needs.device
        )

    def cell(self, variant: Variant | None, gate: str) -> Cell:
        run = f"kernelgate gate {self.target}" + f" {gate}" * (gate in self.gates)
        again = f"{self.build_command} && {run}"
        if variant is None or (built := self.state.builds.get(variant)) is None:
            return Cell(gate, "missing", "not built", again)

        related = [it for it in self._related(variant, built) if it.evidence.gate == gate]
        own = tuple(attempt for attempt in related if attempt.path.startswith(_home(variant, built)))
        if damaged := self._damage(variant, built, gate):
            return replace(damaged, attempts=own)
        if wrong := [it for it in related if self._lasts(it.evidence) and not self._is_waived(it)]:
            reason = wrong[0].evidence.result.reason
            if wrong[0] not in own:
                seen = wrong[0].evidence
                reason += f" (the same code, in the {seen.variant.label} build of {seen.commit[:10]})"
            reason += ". No later pass erases a wrong result, so mend the code and commit it first"
            digests = tuple(attempt.digest[:SHORT] for attempt in wrong)
            return Cell(gate, "fail", reason, again, tuple(related), wrong[0], self._notes(related), digests)
        attempts = [attempt for attempt in own if not self._is_waived(attempt)]
        if not attempts or gate not in self.gates:
            if own:
                return Cell(gate, "missing", "every attempt on these wheels is waived", run, own)
            if (variant, gate) in self.state.evidence.superseded:
                return Cell(gate, "stale", "the evidence is for other wheels than those in dist/", run)
            return Cell(gate, "missing", "never run on these wheels", run)
        shown, (state, reason) = self._decide(attempts)
        notes = (*shown.evidence.result.notes, *self._notes(own))
        if state == "fail" and shown.evidence.result.incorrect:  # an audit, which would only find it again
            return Cell(gate, state, f"{reason}. Mend that and commit it first", again, own, shown, notes)
        return Cell(gate, state, reason, None if state == "pass" else run, own, shown, notes)

    def waived(self, variant: Variant | None) -> tuple[Waived, ...]:
        if variant is None or (built := self.state.builds.get(variant)) is None:
            return ()
        findings = {
            it.path: it.evidence.result.reason for it in self._related(variant, built) if self._is_waived(it)
        }
        findings |= {path: f"the file {problem}" for path, problem in self._damaged(variant, built).items()}
        return tuple(
            Waived(waiver, path, finding)
            for path, finding in findings.items()
            if (digest := short_digest(path)) and (waiver := self.policy.waiver_for(digest))
        )

    def _concerns(self, variant: Variant, built: Built, path: str) -> bool:
        """Whether that attempt ran on these wheels, or had a wrong result from code that they hold."""
        code = self.state.evidence.wrong.get(path)
        return path.startswith(_home(variant, built)) or bool(code and holds(built.files, code))

    def _related(self, variant: Variant, built: Built) -> list[Attempt]:
        """Without the runs on the variant's other devices, which have cells of their own."""
        others = {it.capability for it in self.state.devices_of(variant) if it != self.device}
        found = (
            it
            for it in self.state.evidence.attempts
            if self._concerns(variant, built, it.path)
            and (it.evidence.machine.capability not in others or self._runs_no_code(it.evidence))
        )
        return sorted(found, key=_order)

    def _damaged(self, variant: Variant, built: Built) -> dict[str, str]:
        return {
            path: it
            for path, it in self.state.evidence.damaged.items()
            if self._concerns(variant, built, path)
        }

    def _damage(self, variant: Variant, built: Built, gate: str) -> Cell | None:
        run = f"kernelgate gate {self.target}"
        if away := self.state.evidence.away:  # removing it could lose a wrong result, so that is not the fix
            path = min(away)
            reason = f"evidence/{self.target}/{path} {self.state.evidence.damaged[path]}"
            fetch = " && ".join(dict.fromkeys(away.values()))
            return Cell(gate, "damaged", f"{reason}. Remove the folder only if that machine is gone", fetch)
        # A log, or an unfinished run, could have been about any gate.
        general = {path: it for path, it in self.state.evidence.damaged.items() if path.count("/") < 2}
        mine = {path: it for path, it in self._damaged(variant, built).items() if gate_of(path) == gate}
        found = [
            (f"evidence/{self.target}/{path}", problem, digest)
            for path, problem in (general | mine).items()
            if not ((digest := short_digest(path)) and self.policy.waiver_for(digest))
        ]
        if not found:
            return None
        # All at once, since each round of waivers takes a commit, and so every gate again.
        reason = f"{found[0][0]} {found[0][1]}" + f" (and {len(found) - 1} more)" * (len(found) > 1)
        reason += ". Restore it from the machine that ran it"
        waivable = tuple(dict.fromkeys(digest for _, _, digest in found if digest))
        if strays := [file for file, _, digest in found if digest is None]:
            fix = f"rm -r {shlex.join(strays)} && {run}"
            return Cell(gate, "damaged", f"{reason}, or else remove it", fix, waivable=waivable)
        return Cell(gate, "damaged", reason, waivable=waivable)

    def _is_waived(self, attempt: Attempt) -> bool:
        return attempt.evidence.result.outcome == "fail" and bool(self.policy.waiver_for(attempt.digest))

    def _decide(self, attempts: list[Attempt]) -> tuple[Attempt, Ruling]:
        """Where no wrong result stands, a failure is one of speed or of an audit, and a later pass ends it."""
        passes = [it for it in attempts if it.evidence.result.outcome == "pass" and not self._objection(it)]
        for attempt in reversed(attempts):
            counts = self._is_failure(attempt.evidence) and self._same_test(attempt.evidence)
            if counts and not any(_is_later(it, attempt) for it in passes):
                reason, last = attempt.evidence.result.reason, attempts[-1]
                if _is_later(last, attempt):  # or running again would seem to change nothing
                    _, obstacle = self._objection(last) or (None, last.evidence.result.reason)
                    reason += f". The latest attempt does not end that: {obstacle}"
                return attempt, ("fail", reason)
        if passes:
            return passes[-1], ("pass", passes[-1].evidence.result.reason)
        own = [attempt for attempt in attempts if not self.is_stand_in(attempt.evidence)]
        latest = (own or attempts)[-1]
        return latest, self._objection(latest) or ("inconclusive", latest.evidence.result.reason)

    def is_stand_in(self, evidence: Evidence) -> bool:
        if self._runs_no_code(evidence):
            return False
        wanted = self.device.target is not None or self.device.matches(evidence.wanted_capability)
        return not (wanted and self.device.matches(evidence.machine.capability))

    def _runs_no_code(self, evidence: Evidence) -> bool:
        """An audit only reads the wheels, so it needs neither the GPU nor a container."""
        gate = self.policy.gates.get(evidence.gate)
        if evidence.follows is not None and evidence.result.incorrect and (evidence.code or gate is None):
            return evidence.code is None  # the gate may have been renamed, or its name reused
        return gate is not None and not gate.needs.device

    def _wrong_software(self, evidence: Evidence) -> str | None:
        if self._runs_no_code(evidence):
            return None
        return mismatch(evidence.machine, evidence.python, evidence.torch or evidence.wanted_torch)

    def _is_failure(self, evidence: Evidence) -> bool:
        """Of committed work, on the hardware and the software that the wheels are for."""
        excused = evidence.dirty or self.is_stand_in(evidence) or self._wrong_software(evidence)
        return evidence.result.outcome == "fail" and not excused

    def _same_test(self, evidence: Evidence) -> bool:
        gate = self.gates.get(evidence.gate)
        return evidence.policy == self.policy_digest or bool(gate and evidence.settings == digest_of(gate))

    def _lasts(self, evidence: Evidence) -> bool:
        """Whether this is a wrong result, which only other code or a waiver ends."""
        if not (evidence.result.incorrect and self._is_failure(evidence)) or self._runs_no_code(evidence):
            return False
        # For kernelgate 0.1.0 other settings ended it too, and the releases that it made must still verify.
        return self._same_test(evidence) or any(
            it.evidence.follows is not None for it in self.state.evidence.attempts
        )

    def _objection(self, attempt: Attempt) -> Ruling | None:
        evidence, result = attempt.evidence, attempt.evidence.result
        if self.is_stand_in(evidence):
            return (
                "stand-in",
                f"{result.outcome} on {evidence.machine.device}, but only {self.device} counts",
            )
        if stale := self._staleness(evidence):
            return "stale", f"{stale} ({result.outcome}: {result.reason})"
        if software := self._wrong_software(evidence):
            return "inconclusive", software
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
        # On a host, its own Python may stand in for the lock, as for any gate.
        if gate.needs.environment and (ENVIRONMENT in inputs or ENGINES[evidence.machine.engine].contained):
            which = LockId(gate.needs.environment, evidence.python, evidence.torch)
            if inputs.get(ENVIRONMENT, "") != self.state.locks.get(which):
                return f"its servers ran in other packages than those of {which.path}"
        earlier = self.earlier.digests(evidence.variant) if self.earlier else ""
        if self.earlier and earlier and gate.needs.last_release and inputs.get("earlier wheels") != earlier:
            return (
                f"was not compared with the last release. Where the gate runs, releases/{self.earlier.name} "
                "must be present, and a clone must have the same tags as this one"
            )
        build = evidence.build
        if not build or (build.wheels, build.commit, build.dirty) != (
            evidence.wheels,
            evidence.commit,
            False,
        ):
            return "ran on wheels with no record of a clean build at this commit"
        # Neither a release's matrix nor its build.json is signed, so both are held to what the gate saw.
        chips = {Architecture.parse(name).capability for name in build.architectures}
        devices = {it.capability for it in self.state.devices_of(evidence.variant) if it.is_gpu}
        if (chips or self.device.target) and chips != devices:
            return "ran on wheels that were built for other architectures than the matrix names"
        if (built := self.state.builds.get(evidence.variant)) and build.sdists != built.sdists:
            return "saw a build with another sdist than the one in dist/"
        return None

    def _distrust(self, attempt: Attempt) -> str | None:
        evidence, channel = attempt.evidence, self.policy.channels[self.channel]
        devices = self.state.devices if self._runs_no_code(evidence) else [self.device]
        if unsigned := self._signature_problem(attempt.signers, devices):
            return unsigned
        logs = (log for log in self.state.evidence.logs if not self._signature_problem(log.signers, devices))
        if not any(log.entries.get(attempt.path) == attempt.digest for log in logs):
            return f"no trusted log lists this pass. Copy all of evidence/{self.target}/, or run it again"
        if channel.container_build and not (evidence.build and ENGINES[evidence.build.engine].contained):
            return f"the gate saw a host build, and {self.channel} needs a container build"
        if channel.verified_build and not (evidence.build and evidence.build.verified):
            return f"the gate saw a build without --verify, and {self.channel} needs one with it"
        contained = ENGINES[evidence.machine.engine].contained
        if channel.container_gates and not contained and not self._runs_no_code(evidence):
            return f"ran on the host, and {self.channel} needs gates to run in a container"
        return None

    def _signature_problem(self, signers: frozenset[str], devices: list[Device]) -> str | None:
        if not self.policy.needs_signatures(self.channel):
            return None
        known = {name: key for name, key in self.policy.keys.items() if key.public in signers}
        if any(key.vouches_for(device) for key in known.values() for device in devices):
            return None
        fix = (
            f"Set {KEY_VARIABLE} on the runner to a key that the policy's `keys` list for {self.device.name}"
        )
        if known:
            return f"signed by {', '.join(known)}, a key for another {'GPU' if self.device.target else 'target'}. {fix}"
        if signers:
            return f"signed by an unknown key, {min(signers)[:16]}, that is not in the policy. {fix}"
        return f"not signed, and {self.channel} needs a signature. {fix}"

    def _notes(self, attempts: Sequence[Attempt]) -> tuple[str, ...]:
        """What the other attempts found, so that a pass never hides them."""
        if len(attempts) == 1:
            return ()
        counts = Counter(map(self._note, attempts))
        return (f"{len(attempts)} attempts", *(f"{count} {note}" for note, count in counts.items() if note))

    def _note(self, attempt: Attempt) -> str | None:
        evidence, outcome = attempt.evidence, attempt.evidence.result.outcome
        if self.is_stand_in(evidence):
            return "passed on a stand-in" if outcome == "pass" else "did not pass on a stand-in"
        if outcome == "pass":
            return None
        if outcome == "inconclusive" or self._wrong_software(evidence):
            return "inconclusive"
        if evidence.dirty:
            return "failed on uncommitted work"
        if self._is_waived(attempt):
            return "failed and waived"
        return (
            "failed" if self._lasts(evidence) or self._same_test(evidence) else "failed under other settings"
        )


def _home(variant: Variant, built: Built) -> str:
    return build_folder(variant, built.wheels) + "/"


def _is_later(attempt: Attempt, other: Attempt) -> bool:
    """By the log. Of two attempts from machines that had not seen each other's, neither is the later."""
    if attempt.evidence.follows is not None:
        return other.digest[:SHORT] in attempt.evidence.follows
    return other.evidence.follows is None and attempt.evidence.finished > other.evidence.finished


def _order(attempt: Attempt) -> tuple[int, float, str]:
    """Oldest first. The clock orders only what the log does not."""
    follows = attempt.evidence.follows
    return -1 if follows is None else len(follows), attempt.evidence.finished.timestamp(), attempt.path
