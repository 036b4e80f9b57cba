"""Where the BF16 kernel beats cuBLAS, and with which launch. It is data: one table for each architecture."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import torch

from kernelgate.ops import plugins

FORMAT = 1
ROWS = (1, 8, 16, 32, 64)  # an entry stands for every batch above the one before it
MAX_ROWS = ROWS[-1]


class Launch(NamedTuple):
    kernel: str
    prefetch: int  # KiB of weights that the grid asks into L2 while the last kernel ends
    spread: float = 1.0  # the share of the rows, from the first, that they come from

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Launch":
        return cls(**{key: entry[key] for key in cls._fields if key in entry})


class Entry(NamedTuple):
    launch: Launch
    admitted: bool


class Table(NamedTuple):
    name: str
    card: str | None  # None: not measured
    entries: dict[tuple[int, int, int], Entry]

    def entry(self, m: int, n: int, k: int) -> Entry:
        """Only listed shapes are admitted, so that the screen can time every one of them."""
        rows = _BUCKETS[m]
        return self.entries.get((rows, n, k)) or Entry(default_launch(rows, n), admitted=False)


_BUCKETS = {m: next(rows for rows in ROWS if m <= rows) for m in range(1, MAX_ROWS + 1)}


def default_launch(rows: int, n: int) -> Launch:
    """For shapes that no table lists: few rows of weights need more warps each to fill the chip."""
    if rows <= 8:
        kernel = "n8_m8_w16" if n <= 2048 else "n8_m8_w8" if n <= 4096 else "n8_m8_w4"
    elif rows <= 16:
        kernel = "n16_m16_w8" if n <= 4096 else "n16_m16_w4"
    else:
        kernel = "n16_m32_w8"
    return Launch(kernel, prefetch=4096)


@cache
def table(capability: plugins.Capability) -> Table:
    name = "sm{}{}".format(*capability)
    path = files("kernelgate.ops") / "tables" / f"{name}.json"
    if not path.is_file():
        return Table(name, None, {})
    data = json.loads(path.read_bytes())
    entries = {
        (row["m"], row["n"], row["k"]): Entry(Launch.of(row), row["admitted"]) for row in data["entries"]
    }
    return Table(name, data["measured"] and data["measured"]["card"], entries)


def admitted_shapes(device: torch.device | str) -> list[tuple[int, int, int]]:
    """Each (M, N, K) at which `auto` uses the kernel on this device's architecture."""
    if torch.device(device).type != "cuda":
        return []
    entries = table(torch.cuda.get_device_capability(device)).entries
    return [shape for shape, entry in entries.items() if entry.admitted]
