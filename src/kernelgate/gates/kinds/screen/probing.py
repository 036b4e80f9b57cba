"""Runs the hunt's probes on a screen's candidates, in other processes: they try inputs that may be invalid."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, zip_longest

import torch

from kernelgate.config.gates import ScreenGate
from kernelgate.errors import KernelgateError
from kernelgate.evidence.records import Check, Result
from kernelgate.gates.child import provenance
from kernelgate.gates.child.checks import describe_exit, require, with_checks, with_notes
from kernelgate.gates.child.job import Job
from kernelgate.gates.kinds.screen.case_loading import load_cases
from kernelgate.gates.kinds.screen.probed_call import probed_call
from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.findings import MEASURING, OUT_OF_TIME, Outcome, Starting, Trial
from kernelgate.gates.probes.gpu.health import is_spoilt
from kernelgate.gates.probes.processes import Child, ChildError, Send
from kernelgate.gates.probes.standalone import judged
from kernelgate.gates.probes.subject import Examination, Release
from kernelgate.gates.probes.table import COSTLY_PROBES, examine, probes_for, why_not_repeated
from kernelgate.gates.screen import Case

LEAST_SECONDS = 8  # for a case, even if others then get none
GRACE_SECONDS = 30  # past the budget, and for a process to start
CONFIRMATIONS = 2
Calls = Callable[[str], Call]  # by a case's title


@dataclass
class _Task:
    title: str
    probes: list[str]  # those still to run
    costly: bool = False
    fatal: set[str] = field(default_factory=set)
    faulty: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Source:
    """Gives another process its calls. A fork inherits the cases, and a fresh process makes them again."""

    job: Job
    gate: ScreenGate
    cases: Sequence[Case] | None

    def open(self) -> Calls:
        job, gate, device, cases = self.job, self.gate, torch.device(self.job.device), self.cases
        torch.set_grad_enabled(False)
        if cases is None:
            provenance.hide_rival_plugins(job.site)
            cases = load_cases(gate.cases, gate.options, gate.seed, device, job.site)
        else:
            torch.set_num_threads(1)  # a fork has none of its parent's threads
        gc.freeze()  # so that the search for leaks is quick
        by_title = {case.title: case for case in cases}
        return lambda title: probed_call(by_title[title], gate.seed, device, job.site)


def check_probes(result: Result, cases: Sequence[Case], job: Job, gate: ScreenGate) -> Result:
    return _Probing(cases, job, gate).add_to(result) if gate.probe_seconds else result


def _applies(probe: str, case: Case) -> bool:
    return {"size": not case.sizes, "graph": case.capturable}.get(probe, True)


def _tasks(cases: Sequence[Case], device: torch.device) -> list[_Task]:
    """One case of each claim comes before a second of any. The costly probes come last, once for each claim."""
    by_claim: dict[str, list[Case]] = {}
    for case in cases:
        by_claim.setdefault(case.claim, []).append(case)
    tasks = []
    for case in filter(None, chain.from_iterable(zip_longest(*by_claim.values()))):
        tasks.append(_Task(case.title, [name for name in probes_for(device) if _applies(name, case)]))
    for first, *_ in by_claim.values():
        if _applies("size", first):
            tasks.append(_Task(first.title, list(COSTLY_PROBES), costly=True))
    return tasks


class _Probing:
    def __init__(self, cases: Sequence[Case], job: Job, gate: ScreenGate) -> None:
        self.gate, self.stop = gate, time.monotonic() + gate.probe_seconds
        self.source = _Source(job, gate, None if torch.cuda.is_initialized() else cases)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        self.tasks = _tasks(cases, torch.device(job.device))
        self.outcomes: dict[str, list[Outcome]] = {case.title: [] for case in cases}
        self.checks: list[Check] = []
        self.notes: list[str] = []

    def add_to(self, result: Result) -> Result:
        while self._waiting() and time.monotonic() < self.stop:
            self._run_child()
        trials = {title: sum(it.trials for it in own) for title, own in self.outcomes.items()}
        missed = [title for title, count in trials.items() if not count]
        if missed:
            reasons = [reason for outcome in self.outcomes[missed[0]] for reason in outcome.left_out]
            why = reasons[0] if reasons else "`probe_seconds` ran out"
            self.notes.append(
                f"{len(missed)} of {len(trials)} cases were not probed, such as {missed[0]!r}: {why}"
            )
        if len(missed) < len(trials) and not self.checks:
            reason = f"{sum(trials.values()):,} trials on {len(trials) - len(missed)} of {len(trials)} cases"
            self.checks.append(require("probes", True, reason))
        details = {}
        for title, outcomes in self.outcomes.items():
            not_run = [f"{outcome.probe}: {reason}" for outcome in outcomes for reason in outcome.left_out]
            details[title] = {"trials": trials[title], "not run": not_run}
        return with_notes(with_checks(result, *self.checks, probes=details), *self.notes)

    def _waiting(self) -> list[_Task]:
        return [task for task in self.tasks if task.probes]

    def _child(self, work: Callable[[Send], None], seconds: float) -> Child:
        child = Child(work, fresh=self.source.cases is None)
        child.deadline = time.monotonic() + seconds
        return child

    def _run_child(self) -> None:
        """A fault or a crash may have damaged the process, so another one goes on."""
        forked = self.source.cases is not None
        work = partial(_examine, self.source, self._waiting(), self.stop)
        seconds = GRACE_SECONDS if forked else self.stop + GRACE_SECONDS - time.monotonic()
        with self._child(work, seconds) as child:
            last, trouble = self._follow(child)
        if not (trouble and self._waiting()):
            return
        task = self._waiting()[0]
        if child.late and forked and last == MEASURING:
            # The kernel may be waiting for threads of its own, which a fork lacks.
            self.source = replace(self.source, cases=None)
        elif last == MEASURING or last.key in task.fatal:
            for name in list(task.probes):
                self._note(task, Outcome(name, skipped=[f"when the call is made again, {trouble}"]))
        elif last.trial and child.crashed:
            self._note(task, Outcome(task.probes[0], fault=last.trial.sentence(trouble), trial=last.trial))
        elif last.trial:
            self._note(task, Outcome(task.probes[0], skipped=[last.trial.sentence(trouble)]))
        else:
            task.fatal.add(last.key)

    def _follow(self, child: Child) -> tuple[Starting, str | None]:
        """What it was last doing, and how it ended if that was early."""
        last = MEASURING
        try:
            for message in child:
                if isinstance(message, Outcome):
                    self._note(self._waiting()[0], message)
                    continue
                last = message
                if last != MEASURING:
                    child.deadline = self.stop + GRACE_SECONDS
        except (ChildError, KernelgateError) as error:
            return last, f"it raises {error}"
        if child.finished:
            return last, None
        return last, OUT_OF_TIME if child.late else describe_exit("the process", child.exit_code)

    def _note(self, task: _Task, outcome: Outcome) -> None:
        task.probes.remove(outcome.probe)
        self.outcomes[task.title].append(outcome)
        if outcome.deferred:
            outcome.skip(f"only a hunt makes this trial: {outcome.deferred.what}")
        if not (outcome.fault and outcome.trial):
            return
        if not all(self._happens_again(task.title, outcome.trial) for _ in range(CONFIRMATIONS)):
            outcome.skip(f"one trial failed, but not again in another process ({outcome.fault.rstrip('.')})")
            return
        name = f"{task.title}: {outcome.probe}"
        task.faulty.add(outcome.probe)
        if reason := self.gate.allowance(name):
            self.notes.append(f"{name} is allowed: {reason}")
            return
        self.checks.append(
            require(name, False, f"{outcome.fault} If that is by design, list it under `allow`.")
        )
        for other in self.tasks:  # the cases share their kernels, and one report of a fault is enough
            other.probes = [probe for probe in other.probes if probe != outcome.probe]

    def _happens_again(self, title: str, trial: Trial) -> bool:
        work = partial(_repeat, self.source, title, trial)
        with self._child(work, 4 * GRACE_SECONDS) as child, suppress(ChildError, KernelgateError):
            messages = list(child)
            return any(messages) or (bool(messages) and child.crashed)
        return False


def _examine(source: _Source, tasks: Sequence[_Task], stop: float, send: Send) -> None:
    calls = source.open()
    for done, task in enumerate(tasks):
        if (left := stop - time.monotonic()) <= 0:
            return
        send(MEASURING)
        try:
            call = calls(task.title)
        except Exception as error:
            for name in task.probes:
                send(Outcome(name, skipped=[why_not_repeated(error)]))
            continue
        share = left / max(1, sum(not later.costly for later in tasks[done:]))
        seconds = min(left, max(LEAST_SECONDS, share))
        examination = Examination(
            send, task.fatal, task.faulty, Release(source.job.site, source.job.other_gpus)
        )
        for outcome in examine(
            call, task.probes, seconds, examination, COSTLY_PROBES if task.costly else None
        ):
            send(outcome)
            if outcome.fault:
                return
        if is_spoilt():
            return


def _repeat(source: _Source, title: str, trial: Trial, send: Send) -> None:
    call = source.open()(title)
    function, tensors = trial.apply_changes(call.function, call.tensors)
    send(None)  # a crash from here on is the trial's
    send(judged(trial.experiment.function, function, tensors, **trial.experiment.settings))
