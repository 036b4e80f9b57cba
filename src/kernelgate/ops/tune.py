"""Measures the BF16 table on this GPU: `python -m kernelgate.ops.tune --output FILE [--shape NxK ...]`."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from kernelgate.errors import CannotRun
from kernelgate.ops import bf16, heuristic, plugins
from kernelgate.ops.heuristic import Launch
from kernelgate.timing.calls import cold_copies, race, with_neighbour

MARGIN = 1.05  # anything less is a tie, and ties go to cuBLAS
SECOND_CARD_MARGIN = 1.03  # back to back. With a kernel between calls, whose time counts, it must not lose.
FIRST_PREFETCHES = (0, 4096)
PREFETCHES = ((0, 1.0), *product((2048, 3072, 4096, 6144, 10240), (1.0, 0.4, 0.2)))


class Trial:
    """Times calls on one shape, both back to back and with another kernel between them, as a model has."""

    def __init__(self, n: int, k: int) -> None:
        self.weight = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")

    def times(self, m: int, launches: list[Launch | None], rounds: int) -> list[tuple[float, float]]:
        """µs a call, in both settings, for each launch. None is cuBLAS."""
        device = self.weight.device
        copies = cold_copies((self.weight.new_empty(m, self.weight.shape[1]).normal_(), self.weight), device)
        alone: list[Callable[..., object]] = [
            partial(bf16.launch, bias=None, out=None, trial=launch) if launch else F.linear
            for launch in launches
        ]
        calls = [call for one in alone for call in (one, with_neighbour(one, device))]
        each = list(race({i: (call, copies) for i, call in enumerate(calls)}, device, rounds).values())
        return list(zip(each[::2], each[1::2], strict=True))

    def gains(self, m: int, launches: list[Launch], rounds: int) -> dict[Launch, tuple[float, float]]:
        """Each launch's speed-up over cuBLAS, in both settings."""
        (alone, between), *times = self.times(m, [None, *launches], rounds)
        return {launch: (alone / a, between / b) for launch, (a, b) in zip(launches, times, strict=True)}

    def least_gains(self, m: int, launch: Launch) -> tuple[float, float]:
        """In both settings, over both ends of the batches that the entry for `m` serves."""
        fewest = 1 + max((rows for rows in heuristic.ROWS if rows < m), default=0)
        ends = [self.gains(rows, [launch], 15)[launch] for rows in {fewest, m}]
        alone, between = (round(min(setting), 3) for setting in zip(*ends, strict=True))
        return alone, between

    def speedup(self, m: int, launch: Launch) -> float:
        return min(self.least_gains(m, launch))


def _best_launch(trial: Trial, m: int, kernels: list[str]) -> tuple[Launch, float]:
    """With its least speed-up, timed afresh, since the best of many noisy times is too low."""
    rough = trial.gains(m, [Launch(*pair) for pair in product(kernels, FIRST_PREFETCHES)], rounds=3)
    ranked = sorted(rough, key=lambda launch: -sum(rough[launch]))
    finalists = list(dict.fromkeys(launch.kernel for launch in ranked))[:2]
    gains = trial.gains(m, [Launch(kernel, *p) for kernel in finalists for p in PREFETCHES], rounds=7)
    best = max(gains, key=lambda launch: sum(gains[launch]))
    if (speedup := trial.speedup(m, best)) >= MARGIN:
        return best, speedup
    steadiest = max(gains, key=lambda launch: min(gains[launch]))  # it may win in both settings
    return steadiest, trial.speedup(m, steadiest)


def tune_shape(cubins: plugins.Cubins, n: int, k: int) -> list[dict[str, Any]]:
    trial, entries = Trial(n, k), []
    widest = max(tile["tokens"] for tile in cubins.kernels.values())
    for m in heuristic.ROWS:
        kernels = [name for name, tile in cubins.kernels.items() if tile["tokens"] == min(max(m, 8), widest)]
        best, speedup = _best_launch(trial, m, kernels)
        entries.append(
            {"m": m, "n": n, "k": k, **best._asdict(), "speedup": speedup, "admitted": speedup >= MARGIN}
        )
        if speedup < 1:
            break  # more tokens only help cuBLAS
    return entries


def confirm_shape(entries: list[dict[str, Any]], n: int, k: int) -> list[dict[str, Any]]:
    """For a second card of the same architecture: withdraws each entry that does not win on it, and admits none."""
    trial = Trial(n, k)
    entries = [entry for entry in entries if (entry["n"], entry["k"]) == (n, k)]
    for entry in entries:
        if entry["admitted"]:
            alone, between = trial.least_gains(entry["m"], Launch.of(entry))
            entry["speedup"] = min(alone, between, entry["speedup"])
            entry["admitted"] = alone >= SECOND_CARD_MARGIN and between >= 1
    return entries


def shape(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", text.lower())
    if not found or int(found[2]) % 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK with K a multiple of 8, such as 4096x4096")
    return int(found[1]), int(found[2])


def render(measured: dict[str, str] | None, entries: list[dict[str, Any]]) -> str:
    """One entry a line, so that a new measurement makes a readable diff."""
    lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
    return f'{{"format": {heuristic.FORMAT}, "measured": {json.dumps(measured)}, "entries": [\n{lines}\n]}}\n'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the table to write, such as sm90.json")
    parser.add_argument("--shape", type=shape, action="append", default=[], help="a weight shape to add")
    parser.add_argument(
        "--confirm", action="store_true", help="check FILE on a second card of its architecture"
    )
    arguments = parser.parse_args()
    if arguments.confirm and arguments.shape:
        parser.error("--confirm adds no shapes: tune with --shape first")

    support = plugins.support(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if support.bf16_obstacle:
        print(f"error: {support.bf16_obstacle}. Tune on the target's own GPU.", file=sys.stderr)
        return CannotRun.exit_code
    assert support.plugin is not None and support.plugin.cubins is not None
    cubins = support.plugin.cubins
    table = heuristic.table(cubins.capability)
    if arguments.output.stem != table.name:
        parser.error(f"this GPU measures {table.name}.json, not {arguments.output.name}")

    machine = {"card": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    measure = partial(tune_shape, cubins)
    if arguments.confirm:
        stored = json.loads(arguments.output.read_bytes())
        if not stored["measured"]:
            parser.error(f"{arguments.output} is unmeasured: tune it without --confirm first")
        machine = stored["measured"] | {"confirmed on": machine["card"]}
        measure = partial(confirm_shape, stored["entries"])
    entries = []
    for n, k in sorted({(n, k) for _, n, k in table.entries} | set(arguments.shape)):
        entries += (measured := measure(n, k))
        print(f"{n}×{k}:", *(f"M={entry['m']} {entry['speedup']:.2f}x" for entry in measured), flush=True)
    arguments.output.write_text(render(machine, entries))
    return 0


if __name__ == "__main__":
    sys.exit(main())
