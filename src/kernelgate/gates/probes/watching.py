"""Tells a trial that makes many slow calls from one whose call hangs."""

import time
from collections.abc import Callable
from typing import Any

from kernelgate.gates.probes.standalone import Function, Tensors

SECONDS_BETWEEN_SIGNS = 1.0


def watched(call: Function, sign_of_life: Callable[[], None]) -> Function:
    last = time.monotonic()

    def watched_call(inputs: Tensors) -> Any:
        nonlocal last
        if time.monotonic() - last >= SECONDS_BETWEEN_SIGNS:
            last = time.monotonic()
            sign_of_life()
        return call(inputs)

    return watched_call
