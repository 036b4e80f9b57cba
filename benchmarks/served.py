"""A Llama-8B-shaped model with dummy weights in vLLM, with the plugin and without it."""

import json
import subprocess
import sys
from collections.abc import Iterator

import vllm_engine
from report import OURS, Table

BATCHES = (1, 8, 16, 32, 64, 256)
COMPARISONS = {
    "block FP8": {
        OURS: "blocks",
        "vLLM's default": "blocks-stock",
        "CUTLASS": "blocks-cutlass",
        "Marlin": "blocks-marlin",
    },
    "per-channel FP8": {OURS: "channels", "vLLM's default": "channels-stock"},
    "dense BF16": {OURS: "dense", "vLLM's default": "dense-stock"},
}


def decode(peers: list[str]) -> Iterator[Table]:
    for title, arms in COMPARISONS.items():
        results = dict(zip(arms, _measure(list(arms.values())), strict=True))
        if not results[OURS]["routes"].keys() - {"torch"}:
            raise RuntimeError(f"No kernel of ours ran for {title}. The engine's log line says why.")
        share = results[OURS]["weights"] / results["vLLM's default"]["weights"]
        rows = {case: {name: results[name]["us"][case] for name in arms} for case in results[OURS]["us"]}
        yield Table(f"vLLM, {title}, weights at {share:.1%} of its default's memory", rows)


def _measure(arms: list[str]) -> list[dict]:
    """The engines load side by side, and take turns to measure."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    engines = [
        subprocess.Popen([sys.executable, vllm_engine.__file__, arm, *map(str, BATCHES)], **pipes)
        for arm in arms
    ]
    try:
        for engine in engines:
            _wait_for(engine, vllm_engine.READY)
        results = []
        for engine in engines:
            engine.stdin.close()
            results.append(json.loads(_wait_for(engine, vllm_engine.RESULT)))
        return results
    finally:
        for engine in engines:
            engine.kill()
            engine.wait()


def _wait_for(engine: subprocess.Popen, start: str) -> str:
    for line in engine.stdout:
        if line.startswith(start):
            return line.removeprefix(start)
        sys.stderr.write(line)
    raise RuntimeError(f"The {engine.args[2]} engine stopped. Its log is above.")
