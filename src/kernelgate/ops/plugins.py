"""Finds the installed native plugins, and the one that has code for a device."""

import json
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch

INTERFACE = 2  # kInterface in csrc/binding.cpp

Capability = tuple[int, int]


@dataclass(frozen=True)
class Cubins:
    """The BF16 kernels. They are built for one exact chip, as in sm_100a, and run on no other."""

    capability: Capability
    folder: Path
    kernels: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Plugin:
    name: str
    native: Any
    real: tuple[Capability, ...] = ()
    virtual: tuple[Capability, ...] = ()
    cubins: Cubins | None = None

    @property
    def has_bfloat16(self) -> bool:
        return min(self.real + self.virtual) >= (8, 0)


@dataclass(frozen=True)
class Support:
    """What can run on one device. Each obstacle is empty where the kernel can."""

    plugin: Plugin | None
    fp8_obstacle: str
    bf16_obstacle: str


def _capability(digits: str) -> Capability:
    return divmod(int(digits), 10)


def _describe(name: str, native: Any) -> Plugin:
    if (interface := getattr(native, "INTERFACE", 0)) != INTERFACE:
        raise ImportError(
            f"it has interface {interface} and kernelgate needs {INTERFACE}, so install both from one release"
        )
    # CMake's spelling: 70-real is a cubin, 70-virtual is PTX, and 70 is both.
    architectures = [word.partition("-") for word in native.ARCHITECTURES.split()]
    real = tuple(_capability(digits) for digits, _, kind in architectures if kind != "virtual")
    virtual = tuple(_capability(digits) for digits, _, kind in architectures if kind != "real")
    folder, cubins = Path(native.__file__).parent, None
    if (folder / "bf16.json").exists():
        manifest = json.loads((folder / "bf16.json").read_bytes())
        cubins = Cubins(_capability(manifest["architecture"].strip("sm_a")), folder, manifest["kernels"])
    return Plugin(name, native, real, virtual, cubins)


@cache
def installed() -> tuple[tuple[Plugin, ...], tuple[str, ...]]:
    """The plugins that load, and what is wrong with the others. A broken one must not stop start-up."""
    plugins, problems = [], []
    for entry in sorted(entry_points(group="kernelgate.plugins"), key=lambda entry: entry.name):
        try:
            plugins.append(_describe(entry.name, entry.load()))
        except Exception as error:
            problems.append(f"kernelgate-{entry.name} did not load: {error}")
    return tuple(plugins), tuple(problems)


def select(plugins: tuple[Plugin, ...], problems: tuple[str, ...], capability: Capability | None) -> Support:
    """A cubin runs on later minor versions of its chip, and PTX on every later chip. None is the CPU."""
    if capability is None:
        chip, wheel = "the CPU", "kernelgate-cpu"
        usable = [plugin for plugin in plugins if not plugin.real + plugin.virtual]
    else:
        chip, wheel = "compute capability {}.{}".format(*capability), "this GPU's kernelgate wheel"
        cubin = [(c, p) for p in plugins for c in p.real if c[0] == capability[0] and c <= capability]
        ptx = [(c, p) for p in plugins for c in p.virtual if c <= capability]
        usable = [plugin for _, plugin in sorted(cubin or ptx, key=lambda pair: pair[0], reverse=True)]
    if not usable:
        obstacle = f"no installed plugin has code for {chip} ({'; '.join(problems) or f'install {wheel}'})"
        return Support(None, obstacle, obstacle if capability else f"there is no BF16 kernel for {chip}")
    plugin = usable[0]
    if plugin.cubins and plugin.cubins.capability == capability:
        return Support(plugin, "", "")
    return Support(plugin, "", f"kernelgate-{plugin.name} has no BF16 kernel for {chip}")


@cache
def support(device: torch.device) -> Support:
    if device.type == "cpu":
        return select(*installed(), None)
    if device.type == "cuda" and not torch.version.hip:
        return select(*installed(), torch.cuda.get_device_capability(device))
    obstacle = f"there is no kernel for this {device.type} device"
    return Support(None, obstacle, obstacle)
