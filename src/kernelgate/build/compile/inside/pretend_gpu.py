"""The `sitecustomize` of a build: gives a setup.py that looks for CUDA the answers that fit the target.

Many leave out their kernels where `torch.cuda.is_available()` is false, and many compile them wherever there is an
nvcc. So a GPU target's GPUs seem present, and for `cpu` the toolkit seems absent. torch still gets the true answers.
"""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

CAPABILITIES = os.environ.get("KERNELGATE_CAPABILITIES", "").split()


def answers(capabilities: list[tuple[int, int]]) -> dict[str, Callable[..., Any]]:
    def capability(device: Any = None) -> tuple[int, int]:
        return capabilities[device if isinstance(device, int) else 0]

    def properties(device: Any = None) -> SimpleNamespace:
        major, minor = capability(device)
        return SimpleNamespace(major=major, minor=minor, name=f"sm{major}{minor}")

    def name(device: Any = None) -> str:
        return str(properties(device).name)

    def architectures() -> list[str]:
        return [f"sm_{major}{minor}" for major, minor in capabilities]

    count = {"is_available": lambda: bool(capabilities), "device_count": lambda: len(capabilities)}
    each: dict[str, Callable[..., Any]] = {
        "current_device": lambda: 0,
        "get_arch_list": architectures,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "get_device_name": name,
    }
    return {**count, **(each if capabilities else {})}


def outside_torch(pretended: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def answer(*arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (real if caller.partition(".")[0] == "torch" else pretended)(*arguments, **options)

    return answer


def replace_gpus(cuda: ModuleType) -> None:
    chips = (chip.split(".") for chip in CAPABILITIES)
    for function, pretended in answers([(int(major), int(minor)) for major, minor in chips]).items():
        if real := getattr(cuda, function, None):
            setattr(cuda, function, outside_torch(pretended, real))


def hide_cuda_home(cpp_extension: ModuleType) -> None:
    """From other modules. Its own functions read their global, so a CUDAExtension of host code still links."""
    hidden = property(lambda _: None, lambda module, path: vars(module).update(CUDA_HOME=path))
    cpp_extension.__class__ = type("module", (ModuleType,), {"CUDA_HOME": hidden})


def hide_nvcc() -> None:
    """From a search of PATH in Python. CMake needs it to find a torch that was built for CUDA."""
    import shutil

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen" and arguments[0] == "nvcc":
            raise FileNotFoundError(2, "No such file or directory", "nvcc")

    which: Any = shutil.which
    vars(shutil).update(which=lambda cmd, *a, **k: None if cmd == "nvcc" else which(cmd, *a, **k))
    sys.addaudithook(refuse)


class AfterImport:
    """An import hook that changes some modules once they have run."""

    def __init__(self, changes: dict[str, Callable[[ModuleType], None]]) -> None:
        self.changes = changes

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self.changes or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            self.changes[name](module)

        loader.exec_module = execute_and_change
        return spec


if CAPABILITIES:
    sys.meta_path.insert(0, AfterImport({"torch.cuda": replace_gpus}))
elif os.environ.get("KERNELGATE_HIDE_CUDA"):
    sys.meta_path.insert(
        0, AfterImport({"torch.cuda": replace_gpus, "torch.utils.cpp_extension": hide_cuda_home})
    )
    hide_nvcc()
