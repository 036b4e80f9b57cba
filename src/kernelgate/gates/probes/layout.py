"""The layout probe: the same values, laid out another way, give the same result."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import torch

from kernelgate.gates.probes.findings import Fault, NotApplicable
from kernelgate.gates.probes.standalone import (
    Function,
    Tensors,
    Tolerance,
    changed_among,
    copied,
    difference,
    outputs,
    run,
    seeded,
    span,
    widened,
)
from kernelgate.gates.probes.subject import Subject, varied

Layout = tuple[str, tuple[int, ...], int]  # in words, its strides and its offset
PADDING = 16  # elements, so that each row stays aligned


def probe(subject: Subject) -> None:
    results = [subject.want[name] for name in subject.produced]
    if all(y.dtype == torch.bool and not y.dim() for y in results):
        raise NotApplicable("it answers yes or no, which may be about the layout")
    subject = varied(subject)
    ignored = []
    if subject.changed:
        ignored += subject.explore("views", lambda: _returned_views(subject)) or []
    if subject.call.declarations.in_place:  # in some layouts it may work on a copy, and in others not
        returns_something = not set(subject.produced) <= set(subject.changed)
        ignored += [name for name in subject.free if returns_something or name not in subject.changed]
    try_layouts(subject, subject.free, ignored)


def _returned_views(subject: Subject) -> list[str]:
    """The changed inputs of which it returns a view. It may have used them only to save a copy."""
    inputs = copied(subject.call.tensors)
    returned = outputs(seeded(subject.call.function, inputs)).values()
    storages = {y.untyped_storage().data_ptr() for y in returned if all(y is not x for x in inputs.values())}
    return [name for name in subject.changed if inputs[name].untyped_storage().data_ptr() in storages]


def try_layouts(subject: Subject, names: Sequence[str], ignored: Collection[str] = ()) -> None:
    """Of the inputs in `names`. What the call leaves in the `ignored` ones is not compared."""
    names = [name for name in names if subject.call.tensors[name].numel()]
    if not names:
        raise NotApplicable("it takes no tensor but empty ones, or those inside objects")
    # So that each input has a turn before time is up.
    for turn in itertools.zip_longest(*(_layouts(subject, name) for name in names)):
        for name, layout in zip(names, turn, strict=True):
            if layout:
                _try(subject, name, layout, ignored)


def _try(subject: Subject, name: str, layout: Layout, ignored: Collection[str]) -> None:
    words, strides, offset = layout

    def check(on: Subject, ignored: Collection[str] = ignored) -> None:
        tolerance = {key: allowed for key, allowed in on.tolerance.items() if key not in ignored}
        what = f"With {name} {words} (shape {list(on.call.tensors[name].shape)}, strides {list(strides)})"
        on.check(what, layout_matters, name=name, strides=strides, offset=offset, tolerance=tolerance)

    if 0 not in strides:
        check(subject)
        return
    # Broadcasting changes the values, which may then be invalid, or tie.
    call, inputs = with_repeats(subject.call.function, subject.call.tensors, name, strides)
    if subject.explore(f"{name} {words}", lambda: run(call, inputs)):
        try:
            check(subject)
        except Fault:  # it counts only with the noise of those values
            if repeating := subject.derive("", with_repeats, name=name, strides=strides):
                check(repeating, [*ignored, *_all_noise(repeating)])


def _all_noise(subject: Subject) -> Iterator[str]:
    """The results that rounding alone decides, as when equal values are divided by their spread. Even NaN is right."""
    for name, allowed in subject.tolerance.items():
        sizes = widened(subject.want[name]).abs()
        if allowed and sizes.any() and sizes.max() <= allowed[1]:
            yield name


def _layouts(subject: Subject, name: str) -> Iterator[Layout]:
    x = subject.call.tensors[name]
    shape, dims = list(x.shape), list(range(x.dim()))
    dense = _strides(shape, dims)
    layouts = [("contiguous", dense)]
    if x.dim() > 1:
        layouts.append(("a slice of a wider tensor", _strides([*shape[:-1], shape[-1] + PADDING], dims)))
        layouts.append(("transposed", _strides(shape, [*dims[:-2], dims[-1], dims[-2]])))
    layouts.append(("every other element of a longer tensor", tuple(2 * step for step in dense)))
    if x.dim() > 2:
        layouts.append(("transposed in its first two dimensions", _strides(shape, [1, 0, *dims[2:]])))
        layouts.append(("every other slice of a longer tensor", (2 * dense[0], *dense[1:])))
        layouts.append(("channels-last", _strides(shape, [0, *dims[2:], 1])))
    if x.dim() > 3:
        heads_first = _strides(shape, [0, 2, 1, *dims[3:]])
        layouts.append(("transposed in its second and third dimensions", heads_first))
    # Repeated indices would make two slices write to one place.
    if name not in subject.changed and x.dim() and (x.is_floating_point() or not subject.changed):
        if x.dim() > 1:
            layouts.append(("broadcast along its first dimension", (0, *dense[1:])))
        if x.is_floating_point():
            layouts.append(("broadcast from one value", (0,) * x.dim()))

    def effective(strides: Sequence[int]) -> tuple[int, ...]:
        """Without those of no effect."""
        return tuple(step for size, step in zip(shape, strides, strict=True) if size > 1)

    seen = {effective(x.stride())}
    yield "starting one element into its storage", dense, 1
    for words, strides in layouts:
        if effective(strides) not in seen:
            seen.add(effective(strides))
            yield words, strides, 0


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """`order` has the dimensions from the outermost in memory to the innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def distinct(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The elements that these strides do not repeat."""
    return x[tuple(slice(None if step else 1) for step in strides)]


def with_repeats(
    call: Function, inputs: Tensors, name: str, strides: Sequence[int]
) -> tuple[Function, Tensors]:
    x = inputs[name]
    if 0 in strides:
        inputs = inputs | {name: distinct(x, strides).expand_as(x).contiguous()}
    return call, copied(inputs)


def layout_matters(
    call: Function, inputs: Tensors, name: str, strides: Sequence[int], offset: int, tolerance: Tolerance
) -> str | None:
    inputs = with_repeats(call, inputs, name, strides)[1]
    want, x = run(call, copied(inputs)), inputs[name]
    filler = 0xFF if x.is_floating_point() else 0  # NaN, or else a valid index
    elements = offset + max(span(x.shape, strides), x.numel())
    room = x.new_full([elements * x.itemsize], filler, dtype=torch.uint8)
    view = room.view(x.dtype).as_strided(x.shape, strides, offset).detach()
    distinct(view, strides).copy_(distinct(x, strides))
    before = room.clone()
    got = run(call, copied(inputs) | {name: view})
    overwritten = changed_among([name], got, inputs) and not changed_among([name], want, inputs)
    if overwritten and tolerance.get(name) == (0, 0):
        return f"it overwrites {name}, which it leaves alone in the tests' layout"
    if fault := difference(got, want, tolerance):
        return fault
    distinct(view, strides).copy_(distinct(x, strides))
    return None if torch.equal(room, before) else f"it writes between the elements of {name}"
