"""Times calls as a decode runs them: in a CUDA graph, each after the one before, with weights that are not in L2."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import torch

W = TypeVar("W")

COLD_BYTES = 400 * 2**20
MAX_COPIES = 512


def copies_needed(nbytes: int) -> int:
    """So many distinct weights that each has left L2 before its next turn."""
    l2 = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(MAX_COPIES, max(2, -(-max(COLD_BYTES, 4 * l2) // nbytes)))


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(call: Callable[[W], object], weights: Sequence[W]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(weights[0])
        graph.capture_begin()
        for weight in weights:
            call(weight)
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def replay_us(graphs: Sequence[torch.cuda.CUDAGraph], rounds: int = 15) -> list[float]:
    """Each graph's median time. They take turns, so that a drifting clock treats them alike."""
    events = []
    for _ in range(rounds + 1):
        for graph in graphs:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            events.append((start, end))
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) for start, end in events[len(graphs) :]]
    return [statistics.median(times[index :: len(graphs)]) for index in range(len(graphs))]
