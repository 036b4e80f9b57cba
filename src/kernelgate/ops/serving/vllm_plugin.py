"""The entry point that vLLM calls in each of its processes. See docs/vllm.md."""

import logging
from importlib.metadata import version

from kernelgate.ops.routing import BF16, FP8

KNOWN_VERSIONS = ("0.26.0",)  # the plugin reaches into vLLM, so each one is listed only after it has run

logger = logging.getLogger("vllm.kernelgate")


def register() -> None:
    if reason := _obstacle():
        logger.info("kernelgate leaves every layer to vLLM: %s.", reason)
        return
    from kernelgate.ops.serving import vllm_layers

    vllm_layers.route_after_loading()


def _obstacle() -> str:
    if FP8.read(None) == BF16.read(None) == "torch":
        return f"{FP8.variable} and {BF16.variable} are torch"
    if (installed := version("vllm")).partition("+")[0] not in KNOWN_VERSIONS:
        return f"it knows vLLM {', '.join(KNOWN_VERSIONS)}, and this is {installed}"
    return ""
