"""Notes each kernel that this Python process launches. The sanitizer gate puts this folder on PYTHONPATH.

compute-sanitizer reports "0 errors" whether it checked a thousand kernels or none. So the gate first runs the
work with this listener, which hears of launches through the library that the tools themselves are built on.
"""

import ctypes
import json
import os

# From sanitizer_callbacks.h.
LAUNCH_BEGIN, GRAPH_NODE_LAUNCH_BEGIN = (5, 1), (10, 4)  # domain and callback
KERNEL_NODE = 0


class Launch(ctypes.Structure):
    _fields_ = (("handles", ctypes.c_void_p * 5), ("kernel", ctypes.c_char_p))


class NodeLaunch(ctypes.Structure):
    _fields_ = (
        ("graph", ctypes.c_void_p),
        ("launch_id", ctypes.c_uint32),
        ("node", ctypes.c_void_p),
        ("node_type", ctypes.c_int),
        ("launch", Launch),
    )


def note(**event: str) -> None:
    os.write(trace, json.dumps(event).encode() + b"\n")


def on_launch(_: int, domain: int, callback: int, address: int) -> None:
    if (domain, callback) == LAUNCH_BEGIN:
        note(kernel=Launch.from_address(address).kernel.decode())
    elif (node := NodeLaunch.from_address(address)).node_type == KERNEL_NODE:
        note(kernel=node.launch.kernel.decode())


trace = os.open(os.environ["KERNELGATE_TRACE"], os.O_WRONLY | os.O_APPEND)
listener = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)(on_launch)
library, subscriber = ctypes.CDLL(os.environ["KERNELGATE_SANITIZER_LIBRARY"]), ctypes.c_void_p()
status = library.sanitizerSubscribe(ctypes.byref(subscriber), listener, None)
for wanted in (LAUNCH_BEGIN, GRAPH_NODE_LAUNCH_BEGIN):
    status = status or library.sanitizerEnableCallback(1, subscriber, *wanted)
if status:
    note(cannot_run=f"compute-sanitizer's library cannot list kernels on this machine (its error {status})")
