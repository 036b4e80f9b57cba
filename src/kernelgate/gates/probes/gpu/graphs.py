"""The graph probe: a captured call still gives its result after larger calls, which may replace a workspace."""

import torch

from kernelgate.gates.probes.axes import independent_axes
from kernelgate.gates.probes.findings import NotApplicable, OutOfTime
from kernelgate.gates.probes.gpu.objects import with_objects_made
from kernelgate.gates.probes.gpu.refilling import other_values, overwrite
from kernelgate.gates.probes.standalone import (
    Axis,
    Function,
    Tensors,
    Tolerance,
    as_refusal,
    copied,
    difference,
    is_launch_error,
    resized,
    results,
    run,
)
from kernelgate.gates.probes.subject import Subject, varied
from kernelgate.timing.graphs import Replay

GROWTH = 8
MOST_BYTES = 1 << 30  # of a larger call's inputs, and of the free memory that is filled


def probe(subject: Subject) -> None:
    subject = varied(subject)
    inputs = subject.call.tensors
    if subject.random or not all(x.is_cuda for x in inputs.values()):
        raise NotApplicable("it is random, or takes a tensor on the CPU, which a graph would not replay")
    try:
        larger = _larger_sizes(subject)
    except OutOfTime:
        _try(subject, [])
        raise
    if not larger:
        subject.skip("no larger call could be made before the replay")
    _try(subject, larger)


def _larger_sizes(subject: Subject) -> list[tuple[Axis, int]]:
    if GROWTH * sum(x.nbytes for x in subject.call.tensors.values()) > MOST_BYTES:
        return []
    return [(it.inputs, int(min(GROWTH * it.size, it.most))) for it in independent_axes(subject)]


def _try(subject: Subject, larger: list[tuple[Axis, int]]) -> None:
    what = "In a CUDA graph that is replayed" + (" after larger calls" if larger else "")
    subject.check(what, replay_differs, other=subject.free, larger=larger, tolerance=subject.tolerance)


def replay_differs(
    call: Function, inputs: Tensors, other: list[str], larger: list[tuple[Axis, int]], tolerance: Tolerance
) -> str | None:
    own, new = copied(inputs), other_values(inputs, other)
    want = run(call, copied(new))
    ready = with_objects_made(call, own, calls=3)  # this one, and the two that `Replay` makes
    as_refusal(lambda: call_without_waiting(ready, own), "it waits for the GPU, so it cannot be captured")
    device = next(iter(own.values())).device
    replay = as_refusal(
        lambda: Replay(lambda: (results(ready(own), own), torch.cuda.current_stream()), device),
        "it cannot be captured",
    )
    with torch.cuda.stream(replay.output[1]):  # the capture's, since each stream may have its own workspace
        as_refusal(lambda: make_larger_calls(call, inputs, larger), "a larger call fails")
    filled = fill_free_memory()
    overwrite(own, new)
    torch.cuda.synchronize()
    got = replay()[0]
    torch.cuda.synchronize()
    if any(bool((block != 0xFF).any()) for block in filled):
        return "it writes to memory that has been freed since the capture"
    return difference(got, want, tolerance)


def call_without_waiting(call: Function, inputs: Tensors) -> None:
    """Raises at any wait that torch knows of. To find that out by a capture would spoil the process."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def make_larger_calls(call: Function, inputs: Tensors, larger: list[tuple[Axis, int]]) -> None:
    """It may refuse some of them, but not all."""
    refusals = 0
    for axis, size in larger:
        try:
            run(call, resized(inputs, [axis], [size]))
        except Exception as error:
            refusals += 1
            if is_launch_error(error) or refusals == len(larger):
                raise


def fill_free_memory() -> list[torch.Tensor]:
    """Takes the blocks that torch has cached, as other code would, and fills them with NaN."""
    free = [
        (block["size"], segment["stream"])
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == torch.cuda.current_device() and not any(segment["segment_pool_id"])
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    filled, room = [], MOST_BYTES
    for size, handle in sorted(free):
        room -= size
        if room < 0:
            break
        with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()):
            filled.append(torch.full([size], 0xFF, dtype=torch.uint8, device="cuda"))
    return filled
