"""A call on complex numbers as one on pairs of real ones, whose gradients are those that torch defines."""

import torch

from kernelgate.gates.probes.standalone import Function, Tensors, outputs
from kernelgate.gates.probes.subject import Subject


def in_real_numbers(subject: Subject) -> Subject:
    if not any(y.is_complex() for y in subject.want.values()):
        return subject
    return subject.derive("with complex numbers as pairs", with_pairs) or subject


def with_pairs(call: Function, inputs: Tensors) -> tuple[Function, Tensors]:
    def paired(tensors: Tensors) -> Tensors:
        return {
            name: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for name, x in tensors.items()
        }

    def call_on_pairs(given: Tensors) -> Tensors:
        numbers = {name: torch.view_as_complex(given[name]) for name, x in inputs.items() if x.is_complex()}
        return paired(outputs(call(given | numbers)))

    return call_on_pairs, paired(inputs)
