"""This machine's GPUs, as NVIDIA's management library sees them. It needs a driver, and no torch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pynvml

MIG_REFUSAL = (
    "is split by MIG. A slice has only part of the card's cores, cache and bandwidth, so its results are not "
    "the card's. Use a whole GPU, which CUDA_VISIBLE_DEVICES can name."
)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    driver: str
    mig: bool = False  # only slices of it can be used


def first_gpu() -> Gpu | None:
    """The one that gates run on, or None where there is no driver or no GPU."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = _handle(chosen)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        name, driver = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion()
        return Gpu(name, f"{major}.{minor}", driver, chosen.startswith("MIG-") or _is_split(handle))
    return None


def _handle(chosen: str) -> Any:
    with suppress(pynvml.NVMLError):
        if chosen.startswith("GPU-"):
            return pynvml.nvmlDeviceGetHandleByUUID(chosen)
        if chosen.isdecimal():
            return pynvml.nvmlDeviceGetHandleByIndex(int(chosen))
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def _is_split(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):  # a card without MIG does not support the question
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False
