"""Probes one call after another in child processes, and tells a kernel's crash or hang from a lack of time."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf

from kernelgate.gates.child.checks import describe_exit
from kernelgate.gates.kinds.hunt.confirmation import CannotConfirm, Suspect, confirm, try_deferred
from kernelgate.gates.kinds.hunt.preloading import lazy_modules, preload, preload_without_cuda
from kernelgate.gates.kinds.hunt.recording import Recording
from kernelgate.gates.kinds.hunt.report import Finding, Report
from kernelgate.gates.probes.clock import unloaded_time
from kernelgate.gates.probes.findings import MEASURING, OUT_OF_TIME, Outcome, Starting, Trial
from kernelgate.gates.probes.processes import Child, ChildError, Send
from kernelgate.gates.probes.subject import Examination
from kernelgate.gates.probes.table import Probe, examine
from kernelgate.progress import SECONDS_BETWEEN_LINES

CONFIRMING_SECONDS = 15  # past the budget, in which a last finding may be confirmed
TRIAL_SECONDS = 20  # after which a small trial has hung, or so many times what measuring the call took
MEASURING_SECONDS = 60  # that loading and measuring a call may take, whatever its share
MOST_RESTARTS = 12  # for one call


@dataclass
class _Task:
    """One call's probes."""

    recording: Recording
    waiting: dict[str, Probe]  # those still to run, in order
    stop: float
    add: Callable[[Outcome], None]  # to the report
    fatal: set[str] = field(default_factory=set)  # the keys of work that has ended a process
    deferred: dict[str, Trial] = field(default_factory=dict)  # by probe

    def take_current(self) -> str:
        del self.waiting[name := next(iter(self.waiting))]
        return name

    def give_up(self, reason: str, probes: Iterable[str]) -> None:
        for name in probes:
            self.add(
                Outcome(name, cut_short=reason) if reason == OUT_OF_TIME else Outcome(name, skipped=[reason])
            )


@dataclass(frozen=True)
class _Imported:
    modules: list[str]


class Supervisor:
    def __init__(self, report: Report, deadline: float, on_finding: Callable[[Finding], None]) -> None:
        self.report, self.deadline, self.on_finding = report, deadline, on_finding
        self.shown = time.monotonic()
        self.tried_deferred: set[tuple[str, str]] = set()  # by function and probe
        calls = [call for some in report.recorded.calls.values() for call in some]
        # Loaded ahead of the next child, if there is one.
        self.to_preload = [*dict.fromkeys(call.module for call in calls), *report.recorded.modules]
        functions = len(report.recorded.calls)
        print(f"probing {len(calls)} calls of {functions} functions", file=sys.stderr, flush=True)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def probe(
        self, recording: Recording, probes: Mapping[str, Probe], seconds: float, costly: bool = False
    ) -> None:
        """In one child, and in another after each fault or crash, which may have damaged the last."""
        function, report = recording.function, self.report
        waiting = {name: probe for name, probe in probes.items() if name not in report.faulty(function)}
        add = partial(report.add_part if costly else report.add, function)
        self._preload()  # which is not to come out of this call's share
        task = _Task(recording, waiting, time.monotonic() + seconds, add)
        report.probed_calls.add(recording.file)
        for _ in range(MOST_RESTARTS):
            if task.waiting and self.seconds_left > 0:
                self._run_child(task)
        task.give_up(OUT_OF_TIME if self.seconds_left <= 0 else "its trials kept crashing", task.waiting)
        for probe, trial in task.deferred.items():
            self._try_deferred(recording, probe, trial)
        self._show_progress()

    def _show_progress(self) -> None:
        if time.monotonic() - self.shown >= SECONDS_BETWEEN_LINES:
            self.shown, left = time.monotonic(), max(0, self.seconds_left)
            print(f"  {self.report.summary()}, {left:.0f} s left", file=sys.stderr, flush=True)

    def _preload(self) -> None:
        recorded = self.report.recorded
        (preload_without_cuda if recorded.loaded_driver else preload)(self.to_preload, recorded.variables)
        self.to_preload = []

    def _run_child(self, task: _Task) -> None:
        self._preload()
        faulty = self.report.faulty(task.recording.function)
        examination = Examination(fatal=task.fatal, faulty=faulty, release=self.report.plan.release)
        with Child(partial(_examine, task, examination)) as child:
            last, trouble = self._follow(child, task)
        if not (trouble and task.waiting):
            return
        if last == MEASURING or last.key in task.fatal:
            task.give_up(
                trouble if trouble == OUT_OF_TIME else f"when the call is made again, {trouble}", task.waiting
            )
            task.waiting = {}
            return
        task.fatal.add(last.key)
        if last.trial and (child.crashed or child.hung):
            sentence, timeout = last.trial.sentence(trouble), child.timeout if child.hung else inf
            self._judge(Suspect(task.recording, task.take_current(), last.trial, sentence, timeout))
        elif last.trial or child.late:
            task.give_up(trouble, [task.take_current()])

    def _follow(self, child: Child, task: _Task) -> tuple[Starting, str | None]:
        """What it was last doing, and how it ended if that was early."""
        last, started, timeout = MEASURING, unloaded_time(child.process.pid), 0.0
        child.deadline = min(self.deadline, max(task.stop, time.monotonic() + MEASURING_SECONDS))
        child.while_waiting = self._show_progress  # one large trial may take minutes
        try:
            for message in child:
                if isinstance(message, Starting) and message != MEASURING:
                    last = message
                    timeout = timeout or TRIAL_SECONDS * max(1, unloaded_time(child.process.pid) - started)
                    self._set_limits(child, task, message.trial, timeout)
                    self._show_progress()
                elif isinstance(message, Outcome):
                    self._note(task, message)
                elif isinstance(message, _Imported):
                    self.to_preload = message.modules
        except ChildError as error:
            return Starting(last.key), f"it raises {error}"
        if child.hung:
            return last, f"it does not return in {timeout:.0f} s"
        if child.late:
            return last, OUT_OF_TIME
        return last, None if child.finished else describe_exit("the process", child.exit_code)

    def _set_limits(self, child: Child, task: _Task, trial: Trial | None, timeout: float) -> None:
        """Only a small trial on the CPU can be said to hang. On a GPU, a new size may take minutes to compile."""
        if trial and not trial.large and task.recording.device == "cpu":
            child.timeout, child.deadline = timeout, self.deadline
        else:
            child.timeout = inf
            child.deadline = min(self.deadline, max(task.stop, time.monotonic()) + TRIAL_SECONDS)

    def _note(self, task: _Task, outcome: Outcome) -> None:
        del task.waiting[outcome.probe]
        task.add(outcome)
        if outcome.trial and outcome.fault:
            self._judge(Suspect(task.recording, outcome.probe, outcome.trial, outcome.fault))
        elif outcome.deferred:
            task.deferred[outcome.probe] = outcome.deferred

    def _try_deferred(self, recording: Recording, probe: str, trial: Trial) -> None:
        """Once for each function, since it takes a process."""
        if (recording.function, probe) in self.tried_deferred or self.seconds_left <= 0:
            return
        self.tried_deferred.add((recording.function, probe))
        self._preload()
        deadline = min(self.deadline, time.monotonic() + MEASURING_SECONDS)
        outcome = try_deferred(recording, probe, trial, deadline)
        self.report.add_part(recording.function, outcome)
        if outcome.fault:
            self._judge(Suspect(recording, probe, trial, outcome.fault))

    def _judge(self, suspect: Suspect) -> None:
        function, probe, report = suspect.recording.function, suspect.probe, self.report
        try:
            script = confirm(suspect, self.deadline + CONFIRMING_SECONDS)
        except CannotConfirm as obstacle:
            report.unconfirmed[function, probe] = f"{suspect.sentence} {obstacle}"
            return
        if script is None:
            reason = f"one trial failed, but not again in a fresh process ({suspect.sentence.rstrip('.')})"
            report.add_part(function, Outcome(probe, skipped=[reason]))
            return
        allowed = report.plan.settings.allowance(f"{function}: {probe}")
        report.findings.append(finding := Finding(function, probe, suspect.sentence, script, allowed))
        self.on_finding(finding)


def _examine(task: _Task, examination: Examination, send: Send) -> None:
    examination.announce = send
    call = task.recording.load()
    for outcome in examine(call, None, task.stop - time.monotonic(), examination, task.waiting):
        send(outcome)
        if outcome.fault:
            break
    send(_Imported(lazy_modules()))
