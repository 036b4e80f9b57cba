"""A call at odd sizes, where a kernel's last block overhangs."""

from kernelgate.gates.probes.axes import FoundAxis, axes_of, describe_sizes, independent_axes, lengthened
from kernelgate.gates.probes.standalone import Axis, Function, Tensors
from kernelgate.gates.probes.subject import Subject, once, varied


def with_tails(
    call: Function, inputs: Tensors, axes: list[Axis], sizes: list[int]
) -> tuple[Function, Tensors]:
    """Of new values, since a repeated slice would tie with its original."""
    for axis, size in zip(axes, sizes, strict=True):
        inputs = lengthened(inputs, axis, size)
    return call, inputs


def choices_of_axes(subject: Subject) -> list[list[FoundAxis]]:
    """For tails, the best first: all axes, the independent ones, and each alone."""
    axes = sorted(axes_of(subject), key=lambda axis: not axis.independent)
    choices = [axes, independent_axes(subject), *([axis] for axis in axes)]
    return [chosen for at, chosen in enumerate(choices) if chosen and chosen not in choices[:at]]


@once
def at_odd_sizes(subject: Subject) -> Subject | None:
    """With a tail on as many axes as it accepts."""
    subject = varied(subject)
    for chosen in choices_of_axes(subject):
        dims, sizes = [axis.inputs for axis in chosen], [axis.odd_size for axis in chosen]
        if odd := subject.derive(describe_sizes(chosen, sizes), with_tails, axes=dims, sizes=sizes):
            return odd
    return None
