"""Whether a gate ran under the Python and the torch that its wheels were built for."""

from packaging.version import InvalidVersion, Version

from kernelgate.evidence.records import Machine

TORCH_BUILD = "torch build"  # torch.__version__, which names the CUDA that PyPI's version leaves out


def mismatch(machine: Machine, python: str, torch: str | None) -> str | None:
    """The cause and the fix. `torch` is None for wheels that run under any."""
    ran = machine.software.get("python")
    if ran and ran.split(".")[:2] != python.split("."):
        return f"this ran under Python {ran}, and the wheels are for {python}. Gate in a container"
    return torch_mismatch(machine, torch)


def torch_mismatch(machine: Machine, torch: str | None) -> str | None:
    ran = machine.software.get(TORCH_BUILD) or machine.software.get("torch")
    if torch and not (ran and _same_build(ran, torch)):
        return (
            f"this ran under {f'torch {ran}' if ran else 'no torch'}, and the wheels are for torch {torch}. "
            f"Install that one on the host, or gate in a container whose lock has it"
        )
    return None


def _same_build(first: str, second: str) -> bool:
    try:
        one, other = Version(first), Version(second)
    except InvalidVersion:
        return first == second
    return one == other if one.local and other.local else Version(one.public) == Version(other.public)
