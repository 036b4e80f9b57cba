"""Imports once, in the process that forks, what each of its children would."""

import ctypes
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from unittest import mock

import torch

from kernelgate.gates.probes.processes import Child, ChildError, Send

MOST_REHEARSALS = 4
_NOT_INITIALIZED = 3  # the driver's answer until `cuInit`
_ASK_NVML = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # so that `torch.cuda.is_available` starts nothing


def lazy_modules() -> list[str]:
    """Those of torch and Triton that this process has loaded. Some take seconds, and load at their first use."""
    return [name for name in list(sys.modules) if name.startswith(("torch.", "triton."))]


def preload(modules: Iterable[str], variables: Mapping[str, str]) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # an import that computes would start OpenMP's pool, which no fork survives
    logging.disable()
    with mock.patch.dict(os.environ, variables), warnings.catch_warnings(action="ignore"):
        for name in modules:
            with suppress(Exception):  # the child will say why
                import_module(name)
        set_by_imports = {name: value for name, value in os.environ.items() if name not in variables}
    os.environ.update(set_by_imports)
    logging.disable(logging.NOTSET)
    torch.set_num_threads(threads)
    gc.freeze()  # so that the children's collections are quick


def preload_without_cuda(modules: Sequence[str], variables: Mapping[str, str]) -> None:
    """An import may start CUDA, which no fork survives. So a child tries each first."""
    waiting, variables = [name for name in modules if name not in sys.modules], {**_ASK_NVML, **variables}
    for _ in range(MOST_REHEARSALS):
        if not waiting:
            return
        safe = list[str]()
        with Child(partial(_rehearse, waiting, variables)) as child, suppress(ChildError):
            safe.extend(child)
        preload(safe, variables)
        if waiting := waiting[len(safe) :]:
            package = waiting.pop(0).partition(".")[0]  # whose other modules are likely to do the same
            waiting = [name for name in waiting if package == "torch" or name.partition(".")[0] != package]


def _rehearse(modules: Sequence[str], variables: Mapping[str, str], send: Send) -> None:
    """Sends the names of those that it imports before CUDA starts."""
    os.environ.update(variables)
    for name in modules:
        with suppress(Exception):
            import_module(name)
        if _cuda_has_started():
            return
        send(name)


def _cuda_has_started() -> bool:
    return bool(_driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
