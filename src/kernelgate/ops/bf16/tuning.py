"""How the BF16 kernel is launched, and where it beats cuBLAS: a rule and its exceptions, for each architecture."""

import json
import math
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import torch

from kernelgate.ops.errors import BadInput
from kernelgate.ops.native import modules

FORMAT = 2  # format 1 has entries, and no rule
ROWS = (1, 8, 16, 32, 64)  # an entry stands for every batch above the one before it
MAX_ROWS = ROWS[-1]
LINE = 128 // torch.bfloat16.itemsize  # weights in a cache line

Shape = tuple[int, int, int]  # M, N, K
Span = tuple[int, int]  # the least and the most

# The SMs of a Hopper chip hold this many rows of weights at once, if each holds one block of eight.
_WAVE = 132 * 8


def entry_rows(m: int) -> int:
    """The M of the entry that stands for this batch."""
    return next(rows for rows in ROWS if m <= rows)


class Launch(NamedTuple):
    kernel: str
    prefetch: int  # KiB of weights that the grid asks into L2 while the last kernel ends
    spread: float = 1.0  # the share of the rows, from the first, that they come from

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Launch":
        return cls(**{key: entry[key] for key in cls._fields if key in entry})


def default_launch(m: int, n: int, k: int) -> Launch:
    """An eighth of the weights is prefetched, from the rows of the blocks that start first."""
    kib = 1024 * min(10, max(2, n * k >> 22))
    rows = max(820, kib * 512 / k)
    return Launch(_default_kernel(m, n, k), kib, spread=round(min(1, max(0.2, rows / n)), 2))


def _default_kernel(m: int, n: int, k: int) -> str:
    """The most warps for which the whole grid is on the chip at once. Beyond that, long rows get more warps."""
    waves = math.ceil(n / _WAVE)
    if m <= 8:
        if waves <= 2 and k >= 1024:
            return "n8_m8_w16"
        return "n8_m8_w8" if waves <= 4 or (waves > 8 and 4 * k > n) else "n8_m8_w4"
    if m > 16:
        return "n16_m32_w8"
    if waves <= 4:
        return ("n8_m16_w8", "n8_m16_w8", "n8_m16_w4", "n16_m16_w8")[waves - 1]
    return "n16_m16_w8_light" if waves <= 6 or (waves > 8 and k > 2048) else "n16_m16_w4"


class Region(NamedTuple):
    """A part of the rule: the shapes within these bounds whose rows are whole cache lines."""

    m: Span
    n: Span
    k: Span

    def holds(self, m: int, n: int, k: int) -> bool:
        return k % LINE == 0 and all(
            low <= size <= high for size, (low, high) in zip((m, n, k), self, strict=True)
        )

    def samples(self) -> Iterator[Shape]:
        """The middle, and every second corner, which puts one on each of the twelve edges."""
        for m_end, n_end in ((0, 0), (0, 1), (1, 0), (1, 1)):
            yield self.m[m_end], self.n[n_end], self.k[m_end ^ n_end]
        n, k = (round(math.sqrt(low * high) / LINE) * LINE for low, high in (self.n, self.k))
        yield sum(self.m) // 2, n, k


# Alone, these wide layers gain too little for the rule. Among layers that look ahead, they gain far more.
WIDE_IN_A_MODEL = Region((1, 8), (12680, 57344), (3072, 8192))


def wide_launch(k: int) -> Launch:
    """The most warps that all take the same number of turns."""
    return Launch("n8_m8_w16" if k % 2048 == 0 else "n8_m8_w8" if k % 1024 == 0 else "n8_m8_w4", prefetch=0)


class Entry(NamedTuple):
    launch: Launch
    admitted: bool


class Table(NamedTuple):
    name: str
    card: str | None  # None: not measured
    entries: dict[Shape, Entry]  # the exceptions
    rule: tuple[Region, ...] = ()

    @classmethod
    def of(cls, name: str, stored: dict[str, Any]) -> "Table":
        if stored["format"] > FORMAT:
            raise BadInput(f"The {name} table has format {stored['format']}. Upgrade kernelgate to read it.")
        entries = {
            (row["m"], row["n"], row["k"]): Entry(Launch.of(row), row["admitted"])
            for row in stored["entries"]
        }
        rule = tuple(Region(*(tuple(row[axis]) for axis in Region._fields)) for row in stored.get("rule", ()))
        return cls(name, stored["measured"] and stored["measured"]["card"], entries, rule)

    def entry(self, m: int, n: int, k: int, linked: bool = False) -> Entry:
        """`linked` is for a weight that `lookahead` knows, which it does only on the chip where that was measured."""
        if linked and WIDE_IN_A_MODEL.holds(m, n, k):
            return Entry(wide_launch(k), admitted=True)
        listed = self.entries.get((entry_rows(m), n, k))
        return listed or Entry(default_launch(m, n, k), any(region.holds(m, n, k) for region in self.rule))

    def samples(self) -> list[Shape]:
        """What the screen times: each region's edges and middle, and every exception that is admitted."""
        shapes = {shape for region in self.rule for shape in region.samples()} | self.entries.keys()
        return sorted(shape for shape in shapes if self.entry(*shape).admitted)


def stored_table(name: str) -> dict[str, Any]:
    path = files("kernelgate.ops") / "tables" / f"{name}.json"
    empty: dict[str, Any] = {"format": FORMAT, "measured": None, "entries": []}
    return json.loads(path.read_bytes()) if path.is_file() else empty


@cache
def table(capability: modules.Capability) -> Table:
    name = "sm{}{}".format(*capability)
    return Table.of(name, stored_table(name))


def admitted_shapes(device: torch.device | str) -> list[Shape]:
    """A sample of the (M, N, K) at which `auto` uses the kernel on this device."""
    plugin = modules.support(torch.device(device)).plugin
    return table(plugin.cubins.capability).samples() if plugin and plugin.cubins else []
