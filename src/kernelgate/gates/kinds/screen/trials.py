"""One case's trials: the candidate against the reference, on one set of inputs after another."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from kernelgate.errors import BadInput
from kernelgate.gates.child.checks import require
from kernelgate.gates.kinds.screen.case_loading import (
    as_bad_input,
    make_inputs,
    wait_for,
    with_autograd_if_needed,
)
from kernelgate.gates.kinds.screen.comparison import Comparison
from kernelgate.gates.kinds.screen.sides import (
    Arguments,
    Call,
    Candidate,
    GuardedArguments,
    Reference,
    Tensors,
    changes,
    has_large,
    inputs_alias_weights,
)
from kernelgate.gates.kinds.screen.special_values import Mixture, mixtures
from kernelgate.gates.kinds.screen.tolerance import Tolerance, Trial
from kernelgate.gates.kinds.screen.wheel_code import runs_wheel_code
from kernelgate.gates.probes.blocks import blocks, checksum
from kernelgate.gates.probes.copies import copy_arguments, copy_named, spans_in
from kernelgate.gates.probes.differences import Difference, first_fault, same_bits, widened
from kernelgate.gates.probes.guards import GuardedAllocations, finite_poison, nan_poison
from kernelgate.gates.screen import Case

LATE_TRIALS = 4  # that are run once more, with inputs that the previous kernel is still writing
PLAIN_TRIALS = 4  # that are run once more, as a user would call the candidate
FIRST = "in its first call"
Sizes = Mapping[str, int]


@dataclass
class Tally:
    name: str  # of its check
    tried: int = 0
    right: int = 0
    first_fault: str | None = None

    def count(self, trial: str, fault: str | None) -> None:
        self.tried += 1
        self.right += fault is None
        if fault and not self.first_fault:
            self.first_fault = f"{trial}: {fault}"


@dataclass
class _Roles:
    """What the trials have learnt of the arguments."""

    weights_vary: bool = False  # the reference changes one, or an input is a view of one
    # Positions of those that the candidate returns, and the reference ignores.
    outputs: list[int] = field(default_factory=list)
    first_call: list[Difference] = field(default_factory=list)  # which cannot be made again


class StartAgain(Exception):
    """An argument has another role than it seemed to."""


def try_case(
    case: Case, count: int, allocations: GuardedAllocations, site: Path, then: Callable[["Trials"], None]
) -> "Trials":
    """`then` makes further trials, if the ordinary ones were right."""
    roles = _Roles()

    def attempt() -> Trials:
        trials = Trials(replace(case, scratch=(*case.scratch, *roles.outputs)), allocations, site, roles)
        trials.run(count)
        if not trials.ordinary.first_fault:
            then(trials)
        return trials

    while True:
        try:
            return with_autograd_if_needed(attempt)
        except StartAgain:
            pass


class Trials:
    def __init__(self, case: Case, allocations: GuardedAllocations, site: Path, roles: _Roles) -> None:
        self.case, self.allocations, self.site, self.roles = case, allocations, site, roles
        self.device, self.autograd = allocations.device, torch.is_grad_enabled()
        self.ordinary = Tally(case.title)
        self.special, self.sized = Tally(f"{case.title}: special values"), Tally(f"{case.title}: sizes")
        self.tolerance = Tolerance(case, site)
        self.late = 0
        self.result_changed = False  # whether the expected result ever moved with the input
        self.unexplained_nan = False  # whether the reference made a NaN of finite inputs
        self.empty = False  # whether an input or every result has no values, which may explain either
        self.previous: dict[str, int] = {}  # checksums of the last expected results
        self.candidates: dict[object, Candidate] = {}  # by the layout of the inputs, which is usually one
        self.earlier: dict[object, list[torch.Tensor]] = {}

        self.waiting = [self.inputs_at(None)]  # until the first trial takes them
        first = self.waiting[0]
        self.shapes, self.mixtures = [list(x.shape) for x in first], self.mixtures_for(first)
        self.has_16_bit_input = any(x.is_floating_point() and x.itemsize <= 2 for x in first)
        if unknown := set(case.scratch) - set(range(len(first) + len(case.weights))):
            raise BadInput(f"`scratch` of {case.title} lists {unknown}. Give arguments' positions, from 0.")
        arguments = Arguments.of(case, first, roles.weights_vary)
        self._weights_vary_if(inputs_alias_weights(arguments))
        self.reference = Reference(case, arguments.fixed, self.device, site)
        self.fixed = GuardedArguments(case, arguments.fixed, self.device)

    def run(self, count: int) -> None:
        for number in range(count):
            fault = self.trial(number, Trial(self.new_inputs()), last=number == count - 1)
            self.count(self.ordinary, f"input {number}", fault)
        self.try_mixtures(self.mixtures, self.new_inputs, count)
        self.candidates.clear()
        self.earlier.clear()  # other sizes get no graph, and so no late inputs

    def try_mixtures(
        self, special: Sequence[Mixture], make: Callable[[], list[torch.Tensor]], first: int, where: str = ""
    ) -> None:
        def mixed(mixture: Mixture) -> Trial:
            inputs = copy_arguments(make())  # the case may hand out the same tensor again
            mixture.mix_into(inputs)
            return Trial(inputs, special=True, masked_rows=mixture.masked_rows)

        for number, mixture in enumerate(special, first):
            fault = self.trial(number, mixed(mixture), last=mixture is special[-1])
            self.count(self.special, mixture.name + where, fault)

    def count(self, tally: Tally, trial: str, fault: str | None) -> None:
        if fault and not tally.first_fault:
            self._weights_vary_if(self.reference.changed_its_weights())
            require(tally.name, False, f"{trial}: {fault}")  # puts it on disk: the next trial may hang
        tally.count(trial, fault)

    def runs_wheel_code(self) -> bool:
        arguments = [*copy_named(self.varying(self.new_inputs())).values(), *self.fixed.values.values()]
        with torch.set_grad_enabled(self.autograd):
            ran = runs_wheel_code(self.case, arguments, self.site)
        wait_for(self.device)
        return ran

    def mixtures_for(self, inputs: Sequence[torch.Tensor]) -> list[Mixture]:
        if not self.case.special_values:
            return []
        if not any(x.is_floating_point() or x.is_complex() for x in inputs):
            raise BadInput(f"{self.case.title} has no floating-point input. Leave `special_values` out.")
        with as_bad_input(f"`special_values` of {self.case.title}", self.site):
            return list(mixtures(inputs, self.case.special_values))

    def inputs_at(self, sizes: Sizes | None) -> list[torch.Tensor]:
        with as_bad_input(f"`inputs` of {self.case.title}", self.site):
            return make_inputs(self.case, self.device, sizes)

    def new_inputs(self) -> list[torch.Tensor]:
        inputs = self.waiting.pop() if self.waiting else self.inputs_at(None)
        if (now := [list(x.shape) for x in inputs]) != self.shapes:
            raise BadInput(
                f"The inputs of {self.case.title} had the shapes {self.shapes}, then {now}. "
                "Make a case for each, or give it `sizes`."
            )
        return inputs

    def varying(self, inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
        return Arguments.of(self.case, inputs, self.roles.weights_vary).varying

    def trial(
        self,
        number: int,
        trial: Trial,
        last: bool,
        around_reference: AbstractContextManager[Any] | None = None,
    ) -> str | None:
        varying = self.varying(trial.inputs)
        spans, large = spans_in(varying), has_large(varying)
        layout = tuple(span.layout for span in spans)

        @cache
        def compared() -> Comparison:
            with around_reference or nullcontext():
                expected = self._expected(varying, self.candidates.get(layout) if large else None)
            self._weights_vary_if((last or not number) and self.reference.changed_its_weights())
            return Comparison(self.tolerance, trial, expected)

        # They take turns to go first. After the candidate, the reference may read something of both that it has
        # damaged. After the reference, a candidate that writes nothing may find the answer in freed memory.
        if large or not number % 2:
            compared()
        damage, first_call = list[Difference](), list[Difference]()
        if layout not in self.candidates:
            damage, first_call = self._first_call(layout, varying, trial, compared)
        candidate, earlier = self.candidates[layout], self.earlier.get(layout)
        first = candidate.call(varying, spans, nan_poison())
        compare = compared()
        effects, errors = compare.side_effects(first), compare.errors(first)
        if trial.ordinary:
            self._note_expected(trial.inputs, compare.wanted(first))
        first = compare.kept(first) if large else first
        second = candidate.call(varying, spans, finite_poison(number))
        effects += compare.side_effects(second)
        errors += compare.repeats(first, second, "in {name}, {} change between two runs")
        late = None
        if earlier is not None and self.late < LATE_TRIALS:
            late = candidate.call_with_late_inputs(varying, spans, earlier)
            errors += compare.too_early(late, first)
            self.late += 1
        if candidate.writer and self.late < LATE_TRIALS:
            self.earlier[layout] = [span.source.clone() for span in spans]
        del first, second
        weights = changes(self.fixed.before, self.fixed.watched) if last else []
        fault = first_fault([*damage, *weights, *effects, *errors, *first_call])
        # Without guard zones, a kernel that is known to stray could corrupt the screen's own memory.
        if not (fault or trial.special or self.ordinary.first_fault) and number < PLAIN_TRIALS:
            found = compare.faults(candidate.call_plainly(varying, spans))
            if late and earlier and not first_fault(found):
                plain, late = candidate.replay_plainly(varying, spans, earlier)
                found = compare.faults(plain) + compare.too_early(late, plain)
            found += changes(self.fixed.before, self.fixed.watched) if not number or last else []
            fault = first_fault([difference.when("in a plain call") for difference in found])
        candidate.forget_inputs()
        return fault

    def _first_call(
        self, layout: object, varying: dict[str, Any], trial: Trial, compared: Callable[[], Comparison]
    ) -> tuple[list[Difference], list[Difference]]:
        """On a new layout, where it may tune itself or set something up. Gives its damage, and its other faults."""
        usual = [list(x.shape) for x in trial.inputs] == self.shapes  # only those are worth a graph
        case = (
            self.case if usual and not trial.rounding else replace(self.case, capturable=False, timed=False)
        )
        candidate = Candidate(case, varying, self.fixed, self.allocations, self.site)
        call = candidate.call(varying, spans_in(varying), nan_poison())
        damage, compare = call.damage + changes(self.fixed.before, self.fixed.watched), compared()
        self.roles.first_call += [difference.when(FIRST) for difference in compare.errors(call)]
        is_unused = partial(self._is_unused, inputs=trial.inputs, expected=compare.expected)
        if trial.ordinary and (outputs := list(filter(is_unused, candidate.returned_arguments()))):
            self.roles.outputs += outputs
            raise StartAgain
        found, self.roles.first_call = self.roles.first_call, []
        found += [difference.when(FIRST) for difference in compare.side_effects(call)]
        del call  # the capture takes the buffers that it gives up
        candidate.capture(varying)
        self.candidates[layout] = candidate
        return damage, found

    def _is_unused(self, position: int, inputs: Sequence[torch.Tensor], expected: Call) -> bool:
        """Whether the reference leaves an argument alone, and gives the same with other values in it."""
        name = f"argument {position}"
        if name in expected.after or position in self.case.scratch:
            return False
        arguments = copy_named(Arguments.of(self.case, inputs, weights_vary=True).varying)
        other = arguments[name].detach()
        other.fill_(torch.nan if other.is_floating_point() else not other.any())
        again = Reference(self.case, {}, self.device, self.site).call(arguments, arguments).outputs
        return all(key in again and same_bits(y, again[key]) for key, y in expected.outputs.items())

    def _expected(self, varying: dict[str, Any], lender: Candidate | None) -> Call:
        """Large inputs are not copied a second time: the reference borrows the candidate's copy."""
        if not lender:
            return self.reference.call(varying)
        lender.varying.load(varying, spans_in(varying))
        return self.reference.call(varying, lender.varying.values)

    def _weights_vary_if(self, seen: bool) -> None:
        """They must then be restored like inputs."""
        if seen:
            self.roles.weights_vary = True
            raise StartAgain

    def _note_expected(self, inputs: Sequence[torch.Tensor], wanted: Tensors) -> None:
        nothing = bool(wanted) and not any(want.numel() for want in wanted.values())
        self.empty = nothing or not all(x.numel() for x in inputs)
        if not self.result_changed:
            now = {name: checksum(want) for name, want in wanted.items()}
            self.result_changed = any(now[name] != self.previous[name] for name in now.keys() & self.previous)
            self.previous = now
        if not self.case.special_values and any(want.isnan().any() for want in wanted.values()):
            dense = (x.to_dense() for x in inputs)
            self.unexplained_nan |= all(widened(x[at]).isfinite().all() for x in dense for at in blocks(x))
