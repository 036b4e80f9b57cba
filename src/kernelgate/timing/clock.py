"""Clocks and cache scrubs."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch


def elapsed(work: Callable[[], object], device: torch.device) -> float:
    """On a GPU, by its own clock. Work that is already queued stays outside the window."""
    if device.type != "cuda":
        return _elapsed_on_the_cpu(work)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _elapsed_on_the_cpu(work: Callable[[], object]) -> float:
    """A single thread is not charged for the time that other programs kept it from its core. Sleeping counts."""
    queued, started, ran = _seconds_queued(), time.perf_counter(), time.thread_time()
    work()
    ran, seconds, queued = time.thread_time() - ran, time.perf_counter() - started, _seconds_queued() - queued
    return min(seconds, max(ran, seconds - queued)) if torch.get_num_threads() == 1 else seconds


def _seconds_queued() -> float:
    with suppress(OSError):  # not every kernel keeps the count
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def scrub(device: torch.device) -> None:
    """Evicts everything from the cache. It reads, because written lines would be flushed in the window."""
    scrub_buffer(device.type).sum()


@cache
def scrub_buffer(device: str) -> torch.Tensor:
    """On a GPU, reading it also takes long enough for the host to queue the timed work behind it."""
    size = max(4 * _cache_bytes(device), 256 << 20) if device == "cuda" else 2 * _cache_bytes(device)
    return torch.ones(size // 4, device=device)


def _cache_bytes(device: str) -> int:
    """The size of the last cache before memory."""
    if device == "cuda":
        return int(torch.cuda.get_device_properties().L2_cache_size)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=64 << 20)
