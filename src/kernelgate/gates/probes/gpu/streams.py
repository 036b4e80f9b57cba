"""The streams probe: a call works on the current stream, and shares no memory with a call on another."""

from typing import Any

import torch

from kernelgate.gates.probes.gpu.objects import with_objects_made
from kernelgate.gates.probes.gpu.refilling import other_values, overwrite
from kernelgate.gates.probes.standalone import Function, Tensors, Tolerance, copied, difference, results, run
from kernelgate.gates.probes.subject import Subject, varied

DELAY_CYCLES = 100_000_000  # about 50 ms, in which the host gets ahead of the stream
OVERLAPPING = 4  # calls on each stream


def probe(subject: Subject) -> None:
    subject = varied(subject)
    settings: dict[str, Any] = {"other": subject.free, "tolerance": subject.tolerance}
    subject.check("On a side stream that is still writing its inputs", side_stream_matters, **settings)
    if subject.random:
        subject.skip("its results are random, so calls on two streams cannot be compared")
    elif subject.call.closes_over_tensors:
        subject.skip("it closes over a tensor, which calls on two streams would share")
    else:
        subject.check("On two streams at once", other_stream_matters, **settings)


def side_stream_matters(
    call: Function, inputs: Tensors, other: list[str], tolerance: Tolerance
) -> str | None:
    """A kernel that is launched on the default stream does not wait, and reads the old values."""

    stream, want, own = torch.cuda.Stream(), run(call, copied(inputs)), other_values(inputs, other)
    ready = with_objects_made(call, own)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(call, copied(inputs))  # which may set something up for this stream, and wait for that
        torch.cuda._sleep(DELAY_CYCLES)
        overwrite(own, inputs)
        got = run(ready, own)
    torch.cuda.synchronize()
    return difference(got, want, tolerance)


def other_stream_matters(
    call: Function, inputs: Tensors, other: list[str], tolerance: Tolerance
) -> str | None:
    streams, values = (torch.cuda.Stream(), torch.cuda.Stream()), (inputs, other_values(inputs, other))
    wanted = [run(call, copied(it)) for it in values]
    turns = [(side, copied(values[side])) for _ in range(OVERLAPPING) for side in (0, 1)]
    calls = [with_objects_made(call, own) for _, own in turns]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            run(call, copied(inputs))
    with torch.cuda.stream(streams[0]):  # both then start together, with all their calls queued
        torch.cuda._sleep(DELAY_CYCLES)
    streams[1].wait_stream(streams[0])
    seen = []
    for (side, own), ready in zip(turns, calls, strict=True):
        with torch.cuda.stream(streams[side]):
            seen.append((side, copied(results(ready(own), own))))
    torch.cuda.synchronize()
    return next(filter(None, [difference(got, wanted[side], tolerance) for side, got in seen]), None)
