"""The call that is being probed: its usual results and its noise, and the means to try an experiment on it."""

import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import torch

from kernelgate.gates.probes import noise
from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.clock import unloaded_time
from kernelgate.gates.probes.differences import Difference
from kernelgate.gates.probes.findings import Fault, NotApplicable, Outcome, OutOfTime, Starting, Step, Trial
from kernelgate.gates.probes.guards import Poison, finite_poison, guarded_call, nan_poison
from kernelgate.gates.probes.standalone import (
    Function,
    Tensors,
    Tolerance,
    changed_among,
    copied,
    difference,
    is_launch_error,
    is_real,
    results,
    run,
    seeded,
    uniform,
)
from kernelgate.gates.probes.watching import watched

T = TypeVar("T")
Excuse = Callable[[], str | None]  # takes a second look at a fault, and may say why it is none
SLOW = 0.1  # seconds. A call that takes longer is repeated less often
OVERTIME = 20  # seconds past its probe's share, in which a trial of many calls may end
_SCRATCH = re.compile(r"(?i)workspace|scratch")  # an argument so named has contents of no meaning


@dataclass(frozen=True)
class Release:
    """The wheels under test. A hunt with no matrix has none."""

    site: Path  # where they are installed
    other_gpus: tuple[str, ...]  # the capabilities that they are for, without this machine's


@dataclass
class Examination:
    """What all the trials on one call share."""

    announce: Callable[[Starting], None] = lambda starting: None
    fatal: Collection[str] = ()  # the keys of work that has ended an earlier process
    faulty: set[str] = field(default_factory=set)  # the probes whose findings others should not repeat
    release: Release | None = None
    deadline: float = inf  # of the probe that is running
    outcome: Outcome = field(default_factory=lambda: Outcome(""))  # of that probe


class Subject:
    def __init__(
        self, call: Call, examination: Examination, changes: tuple[Step, ...] = (), context: str = ""
    ) -> None:
        """`changes` made this call of the tests' own, and `context` says that in words."""
        self.call, self.examination, self.changes, self.context = call, examination, changes, context
        self.device = call.device
        self.cache: dict[object, Any] = {}  # see `once`
        self.refusal = ""  # why `explore` last gave nothing

        self.first = self._run()
        started = unloaded_time()
        self.want = self._run()
        self.seconds = unloaded_time() - started

        # Names of tensors: the inputs that it writes, the inputs that a probe may alter, and all its results.
        inputs = call.tensors
        self.changed = changed_among(inputs, self.want, inputs)
        self.free = [name for name in inputs if name not in call.held and not _SCRATCH.search(name)]
        self.produced = [name for name in self.want if name not in inputs]
        self.produced += [name for name in self.changed if not _SCRATCH.search(name)]
        if not self.produced:
            raise NotApplicable("it neither returns a tensor nor changes one")

        self.later = [self.want, self._run(), self._run()]
        self.steady = self._all_equal(self.later)
        self.random, self.tolerance = self._measure_noise()

    @property
    def is_quick(self) -> bool:
        return self.seconds < SLOW

    @property
    def seconds_left(self) -> float:
        return self.examination.deadline - time.monotonic()

    def _run(self, seed: int = 0) -> Tensors:
        return run(self.call.function, copied(self.call.tensors), seed)

    def _all_equal(self, runs: list[Tensors]) -> bool:
        return not any(changed_among(self.produced, other, self.want) for other in runs)

    def _measure_noise(self) -> tuple[bool, Tolerance]:
        """Whether it is random, and how far each result may move."""
        function, inputs = self.call.function, self.call.tensors
        draws = _unless_refused(noise.draws_random_numbers, lambda: function(copied(inputs)))
        runs, nudged_runs = list(self.later), []
        if self.is_quick or draws or not self.steady:
            runs += [self._run(seed + 1) for seed in range(8 if self.is_quick else 3)]
        for seed in range(4 if self.is_quick else 1):
            if nudged := _unless_refused(run, function, noise.nudged(inputs, self.free, seed)):
                nudged_runs.append(nudged)
        tolerance = dict(noise.tolerance_for(runs, nudged_runs, self.produced))
        if draws and self._all_equal(runs):  # what it draws seldom matters, or its seed is an argument
            tolerance = dict.fromkeys(tolerance)
        random = bool(draws) or None in tolerance.values()
        for name in self._depending_on_poison(tolerance):  # the memory probe's to report
            del tolerance[name]
        return random, tolerance | {name: (0, 0) for name in self.free if name not in self.changed}

    def _depending_on_poison(self, tolerance: Tolerance) -> list[str]:
        one = _unless_refused(guarded, self.call.function, self.call.tensors, nan_poison())
        other = _unless_refused(guarded, self.call.function, self.call.tensors, finite_poison(0))
        if not (one and other):
            return []
        return [name for name in tolerance if difference(one[0], other[0], {name: tolerance[name]})]

    def trial(self, what: str, experiment: Callable[..., Any], large: bool = False, **settings: Any) -> Trial:
        words = self._in_context(what)
        return Trial(words[:1].upper() + words[1:], self.changes, Step(experiment, settings), large)

    def _in_context(self, what: str) -> str:
        return ", ".join(filter(None, [self.context, what[:1].lower() + what[1:]]))

    def check(
        self,
        what: str,
        experiment: Callable[..., str | None],
        large: bool = False,
        excuses: Sequence[Excuse] = (),
        **settings: Any,
    ) -> bool:
        """Raises `Fault` if the experiment finds one that has no excuse. False if the call was refused."""
        trial, outcome = self.trial(what, experiment, large, **settings), self.examination.outcome
        if outcome.trials:
            self.stop_if_late()
        self.examination.announce(starting := Starting(trial.what, trial))
        call = self.call.function
        if self.device.type == "cpu" and not large:  # only there can it be said to hang
            call = watched(call, partial(self._go_on, starting))
        try:
            fault = experiment(call, self.call.tensors, **settings)
        except OutOfTime:
            raise
        except Exception as error:
            if is_launch_error(error):
                raise Fault(trial, f"it fails with {error}") from None
            self.skip(f"{self._in_context(what)}, it raises {describe(error)}")
            return False
        outcome.trials += 1
        if not fault:
            return True
        for at, excuse in enumerate(excuses):
            reason = self.explore(f"excuse {at} {what}", excuse)
            if reason and self.explore(f"again {what}", partial(self._is_repeatable, trial, fault)):
                self.skip(reason)
                return True
        raise Fault(trial, fault)

    def _go_on(self, starting: Starting) -> None:
        if self.seconds_left < -OVERTIME:
            raise OutOfTime
        self.examination.announce(starting)

    def _is_repeatable(self, trial: Trial, fault: str) -> bool:
        """A race, or damage that the trial has done, could pass for an excuse."""
        step, call = trial.experiment, self.call
        if difference(self._run(), self.want, self.tolerance):
            return False
        again = (
            step.function(call.function, call.tensors, **step.settings)
            for _ in range(3 if self.is_quick else 1)
        )
        return all(it == fault for it in again)

    def explore(self, what: str, work: Callable[[], T]) -> T | None:
        """For inputs that may be invalid, so that not even a crash is a finding. None if the work fails."""
        key = f"exploring: {self._in_context(what)}"
        if key in self.examination.fatal:
            self.refusal = "it crashes"
            return None
        self.examination.announce(Starting(key))
        try:
            return work()
        except Exception as error:
            if is_launch_error(error):
                raise  # the process can launch nothing more
            self.refusal = str(error) if isinstance(error, NotApplicable) else f"it raises {describe(error)}"
            return None

    def derive(
        self, context: str, change: Callable[..., tuple[Function, Tensors]], **settings: Any
    ) -> "Subject | None":
        """The subject that `change` makes of this one, with its own noise."""

        def measure() -> Subject:
            function, tensors = change(self.call.function, self.call.tensors, **settings)
            call = replace(self.call, function=function, tensors=tensors)
            changes = (*self.changes, Step(change, settings))
            return Subject(call, self.examination, changes, self._in_context(context))

        return self.explore(f"{change.__name__} {settings}", measure)

    def skip(self, reason: str) -> None:
        self.examination.outcome.skip(reason)

    def has_time_for(self, what: str, seconds: float) -> bool:
        """If not, the probe counts as cut short, and is run again with any time that others leave."""
        if seconds <= max(self.seconds_left / 2, 1):
            return True
        self.examination.outcome.cut_short = f"{what} would take too much time"
        return False

    def stop_if_late(self) -> None:
        if self.seconds_left < 0:
            raise OutOfTime


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:160].rstrip(".: ")


def _unless_refused(work: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return work(*arguments)
    except Exception as error:
        if is_launch_error(error):
            raise
        return None


def guarded(call: Function, inputs: Tensors, poison: Poison) -> tuple[Tensors, list[Difference]]:
    """The results with poison around every tensor and in every new one, and its stray writes."""
    device = next((x.device for x in inputs.values() if x.is_cuda), torch.device("cpu"))
    returned, given, damage = guarded_call(lambda own: seeded(call, own), copied(inputs), device, poison)
    return {name: y.clone() for name, y in results(returned, given).items()}, damage


def once(find: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Keeps the answer with the subject, for the next probe that asks."""

    @wraps(find)
    def cached(subject: Subject) -> T:
        if find not in subject.cache:
            subject.cache[find] = find(subject)
        answer: T = subject.cache[find]
        return answer

    return cached


@once
def varied(subject: Subject) -> Subject:
    """Inputs such as `torch.ones` look the same however their values are mixed up, so they get other values."""
    inputs = subject.call.tensors
    names = [name for name, x in inputs.items() if name not in subject.changed and _repeats_a_slice(x)]
    if not names:
        return subject
    return subject.derive("", with_varied_values, names=names) or subject


def _repeats_a_slice(x: torch.Tensor) -> bool:
    if not (is_real(x) and x.numel()):
        return False
    return any(size > 1 and bool((x == x.narrow(dim, 0, 1)).all()) for dim, size in enumerate(x.shape))


def with_varied_values(call: Function, inputs: Tensors, names: list[str]) -> tuple[Function, Tensors]:
    other, generator = copied(inputs), torch.Generator().manual_seed(0)
    for name in names:
        x, share = other[name], uniform(other[name], generator).abs() / 4
        other[name] = (x * (1 - share) if x.any() else share).to(x.dtype)
    return call, other
