"""The shared-memory probe: no launch asks for more shared memory than another GPU of the target has.

Triton's kernels are compiled for that GPU. For others, the profiler says what they took on this one.
"""

import json
import mmap
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kernelgate.gates.probes.backward import both_passes_of
from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.probes.standalone import Function, Tensors, copied, run
from kernelgate.gates.probes.subject import Subject

# The most that one block can ask for, in KiB, by compute capability.
KIB = {
    **dict.fromkeys(["5.0", "5.2", "5.3", "6.0", "6.1", "6.2"], 48),
    **dict.fromkeys(["7.0", "7.2"], 96),
    "7.5": 64,
    **dict.fromkeys(["8.0", "8.7"], 163),
    **dict.fromkeys(["8.6", "8.9", "12.0", "12.1"], 99),
    **dict.fromkeys(["9.0", "10.0", "10.3"], 227),
}
# By these, in Python or in a library, code can learn which GPU it is on, or that a launch was too large.
ASKS_ABOUT_THE_GPU = (
    rb"get_device_(capability|properties|name)|get_current_target|OutOfResources|has_device_capability"
    rb"|[gG]et(Current)?DeviceProperties|DeviceGetAttribute|Occupancy(Max|Available)|nvmlDeviceGet"
)
CODE_SUFFIXES = {".py", ".so", ".cu", ".cuh", ".h", ".hpp", ".cpp", ".ptx", ".cubin", ".fatbin"}
TRITON = "triton.runtime.jit"


def probe(subject: Subject) -> None:
    release = subject.examination.release
    if not (release and release.other_gpus):
        raise NotApplicable("it needs a gate whose target has other GPUs")
    for capability in release.other_gpus:
        if capability not in KIB:
            subject.skip(f"kernelgate does not know how much shared memory capability {capability} has")
            continue
        for each in both_passes_of(subject):
            _try(each, capability, release.site)


def _try(subject: Subject, capability: str, site: Path) -> None:
    call, limit = subject.call, 1024 * KIB[capability]
    needs = subject.explore(
        f"launches for {capability}", lambda: needs_of(call.function, call.tensors, capability, limit)
    )
    if not needs:
        why = subject.refusal if needs is None else "no launch was seen"
        subject.skip(f"for capability {capability}, {why}")
        return
    # Libraries such as cuBLAS choose their kernels for each GPU, and so may the package.
    too_large = [name for name, nbytes in needs.items() if nbytes > limit]
    own = [name for name in too_large if _mentions(site, _definition_of(name))]
    if own and _mentions(site, ASKS_ABOUT_THE_GPU):
        subject.skip(
            f"{own[0]} asks for {needs[own[0]]:,} bytes, and capability {capability} has {limit:,}, "
            "but the package may ask which GPU it is on, so only a run there can tell"
        )
        return
    what = f"On a GPU of capability {capability}"
    subject.check(what, asks_for_too_much, large=True, capability=capability, limit=limit, kernels=own)


def _definition_of(kernel: str) -> bytes:
    """As a symbol, mangled or not, or in source. Some of cuBLAS's are called just `Kernel`, a word found anywhere."""
    name = re.escape(kernel)
    return rf"{len(kernel)}{name}|\x00{name}\x00|(def|void|entry|\))\s+{name}\s*\(".encode()


def _mentions(site: Path, pattern: bytes) -> bool:
    for path in site.rglob("*"):
        if CODE_SUFFIXES & set(path.suffixes) and path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                if re.search(pattern, contents):
                    return True
    return False


def asks_for_too_much(
    call: Function, inputs: Tensors, capability: str, limit: int, kernels: Iterable[str]
) -> str | None:
    needs = needs_of(call, inputs, capability, limit)
    for name in kernels:
        if name not in needs:
            raise RuntimeError(f"no launch of {name} was seen this time")
        if needs[name] > limit:
            return f"{name} asks for {needs[name]:,} bytes of shared memory, where there are {limit:,}"
    return None


def needs_of(call: Function, inputs: Tensors, capability: str, limit: int) -> dict[str, int]:
    """The most bytes that a launch of each kernel asks for."""
    compiled: dict[str, int] = {}
    for kernel, args, kwargs in triton_launches(call, inputs):
        name, nbytes = compiled_need(kernel, args, kwargs, capability, limit)
        compiled[name] = max(nbytes, compiled.get(name, 0))
    return needs_in(trace_of(call, inputs)) | compiled


def trace_of(call: Function, inputs: Tensors) -> list[dict[str, Any]]:
    if not torch.cuda.is_initialized():
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(call, copied(inputs))
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(file := Path(folder, "trace.json")))
        events: list[dict[str, Any]] = json.loads(file.read_bytes())["traceEvents"]
    return events


def needs_in(events: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """By each kernel's bare name, without its namespace, template arguments and parameters."""
    needs: dict[str, int] = {}
    for event in events:
        if event.get("cat") == "kernel" and "shared memory" in event.get("args", {}):
            qualified = re.split(r"[<(]", event["name"].replace("(anonymous namespace)", ""))[0]
            name = re.split(r"[ :]", qualified.strip())[-1]
            needs[name] = max(event["args"]["shared memory"], needs.get(name, 0))
    return needs


def triton_launches(call: Function, inputs: Tensors) -> list[tuple[Any, Any, Any]]:
    """Each kernel with its arguments, ahead of any heuristics and autotuner."""
    if TRITON not in sys.modules:
        return []
    interface, launches = sys.modules[TRITON].KernelInterface, []
    launcher_for = interface.__getitem__

    def watching_launcher_for(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            launches.append((kernel, args, kwargs))
            return launcher_for(kernel, grid)(*args, **kwargs)

        return launch

    with mock.patch.object(interface, "__getitem__", watching_launcher_for):
        run(call, copied(inputs))
    return launches


def compiled_need(kernel: Any, args: Any, kwargs: Any, capability: str, limit: int) -> tuple[str, int]:
    """The kernel's name and bytes. An autotuner drops the configs that do not fit, so one that does is enough."""
    if hasattr(kernel, "configs"):
        kernel.nargs, needs = dict(zip(kernel.arg_names, args, strict=False)), []
        for config in kernel.prune_configs(kwargs):
            needs.append(compiled_need(kernel.fn, args, kwargs | config.all_kwargs(), capability, limit))
            if needs[-1][1] <= limit:
                break
        return min(needs)
    if hasattr(kernel, "values"):  # heuristics
        for name, choose in kernel.values.items():
            kwargs = kwargs | {name: choose(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)}
        return compiled_need(kernel.fn, args, kwargs, capability, limit)
    target = sys.modules["triton.backends.compiler"].GPUTarget("cuda", int(capability.replace(".", "")), 32)
    other_gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    with mock.patch.object(sys.modules[TRITON].driver, "_active", other_gpu):
        compiled = kernel.run(*args, grid=(1,), warmup=True, **kwargs)
    return compiled.name, compiled.metadata.shared
