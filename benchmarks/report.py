"""Benchmark results, as Markdown tables and one plot."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "kernelgate"


@dataclass(frozen=True)
class Table:
    title: str
    rows: dict[str, dict[str, float]]  # case -> contender -> µs
    summed: bool = False  # the last line is a ratio of sums, or else a geometric mean of ratios
    by_batch: bool = False  # each case is a number of tokens, and the plot is a curve

    @property
    def peers(self) -> list[str]:
        return [name for name in next(iter(self.rows.values())) if name != OURS]

    def speedup(self, peer: str) -> float:
        rows = self.rows.values()
        if self.summed:
            return sum(row[peer] for row in rows) / sum(row[OURS] for row in rows)
        return geometric_mean(row[peer] / row[OURS] for row in rows)


def show(table: Table) -> None:
    lines = [["µs (peer / ours)", OURS, *table.peers], ["---"] * (len(table.peers) + 2)]
    for case, row in table.rows.items():
        lines.append(
            [case, f"{row[OURS]:.2f}", *(f"{row[p]:.2f} ({row[p] / row[OURS]:.2f}x)" for p in table.peers)]
        )
    if len(table.rows) > 1 and not table.by_batch:
        total = "summed" if table.summed else "geometric mean"
        lines.append([total, "", *(f"**{table.speedup(peer):.2f}x**" for peer in table.peers)])
    print(f"\n{table.title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def plot(tables: list[Table], path: Path) -> None:
    heights = [10 if table.by_batch else len(table.peers) + 2 for table in tables]
    figure = Figure(figsize=(8, 0.6 + 0.32 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, table in zip(panels, tables, strict=True):
        (_curves if table.by_batch else _bars)(axes, table)
        axes.set_title(table.title, loc="left", fontsize=10)
    figure.suptitle("The peer's time over ours: above 1, we are faster", fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def _bars(axes: Axes, table: Table) -> None:
    speedups = [table.speedup(peer) for peer in table.peers]
    bars = axes.barh(table.peers, speedups, color=["C0" if s >= 1 else "C1" for s in speedups])
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.12)


def _curves(axes: Axes, table: Table) -> None:
    batches = [int(case) for case in table.rows]
    for peer in table.peers:
        axes.plot(batches, [row[peer] / row[OURS] for row in table.rows.values()], marker="o", label=peer)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="tokens")
    axes.set_xticks(batches, list(table.rows))
    axes.minorticks_off()
    axes.legend(fontsize=8)
