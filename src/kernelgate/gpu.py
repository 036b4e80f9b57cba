"""This machine's GPUs, as NVIDIA's management library sees them. It needs a driver, and no torch."""

from contextlib import suppress
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    driver: str


def first_gpu() -> Gpu | None:
    """The one that gates run on, or None where there is no driver or no GPU."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return Gpu(pynvml.nvmlDeviceGetName(handle), f"{major}.{minor}", pynvml.nvmlSystemGetDriverVersion())
    return None
