"""A call's backward pass as a call of its own, whose results are the gradients. Every probe can then try it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.probes.standalone import Function, Tensors, copied, is_real, outputs, seeded, uniform
from kernelgate.gates.probes.subject import Subject, once

CONTEXT = "in the backward pass"


def forward(
    call: Function, inputs: Tensors, trained: Sequence[str], in_place: Sequence[str]
) -> tuple[Tensors, Tensors]:
    """The leaves, and the outputs that have a gradient."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in trained}
    with torch.enable_grad():
        given = inputs | leaves | {name: (inputs | leaves)[name].clone() for name in in_place}
        return leaves, {name: y for name, y in outputs(call(given)).items() if y.requires_grad and is_real(y)}


def backward(leaves: Tensors, ys: Tensors, inputs: Tensors) -> Tensors:
    names = [name for name in ys if f"the gradient of {name}" in inputs]
    incoming = [inputs[f"the gradient of {name}"] for name in names]
    found = torch.autograd.grad([ys[name] for name in names], [*leaves.values()], incoming, allow_unused=True)
    return {f"the gradient of {name}": it for name, it in zip(leaves, found, strict=True) if it is not None}


def with_gradients(
    call: Function, inputs: Tensors, trained: Sequence[str], in_place: Sequence[str], through: Sequence[str]
) -> Tensors:
    """The inputs, and a random gradient for the finite values of each output that `through` names."""
    ys, generator = forward(call, copied(inputs), trained, in_place)[1], torch.Generator().manual_seed(0)
    finite = {name: torch.where(ys[name].isfinite(), uniform(ys[name], generator), 0) for name in through}
    return inputs | {f"the gradient of {name}": it.to(ys[name].dtype) for name, it in finite.items()}


def with_backward(
    call: Function, inputs: Tensors, trained: Sequence[str], in_place: Sequence[str], through: Sequence[str]
) -> tuple[Function, Tensors]:
    def both_passes(given: Tensors) -> Tensors:
        own = {name: x for name, x in given.items() if name in inputs}
        return backward(*forward(call, own, trained, in_place), given)

    return both_passes, with_gradients(call, inputs, trained, in_place, through)


@once
def differentiable(subject: Subject) -> dict[str, Any] | str:
    """The settings for `with_backward`, or else why there is no backward pass to try."""
    call = subject.call
    wanted = [name for name in call.trained or subject.free if is_real(call.tensors[name])]
    if not wanted:
        return "it has no input that could take a gradient"
    # Where the tests asked for no gradient, it may offer one for its first input alone.
    choices = [wanted, wanted[:1]] if len(wanted) > 1 and not call.trained else [wanted]
    for trained in choices:
        if through := subject.explore(f"the graph of {trained}", partial(_outputs, subject, trained)):
            return {"trained": trained, "in_place": subject.changed, "through": through}
    return subject.refusal


def _outputs(subject: Subject, trained: list[str]) -> list[str]:
    """Those through which a gradient flows."""
    call, inputs = subject.call.function, subject.call.tensors
    ys = seeded(lambda own: forward(call, own, trained, subject.changed)[1], copied(inputs))
    nodes = list(_nodes(ys))
    if not ys or any("NotImplemented" in node.name() for node in nodes):
        raise NotApplicable("it has no backward pass")
    if not any(map(_is_custom, nodes)):
        raise NotApplicable("its backward pass is all torch's own")
    if len(ys) == 1:
        return list(ys)
    # Many kernels return statistics, such as a log-sum-exp, whose gradient they ignore.
    through = []
    for name in ys:
        both_passes, given = with_backward(call, inputs, trained, subject.changed, [name])
        if any(gradient.any() for gradient in seeded(both_passes, copied(given)).values()):
            through.append(name)
    if not through:
        raise NotApplicable("its gradients are all zero")
    return through


def _is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def _nodes(ys: Tensors, past_custom: bool = True) -> Iterator[Any]:
    seen, waiting = set(), [y.grad_fn for y in ys.values()]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if past_custom or not _is_custom(node):
                waiting += [earlier for earlier, _ in node.next_functions]


def untested_gradients(subject: Subject, settings: dict[str, Any]) -> list[str]:
    """The inputs for which the tests asked for no gradient, and whose gradient only a custom backward pass gives.

    One that reaches the result by another way too may be a constant to that pass, and have only a part of a gradient.
    """
    call, inputs = subject.call.function, subject.call.tensors
    known = [*settings["trained"], *subject.changed]
    if not (names := [name for name in subject.free if is_real(inputs[name]) and name not in known]):
        return []
    trained = [*settings["trained"], *names]
    leaves, ys = seeded(lambda own: forward(call, own, trained, subject.changed), copied(inputs))
    reached = {id(node.variable) for node in _nodes(ys, past_custom=False) if hasattr(node, "variable")}
    both_passes, given = with_backward(call, inputs, **settings | {"trained": trained})
    gradients = seeded(both_passes, copied(given))
    offered = (name for name in names if gradients.get(f"the gradient of {name}", torch.zeros(())).any())
    return [name for name in offered if id(leaves[name]) not in reached]


@once
def backward_pass(subject: Subject) -> Subject | None:
    settings = differentiable(subject)
    if isinstance(settings, str) or not (both := subject.derive(CONTEXT, with_backward, **settings)):
        return None
    # That it changes its inputs is for the gradients probe to report.
    both.produced = [name for name in both.produced if name not in both.changed]
    both.tolerance = {name: allowed for name, allowed in both.tolerance.items() if name in both.produced}
    return both


def both_passes_of(subject: Subject) -> Iterator[Subject]:
    yield subject
    subject.stop_if_late()
    if both := backward_pass(subject):
        yield both
