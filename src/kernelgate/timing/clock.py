"""Clocks and cache scrubs."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch


def elapsed(work: Callable[[], object], device: torch.device) -> float:
    """On a GPU, by its own clock. Work that is already queued stays outside the window."""
    if device.type != "cuda":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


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
