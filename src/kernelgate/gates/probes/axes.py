"""Finds the axes of a call that may have any size, by small trials.

An axis is a dimension of one or more inputs. Those trials may well pass invalid inputs, so they blame nothing.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

import torch

from kernelgate.gates.probes.differences import first_fault
from kernelgate.gates.probes.guards import nan_poison
from kernelgate.gates.probes.standalone import (
    Axis,
    Tensors,
    copied,
    difference,
    gathered,
    halved,
    is_index,
    is_launch_error,
    is_real,
    run,
)
from kernelgate.gates.probes.subject import Subject, guarded, once

MOST_GUESSES = 32  # for each size, at the dimensions that form an axis
FEW_VALUES = 8  # of a result


@dataclass(frozen=True)
class FoundAxis:
    size: int
    inputs: Axis
    independent: Axis  # the results of which each slice depends on its own slice of the inputs alone
    # The other results, to which the order of the slices does not matter: those of a sum, which lack the axis, and
    # those of a softmax or a norm, whose slices move with the inputs'.
    unordered: Axis
    least: int  # the sizes that are sure to be valid
    most: float
    # Of an axis that has neither kind: the results of which no slice depends on later ones, as in a scan.
    causal: Axis = field(default_factory=dict)

    @property
    def dims(self) -> Axis:
        return {**self.inputs, **self.independent}

    @property
    def odd_size(self) -> int:
        """The nearest one, other than its own."""
        larger = (self.size + 1) | 1
        return larger if larger <= self.most else max(self.least, (self.size - 2) | 1)

    def __str__(self) -> str:
        name, dims = next(iter(self.inputs.items()))
        return f"dimension {dims[0]} of {name}"


@once
def axes_of(subject: Subject) -> list[FoundAxis]:
    inputs, found = [subject.call.tensors[name] for name in subject.free], list[FoundAxis]()
    if not all(x.numel() for x in inputs):
        return found
    sizes, taken = dict.fromkeys(size for x in inputs for size in x.shape if size > 1), list[Axis]()

    def open_guesses() -> Iterator[_Guess]:
        for size in sizes:
            for guess in _guesses(subject, size):
                if not any(axis.get(name) == dims for axis in taken for name, dims in guess.items()):
                    subject.stop_if_late()
                    yield _Guess(subject, guess, size)

    for guess in open_guesses():
        if axis := subject.explore(str(guess.axis), guess.judge):
            taken.append(guess.axis)
            found.append(axis)
    for guess in open_guesses():
        if names := subject.explore(f"the end of {guess.axis}", guess.unmoved_by_later_slices):
            taken.append(guess.axis)  # any part of it would pass that trial too
            if axis := subject.explore(f"a longer {guess.axis}", partial(guess.judge_as_causal, names)):
                found.append(axis)
    return found


def independent_axes(subject: Subject) -> list[FoundAxis]:
    return [axis for axis in axes_of(subject) if axis.independent]


def describe_sizes(axes: Sequence[FoundAxis], sizes: Sequence[int]) -> str:
    return "with " + " and ".join(f"{axis} at {size:,}" for axis, size in zip(axes, sizes, strict=True))


def _guesses(subject: Subject, size: int) -> Iterator[Axis]:
    """Those with the most inputs come first, as leaving out one that belongs makes the call invalid."""
    choices: dict[str, list[int]] = {}
    for name in subject.free:
        if dims := [dim for dim, n in enumerate(subject.call.tensors[name].shape) if n == size]:
            choices[name] = dims
    guesses = (
        {name: (dim,) for name, dim in zip(names, dims, strict=True)}
        for count in range(len(choices), 0, -1)
        for names in itertools.combinations(choices, count)
        for dims in itertools.product(*(choices[name] for name in names))
    )
    return itertools.islice(guesses, MOST_GUESSES)


def lengthened(inputs: Tensors, axis: Axis, size: int) -> Tensors:
    """Up to twice as long, with new values in the new slices."""
    more = halved(inputs, axis)
    longer = {name: torch.cat([inputs[name], more[name]], dim) for name, (dim,) in axis.items()}
    return gathered(copied(inputs) | longer, axis, torch.arange(size))


def with_other_end(inputs: Tensors, axis: Axis, start: int, factor: float) -> Tensors:
    """From `start` on, it has other slices times `factor`. Only scaling its own would not get past a norm."""
    other = copied(inputs)
    for name, (dim,) in axis.items():
        if is_real(x := inputs[name]):
            end = factor * x.flip(dim).narrow(dim, start, x.shape[dim] - start)
            other[name] = torch.cat([x.narrow(dim, 0, start), end], dim)
    return other


class _Guess:
    """That some dimensions of the inputs form an axis."""

    def __init__(self, subject: Subject, axis: Axis, size: int) -> None:
        self.subject, self.axis, self.size = subject, axis, size
        self.call, self.inputs, self.want = subject.call.function, subject.call.tensors, subject.want
        self.generator = torch.Generator().manual_seed(0)
        self.comparable = [name for name in subject.produced if subject.tolerance.get(name)]
        self.real_inputs = [name for name in axis if is_real(self.inputs[name])]

    def judge(self) -> FoundAxis | None:
        writes_elsewhere = set(self.subject.changed) - self.axis.keys()
        if writes_elsewhere and not all(self.inputs[name].is_floating_point() for name in self.axis):
            return None  # they may be indices into what it writes, which must not repeat
        order = self._shuffle(self.size)
        got = run(self.call, gathered(copied(self.inputs), self.axis, order))
        following = self._following(got, order)
        for name in (name for name in self.comparable if name not in following):
            if self.want[name].is_floating_point() and not self._follows_in_runs(name, got, order):
                return None
        independent = self._independent({name: dims for name, dims in following.items() if dims})
        unordered = {name: dims for name, dims in following.items() if name not in independent}
        if self._least():  # a mean over the slices that labels pick may survive a shuffle by chance
            unordered = {
                name: dims for name, dims in unordered.items() if self.want[name].numel() >= FEW_VALUES
            }
        if not self.real_inputs:  # only sums, as codes tie, and one that is picked may depend on their order
            unordered = {
                name: () for name, dims in unordered.items() if not dims and self.want[name].itemsize > 1
            }
        has_numbers = not all(is_index(self.inputs[name]) for name in self.axis)
        if not (unordered and has_numbers and self._unordered_when_longer(unordered)):
            unordered = {}
        if not (independent or unordered):
            return None
        return FoundAxis(self.size, self.axis, independent, unordered, self._least(), self._most())

    def unmoved_by_later_slices(self) -> list[str]:
        """The results whose start stays the same when the inputs' end changes, and whose own end does not."""
        names = [name for name in self.comparable if is_real(y := self.want[name]) and self.size in y.shape]
        if self.size < 4 or not (names and self.real_inputs):
            return []
        start = torch.arange(self.size // 2 | 1)  # odd, so that it cuts a group of slices
        got = run(self.call, with_other_end(self.inputs, self.axis, len(start), 8))

        def is_causal(name: str) -> bool:
            choices = [{name: (dim,)} for dim, size in enumerate(self.want[name].shape) if size == self.size]
            return any(self._agreeing(gathered(got, it, start), self.want, it, start) for it in choices)

        return [name for name in names if self._moved(got, self.want, name) and is_causal(name)]

    def judge_as_causal(self, names: list[str]) -> FoundAxis | None:
        """A position may index a table, so only sizes up to the one that is tried here count as valid."""
        if len(self.real_inputs) < len(self.axis):
            return None  # such as the numbers of segments, whose order matters
        size, index = 2 * self.size, torch.arange(self.size)
        longer = lengthened(self.inputs, self.axis, size)
        got = self._guarded(longer)
        if not got or any(self._read_the_poison(got, name) for name in self.comparable):
            return None
        # If the last slice has no effect, another argument says how many there are.
        other, grown = self._guarded(with_other_end(longer, self.axis, size - 1, 0.25)), {}
        for name in (name for name in names if self._moved(other, got, name)):
            sizes = zip(got[name].shape, self.want[name].shape, strict=True)
            if dims := tuple(dim for dim, pair in enumerate(sizes) if pair == (size, self.size)):
                grown[name] = dims
        if not (results := self._agreeing(gathered(got, grown, index), self.want, grown, index)):
            return None
        half = index[: self.size // 2]
        short = self.subject.explore(
            f"a shorter {self.axis}", lambda: self._guarded(gathered(self.inputs, self.axis, half))
        )
        may_shrink = self._agreeing(short or {}, self.want, results, half) == results
        least = self._least() if may_shrink else self.size
        return FoundAxis(self.size, self.axis, {}, {}, least, min(size, self._most()), results)

    def _moved(self, got: Tensors, want: Tensors, name: str) -> bool:
        return bool(difference(got, want, {name: self.subject.tolerance[name]}))

    def _most(self) -> float:
        return min((it for it in self.subject.call.declarations.limits if it >= self.size), default=inf)

    def _least(self) -> int:
        """Indices into the axis do not show in the trials if they happen to change nothing."""
        least = 0
        for name, x in self.inputs.items():
            may_index = name not in self.axis and x.numel() and x.dtype in (torch.int32, torch.int64)
            if may_index and 0 <= (highest := int(x.max())) <= self.size:
                least = max(least, highest + 1)
        return min(least, self.size)

    def _shuffle(self, size: int) -> torch.Tensor:
        """No slice stays where it was."""
        cycle = torch.randperm(size, generator=self.generator)
        return torch.empty_like(cycle).scatter_(0, cycle, cycle.roll(1))

    def _agreeing(self, got: Tensors, want: Tensors, results: Axis, index: torch.Tensor) -> Axis:
        """Those of the results that hold the slices of `want` which `index` names."""
        expected, tolerance = gathered(want, results, index), self.subject.tolerance
        agreeing = (name for name in results if not difference(got, expected, {name: tolerance[name]}))
        return {name: results[name] for name in agreeing}

    def _following(self, got: Tensors, order: torch.Tensor) -> Axis:
        """The results that stay the same or are shuffled with the inputs, each with the dimensions that are."""
        following = dict[str, tuple[int, ...]]()
        for name in self.comparable:
            dims = tuple(dim for dim, size in enumerate(self.want[name].shape) if size == self.size)
            for choice in dict.fromkeys([(), *((dim,) for dim in dims), dims]):
                if self._agreeing(got, self.want, {name: choice}, order):
                    following[name] = choice
                    break
        return following

    def _follows_in_runs(self, name: str, got: Tensors, order: torch.Tensor) -> bool:
        """As a quantiser's scales do, in one flat list. They are not compared, but do not speak against the axis."""
        want = self.want[name]
        if name in self.inputs or want.numel() % self.size or got[name].shape != want.shape:
            return False
        runs, wanted_runs = ({name: y.reshape(self.size, -1)} for y in (got[name], want))
        return bool(self._agreeing(runs, wanted_runs, {name: (0,)}, order))

    def _independent(self, results: Axis) -> Axis:
        """Tries the first and the last slice alone, twice as many as there were, and one among far larger ones."""
        alone = [torch.full([self.size], at) for at in (0, self.size - 1)]
        for index in [*alone, self._shuffle(2 * self.size) % self.size]:
            if results:
                got = self._guarded(gathered(self.inputs, self.axis, index))
                results = self._agreeing(got, self.want, results, index)
        return self._unmoved_by_large_slices(results) if results and self.real_inputs else results

    def _unmoved_by_large_slices(self, results: Axis) -> Axis:
        """Clipping by the norm of the whole tensor, say, does nothing to a few small slices."""
        inputs, first = copied(self.inputs), torch.tensor([0])
        for name in self.real_inputs:
            x = inputs[name] = inputs[name].contiguous()
            x.narrow(self.axis[name][0], 1, self.size - 1).mul_(2**8 if x.dtype == torch.half else 2**12)
        try:
            got = gathered(run(self.call, inputs), results, first)
        except Exception as error:  # it checks the range of its values
            if is_launch_error(error):
                raise
            return results
        return self._agreeing(got, self.want, results, first)

    def _unordered_when_longer(self, results: Axis) -> bool:
        size = 2 * self.size
        longer, order = lengthened(self.inputs, self.axis, size), self._shuffle(size)
        want, got = self._guarded(longer), self._guarded(gathered(longer, self.axis, order))
        for name, dims in results.items():
            if name not in want or any(want[name].shape[dim] != size for dim in dims):
                return False
            if self._read_the_poison(want, name):
                return False
        return self._agreeing(got, want, results, order) == results

    def _read_the_poison(self, twice_as_long: Tensors, name: str) -> bool:
        return bool(twice_as_long[name].isnan().sum() > 2 * self.want[name].isnan().sum())

    def _guarded(self, inputs: Tensors) -> Tensors:
        """Nothing, if it strays: the size is then tied to something else, such as a workspace."""
        got, damage = guarded(self.call, inputs, nan_poison())
        return {} if first_fault(damage) else got
