"""Rebuilding a recorded call's objects may wait for the GPU, as when they check their tensors. The call does not."""

from typing import Any

from kernelgate.gates.probes.standalone import Function, Tensors


def with_objects_made(call: Any, inputs: Tensors, calls: int = 1) -> Function:
    """The function for that many calls on `inputs`. Each has objects of its own, which live as long as it does."""
    function: Function = call
    if "OBJECTS" in call.__code__.co_names:
        names = call.__globals__
        made, turns = [names["unpickled"](names["OBJECTS"], inputs) for _ in range(calls)], iter(range(calls))
        function = type(call)(call.__code__, names | {"unpickled": lambda text, tensors: made[next(turns)]})
    return function
