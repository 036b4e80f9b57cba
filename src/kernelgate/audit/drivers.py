"""The oldest NVIDIA driver that loads some device code."""

from kernelgate.config.architecture import Architecture

FOR_PTX = {
    "6.0": 384,
    "6.1": 390,
    "6.2": 396,
    "6.3": 410,
    "6.4": 418,
    "6.5": 440,
    "7.0": 450,
    "7.1": 455,
    "7.2": 460,
    "7.3": 465,
    "7.4": 470,
    "7.5": 495,
    "7.6": 510,
    "7.7": 515,
    "7.8": 520,
    "8.0": 525,
    "8.1": 530,
    "8.2": 535,
    "8.3": 545,
    "8.4": 550,
    "8.5": 555,
    "8.6": 565,
    "8.7": 570,
    "8.8": 575,
    "9.0": 580,
    "9.1": 590,
}
# From CUDA 11 on, machine code loads on the first driver of its major release.
FOR_MAJOR_RELEASE = {11: 450, 12: 525, 13: 580}
FOR_OLD_RELEASE = {(9, 0): 384, (9, 1): 390, (9, 2): 396, (10, 0): 410, (10, 1): 418, (10, 2): 440}
# The first driver to know a chip. One that is not listed needs at least that of the chip before it.
FOR_GPU = {(7, 0): 384, (7, 5): 410, (8, 0): 450, (8, 6): 455, (8, 9): 520, (10, 0): 570, (10, 3): 575}
FOR_GPU |= {(11, 0): 580, (12, 0): 570, (12, 1): 575}


def for_ptx(version: str | None, gpu: Architecture) -> int | None:
    """None where the version is not known here."""
    return _on(gpu, FOR_PTX.get(version or ""))


def for_machine_code(toolkit: tuple[int, int] | None, gpu: Architecture) -> int | None:
    return _on(gpu, FOR_MAJOR_RELEASE.get(toolkit[0]) or FOR_OLD_RELEASE.get(toolkit)) if toolkit else None


def _on(gpu: Architecture, driver: int | None) -> int | None:
    nearest = max((chip for chip in FOR_GPU if chip <= (gpu.major, gpu.minor)), default=None)
    return driver and max(driver, FOR_GPU[nearest] if nearest else 0)
