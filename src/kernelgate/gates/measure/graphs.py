"""CUDA graph capture, and what a graph holds."""

import ctypes
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch

from kernelgate.errors import CannotRun

T = TypeVar("T")
_NODE_KINDS = {0: "kernel", 1: "memcpy", 2: "memset", 3: "host", 10: "allocation", 11: "free"}


class Replay(Generic[T]):
    """`work`, captured as a CUDA graph on a GPU. On the CPU each replay calls it again."""

    def __init__(self, work: Callable[[], T], device: torch.device) -> None:
        self.work = work
        self.graph: torch.cuda.CUDAGraph | None = None
        if device.type != "cuda":
            self.output = work()
            return
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.stream(stream):
            work()  # on the capture's own stream, so that one-off set-up stays out of the graph
            # Not torch.cuda.graph(), which empties the allocator's cache at every capture.
            self.graph.capture_begin()
            try:
                self.output = work()
            finally:
                self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self.graph.instantiate()

    def __call__(self) -> T:
        if self.graph is None:
            self.output = self.work()
        else:
            self.graph.replay()
        return self.output

    def nodes(self) -> dict[str, int]:
        """The number of nodes of each kind. There are none on the CPU."""
        if self.graph is None:
            return {}
        graph, count, kind = ctypes.c_void_p(self.graph.raw_cuda_graph()), ctypes.c_size_t(), ctypes.c_int()
        _driver("cuGraphGetNodes", graph, None, ctypes.byref(count))
        nodes = (ctypes.c_void_p * count.value)()
        if count.value:
            _driver("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
        kinds: Counter[str] = Counter()
        for node in nodes:
            _driver("cuGraphNodeGetType", ctypes.c_void_p(node), ctypes.byref(kind))
            kinds[_NODE_KINDS.get(kind.value, "other")] += 1
        return dict(sorted(kinds.items()))


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(function: str, *arguments: object) -> None:
    if status := getattr(_libcuda(), function)(*arguments):
        raise CannotRun(
            f"{function} returned CUDA error {status}. Check the driver with `kernelgate doctor`."
        )
