"""Finds the variables that turn a build's CUDA code on and off, and whether it has a build for the CPU."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelgate.adopt.dry_run import DryRun, Outcome
from kernelgate.adopt.own_workflows import OwnWorkflows
from kernelgate.build.compile import hints
from kernelgate.config.architecture import Architecture
from kernelgate.config.build_files import BuildFiles

ANY_GPU = (Architecture(9, 0),)
NOT_A_SWITCH = re.compile(r"HOME|PATH|DIR|ARCH|FLAGS|VERSION|JOBS|THREADS|ABI|DEBUG|ROCM|HIP")
NAMES_A_DEVICE = re.compile(r"TARGET|DEVICE|BACKEND|PLATFORM")

Variables = dict[str, str]


@dataclass(frozen=True)
class Switches:
    package: Variables = field(default_factory=dict)
    gpu: Variables = field(default_factory=dict)
    cpu: Variables | None = None  # None if nothing is compiled without CUDA
    # Settings of the project's own releases that need a library, each with its names.
    left_off: dict[str, list[str]] = field(default_factory=dict)


def by_trial(dry: DryRun, files: BuildFiles, workflows: OwnWorkflows) -> Switches:
    """Tries each variable that the setup.py reads, and each that the project's workflows set."""
    in_release = workflows.assignments
    always = _against_downloads(files.setup)
    gpu, left_off = _for_gpu(dry, always), {}
    for name, value in in_release:  # optional extensions and features
        if name not in (built := dry(always | gpu, ANY_GPU)).variables:
            continue
        changed = dry(always | gpu | {name: value}, ANY_GPU)
        is_constant = all(it == value for other, it in in_release if other == name)
        # A macro alone may also take something away, as for a quick test.
        is_wanted = changed.sources > built.sources or (name, value) in workflows.published_assignments
        if changed.names > built.names:
            gpu[name] = value
        elif changed.names == built.names and changed.features > built.features and is_constant and is_wanted:
            if linked := sorted(it for it in changed.libraries - built.libraries if not it.startswith("-")):
                left_off[f"{name}={value}"] = linked
            elif not NOT_A_SWITCH.search(name):
                always[name] = value
    plain = dry.for_cpu(always)
    for cpu in ({}, *_settings(plain)):
        outcome = dry.for_cpu(always | cpu)
        if outcome.sources and not outcome.has_kernels:
            return Switches(always, gpu, cpu, left_off)
    return Switches(always, gpu, None, left_off)


def by_name(files: BuildFiles, cmake: str) -> Switches:
    """For a build that a dry run cannot follow. `cmake` is the text of the CMake files that it uses."""
    switches = hints.cuda_switches(files.setup)
    gpu = {
        name: value for name, value in switches.items() if re.search("CUDA|GPU", name) and "ONLY" not in name
    }
    if arguments := hints.cmake_arguments(cmake):
        return Switches(_against_downloads(files.setup), gpu | {"CMAKE_ARGS": arguments}, {})
    return Switches(_against_downloads(files.setup), gpu)


def _for_gpu(dry: DryRun, always: Variables) -> Variables:
    """The setting that builds the most. One that works even where torch sees no GPU is the surer."""
    default = dry(always, ANY_GPU)
    for pretend_gpu in (False, True):
        if (unset := dry(always, ANY_GPU, pretend_gpu=pretend_gpu)).has_kernels:
            break
        tried = [(it, dry(always | it, ANY_GPU, pretend_gpu=pretend_gpu)) for it in _settings(unset)]
        working = [(it, len(outcome.names)) for it, outcome in tried if outcome.has_kernels]
        setting, count = max(working, key=lambda it: it[1], default=({}, -1))
        if count >= (len(default.names) if default.has_kernels else 0):
            return setting
    return {}


def _settings(outcome: Outcome) -> Iterator[Variables]:
    for name, words in outcome.variables.items():
        if not NOT_A_SWITCH.search(name.upper()):
            devices = ["cuda", "cpu"] if NAMES_A_DEVICE.search(name.upper()) else []
            yield from ({name: value} for value in dict.fromkeys(["1", "0", *words, *devices]))


def _against_downloads(setup_source: str) -> Variables:
    """Many a setup.py downloads a wheel unless told not to. It does so in a command, which no dry run reaches."""
    found = hints.VARIABLE.findall(setup_source)
    return {name: value if value.upper() == "TRUE" else "1" for name, value in found if "FORCE_BUILD" in name}
