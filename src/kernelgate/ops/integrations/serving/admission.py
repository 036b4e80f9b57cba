"""What every plugin asks of the machine before it serves anything."""

import torch

from kernelgate.ops.integrations.serving.server import DoesNotFit
from kernelgate.ops.native import modules
from kernelgate.ops.native.lookahead import MEASURED_CHIP
from kernelgate.ops.routing import BF16, FP8


def require_a_backend() -> None:
    if FP8.read(None) == BF16.read(None) == "torch":
        raise DoesNotFit(f"{FP8.variable} and {BF16.variable} are torch")


def require_hopper(device: str) -> None:
    if device != "cuda" or torch.version.hip or torch.cuda.get_device_capability() != MEASURED_CHIP:
        raise DoesNotFit("its kernels have been measured against a server's only on Hopper")
    require_hoppers_wheel()


def require_hoppers_wheel() -> None:
    """An older GPU's wheel runs on Hopper too, but without the kernels that were measured against a server's."""
    support = modules.select(*modules.installed(), MEASURED_CHIP)
    if support.plugin is None:
        raise DoesNotFit(support.fp8_obstacle)
    if support.plugin.built_for != MEASURED_CHIP:
        raise DoesNotFit(f"kernelgate-{support.plugin.name} is for an older GPU, so install kernelgate-sm90")


def forbid_early_start() -> None:
    """From now on, each of our kernels in this process starts only when all of the server's before it have ended.

    Otherwise it may start while they run, and let the server's next kernel start too. If that one reads an earlier
    result before it waits, as FlashInfer's fused all-reduce does with the residual, it reads it half written.
    """
    for plugin in modules.installed()[0]:
        plugin.native.allow_early_start(False)
