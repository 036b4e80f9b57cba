"""Gives a call's inputs other values at the same addresses."""

from kernelgate.gates.probes.standalone import Tensors, copied, halved, is_real


def other_values(inputs: Tensors, names: list[str]) -> Tensors:
    """Laid out the same, so that one can be copied over the other."""
    other, half = copied(inputs), halved(inputs, names)
    for name in names:
        if is_real(other[name]) and 0 not in other[name].stride():
            other[name].copy_(half[name])
    return other


def overwrite(tensors: Tensors, values: Tensors) -> None:
    for name, x in tensors.items():
        if 0 not in x.stride():
            x.copy_(values[name])
