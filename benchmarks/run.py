"""Times the ops beside their peers, in one run: nox -s bench -- [SUITE ...] [--peer NAME ...]."""

import argparse
from functools import partial
from pathlib import Path

import batches
import cpu
import experts
import fp4
import gpu
import served
import top_k
import torch
import unlisted
import vllm_experts
import vllm_fp4
import whole_model
from report import plot, show

SUITES = {
    "fp8": gpu.fp8,
    "batches": batches.fp8,
    "cliffs": batches.cliffs,
    "fp4": fp4.dense,
    "fp4-plans": fp4.plans,
    "experts": experts.fp8,
    "experts-fp4": experts.fp4,
    "experts-plans": experts.regret,
    "top-k": top_k.suite,
    "bf16": gpu.bf16,
    "unlisted": unlisted.bf16,
    "host": gpu.host,
    "model": whole_model.decode,
    "mixture": whole_model.mixture,
    "vllm": served.decode,
    "vllm-experts": vllm_experts.fp4,
    "vllm-fp4": vllm_fp4.dense,
    "sglang": partial(served.decode, server=served.SGLANG),
    "cpu": cpu.fp8,
}
# They need most of an 80 GB GPU, or a server.
ONLY_WHEN_NAMED = ("mixture", "vllm", "vllm-experts", "vllm-fp4", "sglang")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--peer", action="append", default=[], choices=gpu.OPTIONAL_PEERS)
    parser.add_argument("--plot", type=Path, default=Path("dist/bench.png"))
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    names = arguments.suites or [
        name for name in SUITES if (name == "cpu") != has_gpu and name not in ONLY_WHEN_NAMED
    ]
    for name in names:
        if name not in SUITES or not (has_gpu or name == "cpu"):
            parser.error(
                f"cannot run {name!r}: choose from {', '.join(SUITES) if has_gpu else 'cpu (no GPU)'}"
            )

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if has_gpu else 'No GPU'}, torch {torch.__version__}")
    tables = []
    with torch.no_grad():
        for name in names:
            for table in SUITES[name](arguments.peer):
                show(table)
                tables.append(table)
    plot(tables, arguments.plot)
    print(f"\nPlot: {arguments.plot}")


if __name__ == "__main__":
    main()
