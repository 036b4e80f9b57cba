"""Times `kernelgate status` over many evidence files: `python -m benchmarks.status`.

This is the worst case. Every file is signed and is for the current wheels, so each is read and verified, and
half of them hold 64 questions' answers. The peer is sha256sum over the same files.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import median

from kernelgate.evidence import keys, store
from kernelgate.evidence.records import Answer
from tests.staged import Staged

SIZES = (1_000, 10_000)
TEXT = "She sells 9 eggs at $2 each, so she makes 9 * 2 = 18 dollars a day. " * 5
ARM = {"control": "18", "candidate": "18", "control_right": True, "candidate_right": True}
ANSWERS = [
    Answer(index=index, gold="18", control_text=TEXT, candidate_text=TEXT, **ARM) for index in range(64)
]


def fill(staged: Staged, files: int) -> None:
    for target in ("sm70", "sm100"):
        staged.build(target)
        folder, signer = staged.project.evidence / target, keys.load(staged.keys / target)
        for gate, answers in (("tests", []), ("gsm8k", ANSWERS)):
            first = store.with_context(
                staged.project, staged.evidence(target, gate, result={"answers": answers})
            )
            for index in range(files // 4):
                later = first.model_copy(update={"finished": first.finished + timedelta(seconds=index)})
                path, data = store.sealed(later, signer)
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(data)
        store.write_log(folder, signer)


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def measure(files: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        staged = Staged(Path(scratch))
        fill(staged, files)
        paths = list(staged.project.evidence.rglob("*.json"))
        status = seconds(lambda: staged.run("status", "stable", check=True))
        command = ["sha256sum", *(path.relative_to(staged.root) for path in paths)]
        peer = seconds(lambda: subprocess.run(command, cwd=staged.root, capture_output=True, check=True))
        megabytes = sum(path.stat().st_size for path in paths) / 1e6
        print(f"{files:6} files, {megabytes:4.0f} MB: status {status:5.2f} s, {status / peer:.1f}x sha256sum")


if __name__ == "__main__":
    for size in SIZES:
        measure(size)
