"""Finds the installed native plugins, and the one that has code for a device."""

import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch

INTERFACE = 14  # kInterface in csrc/binding.cpp

Capability = tuple[int, int]


@dataclass(frozen=True)
class Cubins:
    """The BF16 kernels."""

    capability: Capability
    folder: Path
    kernels: dict[str, dict[str, Any]]
    family: bool = False  # sm_100f also runs on later 10.x chips, and sm_100a on 10.0 alone

    def run_on(self, chip: Capability) -> bool:
        return _in_family(self.capability, chip) if self.family else chip == self.capability


@dataclass(frozen=True)
class Plugin:
    name: str
    native: Any
    real: tuple[Capability, ...] = ()
    virtual: tuple[Capability, ...] = ()
    cubins: Cubins | None = None
    exclusive: tuple[Capability, ...] = ()  # those of `real` that run on their own chip alone, as sm_90a does

    def machine_code_for(self, chip: Capability) -> list[Capability]:
        return [c for c in self.real if c == chip or (_in_family(c, chip) and c not in self.exclusive)]

    @property
    def built_for(self) -> Capability:
        """The oldest chip that it has code for, whose instructions its FP8 kernels keep to."""
        return min(self.real + self.virtual)

    @property
    def has_bfloat16(self) -> bool:
        return self.built_for >= (8, 0)


@dataclass(frozen=True)
class Support:
    """What can run on one device. Each obstacle is empty where the kernel can."""

    plugin: Plugin | None
    fp8_obstacle: str
    bf16_obstacle: str


def _in_family(built_for: Capability, chip: Capability) -> bool:
    return built_for[0] == chip[0] and built_for <= chip


def _parse(architecture: str) -> tuple[Capability, str, str]:
    """`sm_100f` or CMake's `90a-real`, as its capability, its suffix, and the word after the dash."""
    if not (found := re.fullmatch(r"(?:sm_)?(\d+)([af]?)(?:-(real|virtual))?", architecture)):
        raise ImportError(f"it is built for {architecture!r}, which is not a known kind of architecture")
    return divmod(int(found[1]), 10), found[2], found[3]


def _describe(name: str, native: Any) -> Plugin:
    if (interface := getattr(native, "INTERFACE", 0)) != INTERFACE:
        raise ImportError(
            f"it has interface {interface} and kernelgate needs {INTERFACE}, so install both from one release"
        )
    # 70-real is a cubin, 70-virtual is PTX, and 70 is both. With a suffix, PTX reaches no further than a cubin.
    built = [_parse(word) for word in native.ARCHITECTURES.split()]
    real = tuple(chip for chip, suffix, kind in built if kind != "virtual" or suffix)
    virtual = tuple(chip for chip, suffix, kind in built if kind != "real" and not suffix)
    portable = {chip for chip, suffix, _ in built if suffix != "a"}
    folder, cubins = Path(native.__file__).parent, None
    if (folder / "bf16.json").exists():
        manifest = json.loads((folder / "bf16.json").read_bytes())
        chip, suffix, _ = _parse(manifest["architecture"])
        cubins = Cubins(chip, folder, manifest["kernels"], family=suffix != "a")
    exclusive = tuple(chip for chip in real if chip not in portable)
    return Plugin(name, native, real, virtual, cubins, exclusive)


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


def native(device: torch.device) -> Any:
    """The module for a device that is known to have one."""
    plugin = support(device).plugin
    assert plugin is not None
    return plugin.native


def select(plugins: tuple[Plugin, ...], problems: tuple[str, ...], capability: Capability | None) -> Support:
    """A cubin runs on later minor versions of its chip, and PTX on every later chip. None is the CPU."""
    if capability is None:
        chip, wheel = "the CPU", "kernelgate-cpu"
        usable = [plugin for plugin in plugins if not plugin.real + plugin.virtual]
    else:
        chip, wheel = "compute capability {}.{}".format(*capability), "this GPU's kernelgate wheel"
        cubin = [(c, p) for p in plugins for c in p.machine_code_for(capability)]
        ptx = [(c, p) for p in plugins for c in p.virtual if c <= capability]
        usable = [plugin for _, plugin in sorted(cubin or ptx, key=lambda pair: pair[0], reverse=True)]
    if not usable:
        obstacle = f"no installed plugin has code for {chip} ({'; '.join(problems) or f'install {wheel}'})"
        return Support(None, obstacle, obstacle if capability else f"there is no BF16 kernel for {chip}")
    plugin = usable[0]
    if capability and plugin.cubins and plugin.cubins.run_on(capability):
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
