"""A variant's own torch, in which its audit looks up the wheel's symbols. None of its code is run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from kernelgate.audit.torch_symbols import installed_version
from kernelgate.build.wheel.needs import read_needs
from kernelgate.config.platforms import this_platform
from kernelgate.config.variants import Variant
from kernelgate.errors import BadInput
from kernelgate.files import cache_dir
from kernelgate.project import Project
from kernelgate.sandbox import pip
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.images import host_name
from kernelgate.sandbox.locks import current_lock


@contextmanager
def own_torch(project: Project, variant: Variant, wheel: Path) -> Iterator[Path | None]:
    """Its folder, or None if the matrix lists no torch or the wheel uses none.

    One that is already installed serves, so that a GPU machine with no network can audit.
    """
    if variant.torch is None or read_needs(wheel).torch == "none":
        yield None
        return
    for installed in _installed_torches(project, variant) if variant.platform == this_platform() else ():
        if installed_version(installed) == variant.torch:
            yield installed
            return
    matrix = project.matrix
    torch = current_lock(project, matrix.build_lock(variant)).torch
    torch = torch or current_lock(project, matrix.gate_lock(variant)).torch
    assert torch  # the gate environment of such a variant always has it
    with scratch() as folder:
        pip.unpack(torch, variant.python, folder, variant.platform)  # a build has left it in the cache
        yield folder


def _installed_torches(project: Project, variant: Variant) -> Iterator[Path]:
    """Where one may be: beside kernelgate, and in the host's copy of the gates' environment."""
    if (found := find_spec("torch")) and found.origin:
        yield Path(found.origin).parent
    with suppress(BadInput):  # a build does not need that lock
        lock = current_lock(project, project.matrix.gate_lock(variant)).for_machine(this_platform())
        yield cache_dir() / host_name(lock) / f"lib/python{variant.python}/site-packages/torch"
