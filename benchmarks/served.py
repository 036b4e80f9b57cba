"""Models with dummy weights in a server, with the plugin and without it."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import sglang_engine
import vllm_engine
from report import OURS, Table

BATCHES, ROUNDS = (1, 8, 16, 32, 64, 256), 5
COMPARISONS = {
    "block FP8": {
        OURS: "blocks",
        "vLLM's default": "blocks-stock",
        "DeepGEMM": "blocks-deepgemm",
        "CUTLASS": "blocks-cutlass",
        "Marlin": "blocks-marlin",
    },
    "block FP8, not compiled": {OURS: "blocks-uncompiled", "vLLM's default": "blocks-uncompiled-stock"},
    "a mixture of experts in block FP8": {OURS: "experts", "vLLM's default": "experts-stock"},
    "a mixture of experts in NVFP4, with BF16 elsewhere": {
        OURS: "experts-nvfp4",
        "vLLM's default": "experts-nvfp4-stock",
        "Marlin": "experts-nvfp4-marlin-stock",
    },
    "a mixture of experts in MXFP4, with block FP8 elsewhere": {
        OURS: "experts-mxfp4",
        "vLLM's default": "experts-mxfp4-stock",
    },
    "NVFP4": {OURS: "nvfp4", "vLLM's default": "nvfp4-stock"},
    "MXFP4, with 16-bit activations": {
        OURS: "mxfp4",
        "vLLM's default": "mxfp4-stock",
        "Humming with 16-bit activations": "mxfp4-unrounded-stock",
    },
    "per-channel FP8": {OURS: "channels", "vLLM's default": "channels-stock"},
    "dense BF16": {OURS: "dense", "vLLM's default": "dense-stock"},
}


class Server(NamedTuple):
    name: str
    script: str
    comparisons: dict[str, dict[str, str]]
    batches: tuple[int, ...]


VLLM = Server("vLLM", vllm_engine.__file__, COMPARISONS, BATCHES)
SGLANG = Server(
    "SGLang",
    sglang_engine.__file__,
    {
        title: {OURS: arms[OURS], "SGLang's default": f"{arms[OURS]}-stock"}
        for title, arms in COMPARISONS.items()
        if arms[OURS] in sglang_engine.ARMS
    },
    (1, 8, 16, 32, 64),
)


def decode(peers: list[str], server: Server = VLLM) -> Iterator[Table]:
    for title, arms in server.comparisons.items():
        yield compare(title, measure(list(arms.values()), server), server)


def compare(title: str, by_arm: dict[str, list[dict]], server: Server = VLLM) -> Table:
    rounds = {name: by_arm[arm] for name, arm in server.comparisons[title].items()}
    ours, stock = rounds[OURS][0], rounds[f"{server.name}'s default"][0]
    routes = ours["routes"].keys() - {"torch"}
    if not routes or (ours.get("experts") and "experts" not in routes):
        raise RuntimeError(f"No kernel of ours ran for {title}. The engine's log line says why.")
    rows = {
        case: {name: statistics.median(one["us"][case] for one in each) for name, each in rounds.items()}
        for case in ours["us"]
    }
    share = ours["weights"] / stock["weights"]
    for name, (first, *_) in rounds.items():
        if touched := first.get("experts"):
            counts = ", ".join(f"{count:.1f} at batch {batch}" for batch, count in touched.items())
            print(f"{title}, {name}: a layer's step touches these many experts: {counts}", flush=True)
    return Table(f"{server.name}, {title}, weights at {share:.1%} of its default's memory", rows)


def measure(arms: list[str], server: Server = VLLM) -> dict[str, list[dict]]:
    """The engines take turns."""
    results = {arm: [] for arm in arms}
    with loaded(arms, server) as engines:
        for _ in range(ROUNDS):
            for arm, engine in engines.items():
                results[arm].append(ask(engine))
    return results


def show_profile(arm: str, kernels: dict[str, list[float]]) -> None:
    print(f"\n{arm}, a step at batch 1\n\n| µs | launches | kernel |\n| --- | --- | --- |")
    for name, (launches, us) in sorted(kernels.items(), key=lambda item: -item[1][1]):
        print(f"| {us:.1f} | {launches:.1f} | {name[:140]} |", flush=True)


def start(arm: str, server: Server = VLLM) -> subprocess.Popen:
    command = [sys.executable, server.script, arm, *map(str, server.batches)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextmanager
def loaded(arms: list[str], server: Server = VLLM) -> Iterator[dict[str, subprocess.Popen]]:
    """The engines load side by side."""
    engines = {arm: start(arm, server) for arm in arms}
    try:
        for engine in engines.values():
            _wait_for(engine, vllm_engine.READY)
        yield engines
    finally:
        for engine in engines.values():
            engine.kill()
            engine.wait()


def ask(engine: subprocess.Popen, line: str = "") -> dict:
    print(line, file=engine.stdin, flush=True)
    return json.loads(_wait_for(engine, vllm_engine.RESULT))


def _wait_for(engine: subprocess.Popen, start: str) -> str:
    for line in engine.stdout:
        if line.startswith(start):
            return line.removeprefix(start)
        sys.stderr.write(line)
    raise RuntimeError(f"The {engine.args[2]} engine stopped. Its log is above.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints each kernel's time in a vLLM step at batch 1.")
    parser.add_argument("arms", nargs="+", choices=vllm_engine.ARMS)
    with loaded(parser.parse_args().arms, VLLM._replace(batches=(1,))) as running:
        for name, process in running.items():
            show_profile(name, ask(process, vllm_engine.PROFILE))
