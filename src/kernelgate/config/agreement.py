"""Holds the policy against the matrix. A misspelt name there would silently drop a gate."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from kernelgate.config.document import Location
from kernelgate.config.matrix import Matrix
from kernelgate.config.policy import STABLE, Channel, Policy, PyPI
from kernelgate.config.reader import suggest

Mismatch = tuple[Location, str]


def mismatches(policy: Policy, matrix: Matrix) -> Iterator[Mismatch]:
    """Read only the first: each check relies on those before it."""
    for name, gate in policy.gates.items():
        yield from _unknown(("gates", name, "targets"), gate.targets or (), matrix.targets)
        for target in gate.overrides:
            yield from _unknown_one(("gates", name, "overrides", target), target, matrix.targets)
    for target in matrix.targets:
        yield from _environments(policy, matrix, target)
    devices = [device.name for target in matrix.targets for device in matrix.devices(target)]
    for name, key in policy.keys.items():
        yield from _unknown(
            ("keys", name, "targets"), key.targets, dict.fromkeys([*matrix.targets, *devices])
        )
    for name, channel in policy.channels.items():
        for location, problem in _channel(channel, matrix):
            yield ("channels", name, *location), problem
    if policy.pypi:
        stable = policy.channels[STABLE].targets if STABLE in policy.channels else ()
        for location, problem in _pypi(policy.pypi, stable, matrix):
            yield ("pypi", *location), problem


def obstacles(policy: Policy, matrix: Matrix, root: Path) -> Iterator[Mismatch]:
    """What would keep a new build from its release. A policy with these still loads, to judge older builds."""
    for target in matrix.targets:
        for name, gate in policy.gates_for(target).items():
            for path in gate.needs.paths:
                if not (root / path).exists():
                    yield ("gates", name), f"the project has no {path}. Correct the gate's `paths`."
            for path in getattr(gate, "reads", ()):
                if not (root / path).exists():
                    yield ("gates", name, "reads"), f"the project has no {path}. Correct or remove it."
            for function in gate.functions:
                if not _has_module(root, matrix, module := re.split("[.:]", function)[0]):
                    problem = f"neither ci/ nor a package has the module of {function}"
                    yield ("gates", name), f"{problem}. Write ci/{module}.py, or correct the name."
    for name, channel in policy.channels.items():
        for index, python in enumerate(channel.python):
            if python not in matrix.python:
                problem = f"ci/matrix.yaml has no Python {python}. {suggest(python, matrix.python)}"
                yield ("channels", name, "python", index), problem
    if (pypi := policy.pypi) and (stable := policy.channels.get(STABLE)) and not pypi.prebuilt:
        sent = [pypi.target] if pypi.target else matrix.built_targets
        if set(sent).isdisjoint(stable.targets):
            problem = (
                f"PyPI would get nothing, as {STABLE} releases none of the built targets that `pypi` covers"
            )
            yield ("pypi",), f"{problem}. Add one to its `targets`."


def _has_module(root: Path, matrix: Matrix, name: str) -> bool:
    folders = ["ci", *(f"{package.path}/{below}" for package in matrix.packages for below in ("", "*"))]
    patterns = (str(PurePosixPath(folder, name + ending)) for folder in folders for ending in ("", ".py"))
    return name == "kernelgate" or any(any(root.glob(pattern)) for pattern in patterns)


def _channel(channel: Channel, matrix: Matrix) -> Iterator[Mismatch]:
    yield from _unknown(("targets",), channel.targets, matrix.targets)
    yield from _not_prebuilt(("allow_prebuilt",), channel.allow_prebuilt, channel.targets, matrix)
    for index, torch in enumerate(channel.torch):
        if torch not in matrix.torch:
            yield ("torch", index), f"ci/matrix.yaml has no torch {torch}. {suggest(torch, matrix.torch)}"
    devices = [device for target in channel.targets for device in matrix.devices(target)]
    platforms = [device.platform for device in devices]
    for index, platform in enumerate(channel.platforms):
        if platform not in platforms:
            problem = f"no target of this channel has {platform}. Add it to `platforms` in ci/matrix.yaml"
            yield ("platforms", index), problem
    for index, target in enumerate(channel.targets):
        if not any(map(channel.covers, matrix.targets[target].platforms)):
            yield ("targets", index), f"{target} is built for none of the channel's `platforms`"
    chips = [device.architecture.device_name for device in devices if device.architecture]
    known = dict.fromkeys([*chips, *platforms])
    for index, name in enumerate(channel.audit_only):
        if name not in known:
            yield ("audit_only", index), f"no target of this channel has {name}. {suggest(name, known)}"


def _pypi(pypi: PyPI, stable_targets: Collection[str], matrix: Matrix) -> Iterator[Mismatch]:
    if pypi.target:
        yield from _unknown_one(("target",), pypi.target, matrix.targets)
        if pypi.target not in matrix.built_targets:
            yield ("target",), f"{pypi.target} is built elsewhere. Write `prebuilt: [{pypi.target}]` instead."
    yield from _not_prebuilt(("prebuilt",), pypi.prebuilt, stable_targets, matrix)
    targets = [pypi.target] if pypi.target else matrix.built_targets
    torches = dict.fromkeys(it.torch for name in targets for it in matrix.variants(name) if it.torch)
    if pypi.torch and pypi.torch not in torches:
        yield ("torch",), f"nothing is built for this torch. {suggest(pypi.torch, torches)}"
    if not pypi.wheels:
        for package in matrix.packages:
            for source in (
                it for it in package.sources if not PurePosixPath(it).is_relative_to(package.path)
            ):
                problem = (
                    f"the package {package.path} gets no sdist, as its source {source} is outside its folder"
                )
                yield ("wheels",), f"{problem}. Move that inside, or remove this key."
    elif not pypi.torch and len(torches) > 1:
        yield (), f"PyPI holds one build of a version. Add `torch`, one of: {', '.join(torches)}."


def _environments(policy: Policy, matrix: Matrix, target: str) -> Iterator[Mismatch]:
    known = [*matrix.spare_environments, matrix.targets[target].gate]
    for name, gate in policy.gates_for(target).items():
        if (wanted := gate.needs.environment) and wanted not in known:
            overridden = "endpoints" in policy.gates[name].overrides.get(target, ())
            within = ("overrides", target) if overridden else ()
            location = ("gates", name, *within, "endpoints", "environment")
            problem = f"ci/matrix.yaml has no environment {wanted!r} that the gates of {target} can run in"
            yield location, f"{problem}. {suggest(wanted, known)}"


def _not_prebuilt(
    location: Location, names: Collection[str], targets: Collection[str], matrix: Matrix
) -> Iterator[Mismatch]:
    known = [it for it in targets if it in matrix.targets and matrix.targets[it].prebuilt]
    for index, name in enumerate(names):
        if name not in known:
            yield (
                (*location, index),
                f"the channel has no target {name!r} with `prebuilt`. {suggest(name, known)}",
            )


def _unknown(location: Location, names: Collection[str], known: Collection[str]) -> Iterator[Mismatch]:
    for index, name in enumerate(names):
        yield from _unknown_one((*location, index), name, known)


def _unknown_one(location: Location, name: str, known: Collection[str]) -> Iterator[Mismatch]:
    if name not in known:
        yield location, f"ci/matrix.yaml has no target {name!r}. {suggest(name, known)}"
